"""The rounds of `make chaos` in which a worker fails while another is pulling KV from it.

Prompts that branch from one long prefix soon make it common, and then a router sends the next to a
worker that must pull it. The hosts' links are slowed so that this takes seconds. The fault strikes
once the kernel's count for one connection shows that a part of the prefix has crossed. The reply's
own `sources` must then confirm it: some of the prefix came from the peer, and the rest did not.
"""

import re
import secrets
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial

import psutil
import pytest

from tests.harness import wait_until
from tests.hosts import inside
from tests.hosts.client import completion
from tests.live.traffic import token_ids

PREFIX = token_ids("pulled", 1024)
PREFIX_BYTES = 47_000_000  # Its KV, for SmolLM2-135M in float32.
LINK_RATE = "120mbit"
STRIKE_BYTES = 8_000_000  # A pull's first chunk is 6 MB, so by now the puller has stored that.
MAX_BRANCHES = 20
TIMEOUT_S = 300


def kill_holder(chaos):
    def strike(holder, process, *_):
        process.kill()
        wait_until(lambda: holder["id"] not in chaos.ids("workers"), 60)

    _break_a_pull(chaos, strike)


def freeze_holder(chaos):
    def strike(_, process, future, __):
        process.suspend()
        future.result()
        with suppress(psutil.NoSuchProcess):  # Serve replaces a worker that stays frozen for long.
            process.resume()

    _break_a_pull(chaos, strike)


def cut_holder_off(chaos):
    """No other host hears the holder for 8 s. A patient pull outlasts that.

    Its host stays up, since the reply's router may be there, and would then give up the puller.
    """

    def strike(holder, _, __, port):
        def change(verb):
            rule = ["ip", "rule", verb, "ipproto", "tcp", "sport", port, "blackhole"]
            subprocess.run([*inside.in_network(holder["node"]), *rule], check=True)

        change("add")
        time.sleep(8)
        change("del")

    _break_a_pull(chaos, strike, may_resume=True)


def _break_a_pull(chaos, strike, may_resume=False):
    """Try until one reply proves its case. Every reply that met a fault is checked."""
    hosts = set(inside.hosts()) - {chaos.cluster.head}  # Clients need the head.
    deadline_s = time.monotonic() + TIMEOUT_S
    while True:
        assert time.monotonic() < deadline_s, "no fault met a pull in flight"
        with _slow_links(hosts):
            reply, num_bytes = _branch_until_struck(chaos, hosts, strike)
        if not reply:
            continue
        chaos.wait_until_whole()
        cold = chaos.send(reply.body | {"cache_salt": secrets.token_hex()})
        assert cold.counts["cached_tokens"] == 0
        assert reply.texts == cold.texts, f"{reply.texts} should read {cold.texts}"
        assert len(cold.logprobs) == 16 and reply.logprobs == pytest.approx(cold.logprobs, abs=1e-3)
        pulled = reply.sources["peer"]
        print(
            f"Struck {num_bytes / 1e6:.0f} MB into a pull: {pulled} of {len(PREFIX)} tokens came, "
            f"and the reply took {reply.ended_s - reply.sent_s:.1f} s, against "
            f"{cold.ended_s - cold.sent_s:.1f} s with nothing cached.",
            flush=True,
        )
        was_early = num_bytes < PREFIX_BYTES / 2
        if pulled and (reply.counts["cached_tokens"] < len(PREFIX) or (may_resume and was_early)):
            return


def _branch_until_struck(chaos, hosts, strike):
    """Return the reply that met the fault and the bytes that had crossed, or None and 0."""
    salt, served = secrets.token_hex(), set()  # With a new salt, no worker holds the prefix.
    workers, processes = chaos.stats()["workers"], inside.processes()
    holders = {processes[it["node"], it["pid"]]: it for it in workers if it["node"] in hosts}
    watch = partial(_connections, [inside.in_network(host) for host in hosts])
    known = watch()
    with ThreadPoolExecutor(1) as pool:
        for branch in range(MAX_BRANCHES):
            prompt = PREFIX + token_ids(branch, 20)
            future = pool.submit(chaos.send, completion(prompt, 16, cache_salt=salt, logprobs=0))
            while not future.done():
                for ends, (pid, num_bytes) in watch().items():
                    if ends not in known and num_bytes >= STRIKE_BYTES:
                        strike(holders[process := psutil.Process(pid)], process, future, ends[1])
                        return future.result(), num_bytes
                time.sleep(0.03)
            served.add(future.result().worker)
            if len(served) == len(workers):  # All have the prefix, so nothing is left to pull.
                break
    return None, 0


def _connections(networks):
    """{ends: (pid, bytes that the other end has acknowledged)} for connections between hosts."""
    found = {}
    for network in networks:
        table = subprocess.check_output(
            [*network, "ss", "-tinpHO", "state", "established"], text=True
        )
        rows = re.findall(r"(\S+):(\d+) +(\S+):(\d+) .*?pid=(\d+).* bytes_acked:(\d+)", table)
        found |= {row[:4]: (int(row[4]), int(row[5])) for row in rows if row[0] != row[2]}
    return found


@contextmanager
def _slow_links(hosts):
    """Limit what these hosts send. The queue is short, so that heartbeats do not wait in it."""

    def change(verb, *how):
        for host in hosts:
            command = ["tc", "qdisc", verb, "dev", "eth0", "root", *how]
            subprocess.run([*inside.in_network(host), *command], check=True)

    change("add", "tbf", "rate", LINK_RATE, "burst", "256kb", "latency", "50ms")
    try:
        yield
    finally:
        change("del")
