"""Retention is a promise, and tenants share the room for it by weight."""

from random import Random

import pytest

from tests.worker.invariants import check_blocks
from tests.worker.retained import check_retention, retained_tokens
from tests.worker.toy import MODES, Client, random_shape
from warmfleet.worker.cache import retention
from warmfleet.worker.step import StateShape

DAY = 86_400
RECURRENT = StateShape(recurrent_blocks=3)


def text(seed, length):
    return Random(seed).choices(range(1000), k=length)


def retain(client, tokens, tenant="a", retain_s=DAY, **fields):
    """Serve a prompt, and return the grant, which must be what is then retained."""
    answer = client.serve(tokens, 3, tenant=tenant, retain_s=retain_s, **fields)
    check_retention(client.engine)
    assert retained_tokens(client.engine, answer.request) == answer.admitted.retained
    return answer.admitted.retained


def flood(client):
    for _ in range(client.runner.num_blocks // 4):
        client.serve(text(1000 + len(client.answers), 128))


def holdings(client):
    return {name: it.num_blocks for name, it in client.engine.pool.retention.holdings.items()}


def test_without_fairness_a_late_caller_is_told_how_little_is_left():
    client = Client(64, fairness=False)
    grants = [retain(client, text(seed, 20 * 16), tenant) for seed, tenant in enumerate("abc")]
    assert grants == [20 * 16, 12 * 16, 0]
    flood(client)
    assert client.serve(text(1, 20 * 16)).cached == 12 * 16


def test_a_tenant_below_its_share_takes_the_tail_of_one_that_had_it_all():
    client = Client(64)
    assert retain(client, text(0, 600)) == 32 * 16
    assert retain(client, text(1, 100), "b") == 100
    assert holdings(client) == {"a": 25, "b": 7}
    assert client.serve(text(0, 32 * 16)).cached == 32 * 16 - 1  # It is an ordinary hit for now.
    flood(client)
    assert [client.serve(text(0, 600)).cached, client.serve(text(1, 101)).cached] == [25 * 16, 100]


def test_shares_follow_weights_and_nobody_takes_more_than_a_share():
    client = Client(64)
    retain(client, text(0, 600))
    assert retain(client, text(1, 600), "b", weight=3) == 24 * 16
    assert [retain(client, text(2, 99)), retain(client, text(3, 99), "b", weight=3)] == [0, 0]
    assert holdings(client) == {"a": 8, "b": 24}


def test_room_comes_from_the_furthest_above_its_share_and_from_what_expires_first():
    client = Client(120)
    prompts = [text(0, 320), text(1, 240), text(2, 400)]
    for prompt, tenant, retain_s in zip(prompts, "aab", [DAY, 300, 60], strict=True):
        retain(client, prompt, tenant, retain_s)
    retain(client, text(3, 160), "c")
    assert holdings(client) == {"a": 25, "b": 25, "c": 10}
    kept = [retained_tokens(client.engine, answer.request) for answer in client.answers.values()]
    assert kept == [320, 80, 400, 160]


def test_grants_in_one_step_cannot_overbook_and_an_abort_gives_its_room_back():
    client = Client(64, max_batch_tokens=640, fairness=False)
    answers = [client.submit(text(seed, 200), 9, retain_s=DAY) for seed in range(3)]
    client.step()
    assert [answer.admitted.retained for answer in answers] == [200, 200, 6 * 16]
    client = Client(64, max_batch_tokens=32)
    answer = client.submit(text(0, 512), retain_s=DAY)
    client.step()
    assert client.engine.pool.retention.room == 0
    client.engine.abort(answer.request.id)
    assert client.engine.pool.retention.room == 30


@pytest.mark.parametrize("shape", [StateShape(), RECURRENT], ids=["attention", "recurrent"])
def test_requests_that_share_a_document_need_room_for_it_once(shape):
    client, document = Client(70, max_batch_tokens=128, state_shape=shape), text(0, 490)
    answers = [
        client.submit(document + text(seed, 9), 5, tenant=tenant, retain_s=DAY, retain_tokens=490)
        for seed, tenant in enumerate("aabc", 1)
    ]
    client.drain()
    assert [answer.admitted.retained for answer in answers] == [490] * 4


def test_a_block_that_two_tenants_retain_stays_until_both_are_done():
    client = Client(16)
    retain(client, text(0, 64), "a", retain_s=10)
    retain(client, text(0, 64), "b", retain_s=100)
    client.now_s += 50
    flood(client)
    assert holdings(client) == {"b": 4} and client.serve(text(0, 65)).cached == 64


def test_a_state_is_granted_and_taken_with_all_its_kv_or_not_at_all():
    client = Client(64, state_shape=RECURRENT)
    assert [retain(client, text(seed, 161)) for seed in range(3)] == [160, 160, 0]
    assert retain(client, text(3, 241), "b") == 0  # Its 18 blocks are more than its share.
    assert holdings(client) == {"a": 26}
    assert retain(client, text(4, 81), "b") == 80
    assert holdings(client) == {"a": 13, "b": 8}


def test_a_grant_with_states_outlasts_the_retention_that_it_builds_on():
    client, first = Client(64, state_shape=RECURRENT, max_batch_tokens=16), text(0, 161)
    retain(client, first, retain_s=5)
    answer = client.submit(first + text(1, 160), retain_s=DAY)
    client.step()
    client.now_s += 5
    other = client.submit(text(2, 161), retain_s=DAY, priority=-1)
    client.drain()
    assert (answer.admitted.retained, other.admitted.retained) == (320, 0)
    assert retained_tokens(client.engine, answer.request) == 320


def test_taking_room_costs_the_same_however_much_is_retained(monkeypatch):
    def count_pops(num_blocks):
        client, pops = Client(num_blocks), []
        for seed in range(num_blocks // 8):
            client.serve(text(seed, 64), retain_s=DAY)
        with monkeypatch.context() as patch:
            pop = retention.heappop
            patch.setattr(retention, "heappop", lambda heap: pops.append(1) or pop(heap))
            assert retain(client, text(-1, 64)[::-1], "b") == 64
        return len(pops)

    assert 0 < count_pops(1024) == count_pops(64)


@pytest.mark.parametrize("seed", range(30))
def test_no_traffic_breaks_a_promise(seed, monkeypatch):
    """The cache is roomy here, so only a tenant below its share may shorten what was granted."""
    random = Random(seed)
    client = Client(
        2000,
        overlaps=random.random() < 0.5,
        block_size=4,
        max_batch_tokens=random.choice([7, 64]),
        retained_share=random.choice([0.01, 0.03]),
        state_shape=random_shape(random, MODES[seed % 3]),
        fairness=seed % 4 > 0,
        vocab_size=3,
    )
    engine, shortened, make_room = client.engine, set(), retention.Retention.make_room

    def note_losers(self, *arguments):
        before = holdings(client)
        freed = make_room(self, *arguments)
        losers = {name for name in before if holdings(client).get(name, 0) < before[name]}
        shortened.update(id_ for id_, it in granted() if it.request.tenant in losers)
        shortened.update(id_ for id_, it in engine.groups.items() if it.request.tenant in losers)
        return freed

    def granted():
        return [(id_, it) for id_, it in client.answers.items() if it.admitted]

    monkeypatch.setattr(retention.Retention, "make_room", note_losers)
    documents = [random.choices(range(3), k=30) for _ in range(4)]
    for _ in range(120):
        if random.random() < 0.3:
            start = random.choice(documents)[: random.randint(1, 30)]
            tenant = random.choice("abc")
            client.submit(
                start + random.choices(range(3), k=random.choice([0, 0, 9])),
                random.choice([0, 1, 6]),
                n=random.choice([1, 1, 3]),
                sampling={"temperature": 1.0, "seed": len(client.answers)},
                tenant=tenant,
                weight=1 + "abc".index(tenant),
                retain_s=random.choice([0, 0.2, DAY, DAY]),
                retain_tokens=random.choice([None, None, 0, 5, 18]),
                prompt_logprobs=random.choice([None, None, None, 0]),
            )
        if engine.groups and random.random() < 0.05:
            engine.abort(random.choice(list(engine.groups)))
        client.step()
        check_retention(engine)
    client.drain()
    check_blocks(engine)
    check_retention(engine)
    for id_, answer in granted():
        if answer.done and answer.request.retain_s == DAY and id_ not in shortened:
            assert retained_tokens(engine, answer.request) >= answer.admitted.retained
    client.now_s += DAY
    client.step()
    assert not holdings(client)
