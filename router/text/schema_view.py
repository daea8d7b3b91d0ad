"""Reads a client's JSON Schema through its references and unions. Any part may be malformed."""

from collections.abc import Iterator
from functools import cached_property
from itertools import islice
from typing import Any
from urllib.parse import unquote

Node = dict[str, Any]

MAX_PARTS = 256  # How many branches are looked at while a reply is being parsed.
ALL_TYPES = frozenset({"string", "integer", "number", "boolean", "null", "array", "object"})
PYTHON_TYPES: dict[type, str] = {
    **{str: "string", int: "integer", float: "number", bool: "boolean"},
    **{type(None): "null", list: "array", dict: "object"},
}


def listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def mapped(value: Any) -> Node:
    return value if isinstance(value, dict) else {}


def literals(node: Node) -> list[Any] | None:
    """The only values that a schema allows, if it lists them."""
    return [node["const"]] if "const" in node else listed(node["enum"]) if "enum" in node else None


def own_types(node: Node) -> frozenset[str]:
    """The types that a schema allows, leaving aside its references and unions."""
    if (values := literals(node)) is not None:
        return frozenset(PYTHON_TYPES[type(value)] for value in values)
    names = [node["type"]] if isinstance(node.get("type"), str) else listed(node.get("type"))
    known = ALL_TYPES.intersection(map(str, names))
    return known | {"null"} if known and node.get("nullable") is True else known or ALL_TYPES


class SchemaView:
    def __init__(self, root: Node) -> None:
        self.root = root

    def target(self, reference: Any) -> Any:
        """What a `$ref` names, or None."""
        if not isinstance(reference, str):
            return None
        if reference != "#" and not reference.startswith("#/"):
            return self._named.get(reference.removeprefix("#"))
        node: Any = self.root
        for step in unquote(reference).split("/")[1:]:
            step = step.replace("~1", "/").replace("~0", "~")
            if isinstance(node, list):
                node = node[int(step)] if step.isdecimal() and int(step) < len(node) else None
            else:
                node = mapped(node).get(step)
        return node

    @cached_property
    def _named(self) -> Node:
        definitions = mapped(self.root.get("$defs")) | mapped(self.root.get("definitions"))
        nodes = map(mapped, (self.root, *definitions.values()))
        return {str(it.get("$anchor", it.get("$id"))).removeprefix("#"): it for it in nodes}

    def parts(self, node: Node) -> list[Any]:
        """The schemas that `node` applies to the same value."""
        unions = [*listed(node.get("anyOf")), *listed(node.get("oneOf"))]
        referred = [self.target(node["$ref"])] if "$ref" in node else []
        return [*referred, *unions, *listed(node.get("allOf"))]

    def in_place(self, schema: Any) -> Iterator[Node]:
        """A schema, its parts, their parts and so on, each once."""
        stack, seen = [schema], set()
        while stack:
            node = {} if (node := stack.pop()) is True else node
            if isinstance(node, dict) and (not node or id(node) not in seen):
                seen.add(id(node))
                yield node
                stack += reversed(self.parts(node))

    def types(self, schema: Any) -> frozenset[str]:
        """The types that a value may have."""
        nodes = islice(self.in_place(schema), MAX_PARTS)
        ends = [own_types(node) for node in nodes if not self.parts(node)]
        return own_types(mapped(schema)) & (frozenset().union(*ends) or ALL_TYPES)

    def properties(self, schema: Any) -> Node:
        """The members that a schema lists, in any of its parts."""
        nodes = islice(self.in_place(schema), MAX_PARTS)
        return {name: it for node in nodes for name, it in mapped(node.get("properties")).items()}
