"""The body of Anthropic's /v1/messages, and its translation into a query."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from warmfleet.router.api import limits
from warmfleet.router.api.dialects.toolbox import Origin, function_tool, refuse_hosted
from warmfleet.router.api.dialects.transcript import Transcript, or_other, text_as_parts
from warmfleet.router.api.query import Chat, Fields, Options, Query, StopString, TemplateFields
from warmfleet.router.backend import Refusal
from warmfleet.router.text.grammar import Structure
from warmfleet.router.text.tools import MAX_TOOLS

PLAIN_TEXT = BeforeValidator(text_as_parts)


class CacheControl(Fields):
    ttl: Literal["5m", "1h"] = "5m"


class Cacheable(Fields):
    cache_control: CacheControl | None = None

    def mark(self, transcript: Transcript) -> None:
        if self.cache_control:
            transcript.retain(3600 if self.cache_control.ttl == "1h" else 300)


class Tool(Cacheable):
    type: str = "custom"
    name: str = ""
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    strict: bool = False
    defer_loading: bool = False
    eager_input_streaming: bool = Field(False, description="As `tool_stream`, for all tools.")

    def spec(self) -> dict[str, Any]:
        return function_tool(self.name, self.description, self.input_schema, self.strict)

    def offer(self, transcript: Transcript, deferred: bool) -> None:
        """Other types are Anthropic's own, whose schemas only its models know."""
        if self.type == "custom":
            transcript.toolbox.add(Origin("function", self.name), self.spec(), deferred)
        else:
            transcript.omissions.add(f"tools.{self.type}")


class TextBlock(Cacheable):
    type: Literal["text"]
    text: str

    def words(self, transcript: Transcript, role: str) -> str:
        return self.text


class ToolReferenceBlock(Cacheable):
    """What a client's own tool search found."""

    type: Literal["tool_reference"]
    tool_name: str

    def words(self, transcript: Transcript, role: str) -> str:
        return transcript.toolbox.describe([self.tool_name])


class ToolChange(Fields):
    name: str = ""
    definition: Tool | None = None


class ToolChangeBlock(Cacheable):
    type: Literal["tool_addition", "tool_removal"]
    tool: ToolChange

    def words(self, transcript: Transcript, role: str) -> str:
        if self.type == "tool_removal":
            return f"The tool {self.tool.name} is no longer available."
        if definition := self.tool.definition:
            definition.offer(transcript, deferred=True)
        return transcript.toolbox.describe([definition.name if definition else self.tool.name])


class OtherBlock(Cacheable):
    """A document, an image, a hosted tool's work, or a type that is newer than this server."""

    type: Literal["other"]
    kind: str = "other"
    title: Any = None
    source: Any = None
    content: Any = None

    def words(self, transcript: Transcript, role: str) -> str:
        """Whatever text it holds."""
        content = self.content
        match self.source:
            case {"type": "text", "data": held} | {"type": "content", "content": held}:
                content = held
        parts = text_as_parts(content) if isinstance(content, str | list) else []
        texts = [part.get("text") if isinstance(part, dict) else None for part in parts]
        if texts and all(isinstance(text, str) for text in texts):
            return "\n".join(map(str, filter(None, (self.title, *texts))))
        return transcript.omissions.attachment(self.kind, role, "messages")


_Readable = TextBlock | ToolReferenceBlock | ToolChangeBlock | OtherBlock
Readable = Annotated[_Readable, Field(discriminator="type"), or_other(_Readable)]
Texts = Annotated[list[Readable], Field(fail_fast=True), PLAIN_TEXT]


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


_Any = _Readable | ThinkingBlock | ToolUseBlock | ToolResultBlock
ContentBlock = Annotated[_Any, Field(discriminator="type"), or_other(_Any)]


