"""The body of Anthropic's /v1/messages, and its translation into a query."""

import re
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from warmfleet.router.api import limits
from warmfleet.router.api.dialects.transcript import Transcript, function_tool, text_as_parts
from warmfleet.router.api.query import Body, Chat, Fields, Options, Query, StopString
from warmfleet.router.backend import Refusal
from warmfleet.router.text.grammar import Structure
from warmfleet.router.text.tools import MAX_TOOLS, Tools

# Claude Code starts its system prompt with this line, which changes and would defeat the cache.
BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:[^\n]*\n*")
PLAIN_TEXT = BeforeValidator(text_as_parts)


class CacheControl(Fields):
    ttl: Literal["5m", "1h"] = "5m"


class Cacheable(Fields):
    cache_control: CacheControl | None = None

    def mark(self, transcript: Transcript) -> None:
        if self.cache_control:
            transcript.retain(3600 if self.cache_control.ttl == "1h" else 300)


class TextBlock(Cacheable):
    type: Literal["text"]
    text: str


# With a discriminator, the error for an image or a document names its type.
OnlyText = Annotated[TextBlock, Field(discriminator="type")]
Texts = Annotated[list[OnlyText], Field(fail_fast=True), PLAIN_TEXT]


class ThinkingBlock(Cacheable):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class ToolUseBlock(Cacheable):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any] = Field(default_factory=dict)


class ToolResultBlock(Cacheable):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Texts = Field(default_factory=list)
    is_error: bool = False


ContentBlock = Annotated[
    TextBlock | ThinkingBlock | ToolUseBlock | ToolResultBlock, Field(discriminator="type")
]


class Turn(Fields):
    role: Literal["user", "assistant", "system"]
    content: Annotated[list[ContentBlock], Field(fail_fast=True), PLAIN_TEXT]

    def write(self, transcript: Transcript) -> None:
        # Templates want results straight after their calls, ahead of what the user adds.
        for block in sorted(self.content, key=lambda block: block.type != "tool_result"):
            if isinstance(block, TextBlock):
                transcript.say(self.role, block.text)
            elif isinstance(block, ThinkingBlock):
                transcript.think(block.thinking)
            elif isinstance(block, ToolUseBlock):
                transcript.call(block.id, block.name, block.input)
            else:
                text = "\n".join(part.text for part in block.content)
                transcript.result(block.tool_use_id, f"Error: {text}" if block.is_error else text)
                for part in block.content:
                    part.mark(transcript)
            block.mark(transcript)


class Tool(Cacheable):
    type: str = "custom"
    name: str
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    strict: bool = False

    def spec(self) -> dict[str, Any]:
        if self.type != "custom":
            message = f"Tools of type {self.type[:64]!r} are not supported, only your own tools."
            raise Refusal(400, message, param="tools")
        return function_tool(self.name, self.description, self.input_schema, self.strict)


class ToolChoice(Fields):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class ThinkingConfig(Fields):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]


class OutputFormat(Fields):
    type: Literal["json_schema"]
    json_schema: dict[str, Any] = Field(alias="schema")


class OutputConfig(Fields):
    effort: str | None = None
    format: OutputFormat | None = None


class Diagnostics(Fields):
    previous_message_id: str | None = None


class CountBody(Body, Cacheable):
    """The fields that make up the prompt."""

    messages: list[Turn] = Field(min_length=1, max_length=limits.MAX_MESSAGES, fail_fast=True)
    system: Texts = Field(default_factory=list)
    tools: list[Tool] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: ToolChoice = ToolChoice()
    thinking: ThinkingConfig | None = None
    output_config: OutputConfig = OutputConfig()
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)

    def transcript(self) -> Transcript:
        transcript = Transcript()
        for tool in self.tools:
            tool.mark(transcript)
        for block in self.system:
            if text := BILLING_LINE.sub("", block.text):
                transcript.say("system", text)
            block.mark(transcript)
        for turn in self.messages:
            turn.write(transcript)
        self.mark(transcript)
        return transcript

    def chat(self, transcript: Transcript) -> Chat:
        messages = transcript.messages()
        if messages and messages[-1] == {"role": "assistant", "content": ""}:
            messages.pop()
        if not messages:
            raise Refusal(400, "`messages` has no content.", param="messages")
        last, choice = messages[-1], self.tool_choice
        prefilled = last["role"] == "assistant" and "tool_calls" not in last
        tools = Tools(
            [tool.spec() for tool in self.tools],
            choice.type if choice.type in ("auto", "none") else "required",
            allowed=[choice.name] if choice.type == "tool" else None,
            parallel=choice.type != "tool" and not choice.disable_parallel_tool_use,
        )
        kwargs = self._thinking_kwargs() | self.chat_template_kwargs
        return Chat(messages, tools, kwargs, continue_final_message=prefilled)

    def _thinking_kwargs(self) -> dict[str, Any]:
        kwargs: dict[str, Any] = {}
        if self.thinking:
            kwargs["enable_thinking"] = self.thinking.type != "disabled"
        if self.output_config.effort:
            kwargs["reasoning_effort"] = self.output_config.effort
        return kwargs


class MessagesBody(CountBody, Options):
    n: Literal[1] = 1
    stop: list[StopString] = Field(
        [], max_length=limits.MAX_STOP_STRINGS, fail_fast=True, validation_alias="stop_sequences"
    )
    output_format: OutputFormat | None = None  # The older place of `output_config.format`.
    diagnostics: Diagnostics = Diagnostics()
    container: Any = None
    mcp_servers: Any = None

    def query(self) -> tuple[Query, Chat]:
        for name in ("container", "mcp_servers"):
            if getattr(self, name):
                raise Refusal(400, f"`{name}` is not supported.", param=name)
        transcript = self.transcript()
        chat = self.chat(transcript)
        form = self.output_config.format or self.output_format
        structure = Structure("json", form.json_schema, "output_config.format") if form else None
        return transcript.query(chat, self, structure), chat
