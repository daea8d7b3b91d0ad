import json
import os
import subprocess
import sys
import time
from contextlib import ExitStack
from functools import partial

import pytest
import torch

from benchmarks.gpu_check import defaults, engine, incidents, machine, report, session
from benchmarks.gpu_check.common import ON_GPU, TOY, TOY_RECURRENT, Figure, require_within
from benchmarks.gpu_check.isolation import Check, Isolated, Outcome, side_by_side
from benchmarks.gpu_check.machine import Bench
from benchmarks.gpu_check.session import Stage
from tests.gpu.device.gpu import SimulatedGpu
from tests.gpu.rehearsal import CARDS, CONTEXT_BYTES, GIB
from tests.harness import ROOT
from warmfleet.worker.runner import blocks, sizing

needs_no_gpu = pytest.mark.skipif(ON_GPU, reason="with a GPU, run `make gpu-check` itself")
SMALLEST = Bench("L4", CARDS["L4"][2] - CONTEXT_BYTES / GIB, num_cores=64, free_host_gib=256)


@needs_no_gpu
def test_with_no_gpu_it_says_so_runs_through_and_shows_no_speed(tmp_path):
    # A bare GPU machine has none of these.
    for name in ("ray", "redis", "pydantic", "fastapi", "msgpack", "llguidance", "transformers"):
        (tmp_path / f"{name}.py").write_text(f"raise ModuleNotFoundError('no {name} here')")
    path = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", ".")])
    command = [sys.executable, "-m", "benchmarks.gpu_check", "--json", tmp_path / "report.json"]
    output = subprocess.check_output(command, cwd=ROOT, env=os.environ | {"PYTHONPATH": path})

    found = json.loads((tmp_path / "report.json").read_text())
    assert output.startswith(b"No GPU found") and found["gpu"] is None
    assert len(found["correctness"]) == 21
    assert all(row["has_run"] for row in found["correctness"] + found["speed"])
    targets = [row["at_least"] or row["under"] for row in found["speed"]]
    assert list(filter(None, targets)) == [95, 80, 1.5, 75, 5, 85, 1, 1, 3, 75]
    assert {(row["value"], row["met"]) for row in found["speed"]} == {(None, None)}


def rehearse(*arguments):
    command = [sys.executable, "-m", "tests.gpu.rehearsal", *arguments]
    output = subprocess.check_output(command, cwd=ROOT, env=os.environ | {"TRITON_INTERPRET": "0"})
    rows = list(map(json.loads, output.splitlines()))
    assert rows and [row["failure"] for row in rows if row["failure"]] == []
    assert [row for row in rows if row["left_gib"] > 0.01] == []
    return rows


def test_the_largest_check_starts_with_default_sizes_and_fills_its_cache_in_24_gb():
    [row] = rehearse("--only", "default sizes")
    assert 15 < row["peak_gib"] < (1 - machine.SPARE) * SMALLEST.free_gib + 0.5


@pytest.mark.skipif(not os.environ.get("WARMFLEET_LONG"), reason="minutes: set WARMFLEET_LONG=1")
@pytest.mark.parametrize("card", CARDS)
def test_every_check_runs_at_full_size_in_the_memory_that_it_asks_for(card):
    sharing = [row for row in rehearse("--card", card) if row["gib"]]
    assert [row for row in sharing if row["peak_gib"] > row["gib"]] == []
    assert max(row["gib"] for row in sharing) <= SMALLEST.room_gib(SMALLEST.num_jobs)


@pytest.fixture
def gpu(monkeypatch):
    """The checks take their branches for a GPU, at toy sizes."""
    for name, module in list(sys.modules.items()):
        for key, value in ("ON_GPU", True), ("DEVICE", torch.device("cuda")):
            if name.startswith("benchmarks.gpu_check") and hasattr(module, key):
                monkeypatch.setattr(module, key, value)
    with SimulatedGpu() as device, ExitStack() as serving:

        def set_mode(mode):
            serving.enter_context(device.serving()) if mode == "error" else serving.close()

        monkeypatch.setattr(torch.cuda, "set_sync_debug_mode", set_mode)
        yield device


@needs_no_gpu
def test_the_default_start_fills_its_cache_on_the_simulated_device(gpu):
    figures = defaults.serve_until_full(TOY)
    assert figures[2].name == "host tier of 192 tokens" and figures[-1].at_least == 95


