"""Both SDKs against the real model, with its own chat template."""

import re
from typing import Literal

import anthropic
import openai
import pydantic
import pytest

from tests.conftest import MODEL
from tests.router.tool_models import SPECS

QUESTION = [{"role": "user", "content": "Is Paris in France? Answer in JSON."}]
GREEDY = {"model": MODEL, "extra_body": {"temperature": 0}}


class Verdict(pydantic.BaseModel):
    country: Literal["France", "Italy"]
    sure: bool


@pytest.fixture(scope="module")
def client(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)


@pytest.fixture(scope="module")
def messages(server):
    return anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0).messages


def test_the_dialects_share_one_answer_and_one_cache(client, messages):
    chat = client.chat.completions.create(messages=QUESTION, max_tokens=8, **GREEDY)
    text, full_hit = chat.choices[0].message.content, chat.usage.prompt_tokens - 1
    with client.responses.stream(input=QUESTION, max_output_tokens=8, **GREEDY) as events:
        response = list(events)[-1].response
    assert text and response.output_text == text
    assert response.usage.input_tokens_details.cached_tokens == full_hit
    with messages.stream(messages=QUESTION, max_tokens=8, **GREEDY) as events:
        assert "".join(events.text_stream) == text
        usage = events.get_final_message().usage
    assert (usage.input_tokens, usage.cache_read_input_tokens) == (1, full_hit)


def test_no_output_tokens_warms_the_cache(messages):
    request = {"system": "You guard a lighthouse. " * 8, "messages": QUESTION, **GREEDY}
    warm = messages.create(max_tokens=0, cache_control={"type": "ephemeral"}, **request)
    assert warm.content == [] and warm.usage.cache_creation_input_tokens > 40
    size = messages.count_tokens(**request).input_tokens
    assert messages.create(max_tokens=1, **request).usage.cache_read_input_tokens == size - 1


def test_each_sdks_parse_helper_gets_its_object(client, messages):
    chat = client.chat.completions.parse(messages=QUESTION, response_format=Verdict, **GREEDY)
    response = client.responses.parse(input=QUESTION, text_format=Verdict, **GREEDY)
    message = messages.parse(messages=QUESTION, output_format=Verdict, max_tokens=40, **GREEDY)
    assert isinstance(response.output_parsed, Verdict)
    assert chat.choices[0].message.parsed == response.output_parsed == message.parsed_output


@pytest.mark.parametrize(
    ("asked", "pattern"),
    [({"regex": r"\d{3}-[a-c]"}, "[0-9]{3}-[a-c]"), ({"choice": ["oui", "non 😀"]}, "oui|non 😀")],
)
def test_sampled_answers_keep_to_a_pattern_or_a_choice(client, asked, pattern):
    reply = client.chat.completions.create(
        model=MODEL, messages=QUESTION, n=3, temperature=2, extra_body={"structured_outputs": asked}
    )
    for choice in reply.choices:
        assert choice.finish_reason == "stop" and re.fullmatch(pattern, choice.message.content)


def test_a_model_whose_template_knows_no_tools_still_makes_a_forced_call(client):
    choice = {"type": "function", "function": {"name": "get_time"}}
    reply = client.chat.completions.create(
        messages=QUESTION, tools=SPECS, tool_choice=choice, **GREEDY
    )
    (call,) = reply.choices[0].message.tool_calls
    assert (call.function.name, call.function.arguments) == ("get_time", "{}")
