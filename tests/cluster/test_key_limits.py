"""A key's limits, over several routers, with real links."""

import asyncio
from random import Random

import pytest

from tests.cluster.rig import Rig, until
from warmfleet.cluster.router_side import accounts
from warmfleet.router.api.tenants import Keyring
from warmfleet.router.backend import Refusal
from warmfleet.router.counting import quotas
from warmfleet.router.counting.quotas import Limits, Meters, Spending, Use, find_obstacle


@pytest.fixture
async def rig():
    """It has no Redis: limits need none."""
    rig = Rig(None)
    yield rig
    await rig.close()


@pytest.fixture(autouse=True)
def patience(monkeypatch):
    """On a busy machine an answer may be late, and limits then hold only roughly."""
    monkeypatch.setattr(accounts, "_ANSWER_WAIT_S", 10)


def caller(settings):
    return Keyring.parse(f"key {settings}").identify(b"key")


async def burst(rig, caller, count, num_tokens=1):
    """Ask all routers at once. Return the permits and the refusals."""
    fleets = (rig.routers[i % len(rig.routers)] for i in range(count))
    asks = [fleet.accounts.admit(caller, num_tokens) for fleet in fleets]
    results = await asyncio.gather(*asks, return_exceptions=True)
    refusals = [result for result in results if isinstance(result, Exception)]
    assert all(isinstance(it, Refusal) and it.status == 429 for it in refusals)
    return [result for result in results if result not in refusals], refusals


@pytest.mark.parametrize(
    ("settings", "num_tokens"),
    [("max_running=4", 1), ("requests_per_minute=4", 1), ("tokens_per_minute=450", 100)],
)
async def test_a_burst_over_three_routers_gets_exactly_the_limit(rig, settings, num_tokens):
    await rig.start(workers=2, routers=3)
    permits, refusals = await burst(rig, caller(settings), 30, num_tokens)
    assert len(permits) == 4
    for refusal in refusals:
        assert settings in refusal.message and 1 <= refusal.retry_after_s <= 15
        assert len(refusal.headers) == 3
    assert len((await burst(rig, Keyring.parse("other").identify(b"other"), 30))[0]) == 30


async def test_a_key_that_runs_one_request_after_another_is_never_refused(rig):
    await rig.start(routers=2)
    for i in range(50):
        (await rig.routers[i % 2].accounts.admit(caller("max_running=1"), 1)).close()
    assert len((await burst(rig, caller("max_running=1"), 4))[0]) == 1


async def test_output_is_charged_while_it_runs_and_an_unserved_prompt_is_given_back(rig):
    first = await rig.start(routers=2)
    key, meters = caller("tokens_per_minute=600 requests_per_minute=10"), rig.workers["w0"]._meters
    permit = await first.accounts.admit(key, 500)
    assert permit.headers == {
        "x-ratelimit-limit-requests": "10",
        "x-ratelimit-remaining-requests": "9",
        "x-ratelimit-reset-requests": "6s",
        "x-ratelimit-limit-tokens": "600",
        "x-ratelimit-remaining-tokens": "100",
        "x-ratelimit-reset-tokens": "50s",
    }
    permit.close(unused_tokens=500)
    permit = await first.accounts.admit(key, 500)
    permit.spend(1000)
    await until(lambda: meters._meters[key.key_id]._tokens > 1000)
    with pytest.raises(Refusal) as raised:
        await rig.routers[1].accounts.admit(key, 100)
    assert 80 < raised.value.retry_after_s <= 100
    assert raised.value.headers["x-ratelimit-reset-tokens"].startswith("2m")


async def test_limits_outlast_the_worker_that_kept_them_and_then_every_worker(rig):
    fleet = await rig.start(workers=2)
    by_rate, at_once = caller("requests_per_minute=3"), Keyring.parse("b max_running=2").callers[0]
    assert [len((await burst(rig, key, 5))[0]) for key in (by_rate, at_once)] == [3, 2]
    for name in ("w0", "w1"):
        rig.kill_worker(name)
        await until(lambda name=name: name not in fleet._workers)
        assert [len((await burst(rig, key, 5))[0]) for key in (by_rate, at_once)] == [0, 0]


async def test_a_dead_routers_requests_stop_counting(rig, monkeypatch):
    monkeypatch.setattr(quotas, "RUNNING_LEASE_S", 0.2)
    doomed, key = await rig.start(routers=2), caller("max_running=1")
    await doomed.accounts.admit(key, 1)
    rig.kill_router(doomed)

    async def is_served():
        return (await burst(rig, key, 1))[0]

    await until(is_served)


async def test_a_caller_that_leaves_while_it_is_asked_about_holds_no_place(rig):
    first, key = await rig.start(routers=2), caller("max_running=1")
    asking = asyncio.create_task(first.accounts.admit(key, 1))
    await asyncio.sleep(0)
    asking.cancel()
    await asyncio.wait([asking])
    (await rig.routers[1].accounts.admit(key, 1)).close()
    await until(lambda: not first.accounts._accounts and not rig.workers["w0"]._meters._meters)


@pytest.mark.parametrize("seed", range(20))
def test_a_client_that_obeys_retry_after_gets_its_rate_and_no_more(seed):
    random, meters, now_s = Random(seed), Meters(), 0.0
    limits = Limits(None, random.randint(1, 200), random.randint(100, 20_000))
    num_requests = num_tokens = 0
    while now_s < 3600:
        size, spending = random.randint(1, 300), Spending("key", limits, Use(), Use())
        use = meters.charge(random.choice("abc"), spending, size, now_s)
        if obstacle := find_obstacle(limits, use, size):
            now_s += obstacle.wait_s + 1e-6
            use = meters.charge(random.choice("abc"), spending, size, now_s)
            assert not find_obstacle(limits, use, size)
        num_requests, num_tokens = num_requests + 1, num_tokens + size
        meters.forget_idle(now_s)
    shares = num_requests / limits.requests_per_minute, num_tokens / limits.tokens_per_minute
    assert 0.85 * now_s / 60 < max(shares) <= now_s / 60 + 3
