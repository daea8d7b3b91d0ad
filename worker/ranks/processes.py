"""Starts the followers' processes, watches them, and ends them all if one fails.

A thread does this, since rank 0's own may be stuck in a collective. It asks the kernel whether a
process has ended or is stopped. A heartbeat would need the follower's interpreter lock, which
compiling a kernel can hold for many seconds.
"""

import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from contextlib import ExitStack, contextmanager, suppress
from pickle import UnpicklingError
from select import PIPE_BUF

import psutil

from warmfleet.worker.ranks.wire import PATIENCE_S, RankWire

LOOK_EVERY_S = 0.05
FROZEN_AFTER_S = 2.0  # A profiler stops a process too, but only for moments.
_END_TIMEOUT_S = 5.0
_STOPPED = (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)


class RankError(RuntimeError):
    """A follower has failed, died or frozen. Its worker cannot go on."""


class RankProcesses:
    def __init__(self, count: int, shared_file: int, on_end: Callable[[], None]) -> None:
        """Start ranks 1 to `count` - 1. `on_end` runs once they have been killed."""
        pairs = [socket.socketpair() for _ in range(2 * (count - 1))]
        wires = [RankWire(near, PATIENCE_S) for near, _ in pairs]
        self.wires, self.freight_wires = wires[::2], wires[1::2]  # For orders, and for parcels
        self.freight_lock = threading.Lock()
        self.failure: futures.Future[str] = futures.Future()  # Its result is the cause.
        self._closing = threading.Event()
        arguments = ([far for _, far in pairs], shared_file, on_end)
        # The kernel kills a follower when the thread that started it ends, so this one does both.
        self._thread = threading.Thread(None, self._keep, "ranks", arguments, daemon=True)
        self._thread.start()

    def check(self) -> None:
        if self.failure.done():
            raise RankError(self.failure.result())

    @contextmanager
    def explained(self) -> Iterator[None]:
        """Replace the error of a broken wire or collective with the failure that broke it."""
        try:
            yield
        except (OSError, EOFError, UnpicklingError, RuntimeError):
            futures.wait([self.failure], 0 if self._closing.is_set() else _END_TIMEOUT_S)
            self.check()
            raise

    def close(self) -> None:
        self._closing.set()
        if threading.current_thread() is not self._thread:  # The collector runs on any thread.
            self._thread.join(_END_TIMEOUT_S)
        for wire in (*self.wires, *self.freight_wires):
            wire.close()

    def _keep(
        self, ends: Sequence[socket.socket], shared_file: int, on_end: Callable[[], None]
    ) -> None:
        errors, their_errors = os.pipe()
        children = []
        try:
            with ExitStack() as stack:
                stack.callback(os.close, their_errors)
                files = [stack.enter_context(end).fileno() for end in ends]
                for index, wires in enumerate(zip(files[::2], files[1::2], strict=True), 1):
                    children.append(_start(index, wires, their_errors, shared_file))
            cause = self._watch(children, errors)
        except Exception as error:
            cause = f"the ranks could not be run: {error}"
        if cause:
            self.failure.set_result(cause)
        for child in children:
            child.kill()
        for child in children:
            with suppress(subprocess.TimeoutExpired):
                child.wait(_END_TIMEOUT_S)
        os.close(errors)
        on_end()

    def _watch(self, children: Sequence[subprocess.Popen[bytes]], errors: int) -> str | None:
        """Return the first failure's cause, or None when told to close."""
        os.set_blocking(errors, False)
        processes = [psutil.Process(child.pid) for child in children]
        stopped_s, report = [0.0] * len(children), ""
        while not self._closing.wait(LOOK_EVERY_S):
            for at, child in enumerate(children):
                if (status := child.poll()) is not None:
                    return f"rank {at + 1} {_describe_end(status)}"
                is_stopped = processes[at].status() in _STOPPED
                stopped_s[at] = stopped_s[at] + LOOK_EVERY_S if is_stopped else 0.0
                if stopped_s[at] >= FROZEN_AFTER_S:
                    return f"rank {at + 1} has been frozen for {FROZEN_AFTER_S:.0f} s"
            # A report waits for one more look, in case it only tells of another rank's death.
            if report:
                return report
            with suppress(BlockingIOError):
                report = os.read(errors, PIPE_BUF).decode(errors="replace").partition("\0")[0]
        return None


def _start(
    index: int, wires: tuple[int, int], errors: int, shared_file: int
) -> subprocess.Popen[bytes]:
    arguments = map(str, (index, os.getpid(), errors, *wires))
    return subprocess.Popen(
        [sys.executable, "-P", "-m", __package__, *arguments],
        stdin=subprocess.DEVNULL,
        pass_fds=(*wires, errors, shared_file),
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
    )


def _describe_end(status: int) -> str:
    if status >= 0:
        return f"ended with status {status}"
    hint = ", as happens when memory runs out" if status == -signal.SIGKILL else ""
    return f"was ended by signal {-status} ({signal.strsignal(-status)}){hint}"
