"""All that a model writes besides plain text: think blocks, tool calls and structured output."""

from collections.abc import Sequence

from tokenizers import Tokenizer

from warmfleet.router.backend import Refusal
from warmfleet.router.text.grammar import GrammarWriter, Structure
from warmfleet.router.text.pieces import Piece, Reasoning, Text
from warmfleet.router.text.reasoning import ReasoningParser, find_tags, thinking_after
from warmfleet.router.text.tools import (
    Message,
    Render,
    Tools,
    find_format,
    prepare_history,
    shows_tools,
)
from warmfleet.router.text.tools_parser import ToolParser


class ReplyParser:
    """Turns one choice's text into pieces: first its reasoning, then its text and calls."""

    def __init__(
        self,
        reasoning: ReasoningParser | None = None,
        calls: ToolParser | None = None,
        marker_ids: frozenset[int] = frozenset(),
    ) -> None:
        self._reasoning = reasoning
        self._calls = calls
        self.marker_ids = marker_ids  # Special tokens whose text must be fed too.

    @property
    def num_calls(self) -> int:
        return self._calls.num_calls if self._calls else 0

    def feed(self, text: str) -> list[Piece]:
        return self._pieces(*self._reasoning.feed(text) if self._reasoning else ("", text))

    def finish(self, cut: bool) -> list[Piece]:
        pieces = self._pieces(*self._reasoning.finish(cut)) if self._reasoning else []
        return pieces + (self._calls.finish(cut) if self._calls else [])

    def _pieces(self, reasoning: str, answer: str) -> list[Piece]:
        pieces: list[Piece] = [Reasoning(reasoning)] if reasoning else []
        if answer:
            pieces += self._calls.feed(answer) if self._calls else [Text(answer)]
        return pieces


class Markup:
    """Learns a model's markup from its chat template, by rendering small chats."""

    def __init__(
        self, tokenizer: Tokenizer, render: Render, template: str, tool_format: str | None
    ) -> None:
        self.tool_format = find_format(render, tool_format)
        self._shows_tools = shows_tools(render)
        self._tags = find_tags(template)
        added = tokenizer.get_added_tokens_decoder().items()
        self._added_ids = {token.content: token_id for token_id, token in added}
        self._grammars = GrammarWriter(tokenizer, self.tool_format)

    def prepare(self, messages: Sequence[Message], tools: Tools | None) -> list[Message]:
        """Check that the model will see all of a chat, and shape it for the template."""
        if tools is not None:
            tools.check()
        offered = tools is not None and bool(tools.specs)
        if not self._shows_tools and (offered or any(m.get("tool_calls") for m in messages)):
            param = "tools" if offered else "tool_calls"
            raise Refusal(
                400,
                f"This model's chat template would drop `{param}`. "
                "Start the server with a --chat-template that renders tools.",
                param=param,
            )
        if offered and self.tool_format is None:
            raise Refusal(
                400,
                "`tools` cannot be used: this model's chat template does not write calls in the "
                "hermes, llama3 or mistral format. If the model does, name it with --tool-format.",
                param="tools",
            )
        return prepare_history(messages, self.tool_format)

    async def grammar(
        self, prompt: str | None, tools: Tools | None, structure: Structure | None
    ) -> str | None:
        """The grammar that the reply must follow, if any. `prompt` is None outside a chat."""
        thinking = None if prompt is None else thinking_after(prompt, self._tags)
        offered = tools if tools and tools.specs else None
        return await self._grammars.build(thinking, offered, structure)

    def parser(self, prompt: str | None, tools: Tools | None) -> ReplyParser:
        reasoning = calls = None
        markers: list[str] = []
        if prompt is not None and (thinking := thinking_after(prompt, self._tags)):
            reasoning = ReasoningParser(thinking)
            markers += thinking.tags
        if tools and tools.specs and self.tool_format:
            calls = ToolParser(self.tool_format, tools)
            markers += self.tool_format.markers
        ids = frozenset(self._added_ids[text] for text in markers if text in self._added_ids)
        return ReplyParser(reasoning, calls, ids)
