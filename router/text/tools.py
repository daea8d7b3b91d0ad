"""A request's tools, the ways models write a call, and how to tell which one a template uses."""

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from hashlib import blake2b
from typing import Any, Literal

import orjson
from jinja2 import TemplateError

from warmfleet.router.backend import Refusal

Message = dict[str, Any]
Render = Callable[[list[Message], list[dict[str, Any]]], str]

MAX_TOOLS = 1024
MAX_NAME_LENGTH = 256


@dataclass(frozen=True)
class Tools:
    """The functions on offer, and what the request demands of the reply."""

    specs: Sequence[dict[str, Any]]  # Each is {"type": "function", "function": {"name": ...}}.
    choice: Literal["auto", "none", "required"] = "auto"
    allowed: Sequence[str] | None = None  # The names that may be called; None is all.
    parallel: bool = True

    @property
    def functions(self) -> list[dict[str, Any]]:
        return [spec["function"] for spec in self.specs]

    @property
    def callable_functions(self) -> list[dict[str, Any]]:
        allowed = set(self.allowed or ())
        return [f for f in self.functions if self.allowed is None or f["name"] in allowed]

    def check(self) -> None:
        if len(self.specs) > MAX_TOOLS:
            raise Refusal(400, f"A request may have at most {MAX_TOOLS} tools.", param="tools")
        names: set[str] = set()
        for position, spec in enumerate(self.specs):
            name = _function_name(spec, f"tools[{position}]")
            if name in names:
                raise Refusal(400, f"Two tools are named {name!r}.", param="tools")
            names.add(name)
        if unknown := sorted(set(self.allowed or ()) - names):
            message = f"tool_choice names {unknown[0][:MAX_NAME_LENGTH]!r}, which is not in tools."
            raise Refusal(400, message, param="tool_choice")
        needs_one = self.choice == "required" or self.allowed is not None
        if needs_one and not self.callable_functions:
            raise Refusal(400, "tool_choice needs at least one tool.", param="tool_choice")


def _function_name(spec: dict[str, Any], param: str) -> str:
    function = spec.get("function")
    if spec.get("type", "function") != "function" or not isinstance(function, dict):
        raise Refusal(400, f"{param}: only tools of type 'function' are supported.", param=param)
    name = function.get("name")
    if not isinstance(name, str) or not 0 < len(name) <= MAX_NAME_LENGTH:
        message = f"{param} needs a name of 1 to {MAX_NAME_LENGTH} characters."
        raise Refusal(400, message, param=param)
    if not isinstance(function.get("parameters") or {}, dict):
        raise Refusal(400, f"{param}: parameters must be a JSON Schema object.", param=param)
    return name


@dataclass(frozen=True)
class ToolFormat:
    """Calls are written as `opener + before + CALL (between CALL)* + after`.

    A CALL is a JSON object with the function's name and its arguments.
    """

    name: str
    opener: str  # Empty where a reply simply starts with the first call.
    before: str
    between: str
    after: str
    markers: tuple[str, ...]  # Markup that never reaches the client.
    arguments_key: str = "arguments"
    short_ids: bool = False  # The template insists on call ids of nine letters and digits.
    parallel: bool = True  # The template takes back a turn with several calls.

    def call_start(self, name: str) -> str:
        """A call's text up to its arguments."""
        return f'{{"name": {json.dumps(name, ensure_ascii=False)}, "{self.arguments_key}": '


HERMES = ToolFormat(
    "hermes",
    opener="<tool_call>",
    before="\n",
    between="\n</tool_call>\n<tool_call>\n",
    after="\n</tool_call>",
    markers=("<tool_call>", "</tool_call>"),
)
LLAMA3 = ToolFormat(
    "llama3",
    opener="",
    before="",
    between="; ",
    after="",
    markers=("<|python_tag|>",),
    arguments_key="parameters",
)
MISTRAL = ToolFormat(
    "mistral",
    opener="[TOOL_CALLS]",
    before=" [",
    between=", ",
    after="]",
    markers=("[TOOL_CALLS]",),
    short_ids=True,
)
FORMATS = (HERMES, MISTRAL, replace(MISTRAL, before="["), LLAMA3)

_OFFERED, _CALLED = "probe_offered", "probe_called"


def _probe(render: Render, num_calls: int) -> str:
    """Render a chat that offers one tool and calls another; "" if the template refuses it."""
    schema = {"type": "object", "properties": {"x": {"type": "integer", "description": "x"}}}
    offered = {"name": _OFFERED, "description": "A probe.", "parameters": schema}
    called = {"name": _CALLED, "arguments": {"x": 1}}
    calls = [{"id": f"{i:09}", "type": "function", "function": called} for i in range(num_calls)]
    chat: list[Message] = [{"role": "user", "content": "Hello"}]
    if calls:
        chat.append({"role": "assistant", "content": "", "tool_calls": calls})
    try:
        return render(chat, [{"type": "function", "function": offered}])
    except (Refusal, TemplateError, TypeError, ValueError):
        return ""


def shows_tools(render: Render) -> bool:
    return _OFFERED in _probe(render, 0)


def find_format(render: Render, name: str | None) -> ToolFormat | None:
    """The format in which a template writes a call, unless `name` asks for another."""
    candidates = [form for form in FORMATS if name in (None, form.name)]
    if not candidates:
        raise ValueError(f"The tool format {name!r} is not hermes, llama3 or mistral.")
    text = _probe(render, 1)
    for form in candidates:
        if form.opener + form.before + form.call_start(_CALLED) in text:
            return replace(form, parallel=_probe(render, 2).count(_CALLED) >= 2)
    return candidates[0] if name else None


def prepare_history(messages: Sequence[Message], form: ToolFormat | None) -> list[Message]:
    """Put earlier calls and results into the shape that chat templates expect."""

    def fit(call_id: object) -> object:
        if form is None or not form.short_ids:
            return call_id
        return blake2b(ascii(call_id).encode(), digest_size=5).hexdigest()[:9]

    prepared = []
    for original in messages:
        # Templates ask whether a message has the key, so an empty list must go.
        message = {key: value for key, value in original.items() if key != "tool_calls"}
        if calls := original.get("tool_calls"):
            message["content"] = message.get("content") or ""
            message["tool_calls"] = [
                {"id": fit(call.get("id")), "type": "function", "function": _parse_call(call)}
                for call in calls
            ]
        if "tool_call_id" in message:
            message["tool_call_id"] = fit(message["tool_call_id"])
        prepared.append(message)
    return prepared


def _parse_call(call: dict[str, Any]) -> dict[str, Any]:
    function = call.get("function")
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise Refusal(400, "Each of tool_calls needs a function with a name.", param="messages")
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        # A call that was cut short comes back as it was sent, and stays a string.
        with suppress(ValueError):
            arguments = orjson.loads(arguments)
    return {"name": function["name"], "arguments": arguments}
