"""`make simulation`: many seeds on every core. ARGS="FIRST COUNT MODE..." chooses them."""

import sys
import time
import traceback
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial

from tests.simulation.world import STATE_SHAPES, World


def run(mode, seed):
    """Return what happened, and the traceback of a failure."""
    world = World(seed, mode)
    try:
        world.run()
    except Exception:
        return Counter(), "\n".join([*map(str, world.faults.strikes), traceback.format_exc(-4)])
    return world.tally(), None


def main(first="0", num_seeds="10000", *modes):
    failed = {mode: run_mode(mode, int(first), int(num_seeds)) for mode in modes or STATE_SHAPES}
    return f"Failed: {failed}" if any(failed.values()) else None


def run_mode(mode, first, num_seeds):
    print(f"The {mode} model", flush=True)
    seeds, started_s = range(first, first + num_seeds), time.monotonic()
    tally, failed = Counter(), []
    with ProcessPoolExecutor() as pool:
        results = pool.map(partial(run, mode), seeds, chunksize=5)
        for seed, (counts, error) in zip(seeds, results, strict=True):
            tally += counts
            if error:
                failed.append(seed)
                print(f"Seed {seed} failed:\n{error}", flush=True)
            if seed % 500 == 499:
                print(f"Up to seed {seed}: {len(failed)} failed.", flush=True)
    print(", ".join(f"{count:,} {name}" for name, count in tally.items()))
    seconds = time.monotonic() - started_s
    print(f"{num_seeds - len(failed):,} of {num_seeds:,} seeds passed, in {seconds:.0f} s.")
    return failed


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
