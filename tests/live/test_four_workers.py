"""Routing and faults on four workers and two routers, with the real model."""

import json
import os
import signal
import subprocess
import sys
from collections import Counter

import pytest

from tests.conftest import MODEL
from tests.harness import RedisServer, Server, wait_until
from tests.hosts.chaos import Chaos
from tests.live.traffic import complete_at_once, later_turns_hit, run_chats, token_ids

CACHE_TOKENS = 4096


@pytest.fixture(scope="module")
def redis_server():
    with RedisServer() as running:
        yield running


@pytest.fixture(scope="module")
def trace(tmp_path_factory):
    return tmp_path_factory.mktemp("trace") / "trace.jsonl"


@pytest.fixture(scope="module")
def four(redis_server, trace):
    settings = {"workers": 4, "routers": 2, "cache_tokens": CACHE_TOKENS, "record_trace": trace}
    with Server(
        model=MODEL, device="cpu", dtype="float32", redis=redis_server.url, **settings
    ) as up:
        yield up


def test_each_later_turn_hits_as_replay_predicts(four, trace):
    assert later_turns_hit(run_chats(four, num_chats=20, num_turns=5, seed="four"))
    flags = ["--workers", "4", "--routers", "2", "--cache-tokens", str(CACHE_TOKENS), "--json"]
    command = [sys.executable, "-m", "warmfleet.cluster", "replay", trace, *flags]
    predicted = json.loads(subprocess.check_output(command))["hit_rate"]
    measured = four.stats()["totals"]["hit_rate"]
    print(f"hit rate: {measured:.2%} live, {predicted:.2%} in replay")
    assert measured == pytest.approx(predicted, abs=0.03)


def test_unrelated_prompts_in_one_instant_spread_evenly(four):
    bodies = complete_at_once(four, [token_ids(seed, 192) for seed in range(64)])
    shares = Counter(body["worker"] for body in bodies)
    assert len(shares) == 4 and all(12 <= share <= 20 for share in shares.values())


def test_hot_prefix_spreads_by_itself(four):
    head = token_ids("hot", 160)
    bodies = complete_at_once(four, [head + token_ids(seed, 4) for seed in range(480)])
    assert max(Counter(body["worker"] for body in bodies).values()) <= 2 * 480 / 4


class OneMachine:
    def __init__(self, server, redis_server):
        self.url, self._redis = server.url, redis_server
        self.kill_redis, self.start_redis = redis_server.kill, redis_server.start
        self.empty_redis = redis_server.client.flushall

    def signal(self, process, name):
        os.kill(process["pid"], getattr(signal, f"SIG{name}"))

    def signal_redis(self, name):
        self.signal({"pid": self._redis.process.pid}, name)


def test_short_chaos(four, redis_server):
    wait_until(lambda: len(four.stats()["routers"]) == 2)
    chaos = Chaos(OneMachine(four, redis_server), seed=1, num_kinds=12, num_clients=6)
    chaos.run(Chaos.ON_ONE_MACHINE, min_requests=120)
    assert four.stats()["totals"]["failovers"] >= 2
