"""Grammars, checked by running llguidance over replies as the worker does."""

import asyncio
import json
from functools import cache
from random import Random

import jsonschema
import numpy as np
import pytest
from llguidance import LLMatcher, LLTokenizer

from tests.router.tool_models import SPECS, VARIANTS, WEATHER, load_variant, write_calls
from warmfleet.router.api.events import join_events
from warmfleet.router.backend import Refusal
from warmfleet.router.text.grammar import Structure
from warmfleet.router.text.grammar_trial import GrammarTrial
from warmfleet.router.text.tools import Tools

OSLO, TIME = ("get_weather", {"city": "Øslo", "days": 2}), ("get_time", {})
WRONG = ("get_weather", {"days": "two"})
YES_OR_NO = Structure("choice", ["yes", "no"])


@cache
def guide_tokenizer(tokenizer):
    return LLTokenizer(tokenizer.backend_tokenizer.to_str(), eos_token=tokenizer.eos_token_id)


@pytest.fixture
def accepts(model_folder):
    async def accepts(variant, reply, tools=None, structure=None, prompt=""):
        model = load_variant(model_folder, variant)
        grammar = await model.markup.grammar(prompt, tools, structure)
        matcher = LLMatcher(guide_tokenizer(model.tokenizer), grammar, log_level=0)
        assert not matcher.is_error()
        for token in [*model.tokenizer.encode(reply), model.tokenizer.eos_token_id]:
            if not matcher.compute_bitmask()[token // 8] >> token % 8 & 1:
                return False
            matcher.consume_token(token)
        return not matcher.is_error()

    return accepts


@pytest.mark.parametrize("variant", VARIANTS)
async def test_each_tool_choice_allows_exactly_its_replies(accepts, variant):
    replies = {
        "text": "It is <b>{cold}</b>.",
        "one": write_calls(variant, OSLO),
        "two": write_calls(variant, OSLO, TIME),
        "time": write_calls(variant, TIME),
        "wrong": write_calls(variant, WRONG),
        "unknown": write_calls(variant, ("other", {})),
        "yes": "yes",
    }
    strict = [{"type": "function", "function": WEATHER | {"strict": True}}, SPECS[1]]
    for tools, structure, allowed in [
        (Tools(SPECS, "required"), None, "one two time"),
        (Tools(SPECS, "required", parallel=False), None, "one time"),
        (Tools(SPECS, "required", ["get_time"], parallel=False), None, "time"),
        (Tools(SPECS, "auto", ["get_time"]), None, "text time yes"),
        (Tools(strict, "auto"), None, "text one two time yes"),
        (Tools(SPECS, "auto"), YES_OR_NO, "one two time wrong yes"),
        (Tools(SPECS, "none"), None, "text yes"),
        (Tools(SPECS, "none"), YES_OR_NO, "yes"),
    ]:
        found = [
            k for k, reply in replies.items() if await accepts(variant, reply, tools, structure)
        ]
        assert found == allowed.split(), tools


async def test_plain_requests_get_no_grammar(model_folder):
    markup = load_variant(model_folder, "thinking").markup
    assert await markup.grammar("", Tools(SPECS), None) is None


async def test_a_reasoning_model_may_think_before_its_constrained_answer(accepts):
    thought = "Maybe <b>.\n</think>\n\n"
    for prompt, allowed in [
        ("assistant\n", [True, True, False, False]),
        ("<think>\n", [False, False, True, False]),
        ("<think>\n\n</think>\n\n", [True, False, False, False]),
    ]:
        replies = ["no", f"<think>\n{thought}no", f"{thought}no", f"<think>\n{thought}perhaps"]
        assert [await accepts("thinking", r, None, YES_OR_NO, prompt) for r in replies] == allowed


PERSON = {"type": "object", "properties": {"age": {"type": "integer", "format": "int32"}}}
NAMED = {"type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"]}
BOTH = {"allOf": [PERSON, NAMED]}


@pytest.mark.parametrize(
    ("kind", "value", "good", "bad"),
    [
        ("json", {"type": "object"}, '{"a": [1, {"b": null}]}', "[1]"),
        ("json", PERSON, '{"age": 3}', '{"age":  3}'),
        ("json", PERSON, "{}", '{"age": 3, "more": 1}'),
        ("json", PERSON | {"additionalProperties": True}, '{"age": 3, "more": 1}', '{"age": ""}'),
        ("json", BOTH, '{"age": 3, "name": "Ada"}', '{"age": 3}'),
        (
            "json",
            {"properties": {"format": {"format": "date"}}},
            '{"format": "2024-01-31"}',
            '{"format": "x"}',
        ),
        ("json", {"type": "integer", "x-guidance": {"whitespace_flexible": True}}, "1", " 1"),
        ("regex", "^a/b\n\\d{2}$", "a/b\n42", "a/b\n4"),
        ("regex", r"\d{2}", "42", "4२"),
        ("regex", r"[\d-]+ \w+", "4-2 été", "4-२ été"),
        ("choice", ['a"\n/', "é😀", "a"], "é😀", "é"),
    ],
)
async def test_structure_allows_what_fits_it(accepts, kind, value, good, bad):
    assert await accepts("hermes", good, structure=Structure(kind, value))
    assert not await accepts("hermes", bad, structure=Structure(kind, value))


