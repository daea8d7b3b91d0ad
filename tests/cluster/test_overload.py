import asyncio
import threading

import pytest

from tests.cluster.rig import Reading, job, prompt, until
from warmfleet.cluster.autoscaling import pressure, wanted_workers
from warmfleet.cluster.router_side import flight
from warmfleet.router.backend import Refusal
from warmfleet.worker.protocol import Capacity, Load


async def test_full_queues_refuse_with_429_and_book_no_prompt(rig):
    await rig.start(workers=2, routers=2, max_running=2, max_waiting=3)
    rig.step_s = 0.01
    asks = [rig.ask(prompt(i, 20), rig.routers[i % 2], max_tokens=10) for i in range(60)]
    results = await asyncio.gather(*asks, return_exceptions=True)
    refusals = [result for result in results if isinstance(result, Exception)]
    assert {(refusal.status, refusal.retry_after_s) for refusal in refusals} == {(429, 1)}
    assert 6 <= 60 - len(refusals) <= 20
    await rig.totals(rig.routers[1])
    totals = await rig.totals()
    assert (totals["rejected"], totals["requests"]) == (len(refusals), 60 - len(refusals))
    await until(rig.is_idle)


async def test_each_preemption_is_counted_once_however_many_chunks_redo_it(rig):
    await rig.start(cache_tokens=512, max_batch_tokens=16)
    await asyncio.gather(*(rig.ask(prompt(seed, 20), max_tokens=250) for seed in range(4)))
    totals = await rig.totals()
    assert totals["preemptions"] == rig.engines["w0"].load().total_preemptions > 0
    assert totals["recomputed_tokens"] > 16 * totals["preemptions"]
    assert totals["cached_tokens"] == 0


async def test_deadline_ends_a_request_and_frees_its_worker(rig):
    await rig.start()
    rig.step_s = 0.01
    with pytest.raises(Refusal, match=r"deadline of 0\.2 s"):
        await rig.ask(prompt(0, 20), max_tokens=2000, timeout_s=0.2)
    await until(rig.is_idle)
    assert (await rig.totals())["endings"]["error"] == 1


async def test_unread_stream_pauses_and_delays_nobody(rig, monkeypatch):
    monkeypatch.setattr(flight, "_MAX_UNREAD_OUTPUTS", 8)
    fleet = await rig.start(max_running=1)
    rig.step_s = 0.002
    slow = Reading(fleet, job(prompt(0, 20), 300))
    await rig.ask(prompt(1, 20))
    assert 8 < len(slow.stream.flight.generated[0]) < 300
    await slow.finish()


async def test_stopping_one_choice_leaves_the_others(rig):
    fleet = await rig.start()
    rig.step_s = 0.002
    reading = Reading(fleet, job(prompt(0, 20), 100, n=2))
    await reading.read()
    reading.stream.stop(0)
    stopped_at = len(reading.tokens[0])
    while await reading.read():
        pass
    assert [len(tokens) for tokens in reading.tokens] == [stopped_at, 100]
    await reading.stream.close()
    await until(rig.is_idle)


async def test_requests_of_a_dead_router_are_aborted(rig):
    doomed = await rig.start(routers=2)
    rig.step_s = 0.01
    await Reading(doomed, job(prompt(0, 20), 5000)).read()
    rig.kill_router(doomed)
    await until(lambda: not rig.engines["w0"].groups, timeout_s=5)


CAPACITY = Capacity(16, num_blocks=1000, num_host_blocks=0, max_model_len=4096, max_running=10)


@pytest.mark.parametrize(
    ("load", "wanted"),
    [
        (Load(), 1),
        (Load(cached_blocks=1000), 1),
        (Load(num_running=6), 2),
        (Load(num_running=10, num_waiting=2), 4),
        (Load(num_running=1, held_blocks=950), 3),
        (Load(num_running=1, queued_tokens=3000, prefill_tokens_per_s=1000), 3),
        (Load(num_running=10, num_waiting=900), 4),
    ],
)
def test_two_workers_scale_with_queued_work_and_held_blocks(load, wanted):
    assert wanted_workers([pressure(load, CAPACITY)] * 2, target=2) == wanted


def test_scaling_waits_for_workers_that_are_starting():
    assert wanted_workers([5.0], target=2) == wanted_workers([], target=2) == 2


def test_idle_fleet_shrinks_beside_a_worker_that_cannot_start():
    assert wanted_workers([pressure(Load(), CAPACITY)] * 3, target=4) == 1


@pytest.mark.parametrize("num_routers", [1, 2])
async def test_tenant_is_served_while_another_fills_every_slot_and_the_queue(rig, num_routers):
    flooded = await rig.start(routers=num_routers, max_running=4, max_waiting=8)
    rig.step_s = 0.002
    flood = []
    while not flood or not flood[-1].stream.flight._refusal:
        flood.append(Reading(flooded, job(prompt(len(flood), 20), 900, tenant="heavy", n=2)))
        await asyncio.sleep(0.02)
    await rig.ask(prompt(99, 20), rig.routers[-1], tenant="light")
    assert all(reading.stream.flight.is_unfinished for reading in flood)
    for reading in flood:
        await reading.stream.close()
    await until(rig.is_idle)


async def test_load_is_shown_in_the_middle_of_a_long_step(rig):
    fleet = await rig.start(max_batch_tokens=64)
    step_may_end = threading.Event()
    rig.engines["w0"].runner._runner.on_launch = lambda step: step_may_end.wait(20)
    asks = asyncio.gather(*(rig.ask(prompt(seed, 200)) for seed in range(40)))

    async def is_shown():
        (row,) = (await fleet.stats(None))["workers"]
        return row["num_running"] + row["num_waiting"] == 40 and row["num_running"]

    await until(is_shown)
    step_may_end.set()
    await asks
    await until(rig.is_idle)
    (row,) = (await (await rig.add_router()).stats(None))["workers"]
    assert row["cached_blocks"] > 400
