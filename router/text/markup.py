"""All that a model reads and writes besides plain text: turns, thinking, calls and structure."""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from tokenizers import Tokenizer

from warmfleet.router.backend import Refusal
from warmfleet.router.text.fitting import Fitting
from warmfleet.router.text.formats import FORMAT_NAMES
from warmfleet.router.text.grammar import GrammarWriter, Structure
from warmfleet.router.text.lark import MARKER
from warmfleet.router.text.reasoning import CHANNELS, HEADER_MARKERS, find_tags, thinking_after
from warmfleet.router.text.reply import ReplyParser
from warmfleet.router.text.shield import Shield
from warmfleet.router.text.template import (
    EFFORTS,
    KEEP_REASONING,
    Render,
    chat_with_result,
    find_format,
    find_reply_opening,
    find_traits,
    plain_chat,
    renders_calls_as,
)
from warmfleet.router.text.tools import Message, Tools, prepare_history
from warmfleet.router.threads import Compute


class Markup:
    """Learns a model's markup from its chat template, by rendering small chats."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        render: Render,
        template: str,
        tool_format: str | None,
        allow_special_tokens: bool = False,
    ) -> None:
        self.tool_format = form = find_format(render, tool_format)
        self.tags = tags = find_tags(template)
        self.traits = find_traits(render)
        self.reply_opening = find_reply_opening(render)
        if tags == CHANNELS:  # Its template prints any effort, and the models know these.
            self.traits = replace(self.traits, efforts=("low", "medium", "high"))
        if form and self.traits.calls and not renders_calls_as(render, form):
            self.traits = replace(self.traits, text_before_calls=True)  # We could not place it.
        self._keep_reasoning = {key: it for key, it in KEEP_REASONING.items() if key in template}
        added = tokenizer.get_added_tokens_decoder()
        self._added_ids = {token.content: token_id for token_id, token in added.items()}
        self._think_markers = MARKER.findall(
            "".join([*tags[:2], *tags.around_answer]) if tags else ""
        )
        if tags == CHANNELS:
            self._think_markers = [*HEADER_MARKERS, "<|call|>"]
        # Some tokenizers do not call the markers between turns, or around results, special.
        special = {token.content for token in added.values() if token.special}
        own = {*self._think_markers, *(form.markers if form else ())}
        others = self._added_ids.keys() - special - own
        between_turns = others.intersection(MARKER.findall(plain_chat(render)))
        in_loop = others.intersection(MARKER.findall(chat_with_result(render)))
        self._around_results = sorted(in_loop - between_turns)
        guarded = special | between_turns | in_loop
        self._grammars = GrammarWriter(tokenizer, form)
        self.shield = Shield(tokenizer, () if allow_special_tokens else guarded)

    def prepare(self, messages: Sequence[Message], tools: Tools | None) -> list[Message]:
        """Check a chat's tools, and give its calls the shape that templates expect."""
        if tools is not None:
            tools.check()
        if tools and tools.functions and self.tool_format is None:
            raise Refusal(
                400,
                "`tools` cannot be used: this model's chat template writes calls in none of the "
                f"formats {', '.join(FORMAT_NAMES)}. Choose one with --tool-format.",
                param="tools",
            )
        return prepare_history(messages, self.tool_format)

    def fit(self, messages: Sequence[Message], tools: Tools | None, is_continued: bool) -> Fitting:
        """Fit prepared messages to the template. `is_continued` leaves the last one open."""
        covered = [
            self._cover(message, is_continued and index == len(messages))
            for index, message in enumerate(messages, 1)
        ]
        specs = self.shield.cover(list(tools.specs)) if tools else []
        return Fitting(self.traits, self.tool_format, self.tags, covered, specs)

    def variables(self, given: Mapping[str, Any], messages: Sequence[Message]) -> dict[str, Any]:
        """The template's variables: a request's own, in this template's terms, over ours."""
        variables = self.shield.cover(dict(given))
        thinks, efforts = variables.get("enable_thinking"), self.traits.efforts
        if isinstance(thinks, bool):
            variables.setdefault("thinking", thinks)  # Granite's name for it
        if efforts != EFFORTS:
            asked = "none" if thinks is False else variables.get("reasoning_effort")
            if asked in EFFORTS:
                rank = EFFORTS.index(asked)
                usable = [it for it in efforts if it != "none" or asked == "none"] or efforts
                variables["reasoning_effort"] = min(
                    reversed(usable), key=lambda it: abs(EFFORTS.index(it) - rank)
                )
        # Without the client's copy of the reasoning, this would write empty think blocks.
        if thinks is False or any(message.get("reasoning_content") for message in messages):
            return self._keep_reasoning | variables
        return variables

    async def grammar(
        self,
        prompt: str | None,
        tools: Tools | None,
        structure: Structure | None,
        unenforced: set[str] | None = None,
        compute: Compute = asyncio.to_thread,
    ) -> str | None:
        """The grammar that the reply must follow, if any. `prompt` is None outside a chat."""
        thinking = None if prompt is None else thinking_after(prompt, self.tags)
        offered = tools if tools and tools.functions else None
        return await self._grammars.build(thinking, offered, structure, unenforced, compute)

    def parser(self, prompt: str | None, tools: Tools | None) -> ReplyParser:
        thinking = None if prompt is None else thinking_after(prompt, self.tags)
        markers = [*self._think_markers] if thinking else []
        if tools and tools.functions and self.tool_format:
            markers += self.tool_format.markers
        ids = frozenset(self._added_ids[text] for text in markers if text in self._added_ids)
        return ReplyParser(self.tool_format, tools, thinking, ids)

    def _cover(self, message: Message, is_open: bool) -> Message:
        """Shield a message. An assistant's text keeps the markers that a reply can hold as text.

        So it is encoded again as it was generated. None of those markers ends a turn. A user may
        write a result by hand, but a result may not end itself and go on as the user.
        """
        tags, text = self.tags, message.get("content") or ""
        kept = [] if message["role"] == "tool" else [*self._around_results]
        if message["role"] != "assistant":
            tags = None
        elif self.tool_format:
            kept += self.tool_format.markers
        if tags and tags != CHANNELS and is_open:
            kept += self._think_markers
        elif tags and text.lstrip().startswith(tags.open) and not message.get("reasoning_content"):
            thought, closed, answer = text.lstrip().removeprefix(tags.open).partition(tags.close)
            if closed:
                parts = (thought.strip(tags.newline), answer.lstrip(tags.newline))
                message = message | dict(zip(("reasoning_content", "content"), parts, strict=True))
        message = self.shield.cover(message)
        for key in message.keys() & {"content", "reasoning_content"}:
            for marker in kept if message[key] else ():
                message[key] = message[key].replace(self.shield.cover(marker), marker)
        return message
