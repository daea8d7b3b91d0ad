import asyncio

import pytest

from tests.cluster.rig import prompt, until
from warmfleet.cluster.store import tables
from warmfleet.router.routing import announcements
from warmfleet.router.routing.rules import HashedPrompt

KEY = "warmfleet:v2:{test}:"


async def fill(rig, seeds):
    for seed in seeds:
        await rig.ask(prompt(seed, 65))


async def test_new_router_finds_every_cached_prefix(rig):
    old = await rig.start(workers=4, routing="round-robin")
    await fill(rig, range(100))
    rig.kill_router(old)
    rig.settings = {}
    await rig.add_router()
    await until(rig.index_agrees)
    assert [(await rig.ask(prompt(seed, 65))).sources.device for seed in range(100)] == [64] * 100


@pytest.mark.parametrize("damage", ["flush", "restart", "gap", "wrong set", "wrong mirror"])
async def test_index_repairs_itself(rig, redis_server, damage, monkeypatch):
    monkeypatch.setattr(announcements, "MAX_BATCH_HASHES", 7)
    fleet = await rig.start(workers=2, cache_tokens=512)
    await fill(rig, range(20))
    await until(rig.index_agrees)
    client, index = redis_server.client, fleet._placer.index
    if damage == "flush":
        client.flushall()
    elif damage == "restart":
        redis_server.kill()
        await fill(rig, range(20, 30))
        redis_server.start()
    elif damage == "gap":
        client.execute_command("ACL", "SETUSER", "default", "-xread")
        await fill(rig, range(20, 30))
        await asyncio.sleep(0.1)
        client.delete(KEY + "events")
        client.execute_command("ACL", "SETUSER", "default", "+xread")
    else:
        index.apply("w0", [12345], [])
        if damage == "wrong set":
            client.sadd(KEY + "blocks:w0", b"12345678")
    await fill(rig, range(30, 33))
    await until(rig.index_agrees, timeout_s=10)
    for name, worker in rig.workers.items():
        held = len(worker._index.held)
        await until(lambda n=name, h=held: client.scard(KEY + f"blocks:{n}") == h)
        await until(lambda n=name, h=held: index.num_blocks(n) == h > 0)


@pytest.mark.parametrize("redis_is_up", [True, False])
async def test_no_router_expects_a_hit_after_a_reset(rig, redis_server, redis_is_up):
    first = await rig.start(workers=2, routers=2)
    await rig.ask(prompt(0, 65), rig.routers[1])
    await until(rig.index_agrees)
    if not redis_is_up:
        redis_server.kill()
        await until(lambda: not any(fleet._store.up for fleet in rig.routers))
    await first.reset_cache()
    stream = await rig.ask(prompt(0, 65), rig.routers[1])
    assert (stream.sources.cached, stream.sources.evicted) == (0, 64)
    assert (await rig.totals(rig.routers[1]))["expected_tokens"] == 0


async def test_dead_workers_keys_expire_and_leave_the_mirror(rig, redis_server, monkeypatch):
    monkeypatch.setattr(tables, "LEASE_MS", 1500)
    fleet = await rig.start()
    await fill(rig, [0])
    await until(lambda: fleet._placer.index.num_blocks("w0"))
    rig.kill_worker("w0")
    await until(lambda: not fleet._placer.index.num_blocks("w0"))
    assert not redis_server.client.keys("*w0*")
    assert not redis_server.client.smembers(KEY + "workers")


async def test_without_redis_routers_agree_by_the_hash_alone(rig, redis_server):
    redis_server.kill()
    await rig.start(workers=4, routers=2)
    system, homes = prompt("system", 160), []
    for chat in range(60):
        tokens = system + prompt(chat, 40)
        homes.append([(await rig.ask(tokens, fleet)).worker_id for fleet in rig.routers])
    settled = homes[10:]  # The first few teach each router that the system prompt is shared.
    assert all(first == second for first, second in settled)
    assert len({first for first, _ in settled}) == 4


async def test_when_redis_is_lost_routing_goes_by_the_hash_and_keeps_its_hits(rig, redis_server):
    await rig.start(workers=4, routers=2)
    await fill(rig, range(8))
    await until(rig.index_agrees)
    redis_server.kill()
    mirrors = [fleet._placer.index.holdings(name) for fleet in rig.routers for name in rig.workers]
    await until(lambda: not any(mirror.followed or mirror.announced for mirror in mirrors))
    for seed in range(16):
        first, second = [await rig.ask(prompt(seed, 65), fleet) for fleet in rig.routers]
        assert first.worker_id == second.worker_id
        assert (first.sources.cached, second.sources.cached) == (64 if seed < 8 else 0, 64)


async def test_router_backs_off_from_pulls_that_always_fail(rig, monkeypatch):
    fleet = await rig.start(workers=2, routing="round-robin")
    for engine in rig.engines.values():
        monkeypatch.setattr(engine, "export_blocks", lambda *_: (0, b""))
    pulls = []
    for seed in range(6):
        await rig.ask(prompt(seed, 400))
        await until(rig.index_agrees)
        pulls.append((await rig.ask(prompt(seed, 400))).flight.placement.pull_from)
    assert pulls[0] and not any(pulls[1:])
    (puller,) = [row for row in (await fleet.stats(None))["workers"] if row["id"] != pulls[0]]
    assert 0 < puller["pull_tokens_per_s"] < puller["prefill_tokens_per_s"]


@pytest.mark.parametrize("holder", ["healthy", "emptied", "dead", "other layout"])
async def test_pull_counts_once_as_peer_or_falls_back_to_computing(rig, holder, monkeypatch):
    fleet = await rig.start()
    tokens = prompt(0, 400)
    await rig.ask(tokens)
    await until(rig.index_agrees)
    puller = await rig.add_worker(layout="other" if holder == "other layout" else "toy")
    monkeypatch.setattr(HashedPrompt, "pulled_tokens", lambda self, worker, held: 400 - 16 * held)
    monkeypatch.setattr(fleet._placer, "_rule", lambda _, workers: (workers[-1], "test"))
    if holder == "emptied":
        monkeypatch.setattr(rig.engines["w0"], "export_blocks", lambda *_: (0, b""))
    elif holder == "dead":
        rig.workers["w0"]._server.close()
    first = await rig.ask(tokens)
    second = await rig.ask(tokens)
    assert first.worker_id == second.worker_id == puller.process.id
    pulled = 399 if holder == "healthy" else 0
    assert (first.sources.peer, first.sources.elsewhere) == (pulled, 399 - pulled)
    assert (second.sources.device, second.sources.peer) == (399, 0)
