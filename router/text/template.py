"""Learns what a chat template can render, by rendering small chats and looking for their words.

Templates differ in what they refuse, and in what they leave out without a word. `fitting` reshapes
each conversation by what is learnt here.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any

from warmfleet.router.text.formats import FORMAT_NAMES, FORMATS, HERMES, ToolFormat
from warmfleet.router.text.tools import Message

Render = Callable[..., str]  # Takes messages, tools and the template's own variables.

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
# The variables by which templates keep the reasoning of turns before the last user message.
KEEP_REASONING = {
    "preserve_thinking": True,
    "clear_thinking": False,
    "truncate_history_thinking": False,
}

_OFFERED, _CALLED, _WORD = "probe_offered", "probe_called", "probe_word"
_SCHEMA = {"type": "object", "properties": {"x": {"type": "integer", "description": "x"}}}


@dataclass(frozen=True)
class Traits:
    """What a template renders whole and in its place. The defaults leave a chat as it is."""

    system: bool = True  # A system message at the start, on every turn.
    later_system: bool = True
    repeats: bool = True  # Two user messages, or two assistant messages, in a row.
    assistant_first: bool = True
    no_user: bool = True  # A chat with no user message.
    empty_reply: bool = True
    names: bool = True  # A user's `name`.
    tools: bool = True
    bare_tools: bool = True  # Those with no description or no parameters.
    references: bool = True  # What a schema's `$ref` names.
    calls: bool = True
    text_before_calls: bool = True
    results: bool = True
    stray_results: bool = True  # Those that follow no call.
    user_after_calls: bool = True  # With no reply in between.
    reasoning_key: str | None = REASONING_KEYS[0]
    efforts: tuple[str, ...] = EFFORTS  # The values of `reasoning_effort` that it takes.


def _tool(**fields: Any) -> dict[str, Any]:
    function = {"name": _OFFERED, "description": "A probe.", "parameters": _SCHEMA} | fields
    return {"type": "function", "function": {k: v for k, v in function.items() if v is not None}}


def _calls(count: int = 1, /, **fields: str) -> Message:
    called = {"name": _CALLED, "arguments": {"x": 1}}
    calls = [{"id": f"{i:09}", "type": "function", "function": called} for i in range(count)]
    return {"role": "assistant", "content": "", "tool_calls": calls, **fields}


def _said(role: str, number: int, **fields: str) -> Message:
    return {"role": role, "content": f"probe_{role}_{number}", **fields}


_SYSTEM, _NOTE = _said("system", 1), _said("system", 2)
_USER, _AGAIN = _said("user", 1), _said("user", 2)
_REPLY, _MORE = _said("assistant", 1), _said("assistant", 2)
_RESULT = _said("tool", 1, tool_call_id=f"{0:09}", name=_CALLED)


def _probe(render: Render, chat: list[Message], *tools: dict[str, Any], **variables: Any) -> str:
    """A chat's text, or "" if the template refuses it."""
    try:
        return render(chat, list(tools) or None, **variables)
    except Exception:  # A template is a program, and can fail in any way.
        return ""


def _in_order(text: str, words: list[str]) -> bool:
    places = [text.find(word) for word in words]
    return bool(text) and -1 not in places and places == sorted(places)


def shows_tools(render: Render) -> bool:
    return _OFFERED in _probe(render, [_USER], _tool())


def plain_chat(render: Render) -> str:
    """A text that holds the markers between turns."""
    chats = ([_SYSTEM, _USER], [_USER, _REPLY, _AGAIN])
    return "".join(_probe(render, chat) for chat in chats)


def chat_with_result(render: Render) -> str:
    return _probe(render, [_USER, _calls(), _RESULT])


def find_reply_opening(render: Render) -> str:
    """What follows a prompt's last words, as far as it still stands once the reply is history."""
    prompt = _probe(render, [_USER], add_generation_prompt=True)
    history = _probe(render, [_USER, _REPLY, _AGAIN])
    now, later = (text.partition(_USER["content"])[2] for text in (prompt, history))
    return "".join(
        a for a, _ in takewhile(lambda it: it[0] == it[1], zip(now, later, strict=False))
    )


