"""What /stats tells of real routers and workers, and to whom."""

import asyncio
import json

import pytest

from tests.cluster.rig import Reading, job, prompt, until
from warmfleet.router.api.tenants import Keyring


async def advice(fleet, tenant=None):
    return " ".join((await fleet.stats(tenant))["advice"])


async def start(rig, **settings):
    """A router judges only the traffic that follows its first reading."""
    fleet = await rig.start(**settings)
    assert await advice(fleet) == ""
    return fleet


async def ask_all(rig, prompts, **fields):
    for tokens in prompts:
        await rig.ask(tokens, max_tokens=1, **fields)


@pytest.mark.parametrize("length", [150, 1000])
async def test_a_changing_start_is_named_to_its_own_tenant_only(rig, length):
    fleet, template, text = await start(rig), prompt("template", 20), prompt("text", length - 25)
    await ask_all(rig, [template + text + prompt(n, 5) for n in range(10)], tenant="healthy")
    await ask_all(rig, [template + prompt(n, 5) + text for n in range(20)], tenant="stamped")
    assert "100% of prompts left the cache within their first 64" in await advice(fleet, "stamped")
    assert "timestamp" in await advice(fleet)
    assert await advice(fleet, "healthy") == ""


@pytest.mark.parametrize("event", ["kill", "reset", "fill"])
async def test_a_loss_is_told_from_a_full_cache(rig, event):
    fleet = await start(rig, cache_tokens=4096)
    prompts = [prompt(n, 100) for n in range(10)]
    await ask_all(rig, prompts)
    await until(rig.index_agrees)
    if event == "kill":
        rig.kill_worker("w0")
        await until(lambda: not fleet.num_workers)
        await rig.add_worker()
    elif event == "reset":
        await fleet.reset_cache()
    else:
        await ask_all(rig, [prompt(-n, 2100) for n in (100, 200)])
    await until(rig.index_agrees)
    await ask_all(rig, prompts)
    assert (await rig.totals())["sources"]["evicted"] == 10 * 96
    said = await advice(fleet)
    assert ("add cache" in said, "had been lost" in said) == (event == "fill", event != "fill")


async def test_a_tenant_learns_nothing_of_another_that_floods(rig):
    await rig.start(max_running=1)
    keys = "a1 tenant=quiet max_running=2, b1 tenant=flood, c1 tenant=idle weight=3"
    fleet = await rig.add_router(keyring := Keyring.parse(keys))
    before = await fleet.stats("quiet")
    rig.step_s = 0.01
    flood = [Reading(fleet, job(prompt(n, 100), 1000, tenant="flood")) for n in range(15)]

    async def is_queued():
        return "requests are waiting" in await advice(fleet)

    await until(is_queued)
    during = await fleet.stats("quiet")
    assert during == before | {"time_s": during["time_s"]}
    assert "flood" not in json.dumps(during)
    assert [key["max_running"] for key in during["keys"]["quiet"]] == [2]
    await asyncio.gather(*(reading.stream.close() for reading in flood))

    everyone = await fleet.stats(None)
    assert list(everyone["tenants"]) == ["flood", "idle", "quiet"]
    assert everyone["keys"]["idle"][0]["weight"] == 3
    keyring.adopt(Keyring.parse("c1 tenant=idle weight=5"))
    assert (await fleet.stats(None))["keys"]["idle"][0]["weight"] == 5


async def test_a_start_is_told_from_a_failed_one(rig):
    fleet = await rig.start(workers=0)
    assert (await fleet.stats(None))["state"] == "starting"
    fleet.start_error = "The weights are missing."
    assert (await fleet.stats(None))["state"] == "down"
    assert "The weights are missing." in await advice(fleet)


async def test_the_state_follows_each_loss_of_a_worker(rig):
    fleet = await rig.start(workers=2)
    assert (await fleet.stats(None))["state"] == "serving"
    for name, left, state in [("w0", 1, "short"), ("w1", 0, "down")]:
        rig.kill_worker(name)
        await until(lambda left=left: fleet.num_workers == left)
        assert (await fleet.stats("anyone"))["state"] == state
