"""Hit rates of the eviction policies: `python -m benchmarks.eviction [TRACE...]`.

One real engine serves a trace's prompts in order, with no outputs. Its clock follows the trace.
A trace is a file, or a name from `benchmarks.traffic`. The default is all of those.
"""

from typing import Annotated

import typer

from benchmarks.traffic import TRACES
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


def main(
    traces: Annotated[list[str] | None, typer.Argument()] = None,
    sizes: str = "1000,2000,4000,8000,16000",
) -> None:
    """Sizes are in units of 512 tokens. A cell is LRU's hit rate, our gain, and the gap closed."""
    print(f"| trace | {sizes.replace(',', ' | ')} | all sizes |")
    for name in traces or TRACES:
        gains = gaps = 0.0
        trace, cells = TRACES[name]() if name in TRACES else read_trace(name), []
        for size in map(int, sizes.split(",")):
            num_blocks = size * 512 // trace.block_size
            lru, ours, optimal = (
                100 * hit_rate(trace, hits)
                for hits in (
                    engine_hits(trace, num_blocks, "lru"),
                    engine_hits(trace, num_blocks, "conversation"),
                    optimal_hits(trace, num_blocks),
                )
            )
            closed = f"{(ours - lru) / (optimal - lru):.0%}" if optimal > lru + 1 else "no gap"
            cells.append(f"{lru:.1f} {ours - lru:+.1f} ({closed})")
            gains, gaps = gains + ours - lru, gaps + optimal - lru
        cells.append(f"{gains / gaps:.0%}" if gaps else "no gap")
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    typer.run(main)
