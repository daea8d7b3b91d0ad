"""The items and the tools of a request to OpenAI's /v1/responses."""

from base64 import urlsafe_b64decode, urlsafe_b64encode
from collections.abc import Iterator
from contextlib import suppress
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BeforeValidator, Field, model_validator

from warmfleet.router.api.dialects.toolbox import CUSTOM_KEY, Origin, custom_tool, function_tool
from warmfleet.router.api.dialects.transcript import Transcript, or_other, text_as_parts
from warmfleet.router.api.query import Fields
from warmfleet.router.text.tools import MAX_NAME_LENGTH, MAX_TOOLS

REASONING_PREFIX = "warmfleet:"


class Function(Fields):
    """A tool of any type. Those that OpenAI's servers would run are left out."""

    type: str
    name: str = Field("", max_length=MAX_NAME_LENGTH)
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False
    format: dict[str, Any] | None = None  # Of a custom tool's input.
    tools: list["Function"] = Field([], max_length=MAX_TOOLS, fail_fast=True)  # Of a namespace.
    execution: str = "server"  # Of a tool search.
    defer_loading: bool = False

    @property
    def is_hosted(self) -> bool:
        is_own_search = self.type == "tool_search" and self.execution == "client"
        return self.type not in ("function", "custom", "namespace") and not is_own_search

    def offer(self, transcript: Transcript, listing: Literal["all", "eager", "none"]) -> list[str]:
        """Add it to the toolbox, and return the names of its functions."""
        names = []
        for tool, namespace in self._members():
            if tool.is_hosted or tool.type == "namespace":
                transcript.omissions.add(f"tools.{tool.type}")
                continue
            name = "tool_search" if tool.type == "tool_search" else tool.name
            origin = Origin(tool.type, name, namespace)
            names.append(origin.function_name)
            if tool.type == "custom":
                spec = custom_tool(names[-1], tool.description, tool.format)
            else:
                spec = function_tool(names[-1], tool.description, tool.parameters, tool.strict)
            deferred = listing == "none" or (listing == "eager" and tool.defer_loading)
            transcript.toolbox.add(origin, spec, deferred)
        return names

    def _members(self) -> Iterator[tuple["Function", str | None]]:
        if self.type != "namespace":
            yield self, None
            return
        for index, tool in enumerate(self.tools):
            # The namespace's own description is said once, with its first tool.
            texts = filter(None, (None if index else self.description, tool.description))
            yield tool.model_copy(update={"description": "\n".join(texts) or None}), self.name


Functions = Annotated[list[Function], Field(max_length=MAX_TOOLS, fail_fast=True)]


class Breakpoint(Fields):
    ttl: Literal["30m", "12h"] = "30m"


class Part(Fields):
    """Text, or else an image or a file."""

    type: str
    text: str | None = Field(None, validation_alias=AliasChoices("text", "refusal"))
    prompt_cache_breakpoint: Breakpoint | None = None

    @model_validator(mode="after")
    def _check_text(self) -> "Part":
        if self.text is None and self.type.endswith("text"):
            raise ValueError("`text` is missing")
        return self


Parts = Annotated[list[Part], Field(fail_fast=True), BeforeValidator(text_as_parts)]


def _join(parts: list[Part], transcript: Transcript, role: str) -> str:
    note = transcript.omissions.attachment
    return "\n".join(note(it.type, role, "input") if it.text is None else it.text for it in parts)


def _mark(parts: list[Part], transcript: Transcript) -> None:
    for part in parts:
        if point := part.prompt_cache_breakpoint:
            transcript.retain(12 * 3600 if point.ttl == "12h" else 1800)


class MessageItem(Fields):
    type: Literal["message"]
    role: Literal["user", "assistant", "system", "developer"]
    content: Parts

    def write(self, transcript: Transcript) -> None:
        role = "system" if self.role == "developer" else self.role
        transcript.say(role, _join(self.content, transcript, role))
        _mark(self.content, transcript)


def pack_reasoning(text: str) -> str:
    """For clients that send back only `encrypted_content`. It hides nothing that they lack."""
    return text and REASONING_PREFIX + urlsafe_b64encode(text.encode()).decode()


class ReasoningItem(Fields):
    type: Literal["reasoning"]
    content: Parts = Field(default_factory=list)
    summary: Parts = Field(default_factory=list)
    encrypted_content: str = ""

    def write(self, transcript: Transcript) -> None:
        text = _join(self.content or self.summary, transcript, "assistant")
        if not self.content and self.encrypted_content.startswith(REASONING_PREFIX):
            with suppress(ValueError):
                text = urlsafe_b64decode(self.encrypted_content[len(REASONING_PREFIX) :]).decode()
        transcript.think(text)


class CallItem(Fields):
    type: Literal["function_call"]
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str

    def write(self, transcript: Transcript) -> None:
        name = Origin("function", self.name, self.namespace).function_name
        transcript.call(self.call_id, name, self.arguments)


class CustomCallItem(Fields):
    type: Literal["custom_tool_call"]
    call_id: str
    name: str
    namespace: str | None = None
    input: str

    def write(self, transcript: Transcript) -> None:
        name = Origin("custom", self.name, self.namespace).function_name
        transcript.call(self.call_id, name, {CUSTOM_KEY: self.input})


class SearchItem(Fields):
    type: Literal["tool_search_call"]
    call_id: str = ""
    arguments: dict[str, Any] | str = ""

    def write(self, transcript: Transcript) -> None:
        transcript.call(self.call_id, "tool_search", self.arguments)


class ResultItem(Fields):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: Parts

    def write(self, transcript: Transcript) -> None:
        transcript.result(self.call_id, _join(self.output, transcript, "tool"))
        _mark(self.output, transcript)


class ToolsItem(Fields):
    """Tools that become available in the middle of a conversation."""

    type: Literal["tool_search_output", "additional_tools"]
    call_id: str = ""
    tools: Functions = Field([])

    def write(self, transcript: Transcript) -> None:
        is_result = self.type == "tool_search_output"
        # Ahead of all turns but the system's, they can join the list at no cost.
        is_listed = not is_result and not transcript.has_begun
        names = [
            n for tool in self.tools for n in tool.offer(transcript, "all" if is_listed else "none")
        ]
        if is_result:
            transcript.result(self.call_id, transcript.toolbox.describe(names))
        elif not is_listed:
            transcript.say("system", transcript.toolbox.describe(names))


class ReferenceItem(Fields):
    """An item of a stored response, which is put in its place before the request is read."""

    type: Literal["item_reference"]
    id: str

    def write(self, transcript: Transcript) -> None:
        raise AssertionError("references are resolved first")


class OtherItem(Fields):
    """The work of a hosted tool, or an item of some type that is newer than this server."""

    type: Literal["other"]
    kind: str = "other"

    def write(self, transcript: Transcript) -> None:
        transcript.omissions.add(f"input.{self.kind}")


def _typed(item: Any) -> Any:
    """A message and a reference may each leave out their type."""
    if not isinstance(item, dict) or item.get("type"):
        return item
    return item | {"type": "item_reference" if "id" in item and "role" not in item else "message"}


_Known = (
    MessageItem
    | ReasoningItem
    | CallItem
    | CustomCallItem
    | SearchItem
    | ResultItem
    | ToolsItem
    | ReferenceItem
    | OtherItem
)
Item = Annotated[_Known, Field(discriminator="type"), or_other(_Known), BeforeValidator(_typed)]
