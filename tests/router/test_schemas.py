"""Schemas as pydantic and zod write them, in every format, checked by walking their grammars."""

import asyncio
import datetime
import decimal
import enum
import json
import uuid
from random import Random
from typing import Annotated, Any, Literal

import jsonschema
import numpy as np
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from llguidance import LLMatcher

from tests.router.samples import load_sample, needs_samples, prompt_of, read_reply
from tests.router.test_grammar import guide_tokenizer
from warmfleet.router.backend import Refusal
from warmfleet.router.text.grammar import Structure
from warmfleet.router.text.tools import Tools

pytestmark = needs_samples

TEMPLATES = [
    *("qwen3", "qwen3_8", "glm4moe", "glm4_7", "gemma4_v10", "gptoss", "llama3_1"),
    *("Mistral-Small-3.2-24B-Instruct-2506", "mistralai-Mistral-Nemo-Instruct-2407"),
    "ibm-granite-granite-3.3-2B-Instruct",
]


class Colour(enum.Enum):
    RED, GREEN = "red", "green"


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = pydantic.Field(ge=1, le=9)


class Dog(pydantic.BaseModel):
    kind: Literal["dog"] = "dog"
    good: bool


class Tree(pydantic.BaseModel):
    leaf: bool
    children: list["Tree"] = pydantic.Field([], max_length=1)


def of(kind):
    return pydantic.create_model("Arguments", v=(kind, ...), w=(int, 0)).model_json_schema()


def holding(schema, **more):
    return {"type": "object", "properties": {"v": schema}, "required": ["v"], **more}


SHORT = Annotated[str, pydantic.Field(min_length=1, max_length=3)]
COUNTS = {"type": "object", "additionalProperties": {"type": "boolean"}}
LOOP = {"type": "object", "properties": {"next": {"$ref": "#/$defs/Loop"}}, "required": ["next"]}
ENFORCED = {
    "a tagged union": of(Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]),
    "keys from an enum": of(dict[Colour, bool]),
    "keys from a literal": of(dict[Literal["a", "b"], Cat]),
    "keys of a pattern": holding(COUNTS | {"propertyNames": {"pattern": "^k[0-9]$"}}),
    "a record": holding(COUNTS | {"propertyNames": {"type": "string"}}),
    "a decimal": of(decimal.Decimal),
    "a tuple": of(tuple[SHORT, bool]),
    "an older tuple": holding({"type": "array", "items": [{"const": 1}], "additionalItems": False}),
    "an optional string": of(SHORT | None),
    "any string": of(str),
    "an enum": of(Colour | None),
    "a list": of(Annotated[list[Colour], pydantic.Field(min_length=2, max_length=3)]),
    "a pattern": of(Annotated[str, pydantic.Field(pattern=r"^[a-c]{2}-[0-9]$")]),
    "a date": of(datetime.date),
    "an id": of(uuid.UUID),
    "a tree": of(Tree),
    "anything": of(Any),
    "one of two types": holding({"oneOf": [{"type": "boolean"}, {"enum": ["a", "b"]}]}),
    "never": {"type": "object", "properties": {"v": {"not": {}}, "w": {"type": "null"}}},
    "an endless member": holding(
        {"type": "object", "properties": {"loop": {"$ref": "#/$defs/Loop"}}},
        **{"$defs": {"Loop": LOOP}},
    ),
    "an endless branch": holding(
        {"anyOf": [{"$ref": "#/$defs/Loop"}, {"type": "null"}]}, **{"$defs": {"Loop": LOOP}}
    ),
    "no parameters": {"type": "object", "properties": {}},
}
IN_PART = {
    "uniqueItems": of(set[Colour]),
    "pattern": holding({"type": "string", "maxLength": 2, "pattern": "^(?!x)"}),
    "oneOf": holding({"oneOf": [{"type": "integer"}, {"type": "number"}]}),
    "propertyNames": holding(COUNTS | {"propertyNames": {"minLength": 3}}),
    "minProperties": holding({"type": "object", "properties": {"a": {}}, "minProperties": 1}),
}


