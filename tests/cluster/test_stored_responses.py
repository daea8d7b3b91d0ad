"""Stored responses through two HTTP applications and a real Redis."""

import asyncio
import os
import signal
import time
from contextlib import ExitStack, contextmanager
from random import Random

import openai
import pytest

from tests.harness import RedisServer, wait_until
from tests.router.scripted import Scripted, serve
from tests.router.test_dialects import prompt
from tests.router.tool_models import WEATHER, load_variant, write_calls
from warmfleet.cluster.store.client import Store
from warmfleet.cluster.store.response_store import RECORD_OVERHEAD_BYTES, ResponseStore
from warmfleet.router.api.tenants import Keyring

KEYS = Keyring.parse("sk-a namespace=team, sk-b namespace=team, sk-other")
TOOLS = [{"type": "function", **WEATHER}]
SAID = "<think>\nHm.\n</think>\n\nWait.\n" + write_calls("hermes", ("get_weather", {"city": "A"}))
PREFIX = "warmfleet:v2:{test}:responses:"


@pytest.fixture
def server():
    with RedisServer() as running:
        yield running


def vault(server, ttl_s=3600, budget_bytes=2**20):
    return ResponseStore(Store(server.url, None, "test"), ttl_s, budget_bytes)


@contextmanager
def routers(model_folder, server, **options):
    """A back end, and `client(router, key)` for two routers in front of it."""
    model = load_variant(model_folder, "thinking")
    backend = Scripted(model, [SAID])
    with ExitStack() as stack:
        urls = [
            stack.enter_context(serve(backend, model, KEYS, vault(server, **options))) for _ in "ab"
        ]

        def client(router, key="sk-a"):
            return openai.OpenAI(
                base_url=f"{urls[router]}/v1", api_key=key, max_retries=0
            ).responses

        yield backend, client


@pytest.fixture
def site(model_folder, server):
    with routers(model_folder, server) as running:
        yield running


def ask(responses, **fields):
    return responses.create(**{"model": "thinking", "input": "Mine?", "tools": TOOLS} | fields)


def result_for(response):
    return {
        "type": "function_call_output",
        "call_id": response.output[-1].call_id,
        "output": "Sun.",
    }


def test_naming_a_response_or_its_items_makes_the_prompt_of_sending_them(site):
    backend, client = site
    with client(0).stream(model="thinking", input="Mine?", tools=TOOLS) as events:
        first = events.get_final_response()
    question, result = {"role": "user", "content": "Mine?"}, result_for(first)
    references = [{"type": "item_reference", "id": item.id} for item in first.output]
    second = ask(client(1, "sk-b"), previous_response_id=first.id, input=[result])
    ask(client(1), input=[question, *references, result])
    ask(client(1), input=[question, *first.output, result])
    assert backend.jobs[1].tokens == backend.jobs[2].tokens == backend.jobs[3].tokens
    assert SAID in prompt(backend) and second.previous_response_id == first.id
    client(0).delete(first.id)
    third = {"previous_response_id": second.id, "input": [result_for(second)], "tools": TOOLS}
    ask(client(0), **third)
    assert prompt(backend).count(SAID) == 2 and "Mine?" in prompt(backend)
    assert client(0).input_tokens.count(**third).input_tokens == len(backend.jobs[-1].tokens)


def test_instructions_are_not_carried_over(site):
    backend, client = site
    ask(client(0), previous_response_id=ask(client(0), instructions="Rhyme.").id)
    assert "Rhyme." not in prompt(backend)


def check_missing(responses, response):
    with pytest.raises(openai.BadRequestError, match="Previous response with id") as caught:
        ask(responses, previous_response_id=response.id)
    assert (caught.value.code, caught.value.param) == (
        "previous_response_not_found",
        "previous_response_id",
    )
    with pytest.raises(openai.NotFoundError, match=f"Item with id '{response.output[0].id}' not"):
        ask(responses, input=[{"id": response.output[0].id}])
    for method in (responses.retrieve, responses.delete):
        with pytest.raises(openai.NotFoundError, match="Response with id") as caught:
            method(response.id)
        assert caught.value.type == "invalid_request_error"


