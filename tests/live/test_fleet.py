"""Routing and faults on four workers and two routers, with the real model.

The tests share one server, so those that harm it come last.
"""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest

from tests.conftest import MODEL
from tests.harness import RedisServer, Server, is_alive, read_metrics, wait_until
from tests.hosts.chaos import Chaos
from tests.live.traffic import (
    cached,
    complete_at_once,
    is_idle,
    later_turns_hit,
    run_chats,
    token_ids,
)
from warmfleet.router.api.dialects.stored import secret_in

NAMES = ("vllm:prefix_cache_queries_total", "vllm:prefix_cache_hits_total")
CACHE_TOKENS = 4096


@pytest.fixture(scope="module")
def redis_server():
    with RedisServer() as running:
        yield running


@pytest.fixture(scope="module")
def trace(tmp_path_factory):
    return tmp_path_factory.mktemp("trace") / "trace.jsonl"


@pytest.fixture(scope="module")
def fleet(redis_server, trace):
    settings = {"workers": 4, "routers": 2, "cache_tokens": CACHE_TOKENS, "record_trace": trace}
    with Server(
        model=MODEL, device="cpu", dtype="float32", redis=redis_server.url, **settings
    ) as up:
        yield up


def test_each_later_turn_hits_as_replay_predicts(fleet, trace):
    chats = run_chats(fleet, num_chats=20, num_turns=5, seed="four")
    assert later_turns_hit(chats) and len({chat[0]["worker"] for chat in chats}) > 1
    flags = ["--workers", "4", "--routers", "2", "--cache-tokens", str(CACHE_TOKENS), "--json"]
    command = [sys.executable, "-m", "warmfleet.cluster", "replay", trace, *flags]
    predicted = json.loads(subprocess.check_output(command))["hit_rate"]
    measured = fleet.stats()["totals"]["hit_rate"]
    print(f"hit rate: {measured:.2%} live, {predicted:.2%} in replay")
    assert measured == pytest.approx(predicted, abs=0.03)


def test_unrelated_prompts_in_one_instant_spread_evenly(fleet):
    bodies = complete_at_once(fleet, [token_ids(seed, 192) for seed in range(64)])
    shares = Counter(body["worker"] for body in bodies)
    assert len(shares) == 4 and all(12 <= share <= 20 for share in shares.values())


def test_hot_prefix_spreads_by_itself(fleet):
    head = token_ids("hot", 160)
    bodies = complete_at_once(fleet, [head + token_ids(seed, 4) for seed in range(480)])
    assert max(Counter(body["worker"] for body in bodies).values()) <= 2 * 480 / 4


def test_either_router_shows_the_sum_of_the_clients_usage(fleet):
    def scrape(url):
        values = read_metrics(httpx.get(f"{url}/metrics").text)
        return [values[name] for name in (*NAMES, "vllm:generation_tokens_total")]

    urls = fleet.router_urls()
    before = scrape(urls[0])
    prompts = [token_ids(i % 3, 64) + token_ids(f"tail {i}", 9) for i in range(12)]
    bodies = complete_at_once(fleet, prompts, max_tokens=5)
    told = [
        sum(body["usage"]["prompt_tokens"] for body in bodies),
        sum(map(cached, bodies)),
        sum(body["usage"]["completion_tokens"] for body in bodies),
    ]
    assert len(urls) == 2 and told[1] > 0
    for url in urls:
        assert [now - then for now, then in zip(scrape(url), before, strict=True)] == told


def test_clients_that_disconnect_leave_nothing_behind(fleet):
    def leave(number):
        fields = {"prompt": token_ids(number % 5, 20), "max_tokens": 4000, "ignore_eos": True}
        body = json.dumps({**fields, "stream": number % 2 == 0}).encode()
        head = f"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}\r\n\r\n"
        with socket.create_connection(("127.0.0.1", fleet.port)) as connection:
            connection.sendall(head.encode() + body)
            if number % 4 == 0:
                assert connection.recv(100).startswith(b"HTTP/1.1 200")
            else:
                time.sleep(number / 200)

    before = fleet.stats()["totals"]["endings"]["abort"]
    with ThreadPoolExecutor(200) as pool:
        list(pool.map(leave, range(200)))
    wait_until(lambda: all(is_idle(fleet) for _ in range(4)), 10)
    assert fleet.stats()["totals"]["endings"]["abort"] >= before + 50


def test_a_response_stored_by_one_router_is_read_by_the_other_and_is_in_no_log(fleet):
    here, there = (f"{url}/v1/responses" for url in fleet.router_urls())
    body = {"input": "Name a colour.", "max_output_tokens": 4, "temperature": 0}
    first = httpx.post(here, json=body, timeout=60).json()
    second = httpx.post(there, json=body | {"previous_response_id": first["id"]}, timeout=60).json()
    assert second["usage"]["input_tokens"] > first["usage"]["total_tokens"]
    address = f"{fleet.url}/v1/responses/{first['id']}"
    assert httpx.get(address).json() == first
    assert (httpx.delete(address).status_code, httpx.get(address).status_code) == (200, 404)
    folder = fleet.run_folder / "session_latest" / "logs"
    logs = fleet.log.encode() + b"".join(
        it.read_bytes() for it in folder.rglob("*") if it.is_file()
    )
    assert b"Worker w-" in logs and secret_in(first["id"]).encode() not in logs


class OneMachine:
    def __init__(self, server, redis_server):
        self.url, self._redis = server.url, redis_server
        self.kill_redis, self.start_redis = redis_server.kill, redis_server.start
        self.empty_redis = redis_server.client.flushall

    def signal(self, process, name):
        os.kill(process["pid"], getattr(signal, f"SIG{name}"))

    def wait_for_exit(self, process):
        wait_until(lambda: not psutil.pid_exists(process["pid"]), what=f"{process} to end")

    def signal_redis(self, name):
        self.signal({"pid": self._redis.process.pid}, name)


def test_short_chaos(fleet, redis_server):
    wait_until(lambda: len(fleet.stats()["routers"]) == 2)
    chaos = Chaos(OneMachine(fleet, redis_server), seed=1, num_kinds=12, num_clients=6)
    chaos.run(Chaos.ON_ONE_MACHINE, min_requests=120)
    assert fleet.stats()["totals"]["failovers"] >= 2


def test_the_death_of_ray_ends_the_server_with_its_cause_and_its_logs(fleet):
    family, folder = fleet.family(), fleet.run_folder
    [raylet] = fleet.family("raylet")
    raylet.kill()
    assert fleet.process.wait(60) == 1
    logs = folder / "session_latest" / "logs"
    assert fleet.log.splitlines()[-2:] == [
        "warmfleet: Ray has died: its raylet was ended by signal 9 (Killed). See raylet.out.",
        f"The logs are kept in {logs}",
    ]
    assert (logs / "raylet.out").read_text() and not any(map(is_alive, family))
    shutil.rmtree(folder)
