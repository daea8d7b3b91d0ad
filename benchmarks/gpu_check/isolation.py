"""Runs checks in another process. A bad memory access spoils a process's GPU context for good."""

import gc
import os
import signal
import traceback
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from time import monotonic
from typing import Any, NamedTuple

import torch


class Outcome(NamedTuple):
    value: Any = None
    failure: str | None = None


class Isolated:
    """Keeps one process until a check fails, crashes or hangs in it, and then takes a new one."""

    def __init__(self, total_s: float) -> None:
        self._deadline = monotonic() + total_s
        self._pool: ProcessPoolExecutor | None = None
        self._pid = 0

    def run(self, check: Callable[[], Any], timeout_s: float) -> Outcome:
        if monotonic() >= self._deadline:
            return Outcome(failure="not run: the time is up")
        if self._pool is None:
            self._pool = ProcessPoolExecutor(1, get_context("spawn"))
            self._pid = self._pool.submit(os.getpid).result()
        timeout_s = min(timeout_s, self._deadline - monotonic())
        future = self._pool.submit(_run, check)
        try:
            return Outcome(future.result(timeout_s))
        except Exception as error:
            if future.done():
                traceback.print_exception(error)
                failure = f"{type(error).__name__}: {error}".splitlines()[0]
            else:
                os.kill(self._pid, signal.SIGKILL)
                failure = f"no answer in {timeout_s:.0f} s"
            self.close()
            return Outcome(failure=failure)

    def close(self) -> None:
        if self._pool is not None:
            self._pool.shutdown()
            self._pool = None


def _run(check: Callable[[], Any]) -> Any:
    torch.manual_seed(0)  # So that a failure comes back when its check is run alone.
    value = check()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()  # A fault belongs to the check that launched it.
        gc.collect()
        torch.cuda.empty_cache()
    return value
