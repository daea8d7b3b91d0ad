"""Reads the tool calls of any format, from the place where one may begin."""

import re
from collections.abc import Callable
from secrets import token_hex
from typing import Any

from warmfleet.router.text.cursor import SPACE, Cursor, Malformed, Reading, Write
from warmfleet.router.text.formats import Tags, ToolFormat
from warmfleet.router.text.schema_view import SchemaView
from warmfleet.router.text.tools import MAX_NAME_LENGTH, SHORT_ID, Tools
from warmfleet.router.text.values import ValueReader, as_json, escape, typed

ARGUMENT_KEYS = ("arguments", "parameters")
CALL_KEYS = ("name", "type", "id", *ARGUMENT_KEYS)
KEY = re.compile(r"[^<>\n]*")
ID = re.compile(r"\w*")
WORDS = re.compile(r"[^\s>]+>?|>")  # The parts of some markup, between which spacing is free.


class CallDraft:
    """A call as far as it has been read. It may yet turn out to be text."""

    def __init__(self, on_change: Callable[["CallDraft"], object]) -> None:
        self.id = f"call_{token_hex(12)}"
        self.name = ""
        self.arguments: list[str] = []  # JSON, in parts.
        self.is_whole = False
        self._on_change = on_change

    def keep_id(self, written: str) -> None:
        """Carry the model's own id, so that the template can write it again. It may repeat."""
        if SHORT_ID.fullmatch(written):
            self.id = f"call_{token_hex(8)}_{written}"

    def write(self, text: str) -> None:
        self.arguments.append(text)
        self._on_change(self)

    def finish(self) -> None:
        self.is_whole = True
        self.write("" if self.arguments else "{}")