def test_only_its_own_namespace_reads_a_response_until_it_is_deleted(site, server):
    _, client = site
    response = ask(client(0))
    check_missing(client(1, "sk-other"), response)
    assert response.store and client(1).retrieve(response.id) == response
    with pytest.raises(openai.NotFoundError):
        client(1).retrieve(response.output[0].id)
    client(1).delete(response.id)
    check_missing(client(0), response)
    assert not server.client.keys()


def test_store_false_keeps_nothing(site, server):
    response = ask(site[1](0), store=False)
    check_missing(site[1](0), response)
    assert not response.store and not server.client.keys()


def test_redis_holds_neither_text_nor_ids_and_a_damaged_record_is_missing(site, server):
    response = ask(site[1](0), input="A secret question. " * 3)
    (key,) = wait_until(lambda: server.client.keys(PREFIX + "?" * 32))
    server.client.config_set("rdbcompression", "no")
    held = b"".join(name + server.client.dump(name) for name in server.client.scan_iter())
    for word in ("secret", "get_weather", "team", "sk-a", response.id[5:27]):
        assert word.encode() not in held
    for part in ("response", "output"):
        server.client.hset(key, part, server.client.hget(key, part)[:-1])
    check_missing(site[1](0), response)


def test_a_response_expires_and_leaves_nothing(model_folder, server):
    with routers(model_folder, server, ttl_s=1) as (_, client):
        response = ask(client(0))
        assert client(1).retrieve(response.id).id == response.id
        wait_until(lambda: not server.client.keys())
        check_missing(client(1), response)


def test_only_a_request_that_names_a_response_needs_redis(site, server):
    _, client = site
    earlier = ask(client(0))
    os.kill(server.process.pid, signal.SIGSTOP)
    start_s = time.monotonic()
    late = ask(client(0))
    assert late.status == "completed" and time.monotonic() - start_s < 1.5  # Under Redis's timeout.
    os.kill(server.process.pid, signal.SIGCONT)
    assert client(1).retrieve(late.id).id == late.id
    server.kill()
    assert ask(client(0)).status == "completed"
    with pytest.raises(openai.InternalServerError, match="Redis does not answer"):
        ask(client(0), previous_response_id=earlier.id)


@pytest.mark.parametrize("seed", range(5))
async def test_the_budget_holds_and_a_flood_displaces_only_its_own_records(server, seed):
    store, random, budget = vault(server, budget_bytes=50_000), Random(seed), 50_000
    brief = vault(server, ttl_s=0.02, budget_bytes=budget)
    await store.put("aa", "ff" * 16, {"part": b"quiet"})
    for number in range(200):
        owner, name = random.choice(["b1", "b2", "b3"]), f"{number:032x}"
        await random.choice([store, store, brief]).put(
            owner, name, {"part": random.randbytes(random.randrange(1, 4000))}
        )
        if random.random() < 0.1:
            await store.delete(owner, name)
        records = [server.client.hget(key, "part") for key in server.client.keys(PREFIX + "?" * 32)]
        held = sum(len(record) + RECORD_OVERHEAD_BYTES for record in records if record)
        owners = server.client.zrange(PREFIX + "owners", 0, -1, withscores=True)
        assert held <= sum(size for _, size in owners) <= budget
        for whose, size in owners:
            entries = server.client.zrange(PREFIX.encode() + b"of:" + whose, 0, -1)
            assert not entries or size == sum(int(entry.split(b":")[1]) for entry in entries)
    assert held > budget / 2 and await store.get(["ff" * 16], ["part"]) == [{"part": b"quiet"}]


@pytest.mark.parametrize("policy", ["allkeys-lru", "noeviction"])
@pytest.mark.parametrize("ledger_bytes", [10, 2_500_000])
async def test_stored_responses_never_displace_the_ledger(server, policy, ledger_bytes):
    server.client.config_set("maxmemory", 8_000_000, "maxmemory-policy", policy)
    for number in range(10):
        server.client.set(f"ledger:{number}", b"." * (ledger_bytes // 10))
    store = vault(server, budget_bytes=2**30)
    parts = {"part": os.urandom(200_000)}
    await asyncio.gather(*(store.put("aa", f"{number:032x}", parts) for number in range(100)))
    assert await store.get([f"{99:032x}"], ["part"]) == [parts]
    assert server.client.info("stats")["evicted_keys"] == 0 and server.client.set(
        "ledger:0", b"more"
    )
