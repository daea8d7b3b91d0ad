"""The commands that keep the index and the ledger in Redis. docs/redis.md describes the keys.

Each method is one exchange with Redis, and decides nothing. The cluster's simulation puts a model
in the place of these two classes, and a test holds that model to them.
"""

import re
from array import array
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from redis.asyncio import Redis

from warmfleet.router.counting.records import Record
from warmfleet.router.routing.announcements import BlockSet, IndexBatch

LEASE_MS = 5000
KEPT_BATCHES = 2000
BATCHES_A_READ = 64

Cursor = bytes  # A place in the stream of batches.

_PUBLISH = """
local header, blocks, events, workers = unpack(KEYS)
local worker, previous, number, digest, stored, evicted, lease_ms, kept, headers = unpack(ARGV)
local last, size = unpack(redis.call('HMGET', header, 'number', 'size'))
if previous ~= '' and (last ~= previous or tonumber(size) ~= redis.call('SCARD', blocks)) then
  return 0
end
-- A Redis that is out of memory refuses a script only if its first write would take more.
redis.call('HSET', header, 'number', number, 'digest', digest)
if previous == '' then redis.call('UNLINK', blocks) end
for i = 1, #evicted, 8 do redis.call('SREM', blocks, evicted:sub(i, i + 7)) end
for i = 1, #stored, 8 do redis.call('SADD', blocks, stored:sub(i, i + 7)) end
redis.call('HSET', header, 'size', redis.call('SCARD', blocks))
redis.call('SADD', workers, worker)
local other = redis.call('SRANDMEMBER', workers)
if redis.call('EXISTS', headers .. other) == 0 then redis.call('SREM', workers, other) end
for _, key in ipairs({header, blocks, workers}) do redis.call('PEXPIRE', key, lease_ms) end
redis.call('XADD', events, 'MAXLEN', '~', kept, '*', 'worker', worker, 'previous', previous,
  'number', number, 'digest', digest, 'stored', stored, 'evicted', evicted)
return 1
"""

# ARGV: how many names to drop, those names, and then those of the records that cover them.
_DROP = """
local num_dropped = tonumber(ARGV[1])
for i = num_dropped + 2, #ARGV do
  if redis.call('HEXISTS', KEYS[1], ARGV[i]) == 0 then return 0 end
end
redis.call('HDEL', KEYS[1], unpack(ARGV, 2, num_dropped + 1))
return 1
"""
_NUMBER_IN_BODY = re.compile(rb'\{"number":(\d+)')


def pack_hashes(hashes: Sequence[int]) -> bytes:
    return array("Q", hashes).tobytes()


def unpack_hashes(data: bytes) -> list[int]:
    return array("Q", data).tolist()


class IndexTable:
    """Each worker's hashes and its header, which expire together, and one stream of batches."""

    def __init__(self, redis: Redis, key: Callable[..., str]) -> None:
        self._redis = redis
        self._key = key
        self._publish = redis.register_script(_PUBLISH)

    async def publish(self, batch: IndexBatch) -> bool:
        """Apply a batch and renew its worker's lease, unless Redis has lost what it builds on."""
        key, (worker_id, previous, number, digest, stored, evicted) = self._key, batch
        keys = [key("head", worker_id), key("blocks", worker_id), key("events"), key("workers")]
        fields: list[Any] = [worker_id, "" if previous is None else previous, number, digest]
        fields += [pack_hashes(stored), pack_hashes(evicted), LEASE_MS, KEPT_BATCHES]
        return bool(await self._publish(keys, [*fields, key("head", "")]))

    async def read_newest(self) -> tuple[Cursor, dict[str, int]]:
        """The end of the stream, and the newest batch number of each worker that has a lease."""
        last: Any = await self._redis.xrevrange(self._key("events"), count=1)
        members: Any = await self._redis.smembers(self._key("workers"))
        worker_ids = [member.decode() for member in members]
        async with self._redis.pipeline(transaction=False) as pipeline:
            for worker_id in worker_ids:
                pipeline.hget(self._key("head", worker_id), "number")
            numbers = zip(worker_ids, await pipeline.execute(), strict=True)
        return last[0][0] if last else b"0", {name: int(n) for name, n in numbers if n}

    async def read_batches(self, after: Cursor, wait_s: float) -> list[tuple[Cursor, IndexBatch]]:
        streams: Any = {self._key("events"): after}
        reply: Any = await self._redis.xread(streams, BATCHES_A_READ, round(1000 * wait_s))
        return [(at, _batch(fields)) for _, entries in reply for at, fields in entries]

    async def read_set(self, worker_id: str) -> BlockSet | None:
        async with self._redis.pipeline(transaction=True) as pipeline:
            pipeline.hmget(self._key("head", worker_id), ["number", "digest"])
            pipeline.smembers(self._key("blocks", worker_id))
            (number, digest), members = await pipeline.execute()
        hashes = unpack_hashes(b"".join(members))
        return BlockSet(int(number), int(digest), hashes) if number else None

    async def revoke(self, worker_id: str) -> None:
        """End a worker's lease, which makes it publish its whole set again."""
        await self._redis.delete(self._key("head", worker_id))


