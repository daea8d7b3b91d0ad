"""What fairness gives and what it costs: `python -m benchmarks.fair_shares [TRACE...]`.

Real engines run on replay's virtual clock, so the figures are the same on every machine. The
tables are the ratio of work that weights 3 and 1 get, the cost in throughput, and the cost in hit
rate when each trace is replayed.
"""

import argparse
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from random import Random
from typing import NamedTuple

from warmfleet.cluster.commands.replay.setup import Setup
from warmfleet.cluster.commands.replay.simulator import Simulator
from warmfleet.cluster.commands.replay.trace import Trace, TraceRequest, read_trace
from warmfleet.cluster.commands.replay.worker import VirtualRunner, build_engine, engine_request
from warmfleet.worker.config import SchedulerConfig
from warmfleet.worker.protocol import Progress

BLOCK_SIZE = 16
WEIGHTS = {"heavy": 3.0, "light": 1.0}


class Sizes(NamedTuple):
    """The mean lengths of a tenant's requests. Each is within half of its mean."""

    prompt: int
    answer: int


class Contest(NamedTuple):
    heavy: Sizes
    light: Sizes
    measure: str  # The kind of work that is short
    max_running: int = 64
    cache_tokens: int = 512_000


CONTESTS = {
    "Decode-heavy": Contest(Sizes(50, 200), Sizes(50, 200), "output"),
    "Decode-heavy, 6 slots": Contest(Sizes(50, 50), Sizes(50, 50), "output", 6),
    "Decode-heavy, 1 slot": Contest(Sizes(20, 20), Sizes(20, 20), "output", 1),
    "Short answers against long ones": Contest(Sizes(50, 30), Sizes(50, 600), "output"),
    "Long answers against short ones": Contest(Sizes(50, 600), Sizes(50, 30), "output"),
    "Prefill-heavy": Contest(Sizes(3000, 2), Sizes(3000, 2), "prompt"),
    "Short prompts against long ones": Contest(Sizes(200, 2), Sizes(8000, 2), "prompt"),
    "Long prompts against short ones": Contest(Sizes(8000, 2), Sizes(200, 2), "prompt"),
    "A short cache": Contest(Sizes(600, 200), Sizes(600, 200), "output", 256, 16_000),
    "A short cache, unlike contexts": Contest(
        Sizes(200, 100), Sizes(1500, 100), "context", 256, 16_000
    ),
}


