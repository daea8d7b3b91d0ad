"""Stored responses in Redis, as records that it cannot read, within a budget of their own.

Each record is a hash that expires. A sorted set for each owner lists its records by when they do,
and one more sums each owner's bytes. Only scripts write, so that the sums stay true.
"""

import asyncio
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from redis.exceptions import ResponseError

from warmfleet.cluster.store.client import REDIS_ERRORS, Store, diagnose
from warmfleet.router.backend import Refusal

log = logging.getLogger(__name__)

RECORD_OVERHEAD_BYTES = 512  # Its keys and its entries in the sets.
MAX_WAITING_BYTES = 64 * 2**20
# Under a `maxmemory`, Redis would evict the ledger or refuse its writes. Stay well away from it.
SHARE_OF_MAXMEMORY, MAX_FILL = 0.25, 0.75

# KEYS: the owners. ARGV: the prefix of all keys, the owner, the record's name, and then its own.
_PRELUDE = """
local owners, prefix, owner, name = KEYS[1], ARGV[1], ARGV[2], ARGV[3]
local function drop(whose, entry)
    local record, size = string.match(entry, '(%x+):(%d+)')
    redis.call('DEL', prefix .. record)
    if redis.call('ZREM', prefix .. 'of:' .. whose, entry) == 0 then return 0 end
    if tonumber(redis.call('ZINCRBY', owners, -size, whose)) <= 0 then
        redis.call('ZREM', owners, whose)
    end
    return tonumber(size)
end
"""
_PUT = """
local size, ttl_ms, budget, spare = tonumber(ARGV[4]), ARGV[5], tonumber(ARGV[6]), tonumber(ARGV[7])
local time = redis.call('TIME')
local now_ms = time[1] * 1000 + time[2] / 1000
local held = 0
local sums = redis.call('ZRANGE', owners, 0, -1, 'WITHSCORES')
for i = 1, #sums, 2 do
    local list = prefix .. 'of:' .. sums[i]
    if redis.call('EXISTS', list) == 0 then
        redis.call('ZREM', owners, sums[i])
    else
        held = held + sums[i + 1]
        for _, entry in ipairs(redis.call('ZRANGEBYSCORE', list, '-inf', now_ms)) do
            held = held - drop(sums[i], entry)
        end
    end
end
local limit = math.min(budget, held + spare)
while held > 0 and held + size > limit do
    local largest = redis.call('ZREVRANGE', owners, 0, 0, 'WITHSCORES')
    local oldest = redis.call('ZRANGE', prefix .. 'of:' .. largest[1], 0, 0)[1]
    if oldest then
        held = held - drop(largest[1], oldest)
    else
        held = held - largest[2]
        redis.call('ZREM', owners, largest[1])
    end
end
if size > limit then return 0 end
local entry = name .. ':' .. size
redis.call('HSET', prefix .. name, 'entry', entry, unpack(ARGV, 8))
redis.call('ZADD', prefix .. 'of:' .. owner, now_ms + ttl_ms, entry)
redis.call('ZINCRBY', owners, size, owner)
for _, key in ipairs({prefix .. name, prefix .. 'of:' .. owner, owners}) do
    if redis.call('PTTL', key) < tonumber(ttl_ms) then redis.call('PEXPIRE', key, ttl_ms) end
end
return 1
"""
_DELETE = """
local entry = redis.call('HGET', prefix .. name, 'entry')
if entry then drop(owner, entry) end
"""


class ResponseStore:
    """The `Vault` of a router."""

    def __init__(self, store: Store, ttl_s: float, budget_bytes: int) -> None:
        self._store = store
        self._prefix = store.key("responses", "")
        self._owners = [store.key("responses", "owners")]
        self._ttl_ms = max(round(1000 * ttl_s), 1)
        self._budget_bytes = budget_bytes
        self._writing = asyncio.Lock()  # One at a time, so that each sees the memory that is left.
        self._waiting_bytes = 0
        self._problem = ""

    async def put(self, owner: str, name: str, parts: dict[str, bytes]) -> None:
        size = RECORD_OVERHEAD_BYTES + sum(map(len, parts.values()))
        if self._waiting_bytes + size > MAX_WAITING_BYTES:
            return self._report("Redis takes them too slowly")
        self._waiting_bytes += size
        try:
            async with self._writing:
                is_stored = await self._write(owner, name, parts, size)
            self._report("" if is_stored else "there is no room for one in Redis")
        except REDIS_ERRORS as error:  # Its text could quote the command.
            self._report(f"Redis {diagnose(error)}")
        finally:
            self._waiting_bytes -= size

    async def get(self, names: Sequence[str], parts: Sequence[str]) -> list[dict[str, bytes]]:
        with _needing_redis():
            await self._store.connect()
            pipeline = self._store.redis.pipeline(transaction=False)
            for name in names:
                pipeline.hmget(self._prefix + name, list(parts))
            rows = await pipeline.execute()
        return [dict(zip(parts, row, strict=True)) if all(row) else {} for row in rows]

    async def delete(self, owner: str, name: str) -> None:
        with _needing_redis():
            await self._run(_DELETE, owner, name)

    async def _write(self, owner: str, name: str, parts: dict[str, bytes], size: int) -> bool:
        budget = spare = self._budget_bytes
        await self._store.connect()
        try:
            memory = await self._store.read_memory()
        except ResponseError:  # This user may not ask.
            memory = {}
        if ceiling := memory.get("maxmemory"):
            budget = min(budget, int(SHARE_OF_MAXMEMORY * ceiling))
            # Writes that wait for a slow disk or a replica do not count against `maxmemory`.
            used = memory["used_memory"] - memory.get("mem_not_counted_for_evict", 0)
            spare = int(MAX_FILL * ceiling) - used
            if 4 * size > ceiling - used:  # A command is copied on its way in.
                return False
        if 4 * size > budget:  # One response must not push out most others.
            return False
        fields = [item for pair in parts.items() for item in pair]
        return await self._run(_PUT, owner, name, size, self._ttl_ms, budget, spare, *fields)

    async def _run(self, source: str, *arguments: str | bytes | int) -> bool:
        await self._store.connect()
        script = self._store.redis.register_script(_PRELUDE + source)
        return bool(await script(self._owners, [self._prefix, *arguments]))

    def _report(self, problem: str) -> None:
        if problem and problem != self._problem:
            log.warning("Responses are not being stored: %s.", problem)
        self._problem = problem


@contextmanager
def _needing_redis() -> Iterator[None]:
    try:
        yield
    except REDIS_ERRORS as error:
        message = f"Stored responses cannot be reached, since Redis {diagnose(error)}."
        raise Refusal(503, message, retry_after_s=1) from None
