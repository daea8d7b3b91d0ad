"""Faults that other servers have had, and the counting rules, with the right value for each."""

from itertools import accumulate
from random import Random

import pytest

from tests.worker.toy import ROOT, Client, uncached_scores

both_modes = pytest.mark.parametrize("overlaps", [False, True])


def text(seed, length):
    """Texts with different seeds share no token."""
    return Random(seed).choices(range(1000 * seed + 1000, 1000 * seed + 2000), k=length)


def hit_rate(answers):
    admitted = [answer for answer in answers if answer.admitted]
    queries = sum(len(answer.request.tokens) for answer in admitted)
    return round(100 * sum(answer.cached for answer in admitted) / queries, 1)


EIGHT_PROMPTS = [text(0, 736) + text(number, 24) for number in range(1, 9)]


def test_like_prompts_one_after_another_give_the_exact_series():
    client = Client()
    answers = ([client.serve(prompt, 4)] for prompt in EIGHT_PROMPTS)
    rates = [hit_rate(so_far) for so_far in accumulate(answers)]
    assert rates == [0.0, 48.4, 64.6, 72.6, 77.5, 80.7, 83.0, 84.7]


@both_modes
def test_waiting_request_is_counted_only_when_admitted(overlaps):
    client = Client(overlaps=overlaps, max_running=7)
    answers = [client.submit(prompt, 30) for prompt in EIGHT_PROMPTS]
    for _ in range(3):
        client.step()
    for _ in range(25):
        client.step()
        assert (hit_rate(answers), client.engine.load().num_waiting) == (83.0, 1)
    client.drain()
    assert hit_rate(answers) == 84.7


@both_modes
@pytest.mark.parametrize("max_batch_tokens", [100, 2048])
def test_identical_prompts_at_once_are_computed_once(overlaps, max_batch_tokens):
    client = Client(overlaps=overlaps, max_batch_tokens=max_batch_tokens)
    answers = [client.submit(EIGHT_PROMPTS[0]) for _ in range(8)]
    client.drain()
    assert [answer.cached for answer in answers] == [0] + 7 * [759]
    assert client.num_computed == 760 + 7


@both_modes
@pytest.mark.parametrize("num_shared", [1, 120])
@pytest.mark.parametrize(("num_blocks", "num_host_blocks"), [(64, 0), (14, 32), (14, 14)])
def test_conversations_keep_their_own_tails(num_shared, num_blocks, num_host_blocks, overlaps):
    client = Client(num_blocks, num_host_blocks, overlaps, max_running=1)
    first, second = (text(0, num_shared) + text(number, 200 - num_shared) for number in (1, 2))
    client.serve(first, 5)
    assert client.serve(second, 5).cached == num_shared
    third = client.serve([*first, 7, 7], 5)
    assert third.cached == 200
    assert (third.admitted.host > 0) == (num_host_blocks > 0)
    assert client.serve([*second, 7], 5).cached == 200


@both_modes
def test_blocks_on_their_way_to_the_host_are_hit(overlaps):
    client = Client(16, 32, overlaps)
    client.serve(text(1, 64))
    client.serve(text(2, 192))
    client.submit(text(3, 64))  # Evicts the first prompt, in the very step that admits the next.
    again = client.submit([*text(1, 64), 7])
    client.step()
    copies = client.runner.steps[-1].copies
    leaving = {copy.target for copy in copies if copy.target.tier == "host"}
    assert leaving & {copy.source for copy in copies}
    client.drain()
    assert again.admitted.host == 64
    client.check(again)


def test_cached_but_unheld_blocks_cost_memory_and_no_compute():
    client = Client(max_batch_tokens=64)
    prompts = [text(number, 64) for number in range(8)]
    for prompt in prompts:
        client.serve(prompt)
    for prompt in prompts:
        client.submit(prompt, 2)
    assert [admitted.cached for admitted in client.step().admitted] == 8 * [63]
    assert client.engine.load().held_blocks == 8 * 4


@pytest.mark.parametrize(("num_blocks", "num_admitted"), [(11, 1), (12, 2)])
def test_reserve_sets_six_blocks_aside_although_three_are_cached(num_blocks, num_admitted):
    client = Client(num_blocks, admission="reserve")
    for number in range(2):
        client.serve(text(number, 64))
    for number in range(2):
        client.submit(text(number, 64), 32)
    assert len(client.step().admitted) == num_admitted


