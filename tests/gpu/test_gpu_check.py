import json
import os
import subprocess
import sys
import time
from functools import partial

import pytest

from benchmarks.gpu_check.common import ON_GPU, Figure, require_within
from benchmarks.gpu_check.isolation import Isolated
from benchmarks.gpu_check.report import speed_row
from tests.harness import ROOT


@pytest.mark.skipif(ON_GPU, reason="with a GPU, run `make gpu-check` itself")
def test_with_no_gpu_it_says_so_runs_through_and_shows_no_speed(tmp_path):
    # A bare GPU machine has none of these.
    for name in ("ray", "redis", "pydantic", "fastapi", "msgpack", "llguidance", "transformers"):
        (tmp_path / f"{name}.py").write_text(f"raise ModuleNotFoundError('no {name} here')")
    path = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", ".")])
    command = [sys.executable, "-m", "benchmarks.gpu_check", "--json", tmp_path / "report.json"]
    output = subprocess.check_output(command, cwd=ROOT, env=os.environ | {"PYTHONPATH": path})

    report = json.loads((tmp_path / "report.json").read_text())
    assert output.startswith(b"No GPU found") and report["gpu"] is None
    assert len(report["correctness"]) == 14
    targets = [row["at_least"] or row["under"] for row in report["speed"]]
    assert list(filter(None, targets)) == [85, 1, 1, 3, 80, 75, 5, 75]
    assert {(row["value"], row["met"]) for row in report["speed"]} == {(None, None)}


def test_a_check_that_fails_crashes_or_hangs_hides_no_other():
    isolated = Isolated(total_s=300)
    assert "ValueError" in isolated.run(partial(int, "x"), 60).failure
    assert "BrokenProcessPool" in isolated.run(partial(os._exit, 1), 60).failure
    assert "no answer" in isolated.run(partial(time.sleep, 600), 0.1).failure
    assert isolated.run(partial(int, "7"), 60) == (7, None)
    isolated.close()


def test_nan_is_never_close_enough():
    with pytest.raises(AssertionError, match="nan"):
        require_within(float("nan"), 1)


@pytest.mark.parametrize(
    ("value", "target", "met"),
    [(85, {"at_least": 85}, True), (84, {"at_least": 85}, False), (5, {"under": 5}, False)],
)
def test_a_figure_is_held_against_its_target(value, target, met):
    assert speed_row("model", Figure("name", value, "%", **target), None, True)["met"] is met
