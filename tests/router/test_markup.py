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
from warmfleet.router.text import formats
from warmfleet.router.text.formats import HERMES, MISTRAL
from warmfleet.router.text.reasoning import CHANNELS, GRANITE_TAGS, KNOWN_TAGS, thinking_after
from warmfleet.router.text.reply import ReplyParser
from warmfleet.router.text.template import find_format
from warmfleet.router.text.tools import Tools, prepare_history

FORMS = {
    name.lower(): form for name, form in vars(formats).items() if type(form) is formats.ToolFormat
}
OSLO = ("get_weather", '{"city": "Oslo"}')
CALL = write_calls("hermes", ("get_weather", {"city": "Oslo"}))
LLAMA_CALL = write_calls("llama3", ("get_weather", {"city": "Oslo"}))


def parse(chunks, form="hermes", cut=False, prompt="", specs=SPECS, tags=KNOWN_TAGS[0], **options):
    if form == "harmony":
        prompt, tags = "<|start|>assistant", CHANNELS
    parser = ReplyParser(FORMS[form], Tools(specs, **options), thinking_after(prompt, tags))
    pieces = [piece for chunk in chunks for piece in parser.feed(chunk)] + parser.finish(cut)
    assert all(getattr(piece, "text", True) for piece in pieces)
    answer = join_events(pieces)
    return answer.reasoning, answer.text, [(call.name, call.arguments) for call in answer.calls]


@pytest.mark.parametrize(
    ("form", "reply", "text", "calls"),
    [
        ("hermes", f"Let me look.\n{CALL}\n", "Let me look.", [OSLO]),
        ("hermes", f"<{CALL}\nDone.", "<\nDone.", [OSLO]),
        ("hermes", f"{CALL}\r\n\r\n{CALL}", "", [OSLO, OSLO]),
        ("hermes", f"<tool_call> {CALL}", "<tool_call> ", [OSLO]),
        ("hermes", f"```\nx\n```\n{CALL} So.", "```\nx\n``` So.", [OSLO]),
        ("hermes", f"```py\nNever closed\n{CALL}", "```py\nNever closed", [OSLO]),
        ("hermes", CALL.removesuffix("</tool_call>"), "", [OSLO]),
        ("hermes", CALL.replace("}}", "}"), "", [OSLO]),
        ("hermes", CALL.replace("}}", ",},}"), "", [OSLO]),
        ("hermes", CALL.replace('"', "'"), "", [OSLO]),
        ("hermes", '<tool_call>{"arguments":{"city": "Oslo"},"name":"get_weather"}', "", [OSLO]),
        (
            "hermes",
            '<tool_call>{"name": "f", "arguments": "{\\"a\\": 1}"}',
            "",
            [("f", '{"a": 1}')],
        ),
        ("hermes", '<tool_call>{"name": "get_time"}</tool_call>', "", [("get_time", "{}")]),
        ("hermes", '<tool_call>{"name": "f", "arguments": null}', "", [("f", "{}")]),
        ("llama3", LLAMA_CALL, "", [OSLO]),
        ("llama3", f"I will look.\n\n{LLAMA_CALL}", "I will look.", [OSLO]),
        ("llama3", '<|python_tag|>{"type": "function", "name": "f"}', "", [("f", "{}")]),
        (
            "mistral",
            '[1][TOOL_CALLS][{"name": "f", "arguments": {}, "id": "a"}]',
            "[1]",
            [("f", "{}")],
        ),
        ("mistral_args", 'So:\n[TOOL_CALLS]get_weather{"city": "Oslo"}', "So:\n", [OSLO]),
        ("granite", f"<tool_call>[{LLAMA_CALL}, {LLAMA_CALL}]", "", [OSLO, OSLO]),
        (
            "harmony",
            "<|channel|>commentary to=get_time json<|message|>{}",
            "",
            [("get_time", "{}")],
        ),
    ],
)
def test_reply_splits_into_text_and_calls_however_it_is_chunked(form, reply, text, calls):
    assert parse([reply], form) == parse(reply, form) == ("", text, calls)


