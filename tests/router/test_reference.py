"""/docs and /openapi.json say what the routes really take and return."""

from html import unescape

import pytest
from pydantic import BaseModel

from warmfleet.router.api import examples
from warmfleet.router.api.app import ROUTES
from warmfleet.router.api.dialects.responses import ECHOED
from warmfleet.router.api.meanings import MEANINGS
from warmfleet.router.counting.stats import Stats


def descendants(model):
    return [model, *(each for child in model.__subclasses__() for each in descendants(child))]


def test_every_field_has_a_meaning_under_each_of_its_names(http):
    schemas = http.get("/openapi.json").json()["components"]["schemas"]
    fields = {(m, name): it for m in schemas for name, it in schemas[m]["properties"].items()}
    assert [name for name, field in fields.items() if not field.get("description")] == []
    assert {("ChatBody", "max_tokens"), ("ChatBody", "max_completion_tokens")} <= fields.keys()
    assert "tenant's own" in fields["ChatBody", "priority"]["description"]


def test_no_meaning_is_left_over():
    ours = [model for model in descendants(BaseModel) if ".router.api." in model.__module__]
    fields = {(model.__name__, name) for model in ours for name in model.model_fields}
    assert {(model, name) for model in MEANINGS for name in MEANINGS[model]} - fields == set()


def test_every_route_has_its_example_and_its_reply():
    routes = {f"{route.method} {route.path}" for route in ROUTES}
    assert examples.REPLIES.keys() == routes - {"GET /metrics"}
    assert examples.EXAMPLES.keys() == {route.path for route in ROUTES if route.body}
    assert examples.REPLIES["GET /stats"].keys() == Stats.__annotations__.keys()


@pytest.mark.parametrize(
    "route", [it for it in examples.REPLIES if not it.endswith(("{id}", "/stats", "/usage"))]
)
def test_each_example_gets_the_reply_that_is_described(http, route):
    method, path = route.split()
    reply = http.request(method, path, json=examples.EXAMPLES.get(path)).raise_for_status()
    unasked = ECHOED - reply.json().keys()
    assert reply.json().keys() == examples.REPLIES[route].keys() - unasked


def test_the_page_has_examples_keys_limits_and_defaults_as_json(http):
    page = unescape(http.get("/docs").text)
    for words in ["curl $URL/v1/messages", "x-api-key", "x-ratelimit-reset-tokens", "Retry-After"]:
        assert words in page
    assert "default false" in page and "default False" not in page
