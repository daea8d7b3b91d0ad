"""One battery for every real chat template of the families that are served or planned."""

import json
import re

import pytest

from tests.hub import download
from tests.router.samples import (
    FORMAT_OF,
    load_sample,
    needs_samples,
    prompt_of,
    read_reply,
    text_of,
)
from tests.router.test_schemas import ENFORCED, IN_PART, holding
from tests.router.tool_models import SPECS
from warmfleet.router.text.model import ServedModel
from warmfleet.router.text.reasoning import thinking_after
from warmfleet.router.text.tools import Tools

pytestmark = needs_samples

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
POINT = {"type": "object", "properties": {"latitude": {"type": "number"}}}
EDIT = {
    "type": "object",
    "$defs": {"Point": POINT},
    "properties": {
        "at": {"$ref": "#/$defs/Point"},
        "count": {"type": "integer"},
        "lines": {"type": "array", "items": {"type": "string"}},
        "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "size": {"type": ["integer", "null"]},
        "text": {"type": "string"},
        "zip": {"type": "string"},
    },
}
BARE = {"type": "function", "function": {"name": "ring_bell"}}
TOOLS = Tools(
    [*SPECS, BARE, {"type": "function", "function": {"name": "edit", "parameters": EDIT}}]
)
ARGUMENTS = {
    "at": {"latitude": 1.5},
    "count": 3,
    "lines": ["a", "b"],
    "text": '  if a < b:\n\tprint("é\\")\n',
    "zip": "02139",
}
THINK_BLOCKS = {
    "<think>": "<think>\n%s\n</think>\n\n",
    "[THINK]": "[THINK]%s[/THINK]",
    "<|channel>thought": "<|channel>thought\n%s\n<channel|>",
    "<|channel|>analysis<|message|>": "<|channel|>analysis<|message|>%s<|end|><|start|>assistant",
}


@pytest.fixture(scope="module", params=[*FORMAT_OF, GRANITE])
def name(request):
    return request.param


@pytest.fixture(scope="module")
def model(name):
    if name != GRANITE:
        return load_sample(name)
    return ServedModel.load(download(GRANITE, ["*.json"]), "m")


def say(role, words, **fields):
    return {"role": role, "content": words, **fields}


def calls(words, *numbers, **fields):
    made = [
        {"id": f"id{n}", "function": {"name": "get_weather", "arguments": f'{{"city": "C{n}x"}}'}}
        for n in numbers
    ]
    return say("assistant", words, tool_calls=made, **fields)


def result(number):
    return say("tool", f"R{number}x", tool_call_id=f"id{number}")


SYSTEM, USER = say("system", "S1x"), say("user", "U1x")
CHATS = {
    "a loop": [SYSTEM, USER, calls("", 1), result(1), calls("", 2), result(2)],
    "words with calls": [USER, calls("A1x", 1, reasoning_content="Hm."), result(1)],
    "two calls": [SYSTEM, USER, calls("A1x", 1, 2), result(2), result(1)],
    "a second question": [
        SYSTEM,
        USER,
        calls("", 1),
        result(1),
        say("assistant", "A1x"),
        say("user", "U2x"),
    ],
    "an interruption": [USER, calls("", 1), result(1), say("user", "U2x")],
    "a call with no result": [USER, calls("", 1), say("user", "U2x")],
    "a result with no id": [USER, calls("", 1), say("tool", "R1x")],
    "a result with no call": [USER, result(1)],
    "two of each": [
        SYSTEM,
        say("system", "S2x"),
        USER,
        say("user", "U2x"),
        say("assistant", "A1x"),
        say("assistant", "A2x"),
        say("user", "U3x"),
    ],
    "later system text": [
        SYSTEM,
        USER,
        say("system", "S2x"),
        calls("", 1),
        result(1),
        say("system", "S3x"),
    ],
    "system text after a reply": [
        USER,
        say("assistant", "A1x"),
        say("system", "S2x"),
        say("user", "U2x"),
    ],
    "a greeting": [SYSTEM, say("assistant", "A1x"), USER],
    "no user": [SYSTEM],
    "an empty reply": [USER, say("assistant", ""), say("user", "U2x")],
    "a named user": [say("user", "U1x", name="N1x")],
    "a cut call": [
        USER,
        say(
            "assistant",
            "",
            tool_calls=[{"id": "id1", "function": {"name": "edit", "arguments": '{"text": "C1x'}}],
        ),
        result(1),
    ],
}


def test_the_format_is_found_with_no_flag(name, model):
    assert model.markup.tool_format.name == FORMAT_OF.get(name, "granite")


@pytest.mark.parametrize("shape", CHATS)
def test_all_that_was_said_reaches_the_prompt_once(model, shape):
    before = json.dumps(CHATS[shape])
    prompt = prompt_of(model, CHATS[shape], TOOLS)
    text = model.vocabulary.decode(prompt.tokens)
    assert sorted(re.findall(r"[A-Z]\dx", text)) == sorted(re.findall(r"[A-Z]\dx", before))
    assert all(word in text for word in ("get_time", "ring_bell", "weather in a city", "latitude"))
    assert not prompt.ignored and json.dumps(CHATS[shape]) == before
    if shape == "two calls":
        order = [text.index(word) for word in ("A1x", "C1x", "R1x", "R2x")]
        assert order == sorted(order)


