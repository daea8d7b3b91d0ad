"""The API's description, made from the routes: as OpenAPI, and as a page that loads nothing."""

from collections.abc import Sequence
from html import escape
from inspect import getdoc
from typing import Any

from pydantic.json_schema import models_json_schema

from warmfleet.router.api.http import Route

BOUNDS = ("minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum", "maxItems", "maxLength")
STYLE = (
    "body{font:15px system-ui;max-width:62rem;margin:2rem auto;padding:0 1rem}"
    ":root{color-scheme:light dark}table{border-collapse:collapse;width:100%}"
    "td,th{text-align:left;vertical-align:top;padding:.25rem .6rem;border-top:1px solid #8884}"
)


def describe(routes: Sequence[Route]) -> dict[str, Any]:
    references, schemas = models_json_schema(
        [(route.body, "validation") for route in routes if route.body],
        ref_template="#/components/schemas/{model}",
    )
    paths: dict[str, Any] = {}
    for route in routes:
        name = route.path.strip("/").replace("/", "_").replace("{id}", "id")
        operation: dict[str, Any] = {
            "operationId": f"{name}_{route.method.lower()}" if route.path in paths else name,
            "description": getdoc(route.handler) or "",
            "security": [] if route.roles is None else [{"bearer": []}, {"header": []}],
            "responses": {
                "200": {"description": "JSON, or server-sent events where `stream` is set."},
                "default": {"description": "An `error` object whose `message` names the cause."},
            },
        }
        if route.body:
            content = {"application/json": {"schema": references[route.body, "validation"]}}
            operation["requestBody"] = {"required": True, "content": content}
        if route.path.endswith("{id}"):
            place = {"name": "id", "in": "path", "required": True}
            operation["parameters"] = [place | {"schema": {"type": "string"}}]
        paths.setdefault(route.path, {})[route.method.lower()] = operation
    keys = {
        "bearer": {"type": "http", "scheme": "bearer"},
        "header": {"type": "apiKey", "in": "header", "name": "x-api-key"},
    }
    return {
        "openapi": "3.1.0",
        "info": {"title": "warmfleet", "version": "1"},
        "paths": paths,
        "components": {"schemas": schemas["$defs"], "securitySchemes": keys},
    }


def as_page(description: dict[str, Any]) -> str:
    parts = ['<h1>warmfleet API</h1><p>Also as <a href="openapi.json">OpenAPI</a>.</p>']
    for path, operations in description["paths"].items():
        for method, operation in operations.items():
            parts.append(f"<h2>{method.upper()} {escape(path)}</h2>")
            parts.append(f"<p>{escape(operation['description'])}</p>")
            if body := operation.get("requestBody"):
                parts.append(f"<p>Body: {_type(body['content']['application/json']['schema'])}</p>")
    for name, schema in description["components"]["schemas"].items():
        parts.append(f'<h3 id="{escape(name)}">{escape(name)}</h3>{_table(schema)}')
    head = f'<meta charset="utf-8"><title>warmfleet API</title><style>{STYLE}</style>'
    return f'<!doctype html><html lang="en">{head}{"".join(parts)}</html>'


def _table(schema: dict[str, Any]) -> str:
    rows = ["<tr><th>field<th>type<th>default<th>meaning"]
    for name, field in schema.get("properties", {}).items():
        default = "required" if name in schema.get("required", ()) else field.get("default")
        default = "" if default is None else str(default)
        cells = [escape(name), _type(field), escape(default), escape(field.get("description", ""))]
        rows.append("<tr><td>" + "<td>".join(cells))
    return f"<table>{''.join(rows)}</table>"


def _type(schema: dict[str, Any]) -> str:
    if "$ref" in schema:
        name = escape(schema["$ref"].rpartition("/")[2])
        return f'<a href="#{name}">{name}</a>'
    if members := schema.get("anyOf") or schema.get("oneOf"):
        return " or ".join(_type(member) for member in members if member.get("type") != "null")
    if "enum" in schema:
        return escape(" | ".join(map(str, schema["enum"])))
    name = f"[{_type(schema['items'])}]" if "items" in schema else schema.get("type", "any")
    bounds = ", ".join(f"{bound} {schema[bound]}" for bound in BOUNDS if bound in schema)
    return f"{name} ({bounds})" if bounds else name
