"""Splits a reply into text and tool calls while it streams.

The parser takes one character at a time and never looks ahead, so its result cannot depend on how
the reply was cut into chunks. What may still turn out to be markup is held back.
"""

from dataclasses import replace
from itertools import groupby
from secrets import token_hex

import orjson

from warmfleet.router.text.pieces import CallArguments, CallStart, Piece, Text
from warmfleet.router.text.tools import ToolFormat, Tools

ARGUMENT_KEYS = ("arguments", "parameters")
CALL_KEYS = ("name", "type", "id", *ARGUMENT_KEYS)
PUNCTUATION = "[],;"  # What stands around and between calls, besides markers and whitespace.


def _string(source: list[str]) -> str | None:
    """The value of a JSON string, or None for anything else."""
    text = "".join(source).strip()
    try:
        return orjson.loads(text) if text.startswith('"') else None
    except ValueError:
        return None


class _Call:
    """Reads the JSON object of one call, whose members may come in any order."""

    def __init__(self) -> None:
        self.source: list[str] = []
        self.name: str | None = None
        self.arguments: list[str] = []  # Not yet handed out.
        self.has_arguments = False
        self.has_foreign_key = False
        self.in_string = False
        self.depth = 0
        self._escaped = False
        self._key: str | None = None
        self._field: list[str] = []  # The key or value being read, unless it is the arguments.

    def feed(self, char: str) -> None:
        self.source.append(char)
        outer_depth = self.depth
        if self.in_string:
            self.in_string = self._escaped or char != '"'
            self._escaped = not self._escaped and char == "\\"
        elif self.depth == 1 and char in ":,}":
            self._end_field(char)
            return
        else:
            self.in_string = char == '"'
            self.depth += (char in "{[") - (char in "}]")
        if self._key in ARGUMENT_KEYS and max(outer_depth, self.depth) > 1:
            self.arguments.append(char)
            self.has_arguments = True
        elif outer_depth:
            self._field.append(char)

    def _end_field(self, delimiter: str) -> None:
        value = _string(self._field)
        self._field.clear()
        if delimiter == ":":
            repeated = value in ARGUMENT_KEYS and self.has_arguments
            self._key = None if repeated else value
            self.has_foreign_key |= value not in CALL_KEYS
            return
        if self._key == "name" and self.name is None:
            self.name = value
        elif self._key in ARGUMENT_KEYS and value:  # The arguments came as JSON inside a string.
            self.arguments.append(value)
            self.has_arguments = True
        self._key = None
        self.depth -= delimiter == "}"


class ToolParser:
    def __init__(self, form: ToolFormat, tools: Tools) -> None:
        self.num_calls = 0
        self._markers = form.markers
        self._marker_starts = {text[:end] for text in form.markers for end in range(len(text) + 1)}
        self._names = {function["name"] for function in tools.functions}
        several = tools.parallel and form.parallel
        self._max_calls = 0 if tools.choice == "none" else float("inf") if several else 1
        self._expects_call = not form.opener  # Whether a "{" here opens a call.
        self._marked = False  # Whether markup or a call has shown that this is no plain answer.
        self._partial = ""  # The start of a marker.
        self._spaces: list[str] = []  # Dropped if markup follows.
        self._call: _Call | None = None
        self._announced = False
        self._wanted = False
        self._out: list[Text | CallStart | CallArguments] = []

    def feed(self, text: str) -> list[Piece]:
        for char in text:
            if self._call is not None and (self._call.in_string or char != "<"):
                self._read_call(self._call, char)
            else:
                self._end_call()  # A "<" is not JSON: the model forgot a closing brace.
                self._read_text(char)
        return self._take()

    def finish(self, cut: bool) -> list[Piece]:
        """End the reply. What is still held counts as text, unless the reply was cut short."""
        if not cut:
            self._end_call()
            if self._partial or not self._marked:
                self._write(self._partial)
        return self._take()

    def _read_text(self, char: str) -> None:
        self._partial += char
        while self._partial not in self._marker_starts:
            first, self._partial = self._partial[0], self._partial[1:]
            self._read_plain(first)
        if self._partial in self._markers:
            self._partial = ""
            self._spaces.clear()
            self._expects_call = self._marked = True

    def _read_plain(self, char: str) -> None:
        if char.isspace():
            self._spaces.append(char)
        elif self._expects_call and char == "{":
            self._call, self._announced = _Call(), False
            self._call.feed(char)
        elif not (self._marked and char in PUNCTUATION):
            self._write(char)

    def _read_call(self, call: _Call, char: str) -> None:
        call.feed(char)
        if not self._announced and not self._marked and self._is_answer(call):
            self._end_call()
            return
        if not self._announced and call.name and (call.has_arguments or not call.depth):
            self._announce(call.name)
        if self._announced and call.arguments:
            self._write_arguments("".join(call.arguments))
            call.arguments.clear()
        if not call.depth:
            self._end_call()

    def _is_answer(self, call: _Call) -> bool:
        """With no marker to go by, only an offered name tells a call from an answer in JSON."""
        return call.has_foreign_key or (call.name is not None and call.name not in self._names)

    def _announce(self, name: str) -> None:
        self._announced = self._marked = True
        self._spaces.clear()
        self._wanted = self.num_calls < self._max_calls
        if self._wanted:
            self._out.append(CallStart(self.num_calls, f"call_{token_hex(12)}", name))
            self.num_calls += 1

    def _end_call(self) -> None:
        call, self._call = self._call, None
        if call is not None and not self._announced:
            self._write("".join(call.source))
        elif call is not None and not call.has_arguments:
            self._write_arguments("{}")

    def _write(self, text: str) -> None:
        if text := "".join(self._spaces) + text:
            self._out.append(Text(text))
        self._spaces.clear()
        self._expects_call = self._marked = False

    def _write_arguments(self, text: str) -> None:
        if self._wanted:
            self._out.append(CallArguments(self.num_calls - 1, text))

    def _take(self) -> list[Piece]:
        """Hand out the pieces so far, with neighbours of one kind joined."""
        pieces: list[Piece] = []
        for _, group in groupby(self._out, type):
            run = list(group)
            if isinstance(run[0], CallStart):
                pieces += run
            else:
                text = "".join(piece.text for piece in run if not isinstance(piece, CallStart))
                pieces.append(replace(run[0], text=text))
        self._out.clear()
        return pieces
