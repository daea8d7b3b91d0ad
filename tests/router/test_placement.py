from collections import Counter
from random import Random

import pytest

from warmfleet.router.backend import Sources
from warmfleet.router.routing.placement import Placer
from warmfleet.router.routing.rules import PULL_RETRY_S, RateEstimate
from warmfleet.worker.protocol import (
    Admitted,
    Capacity,
    DiskUse,
    Load,
    disk_hash,
    hash_blocks,
    state_hash,
)

BLOCK = 16
CAPACITY = Capacity(BLOCK, 8192, 0, 65536, 256)
BUSY = Load(num_running=4, queued_tokens=200_000)


def text(seed, length):
    return Random(seed).choices(range(50_000), k=length)


def hashes(tokens):
    return hash_blocks(b"root", tokens, BLOCK)


def fleet(size, indexed=True, capacity=CAPACITY, **options):
    placer = Placer(BLOCK, **options)
    for number in range(size):
        placer.add_worker(f"w{number}", capacity)
        if indexed:
            placer.index.replace(f"w{number}", [])
    return placer


def place(placer, tokens, now_s=0.0, **options):
    return placer.place(hashes(tokens), len(tokens), now_s, **options)


def complete(placer, placement):
    placer.first_token(placement)
    placer.finish(placement)
    return placement


def serve(placer, tokens, **options):
    return complete(placer, place(placer, tokens, **options))


def admit(placer, placement, device=0, host=0, peer=0):
    return placer.admit(placement, Admitted(1, device, host, peer))


@pytest.mark.parametrize("indexed", [True, False])
@pytest.mark.parametrize("system_tokens", [0, 1000])
def test_each_later_turn_follows_its_chat_before_the_index_has_heard(indexed, system_tokens):
    placer, random = fleet(4, indexed), Random(0)
    chats = {chat: text("system", system_tokens) + text(chat, 50) for chat in range(20)}
    homes = {}
    for turn in range(5):
        placements = {chat: place(placer, chats[chat]) for chat in random.sample(range(20), 20)}
        for chat, placement in placements.items():
            assert homes.setdefault(chat, placement.worker_id) == placement.worker_id
            if turn:
                assert placement.expected_tokens == (len(chats[chat]) - 70) // BLOCK * BLOCK
            complete(placer, placement)
            chats[chat] += text(f"{chat} {turn}", 70)
    assert len(set(homes.values())) == 4


@pytest.mark.parametrize("indexed", [True, False])
@pytest.mark.parametrize("seed", range(5))
def test_unrelated_prompts_in_one_instant_spread_evenly(indexed, seed):
    placer = fleet(4, indexed)
    counts = Counter(place(placer, text(f"{seed} {n}", 1000)).worker_id for n in range(64))
    assert all(12 <= counts[f"w{number}"] <= 20 for number in range(4))


def test_routers_that_cannot_see_each_other_do_not_herd():
    routers = [fleet(8) for _ in range(8)]
    counts = Counter(place(routers[n % 8], text(n, 2000)).worker_id for n in range(32))
    assert len(counts) >= 7
    assert max(counts.values()) <= 8


def test_routers_that_know_of_each_other_share_out_the_emptiest_workers():
    routers = [fleet(8) for _ in range(4)]
    for seat, placer in enumerate(routers):
        placer.set_routers(f"r{seat}", ["r0", "r1", "r2", "r3"])
        for placement in [place(placer, text(f"burst {n}", 2000)) for n in range(8)]:
            complete(placer, placement)
        for number in range(8):
            placer.report(f"w{number}", Load(queued_tokens=1000 * number))
    chosen = [place(placer, text(seat, 2000)).worker_id for seat, placer in enumerate(routers)]
    assert chosen == ["w0", "w1", "w2", "w3"]


def test_a_document_that_is_asked_about_now_and_then_stays_on_one_worker():
    placer, document, homes = fleet(4), text("document", 320), set()
    for n in range(600):
        placement = serve(placer, (document if n % 50 == 0 else []) + text(n, 40))
        if n % 50 == 0:
            homes.add(placement.worker_id)
    assert len(homes) == 1


