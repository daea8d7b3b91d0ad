"""python -m benchmarks.gpu_check [--json FILE] [--only TEXT]

The exit status is 1 if a result is wrong or a check could not finish. A missed target is shown.
"""

import argparse
import json
import os
import sys
from importlib.metadata import version
from pathlib import Path

import torch

from benchmarks.gpu_check.common import ON_GPU, Figure
from benchmarks.gpu_check.isolation import Isolated
from benchmarks.gpu_check.report import Row, format_speed, speed_row

TOTAL_S, EACH_S = 450, 150


def main() -> int:
    parser = argparse.ArgumentParser(prog="gpu-check", description="Check the GPU path.")
    parser.add_argument("--json", type=Path, default=Path("build/gpu-check.json"), metavar="FILE")
    parser.add_argument("--only", default="", metavar="TEXT", help="run the checks named like this")
    arguments = parser.parse_args()
    os.environ["TRITON_INTERPRET"] = "0" if ON_GPU else "1"
    os.environ["PYTHONWARNINGS"] = "ignore:::triton.runtime.interpreter"  # Of NaN in padding.
    from benchmarks.gpu_check import checks  # Triton reads that variable as it is imported.

    correctness, speed = (
        [check for check in section if arguments.only in check.name]
        for section in (checks.correctness(), checks.speed())
    )
    if not correctness and not speed:
        parser.error(f"no check has {arguments.only!r} in its name")
    gpu = torch.cuda.get_device_name() if ON_GPU else None
    report: Row = {"gpu": gpu, "torch": torch.__version__, "triton": version("triton")}
    print(gpu or "No GPU found: running toy sizes under Triton's interpreter. Speed is not shown.")
    print(f"torch {report['torch']}, Triton {report['triton']}\n\nError against the reference")
    report["correctness"], report["speed"] = [], []
    isolated = Isolated(TOTAL_S)

    for name, run in correctness:
        error, failure = isolated.run(run, EACH_S)
        report["correctness"].append({"name": name, "error": error, "failure": failure})
        print(f"  {name:<52}", f"FAILED  {failure}" if failure else f"ok  {error:.1e}", flush=True)
    print("\nSpeed (the targets are for an H100)")
    for name, run in speed:
        figures, failure = isolated.run(run, EACH_S)
        for figure in figures or [Figure("", None, "")]:
            report["speed"].append(speed_row(name, figure, failure, ON_GPU))
            print(format_speed(report["speed"][-1]), flush=True)
    isolated.close()

    arguments.json.parent.mkdir(parents=True, exist_ok=True)
    arguments.json.write_text(json.dumps(report, indent=1) + "\n")
    num_failed = sum(bool(row["failure"]) for row in report["correctness"] + report["speed"])
    print(f"\n{num_failed} failed. The full report is in {arguments.json}.")
    return 1 if num_failed else 0


if __name__ == "__main__":
    sys.exit(main())
