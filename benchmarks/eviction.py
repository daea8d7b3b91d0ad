"""Hit rates of the eviction policies: `python -m benchmarks.eviction TRACE...`.

One real engine serves a trace's prompts in order, with no outputs. Its clock follows the trace.
"""

from pathlib import Path

import typer

from warmfleet.cluster.commands.replay.references import hit_rate, optimal_hits
from warmfleet.cluster.commands.replay.setup import Setup
from warmfleet.cluster.commands.replay.trace import Trace, read_trace
from warmfleet.cluster.commands.replay.worker import VirtualRunner, build_engine, engine_request
from warmfleet.worker.config import Eviction, SchedulerConfig


def engine_hits(trace: Trace, num_blocks: int, eviction: Eviction) -> list[int]:
    """The leading blocks that each request finds."""
    size = trace.block_size
    scheduler = SchedulerConfig(max_batch_tokens=num_blocks * size, eviction=eviction)
    setup = Setup(cache_tokens=num_blocks * size, scheduler=scheduler)
    engine = build_engine(setup, VirtualRunner(setup, size), size)
    hits = []
    for number, traced in enumerate(trace.requests):
        engine.submit(engine_request(number, traced._replace(num_output_tokens=0), size))
        cached = sum(admitted.cached for admitted in engine.step(traced.time_s).admitted)
        assert not engine.busy
        hits.append(-(-cached // size))
    return hits


def main(traces: list[Path], sizes: str = "1000,3000,6000,10000,30000") -> None:
    for path in traces:
        trace = read_trace(path)
        num_ids = sum(len(request.ids) for request in trace.requests)
        print(f"{path.name}: percent of ids (of tokens)")
        print("| blocks | lru | conversation | optimal | gap closed |\n|---|---|---|---|---|")
        for num_blocks in map(int, sizes.split(",")):
            runs = [
                engine_hits(trace, num_blocks, "lru"),
                engine_hits(trace, num_blocks, "conversation"),
                optimal_hits(trace, num_blocks),
            ]
            lru, ours, optimal = map(sum, runs)
            rates = (f"{100 * sum(h) / num_ids:.2f} ({100 * hit_rate(trace, h):.2f})" for h in runs)
            closed = f"{(ours - lru) / (optimal - lru):.0%}" if optimal > lru else "no gap"
            print(f"| {num_blocks:,} | {' | '.join(rates)} | {closed} |", flush=True)


if __name__ == "__main__":
    typer.run(main)
