"""What is particular to /v1/responses and /v1/messages, through their SDKs."""

import json

import anthropic
import httpx
import openai
import pydantic
import pytest
from anthropic.types import Message, RawMessageStreamEvent
from openai.types.responses import Response, ResponseStreamEvent

from tests.router.scripted import Scripted, serve
from tests.router.tool_models import WEATHER, load_variant, write_calls
from warmfleet.router.backend import Refusal, Sources

MODEL = "thinking"
HELLO = [{"role": "user", "content": "Hello"}]
EVERY_BLOCK = "<think>\nHm.\n</think>\n\nWait.\n" + write_calls(
    MODEL, ("get_weather", {"city": "A"})
)
RULES = "Answer in as few words as you can, and never guess."


class City(pydantic.BaseModel):
    name: str


@pytest.fixture(scope="module")
def served(model_folder):
    model = load_variant(model_folder, MODEL)
    backend = Scripted(model)
    with serve(backend, model) as url, httpx.Client(base_url=url) as http:
        yield backend, url, http


@pytest.fixture
def backend(served):
    served[0].reset()
    return served[0]


@pytest.fixture
def http(served, backend):
    return served[2]


@pytest.fixture(scope="module")
def responses(served):
    return openai.OpenAI(base_url=f"{served[1]}/v1", api_key="none", max_retries=0).responses


@pytest.fixture(scope="module")
def messages(served):
    return anthropic.Anthropic(base_url=served[1], api_key="none", max_retries=0).messages


def prompt(backend, stop=None):
    return backend.model.tokenizer.decode(backend.jobs[-1].tokens[:stop])


def read_events(reply):
    frames = [frame.split("\n") for frame in reply.text.strip().split("\n\n")]
    events = [json.loads(data.removeprefix("data: ")) for _, data in frames]
    assert [name for name, _ in frames] == [f"event: {event['type']}" for event in events]
    return events


def test_responses_fit_the_sdks_own_types(backend, http):
    backend.say(EVERY_BLOCK)
    body = {
        "input": "Hello",
        "tools": [{"type": "function", **WEATHER}],
        "unknown": 1,
        "user": None,
    }
    whole = Response.model_validate(http.post("/v1/responses", json=body).json())
    assert [item.type for item in whole.output] == ["reasoning", "message", "function_call"]
    assert 0 < whole.usage.output_tokens_details.reasoning_tokens < whole.usage.output_tokens
    events = read_events(http.post("/v1/responses", json=body | {"stream": True}))
    pydantic.TypeAdapter(list[ResponseStreamEvent]).validate_python(events)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert (events[0]["type"], events[-1]["type"]) == ("response.created", "response.completed")
    done = [event["item"] for event in events if event["type"] == "response.output_item.done"]
    assert done == events[-1]["response"]["output"]


def test_messages_fit_the_sdks_own_types(backend, http):
    backend.say(EVERY_BLOCK)
    body = {"messages": HELLO, "tools": [{"name": "get_weather"}], "metadata": {"user_id": "u"}}
    whole = Message.model_validate(http.post("/v1/messages?beta=true", json=body).json())
    assert [block.type for block in whole.content] == ["thinking", "text", "tool_use"]
    events = read_events(http.post("/v1/messages", json=body | {"stream": True}))
    pydantic.TypeAdapter(list[RawMessageStreamEvent]).validate_python(events)
    edges = [event["type"] for event in events if event["type"] != "content_block_delta"]
    blocks = ["content_block_start", "content_block_stop"] * 3
    assert edges == ["message_start", *blocks, "message_delta", "message_stop"]


def test_parse_helpers_get_a_grammar_and_an_object(backend, responses, messages):
    backend.say('{"name": "Oslo"}')
    assert responses.parse(model=MODEL, input="Hi", text_format=City).output_parsed.name == "Oslo"
    with messages.stream(model=MODEL, max_tokens=50, messages=HELLO, output_format=City) as stream:
        assert stream.get_final_message().parsed_output.name == "Oslo"
    assert all('"name"' in job.sampling.grammar for job in backend.jobs)


