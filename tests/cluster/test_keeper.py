"""However a run ends, nothing of it is left. The job here starts daemons as fast as it can."""

import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from tests.harness import is_alive, wait_until

CALLER = """
import os, pathlib, signal, subprocess, sys, time
from warmfleet.cluster.local import keeper

def job(folder, fail):
    print(folder, flush=True)
    if "lingers" in sys.argv:
        signal.signal(keeper.STOP_SIGNAL, lambda *_: os.write(1, b"saving\\n"))
    if "logs" in sys.argv:
        (folder / keeper.LOGS).mkdir(parents=True)
    for _ in range(200):
        subprocess.run(["sh", "-c", "setsid sleep 60 >/dev/null 2>&1 &"])
        if "fail" in sys.argv:
            fail("It went wrong.")
        if "raise" in sys.argv:
            raise KeyError("odd")
    time.sleep(60)

if "friend" in sys.argv:
    friend = subprocess.Popen(["cat"], stdin=subprocess.PIPE)
keeper.secrets.token_hex = lambda _: os.environ["RUN_NAME"]
print("calling", flush=True)
print(keeper.run(job))
if "friend" in sys.argv:
    print("friend", friend.poll())
"""


class Run:
    def __init__(self, *arguments, prefix=()):
        self.name = os.urandom(4).hex()
        self.folder = Path(f"/tmp/warmfleet-{self.name}")
        self.caller = psutil.Popen(
            [*prefix, sys.executable, "-c", CALLER, *arguments],
            env=os.environ | {"RUN_NAME": self.name},
            stdout=subprocess.PIPE,
            text=True,
            process_group=0,
        )
        assert self.caller.stdout.readline() == "calling\n"

    def wait_for_daemons(self):
        """Return the keeper and the job."""
        wait_until(lambda: len(self.processes()) > 8)
        [keeper] = wait_until(
            lambda: [each for each in self.caller.children() if "-P" in each.cmdline()]
        )
        return keeper, psutil.Process(int(keeper.cmdline()[-1]))

    def processes(self):
        """Found by what they inherit, since an orphan is no longer below the caller."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error, OSError):
                if process.environ().get("RUN_NAME") == self.name and is_alive(process):
                    found.append(process)
        return found

    def result(self):
        return self.caller.communicate(timeout=30)[0].splitlines()[1:]

    def left_nothing(self):
        return not self.processes() and not self.folder.exists()


@pytest.mark.parametrize("kill", [os.kill, os.killpg])
@pytest.mark.parametrize("delay_s", [0, 0.001, 0.003, 0.01, 0.03, 0.2])
def test_a_kill_at_any_moment_leaves_nothing(kill, delay_s):
    run = Run("logs")
    time.sleep(delay_s)
    kill(run.caller.pid, signal.SIGKILL)
    run.result()  # The keeper holds the pipe until it is done.
    wait_until(run.left_nothing, 5)


def test_a_kill_of_all_that_have_the_callers_command_line_leaves_nothing():
    run = Run("logs")
    _, job = run.wait_for_daemons()
    assert job.cmdline() == run.caller.cmdline()
    run.caller.kill()
    with suppress(psutil.NoSuchProcess):
        job.kill()
    wait_until(run.left_nothing)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_stops_it_and_spares_the_callers_older_children(number):
    run = Run("logs", "friend", prefix=["env", "--default-signal"])
    run.wait_for_daemons()
    run.caller.send_signal(number)
    assert run.result() == ["None", "friend None"]
    wait_until(run.left_nothing, 5)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_job_hears_of_a_stop_while_its_programs_still_run(number):
    run = Run("lingers")
    _, job = run.wait_for_daemons()
    run.caller.send_signal(number)
    assert "saving\n" in (run.caller.stdout.readline(), run.caller.stdout.readline())
    assert len(run.processes()) > 7
    job.kill()
    run.result()
    wait_until(run.left_nothing, 5)


def test_under_nohup_a_hangup_does_not_stop_it():
    run = Run(prefix=["env", "--ignore-signal=HUP"])
    run.wait_for_daemons()
    run.caller.send_signal(signal.SIGHUP)
    with pytest.raises(psutil.TimeoutExpired):
        run.caller.wait(0.5)
    run.caller.terminate()
    assert run.result() == ["None"] and run.left_nothing()


@pytest.mark.parametrize("victim", [0, 1], ids=["keeper", "job"])
def test_the_death_of_the_keeper_or_the_job_is_a_failure_that_leaves_nothing(victim):
    run = Run()
    run.wait_for_daemons()[victim].kill()
    [failure] = run.result()
    assert "was ended by signal 9 (Killed)" in failure and "logs=None" in failure
    assert run.left_nothing()


@pytest.mark.parametrize(("how", "message"), [("fail", "It went wrong."), ("raise", "KeyError")])
def test_a_failure_gives_its_message_and_keeps_only_its_logs(how, message):
    run = Run("logs", how)
    [failure] = run.result()
    assert message in failure and f"{run.folder}/session_latest/logs" in failure
    assert not run.processes()
    shutil.rmtree(run.folder)
