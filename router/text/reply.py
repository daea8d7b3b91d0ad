"""Splits a reply into reasoning, text and tool calls while it streams.

What may still turn out to be markup is held back.
"""

import re
from itertools import groupby

from warmfleet.router.text.cursor import Cursor, Malformed, Reading
from warmfleet.router.text.formats import ToolFormat
from warmfleet.router.text.passage import Passage, Scanner
from warmfleet.router.text.pieces import CallArguments, CallStart, Piece, Reasoning, Text
from warmfleet.router.text.reasoning import CHANNELS, Thinking, ThinkTags
from warmfleet.router.text.tools import Tools
from warmfleet.router.text.tools_parser import CallDraft, CallReader

NEWLINES = re.compile(r"\n*")
MAX_HEADER_CHARS = 1024
RECIPIENT = re.compile(r"\bto=\s*(functions\.)?([^<]*?)\s*(?:\bjson\s*)?(?:<|$)")
CHANNEL = re.compile(r"<\|channel\|>(\w+)")
HEADER_WORDS = re.compile(r"<\|start\|>\w*|<\|channel\|>(?:final|commentary|analysis)? ?|<\|\w+\|>")


class ReplyParser:
    """Turns one choice's text into pieces. A call is handed out once whole, unless `streamed`."""

    def __init__(
        self,
        form: ToolFormat | None = None,
        tools: Tools | None = None,
        thinking: Thinking | None = None,
        marker_ids: frozenset[int] = frozenset(),
    ) -> None:
        self.marker_ids = marker_ids  # Special tokens whose text must be fed too.
        self.num_calls = 0
        self._cursor = Cursor()
        self._tools = tools or Tools([])
        self._form = form if self._tools.functions and self._tools.choice != "none" else None
        self._calls = self._call_reader(self._cursor)
        self._out: list[Piece] = []
        self._thought, self._answer = Passage(Reasoning, self._out), Passage(Text, self._out)
        self._passage = self._answer  # The one being written
        self._scanner: Scanner | None = None
        self._sending: CallDraft | None = None
        self._num_sent = 0  # Of the parts of its arguments.
        self._reading = self._read(thinking) if thinking or self._calls else None

    def feed(self, text: str) -> list[Piece]:
        if self._reading is None:
            return [Text(text)] if text else []
        self._cursor.feed(text)
        next(self._reading, None)
        return self._take()

    def finish(self, cut: bool) -> list[Piece]:
        """End the reply. If it was cut short, unfinished markup is dropped, and else it is text."""
        if self._reading and not cut:
            self._cursor.ended = True
            next(self._reading, None)
        elif self._scanner:
            self._scanner.cut()
        is_answer = self._passage is self._answer
        self._answer.has_words |= not cut and not self.num_calls  # White space alone is an answer.
        self._passage.end(drop_newlines=not is_answer or (cut and self._calls is not None))
        return self._take()

    def _read(self, thinking: Thinking | None) -> Reading[None]:
        cursor = self._cursor
        if thinking and thinking.tags == CHANNELS:
            while not (yield from cursor.is_done()):
                yield from self._read_message()
            return
        answer_end = None
        if thinking and ((yield from cursor.take_next(thinking.tags.open)) or thinking.opened):
            yield from self._read_thought(thinking.tags)
            start, end = thinking.tags.around_answer
            answer_end = end if start and (yield from cursor.take_next(start)) else None
        self._scanner = Scanner(cursor, self._answer, self._calls, self._send)
        yield from self._scanner.read(answer_end)
        yield from self._scanner.read()

    def _read_thought(self, tags: ThinkTags) -> Reading[None]:
        """Its text has a cursor of its own, so that half a call in it cannot swallow its end."""
        cursor, inner = self._cursor, Cursor()
        scanner = Scanner(inner, self._thought, self._call_reader(inner), self._send)
        self._passage, self._scanner, scanning = self._thought, scanner, scanner.read()

        def scan(text: str) -> None:
            inner.feed(text)
            next(scanning, None)

        if tags.newline:
            yield from cursor.span(NEWLINES)
        yield from cursor.until((tags.close,), scan)
        scanner.ends_reply, inner.ended = not (yield from cursor.take(tags.close)), True
        scan("")
        self._thought.end(drop_newlines=bool(tags.newline))
        self._passage = self._answer
        if tags.newline:
            yield from cursor.span(NEWLINES)

    def _call_reader(self, cursor: Cursor) -> CallReader | None:
        return CallReader(cursor, self._form, self._tools) if self._form else None

    def _read_message(self) -> Reading[None]:
        """Read one message of Harmony. Its recipient may stand before or after its channel."""
        cursor, parts = self._cursor, list[str]()
        stop = yield from cursor.until(("<|message|>", "<|end|>"), parts.append)
        yield from cursor.take("<|message|>", "<|end|>")
        header = "".join(parts)
        if stop != "<|message|>":  # The model ran its words into the header.
            self._answer.write(HEADER_WORDS.sub("", header))
            return
        cursor.forget()
        is_thought = CHANNEL.findall(header)[-1:] == ["analysis"]
        passage = self._passage = self._thought if is_thought else self._answer
        to = RECIPIENT.search(header[-MAX_HEADER_CHARS:])
        if to and to[2] and self._calls and (to[1] or to[2] in self._calls.functions):
            draft = CallDraft(self._send)
            draft.name = to[2]
            try:
                yield from self._calls.read_arguments(draft)
                draft.finish()
            except Malformed:
                passage.write(cursor.since(0))
        elif passage.has_words:
            passage.write("\n")
        ends = ("<|end|>", "<|call|>") if to else ("<|end|>",)
        yield from cursor.until((*ends, "<|start|>"), passage.write)
        yield from cursor.take(*ends)
        passage.flush(drop_newlines=False)

    def _send(self, call: CallDraft) -> None:
        """Hand out what is new of a call. A client that asked for one call gets only the first."""
        assert self._calls
        if not call.name or not (call.is_whole or self._tools.streamed):
            return
        self._cursor.forget()
        if call is not self._sending:
            if self.num_calls and not self._tools.parallel:
                return
            self._passage.end(bool(self._calls.form.gap) or self._passage is self._thought)
            self._out.append(CallStart(self.num_calls, call.id, call.name))
            self._sending, self._num_sent = call, 0
            self.num_calls += 1
        if text := "".join(call.arguments[self._num_sent :]):
            self._out.append(CallArguments(self.num_calls - 1, text))
        self._num_sent = len(call.arguments)

    def _take(self) -> list[Piece]:
        """Hand out the pieces so far, with neighbours of one kind joined."""
        pieces: list[Piece] = []
        for _, group in groupby(self._out, type):
            first, *rest = group
            text = "".join(it.text for it in (first, *rest) if not isinstance(it, CallStart))
            if isinstance(first, CallStart) or not rest:
                pieces += [first, *rest]
            elif isinstance(first, CallArguments):
                pieces.append(CallArguments(first.index, text))
            else:
                pieces.append(type(first)(text))
        self._out.clear()
        return pieces
