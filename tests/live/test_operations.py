"""What needs Ray but no real model: GPUs, autoscaling, keys, Redis's restart, and a clean end."""

import re
import resource
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial

import httpx
import openai
import psutil
import pytest
import redis

from tests.conftest import MODEL
from tests.harness import Server, is_alive, read_each, wait_until
from tests.live.traffic import cached, token_ids
from tests.worker.toy import ToyRunner
from warmfleet.worker.engine import Engine

KEYS = ["alice-secret tenant=alice", "bob-secret tenant=bob", "boss-secret role=operator"]
ALICE, BOB, BOSS = ({"Authorization": f"Bearer {key.split()[0]}"} for key in KEYS)
KEYS.append("cat-secret tenant=cat max_running=1 tokens_per_minute=100")
REDIS = ("redis-server", "valkey-server")


def build_toy_engine(config):
    runner = ToyRunner(config.scheduler.block_size, 1024)
    runner.on_launch = lambda step: time.sleep(0.02)
    return Engine(config.scheduler, runner)


@pytest.fixture(scope="module")
def toy():
    settings = {"workers": 1, "max_workers": 2, "max_running": 2, "scale_down_delay_s": 1}
    settings |= {"request_timeout_s": 5000}
    factory = "tests.live.test_operations:build_toy_engine"
    with Server(engine_factory=factory, num_gpus=2, model=MODEL, api_key=KEYS, **settings) as up:
        yield up


def post(server, key, prompt, max_tokens=1):
    fields = {"prompt": prompt, "max_tokens": max_tokens, "ignore_eos": True}
    return server.post("/v1/completions", key, **fields).raise_for_status().json()


def test_each_key_has_its_own_cache_and_totals(toy):
    hits = [cached(post(toy, key, token_ids(0, 40))) for key in (ALICE, ALICE, BOB)]
    assert hits == [0, 39, 0]
    assert list(toy.stats(BOB)["tenants"]) == ["bob"]
    assert toy.stats(BOSS)["tenants"]["alice"]["prompt_tokens"] == 80
    rows = httpx.get(f"{toy.url}/usage", headers=ALICE).json()
    assert {row["tenant"] for row in rows} == {"alice"}
    assert sum(row["prompt_tokens"] for row in rows) == 80
    statuses = [httpx.get(toy.url + path).status_code for path in ("/health", "/stats", "/metrics")]
    assert statuses == [200, 401, 401]
    assert "secret" not in toy.log + httpx.get(f"{toy.url}/metrics", headers=BOSS).text


def test_openais_client_is_told_its_keys_limits_and_the_bill_has_what_it_was_served(toy):
    client = openai.OpenAI(base_url=f"{toy.url}/v1", api_key="cat-secret", max_retries=0)
    ask = partial(client.completions.with_raw_response.create, model=MODEL, prompt=[5] * 60)
    running = ask(max_tokens=3000, stream=True, extra_body={"ignore_eos": True})
    assert running.headers["x-ratelimit-remaining-tokens"] == "40"
    with pytest.raises(openai.RateLimitError, match="max_running=1"):
        ask(prompt=[5], max_tokens=1, extra_body={"priority": -9})
    running.parse().close()
    wait_until(lambda: toy.stats(BOSS)["tenants"]["cat"]["endings"]["abort"])
    with pytest.raises(openai.RateLimitError, match="tokens_per_minute=100") as raised:
        ask(prompt=[5] * 100, max_tokens=1)
    assert int(raised.value.response.headers["retry-after"]) > 10
    assert toy.metrics(BOSS)["warmfleet:refused_requests_total", "429"] == 2
    [row] = httpx.get(f"{toy.url}/usage", headers={"x-api-key": "cat-secret"}).json()
    assert (row["model"], row["tenant"], row["requests"]) == (MODEL, "cat", 1)
    wait_until(lambda: re.search("tenant=cat .* status=429 code=rate_limit_exceeded", toy.log))


def test_two_servers_on_one_machine_share_no_port(toy, server):
    def ports(running):
        pids = {process.pid for process in running.family()}
        sockets = [each for each in psutil.net_connections() if each.status == "LISTEN"]
        return {each.laddr.port for each in sockets if each.pid in pids}

    assert toy.port in ports(toy) and ports(toy).isdisjoint(ports(server))


def test_no_process_gives_way_to_the_machines_other_work(toy):
    assert set(read_each(toy.family(), psutil.Process.nice).values()) == {psutil.Process().nice()}


def test_a_proxy_that_was_replaced_outlives_the_longest_request(toy):
    [config] = toy.run_folder.glob("*/haproxy.cfg")
    seconds = dict(re.findall(r"(hard-stop-after|http-keep-alive) (\d+)s", config.read_text()))
    assert int(seconds["hard-stop-after"]) > 5000 + int(seconds["http-keep-alive"])


def test_silent_connections_keep_nobody_out(toy):
    resource.setrlimit(resource.RLIMIT_NOFILE, [resource.getrlimit(resource.RLIMIT_NOFILE)[1]] * 2)
    with ExitStack() as stack:
        address = ("127.0.0.1", toy.port)
        silent = [stack.enter_context(socket.create_connection(address)) for _ in range(4100)]
        httpx.get(f"{toy.url}/health").raise_for_status()
        post(toy, BOB, token_ids(0, 40))
        with pytest.raises(BlockingIOError):  # So it was not their end that made room.
            silent[0].recv(1, socket.MSG_DONTWAIT)


def test_redis_is_started_again_and_filled_again_each_time_that_it_dies(toy):
    def holds_keys():
        with suppress(redis.ConnectionError), redis.Redis(unix_socket_path=path) as client:
            return client.dbsize()

    path = str(toy.run_folder / "redis.sock")
    for num_deaths in 1, 2:
        before = toy.stats(BOSS)["totals"]["prompt_tokens"]
        [old] = toy.family(*REDIS)
        old.kill()
        wait_until(lambda old=old: not is_alive(old))
        post(toy, ALICE, token_ids(num_deaths, 40))
        wait_until(holds_keys)
        assert toy.stats(BOSS)["totals"]["prompt_tokens"] == before + 40
        assert toy.log.count("Redis was ended by signal 9 (Killed). Starting it") == num_deaths


def test_fleet_grows_onto_a_gpu_of_its_own_under_load_and_shrinks_after(toy):
    def devices():
        return sorted(worker["device"] for worker in toy.stats(BOSS)["workers"])

    def keep_busy(seed):
        while len(devices()) < 2 and time.monotonic() < deadline_s:
            post(toy, ALICE, token_ids(seed, 20), max_tokens=20)

    deadline_s = time.monotonic() + 120
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(keep_busy, range(8)))
    assert devices() == ["cuda:0", "cuda:1"]
    wait_until(lambda: len(devices()) == 1, 90)


def test_ctrl_c_leaves_nothing_behind(toy):
    family, folder = toy.family(), toy.run_folder
    assert toy.family(*REDIS)
    toy.process.send_signal(signal.SIGINT)
    assert toy.process.wait(60) == 0
    assert list(filter(is_alive, family)) == [] and not folder.exists()
