"""The modelled Redis gives the same answers as a real one, to seeded commands and faults."""

import asyncio
from random import Random

import pytest
from redis.exceptions import ResponseError

from tests.harness import RedisServer
from tests.simulation.redis_model import RedisModel
from warmfleet.cluster.local.private_ray import free_port
from warmfleet.cluster.store import tables
from warmfleet.cluster.store.client import Store, diagnose
from warmfleet.router.counting.ledger import Record
from warmfleet.router.routing.announcements import IndexBatch

PREFIX = "warmfleet:v2:{test}:"
NAMES = ("a", "b", "c")
KEYS = (
    *("workers", "events", "ledger:records", "ledger:claim", "v1:numbers", "v1:bodies"),
    *(f"{kind}:{name}" for kind in ("head", "blocks") for name in NAMES),
)
# Time passes in jumps, beside which the test's own duration is nothing.
LEASE_S, JUMP_S = 5000, 2100


@pytest.fixture(scope="module")
def server():
    with RedisServer() as running:
        yield running


def real_key(key):
    return key.replace("v1:", "warmfleet:v1:test:ledger:") if "v1:" in key else PREFIX + key


class Twins:
    def __init__(self, server, seed):
        self.random, self.raw = Random(seed), server.client
        self.raw.execute_command("REPLICAOF", "NO", "ONE")
        self.raw.flushall()
        self.store, self.now_s = Store(server.url, None, "test"), 0
        self.model = RedisModel(lambda: self.now_s)
        self._numbers = dict.fromkeys(NAMES, 0)
        self._cursors = b"0", 0

    async def run(self):
        commands = [self.publish] * 4 + [self.write] * 2 + [self.read, self.read, self.revoke]
        commands += [self.drop, self.claim, self.write_old]
        faults = [self.evict, self.evict, self.let_time_pass, self.let_time_pass, self.empty]
        try:
            for _ in range(150):
                await self.random.choice(commands)()
                if self.random.random() < 0.05 + 0.2 * self.model.is_read_only:
                    self.switch_writes()
                if not self.model.is_read_only and self.random.random() < 0.2:
                    await self.random.choice(faults)()
        finally:
            await self.store.redis.aclose()

    async def both(self, table, name, *arguments, tidy=lambda result: result):
        try:
            real = tidy(await getattr(table, name)(*arguments))
        except ResponseError as error:
            real = diagnose(error)
        try:
            modelled = tidy(getattr(self.model, name)(*arguments))
        except ResponseError as error:
            modelled = diagnose(error)
        assert real == modelled, f"{name}{arguments}"

    async def publish(self):
        random, name = self.random, self.random.choice(NAMES)
        last = self._numbers[name]
        self._numbers[name] += 1
        stored, evicted = ([2**64 - 1 - n for n in random.sample(range(8), 3)] for _ in range(2))
        previous = random.choice([None, last, last, last, last - 1])
        batch = IndexBatch(name, previous, last + 1, random.getrandbits(64), stored, evicted)
        await self.both(self.store.index, "publish", batch)

    async def revoke(self):
        await self.both(self.store.index, "revoke", self.random.choice(NAMES))

    async def write(self):
        records = {name: Record(0, self.random.randbytes(9)) for name in self._some_names()}
        await self.both(self.store.ledger, "write", records)

    async def drop(self):
        await self.both(self.store.ledger, "drop", self._some_names(), self._some_names())

    async def claim(self):
        await self.both(self.store.ledger, "claim", self.random.choice(NAMES))

    async def write_old(self):
        name, number = self.random.choice(NAMES), self.random.randrange(1, 20)
        # The last router's records are as the first release wrote them, with no number inside.
        body = b"{}" if name == "c" else b'{"number":%d}' % number
        if not self.model.is_read_only:
            self.raw.hset(real_key("v1:numbers"), name, number)
            self.raw.hset(real_key("v1:bodies"), name, body)
            self.model.write_old(name, Record(number, body))

    def _some_names(self):
        return self.random.sample(NAMES, self.random.randint(1, 2))

    async def read(self):
        index, ledger = self.store.index, self.store.ledger
        await self.both(ledger, "read_names")
        await self.both(ledger, "read", NAMES)
        await self.both(ledger, "read_old_numbers")
        await self.both(ledger, "read_old", self.random.choice(NAMES))
        await self.both(index, "read_newest", tidy=lambda result: result[1])
        for name in NAMES:
            await self.both(index, "read_set", name, tidy=lambda s: s and (*s[:2], set(s.hashes)))
        real = await index.read_batches(self._cursors[0], 0.001) if self._has_news() else []
        modelled = self.model.read_batches(self._cursors[1])
        assert [batch for _, batch in real] == [batch for _, batch in modelled]
        if self.random.random() < 0.2:
            self._cursors = (await index.read_newest())[0], self.model.read_newest()[0]
        elif real:
            self._cursors = real[-1][0], modelled[-1][0]

    def _has_news(self):
        """Asking with none would wait for Redis's next tick, a tenth of a second."""
        return self.raw.xread({PREFIX + "events": self._cursors[0]}, count=1)

    async def evict(self):
        key = self.random.choice(KEYS)
        self.raw.delete(real_key(key))
        self.model.evict(key)
        await asyncio.sleep(0.002)  # A new stream's ids follow the clock.

    async def empty(self):
        self.raw.flushall()
        self.model.empty()
        await asyncio.sleep(0.002)

    async def let_time_pass(self):
        self.now_s += JUMP_S
        for key in self.raw.scan_iter():
            if (left_ms := self.raw.pttl(key)) > 0:
                self.raw.pexpire(key, left_ms - 1000 * JUMP_S)

    def switch_writes(self):
        self.model.is_read_only ^= True
        master = ("127.0.0.1", free_port()) if self.model.is_read_only else ("NO", "ONE")
        self.raw.execute_command("REPLICAOF", *master)


@pytest.fixture(autouse=True)
def small_reads_and_long_leases(monkeypatch):
    monkeypatch.setattr(tables, "LEASE_MS", 1000 * LEASE_S)
    monkeypatch.setattr(tables, "BATCHES_A_READ", 3)


@pytest.mark.parametrize("seed", range(10))
async def test_model_answers_as_redis_does(server, seed):
    await Twins(server, seed).run()


@pytest.mark.parametrize("method", ["_check_writable", "evict"])
async def test_model_with_a_fault_is_caught(server, method, monkeypatch):
    monkeypatch.setattr(RedisModel, method, lambda *_: None)
    with pytest.raises(AssertionError):
        await Twins(server, 0).run()
