"""Two routers and two workers, with the real model."""

import json
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import psutil

from tests.harness import read_metrics, wait_until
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


def test_interleaved_chats_use_both_workers_and_every_later_turn_hits(fleet):
    chats = run_chats(fleet, num_chats=12, num_turns=3, seed="both")
    assert len({chat[0]["worker"] for chat in chats}) == 2
    assert later_turns_hit(chats)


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
    router = psutil.Process(fleet.stats()["routers"][0]["pid"])
    folder = next(Path(it.path).parent for it in router.open_files() if it.path.endswith(".err"))
    logs = fleet.log.encode() + b"".join(
        it.read_bytes() for it in folder.rglob("*") if it.is_file()
    )
    assert b"Worker w-" in logs and secret_in(first["id"]).encode() not in logs
