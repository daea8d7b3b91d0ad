"""The commands that keep the index and the ledger in Redis. docs/redis.md describes the keys.

Each method is one exchange with Redis, and decides nothing. The cluster's simulation puts a model
in the place of these two classes, and a test holds that model to them.
"""

import re
from array import array
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from redis.asyncio import Redis

from warmfleet.router.counting.ledger import Record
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

# Redis may evict either of the two hashes alone, so a record counts as stored only with its body.
_WRITE = """
local numbers, bodies = unpack(KEYS)
local function stored(router)
  if redis.call('HEXISTS', bodies, router) == 0 then return -1 end
  return tonumber(redis.call('HGET', numbers, router)
    or redis.call('HGET', bodies, router):match('^{"number":(%d+)') or 0)
end
for i = 1, #ARGV, 3 do
  if stored(ARGV[i]) <= tonumber(ARGV[i + 1]) then
    redis.call('HSET', bodies, ARGV[i], ARGV[i + 2])
    redis.call('HSET', numbers, ARGV[i], ARGV[i + 1])
  end
end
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
    """Each router's record, in two hashes, so that the numbers can be read without the bodies."""

    def __init__(self, redis: Redis, key: Callable[..., str]) -> None:
        self._redis = redis
        self._keys = self._numbers, self._bodies = key("ledger", "numbers"), key("ledger", "bodies")
        self._write = redis.register_script(_WRITE)

    async def read_numbers(self) -> dict[str, int]:
        """The number of each stored record, or 0 where Redis has lost that number."""
        async with self._redis.pipeline(transaction=True) as pipeline:
            pipeline.hgetall(self._numbers)
            pipeline.hkeys(self._bodies)
            numbers, router_ids = await pipeline.execute()
        return {router_id.decode(): int(numbers.get(router_id, 0)) for router_id in router_ids}

    async def read(self, router_ids: Sequence[str]) -> dict[str, Record]:
        async with self._redis.pipeline(transaction=True) as pipeline:
            for key in self._keys:
                pipeline.hmget(key, list(router_ids))
            rows = zip(router_ids, *await pipeline.execute(), strict=True)
        return {name: Record(int(n or _number_in(body)), body) for name, n, body in rows if body}

    async def write(self, records: Mapping[str, Record]) -> None:
        """Store each record, unless Redis has a newer copy."""
        fields = [field for name, record in records.items() for field in (name, *record)]
        await self._write(self._keys, fields)


def _number_in(body: bytes) -> int:
    found = _NUMBER_IN_BODY.match(body)
    return int(found[1]) if found else 0