def walk(model, grammar, random):
    """The tokens of a random reply that tends to end. Every step must offer a way on."""
    guide = guide_tokenizer(model.tokenizer)
    matcher, tokens = LLMatcher(guide, grammar, log_level=0), []
    data = model.vocabulary.data
    weights = np.array([30.0 if len(it) > 1 or it in b'"}]<,\n' else 1.0 for it in data])
    weights[[token for token, it in enumerate(data) if not it.isascii()]] = 0.01
    while guide.eos_token not in tokens:
        allowed = np.frombuffer(matcher.compute_logit_bias(), "u1").nonzero()[0]
        assert not matcher.is_error() and len(tokens) < 3000, model.vocabulary.decode(tokens)
        # A text between tags ends only at its closing tag, which no random letters would spell.
        closing = model.tokenizer.encode("\n</parameter>", add_special_tokens=False)
        if random.random() < 0.2 and matcher.validate_tokens(closing) == len(closing):
            step = closing
        else:
            step = random.choices(allowed.tolist(), weights[allowed])
        assert all(map(matcher.consume_token, step))
        tokens += step
    return tokens[:-1]


async def forced_calls(template, schema, strict, count=6):
    model, unenforced = load_sample(template), set()
    function = {"name": "f", "parameters": schema, "strict": strict}
    tools = Tools([{"type": "function", "function": function}], "required", parallel=False)
    tail = prompt_of(model, [{"role": "user", "content": "Hi"}], tools, enable_thinking=False).tail
    grammar = await model.markup.grammar(tail, tools, None, unenforced)
    random, found = Random(0), []
    for _ in range(count):
        answer = read_reply(model, tail, tools, walk(model, grammar, random))
        assert not answer.text and [call.name for call in answer.calls] == ["f"]
        found.append(json.loads(answer.calls[0].arguments))
    return found, unenforced


@pytest.mark.parametrize("kind", ENFORCED)
@pytest.mark.parametrize("template", TEMPLATES)
async def test_every_forced_call_ends_and_is_valid(template, kind):
    schema = ENFORCED[kind]
    found, unenforced = await forced_calls(template, schema, strict=True)
    assert not unenforced
    draft = jsonschema.Draft7Validator if kind == "an older tuple" else None
    for arguments in found:
        jsonschema.validate(arguments, schema, draft, format_checker=jsonschema.FormatChecker())
        if kind == "a tagged union":  # pydantic needs the tag, and the model adds no members.
            assert set(arguments["v"]) in ({"kind", "lives"}, {"kind", "good"})


@pytest.mark.parametrize("keyword", IN_PART)
@pytest.mark.parametrize("template", ["qwen3", "glm4_7", "gemma4_v10"])
async def test_what_cannot_be_enforced_is_named_and_is_refused_only_if_strict(template, keyword):
    found, unenforced = await forced_calls(template, IN_PART[keyword], strict=False)
    assert unenforced == {keyword} and all("v" in arguments for arguments in found)
    with pytest.raises(Refusal, match=f"{keyword}|min/maxProperties"):
        await forced_calls(template, IN_PART[keyword], strict=True)


async def test_a_tool_with_an_invalid_schema_can_still_be_forced():
    _, unenforced = await forced_calls("qwen3", holding({"type": "dict"}), strict=False)
    assert unenforced == {"parameters"}


async def test_an_intersection_gets_the_members_of_its_parts_and_no_others():
    parts = [holding({"type": "boolean"}), {"properties": {"w": {"const": 1}}, "required": ["w"]}]
    found, _ = await forced_calls("qwen3", holding({"allOf": parts}), strict=True)
    assert all(set(arguments["v"]) == {"v", "w"} for arguments in found)


async def test_a_schema_that_only_an_endless_value_fits_is_refused():
    schema = {"$ref": "#/$defs/Loop", "$defs": {"Loop": LOOP}}
    with pytest.raises(Refusal, match="no text can match it"):
        await load_sample("qwen3").markup.grammar(None, None, Structure("json", schema))


