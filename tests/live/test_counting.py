"""One worker's counts, through HTTP with the real model."""

import re
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.harness import wait_until
from tests.live.traffic import ask, cached, complete, complete_at_once, sources, token_ids, words

EIGHT = [[*token_ids("head", 736), 50 + i, *token_ids(i, 23)] for i in range(8)]


class Rate:
    """The hit rate since the cache was emptied."""

    def __init__(self, server):
        server.post("/reset_prefix_cache").raise_for_status()
        self._server, self._before = server, server.metrics()

    def counts(self):
        now = self._server.metrics()
        names = ("vllm:prefix_cache_hits_total", "vllm:prefix_cache_queries_total")
        return [now[name] - self._before[name] for name in names]

    def percent(self):
        hits, queries = self.counts()
        return round(100 * hits / queries, 1)


def test_eight_like_prompts_one_by_one(server):
    rate, series = Rate(server), []
    for prompt in EIGHT:
        complete(server, prompt)
        series.append(rate.percent())
    assert series == [0.0, 48.4, 64.6, 72.6, 77.5, 80.7, 83.0, 84.7]


def test_waiting_request_is_not_counted_until_it_is_admitted(server):
    rate, while_waiting = Rate(server), set()
    with ThreadPoolExecutor(1) as pool:
        bodies = pool.submit(complete_at_once, server, EIGHT, max_tokens=64, ignore_eos=True)
        wait_until(lambda: rate.counts()[1] >= 7 * 760, 120)
        while (counts := rate.counts())[1] < 8 * 760:
            while_waiting.add(round(100 * counts[0] / counts[1], 1))
    assert (while_waiting, rate.percent()) == ({83.0}, 84.7)
    assert sorted(map(cached, bodies.result())) == [0] + [736] * 7


def test_eight_identical_prompts_are_computed_once(server):
    rate = Rate(server)
    complete_at_once(server, [EIGHT[0]] * 8)
    hits, queries = rate.counts()
    assert queries == 8 * 760 and 7 * 752 <= hits <= 7 * 759


@pytest.mark.parametrize(
    ("system_words", "own_words", "tier"),
    [(0, 200, "device"), (300, 200, "device"), (0, 1000, "host")],
)
def test_conversations_do_not_erase_each_other(server, system_words, own_words, tier):
    server.post("/reset_prefix_cache").raise_for_status()
    system = [{"role": "system", "content": words("system", system_words)}] if system_words else []
    text = words("text", own_words)
    contents = [
        f"conversation 1\n{text}",
        f"conversation 2\n{text}",
        f"conversation 1\n{text}\ntest",
    ]
    chats = [[*system, {"role": "user", "content": content}] for content in contents]
    *_, third = [ask(server, "/chat/completions", messages=chat) for chat in chats]
    before, after = (server.post("/tokenize", messages=chats[i]).json()["tokens"] for i in (0, 2))
    shared = next(
        i for i, pair in enumerate(zip(before, after, strict=False)) if len(set(pair)) > 1
    )
    assert cached(third) == shared > own_words
    assert (sources(third)["host"] > 0) == (tier == "host")


def test_prompt_is_scored_from_the_cache(server):
    prompt = token_ids("scored", 100)
    first, second = (complete(server, prompt, echo=True, logprobs=1) for _ in range(2))
    cold, warm = (body["choices"][0]["logprobs"]["token_logprobs"] for body in (first, second))
    assert len(cold) == 101 and cold[0] is warm[0] is None
    assert warm[1:] == pytest.approx(cold[1:], abs=1e-4)
    assert (cached(first), cached(second)) == (0, 99)


def test_four_choices_count_their_prompt_once(server):
    rate = Rate(server)
    body = complete(server, token_ids("n", 90), n=4, max_tokens=3, ignore_eos=True, temperature=1)
    assert (body["usage"]["prompt_tokens"], body["usage"]["completion_tokens"]) == (90, 12)
    assert rate.counts() == [0, 90]


@pytest.mark.parametrize(
    "path", ["/v1/completions", "/v1/chat/completions", "/v1/responses", "/v1/messages"]
)
def test_salts_keep_caches_apart_on_every_route(server, path):
    messages = [{"role": "user", "content": words(path, 30)}]
    fields = {
        "/v1/completions": {"prompt": words(path, 30), "max_tokens": 1},
        "/v1/responses": {"input": messages, "max_output_tokens": 1},
    }.get(path, {"messages": messages, "max_tokens": 1})
    rate, seen = Rate(server), []
    for salt in ("a", "a", "b", None):
        server.post(path, cache_salt=salt, **fields).raise_for_status()
        seen.append(rate.counts())
    length = seen[0][1]
    assert [hits for hits, _ in seen] == [0, length - 1, length - 1, length - 1]


def test_preemption_adds_no_hit_and_changes_no_text(server):
    prompts = [[200 + i, *token_ids(f"pressed {i}", 90)] for i in range(7)]
    # Greedy answers would loop, and drafts would finish some before the others have grown.
    fields = {"max_tokens": 200, "ignore_eos": True, "temperature": 2, "seed": 1}
    alone = complete(server, prompts[-1], cache_prompt=False, **fields)
    rate, before = Rate(server), server.stats()["totals"]["preemptions"]
    bodies = complete_at_once(server, prompts, **fields)
    assert server.stats()["totals"]["preemptions"] > before
    assert rate.counts() == [0, 7 * 91] and set(map(cached, bodies)) == {0}
    assert bodies[-1]["choices"] == alone["choices"]


def test_prompt_that_can_never_fit_is_refused_with_the_limit(server):
    response = server.post("/v1/completions", prompt=token_ids(0, 2000), max_tokens=1)
    assert response.status_code == 400 and "maximum context length is 1536" in response.text


def test_log_has_a_line_for_each_request_and_no_prompt_text(server):
    server.post("/v1/completions", {"x-request-id": "find-me"}, prompt="xylophone", max_tokens=1)
    wait_until(lambda: re.search("id=find-me .* status=200 .* worker=w-", server.log))
    wait_until(lambda: "hit rate" in server.log)
    assert "xylophone" not in server.log + httpx.get(f"{server.url}/metrics").text
