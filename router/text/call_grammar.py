"""Writes the rules for a format's tool calls, spelled as the template will render them back.

llguidance turns a schema into rules for JSON. Where a format writes objects or strings in some
other way, those levels of the schema are spelled out here, and llguidance gets the rest.
"""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from warmfleet.router.text.formats import Tags, ToolFormat
from warmfleet.router.text.lark import ANY_TEXT, Rules, quote, regex
from warmfleet.router.text.reasoning import PREAMBLE
from warmfleet.router.text.schema import COMBINERS, MAX_DEPTH, SPACING, intersects
from warmfleet.router.text.schema_view import Node, SchemaView, listed, literals, mapped, own_types
from warmfleet.router.text.tools import SHORT_ID

_DAY = r"(0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31"
_DATE = rf"[0-9]{{4}}-({_DAY})|(19|20)(0[48]|[2468][048]|[13579][26])-02-29"
_TIME = r"([01][0-9]|2[0-3]):[0-5][0-9]:[0-5][0-9](\.[0-9]+)?(Z|[+-]([01][0-9]|2[0-3]):[0-5][0-9])"
_BYTE = r"(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_HOST = r"[A-Za-z0-9]+([.-][A-Za-z0-9]+)*"
_GROUP = r"[0-9a-fA-F]{1,4}"
_GROUPS = rf"({_GROUP}(:{_GROUP}){{0,%d}})?"
# The usual spellings of each of `schema.ENFORCED_FORMATS`.
FORMAT_PATTERNS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"({_DATE})T{_TIME}",
    "duration": r"P([0-9]+[YMWD]|([0-9]+D)?T([0-9]+H([0-9]+M)?|[0-9]+M([0-9]+S)?|[0-9]+S))",
    "email": rf"[A-Za-z0-9_%+-]+(\.[A-Za-z0-9_%+-]+)*@{_HOST}",
    "hostname": _HOST,
    "ipv4": rf"{_BYTE}(\.{_BYTE}){{3}}",
    "ipv6": f"{_GROUP}(:{_GROUP}){{7}}|{_GROUPS % 3}::{_GROUPS % 2}",
    "uri": r"[a-z][a-z0-9+.-]*:([A-Za-z0-9._~:/?#@!$&'()*+,;=-]|%[0-9A-Fa-f]{2})+",
    "uuid": r"[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
}
REFERENCE = re.compile(r'"#/\$defs/([0-9]+)"')
FREE_KEY = r"/[\w.-]{1,64}/"


def json_rule(schema: Node) -> str:
    return f"%json {json.dumps(schema, allow_nan=False)}"


def calls_rule(
    rules: Rules,
    form: ToolFormat,
    schemas: Mapping[str, Node],
    several: bool,
    unenforced: Mapping[str, set[str]],
) -> str:
    """One or more calls, from after the opener. The schemas are fitted, and keyed by function."""
    arguments = {name: _Arguments(rules, form, schemas[name], unenforced[name]) for name in schemas}
    call = rules.rule(*(_call(rules, form, name, it) for name, it in arguments.items()))
    more = f"({rules.literal(form.between)} {call})*" if several else ""
    return rules.rule(f"{rules.literal(form.before)} {call} {more} {rules.literal(form.after)}")


def harmony_calls_rule(
    rules: Rules, form: ToolFormat, schemas: Mapping[str, Node], preamble: bool
) -> str:
    """One call, under the template's header or under the one that the models write themselves."""
    constrained = rules.literal("<|constrain|>json<|message|>")
    calls = []
    for name, schema in schemas.items():
        own = rules.literal(f"<|channel|>commentary to=functions.{name} ")
        header = rules.rule(
            rules.literal(form.opener + form.call_start(name)), f"{own} {constrained}"
        )
        calls.append(f"{header} {rules.rule(json_rule(schema))}")
    words = f"{rules.literal(PREAMBLE)} {rules.text_through('<|end|><|start|>assistant')}"
    return f"({words})? {rules.rule(*calls)}" if preamble else rules.rule(*calls)


