"""No caller takes a router's threads, memory or event loop from another."""

import asyncio
import gc
import json
import threading
import weakref
from collections import Counter
from contextlib import suppress
from functools import partial
from itertools import pairwise

import pytest

from tests.router.direct import Client, until
from tests.router.scripted import score_of
from warmfleet.router.api import answering, events, http, prompt_run
from warmfleet.router.api.app import App
from warmfleet.router.api.commons import Commons
from warmfleet.router.api.memory import MemoryBudget
from warmfleet.router.api.tenants import Caller, Keyring
from warmfleet.router.api.wire import PART_BYTES
from warmfleet.router.backend import Refusal
from warmfleet.router.text import encoder, grammar_trial
from warmfleet.router.threads import (
    NUM_SPARES,
    FairThreads,
    ThreadTask,
    ThreadTurns,
    stop_if_abandoned,
)

KEYS = Keyring.parse("a tenant=heavy, b tenant=light")
CHAT, COMPLETE = "/v1/chat/completions", "/v1/completions"
MIB = 2**20


def chat(text, **fields):
    return {"messages": [{"role": "user", "content": text}], "max_tokens": 2, **fields}


@pytest.fixture
def new_app(backend, smol):
    """Each application must end with all its memory free."""
    apps = []

    def new_app(max_bytes=64 * MIB, fairness=True):
        apps.append(App(backend, smol, KEYS, commons=Commons(fairness, None, max_bytes)))
        return apps[-1]

    yield new_app
    assert not any(app.commons.memory.num_bytes for app in apps)


@pytest.mark.parametrize("num_shared", [1, 4])
def test_busy_tenants_get_thread_time_by_weight_and_a_newcomer_starts_at_once(num_shared):
    turns, used_s, running, now_s = ThreadTurns(num_shared, NUM_SPARES), Counter(), [], 0.0
    task_s = {"three": 0.02, "one": 0.11}
    for number in range(4000):
        turns.add("three", 3, ThreadTask((0, number), None, None))
        turns.add("one", 1, ThreadTask((0, number), None, None))
    for _ in range(3000):
        while started := turns.start():
            running.append((now_s + task_s[started[0]], started[0]))
        turns.add("light", 1, ThreadTask((0, 0), None, None))
        assert turns.start()[0] == "light"
        turns.finish("light", 0.0)
        running.remove(first := min(running))
        now_s, tenant = first
        turns.finish(tenant, task_s[tenant])
        used_s[tenant] += task_s[tenant]
    assert used_s["three"] / used_s["one"] == pytest.approx(3, rel=0.05)


@pytest.mark.parametrize("fairness", [True, False])
async def test_only_without_fairness_does_a_light_tenant_queue_behind_a_heavy_one(fairness):
    threads, release, begun = FairThreads("test", 1, fairness), threading.Event(), []

    def block():
        begun.append("heavy")
        release.wait(30)

    heavy = asyncio.gather(*(threads.run("heavy", 1, 0, block) for _ in range(20)))
    await until(lambda: len(begun) == (1 if fairness else 1 + NUM_SPARES))
    light = asyncio.create_task(threads.run("light", 1, 1, lambda: begun.append("light")))
    await (light if fairness else asyncio.sleep(0))
    release.set()
    await asyncio.gather(heavy, light)
    assert begun.index("light") == 1 if fairness else begun.index("light") > 16