def homes_by_hash(num_workers, warm_up):
    placer, system = fleet(num_workers, indexed=False), text("system", 500)
    for n in range(num_workers + 1):
        serve(placer, system + text(f"{warm_up} {n}", 50))
    return [serve(placer, system + text(chat, 50)).worker_id for chat in range(400)]


def test_without_an_index_routers_agree_and_chats_spread():
    homes = homes_by_hash(4, "one router")
    assert homes == homes_by_hash(4, "another")
    assert all(70 <= count <= 130 for count in Counter(homes).values())


def test_an_added_worker_takes_only_its_share_of_the_chats():
    pairs = zip(homes_by_hash(4, "a"), homes_by_hash(5, "a"), strict=True)
    moved = [after for before, after in pairs if before != after]
    assert set(moved) == {"w4"}
    assert 55 <= len(moved) <= 105


@pytest.mark.parametrize("num_workers", [4, 16])
@pytest.mark.parametrize("tail_tokens", [0, 5, 100])
def test_a_hot_prefix_spreads(num_workers, tail_tokens):
    placer, prefix = fleet(num_workers), hashes(text("hot", 8000))
    placer.index.replace("w0", prefix)
    tails = (hash_blocks(prefix[-1], text(n, tail_tokens), BLOCK) for n in range(480))
    counts = Counter(placer.place(prefix + tail, 8000 + tail_tokens, 0).worker_id for tail in tails)
    assert max(counts.values()) <= 2 * 480 / num_workers


def test_a_burst_on_a_long_new_text_spreads_only_once_it_can_be_pulled():
    placer, document = fleet(4), text("document", 8000)
    [first] = {place(placer, document + text(n, 100)).worker_id for n in range(16)}
    placer.index.apply(first, hashes(document), [])
    later = [place(placer, document + text(n, 100)) for n in range(16, 19)]
    assert {placement.pull_from for placement in later} == {first}


@pytest.mark.parametrize(("evicted", "is_copied"), [(False, True), (True, False)])
def test_a_hot_prefix_is_copied_less_readily_while_evictions_cost_hits(evicted, is_copied):
    placer, document, other = fleet(8), text("document", 4000), text("other", 4000)
    if evicted:
        placer.index.apply("w1", hashes(other), [])
        placer.index.apply("w1", [], hashes(other))
    placement = place(placer, other)
    admit(placer, placement)
    placer.finish(placement)
    placer.index.apply("w0", hashes(document), [])
    for n in range(4):
        serve(placer, document + text(n, 100))
    placer.report("w0", Load(queued_tokens=20_000))
    assert (place(placer, document + text(9, 100)).pull_from == "w0") == is_copied


@pytest.mark.parametrize(
    ("disk_tokens_per_s", "queued_tokens", "chosen", "hit"),
    [(1e5, 0, "w0", 3984), (1e5, 4000, "w1", 3984), (2e3, 4000, "w0", 3984), (500, 1e5, "w1", 0)],
)
def test_a_disk_costs_what_it_was_measured_at(disk_tokens_per_s, queued_tokens, chosen, hit):
    placer, tokens = fleet(2, kv_pull=False), text(0, 3999)
    placer.index.replace("w0", hashes(tokens))
    placer.index.replace("w1", map(disk_hash, hashes(tokens)))
    placer.report("w0", Load(queued_tokens=queued_tokens))
    placer.report("w1", Load(prefill_tokens_per_s=1000))
    placer.report_disk("w1", DiskUse(0, 1 << 30, disk_tokens_per_s))
    placement = place(placer, tokens)
    assert (placement.worker_id, placement.expected_tokens) == (chosen, hit)


@pytest.mark.parametrize("end, hit", [(None, 4000), ("one aborts", 4000), ("both abort", 0)])
def test_a_prefix_that_is_evicted_under_waiting_prompts_is_expected_while_one_waits(end, hit):
    placer, document = fleet(4), text("document", 4000)
    placer.index.apply("w2", hashes(document), [])
    waiting = [place(placer, document + text(number, 40)) for number in range(2)]
    assert {placement.worker_id for placement in waiting} == {"w2"}
    for evicted in (hashes(document)[100:], hashes(document)[:100]):
        placer.index.apply("w2", [], evicted)
    for placement in waiting[: {None: 0, "one aborts": 1, "both abort": 2}[end]]:
        placer.finish(placement)
    placement = place(placer, document + text("third", 40))
    assert placement.expected_tokens == hit
    assert placement.worker_id == "w2" or not hit


