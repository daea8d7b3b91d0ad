from random import Random

import pytest

from benchmarks.eviction import engine_hits
from benchmarks.routing_traces import documents_trace
from warmfleet.cluster.commands.replay.references import lru_hits, optimal_hits
from warmfleet.cluster.commands.replay.trace import Trace, TraceRequest, read_trace
from warmfleet.worker.cache import conversations
from warmfleet.worker.cache.conversations import AGE_WIDTHS_S, best_rates


def chats_among_one_offs(num_seconds=600):
    """Each second, a long prompt that never returns, and a turn of one of ten short chats."""
    ids, chats, requests = iter(range(1, 10**9)), [[] for _ in range(10)], []
    for second in range(num_seconds):
        chat = chats[second % 10]
        if len(chat) >= 12:
            chat.clear()
        chat += [next(ids) for _ in range(1 if chat else 3)]
        for blocks in [0, *chat], [0, *(next(ids) for _ in range(12))]:
            requests.append(TraceRequest(second, 512 * len(blocks) + 7, 0, [*blocks, next(ids)]))
    return Trace(512, requests)


@pytest.mark.parametrize("num_blocks", [20, 120, 240])
def test_lru_evicts_exactly_as_a_plain_queue_does(num_blocks):
    trace = chats_among_one_offs(100)
    assert engine_hits(trace, num_blocks, "lru") == lru_hits(trace, num_blocks)


def test_policy_learns_to_keep_the_chats():
    trace = chats_among_one_offs()
    ours, lru, best = (
        engine_hits(trace, 140, "conversation"),
        *(reference(trace, 140) for reference in (lru_hits, optimal_hits)),
    )
    assert sum(lru[600:]) < 0.5 * sum(best[600:])
    assert sum(ours[600:]) > 0.8 * sum(best[600:])


def test_policy_is_lru_while_turns_find_their_blocks():
    trace = chats_among_one_offs()
    assert engine_hits(trace, 260, "conversation") == lru_hits(trace, 260)


def test_best_rate_is_the_best_over_every_horizon():
    random = Random(0)
    chances = [random.choice([0, random.random() / 2]) for _ in AGE_WIDTHS_S]
    for age, rate in enumerate(best_rates(chances)):
        hits, seconds, left, rates = 0, 0, 1, []
        for chance, width_s in zip(chances[age:], AGE_WIDTHS_S[age:], strict=True):
            hits += left * chance
            seconds += left * width_s * (1 - chance / 2)
            left *= 1 - chance
            rates.append(hits / seconds)
        assert rate == pytest.approx(max(rates))


def test_policy_closes_a_fifth_of_the_gap_on_real_chats(public_data):
    trace = read_trace(public_data("mooncake_conversation_trace.jsonl"))
    lru, best = sum(lru_hits(trace, 1000)), sum(optimal_hits(trace, 1000))
    assert sum(engine_hits(trace, 1000, "conversation")) >= lru + (best - lru) / 5


@pytest.mark.parametrize("block_size", [256, 16])
def test_policy_keeps_popular_documents_whatever_is_asked_about_them(block_size):
    trace, parts = documents_trace(600), 256 // block_size
    requests = [
        it._replace(ids=[parts * block + at for block in it.ids for at in range(parts)])
        for it in trace.requests
    ]
    trace, num_blocks = Trace(block_size, requests), 2000 * parts
    ours, lru = (sum(engine_hits(trace, num_blocks, it)) for it in ("conversation", "lru"))
    assert ours > 1.03 * lru


def test_policy_remembers_a_bounded_number_of_blocks(monkeypatch):
    monkeypatch.setattr(conversations, "MAX_SAMPLES", 100)
    policy = conversations.ConversationPolicy(512, 50)
    for second in range(3000):
        policy.classify(range(10 * second, 10 * second + 10), 0, second)
    assert len(policy._newer) + len(policy._older) <= 220
    assert sum(map(len, policy._by_age)) < 50
