"""The global index in Redis: each worker publishes its block set, and each router mirrors them.

A worker has a set of hashes and a header, which holds the number of its last batch and the digest
of the set after it. Both expire unless renewed, and are its lease. Batches also go to one stream,
which routers follow. docs/redis.md describes the keys.
"""

import asyncio
import time
from contextlib import suppress
from functools import reduce
from itertools import islice
from operator import xor
from typing import Any

from warmfleet.cluster.link.packing import pack_hashes, unpack_hashes
from warmfleet.cluster.store.client import Store
from warmfleet.router.routing.index import Index
from warmfleet.worker.protocol import CacheEvents

_LEASE_MS = 5000
_RENEW_S = 1.0
_GATHER_S = 0.02  # A busy worker sends one batch for several steps.
_MAX_BATCH_HASHES = 8192
_KEPT_BATCHES = 2000

_PUBLISH = """
local header, blocks, events, workers = unpack(KEYS)
local worker, previous, number, digest, stored, evicted, lease_ms, kept = unpack(ARGV)
if previous == '' then
  redis.call('UNLINK', blocks)
elseif redis.call('HGET', header, 'number') ~= previous then
  return 0
end
for i = 1, #evicted, 8 do redis.call('SREM', blocks, evicted:sub(i, i + 7)) end
for i = 1, #stored, 8 do redis.call('SADD', blocks, stored:sub(i, i + 7)) end
redis.call('HSET', header, 'number', number, 'digest', digest)
redis.call('SADD', workers, worker)
redis.call('PEXPIRE', header, lease_ms)
redis.call('PEXPIRE', blocks, lease_ms)
redis.call('XADD', events, 'MAXLEN', '~', kept, '*', 'worker', worker, 'previous', previous,
  'number', number, 'digest', digest, 'stored', stored, 'evicted', evicted)
return 1
"""


class IndexPublisher:
    def __init__(self, store: Store, worker_id: str) -> None:
        self._store = store
        self._worker_id = worker_id
        self._script = store.redis.register_script(_PUBLISH)
        self._held: set[int] = set()
        self.digest = 0  # Of what the worker holds.
        self._unsent: set[int] = set()  # Hashes that are held or published, but not both.
        self._published_digest = 0
        self._number = 0
        self._in_step = False  # Whether Redis is known to hold batch `_number`.
        self._changed = asyncio.Event()

    def add(self, events: CacheEvents) -> None:
        changed = {*events.stored, *events.evicted}
        if changed:
            self._held.difference_update(events.evicted)
            self._held.update(events.stored)
            self.digest = reduce(xor, changed, self.digest)
            if self._in_step:
                self._unsent ^= changed
            self._changed.set()

    async def run(self) -> None:
        while self._store.configured:
            async with self._store.attempt():
                await self._publish()
            if self._in_step and not self._unsent:
                self._changed.clear()
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._changed.wait(), _RENEW_S)
                await asyncio.sleep(_GATHER_S)

    async def _publish(self) -> None:
        """Send one batch. After any doubt the set starts again from empty."""
        previous = str(self._number) if self._in_step else ""
        if not self._in_step:
            await self._store.redis.ping()
            self._unsent, self._published_digest, self._in_step = set(self._held), 0, True
        batch = list(islice(self._unsent, _MAX_BATCH_HASHES))
        self._unsent.difference_update(batch)
        self._published_digest = reduce(xor, batch, self._published_digest)
        self._number += 1
        stored = pack_hashes([block for block in batch if block in self._held])
        evicted = pack_hashes([block for block in batch if block not in self._held])
        key, worker = self._store.key, self._worker_id
        keys = [key("head", worker), key("blocks", worker), key("events"), key("workers")]
        batch_fields: list[Any] = [worker, previous, self._number, self._published_digest]
        applied = False
        try:
            fields = [*batch_fields, stored, evicted, _LEASE_MS, _KEPT_BATCHES]
            applied = bool(await self._script(keys, fields))
        finally:
            self._in_step = applied


class IndexFollower:
    def __init__(self, store: Store, index: Index) -> None:
        self._store = store
        self._index = index
        self._numbers: dict[str, int] = {}  # The last batch of each worker that the mirror has.
        self._audited: dict[str, int] = {}  # Those that Redis had at the last audit.
        self._cursor: bytes | None = None

    async def run(self) -> None:
        audit_s = 0.0
        while self._store.configured:
            async with self._store.attempt():
                if self._cursor is None or time.monotonic() >= audit_s:
                    await self._audit()
                    audit_s = time.monotonic() + _RENEW_S
                await self._follow()

    async def _audit(self) -> None:
        """Drop the workers whose lease has run out, and load those that the stream has missed."""
        redis, key = self._store.redis, self._store.key
        newest: Any = await redis.xrevrange(key("events"), count=1)
        members: Any = await redis.smembers(key("workers"))
        workers = [member.decode() for member in members]
        async with redis.pipeline(transaction=False) as pipeline:
            for worker in workers:
                pipeline.hget(key("head", worker), "number")
            headers = await pipeline.execute()
        numbers = {
            worker: int(header) for worker, header in zip(workers, headers, strict=True) if header
        }
        if expired := set(workers) - numbers.keys():
            await redis.srem(key("workers"), *expired)
        for worker in self._numbers.keys() - numbers.keys():
            del self._numbers[worker]
            self._index.drop(worker)
        behind = [w for w in numbers if self._numbers.get(w, -1) < self._audited.get(w, 0)]
        self._audited = numbers
        if behind or self._cursor is None:
            self._cursor = newest[0][0] if newest else b"0"
        for worker in behind:
            await self._reload(worker)

    async def _follow(self) -> None:
        streams: Any = {self._store.key("events"): self._cursor}
        reply: Any = await self._store.redis.xread(streams, count=64, block=500)
        for _, batches in reply:
            for self._cursor, batch in batches:
                await self._apply(batch)

    async def _apply(self, batch: dict[bytes, bytes]) -> None:
        worker, number = batch[b"worker"].decode(), int(batch[b"number"])
        known = self._numbers.get(worker, -1)
        if number <= known:
            return
        stored = unpack_hashes(batch[b"stored"])
        if not batch[b"previous"]:
            self._index.replace(worker, stored)
        elif int(batch[b"previous"]) == known:
            self._index.apply(worker, stored, unpack_hashes(batch[b"evicted"]))
        self._numbers[worker] = number
        if self._index.digest(worker) != int(batch[b"digest"]):  # A gap shows here too.
            await self._reload(worker)

    async def _reload(self, worker: str) -> None:
        redis, key = self._store.redis, self._store.key
        async with redis.pipeline(transaction=True) as pipeline:
            pipeline.hmget(key("head", worker), ["number", "digest"])
            pipeline.smembers(key("blocks", worker))
            (number, digest), members = await pipeline.execute()
        self._index.replace(worker, unpack_hashes(b"".join(members)))
        self._numbers[worker] = int(number or self._numbers.get(worker, 0))
        if number and self._index.digest(worker) != int(digest):
            await redis.delete(key("head", worker))  # The set itself is wrong: have it rewritten.
