import gc
import subprocess
import sys

import pytest

from tests.worker.invariants import snapshot
from tests.worker.test_founding_cases import both_modes, text
from tests.worker.toy import ROOT, Client, entries_of, to_bytes
from warmfleet.worker.protocol import Choice
from warmfleet.worker.scheduling.fast_forward import num_plain_steps, skip_steps
from warmfleet.worker.scheduling.waiting import MAX_OVERTAKEN
from warmfleet.worker.step import Drawn, StepResult


def run_steps(client, num_steps):
    for _ in range(num_steps):
        client.step()


def admission_order(client):
    order = []
    while client.engine.busy:
        order += [admitted.request_id for admitted in client.step().admitted]
    return order


def test_engine_imports_without_torch():
    code = "import sys, warmfleet.worker.engine; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("num_shared", [0, 1, 15, 16, 17, 39, 40])
def test_hit_is_exact_to_the_token(num_shared):
    client = Client()
    client.serve(text(0, 40))
    assert client.serve(text(0, 40)[:num_shared] + text(1, 20)).cached == num_shared


def test_generated_tokens_are_hit_and_announced_under_the_routers_hashes():
    client = Client()
    turn = text(0, 20) + client.serve(text(0, 20), 30).tokens[0]
    assert client.engine.take_events() == (client.hashes(ROOT, turn), [])
    assert client.serve([*turn, 7]).cached == 49  # The last token drawn was never computed.


@pytest.mark.parametrize("cache_prompt, queued", [(True, 160 + 5 * 10), (False, 5 * 170)])
def test_a_text_that_waiting_prompts_share_is_queued_once(cache_prompt, queued):
    client = Client()
    for number in range(5):
        client.submit(text(0, 160) + text(number + 1, 10), cache_prompt=cache_prompt)
    assert client.engine.load().queued_tokens == queued


def test_a_text_that_an_admitted_prompt_computes_leaves_the_queue_of_those_behind_it():
    client = Client(max_running=1)
    for number in range(5):
        client.submit(text(0, 160) + text(number + 1, 10), 5)
    client.step()
    assert client.engine.load().queued_tokens == 4 * 10


def test_best_of_many_partial_siblings_is_found():
    client = Client(512)
    for number in range(400):
        client.serve([1, 2, number % 20, number, 5])
    assert client.serve([1, 2, 3, 203, 5, 6]).cached == 5


def test_growing_chat_leaves_no_stale_partial_blocks():
    client = Client()
    for length in range(1, 41):
        client.serve(text(0, length))
    assert client.engine.load().cached_blocks == 3


def test_lookup_leaves_eviction_order_unchanged():
    client = Client(4)
    old, new = text(0, 32), text(1, 32)
    client.serve(old)
    client.serve(new)
    before = snapshot(client.engine)
    assert client.engine.cached_blocks(ROOT, old, client.hashes(ROOT, old)) == 2
    assert client.engine.export_blocks(ROOT, old, client.hashes(ROOT, old), 1, 9)[0] == 1
    assert snapshot(client.engine) == before
    client.serve(text(2, 32))
    assert client.serve(new).cached == 31


def test_prompt_that_fills_the_cache_still_gets_a_full_hit():
    client = Client(4)
    assert [client.serve(text(0, 63)).cached for _ in range(2)] == [0, 62]


@pytest.mark.parametrize(("length", "max_tokens"), [(64, 1), (65, 0), (1000, 5)])
def test_prompt_that_can_never_fit_is_refused_at_once(length, max_tokens):
    client = Client(4, max_model_len=4096)
    answer = client.submit(text(0, length), max_tokens)
    client.step()
    assert answer.failure.kind == "invalid"
    assert "maximum context length is 64 tokens" in answer.failure.message
    assert not client.engine.busy


def test_sequence_ends_with_length_at_the_models_limit():
    answer = Client(max_model_len=50).serve(text(0, 40), 1000)
    assert (len(answer.tokens[0]), answer.finishes[0]) == (10, "length")


def test_zero_max_tokens_only_warms_the_cache():
    client = Client()
    assert client.serve(text(0, 40), 0, n=2).tokens == {0: [], 1: []}
    assert client.serve(text(0, 41)).cached == 40


def test_full_queue_refuses_the_newcomer():
    client = Client(max_waiting=2)
    answers = [client.submit(text(number, 20)) for number in range(3)]
    client.drain()
    assert [answer.failure and answer.failure.kind for answer in answers][1:] == [
        None,
        "overloaded",
    ]


