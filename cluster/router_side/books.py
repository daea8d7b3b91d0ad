"""The cluster's totals as one router shows them, from Redis and from copies that workers keep.

Records also travel through a few workers. A router shows only what it has left with them, so the
next router finds at least as much there, and the totals do not dip even while Redis is down. That
takes a worker that both reach, so a router that reaches no majority calls its totals partial.
"""

import asyncio
from collections.abc import AsyncIterator, Iterable
from typing import NamedTuple

from warmfleet.cluster.link.connection import HEARTBEAT_S
from warmfleet.cluster.link.messages import SwapRecords
from warmfleet.cluster.router_side.dispatcher import Dispatcher
from warmfleet.cluster.router_side.links import WorkerLinks
from warmfleet.cluster.router_side.worker_client import WorkerClient
from warmfleet.cluster.store.client import Store
from warmfleet.cluster.store.ledger_store import LedgerStore
from warmfleet.router.backend import Refusal
from warmfleet.router.counting.ledger import UNDATED, heir, is_dated
from warmfleet.router.counting.records import Book, Record, RecordSet
from warmfleet.router.counting.sheet import Sheet
from warmfleet.router.counting.stats import UsageReport, UsageRow
from warmfleet.router.counting.totals import RunningTotals, usage_rows

_NUM_RELAYS = 3
_RELAY_S = 1.0
_FOLDS_A_ROUND = 4
_BILL_WAIT_S = 5.0  # For Redis, from which a new router may still be loading.
_SLICE_BYTES = 32 << 10  # Of records, added up between two turns of the event loop.


class Reading(NamedTuple):
    totals: RunningTotals  # They go on changing, so read them before any await.
    is_stale: bool  # Redis had no part in them.
    is_partial: bool  # Another router may have shown more.


class Books:
    def __init__(self, store: Store, dispatcher: Dispatcher, links: WorkerLinks) -> None:
        self.stored = LedgerStore(store, dispatcher.ledger)
        self._store = store
        self._dispatcher = dispatcher
        self._ledger = dispatcher.ledger
        self._links = links
        self._shown = RecordSet()  # What this router has left with the relays, or got from them.
        self._totals = RunningTotals()
        self._adding = asyncio.Lock()

    async def read(self) -> Reading:
        """This model's totals."""
        is_fresh = await self.stored.refresh()
        is_loading = self._store.up and not self.stored.has_loaded
        has_majority = await self._swap()
        async with self._adding:
            model = self._ledger.model
            has_undated = heir(self._shown) == model
            records = {
                name: posting.record
                for name, posting in self._shown.counted.items()
                if (has_undated if posting.book == UNDATED else posting.book.model == model)
            }
            await _in_slices(self._totals.follow(records))
        return Reading(self._totals, not is_fresh, is_loading or not has_majority)

    async def usage(self, tenant: str | None, first: str | None, last: str | None) -> UsageReport:
        """Every model's rows from day `first` to day `last`, as they all stand at one moment."""
        is_fresh = await self.stored.refresh()
        if not self.stored.has_loaded:
            is_fresh = await self.stored.refresh(_BILL_WAIT_S)
        has_the_past = self.stored.has_loaded or not self._store.configured
        has_majority = await self._swap()
        if not (is_fresh or (has_the_past and has_majority and self._dispatcher.workers)):
            message = "This router cannot reach Redis, and may lack some of the ledger without it."
            raise Refusal(503, message, retry_after_s=5)
        chapters = self._shown.chapters
        days = [
            book
            for book in sorted(filter(is_dated, chapters))
            if (first or book.day) <= book.day <= (last or book.day)
        ]
        books: list[tuple[str | None, str, Book]] = [(*book, book) for book in days]
        if first is None and UNDATED in chapters and (model := heir(self._shown)) is not None:
            books.insert(0, (None, model, UNDATED))
        bills = [(day, m, [p.record for p in chapters[book].counted]) for day, m, book in books]
        return UsageReport(_rows(bills, tenant), not (is_fresh and has_majority))

    async def close(self) -> None:
        is_fresh, _ = await asyncio.gather(self.stored.refresh(), self._swap())
        if is_fresh:
            self._ledger.sum_own()
            await self.stored.refresh()

    async def relay(self) -> None:
        """While Redis is not taking this router's records, leave them with the workers."""
        while True:
            await asyncio.sleep(_RELAY_S)
            if self.stored.is_behind and await self._swap() and self._ledger.is_sum_due:
                self._ledger.sum_own()
            await self._fold()

    async def _fold(self) -> None:
        """The router with the first id folds, once it has heard all that the others know."""
        ledger, clock = self._ledger, asyncio.get_running_loop().time
        if not (self._is_first() and ledger.foldable(clock())):
            return
        if (await self.stored.refresh() or not self._store.configured) and await self._swap():
            for _ in range(_FOLDS_A_ROUND):
                for book in ledger.foldable(clock())[:1]:
                    ledger.fold(book, clock())
                    await asyncio.sleep(0)
            await asyncio.gather(self.stored.refresh(), self._swap())

    def _is_first(self) -> bool:
        return all(self._ledger.router_id <= router.id for router in self._dispatcher.routers)

    async def _swap(self) -> bool:
        """Swap records with the relays, show what they now hold, and say whether most did."""
        records, links = self._ledger.records(), self._links.are_linked()
        workers = self._dispatcher.workers
        relays = [workers[name] for name in sorted(workers)[:_NUM_RELAYS]]
        answers = await asyncio.gather(*map(self._swap_with, relays))
        self._shown.add(records)
        for worker in relays:  # An overlapping swap may have been the one to bring their news.
            self._shown.add(worker.records)
            worker.records.clear()
        return _is_majority(links) and _is_majority(answers)

    async def _swap_with(self, worker: WorkerClient) -> bool:
        offered: dict[str, Record] = {}

        def offer(call_id: int) -> SwapRecords:
            nonlocal offered
            offered = dict(self._ledger.held.records)
            return SwapRecords(call_id, worker.exchange.outgoing(offered))

        while await self._links.call(worker, offer, 2 * HEARTBEAT_S):
            if not worker.exchange.is_unfinished:
                # Some may have come from Redis since the swap began. The worker sends none back.
                worker.records.update(offered)
                return True
        return False


async def _rows(
    bills: list[tuple[str | None, str, list[Record]]], tenant: str | None
) -> AsyncIterator[list[UsageRow]]:
    def add(records: list[Record], sheet: Sheet) -> Iterable[int]:
        for record in records:
            sheet.add(record.sheet, only=tenant)
            yield len(record.body)

    for day, model, records in bills:
        await _in_slices(add(records, sheet := Sheet()))
        if rows := usage_rows(day, model, sheet):
            yield rows
        await asyncio.sleep(0)


async def _in_slices(work: Iterable[int]) -> None:
    """Do work that yields how many bytes of records it has read, and let other tasks run."""
    num_bytes = 0
    for size in work:
        if (num_bytes := num_bytes + size) >= _SLICE_BYTES:
            num_bytes = 0
            await asyncio.sleep(0)


def _is_majority(votes: list[bool]) -> bool:
    return not votes or 2 * sum(votes) > len(votes)
