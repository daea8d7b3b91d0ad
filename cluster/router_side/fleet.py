"""The fleet as one router sees it: the parts of a router, joined to the clock and the network."""

import asyncio
import logging
import time
from array import array
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

from warmfleet.cluster.background import Background
from warmfleet.cluster.link.connection import HEARTBEAT_S, Credentials
from warmfleet.cluster.link.messages import Address, Process, Reset
from warmfleet.cluster.router_side.accounts import FleetAccounts
from warmfleet.cluster.router_side.books import Books
from warmfleet.cluster.router_side.dispatcher import Dispatcher
from warmfleet.cluster.router_side.flight import Flight
from warmfleet.cluster.router_side.links import WorkerLinks
from warmfleet.cluster.router_side.recorder import TraceRecorder
from warmfleet.cluster.router_side.reports import Reports
from warmfleet.cluster.router_side.stream import FlightStream
from warmfleet.cluster.settings import Settings
from warmfleet.cluster.store.client import Store
from warmfleet.cluster.store.index_store import follow
from warmfleet.router.api.tenants import Keyring
from warmfleet.router.backend import Job, Refusal
from warmfleet.router.counting.ledger import Ledger
from warmfleet.router.counting.stats import Stats
from warmfleet.router.routing.hashing import hash_prompt
from warmfleet.router.routing.placement import Placer
from warmfleet.worker.protocol import root_hash

log = logging.getLogger(__name__)

_RESET_TIMEOUT_S = 30.0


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
        keyring: Keyring | None = None,
    ) -> None:
        self.start_error = ""  # Why the last worker did not start, if its owner knows.
        self._process = process
        self._settings = settings
        self._identity = credentials.identity
        self._store = store
        self._max_model_len = max_model_len
        self._tasks = Background()
        self._placer = Placer(settings.block_size, settings.routing, settings.kv_pull)
        ledger = Ledger(process.id, settings.model_name)
        self._dispatcher = Dispatcher(
            self._placer, ledger, settings.max_waiting, clock, settings.fairness
        )
        self._workers = self._dispatcher.workers
        self._links = WorkerLinks(process, credentials, self._dispatcher, self._tasks)
        self._books = books = Books(store, self._dispatcher, self._links)
        self._reports = Reports(
            process,
            settings,
            self._dispatcher,
            self._placer,
            books,
            lambda: self.max_model_len,
            keyring or Keyring(),
            lambda: self.trouble,
        )
        self.accounts = FleetAccounts(self._dispatcher, self._links, books)
        path = settings.record_trace
        self._recorder = TraceRecorder(path, settings.block_size) if path else None
        following = follow(store, self._dispatcher.follower)
        jobs = self._beat(), self._reports.log(), books.relay(), books.stored.run(), following
        for job in (*jobs, self.accounts.run()):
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

    def prepare(self, job: Job) -> Job:
        root = root_hash(self._identity, job.namespace, job.cache_salt)
        return replace(job, block_hashes=self._hash(root, job.tokens))

    def submit(self, job: Job) -> FlightStream:
        root = root_hash(self._identity, job.namespace, job.cache_salt)
        hashes = self._hash(root, job.tokens) if job.block_hashes is None else job.block_hashes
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
        return await self._reports.metrics()

    async def stats(self, tenant: str | None) -> Stats:
        return await self._reports.stats(tenant)

    # The rest is the fleet's own.

    def _hash(self, root: bytes, tokens: Sequence[int]) -> list[int]:
        return hash_prompt(root, array("I", tokens), self._settings.block_size)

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
            hashes = self._hash(flight.root, [*job.tokens, *output] if job.cache_prompt else [])
            arrived_s = time.time() - (self._dispatcher.clock() - flight.arrived_s)
            try:
                self._recorder.record(arrived_s, hashes, len(job.tokens), len(output), job.marks)
            except OSError as error:
                log.error("The trace is no longer recorded: %s", error)
                self._recorder = None
        await self._books.stored.save()