def test_a_prefix_that_is_evicted_after_its_prompt_was_computed_is_not_expected():
    placer, document = fleet(4), text("document", 4000)
    placer.index.apply("w2", hashes(document), [])
    placer.first_token(place(placer, document + text(0, 5)))
    placer.index.apply("w2", [], hashes(document))
    assert place(placer, document + text(1, 5)).expected_tokens == 0


def test_a_repeated_prompt_stays_where_it_is_on_an_idle_fleet():
    placer = fleet(4)
    for length in (5, 16, 100):
        assert len({serve(placer, text(length, length)).worker_id for _ in range(20)}) == 1


def test_prompts_shorter_than_a_block_spread_by_load():
    placer = fleet(4)
    assert set(Counter(place(placer, [1, 2, 3]).worker_id for _ in range(20)).values()) == {5}


def test_a_new_router_finds_every_prefix_in_the_index():
    placer, prompts = Placer(BLOCK), [text(n, 65) for n in range(100)]
    for n, tokens in enumerate(prompts):
        placer.index.apply(f"w{n % 4}", hashes(tokens), [])
    for number in range(4):
        placer.add_worker(f"w{number}", CAPACITY)
    placements = [place(placer, tokens) for tokens in prompts]
    assert [(p.worker_id, p.expected_tokens) for p in placements] == [
        (f"w{n % 4}", 64) for n in range(100)
    ]


@pytest.mark.parametrize("indexed", [True, False])
def test_no_hit_is_expected_after_a_reset(indexed):
    placer, tokens = fleet(2, indexed), text(0, 100)
    worker_id = serve(placer, tokens).worker_id
    if indexed:
        placer.index.apply(worker_id, hashes(tokens), [])
        placer.index.apply(worker_id, [], hashes(tokens))
    else:
        placer.forget(worker_id)
    assert place(placer, tokens).expected_tokens == 0


def test_a_removed_worker_gets_nothing_and_its_placements_still_finish():
    placer, tokens = fleet(2), text(0, 100)
    first = place(placer, tokens)
    placer.remove_worker(first.worker_id)
    placer.report(first.worker_id, BUSY)
    second = place(placer, tokens)
    placer.finish(first)
    assert (second.worker_id != first.worker_id, second.expected_tokens) == (True, 0)
    assert place(placer, tokens, exclude={second.worker_id}) is None


def test_requests_that_end_at_any_stage_leave_no_load_behind():
    placer = fleet(4)
    placements = [place(placer, text(n, 300)) for n in range(200)]
    assert sum(placer.num_booked(f"w{number}") for number in range(4)) == 200
    for n, placement in enumerate(placements):
        for stage in [placer.received, lambda p: admit(placer, p), placer.first_token][: n % 4]:
            stage(placement)
        placer.finish(placement)
    assert {(p.worker.num_booked, p.worker.queued_tokens) for p in placements} == {(0, 0)}
    assert [place(placer, text(n, 300)).expected_tokens for n in range(4)] == [0, 0, 0, 288]


def test_without_an_index_the_memory_of_prompts_is_bounded_by_the_cache():
    placer = fleet(1, indexed=False, capacity=CAPACITY._replace(num_blocks=100))
    for n in range(100):
        serve(placer, text(n, 161))
    assert place(placer, text(95, 161)).expected_tokens == 160
    assert place(placer, text(75, 161)).expected_tokens == 0


def test_a_prompt_goes_where_it_fits():
    placer = fleet(3, capacity=CAPACITY._replace(max_model_len=100))
    placer.add_worker("large", CAPACITY)
    placer.report("large", BUSY)
    assert place(placer, text(0, 200)).worker_id == "large"


def test_a_noisy_rate_does_not_outweigh_a_short_queue():
    placer = fleet(2)
    placer.report("w0", Load(queued_tokens=1000, prefill_tokens_per_s=100))
    placer.report("w1", Load(queued_tokens=4000, prefill_tokens_per_s=1000))
    assert {serve(placer, text(n, 100)).worker_id for n in range(10)} == {"w0"}