def test_any_valid_schema_can_be_shown(model):
    odd = {"a": True, "b": False, "c": {"type": "array"}, "d": {"type": "array", "items": True}}
    odd |= {
        "e": {"enum": [1, None]},
        "f": {"type": "object"},
        "g": {"type": "string", "default": 1},
    }
    odd |= {"h": {"oneOf": [{"type": "null"}, {"const": 1}], "default": 1}}
    odd |= {"i": {"type": "string", "enum": ["a", None], "default": None}}
    odd |= {"j": {"type": "integer", "enum": [1, 2], "default": 1}}
    schemas = [*ENFORCED.values(), *IN_PART.values(), {"type": "object"}]
    for schema in (*schemas, *(holding(value) for value in odd.values())):
        tools = Tools([{"type": "function", "function": {"name": "T1x", "parameters": schema}}])
        assert "T1x" in text_of(model, [USER], tools), schema


def write_reply(name, model, tail, words, made):
    """A reply, as the model behind this template writes one."""
    form, thinking = model.markup.tool_format, thinking_after(tail, model.markup.tags)
    written = form.write(made)
    if "Small-3.2" in name:
        written = written.replace("[ARGS]", "[CALL_ID]Ab3Cd6Ef9[ARGS]")
    elif "Nemo" in name:
        written = re.sub(r"}(?=, {.name|]$)", ', "id": "Ab3Cd6Ef9"}', written)
    elif name == "qwen3_coder_v2":  # It prints values as Python does.
        written = re.sub(r"^[\[{].*", lambda it: it[0].replace('"', "'"), written, flags=re.M)
    if form.name == "harmony":
        words = f"<|channel|>commentary<|message|>{words}<|end|><|start|>assistant" * bool(words)
    block = THINK_BLOCKS[thinking.tags.open] if thinking else ""
    if form.name == "glm":
        block = f"{form.gap}<think>%s</think>{form.gap}"
    elif form.name == "granite":  # It thinks only in a chat with no tools.
        block = ""
    if thinking and thinking.opened:
        block = block[block.index("%s") :]
    return block.replace("%s", "I wonder.") + words + form.gap * bool(words) + written


@pytest.mark.parametrize("words", ["", "Let me look."])
def test_a_parsed_reply_renders_back_and_extends_the_prompt(name, model, words):
    chat, form = [SYSTEM, USER], model.markup.tool_format
    made = [("edit", ARGUMENTS), ("get_time", {})][: 1 + form.parallel]
    for _ in range(2):
        prompt = prompt_of(model, chat, TOOLS, enable_thinking=True)
        written = write_reply(name, model, prompt.tail, words, made)
        tokens = model.tokenizer.encode(written, add_special_tokens=False)
        answer = read_reply(model, prompt.tail, TOOLS, tokens)
        assert [(call.name, json.loads(call.arguments)) for call in answer.calls] == made
        assert (answer.text, answer.reasoning) == (words, "I wonder." * ("wonder" in written))
        resent = [
            {"id": call.id, "function": {"name": call.name, "arguments": call.arguments}}
            for call in answer.calls
        ]
        chat += [
            say("assistant", answer.text, reasoning_content=answer.reasoning, tool_calls=resent)
        ]
        chat += [say("tool", "Done.", tool_call_id=call.id) for call in answer.calls]
        text = text_of(model, chat, TOOLS, enable_thinking=True)
        expected = model.vocabulary.decode(prompt.tokens) + written
        if re.fullmatch(r"mistral(_v2)?|Qwen-QwQ-32B", name):  # These add white space, or forget.
            assert written.rpartition("</think>")[2].strip() in text
        else:
            assert text[: len(expected)] == expected


def test_the_system_prompt_keeps_its_place_from_turn_to_turn(model):
    first = text_of(model, [SYSTEM, USER])
    second = text_of(model, [SYSTEM, USER, say("assistant", "A1x"), say("user", "U2x")])
    assert second.startswith(first[: first.index("U1x") + 3])


def test_no_text_of_a_client_becomes_a_token_between_turns(model):
    def special_tokens(words):
        function = {"name": "edit", "description": words, "parameters": {"properties": {}}}
        call = {"id": "1", "function": {"name": "edit", "arguments": {"text": words}}}
        chat = [say("system", words), say("user", words), say("assistant", "", tool_calls=[call])]
        chat += [say("tool", words, tool_call_id="1")]
        tokens = prompt_of(model, chat, Tools([{"function": function}])).tokens
        assert model.vocabulary.decode(tokens).count(words[:3]) >= 5
        return [token for token in tokens if token in model.vocabulary.special_ids]

    assert special_tokens("W1x" + "".join(model.vocabulary.special)) == special_tokens("W1x")


@pytest.mark.parametrize("effort", ["none", "minimal", "low", "medium", "high", "xhigh", "max"])
def test_any_reasoning_effort_is_taken(model, effort):
    assert "U1x" in text_of(model, [USER], reasoning_effort=effort)