class CallReader:
    def __init__(self, cursor: Cursor, form: ToolFormat, tools: Tools) -> None:
        self.form = form
        self.functions = {function["name"]: function for function in tools.functions}
        self._cursor = cursor
        self._values = ValueReader(cursor, form.quote)
        letters = "".join(sorted({*"".join(self.functions)}))
        self._name = re.compile(rf"[\w.:/\-{re.escape(letters)}]*")

    def read(self, on_change: Callable[[CallDraft], object]) -> Reading[None]:
        """Read an opener and its calls. Raises `Malformed` where the text stops being one."""
        cursor, form = self._cursor, self.form
        is_marked = not (yield from cursor.peek("{"))
        own_start = form.around_name[0] if form.around_name else "{"
        yield from cursor.take(*(opener for opener in form.openers if opener != own_start))
        if form.around_name:
            yield from self._read_named(CallDraft(on_change), *form.around_name)
        else:
            is_list = yield from cursor.take_next("[")
            yield from self._read_object(CallDraft(on_change), is_marked)
            while (yield from self._take_separator()):
                yield from self._read_object(CallDraft(on_change), is_marked)
            if is_list:
                yield from cursor.take_next("]")
        if closer := form.after.strip():
            yield from cursor.take_next(closer)

    def read_arguments(self, call: CallDraft) -> Reading[None]:
        """Read an object, a string that holds one, or a null for none."""
        if (quoted := (yield from self._values.string())) is not None:
            value = as_json(quoted.strip() or "{}")
            if value is None or not value.startswith("{"):
                raise Malformed
            call.write(value)
        elif not (yield from self._cursor.take_next("null")):
            yield from self._read_braces(call)

    def _read_braces(self, call: CallDraft) -> Reading[None]:
        if not (yield from self._comes_next("{")):
            raise Malformed
        yield from self._values.read(call.write)

    def _take_separator(self) -> Reading[bool]:
        """Whether another call follows with no opener of its own."""
        start = self._cursor.mark()
        if (yield from self._cursor.take_next(",", ";")) and (yield from self._comes_next("{")):
            return True
        self._cursor.rewind(start)
        return False

    def _read_object(self, call: CallDraft, is_marked: bool) -> Reading[None]:
        """With no marker to go by, only its keys and an offered name tell a call from an answer."""
        cursor = self._cursor
        yield from cursor.expect("{")
        while not (yield from cursor.take_next("}")):
            key = yield from self._values.key()
            if not is_marked and key not in CALL_KEYS:
                raise Malformed
            if key in ARGUMENT_KEYS and not call.arguments:
                yield from self.read_arguments(call)
            elif key == "name" and not call.name:
                name = (yield from self._values.string()) or ""
                if not is_marked and name not in self.functions:
                    raise Malformed
                call.name = name
            elif key == "id" and (written := (yield from self._values.string())) is not None:
                call.keep_id(written)
            elif key in CALL_KEYS:
                yield from self._values.read(lambda text: None)
            else:  # Perhaps an argument in the wrong place, which a call would lose.
                raise Malformed
            if (closer := self.form.after.strip()) and (yield from self._comes_next(closer)):
                break  # The model forgot the last brace.
            if (yield from cursor.expect(",", "}")) == "}":
                break
        if not call.name:
            raise Malformed
        call.finish()

    def _read_named(self, call: CallDraft, before_name: str, after_name: str) -> Reading[None]:
        cursor, form = self._cursor, self.form
        yield from self._expect(before_name)
        yield from cursor.span(SPACE)
        name = (yield from cursor.span(self._name, MAX_NAME_LENGTH)).strip()
        if not name:
            raise Malformed
        if form.id_marker and (yield from cursor.take(form.id_marker)):
            call.keep_id((yield from cursor.span(ID, MAX_NAME_LENGTH)))
        if form.tags or not (yield from cursor.peek("{")):  # Some Mistrals leave out [ARGS].
            yield from self._expect(after_name)
        call.name = name
        if form.tags:
            yield from self._read_tags(call, form.tags)
        else:
            yield from self._read_braces(call)
        call.finish()

    def _read_tags(self, call: CallDraft, tags: Tags) -> Reading[None]:
        cursor = self._cursor
        end = self.form.after_arguments or self.form.after
        schema = SchemaView(self.functions.get(call.name, {}).get("parameters") or {})
        unseen, separator = schema.properties(schema.root), "{"
        while (yield from cursor.expect(tags.before_key, end)) != end:
            key = (yield from cursor.span(KEY, MAX_NAME_LENGTH)).strip()
            yield from self._expect(tags.before_value)
            if tags.before_value.endswith("\n"):
                yield from cursor.take("\n")
            call.write(f'{separator}"{escape(key)}": ')
            types, separator = schema.types(unseen.pop(key, True)), ", "
            if types == {"string"}:
                call.write('"')
                yield from self._read_raw(tags, end, unseen, lambda text: call.write(escape(text)))
                call.write('"')
            else:
                parts: list[str] = []
                yield from self._read_raw(tags, end, unseen, parts.append)
                call.write(typed("".join(parts), types))
        if call.arguments:
            call.write("}")

    def _read_raw(
        self, tags: Tags, end: str, unseen: dict[str, Any], write: Write
    ) -> Reading[None]:
        """Read an unquoted value. Tags may stand in it, so one ends it only if the call goes on.

        A model may also leave out the closing tag, before the next argument or the call's end.
        """
        cursor, closer = self._cursor, tags.after_value.strip()
        newline = "\n" if tags.after_value.startswith("\n") else ""
        stops = (newline + closer, closer, newline + tags.before_key, newline + end)
        while stop := (yield from cursor.until(stops, write)):
            start = cursor.mark()
            yield from cursor.take(stop)
            if stop.endswith(closer):
                if (yield from self._comes_next(tags.before_key, end)):
                    return
            elif (yield from self._ends_call() if stop.endswith(end) else self._names(unseen)):
                return cursor.rewind(start)
            write(cursor.since(start))
        raise Malformed

    def _ends_call(self) -> Reading[bool]:
        form, start = self.form, self._cursor.mark()
        yield from self._cursor.span(SPACE)
        follows = form.after.strip() if form.after_arguments else form.opener
        ends = (yield from self._cursor.is_done()) or (yield from self._cursor.peek(follows))
        self._cursor.rewind(start)
        return bool(ends)

    def _names(self, unseen: dict[str, Any]) -> Reading[bool]:
        return (yield from self._cursor.span(KEY, MAX_NAME_LENGTH)) in unseen

    def _expect(self, markup: str) -> Reading[None]:
        for word in WORDS.findall(markup):
            yield from self._cursor.expect(word)

    def _comes_next(self, *options: str) -> Reading[bool]:
        start = self._cursor.mark()
        found = yield from self._cursor.take_next(*options)
        self._cursor.rewind(start)
        return found is not None
