"""python -m benchmarks.gpu_check [--only TEXT] [--minutes N] [--jobs N] [--json FILE]

The exit status is 1 if the machine is unfit, or a check fails, crashes or hangs. A missed target,
and a check for which there was no time, are only shown.
"""

import argparse
import os
import sys
from pathlib import Path
from time import monotonic


def main() -> int:
    began = monotonic()
    parser = argparse.ArgumentParser(prog="gpu-check", description="Check the GPU path.")
    parser.add_argument("--json", type=Path, default=Path("build/gpu-check.json"), metavar="FILE")
    parser.add_argument("--only", default="", metavar="TEXT", help="run the checks named like this")
    parser.add_argument("--minutes", type=float, default=7.5, help="stop after so long")
    parser.add_argument("--jobs", type=int, help="how many checks run at once; timings run alone")
    arguments = parser.parse_args()
    if not 0 < arguments.minutes < 1e4 or (arguments.jobs is not None and arguments.jobs < 1):
        parser.error("--minutes must be between 0 and 10,000, and --jobs at least 1")

    from warmfleet.worker.runner.card import gpu_is_present

    has_gpu = gpu_is_present()  # One that torch cannot use is a failure, not a cause for toys.
    os.environ["TRITON_INTERPRET"] = "0" if has_gpu else "1"
    os.environ["PYTHONWARNINGS"] = "ignore:::triton.runtime.interpreter"  # Of NaN in padding.
    from benchmarks.gpu_check import checks, session  # They read that variable as they load.

    if not (stages := session.only(checks.stages(), arguments.only)):
        parser.error(f"no check has {arguments.only!r} in its name")
    deadline = began + 60 * arguments.minutes
    return 0 if session.run(stages, has_gpu, deadline, arguments.jobs, arguments.json) else 1


if __name__ == "__main__":
    sys.exit(main())
