"""What the engine's own decisions cost: `python -m benchmarks.scheduler`.

The runner computes nothing, so all the time is the scheduler's and the cache's.
"""

import gc
import resource
from itertools import count
from random import Random
from statistics import mean, median, quantiles
from time import perf_counter, thread_time

from benchmarks.standin import EmptyRunner
from warmfleet.worker.config import SchedulerConfig
from warmfleet.worker.engine import Engine
from warmfleet.worker.protocol import Request, Sampling, hash_blocks
from warmfleet.worker.step import STATELESS, Drawn, StateShape, Step, StepResult

ROOT = b"benchmark"
BLOCK_SIZE = 16
SYSTEM_PROMPT = list(range(4 * BLOCK_SIZE))
QWEN35_27B = StateShape(recurrent_blocks=147)  # A state is as large as 2,350 tokens' KV.

_request_ids = count()


class IdleRunner(EmptyRunner):
    overlaps = True

    def __init__(self, num_blocks: int, state_shape: StateShape = STATELESS) -> None:
        self.num_blocks, self.state_shape = num_blocks, state_shape
        self._steps: list[Step] = []

    def forced(self, sequence_id: int) -> None:
        """With this the engine keeps answers for drafts, though the batch is too full for any."""

    def launch(self, step: Step) -> None:
        self._steps.append(step)

    def collect(self) -> StepResult:
        return StepResult([Drawn(7)] * len(self._steps.pop(0).spans), [])  # No span draws twice.


def new_request(random: Random, num_tokens: int, max_tokens: int) -> Request:
    """Every prompt branches off one system prompt, which makes the most siblings."""
    tokens = SYSTEM_PROMPT + list(memoryview(random.randbytes(2 * num_tokens)).cast("H"))
    hashes = hash_blocks(ROOT, tokens, BLOCK_SIZE)
    return Request(next(_request_ids), ROOT, tokens, hashes, Sampling(max_tokens))


def full_engine(
    random: Random, num_blocks: int, shape: StateShape = STATELESS
) -> tuple[Engine, list[Request]]:
    """Return an engine whose every block is cached, and a sample of its latest prompts."""
    gc.collect()  # An earlier engine would count toward the peak memory.
    engine = Engine(SchedulerConfig(max_batch_tokens=8192), IdleRunner(num_blocks, shape))
    sample = []
    while engine.pool.free:
        request = new_request(random, 1024, 0)
        engine.submit(request)
        while engine.busy:
            engine.step(perf_counter())
        if random.random() < 10_000 / num_blocks:
            sample.append(request)
    return engine, sample[2:]


def time_steps(
    random: Random,
    num_outputs: int,
    num_steps: int = 1000,
    shape: StateShape = STATELESS,
    num_tenants: int = 1,
) -> None:
    """Time steps with a full cache, prompts of about 560 tokens and a queue that never shrinks."""
    num_blocks = 256 * (700 + num_outputs) // BLOCK_SIZE + 256 * shape.recurrent_blocks
    engine, _ = full_engine(random, num_blocks, shape)
    times_ms, running, admitted = [], [], []
    for _ in range(num_outputs + num_steps):
        for _ in range(1000 - engine.load().num_waiting):
            max_tokens = random.randint(num_outputs // 5, 9 * num_outputs // 5)
            request = new_request(random, random.randint(100, 900), max_tokens)
            engine.submit(request._replace(tenant=str(request.id % num_tenants)))
        start = thread_time()
        admitted.append(len(engine.step(perf_counter()).admitted))
        times_ms.append(1e3 * (thread_time() - start))
        engine.take_events()
        running.append(engine.load().num_running)
    del times_ms[:-num_steps], running[:-num_steps], admitted[:-num_steps]
    decoding_ms = [ms for ms, number in zip(times_ms, admitted, strict=True) if not number]
    print(
        f"answers of {num_outputs:,} tokens, states of {shape.recurrent_blocks} blocks, "
        f"{mean(running):.0f} running, 1,000 waiting, {num_tenants:,} tenants, "
        f"{mean(admitted):.2f} admissions a step: median {median(times_ms):.2f} ms, "
        f"mean {mean(times_ms):.2f} ms, p99 {quantiles(times_ms, n=100)[-1]:.2f} ms, "
        f"median without an admission {median(decoding_ms):.2f} ms"
    )


def time_cache(random: Random, num_blocks: int) -> None:
    engine, sample = full_engine(random, num_blocks)
    lookups, evictions = [], []
    for request in sample:
        start = perf_counter()
        match = engine.cache.lookup(ROOT, request.tokens)
        lookups.append((perf_counter() - start) / len(match.path))
    gc.collect()  # The first one also frees what earlier runs left.
    start = perf_counter()
    gc.collect()
    collection_ms = 1e3 * (perf_counter() - start)
    for _ in range(100):
        start = perf_counter()
        for _ in range(64):
            engine.pool.allocate()
        evictions.append((perf_counter() - start) / 64)
    print(
        f"{num_blocks:>9,} blocks: lookup {1e6 * median(lookups):.2f} µs a block, "
        f"eviction {1e6 * median(evictions):.2f} µs a block, "
        f"full garbage collection {collection_ms:.0f} ms, "
        f"peak memory {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10} MiB"
    )


if __name__ == "__main__":
    time_steps(Random(0), 250)
    time_steps(Random(0), 1000)
    time_steps(Random(0), 250, shape=QWEN35_27B)
    time_steps(Random(0), 250, num_tenants=8)
    time_steps(Random(0), 250, num_tenants=1000)
    time_cache(Random(0), 10_000)
    time_cache(Random(0), 1_000_000)