@pytest.mark.parametrize("template", TEMPLATES)
async def test_an_answer_follows_its_schema_after_any_thinking(template):
    model, schema = load_sample(template), ENFORCED["a tagged union"]
    tail = prompt_of(model, [{"role": "user", "content": "Hi"}], enable_thinking=True).tail
    grammar, random = await model.markup.grammar(tail, None, Structure("json", schema)), Random(1)
    for _ in range(4):
        answer = read_reply(model, tail, None, walk(model, grammar, random))
        jsonschema.validate(json.loads(answer.text), schema)


async def judge_of(model, tools):
    """Says whether the grammar for `tools` allows a whole reply."""
    tail = prompt_of(model, [{"role": "user", "content": "Hi"}], tools, enable_thinking=False).tail
    grammar = await model.markup.grammar(tail, tools, None)

    def accepts(reply):
        matcher = LLMatcher(guide_tokenizer(model.tokenizer), grammar, log_level=0)
        tokens = model.tokenizer.encode(reply + "</s>", add_special_tokens=False)
        return matcher.validate_tokens(tokens) == len(tokens)

    return accepts


@pytest.mark.parametrize("template", TEMPLATES)
async def test_a_patterns_classes_are_ascii_in_every_format(template):
    model, schema = load_sample(template), holding({"type": "string", "pattern": r"^\d\w$"})
    tools = Tools([{"function": {"name": "f", "parameters": schema}}], "required")
    accepts, write = await judge_of(model, tools), model.markup.tool_format.write
    assert [it for it in ("4a", "४a", "4é") if accepts(write([("f", {"v": it})]))] == ["4a"]


@pytest.mark.parametrize("template", TEMPLATES)
async def test_a_strict_tool_leaves_the_model_free_to_talk_and_to_call(template):
    model = load_sample(template)
    form, function = model.markup.tool_format, {"name": "f", "parameters": of(SHORT)}
    tools = Tools([{"function": function | {"strict": True}}, {"function": {"name": "g"}}])
    accepts = await judge_of(model, tools)
    is_harmony = form.name == "harmony"
    assert accepts("<|channel|>final<|message|>" * is_harmony + "It is <b>{cold}</b>.")
    assert accepts(form.write([("f", {"v": "<a", "w": 2})]))
    assert accepts(form.write([("g", {"any": [1, {"b": "c"}], "other": "thing"})]))
    assert not accepts(form.write([("f", {"v": "long"})]))
    assert not accepts(form.write([("h", {})]))
    if is_harmony:
        header = "<|channel|>commentary to=functions.f <|constrain|>json<|message|>"
        assert accepts(header + '{"v": "a"}')
    elif form.opener:
        assert accepts("Wait." + form.gap + form.write([("f", {"v": "a"}), ("g", {})]))


KEYWORDS = [
    *("type", "properties", "required", "items", "prefixItems", "additionalProperties", "$defs"),
    *("anyOf", "oneOf", "allOf", "$ref", "enum", "const", "not", "propertyNames", "pattern", "a"),
    *("patternProperties", "format", "minItems", "maxItems", "maxLength", "uniqueItems"),
]
LEAVES = [
    "object",
    "string",
    "array",
    "a",
    "#",
    "#/$defs/a",
    "date",
    "(",
    0,
    2,
    -1,
    1.5,
    True,
    None,
]
JUNK = st.recursive(
    st.sampled_from([*LEAVES, False]),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYWORDS), inner, max_size=4)
    ),
    max_leaves=12,
)


@settings(max_examples=300, deadline=None)
@given(st.sampled_from(["qwen3", "qwen3_8", "gemma4_v10"]), JUNK, st.booleans())
def test_any_schema_gets_a_grammar_or_a_400_and_never_breaks_the_parser(template, junk, at_top):
    schema = junk if at_top and isinstance(junk, dict) else holding(junk, **{"$defs": {"a": junk}})
    model = load_sample(template)
    tools = Tools([{"function": {"name": "f", "parameters": schema}}], "required")
    try:
        assert asyncio.run(model.markup.grammar("</think>", tools, None))
    except Refusal as refusal:
        assert refusal.status == 400
    parser = model.markup.parser("</think>", tools)
    parser.feed(model.markup.tool_format.write([("f", {"v": 1})]))
    assert parser.num_calls == 1