def busy_holder(tokens, load=Load(), **options):  # noqa: B008
    placer = fleet(2, **options)
    placer.index.replace("w0", hashes(tokens))
    placer.report("w0", BUSY)
    placer.report("w1", load)
    return placer


def test_a_worker_that_has_never_pulled_pulls_from_a_busy_holder():
    tokens = text(0, 4000)
    placement = place(busy_holder(tokens[:3200]), tokens)
    assert (placement.worker_id, placement.pull_from, placement.pull_blocks) == ("w1", "w0", 200)
    assert placement.expected_tokens == 3200


def test_nothing_is_pulled_if_pulls_are_off_or_the_prefix_is_short():
    tokens = text(0, 4000)
    assert place(busy_holder(tokens, kv_pull=False), tokens).pull_from is None
    assert place(busy_holder(tokens[:64]), tokens).pull_from is None


def test_a_worker_that_is_short_of_memory_does_not_pull():
    tokens = text(0, 4000)
    placement = place(busy_holder(tokens, Load(held_blocks=CAPACITY.num_blocks // 2)), tokens)
    assert (placement.worker_id, placement.pull_from) == ("w1", None)


def test_a_slow_pull_stops_pulls_until_the_next_trial():
    tokens = text(0, 4000)
    placer = busy_holder(tokens, Load(prefill_tokens_per_s=1000, pull_tokens_per_s=500))
    sources = []
    for now_s in (0, 1, PULL_RETRY_S - 1, PULL_RETRY_S, PULL_RETRY_S + 1):
        placement = place(placer, tokens, now_s)
        placer.finish(placement)
        sources.append(placement.pull_from)
    assert sources == ["w0", None, None, "w0", None]


@pytest.mark.parametrize(
    ("estimate", "load", "source"),
    [
        (RateEstimate(1000, 50_000), Load(), "w0"),
        (RateEstimate(30_000, 8000), Load(), None),
        (RateEstimate(30_000, 8000), Load(prefill_tokens_per_s=2000), "w0"),
        (RateEstimate(30_000, 8000), Load(pull_tokens_per_s=90_000), "w0"),
        (RateEstimate(1000, 50_000), Load(prefill_tokens_per_s=60_000), None),
    ],
)
def test_each_estimate_decides_on_a_pull_until_its_rate_is_measured(estimate, load, source):
    tokens = text(0, 4000)
    placer = busy_holder(tokens)
    placer.add_worker("w1", CAPACITY, estimate=estimate)
    placer.report("w1", load)
    assert place(placer, tokens).pull_from == source


def test_an_estimate_that_forbids_pulls_is_put_to_a_trial():
    tokens = text(0, 4000)
    placer = busy_holder(tokens)
    placer.add_worker("w1", CAPACITY, estimate=RateEstimate(30_000, 8000))
    sources = []
    for now_s in (100, 99 + PULL_RETRY_S, 100 + PULL_RETRY_S, 101 + PULL_RETRY_S):
        placement = place(placer, tokens, now_s)
        placer.finish(placement)
        sources.append(placement.pull_from)
    assert sources == [None, None, "w0", None]


def test_misses_are_labelled_in_order():
    tokens = text(0, 200)
    placer = fleet(2)
    placer.index.replace("w0", hashes(tokens[:160]))
    placer.index.replace("w0", hashes(tokens[:96]))
    placement = place(placer, tokens, exclude={"w0"})
    assert admit(placer, placement, device=20, host=16) == Sources(
        device=20, host=16, elsewhere=60, evicted=64, new=39, required=1
    )


def test_a_block_that_went_between_the_decision_and_the_claim_counts_as_evicted():
    placer, tokens = fleet(1), text(0, 100)
    placer.index.replace("w0", hashes(tokens))
    sources = admit(placer, place(placer, tokens), device=32)
    assert sources == Sources(device=32, evicted=64, new=3, required=1)


def test_a_request_that_opts_out_is_all_required_and_leaves_no_expectation():
    placer, tokens = fleet(1), text(0, 100)
    assert admit(placer, serve(placer, tokens, cache_prompt=False)) == Sources(required=100)
    assert place(placer, tokens).expected_tokens == 0


def test_sources_always_add_up():
    random = Random(0)
    for _ in range(300):
        placer, tokens = fleet(2), text(0, random.choice([1, 15, 16, 17, 64, 100]))
        for worker_id in ("w0", "w1", "w0"):
            placer.index.replace(worker_id, hashes(tokens[: random.randint(0, len(tokens))]))
        cached = random.randrange(len(tokens))
        sources = admit(placer, place(placer, tokens), device=cached)
        assert (sum(sources), sources.cached, sources.required) == (len(tokens), cached, 1)
        assert min(sources) >= 0


@pytest.mark.parametrize("routing", ["round-robin", "least-loaded"])
def test_the_plain_rules_take_turns_on_an_idle_fleet(routing):
    placer = fleet(3, routing=routing)
    assert [serve(placer, text(0, 100)).worker_id for _ in range(4)] == ["w0", "w1", "w2", "w0"]


def test_least_loaded_avoids_a_queue():
    tokens = text(0, 100)
    assert place(busy_holder(tokens, routing="least-loaded"), tokens).worker_id == "w1"


def fleet_with_states(holdings, state_blocks=10):
    """Each worker has the KV of so many blocks of `text(0, ...)`, and states after some."""
    placer, blocks = Placer(BLOCK), hashes(text(0, 4000))
    for number, (num_blocks, states) in enumerate(holdings):
        placer.add_worker(f"w{number}", CAPACITY, state_blocks)
        held = blocks[:num_blocks] + [state_hash(blocks[depth - 1]) for depth in states]
        placer.index.replace(f"w{number}", held)
    return placer


def test_a_prompt_goes_where_it_can_resume_and_not_where_the_most_kv_is():
    placement = place(fleet_with_states([(240, [5]), (150, [20, 150]), (0, [])]), text(0, 4000))
    assert (placement.worker_id, placement.expected_tokens) == ("w1", 150 * BLOCK)


def test_a_router_expects_the_states_that_it_has_asked_for():
    placer = fleet_with_states([(0, [])] * 4)
    first = serve(placer, text(1, 1000), marks=[500, 990])
    for length, expected in (700, 496), (1100, 976):
        placement = serve(placer, text(1, 1000)[:length] + text(length, 100))
        assert (placement.worker_id, placement.expected_tokens) == (first.worker_id, expected)


@pytest.mark.parametrize(("state_blocks", "holder"), [(10, "w0"), (1000, None)])
def test_a_prefix_is_pulled_only_if_it_is_worth_moving_its_state(state_blocks, holder):
    placer = fleet_with_states([(200, [100]), (0, [])], state_blocks)
    placer.report("w0", BUSY)
    placement = place(placer, text(0, 4000))
    assert (placement.worker_id, placement.pull_from) == ("w1", holder)
    assert placement.pull_blocks == (100 if holder else 0)


def test_kv_with_no_state_is_stateless_on_whichever_worker_it_lies():
    placer = fleet_with_states([(30, [10]), (50, [])])
    sources = placer.admit(place(placer, text(0, 1000)), Admitted(1, 165, 0, 0), stateless=320)
    assert sources == Sources(device=165, stateless=800 - 165, new=199, required=1)


def test_only_the_part_of_a_miss_that_went_with_a_worker_is_noted_as_lost():
    placer, tokens = fleet(2), text(0, 200)
    placer.index.replace("w0", hashes(tokens[:160]))
    placer.index.apply("w0", [], hashes(tokens[:160])[6:])
    placer.remove_worker("w0")
    placement = place(placer, tokens)
    assert admit(placer, placement, device=20) == Sources(20, evicted=140, new=39, required=1)
    assert placement.notes == {"lost_tokens": 76}


@pytest.mark.parametrize(
    ("length", "cached", "is_early"), [(150, 20, True), (40, 0, False), (2000, 500, False)]
)
def test_a_prompt_is_early_if_much_that_is_new_follows_a_short_hit(length, cached, is_early):
    placer = fleet(1)
    placement = place(placer, text(0, length))
    new = admit(placer, placement, device=cached).new
    assert placement.notes == ({"early_prompts": 1, "early_tokens": new} if is_early else {})


def test_without_an_index_a_prompt_that_was_sent_before_is_not_early():
    placer, tokens = fleet(1, indexed=False), text(0, 200)
    serve(placer, tokens)
    admit(placer, again := place(placer, tokens))
    assert again.notes == {}
