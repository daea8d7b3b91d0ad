"""A worker's rates, taken from a real engine over a device whose speed is known."""

import pytest

from tests.cluster.rig import prompt
from tests.worker.toy import Client
from warmfleet.cluster.worker_side.rates import PullRate, TimedRunner
from warmfleet.router.routing.rules import RateEstimate


class Device:
    """1,000 tokens a second. Either the device takes that time, or the host does, in launching."""

    def __init__(self, runner, is_host_bound):
        self.now_s, self._ends = 0.0, [0.0]
        self._runner, self._is_host_bound = runner, is_host_bound

    def __getattr__(self, name):
        return getattr(self._runner, name)

    def launch(self, step):
        self._runner.launch(step)
        seconds = max(sum(span.stop - span.start for span in step.spans) / 1000, 0.02)
        self._ends.append(max(self._ends[-1], self.now_s) + seconds)
        self.now_s += seconds if self._is_host_bound else 0

    def collect(self):
        self.now_s = max(self.now_s, self._ends[-len(self._runner.in_flight)])
        return self._runner.collect()


@pytest.mark.parametrize("is_host_bound", [False, True])
@pytest.mark.parametrize("overlaps", [False, True])
@pytest.mark.parametrize(("cached", "max_batch_tokens"), [(400, 2048), (2000, 2048), (400, 50)])
def test_prefill_rate_is_the_devices(cached, max_batch_tokens, overlaps, is_host_bound):
    client = Client(512, overlaps=overlaps, max_batch_tokens=max_batch_tokens)
    client.submit(prompt("shared", cached))
    client.drain()
    device = Device(client.runner, is_host_bound)
    timed = client.engine.runner = TimedRunner(device, max_batch_tokens, lambda: device.now_s)
    for seed in range(3):
        answer = client.submit(prompt("shared", cached) + prompt(seed, 500), 4)
        client.drain()
        device.now_s += 60
        assert answer.cached == cached
    assert timed.prefill.per_s == pytest.approx(1000, rel=0.07)


def test_pulls_that_fail_are_slower_than_computing_until_a_retry_works():
    rate = PullRate()
    rate.add(1000, 1000, 0.0, 0.1)
    assert rate.per_s(1000) == pytest.approx(10_000)
    rate.add(1000, 0, 1.0, 3.0)
    assert 0 < rate.per_s(1000) < 1000
    rate.add(1000, 1000, 33.0, 33.1)
    assert rate.per_s(1000) == pytest.approx(10_000)


def test_a_whole_pull_is_a_measurement_before_any_prefill_is():
    rate = PullRate()
    assert rate.per_s(0) == 0
    rate.add(1000, 1000, 0.0, 0.1)
    assert rate.per_s(0) == pytest.approx(10_000)
    rate.add(1000, 500, 1.0, 1.1)
    assert rate.per_s(0) == 0


async def test_an_estimate_reaches_the_routers_rules_and_is_not_shown_as_measured(rig):
    rig.estimate = RateEstimate(1000, 10_000)
    fleet = await rig.start()
    (view,) = fleet._placer._workers.values()
    assert view.pull_cost(0) == 0.1
    (shown,) = (await fleet.stats(None))["workers"]
    assert shown["prefill_tokens_per_s"] == shown["pull_tokens_per_s"] == 0
