"""Runs an engine's steps on a thread of their own, so that the event loop stays free."""

import asyncio
import logging
import queue
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import TypeVar

from warmfleet.cluster.worker_side.rates import TimedRunner
from warmfleet.worker.engine import Engine
from warmfleet.worker.protocol import CacheEvents, Load, Progress, Request
from warmfleet.worker.scheduling.disk_planner import DiskJob
from warmfleet.worker.step import Parcel

log = logging.getLogger(__name__)
T = TypeVar("T")

_STUCK_AFTER_S = 600.0

# A step's progress, the load and cache events after it, and the requests that it took in.
Report = Callable[[Progress, Load, CacheEvents, list[int]], None]


class EngineThread:
    """Only this thread touches the engine. Others hand it work, which it does between steps."""

    def __init__(self, report: Report, on_failure: Callable[[], None]) -> None:
        self._report = report
        self._on_failure = on_failure
        self._loop = asyncio.get_running_loop()
        self._inbox: queue.SimpleQueue[Callable[[Engine], object] | None] = queue.SimpleQueue()
        self.parcels: Sequence[Parcel] = ()  # The engine's, which any thread may fill and take
        self.on_disk_jobs: Callable[[list[DiskJob]], None] | None = None
        self._received: list[int] = []
        self._step_started_s: float | None = None
        self._failure: BaseException | None = None

    def clock(self) -> float:
        return time.monotonic()

    async def start(self, build: Callable[[], Engine]) -> Engine:
        """Build the engine on the thread that will run it: thread pools belong to their thread."""
        built: Future[Engine] = Future()
        threading.Thread(target=self._run, args=(build, built), name="engine", daemon=True).start()
        return await asyncio.wrap_future(built)

    def stop(self) -> None:
        self._inbox.put(None)

    @property
    def failure(self) -> BaseException | None:
        started_s = self._step_started_s
        if started_s is not None and self.clock() - started_s > _STUCK_AFTER_S:
            return self._failure or TimeoutError(f"a step has run for {_STUCK_AFTER_S:.0f} s")
        return self._failure

    def glance(self) -> tuple[int, int] | None:
        """While a step runs, how many sequences it has and how many blocks they hold.

        It reads only counts, which another thread may do.
        """
        if self._step_started_s is None:
            return None
        pool = self._scheduler.cache.pool
        return len(self._scheduler.running), pool.num_blocks - pool.num_available

    def post(self, work: Callable[[Engine], object]) -> None:
        self._inbox.put(work)

    def submit(self, request: Request) -> None:
        def work(engine: Engine) -> None:
            engine.submit(request)
            self._received.append(request.id)

        self.post(work)

    def reset(self, on_reset: Callable[[CacheEvents], None]) -> None:
        """Empty the cache. `on_reset` runs on the event loop, in its place among the reports."""

        def work(engine: Engine) -> None:
            engine.reset_cache()
            self._loop.call_soon_threadsafe(self._deliver, on_reset, engine.take_events())

        self.post(work)

    async def call(self, work: Callable[[Engine], T]) -> T:
        return await self.ask(work)

    def ask(self, work: Callable[[Engine], T]) -> asyncio.Future[T]:
        """Post work now, for its result. A ValueError is the caller's; others stop the engine."""
        result: Future[T] = Future()

        def run(engine: Engine) -> None:
            if result.set_running_or_notify_cancel():
                try:
                    result.set_result(work(engine))
                except ValueError as error:
                    result.set_exception(error)

        self.post(run)
        return asyncio.wrap_future(result)

    def _run(self, build: Callable[[], Engine], built: Future[Engine]) -> None:
        try:
            engine = self._time(build())
        except Exception as error:
            built.set_exception(error)
            return
        built.set_result(engine)
        engine.on_failure(lambda error: self._loop.call_soon_threadsafe(self._fail, error))
        try:
            while self._take_work(engine):
                news = progress, _, _, received = self._step(engine)
                self._loop.call_soon_threadsafe(self._deliver, self._report, *news)
                is_working = engine.has_step_in_flight or engine.scheduler.prefilling
                if not (is_working or any(progress) or received) and engine.busy:
                    time.sleep(0.002)  # All that is left waits for a grammar's thread or the disk.
        except Exception as error:
            self._loop.call_soon_threadsafe(self._fail, error)
        finally:
            engine.close()

    def _time(self, engine: Engine) -> Engine:
        max_batch_tokens = engine.scheduler.config.max_batch_tokens
        engine.runner = self._timed = TimedRunner(engine.runner, max_batch_tokens, self.clock)
        self.parcels, self._scheduler = engine.parcels, engine.scheduler
        return engine

    def _take_work(self, engine: Engine) -> bool:
        """Do all that was posted, waiting for it if the engine is idle. False means stop."""
        wait = not engine.busy
        while wait or not self._inbox.empty():
            work = self._inbox.get()
            if work is None:
                return False
            work(engine)
            wait = False
        return True

    def _step(self, engine: Engine) -> tuple[Progress, Load, CacheEvents, list[int]]:
        self._step_started_s = self.clock()
        progress = engine.step(self._step_started_s)
        self._step_started_s = None
        load = engine.load()._replace(prefill_tokens_per_s=self._timed.prefill.per_s)
        if (disk := engine.scheduler.disk) and self.on_disk_jobs:
            disk.prefill_tokens_per_s = load.prefill_tokens_per_s or disk.prefill_tokens_per_s
            if jobs := disk.take_jobs():
                self._loop.call_soon_threadsafe(self._deliver, self.on_disk_jobs, jobs)
        received, self._received = self._received, []
        return progress, load, engine.take_events(), received

    def _deliver(self, callback: Callable[..., None], *news: object) -> None:
        """The event loop would only log a callback's error, and the news would be lost for good."""
        try:
            callback(*news)
        except Exception as error:
            self._fail(error)

    def _fail(self, error: Exception) -> None:
        if self._failure is None:  # A lost rank is reported twice if a step was running.
            log.error("The engine has stopped", exc_info=error)
            self._failure = error
            self._on_failure()
