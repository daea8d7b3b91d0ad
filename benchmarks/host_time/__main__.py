"""python -m benchmarks.host_time [--against COMMIT] [--pairs N]

Runs this tree and an older commit in turns, each in a process of its own, over a driver that runs
nothing. What is timed is the engine, the planning and Triton's launcher, in processor time. The
driver's own time, cuBLAS's and that of copies to and from the device are left out of both.
"""

import argparse
import json
import os
import subprocess
import sys
import tarfile
import tempfile
from contextlib import ExitStack
from io import BytesIO
from pathlib import Path
from statistics import median
from typing import Any

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
# Each case's title, its method of `subject.Bench`, and what must be called before it
CASES: list[tuple[str, str, list[Any]]] = [
    ("A prompt of 32 tokens", "prefill", []),
    ("32 new tokens after 7,968 cached", "cached", []),
    ("256 requests of 8,000 tokens decode", "decode", ["fill", False]),
    ("The same, sharing 7,968", "decode", ["fill", True]),
]


class Version:
    """The engine of one source tree."""

    def __init__(self, tree: Path, scratch: Path, stack: ExitStack) -> None:
        links = Path(tempfile.mkdtemp(dir=scratch))
        (links / "warmfleet").symlink_to(tree)
        stub = str(scratch)
        paths = {"PYTHONPATH": str(links), "LD_LIBRARY_PATH": stub, "TRITON_LIBCUDA_PATH": stub}
        # Its own cache keeps what is linked against the stub away from a real driver.
        triton = {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(ROOT / "build/host-time")}
        process = subprocess.Popen(
            [sys.executable, "-P", HERE / "subject.py"],
            env=os.environ | paths | triton | {"CUDA_VISIBLE_DEVICES": ""},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self._process = stack.enter_context(process)

    def send(self, *call: object) -> None:
        print(json.dumps(call), file=self._process.stdin, flush=True)

    def receive(self) -> Any:
        assert self._process.stdout is not None
        return json.loads(self._process.stdout.readline() or sys.exit("An engine has failed."))

    def time(self, method: str) -> tuple[float, int]:
        self.send(method)
        return self.receive()


def main() -> None:
    parser = argparse.ArgumentParser(prog="host-time", description="Time a GPU worker's host.")
    parser.add_argument("--against", default="92e73a0", metavar="COMMIT")
    parser.add_argument("--pairs", type=int, default=9, choices=range(1, 13), metavar="1..12")
    arguments = parser.parse_args()
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        archive = subprocess.check_output(["git", "archive", arguments.against], cwd=ROOT)
        with tarfile.open(fileobj=BytesIO(archive)) as files:
            files.extractall(scratch / "old", filter="data")
        link = ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", f"{scratch}/libcuda.so.1"]
        subprocess.run(["cc", *link, HERE / "stub.c"], check=True)
        versions = [Version(tree, scratch, stack) for tree in (scratch / "old", ROOT)]
        print(f"{'ms (Triton launches)':<38}{arguments.against:>14}{'this tree':>14}   ratio")
        for title, method, setup in CASES:
            for version in versions:  # Nothing is timed here, so both work at once.
                version.send(*setup or [method])
            for version in versions:
                version.receive()
            pairs = [[it.time(method) for it in versions] for _ in range(arguments.pairs)]
            print(_row(title, pairs), flush=True)


def _row(title: str, pairs: list[list[tuple[float, int]]]) -> str:
    cells = [
        f"{median(ms for ms, _ in runs):.2f} ({runs[0][1]})" for runs in zip(*pairs, strict=True)
    ]
    ratios = [old / new for (old, _), (new, _) in pairs]
    spread = f"{median(ratios):.1f}x ({min(ratios):.1f} to {max(ratios):.1f})"
    return f"{title:<38}{cells[0]:>14}{cells[1]:>14}   {spread}"


if __name__ == "__main__":
    main()
