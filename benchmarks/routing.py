"""The routing figures: the rules compared, one decision's time, and a growing fleet.

python -m benchmarks.routing [rules] [decision] [scale]
"""

import argparse
import time
import tracemalloc
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from itertools import product
from random import Random
from statistics import mean, median, quantiles
from typing import Any

from benchmarks.routing_traces import overlaid
from benchmarks.traffic import TRACES, at_load, pooled_rate
from warmfleet.cluster.commands.replay.peers import PEER_RULES
from warmfleet.cluster.commands.replay.setup import Setup
from warmfleet.cluster.commands.replay.simulator import Simulator
from warmfleet.router.routing.index import Index
from warmfleet.router.routing.placement import Placer
from warmfleet.worker.config import SchedulerConfig
from warmfleet.worker.protocol import Admitted, Capacity, Load

LRU = SchedulerConfig(eviction="lru", fairness=False)
LIVE_BLOCK_SIZE = SchedulerConfig.block_size


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def compare_rules(options: argparse.Namespace) -> None:
    """One row for each trace and load: our rule, and the best of the others by each measure."""
    row(
        *("trace", "load", "hit rate", "of pooled", "points from best", "first token s"),
        *("of best", "of best that pulls", "between tokens ms", "of best"),
    )
    cases = product(options.traces, options.loads, [options])
    with ProcessPoolExecutor(options.jobs) as pool:
        for cells in pool.map(_compare, cases):
            row(*cells)


def _compare(case: tuple[str, float, argparse.Namespace]) -> list[str]:
    name, load, options = case
    setup = Setup(8, options.routers, options.cache_tokens, scheduler=LRU)
    trace = at_load(TRACES[name](), load, setup)
    ours = Simulator(trace, setup).run()
    assert not ours["rejected"]
    plain, pulling = (
        {it: Simulator(trace, replace(setup, routing=it, kv_pull=pulls)).run() for it in PEER_RULES}
        for pulls in (False, True)
    )

    def against(key: str, results: dict[str, dict[str, Any]]) -> str:
        best = min(results, key=lambda rule: results[rule][key])
        return f"{ours[key] / results[best][key]:.2f} ({best})"

    warmest = max(plain, key=lambda rule: plain[rule]["hit_rate"])
    return [
        *(name, str(load), f"{ours['hit_rate']:.1%}"),
        f"{ours['hit_rate'] / pooled_rate(trace, setup):.1%}",
        f"{100 * (ours['hit_rate'] - plain[warmest]['hit_rate']):+.1f} ({warmest})",
        f"{ours['ttft_mean_s']:.2f}",
        *(against("ttft_mean_s", plain), against("ttft_mean_s", pulling)),
        *(f"{1000 * ours['tbt_mean_s']:.0f}", against("tbt_mean_s", plain)),
    ]


def random_hashes(random: Random, count: int) -> list[int]:
    return [random.getrandbits(64) for _ in range(count)]


def time_decisions(options: argparse.Namespace) -> None:
    """Time all that a placer does for a 32,000-token prompt, with a million index entries."""
    random, placer, num_blocks = Random(0), Placer(LIVE_BLOCK_SIZE), 32_000 // LIVE_BLOCK_SIZE
    common, everywhere = random_hashes(random, 60), random_hashes(random, num_blocks - 60)
    chats = []
    for number in range(64):
        own = [common + random_hashes(random, num_blocks - 160) for _ in range(8)]
        chats += own
        placer.add_worker(f"w{number}", Capacity(LIVE_BLOCK_SIZE, 20_000, 0, 131_072, 256))
        placer.index.replace(f"w{number}", set(everywhere).union(*own))
        placer.report(f"w{number}", Load(8, 1, random.randrange(20_000), 100_000, 0, 0, 0, 0, 6e3))

    def unknown() -> list[int]:
        return common + random_hashes(random, num_blocks - 60)

    cases: list[tuple[str, Callable[[], list[int]], bool]] = [
        ("every worker holds it", lambda: common + everywhere, True),
        ("one worker holds most of it", lambda: chats.pop() + random_hashes(random, 100), True),
        ("only its common prefix is known", unknown, True),
        ("the same, while no events arrive", unknown, False),
    ]
    print(f"{sum(placer.index.num_blocks(f'w{n}') for n in range(64)):,} entries")
    row("prompt", "median ms", "p99 ms")
    for name, make_hashes, has_events in cases:
        times = [_time_decision(placer, make_hashes(), has_events) for _ in range(500)]
        row(name, f"{1000 * median(times):.2f}", f"{1000 * quantiles(times, n=100)[-1]:.2f}")


