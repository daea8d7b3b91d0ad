"""Requests in the shapes that coding agents and frameworks send, and the replies that they need."""

import httpx
import pydantic
import pytest
from openai.types.chat import ChatCompletion
from openai.types.responses import ResponseStreamEvent

from tests.router.scripted import Scripted, serve
from tests.router.test_dialects import prompt, read_events
from tests.router.tool_models import SPECS, WEATHER, load_variant, write_calls
from warmfleet.router.api import answering
from warmfleet.router.backend import Refusal

HELLO = [{"role": "user", "content": "Hello"}]
ROUTES = {
    "/v1/chat/completions": {"messages": HELLO, "tools": SPECS},
    "/v1/responses": {"input": HELLO, "tools": [{"type": "function", **WEATHER}]},
    "/v1/messages": {"messages": HELLO, "tools": [{"name": "get_weather"}]},
}
CALL = write_calls("hermes", ("get_weather", {"city": "Oslo"}))
PICTURE = {"type": "image", "source": {"type": "base64", "data": "AA=="}}


@pytest.fixture(scope="module")
def served(model_folder):
    model = load_variant(model_folder, "thinking")
    backend = Scripted(model)
    with serve(backend, model) as url, httpx.Client(base_url=url) as http:
        yield backend, http


@pytest.fixture
def backend(served):
    served[0].reset()
    return served[0]


@pytest.fixture
def post(served, backend):
    def post(route, **body):
        reply = served[1].post(route, json=body)
        assert reply.status_code == 200, reply.text
        return reply

    return post


def test_codex_s_tools_are_called_and_come_back_in_their_own_form(backend, post):
    grammar = {"type": "grammar", "syntax": "lark", "definition": "start: PATCH"}
    body = {
        "input": [
            {"type": "message", "id": "msg_1", "role": "developer", "content": "Work."},
            *HELLO,
        ],
        "tools": [
            {
                "type": "namespace",
                "name": "sky",
                "description": "Skies.",
                "tools": [{"type": "function", **WEATHER}],
            },
            {"type": "custom", "name": "patch", "format": grammar},
            {"type": "tool_search", "execution": "client", "parameters": {"type": "object"}},
            {"type": "web_search", "external_web_access": False},
        ],
        "include": ["reasoning.encrypted_content"],
        "reasoning": {"summary": "auto"},
        "text": {"verbosity": "low"},
        "client_metadata": {"turn_id": "1"},
        "store": False,
        "stream": True,
    }
    calls = [("sky__get_weather", {"city": "A"}), ("patch", {"input": "+a\n"})]
    said = "<think>\nHm.\n</think>\n\n" + write_calls("hermes", *calls, ("tool_search", {"q": "x"}))
    backend.say(said)
    reply = post("/v1/responses", **body)
    assert reply.headers["x-warmfleet-ignored"] == "tools.web_search"
    assert all(word in prompt(backend) for word in ("Skies.", "start: PATCH", "tool_search"))
    events = read_events(reply)
    pydantic.TypeAdapter(list[ResponseStreamEvent]).validate_python(events)
    thought, weather, patch, search = events[-1]["response"]["output"]
    assert (weather["namespace"], weather["name"]) == ("sky", "get_weather")
    assert (patch["type"], patch["input"]) == ("custom_tool_call", "+a\n")
    assert (search["type"], search["arguments"]) == ("tool_search_call", {"q": "x"})

    first, found = prompt(backend), {"type": "function", "name": "late", "description": "Found."}
    body["input"] += [
        {"type": "reasoning", "summary": [], "encrypted_content": thought["encrypted_content"]},
        *(weather, patch, search),
        {"type": "web_search_call", "id": "ws_1"},
        {
            "type": "function_call_output",
            "call_id": weather["call_id"],
            "output": [{"type": "input_image"}],
        },
        {"type": "custom_tool_call_output", "call_id": patch["call_id"], "output": "Patched."},
        {"type": "tool_search_output", "call_id": search["call_id"], "tools": [found]},
    ]
    reply = post("/v1/responses", **body, tool_choice={"type": "function", "name": "late"})
    assert prompt(backend).startswith(first + said) and "late" in backend.jobs[-1].sampling.grammar
    assert all(word in prompt(backend) for word in ("input_image left out", "Patched.", "Found."))
    ignored = "input.web_search_call, input_image, tools.web_search"
    assert reply.headers["x-warmfleet-ignored"] == ignored


def test_a_call_may_leave_out_a_namespace_that_is_not_in_doubt(backend, post):
    backend.say(CALL)
    tools = [{"type": "namespace", "name": "sky", "tools": [{"type": "function", **WEATHER}]}]
    (call,) = post("/v1/responses", input="Hi", tools=tools).json()["output"]
    assert (call["namespace"], call["name"]) == ("sky", "get_weather")


