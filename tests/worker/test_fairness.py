"""What one tenant may notice of another, and a short prompt of a long one."""

import pytest

from benchmarks.fair_shares import CONTESTS, work_ratio
from tests.worker.test_engine import admission_order, run_steps
from tests.worker.test_founding_cases import EIGHT_PROMPTS, both_modes, text
from tests.worker.toy import Client
from warmfleet.worker.scheduling import dealer


def steps_to_first_token(client, answer):
    """Count the steps that were launched meanwhile, less the one that overlap launches ahead."""
    start = len(client.runner.steps)
    while not answer.tokens:
        client.step()
    return len(client.runner.steps) - start - client.runner.overlaps


def long_prompt(client):
    client.submit(text(0, 1500), tenant="heavy")


def many_choices(client):
    for number in range(2):
        client.submit(text(number, 8), 200, n=16, tenant="heavy")


def urgent_flood(client):
    for number in range(100):
        client.submit(text(number, 100), 50, tenant="heavy", priority=-(10**6))


def many_floods(client):
    for number in range(20):
        client.submit(text(number, 300), tenant=f"heavy {number}")


def displaced_choices(client):
    for number in range(4):
        client.submit(text(number, 8), 200, n=16, tenant="heavy", displaced=True)


def cached_scoring(client):
    client.serve(text(0, 1000), prompt_logprobs=1)
    client.submit(text(0, 1000), prompt_logprobs=1, tenant="heavy")


@both_modes
@pytest.mark.parametrize("weight", [1, 0.001])
@pytest.mark.parametrize(
    "heavy",
    [long_prompt, many_choices, urgent_flood, many_floods, displaced_choices, cached_scoring],
)
def test_short_chat_is_computed_in_the_next_step(heavy, weight, overlaps):
    client = Client(1024, overlaps=overlaps, max_running=32, max_batch_tokens=96)
    heavy(client)
    run_steps(client, 6)
    chat = client.submit(text(500, 20), 4, tenant="light", weight=weight, prompt_logprobs=1)
    assert steps_to_first_token(client, chat) == 1


