import asyncio
import signal
import time

import pytest

from tests.cluster.rig import prompt, until
from tests.harness import read_metrics
from warmfleet.cluster.router_side import books
from warmfleet.cluster.store import ledger_store
from warmfleet.router.backend import Refusal, Sources
from warmfleet.router.counting import ledger
from warmfleet.router.counting.ledger import Ledger, Record
from warmfleet.router.counting.totals import RunningTotals

RECORDS = "warmfleet:v2:{test}:ledger:records"


async def usage(fleet, tenant=None, first=None, last=None):
    report = await fleet.accounts.usage(tenant, first, last)
    return [tuple(row.values()) async for rows in report.days for row in rows]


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
    await until(lambda: redis_server.client.hlen(RECORDS) >= 2)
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


@pytest.mark.parametrize("turns", range(6))
async def test_records_that_come_from_redis_during_a_scrape_are_shown(rig, redis_server, turns):
    """A worker sends back nothing that it was offered, whichever turn of the loop brought it."""
    await rig.start(workers=3, routers=2)
    ahead, behind = rig.routers
    redis_server.kill()
    await until(lambda: not ahead._books._store.up and not behind._books._store.up)
    await rig.ask(prompt(0, 20), ahead)
    assert (await ahead.stats(None))["totals"]["requests"] == 1
    scrape = asyncio.ensure_future(behind.stats(None))
    for _ in range(turns):
        await asyncio.sleep(0)
    behind._dispatcher.ledger.merge(ahead._dispatcher.ledger.records())
    assert (await scrape)["totals"]["requests"] == 1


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


async def test_usage_has_every_model_by_day_but_stats_only_its_own(rig):
    store = rig.store()
    for day, model, tenant in [(2, "b", "x"), (1, "b", "y"), (1, "b", "x"), (1, "a:{}/", "x")]:
        past = Ledger(f"past-{tenant}", model, lambda day=day: 86400.0 * day)
        past.book_prompt(tenant, Sources(device=3, new=4), 0)
        past.count("", "refused_401")
        await store.ledger.write(past.records())
    fleet = await rig.start(served_model_name="a:{}/")
    rows = [
        (f"1970-01-0{day}", model, tenant, 1, 7, 3, 0)
        for day, model, tenant in [(2, "a:{}/", "x"), (2, "b", "x"), (2, "b", "y"), (3, "b", "x")]
    ]
    assert await usage(fleet) == rows
    assert await usage(fleet, "y") == rows[2:3] and await usage(fleet, "") == []
    assert await usage(fleet, first="1970-01-03") == rows[3:]
    assert await usage(fleet, "x", "1970-01-02", "1970-01-02") == rows[:2]
    assert (await rig.totals())["prompt_tokens"] == 7
    page = (await fleet.metrics()).decode()
    assert 'warmfleet:refused_requests_total{model_name="a:{}/",status="401"} 1.0' in page


async def test_without_redis_a_bill_is_stale_or_refused_but_never_short(rig, redis_server):
    fleet = await rig.start()
    await rig.ask(prompt(0, 20))
    assert not (await fleet.accounts.usage(None, None, None)).is_stale
    redis_server.kill()
    await rig.ask(prompt(1, 20))
    assert (await fleet.accounts.usage(None, None, None)).is_stale
    assert sum(row[3] for row in await usage(fleet)) == 2
    with pytest.raises(Refusal, match="cannot reach Redis"):
        await usage(await rig.add_router())


async def test_ended_routers_fold_into_one_record_everywhere(rig, redis_server, monkeypatch):
    monkeypatch.setattr(ledger, "QUIET_S", 0)
    monkeypatch.setattr(books, "_RELAY_S", 0.02)
    fleet = await rig.start(routers=3)
    for seed, other in enumerate(rig.routers[1:] * 2):
        other._dispatcher.ledger._wall_clock = lambda: 0.0
        await rig.ask(prompt(seed, 20), other)
        await rig.totals(other)
    await rig.routers.pop().close()
    rig.kill_router(rig.routers[1])
    at_worker = rig.workers["w0"]._records.records
    await until(lambda: redis_server.client.hlen(RECORDS) == len(at_worker) == 1)
    assert await usage(fleet) == await usage(await rig.add_router())
    assert [row[2:] for row in await usage(fleet)] == [("default", 4, 80, 0, 16)]


async def test_a_responses_end_writes_little_however_much_was_served(rig, redis_server, patient):
    now_s, redis = 0.0, redis_server.client
    own = Ledger("r", "model", lambda: now_s)
    for now_s in range(0, 5 * 86400, 86400):  # noqa: B007
        for tenant in range(1000):
            own.book_prompt(f"tenant-{tenant}", Sources(*range(tenant, tenant + 8)), 0)
    stored = ledger_store.LedgerStore(rig.store(), own)
    running = asyncio.create_task(stored.run())
    assert await stored.refresh(20)
    before = redis.info("stats")["total_net_input_bytes"]
    for tenant in range(300):
        own.book_prompt(f"tenant-{tenant}", Sources(*range(8)), 0)
        own.count(f"tenant-{tenant}", "ended_stop")
        await stored.save()
    assert await stored.refresh(20)
    running.cancel()
    assert (redis.info("stats")["total_net_input_bytes"] - before) / 300 < 1000
    assert redis.hlen(RECORDS) <= 5 + ledger.SUM_AT
    bodies = redis.hvals(RECORDS)
    assert ledger.add_up(Record(0, body) for body in bodies).overall()["requests"] == 5300


async def test_scrape_adds_up_only_the_records_that_changed(rig, monkeypatch):
    store = rig.store()
    for number in range(20):
        past = Ledger(f"past-{number}", "model")
        past.count("acme", "rejected")
        await store.ledger.write(past.records())
    fleet = await rig.start(workers=2, served_model_name="model")
    await fleet._books.stored.refresh(20)
    assert (await rig.totals())["rejected"] == 20
    added, add = [], RunningTotals.add
    monkeypatch.setattr(RunningTotals, "add", lambda *given: added.append(given[1]) or add(*given))
    await rig.ask(prompt(0, 20))
    assert (await rig.totals())["requests"] == 1
    assert [*ledger.add_up(added).tenants] == ["default"]