LONG = "word " * 30_000


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (CHAT, chat(LONG)),
        ("/tokenize", {"prompt": LONG}),
        ("/v1/messages/count_tokens", chat(LONG)),
        ("/v1/responses/input_tokens", {"input": LONG}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_long_work_holds_up_no_short_chat_and_stops_when_its_caller_leaves(
    new_app, monkeypatch, path, body
):
    app, encode, begun, stopped = new_app(), encoder.Encoder.encode, [], []

    def encode_for_ever(self, text, *rest):
        if len(text) < len(LONG) // 2:
            return encode(self, text, *rest)
        begun.append(text)
        try:
            while not threading.Event().wait(0.001):
                stop_if_abandoned()
        finally:
            stopped.append(text)

    monkeypatch.setattr(encoder.Encoder, "encode", encode_for_ever)
    heavy = [Client(app, path, body) for _ in range(12)]
    await until(lambda: begun)
    for key in "ab":
        assert (await Client(app, CHAT, chat("word " * 900), key)).status == 200
    for client in reversed(heavy):
        client.leave()
    assert {(await client).status for client in heavy} == {499}
    await until(lambda: len(stopped) == len(begun))
    assert len(begun) <= 4  # The rest were dropped from the queue.


async def test_a_tenants_many_grammars_do_not_hold_up_anothers(new_app, monkeypatch):
    app, release, heard = new_app(), threading.Event(), []

    def hear(self, grammar):
        heard.append(grammar)
        assert "heavy" not in grammar or release.wait(30)
        return ""

    monkeypatch.setattr(grammar_trial.GrammarTrial, "_hear", hear)
    heavy = [Client(app, CHAT, chat("Hi", guided_regex=f"heavy{it}")) for it in range(100)]
    await until(lambda: heard)
    assert (await Client(app, CHAT, chat("Hi", guided_regex="light"), "b")).status == 200
    for client in heavy:
        client.leave()
    await asyncio.gather(*(client.task for client in heavy))
    release.set()
    assert len(heard) <= 5


def test_memory_is_shared_by_weight_and_the_newest_request_is_the_one_to_go():
    budget, lost, held = MemoryBudget(100), [], Counter()

    def ask(name, weight):
        held[name] += 1
        number = held[name]
        lease = budget.lease(Caller(name, "user", "", weight=weight), lambda _: lost.append(number))
        lease.add(1)

    for _ in range(100):
        ask("one", 1)
    with pytest.raises(Refusal, match="their share"):
        for _ in range(100):
            ask("three", 3)
    assert (lost, budget.num_bytes) == (list(range(100, 25, -1)), 100)


@pytest.mark.parametrize("fairness", [True, False])
async def test_unfinished_bodies_are_bounded_and_give_way_to_another_tenant(new_app, fairness):
    app = new_app(15 * MIB, fairness)
    heavy = [Client(app, CHAT, b" " * MIB, ends=False) for _ in range(60)]  # And 1 MiB read ahead
    await heavy[-1]
    assert [client.status for client in heavy] == [None] * 7 + [429] * 53
    assert heavy[-1].headers["retry-after"] == "1"
    assert heavy[-1].json()["error"]["code"] == "router_memory_full"
    light = await Client(app, CHAT, chat("Hi", unknown="a" * MIB), "b")
    assert (light.status, heavy[6].status) == ((200, 429) if fairness else (429, None))
    for client in heavy:
        client.leave()
        await client


async def test_one_upload_is_read_as_fast_as_all_of_another_tenants_together(new_app):
    app, body = new_app(), json.dumps(chat("Hi")).encode()
    clients = [Client(app, CHAT, b"", key, ends=False) for key in "a" * 20 + "b"]
    for client in clients:
        client.upload([b" " * 2**17] * 10 + [body])
    while clients[-1].num_unread:
        await asyncio.sleep(0)
    assert sum(client.num_unread for client in clients) > 20 * 5
    assert {(await client).status for client in clients} == {200}


@pytest.mark.parametrize("path", [CHAT, "/v1/messages", "/v1/responses"])
async def test_a_long_chat_in_flight_holds_its_tokens_and_not_its_text(new_app, backend, path):
    app, backend.delay_s, backend.max_model_len = new_app(), 600, 2**17
    turns = [{"role": it, "content": " information" * 500} for it in ["user", "assistant"] * 20]
    client = Client(app, path, {"input" if "responses" in path else "messages": turns})
    await until(lambda: backend.streams)
    assert 7 < app.commons.memory.num_bytes / len(backend.jobs[0].tokens) < 10
    client.leave()
    await client


@pytest.mark.parametrize("ending", ["served", "refused", "left", "cancelled"])
async def test_an_ended_request_is_freed_without_the_garbage_collector(
    new_app, backend, monkeypatch, ending
):
    made = []

    def note(make, *arguments):
        made.append(weakref.ref(it := make(*arguments)))
        return it

    monkeypatch.setattr(http, "parse_body", partial(note, http.parse_body))
    monkeypatch.setattr("warmfleet.router.api.app.Call", partial(note, http.Call))
    backend.delay_s = 600 if ending in ("left", "cancelled") else 0
    gc.disable()
    try:
        num_words = 9000 if ending == "refused" else 3000
        client = Client(new_app(), CHAT, chat("word " * num_words, stream=True))
        await until(lambda: backend.streams or client.status)
        client.task.cancel() if ending == "cancelled" else client.leave()
        await asyncio.wait([client.task])
        with suppress(asyncio.CancelledError):
            client.task.result()  # A task keeps its cancellation's frames until it is asked.
        await until(lambda: [ref() for ref in made] == [None, None])
    finally:
        gc.enable()


async def test_collected_logprobs_are_compact_and_an_answer_that_cannot_fit_is_refused(
    new_app, backend
):
    body, backend.tokens_per_read = chat("Hi", logprobs=True, top_logprobs=20, max_tokens=1200), 50
    backend.say([1000 + index for index in range(1200)])
    client = await Client(new_app(2 * MIB), CHAT, body)
    content = client.json()["choices"][0]["logprobs"]["content"]
    assert [it["logprob"] for it in content] == [score_of(t, 0).logprob for t in range(1000, 2200)]
    assert (
        "".join(it["token"] for it in content) == client.json()["choices"][0]["message"]["content"]
    )
    assert max(map(len, client.parts)) <= PART_BYTES
    client = await Client(new_app(2 * MIB), CHAT, body | {"n": 8})
    assert client.status == 413
    assert backend.streams[-1].outputs[0]  # It was stopped early.


async def test_an_echo_is_held_once_for_all_choices_and_worded_as_the_reader_goes(
    new_app, backend, monkeypatch
):
    threads, unpack = [], events.PackedLogprobs.unpack

    def note_thread(self):
        if self.num_tokens > 1:  # The echo's, and not a choice's own token
            threads.append(threading.current_thread())
        return unpack(self)

    monkeypatch.setattr(events.PackedLogprobs, "unpack", note_thread)
    body = {"prompt": [[1000] * 4096] * 8, "n": 128, "echo": True, "logprobs": 0, "max_tokens": 1}
    client = Client(new_app(12 * MIB), COMPLETE, body, reads=False)
    await until(lambda: client.status)
    assert client.status == 200
    assert 0 < len(threads) < 32
    assert threading.current_thread() not in threads
    client.reading.set()
    await until(lambda: len(client.parts) > 20)  # Several choices of the first prompt
    assert sum(part.count(b'"index":') for part in client.parts) > 2
    assert len(threads) <= 2 * 32
    client.leave()
    await client


async def test_a_long_echo_is_the_same_whole_and_streamed(new_app):
    app, tokens = new_app(), list(range(1000, 2200))
    body = {"prompt": tokens, "n": 2, "echo": True, "logprobs": 1, "max_tokens": 2}
    whole = (await Client(app, COMPLETE, body)).json()["choices"]
    lines = (await Client(app, COMPLETE, body | {"stream": True})).text.split("\n\n")[:-2]
    chunks = [json.loads(line[6:])["choices"][0] for line in lines]
    expected = [None, *(score_of(token, 0).logprob for token in tokens[1:])]
    for choice in whole:
        own = [chunk for chunk in chunks if chunk["index"] == choice["index"]]
        assert choice["logprobs"]["token_logprobs"][:-2] == expected
        assert "".join(chunk["text"] for chunk in own) == choice["text"]
        for name, column in choice["logprobs"].items():
            assert [value for chunk in own for value in chunk["logprobs"][name]] == column


async def test_what_piles_up_behind_slow_readers_is_charged(new_app, backend, monkeypatch):
    monkeypatch.setattr(answering, "TEND_S", 0.005)
    backend.say("word " * 2000)
    app, body = new_app(8 * MIB), chat("Hi", stream=True, logprobs=True, top_logprobs=20)
    clients = [Client(app, CHAT, body | {"max_tokens": 2000}, reads=False) for _ in range(4)]
    await until(lambda: sum(stream.num_closes for stream in backend.streams) == 2)
    assert [stream.num_closes for stream in backend.streams] == [0, 0, 1, 1]
    for client in clients[:2]:
        client.leave()
    for client in clients:
        client.reading.set()
        await client
    assert "router_memory_full" in clients[-1].text


async def test_many_prompts_and_a_long_backlog_let_the_event_loop_turn(new_app, backend):
    backend.say("word " * 500)
    backend.tokens_per_read, seen = 500, []
    for body in ({"prompt": [[5]] * 256, "max_tokens": 1}, {"prompt": [5], "max_tokens": 500}):
        client = Client(new_app(), COMPLETE, body)
        while not client.task.done():
            seen.append((len(backend.streams), sum(it.num_counted for it in backend.streams)))
            await asyncio.sleep(0)
    steps = [(b[0] - a[0], b[1] - a[1]) for a, b in pairwise(seen)]
    assert tuple(map(max, zip(*steps, strict=True))) == (1, prompt_run.OUTPUTS_AT_ONCE)
