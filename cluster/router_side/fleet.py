"""The fleet as one router sees it: the parts of a router, joined to the clock and the network."""

import asyncio
import logging
import time
from array import array
from collections.abc import Callable, Collection
from typing import cast

from warmfleet.cluster.background import Background
from warmfleet.cluster.link.connection import HEARTBEAT_S, Credentials
from warmfleet.cluster.link.messages import Address, Process, Reset
from warmfleet.cluster.router_side.books import Books, Reading
from warmfleet.cluster.router_side.dispatcher import Dispatcher
from warmfleet.cluster.router_side.flight import Flight
from warmfleet.cluster.router_side.links import WorkerLinks
from warmfleet.cluster.router_side.recorder import TraceRecorder
from warmfleet.cluster.router_side.stream import FlightStream
from warmfleet.cluster.router_side.worker_client import WorkerClient
from warmfleet.cluster.settings import Settings
from warmfleet.cluster.store.client import Store
from warmfleet.cluster.store.index_store import follow
from warmfleet.router.backend import Job, Refusal
from warmfleet.router.counting import metrics
from warmfleet.router.counting.advice import advise
from warmfleet.router.counting.ledger import Ledger, summarize
from warmfleet.router.counting.stats import ProcessStats, Stats, Summary, WorkerStats
from warmfleet.router.routing.hashing import hash_prompt
from warmfleet.router.routing.placement import Placer
from warmfleet.worker.protocol import root_hash

log = logging.getLogger(__name__)

_RESET_TIMEOUT_S = 30.0
_LOG_EVERY_S = 10.0


