"""What a request is charged, what is logged of it, and what its id gives away."""

import asyncio
import logging
import struct
from base64 import urlsafe_b64decode
from zlib import crc32

import pytest

from tests.router.direct import Client, until
from tests.router.scripted import ScriptedStream
from warmfleet.router.api.app import build_app
from warmfleet.router.api.dialects.diagnosis import STAMP_CHARS
from warmfleet.router.api.http import Call, Route
from warmfleet.router.api.tenants import Keyring
from warmfleet.router.backend import Refusal, Sources

KEYS = Keyring.parse(
    "a tenant=ann weight=3, b tenant=bob priority=5, m tenant=eye role=metrics, hush-hush"
)
COMPLETE = "/v1/completions"
HELLO = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 2}


class Tally:
    """Accounts that write down what they are told, and are their own permit."""

    def __init__(self):
        self.headers = {"x-ratelimit-remaining-tokens": "7"}
        self.admitted, self.closed, self.refusals, self.spent, self.refusal = [], [], [], 0, None

    async def admit(self, caller, num_tokens):
        if self.refusal:
            raise self.refusal
        self.admitted.append((caller.tenant, num_tokens))
        return self

    def spend(self, num_tokens):
        self.spent += num_tokens

    def close(self, unused_tokens=0):
        self.closed.append(unused_tokens)

    def count_refusal(self, tenant, status):
        self.refusals.append((tenant, status))


@pytest.fixture
def tally():
    return Tally()


@pytest.fixture
def app(backend, smol, tally):
    return build_app(backend, smol, KEYS, accounts=tally)


@pytest.fixture
def logged(caplog):
    caplog.set_level(logging.DEBUG, "warmfleet.access")
    return lambda: [record for record in caplog.records if record.name == "warmfleet.access"]


@pytest.mark.parametrize("stream", [False, True])
async def test_a_request_is_charged_what_its_usage_says(app, backend, tally, stream):
    body = {"prompt": [[5, 6, 7], [8]], "n": 2, "max_tokens": 2, "stream": stream}
    client = await Client(app, COMPLETE, body)
    assert (tally.admitted, tally.spent, tally.closed) == ([("ann", 4)], 8, [0])
    assert client.headers["x-ratelimit-remaining-tokens"] == "7"
    assert {job.weight for job in backend.jobs} == {3}


async def test_a_keys_limit_is_a_429_with_its_headers(app, backend, tally):
    tally.refusal = Refusal(429, "Slow down.", retry_after_s=3, headers={"x-ratelimit-x": "0"})
    client = await Client(app, COMPLETE, {"prompt": "a", "stream": True})
    assert (client.status, client.headers["retry-after"]) == (429, "3")
    assert client.headers["x-ratelimit-x"] == "0"
    assert (backend.streams, tally.closed, tally.refusals) == ([], [], [("ann", 429)])


async def test_prompts_that_the_fleet_refuses_are_given_back(app, backend, tally):
    backend.submit_refusal, backend.submits_before_refusal = Refusal(429, "Full."), 1
    await Client(app, COMPLETE, {"prompt": [[5, 6, 7], [8, 9], [4]]})
    assert tally.closed == [3]


@pytest.mark.parametrize("is_cancelled", [False, True])
async def test_a_caller_who_leaves_pays_only_for_admitted_prompts(
    app, backend, tally, logged, is_cancelled
):
    backend.delay_s = 600
    client = Client(app, COMPLETE, {"prompt": [[5, 6, 7], [8, 9]]})
    await until(lambda: len(backend.streams) == 2)
    backend.streams[1].sources = Sources()
    client.task.cancel() if is_cancelled else client.leave()
    await asyncio.wait([client.task])
    assert (tally.closed, tally.refusals) == ([2], [])
    (record,) = logged()
    assert [record.fields[name] for name in ("status", "prompt_tokens", "new")] == [499, 5, 2]
    assert app.commons.memory.num_bytes == 0


@pytest.mark.parametrize(
    ("key", "stated", "priority"), [("a", -9, -9), ("b", None, 5), ("b", 0, 5), ("b", 8, 8)]
)
async def test_a_keys_priority_is_its_default_and_its_most_urgent(
    app, backend, key, stated, priority
):
    await Client(app, COMPLETE, {"prompt": "a", "priority": stated}, key)
    assert backend.jobs[0].priority == priority


@pytest.mark.parametrize("granted", [0, 16])
async def test_usage_reports_only_the_retention_that_was_granted(app, monkeypatch, granted):
    monkeypatch.setattr(ScriptedStream, "retained_tokens", granted, raising=False)
    client = await Client(app, "/v1/messages", HELLO | {"cache_control": {"type": "ephemeral"}})
    assert client.json()["usage"]["cache_creation_input_tokens"] == granted


