"""The body of OpenAI's /v1/responses, and its translation into a query."""

from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BeforeValidator, Field, field_validator, model_validator

from warmfleet.router.api import limits
from warmfleet.router.api.dialects.transcript import Transcript, function_tool, text_as_parts
from warmfleet.router.api.query import CacheOptions, Chat, Fields, Options, Query
from warmfleet.router.backend import Refusal
from warmfleet.router.text.grammar import Structure
from warmfleet.router.text.tools import MAX_TOOLS, Tools

NEEDS_STATE = ("previous_response_id", "conversation", "background", "prompt", "context_management")
UNSUPPORTED = ("top_logprobs", "moderation")
STATELESS = "This server stores no responses: send the whole conversation as `input`."


class Breakpoint(Fields):
    ttl: Literal["30m", "12h"] = "30m"


class Part(Fields):
    type: Literal["input_text", "output_text", "text", "refusal", "reasoning_text", "summary_text"]
    text: str = Field(validation_alias=AliasChoices("text", "refusal"))
    prompt_cache_breakpoint: Breakpoint | None = None


# With a discriminator, the error for an image or a file names its type.
AnyPart = Annotated[Part, Field(discriminator="type")]
Parts = Annotated[list[AnyPart], Field(fail_fast=True), BeforeValidator(text_as_parts)]


def _join(parts: list[Part]) -> str:
    return "\n".join(part.text for part in parts)


def _mark(parts: list[Part], transcript: Transcript) -> None:
    for part in parts:
        if point := part.prompt_cache_breakpoint:
            transcript.retain(12 * 3600 if point.ttl == "12h" else 1800)


class MessageItem(Fields):
    type: Literal["message"]
    role: Literal["user", "assistant", "system", "developer"]
    content: Parts

    def write(self, transcript: Transcript) -> None:
        transcript.say("system" if self.role == "developer" else self.role, _join(self.content))
        _mark(self.content, transcript)


class ReasoningItem(Fields):
    type: Literal["reasoning"]
    content: Parts = Field(default_factory=list)
    summary: Parts = Field(default_factory=list)

    def write(self, transcript: Transcript) -> None:
        transcript.think(_join(self.content or self.summary))


class CallItem(Fields):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str

    def write(self, transcript: Transcript) -> None:
        transcript.call(self.call_id, self.name, self.arguments)


class ResultItem(Fields):
    type: Literal["function_call_output"]
    call_id: str
    output: Parts

    def write(self, transcript: Transcript) -> None:
        transcript.result(self.call_id, _join(self.output))
        _mark(self.output, transcript)


def _typed(item: Any) -> Any:
    """A message and a reference may each leave out their type."""
    if not isinstance(item, dict):
        return item
    default = "item_reference" if "id" in item and "role" not in item else "message"
    kind = item.get("type") or default
    if kind == "item_reference":
        raise Refusal(400, f"`item_reference` is not supported. {STATELESS}", param="input")
    return item | {"type": kind}


Item = Annotated[
    MessageItem | ReasoningItem | CallItem | ResultItem,
    Field(discriminator="type"),
    BeforeValidator(_typed),
]


class Function(Fields):
    type: str
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False

    @model_validator(mode="before")
    @classmethod
    def _refuse_hosted(cls, data: Any) -> Any:
        if (
            isinstance(data, dict)
            and isinstance(kind := data.get("type"), str)
            and kind != "function"
        ):
            message = f"Tools of type {kind[:64]!r} are not supported, only 'function'."
            raise Refusal(400, message, param="tools")
        return data


class FunctionChoice(Fields):
    type: Literal["function", "allowed_tools"]
    name: str = ""
    mode: Literal["auto", "required"] = "required"
    tools: list[Function] = Field([], max_length=MAX_TOOLS, fail_fast=True)

    @property
    def names(self) -> list[str]:
        return [self.name] if self.type == "function" else [tool.name for tool in self.tools]


class TextFormat(Fields):
    type: Literal["text", "json_object", "json_schema"] = "text"
    name: str | None = None
    json_schema: dict[str, Any] | None = Field(default=None, alias="schema")

    def structure(self) -> Structure | None:
        if self.type == "text":
            return None
        if self.type == "json_schema" and self.json_schema is None:
            raise Refusal(400, "`text.format` needs a `schema`.", param="text.format")
        schema = self.json_schema if self.type == "json_schema" else {"type": "object"}
        return Structure("json", schema, "text.format")


class TextConfig(Fields):
    format: TextFormat = TextFormat()


class ReasoningConfig(Fields):
    effort: str | None = None


class ResponseCacheOptions(CacheOptions):
    comparison_response_id: str | None = None
    prewarm: bool = False


class ResponsesBody(Options):
    input: list[Item] = Field([], max_length=4 * limits.MAX_MESSAGES, fail_fast=True)
    instructions: str | None = None
    n: Literal[1] = 1
    max_tokens: int | None = Field(None, ge=0, validation_alias="max_output_tokens")
    tools: list[Function] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: FunctionChoice | Literal["auto", "none", "required"] = "auto"
    parallel_tool_calls: bool = True
    text: TextConfig = TextConfig()
    reasoning: ReasoningConfig = ReasoningConfig()
    truncation: Literal["disabled"] = "disabled"
    metadata: dict[str, str] = Field({}, max_length=64)
    prompt_cache_options: ResponseCacheOptions | None = None
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)

    @model_validator(mode="before")
    @classmethod
    def _refuse_state(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        for name in (*NEEDS_STATE, *UNSUPPORTED):
            if data.get(name):
                advice = f" {STATELESS}" if name in NEEDS_STATE else ""
                raise Refusal(400, f"`{name}` is not supported.{advice}", param=name)
        if (
            isinstance(names := data.get("include"), list)
            and "message.output_text.logprobs" in names
        ):
            raise Refusal(400, "`include` cannot ask for logprobs here.", param="include")
        return data

    @field_validator("input", mode="before")
    @classmethod
    def _list_input(cls, items: Any) -> Any:
        return [{"role": "user", "content": items}] if isinstance(items, str) else items

    def query(self) -> tuple[Query, Chat]:
        transcript = Transcript()
        if self.instructions:
            transcript.say("system", self.instructions)
        for item in self.input:
            item.write(transcript)
        chat = self._chat(transcript.messages())
        prewarm = self.prompt_cache_options and self.prompt_cache_options.prewarm
        options = self.model_copy(update={"max_tokens": 0}) if prewarm else self
        return transcript.query(chat, options, self.text.format.structure()), chat

    def _chat(self, messages: list[dict[str, Any]]) -> Chat:
        if not messages:
            raise Refusal(400, "`input` is empty.", param="input")
        choice, effort = self.tool_choice, self.reasoning.effort
        named = not isinstance(choice, str) and choice.type == "function"
        thinking = (
            {"reasoning_effort": effort, "enable_thinking": effort != "none"} if effort else {}
        )
        tools = Tools(
            [function_tool(f.name, f.description, f.parameters, f.strict) for f in self.tools],
            choice if isinstance(choice, str) else choice.mode,
            allowed=None if isinstance(choice, str) else choice.names,
            parallel=self.parallel_tool_calls and not named,
        )
        return Chat(messages, tools, thinking | self.chat_template_kwargs)
