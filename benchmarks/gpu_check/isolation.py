"""Runs checks in other processes. A bad memory access spoils a process's GPU context for good."""

import gc
import os
import signal
import traceback
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import (
    FIRST_COMPLETED,
    Future,
    ProcessPoolExecutor,
    ThreadPoolExecutor,
    wait,
)
from contextlib import suppress
from multiprocessing import get_context
from time import monotonic
from typing import Any, NamedTuple

import torch

EACH_S = 180


class Check(NamedTuple):
    name: str
    run: Callable[[], Any]
    gib: float = 1.0  # The most GPU memory that it takes, or the least if it sizes its own cache
    ahead: "Check | None" = None  # Compiles a timing's kernels beforehand, beside other checks.


class Outcome(NamedTuple):
    value: Any = None
    failure: str | None = None
    has_run: bool = True  # False if the time limit kept it from starting, or from finishing
    seconds: float = 0.0
    peak_gib: float | None = None


class Isolated:
    """Keeps one process until a check fails, crashes or hangs in it, and then takes a new one."""

    def __init__(self, total_s: float) -> None:
        self._deadline = monotonic() + total_s
        self._pool: ProcessPoolExecutor | None = None
        self._pid = 0

    def run(self, check: Callable[[], Any], timeout_s: float) -> Outcome:
        if (began := monotonic()) >= self._deadline:
            return Outcome(has_run=False)
        if self._pool is None:
            self._pool = ProcessPoolExecutor(1, get_context("spawn"))
            self._pid = self._pool.submit(os.getpid).result()
        left_s = self._deadline - monotonic()
        future = self._pool.submit(_run, check)
        if not wait([future], max(min(timeout_s, left_s), 0)).done:
            is_hung = timeout_s <= left_s
            outcome = Outcome(None, f"no answer in {timeout_s:.0f} s" if is_hung else None, is_hung)
        elif error := future.exception():
            traceback.print_exception(error)
            outcome = Outcome(failure=f"{type(error).__name__}: {error}".splitlines()[0])
        else:
            value, peak_gib = future.result()
            return Outcome(value, seconds=monotonic() - began, peak_gib=peak_gib)
        self.close()
        return outcome._replace(seconds=monotonic() - began)

    def close(self) -> None:
        """A process whose context is spoiled may never end by itself."""
        if self._pool is not None:
            with suppress(ProcessLookupError):
                os.kill(self._pid, signal.SIGKILL)
            self._pool.shutdown()
            self._pool = None


def side_by_side(
    checks: Sequence[Check], processes: Sequence[Isolated], room_gib: float
) -> Iterator[tuple[Check, Outcome]]:
    """Start each check as soon as a process and its memory are free. Yield them as they end."""
    waiting, idle = list(checks), list(reversed(processes))
    running: dict[Future[Outcome], tuple[Check, Isolated]] = {}
    with ThreadPoolExecutor(len(processes)) as threads:
        while waiting or running:
            for check in list(waiting):
                taken = sum(other.gib for other, _ in running.values())
                if idle and (not running or taken + check.gib <= room_gib):
                    waiting.remove(check)
                    process = idle.pop()
                    running[threads.submit(process.run, check.run, EACH_S)] = check, process
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                check, process = running.pop(future)
                idle.append(process)
                yield check, future.result()


def _run(check: Callable[[], Any]) -> tuple[Any, float | None]:
    torch.manual_seed(0)  # So that a failure comes back when its check is run alone.
    torch.set_num_threads(1)  # As in a worker
    value = check()
    if not torch.cuda.is_initialized():
        return value, None
    torch.cuda.synchronize()  # A fault belongs to the check that launched it.
    peak_gib = torch.cuda.max_memory_reserved() / 2**30
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    return value, peak_gib
