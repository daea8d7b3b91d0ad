"""Lets a parser read a text that is still arriving as if it were all there.

A parser is a generator that calls these methods with `yield from`. Each waits until more text
could not change its result. So no parse depends on how the text was cut into chunks.
"""

import re
from collections.abc import Callable, Generator
from functools import cache
from typing import TypeVar

Result = TypeVar("Result")
Reading = Generator[None, None, Result]
Write = Callable[[str], object]

SPACE = re.compile(r"\s*")


class Malformed(Exception):
    """The text is not what the parser was trying to read."""


class Cursor:
    def __init__(self, text: str = "", ended: bool = False) -> None:
        self.ended = ended  # No more text will come.
        self._text = text
        self._at = 0
        self._taken: list[str] = []  # Since `forget`, so that it can be read again.

    def feed(self, text: str) -> None:
        self._text, self._at = self._text[self._at :] + text, 0

    def peek(self, *options: str) -> Reading[str | None]:
        """The first of `options` that comes next, if any. It stays unread."""
        for option in options:
            while (ahead := self._text[self._at : self._at + len(option)]) != option:
                if self.ended or not option.startswith(ahead):
                    break
                yield
            else:
                return option
        return None

    def take(self, *options: str) -> Reading[str | None]:
        """Read the first of `options` that comes next, if any."""
        if found := (yield from self.peek(*options)):
            self._advance(self._at + len(found))
        return found

    def take_next(self, *options: str) -> Reading[str | None]:
        """Like `take`, past any white space. If no option follows it, that stays unread too."""
        start = self.mark()
        yield from self.span(SPACE)
        if (found := (yield from self.take(*options))) is None:
            self.rewind(start)
        return found

    def expect(self, *options: str) -> Reading[str]:
        if (found := (yield from self.take_next(*options))) is None:
            raise Malformed
        return found

    def span(self, run: re.Pattern[str], limit: int | None = None) -> Reading[str]:
        """Read a run of one class of characters, such as `[a-z]*`, up to `limit` of them."""
        start, size = self.mark(), 0
        while True:
            stop = len(self._text) if limit is None else self._at + limit - size
            found = run.match(self._text, self._at, stop)
            assert found, "a run may be empty"
            size += len(self._advance(found.end()))
            if self._at < len(self._text) or self.ended or size == limit:
                return self.since(start)
            yield

    def until(self, stops: tuple[str, ...], write: Write) -> Reading[str | None]:
        """Hand on text as it arrives, up to the first of `stops`. Return that, unread, or None."""
        whole, whole_or_begun = _patterns(stops)
        while True:
            found = (whole if self.ended else whole_or_begun).search(self._text, self._at)
            if text := self._advance(found.start() if found else len(self._text)):
                write(text)
            if found and not found.lastgroup:
                return found[0]
            if self.ended:
                return None
            yield

    def is_done(self) -> Reading[bool]:
        while self._at == len(self._text) and not self.ended:
            yield
        return self._at == len(self._text)

    def mark(self) -> int:
        return len(self._taken)

    def since(self, mark: int) -> str:
        return "".join(self._taken[mark:])

    def rewind(self, mark: int) -> None:
        if text := self.since(mark):
            self._text, self._at = text + self._text[self._at :], 0
        del self._taken[mark:]

    def forget(self) -> None:
        """Make this place mark 0."""
        self._taken.clear()

    def _advance(self, stop: int) -> str:
        text, self._at = self._text[self._at : stop], stop
        if text:
            self._taken.append(text)
        return text


@cache
def _patterns(stops: tuple[str, ...]) -> tuple[re.Pattern[str], re.Pattern[str]]:
    """One finds a stop. The other also finds one that the text's end cuts, as a named group."""
    whole = "|".join(map(re.escape, sorted(stops, key=len, reverse=True))) or "(?!)"
    starts = {re.escape(stop[:size]) for stop in stops for size in range(1, len(stop))}
    return re.compile(whole), re.compile(rf"(?P<begun>{'|'.join(starts) or '(?!)'})\Z|{whole}")
