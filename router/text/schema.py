"""Bounds a client's JSON Schema and fits it for decoding.

Fitting narrows a schema wherever that makes it enforceable, since any instance of the narrower
schema will do. It widens one only by leaving out a keyword, and reports each of those.
"""

import json
import re
from collections import Counter
from typing import Any

from warmfleet.router.text.schema_view import (
    Node,
    SchemaView,
    listed,
    literals,
    mapped,
    own_types,
)

MAX_DEPTH = 64  # Of objects and arrays in the schema's own JSON.
MAX_VALUES = 20_000
MAX_VISITS = 4 * MAX_VALUES  # References let a small schema stand for a huge one.

# The spacing of a template's `tojson`, so that a call is rendered back as it was generated. It
# also leaves a weak model no way to spend its tokens on whitespace.
SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}

ENFORCED_FORMATS = (
    *("date", "date-time", "duration", "email", "hostname"),
    *("ipv4", "ipv6", "time", "uri", "uuid"),
)
SCHEMA_MAPS = ("properties", "patternProperties")
SUBSCHEMAS = (
    *("items", "prefixItems", "additionalItems", "additionalProperties", "propertyNames"),
    *("anyOf", "oneOf", "allOf"),
)
COMBINERS = {"$ref", "anyOf", "oneOf", "allOf"}
OBJECT_KEYWORDS = {"properties", "patternProperties", "required", "minProperties"}
UNENFORCEABLE = {
    *("uniqueItems", "contains", "minContains", "maxContains", "not", "if", "then", "else"),
    *("dependencies", "dependentRequired", "dependentSchemas", "unevaluatedItems"),
    *("unevaluatedProperties", "$dynamicRef", "$recursiveRef"),
}
# llguidance enforces these in most schemas, and only compiling tells whether it can in this one.
FRAGILE = {"pattern", "minProperties", "maxProperties", "multipleOf", "minLength", "maxLength"}
NOT_REGULAR = re.compile(r"(?<!\\)(\\\\)*(\(\?<?[=!]|\\[1-9bBk])")  # Look-around, back-references
NAMING = {"$defs", "definitions", "$id", "$anchor", "$schema", "x-guidance"}


def check_size(value: object, max_values: int = MAX_VALUES) -> None:
    level, num_values = [value], 0
    for _ in range(MAX_DEPTH + 1):
        containers = [item for item in level if isinstance(item, dict | list)]
        num_values += sum(map(len, containers))
        if num_values > max_values:
            raise ValueError(f"it has more than {max_values} values")
        if not containers:
            return
        level = [
            v for item in containers for v in (item.values() if isinstance(item, dict) else item)
        ]
    raise ValueError(f"it is nested more than {MAX_DEPTH} levels deep")


def fit_schema(schema: Node, unenforced: set[str] | None = None, loose: bool = False) -> Node:
    """A schema for llguidance, in which every start of an instance can be finished.

    Its instances are valid under the client's, but for the keywords that are added to
    `unenforced`. With `loose`, those include the fragile ones. Every `$ref` names one of `$defs`.
    """
    fitter = _Fitter(schema, loose)
    for step in (fitter.spell_out_keys, fitter.separate_one_of, fitter.open_intersection):
        for node in list(fitter.nodes):
            step(node)
    for node in fitter.nodes:
        if id(node) not in fitter.open and _lists_its_members(node):
            node.setdefault("additionalProperties", False)
    fitter.prune_endless()
    if unenforced is not None:
        unenforced |= fitter.unenforced
    return {**fitter.view.root, "x-guidance": SPACING}


def intersects(node: Node) -> bool:
    """Whether a value must satisfy several schemas at once."""
    combiners = node.keys() & COMBINERS
    several = len(combiners) > 1 or len(listed(node.get("allOf"))) > 1
    return several or bool(combiners and node.keys() & OBJECT_KEYWORDS)


