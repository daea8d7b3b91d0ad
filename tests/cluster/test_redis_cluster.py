"""Redis in Cluster mode, reached through a node that does not have our keys."""

import subprocess
from contextlib import ExitStack

import pytest

from tests.cluster.rig import Rig, prompt, until
from tests.harness import RedisServer, wait_until
from warmfleet.cluster.local.private_ray import free_port
from warmfleet.cluster.local.private_redis import find_server
from warmfleet.cluster.store import client
from warmfleet.cluster.store.response_store import ResponseStore

RECORDS = "warmfleet:v2:{test}:ledger:records"


class ClusterNode(RedisServer):
    def start(self):
        self.bus_port = free_port()
        options = {"bind": "127.0.0.1", "port": self.port, "cluster-port": self.bus_port}
        options |= {"cluster-enabled": "yes", "dir": self._folder.name, "save": ""}
        options |= {"repl-diskless-sync-delay": 0, "cluster-node-timeout": 1000, "hz": 100}
        flags = [str(word) for name, value in options.items() for word in (f"--{name}", value)]
        self.process = subprocess.Popen([find_server(), *flags], stdout=subprocess.DEVNULL)
        wait_until(self._answers)
        self.id = self.tell("MYID")

    def tell(self, *words):
        reply = self.client.execute_command("CLUSTER", *words)
        return reply.decode() if isinstance(reply, bytes) else reply


@pytest.fixture
def nodes():
    """The first has every slot but ours, the second has ours, and the third has none."""
    with ExitStack() as stack:
        seed, owner, spare = nodes = [stack.enter_context(ClusterNode()) for _ in range(3)]
        slot = seed.tell("KEYSLOT", RECORDS)
        seed.tell("ADDSLOTSRANGE", 0, slot - 1, slot + 1, 16383)
        owner.tell("ADDSLOTS", slot)
        for epoch, node in enumerate(nodes, 1):
            node.tell("SET-CONFIG-EPOCH", epoch)
        for one, other in ((seed, owner), (seed, spare), (owner, spare)):
            one.tell("MEET", "127.0.0.1", other.port, other.bus_port)
        wait_until(lambda: owner.id in spare.tell("NODES"))
        spare.tell("REPLICATE", owner.id)
        wait_until(lambda: all("cluster_state:ok" in node.tell("INFO") for node in nodes))
        yield nodes


async def test_ledger_index_and_responses_follow_a_move_and_a_failover(nodes, monkeypatch, caplog):
    async def is_fresh():
        return not any([(await fleet.stats(None))["ledger_stale"] for fleet in rig.routers])

    async def check(number, holder):
        await rig.ask(prompt(number, 40), rig.routers[number % 2])
        await until(is_fresh)
        await until(rig.index_agrees)
        assert [(await rig.totals(fleet))["requests"] for fleet in rig.routers] == [number + 1] * 2
        assert holder.client.hlen(RECORDS) == number + 1
        assert holder.client.scard("warmfleet:v2:{test}:blocks:w0")
        await vault.put("aa", f"{number:032x}", {"part": b"text"})
        assert await vault.get([f"{number:032x}"], ["part"]) == [{"part": b"text"}]
        await vault.delete("aa", f"{number:032x}")
        assert await vault.get([f"{number:032x}"], ["part"]) == [{}]

    monkeypatch.setattr(client, "RETRY_S", 0.05)
    (_, owner, spare), rig = nodes, Rig(nodes[0].url)
    try:
        vault = ResponseStore((await rig.start(routers=2))._store, 60, 2**20)
        await check(0, owner)
        assert "Redis at" not in caplog.text

        await until(lambda: spare.client.info("replication")["master_link_status"] == "up")
        spare.tell("FAILOVER", "TAKEOVER")  # The old primary lives, and answers MOVED.
        await until(lambda: owner.client.info("replication")["role"] == "slave")
        await check(1, spare)

        await until(lambda: owner.client.info("replication")["master_link_status"] == "up")
        spare.kill()
        owner.tell("FAILOVER", "TAKEOVER")
        await check(2, owner)
    finally:
        await rig.close()


async def test_a_cluster_with_no_slots_is_named_once(caplog):
    with ClusterNode() as node:
        rig = Rig(node.url)
        try:
            await rig.start()
            await rig.ask(prompt(0, 40))
            assert (await rig.totals())["requests"] == 1
            await until(lambda: caplog.text.count("slots with no node") == 2)
            assert caplog.text.count("Redis at") == 2
        finally:
            await rig.close()
