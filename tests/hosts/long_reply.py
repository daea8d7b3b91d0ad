"""The round of `make chaos` in which one reply outlives a router's death and a redeploy.

Serve reloads HAProxy whenever the set of routers changes. The process that it replaces keeps its
open connections, but by Ray's default for only 120 s.

The reply is sized to take about `ALONE_S` on a quiet cluster. The round's traffic slows it several
times over, and stops once the reply has lasted long enough, so any machine gives a similar round.
"""

import time
from concurrent.futures import ThreadPoolExecutor

from tests.harness import wait_until
from tests.hosts import inside
from tests.hosts.client import completion

ALONE_S = 70
MIN_S = 180
MIN_AFTER_RELOAD_S = 150
PROMPT = "The history of the river towns, from the beginning.\n\nChapter 1\n\n"


def outlive_routers(chaos):
    probe = chaos.send(completion(PROMPT, 100))
    num_tokens = int(100 * ALONE_S / (probe.ended_s - probe.sent_s))
    body = completion(PROMPT, min(num_tokens, chaos.stats()["max_model_len"] // 2))
    # Opting out leaves no answer from which the second could be drafted, and end too soon.
    expected = chaos.send(body | {"cache_prompt": False}).texts
    failovers, proxies = chaos.stats()["totals"]["failovers"], _proxies(chaos)

    with ThreadPoolExecutor(1) as pool:
        future, sent_s = pool.submit(chaos.send, body), time.monotonic()
        chaos.spared = {wait_until(lambda: _busy_router(chaos), what="the reply to start")}
        with chaos.traffic():
            chaos.kill_router()
            wait_until(lambda: _proxies(chaos) - proxies, 120, "HAProxy to reload")
            reloaded_s = time.monotonic()
            chaos.redeploy(lingering=chaos.spared)
            redeployed_s = time.monotonic()
            until_s = max(sent_s + MIN_S, reloaded_s + MIN_AFTER_RELOAD_S)
            time.sleep(max(until_s - redeployed_s, 0))
        reply = future.result()

    assert reply.texts == expected, f"{reply.texts} should read {expected}"
    assert reply.counts["output_tokens"] == body["max_tokens"]
    assert reply.ended_s > max(until_s, redeployed_s), "the reply ended too soon to show anything"
    # The old router and the old HAProxy stayed for this reply, and must not stay for ever.
    wait_until(lambda: not chaos.spared & chaos.ids("routers"), 120, "the old router to leave")
    wait_until(lambda: not proxies & _proxies(chaos), 120, "the old HAProxy to leave")
    chaos.spared = set()
    chaos.wait_until_whole()
    print(
        f"A reply of {body['max_tokens']} tokens took {reply.ended_s - reply.sent_s:.0f} s. "
        f"It ended {reply.ended_s - reloaded_s:.0f} s after HAProxy's reload and "
        f"{reply.ended_s - redeployed_s:.0f} s after the redeploy, with "
        f"{chaos.stats()['totals']['failovers'] - failovers} failovers in the round."
    )


def _busy_router(chaos):
    """The id of the router that answers this scrape, if it has a request."""
    stats = chaos.stats()
    return any(worker["booked"] for worker in stats["workers"]) and stats["router"]


def _proxies(chaos):
    """The HAProxy processes of the host that clients call."""
    on_head = [it for (host, _), it in inside.processes().items() if host == chaos.cluster.head]
    return {process for process in on_head if inside.name(process) == "haproxy"}