class Worker:
    """One engine, which is sent prompts that share nothing."""

    def __init__(self, config: SchedulerConfig, cache_tokens: int, seed: int) -> None:
        setup = Setup(cache_tokens=cache_tokens, scheduler=config)
        self._runner = VirtualRunner(setup, BLOCK_SIZE)
        self.engine = build_engine(setup, self._runner, BLOCK_SIZE)
        self.random, self.now_s = Random(seed), 0.0
        self.sent: list[tuple[str, int]] = []  # By request, its tenant and its prompt's length
        self._num_ids = 0

    def send(self, tenant: str, weight: float, sizes: Sizes) -> None:
        prompt, answer = (self.random.randint(mean // 2, 3 * mean // 2) for mean in sizes)
        first, self._num_ids = self._num_ids, self._num_ids + -(-prompt // BLOCK_SIZE)
        traced = TraceRequest(0, prompt, answer, list(range(first, self._num_ids)))
        request = engine_request(len(self.sent), traced, BLOCK_SIZE)
        self.sent.append((tenant, prompt))
        self.engine.submit(request._replace(tenant=tenant, weight=weight))

    def step(self) -> Progress:
        progress = self.engine.step(self.now_s)
        self.now_s += self._runner.take_work()[0]
        return progress


def work_ratio(contest: Contest, num_steps: int, seed: int, fairness: bool = True) -> float:
    """Keep both tenants' queues long, and compare their work after the first fifth of the steps."""
    config = SchedulerConfig(max_running=contest.max_running, fairness=fairness)
    worker = Worker(config, contest.cache_tokens, seed)
    sizes = {"heavy": contest.heavy, "light": contest.light}
    for _ in range(contest.max_running + 16):
        for tenant, weight in WEIGHTS.items():
            worker.send(tenant, weight, sizes[tenant])
    work: Counter[str] = Counter()
    lengths: Counter[int] = Counter()
    for step in range(num_steps):
        if step == num_steps // 5:
            work.clear()
        for output in worker.step().outputs:
            tenant, prompt = worker.sent[output.request_id]
            lengths[output.request_id] += 1
            length = lengths[output.request_id]
            done = {"output": 1, "prompt": prompt * (length == 1), "context": prompt + length}
            work[tenant] += done[contest.measure]
            if output.finish:
                worker.send(tenant, WEIGHTS[tenant], sizes[tenant])
    return work["heavy"] / work["light"]


MIXED = [Sizes(100, 400), Sizes(600, 200), Sizes(4000, 50), Sizes(1500, 300)]
BACKLOGS = {  # The tenants' sizes in turn, the number of tenants, and the cache's tokens
    "Decode-heavy": ([Sizes(100, 400)], 4, 512_000),
    "Prefill-heavy": ([Sizes(3000, 10)], 4, 512_000),
    "Mixed": (MIXED, 4, 512_000),
    "Mixed, a short cache": (MIXED, 4, 32_000),
    "Mixed, 200 tenants": (MIXED, 200, 512_000),
    "Mixed, 20 tenants, a short cache": (MIXED, 20, 32_000),
}


def serve_backlog(
    sizes: list[Sizes], num_tenants: int, cache_tokens: int, seed: int, fairness: bool
) -> tuple[float, int]:
    """Return the seconds and the preemptions that 1,200 requests take, with 400 open at once."""
    worker = Worker(SchedulerConfig(fairness=fairness), cache_tokens, seed)
    while len(worker.sent) < 1200 or worker.engine.busy:
        while len(worker.sent) < 1200 and len(worker.engine.groups) < 400:
            number = worker.random.randrange(num_tenants)
            worker.send(str(number), 1 + number % 3, sizes[number % len(sizes)])
        worker.step()
    return worker.now_s, worker.engine.load().total_preemptions


def replays(trace: Trace, options: argparse.Namespace) -> Iterator[tuple[object, ...]]:
    for workers in options.workers:
        for cache_tokens in options.cache_tokens:
            setup = Setup(workers, cache_tokens=cache_tokens)
            off = Simulator(trace, replace(setup, scheduler=SchedulerConfig(fairness=False))).run()
            for tenants in options.tenants:
                on = Simulator(trace, replace(setup, tenants=tenants)).run()
                yield (
                    *(workers, f"{cache_tokens:,}", tenants),
                    *(f"{run['hit_rate']:.2%}" for run in (off, on)),
                    f"{off['duration_s'] / on['duration_s'] - 1:+.1%}",
                    *(f"{run['ttft_mean_s']:.1f} s" for run in (off, on)),
                )


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", nargs="*", type=Path, help="Replay these, and do nothing else.")
    parser.add_argument("--seed", type=int, default=2)
    parser.add_argument("--last", type=int, default=3000, help="Of each trace's requests.")
    parser.add_argument("--workers", type=int, nargs="+", default=[8, 4])
    parser.add_argument("--cache-tokens", type=int, nargs="+", default=[512_000, 160_000])
    parser.add_argument("--tenants", type=int, nargs="+", default=[8])
    options = parser.parse_args()
    for path in options.traces:
        trace = read_trace(path)
        requests = trace.requests[-options.last :]
        requests = [it._replace(time_s=it.time_s - requests[0].time_s) for it in requests]
        print(f"\n{path.name}")
        row("workers", "cache", "tenants", "hits off", "on", "throughput", "TTFT off", "on")
        for cells in replays(Trace(trace.block_size, requests), options):
            row(*cells)
    if options.traces:
        return
    row("traffic", "tokens counted", "ratio", "without fairness")
    for name, contest in CONTESTS.items():
        ratios = (work_ratio(contest, 4000, options.seed, fairness) for fairness in (True, False))
        row(name, contest.measure, *(f"{ratio:.2f}" for ratio in ratios))
    print()
    row("traffic", "throughput with fairness", "preemptions", "without fairness")
    for name, backlog in BACKLOGS.items():
        on, off = (serve_backlog(*backlog, options.seed, fairness) for fairness in (True, False))
        row(name, f"{off[0] / on[0] - 1:+.1%}", on[1], off[1])


if __name__ == "__main__":
    main()
