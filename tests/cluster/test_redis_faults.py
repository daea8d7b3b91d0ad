"""Each way in which a real Redis can be up and not work: its cause is logged once, truly."""

import asyncio
import logging
from contextlib import suppress

import pytest

from tests.cluster.rig import prompt, until
from warmfleet.cluster.local.private_ray import free_port
from warmfleet.cluster.router_side import books
from warmfleet.cluster.store import client, ledger_store
from warmfleet.router.counting import ledger

KEY = "warmfleet:v2:{test}:"
# The words of the log line, the command that causes the fault, and the one that ends it.
FAULTS = {
    "read-only replica": (f"REPLICAOF 127.0.0.1 {free_port()}", "REPLICAOF NO ONE"),
    "maxmemory": ("CONFIG SET maxmemory 1", "CONFIG SET maxmemory 0"),
    "too few replicas": (
        "CONFIG SET min-replicas-to-write 1",
        "CONFIG SET min-replicas-to-write 0",
    ),
    "ACL": ("ACL SETUSER default -@write", "ACL SETUSER default +@write"),
}


@pytest.fixture(autouse=True)
def quick(monkeypatch, caplog):
    monkeypatch.setattr(client, "RETRY_S", 0.02)
    monkeypatch.setattr(client, "_CALM_S", 0.2)
    monkeypatch.setattr(ledger_store, "_REFRESH_S", 0.05)
    caplog.set_level(logging.INFO, "warmfleet.cluster.store")


def lines(caplog, words):
    return [record.getMessage() for record in caplog.records if words in record.getMessage()]


async def ask_and_watch(rig, seeds):
    """After each request, every router shows it."""
    for seed in seeds:
        await rig.ask(prompt(seed, 40), rig.routers[seed % 2])
        for fleet in (rig.routers[seed % 2], rig.routers[1 - seed % 2]):
            assert (await rig.totals(fleet))["requests"] == seed + 1
        await asyncio.sleep(0.05)


@pytest.mark.parametrize("cause", FAULTS)
async def test_redis_that_reads_but_refuses_writes(rig, redis_server, caplog, cause):
    await rig.start(routers=2)
    await ask_and_watch(rig, range(2))
    start, end = FAULTS[cause]
    redis_server.client.execute_command(*start.split())
    await ask_and_watch(rig, range(2, 10))
    assert (await rig.routers[0].stats(None))["ledger_stale"]
    warnings = lines(caplog, "Requests are served")
    assert len(warnings) == 3 and all(cause in line.split("Requests")[0] for line in warnings)
    assert not lines(caplog, "works again")
    redis_server.client.execute_command(*end.split())
    await until(lambda: len(lines(caplog, "works again")) == 3)
    await ask_and_watch(rig, range(10, 12))
    await until(rig.index_agrees)


@pytest.mark.parametrize("password", [None, "wrong"])
async def test_wrong_password(rig, redis_server, caplog, password):
    redis_server.client.config_set("requirepass", "right")
    rig.redis_password = password
    await rig.start(routers=2)
    await ask_and_watch(rig, range(4))
    assert len(lines(caplog, "Redis at")) == len(lines(caplog, "refuses the password")) == 3


async def test_evicted_ledger_is_named_and_written_again(rig, redis_server, caplog):
    redis, key = redis_server.client, KEY + "ledger:records"
    await rig.start(routers=2)
    await ask_and_watch(rig, range(4))
    await rig.routers.pop().close()
    await rig.totals()
    records = redis.hgetall(key)
    redis.delete(key)
    await until(lambda: redis.hgetall(key) == records)
    assert len(lines(caplog, "Redis at")) == len(lines(caplog, "has evicted or lost")) == 1
    rig.kill_router(rig.routers[0])
    rig.kill_worker("w0")
    await rig.add_router()
    assert (await rig.totals())["requests"] == 4


async def test_an_older_snapshot_brings_back_folded_records(rig, redis_server, monkeypatch):
    monkeypatch.setattr(books, "_RELAY_S", 0.02)
    redis, key = redis_server.client, KEY + "ledger:records"
    await rig.start(routers=2)
    for fleet in rig.routers:
        fleet._dispatcher.ledger._wall_clock = lambda: 0.0
    await ask_and_watch(rig, range(2))
    snapshot = redis.dump(key)
    await ask_and_watch(rig, range(2, 4))
    monkeypatch.setattr(ledger, "QUIET_S", 0)
    await until(lambda: redis.hlen(key) == 1)
    folded = redis.hgetall(key)
    redis.restore(key, 0, snapshot, replace=True)
    assert (await rig.totals(await rig.add_router()))["requests"] == 4
    await until(lambda: redis.hgetall(key) == folded)


@pytest.mark.parametrize("key", ["head:w0", "blocks:w0", "workers", "events"])
async def test_evicted_index_key_is_written_again(rig, redis_server, key):
    await rig.start(routers=2)
    await ask_and_watch(rig, range(4))
    await until(rig.index_agrees)
    redis_server.client.delete(KEY + key)
    await ask_and_watch(rig, range(4, 6))
    await until(lambda: redis_server.client.scard(KEY + "blocks:w0") == 12)
    await until(rig.index_agrees)


async def test_saving_stops_although_a_command_swallowed_its_cancellation(rig):
    async def job():
        started.set()
        with suppress(asyncio.CancelledError):
            await asyncio.sleep(20)

    started, rounds = asyncio.Event(), ledger_store.Rounds(rig.store(), job)
    task = asyncio.create_task(rounds.run(None))
    rounds.wanted.set()
    await started.wait()
    task.cancel()
    await until(task.done)


async def test_a_loop_stops_although_a_command_swallowed_its_cancellation(rig):
    async def loop(store):
        for _ in range(3):
            async with store.attempt("job"):
                with suppress(asyncio.CancelledError):
                    await asyncio.sleep(0.1)

    task = asyncio.create_task(loop(rig.store()))
    await asyncio.sleep(0)
    task.cancel()
    await asyncio.wait([task])
    assert task.cancelled()
