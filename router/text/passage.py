"""A stretch of reasoning or of the answer, and the search for tool calls in it.

A marker counts only where it makes a call, and is otherwise text like any other. In a think block
or in code, where a model may only be quoting a call, it counts only if the reply ends with it.
"""

import re
from collections.abc import Callable

from warmfleet.router.text.cursor import SPACE, Cursor, Malformed, Reading
from warmfleet.router.text.pieces import Piece, Reasoning, Text
from warmfleet.router.text.tools_parser import CallDraft, CallReader

FENCE = re.compile(r"\s*(`{3,}(?=[^`]*$)|~{3,})")
BACKTICKS = re.compile(r"`+")


class Passage:
    """One kind of text. White space at its end waits, since markup may claim it."""

    def __init__(self, kind: type[Text | Reasoning], out: list[Piece]) -> None:
        self.has_words = False
        self.kind = kind
        self._out = out
        self._spaces: list[str] = []
        self._line: list[str] = []  # All that was written since the last line that was looked at.
        self._fence = ""  # That of the open code block.

    def write(self, text: str) -> None:
        self._line.append(text)
        if words := text.rstrip():
            self._out.append(self.kind("".join(self._spaces) + words))
            self._spaces, self.has_words = [], True
        self._spaces.append(text[len(words) :])

    def flush(self, drop_newlines: bool) -> None:
        """Hand out the waiting white space, unless there was nothing else."""
        spaces = "".join(self._spaces)
        if self.has_words and (spaces := spaces.rstrip("\r\n") if drop_newlines else spaces):
            self._out.append(self.kind(spaces))
        self._spaces = []

    def end(self, drop_newlines: bool) -> None:
        self.flush(drop_newlines)
        self._line, self._fence, self.has_words = [], "", False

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


class Scanner:
    """Writes a cursor's text to a passage, and hands the calls in it to `send`."""

    def __init__(
        self,
        cursor: Cursor,
        passage: Passage,
        calls: CallReader | None,
        send: Callable[[CallDraft], None],
    ) -> None:
        self.ends_reply = True  # Whether the cursor's end is the reply's.
        self.passage = passage
        self._cursor = cursor
        self._calls = calls
        self._send = send
        self._is_quoting = False

    def read(self, end: str | None = None) -> Reading[None]:
        """Read through `end`, or else all that there is."""
        cursor, passage = self._cursor, self.passage
        stops = (*([end] if end else ()), *(self._calls.form.openers if self._calls else ()))
        while (stop := (yield from cursor.until(stops, passage.write))) and stop != end:
            cursor.forget()
            try:
                yield from self._read_calls(stop)
            except Malformed:
                passage.write(cursor.since(0))
            self._is_quoting = False
        if stop:
            yield from cursor.take(stop)

    def cut(self) -> None:
        """The reply was cut short, so what may have been a quoted call was one."""
        if self._is_quoting:
            self.passage.write(self._cursor.since(0))

    def _read_calls(self, opener: str) -> Reading[None]:
        cursor, calls, is_thought = self._cursor, self._calls, self.passage.kind is Reasoning
        assert calls is not None
        if opener == "{" and (is_thought or self.passage.last_line().strip()):
            yield from cursor.take(opener)  # A call with no marker starts a line of the answer.
            raise Malformed
        self._is_quoting = is_thought or self.passage.is_in_code()
        if not self._is_quoting:
            return (yield from calls.read(self._send))
        drafts: dict[CallDraft, None] = {}
        while (yield from cursor.peek(*calls.form.openers)):
            yield from calls.read(drafts.setdefault)
            yield from cursor.span(SPACE)
        if not (yield from cursor.is_done()) or not self.ends_reply:
            raise Malformed
        for draft in drafts:
            self._send(draft)
