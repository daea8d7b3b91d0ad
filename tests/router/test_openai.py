from importlib import metadata

import openai
import pytest

from tests.router.scripted import Scripted, score_of, serve
from warmfleet.router.backend import Refusal
from warmfleet.router.text.model import ServedModel

HELLO = [{"role": "user", "content": "Hello"}]


def chat(client, messages=HELLO, **extra):
    return client.chat.completions.create(model="org/smol", messages=messages, extra_body=extra)


def complete(client, prompt, **extra):
    return client.completions.create(model="org/smol", prompt=prompt, extra_body=extra)


def test_a_chat_is_answered_with_usage_and_headers(client, backend, smol):
    raw = client.chat.completions.with_raw_response.create(model="org/smol", messages=HELLO)
    reply, (stream,) = raw.parse(), backend.streams
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == (
        "Hello there.",
        "stop",
    )
    assert smol.tokenizer.decode(stream.job.tokens).endswith("<|im_start|>assistant\n")
    assert reply.usage.prompt_tokens == len(stream.job.tokens)
    assert reply.usage.completion_tokens == stream.num_counted == 4
    assert sum(reply.usage.prompt_tokens_details.sources.values()) == reply.usage.prompt_tokens
    assert raw.headers["x-warmfleet-worker"] == "scripted"


@pytest.mark.parametrize("path", ["/chat/completions", "/v1/chat/completions/"])
def test_the_prefix_and_the_model_are_optional(http, path):
    assert http.post(path, json={"messages": HELLO}).json()["model"] == "org/smol"


def test_an_unknown_model_is_not_found(client):
    with pytest.raises(openai.NotFoundError, match="org/smol"):
        client.chat.completions.create(model="gpt-4", messages=HELLO)
    with pytest.raises(openai.NotFoundError):
        client.models.retrieve("gpt-4")
    assert list(client.models.list()) == [client.models.retrieve("org/smol")]


def test_null_unknown_and_harmless_fields_change_nothing(client, backend):
    chat(client, seed=1)
    parts = [{"role": "user", "name": None, "content": [{"type": "text", "text": "Hello"}]}]
    nulls = dict.fromkeys(["stop", "n", "tools", "suffix", "stream_options", "logit_bias"])
    chat(client, parts, seed=1, prompt_cache_key="k", novel=[1], length_penalty=1.0, **nulls)
    first, second = backend.jobs
    assert (first.tokens, first.sampling, first.n) == (second.tokens, second.sampling, second.n)


def test_defaults_fill_the_context_and_draw_a_seed(client, backend):
    chat(client), chat(client)
    first, second = backend.jobs
    assert first.sampling.max_tokens == backend.max_model_len - len(first.tokens)
    assert (first.sampling.temperature, first.sampling.stop_token_ids) == (1.0, (2,))
    assert first.sampling.seed != second.sampling.seed


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"max_completion_tokens": 3, "max_tokens": 9}, {"max_tokens": 3}),
        ({"temperature": 0.5, "top_p": 0.9, "top_k": 7}, {"top_p": 0.9, "top_k": 7}),
        ({"temperature": 1e-30}, {"temperature": 0}),
        ({"top_p": 0}, {"temperature": 0, "top_p": 1}),
        ({"top_k": -1}, {"top_k": 0}),
        ({"top_k": 2**63}, {"top_k": 0}),
        ({"seed": 2**64 - 1}, {"seed": 2**63 - 1}),
        ({"seed": -5}, {"seed": 2**63 - 5}),
        ({"min_p": 0.1, "min_tokens": 2}, {"min_p": 0.1, "min_tokens": 2}),
        ({"presence_penalty": 1}, {"presence_penalty": 1, "frequency_penalty": 0}),
        ({"repetition_penalty": 1.2}, {"repetition_penalty": 1.2}),
        ({"logit_bias": {"5": -100}}, {"logit_bias": ((5, -100),)}),
        ({"stop_token_ids": [9]}, {"stop_token_ids": (2, 9)}),
        ({"ignore_eos": True, "max_tokens": 9}, {"stop_token_ids": ()}),
        ({"ignore_eos": True, "guided_choice": ["a"]}, {"stop_token_ids": (2,)}),
    ],
)
def test_sampling_fields_reach_the_worker(client, backend, fields, expected):
    chat(client, **fields)
    assert expected.items() <= backend.jobs[0].sampling._asdict().items()


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"priority": -3, "timeout": 2.5}, {"priority": -3, "timeout_s": 2.5}),
        ({"cache_salt": "s", "cache_prompt": False}, {"cache_salt": "s", "cache_prompt": False}),
        ({"prompt_cache_options": {"ttl": "30m"}}, {"retain_s": 1800, "retain_tokens": None}),
        ({"prompt_cache_options": {"ttl": "999h"}}, {"retain_s": 86400}),
        ({"prompt_cache_retention": "24h"}, {"retain_s": 86400}),
        ({"prompt_cache_retention": "in_memory"}, {"retain_s": 0}),
    ],
)
def test_scheduling_and_cache_fields_reach_the_job(client, backend, fields, expected):
    chat(client, **fields)
    assert expected.items() <= vars(backend.jobs[0]).items()