@pytest.mark.parametrize(
    ("written", "value"),
    [
        ('"eggs\n\tmilk"', "eggs\n\tmilk"),
        (r'"\d+\.txt"', r"\d+\.txt"),
        (r'"\u00e9\ud83d\ude00"', "é😀"),
        (r'"\ud800 \u12"', r"\ud800 \u12"),
        ("[True, None, {a: 'it\\'s'}]", [True, None, {"a": "it's"}]),
    ],
)
def test_arguments_that_are_nearly_json_become_json(written, value):
    reply = CALL.replace('"Oslo"', written)
    ((_, arguments),) = parse(reply)[2]
    assert json.loads(arguments) == {"city": value} and parse([reply]) == parse(reply)


@pytest.mark.parametrize("form", sorted(FORMS.keys() - {"harmony"}))
@pytest.mark.parametrize(
    "reply",
    [
        "Like so:\n\n```xml\nCALL\n```\n\nShall I?",
        "Like so:\n~~~~\n```\nCALL\n~~~~",
        "Write `CALL` for it.",
        "Put it after `OPENER`. A bare OPENER [like this] does nothing.",
        "1 < 2 and <tool> {x} ",
        "A near miss: <tool_ca",
        "OPENER not JSON </tool_call>",
        'OPENER{"oops": 1}\n',
        'OPENER{"name": "get_weather", "city": "Oslo"}',
        'OPENER{"name": "get_weather", "arguments": ' + "[" * 100,
        "OPENER",
        " \n",
    ],
)
def test_a_marker_that_makes_no_call_stays_in_the_text(form, reply):
    call = FORMS[form].write([("get_weather", {"city": "Oslo"})])
    reply = reply.replace("CALL", call).replace("OPENER", FORMS[form].opener)
    assert parse([reply], form) == parse(reply, form) == ("", reply, [])


@pytest.mark.parametrize(
    "reply", [' {"name": "Ada"}', '{"a": {"name": "get_time"}}', '[1, 2] {"name": "get_time"}']
)
def test_an_answer_in_json_is_no_bare_call(reply):
    assert parse([reply], "llama3") == parse(reply, "llama3") == ("", reply, [])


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
        ("", '<think><tool_call>{"na</think>x', '<tool_call>{"na', "x"),
    ],
)
def test_reasoning_is_kept_apart(prompt, reply, reasoning, text):
    assert parse([reply], prompt=prompt) == parse(reply, prompt=prompt) == (reasoning, text, [])


def test_each_of_harmony_s_messages_keeps_all_of_its_text():
    reply = (
        CHANNELS.write("One.\n") + CHANNELS.write("Two. ") + "<|channel|>final<|message|> Three\n"
    )
    assert parse(reply, "harmony") == ("One.\n\nTwo. ", " Three\n", [])


def test_granite_s_answer_loses_its_tags():
    reply = "<think>Hm.</think><response>Four.</response>"
    assert parse(reply, "granite", tags=GRANITE_TAGS) == ("Hm.", "Four.", [])


def test_calls_that_end_an_unclosed_think_block_count_unless_the_reply_was_cut():
    reply = f"<think>\nI must look.\n{CALL}\n{CALL}"
    assert parse(reply) == parse([reply]) == ("I must look.", "", [OSLO, OSLO])
    assert parse(reply, cut=True) == (f"I must look.\n{CALL}\n{CALL}", "", [])


