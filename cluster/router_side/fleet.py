"""The fleet as one router sees it: its links to the workers, and the figures of the whole."""

import asyncio
import logging
import time
from array import array
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from warmfleet.cluster.link.connection import (
    HEARTBEAT_S,
    LINK_ERRORS,
    Address,
    Credentials,
    LinkRefused,
    Process,
)
from warmfleet.cluster.link.packing import unpack_progress
from warmfleet.cluster.router_side.dispatcher import Dispatcher
from warmfleet.cluster.router_side.flight import Flight
from warmfleet.cluster.router_side.recorder import TraceRecorder
from warmfleet.cluster.router_side.worker_client import Status, WorkerClient
from warmfleet.cluster.settings import Settings
from warmfleet.cluster.store.client import Store
from warmfleet.cluster.store.index_store import IndexFollower
from warmfleet.cluster.store.ledger_store import LedgerStore
from warmfleet.router.backend import Job, Refusal
from warmfleet.router.counting import metrics
from warmfleet.router.counting.advice import advise
from warmfleet.router.counting.ledger import Ledger, Record, Totals, add_up, merge, summarize
from warmfleet.router.routing.hashing import hash_prompt
from warmfleet.router.routing.placement import Placer
from warmfleet.worker.protocol import Load, root_hash

log = logging.getLogger(__name__)

_WORKER_SILENT_BEATS = 12  # Counted in beats, so that this router's own stalls blame nobody.
_RECONNECT_S = 0.5
_RESET_TIMEOUT_S = 30.0
_NUM_RELAYS = 3
_LOG_EVERY_S = 10.0


