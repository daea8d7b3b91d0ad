"""`make simulation`: many seeds on every core. ARGS="FIRST COUNT" chooses them."""

import sys
import time
import traceback
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

from tests.simulation.world import World


def run(seed):
    """Return what happened, and the traceback of a failure."""
    world = World(seed)
    try:
        world.run()
    except Exception:
        return Counter(), "\n".join([*map(str, world.faults.strikes), traceback.format_exc(-4)])
    return world.tally(), None


def main(first=0, num_seeds=10_000):
    seeds, started_s = range(first, first + num_seeds), time.monotonic()
    tally, failed = Counter(), []
    with ProcessPoolExecutor() as pool:
        for seed, (counts, error) in zip(seeds, pool.map(run, seeds, chunksize=5), strict=True):
            tally += counts
            if error:
                failed.append(seed)
                print(f"Seed {seed} failed:\n{error}", flush=True)
            if seed % 500 == 499:
                print(f"Up to seed {seed}: {len(failed)} failed.", flush=True)
    print(", ".join(f"{count:,} {name}" for name, count in tally.items()))
    seconds = time.monotonic() - started_s
    print(f"{num_seeds - len(failed):,} of {num_seeds:,} seeds passed, in {seconds:.0f} s.")
    return f"Failed: {failed}" if failed else None


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
