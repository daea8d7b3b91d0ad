"""What the cache does with states, on the toy model. `test_simulation` crosses it with the rest."""

from random import Random
from unittest.mock import Mock

import pytest

from tests.worker import invariants
from tests.worker.toy import ROOT, Client
from warmfleet.worker.step import StateShape

RECURRENT, WINDOWED = StateShape(recurrent_blocks=10), StateShape(window=40, row_blocks=3)


@pytest.fixture(params=[RECURRENT, WINDOWED], ids=["recurrent", "windowed"])
def shape(request):
    return request.param


def text(seed, length):
    return Random(seed).choices(range(1000), k=length)


def client_of(shape, num_blocks=1000, **options):
    return Client(num_blocks, state_shape=shape, **{"max_batch_tokens": 64} | options)


def saved(client, tokens):
    """The positions of the states along these tokens."""
    cache, stop = client.engine.cache, len(tokens)
    nodes = cache.states_along(ROOT, tokens, cache.path(ROOT, tokens, stop), stop)
    return sorted(cache.pool.states[node].position for node in nodes)


def test_states_lie_at_marks_and_ends_and_on_no_grid(shape):
    client, prompt = client_of(shape), text(0, 700)
    answer = client.serve(prompt, 20, marks=[3, 333, 690])
    assert saved(client, prompt + answer.tokens[0]) == [3, 333, 690, 699, 719]
    assert client.num_computed == 719 and len(client.runner.steps) == 11 + 19


@pytest.mark.parametrize("length", [1, 2, 16, 17, 100])
def test_a_repeated_prompt_is_a_full_hit(shape, length):
    client = client_of(shape)
    assert [client.serve(text(0, length), 3).cached for _ in range(2)] == [0, length - 1]


def test_kv_past_the_last_state_is_stateless_and_its_fork_hits_from_then_on(shape):
    client, shared = client_of(shape), text(0, 101)
    answers = [client.serve(shared + text(seed, 50)).admitted for seed in (1, 2, 3)]
    assert [(it.cached, it.stateless) for it in answers] == [(0, 0), (0, 101), (101, 0)]


def test_prompts_that_arrive_together_compute_what_they_share_once(shape):
    client, shared = client_of(shape), text(0, 203)
    answers = [client.submit(shared + text(seed, 9)) for seed in range(1, 6)]
    client.drain()
    assert [answer.cached for answer in answers] == [0, 203, 203, 203, 203]
    assert client.num_computed == 203 + 5 * 9


def test_choices_compute_their_prompt_once(shape):
    client = client_of(shape)
    answer = client.serve(text(0, 100), 6, n=4, sampling={"temperature": 1})
    assert (client.num_computed, answer.recomputed) == (100 + 4 * 5, 0)


def test_a_scored_prompt_hits_only_states_that_have_hidden_states(shape):
    client, prompt = client_of(shape), text(0, 70)
    client.serve(prompt)
    assert [client.serve(prompt, prompt_logprobs=1).cached for _ in range(2)] == [0, 69]


def test_a_paused_request_computes_nothing_twice(shape):
    client = client_of(shape)
    answer = client.submit(text(0, 100), 30)
    for _ in range(12):
        client.step()
    client.engine.pause(answer.request.id, True)
    assert client.engine.load().held_blocks == 0
    client.engine.pause(answer.request.id, False)
    client.drain()
    client.check(answer)
    assert client.num_computed == 129


def test_a_turn_replaces_the_states_of_the_last_but_for_those_that_it_marks(shape):
    client, chat = client_of(shape, 400, eviction="lru"), text(0, 60)
    bystander = text("other", 200)
    client.serve(bystander)
    for turn in range(1, 30):
        chat += text(turn, 20)
        answer = client.serve(chat, 5, marks=[50, len(chat) - 3])
        assert answer.cached == (0 if turn == 1 else len(chat) - 21)
        chat += answer.tokens[0]
    pool = client.engine.pool
    kept = [it.position for node, it in pool.states.items() if not pool.unheld.is_spent(node)]
    assert sorted(kept) == [50, 199, len(chat) - 8, len(chat) - 1]
    assert client.serve(bystander).cached == 199


def test_a_conversation_never_replaces_the_states_of_another_with_its_system_prompt(shape):
    client, system = client_of(shape, 200, eviction="lru"), text(0, 100)
    client.fill()
    chats = [system + text(seed, 30) for seed in (1, 2)]
    for turn in range(6):
        for chat in chats:
            answer = client.serve(chat, 5, marks=[100, len(chat) - 3])
            assert not turn or answer.cached == len(chat) - 21
            chat += answer.tokens[0] + text(turn, 20)


def test_a_spare_state_evicts_nothing(shape):
    client, prompt = client_of(shape, 100), text(0, 100)
    client.fill()
    client.serve(prompt, 5, marks=[96])
    assert 96 in saved(client, prompt)
    assert shape is WINDOWED or 99 not in saved(client, prompt)


def test_kv_that_no_state_follows_leaves_before_older_blocks():
    client, old, new = client_of(RECURRENT, 70, eviction="lru"), text(0, 33), text(1, 320)
    client.serve(old, 0)
    client.serve(new, 0)
    pool = client.engine.pool
    for node in [node for node, state in pool.states.items() if state.position > 33]:
        pool.remove(node)
    client.serve(text(2, 400), 0)
    assert client.engine.cached_blocks(ROOT, new, client.hashes(ROOT, new)) < 20
    assert client.serve(old).cached == 32


