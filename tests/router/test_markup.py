"""The parsers of tool calls and reasoning, and what is learnt from a template."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers.utils.chat_template_utils import render_jinja_template

from tests.router import tool_models
from tests.router.tool_models import SPECS, write_calls
from warmfleet.router.api.events import join_events
from warmfleet.router.backend import Refusal
from warmfleet.router.text.markup import ReplyParser
from warmfleet.router.text.reasoning import KNOWN_TAGS, ReasoningParser, thinking_after
from warmfleet.router.text.tools import HERMES, LLAMA3, MISTRAL, Tools, find_format, prepare_history
from warmfleet.router.text.tools_parser import ToolParser

FORMS = {"hermes": HERMES, "llama3": LLAMA3, "mistral": MISTRAL}
OSLO = ("get_weather", '{"city": "Oslo"}')
CALL = write_calls("hermes", ("get_weather", {"city": "Oslo"}))


def parse(chunks, form="hermes", cut=False, prompt="", **options):
    reasoning = ReasoningParser(thinking_after(prompt, KNOWN_TAGS[0]))
    parser = ReplyParser(reasoning, ToolParser(FORMS[form], Tools(SPECS, **options)))
    pieces = [piece for chunk in chunks for piece in parser.feed(chunk)] + parser.finish(cut)
    assert all(getattr(piece, "text", True) for piece in pieces)
    answer = join_events(pieces)
    return answer.reasoning, answer.text, [(call.name, call.arguments) for call in answer.calls]


@pytest.mark.parametrize(
    ("form", "reply", "text", "calls"),
    [
        ("hermes", "1 < 2 and <tool> {x} ", "1 < 2 and <tool> {x} ", []),
        ("hermes", "A near miss: <tool_ca", "A near miss: <tool_ca", []),
        ("hermes", f"Let me look.\n{CALL}\n", "Let me look.", [OSLO]),
        ("hermes", f"<{CALL}\nDone.", "<\nDone.", [OSLO]),
        ("hermes", f"{CALL}\r\n\r\n{CALL}", "", [OSLO, OSLO]),
        ("hermes", CALL.removesuffix("</tool_call>"), "", [OSLO]),
        ("hermes", CALL.replace("}}", "}"), "", [OSLO]),
        ("hermes", '<tool_call>{"arguments":{"city": "Oslo"},"name":"get_weather"}', "", [OSLO]),
        (
            "hermes",
            '<tool_call>{"name": "f", "arguments": "{\\"a\\": 1}"}',
            "",
            [("f", '{"a": 1}')],
        ),
        ("hermes", '<tool_call>{"name": "get_time"}</tool_call>', "", [("get_time", "{}")]),
        ("hermes", '<tool_call>{"name": "f", "arguments": null}', "", [("f", "{}")]),
        ("hermes", '<tool_call>{"oops": 1}</tool_call>', '{"oops": 1}', []),
        ("hermes", '<tool_call>{"name": "\\ud800"}', '{"name": "\\ud800"}', []),
        ("hermes", "<tool_call>not JSON</tool_call>", "not JSON", []),
        ("llama3", '{"name": "get_weather", "parameters": {"city": "Oslo"}}', "", [OSLO]),
        ("llama3", '<|python_tag|>{"type": "function", "name": "f"}', "", [("f", "{}")]),
        ("llama3", ' {"name": "Ada", "age": 36}', ' {"name": "Ada", "age": 36}', []),
        ("llama3", '{"a": {"name": "get_time"}}', '{"a": {"name": "get_time"}}', []),
        ("llama3", '[1, 2] {"name": "get_time"}', '[1, 2] {"name": "get_time"}', []),
        (
            "mistral",
            '[1][TOOL_CALLS][{"name": "f", "arguments": {}, "id": "a"}]',
            "[1]",
            [("f", "{}")],
        ),
    ],
)
def test_reply_splits_into_text_and_calls_however_it_is_chunked(form, reply, text, calls):
    assert parse([reply], form) == parse(reply, form) == ("", text, calls)


@pytest.mark.parametrize(
    ("prompt", "reply", "reasoning", "text"),
    [
        ("", "\n<think>\nOne.\n\nTwo.\n</think>\n\n Three", "One.\n\nTwo.", " Three"),
        ("<think>\n", "a </b> c\n</think>\n\nd</think>", "a </b> c", "d</think>"),
        ("<think>\n", "<think>\nTwice opened</think>x", "Twice opened", "x"),
        ("", "<think>\n\n</think>\n\nx", "", "x"),
        ("", "<think>Never closed </thi", "Never closed </thi", ""),
        ("", " No <think>here</think>", "", " No <think>here</think>"),
        ("", " <thin", "", " <thin"),
        ("", f"<think>{CALL}</think>", CALL, ""),
    ],
)
def test_reasoning_is_kept_apart(prompt, reply, reasoning, text):
    assert parse([reply], prompt=prompt) == parse(reply, prompt=prompt) == (reasoning, text, [])


@pytest.mark.parametrize("form", FORMS)
def test_markup_inside_an_argument_is_data_and_no_cut_leaks_markup(form):
    arguments = {"city": '</tool_call> [TOOL_CALLS] "}\\', "days": [{"name": "x"}]}
    calls = [("get_weather", arguments), ("get_time", {})]
    reply = "<think>\nHm.\n</think>\n\n" + write_calls(form, *calls)
    whole = [(name, json.dumps(value)) for name, value in calls]
    assert parse([reply], form) == ("Hm.", "", whole)
    for length in range(len(reply)):
        reasoning, text, found = parse([reply[:length]], form, cut=True)
        assert (reasoning, text, found) == parse(reply[:length], form, cut=True)
        assert "Hm.".startswith(reasoning) and text == ""
        for (name, start), (whole_name, whole_text) in zip(found, whole, strict=False):
            assert name == whole_name and whole_text.startswith(start)


FRAGMENTS = [*'{}[]",:\\<\n a', "<think>", "</think>", "<tool_call>", "</tool_call>", "</t"]
FRAGMENTS += ["[TOOL_CALLS]", "<|python_tag|>", '{"name": "get_time"', ', "arguments": {']


@settings(max_examples=300, deadline=None)
@given(
    st.lists(st.sampled_from(FRAGMENTS), max_size=20),
    st.sampled_from(list(FORMS)),
    st.booleans(),
    st.sampled_from(["", "<think>"]),
)
def test_any_reply_parses_the_same_in_any_chunks(chunks, form, cut, prompt):
    reply = "".join(chunks)
    whole = parse([reply], form, cut, prompt)
    assert parse(chunks, form, cut, prompt) == parse(reply, form, cut, prompt) == whole


def test_arguments_are_handed_out_as_they_arrive():
    parser = ToolParser(HERMES, Tools(SPECS))
    parser.feed('<tool_call>\n{"name": "get_weather", "arguments": {"city": "')
    assert [piece.text for piece in parser.feed("Os")] == ["Os"]


def test_calls_beyond_those_allowed_are_dropped():
    assert parse([CALL * 2], parallel=False) == ("", "", [OSLO])
    assert parse([f"No.{CALL}"], choice="none") == ("", "No.", [])


def renderer(template):
    def render(messages, tools):
        return render_jinja_template([messages], tools=tools, chat_template=template)[0][0]

    return render


def test_format_is_learnt_from_how_the_template_writes_a_call():
    assert find_format(renderer(tool_models.HERMES), None) == HERMES
    assert find_format(renderer(tool_models.MISTRAL), None) == MISTRAL
    assert find_format(renderer(tool_models.MISTRAL.replace("] [", "][")), None).before == "["
    single = find_format(renderer(tool_models.LLAMA3), None)
    assert (single.name, single.parallel) == ("llama3", False)


def test_unknown_format_is_not_guessed_but_can_be_named():
    xml = renderer(tool_models.HERMES.replace('{"name": ', "<function="))
    assert find_format(xml, None) is None
    assert find_format(xml, "mistral") == MISTRAL
    with pytest.raises(ValueError, match="'qwen' is not hermes"):
        find_format(xml, "qwen")


@pytest.mark.parametrize(
    ("arguments", "prepared"),
    [('{"a": 1}', {"a": 1}), ("", {}), ('{"a": "cu', '{"a": "cu'), ('"\\ud800"', '"\\ud800"')],
)
def test_earlier_arguments_reach_the_template_as_objects_where_they_can(arguments, prepared):
    call = {"id": "1", "function": {"name": "f", "arguments": arguments}}
    (message,) = prepare_history([{"role": "assistant", "tool_calls": [call]}], HERMES)
    assert message["tool_calls"][0]["function"]["arguments"] == prepared


@pytest.mark.parametrize(
    ("tools", "words"),
    [
        (Tools([{"type": "web_search"}]), "only tools of type 'function'"),
        (Tools([{"function": {}}]), "needs a name"),
        (Tools([{"function": {"name": "f", "parameters": "x"}}]), "JSON Schema object"),
        (Tools(SPECS * 2), "Two tools are named 'get_weather'"),
        (Tools(SPECS * 513), "at most 1024 tools"),
        (Tools([], "required"), "at least one tool"),
        (Tools(SPECS, "required", ["other"]), "'other', which is not in tools"),
    ],
)
def test_bad_tools_are_refused_with_the_cause(tools, words):
    with pytest.raises(Refusal, match=words):
        tools.check()
