import asyncio
from contextlib import suppress
from itertools import count

import pytest

from tests.cluster.rig import CREDENTIALS, POISON, Reading, job, prompt, until
from tests.worker.toy import uncached_scores
from warmfleet.cluster.link.connection import connect
from warmfleet.cluster.link.messages import LinkRefused
from warmfleet.cluster.router_side import dispatcher
from warmfleet.router.backend import Refusal
from warmfleet.router.counting.ledger import add_up


@pytest.mark.parametrize("n", [1, 3])
async def test_stream_continues_unbroken_when_its_worker_dies(rig, n):
    fleet = await rig.start(workers=2)
    await rig.ask(prompt(0, 40))
    rig.step_s = 0.005
    reading = Reading(fleet, job(prompt(0, 100), 60, n=n))
    await reading.read()
    first = (reading.stream.worker_id, reading.stream.sources)
    rig.kill_worker(reading.stream.worker_id)
    stream = await reading.finish()
    assert (stream.worker_id, stream.sources) == first
    totals = await rig.totals()
    assert (totals["requests"], totals["prompt_tokens"], totals["failovers"]) == (2, 140, 1)
    assert totals["cached_tokens"] == stream.sources.cached
    assert totals["output_tokens"] == 4 + 60 * n
    assert totals["recomputed_tokens"] > 100


async def test_prompt_scores_are_neither_lost_nor_repeated_by_a_failover(rig):
    fleet = await rig.start(workers=2, max_batch_tokens=16)
    rig.step_s = 0.02
    tokens = prompt(1, 150)
    reading = Reading(fleet, job(tokens, prompt_logprobs=0))
    await reading.read()
    assert 0 < len(reading.scores) < 149
    rig.kill_worker(reading.stream.worker_id)
    await reading.finish()
    assert [s.logprob for s in reading.scores] == [s.logprob for s in uncached_scores(tokens)]


async def test_silent_worker_is_given_up(rig, monkeypatch):
    monkeypatch.setattr(dispatcher, "_LOST_AFTER_BEATS", 3)
    fleet = await rig.start(workers=2)
    rig.step_s = 0.005
    reading = Reading(fleet, job(prompt(2, 50), 100))
    await reading.read()
    frozen = rig.workers[reading.stream.worker_id]
    frozen._server.close()
    frozen._routers[0].link.send = lambda *message: None
    await reading.finish()
    assert (await rig.totals())["failovers"] == 1


async def test_request_that_kills_workers_fails_alone(rig):
    fleet = await rig.start(workers=5)
    rig.step_s = 0.005
    others = [Reading(fleet, job(prompt(seed, 40), 80)) for seed in range(10)]
    with pytest.raises(Refusal) as refusal:
        await rig.ask([POISON, *prompt(3, 40)])
    assert (refusal.value.status, refusal.value.code) == (422, "request_kills_workers")
    await asyncio.gather(*(other.finish() for other in others))
    assert len((await fleet.stats(None))["workers"]) == 2


async def test_nan_is_the_servers_error_and_a_retry_succeeds(rig):
    await rig.start()
    rig.engines["w0"].scheduler._runner.nan_after = 20  # The engine has it behind a timer.
    with pytest.raises(Refusal, match="NaN") as refusal:
        await rig.ask(prompt(0, 40))
    assert refusal.value.status == 500
    await rig.ask(prompt(0, 40))


async def test_leaving_worker_hands_over_its_requests_and_its_prefixes(rig):
    fleet = await rig.start(workers=3)
    prompts = [prompt(seed, 97) for seed in range(18)]
    homes = [(await rig.ask(tokens)).worker_id for tokens in prompts]
    rig.step_s = 0.01
    reading = Reading(fleet, job(prompts[0], 200))
    await reading.read()
    await rig.drain_worker(homes[0], timeout_s=0)
    rig.step_s = 0
    await reading.finish()
    await until(rig.index_agrees)
    assert [(await rig.ask(tokens)).sources.cached for tokens in prompts] == [96] * 18
    assert (await rig.totals())["failovers"] == 1


async def test_stream_that_loses_its_worker_goes_before_new_arrivals(rig):
    fleet = await rig.start(workers=2, max_running=1, max_waiting=2, routing="round-robin")
    rig.step_s, started = 0.01, []
    stream = Reading(fleet, job(prompt(0, 20), 200))
    await stream.read()

    async def keep_asking(seed):
        for number in count():
            with suppress(Refusal):
                started.append((await rig.ask(prompt(f"{seed} {number}", 20))).worker_id)
            await asyncio.sleep(0)

    crowd = [asyncio.create_task(keep_asking(seed)) for seed in range(12)]
    await until(lambda: len(started) > 3)
    rig.kill_worker(stream.stream.worker_id)
    await until(lambda: fleet.num_workers == 1)
    before, ledger = len(started), fleet._dispatcher.ledger
    await until(lambda: add_up(ledger.records().values()).overall()["failovers"])
    assert len(started) - before <= 2  # Those that ran while it was on its way.
    for task in crowd:
        task.cancel()
    rig.step_s = 0
    await stream.finish()


@pytest.mark.parametrize("side", ["router", "worker", "report"])
async def test_background_work_that_dies_makes_its_replica_unhealthy(rig, side, monkeypatch):
    fleet = await rig.start()
    worker = rig.workers["w0"]
    owner, name, replica = {
        "router": (fleet._dispatcher.follower, "take_batch", fleet),
        "worker": (worker._index, "next_batch", worker),
        "report": (worker._board, "report", worker),
    }[side]
    replica.check_health()
    monkeypatch.setattr(owner, name, lambda *_: 1 / 0)
    Reading(fleet, job(prompt(0, 20)))
    with pytest.raises(RuntimeError) as failure:
        await until(replica.check_health)
    assert isinstance(failure.value.__cause__, ZeroDivisionError)


async def test_requests_wait_while_the_only_worker_is_replaced(rig):
    fleet = await rig.start()
    rig.step_s = 0.01
    running = Reading(fleet, job(prompt(4, 30), 150))
    await running.read()
    await rig.drain_worker(running.stream.worker_id, timeout_s=0)
    waiting = Reading(fleet, job(prompt(5, 30)))
    assert not fleet.healthy
    rig.step_s = 0
    await rig.add_worker()
    await asyncio.gather(running.finish(), waiting.finish())
    assert fleet.healthy


@pytest.mark.parametrize(
    ("change", "cause"),
    [({"secret": b"other"}, "secret"), ({"identity": "x"}, "model"), ({"version": 0}, "protocol")],
)
async def test_ends_that_disagree_never_link(rig, change, cause):
    fleet = await rig.start()
    stranger = await rig.add_worker(CREDENTIALS._replace(**change))
    with pytest.raises(LinkRefused, match=cause):
        await connect(stranger.address, CREDENTIALS)
    assert [worker["id"] for worker in (await fleet.stats(None))["workers"]] == ["w0"]
    assert not stranger._routers


@pytest.mark.parametrize("data", [b"GET / HTTP/1.1\r\n\r\n", b"\0\0\0\1\xc1", b"\0\0\0\2\x91\x05"])
async def test_worker_hangs_up_on_noise_and_serves_on(rig, data):
    await rig.start()
    reader, writer = await asyncio.open_connection(*rig.workers["w0"].address)
    writer.write(data)
    assert len(await asyncio.wait_for(reader.read(), 4)) < 30  # Its challenge, and nothing more.
    writer.close()
    await rig.ask(prompt(6, 20))
