"""Threads for the work that grows with a request, shared among tenants by weight.

A thread cannot be taken back in the middle of a task. So busy tenants compete for only some of the
threads, and the rest are spares, for a tenant that has none and has had less than the others.
"""

import asyncio
import heapq
import threading
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from typing import Any, Protocol, TypeVar

Result = TypeVar("Result")
_Outcome = tuple[Any, BaseException | None, float]  # A value or an error, and the seconds taken.

NUM_SPARES = 3
HEAD_START_S = 0.25  # A tenant that was idle may use this much before it waits for busy ones.

_current = threading.local()


class Compute(Protocol):
    """Calls a function, away from the event loop if need be. `asyncio.to_thread` is one."""

    def __call__(
        self, function: Callable[..., Result], /, *arguments: Any
    ) -> Awaitable[Result]: ...


class Abandoned(BaseException):
    """Unwinds a task that nobody waits for. Like a cancellation, it passes `except Exception`."""


def stop_if_abandoned() -> None:
    """Long work calls this between its steps."""
    if (task := getattr(_current, "task", None)) and task.work is None:
        raise Abandoned


@dataclass(order=True)
class ThreadTask:
    rank: tuple[float, int]
    work: Callable[[], Any] | None = field(compare=False)  # None once its caller has left.
    result: asyncio.Future[Any] = field(compare=False)


@dataclass
class _ThreadShare:
    weight: float
    used_s: float  # Thread time, divided by the weight.
    num_running: int = 0
    waiting: list[ThreadTask] = field(default_factory=list)  # A heap.


class ThreadTurns:
    """Decides which task starts next."""

    def __init__(self, num_shared: int, num_spares: int) -> None:
        self._num_shared = num_shared
        self._num_threads = num_shared + num_spares
        self._num_running = 0
        self._shares: dict[str, _ThreadShare] = {}  # Of the tenants that have tasks.
        self._level_s = 0.0  # The use that every busy tenant has reached.

    def add(self, tenant: str, weight: float, task: ThreadTask) -> None:
        if tenant not in self._shares:
            self._shares[tenant] = _ThreadShare(weight, self._level_s - HEAD_START_S)
        heapq.heappush(self._shares[tenant].waiting, task)

    def start(self) -> tuple[str, ThreadTask] | None:
        if self._num_running == self._num_threads:
            return None
        ready = {tenant: share for tenant, share in self._shares.items() if share.waiting}
        if self._num_running >= self._num_shared:
            least_s = min(share.used_s for share in self._shares.values() if share.num_running)
            ready = {t: s for t, s in ready.items() if not s.num_running and s.used_s <= least_s}
        if not ready:
            return None
        tenant = min(ready, key=lambda tenant: ready[tenant].used_s)
        ready[tenant].num_running += 1
        self._num_running += 1
        return tenant, heapq.heappop(ready[tenant].waiting)

    def finish(self, tenant: str, seconds: float) -> None:
        share = self._shares[tenant]
        share.used_s += seconds / share.weight
        share.num_running -= 1
        self._num_running -= 1
        self._level_s = max(self._level_s, min(it.used_s for it in self._shares.values()))
        if not share.num_running and not share.waiting:
            del self._shares[tenant]


class FairThreads:
    """Belongs to one event loop, which starts every task: a loop that is behind starts few."""

    def __init__(self, name: str, num_shared: int, fairness: bool = True) -> None:
        """Without `fairness`, all threads serve all tasks in the order in which they come."""
        num_threads = num_shared + NUM_SPARES
        self._fairness = fairness
        self._turns = ThreadTurns(*(num_shared, NUM_SPARES) if fairness else (num_threads, 0))
        self._pool = ThreadPoolExecutor(num_threads, name)
        self._numbers = count()

    async def run(
        self, tenant: str, weight: float, arrived_s: float, work: Callable[[], Result]
    ) -> Result:
        """A tenant's oldest request goes first, so that few of its requests are half done."""
        if not self._fairness:
            tenant, arrived_s = "", 0.0
        result = asyncio.get_running_loop().create_future()
        task = ThreadTask((arrived_s, next(self._numbers)), work, result)
        self._turns.add(tenant, weight, task)
        self._start_all()
        try:
            return await result
        finally:
            task.work = None

    def _start_all(self) -> None:
        while started := self._turns.start():
            tenant, task = started
            if task.result.cancelled():
                self._turns.finish(tenant, 0.0)
            else:
                running = task.result.get_loop().run_in_executor(self._pool, _perform, task)
                running.add_done_callback(partial(self._finish, tenant, task))

    def _finish(self, tenant: str, task: ThreadTask, running: asyncio.Future[_Outcome]) -> None:
        value, error, seconds = running.result()
        if error and not task.result.done():
            task.result.set_exception(error)
        elif not task.result.done():
            task.result.set_result(value)
        self._turns.finish(tenant, seconds)
        # The caller wakes first, so its next task can take the thread that this one leaves.
        running.get_loop().call_soon(self._start_all)


def _perform(task: ThreadTask) -> _Outcome:
    started_s, _current.task = time.monotonic(), task
    try:
        return (work := task.work) and work(), None, time.monotonic() - started_s
    except BaseException as error:  # A panic in a Rust library is no `Exception`.
        return None, error, time.monotonic() - started_s
    finally:
        _current.task = None
