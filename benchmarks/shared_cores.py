"""How a CPU engine slows when it shares its cores: `python -m benchmarks.shared_cores`.

Threads that are always ready to run get equal parts of the cores. So an engine with a thread for
each of C cores, beside B other such threads, is due C / (C + B) of its speed alone.

`--against FOLDER` also measures the package `warmfleet` in that folder, in alternating turns.
"""

import multiprocessing
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from multiprocessing.connection import Connection
from pathlib import Path
from random import Random
from statistics import mean, median
from time import perf_counter

import typer

from benchmarks.servers import MODEL, download, spread

PROMPT_TOKENS, OUTPUT_TOKENS = 256, 32


@contextmanager
def busy_processes(number: int) -> Iterator[None]:
    """Each spins until we end it, or until this process is gone."""
    command = ["sh", "-c", f"while [ -e /proc/{os.getpid()} ]; do :; done"]
    loops = [subprocess.Popen(command) for _ in range(number)]
    try:
        yield
    finally:
        for loop in loops:
            loop.kill()
            loop.wait()


def decode(orders: Connection, model: Path, source: Path | None) -> None:
    """For each order, decode one request for that many seconds, and answer with tokens a second."""
    if source:
        sys.path.insert(0, str(source))
    from warmfleet.worker.build import build_engine
    from warmfleet.worker.config import EngineConfig
    from warmfleet.worker.protocol import Request, Sampling, hash_blocks, root_hash

    assert not source or Path(build_engine.__code__.co_filename).is_relative_to(source)
    engine, request_ids = build_engine(EngineConfig(model, cache_tokens=4096)), count()
    engine.scheduler.drafts = None  # An older package has no setting for this.
    root, prompt = root_hash("benchmark"), Random(0).choices(range(1000), k=PROMPT_TOKENS)
    hashes = hash_blocks(root, prompt, engine.capacity.block_size)
    while seconds := orders.recv():
        start_s, num_tokens = perf_counter(), 0
        while (now_s := perf_counter()) < start_s + seconds:
            if not engine.busy:  # Only the first has to compute its prompt.
                sampling = Sampling(OUTPUT_TOKENS)
                engine.submit(Request(next(request_ids), root, prompt, hashes, sampling))
            num_tokens += len(engine.step(now_s).outputs)
        orders.send(num_tokens / (now_s - start_s))


def start_engine(model: Path, source: Path | None) -> Connection:
    processes = multiprocessing.get_context("spawn")
    ours, theirs = processes.Pipe()
    processes.Process(target=decode, args=(theirs, model, source), daemon=True).start()
    speed([ours], 2)
    return ours


def speed(engines: list[Connection], seconds: float) -> float:
    for engine in engines:
        engine.send(seconds)
    return mean(engine.recv() for engine in engines)


def report(versions: list[list[Connection]], turns: int, seconds: float) -> None:
    cores = len(os.sched_getaffinity(0))
    cases = [("alone", 0, 1), ("a second engine", 0, 2)]
    cases += [(f"{busy} busy", busy, 1) for busy in (1, cores, 4 * cores)]
    alone = 0.0
    for name, busy, num_engines in cases:
        runs: list[list[float]] = [[] for _ in versions]
        with busy_processes(busy):
            for turn in range(turns):
                for engines, speeds in list(zip(versions, runs, strict=True))[:: (-1) ** turn]:
                    speeds.append(speed(engines[:num_engines], seconds))
        ours, *others = runs
        alone = alone or median(ours)
        due = alone * cores / (cores * num_engines + busy)
        line = f"{name:16} due {due:.1f}, got {spread(ours, 1)} tokens/s"
        for theirs in others:
            ratios = [new / old for new, old in zip(ours, theirs, strict=True)]
            line += f"; the other {spread(theirs, 1)}; ratio {spread(ratios, 2)}"
        print(line, flush=True)


def main(
    model: str = MODEL, against: Path | None = None, turns: int = 9, seconds: float = 1.5
) -> None:
    sources = [None, against.resolve()] if against else [None]
    versions = [[start_engine(download(model), source) for _ in range(2)] for source in sources]
    report(versions, turns, seconds)


if __name__ == "__main__":
    typer.run(main)