class Turn(Fields):
    role: Literal["user", "assistant", "system"]
    content: Annotated[list[ContentBlock], Field(fail_fast=True), PLAIN_TEXT]

    def write(self, transcript: Transcript) -> None:
        # Templates want results straight after their calls, ahead of what the user adds.
        for block in sorted(self.content, key=lambda block: block.type != "tool_result"):
            if isinstance(block, ThinkingBlock):
                transcript.think(block.thinking)
            elif isinstance(block, ToolUseBlock):
                transcript.call(block.id, block.name, block.input)
            elif isinstance(block, ToolResultBlock):
                text = "\n".join(part.words(transcript, "tool") for part in block.content)
                transcript.result(block.tool_use_id, f"Error: {text}" if block.is_error else text)
                for part in block.content:
                    part.mark(transcript)
            else:
                transcript.say(self.role, block.words(transcript, self.role))
            block.mark(transcript)


class ToolChoice(Fields):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class ThinkingConfig(Fields):
    type: str = Field(description="Any type but `disabled` switches thinking on.")


class OutputFormat(Fields):
    type: Literal["json_schema"]
    json_schema: dict[str, Any] = Field(alias="schema")


class OutputConfig(Fields):
    effort: str | None = None
    format: OutputFormat | None = None


class Diagnostics(Fields):
    previous_message_id: str | None = None


class CountBody(TemplateFields, Cacheable):
    """The fields that make up the prompt."""

    messages: list[Turn] = Field(min_length=1, max_length=limits.MAX_MESSAGES, fail_fast=True)
    system: Texts = Field(default_factory=list)
    tools: list[Tool] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: ToolChoice = ToolChoice()
    thinking: ThinkingConfig | None = None
    output_config: OutputConfig = OutputConfig()
    # These ask for work on Anthropic's own servers, and are ignored.
    container: Any = None
    context_management: Any = None
    mcp_servers: Any = None

    def transcript(self) -> Transcript:
        transcript = Transcript()
        for name in ("container", "context_management", "mcp_servers"):
            if getattr(self, name):
                transcript.omissions.add(name)
        # With the hosted search left out, nothing would ever bring in a deferred tool.
        defers = not any(tool.type.startswith("tool_search") for tool in self.tools)
        for tool in self.tools:
            tool.offer(transcript, defers and tool.defer_loading)
            tool.mark(transcript)
        for block in self.system:
            if text := block.words(transcript, "system"):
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
        transcript.omissions.check(bool(self.tools))
        for tool in self.tools:
            if choice.type == "tool" and tool.name == choice.name and tool.type != "custom":
                raise refuse_hosted(tool.type)
        tools = transcript.toolbox.tools(
            choice.type if choice.type in ("auto", "none") else "required",
            allowed=[choice.name] if choice.type == "tool" else None,
            parallel=choice.type != "tool" and not choice.disable_parallel_tool_use,
            streamed=self.tool_stream or any(tool.eager_input_streaming for tool in self.tools),
        )
        thinks = self.thinking.type != "disabled" if self.thinking else None
        variables = self.variables(None, thinks)
        if self.output_config.effort:  # Here it is no switch: it also applies without thinking.
            variables.setdefault("reasoning_effort", self.output_config.effort)
        ignored = transcript.omissions.names
        return Chat(messages, tools, variables, continue_final_message=prefilled, ignored=ignored)


class MessagesBody(CountBody, Options):
    n: Literal[1] = 1
    stop: list[StopString] = Field(
        [], max_length=limits.MAX_STOP_STRINGS, fail_fast=True, validation_alias="stop_sequences"
    )
    output_format: OutputFormat | None = None  # The older place of `output_config.format`.
    diagnostics: Diagnostics = Diagnostics()

    def query(self) -> tuple[Query, Chat]:
        transcript = self.transcript()
        chat = self.chat(transcript)
        form = self.output_config.format or self.output_format
        structure = Structure("json", form.json_schema, "output_config.format") if form else None
        return transcript.query(chat, self, structure), chat
