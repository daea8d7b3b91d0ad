"""Turns every kind of tool that a client can run into a function, and each call back again.

Chat templates know only functions. So a tool in a namespace gets a qualified name, and a custom
tool, whose input is free text, becomes a function of one string.
"""

import json
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any, Literal, NamedTuple

import orjson

from warmfleet.router.backend import Refusal
from warmfleet.router.text.tools import Tools

CUSTOM_KEY = "input"


class Origin(NamedTuple):
    """A tool as its client knows it."""

    kind: str  # "function", "custom" or "tool_search"
    name: str
    namespace: str | None = None

    @property
    def function_name(self) -> str:
        return f"{self.namespace.removesuffix('__')}__{self.name}" if self.namespace else self.name


class Toolbox:
    """A request's tools. A deferred one stays out of the list at the prompt's start.

    It is described where the conversation brings it in, so that finding it costs no cache hit.
    """

    def __init__(self) -> None:
        self._listed: list[dict[str, Any]] = []
        self._specs: dict[str, dict[str, Any]] = {}  # Listed or not, by the function's name.
        self._origins: dict[str, Origin] = {}
        self._described: set[str] = set()

    def add(self, origin: Origin, spec: dict[str, Any], deferred: bool = False) -> None:
        self._origins[origin.function_name] = origin
        if deferred:
            self._specs.setdefault(origin.function_name, spec)
        else:
            self._specs[origin.function_name] = spec
            self._listed.append(spec)
            self._described.add(origin.function_name)

    def describe(self, names: Iterable[str]) -> str:
        """Tell the model of tools that it may call from here on. Each is defined only once."""
        lines = []
        for name in names:
            is_new = name in self._specs and name not in self._described
            function = self._specs[name]["function"] if is_new else {"name": name}
            lines.append(json.dumps(function, ensure_ascii=False))
            self._described.add(name)
        return "\n".join(["These tools are now available:", *lines]) if lines else "No tools."

    def origin(self, name: str) -> Origin:
        """Whose call this is. A model may leave out the namespace, or set it off with a dot."""
        if name in self._origins:
            return self._origins[name]
        alike = [o for o in self._origins.values() if name in (o.name, f"{o.namespace}.{o.name}")]
        return alike[0] if len(alike) == 1 else Origin("function", name)

    def tools(
        self,
        choice: Literal["auto", "none", "required"],
        allowed: Sequence[str] | None,
        parallel: bool,
        streamed: bool,
    ) -> Tools:
        listed = set(map(id, self._listed))
        unlisted = [spec for spec in self._specs.values() if id(spec) not in listed]
        return Tools(self._listed, choice, allowed, parallel, unlisted, streamed)


def refuse_hosted(kind: object) -> Refusal:
    message = f"`tool_choice` forces a tool of type {str(kind)[:64]!r}, which this server lacks."
    return Refusal(400, message, param="tool_choice")


def function_tool(
    name: str, description: str | None, parameters: dict[str, Any] | None, strict: bool
) -> dict[str, Any]:
    """A tool in the shape of a chat completion's, so that every dialect renders it alike."""
    function = {"name": name, "description": description, "parameters": parameters}
    given = {key: value for key, value in function.items() if value is not None}
    return {"type": "function", "function": given | {"strict": True} if strict else given}


def custom_tool(name: str, description: str | None, form: Any) -> dict[str, Any]:
    """The model is shown the grammar of the input, if it has one, but is not held to it."""
    meaning = "The tool's whole input, as plain text."
    match form:
        case {"definition": str(rules)} | {"grammar": {"definition": str(rules)}}:
            meaning += f" It follows this grammar:\n{rules}"
    properties = {CUSTOM_KEY: {"type": "string", "description": meaning}}
    schema = {"type": "object", "properties": properties, "required": [CUSTOM_KEY]}
    return function_tool(name, description, schema, strict=False)


def custom_input(arguments: str) -> str:
    """A custom tool's input, under whatever one name the model gave it."""
    with suppress(ValueError):
        values = list(orjson.loads(arguments).values())
        if len(values) == 1 and isinstance(values[0], str):
            return values[0]
    return arguments
