from collections import Counter

import pytest

from tests.router.reporting import cluster_stats, worker_stats
from warmfleet.router.backend import Sources
from warmfleet.router.counting.advice import advise
from warmfleet.router.counting.recent import MAX_SAMPLES, RecentTraffic

HEALTHY = Sources(device=800, new=190, required=10)


@pytest.mark.parametrize(
    ("sources", "totals"),
    [(HEALTHY, {}), (Sources(), {"requests": 0}), (Sources(new=1000), {"requests": 3})],
)
def test_a_healthy_idle_or_barely_used_cluster_gets_no_advice(sources, totals):
    assert advise(cluster_stats(sources, [worker_stats()], **totals)) == []


@pytest.mark.parametrize(
    ("sources", "totals", "words"),
    [
        (Sources(device=69, evicted=31), {}, "31% of prompt tokens had been evicted: add cache"),
        (Sources(device=80, elsewhere=20), {}, "20% of prompt tokens were cached on another"),
        (Sources(new=95, required=5), {}, "such as a timestamp"),
        (
            Sources(device=80, stateless=20),
            {},
            "20% of prompt tokens were cached, but had no saved",
        ),
        (Sources(required=100), {}, "opt out"),
        (HEALTHY, {"recomputed_tokens": 100, "preemptions": 4}, "--admission reserve"),
        (HEALTHY, {"recomputed_tokens": 100, "failovers": 4}, "workers were lost"),
        (Sources(), {"requests": 0, "rejected": 50}, "100% of requests were turned away"),
    ],
)
def test_each_kind_of_waste_gets_its_own_remedy(sources, totals, words):
    (sentence,) = advise(cluster_stats(sources, [worker_stats()], **totals))
    assert words in sentence


@pytest.mark.parametrize(
    ("disk", "words"),
    [
        ({}, "with --disk-cache on a disk that reads 1,573 MB/s"),
        ({"max_disk_bytes": 100, "disk_bytes": 95}, "raise --disk-cache-gib"),
        ({"max_disk_bytes": 100, "disk_bytes": 95, "disk_tokens_per_s": 5000}, "slower than"),
        ({"max_disk_bytes": 100, "disk_bytes": 5}, "see the log"),
    ],
)
def test_evictions_say_when_a_disk_would_help(disk, words):
    worker = worker_stats() | {"prefill_tokens_per_s": 6000, "block_bytes": 2 << 20} | disk
    (sentence,) = advise(cluster_stats(Sources(device=69, evicted=31), [worker]))
    assert words in sentence


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"workers": [worker_stats(draining=True)]}, "No worker"),
        ({"workers": [worker_stats(num_running=8, num_waiting=40)]}, "40 requests are waiting"),
        ({"ledger_stale": True}, "Redis"),
    ],
)
def test_a_fault_of_the_fleet_comes_before_advice_on_traffic(changes, words):
    stats = cluster_stats(Sources(device=50, evicted=50), [worker_stats()])
    first, second = advise(stats | changes)
    assert words in first
    assert "evicted" in second


class Traffic:
    """One request every `every_s`, sampled as a router does."""

    def __init__(self):
        self.recent, self.counts, self.now_s = RecentTraffic(), Counter(), 0.0
        self.send(1, every_s=0)

    def send(self, times, every_s, **counts):
        for _ in range(times):
            self.now_s += every_s
            self.counts.update(counts)
            self.recent.sample(self.counts, {"a": self.counts} if self.counts else {}, self.now_s)

    def advice(self, tenant=None):
        stats = cluster_stats(Sources(), [worker_stats()])
        return advise(stats, self.recent.growth(tenant, self.counts, self.now_s))


@pytest.mark.parametrize("tenant", [None, "a"])
@pytest.mark.parametrize(("every_s", "needed"), [(0.1, 200), (5, 30), (25, 12)])
def test_advice_follows_a_change_in_traffic_and_ends_with_it(tenant, every_s, needed):
    traffic = Traffic()
    traffic.send(1000, every_s, requests=1, device=900, new=100)
    assert traffic.advice(tenant) == []
    traffic.send(needed, every_s, requests=1, new=1000, early_prompts=1, early_tokens=1000)
    assert "100% of prompts left the cache" in traffic.advice(tenant)[0]
    assert all(len(samples) <= MAX_SAMPLES for samples in traffic.recent._samples.values())
    traffic.send(31, every_s=10)
    assert traffic.advice(tenant) == []


def test_what_a_new_router_finds_in_the_ledger_is_not_recent():
    recent, counts = RecentTraffic(), {"requests": 100, "evicted": 5000}
    recent.sample(counts, {"a": counts}, 1000.0)
    assert recent.growth(None, counts, 1001.0) == recent.growth("a", counts, 1001.0) == {}
