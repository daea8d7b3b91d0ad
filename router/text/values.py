"""Reads a value as models write one, and writes it out as JSON while it arrives.

Besides JSON, it takes what is nearly JSON and has only one meaning: raw line ends and unknown
escapes in strings, a trailing comma, bare keys, and Python's quotes and constants.
"""

import json
import re
from collections.abc import Collection, Iterator
from contextlib import suppress

from warmfleet.router.text.cursor import SPACE, Cursor, Malformed, Reading, Write

MAX_DEPTH = 64
MAX_WORD_CHARS = 256  # Of a bare key or a number.
WORD = re.compile(r"[\w.+-]*")
BARE_KEY = re.compile(r"[^:{}\[\],<\n]*")
HEX = re.compile(r"[0-9a-fA-F]*")
NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
CONSTANTS = {"true": "true", "false": "false", "null": "null"}
CONSTANTS |= {"True": "true", "False": "false", "None": "null"}
ESCAPES = dict(zip("\"'\\/bfnrt", "\"'\\/\b\f\n\r\t", strict=True))
TYPES = {"{": "object", "[": "array", '"': "string", "t": "boolean", "f": "boolean", "n": "null"}


def escape(text: str) -> str:
    """A text as it stands within a JSON string."""
    return json.dumps(text, ensure_ascii=False)[1:-1]


class ValueReader:
    """Raises `Malformed` at the first character that fits no value."""

    def __init__(self, cursor: Cursor, raw_quote: str | None = None) -> None:
        """Between two of `raw_quote`, a string has no escapes."""
        self._cursor = cursor
        self._raw_quote = raw_quote
        self._quotes = (raw_quote, '"', "'") if raw_quote else ('"', "'")

    def read(self, write: Write, depth: int = 0) -> Reading[None]:
        if depth > MAX_DEPTH:
            raise Malformed
        start = yield from self._cursor.take_next("{", "[", *self._quotes)
        if start in ("{", "["):
            yield from self._read_items(start, write, depth)
        elif start:
            write('"')
            yield from self._read_string(start, lambda text: write(escape(text)))
            write('"')
        else:
            yield from self._cursor.span(SPACE)
            word = yield from self._cursor.span(WORD, MAX_WORD_CHARS)
            if word not in CONSTANTS and not NUMBER.fullmatch(word):
                raise Malformed
            write(CONSTANTS.get(word, word))

    def string(self) -> Reading[str | None]:
        """Read a string, if one comes next."""
        if (quote := (yield from self._cursor.take_next(*self._quotes))) is None:
            return None
        parts: list[str] = []
        yield from self._read_string(quote, parts.append)
        return "".join(parts)

    def key(self) -> Reading[str]:
        """Read a member's name, and its colon."""
        if (key := (yield from self.string())) is None:
            yield from self._cursor.span(SPACE)
            if not (key := (yield from self._cursor.span(BARE_KEY, MAX_WORD_CHARS)).strip()):
                raise Malformed
        yield from self._cursor.expect(":")
        return key

    def _read_items(self, start: str, write: Write, depth: int) -> Reading[None]:
        end, separator = "}" if start == "{" else "]", ""
        write(start)
        while not (yield from self._cursor.take_next(end)):
            write(separator)
            if start == "{":
                write(f'"{escape((yield from self.key()))}": ')
            yield from self.read(write, depth + 1)
            separator = ", "
            if (yield from self._cursor.expect(",", end)) == end:
                break
        write(end)

    def _read_string(self, quote: str, write: Write) -> Reading[None]:
        stops = (quote,) if quote == self._raw_quote else (quote, "\\")
        while stop := (yield from self._cursor.until(stops, write)):
            yield from self._cursor.take(stop)
            if stop == quote:
                return
            write((yield from self._read_escape()))
        raise Malformed

    def _read_escape(self) -> Reading[str]:
        """What a backslash and its letters stand for. An unknown escape stands for itself."""
        letter = yield from self._cursor.take(*ESCAPES, "u")
        if letter != "u":
            return ESCAPES[letter] if letter else "\\"
        source = "\\u" + (yield from self._cursor.span(HEX, 4))
        if "\\ud800" <= source.lower() <= "\\udbff" and (yield from self._cursor.take("\\u")):
            source += "\\u" + (yield from self._cursor.span(HEX, 4))
        try:
            return json.loads(f'"{source}"').encode().decode()
        except ValueError:  # Too few digits, or half of a surrogate pair.
            return source


def as_json(text: str) -> str | None:
    """A whole text as JSON, if it is one value."""
    cursor, parts = Cursor(text.strip(), ended=True), list[str]()

    def read() -> Iterator[None]:
        yield from ValueReader(cursor).read(parts.append)
        if not (yield from cursor.is_done()):
            raise Malformed

    with suppress(Malformed):
        next(read(), None)  # It never waits, since the text has ended.
        return "".join(parts)
    return None


def typed(text: str, types: Collection[str]) -> str:
    """An unquoted value as JSON: what it spells, if the schema allows that type, else a string."""
    value = as_json(text)
    if value is not None:
        kind = TYPES.get(value[0], "number")
        is_whole = kind == "number" and float(value).is_integer()
        if kind != "string" and (kind in types or (is_whole and "integer" in types)):
            return value
    return f'"{escape(text)}"'