def test_cached_blocks_that_another_request_holds_cost_no_memory():
    client = Client(9, admission="reserve")
    client.serve(text(0, 64))
    for _ in range(3):
        client.submit(text(0, 64), 32)
    assert len(client.step().admitted) == 2  # Six blocks, and three more.


@both_modes
@pytest.mark.parametrize("length", [1, 2, 16, 17, 100])
def test_prompt_is_scored_again_from_the_cache(length, overlaps):
    client = Client(overlaps=overlaps, max_batch_tokens=24)
    prompt = text(0, length)
    first, second = (client.serve(prompt, prompt_logprobs=1) for _ in range(2))
    assert first.scores == second.scores == uncached_scores(prompt)
    assert (first.cached, second.cached, client.num_computed) == (0, length - 1, length + 1)
    scorings = [scoring for step in client.runner.steps for scoring in step.scorings]
    assert all(scoring.stop - scoring.start <= 24 for scoring in scorings)


def test_blocks_that_were_never_scored_are_computed_and_not_reported():
    client = Client()
    prompt = text(0, 100)
    client.serve(prompt)
    client.serve(prompt[:40], prompt_logprobs=1)
    assert client.serve(prompt, prompt_logprobs=1).cached == 40
    assert client.serve(prompt, prompt_logprobs=1).cached == 99


def test_scored_tail_replaces_the_unscored_one_that_a_stream_holds():
    client = Client()
    stream = client.submit(text(0, 10), 50)
    client.step()
    client.serve(text(0, 10), prompt_logprobs=1)
    client.check(stream)
    assert client.serve(text(0, 10), prompt_logprobs=1).cached == 9


@pytest.mark.parametrize(("num_host_blocks", "cached"), [(0, 0), (64, 99)])
def test_scores_stay_right_after_blocks_are_recycled(num_host_blocks, cached):
    client = Client(8, num_host_blocks)
    client.serve(text(0, 100), prompt_logprobs=1)
    for number in (1, 2, 3):
        client.serve(text(number, 120), prompt_logprobs=number % 2 or None)
    assert client.serve(text(0, 100), prompt_logprobs=1).cached == cached


@both_modes
def test_preemption_is_no_hit_and_changes_no_answer(overlaps):
    client = Client(32, overlaps=overlaps, admission="optimistic")
    answers = [client.submit(text(number, 40), 120) for number in range(16)]
    client.drain()
    assert client.engine.load().total_preemptions > 0
    assert sum(answer.recomputed for answer in answers) > 0
    assert client.num_computed == 16 * (40 + 119) + sum(answer.recomputed for answer in answers)
    for answer in answers:
        assert answer.cached == 0
        client.check(answer)


@both_modes
@pytest.mark.parametrize("cache_prompt", [True, False])
@pytest.mark.parametrize("max_running", [1, 8])
def test_four_choices_count_and_compute_the_prompt_once(max_running, cache_prompt, overlaps):
    client = Client(overlaps=overlaps, max_running=max_running)
    sampling = {"temperature": 1.0}
    answer = client.serve(text(0, 100), 10, n=4, sampling=sampling, cache_prompt=cache_prompt)
    assert len({tuple(tokens) for tokens in answer.tokens.values()}) == 4
    assert (answer.cached, answer.recomputed, client.num_computed) == (0, 0, 100 + 4 * 9)


def test_salts_never_share_even_when_their_hashes_collide():
    client = Client()
    client.hashes = lambda root, tokens: [0] * (len(tokens) // 16)
    roots = [b"a", b"a", b"b", ROOT]
    assert [client.serve(text(0, 100), root=root).cached for root in roots] == [0, 99, 0, 0]
    assert client.serve(text(1, 100)).cached == 0


def test_handed_over_prefix_is_a_peer_hit_once():
    giver, taker = Client(), Client()
    prompt = text(0, 64)
    giver.serve(prompt)
    hashes = giver.hashes(ROOT, prompt)
    num_blocks, data = giver.engine.export_blocks(ROOT, prompt, hashes, 0, 100)
    assert taker.engine.import_blocks(ROOT, prompt, hashes, 0, num_blocks, data, 0) == 4
    assert taker.serve(prompt, 5).admitted[1:] == (0, 0, 63)
    assert taker.serve(prompt, 5).admitted[1:] == (63, 0, 0)