@pytest.mark.parametrize("eviction", ["lru", "conversation"])
def test_a_state_outlasts_a_long_answer_while_others_turn_the_cache_over(shape, eviction):
    client, prompt = client_of(shape, 150, eviction=eviction), text(0, 100)
    answer = client.submit(prompt, 200, marks=[96])
    for seed in range(1, 30):
        other = client.submit(text(seed, 100), 1)
        while not other.done:
            client.step()
        client.now_s += 60
    assert not answer.done
    assert 96 in saved(client, prompt)


@pytest.mark.parametrize("eviction", ["lru", "conversation"])
@pytest.mark.parametrize("n", [1, 2])
def test_a_system_prompt_keeps_its_state_while_running_requests_fill_the_cache(shape, eviction, n):
    client, system = client_of(shape, 400, eviction=eviction), text(0, 100)
    client.serve(system + text(1, 60), marks=[100, 150])
    answers = [
        client.submit(system + text(seed, 60), 20 + seed % 17, n=n, marks=[100, 150])
        for seed in range(2, 80)
    ]
    client.drain()
    assert {answer.cached for answer in answers} == {100}


@pytest.mark.parametrize("seed", range(20))
def test_a_prompt_is_marked_wherever_a_waiting_one_parts_from_it(seed):
    random, client = Random(seed), client_of(RECURRENT, max_running=1, max_batch_tokens=1024)
    prompt, forks = text(seed, 600), random.sample(range(1, 590), 6)
    client.submit(prompt, 1)
    for number in range(60):
        client.submit(prompt[: forks[number % 5]] + [1000 + random.randrange(9)] * number + [2000])
    client.submit(prompt[: forks[5] + 1])  # Its last token is never a hit.
    client.submit(prompt[:595] + text(99, 9), root=b"another tenant")
    client.step()
    [span] = client.runner.steps[0].spans
    assert [save.position for save in span.saves] == [*sorted(forks), 599]


def test_finding_the_forks_looks_at_few_of_a_long_queue(monkeypatch):
    client, system = client_of(RECURRENT, max_running=1, max_waiting=1000), text(0, 40)
    for seed in range(1, 1001):
        client.submit([*system, 1000 + seed])
    compare = Mock(wraps=client.engine.scheduler.states.waiting.num_shared)
    monkeypatch.setattr(client.engine.scheduler.states.waiting, "num_shared", compare)
    client.step()
    assert 40 in saved(client, system)
    assert compare.call_count < 30


def test_a_state_returns_from_the_host_and_its_tokens_count_as_from_there(shape):
    client, prompt = client_of(shape, 80, num_host_blocks=500, eviction="lru"), text(0, 100)
    client.serve(prompt)
    for seed in range(1, 8):
        client.serve(text(seed, 150))
    assert client.serve(prompt).admitted[1:] == (0, 99, 0)
    assert client.serve(prompt).admitted[1:] == (99, 0, 0)


def test_retention_keeps_a_state_with_its_kv(shape):
    client, document = client_of(shape, 120), text(0, 150)
    client.serve(document + text(1, 40), retain_s=100, retain_tokens=150)
    for seed in range(2, 30):
        client.serve(text(seed, 150))
    assert client.serve(document + text(30, 40)).cached == 150


def test_a_leaving_worker_offers_whole_prefixes_that_end_in_states(shape):
    client, prompts = client_of(shape), [text(seed, 100) for seed in range(3)]
    for prompt in prompts:
        client.serve(prompt)
    room = 2 * (6 + client.engine.state_blocks)
    assert client.engine.hottest_prefixes(room) == [(ROOT, it[:99]) for it in prompts[:0:-1]]


def test_a_state_of_the_wrong_size_is_refused_and_nothing_of_it_is_kept(shape):
    client, tokens = client_of(shape), text(0, 9)
    with pytest.raises(ValueError, match="wrong size"):
        client.engine.import_state(ROOT, tokens, [], b"short", None)
    invariants.check_blocks(client.engine)
    assert len(client.engine.pool.free) == 1000


@pytest.mark.parametrize("overlaps", [False, True])
def test_a_running_request_holds_its_full_kv_one_window_and_one_steps_tokens(overlaps):
    client = client_of(WINDOWED, overlaps=overlaps)
    held = []

    def watch(step):
        for span in step.spans:
            positions = WINDOWED.window + span.stop - span.start
            rows = (positions + 2 * 15) // 16  # A row is partly used at each end.
            assert len(span.state_ids) <= rows * WINDOWED.row_blocks
            held.append(client.engine.load().held_blocks - len(span.block_ids))

    client.runner.on_launch = watch
    client.serve(text(0, 1500), 200)
    assert max(held) <= ((40 + 64 + 30) // 16 + 1) * 3 and held[-1] <= 4 * 3


def test_the_context_is_cut_to_what_fits_beside_two_states():
    assert client_of(RECURRENT, 30).engine.capacity.max_model_len == (30 - 21) * 16
    with pytest.raises(ValueError, match="--cache-tokens must be at least 352"):
        client_of(RECURRENT, 21)