def test_resumed_choices_continue_unbroken_and_count_only_the_prompt():
    client, prompt, sampling = Client(), text(0, 40), {"temperature": 1.0}
    whole = client.serve(prompt, 20, n=2, sampling=sampling).tokens
    choices = [Choice(0, whole[0][:7]), Choice(1, whole[1][:3])]
    for worker, cached in (Client(), 0), (client, 39):
        rest = worker.serve(prompt, 20, sampling=sampling, choices=choices)
        assert (rest.tokens, rest.cached) == ({0: whole[0][7:], 1: whole[1][3:]}, cached)


@both_modes
def test_long_prefill_does_not_stall_a_stream(overlaps):
    client = Client(overlaps=overlaps, max_batch_tokens=32)
    stream = client.submit(text(0, 5), 100)
    run_steps(client, 2)
    long = client.submit(text(1, 1000))
    while not long.done:
        before = len(stream.tokens[0])
        client.step()
        assert len(stream.tokens[0]) == before + 1


def test_lower_priority_number_goes_first():
    client = Client(max_running=1)
    for number, priority in enumerate([5, 0, -3, 0]):
        client.submit(text(number, 20), priority=priority)
    assert admission_order(client) == [2, 1, 3, 0]


def test_urgent_request_passes_a_long_prefill():
    client = Client(max_batch_tokens=32)
    client.submit(text(0, 1000))
    client.step()
    urgent = client.submit(text(1, 20), priority=-1)
    client.step()
    assert urgent.done


@pytest.mark.parametrize("already_running", [False, True])
def test_endless_urgent_traffic_starves_nobody(already_running):
    client = Client(max_batch_tokens=16)
    patient = client.submit(text(0, 64), priority=10**9)
    run_steps(client, already_running)
    for number in range(MAX_OVERTAKEN + 8):  # It then gets half of each step, at least.
        client.submit(text(number + 1, 16), priority=-1)
        client.step()
    assert patient.done


def test_preemption_takes_the_lowest_priority():
    client = Client(12, admission="optimistic")
    patient = client.submit(text(0, 16), 150, priority=1)
    client.step()
    urgent = client.submit(text(1, 16), 150)
    client.drain()
    assert urgent.recomputed == 0 < patient.recomputed < 96  # What stayed cached is reused.


def test_follower_stops_waiting_when_the_leader_is_aborted():
    client = Client(max_batch_tokens=64)
    leader = client.submit(text(0, 200))
    follower = client.submit(text(0, 210), priority=0)
    run_steps(client, 2)
    client.engine.abort(leader.request.id)
    client.drain()
    assert follower.cached == 128
    client.check(follower)


def test_request_behind_a_follower_is_not_held_up():
    client = Client()
    for prompt in text(0, 100), text(0, 110), text(1, 100):
        client.submit(prompt)
    assert [admitted.request_id for admitted in client.step().admitted] == [0, 2]


def test_request_behind_a_compiling_grammar_is_not_held_up():
    client = Client()
    client.runner.compiling.add("slow")
    slow, quick = client.submit([1], sampling={"grammar": "slow"}), client.submit([2])
    run_steps(client, 3)
    assert quick.done and slow.admitted is None
    client.runner.compiling.clear()
    client.step()
    assert slow.done


@both_modes
def test_sequence_without_its_mask_sits_out_and_holds_up_nobody(overlaps):
    client = Client(overlaps=overlaps)
    slow, quick = client.submit(text(0, 14), 20), client.submit(text(1, 14), 20)
    run_steps(client, 3)
    client.runner.masking.add(0)
    run_steps(client, 30)
    assert quick.done and len(slow.tokens[0]) == 3 and client.engine.busy
    client.runner.masking.clear()
    client.drain()
    client.check(slow)
    assert slow.recomputed == 0


@both_modes
def test_paused_request_blocks_nobody_and_resumes_unchanged(overlaps):
    client = Client(4, overlaps=overlaps, max_running=1, admission="reserve")
    slow = client.submit(text(0, 20), 40)
    run_steps(client, 5)
    client.engine.pause(slow.request.id, True)
    client.serve(text(1, 60))
    assert len(slow.tokens[0]) == 5
    client.engine.pause(slow.request.id, False)
    client.drain()
    client.check(slow)


def test_next_step_is_launched_before_the_last_is_collected():
    client = Client(overlaps=True)
    in_flight = []
    client.runner.on_launch = lambda step: in_flight.append(len(client.runner.in_flight))
    client.serve(text(0, 20), 5)
    assert in_flight == [0, 1, 1, 1, 1]


def test_aborted_request_keeps_its_blocks_until_its_step_lands():
    client = Client(overlaps=True)
    answer = client.submit(text(0, 20), 50)
    run_steps(client, 3)
    client.engine.abort(answer.request.id)
    assert client.engine.load().held_blocks == 2
    assert not client.step().outputs
    assert client.engine.load().held_blocks == 0 and not client.engine.busy


