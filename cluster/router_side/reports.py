"""What a router tells of the whole fleet: /stats, /metrics, and a summary in the log."""

import asyncio
import logging
import time
from collections.abc import Callable
from typing import cast

from warmfleet.cluster.link.messages import Process
from warmfleet.cluster.router_side.books import Books, Reading
from warmfleet.cluster.router_side.dispatcher import Dispatcher
from warmfleet.cluster.router_side.worker_client import WorkerClient
from warmfleet.cluster.settings import Settings
from warmfleet.router.api.tenants import Keyring
from warmfleet.router.counting import metrics
from warmfleet.router.counting.advice import advise
from warmfleet.router.counting.ledger import summarize
from warmfleet.router.counting.stats import ProcessStats, Stats, Summary, WorkerStats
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
    ) -> None:
        self._keyring = keyring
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
        reading = await self._books.read()
        totals = reading.totals
        if tenant is None:
            tenants = {name: totals.summary(name) for name in sorted(totals.tenants)}
            return self._describe(summarize(totals.overall()), tenants, reading)
        own = totals.summary(tenant)
        # The workers' loads and caches would tell the sizes of others' prompts.
        return {**self._describe(own, {tenant: own}, reading), "workers": []}

    def _routers(self) -> list[Process]:
        return sorted({self._process, *self._dispatcher.routers})

    def _describe(self, totals: Summary, tenants: dict[str, Summary], reading: Reading) -> Stats:
        stats: Stats = {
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
        return summarize((await self._books.read()).totals.overall())
