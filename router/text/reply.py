"""Splits a reply into reasoning, text and tool calls while it streams.

What may still turn out to be markup is held back. A marker counts only where it makes a call, and
is otherwise text like any other. In a think block or in code, where a model may only be quoting
a call, it counts only if the reply ends with that call.
"""

import re
from itertools import groupby

from warmfleet.router.text.cursor import SPACE, Cursor, Malformed, Reading
from warmfleet.router.text.formats import ToolFormat
from warmfleet.router.text.pieces import CallArguments, CallStart, Piece, Reasoning, Text
from warmfleet.router.text.reasoning import CHANNELS, Thinking
from warmfleet.router.text.tools import Tools
from warmfleet.router.text.tools_parser import CallDraft, CallReader

NEWLINES = re.compile(r"\n*")
FENCE = re.compile(r"\s*(`{3,}(?=[^`]*$)|~{3,})")
BACKTICKS = re.compile(r"`+")
RECIPIENT = re.compile(r"\bto=\s*(functions\.)?([^<]*?)\s*(?:\bjson\s*)?(?:<|$)")
CHANNEL = re.compile(r"<\|channel\|>(\w+)")
HEADER_WORDS = re.compile(r"<\|start\|>\w*|<\|channel\|>(?:final|commentary|analysis)? ?|<\|\w+\|>")


class Passage:
    """One kind of text. White space at its end waits, since markup may claim it."""

    def __init__(self, kind: type[Text | Reasoning], out: list[Piece]) -> None:
        self.has_words = False
        self._kind = kind
        self._out = out
        self._spaces: list[str] = []
        self._line: list[str] = []  # All that was written since the last line that was looked at.
        self._fence = ""  # That of the open code block.

    def write(self, text: str) -> None:
        self._line.append(text)
        if words := text.rstrip():
            self._out.append(self._kind("".join(self._spaces) + words))
            self._spaces, self.has_words = [], True
        self._spaces.append(text[len(words) :])

    def end(self, drop_newlines: bool) -> None:
        """Hand out the waiting white space, unless there was nothing else."""
        spaces = "".join(self._spaces)
        if self.has_words and (spaces := spaces.rstrip("\r\n") if drop_newlines else spaces):
            self._out.append(self._kind(spaces))
        self._spaces, self._line, self._fence, self.has_words = [], [], "", False

    def last_line(self) -> str:
        *lines, last = "".join(self._line).split("\n")
        self._line = [last[-1024:]]  # Enough to judge it by, at a cost that does not grow.
        for line in lines:
            if self._fence:
                self._fence = "" if line.rstrip().endswith(self._fence) else self._fence
            elif opened := FENCE.match(line):
                self._fence = opened[1]
        return last

    def is_in_code(self) -> bool:
        """Whether the text so far ends within one of Markdown's code blocks or spans."""
        line = self.last_line()
        if self._fence:
            return not line.rstrip().endswith(self._fence)
        return len(BACKTICKS.findall(line)) % 2 == 1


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
        self._calls: CallReader | None = None
        if form and self._tools.functions and self._tools.choice != "none":
            self._calls = CallReader(self._cursor, form, self._tools)
        self._out: list[Piece] = []
        self._thought, self._answer = Passage(Reasoning, self._out), Passage(Text, self._out)
        self._passage = self._answer
        self._is_quoting = False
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
        elif self._is_quoting:
            self._passage.write(self._cursor.since(0))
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
            _, close, newline, (answer_start, end), _ = thinking.tags
            self._passage = self._thought
            if newline:
                yield from cursor.span(NEWLINES)
            yield from self._read_passage(close)
            self._thought.end(drop_newlines=bool(newline))
            self._passage = self._answer
            if newline:
                yield from cursor.span(NEWLINES)
            if answer_start and (yield from cursor.take_next(answer_start)):
                answer_end = end
        while not (yield from cursor.is_done()):
            yield from self._read_passage(answer_end)
            answer_end = None

    def _read_passage(self, end: str | None) -> Reading[None]:
        """Read text and calls, through `end` or to the end of the reply."""
        cursor, passage = self._cursor, self._passage
        stops = (*([end] if end else ()), *(self._calls.form.openers if self._calls else ()))
        while (stop := (yield from cursor.until(stops, passage.write))) and stop != end:
            assert self._calls
            cursor.forget()
            self._is_quoting = passage is self._thought or passage.is_in_code()
            try:
                if stop == "{" and (passage is self._thought or passage.last_line().strip()):
                    yield from cursor.take(stop)  # A bare call starts a line of the answer.
                    raise Malformed
                if self._is_quoting:
                    yield from self._read_quoted(self._calls)
                else:
                    yield from self._calls.read(self._send)
            except Malformed:
                passage.write(cursor.since(0))
            self._is_quoting = False
        if stop:
            yield from cursor.take(stop)

    def _read_quoted(self, calls: CallReader) -> Reading[None]:
        drafts: dict[CallDraft, None] = {}
        while (yield from self._cursor.peek(*calls.form.openers)):
            yield from calls.read(drafts.setdefault)
            yield from self._cursor.span(SPACE)
        if not (yield from self._cursor.is_done()):
            raise Malformed
        for draft in drafts:
            self._send(draft)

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
        to = RECIPIENT.search(header)
        if to and self._calls and (to[1] or to[2] in self._calls.functions):
            draft = CallDraft(self._send)
            draft.name = to[2]
            try:
                yield from self._calls.read_arguments(draft)
                draft.finish()
            except Malformed:
                passage.write(cursor.since(0))
        elif passage.has_words:
            passage.write("\n")
        yield from cursor.until(("<|end|>", "<|start|>", *self._after_call()), passage.write)
        yield from cursor.take("<|end|>", "<|call|>")

    def _after_call(self) -> tuple[str, ...]:
        return ("<|call|>",) if self._sending else ()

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
