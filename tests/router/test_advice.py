import pytest

from tests.router.reporting import cluster_stats, worker_stats
from warmfleet.router.backend import Sources
from warmfleet.router.counting.advice import advise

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
