"""Bounds a client's JSON Schema and fits it for decoding."""

from typing import Any

MAX_DEPTH = 64  # Of objects and arrays in the schema's own JSON.
MAX_VALUES = 20_000

# The spacing of a template's `tojson`, so that a call is rendered back as it was generated. It
# also leaves a weak model no way to spend its tokens on whitespace.
SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}

ENFORCED_FORMATS = (
    *("date", "date-time", "duration", "email", "hostname"),
    *("ipv4", "ipv6", "time", "uri", "uuid"),
)
SCHEMA_MAPS = ("properties", "patternProperties", "$defs", "definitions")
SUBSCHEMAS = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf")
COMBINERS = {"$ref", "anyOf", "oneOf", "allOf"}
OBJECT_KEYWORDS = {"properties", "patternProperties", "required", "minProperties"}


def check_size(value: object) -> None:
    level, num_values = [value], 0
    for _ in range(MAX_DEPTH + 1):
        containers = [item for item in level if isinstance(item, dict | list)]
        num_values += sum(map(len, containers))
        if num_values > MAX_VALUES:
            raise ValueError(f"it has more than {MAX_VALUES} values")
        if not containers:
            return
        level = [
            v for item in containers for v in (item.values() if isinstance(item, dict) else item)
        ]
    raise ValueError(f"it is nested more than {MAX_DEPTH} levels deep")


def fit_schema(schema: dict[str, Any]) -> dict[str, Any]:
    """A schema for llguidance, all of whose instances are valid under the client's.

    An object that lists its properties gets no others unless it asks for them, since a model that
    may add members often never stops. Where schemas are intersected, one part may need a member
    that another does not list, and `oneOf` depends on what its other parts accept. Such schemas
    stay as they are.
    """
    nodes: list[dict[str, Any]] = []
    fitted = _copy(schema, nodes)
    if not any(map(_intersects, nodes)):
        for node in filter(_lists_its_members, nodes):
            node.setdefault("additionalProperties", False)
    return {**fitted, "x-guidance": SPACING}


def _copy(schema: Any, nodes: list[dict[str, Any]]) -> Any:
    """Copy a schema without the formats that are mere annotations, and list its subschemas."""
    if isinstance(schema, list):
        return [_copy(item, nodes) for item in schema]
    if not isinstance(schema, dict):
        return schema
    node = dict(schema)
    nodes.append(node)
    if node.get("format") not in ENFORCED_FORMATS:
        node.pop("format", None)
    for key, value in node.items():
        if key in SUBSCHEMAS:
            node[key] = _copy(value, nodes)
        elif key in SCHEMA_MAPS and isinstance(value, dict):
            node[key] = {name: _copy(item, nodes) for name, item in value.items()}
    return node


def _intersects(node: dict[str, Any]) -> bool:
    combiners = node.keys() & COMBINERS
    parts = node.get("allOf")
    several = "oneOf" in node or len(combiners) > 1 or (isinstance(parts, list) and len(parts) > 1)
    return several or bool(combiners and node.keys() & OBJECT_KEYWORDS)


def _lists_its_members(node: dict[str, Any]) -> bool:
    properties, required = node.get("properties"), node.get("required", [])
    if not isinstance(properties, dict) or not isinstance(required, list):
        return False
    listed = all(isinstance(name, str) and name in properties for name in required)
    return bool(properties) and listed and not node.keys() & {"minProperties", "const", "enum"}