def _time_decision(placer: Placer, hashes: list[int], has_events: bool) -> float:
    started_s = time.perf_counter()
    placement = placer.place(hashes, 32_000, 0.0)
    assert placement is not None
    placer.received(placement)
    placer.admit(placement, Admitted(0, placement.expected_tokens, 0, 0))
    placer.first_token(placement)
    placer.finish(placement)
    elapsed_s = time.perf_counter() - started_s
    if has_events:  # The new blocks come and go, so the index keeps its size.
        new_blocks = hashes[placement.announced_blocks :]
        placer.index.apply(placement.worker_id, new_blocks, [])
        placer.index.apply(placement.worker_id, [], new_blocks)
    return elapsed_s


def bytes_per_entry(num_blocks: int) -> float:
    index = Index()
    tracemalloc.start()
    index.replace("w", random_hashes(Random(0), num_blocks))
    size, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return size / num_blocks


def timed(function: Callable[..., Any], times: list[float]) -> Callable[..., Any]:
    def call(*arguments: Any, **options: Any) -> Any:
        started_s = time.thread_time()
        result = function(*arguments, **options)
        times.append(time.thread_time() - started_s)
        return result

    return call


def scale(options: argparse.Namespace) -> None:
    """Grow the traffic with the fleet. Events and memory are converted to live blocks."""
    conversation, duration_s = TRACES["conversation"](), 240
    live_blocks = conversation.block_size / LIVE_BLOCK_SIZE
    entry_bytes = bytes_per_entry(Setup.cache_tokens // LIVE_BLOCK_SIZE)
    print(f"{entry_bytes:.0f} bytes for each entry of a mirror")
    row("workers", "routers", "requests", "of pooled", "TTFT s", "decision ms", "kB/s", "mirror MB")
    for workers, routers in ((8, 1), (64, 2), (256, 8)):
        trace = overlaid(conversation, workers // 8, duration_s)
        setup = Setup(workers, routers, scheduler=LRU)
        simulator, times = Simulator(trace, setup), list[float]()
        for placer in simulator.placers:
            placer.place = timed(placer.place, times)  # type: ignore[method-assign]
        result = simulator.run()
        entries = sum(map(simulator.placers[0].index.num_blocks, simulator.nodes))
        row(
            *(workers, routers, result["requests"]),
            f"{result['hit_rate'] / pooled_rate(trace, setup):.1%}",
            f"{result['ttft_mean_s']:.2f}",
            f"{1000 * mean(times):.2f}",
            f"{8 * result['index_event_hashes'] * live_blocks / duration_s / 1e3:.0f}",
            f"{entries * live_blocks * entry_bytes / 1e6:.0f}",
        )


def main() -> None:
    parts = {"rules": compare_rules, "decision": time_decisions, "scale": scale}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}; the default is all")
    parser.add_argument("--traces", nargs="+", choices=TRACES, default=list(TRACES))
    parser.add_argument("--loads", nargs="+", type=float, default=[0.1, 0.5, 0.85, 1.2])
    parser.add_argument("--cache-tokens", type=int, default=Setup.cache_tokens)
    parser.add_argument("--jobs", type=int, help="processes; by default one for each core")
    parser.add_argument("--routers", type=int, default=1)
    options = parser.parse_args()
    if unknown := set(options.parts) - set(parts):
        parser.error(f"there is no part named {unknown.pop()!r}")
    for name in options.parts or parts:
        parts[name](options)


if __name__ == "__main__":
    main()