class Fleet:
    """The `Backend` of a router. It owns the links, the placer, the ledger and their tasks.

    It keeps one link to every worker that Serve lists. When a link closes or falls silent, the
    dispatcher is told, and moves that worker's flights.
    """

    def __init__(
        self,
        process: Process,
        settings: Settings,
        credentials: Credentials,
        store: Store,
        max_model_len: int,  # Until a worker states its own.
    ) -> None:
        self._process = process
        self._settings = settings
        self._credentials = credentials
        self._store = store
        self.max_model_len = max_model_len
        self._ledger = Ledger(process.id)
        self._ledger_store = LedgerStore(store, self._ledger)
        self._placer = Placer(settings.block_size, settings.routing, settings.kv_pull)
        self._dispatcher = Dispatcher(
            self._placer, self._ledger, settings.max_waiting, self._settle
        )
        self._workers = self._dispatcher.workers
        self._addresses: Collection[Address] = ()
        self._keepers: dict[Address, asyncio.Task[None]] = {}
        self._refusals: dict[Address, str] = {}  # Why each worker that is up cannot be used
        self.start_error = ""  # Why the last worker did not start, if its owner knows
        self._was_whole = False
        path = settings.record_trace
        self._recorder = TraceRecorder(path, settings.block_size) if path else None
        follower = IndexFollower(store, self._placer.index)
        jobs = (self._beat(), self._relay(), self._log(), self._ledger_store.run(), follower.run())
        self._tasks = [asyncio.create_task(job) for job in jobs]

    async def close(self) -> None:
        await asyncio.gather(self._ledger_store.refresh(), self._exchange_records())
        tasks = [*self._tasks, *self._keepers.values()]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    def check_health(self) -> None:
        for task in (*self._tasks, *self._keepers.values()):
            if task.done():
                task.result()

    def set_addresses(self, addresses: Collection[Address]) -> None:
        """Link to these workers. A link to any other lasts until that worker has drained."""
        self._addresses = addresses
        for address in addresses:
            if address not in self._keepers:
                self._keepers[address] = asyncio.create_task(self._keep_link(address))

    @property
    def num_workers(self) -> int:
        return len(self._workers)

    @property
    def is_refused(self) -> bool:
        """Whether some worker is up, and does not belong with this router."""
        return bool(self._refusals)

    # What the HTTP layer calls.

    @property
    def trouble(self) -> str:
        """Why there is no worker, when waiting alone may not bring one."""
        return "" if self._workers else next(iter(self._refusals.values()), self.start_error)

    @property
    def healthy(self) -> bool:
        return self._was_whole and any(not w.status.draining for w in self._workers.values())

    def submit(self, job: Job) -> Flight:
        root = root_hash(self._credentials.identity, job.namespace, job.cache_salt)
        limit_s = self._settings.request_timeout_s
        timeout_s = min(job.timeout_s or limit_s, limit_s)
        flight = Flight(job, root, self._settings.block_size, timeout_s, self._dispatcher)
        self._dispatcher.send(flight)
        return flight

    async def reset_cache(self) -> None:
        calls = [w.call("reset", timeout_s=_RESET_TIMEOUT_S) for w in self._workers.values()]
        try:
            await asyncio.gather(*calls)
        except TimeoutError:
            raise Refusal(503, "A worker did not confirm the reset.", retry_after_s=1) from None

    async def metrics(self) -> bytes:
        totals, stale = await self._read_totals()
        return metrics.render(self._describe(totals, stale), totals.histograms)

    async def stats(self, tenant: str | None) -> dict[str, Any]:
        totals, stale = await self._read_totals()
        if tenant is not None:
            own, totals = totals.tenants[tenant], Totals()
            totals.tenants[tenant] = own
        stats = self._describe(totals, stale)
        stats["advice"] = advise(stats)
        if tenant is not None:
            stats["workers"] = []  # Their loads and caches would tell the sizes of others' prompts.
        return stats

    # Links.

    async def _keep_link(self, address: Address) -> None:
        while address in self._addresses:
            try:
                worker = await WorkerClient.open(address, self._credentials, self._process)
                self._refusals.pop(address, None)
                await self._listen(worker)
            except LinkRefused as error:
                refusal = f"A worker cannot be used: {error}."
                if self._refusals.get(address) != refusal:
                    log.warning("Not using the worker at %s:%d: %s", *address, error)
                self._refusals[address] = refusal
            except LINK_ERRORS:
                pass
            await asyncio.sleep(_RECONNECT_S)
        del self._keepers[address]
        self._refusals.pop(address, None)

    async def _listen(self, worker: WorkerClient) -> None:
        self._dispatcher.add_worker(worker)
        self.max_model_len = max(w.capacity.max_model_len for w in self._workers.values())
        try:
            while True:
                match await worker.link.receive():
                    case ("step", load, received, progress):
                        worker.load = Load(*load)
                        self._placer.report(worker.id, worker.load)
                        self._dispatcher.deliver(received, unpack_progress(progress))
                    case ("status", *fields):
                        self._take_status(worker, Status(*fields))
                    case ("reply", call_id, value):
                        worker.take_reply(call_id, value)
        finally:
            worker.link.close()
            log.info(
                "Worker %s %s.", worker.id, "has left" if worker.status.draining else "is lost"
            )
            self._dispatcher.lose_worker(worker)

    def _take_status(self, worker: WorkerClient, status: Status) -> None:
        if status.num_resets != worker.status.num_resets:
            self._placer.forget(worker.id)
            if not self._store.up:
                self._placer.index.drop(worker.id)
        worker.status = status
        if status.draining:
            staying = [w.address for w in self._workers.values() if not w.status.draining]
            worker.link.send("peers", staying)
        if not self._was_whole:
            wanted = self._settings
            linked = [w for w in self._workers.values() if len(w.status.routers) >= wanted.routers]
            self._was_whole = status.fleet_was_whole or len(linked) >= (wanted.workers or 1)

    async def _beat(self) -> None:
        while True:
            await asyncio.sleep(HEARTBEAT_S)
            for worker in self._workers.values():
                worker.link.send("beat", self._was_whole)
                worker.link.silent_beats += 1
                if worker.link.silent_beats > _WORKER_SILENT_BEATS:
                    worker.link.close()
            self._placer.set_routers(self._process.id, [router.id for router in self._routers()])
            self._dispatcher.retry_parked(self.trouble)

    # Figures.

    async def _settle(self, flight: Flight) -> None:
        if self._recorder:
            job, output = flight.job, flight.generated[0]
            tokens = array("I", [*job.tokens, *output] if job.cache_prompt else [])
            hashes = hash_prompt(flight.root, tokens, self._settings.block_size)
            arrived_s = time.time() - (time.monotonic() - flight.arrived_s)
            try:
                self._recorder.record(arrived_s, hashes, len(job.tokens), len(output))
            except OSError as error:
                log.error("The trace is no longer recorded: %s", error)
                self._recorder = None
        await self._ledger_store.save()

    async def _read_totals(self) -> tuple[Totals, bool]:
        fresh = await self._ledger_store.refresh()
        return add_up((await self._exchange_records()).values()), not fresh

    async def _exchange_records(self) -> dict[str, Record]:
        """Swap records with a few workers, and return only what they now hold.

        What one router has shown, the next therefore finds there, even while Redis is down.
        """
        records = self._ledger.records()

        async def swap(worker: WorkerClient) -> None:
            with suppress(TimeoutError):
                reply = await worker.call("records", dict(records), timeout_s=2 * HEARTBEAT_S)
                merge(records, {name: Record(*fields) for name, fields in reply.items()})

        await asyncio.gather(*(swap(w) for _, w in sorted(self._workers.items())[:_NUM_RELAYS]))
        self._ledger.merge(records)
        return records

    async def _relay(self) -> None:
        while True:
            await asyncio.sleep(1)
            if not self._store.up:
                await self._exchange_records()

    def _routers(self) -> list[Process]:
        linked = {Process(*router) for w in self._workers.values() for router in w.status.routers}
        return sorted({self._process, *linked})

    def _describe(self, totals: Totals, stale: bool) -> dict[str, Any]:
        return {
            "model": self._settings.model_name,
            "block_size": self._settings.block_size,
            "max_model_len": self.max_model_len,
            "ledger_stale": stale,
            "time_s": time.time(),
            "totals": summarize(totals.overall()),
            "tenants": {name: summarize(counts) for name, counts in sorted(totals.tenants.items())},
            "router": self._process.id,
            "routers": [router._asdict() for router in self._routers()],
            "workers": [self._describe_worker(w) for _, w in sorted(self._workers.items())],
        }

    def _describe_worker(self, worker: WorkerClient) -> dict[str, Any]:
        index = self._placer.index
        return {
            **worker.process._asdict(),
            "device": worker.device,
            "draining": worker.status.draining,
            **worker.load._asdict(),
            **worker.capacity._asdict(),
            "kv_cache_usage": worker.load.held_blocks / worker.capacity.num_blocks,
            "booked": self._placer.num_booked(worker.id),
            "indexed_blocks": index.num_blocks(worker.id),
            "index_agrees": index.digest(worker.id) == worker.status.digest,
        }

    async def _log(self) -> None:
        """While there is traffic, the router with the first id sums it up for all of them."""
        await asyncio.sleep(1)  # Time for the stored totals to arrive.
        before = summarize(add_up(self._ledger.records().values()).overall())
        while True:
            await asyncio.sleep(_LOG_EVERY_S)
            now = summarize(add_up(self._ledger.records().values()).overall())
            keys = ("prompt_tokens", "cached_tokens", "output_tokens")
            (prompt, cached, output), before = [now[key] - before[key] for key in keys], now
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