def test_a_breakpoint_retains_the_prompt_through_its_message(client, backend, smol):
    part = {"type": "text", "text": "Be brief.", "prompt_cache_breakpoint": {"mode": "explicit"}}
    chat(client, [{"role": "developer", "content": [part]}, *HELLO])
    (job,) = backend.jobs
    assert smol.tokenizer.decode(job.tokens[: job.retain_tokens]) == "<|im_start|>system\nBe brief."
    assert job.retain_s == 1800


@pytest.mark.parametrize(
    "fields",
    [
        {"response_format": {"type": "json_object"}},
        {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "null"}}}},
        {"structured_outputs": {"regex": "a+", "choice": None}},
        {"guided_json": '{"type": "integer"}'},
    ],
)
def test_an_output_format_becomes_a_grammar(client, backend, fields):
    chat(client, **fields), complete(client, "Hello", **fields), chat(client)
    assert [job.sampling.grammar is None for job in backend.jobs] == [False, False, True]


def test_a_response_says_in_which_message_the_prompt_left_the_cache(client, backend):
    def left_at(system, *turns):
        roles = ["user", "assistant"] * len(turns)
        messages = [{"role": r, "content": text} for r, text in zip(roles, turns, strict=False)]
        usage = chat(client, [{"role": "system", "content": system}, *messages]).usage
        return usage.prompt_tokens_details.first_uncached_message

    assert left_at("It is 10:01.", "Hi") == 0
    assert left_at("It is 10:01.", "Hi") is None
    assert left_at("It is 10:01.", "Hi", "Hello there.", "More") == 3
    assert left_at("It is 10:01.", "Hi", "Hello there, you.", "More") == 2
    assert left_at("It is 10:01.", "Hi again", "Hello there.", "More") == 1
    assert left_at("It is 10:02.", "Hi", "Hello there.", "More") == 0


def test_a_final_message_can_be_continued(client, backend, smol):
    chat(client, [*HELLO, {"role": "assistant", "content": "Well,"}], continue_final_message=True)
    assert smol.tokenizer.decode(backend.jobs[0].tokens).endswith("assistant\nWell,")


def test_choices_are_numbered_through_prompts_and_each_prompt_counts_once(client, backend):
    backend.say("one two three", "four")
    reply = complete(client, [[5, 6, 7], [8]], n=2)
    texts = ["one two three", "one two three", "four", "four"]
    assert [(choice.index, choice.text) for choice in reply.choices] == list(enumerate(texts))
    assert [job.tokens for job in backend.jobs] == [[5, 6, 7], [8]]
    assert reply.usage.prompt_tokens == 4
    assert reply.usage.completion_tokens == sum(s.num_counted for s in backend.streams) == 12


@pytest.mark.parametrize(("max_tokens", "reply"), [(0, "x"), (1, "x"), (1, "")])
def test_echo_scores_every_prompt_token_even_before_an_end_token(
    client, backend, max_tokens, reply
):
    backend.say(reply)
    prompt = [19556, 665, 28]
    choice = complete(client, prompt, echo=True, logprobs=1, max_tokens=max_tokens).choices[0]
    scores = choice.logprobs
    assert choice.text == "Hello there," + reply * max_tokens
    assert len(scores.token_logprobs) == len(scores.top_logprobs) == 3 + max_tokens
    assert scores.token_logprobs[:3] == [None, *(score_of(t, 1).logprob for t in prompt[1:])]
    assert scores.token_logprobs[1:] == [max(top.values()) for top in scores.top_logprobs[1:]]
    assert scores.text_offset == [0, 5, 11, 12][: 3 + max_tokens]


