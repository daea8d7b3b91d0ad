import asyncio
import signal
import time

import pytest

from tests.cluster.rig import prompt, until
from tests.harness import read_metrics
from warmfleet.cluster.store import ledger_store
from warmfleet.cluster.worker_side import worker_server
from warmfleet.router.counting import ledger
from warmfleet.router.counting.ledger import Ledger


@pytest.fixture
def patient(monkeypatch):
    """On a busy test machine, Redis may need longer than a response would wait."""
    monkeypatch.setattr(ledger_store, "BOOKING_WAIT_S", 5)


async def test_finished_response_outlives_its_router(rig, patient):
    doomed = await rig.start(routers=2)
    await rig.ask(prompt(0, 50), doomed)
    rig.kill_router(doomed)
    totals = await rig.totals()
    assert (totals["prompt_tokens"], totals["output_tokens"]) == (50, 4)


async def test_routers_write_back_what_redis_has_lost(rig, redis_server, patient):
    doomed = await rig.start(routers=2)
    await rig.ask(prompt(0, 50), doomed)
    rig.kill_router(doomed)
    await rig.ask(prompt(1, 30))
    await rig.totals()
    redis_server.client.flushall()
    await until(lambda: redis_server.client.hlen("warmfleet:v1:test:ledger:bodies") == 2)
    rig.kill_router(rig.routers[0])
    rig.kill_worker("w0")
    redis_server.kill()
    redis_server.start()
    await rig.add_router()
    assert (await rig.totals())["prompt_tokens"] == 80


async def test_totals_never_fall_from_router_to_router_across_an_outage(rig, redis_server):
    await rig.start(workers=2, routers=2)
    seen, stale = [], []
    for i in range(12):
        if i == 4:
            redis_server.kill()
        await rig.ask(prompt(i, 20), rig.routers[i % 2])
        for fleet in (rig.routers[i % 2], rig.routers[1 - i % 2]):
            stats = await fleet.stats(None)
            seen.append(stats["totals"]["requests"])
            stale.append(stats["ledger_stale"])
    assert seen == [count for count in range(1, 13) for _ in range(2)]
    assert all(stale[8:])
    redis_server.start()

    async def is_fresh():
        return not (await rig.routers[0].stats(None))["ledger_stale"]

    await until(is_fresh)
    assert (await rig.totals())["requests"] == 12


async def test_a_router_that_reaches_no_majority_gives_prometheus_no_totals(rig):
    async def scrape():
        page, stats = read_metrics((await fleet.metrics()).decode()), await fleet.stats(None)
        names = (
            "warmfleet:requests_total",
            "vllm:request_prompt_tokens_count",
            "warmfleet:workers",
        )
        return [stats["ledger_partial"], *map(page.get, names)]

    fleet = await rig.start(workers=3)
    await rig.ask(prompt(0, 20))
    for name, expected in [("w0", [False, 1, 1, 2]), ("w1", [True, None, None, 1])]:
        rig.workers[name].close()  # Serve goes on listing it.
        await until(lambda name=name: name not in fleet._workers)
        assert await scrape() == expected
    fleet.set_addresses([rig.workers["w2"].address])
    assert await scrape() == [False, 1, 1, 1]


async def test_frozen_redis_holds_up_no_response(rig, redis_server):
    await rig.start()
    redis_server.process.send_signal(signal.SIGSTOP)
    started_s = time.monotonic()
    await asyncio.gather(*(rig.ask(prompt(seed, 20)) for seed in range(5)))
    assert time.monotonic() - started_s < 1.9  # Redis's own timeout has not even passed.
    redis_server.process.send_signal(signal.SIGCONT)
    assert (await rig.totals())["requests"] == 5


async def test_tenants_have_their_own_caches_and_totals(rig):
    fleet = await rig.start()
    visits = [("a", ""), ("a", ""), ("b", ""), ("a", "salt"), ("", "a")]
    streams = [
        await rig.ask(prompt(0, 33), tenant=name or "c", namespace=name, cache_salt=salt)
        for name, salt in visits
    ]
    assert [stream.sources.cached for stream in streams] == [0, 32, 0, 0, 0]
    own = await fleet.stats("b")
    assert (list(own["tenants"]), own["totals"]["prompt_tokens"], own["workers"]) == (["b"], 33, [])
    assert (await fleet.stats(None))["tenants"]["a"]["cached_tokens"] == 32


async def test_ledger_in_format_1_opens_whole(rig, redis_server):
    counts = b'{"requests":2,"device":30,"new":8,"required":2,"output_tokens":7}'
    body = b'{"tenants":{"acme":' + counts + b'},"histograms":{}}'
    redis_server.client.hset("warmfleet:v1:test:ledger:numbers", "r-old", 9)
    redis_server.client.hset("warmfleet:v1:test:ledger:bodies", "r-old", body)
    await rig.start()
    totals = await rig.totals()
    assert (totals["prompt_tokens"], totals["hit_rate"], totals["output_tokens"]) == (40, 0.75, 7)


async def test_scrape_moves_and_adds_up_only_the_records_that_changed(rig, monkeypatch):
    store = rig.store()
    for number in range(20):
        past = Ledger(f"past-{number}")
        past.count("acme", "rejected")
        await store.ledger.write(past.records())
    fleet = await rig.start(workers=2)
    await until(lambda: len(fleet._dispatcher.ledger.records()) == 20)
    assert (await rig.totals())["rejected"] == 20
    moved, parsed, skim = set(), [], ledger._skim

    def merge(held, records):
        moved.update(records)
        ledger.merge(held, records)

    monkeypatch.setattr(worker_server, "merge", merge)
    monkeypatch.setattr(ledger, "_skim", lambda body: parsed.append(body) or skim(body))
    await rig.ask(prompt(0, 20))
    assert (await rig.totals())["requests"] == 1
    assert moved == {fleet._process.id} and not any(b"acme" in body for body in parsed)
