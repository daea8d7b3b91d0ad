"""What a router tells of the whole fleet: /stats, /metrics, and a summary in the log."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Callable
from typing import cast

from warmfleet.cluster.link.messages import Process
from warmfleet.cluster.router_side.books import Books, Reading
from warmfleet.cluster.router_side.dispatcher import Dispatcher
from warmfleet.cluster.router_side.worker_client import WorkerClient
from warmfleet.cluster.settings import Settings
from warmfleet.router.api.tenants import Caller, Keyring
from warmfleet.router.counting import metrics
from warmfleet.router.counting.advice import advise
from warmfleet.router.counting.ledger import summarize
from warmfleet.router.counting.recent import RecentTraffic
from warmfleet.router.counting.stats import (
    FleetState,
    KeyLimits,
    ProcessStats,
    Stats,
    Summary,
    WorkerStats,
)
from warmfleet.router.routing.placement import Placer

log = logging.getLogger(__name__)

_LOG_EVERY_S = 10.0


class Reports:
    def __init__(
        self,
        process: Process,
        settings: Settings,
        dispatcher: Dispatcher,
        placer: Placer,
        books: Books,
        max_model_len: Callable[[], int],
        keyring: Keyring,
        trouble: Callable[[], str] = str,
    ) -> None:
        self._keyring = keyring
        self._trouble = trouble
        self._recent = RecentTraffic()
        self._callers: list[Caller] = []  # Those from which `_keys` was made.
        self._keys: dict[str, list[KeyLimits]] = {}
        self._process = process
        self._settings = settings
        self._dispatcher = dispatcher
        self._workers = dispatcher.workers
        self._placer = placer
        self._books = books
        self._max_model_len = max_model_len

    async def metrics(self) -> bytes:
        reading = await self._books.read()
        stats = self._describe(summarize(reading.totals.overall()), {}, reading)
        return metrics.render(stats, reading.totals.histograms)

    async def stats(self, tenant: str | None) -> Stats:
        reading = await self._read()
        totals, keys = reading.totals, self._keys_by_tenant()
        if tenant is None:
            counts = totals.overall()
            names = dict.fromkeys(sorted([*totals.tenants, *keys]))
            tenants = {name: totals.summary(name) for name in names}
            stats = self._describe(summarize(counts), tenants, reading)
        else:
            counts = totals.tenants.get(tenant, Counter())
            own, keys = totals.summary(tenant), {tenant: keys.get(tenant, [])}
            # The workers' loads and caches would tell the sizes of others' prompts.
            stats = {**self._describe(own, {tenant: own}, reading), "workers": []}
        # The advice is made last, so that it can tell nothing that this caller may not see.
        recent = self._recent.growth(tenant, counts, self._dispatcher.clock())
        return {**stats, "keys": keys, "advice": advise(stats, recent)}

    async def _read(self) -> Reading:
        reading = await self._books.read()
        if not reading.is_partial:
            totals = reading.totals
            self._recent.sample(totals.overall(), totals.tenants, self._dispatcher.clock())
        return reading

    def _keys_by_tenant(self) -> dict[str, list[KeyLimits]]:
        if (callers := self._keyring.callers) is not self._callers:
            self._callers, self._keys = callers, {}
            for caller in callers:
                self._keys.setdefault(caller.tenant, []).append(_describe_key(caller))
        return self._keys

    def _state(self) -> FleetState:
        num_staying = sum(not worker.status.draining for worker in self._workers.values())
        if not self._dispatcher.fleet_was_whole and not self._trouble():
            return "starting"
        if not num_staying:
            return "down"
        return "short" if num_staying < (self._settings.workers or 1) else "serving"

    def _routers(self) -> list[Process]:
        return sorted({self._process, *self._dispatcher.routers})

    def _describe(self, totals: Summary, tenants: dict[str, Summary], reading: Reading) -> Stats:
        return {
            "model": self._settings.model_name,
            "block_size": self._settings.block_size,
            "max_model_len": self._max_model_len(),
            "ledger_stale": reading.is_stale,
            "ledger_partial": reading.is_partial,
            "time_s": time.time(),
            "totals": totals,
            "tenants": tenants,
            "router": self._process.id,
            "routers": [cast(ProcessStats, router._asdict()) for router in self._routers()],
            "workers": [self._describe_worker(w) for _, w in sorted(self._workers.items())],
            "advice": [],
            "state": self._state(),
            "wanted_workers": self._settings.workers or 1,
            "trouble": self._trouble(),
        }

    def _describe_worker(self, worker: WorkerClient) -> WorkerStats:
        index = self._placer.index
        fields = {
            **worker.process._asdict(),
            "device": worker.device,
            "draining": worker.status.draining,
            **worker.load._asdict(),
            **worker.capacity._asdict(),
            "state_blocks": worker.state_blocks,
            "block_bytes": worker.block_bytes,
            "disk_bytes": worker.status.disk.used_bytes,
            "max_disk_bytes": worker.status.disk.max_bytes,
            "disk_tokens_per_s": worker.status.disk.read_tokens_per_s,
            "kv_cache_usage": worker.load.held_blocks / worker.capacity.num_blocks,
            "booked": self._placer.num_booked(worker.id),
            "indexed_blocks": index.num_blocks(worker.id),
            "index_agrees": index.digest(worker.id) == worker.status.digest,
        }
        return cast(WorkerStats, fields)

    async def log(self) -> None:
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
        return summarize((await self._read()).totals.overall())


def _describe_key(caller: Caller) -> KeyLimits:
    return {
        "key": caller.key_id,
        "role": caller.role,
        "weight": caller.weight,
        "priority": caller.priority,
        "max_running": caller.max_running,
        "requests_per_minute": caller.requests_per_minute,
        "tokens_per_minute": caller.tokens_per_minute,
    }
