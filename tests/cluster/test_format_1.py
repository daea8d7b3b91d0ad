"""A ledger that earlier code wrote opens whole. make_format_1.py ran that code for the fixture."""

import json
from pathlib import Path

import pytest

from tests.cluster.rig import prompt, until
from tests.cluster.test_ledger_store import usage
from warmfleet.cluster.store import ledger_store

FIXTURE = json.loads(Path(__file__).with_name("format_1.json").read_text())
NUMBERS, BODIES = FIXTURE["92e73a0"]["keys"]
COLUMNS = ("requests", "prompt_tokens", "cached_tokens", "output_tokens")


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(ledger_store, "_REFRESH_S", 0.05)


def restore(redis, commit):
    for key, fields in FIXTURE[commit]["keys"].items():
        redis.hset(key, mapping=fields)
    return FIXTURE[commit]


@pytest.mark.parametrize("has_numbers", [True, False])
@pytest.mark.parametrize("commit", FIXTURE)
async def test_its_totals_appear_whole_and_undated(rig, redis_server, commit, has_numbers):
    redis = redis_server.client
    old = restore(redis, commit)
    if not has_numbers:
        redis.delete(NUMBERS)
    before = redis.hgetall(NUMBERS), redis.hgetall(BODIES)
    fleet = await rig.start(routers=2, served_model_name="first")
    assert await usage(fleet) == [
        (None, "first", name, *(summary[column] for column in COLUMNS))
        for name, summary in sorted(old["tenants"].items())
    ]
    assert await usage(fleet, first="2000-01-01") == []
    totals = (await rig.routers[1]._books.read()).totals
    for name, summary in old["tenants"].items():
        shown = totals.summary(name)
        assert summary["sources"].items() <= shown["sources"].items()
        assert all(shown[key] == summary[key] for key in summary.keys() - {"sources"})
    for name, cells in old["histograms"].items():
        assert totals.histograms[name] == pytest.approx(cells)
    await rig.ask(prompt(0, 20))
    assert (redis.hgetall(NUMBERS), redis.hgetall(BODIES)) == before


async def test_they_stay_with_the_first_model_and_follow_an_old_router(rig, redis_server):
    async def has(fleet, num_requests):
        return (await rig.totals(fleet))["requests"] == num_requests

    redis = redis_server.client
    restore(redis, "92e73a0")
    first = await rig.start(served_model_name="first")
    assert await has(first, 16)
    rig.settings = {"served_model_name": "a second"}
    second = await rig.add_router()
    body = json.loads(redis.hget(BODIES, "r-92e73a0-0"))
    body["tenants"]["acme"]["requests"] += 1
    redis.pipeline().hset(BODIES, "r-92e73a0-0", json.dumps(body)).hincrby(
        NUMBERS, "r-92e73a0-0"
    ).execute()
    await until(lambda: has(first, 17))
    redis.flushall()
    assert await has(first, 17) and await has(second, 0)
    rows = await usage(second)
    assert {row[:2] for row in rows} == {(None, "first")} and sum(row[3] for row in rows) == 17


async def test_a_damaged_record_is_named_and_the_rest_open(rig, redis_server, caplog):
    restore(redis_server.client, "92e73a0")
    redis_server.client.hset(BODIES, "r-bad", "{")
    assert sum(row[3] for row in await usage(await rig.start())) == 16
    assert "damaged record of format 1: 'r-bad'" in caplog.text
