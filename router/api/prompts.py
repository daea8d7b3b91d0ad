"""Turns a query's conversation or plain prompts into tokens. It may run on a thread."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import accumulate, pairwise
from typing import Any

from warmfleet.router.api.marks import LANDMARK_CHARS, RenderedChat
from warmfleet.router.api.query import Chat, MarkedText
from warmfleet.router.backend import Refusal
from warmfleet.router.text.encoder import Encoded, TooLong
from warmfleet.router.text.model import RESERVED_KWARGS, ServedModel
from warmfleet.router.text.reasoning import thinking_after
from warmfleet.router.text.shield import Shield

TAIL_CHARS = 256
WORD = re.compile(r"[A-Za-z0-9]+")  # No template escapes these.


@dataclass(frozen=True)
class Prompt:
    tokens: Sequence[int]
    tail: str | None = None  # How a conversation's text ends, which may open a think block.
    message_ends: Sequence[int] = ()  # In tokens.
    text: str | None = None  # A plain prompt, if it came as text.
    ignored: Sequence[str] = ()  # Names what the template left out of a conversation.
    marks: Sequence[int] = ()  # Where later prompts are likely to resume, in tokens.

    def first_uncached_message(self, num_cached: int) -> int | None:
        index = bisect_right(self.message_ends, num_cached)
        is_full_hit = num_cached >= len(self.tokens) - 1
        return None if is_full_hit or index == len(self.message_ends) else index


class Overlong(Refusal):
    """Clients recognise this error by its first words."""

    def __init__(self, limit: int, asked: str, param: str, num_tokens: int | None = None) -> None:
        message = f"This model's maximum context length is {limit} tokens, but {asked}."
        super().__init__(400, message, param=param, code="context_length_exceeded")
        self.limit = limit
        self.num_tokens = num_tokens or 2 * limit  # At least. A huge prompt is not read to its end.


def check_tokens(model: ServedModel, tokens: Sequence[int], param: str) -> None:
    if tokens and not 0 <= min(tokens) <= max(tokens) < model.vocab_size:
        message = f"`{param}` holds a token id outside 0 to {model.vocab_size - 1}."
        raise Refusal(400, message, param=param)


def encode_plain(
    model: ServedModel, prompt: str | list[int], limit: int, add_special_tokens: bool
) -> Prompt:
    if not isinstance(prompt, str):
        return Prompt(prompt)
    try:
        return Prompt(model.encoder.encode(prompt, limit, add_special_tokens), text=prompt)
    except TooLong:
        raise Overlong(limit, f"the prompt has over {2 * limit}", "prompt") from None


def encode_chat(
    model: ServedModel,
    chat: Chat,
    limit: int,
    scope: Hashable | None,
    breakpoints: Sequence[MarkedText] = (),
) -> Prompt:
    if reserved := RESERVED_KWARGS & chat.template_kwargs.keys():
        message = f"`chat_template_kwargs` may not set `{min(reserved)}`."
        raise Refusal(400, message, param="chat_template_kwargs")
    markup, is_continued = model.markup, chat.continue_final_message
    messages = markup.prepare(chat.messages, chat.tools)
    fitting = markup.fit(messages, chat.tools, is_continued)
    variables = markup.variables({**model.template_kwargs, **chat.template_kwargs}, messages)
    text = model.render(
        fitting.messages,
        tools=fitting.tools or None,
        add_generation_prompt=chat.add_generation_prompt and not is_continued,
        continue_final_message=is_continued,
        **variables,
    )
    text = fitting.complete(text)
    try:
        encoded = model.encoder.encode_chat(text, limit, scope)
    except TooLong:
        raise Overlong(limit, f"the prompt has over {2 * limit}", "messages") from None
    text, encoded = _uncover(markup.shield, text, encoded)
    word_ends, ignored = _find_messages(messages, text)
    ends = _message_ends(word_ends, text, encoded, model.vocabulary.data)
    tail, last = text[-TAIL_CHARS:], messages[-1].get("content") or ""
    if (tags := markup.tags) and is_continued and last.rfind(tags.open) > last.rfind(tags.close):
        tail = tags.open  # The reply goes on in the middle of a think block.
    thinking = thinking_after(tail, tags)
    if variables.get("enable_thinking") is False and thinking and thinking.opened:
        ignored.append("enable_thinking")
    rendered = RenderedChat(messages, text, word_ends, encoded, model.vocabulary.data)
    marks = rendered.marks(markup.reply_opening, breakpoints)
    return Prompt(encoded.tokens, tail, ends, ignored=ignored, marks=marks)


def _uncover(shield: Shield, text: str, encoded: Encoded) -> tuple[str, Encoded]:
    """The text that the tokens spell, and its pieces."""
    if len(shield.uncover(text)) == len(text):
        return text, encoded
    pieces = [shield.uncover(text[start:stop]) for start, stop in pairwise(encoded.char_starts)]
    starts = list(accumulate(map(len, pieces), initial=0))
    return "".join(pieces), Encoded(encoded.tokens, starts, encoded.token_starts)


def _find_messages(messages: list[dict[str, Any]], text: str) -> tuple[list[int], list[str]]:
    """Where each message's own words end in the text, and the first that is not there at all."""
    ends, ignored, at = [], list[str](), 0
    for index, message in enumerate(messages):
        words = (message.get("content") or "").strip()
        calls = [call["function"]["name"] for call in message.get("tool_calls", ())]
        for part in (words, *calls):
            start = text.find(part[:LANDMARK_CHARS], at)
            if start >= 0 and text.startswith(part, start):
                at = start + len(part)
            elif part and (start := text.find(part[-16:], at)) >= 0:  # Shortened or escaped.
                at = start + len(part[-16:])
            elif not ignored and max(WORD.findall(part[-64:]), key=len, default="") not in text:
                ignored.append(f"messages[{index}]")
        ends.append(at)
    return ends, ignored


def _message_ends(
    word_ends: list[int], text: str, encoded: Encoded, data: list[bytes]
) -> list[int]:
    """A message lasts until the end of its piece, unless the next one shares that piece."""

    @cache
    def byte_ends(piece: int) -> list[int]:
        tokens = encoded.tokens[encoded.token_starts[piece] : encoded.token_starts[piece + 1]]
        sizes = [len(data[token]) for token in tokens]
        own = text[encoded.char_starts[piece] : encoded.char_starts[piece + 1]].encode()
        padding = sum(sizes) - len(own)  # SentencePiece's space before the first word.
        return [end - padding for end in accumulate(sizes)]

    pieces = [encoded.piece_at(max(end - 1, 0)) for end in word_ends]
    ends, measured, num_bytes = [], 0, 0
    for end, piece, following in zip(word_ends, pieces, [*pieces[1:], None], strict=True):
        last = encoded.token_starts[min(piece + 1, len(encoded.token_starts) - 1)]
        if piece == following and text:
            if measured < encoded.char_starts[piece]:
                measured, num_bytes = encoded.char_starts[piece], 0
            measured, num_bytes = end, num_bytes + len(text[measured:end].encode())
            within = bisect_left(byte_ends(piece), num_bytes) + 1
            last = min(last, encoded.token_starts[piece] + within)
        ends.append(last)
    return ends
