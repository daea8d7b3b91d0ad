"""Keeps a router's ledger and Redis in step, in both directions."""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from math import inf

from warmfleet.cluster.store.client import Store
from warmfleet.router.counting.ledger import UNDATED, Ledger, heir
from warmfleet.router.counting.records import Book, Record, book_of, first_batch

BOOKING_WAIT_S = 0.045  # With the timer's own lateness, under 50 ms.
_SCRAPE_WAIT_S = 0.5
_REFRESH_S = 1.0
_RECORDS_A_READ = 64
_NAMES_A_DROP = 1000


class Rounds:
    """A job that runs when asked for. Each of its rounds serves all who asked before it began."""

    def __init__(self, store: Store, job: Callable[[], Awaitable[None]]) -> None:
        self.wanted = asyncio.Event()
        self._store = store
        self._job = job
        self._next = asyncio.Event()

    async def ask(self, timeout_s: float) -> bool:
        """Say whether a round worked in time. While Redis is failing, do not wait for one."""
        if not self._store.up:
            return False
        done = self._next
        self.wanted.set()
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                await done.wait()
        return done.is_set()

    async def run(self, every_s: float | None) -> None:
        clock, task = asyncio.get_running_loop().time, asyncio.current_task()
        due_s = clock() if every_s else None
        # A cancellation that comes during a command can get lost in it.
        while self._store.configured and not (task and task.cancelling()):
            with suppress(TimeoutError):
                async with asyncio.timeout_at(due_s):
                    await self.wanted.wait()
            self.wanted.clear()
            done, self._next = self._next, asyncio.Event()
            due_s = clock() + every_s if every_s else None
            async with self._store.attempt("ledger"):
                await self._store.connect()
                await self._job()
                done.set()


class LedgerStore:
    """Bookings are written apart from the exchange of all records, so they never wait for one."""

    def __init__(self, store: Store, ledger: Ledger) -> None:
        self.has_loaded = False  # It has had all that Redis has, at least once.
        self._store = store
        self._ledger = ledger
        self._clock = asyncio.get_running_loop().time
        self._saves, self._exchanges = Rounds(store, self._save), Rounds(store, self._exchange)
        self._stored: set[str] = set()  # The records that Redis was last known to have.
        self._old_numbers: dict[str, int] = {}  # Format 1's, as they were last read.
        self._worked_s = self._read_old_s = -inf

    @property
    def is_behind(self) -> bool:
        """Whether a round has failed or is overdue. A frozen Redis takes a while to fail one."""
        return not self._store.up or self._clock() - self._worked_s > 1.25 * _REFRESH_S

    async def save(self) -> None:
        """Wait briefly for Redis to have each ended response. It is tried again if that fails."""
        await self._saves.ask(BOOKING_WAIT_S)

    async def refresh(self, timeout_s: float = _SCRAPE_WAIT_S) -> bool:
        """Exchange every record with Redis now, and say whether that worked."""
        return await self._exchanges.ask(timeout_s)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as jobs:
            jobs.create_task(self._saves.run(None))
            jobs.create_task(self._exchanges.run(_REFRESH_S))

    async def _save(self) -> None:
        await self._write(self._ledger.own_records())
        if self._ledger.is_sum_due:
            self._exchanges.wanted.set()

    async def _exchange(self) -> None:
        """Read what is new in Redis, write what it lacks, and drop what it no longer needs."""
        await self._read()
        if self._clock() - self._read_old_s >= _REFRESH_S / 2:
            await self._read_format_1()
        self.has_loaded = True
        await self._write(self._ledger.records())
        if self._ledger.is_sum_due:
            self._ledger.sum_own()
            await self._write(self._ledger.records())
        await self._drop()
        self._worked_s = self._clock()

    async def _read(self) -> None:
        held, table = self._ledger.held.records, self._store.ledger
        for _ in range(3):  # A record that goes between the list and the read has a successor.
            known = set(self._stored)
            listed = await table.read_names()
            wanted = sorted(listed.difference(known, held))
            found: set[str] = set()
            for i in range(0, len(wanted), _RECORDS_A_READ):
                records = await table.read(wanted[i : i + _RECORDS_A_READ])
                self._ledger.merge(records)
                found.update(records)
            self._stored = (self._stored - known) | (listed.difference(wanted) | found)
            if len(found) == len(wanted):
                break
        if num_lost := sum(name in held for name in known - listed):
            self._store.log_loss(
                f"has evicted or lost {num_lost} of the ledger's records: writing them back. "
                "Its maxmemory-policy should be noeviction."
            )

    async def _write(self, records: Mapping[str, Record]) -> None:
        owed = {name: record for name, record in records.items() if name not in self._stored}
        while batch := first_batch(owed.items()):
            await self._store.ledger.write(batch)
            self._stored.update(batch)
            owed = {name: record for name, record in owed.items() if name not in batch}

    async def _drop(self) -> None:
        held = self._ledger.held
        outdated: defaultdict[Book, list[str]] = defaultdict(list)
        for name in sorted(self._stored.difference(held.records)):
            if book := book_of(name):
                outdated[book].append(name)
        covers = {book: [p.name for p in held.chapters[book].counted] for book in outdated}
        for book, names in outdated.items():
            if await self._store.ledger.drop(names[:_NAMES_A_DROP], covers[book]):
                self._stored.difference_update(names[:_NAMES_A_DROP])

    async def _read_format_1(self) -> None:
        """Copy what routers of format 1 have written since the last look."""
        started_s, ledger, table = self._clock(), self._ledger, self._store.ledger
        numbers = await table.read_old_numbers()
        if numbers and heir(ledger.held) is None:
            ledger.take_claim(await table.claim(ledger.claim()))
        copied = ledger.held.chapters[UNDATED].lasts if UNDATED in ledger.held.chapters else {}
        for router_id, number in sorted(numbers.items() - self._old_numbers.items()):
            # A number of 0 is one that Redis has lost.
            is_wanted = not number or number > copied.get(router_id, 0)
            if is_wanted and (record := await table.read_old(router_id)):
                try:
                    ledger.take_format_1(router_id, record)
                except (ValueError, LookupError, TypeError, AttributeError):
                    self._store.log_loss(f"has a damaged record of format 1: {router_id!r:.80}.")
        self._old_numbers, self._read_old_s = numbers, started_s
