"""Keeps a router's ledger and Redis in step, in both directions."""

import asyncio
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from warmfleet.cluster.store.client import Store
from warmfleet.router.counting.ledger import Ledger, Record

BOOKING_WAIT_S = 0.045  # With the timer's own lateness, under 50 ms.
_SCRAPE_WAIT_S = 0.5
_REFRESH_S = 1.0

_WRITE = """
local numbers, bodies = unpack(KEYS)
for i = 1, #ARGV, 3 do
  if tonumber(redis.call('HGET', numbers, ARGV[i]) or 0) < tonumber(ARGV[i + 1]) then
    redis.call('HSET', bodies, ARGV[i], ARGV[i + 2])
    redis.call('HSET', numbers, ARGV[i], ARGV[i + 1])
  end
end
"""


class LedgerStore:
    """One task talks to Redis. Each of its rounds serves all who asked before it began."""

    def __init__(self, store: Store, ledger: Ledger) -> None:
        self._store = store
        self._ledger = ledger
        self._keys = [store.key("ledger", "numbers"), store.key("ledger", "bodies")]
        self._script = store.redis.register_script(_WRITE)
        self._wanted = asyncio.Event()
        self._read_wanted = True
        self._next_round = asyncio.Event()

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
        loop, read_at_s = asyncio.get_running_loop(), 0.0
        while self._store.configured:
            self._wanted.clear()
            done, self._next_round = self._next_round, asyncio.Event()
            async with self._store.attempt():
                if self._read_wanted or loop.time() >= read_at_s:
                    self._read_wanted, read_at_s = False, loop.time() + _REFRESH_S
                    await self._exchange()
                elif own := self._ledger.records().get(self._ledger.router_id):
                    await self._write({self._ledger.router_id: own})
                done.set()
            with suppress(TimeoutError):
                async with asyncio.timeout(max(read_at_s - loop.time(), 0)):
                    await self._wanted.wait()

    async def _exchange(self) -> None:
        """Read the records that Redis has newer, and write back those that it has older."""
        reply: Any = await self._store.redis.hgetall(self._keys[0])
        stored = {router_id.decode(): int(number) for router_id, number in reply.items()}
        held = self._ledger.records()
        await self._write({name: r for name, r in held.items() if r.number > stored.get(name, 0)})
        newer = [name for name, n in stored.items() if name not in held or held[name].number < n]
        if newer:
            async with self._store.redis.pipeline(transaction=True) as pipeline:
                for key in self._keys:
                    pipeline.hmget(key, newer)
                numbers, bodies = await pipeline.execute()
            rows = zip(newer, numbers, bodies, strict=True)
            self._ledger.merge({name: Record(int(n), body) for name, n, body in rows if n and body})

    async def _write(self, records: Mapping[str, Record]) -> None:
        if records:
            fields = [field for name, record in records.items() for field in (name, *record)]
            await self._script(self._keys, fields)
