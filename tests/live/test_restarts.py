"""`warmfleet serve` on a tiny model, three times over: its proxy, log, keys and bill."""

import json
import os
import resource
import signal
import socket
import string
import time
from contextlib import ExitStack

import httpx
import pytest

from tests.harness import Server, is_alive, wait_until
from tests.tiny import save_character_tokenizer, save_tiny_model

pytestmark = [
    pytest.mark.skipif(not os.environ.get("WARMFLEET_LONG"), reason="set WARMFLEET_LONG=1"),
    pytest.mark.timeout(900),
]

KEY, BOSS = {"x-api-key": "secret"}, {"x-api-key": "boss"}
CHAT = {"messages": [{"role": "user", "content": "hello"}], "max_tokens": 4}
NUM_SILENT = 6000


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    save_tiny_model(folder / "model", vocab_size=26, max_position_embeddings=32768)
    save_character_tokenizer(folder / "model", string.ascii_lowercase)
    (folder / "keys").write_text("secret tenant=acme")
    return {
        **{"model": folder / "model", "device": "cpu", "threads": 1, "cache_tokens": 32768},
        **{"chat_template": "{{ messages[0].content }}", "log_format": "json"},
        "api_key": "boss role=operator",
        "draft_tokens": 0,  # A looping answer must still be running when the server stops.
        **{"api_key_file": folder / "keys", "ledger_dir": folder / "ledger"},
    }


def bill(server, name):
    rows = httpx.get(f"{server.url}/usage", headers=KEY, timeout=30).raise_for_status().json()
    return sum(row[name] for row in rows)


def check_silent_connections(server):
    resource.setrlimit(resource.RLIMIT_NOFILE, [resource.getrlimit(resource.RLIMIT_NOFILE)[1]] * 2)
    with ExitStack() as stack:
        address, opened_s = ("127.0.0.1", server.port), time.monotonic()
        silent = [stack.enter_context(socket.create_connection(address)) for _ in range(NUM_SILENT)]
        for connection in silent[::2]:
            connection.sendall(b"GET /health HTTP/1.1\r\nHo")
        asked_s = time.monotonic()
        health = httpx.get(f"{server.url}/health").raise_for_status()
        chat = server.post("/v1/chat/completions", KEY, **CHAT).raise_for_status()
        silent[0].setblocking(False)
        with pytest.raises(BlockingIOError):  # So it was not their end that made room.
            silent[0].recv(1)
        [proxy] = server.family("haproxy")
        memory_mib = proxy.memory_info().rss >> 20
        for connection in silent:
            connection.settimeout(60)
            assert connection.recv(100).startswith(b"HTTP/1.1 408")
        print(
            f"Beside {NUM_SILENT} silent connections, opened in {asked_s - opened_s:.1f} s: "
            f"/health took {health.elapsed}, a chat {chat.elapsed}, and HAProxy {memory_mib} MiB. "
            f"All were closed {time.monotonic() - asked_s:.1f} s after the last was opened."
        )


def stop_in_mid_stream(server, number):
    """Return how many tokens the stream had brought when it was cut."""
    body = {"prompt": "abc", "max_tokens": 32000, "ignore_eos": True, "stream": True}
    family, num_tokens, sent_s = server.family(), 0, None
    with (
        pytest.raises(httpx.TransportError),
        httpx.stream("POST", f"{server.url}/v1/completions", json=body, headers=KEY) as reply,
    ):
        for line in filter(None, reply.iter_lines()):
            num_tokens += len(json.loads(line.removeprefix("data: "))["choices"][0]["text"])
            if num_tokens > 50 and not sent_s:
                server.process.send_signal(number)
                sent_s = time.monotonic()
    wait_until(lambda: not any(map(is_alive, family)))
    print(f"{number.name}: everything had ended after {time.monotonic() - sent_s:.1f} s.")
    return num_tokens


def read_log(server):
    """All but the greeting, which goes to stdout, must be JSON."""
    lines = [line for line in server.log.splitlines() if line and server.url not in line]
    return list(map(json.loads, lines))


def test_the_bill_outlives_ctrl_c_and_a_kill(settings):
    odd_ids = [":info_message:", "__ray_tqdm_magic_token__"]
    with Server(**settings) as server:
        for odd in odd_ids:
            server.post("/v1/chat/completions", KEY | {"x-request-id": odd}, **CHAT)
        check_silent_connections(server)
        settings["api_key_file"].write_text("secret tenant=acme\nlater tenant=zeta")
        wait_until(lambda: server.post("/tokenize", {"x-api-key": "later"}, prompt="a").is_success)
        least = bill(server, "output_tokens") + stop_in_mid_stream(server, signal.SIGINT)
        assert server.process.wait(30) == 0
        lines = read_log(server)
        assert all(sum(odd in line.values() for line in lines) == 1 for odd in odd_ids)
        assert sum("/v1/completions" in line.values() for line in lines) == 1
    with Server(**settings) as server:
        assert bill(server, "requests") == 4 and bill(server, "output_tokens") >= least
        least = bill(server, "output_tokens") + stop_in_mid_stream(server, signal.SIGKILL)
        assert [it["message"] for it in read_log(server) if it["level"] != "info"] == []
    with Server(**settings) as server:
        assert bill(server, "requests") == 5 and bill(server, "output_tokens") >= least
        os.kill(server.stats(BOSS)["workers"][0]["pid"], signal.SIGKILL)
        wait_until(lambda: "Ray: A worker died" in server.log and read_log(server))