class Fleet:
    """The `Backend` of a router. It owns the dispatcher, the links, the books and their tasks."""

    def __init__(
        self,
        process: Process,
        settings: Settings,
        credentials: Credentials,
        store: Store,
        max_model_len: int,  # Until a worker states its own.
        clock: Callable[
            [], float
        ] = time.monotonic,  # Serve's event loop counts whole milliseconds.
    ) -> None:
        self.start_error = ""  # Why the last worker did not start, if its owner knows.
        self._process = process
        self._settings = settings
        self._identity = credentials.identity
        self._store = store
        self._max_model_len = max_model_len
        self._tasks = Background()
        self._placer = Placer(settings.block_size, settings.routing, settings.kv_pull)
        self._dispatcher = Dispatcher(self._placer, Ledger(process.id), settings.max_waiting, clock)
        self._workers = self._dispatcher.workers
        self._links = WorkerLinks(process, credentials, self._dispatcher, self._tasks)
        self._books = books = Books(store, self._dispatcher, self._links)
        path = settings.record_trace
        self._recorder = TraceRecorder(path, settings.block_size) if path else None
        following = follow(store, self._dispatcher.follower)
        for job in (self._beat(), self._log(), books.relay(), books.stored.run(), following):
            self._tasks.start(job)

    # What the replica calls.

    async def close(self) -> None:
        await self._books.close()
        await asyncio.gather(*self._tasks.cancel(), return_exceptions=True)

    def check_health(self) -> None:
        self._tasks.check_health()

    def set_addresses(self, addresses: Collection[Address]) -> None:
        self._links.set_addresses(addresses)

    @property
    def num_workers(self) -> int:
        return len(self._workers)

    @property
    def is_refused(self) -> bool:
        """Whether some worker is up, and does not belong with this router."""
        return bool(self._links.refusals)

    # What the HTTP layer calls.

    @property
    def max_model_len(self) -> int:
        if self._workers:
            self._max_model_len = max(w.capacity.max_model_len for w in self._workers.values())
        return self._max_model_len

    @property
    def trouble(self) -> str:
        """Why there is no worker, when waiting alone may not bring one."""
        return "" if self._workers else next(iter(self._links.refusals.values()), self.start_error)

    @property
    def healthy(self) -> bool:
        return self._was_whole() and any(not w.status.draining for w in self._workers.values())

    def submit(self, job: Job) -> FlightStream:
        root = root_hash(self._identity, job.namespace, job.cache_salt)
        hashes = hash_prompt(root, array("I", job.tokens), self._settings.block_size)
        flight = Flight(job, root, hashes, self._dispatcher)
        limit_s = self._settings.request_timeout_s
        stream = FlightStream(flight, min(job.timeout_s or limit_s, limit_s), self._settle)
        self._dispatcher.submit(flight)
        return stream

    async def reset_cache(self) -> None:
        calls = [self._links.call(w, Reset, _RESET_TIMEOUT_S) for w in self._workers.values()]
        if not all(await asyncio.gather(*calls)):
            raise Refusal(503, "A worker did not confirm the reset.", retry_after_s=1)

    async def metrics(self) -> bytes:
        reading = await self._books.read()
        stats = self._describe(summarize(reading.totals.overall()), {}, reading)
        return metrics.render(stats, reading.totals.histograms)

    async def stats(self, tenant: str | None) -> Stats:
        reading = await self._books.read()
        totals = reading.totals
        if tenant is None:
            tenants = {name: totals.summary(name) for name in sorted(totals.tenants)}
            return self._describe(summarize(totals.overall()), tenants, reading)
        own = totals.summary(tenant)
        # The workers' loads and caches would tell the sizes of others' prompts.
        return {**self._describe(own, {tenant: own}, reading), "workers": []}

    # The rest is the fleet's own.

    async def _beat(self) -> None:
        while True:
            await asyncio.sleep(HEARTBEAT_S)
            self._was_whole()
            self._dispatcher.beat(self.trouble)

    def _was_whole(self) -> bool:
        """Whether this router, or another, has ever seen every worker linked to every router."""
        if not self._dispatcher.fleet_was_whole:
            statuses, wanted = [w.status for w in self._workers.values()], self._settings
            num_linked = sum(len(status.routers) >= wanted.routers for status in statuses)
            self._dispatcher.fleet_was_whole = num_linked >= (wanted.workers or 1) or any(
                status.fleet_was_whole for status in statuses
            )
        return self._dispatcher.fleet_was_whole

    async def _settle(self, flight: Flight) -> None:
        if self._recorder:
            job, output = flight.job, flight.generated[0]
            tokens = array("I", [*job.tokens, *output] if job.cache_prompt else [])
            hashes = hash_prompt(flight.root, tokens, self._settings.block_size)
            arrived_s = time.time() - (self._dispatcher.clock() - flight.arrived_s)
            try:
                self._recorder.record(arrived_s, hashes, len(job.tokens), len(output), job.marks)
            except OSError as error:
                log.error("The trace is no longer recorded: %s", error)
                self._recorder = None
        await self._books.stored.save()

    def _routers(self) -> list[Process]:
        return sorted({self._process, *self._dispatcher.routers})

    def _describe(self, totals: Summary, tenants: dict[str, Summary], reading: Reading) -> Stats:
        stats: Stats = {
            "model": self._settings.model_name,
            "block_size": self._settings.block_size,
            "max_model_len": self.max_model_len,
            "ledger_stale": reading.is_stale,
            "ledger_partial": reading.is_partial,
            "time_s": time.time(),
            "totals": totals,
            "tenants": tenants,
            "router": self._process.id,
            "routers": [cast(ProcessStats, router._asdict()) for router in self._routers()],
            "workers": [self._describe_worker(w) for _, w in sorted(self._workers.items())],
            "advice": [],
        }
        return {**stats, "advice": advise(stats)}

    def _describe_worker(self, worker: WorkerClient) -> WorkerStats:
        index = self._placer.index
        fields = {
            **worker.process._asdict(),
            "device": worker.device,
            "draining": worker.status.draining,
            **worker.load._asdict(),
            **worker.capacity._asdict(),
            "state_blocks": worker.state_blocks,
            "kv_cache_usage": worker.load.held_blocks / worker.capacity.num_blocks,
            "booked": self._placer.num_booked(worker.id),
            "indexed_blocks": index.num_blocks(worker.id),
            "index_agrees": index.digest(worker.id) == worker.status.digest,
        }
        return cast(WorkerStats, fields)

    async def _log(self) -> None:
        """While there is traffic, the router with the first id sums it up for all of them."""
        await asyncio.sleep(1)  # Time for the links to open.
        before = await self._summary()
        while True:
            await asyncio.sleep(_LOG_EVERY_S)
            now = await self._summary()
            prompt = now["prompt_tokens"] - before["prompt_tokens"]
            cached = now["cached_tokens"] - before["cached_tokens"]
            output, before = now["output_tokens"] - before["output_tokens"], now
            loads = [worker.load for worker in self._workers.values()]
            running = sum(load.num_running for load in loads)
            if (prompt or output or running) and self._routers()[0] == self._process:
                num_blocks = sum(worker.capacity.num_blocks for worker in self._workers.values())
                log.info(
                    "prompt %.0f tokens/s, output %.0f tokens/s, running %d, waiting %d, "
                    "KV use %.1f%%, hit rate %.1f%% (%.1f%% in all)",
                    *(prompt / _LOG_EVERY_S, output / _LOG_EVERY_S, running),
                    sum(load.num_waiting for load in loads),
                    100 * sum(load.held_blocks for load in loads) / max(num_blocks, 1),
                    *(100 * cached / max(prompt, 1), 100 * now["hit_rate"]),
                )

    async def _summary(self) -> Summary:
        return summarize((await self._books.read()).totals.overall())
