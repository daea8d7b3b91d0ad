import json
import socket

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from warmfleet.cluster.link.messages import FROM_ROUTER, Submit, encode
from warmfleet.router.api import limits
from warmfleet.router.api.dialects.chat import ChatBody
from warmfleet.router.api.dialects.completions import CompletionBody
from warmfleet.worker.protocol import Request

HELLO = [{"role": "user", "content": "Hello"}]
CHAT, COMPLETE = "/v1/chat/completions", "/v1/completions"


def refusal(response, backend, status=400):
    assert response.status_code == status, response.text
    assert not backend.streams
    assert len(response.content) < 1000
    return response.json()["error"]


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"prompt": None}, "prompt"),
        ({"prompt": ""}, "prompt"),
        ({"prompt": []}, "prompt"),
        ({"prompt": ["fine", []]}, "prompt"),
        ({"prompt": [[1], [49152]]}, "prompt"),
        ({"prompt": [-1]}, "prompt"),
        ({"prompt": [2**63]}, "prompt"),
        ({"prompt": [1, 10**40]}, "prompt[0][1]"),
        ({"prompt": [1, True]}, "prompt[0][1]"),
        ({"prompt": ["a"] * 257}, "prompt"),
        ({"prompt": ["a"] * 9, "n": 128}, "n"),
        ({"prompt": [1] * 8000, "n": 128, "echo": True, "logprobs": 20}, "echo"),
        ({"n": 0}, "n"),
        ({"n": 129}, "n"),
        ({"best_of": 3}, "best_of"),
        ({"max_tokens": -1}, "max_tokens"),
        ({"max_tokens": 1.5}, "max_tokens"),
        ({"max_tokens": 2, "min_tokens": 3}, "min_tokens"),
        ({"temperature": -1}, "temperature"),
        ({"temperature": "NaN"}, "temperature"),
        ({"timeout": "inf"}, "timeout"),
        ({"top_p": 1.5}, "top_p"),
        ({"repetition_penalty": 0}, "repetition_penalty"),
        ({"priority": 2**63}, "priority"),
        ({"logprobs": 21}, "logprobs"),
        ({"logit_bias": {"49152": 1}}, "logit_bias"),
        ({"logit_bias": {"1": "nan"}}, "logit_bias.1"),
        ({"logit_bias": dict.fromkeys(map(str, range(1025)), 1)}, "logit_bias"),
        ({"stop": ["a"] * 65}, "stop"),
        ({"stop": "a" * 257}, "stop[0]"),
        ({"stop_token_ids": [-1]}, "stop_token_ids"),
        ({"cache_salt": "a" * 1025}, "cache_salt"),
        ({"prompt_cache_options": {"ttl": "soon"}}, "prompt_cache_options.ttl"),
        ({"suffix": "the end"}, "suffix"),
        ({"use_beam_search": True}, "use_beam_search"),
        ({"guided_regex": "("}, "guided_regex"),
        ({"guided_json": "{"}, "guided_json"),
        ({"guided_regex": "a", "guided_choice": ["a"]}, "guided_choice"),
        ({"structured_outputs": {"grammar": "root ::= x"}}, "structured_outputs"),
        ({"response_format": {"type": "json_schema"}}, "response_format"),
        ({"messages": []}, "messages"),
        ({"messages": HELLO * 4097}, "messages"),
        ({"messages": [{"content": "Hi"}]}, "messages[0].role"),
        ({"messages": [*HELLO, {"role": "user", "content": 5}]}, "messages[1].content"),
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "messages[0].content"),
        ({"messages": HELLO, "top_logprobs": 2}, "top_logprobs"),
        ({"messages": HELLO, "tools": [{"function": {"name": "f"}}] * 2}, "tools"),
        ({"messages": HELLO, "tool_choice": "required"}, "tool_choice"),
        ({"messages": HELLO, "tool_choice": "always"}, "tool_choice"),
        ({"messages": HELLO, "tool_choice": {"type": "custom"}}, "tool_choice"),
        ({"messages": HELLO, "chat_template": "{{ 1 }}"}, "chat_template"),
        (
            {"messages": HELLO, "chat_template_kwargs": {"chat_template": "{{ 1 }}"}},
            "chat_template_kwargs",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_field_is_refused_by_name_and_reaches_no_worker(http, backend, fields, param):
    path = CHAT if "messages" in fields else COMPLETE
    error = refusal(http.post(path, json={"prompt": "a"} | fields), backend)
    assert error["param"] == param
    assert param in error["message"]


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (b"", "not valid JSON"),
        (b'{"prompt": "a"', "not valid JSON"),
        (b'{"prompt": "\\ud83d"}', "surrogate"),
        (b'{"prompt": "\xff"}', "UTF-8"),
        (b'{"prompt": "a", "temperature": NaN}', "not valid JSON"),
        (b'{"prompt": "a", "temperature": 1e999}', "not valid JSON"),
        (b'{"prompt": "a", "seed": ' + b"9" * 10_000 + b"}", "not valid JSON"),
        (b'["a"]', "must be a JSON object"),
        (b'{"x": ' + b"[" * 64 + b"]" * 64 + b"}", "more than 64 levels"),
        (b"[" * 100_000, "not valid JSON"),
        (b"{" + b'"key":0,' * 700_000 + b'"prompt":"a"}', "more than 131072 members"),
        (b'{"prompt":[' + b"1," * 2**20 + b"1]}", "at most 1048576 token ids"),
        (b"[" + b"[]," * 1_000_000 + b"1]", "131072 opening brackets"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_body_that_is_not_sound_json_is_refused(http, backend, body, words):
    assert words in refusal(http.post(COMPLETE, content=body), backend)["message"]


@pytest.mark.parametrize("content_type", [None, "application/x-www-form-urlencoded"])
def test_json_as_people_send_it_just_works(http, content_type):
    nested = b"[" * 63 + b"]" * 63
    body = b'\xef\xbb\xbf\r\n{"prompt": "%b",\r\n"x": %b}\r\n' % (b"[{" * 100, nested)
    headers = {"content-type": content_type} if content_type else {}
    assert http.post(COMPLETE, content=body, headers=headers).status_code == 200


def test_a_body_that_never_arrives_is_given_up(http, monkeypatch):
    monkeypatch.setattr("warmfleet.router.api.body.MAX_UPLOAD_S", 0.05)
    with socket.create_connection((http.base_url.host, http.base_url.port)) as connection:
        connection.sendall(b"POST /tokenize HTTP/1.1\r\nhost: x\r\ncontent-length: 9\r\n\r\n{")
        assert connection.recv(12) == b"HTTP/1.1 408"


@pytest.mark.parametrize("chunked", [False, True])
def test_a_huge_body_is_refused(http, backend, chunked):
    parts = [b" " * 2**20] * (limits.MAX_BODY_BYTES // 2**20 + 1)
    response = http.post(COMPLETE, content=iter(parts) if chunked else b"".join(parts))
    assert str(limits.MAX_BODY_BYTES) in refusal(response, backend, 413)["message"]


@pytest.mark.parametrize(
    "body",
    [
        {"prompt": [1] * 8192},
        {"prompt": ["a", [1] * 8000], "max_tokens": 193},
        {"prompt": "a", "max_tokens": 2**64 - 1},
        {"prompt": "a", "min_tokens": 8192},
        {"prompt": "word " * 1_000_000},
        {"messages": [{"role": "user", "content": "word " * 1_000_000}]},
    ],
)
def test_a_request_beyond_the_context_names_the_limit(http, backend, body):
    error = refusal(http.post(CHAT if "messages" in body else COMPLETE, json=body), backend)
    assert "maximum context length is 8192 tokens" in error["message"]
    assert error["code"] == "context_length_exceeded"


@pytest.mark.parametrize(
    "body",
    [{"prompt": [1] * 8191}, {"prompt": [1] * 8192, "max_tokens": 0}, {"prompt": "-" * 99999}],
)
def test_a_request_that_just_fits_is_served(http, body):
    assert http.post(COMPLETE, json=body).status_code == 200


def test_wrong_paths_methods_and_token_ids_get_worded_errors(http, backend):
    assert "/docs" in refusal(http.get("/v1/embeddings"), backend, 404)["message"]
    assert "POST" in refusal(http.get(CHAT), backend, 405)["message"]
    refusal(http.get("/dashboard/%2e%2e/tenants.py"), backend, 404)
    refusal(http.post("/detokenize", json={"tokens": [-1]}), backend)
    refusal(http.post("/tokenize", json={}), backend)


@pytest.mark.parametrize(("given", "kept"), [("trace-1.a:b", True), ("a worker=<b>", False)])
def test_a_clients_request_id_is_logged_only_if_harmless(http, backend, given, kept):
    response = http.post(COMPLETE, json={"prompt": "a"}, headers={"x-request-id": given})
    assert response.status_code == 200
    assert (backend.jobs[0].request_id == given) == kept


WORDS = st.sampled_from(
    ["role", "user", "content", "type", "text", "function", "name", "json", "1", "nan", "ttl", ""]
)
NUMBERS = st.sampled_from([0, 1, -1, 2, 0.5, 2**31, 2**63, 2**64, -(2**63), 1e300, 1e-300])
VALUES = st.recursive(
    st.none() | st.booleans() | NUMBERS | WORDS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(WORDS, inner, max_size=2),
    max_leaves=4,
)
NAMES = st.sampled_from(sorted({*ChatBody.model_fields, *CompletionBody.model_fields}))


@settings(
    max_examples=250,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
@given(st.sampled_from([CHAT, COMPLETE, "/tokenize"]), st.dictionaries(NAMES, VALUES, max_size=2))
def test_no_value_in_any_field_is_a_server_error_or_overflows_the_link(http, backend, path, fields):
    backend.reset()
    body = {"max_tokens": 2} | ({"prompt": "a"} if path == COMPLETE else {"messages": HELLO})
    response = http.post(path, content=json.dumps(body | fields))
    assert response.status_code in (200, 400, 404)
    for job in backend.jobs:
        shared = {name: value for name, value in vars(job).items() if name in Request._fields}
        assert FROM_ROUTER.read(encode(Submit(Request(0, b"", hashes=[], **shared))))
        assert json.dumps(vars(job), allow_nan=False)
