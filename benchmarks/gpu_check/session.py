"""Takes the checks through their stages, and prints each result as it comes."""

import json
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from time import monotonic
from typing import NamedTuple

import torch

from benchmarks.gpu_check import report
from benchmarks.gpu_check.common import FULL_SIZE
from benchmarks.gpu_check.isolation import EACH_S, Check, Isolated, side_by_side
from benchmarks.gpu_check.machine import Bench, check_machine
from benchmarks.gpu_check.report import Row


class Stage(NamedTuple):
    correctness: Sequence[Check]  # Each returns its worst error. They run side by side.
    speed: Sequence[Check]  # Each returns figures, and has the machine to itself.


def only(stages: Sequence[Stage], text: str) -> list[Stage]:
    kept = (Stage(*([it for it in part if text in it.name] for part in stage)) for stage in stages)
    return [stage for stage in kept if any(stage)]


def run(
    stages: Sequence[Stage], has_gpu: bool, deadline: float, num_jobs: int | None, path: Path
) -> bool:
    """Write the report to `path`, and say whether nothing failed."""
    results: Row = {"gpu": None, "torch": torch.__version__, "triton": version("triton")}
    results |= {"machine": None, "correctness": [], "speed": []}
    path.parent.mkdir(parents=True, exist_ok=True)
    processes = [Isolated(deadline - monotonic())]
    try:
        bench = _first_line(processes[0]) if has_gpu else _no_gpu()
        if isinstance(bench, str):
            results["machine"] = bench
            return False
        results["gpu"], num_jobs = bench.gpu, num_jobs or bench.num_jobs
        print(f"torch {results['torch']}, Triton {results['triton']}, {num_jobs} at a time")
        processes += [Isolated(deadline - monotonic()) for _ in range(num_jobs - 1)]
        for stage in stages:
            _run_stage(stage, processes, bench.room_gib(num_jobs), results)
    finally:
        for process in processes:
            process.close()
        path.write_text(json.dumps(results, indent=1) + "\n")
    rows = results["correctness"] + results["speed"]
    print(f"\n{report.summary(rows)} The full report is in {path}.")
    return not any(row["failure"] for row in rows)


def _first_line(process: Isolated) -> Bench | str:
    outcome = process.run(check_machine, EACH_S)
    bench = outcome.value or outcome.failure or "the time is up"
    verdict = f"FAILED\n{bench}"
    if isinstance(bench, Bench):
        verdict = f"ok. {bench.gpu}, with {bench.free_gib:.1f} GiB free"
    print(f"Driver, card and compiler: {verdict}", flush=True)
    return bench


def _no_gpu() -> Bench:
    print("No GPU found: running toy sizes under Triton's interpreter. Speed is not shown.")
    return Bench()


def _run_stage(stage: Stage, processes: list[Isolated], room_gib: float, results: Row) -> None:
    # Compiling ahead gains nothing unless another check can run meanwhile.
    ahead = [it.ahead for it in stage.speed if it.ahead and it.ahead.gib <= room_gib / 2]
    checks = [*stage.correctness, *(ahead if len(processes) > 1 else [])]
    if stage.correctness:
        print("\nError against the reference", flush=True)
    for check, outcome in side_by_side(checks, processes, room_gib):
        if check in stage.correctness:  # A failure ahead of a timing will come again in it.
            results["correctness"].append(row := report.correctness_row(check.name, outcome))
            print(report.format_correctness(row), flush=True)
    for process in processes[1:]:  # Even an idle one holds some of the GPU's memory.
        process.close()
    if stage.speed:
        print("\nSpeed (the targets are for an H100)", flush=True)
    for check in stage.speed:
        for row in report.speed_rows(check.name, processes[0].run(check.run, EACH_S), FULL_SIZE):
            results["speed"].append(row)
            print(report.format_speed(row), flush=True)
