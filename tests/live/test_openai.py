"""The `openai` SDK against the whole cluster and the real model."""

import json
import re

import openai
import pytest

from tests.conftest import MODEL
from tests.harness import wait_until
from tests.router.scripted import shared_length

QUESTION = [{"role": "user", "content": "Name three colours, separated by commas."}]


@pytest.fixture(scope="module")
def client(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0, timeout=300)


def chat(client, messages=QUESTION, **fields):
    fields = {"temperature": 0, "max_tokens": 16, **fields}
    return client.chat.completions.create(model=MODEL, messages=messages, **fields)


def test_a_stream_equals_the_whole_answer_and_its_logprobs_spell_it(client):
    whole = chat(client).choices[0].message.content
    fields = {"temperature": 0, "max_tokens": 16, "logprobs": True, "top_logprobs": 2}
    with client.chat.completions.stream(model=MODEL, messages=QUESTION, **fields) as stream:
        stream.until_done()
        choice = stream.current_completion_snapshot.choices[0]
    entries = choice.logprobs.content
    assert whole and choice.message.content == whole
    assert b"".join(bytes(entry.bytes) for entry in entries) == whole.encode()
    assert all(entry.logprob == entry.top_logprobs[0].logprob for entry in entries)


def test_a_stop_string_ends_the_answer_and_the_totals_equal_the_usage(client, server):
    text = chat(client).choices[0].message.content
    stop = text[5:11]
    before = server.stats()["totals"]
    reply = chat(client, stop=stop, n=2, max_tokens=200)
    after = server.stats()["totals"]
    assert [choice.message.content for choice in reply.choices] == [text[: text.index(stop)]] * 2
    assert after["output_tokens"] - before["output_tokens"] == reply.usage.completion_tokens
    assert after["prompt_tokens"] - before["prompt_tokens"] == reply.usage.prompt_tokens


def test_the_next_turn_hits_and_names_the_message_where_it_left_the_cache(client, server):
    salt = {"extra_body": {"cache_salt": "next turn"}}
    first = chat(client, logprobs=True, **salt)
    reply = first.choices[0]
    turns = [*QUESTION, reply.message.to_dict(), {"role": "user", "content": "And a fourth?"}]
    details = chat(client, turns, **salt).usage.prompt_tokens_details
    # A reply's text may tokenize otherwise than it was generated, and its last token has no KV.
    resent = server.post("/tokenize", messages=turns, return_token_strs=True).json()["token_strs"]
    generated = [entry.token for entry in reply.logprobs.content][:-1]
    num_reused = shared_length(generated, resent[first.usage.prompt_tokens :])
    assert first.usage.prompt_tokens_details.cached_tokens == 0
    assert details.cached_tokens == first.usage.prompt_tokens + num_reused
    assert num_reused and details.first_uncached_message == 1


def test_the_headers_name_the_logged_request_and_its_worker(server):
    headers = server.post("/completions", prompt="Hello", max_tokens=1).headers
    (request_id,), (worker,) = headers.get_list("x-request-id"), server.stats()["workers"]
    assert headers["x-warmfleet-worker"] == worker["id"]
    wait_until(lambda: re.search(f"id={request_id} .* worker={worker['id']}", server.log))


def test_a_seed_repeats_and_its_choices_differ(client):
    def texts():
        return [c.message.content for c in chat(client, temperature=1.5, seed=7, n=3).choices]

    first = texts()
    assert texts() == first
    assert len(set(first)) > 1


def test_an_answer_follows_its_schema(client):
    schema = {
        "type": "object",
        "properties": {"colour": {"enum": ["red", "green"]}},
        "required": ["colour"],
        "additionalProperties": False,
    }
    form = {"type": "json_schema", "json_schema": {"name": "colour", "schema": schema}}
    reply = chat(client, response_format=form, max_tokens=64, extra_body={"min_tokens": 40})
    assert json.loads(reply.choices[0].message.content)["colour"] in ("red", "green")


def test_a_prompt_that_fills_the_context_leaves_no_room_to_generate(client):
    limit = client.models.retrieve(MODEL).max_model_len
    with pytest.raises(openai.BadRequestError, match=f"maximum context length is {limit}"):
        client.completions.create(model=MODEL, prompt=[5] * limit)
