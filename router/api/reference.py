"""The API's description, made from the routes: as OpenAPI, and as a page that loads nothing."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from html import escape
from inspect import getdoc
from typing import Any

from pydantic import AliasChoices
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue, models_json_schema
from pydantic_core.core_schema import ModelSchema

from warmfleet.router.api import examples
from warmfleet.router.api.http import Route
from warmfleet.router.api.meanings import meaning_of
from warmfleet.router.api.query import Options

BOUNDS = ("minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum", "maxItems", "maxLength")
STYLE = (
    ":root{color-scheme:light dark}"
    "body{font:16px/1.45 system-ui;max-width:62rem;margin:1rem auto;padding:0 1rem;"
    "overflow-wrap:anywhere}h2{margin-top:2.5rem}code{font:.9em ui-monospace,monospace}"
    "pre{padding:.7rem;background:#8882;white-space:pre-wrap}"
    "dt{padding-top:.4rem;border-top:1px solid #8884}dd{margin:0 0 .4rem 1rem}"
    "small{font-size:.85em;opacity:.75}"
)
INTRODUCTION = (
    "If the server has keys, send one as `Authorization: Bearer KEY` or `x-api-key: KEY`. "
    "Each `/v1` route also answers without `/v1`. In a body, null means absent, and unknown "
    "fields are ignored."
)
ERROR_FORM = "An `error` object whose `message` names the cause."


class _ExplainedSchema(GenerateJsonSchema):
    """Gives each field its meaning, and lists it under every name that it may be sent by."""

    def model_schema(self, schema: ModelSchema) -> JsonSchemaValue:
        described, model = super().model_schema(schema), schema["cls"]
        properties = {}
        for name, field in model.model_fields.items():
            alias = field.validation_alias or name
            first, *others = alias.choices if isinstance(alias, AliasChoices) else [alias]
            form = described["properties"][first]
            properties[first] = form | {"description": meaning_of(model, name)}
            for other in others:
                properties[other] = form | {"description": f"Another name for `{first}`."}
        return described | {"properties": properties}


def describe(routes: Sequence[Route]) -> dict[str, Any]:
    references, schemas = models_json_schema(
        [(route.body, "validation") for route in routes if route.body],
        ref_template="#/components/schemas/{model}",
        schema_generator=_ExplainedSchema,
    )
    paths: dict[str, Any] = {}
    for route in routes:
        name = route.path.strip("/").replace("/", "_").replace("{id}", "id")
        operation: dict[str, Any] = {
            "operationId": f"{name}_{route.method.lower()}" if route.path in paths else name,
            "description": getdoc(route.handler) or "",
            "security": [] if route.roles is None else [{"bearer": []}, {"header": []}],
            "x-roles": list(route.roles or ()),
            "parameters": _parameters(route.path),
            "responses": _responses(route),
        }
        if route.body:
            content = {"schema": references[route.body, "validation"]}
            if example := examples.EXAMPLES.get(route.path):
                content["example"] = example
            operation["requestBody"] = {"required": True, "content": {"application/json": content}}
        paths.setdefault(route.path, {})[route.method.lower()] = operation
    keys = {
        "bearer": {"type": "http", "scheme": "bearer"},
        "header": {"type": "apiKey", "in": "header", "name": "x-api-key"},
    }
    return {
        "openapi": "3.1.0",
        "info": {"title": "warmfleet", "version": "1", "description": INTRODUCTION},
        "paths": paths,
        "components": {"schemas": schemas["$defs"], "securitySchemes": keys},
    }


def _strings(meanings: Mapping[str, str]) -> dict[str, dict[str, Any]]:
    return {
        name: {"description": text, "schema": {"type": "string"}} for name, text in meanings.items()
    }


def _parameters(path: str) -> list[dict[str, Any]]:
    place, meanings = {"in": "query", "required": False}, examples.QUERIES.get(path, {})
    if path.endswith("{id}"):
        place, meanings = {"in": "path", "required": True}, {"id": "The `id` that was returned."}
    return [{"name": name, **place, **rest} for name, rest in _strings(meanings).items()]


def _responses(route: Route) -> dict[str, Any]:
    success: dict[str, Any] = {"description": examples.FORMS.get(route.path, "JSON.")}
    if fields := examples.REPLIES.get(f"{route.method} {route.path}"):
        properties = {name: {"description": text} for name, text in fields.items()}
        schema: dict[str, Any] = {"type": "object", "properties": properties}
        if route.path == "/usage":
            schema = {"type": "array", "items": schema}
        success["content"] = {"application/json": {"schema": schema}}
    if route.path in examples.FORMS and route.body and issubclass(route.body, Options):
        success["headers"] = _strings(examples.GENERATION_HEADERS)
    statuses = " ".join(f"{status}: {cause}" for status, cause in examples.ERRORS.items())
    failure = {"description": f"{ERROR_FORM} {statuses}"}
    return {"200": success, "default": failure | {"headers": _strings(examples.ERROR_HEADERS)}}


def as_page(description: dict[str, Any]) -> str:
    operations = {
        f"{method.upper()} {path}": operation
        for path, methods in description["paths"].items()
        for method, operation in methods.items()
    }
    links = (f'<li><a href="#{it["operationId"]}">{escape(k)}</a>' for k, it in operations.items())
    headers = examples.GENERATION_HEADERS | examples.ERROR_HEADERS
    parts = [
        '<!doctype html><html lang="en"><meta charset="utf-8"><title>warmfleet API</title>',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<style>{STYLE}</style><h1>warmfleet API</h1>",
        '<p>Also as <a href="openapi.json">OpenAPI</a>.',
        f" {_prose(INTRODUCTION)}</p><ul>{''.join(links)}",
        '<li><a href="#errors">Errors</a> and <a href="#headers">headers</a></ul>',
        *(_section(title, operation) for title, operation in operations.items()),
        f'<h2 id="errors">Errors</h2><p>{_prose(ERROR_FORM)}</p>{_terms(examples.ERRORS.items())}',
        f'<h2 id="headers">Headers of a generated reply</h2>{_terms(headers.items())}',
        "<h2>Bodies, and the objects in them</h2>",
    ]
    for name, schema in description["components"]["schemas"].items():
        parts.append(f'<h3 id="{escape(name)}">{escape(name)}</h3>')
        parts.append(f"<p>{_prose(schema.get('description', ''))}</p>{_fields(schema)}")
    return "".join(parts) + "</html>"


def _section(title: str, operation: dict[str, Any]) -> str:
    roles = " or ".join(f"`{role}`" for role in operation["x-roles"])
    key = f"Takes a key with the role {roles}." if roles else "Takes no key."
    parts = [
        f'<h2 id="{operation["operationId"]}">{escape(title)}</h2>',
        f"<p>{_prose(operation['description'])} {_prose(key)}</p>",
        _terms((it["name"], it["description"]) for it in operation["parameters"]),
    ]
    if body := operation.get("requestBody", {}).get("content", {}).get("application/json"):
        if "example" in body:
            command = f'curl $URL{title.split()[1]} -H "Authorization: Bearer $KEY" \\\n  -d '
            parts.append(f"<pre>{escape(command)}'{escape(json.dumps(body['example']))}'</pre>")
        parts.append(f"<p><b>Body:</b> the fields of {_type(body['schema'])}.</p>")
    reply = operation["responses"]["200"]
    parts.append(f"<p><b>Reply:</b> {_prose(reply['description'])}</p>")
    if content := reply.get("content"):
        schema = content["application/json"]["schema"]
        fields = schema.get("items", schema)["properties"]
        parts.append(_terms((name, field["description"]) for name, field in fields.items()))
    return "".join(parts)


def _prose(text: str) -> str:
    return re.sub(r"`([^`]*)`", r"<code>\1</code>", escape(text))


def _term(name: str, meaning: str, note: str = "") -> str:
    return f"<dt><code><b>{escape(name)}</b></code> <small>{note}</small><dd>{_prose(meaning)}"


def _terms(meanings: Iterable[tuple[str, str]]) -> str:
    return f"<dl>{''.join(_term(*pair) for pair in meanings)}</dl>"


def _fields(schema: dict[str, Any]) -> str:
    """Those that are required come first."""
    required, terms = schema.get("required", ()), []
    for name, field in sorted(schema["properties"].items(), key=lambda it: it[0] not in required):
        note = _type(field) + ("; required" if name in required else "")
        if field.get("default") is not None:
            note += f"; default {escape(json.dumps(field['default']))}"
        terms.append(_term(name, field["description"], note))
    return f"<dl>{''.join(terms)}</dl>"


def _type(schema: dict[str, Any]) -> str:
    if "$ref" in schema:
        name = escape(schema["$ref"].rpartition("/")[2])
        return f'<a href="#{name}">{name}</a>'
    if members := schema.get("anyOf") or schema.get("oneOf"):
        return " or ".join(_type(member) for member in members if member.get("type") != "null")
    if values := [schema["const"]] if "const" in schema else schema.get("enum"):
        return escape(" | ".join(map(json.dumps, values)))
    name = f"[{_type(schema['items'])}]" if "items" in schema else schema.get("type", "any")
    bounds = ", ".join(f"{bound} {schema[bound]}" for bound in BOUNDS if bound in schema)
    return f"{name} ({bounds})" if bounds else name
