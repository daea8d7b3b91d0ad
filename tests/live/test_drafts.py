"""Drafts through HTTP, with the real model: a second answer is drafted from the first."""

import json

import httpx

from tests.live.traffic import complete

PROMPT = "Once upon a time, in a village by the sea,"
SEEDED = {"temperature": 1, "seed": 3, "max_tokens": 60, "ignore_eos": True, "logprobs": 1}
ACCEPTED = "vllm:spec_decode_num_accepted_tokens_total"


def test_a_drafted_answer_is_the_same_and_is_counted_by_its_own_tokens(server):
    first = complete(server, PROMPT, cache_salt="drafts", **SEEDED)
    before = server.metrics()
    second = complete(server, PROMPT, cache_salt="drafts", **SEEDED)
    after = server.metrics()
    grown = {name: value - before.get(name, 0) for name, value in after.items()}
    assert second["choices"] == first["choices"]
    assert second["usage"]["completion_tokens"] == grown["vllm:generation_tokens_total"] == 60
    assert 20 < grown[ACCEPTED] <= grown["vllm:spec_decode_num_draft_tokens_total"]
    by_position = [n for name, n in grown.items() if "accepted_tokens_per_pos" in name[0]]
    assert sum(by_position) == grown[ACCEPTED] and by_position == sorted(by_position, reverse=True)
    assert by_position[0] <= grown["vllm:spec_decode_num_drafts_total"] < 60
    assert server.stats()["totals"]["accepted_tokens"] == after[ACCEPTED]


def test_a_stop_string_within_a_draft_ends_the_text_and_its_usage_there(server):
    text = complete(server, PROMPT, cache_salt="stops", **SEEDED)["choices"][0]["text"]
    fields = SEEDED | {"stop": [text[len(text) // 2 :][:9]], "prompt": PROMPT}
    plain = complete(server, cache_prompt=False, **fields)
    options = {"stream": True, "stream_options": {"include_usage": True}, "cache_salt": "stops"}
    before = server.metrics()[ACCEPTED]
    reply = httpx.post(f"{server.url}/v1/completions", json=fields | options, timeout=300)
    *chunks, last = [json.loads(it[6:]) for it in reply.iter_lines() if it.startswith("data: {")]
    assert server.metrics()[ACCEPTED] > before
    assert "".join(it["choices"][0]["text"] for it in chunks) == plain["choices"][0]["text"]
    assert last["usage"]["completion_tokens"] == plain["usage"]["completion_tokens"] < 60