class _Fitter:
    """Copies a schema, less what cannot be enforced, and then rewrites the copy in steps."""

    def __init__(self, schema: Node, loose: bool) -> None:
        self.nodes: list[Node] = []
        self.unenforced: set[str] = set()
        self.open: set[int] = set()  # The ids of nodes that must accept unlisted members.
        self._left_out = UNENFORCEABLE | FRAGILE if loose else UNENFORCEABLE
        self._original = SchemaView(schema)
        self._referred: list[Any] = []
        self._numbers: dict[int, int] = {}
        self._num_visits = 0
        root = mapped(self._copy(schema)) if schema.get("not") != {} else {"enum": []}
        # The list grows while it is copied.
        definitions = {str(number): self._copy(it) for number, it in enumerate(self._referred)}
        root.update({"$defs": definitions} if definitions else {})
        self.view = SchemaView(root)

    def _copy(self, schema: Any) -> Any:
        if isinstance(schema, list):
            return [self._copy(item) for item in schema]
        if not isinstance(schema, dict):
            return schema
        if schema.get("not") in ({}, True):  # zod's `never`
            return False
        dropped = self._unenforceable(schema)
        self.unenforced |= dropped
        skipped = NAMING | UNENFORCEABLE | dropped
        node = {key: value for key, value in schema.items() if key not in skipped}
        self.nodes.append(node)
        if node.get("format") not in ENFORCED_FORMATS:  # The others are mere annotations.
            node.pop("format", None)
        if "$ref" in node:
            node["$ref"] = self._renumber(node["$ref"])
        sound = [it for it in listed(node.get("anyOf")) if not self._unenforceable(mapped(it))]
        if any(own_types(mapped(branch)) != {"null"} for branch in sound):
            node["anyOf"] = sound  # So pydantic's Decimal is a number, and never a string.
        for key, value in node.items():
            if key in SUBSCHEMAS:
                node[key] = self._copy(value)
            elif key in SCHEMA_MAPS and isinstance(value, dict):
                node[key] = {name: self._copy(item) for name, item in value.items()}
        return node

    def _unenforceable(self, schema: Node) -> set[str]:
        found = schema.keys() & self._left_out
        if schema.get("uniqueItems") is False:
            found.remove("uniqueItems")
        return found | {"pattern"} if NOT_REGULAR.search(str(schema.get("pattern"))) else found

    def _renumber(self, reference: Any) -> str:
        if (target := self._original.target(reference)) is None:
            raise ValueError(f"the reference {str(reference)[:100]!r} is missing")
        if id(target) not in self._numbers:
            self._numbers[id(target)] = len(self._referred)
            self._referred.append(target)
        return f"#/$defs/{self._numbers[id(target)]}"

    def _in_place(self, schema: Any) -> list[Node]:
        nodes = list(self.view.in_place(schema))
        self._spend(sum(1 + len(mapped(it.get("properties"))) for it in nodes))
        return nodes

    def _spend(self, num_visits: int) -> None:
        self._num_visits += num_visits
        if self._num_visits > MAX_VISITS:
            raise ValueError("it is too complex: it refers to its own parts too often")

    def _ends(self, schema: Any) -> list[Node]:
        return [node for node in self._in_place(schema) if not self.view.parts(node)]

    def spell_out_keys(self, node: Node) -> None:
        """Say `propertyNames`, which typed dictionaries have, with keywords that are enforced."""
        rules = self._ends(node.pop("propertyNames", True))
        bounds = {key for rule in rules for key in rule} & {"enum", "const", "format", *FRAGILE}
        if not bounds:
            return
        value, members = node.get("additionalProperties", True), mapped(node.get("properties"))
        if "patternProperties" not in node and all(literals(rule) is not None for rule in rules):
            names = [str(name) for rule in rules for name in literals(rule) or ()]
            self._spend(len(names) * len(str(value)) // 64)
            node["properties"] = {name: members.get(name, value) for name in names}
        elif bounds == {"pattern"} and len(rules) == 1 and not node.keys() & set(SCHEMA_MAPS):
            node["patternProperties"] = {str(rules[0]["pattern"]): value}
        else:
            self.unenforced.add("propertyNames")
            return
        node["additionalProperties"] = False

    def separate_one_of(self, node: Node) -> None:
        """`oneOf` is `anyOf` where no value fits two branches. A tag ensures that, if required."""
        if not isinstance(node.get("oneOf"), list):
            return
        branches = node.pop("oneOf")
        ends = [self._ends(branch) for branch in branches]
        objects = [[it for it in nodes if "object" in own_types(it)] for nodes in ends]
        objects = [nodes for nodes in objects if nodes]
        if not self._are_disjoint(ends, "object") or not self._require_tag(objects):
            self.unenforced.add("oneOf")
        if "anyOf" in node:
            self.nodes.append({"anyOf": branches})
            node["allOf"] = [*listed(node.get("allOf")), self.nodes[-1]]
        else:
            node["anyOf"] = branches

    def _require_tag(self, branches: list[list[Node]]) -> bool:
        """Find a member that tells these branches apart, and require it."""
        if len(branches) < 2:
            return True
        for tag in mapped(branches[0][0].get("properties")):
            tags = [[mapped(it.get("properties")).get(tag, True) for it in b] for b in branches]
            if self._are_disjoint([self._ends({"anyOf": schemas}) for schemas in tags]):
                for node in (node for nodes in branches for node in nodes):
                    if tag not in (required := listed(node.get("required"))):
                        node["required"] = [tag, *required]
                return True
        return False

    def _are_disjoint(self, branches: list[list[Node]], ignored_type: str = "") -> bool:
        """Whether no two branches share a type, unless both list their values and share none."""
        claims: Counter[tuple[str, str | None]] = Counter()  # None is every value of the type.
        for nodes in branches:
            own = set()
            for node in nodes:
                values = literals(node)
                self._spend(len(values or ()))
                for part in [node] if values is None else [{"const": it} for it in values]:
                    value = None if values is None else json.dumps(part["const"])
                    own |= {(it.replace("integer", "number"), value) for it in own_types(part)}
            claims.update(it for it in own if it[1] is None or (it[0], None) not in own)
        return all(
            count == 1 and (value is None or (kind, None) not in claims)
            for (kind, value), count in claims.items()
            if kind != ignored_type
        )

    def open_intersection(self, node: Node) -> None:
        """Close an intersection as a whole, since one part may need what another does not list."""
        if id(node) in self.open or not intersects(node):
            return
        parts = self._leave_open([node])
        names = dict.fromkeys(name for it in parts for name in mapped(it.get("properties")))
        whole = {key: True for it in parts for key in it if key not in COMBINERS}
        required = [name for it in parts for name in listed(it.get("required"))]
        if _lists_its_members(whole | {"properties": names, "required": required}) and not (
            whole.keys() & {"additionalProperties", "patternProperties"}
        ):
            node["properties"] = dict.fromkeys(names, True) | mapped(node.get("properties"))
            node["additionalProperties"] = False

    def _leave_open(self, schemas: list[Any], depth: int = 0) -> list[Node]:
        """Mark schemas that apply to one value, and then those of each member that they share."""
        if depth > MAX_DEPTH:
            return []
        parts = self._in_place({"allOf": schemas})[1:]
        is_new = any(id(part) not in self.open for part in parts)
        self.open.update(map(id, parts))
        shared: dict[str | None, list[Any]] = {}
        for part in parts if is_new else ():
            for name, member in (
                *mapped(part.get("properties")).items(),
                (None, part.get("items")),
            ):
                shared.setdefault(name, []).extend([member] if isinstance(member, dict) else ())
        for members in shared.values():
            if len(members) > 1:
                self._leave_open(members, depth + 1)
        return parts

    def prune_endless(self) -> None:
        """Cut the ways into a schema that only an endless value satisfies."""
        if "$defs" not in self.view.root:
            return
        endless = set(map(id, self.nodes))

        def ends(schema: Any) -> bool:
            return id(schema) not in endless

        before = None
        while len(endless) != before:
            self._spend(before := len(endless))
            for node in reversed(self.nodes):  # Parts mostly come after their wholes.
                if not ends(node) and self._ends_if(node, ends):
                    endless.remove(id(node))
        if not ends(self.view.root):
            raise ValueError("no text can match it, since it requires itself")
        for node in filter(ends, self.nodes):
            for key in node.keys() & {"items", "additionalProperties"}:
                node[key] = ends(node[key]) and node[key]
            for key in node.keys() & set(SCHEMA_MAPS):
                node[key] = {name: ends(it) and it for name, it in mapped(node[key]).items()}
            if "anyOf" in node:
                node["anyOf"] = list(filter(ends, listed(node["anyOf"])))

    def _ends_if(self, node: Node, ends: Any) -> bool:
        """Whether a node has a finite instance, given which of its subschemas have one."""
        members, types = mapped(node.get("properties")), own_types(node)
        needs = {
            "object": [members.get(str(name)) for name in listed(node.get("required"))],
            "array": [node.get("items")] if node.get("minItems") else [],
        }
        needs["array"] += [*listed(node.get("prefixItems")), *listed(node.get("items"))]
        if "type" not in node:  # llguidance would offer the endless object beside other types.
            types = frozenset(kind for kind in needs if needs[kind]) or types
        referred = [self.view.target(node["$ref"])] if "$ref" in node else []
        return (
            all(map(ends, [*referred, *listed(node.get("allOf"))]))
            and any(map(ends, listed(node.get("anyOf")) or [True]))
            and any(all(map(ends, needs.get(kind, ()))) for kind in types or ["null"])
        )


def _lists_its_members(node: Node) -> bool:
    """Such an object gets no other members, since a model that may add some often never stops."""
    properties, required = node.get("properties"), node.get("required", [])
    if not isinstance(properties, dict) or not isinstance(required, list):
        return False
    known = all(isinstance(name, str) and name in properties for name in required)
    return bool(properties) and known and not node.keys() & {"minProperties", "const", "enum"}
