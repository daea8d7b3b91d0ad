"""A model of Redis under `cluster/store/tables.py`. test_redis_model.py holds it to a real one."""

from copy import deepcopy
from itertools import count

import orjson
from redis.exceptions import ConnectionError, ReadOnlyError

from tests.simulation.loop import OWNER
from tests.simulation.network import Pipe
from warmfleet.cluster.store import client, tables
from warmfleet.router.counting.ledger import Record
from warmfleet.router.routing.announcements import BlockSet


class RedisModel:
    """The data, under the real keys' names, with a method for each of the tables' own."""

    def __init__(self, clock):
        self.clock = clock
        self.keys, self.expiries = {}, {}
        self.is_read_only = False
        self._places = count(1)

    def publish(self, batch):
        head, blocks = f"head:{batch.worker_id}", f"blocks:{batch.worker_id}"
        last, _, size = self._get(head, (None, 0, 0))
        is_whole = size == len(self._get(blocks, ()))
        if batch.previous is not None and not (last == batch.previous and is_whole):
            return False
        self._check_writable()
        held = set() if batch.previous is None else self._get(blocks, set())
        self.keys[blocks] = held.difference(batch.evicted).union(batch.stored)
        self.keys[head] = batch.number, batch.digest, len(self.keys[blocks])
        self.keys["workers"] = self._get("workers", {}) | {batch.worker_id: None}
        for key in (head, blocks, "workers"):
            self.expiries[key] = self.clock() + tables.LEASE_MS / 1000
        self.keys.setdefault("events", []).append((next(self._places), batch))
        return True

    def read_newest(self):
        heads = {name: self._get(f"head:{name}") for name in self._get("workers", {})}
        end = self._get("events", [(0,)])[-1][0]
        return end, {name: head[0] for name, head in heads.items() if head}

    def read_batches(self, after):
        events = self._get("events", [])
        start = max(after - events[0][0] + 1, 0) if events else 0
        return events[start : start + tables.BATCHES_A_READ]

    def read_set(self, worker_id):
        head = self._get(f"head:{worker_id}")
        return head and BlockSet(*head[:2], list(self._get(f"blocks:{worker_id}", ())))

    def revoke(self, worker_id):
        self._check_writable()
        self.evict(f"head:{worker_id}")

    def read_names(self):
        return set(self._get("ledger:records", ()))

    def read(self, names):
        records = self._get("ledger:records", {})
        return {name: records[name] for name in names if name in records}

    def write(self, records):
        self._check_writable()
        self.keys.setdefault("ledger:records", {}).update(records)

    def drop(self, names, covers):
        if not self.read_names().issuperset(covers):
            return False
        self._check_writable()
        for name in names:
            self._get("ledger:records", {}).pop(name, None)
        return True

    def claim(self, text):
        self._check_writable()
        return self.keys.setdefault("ledger:claim", text)

    def read_old_numbers(self):
        numbers = self._get("v1:numbers", {})
        return {name: numbers.get(name, 0) for name in self._get("v1:bodies", {})}

    def read_old(self, router_id):
        body, numbers = self._get("v1:bodies", {}).get(router_id), self._get("v1:numbers", {})
        return body and Record(numbers.get(router_id) or orjson.loads(body).get("number", 0), body)

    def write_old(self, router_id, record):
        """What a router of format 1 does."""
        self.keys.setdefault("v1:numbers", {})[router_id] = record.number
        self.keys.setdefault("v1:bodies", {})[router_id] = record.body

    def evict(self, key):
        self.keys.pop(key, None)
        self.expiries.pop(key, None)

    def empty(self):
        self.keys, self.expiries = {}, {}

    def back_up(self):
        """Return a function that brings this data back, as a failover to a stale replica does."""
        events = self.keys.pop("events", None)  # Followers are past these, so they need no copy.
        saved = deepcopy((self.keys, self.expiries))
        self.keys |= {"events": events} if events else {}

        def restore():
            self.keys, self.expiries = saved

        return restore

    def _get(self, key, default=None):
        if self.expiries.get(key, self.clock()) < self.clock():
            self.evict(key)
        return self.keys.get(key, default)

    def _check_writable(self):
        if self.is_read_only:
            raise ReadOnlyError("You can't write against a read only replica.")


class RedisHost:
    """The model as a process on the network. A command whose caller gave up may still be run."""

    def __init__(self, process, network):
        self.process, self.network = process, network
        self.model = RedisModel(network.loop.time)
        self.is_down = False
        self._blocked = []

    def store(self):
        return ModelStore(self)

    async def call(self, name, *arguments, wait_s=0):
        caller, loop, own = OWNER.get(), self.network.loop, self.process.context
        answer, is_answered = loop.create_future(), False

        def run(may_block):
            nonlocal is_answered
            if is_answered:
                return
            try:
                if self.is_down:
                    raise ConnectionError("Connection refused.")
                result = getattr(self.model, name)(*arguments)
            except (ConnectionError, ReadOnlyError) as error:
                result = error
            if may_block and result == []:
                self._blocked.append(run)
                loop.call_later(wait_s, run, False)
                return
            is_answered = True
            Pipe(self.network, "redis", caller.name).send(finish, result, context=caller.context)
            if name == "publish" and result is True:
                blocked, self._blocked = self._blocked, []
                for reader in blocked:
                    reader(False)

        def finish(result):
            if not answer.done():
                answer.set_result(result)

        Pipe(self.network, caller.name, "redis").send(run, wait_s > 0, context=own)
        timeout = loop.call_later(client.TIMEOUT_S, finish, TimeoutError())
        result = await answer
        timeout.cancel()
        if isinstance(result, Exception):
            raise result
        return result


class ModelTables:
    def __init__(self, host):
        self._host = host

    def __getattr__(self, name):
        return lambda *arguments: self._host.call(name, *arguments)

    def read_batches(self, after, wait_s):
        return self._host.call("read_batches", after, wait_s=wait_s)


class ModelStore(client.Store):
    """The real `Store`, over the model's tables."""

    def __init__(self, host):
        self.index = self.ledger = ModelTables(host)
        super().__init__("redis://redis", None, "test")

    def _open(self, url, password):
        self._knows_mode = True  # There is no connection to open.