@pytest.mark.parametrize("variant", VARIANTS)
async def test_random_walks_of_a_forced_call_parse_and_are_valid(model_folder, variant):
    schema = {
        "type": "object",
        "properties": {
            "unit": {"enum": ["<°C>", "}"]},
            "n": {"type": "integer", "maximum": 9, "minimum": 0},
        },
        "required": ["unit"],
    }
    tools = Tools([{"function": {"name": 'odd "name"', "parameters": schema}}], "required")
    model, prompt = load_variant(model_folder, variant), "</think>"
    guide = guide_tokenizer(model.tokenizer)
    matcher, random = LLMatcher(guide, await model.markup.grammar(prompt, tools, None)), Random(0)
    for _ in range(5):
        tokens = []
        while guide.eos_token not in tokens:
            tokens.append(
                random.choice(np.frombuffer(matcher.compute_logit_bias(), "u1").nonzero()[0])
            )
            assert matcher.consume_token(tokens[-1])
        matcher.reset()
        parser = model.markup.parser(prompt, tools)
        answer = join_events(
            parser.feed(model.tokenizer.decode(tokens[:-1])) + parser.finish(False)
        )
        assert not answer.text and {call.name for call in answer.calls} == {'odd "name"'}
        for call in answer.calls:
            jsonschema.validate(json.loads(call.arguments), schema)


def nested(depth):
    return {"items": nested(depth - 1)} if depth else {}


CHAIN = {"$ref": "#/$defs/0", "$defs": {str(i): {"$ref": f"#/$defs/{i + 1}"} for i in range(6000)}}
CHAIN["$defs"]["6000"] = {}
WIDE = {"type": "object", "properties": {f"p{i}": {"type": "string"} for i in range(9000)}}


@pytest.mark.parametrize(
    ("kind", "value", "words"),
    [
        ("json", {"type": "dict"}, "Invalid type: dict"),
        ("json", {"type": "array", "uniqueItems": True}, "uniqueItems. Without `strict`"),
        ("json", {"type": "integer", "minimum": 3, "maximum": 1}, "minimum .3. is greater"),
        ("json", {"$ref": "#/$defs/missing"}, "missing"),
        ("json", {"$ref": "#"}, "no text can match"),
        ("json", {"properties": 3, "required": 4}, "properties"),
        ("json", [], "must be an object"),
        ("json", nested(65), "more than 64 levels"),
        ("json", {"enum": list(range(20_001))}, "more than 20000 values"),
        ("json", {"const": "a" * 600_000}, "longer than 524288 characters"),
        ("json", CHAIN, "too complex"),
        ("json", {"oneOf": [PERSON | {"required": ["age"]}, NAMED]}, "oneOf"),
        ("regex", "(?=a)b", "look-around"),
        ("regex", "a\\", "lone backslash"),
        ("regex", "a" * 20_000, "at most 16384 characters"),
        ("choice", [], "one or more strings"),
    ],
    ids=lambda value: str(value)[:20],
)
async def test_bad_structure_is_refused_with_the_cause(model_folder, kind, value, words):
    markup = load_variant(model_folder, "hermes").markup
    with pytest.raises(Refusal, match=words) as caught:
        await markup.grammar("", Tools(SPECS), Structure(kind, value, "field", strict=True))
    assert (caught.value.status, caught.value.param) == (400, "field")
    assert len(caught.value.message) < 500


async def test_a_schema_that_would_compile_for_minutes_holds_up_no_other(model_folder):
    markup = load_variant(model_folder, "hermes").markup
    await markup.grammar("", None, YES_OR_NO)  # The helper has started.
    slow = asyncio.create_task(markup.grammar("", None, Structure("json", WIDE)))
    await asyncio.sleep(0)
    assert await markup.grammar("", None, Structure("regex", "[a-z]+ing"))
    assert not slow.done()
    with pytest.raises(Refusal, match="too complex"):
        await slow


def test_a_dead_helper_is_replaced(model_folder):
    trial = GrammarTrial((model_folder / "tokenizer.json").read_text)
    assert trial.problem('start: "a"') == ""
    trial._helper.kill()
    trial._helper.wait()
    assert "too complex" in trial.problem(f"start: %json {json.dumps(CHAIN)}")  # Its last judge.
    assert trial.problem('start: "b"') == ""
