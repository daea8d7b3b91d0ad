"""Collects a grammar's rules in llguidance's Lark syntax.

No text in a grammar matches a special token, so a marker that is one is named by its id.
"""

import json
import re
from collections.abc import Iterable, Mapping

from llguidance import regex_to_lark

MAX_GRAMMAR_CHARS = 512 * 1024
ANY_TEXT = "/(?s:.*)/"
MARKER = re.compile(r"(<[^<>]+>|\[/?[A-Z_]+\])")


class Rules:
    def __init__(self, special: Mapping[str, int]) -> None:
        self._special = special
        self._lines: dict[str, str] = {}
        self._names: dict[str, str] = {}  # By body, so that equal rules are one.
        self._size = 0

    def text(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines.values()])

    def reserve(self) -> str:
        """Name a rule that `define` will give a body, so that it can refer to itself."""
        name = f"r{len(self._lines)}"
        self._lines[name] = ""
        return name

    def define(self, name: str, body: str) -> str:
        self._lines[name] = f"{name}: {body}"
        self.spend(len(self._lines[name]))
        return name

    def spend(self, num_chars: int) -> None:
        self._size += num_chars
        if self._size > MAX_GRAMMAR_CHARS:
            raise ValueError(f"it is longer than {MAX_GRAMMAR_CHARS} characters")

    def rule(self, *alternatives: str) -> str:
        body = " | ".join(alternative.strip() or '""' for alternative in alternatives)
        if body not in self._names:
            self._names[body] = self.define(self.reserve(), body)
        return self._names[body]

    def terminal(self, body: str) -> str:
        """One lexeme. Only within one can patterns be intersected and negated."""
        if f" {body}" not in self._names:
            self._names[f" {body}"] = self.define(f"T{len(self._lines)}", body)
        return self._names[f" {body}"]

    def literal(self, text: str) -> str:
        """Markup, in which special tokens count as such."""
        parts, plain = [], ""
        for part in MARKER.split(text):
            if part in self._special:
                parts += [quote(plain)] * bool(plain) + [f"<[{self._special[part]}]>"]
            plain = "" if part in self._special else plain + part
        return " ".join(parts + [quote(plain)] * bool(plain))

    def text_without(self, markers: Iterable[str], pattern: str = ANY_TEXT) -> str:
        """A terminal's body: the texts of `pattern` that spell none of `markers`."""
        return f"{pattern} & ~({ANY_TEXT} ({' | '.join(map(quote, markers))}) {ANY_TEXT})"

    def text_through(self, end: str, pattern: str = ANY_TEXT) -> str:
        """A text of `pattern`, and then `end`, whose first marker the text does not hold."""
        marker = next(iter(MARKER.findall(end)), end.strip())
        before, _, after = end.partition(marker)
        text = self.text_without([marker], pattern)
        if marker not in self._special:  # In one lexeme, or the text would swallow its start.
            return f"{self.terminal(f'({text}) {quote(before + marker)}')} {self.literal(after)}"
        text = f"({text}) {quote(before)}" if before else text
        return f"{self.terminal(text)} {self.literal(marker + after)}"


def quote(text: str) -> str:
    return json.dumps(text)


def regex(pattern: str, ascii_words: bool = False) -> str:
    r"""A pattern in which `\d` is 0 to 9. By default it would be a digit of any script."""
    return f"/{regex_to_lark(pattern, 'dw' if ascii_words else 'd')}/"
