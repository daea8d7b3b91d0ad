"""The body of OpenAI's /v1/responses, and its translation into a query."""

from itertools import islice
from typing import Any, Literal

from pydantic import Field, field_validator, model_validator

from warmfleet.router.api import limits
from warmfleet.router.api.dialects.responses_items import Functions, Item
from warmfleet.router.api.dialects.toolbox import Origin, Toolbox, refuse_hosted
from warmfleet.router.api.dialects.transcript import Transcript
from warmfleet.router.api.query import CacheOptions, Chat, Fields, Options, Query, TemplateFields
from warmfleet.router.backend import Refusal
from warmfleet.router.text.grammar import Structure

MAX_ITEMS = 4 * limits.MAX_MESSAGES
MAX_METADATA = 64
NEEDS_STATE = ("conversation", "background", "prompt")
UNSUPPORTED = ("top_logprobs", "moderation")
STATELESS = "Send the conversation as `input`, or name its last response in `previous_response_id`."


class FunctionChoice(Fields):
    type: str
    name: str = ""
    namespace: str | None = None
    mode: Literal["auto", "required"] = "required"
    tools: Functions = Field([])

    @property
    def names(self) -> list[str]:
        """The functions that it allows."""
        if self.type in ("function", "custom"):
            return [Origin(self.type, self.name, self.namespace).function_name]
        if self.type == "allowed_tools":
            return [name for tool in self.tools for name in tool.offer(Transcript(), "all")]
        raise refuse_hosted(self.type)


class TextFormat(Fields):
    type: Literal["text", "json_object", "json_schema"] = "text"
    name: str | None = None
    json_schema: dict[str, Any] | None = Field(default=None, alias="schema")
    strict: bool | None = Field(default=None, description="Refuse what cannot be enforced.")

    def structure(self) -> Structure | None:
        if self.type == "text":
            return None
        if self.type == "json_schema" and self.json_schema is None:
            raise Refusal(400, "`text.format` needs a `schema`.", param="text.format")
        schema = self.json_schema if self.type == "json_schema" else {"type": "object"}
        return Structure("json", schema, "text.format", bool(self.strict))


class TextConfig(Fields):
    format: TextFormat = TextFormat()


class ReasoningConfig(Fields):
    effort: str | None = None


class ResponseCacheOptions(CacheOptions):
    comparison_response_id: str | None = None
    prewarm: bool = False


class ResponsesBody(TemplateFields, Options):
    input: list[Item] = Field([], max_length=MAX_ITEMS, fail_fast=True)
    instructions: str | None = None
    previous_response_id: str | None = Field(None, description="Its items come before `input`.")
    store: bool = Field(True, description="Keep the response, for later requests to name.")
    n: Literal[1] = 1
    max_tokens: int | None = Field(None, ge=0, validation_alias="max_output_tokens")
    tools: Functions = Field([])
    tool_choice: FunctionChoice | Literal["auto", "none", "required"] = "auto"
    parallel_tool_calls: bool = True
    text: TextConfig = TextConfig()
    reasoning: ReasoningConfig = ReasoningConfig()
    truncation: Literal["auto", "disabled"] = Field("disabled", description="Nothing is cut.")
    context_management: Any = Field(None, description="Ignored.")
    metadata: dict[str, str] = Field({}, max_length=MAX_METADATA)
    prompt_cache_options: ResponseCacheOptions | None = None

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

    @field_validator("metadata", mode="before")
    @classmethod
    def _cut_metadata(cls, pairs: Any) -> Any:
        """One pair too many is enough for the error. pydantic would first check them all."""
        return dict(islice(pairs.items(), MAX_METADATA + 1)) if isinstance(pairs, dict) else pairs

    def query(self) -> tuple[Query, Chat]:
        return self.read()[:2]

    def read(self) -> tuple[Query, Chat, Toolbox]:
        """Translate a request that names no stored response or item any more."""
        transcript = Transcript()
        # With the hosted search left out, nothing would ever bring in a deferred tool.
        lists_all = any(tool.type == "tool_search" and tool.is_hosted for tool in self.tools)
        for tool in self.tools:
            tool.offer(transcript, "all" if lists_all else "eager")
        if self.instructions:
            transcript.say("system", self.instructions)
        for item in self.input:
            item.write(transcript)
        chat = self._chat(transcript)
        prewarm = self.prompt_cache_options and self.prompt_cache_options.prewarm
        options = self.model_copy(update={"max_tokens": 0}) if prewarm else self
        query = transcript.query(chat, options, self.text.format.structure())
        return query, chat, transcript.toolbox

    def _chat(self, transcript: Transcript) -> Chat:
        if not (messages := transcript.messages()):
            raise Refusal(400, "`input` is empty.", param="input")
        choice, omissions = self.tool_choice, transcript.omissions
        if self.truncation == "auto":
            omissions.add("truncation")
        if self.context_management:
            omissions.add("context_management")
        named = not isinstance(choice, str) and choice.type != "allowed_tools"
        toolbox = transcript.toolbox
        tools = toolbox.tools(
            choice if isinstance(choice, str) else choice.mode,
            allowed=None
            if isinstance(choice, str)
            else [toolbox.origin(name).function_name for name in choice.names],
            parallel=self.parallel_tool_calls and not named,
            streamed=self.tool_stream,
        )
        omissions.check(bool(self.tools or tools.functions))
        return Chat(messages, tools, self.variables(self.reasoning.effort), ignored=omissions.names)
