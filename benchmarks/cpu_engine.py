"""One CPU engine's speed, with no server around it: `python -m benchmarks.cpu_engine`.

`--against FOLDER` also measures the package `warmfleet` in that folder, in alternating turns.
Drafts are off, since a model that is given random tokens soon loops.
"""

import multiprocessing
import sys
from itertools import count
from multiprocessing.connection import Connection
from pathlib import Path
from random import Random
from statistics import median
from time import perf_counter
from typing import TYPE_CHECKING, Any, NamedTuple

import typer

from benchmarks.servers import MODEL, download, spread

if TYPE_CHECKING:
    from warmfleet.worker.engine import Engine

OUTPUT_TOKENS = 8  # Short turns see less of the machine's drift.


class Case(NamedTuple):
    name: str
    num_requests: int
    shared: int  # Tokens of their prompts
    own: int
    decodes: bool = True


CASES = [
    Case("prefill 512", 1, 0, 512, decodes=False),
    Case("prefill 256 after 4000", 1, 4000, 256, decodes=False),
    Case("decode 1 after 512", 1, 0, 512),
    Case("decode 4", 4, 0, 512),
    Case("decode 16", 16, 0, 512),
    Case("decode 16 sharing 2000", 16, 2000, 64),
    Case("decode 1 after 4000", 1, 0, 4000),
]

_request_ids = count()


def run(engine: "Engine", prompts: list[list[int]], max_tokens: int) -> list[tuple[float, int]]:
    """Serve the prompts together. Return each step's seconds and its number of new tokens."""
    from warmfleet.worker.protocol import Request, Sampling, hash_blocks, root_hash

    root = root_hash("benchmark")
    for tokens in prompts:
        hashes = hash_blocks(root, tokens, engine.capacity.block_size)
        engine.submit(Request(next(_request_ids), root, tokens, hashes, Sampling(max_tokens)))
    steps = []
    while engine.busy:
        start_s = perf_counter()
        progress = engine.step(start_s)
        steps.append((perf_counter() - start_s, len(progress.outputs)))
        assert not progress.failures, progress.failures
    return steps


def measure(engine: "Engine", case: Case, turn: int) -> float:
    """Tokens a second. What is not timed is the same in every turn, and so is cached."""
    prefix = Random(case.name).choices(range(1000), k=case.shared)
    rng = Random(f"{case.name} {0 if case.decodes else turn}")
    prompts = [prefix + rng.choices(range(1000), k=case.own) for _ in range(case.num_requests)]
    run(engine, [[*prefix, 0]], 1)
    prefill_s = sum(seconds for seconds, _ in run(engine, prompts, 1))
    if not case.decodes:
        return case.own / prefill_s
    steps = run(engine, prompts, OUTPUT_TOKENS)
    return len(prompts) / median(seconds for seconds, drawn in steps if drawn == len(prompts))


def serve(orders: Connection, source: Path | None, folder: Path, options: dict[str, Any]) -> None:
    if source:
        sys.path.insert(0, str(source))
    from warmfleet.worker.build import build_engine
    from warmfleet.worker.config import EngineConfig

    assert not source or Path(build_engine.__code__.co_filename).is_relative_to(source)
    start_s = perf_counter()
    engine = build_engine(EngineConfig(folder, cache_tokens=10_240, **options))
    engine.scheduler.drafts = None  # An older package has no setting for this.
    orders.send(perf_counter() - start_s)
    while True:
        orders.send(measure(engine, *orders.recv()))


def start(source: Path | None, folder: Path, options: dict[str, Any]) -> Connection:
    processes = multiprocessing.get_context("spawn")
    ours, theirs = processes.Pipe()
    processes.Process(target=serve, args=(theirs, source, folder, options), daemon=True).start()
    theirs.close()
    print(f"{'load and warm up':24}{ours.recv():.1f} s")
    return ours


def main(
    model: str = MODEL,
    dtype: str = "bfloat16",
    threads: int | None = None,
    quantization: str | None = None,
    kv_cache_dtype: str = "auto",
    deterministic: bool = False,
    against: Path | None = None,
    turns: int = 21,
    only: str = typer.Option("", help="Only the cases whose names contain this."),
) -> None:
    folder = download(model)
    options = {"dtype": dtype, "num_threads": threads, "quantization": quantization}
    options["kv_cache_dtype"] = kv_cache_dtype
    engines = [start(None, folder, options | {"deterministic": deterministic})]
    engines += [start(against.resolve(), folder, options)] if against else []
    for case in (case for case in CASES if only in case.name):
        runs: list[list[float]] = [[] for _ in engines]
        for turn in range(turns):
            for engine, rates in list(zip(engines, runs, strict=True))[:: (-1) ** turn]:
                engine.send((case, turn))
                rates.append(engine.recv())
        ours, *others = runs
        line = f"{case.name:24}{spread(ours, 0)} tokens/s"
        for theirs in others:
            ratios = [new / old for new, old in zip(ours, theirs, strict=True)]
            line += f"; the other {spread(theirs, 0)}; ratio {spread(ratios, 2)}"
        print(line, flush=True)


if __name__ == "__main__":
    typer.run(main)