def find_traits(render: Render) -> Traits:
    if not _probe(render, [_USER]):  # It wants something that these chats lack.
        return Traits()
    tools = [_tool()] if shows_tools(render) else []

    def shows(*chat: Message) -> bool:
        words = [message["content"] for message in chat if message["content"]]
        has_calls = any(message["role"] == "tool" or "tool_calls" in message for message in chat)
        return _in_order(_probe(render, list(chat), *(tools if has_calls else ())), words)

    def reasons(key: str) -> bool:
        chats = ([_USER, _calls(**{key: _WORD}), _RESULT], [_USER, _REPLY | {key: _WORD}])
        return any(_WORD in _probe(render, chat, *tools) for chat in chats)

    calls = _CALLED in _probe(render, [_USER, _calls()], *tools)
    call = _calls() if calls else _REPLY
    reasoning_key = next(filter(reasons, REASONING_KEYS), None)
    spoken = _calls(content=_WORD, **({reasoning_key: "Hm."} if reasoning_key else {}))
    system = shows(_SYSTEM, _USER, _REPLY, _AGAIN)
    referring = {"type": "object", "properties": {"x": {"$ref": "#/$defs/X"}}}
    referring["$defs"] = {"X": {"type": "object", "properties": {_WORD: {"type": "string"}}}}
    efforts = [it for it in EFFORTS if _probe(render, [_USER], reasoning_effort=it)]
    before_note = ([_SYSTEM], [_USER], [_USER, _REPLY], [_USER, call, _RESULT])
    return Traits(
        system=system,
        later_system=system and all(shows(*chat, _NOTE, _AGAIN) for chat in before_note),
        repeats=shows(_USER, _AGAIN) and shows(_USER, _REPLY, _MORE, _AGAIN),
        assistant_first=shows(_REPLY, _USER),
        no_user=shows(_SYSTEM) and (not tools or _OFFERED in _probe(render, [_SYSTEM], *tools)),
        empty_reply=shows(_USER, _REPLY | {"content": ""}, _AGAIN),
        names=_WORD in _probe(render, [_USER | {"name": _WORD}]),
        tools=bool(tools),
        bare_tools=_OFFERED in _probe(render, [_USER], _tool(description=None, parameters=None)),
        references=_WORD in _probe(render, [_USER], _tool(parameters=referring)),
        calls=calls,
        text_before_calls=_in_order(
            _probe(render, [_USER, spoken, _RESULT], *tools), [_WORD, _CALLED]
        ),
        # A template that knows no tools may still print any role, but its model saw no such turn.
        results=bool(tools or calls) and shows(_USER, call, _RESULT, _MORE, _AGAIN),
        stray_results=shows(_USER, _RESULT) and shows(_USER, _REPLY, _RESULT),
        user_after_calls=shows(_USER, call, _RESULT, _AGAIN) and shows(_USER, call, _AGAIN),
        reasoning_key=reasoning_key,
        efforts=tuple(efforts) or EFFORTS,
    )


def find_format(render: Render, name: str | None) -> ToolFormat | None:
    """The format in which a template writes a call, unless `name` asks for another.

    Some templates write no calls, and only tell the model how to. One that knows no tools at all
    gets Hermes's format. None is left for a template that has a format of its own.
    """
    candidates = [form for form in FORMATS if name in (None, form.name)]
    if not candidates:
        raise ValueError(f"The tool format {name!r} is not {', '.join(FORMAT_NAMES)}.")
    text = _probe(render, [_USER, _calls()], _tool())
    for form in candidates:
        if writes_as(form, text):
            several = _probe(render, [_USER, _calls(2)], _tool()).count(_CALLED) >= 2
            return replace(form, parallel=several and form.parallel)
    if name:
        return candidates[0]
    if _CALLED in text:
        return None
    offer = _probe(render, [_USER], _tool())
    return next((form for form in candidates if form.opener and form.opener in offer), HERMES)


def writes_as(form: ToolFormat, text: str) -> bool:
    """Whether the probe's call stands in a text as `form` writes it, to its first argument."""
    call = form.write([(_CALLED, {"x": 1})])
    start = call[: call.index("x", call.index(_CALLED)) + 1]
    with_id = start.replace(_CALLED, f"{_CALLED}{form.id_marker}{0:09}")
    return start in text or with_id in text


def renders_calls_as(render: Render, form: ToolFormat) -> bool:
    return writes_as(form, _probe(render, [_USER, _calls()], _tool()))
