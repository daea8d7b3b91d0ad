"""A request's tools, and the calls of earlier turns."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from hashlib import blake2b
from typing import Any, Literal

from warmfleet.router.backend import Refusal
from warmfleet.router.text.formats import ToolFormat
from warmfleet.router.text.long_json import load_json
from warmfleet.router.text.schema import check_size

Message = dict[str, Any]

MAX_TOOLS = 1024
MAX_NAME_LENGTH = 256
SHORT_ID = re.compile(r"[A-Za-z0-9]{9}")  # What Mistral's templates demand of a call's id.
CARRIES_SHORT_ID = re.compile(rf"call_[0-9a-f]{{16}}_({SHORT_ID.pattern})")


@dataclass(frozen=True)
class Tools:
    """The functions on offer, and what the request demands of the reply."""

    specs: Sequence[dict[str, Any]]  # Each is {"type": "function", "function": {"name": ...}}.
    choice: Literal["auto", "none", "required"] = "auto"
    allowed: Sequence[str] | None = None  # The names that may be called; None is all.
    parallel: bool = True
    unlisted: Sequence[dict[str, Any]] = ()  # Callable, but described in the chat, if at all.
    streamed: bool = False  # Hand out arguments as they come, even if the call may never end.

    @property
    def functions(self) -> list[dict[str, Any]]:
        return [spec["function"] for spec in (*self.specs, *self.unlisted)]

    @property
    def callable_functions(self) -> list[dict[str, Any]]:
        allowed = set(self.allowed or ())
        return [f for f in self.functions if self.allowed is None or f["name"] in allowed]

    def check(self) -> None:
        if len(self.specs) + len(self.unlisted) > MAX_TOOLS:
            raise Refusal(400, f"A request may have at most {MAX_TOOLS} tools.", param="tools")
        names: set[str] = set()
        for position, spec in enumerate((*self.specs, *self.unlisted)):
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
    if not isinstance(function.get("description") or "", str):
        raise Refusal(400, f"{param}: description must be a string.", param=param)
    return name


def prepare_history(messages: Sequence[Message], form: ToolFormat | None) -> list[Message]:
    """Put earlier calls and results into the shape that chat templates expect."""

    def fit(call_id: object) -> object:
        if form is None or not form.short_ids:
            return call_id
        if carried := CARRIES_SHORT_ID.fullmatch(str(call_id)):
            return carried[1]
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
    parsed = parse_or_keep(arguments) if isinstance(arguments, str) else arguments
    return {"name": function["name"], "arguments": parsed}


def parse_or_keep(arguments: str) -> Any:
    """The arguments of a call that was cut short are no JSON, and stay a string."""
    with suppress(ValueError):
        value = load_json(arguments.encode())
        check_size([value], max_values=len(arguments) + 1)  # Only its depth can be too much.
        return value
    return arguments
