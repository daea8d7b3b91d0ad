"""Starts an engine on random weights, feeds it made-up prompts, and checks what it answers."""

import gc
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from random import Random
from time import perf_counter
from typing import Any, cast
from unittest.mock import patch

import torch
from torch import Tensor

from benchmarks.gpu_check.common import DEVICE, FULL_SIZE, ON_GPU, require_within
from benchmarks.gpu_check.states import Tables
from warmfleet.kernels.gpu.backend import TritonKernels
from warmfleet.kernels.gpu.tuning import Tuning
from warmfleet.kernels.interface import Batch, Kernels
from warmfleet.kernels.reference import ReferenceKernels
from warmfleet.worker.build import random_engine
from warmfleet.worker.config import Dtype, EngineConfig, SchedulerConfig
from warmfleet.worker.engine import Engine
from warmfleet.worker.model.census import take_census
from warmfleet.worker.model.config import ModelConfig
from warmfleet.worker.model.loader import Form
from warmfleet.worker.model.transformer import Transformer
from warmfleet.worker.model.weights import random_weights
from warmfleet.worker.protocol import (
    Admitted,
    Failure,
    Output,
    Progress,
    Request,
    Sampling,
    hash_blocks,
    root_hash,
)
from warmfleet.worker.runner.card import measure_card, step_tokens
from warmfleet.worker.runner.graphs import StepGraphs

BLOCK_SIZE = 16 if FULL_SIZE else 4
LOGPROB_TOLERANCES = {torch.float32: 1e-3, torch.float16: 0.02, torch.bfloat16: 0.15}
ROOT = root_hash("gpu-check")
GREEDY = Sampling(max_tokens=1, logprobs=1)


class Driver:
    """Feeds an engine made-up prompts, and keeps what it answers."""

    def __init__(self, engine: Engine, config: EngineConfig, vocab_size: int) -> None:
        self.engine, self.config = engine, config
        self.prompts: dict[int, list[int]] = {}
        self.outputs: defaultdict[int, list[Output]] = defaultdict(list)
        self.hits: dict[int, Admitted] = {}
        self.doomed: dict[int, Failure | None] = {}  # The only requests that may fail
        self._vocab_size, self._random, self._ids = vocab_size, Random(0), count()

    @property
    def host_hits(self) -> int:
        return sum(hit.host for hit in self.hits.values())

    def text(self, num_tokens: int) -> list[int]:
        return self._random.choices(range(self._vocab_size), k=num_tokens)

    def request(self, tokens: list[int], sampling: Sampling) -> Request:
        """What a router would send. Hashing is its work, so timings leave it out."""
        self.prompts[request_id := next(self._ids)] = tokens
        hashes = hash_blocks(ROOT, tokens, self.config.scheduler.block_size)
        return Request(request_id, ROOT, tokens, hashes, sampling)

    def submit(self, tokens: list[int], sampling: Sampling) -> int:
        self.engine.submit(request := self.request(tokens, sampling))
        return request.id

    def answer(self, tokens: list[int], sampling: Sampling) -> int:
        request_id = self.submit(tokens, sampling)
        self.drain()
        return request_id

    def step(self) -> Progress:
        progress = self.engine.step(perf_counter())
        for failure in progress.failures:
            assert failure.request_id in self.doomed, failure.message
            self.doomed[failure.request_id] = failure
        self.hits.update((hit.request_id, hit) for hit in progress.admitted)
        for output in progress.outputs:
            self.outputs[output.request_id].append(output)
        return progress

    def drain(self) -> None:
        while self.engine.busy:
            self.step()

    def stop(self) -> None:
        """Give the engine's memory back. Its answers stay."""
        self.engine.close()
        del self.engine
        gc.collect()
        if ON_GPU:
            torch.cuda.empty_cache()


def default_limits() -> SchedulerConfig:
    """Those of a worker that was given no flag."""
    if not FULL_SIZE:
        return SchedulerConfig(BLOCK_SIZE, 16 * BLOCK_SIZE, 2 * BLOCK_SIZE, max_running=2)
    return SchedulerConfig(max_batch_tokens=step_tokens(measure_card()))


def engine_kernels(tuning: Tuning | None = None) -> Kernels:
    """With no GPU, the reference's. Interpreting an engine is slow, so only one check does it."""
    return TritonKernels(tuning) if ON_GPU else ReferenceKernels()


def configure(dtype: torch.dtype, limits: SchedulerConfig, **options: Any) -> EngineConfig:
    name = cast(Dtype, str(dtype).removeprefix("torch."))
    return EngineConfig(Path(), "cuda" if ON_GPU else "cpu", name, scheduler=limits, **options)


