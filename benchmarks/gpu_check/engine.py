"""The whole engine, with graphs and overlap, on random weights: first right, then fast."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from itertools import count
from pathlib import Path
from random import Random
from time import perf_counter
from typing import Any, cast

import torch
from torch.profiler import ProfilerActivity, profile

from benchmarks.gpu_check.attention_speed import copy_bytes_per_s, matmul_flops
from benchmarks.gpu_check.common import (
    DEVICE,
    HALF,
    ON_GPU,
    Figure,
    eager_tuning,
    require_within,
)
from benchmarks.gpu_check.states import Tables
from warmfleet.kernels.gpu.backend import TritonKernels
from warmfleet.kernels.gpu.tuning import Tuning
from warmfleet.kernels.reference import ReferenceKernels
from warmfleet.worker.build import random_engine
from warmfleet.worker.config import Dtype, EngineConfig, SchedulerConfig
from warmfleet.worker.engine import Engine
from warmfleet.worker.model.census import take_census
from warmfleet.worker.model.config import ModelConfig, Quantization
from warmfleet.worker.model.loader import Form
from warmfleet.worker.model.transformer import Transformer
from warmfleet.worker.model.weights import random_weights
from warmfleet.worker.protocol import Output, Progress, Request, Sampling, hash_blocks, root_hash

BLOCK_SIZE = 16 if ON_GPU else 4
LOGPROB_TOLERANCES = {torch.float32: 1e-3, torch.float16: 0.02, torch.bfloat16: 0.15}
NUM_RUNNING, PROMPT, LONG_PROMPT, NUM_STEPS = (64, 512, 2048, 64) if ON_GPU else (2, 2, 3, 2)
MAX_TOKENS = 4 * NUM_STEPS + NUM_RUNNING // 2


class Driver:
    """Feeds an engine made-up prompts, and keeps what it answers."""

    def __init__(self, engine: Engine, config: EngineConfig, vocab_size: int) -> None:
        self.engine, self.config = engine, config
        self.prompts: dict[int, list[int]] = {}
        self.outputs: defaultdict[int, list[Output]] = defaultdict(list)
        self.host_hits = 0
        self._vocab_size, self._random, self._ids = vocab_size, Random(0), count()

    def text(self, num_tokens: int) -> list[int]:
        return self._random.choices(range(self._vocab_size), k=num_tokens)

    def submit(self, tokens: list[int], sampling: Sampling) -> int:
        root, request_id = root_hash("gpu-check"), next(self._ids)
        hashes = hash_blocks(root, tokens, BLOCK_SIZE)
        self.engine.submit(Request(request_id, root, tokens, hashes, sampling))
        self.prompts[request_id] = tokens
        return request_id

    def step(self) -> Progress:
        progress = self.engine.step(perf_counter())
        assert not progress.failures, progress.failures
        self.host_hits += sum(admitted.host for admitted in progress.admitted)
        for output in progress.outputs:
            self.outputs[output.request_id].append(output)
        return progress

    def drain(self) -> None:
        while self.engine.busy:
            self.step()

    @contextmanager
    def decoding(self, num_requests: int, sampling: Sampling) -> Iterator[None]:
        """Keep so many new requests decoding."""
        ids = [self.submit(self.text(PROMPT), sampling) for _ in range(num_requests)]
        while any(len(self.outputs[request_id]) < 2 for request_id in ids):
            self.step()
        yield
        assert self.engine.load().num_running == num_requests, "the batch shrank while timed"
        for request_id in ids:
            self.engine.abort(request_id)
        self.drain()


def check_engine(shape: ModelConfig, dtype: torch.dtype, **options: Any) -> float:
    """Return the worst logprob's distance from a float32 pass of the reference kernels.

    The traffic has chunked prefill, a shared prefix, padded batches and a return from host memory.
    `options` are those of `EngineConfig`.
    """
    shape = replace(shape, num_layers=min(shape.num_layers, 3), max_model_len=16 * BLOCK_SIZE)
    limits = SchedulerConfig(
        BLOCK_SIZE, max_batch_tokens=2 * BLOCK_SIZE, max_running=8, eviction="lru"
    )
    if shape.layer_types:
        return _check_with_states(shape, dtype, limits, **options)
    driver = _start(
        shape, dtype, limits, 13 * BLOCK_SIZE, 32 * BLOCK_SIZE, eager_tuning(), **options
    )
    system, greedy = driver.text(2 * BLOCK_SIZE + 1), Sampling(max_tokens=1, logprobs=1)
    with _no_waiting_for_the_gpu(driver.config), closing(driver.engine):
        driver.submit(system, greedy)
        driver.drain()
        for max_tokens in (6, 5, 5, 4, 4):
            driver.submit(system + driver.text(1), greedy._replace(max_tokens=max_tokens))
        driver.drain()
        driver.submit(driver.text(12 * BLOCK_SIZE + 1), greedy)  # Pushes all the others out.
        driver.drain()
        driver.submit(system + driver.text(2), greedy)
        driver.drain()
    assert driver.host_hits, "nothing came back from host memory"
    # A key that differs from the reference's in its last bit may round to another FP8 number.
    tolerance = LOGPROB_TOLERANCES[dtype] * (2 if driver.config.kv_cache_dtype == "fp8" else 1)
    return require_within(_logprob_error(driver, shape, dtype), tolerance)


def _check_with_states(
    shape: ModelConfig, dtype: torch.dtype, limits: SchedulerConfig, **options: Any
) -> float:
    """The same traffic, in a pool with room for about five states."""
    shape = replace(shape, window=shape.window and BLOCK_SIZE + 3)
    layout = Transformer(shape, random_weights(shape, dtype, DEVICE), ReferenceKernels()).layout(
        BLOCK_SIZE
    )
    num_tokens = (13 + 5 * layout.recurrent_blocks + 15 * layout.row_blocks) * BLOCK_SIZE
    driver = _start(shape, dtype, limits, num_tokens, 8 * num_tokens, eager_tuning(), **options)
    system, greedy = driver.text(2 * BLOCK_SIZE + 1), Sampling(max_tokens=3, logprobs=1)
    with _no_waiting_for_the_gpu(driver.config), closing(driver.engine):
        for _ in range(3):
            driver.submit(system + driver.text(1), greedy)
        driver.drain()
        for _ in range(6):  # They push the others out.
            driver.submit(driver.text(3 * BLOCK_SIZE), greedy)
            driver.drain()
        driver.submit(driver.prompts[0], greedy)
        driver.drain()
    assert driver.host_hits, "no state came back from host memory"
    return require_within(_logprob_error(driver, shape, dtype), LOGPROB_TOLERANCES[dtype])


def engine_speed(shape: ModelConfig, has_targets: bool) -> list[Figure]:
    bandwidth, flops = copy_bytes_per_s(), matmul_flops()
    driver = _start_timed(shape)
    queries, keys = shape.num_heads * shape.head_dim, shape.num_kv_heads * shape.head_dim
    qkv = (queries + 2 * keys) * shape.hidden_size
    layer = qkv + (queries + 3 * shape.intermediate_size) * shape.hidden_size
    weight_bytes = (shape.num_layers * layer + shape.vocab_size * shape.hidden_size) * HALF.itemsize
    # Attention is not counted, nor the rest of the last layer, which only a prompt's end needs.
    token_flops = 2 * ((shape.num_layers - 1) * layer + qkv)

    with driver.decoding(1, Sampling(MAX_TOKENS)):
        alone = _decode_rate(driver)
    prefill = _prefill_rate(driver)
    with driver.decoding(NUM_RUNNING, Sampling(MAX_TOKENS, temperature=0.7, top_p=0.9)):
        together = _decode_rate(driver)
        gaps, span = _gaps(driver)

    decode_share, prefill_share = alone * weight_bytes / bandwidth, prefill * token_flops / flops
    batch, long_gaps = f"engine, {NUM_RUNNING} requests", [gap for gap in gaps if gap > 10]
    figures = [
        Figure("engine, one request", alone, "tokens/s"),
        Figure("engine, one request", 100 * decode_share, "% of the weights' rate", at_least=80),
        Figure("engine, prefill", prefill, "tokens/s"),
        Figure("engine, prefill", 100 * prefill_share, "% of the product's rate", at_least=75),
        Figure(batch, together, "tokens/s"),
        Figure(batch, 100 * sum(gaps) / span, "% idle", under=5),
        Figure(batch, 100 * sum(long_gaps) / span, "% idle in gaps over 10 us"),
    ]
    return figures if has_targets else [Figure(*figure[:3]) for figure in figures]


def quantized_speed(shape: ModelConfig, quantization: Quantization) -> list[Figure]:
    driver = _start_timed(shape, quantization)
    with driver.decoding(1, Sampling(MAX_TOKENS)):
        alone = _decode_rate(driver)
    prefill = _prefill_rate(driver)
    with driver.decoding(NUM_RUNNING, Sampling(MAX_TOKENS, temperature=0.7, top_p=0.9)):
        together = _decode_rate(driver)
    return [
        Figure("engine, one request", alone, "tokens/s"),
        Figure("engine, prefill", prefill, "tokens/s"),
        Figure(f"engine, {NUM_RUNNING} requests", together, "tokens/s"),
    ]


def _start_timed(shape: ModelConfig, quantization: Quantization | None = None) -> Driver:
    limits = SchedulerConfig(BLOCK_SIZE, max_running=NUM_RUNNING)
    cache_tokens = NUM_RUNNING * (PROMPT + MAX_TOKENS + BLOCK_SIZE)
    return _start(shape, HALF, limits, cache_tokens, 0, None, quantization=quantization)


def _start(
    shape: ModelConfig,
    dtype: torch.dtype,
    limits: SchedulerConfig,
    cache_tokens: int,
    host_cache_tokens: int,
    tuning: Tuning | None,
    **options: Any,
) -> Driver:
    config = EngineConfig(
        Path(),
        device="cuda" if ON_GPU else "cpu",
        dtype=cast(Dtype, str(dtype).removeprefix("torch.")),
        cache_tokens=cache_tokens,
        host_cache_tokens=host_cache_tokens,
        scheduler=limits,
        **options,
    )
    engine = random_engine(
        config, shape, TritonKernels(tuning), overlaps=True, graphs=not config.one_device
    )
    return Driver(engine, config, shape.vocab_size)


@contextmanager
def _no_waiting_for_the_gpu(config: EngineConfig) -> Iterator[None]:
    """Make PyTorch raise at any call that waits for a stream. Waiting for an event is allowed."""
    if ON_GPU and not config.one_device:  # Ranks on one GPU add up on the host.
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        if ON_GPU:
            torch.cuda.set_sync_debug_mode("default")


def _logprob_error(driver: Driver, shape: ModelConfig, dtype: torch.dtype) -> float:
    """Hold each token's logprob against the reference's for that token, and for its best one."""
    weights, kernels = random_weights(shape, dtype, DEVICE), ReferenceKernels()
    form = Form(driver.config.quantization, driver.config.kv_cache_dtype)
    census = take_census(shape, lambda name, size: weights(name, size).float(), form)
    model = Transformer(shape, census, kernels)
    errors = []
    for request_id, prompt in driver.prompts.items():
        outputs = driver.outputs[request_id]
        assert outputs[-1].finish == "length"
        tokens = torch.tensor([*prompt, *(output.token for output in outputs)], device=DEVICE)
        tables = Tables(model.layout(BLOCK_SIZE))
        batch = tables.batch([(0, 0, len(tokens), ())])
        kv = model.new_kv(tables.num_blocks(), BLOCK_SIZE)
        hidden = model.forward(tokens, kv, kernels.plan(batch, model.heads, BLOCK_SIZE))
        expected = model.logits(hidden[len(prompt) - 1 : -1]).log_softmax(1)
        for row, output in zip(expected, outputs, strict=True):
            assert output.score is not None
            errors += [row[output.token] - output.score.logprob, row.max() - output.score.logprob]
    return torch.stack(errors).abs().max().item()


def _decode_rate(driver: Driver) -> float:
    start = perf_counter()
    num_tokens = sum(len(driver.step().outputs) for _ in range(NUM_STEPS))
    return num_tokens / (perf_counter() - start)


def _prefill_rate(driver: Driver) -> float:
    def run(prompts: Sequence[list[int]]) -> float:
        start = perf_counter()
        for prompt in prompts:
            driver.submit(prompt, Sampling(max_tokens=1))
        driver.drain()
        return len(prompts) * LONG_PROMPT / (perf_counter() - start)

    run([driver.text(LONG_PROMPT)])
    return run([driver.text(LONG_PROMPT) for _ in range(NUM_RUNNING // 4 or 1)])


def _gaps(driver: Driver) -> tuple[list[float], float]:
    """Profile some steps. Return the gaps in the device's work and their span, in microseconds."""
    with profile(activities=[ProfilerActivity.CUDA if ON_GPU else ProfilerActivity.CPU]) as trace:
        for _ in range(NUM_STEPS // 2):
            driver.step()
    events = (event for event in trace.events() if event.device_type.name == DEVICE.type.upper())
    spells = sorted((event.time_range.start, event.time_range.end) for event in events)
    assert spells, "the profiler saw no work on the device"
    spells = spells[len(spells) // 4 :]  # The queue ran dry while the profiler started.
    gaps, busy_until = [], spells[0][0]
    for start, end in spells:
        gaps.append(max(start - busy_until, 0))
        busy_until = max(busy_until, end)
    return gaps, busy_until - spells[0][0]
