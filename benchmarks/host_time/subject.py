"""Times one version of the engine over the stub driver, whenever a line of input names a case.

It runs against older commits too, so it uses only what they offer. Tensors lie on the CPU, and the
model has Qwen3-4B's layers and heads but almost no width. Kernels and products compute nothing, a
graph's replay is free, and all logits are the same.
"""

import ctypes
import gc
import json
import os
import sys
from collections.abc import Callable
from itertools import count
from pathlib import Path
from random import Random
from statistics import median
from time import thread_time
from typing import Any
from unittest.mock import patch

import torch
import triton
from triton.backends.nvidia.driver import CudaDriver

from warmfleet.kernels.gpu import sampling
from warmfleet.kernels.gpu.backend import TritonKernels
from warmfleet.kernels.gpu.tuning import tuning_for
from warmfleet.worker import build
from warmfleet.worker.config import EngineConfig, SchedulerConfig
from warmfleet.worker.engine import Engine
from warmfleet.worker.model.config import ModelConfig
from warmfleet.worker.model.transformer import Transformer
from warmfleet.worker.protocol import Request, Sampling, hash_blocks, root_hash
from warmfleet.worker.runner import graphs

SHAPE = ModelConfig(36, 16, 16, 32, 8, 2, 128, 16384, head_norms=True)
BLOCK_SIZE, NUM_RUNNING, CONTEXT, PROMPT = 16, 256, 8000, 32
CHAT = Sampling(4000, temperature=0.7, top_p=0.8, top_k=20)
NUM_LAUNCHES = ctypes.c_long.in_dll(ctypes.CDLL("libcuda.so.1"), "num_launches")


def start_engine() -> Engine:
    driver: Any = CudaDriver()
    driver.get_current_device, driver.get_current_stream = lambda: 0, lambda _: 0
    driver.get_device_capability = lambda _: (9, 0)
    triton.runtime.driver.set_active(driver)
    torch.set_num_threads(1)
    graphs_class: Any = vars(graphs).get("StepGraphs") or vars(graphs)["DecodeGraphs"]
    capture, pick = graphs_class.__init__, sampling.pick

    def capture_free_replays(self: Any, *arguments: Any) -> None:
        capture(self, *arguments)
        self._forwards = {key: _returning(each()) for key, each in self._forwards.items()}

    for owner, name, replacement in (
        (graphs_class, "__init__", capture_free_replays),
        (torch.nn.functional, "linear", _no_product),
        (torch.Tensor, "addmm_", lambda residual, *_, **__: residual),
        (build, "_sampling", lambda _: sampling),
        (sampling, "pick", lambda *arguments: pick(*arguments).zero_()),
        (Transformer, "logits", lambda _, hidden: torch.zeros(len(hidden), SHAPE.vocab_size)),
    ):
        patch.object(owner, name, replacement).start()
    config = EngineConfig(
        Path(),
        dtype="float16",
        cache_tokens=NUM_RUNNING * (CONTEXT + 1000),
        scheduler=SchedulerConfig(BLOCK_SIZE, max_running=NUM_RUNNING, draft_tokens=0),
    )
    kernels = TritonKernels(tuning_for((9, 0), 132))
    return build.random_engine(config, SHAPE, kernels, overlaps=True, graphs=True)


def _no_product(x: torch.Tensor, weight: torch.Tensor, bias: object = None) -> torch.Tensor:
    return x.new_empty(len(x), len(weight))


def _returning(hidden: torch.Tensor) -> Callable[[], torch.Tensor]:
    return lambda: hidden


class Bench:
    """Each case returns the median milliseconds of a step, and the kernels that it launches."""

    def __init__(self) -> None:
        self._engine, self._random, self._ids = start_engine(), Random(0), count()
        self._running: list[int] = []
        self._system = self._text(CONTEXT - PROMPT)
        self._submit(self._system, CHAT._replace(max_tokens=1))
        self._drain()

    def prefill(self) -> tuple[float, int]:
        return self._time_prompts([])

    def cached(self) -> tuple[float, int]:
        return self._time_prompts(self._system)

    def fill(self, is_shared: bool) -> None:
        """Start the requests that `decode` times, in place of any that are running."""
        for request_id in self._running:
            self._engine.abort(request_id)
        self._drain()
        start = self._system if is_shared else []
        # Those that start first must not be far ahead when the last one does.
        prompts = [start + self._text(CONTEXT - len(start)) for _ in range(NUM_RUNNING)]
        for prompt in prompts:
            self._submit(prompt, CHAT._replace(max_tokens=1))
        self._drain()
        self._running = [self._submit(prompt, CHAT) for prompt in prompts]
        while len(self._engine.step(0.0).outputs) < NUM_RUNNING:
            pass
        gc.freeze()

    def decode(self) -> tuple[float, int]:
        times = [self._time(lambda: self._engine.step(0.0)) for _ in range(3 * BLOCK_SIZE)]
        assert self._engine.load().num_running == NUM_RUNNING, "the batch shrank while timed"
        return _median(times)

    def _time_prompts(self, start: list[int]) -> tuple[float, int]:
        """From a prompt's first step until its token has landed."""
        times = []
        for _ in range(20):
            self._submit(start + self._text(PROMPT), CHAT._replace(max_tokens=1))
            times.append(self._time(self._drain))
        return _median(times)

    def _time(self, work: Callable[[], object]) -> tuple[float, int]:
        launches, started_s = NUM_LAUNCHES.value, thread_time()
        work()
        return 1000 * (thread_time() - started_s), NUM_LAUNCHES.value - launches

    def _text(self, num_tokens: int) -> list[int]:
        return self._random.choices(range(SHAPE.vocab_size), k=num_tokens)

    def _submit(self, tokens: list[int], settings: Sampling) -> int:
        root, request_id = root_hash("host time"), next(self._ids)
        hashes = hash_blocks(root, tokens, BLOCK_SIZE)
        self._engine.submit(Request(request_id, root, tokens, hashes, settings))
        return request_id

    def _drain(self) -> None:
        while self._engine.busy:
            assert not self._engine.step(0.0).failures


def _median(times: list[tuple[float, int]]) -> tuple[float, int]:
    return median(ms for ms, _ in times), max(launches for _, launches in times)


if __name__ == "__main__":
    assert build.__file__.startswith(os.environ["PYTHONPATH"]), "an installed copy hides the tree"
    bench = Bench()
    for line in sys.stdin:
        name, *arguments = json.loads(line)
        print(json.dumps(getattr(bench, name)(*arguments)), flush=True)