def _batch(fields: Mapping[bytes, bytes]) -> IndexBatch:
    return IndexBatch(
        worker_id=fields[b"worker"].decode(),
        previous=int(fields[b"previous"]) if fields[b"previous"] else None,
        number=int(fields[b"number"]),
        digest=int(fields[b"digest"]),
        stored=unpack_hashes(fields[b"stored"]),
        evicted=unpack_hashes(fields[b"evicted"]),
    )


class LedgerTable:
    """One hash of records, which never change. Format 1's two hashes are only read."""

    def __init__(self, redis: Redis, key: Callable[..., str], old_prefix: str | None) -> None:
        self._redis = redis
        self._records, self._claim = key("ledger", "records"), key("ledger", "claim")
        self._old = old_prefix and (f"{old_prefix}:ledger:numbers", f"{old_prefix}:ledger:bodies")
        self._drop = redis.register_script(_DROP)

    async def read_names(self) -> set[str]:
        names: Any = await self._redis.hkeys(self._records)
        return {name.decode() for name in names}

    async def read(self, names: Sequence[str]) -> dict[str, Record]:
        bodies: Any = await self._redis.hmget(self._records, list(names))
        return {name: Record(0, body) for name, body in zip(names, bodies, strict=True) if body}

    async def write(self, records: Mapping[str, Record]) -> None:
        bodies: Any = {name: record.body for name, record in records.items()}
        await self._redis.hset(self._records, mapping=bodies)

    async def drop(self, names: Sequence[str], covers: Sequence[str]) -> bool:
        """Delete records, but only if Redis has all of those that take their place."""
        return bool(await self._drop([self._records], [len(names), *names, *covers]))

    async def claim(self, text: str) -> str:
        """Claim format 1's totals, and return the first claim that was made."""
        await self._redis.set(self._claim, text, nx=True)
        first: Any = await self._redis.get(self._claim)
        return first.decode() if first else text

    async def read_old_numbers(self) -> dict[str, int]:
        """The number of each record of format 1, or 0 where Redis has lost that number."""
        if not self._old:
            return {}
        async with self._redis.pipeline(transaction=False) as pipeline:
            pipeline.hkeys(self._old[1])
            pipeline.hgetall(self._old[0])
            router_ids, numbers = await pipeline.execute()
        return {router_id.decode(): int(numbers.get(router_id, 0)) for router_id in router_ids}

    async def read_old(self, router_id: str) -> Record | None:
        async with self._redis.pipeline(transaction=True) as pipeline:
            for key in self._old or ():
                pipeline.hget(key, router_id)
            number, body = await pipeline.execute()
        return Record(int(number or _number_in(body)), body) if body else None


def _number_in(body: bytes) -> int:
    found = _NUMBER_IN_BODY.match(body)
    return int(found[1]) if found else 0
