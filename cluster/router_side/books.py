"""The cluster's totals as one router shows them, from Redis and from copies that workers keep.

Records also travel through a few workers. A router shows only what it has left with them, so the
next router finds at least as much there, and the totals do not dip even while Redis is down. That
takes a worker that both reach, so a router that reaches no majority calls its totals partial.
"""

import asyncio
from functools import partial
from typing import NamedTuple

from warmfleet.cluster.link.connection import HEARTBEAT_S
from warmfleet.cluster.link.messages import SwapRecords
from warmfleet.cluster.router_side.dispatcher import Dispatcher
from warmfleet.cluster.router_side.links import WorkerLinks
from warmfleet.cluster.router_side.worker_client import WorkerClient
from warmfleet.cluster.store.client import Store
from warmfleet.cluster.store.ledger_store import LedgerStore
from warmfleet.router.counting.ledger import Record, RunningTotals, merge

_NUM_RELAYS = 3
_RELAY_S = 1.0


class Reading(NamedTuple):
    totals: RunningTotals  # They go on changing, so read them before any await.
    is_stale: bool  # Redis had no part in them.
    is_partial: bool  # Another router may have shown more.


class Books:
    def __init__(self, store: Store, dispatcher: Dispatcher, links: WorkerLinks) -> None:
        self.stored = LedgerStore(store, dispatcher.ledger)
        self._ledger = dispatcher.ledger
        self._workers = dispatcher.workers
        self._links = links
        self._totals = RunningTotals()

    async def read(self) -> Reading:
        is_fresh = await self.stored.refresh()
        records, has_majority = await self._swap()
        for router_id, record in records.items():
            if self._totals.update(router_id, record):
                await asyncio.sleep(0)  # A new router has all the past ones to add up.
        return Reading(self._totals, not is_fresh, not has_majority)

    async def close(self) -> None:
        await asyncio.gather(self.stored.refresh(), self._swap())

    async def relay(self) -> None:
        """While Redis is not taking this router's record, leave it with the workers."""
        while True:
            await asyncio.sleep(_RELAY_S)
            if self.stored.is_behind:
                await self._swap()

    async def _swap(self) -> tuple[dict[str, Record], bool]:
        """Swap records with the relays. Return only what they now hold, and whether most did."""
        records, links = self._ledger.records(), self._links.are_linked()

        def offer(worker: WorkerClient, call_id: int) -> SwapRecords:
            return SwapRecords(call_id, worker.exchange.outgoing(records))

        relays = [self._workers[name] for name in sorted(self._workers)[:_NUM_RELAYS]]
        calls = [self._links.call(w, partial(offer, w), 2 * HEARTBEAT_S) for w in relays]
        answers = await asyncio.gather(*calls)
        for worker in relays:  # An overlapping swap may have been the one to bring their news.
            merge(records, worker.records)
        return records, _is_majority(links) and _is_majority(answers)


def _is_majority(votes: list[bool]) -> bool:
    return not votes or 2 * sum(votes) > len(votes)