def test_a_refusal_keeps_its_status_and_says_when_to_retry(client, backend):
    backend.submit_refusal = Refusal(429, "The queues are full.", retry_after_s=3)
    with pytest.raises(openai.RateLimitError, match="queues are full") as raised:
        chat(client)
    assert raised.value.response.headers["retry-after"] == "3"


def test_a_refused_prompt_closes_those_submitted_before_it(client, backend):
    backend.submit_refusal, backend.submits_before_refusal = Refusal(429, "Full."), 2
    with pytest.raises(openai.RateLimitError):
        complete(client, ["a", "b", "c"])
    assert [stream.num_closes for stream in backend.streams] == [1, 1]


@pytest.mark.parametrize("prompt", ["a", ["a", "b"]])
def test_our_own_fault_is_a_500_that_hides_its_detail(client, backend, prompt):
    backend.read_refusal = KeyError("private")
    with pytest.raises(openai.InternalServerError) as raised:
        complete(client, prompt)
    assert "private" not in raised.value.response.text


def test_tokenize_agrees_with_chat_and_detokenize_undoes_it(client, http, backend):
    chat(client)
    assert (
        http.post("/tokenize", json={"messages": HELLO}).json()["tokens"] == backend.jobs[0].tokens
    )
    text = "Grüße 😀<|im_end|>"
    found = http.post("/tokenize", json={"prompt": text, "return_token_strs": True}).json()
    assert found["count"] == len(found["tokens"]) == len(found["token_strs"])
    assert http.post("/detokenize", json={"tokens": found["tokens"]}).json() == {"prompt": text}
    assert http.get("/tokenizer_info").json()["eos_token"] == "<|im_end|>"


def test_resetting_the_cache_reaches_the_backend(client, http):
    def cached():
        return complete(client, [5, 6, 7]).usage.prompt_tokens_details.cached_tokens

    assert [cached(), cached()] == [0, 2]
    assert http.post("/reset_prefix_cache").status_code == 200
    assert cached() == 0


def test_health_follows_the_backend(http, backend):
    assert http.get("/health").status_code == http.head("/health").status_code == 200
    backend.healthy = False
    assert http.get("/health").status_code == 503


def test_the_docs_describe_the_fields_and_load_nothing(http):
    description = http.get("/openapi.json").json()
    assert {"/v1/chat/completions", "/tokenize", "/health"} <= description["paths"].keys()
    assert "cache_salt" in description["components"]["schemas"]["ChatBody"]["properties"]
    page = http.get("/docs").text
    assert "cache_salt" in page
    assert "://" not in page and "<script" not in page


def test_a_model_answers_to_each_of_its_names_and_takes_default_variables(model_folder):
    template, defaults = "{{ mood }} {{ tone }}", {"mood": "calm", "tone": "dry"}
    model = ServedModel.load(model_folder, "a", template, aliases=["b"], template_kwargs=defaults)
    backend = Scripted(model)
    with serve(backend, model) as url:
        client = openai.OpenAI(base_url=f"{url}/v1", api_key="none")
        assert [card.id for card in client.models.list()] == ["a", "b"]
        assert client.models.retrieve("b").id == "b"
        own = {"chat_template_kwargs": {"tone": "warm"}}
        messages = [{"role": "user", "content": "Hi"}]
        client.chat.completions.create(model="b", messages=messages, extra_body=own)
    assert model.vocabulary.decode(backend.jobs[0].tokens) == "calm warm"


def test_ping_follows_health_and_the_version_is_the_package_s(backend, http):
    assert http.get("/version").json() == {"version": metadata.version("warmfleet")}
    assert (http.get("/ping").status_code, http.post("/ping").status_code) == (200, 200)
    backend.healthy = False
    assert http.get("/ping").status_code == 503
