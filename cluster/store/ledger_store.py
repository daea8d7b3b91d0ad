"""Keeps a router's ledger and Redis in step, in both directions."""

import asyncio
from collections.abc import Mapping
from contextlib import suppress
from math import inf

from warmfleet.cluster.store.client import Store
from warmfleet.router.counting.ledger import Ledger, Record, RecordExchange

BOOKING_WAIT_S = 0.045  # With the timer's own lateness, under 50 ms.
_SCRAPE_WAIT_S = 0.5
_REFRESH_S = 1.0


class LedgerStore:
    """One task talks to Redis. Each of its rounds serves all who asked before it began."""

    def __init__(self, store: Store, ledger: Ledger) -> None:
        self._store = store
        self._ledger = ledger
        self._clock = asyncio.get_running_loop().time
        self._wanted = asyncio.Event()
        self._read_wanted = True
        self._next_round = asyncio.Event()
        self._stored: dict[str, int] = {}  # The numbers that Redis was last known to have.
        self._worked_s = -inf

    @property
    def is_behind(self) -> bool:
        """Whether a round has failed or is overdue. A frozen Redis takes a while to fail one."""
        return not self._store.up or self._clock() - self._worked_s > 1.25 * _REFRESH_S

    async def save(self) -> None:
        """Wait briefly for Redis to have all that is booked. It is tried again if that fails."""
        if self._store.up:
            await self._round(BOOKING_WAIT_S)

    async def refresh(self) -> bool:
        """Exchange every record with Redis now, and say whether that worked."""
        self._read_wanted = True
        return self._store.up and await self._round(_SCRAPE_WAIT_S)

    async def _round(self, timeout_s: float) -> bool:
        done = self._next_round
        self._wanted.set()
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                await done.wait()
        return done.is_set()

    async def run(self) -> None:
        read_at_s, own_id = 0.0, self._ledger.router_id
        while self._store.configured:
            self._wanted.clear()
            done, self._next_round = self._next_round, asyncio.Event()
            async with self._store.attempt("ledger"):
                if self._read_wanted or self._clock() >= read_at_s:
                    self._read_wanted, read_at_s = False, self._clock() + _REFRESH_S
                    await self._exchange()
                elif own := self._ledger.records().get(own_id):
                    await self._write({own_id: own})
                self._worked_s = self._clock()
                done.set()
            with suppress(TimeoutError):
                async with asyncio.timeout_at(read_at_s):
                    await self._wanted.wait()

    async def _exchange(self) -> None:
        """Read the records that Redis has newer, and write back those that it has older."""
        numbers = await self._store.ledger.read_numbers()
        self._notice_losses(numbers)
        exchange = RecordExchange(numbers)
        if wanted := exchange.wanted(self._ledger.records()):
            self._ledger.merge(await self._store.ledger.read(wanted))
        if owed := exchange.outgoing(self._ledger.records()):
            await self._write(owed)

    async def _write(self, records: Mapping[str, Record]) -> None:
        await self._store.ledger.write(records)
        self._stored.update({name: record.number for name, record in records.items()})

    def _notice_losses(self, numbers: dict[str, int]) -> None:
        known, self._stored = self._stored, numbers
        if num_lost := sum(numbers.get(name, 0) < number for name, number in known.items()):
            self._store.log_loss(
                f"has evicted or lost {num_lost} of the ledger's records: writing them back. "
                "Its maxmemory-policy should be noeviction."
            )
