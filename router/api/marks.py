"""Finds the places in a rendered chat at which later prompts are likely to resume.

A model with recurrent or window layers can resume only where a state was saved, and only the
router knows the template. A mark that is wrong costs a hit, and never an answer.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from warmfleet.router.api.query import MarkedText
from warmfleet.router.text.encoder import Encoded
from warmfleet.worker.protocol import NEAR_TOKENS

LANDMARK_CHARS = 256
MAX_BREAKPOINTS = 4  # As many as Anthropic's API takes. Of more, the last ones count.


class RenderedChat:
    """A chat's text and tokens, with where each message's own words end in that text."""

    def __init__(
        self,
        messages: Sequence[dict[str, Any]],
        text: str,
        word_ends: Sequence[int],
        encoded: Encoded,
        token_bytes: Sequence[bytes],
    ) -> None:
        self._messages, self._text, self._word_ends = messages, text, word_ends
        self._encoded, self._token_bytes = encoded, token_bytes

    def marks(self, reply_opening: str, breakpoints: Sequence[MarkedText]) -> list[int]:
        """In tokens, and in order. The last is where the conversation's next turn resumes."""
        # A state at the very end could not serve the same prompt again, which needs a last token.
        last = len(self._encoded.tokens) - 1
        own = {min(self._tokens_before(at), last) for at in self._template_marks(reply_opening)}
        asked = {self._tokens_before(self._end_of(*it)) for it in breakpoints[-MAX_BREAKPOINTS:]}
        asked = {at for at in asked if own.isdisjoint(range(at, at + NEAR_TOKENS + 1))}
        return sorted((own | {at for at in asked if at < max(own)}) - {0})

    def _template_marks(self, opening: str) -> Iterator[int]:
        text, roles = self._text, [message["role"] for message in self._messages]
        spoken = [index for index, role in enumerate(roles) if role != "system"]
        users = [index for index in spoken if roles[index] == "user"]
        # The end of the system prompt and the tools, and the start of the last message
        for index in {*spoken[:1], *spoken[-1:]}:
            yield self._start_of(index, opening)
        # A new user message makes many templates rewrite every reply since the one before.
        for index in {*users[-1:], len(roles) - 1}:
            at = text.find(opening, self._word_ends[index]) if opening else -1
            if at >= 0:
                yield at + len(opening)
            else:
                yield len(text) if index == len(roles) - 1 else self._word_ends[index]

    def _start_of(self, index: int, opening: str) -> int:
        """The search goes back from the reply, since a tool's description may have like words."""
        text, floor = self._text, self._word_ends[index - 1] if index else 0
        words = (self._messages[index].get("content") or "").strip()
        reply = text.find(opening, self._word_ends[index]) if opening else -1
        is_last = index == len(self._messages) - 1
        stop = reply if reply >= 0 else len(text) if is_last else self._word_ends[index]
        landmark = words[:LANDMARK_CHARS]
        stop = max(stop - len(words), floor) + len(landmark)
        return max(text.rfind(landmark, floor, stop) if words else -1, floor)

    def _end_of(self, index: int, block: str) -> int:
        """Where a block of a message ends, or else the message."""
        index = min(index, len(self._word_ends) - 1)
        floor, end = self._word_ends[index - 1] if index else 0, self._word_ends[index]
        landmark = block.strip()[-LANDMARK_CHARS:]
        at = self._text.rfind(landmark, floor, end) if landmark else -1
        return end if at < 0 else at + len(landmark)

    def _tokens_before(self, offset: int) -> int:
        """Count the tokens that lie wholly before a place in the text, or a few too few."""
        encoded = self._encoded
        piece = encoded.piece_at(offset)
        count = encoded.token_starts[piece]
        room = len(self._text[encoded.char_starts[piece] : offset].encode())
        while count < len(encoded.tokens):
            room -= len(self._token_bytes[encoded.tokens[count]])
            if room < 0 or offset == encoded.char_starts[piece]:
                break
            count += 1
        return count