def test_thinking_can_be_switched_off_or_opened_by_the_template(backend, responses, messages):
    responses.create(model=MODEL, input="Hi", reasoning={"effort": "none"})
    assert prompt(backend).endswith("</think>\n\n")
    messages.create(model=MODEL, max_tokens=9, messages=HELLO, thinking={"type": "disabled"})
    assert prompt(backend).endswith("</think>\n\n")
    backend.say("Hm.\n</think>\n\nYes.")
    opened = {"chat_template_kwargs": {"think_first": True}}
    thinking, text = messages.create(
        model=MODEL, max_tokens=9, messages=HELLO, extra_body=opened
    ).content
    assert (thinking.thinking, text.text) == ("Hm.", "Yes.")


def test_instructions_and_developer_messages_make_one_system_turn(backend, responses):
    responses.create(
        model=MODEL, instructions="A", input=[{"role": "developer", "content": "B"}, *HELLO]
    )
    assert prompt(backend).startswith("<|im_start|>system\nA\nB<|im_end|>\n<|im_start|>user\nHello")


def test_cache_control_retains_its_prefix_and_the_usage_adds_up(backend, messages):
    system = [{"type": "text", "text": RULES, "cache_control": {"type": "ephemeral", "ttl": "1h"}}]
    warm = messages.create(model=MODEL, max_tokens=0, system=system, messages=HELLO)
    job = backend.jobs[-1]
    assert (warm.content, warm.stop_reason, job.retain_s) == ([], "max_tokens", 3600)
    assert RULES in prompt(backend, job.retain_tokens) and "Hello" not in prompt(
        backend, job.retain_tokens
    )
    assert warm.usage.cache_creation.ephemeral_1h_input_tokens == job.retain_tokens
    assert warm.usage.input_tokens + warm.usage.cache_creation_input_tokens == len(job.tokens)
    usage = messages.create(model=MODEL, max_tokens=5, system=system, messages=HELLO).usage
    counts = (usage.input_tokens, usage.cache_read_input_tokens, usage.cache_creation_input_tokens)
    assert counts == (1, len(job.tokens) - 1, 0)
    count = messages.count_tokens(model=MODEL, system=system, messages=HELLO)
    assert (count.input_tokens, len(backend.jobs)) == (len(job.tokens), 2)
    messages.create(model=MODEL, max_tokens=5, messages=HELLO, cache_control={"type": "ephemeral"})
    assert (backend.jobs[-1].retain_s, backend.jobs[-1].retain_tokens) == (300, None)


def test_prompt_cache_options_retain_and_prewarm(backend, responses):
    warm = responses.create(
        model=MODEL, input="Hi", prompt_cache_options={"ttl": "12h", "prewarm": True}
    )
    job = backend.jobs[-1]
    assert (warm.status, warm.output, job.sampling.max_tokens) == ("completed", [], 0)
    assert (job.retain_s, warm.usage.input_tokens_details.cache_write_tokens) == (
        43200,
        len(job.tokens),
    )
    part = {"type": "input_text", "text": RULES, "prompt_cache_breakpoint": {"mode": "explicit"}}
    responses.create(model=MODEL, input=[{"role": "system", "content": [part]}, *HELLO])
    job = backend.jobs[-1]
    assert job.retain_s == 1800 and job.retain_tokens < len(job.tokens)
    assert RULES in prompt(backend, job.retain_tokens)


def test_diagnostics_name_what_changed_since_an_earlier_response(backend, responses):
    first = {"model": MODEL, "instructions": RULES, "input": HELLO}
    earlier = responses.create(**first)

    def diagnose(earlier_id=earlier.id, **changes):
        options = {"comparison_response_id": earlier_id}
        return responses.create(
            **first | changes, prompt_cache_options=options
        ).prompt_cache_diagnostics

    longer = [*HELLO, *earlier.output, *HELLO]
    assert diagnose(input=longer).type == "cache_hit"
    assert diagnose(tools=[{"type": "function", **WEATHER}]).reason == "tools_changed"
    assert diagnose(extra_body={"cache_salt": "a"}).reason == "prompt_cache_key_changed"
    changed = diagnose(input="Something else entirely")
    assert (changed.reason, changed.comparison_reusable_tokens) == (
        "input_changed",
        earlier.usage.input_tokens,
    )
    assert changed.cache_missed_tokens == earlier.usage.input_tokens - changed.sources["device"]
    for foreign in ("", "résp", "resp_" + "67ccd2bed1ec8190b14f" * 2):
        assert diagnose(foreign).type == "comparison_response_not_found"
    backend.cache.clear()
    lost = diagnose(input=longer)
    assert lost.type == "unavailable" and Sources(**lost.sources).cached == 0


