"""A few threads for work that must stay out of the steps, on which tenants take turns."""

import os
import sys
from collections import deque
from collections.abc import Callable, Hashable
from concurrent.futures import Future, ThreadPoolExecutor
from threading import Lock
from typing import Any, TypeVar

T = TypeVar("T")

MAX_THREADS = 4
NICENESS = 5  # On a core that a step wants too, the step gets three quarters.


def _give_way() -> None:
    if sys.platform == "linux":  # Elsewhere it would apply to the whole process.
        wanted = os.getpriority(os.PRIO_PROCESS, os.getpid()) + NICENESS
        os.nice(max(wanted - os.nice(0), 0))  # A thread starts as nice as the one that made it.


class TurnThreads:
    """Runs one job of a tenant at a time. Its lanes take turns too, and each keeps its order."""

    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(MAX_THREADS, "grammar", _give_way)
        self._lock = Lock()
        # A tenant is listed while it has a turn in the threads' queue, or on a thread.
        self._jobs: dict[str, dict[Hashable, deque[tuple[Future[Any], Callable[[], Any]]]]] = {}

    def submit(self, tenant: str, lane: Hashable, job: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        with self._lock:
            if tenant not in self._jobs:
                self._jobs[tenant] = {}
                self._threads.submit(self._take_turn, tenant)
            self._jobs[tenant].setdefault(lane, deque()).append((future, job))
        return future

    def _take_turn(self, tenant: str) -> None:
        with self._lock:
            lanes = self._jobs[tenant]
            lane = next(iter(lanes))
            future, job = lanes[lane].popleft()
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(job())
            except BaseException as error:  # A panic in Rust is no Exception.
                future.set_exception(error)
        with self._lock:
            if jobs := lanes.pop(lane):
                lanes[lane] = jobs
            if lanes:
                self._threads.submit(self._take_turn, tenant)
            else:
                del self._jobs[tenant]
