"""Runs a job that starts other programs, and leaves nothing of it behind, however it ends.

A process that is killed outright cannot clean up, so there are three:

    the caller    waits, takes signals and reports a failure
      the keeper  makes the job's folder, and in the end kills all below it and removes the folder
        the job   starts the other programs, and never cleans up

The keeper reads a pipe that only the caller can write to, and the kernel closes that pipe when the
caller dies. Orphans pass to the keeper instead of to init, so none can slip away. If the keeper is
killed they pass to the caller, which cleans up in its place.

A stop reaches the job as `STOP_SIGNAL`, which ends it. A job that has something to save first may
handle that signal, and then has `GRACE_S` to end.
"""

import ctypes
import os
import secrets
import select
import shutil
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, NoReturn

import psutil

LOGS = "session_latest/logs"  # Where Ray writes in the folder. A failure keeps a folder with these.
STOP_SIGNAL = signal.SIGUSR1  # Ray puts in a handler of its own for SIGTERM.
GRACE_S = 15
_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_PR_SET_CHILD_SUBREAPER = 36  # From <linux/prctl.h>
_SIGNALLED = 128  # As a shell does, the keeper tells of the job's signal by this plus its number.
_MAX_MESSAGE_BYTES = 4000  # Less than the smallest pipe holds, so that writing it never blocks.

Fail = Callable[[str], NoReturn]  # Ends the job with a message. Any of its threads may call it.
Job = Callable[[Path, Fail], NoReturn]


class JobFailure(NamedTuple):
    message: str
    logs: Path | None


def run(job: Job) -> JobFailure | None:
    """Run `job` with a new folder until it fails, or until a signal comes, which returns None."""
    folder = Path("/tmp", f"warmfleet-{secrets.token_hex(4)}")  # Any longer, and sockets fail.
    (stop_reader, stop_writer), (message_reader, message_writer) = os.pipe(), os.pipe()
    spared = psutil.Process().children()  # Such as the `tee` of a shell's `> >(tee log)`
    _adopt_orphans()
    _flush()
    if not (keeper := os.fork()):
        os.close(stop_writer)
        _become_keeper(job, folder, stop_reader, message_writer)
    os.close(message_writer)
    is_stopping = False

    def stop(*_: object) -> None:
        nonlocal is_stopping
        is_stopping = True
        os.write(stop_writer, b".")

    for number in _SIGNALS:
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # As by nohup
            signal.signal(number, stop)
    status = os.waitstatus_to_exitcode(os.waitpid(keeper, 0)[1])
    end_children(spared)
    _remove(folder, keep_logs=not is_stopping)
    if is_stopping:
        return None
    # Threads that fail together each leave a message, and the first names the cause.
    message = os.read(message_reader, _MAX_MESSAGE_BYTES).decode(errors="replace").split("\0")[0]
    status = _SIGNALLED - status if status > _SIGNALLED else status
    message = message or f"One of the server's own processes {describe_end(status)}."
    return JobFailure(message, folder / LOGS if folder.exists() else None)


def describe_end(status: int) -> str:
    """How a process ended, from its status as `subprocess` gives it."""
    if status < 0:
        return f"was ended by signal {-status} ({signal.strsignal(-status)})"
    return f"ended with status {status}"


def end_children(spared: Collection[psutil.Process] = ()) -> None:
    """Kill every process below this one."""
    while children := [each for each in psutil.Process().children() if each not in spared]:
        for child in children:
            for process in (*child.children(recursive=True), child):
                with suppress(psutil.NoSuchProcess):
                    process.kill()
        for child in children:  # Then any that one of these has just started is our child.
            with suppress(ChildProcessError):
                os.waitpid(child.pid, 0)


def _become_keeper(job: Job, folder: Path, stop_reader: int, message_writer: int) -> NoReturn:
    def fail(message: str) -> NoReturn:
        try:
            os.write(message_writer, f"{message}\0".encode(errors="replace")[:_MAX_MESSAGE_BYTES])
            _flush()
        finally:
            os._exit(1)

    try:
        os.setpgid(0, 0)  # Out of reach of whatever is sent to the caller's whole group.
        signal.signal(signal.SIGTTOU, signal.SIG_IGN)  # Such a group may still use the terminal.
        _adopt_orphans()
        folder.mkdir(0o700)
        if not (job_id := os.fork()):
            job(folder, fail)
        for number in _SIGNALS:
            signal.signal(number, signal.SIG_IGN)
        # As a program of its own, it survives a kill by the caller's name or command line.
        os.set_inheritable(os.dup2(stop_reader, 0), True)
        os.execv(sys.executable, [sys.executable, "-P", __file__, str(folder), str(job_id)])
    except BaseException as error:  # A forked process must never return into the caller's code.
        with suppress(OSError):
            traceback.print_exc()
        fail(f"{type(error).__name__}: {error}")


def _keep(folder: Path, job_id: int) -> NoReturn:
    """Wait for the job to end or for the caller to end it, clean up, and end as the job did."""

    def is_told_to_stop(wait_s: float | None) -> bool:
        return bool(select.select([0], [], [], wait_s)[0])  # A byte, or the end of the pipe

    def end_job_when_told() -> None:
        is_told_to_stop(wait_s=None)
        with suppress(ProcessLookupError):
            os.kill(job_id, STOP_SIGNAL)
            time.sleep(GRACE_S)
            os.kill(job_id, signal.SIGKILL)

    threading.Thread(target=end_job_when_told, daemon=True).start()
    while (ended := os.wait())[0] != job_id:  # An orphan has ended.
        pass
    end_children()
    _remove(folder, keep_logs=not is_told_to_stop(wait_s=0))
    status = os.waitstatus_to_exitcode(ended[1])
    os._exit(status if status >= 0 else _SIGNALLED - status)


def _remove(folder: Path, keep_logs: bool) -> None:
    if not (keep_logs and (folder / LOGS).exists()):
        shutil.rmtree(folder, ignore_errors=True)


def _adopt_orphans() -> None:
    if ctypes.CDLL(None, use_errno=True).prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1), 0, 0, 0):
        raise OSError(ctypes.get_errno(), "Cannot become a subreaper")


def _flush() -> None:
    sys.stdout.flush()
    sys.stderr.flush()


if __name__ == "__main__":
    _keep(Path(sys.argv[1]), int(sys.argv[2]))