@both_modes
@pytest.mark.parametrize("admission", ["optimistic", "reserve"])
@pytest.mark.parametrize(("n", "length"), [(8, 10), (1, 480)])
def test_short_chat_takes_blocks_from_a_tenant_that_has_them_all(n, length, admission, overlaps):
    client = Client(32, overlaps=overlaps, admission=admission)
    options = {"n": n, "tenant": "heavy", "sampling": {"temperature": 1.0}}
    heavy = client.submit(text(0, length), 512 // n - length, **options)
    run_steps(client, 28)
    chat = client.submit(text(1, 40), 4, tenant="light")
    assert steps_to_first_token(client, chat) == 1
    assert client.engine.load().total_preemptions > 0
    client.drain()
    client.check(heavy)


@both_modes
def test_tenants_settle_at_their_shares_with_no_preemption_undone(overlaps):
    client = Client(overlaps=overlaps, max_running=8)
    client.submit(text(0, 5), 100, n=16, tenant="first")
    run_steps(client, 4)
    client.submit(text(1, 5), 100, n=16, tenant="second", weight=3)
    run_steps(client, 60)
    running = [seq.group.request.tenant for seq in client.engine.scheduler.running]
    assert (running.count("second"), client.engine.load().total_preemptions) == (6, 6)


def test_streams_that_fill_the_budget_leave_some_to_another_tenants_prompt():
    client = Client(max_batch_tokens=32)
    client.submit(text(0, 5), 100, n=32, tenant="heavy")
    run_steps(client, 4)
    assert steps_to_first_token(client, client.submit(text(1, 12), tenant="light")) == 1


def test_growth_preempts_the_tenant_that_holds_most_whatever_its_priority():
    client = Client(16, growth_tokens=0)
    for number in range(6):
        client.submit(text(number, 16), 100, tenant="heavy", priority=-5)
    light = client.submit(text(9, 16), 60, tenant="light", priority=5)
    preempted = set()
    while not light.done:
        preempted |= {it.request_id for it in client.step().recomputed}
    assert preempted and light.request.id not in preempted


def test_prompt_that_does_not_fit_holds_up_no_other_tenant():
    client = Client(32)
    client.submit(text(0, 200), 100, tenant="heavy")
    large = client.submit(text(1, 400), tenant="large")
    run_steps(client, 5)
    assert large.admitted is None
    assert steps_to_first_token(client, client.submit(text(2, 20), tenant="light")) == 1


def test_room_is_kept_for_a_larger_prompt_while_small_ones_come_and_go():
    client = Client(64, growth_tokens=0)
    for number in range(300):
        client.submit(text(number, 40), 3 + number % 7, tenant="heavy")
    run_steps(client, 5)
    large = client.submit(text(500, 700), tenant="large")
    assert steps_to_first_token(client, large) < 12
    assert client.engine.load().total_preemptions == 0


def test_prompts_that_repeat_a_running_one_skip_turns_but_not_for_ever():
    client = Client(32, growth_tokens=0)
    client.submit(text(0, 200), 5, tenant="agent")
    client.step()
    large = client.submit(text(1, 400), tenant="large")
    turns = []
    while not large.done:
        turns.append(client.submit(text(0, 200) + text(2, 5), 5, tenant="agent"))
        client.step()
    assert 20 < len(turns) < 1000 and turns[20].cached >= 200
    assert client.engine.load().total_preemptions == 0


@pytest.mark.parametrize("name", ["Decode-heavy, 1 slot", "Short prompts against long ones"])
def test_weights_of_three_and_one_get_work_in_that_ratio(name):
    assert work_ratio(CONTESTS[name], 500, seed=0) == pytest.approx(3, rel=0.1)


def test_tenant_that_was_idle_has_banked_nothing():
    client = Client(1024, max_batch_tokens=64)
    client.submit(text(0, 5), 100, tenant="idle")
    busy = client.submit(text(1, 1500), tenant="busy")
    run_steps(client, 10)
    client.submit(text(2, 1500), tenant="idle")
    run_steps(client, 1)
    before = client.engine.groups[busy.request.id].seqs[0].num_computed
    run_steps(client, 4)
    assert 120 <= client.engine.groups[busy.request.id].seqs[0].num_computed - before <= 136


@both_modes
def test_short_prompt_passes_a_long_one_of_its_own_tenant(overlaps):
    client = Client(1024, overlaps=overlaps, max_batch_tokens=64)
    for number in range(3):
        client.submit(text(number, 600))
    run_steps(client, 2)
    assert steps_to_first_token(client, client.submit(text(9, 20), 2)) == 1


def test_long_prompt_keeps_half_of_the_budget_in_a_flood_of_short_ones():
    client = Client(1024, max_batch_tokens=64)
    long = client.submit(text(0, 640))
    for number in range(200):
        client.submit(text(number + 1, 10))
    assert 15 < steps_to_first_token(client, long) <= 20


def test_equal_long_prompts_go_one_after_another():
    client = Client(max_batch_tokens=64)
    answers = [client.submit(text(number, 320)) for number in range(3)]
    assert [steps_to_first_token(client, answer) for answer in answers] == [5, 5, 5]


def test_without_fairness_only_priority_and_arrival_count():
    client = Client(max_batch_tokens=64, fairness=False)
    for number, (length, priority) in enumerate([(500, 0), (500, 0), (5, 0), (500, -1)]):
        client.submit(text(number, length), tenant=str(number % 2), priority=priority)
    assert admission_order(client) == [3, 0, 1, 2]


@both_modes
def test_prefix_that_many_tenants_send_at_once_is_computed_once(overlaps):
    client = Client(overlaps=overlaps, max_batch_tokens=100)
    for number, prompt in enumerate(EIGHT_PROMPTS):
        client.submit(prompt, tenant=str(number))
    client.drain()
    assert client.num_computed == 736 + 8 * 24


def test_follower_spends_its_own_share_on_another_tenants_leader():
    client = Client(1024, max_batch_tokens=64)
    client.submit(text(0, 1000), tenant="heavy", priority=5)
    client.step()
    client.submit(text(1, 1500), tenant="heavy")  # This leaves the first with nothing.
    follower = client.submit(text(0, 1000)[:192] + text(2, 10), tenant="light")
    assert steps_to_first_token(client, follower) <= 6
    assert follower.cached == 192


def test_choices_of_a_long_prompt_start_over_several_steps(monkeypatch):
    monkeypatch.setattr(dealer, "MAX_LOOKUP_BLOCKS", 100)
    client = Client()
    answer = client.submit(text(0, 320), 10, n=20)
    running = []
    for _ in range(4):
        client.step()
        running.append(client.engine.load().num_running)
    assert running == [1, 6, 11, 16]
    client.drain()
    client.check(answer)


def test_choices_count_toward_the_queue_but_a_lone_request_always_enters():
    client = Client(max_waiting=8, max_running=1)
    wide, refused = client.submit([1], 2, n=128), client.submit([2])
    assert client.engine.load().num_waiting == 128
    client.drain()
    assert wide.failure is None and refused.failure.kind == "overloaded"
    answers = [client.submit([3], n=n) for n in (5, 4, 3)]
    client.drain()
    assert [answer.failure is None for answer in answers] == [True, False, True]


@pytest.mark.parametrize(("fairness", "failed"), [(True, [7, 8, 9, 13]), (False, [10, 11, 12, 13])])
def test_full_queue_gives_the_newest_places_to_a_tenant_below_its_share(fairness, failed):
    client = Client(max_waiting=9, max_running=1, fairness=fairness)
    answers = [client.submit([0], 5, tenant="heavy", weight=2)]
    client.step()  # It takes the slot.
    answers += [client.submit([number], tenant="heavy", weight=2) for number in range(9)]
    answers += [client.submit([number], tenant="light") for number in range(4)]
    client.drain()
    assert [answer.request.id for answer in answers if answer.failure] == failed
    assert {answers[number].failure.kind for number in failed} == {"overloaded"}


@pytest.mark.parametrize("order", [1, -1])
def test_request_that_fills_the_queue_is_served_beside_a_chat(order):
    client = Client(max_waiting=8)
    calls = [("heavy", 4), ("heavy", 4), ("light", 1)][::order]
    answers = [client.submit([1], n=n, tenant=tenant) for tenant, n in calls]
    client.drain()
    for answer in answers:
        client.check(answer)


def test_request_that_has_begun_is_never_pushed_out():
    client = Client(max_waiting=4, max_running=1)
    begun = client.submit([1], 5, n=8, tenant="heavy")
    client.step()
    displaced = client.submit([2], tenant="heavy", displaced=True)
    light = client.submit([3], tenant="light")
    client.drain()
    for answer in begun, displaced, light:
        client.check(answer)


@pytest.mark.parametrize("weight", [0, -1, float("nan"), float("inf")])
def test_bad_weight_fails_only_its_request(weight):
    client = Client()
    bad = client.submit([1], weight=weight)
    client.serve([2])
    assert "weight" in bad.failure.message