def test_diagnostics_name_what_changed_since_an_earlier_message(backend, messages):
    first = {"model": MODEL, "max_tokens": 5, "system": RULES, "messages": HELLO}
    diagnostics = {"previous_message_id": messages.create(**first).id}
    assert messages.create(**first, diagnostics=diagnostics).diagnostics is None
    for change, reason in [
        ({"system": "Other."}, "system_changed"),
        ({"messages": [{"role": "user", "content": "Bye"}]}, "messages_changed"),
    ]:
        with messages.stream(**first | change, diagnostics=diagnostics) as stream:
            assert stream.get_final_message().diagnostics.cache_miss_reason.type == reason


def test_a_changing_billing_line_does_not_defeat_the_cache(backend, messages):
    for line in ("x-anthropic-billing-header: cch=1;", "x-anthropic-billing-header: cch=2;"):
        system = [{"type": "text", "text": text} for text in (line, RULES)]
        usage = messages.create(model=MODEL, max_tokens=5, system=system, messages=HELLO).usage
    assert usage.input_tokens == 1


def test_a_final_assistant_turn_is_continued_up_to_a_stop_sequence(backend, messages):
    backend.say(" two three four")
    turns = [*HELLO, {"role": "assistant", "content": "One"}]
    reply = messages.create(model=MODEL, max_tokens=9, messages=turns, stop_sequences=["ree"])
    assert prompt(backend).endswith("assistant\nOne")
    assert (reply.content[0].text, reply.stop_reason, reply.stop_sequence) == (
        " two th",
        "stop_sequence",
        "ree",
    )


def test_tool_results_come_before_the_users_words_and_show_errors(backend, messages):
    use = {"type": "tool_use", "id": "toolu_1", "name": "f", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "toolu_1", "content": "No.", "is_error": True}
    answer = {"role": "user", "content": [{"type": "text", "text": "Go on."}, result]}
    messages.create(
        model=MODEL,
        max_tokens=5,
        messages=[*HELLO, {"role": "assistant", "content": [use]}, answer],
    )
    assert prompt(backend).index("Error: No.") < prompt(backend).index("Go on.")


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        ({"previous_response_id": "resp_1"}, "stores no responses"),
        ({"conversation": "conv_1"}, "conversation"),
        ({"background": True}, "background"),
        ({"input": [{"type": "function_call"}]}, "call_id"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input_image"),
        ({"input": []}, "input"),
        ({"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}}, "web_search"),
        ({"tool_choice": {"type": "function", "name": "f"}}, "tool_choice"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"n": 2}, "`n`"),
        ({"text": {"format": {"type": "json_schema", "schema": {"type": "x"}}}}, "text.format"),
    ],
)
def test_responses_refuses_by_name(backend, responses, fields, name):
    with pytest.raises(openai.BadRequestError, match=name):
        responses.create(model=MODEL, input="Hi", extra_body=fields)
    assert not backend.jobs


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "user", "content": []}]}, "messages"),
        ({"messages": [{"role": "assistant", "content": ""}]}, "messages"),
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "image"),
        (
            {
                "tools": [{"type": "bash_20250124", "name": "bash"}],
                "tool_choice": {"type": "tool", "name": "bash"},
            },
            "bash_20250124",
        ),
        ({"system": "Hi. " * 4500}, r"prompt is too long: 90\d\d tokens > 8192 maximum"),
        ({"system": "Hi. " * 45000}, r"prompt is too long: 16384 tokens > 8192 maximum"),
    ],
)
def test_messages_refuses_by_name_in_its_own_format(backend, messages, fields, name):
    with pytest.raises(anthropic.BadRequestError, match=name) as caught:
        messages.create(model=MODEL, max_tokens=5, messages=HELLO, extra_body=fields)
    body = caught.value.body
    assert (body["type"], body["error"]["type"]) == ("error", "invalid_request_error")


def test_a_failure_inside_a_stream_raises_in_both_sdks(backend, responses, messages):
    backend.read_refusal, backend.reads_before_refusal = Refusal(503, "All workers are lost."), 2
    kinds = []
    with pytest.raises(openai.APIError, match="workers are lost"):
        for event in responses.create(model=MODEL, input="Hi", stream=True):
            kinds.append(event.type)
    assert kinds[-1] == "response.failed"
    with pytest.raises(anthropic.APIStatusError, match="overloaded_error"):
        list(messages.create(model=MODEL, max_tokens=9, messages=HELLO, stream=True))