def _call(rules: Rules, form: ToolFormat, name: str, arguments: "_Arguments") -> str:
    call_id = f"/{SHORT_ID.pattern}/"
    if form.around_name is None:
        id_key, id_end = quote(', "id": "'), quote('"')
        own_id = f"({id_key} {call_id} {id_end})?" if form.short_ids else ""
        return f'{quote(form.call_start(name))} {arguments.whole()} {own_id} "}}"'
    before, after = form.around_name
    start = rules.literal(form.call_start(name))
    if form.id_marker:
        own_id = f"({rules.literal(form.id_marker)} {call_id})?"
        start = f"{quote(before + name)} {own_id} {rules.literal(after)}"
    return f"{start} {arguments.whole()} {rules.literal(form.after_arguments)}"


class _Arguments:
    """The rules for one function's arguments."""

    def __init__(self, rules: Rules, form: ToolFormat, schema: Node, unenforced: set[str]) -> None:
        self._rules = rules
        self._form = form
        self._view = SchemaView(schema)
        self._unenforced = unenforced
        self._referred: dict[str, str] = {}  # The rule of each schema that may recur.
        self._as_json: dict[str, str] = {}
        self._pending: list[tuple[str, Any]] = []

    def whole(self) -> str:
        root, tags = self._view.root, self._form.tags
        if tags is None and not self._form.quote:
            return self._rules.rule(json_rule(root))
        objects = [node for node in self._branches(root) if node["type"] == "object"]
        if not objects:
            raise ValueError("a function's parameters must be an object")
        rule = self._rules.rule(*(self._members(node, tags) for node in objects))
        for name, schema in self._pending:  # The list grows meanwhile.
            self._rules.define(name, self._quoted(schema, follow=True))
        return rule

    def _branches(self, schema: Any, depth: int = 0) -> Iterator[Node]:
        """A schema as alternatives, each with one type and no combiner."""
        if schema is False:
            return
        if depth > MAX_DEPTH:
            raise ValueError("it is too complex: its references and unions nest too deeply")
        node = mapped(schema)
        own = {key: value for key, value in node.items() if key not in COMBINERS}
        parts = self._view.parts(node)
        self._rules.spend(16)  # Unions of references can multiply without end.
        if intersects(node):
            self._unenforced.add(min(node.keys() & COMBINERS))
            own["properties"] = self._view.properties(node)
        elif parts:
            for branch in (it for part in parts for it in self._branches(part, depth + 1)):
                if branch["type"] in own_types(own):
                    yield branch | own | {"type": branch["type"]}
            return
        types = own_types(own) - ({"integer"} if "number" in own_types(own) else set())
        yield from (own | {"type": kind} for kind in sorted(types))

    def _members(self, node: Node, tags: Tags | None) -> str:
        """An object's members, in order. Unlisted ones may follow if the schema allows them."""
        rules, members = self._rules, dict(mapped(node.get("properties")))
        extra = node.get("additionalProperties", True)
        required = dict.fromkeys(map(str, listed(node.get("required"))), extra)
        self._unenforced |= node.keys() & {"minProperties", "maxProperties"}

        def member(key: str | None, schema: Any, key_pattern: str = FREE_KEY) -> str:
            before, between = tags[:2] if tags else ("", ":")
            value = self._raw(schema, tags.after_value) if tags else self._quoted(schema)
            if key is None:
                name = rules.terminal(f"{key_pattern} & {FREE_KEY} & ~({taken})")
                return rules.rule(
                    f"{rules.literal(before)} {name} {rules.literal(between)} {value}"
                )
            return rules.rule(f"{rules.literal(before + key + between)} {value}")

        members |= {key: it for key, it in required.items() if key not in members}
        taken = " | ".join(map(quote, [*members, "."]))
        patterns = mapped(node.get("patternProperties"))
        free = [member(None, it, _search(key)) for key, it in patterns.items() if it is not False]
        if extra is not False and not patterns:
            free.append(member(None, extra))
        comma = "" if tags else '","'
        # Built from the end: what may follow a member, and the same with no comma ahead of it.
        rest = f"({comma} {rules.rule(*free)})*" if free else ""
        first = f"({rules.rule(*free)} {rest})?" if free else ""
        for key in reversed(self._form.order(members)):
            if members[key] is not False:
                this, skip = member(key, members[key]), key not in required
                first = rules.rule(f"{this} {rest}", *[first] * skip)
                rest = rules.rule(f"{comma} {this} {rest}", *[rest] * skip)
        return first if tags else f'"{{" {first} "}}"'

    def _raw(self, schema: Any, end: str) -> str:
        """A value between tags, through `end`. Only a string is not JSON there."""
        rules = self._rules
        if "string" not in self._view.types(schema):
            return f"{self._json(mapped(schema))} {rules.literal(end)}"
        branches = list(self._branches(schema))
        strings = [it for it in branches if it["type"] == "string"]
        if any(self._string(it) == ANY_TEXT for it in strings):
            return rules.text_through(end)
        others = [self._json(it) for it in branches if it["type"] != "string"]
        return rules.rule(
            *(rules.text_through(end, self._string(it)) for it in strings),
            *(f"{value} {rules.literal(end)}" for value in others),
        )

    def _quoted(self, schema: Any, follow: bool = False) -> str:
        """A value of a format that has its own quotes."""
        rules, node = self._rules, mapped(schema)
        if not follow and (not node or node.keys() & COMBINERS == {"$ref"}):  # It may recur.
            key = json.dumps(node)
            if key not in self._referred:
                self._referred[key] = rules.reserve()
                self._pending.append((self._referred[key], node))
            return self._referred[key]
        return rules.rule(*map(self._quoted_branch, self._branches(schema)))

    def _quoted_branch(self, node: Node) -> str:
        rules, form = self._rules, self._form
        assert form.quote
        if (values := literals(node)) is not None:
            return rules.rule(*(rules.literal(form.write_value(value)) for value in values))
        if node["type"] == "string":
            return (
                f"{rules.literal(form.quote)} {rules.text_through(form.quote, self._string(node))}"
            )
        if node["type"] == "object":
            return self._members(node, None)
        return self._array(node) if node["type"] == "array" else self._json(node)

    def _array(self, node: Node) -> str:
        fixed, item = listed(node.get("prefixItems")), node.get("items", True)
        if isinstance(item, list):
            fixed, item = item, node.get("additionalItems", True)
        least, most = _bounds(node, "minItems", "maxItems")
        parts = list(map(self._quoted, fixed[:most]))
        text = ' "," '.join(parts)
        if item is not False and (most is None or most > len(parts)):
            value, done = self._quoted(item), max(len(parts), 1)
            upper = "" if most is None else most - done
            more = f'("," {value}){{{max(least - done, 0)},{upper}}}' if upper != 0 else ""
            text = f"{text or value} {more}" if parts or least else f"({value} {more})?"
        return f'"[" {text} "]"'

    def _string(self, node: Node) -> str:
        """A terminal's body for a string's own characters."""
        if (values := literals(node)) is not None:
            return f"({' | '.join(quote(it) for it in values if isinstance(it, str))})"
        patterns = [_search(str(node["pattern"]))] if "pattern" in node else []
        if "format" in node:
            patterns.append(regex(FORMAT_PATTERNS[node["format"]]))
        if node.keys() & {"minLength", "maxLength"}:
            least, most = _bounds(node, "minLength", "maxLength")
            patterns.append(f"/(?s:.{{{least},{'' if most is None else most}}})/")
        return " & ".join(patterns) or ANY_TEXT

    def _json(self, node: Node) -> str:
        """A value in JSON, with only the definitions that it needs."""
        schema = {key: it for key, it in node.items() if key != "description"}
        texts, needed = [json.dumps(schema)], dict[str, Any]()
        if texts[0] not in self._as_json:
            definitions = self._view.root.get("$defs", {})
            for text in texts:  # The list grows meanwhile.
                for name in REFERENCE.findall(text):
                    if name not in needed and name in definitions:
                        needed[name] = definitions[name]
                        texts.append(json.dumps(needed[name]))
            whole = schema | {"$defs": needed, "x-guidance": SPACING}
            self._as_json[texts[0]] = self._rules.rule(json_rule(whole))
        return self._as_json[texts[0]]


def _search(pattern: str) -> str:
    """JSON Schema's patterns match anywhere in a string, unless they are anchored."""
    before, after = ("" if anchor in pattern else ANY_TEXT for anchor in "^$")
    return f"({before} {regex(pattern, ascii_words=True)} {after})"


def _bounds(node: Node, lower: str, upper: str) -> tuple[int, int | None]:
    least, most = node.get(lower, 0), node.get(upper)
    if not isinstance(least, int) or not isinstance(most, int | None):
        raise ValueError(f"{lower} and {upper} must be integers")
    return least, most