@pytest.mark.parametrize("form", ["qwen_xml", "glm", "glm_spaced"])
@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        ({"type": "string"}, "\n  007 \n\n", "\n  007 \n\n"),
        ({"type": "string"}, "", ""),
        ({"type": "string"}, "a\n</parameter>\n</arg_value> b", "a\n</parameter>\n</arg_value> b"),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"type": "integer"}, " 7 ", 7),
        ({"type": "integer"}, "seven", "seven"),
        ({"type": "boolean"}, "True", True),
        ({"type": ["string", "integer"]}, "1.5", "1.5"),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "12", "12"),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "null", None),
        ({"$ref": "#/$defs/Code"}, "12", "12"),
        ({"$ref": "#/properties/x"}, "12", 12),
        ({}, '"quoted"', '"quoted"'),
        ({}, "[1]", [1]),
    ],
)
def test_a_value_between_tags_is_typed_by_the_schema(form, schema, written, value):
    parameters = {"properties": {"x": schema}, "$defs": {"Code": {"type": "string"}}}
    specs = [{"function": {"name": "f", "parameters": parameters}}]
    ((_, arguments),) = parse(FORMS[form].write([("f", {"x": written})]), form, specs=specs)[2]
    assert arguments == json.dumps({"x": value})


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("form", FORMS)
def test_markup_inside_an_argument_is_data_and_no_cut_leaks_markup(form, streamed):
    arguments = {"city": '</tool_call> [TOOL_CALLS] "}\\', "more": [{"name": "x"}]}
    calls = [("get_weather", arguments), ("get_time", {})]
    tags = CHANNELS if form == "harmony" else KNOWN_TAGS[0]
    reply = tags.write("Hm.") + FORMS[form].write(calls)
    whole = [(name, json.dumps(value)) for name, value in calls]
    assert parse([reply], form, streamed=streamed) == ("Hm.", "", whole)
    for length in range(len(reply)):
        reasoning, text, found = parse([reply[:length]], form, cut=True, streamed=streamed)
        assert (reasoning, text, found) == parse(reply[:length], form, cut=True, streamed=streamed)
        assert "Hm.".startswith(reasoning) and text == ""
        for (name, start), (whole_name, whole_text) in zip(found, whole, strict=False):
            assert name == whole_name and whole_text.startswith(start)
            assert streamed or start == whole_text


FRAGMENTS = [*'{}[]",:\\<>\n a`', "<think>", "</think>", "</t", "```", "get_time", "call:", "1"]
FRAGMENTS += ['{"name": "get_time"', ', "arguments": {', "<function=", "<parameter=", "</function>"]
FRAGMENTS += ["</parameter>", "<|channel|>", "<|message|>", "<|end|>", " to=functions.", "analysis"]
FRAGMENTS += sorted({marker for form in FORMS.values() for marker in form.markers})


@settings(max_examples=1000, deadline=None)
@given(
    st.lists(st.sampled_from(FRAGMENTS), max_size=20),
    st.sampled_from(list(FORMS)),
    st.booleans(),
    st.booleans(),
    st.sampled_from(["</think>", "", "<think>"]),
)
def test_any_reply_parses_the_same_in_any_chunks(chunks, form, cut, streamed, prompt):
    reply = "".join(chunks)
    whole, *others = (
        parse(parts, form, cut, prompt, streamed=streamed) for parts in ([reply], chunks, reply)
    )
    assert others == [whole, whole]
    if not whole[2] and not cut and prompt == "</think>" and form != "harmony":
        assert whole[1] == reply
    assert streamed or all(isinstance(json.loads(text), dict) for _, text in whole[2])


@pytest.mark.parametrize("form", ["hermes", "qwen_xml", "gemma4"])
def test_arguments_are_handed_out_as_they_arrive_if_the_client_asks(form):
    start = FORMS[form].write([("get_weather", {"city": "Oslo"})]).partition("Os")[0]
    for streamed, expected in [(True, ["Os"]), (False, [])]:
        parser = ReplyParser(FORMS[form], Tools(SPECS, streamed=streamed))
        parser.feed(start)
        assert [piece.text for piece in parser.feed("Os")] == expected


def test_text_flows_on_after_a_marker_that_makes_no_call():
    parser = ReplyParser(HERMES, Tools(SPECS))
    assert join_events(parser.feed("A <tool_call> is")).text == "A <tool_call> is"


def test_calls_beyond_the_one_allowed_are_dropped():
    assert parse([CALL * 2], parallel=False) == ("", "", [OSLO])
    assert parse([f"No.{CALL}"], choice="none") == ("", f"No.{CALL}", [])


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