def test_a_custom_tool_works_in_a_chat_completion(backend, post):
    backend.say(said := write_calls("hermes", ("patch", {"input": "+a"})))
    tools = [{"type": "custom", "custom": {"name": "patch"}}, {"type": "web_search"}]
    reply = post("/v1/chat/completions", messages=HELLO, tools=tools).json()
    (call,) = ChatCompletion.model_validate(reply).choices[0].message.tool_calls
    assert (call.type, call.custom.input) == ("custom", "+a")
    post("/v1/chat/completions", messages=[*HELLO, reply["choices"][0]["message"]], tools=tools)
    assert said in prompt(backend)


def test_claude_code_finds_a_deferred_tool_without_losing_its_prefix(backend, post):
    note = {"type": "text", "text": "In /work.", "cache_control": {"type": "ephemeral"}}
    body = {
        "system": [{"type": "text", "text": "x-anthropic-billing-header: v=1;"}, note],
        "messages": [*HELLO, {"role": "system", "content": [note]}],
        "tools": [{"name": "Search"}, {"type": "web_search_20250305", "name": "web_search"}],
        "max_tokens": 32000,
        "thinking": {"type": "adaptive", "display": "omitted"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015"}]},
        "output_config": {"effort": "high"},
    }
    backend.say(said := "<think>\nHm.\n</think>\n\n" + write_calls("hermes", ("Search", {})))
    reply = post("/v1/messages?beta=true", **body)
    assert reply.headers["x-warmfleet-ignored"] == "context_management, tools.web_search_20250305"
    first, content = prompt(backend), reply.json()["content"]
    assert content[0]["signature"]
    reference = {"type": "tool_reference", "tool_name": "Late"}
    result = {
        "type": "tool_result",
        "tool_use_id": content[1]["id"],
        "content": [reference, PICTURE],
    }
    document = {"type": "document", "source": {"type": "text", "data": "A page."}}
    added = {"type": "tool_addition", "tool": {"type": "tool_reference", "name": "Later"}}
    body["tools"] += [
        {"name": name, "description": f"{name} tool.", "defer_loading": True}
        for name in ("Late", "Later", "Never")
    ]
    body["messages"] += [
        {"role": "assistant", "content": content},
        {"role": "user", "content": [result, document]},
        {"role": "system", "content": [added]},
    ]
    post("/v1/messages", **body)
    assert prompt(backend).startswith(first + said) and "Never" not in prompt(backend)
    for words in ("Late tool.", "image left out", "A page.", "Later tool."):
        assert words in prompt(backend)


def test_an_image_in_a_result_needs_no_tools(backend, post):
    use = {"type": "tool_use", "id": "t", "name": "read", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "t", "content": [PICTURE]}
    turns = [{"role": "assistant", "content": [use]}, {"role": "user", "content": [result]}]
    assert post("/v1/messages", messages=HELLO + turns).headers["x-warmfleet-ignored"] == "image"


def test_a_client_s_words_stay_text_in_a_header(post):
    tools = [{"type": f"é\r\nSet-Cookie: {number}"} for number in range(100)]
    header = post("/v1/responses", input="Hi", tools=tools).headers["x-warmfleet-ignored"]
    assert header.startswith("tools.___Set-Cookie__0, ") and header.count(",") == 15


@pytest.mark.parametrize("route", ["/v1/responses", "/v1/messages"])
def test_an_answer_ends_at_the_context_s_limit_if_more_is_asked_for(backend, post, route):
    backend.max_model_len = 40
    backend.say("word " * 100)
    reply = post(
        route, input=HELLO, messages=HELLO, max_tokens=32000, max_output_tokens=32000
    ).json()
    assert reply["usage"]["input_tokens"] + reply["usage"]["output_tokens"] == 40
    assert reply.get("stop_reason", reply.get("status")) in (
        "model_context_window_exceeded",
        "incomplete",
    )


@pytest.mark.parametrize("route", ROUTES)
def test_the_billing_line_is_dropped_on_every_route(backend, post, route):
    for number in (1, 2):
        system = {
            "role": "system",
            "content": f"x-anthropic-billing-header: c={number};\nBe brief.",
        }
        post(route, messages=[system, *HELLO], input=[system, *HELLO])
    assert backend.jobs[0].tokens == backend.jobs[1].tokens and "Be brief." in prompt(backend)


@pytest.mark.parametrize(
    ("route", "fields"),
    [
        *((route, {"enable_thinking": False}) for route in ROUTES),
        ("/v1/chat/completions", {"thinking": {"type": "disabled"}}),
        ("/v1/chat/completions", {"reasoning": {"enabled": False}}),
        ("/v1/chat/completions", {"reasoning": {"effort": "none"}}),
    ],
)
def test_each_way_to_switch_thinking_off_works(backend, post, route, fields):
    post(route, **ROUTES[route], **fields)
    assert prompt(backend).endswith("</think>\n\n")


@pytest.mark.parametrize("tools", [[], SPECS])
@pytest.mark.parametrize("stop", ["Task:", "\n\n", "add"])
def test_a_stop_string_counts_only_in_the_answer(backend, post, stop, tools):
    backend.say(f"<think>\nThe Task:\n\nadd.\n</think>\n\nFour.{stop} More")
    (choice,) = post("/v1/chat/completions", messages=HELLO, stop=stop, tools=tools).json()[
        "choices"
    ]
    assert (choice["message"]["reasoning"], choice["message"]["content"]) == (
        "The Task:\n\nadd.",
        "Four.",
    )
    assert (choice["finish_reason"], choice["stop_reason"]) == ("stop", stop)


def test_a_stop_string_does_not_cut_a_call(backend, post):
    backend.say(f"An O\n{CALL}")
    body = ROUTES["/v1/chat/completions"] | {"stop": ["Oslo"]}
    message = post("/v1/chat/completions", **body).json()["choices"][0]["message"]
    assert (message["content"], len(message["tool_calls"])) == ("An O", 1)


def test_a_continued_think_block_is_still_reasoning(backend, post):
    backend.say(" think.\n</think>\n\nFour.")
    messages = [*HELLO, {"role": "assistant", "content": "<think>\nLet me"}]
    reply = post("/v1/chat/completions", messages=messages, continue_final_message=True).json()
    message = reply["choices"][0]["message"]
    assert (message["reasoning"], message["content"]) == (" think.", "Four.")


def test_a_whole_reply_has_the_blocks_of_its_stream(backend, post):
    backend.say(f"Looking.\n{CALL}\nThat was all.")
    whole = post("/v1/messages", **ROUTES["/v1/messages"]).json()["content"]
    events = read_events(post("/v1/messages", **ROUTES["/v1/messages"], stream=True))
    streamed = [event["content_block"] for event in events if "content_block" in event]
    assert (
        [it["type"] for it in whole]
        == [it["type"] for it in streamed]
        == ["text", "tool_use", "text"]
    )
    items = post("/v1/responses", **ROUTES["/v1/responses"]).json()["output"]
    assert [item["type"] for item in items] == ["message", "function_call", "message"]


@pytest.mark.parametrize(
    ("route", "fields"),
    [
        (
            "/v1/chat/completions",
            lambda form: {"response_format": {"type": "json_schema", "json_schema": form}},
        ),
        ("/v1/responses", lambda form: {"text": {"format": {"type": "json_schema", **form}}}),
    ],
)
def test_a_header_names_what_is_not_enforced_and_strict_refuses_it(served, post, route, fields):
    form = {"schema": {"type": "array", "uniqueItems": True}}
    reply = post(route, messages=HELLO, input=HELLO, **fields(form))
    assert reply.headers["x-warmfleet-unenforced"] == "uniqueItems"
    refused = served[1].post(route, json=ROUTES[route] | fields(form | {"strict": True}))
    assert refused.status_code == 400 and "uniqueItems" in refused.text


@pytest.mark.parametrize("route", ROUTES)
def test_a_waiting_stream_shows_that_it_is_alive(served, backend, monkeypatch, route):
    monkeypatch.setattr(answering, "IDLE_S", 0.05)
    backend.say("Hi")
    backend.delay_s = 0.5
    with served[1].stream("POST", route, json=ROUTES[route] | {"stream": True}) as reply:
        frames = reply.read().decode().split("\n\n")
    words = ("keep-alive", "event: ping", "event: response.in_progress")
    idle = [any(word in frame for word in words) for frame in frames]
    first_token = next(index for index, frame in enumerate(frames) if '"Hi"' in frame)
    assert sum(idle[:first_token]) >= 3 and sum(idle[first_token:]) >= 3
    assert route != "/v1/responses" or "response.created" in "".join(frames[:3])


def test_a_refusal_keeps_its_status_until_a_stream_has_had_to_start(served, backend, monkeypatch):
    backend.delay_s, backend.read_refusal = 0.3, Refusal(429, "The queues are full.")
    body = {"messages": HELLO, "stream": True}
    assert served[1].post("/v1/chat/completions", json=body).status_code == 429
    monkeypatch.setattr(answering, "IDLE_S", 0.05)
    late = served[1].post("/v1/chat/completions", json=body)
    assert late.status_code == 200 and "rate_limit_error" in late.text