async def test_each_request_has_one_line_and_each_refusal_is_counted(app, backend, tally, logged):
    backend.healthy = False
    await Client(app, "/health", key="")
    await Client(app, "/metrics", key="m")
    await Client(app, "/dashboard/index.html")
    await Client(app, COMPLETE, {"prompt": "hush"}, key="hush")
    await Client(app, COMPLETE, {"prompt": "hush"}, key="m")
    await Client(app, COMPLETE, {"prompt": "hush", "model": "hush"})
    await Client(app, "/v1/responses/resp_hush")
    await Client(app, "/hush\nstatus=200", method="HUSH")
    await Client(app, COMPLETE, {"prompt": "hush"}, key="hush-hush")
    assert [(it.levelname, it.fields["route"], it.fields["status"]) for it in logged()] == [
        ("INFO", "/health", 503),
        ("DEBUG", "/metrics", 200),
        ("DEBUG", "/dashboard/{file}", 200),
        ("INFO", COMPLETE, 401),
        ("INFO", COMPLETE, 403),
        ("INFO", COMPLETE, 404),
        ("INFO", "/v1/responses/{id}", 404),
        ("INFO", "unknown", 404),
        ("INFO", COMPLETE, 200),
    ]
    assert tally.refusals == [(None, 401), ("eye", 403), *[("ann", 404)] * 3]
    assert not any("hush" in record.getMessage().lower() for record in logged())


async def test_a_streams_line_has_its_tokens_waits_and_later_error(
    app, backend, tally, logged, monkeypatch
):
    monkeypatch.setattr(ScriptedStream, "queue_s", 0.25, raising=False)
    backend.read_refusal, backend.reads_before_refusal = Refusal(504, "Late.", code="timeout"), 2
    await Client(app, COMPLETE, {"prompt": [5, 6, 7], "stream": True})
    (record,) = logged()
    fields = dict(record.fields)
    assert record.getMessage() == " ".join(f"{name}={value}" for name, value in fields.items())
    assert fields.pop("first_token_ms") <= fields.pop("total_ms")
    assert fields == {
        **{"id": backend.jobs[0].request_id, "tenant": "ann", "key_id": KEYS.identify(b"a").key_id},
        **{"method": "POST", "route": COMPLETE, "status": 200, "error": 504, "code": "timeout"},
        **{"prompt_tokens": 3, **Sources(new=2, required=1)._asdict(), "output_tokens": 2},
        **{"queue_ms": 250, "worker": "scripted"},
    }
    assert not tally.refusals


@pytest.mark.parametrize(("num_parts", "status"), [(0, 503), (2, 200)])
async def test_a_response_in_parts_that_fails_never_looks_whole(backend, smol, num_parts, status):
    async def parts():
        for _ in range(num_parts):
            yield b"row\n"
        raise Refusal(503, "Gone.")

    async def app(*asgi):
        route = Route("GET", "/rows", lambda call: call.respond_in_parts(parts(), "text/csv"))
        await Call(backend, smol, *asgi).serve(route, KEYS)

    client = await Client(app, "/rows")
    assert (client.status, client.is_whole) == (status, status != 200)


async def test_a_reply_id_opens_only_with_the_secret_and_the_callers_namespace(backend, smol):
    first, twin, stranger = (build_app(backend, smol, KEYS, secret=it) for it in (b"1", b"1", b"2"))
    ids = [(await Client(first, "/v1/messages", HELLO)).json()["id"] for _ in range(2)]
    stamps = [urlsafe_b64decode(reply_id[-STAMP_CHARS:]) for reply_id in ids]
    assert sum(a == b for a, b in zip(*stamps, strict=True)) < 8  # Like prompts do not show.
    assert struct.pack("<I", crc32(b"[]")) not in stamps[0]

    async def cause(app, key, earlier_id):
        body = HELLO | {"system": "New.", "diagnostics": {"previous_message_id": earlier_id}}
        backend.cache.clear()
        reply = (await Client(app, "/v1/messages", body, key)).json()
        return reply["diagnostics"]["cache_miss_reason"]["type"]

    assert await cause(twin, "a", ids[0]) == "system_changed"
    spliced = ids[0][:-STAMP_CHARS] + ids[1][-STAMP_CHARS:]
    for case in [(stranger, "a", ids[0]), (twin, "b", ids[0]), (twin, "a", spliced)]:
        assert await cause(*case) == "previous_message_not_found"
