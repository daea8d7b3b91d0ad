"""The request in docs/tour.md gets the reply that the page shows."""

import json
import re
from pathlib import Path

from tests.conftest import MODEL

TOUR = Path(__file__).parents[2] / "docs" / "tour.md"


def test_the_tours_request_gets_the_reply_that_it_shows(server):
    request, shown = re.findall(r"```json\n(.*?)```", TOUR.read_text(), re.S)
    for text in request.replace("Spain", "France"), request:
        reply = server.post("/v1/chat/completions", model=MODEL, **json.loads(text)).json()
    usage, details = reply["usage"], reply["usage"]["prompt_tokens_details"]
    assert json.loads(shown) == {
        "content": reply["choices"][0]["message"]["content"],
        "prompt_tokens": usage["prompt_tokens"],
        "completion_tokens": usage["completion_tokens"],
        "cached_tokens": details["cached_tokens"],
        "sources": {name: count for name, count in details["sources"].items() if count},
    }


def test_each_function_that_the_tour_names_is_in_its_file():
    stops = re.findall(r"^\[`[^`]+`\]\((.+?)\): (.+)$", TOUR.read_text(), re.M)
    assert len(stops) == 8
    for path, names in stops:
        defined = re.findall(r"(?:def|class) (\w+)", (TOUR.parent / path).read_text())
        assert set(re.findall(r"`(\w+)`", names)) <= set(defined)