def test_sequence_from_the_host_starts_a_step_after_its_copies():
    client = Client(8, 16, overlaps=True)
    client.serve(text(0, 40))
    client.serve(text(1, 127))
    client.submit(text(2, 5), 20)
    client.step()
    client.submit(text(0, 40))
    run_steps(client, 2)
    copying, computing = client.runner.steps[-2:]
    assert any(copy.source.tier == "host" for copy in copying.copies)
    assert (len(copying.spans), len(computing.spans)) == (1, 2)


def flood(client):
    for _ in range(4):
        client.serve(text(100 + len(client.answers), 60))


@pytest.mark.parametrize("eviction", ["lru", "conversation"])
def test_retained_prefix_outlives_newer_ones_until_its_time_is_up(eviction):
    client = Client(8, eviction=eviction)
    client.serve(text(0, 40), retain_s=300)
    flood(client)
    assert client.serve(text(0, 40)).cached == 39
    client.now_s += 300
    flood(client)
    assert client.serve(text(0, 40)).cached == 0


@pytest.mark.parametrize(("retain_tokens", "cached"), [(None, 64), (20, 32), (0, 0)])
def test_retention_is_capped(retain_tokens, cached):
    client = Client(8, retained_share=0.5)
    client.serve(text(0, 120), retain_s=300, retain_tokens=retain_tokens)
    flood(client)
    assert client.serve(text(0, 120)).cached == cached


def test_retention_never_blocks_a_request():
    client = Client(8)
    client.serve(text(0, 64), retain_s=300)
    client.serve(text(1, 127))
    assert client.serve(text(0, 64)).cached == 0


def test_opting_out_neither_reads_nor_writes_the_cache():
    client = Client()
    client.serve(text(0, 40))
    client.engine.take_events()
    assert client.serve(text(0, 100), 20, cache_prompt=False).cached == 0
    assert client.engine.take_events() == ([], [])
    assert client.serve(text(0, 100)).cached == 40


@both_modes
def test_reset_empties_every_tier_and_spares_running_requests(overlaps):
    client = Client(8, 16, overlaps)
    client.serve(text(0, 120))
    running = client.submit(text(1, 40), 30)
    run_steps(client, 3)
    stored = client.engine.take_events().stored
    client.engine.reset_cache()
    client.drain()
    client.check(running)
    assert client.engine.take_events() == ([], stored)
    assert not any(client.engine.load())
    assert client.serve(text(1, 40)).cached == 0


def test_import_takes_only_what_is_missing_and_reachable():
    client, prompt = Client(), text(0, 80)
    hashes, data = client.hashes(ROOT, prompt), to_bytes(entries_of(prompt))
    assert client.engine.import_blocks(ROOT, prompt, hashes, 1, 4, data[128:], None) == 0
    client.serve(prompt[:32])
    with pytest.raises(ValueError):
        client.engine.import_blocks(ROOT, prompt, hashes, 1, 4, data[:64], None)
    assert client.engine.load().held_blocks == 0
    assert client.engine.import_blocks(ROOT, prompt, hashes, 1, 4, data[128:], 1) == 3
    assert client.serve([*prompt, 7]).admitted[1:] == (32, 0, 48)


def test_hottest_prefixes_are_the_latest_used():
    client = Client()
    for number in 0, 1, 2, 0:
        client.serve(text(number, 40))
    assert client.engine.hottest_prefixes(3) == [(ROOT, text(0, 32)), (ROOT, text(2, 16))]


def test_skipping_plain_steps_equals_taking_them():
    skipping, stepping = clients = [Client(cache_outputs=False) for _ in range(2)]
    for client in clients:
        client.submit(text(0, 20), 30)
        client.step()
    assert num_plain_steps(skipping.engine) == 12  # Up to the end of its second block.
    skip_steps(skipping.engine, 12)
    run_steps(stepping, 12)
    assert skipping.engine.load() == stepping.engine.load()


def test_huge_prompts_need_no_recursion_and_no_object_for_each_block():
    client = Client(8000, 8000, max_batch_tokens=200_000)
    client.runner.launch = lambda step: None
    client.runner.collect = lambda: StepResult([Drawn(0)], [])
    gc.collect()
    num_objects = len(gc.get_objects())
    answers = []
    for number, cache_prompt in (0, True), (1, True), (2, False), (0, True):
        answers.append(client.submit(text(number, 100_000), cache_prompt=cache_prompt))
        client.drain()
    assert answers[-1].cached > 50_000
    assert len(client.engine.hottest_prefixes(6000)[0][1]) == 96_000
    assert len(gc.get_objects()) - num_objects < 1000