@needs_no_gpu
@pytest.mark.parametrize(
    "check",
    [engine.check_mixed_steps, engine.check_drafts, incidents.check_nan, incidents.check_pull],
    ids=lambda check: check.__name__,
)
def test_an_engines_check_passes_on_the_simulated_device(gpu, check):
    assert check(TOY_RECURRENT, torch.float32) < 1e-3


@needs_no_gpu
def test_a_start_that_drops_its_graphs_fails(gpu, monkeypatch):
    monkeypatch.setattr(sizing, "graphs_agree", lambda *_: False)
    with pytest.raises(AssertionError, match="dropped its graphs"):
        engine.check_mixed_steps(TOY, torch.float32)


@needs_no_gpu
def test_a_host_tier_that_loses_blocks_fails_the_default_start(monkeypatch):
    monkeypatch.setattr(blocks.BlockStore, "copy", lambda *_: None)
    with pytest.raises(AssertionError, match=r"changed|the error is|NaN"):
        defaults.serve_until_full(TOY)


def test_a_check_that_fails_crashes_or_hangs_hides_no_other():
    isolated = Isolated(total_s=300)
    assert "ValueError" in isolated.run(partial(int, "x"), 60).failure
    assert "BrokenProcessPool" in isolated.run(partial(os._exit, 1), 60).failure
    assert "no answer" in isolated.run(partial(time.sleep, 600), 0.1).failure
    assert isolated.run(partial(int, "7"), 60)[:3] == (7, None, True)
    isolated.close()


def test_what_the_time_limit_cuts_off_is_shown_as_not_run(tmp_path, capsys):
    stage = Stage([Check("slow", partial(time.sleep, 600))], [Check("later", list)])
    assert session.run([stage], False, time.monotonic() + 0.5, 1, tmp_path / "report.json")
    output = capsys.readouterr().out
    assert output.count("not run: the time is up") == 2 and "NOT RUN: 2" in output


class Inline:
    """Stands for a process, so that checks can see each other."""

    def __init__(self, total_s=None):
        self.is_open = False

    def run(self, check, timeout_s):
        self.is_open = True
        return Outcome(check())

    def close(self):
        self.is_open = False


@needs_no_gpu
def test_a_gpu_that_cannot_be_used_is_the_first_line_and_ends_the_run(
    tmp_path, capsys, monkeypatch
):
    monkeypatch.setattr(session, "Isolated", Inline)
    stage = Stage([Check("never", pytest.fail)], [])
    assert not session.run([stage], True, time.monotonic() + 60, None, tmp_path / "report.json")
    assert capsys.readouterr().out.startswith("Driver, card and compiler: FAILED\n")
    assert json.loads((tmp_path / "report.json").read_text())["machine"]


def test_checks_run_side_by_side_within_the_memory_and_one_too_large_runs_alone():
    running, seen = [], []

    def hold(gib):
        running.append(gib)
        seen.append(sorted(running))
        time.sleep(0.1)
        running.remove(gib)

    checks = [Check(str(gib), partial(hold, gib), gib) for gib in (6, 5, 12, 3, 1)]
    ended = [check for check, _ in side_by_side(checks, [Inline() for _ in range(3)], 10)]
    assert sorted(ended) == sorted(checks)
    assert [1, 3, 6] in seen and [held for held in seen if sum(held) > 10] == [[12]]


def test_a_timing_is_compiled_ahead_and_then_has_the_machine_alone(tmp_path, monkeypatch):
    processes, calls = [], []
    monkeypatch.setattr(session, "Isolated", lambda _: processes.append(Inline()) or processes[-1])
    monkeypatch.setattr(session, "_first_line", lambda _: SMALLEST)
    ahead = Check("timing", lambda: calls.append("ahead"))
    timing = Check("timing", lambda: calls.append(sum(it.is_open for it in processes)), 1, ahead)
    stage = Stage([Check(name, float) for name in "abc"], [timing])
    assert session.run([stage], True, time.monotonic() + 60, None, tmp_path / "report.json")
    assert len(processes) == 7 and calls == ["ahead", 1]


def test_nan_is_never_close_enough():
    with pytest.raises(AssertionError, match="nan"):
        require_within(float("nan"), 1)


@pytest.mark.parametrize(
    ("value", "target", "met"),
    [(85, {"at_least": 85}, True), (84, {"at_least": 85}, False), (5, {"under": 5}, False)],
)
def test_a_figure_is_held_against_its_target(value, target, met):
    [row] = report.speed_rows("model", Outcome([Figure("name", value, "%", **target)]), True)
    assert row["met"] is met