def start(shape: ModelConfig, config: EngineConfig, kernels: Kernels) -> Driver:
    engine = random_engine(
        config, shape, kernels, overlaps=True, graphs=has_graphs(config, kernels)
    )
    return Driver(engine, config, shape.vocab_size)


def has_graphs(config: EngineConfig, kernels: Kernels) -> bool:
    return isinstance(kernels, TritonKernels) and not (config.one_device or config.enforce_eager)


@contextmanager
def replaying(config: EngineConfig, kernels: Kernels) -> Iterator[Counter[int]]:
    """Fail unless graphs ran both kinds of step. Yields a count of mixed ones, by their tokens.

    A worker whose self-check distrusts its graphs goes on without them, and still answers right.
    """
    mixed: Counter[int] = Counter()
    decodes, forward = [], StepGraphs.forward

    def counted(graphs: StepGraphs, tokens: Tensor, batch: Batch) -> Tensor:
        if len(tokens) > len(batch.spans):
            mixed[len(tokens)] += 1
        else:
            decodes.append(len(tokens))
        return forward(graphs, tokens, batch)

    with patch.object(StepGraphs, "forward", counted):
        yield mixed
    if has_graphs(config, kernels):
        assert mixed or decodes, "the start dropped its graphs"
        assert mixed, "no step with a prompt was replayed from a graph"
        assert decodes, "no step that only decodes was replayed from a graph"


@contextmanager
def never_waiting(config: EngineConfig) -> Iterator[None]:
    """Fail at any call that waits for a stream or for the device. An event may be waited for."""
    if not ON_GPU or config.one_device:  # Ranks on one GPU add up on the host.
        yield
        return
    refusal = AssertionError("the host waited for the whole device")
    torch.cuda.set_sync_debug_mode("error")
    try:
        with patch.object(torch.cuda, "synchronize", side_effect=refusal):
            yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


class Judge:
    """The same weights on the reference kernels. It holds them in float32, unless told not to."""

    def __init__(
        self, shape: ModelConfig, config: EngineConfig, held_in: torch.dtype = torch.float32
    ) -> None:
        dtype = getattr(torch, config.dtype)
        weights = random_weights(shape, dtype, DEVICE)
        shape = shape.limited_to(config.scheduler.max_model_len)
        form = Form(config.quantization, config.kv_cache_dtype)
        census = take_census(shape, lambda name, size: weights(name, size).to(held_in), form)
        self._model = Transformer(shape, census, ReferenceKernels())
        # A key that differs from the reference's in its last bit may round to another FP8 number.
        is_rough = config.kv_cache_dtype == "fp8" or held_in != torch.float32
        self.tolerance = LOGPROB_TOLERANCES[dtype] * (2 if is_rough else 1)

    def logprobs(self, prompt: list[int], answer: list[int]) -> Tensor:
        """Each token's logprob, after the prompt and after each of the answer's tokens."""
        model, tokens = self._model, torch.tensor([*prompt, *answer], device=DEVICE)
        tables = Tables(model.layout(BLOCK_SIZE))
        batch = tables.batch([(0, 0, len(tokens), ())])
        kv = model.new_kv(tables.num_blocks(), BLOCK_SIZE)
        hidden = model.forward(tokens, kv, model.kernels.plan(batch, model.heads, BLOCK_SIZE))
        return model.logits(hidden[len(prompt) - 1 :]).log_softmax(1)

    def error(self, driver: Driver, request_ids: list[int] | None = None) -> float:
        """Hold each greedy token's logprob against ours for that token, and for our best one."""
        errors = []
        for request_id in request_ids or driver.prompts.keys() - driver.doomed.keys():
            outputs = driver.outputs[request_id]
            assert outputs and outputs[-1].finish == "length", "an answer was cut short"
            tokens, found = scored(outputs)
            expected = self.logprobs(driver.prompts[request_id], tokens[:-1])
            errors += [expected[range(len(tokens)), tokens] - found, expected.amax(1) - found]
        return require_within(torch.cat(errors).abs().max().item(), self.tolerance)


def scored(outputs: list[Output]) -> tuple[list[int], Tensor]:
    """The outputs' tokens, and their logprobs."""
    pairs = [(it.token, it.score.logprob) for it in outputs if it.token is not None and it.score]
    assert len(pairs) == len(outputs), "an output has no logprob"
    tokens, logprobs = zip(*pairs, strict=True)
    return list(tokens), torch.tensor(logprobs, device=DEVICE)
