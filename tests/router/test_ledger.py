from collections import Counter
from random import Random

import pytest

from warmfleet.router.backend import Sources
from warmfleet.router.counting import ledger as rules
from warmfleet.router.counting import records
from warmfleet.router.counting.ledger import Ledger, add_up, heir, merge, summarize
from warmfleet.router.counting.records import Book, Record, RecordExchange, RecordSet
from warmfleet.router.counting.sheet import Sheet
from warmfleet.router.counting.totals import RunningTotals, usage_rows

DAY_S = 86400
TODAY = Book("1970-01-01", "")


def counted(held):
    return {name: posting.record for name, posting in held.counted.items()}


def totals(ledger):
    ledger.records()
    return add_up(counted(ledger.held).values())


def routers(number):
    return [Ledger(f"r{n}", wall_clock=lambda: 0.0) for n in range(number)]


def book(ledger, tenant):
    ledger.count(tenant, "requests")
    ledger.records()


def fold(ledger):
    ledger.foldable(0)
    for due in ledger.foldable(rules.QUIET_S):
        ledger.fold(due, rules.QUIET_S)


def bill(ledger):
    ledger.records()
    rows = []
    for (day, model), chapter in sorted(ledger.held.chapters.items()):
        sheet = Sheet()
        for posting in chapter.counted:
            sheet.add(posting.record.sheet)
        rows += [tuple(row.values()) for row in usage_rows(day, model, sheet)]
    return rows


def shuffle_sums_and_folds(seed):
    """Each entry has a tenant of its own. Routers sum and fold whenever, on whatever they know."""
    random, ledgers, letters = Random(seed), routers(3), []
    booked, shown = Counter(), [0] * 3
    for step in range(80):
        ledger = random.choice(ledgers)
        match random.choice(["book"] * 3 + ["hear"] * 3 + ["sum", "fold"]):
            case "book":
                book(ledger, f"t{step}")
                booked[f"t{step}"] = 1
            case "hear" if letters:
                letter = random.choice(letters)
                ledger.merge({n: r for n, r in letter.items() if random.random() < 0.9})
            case "sum":
                ledger.sum_own()
            case "fold":
                fold(ledger)
        letters.append(ledger.records())
        seen = Counter({name: c["requests"] for name, c in totals(ledger).tenants.items()})
        assert seen <= booked, "counted twice"
        assert seen.total() >= shown[ledgers.index(ledger)], "dipped"
        shown[ledgers.index(ledger)] = seen.total()
    for _ in range(4):
        for sender in ledgers:
            for receiver in ledgers:
                receiver.merge(sender.records())
    for ledger in ledgers:
        assert totals(ledger).overall()["requests"] == booked.total(), "lost"


@pytest.mark.parametrize("seed", range(25))
def test_sums_and_folds_that_arrive_late_twice_or_never_count_each_entry_once(seed):
    shuffle_sums_and_folds(seed)


def test_those_seeds_need_the_spares(monkeypatch):
    monkeypatch.setattr(records, "SPARE_BYTES", 0)
    with pytest.raises(AssertionError, match="lost"):
        for seed in range(25):
            shuffle_sums_and_folds(seed)


def test_two_routers_that_fold_different_routers_at_once_lose_nothing():
    first, second, *ended = routers(4)
    for folder, gone in zip((first, second), ended, strict=True):
        book(gone, "a")
        folder.merge(gone.records())
        fold(folder)
    for _ in range(2):
        first.merge(second.records())
        second.merge(first.records())
    assert first.records() == second.records() and totals(first).overall()["requests"] == 2
    fold(first)
    assert len(first.records()) == 1 and totals(first).overall()["requests"] == 2


@pytest.mark.parametrize("sums_first", [False, True])
def test_a_router_that_was_only_frozen_goes_on_after_its_fold(sums_first):
    folder, frozen = routers(2)
    book(frozen, "a")
    old_copy = frozen.records()
    folder.merge(old_copy)
    fold(folder)
    book(frozen, "a")
    if sums_first:  # Its sum then overlaps the fold.
        frozen.sum_own()
    frozen.merge(folder.records())
    for copy in (frozen.records(), old_copy):
        folder.merge(copy)
    assert [totals(it).overall()["requests"] for it in (folder, frozen)] == [2, 2]


def test_only_quiet_routers_of_this_model_are_folded():
    folder, busy, ended = routers(3)
    other = Ledger("r9", "other", lambda: 0.0)
    for ledger in (busy, ended, other):
        book(ledger, "a")
        folder.merge(ledger.records())
    assert not folder.foldable(0)
    book(busy, "a")
    folder.merge(busy.records())
    assert folder.foldable(rules.QUIET_S) == [TODAY]
    folder.fold(TODAY, rules.QUIET_S)
    assert [[*p.spans] for p in folder.held.counted.values() if p.is_fold] == [["r2"]]


def test_a_fold_stops_at_an_entry_that_is_missing():
    folder, other = routers(2)
    for _ in range(3):
        book(other, "a")
    folder.merge({name: r for name, r in other.records().items() if not name.endswith("/2-2")})
    fold(folder)
    assert totals(folder).overall()["requests"] == 2
    folder.merge(other.records())
    assert totals(folder).overall()["requests"] == 3


def test_a_request_across_midnight_and_a_clock_that_steps_back():
    now_s = DAY_S - 1
    ledger = Ledger("r", "a/b {c}\n", lambda: now_s)
    ledger.book_prompt("acme", Sources(device=30, new=10), 0)
    for now_s in (DAY_S - 1, DAY_S, DAY_S + 1, DAY_S - 5):  # noqa: B007
        ledger.count("acme", "output_tokens", 2)
        ledger.records()
    assert bill(ledger) == [
        ("1970-01-01", "a/b {c}\n", "acme", 1, 40, 30, 4),
        ("1970-01-02", "a/b {c}\n", "acme", 0, 0, 0, 4),
    ]


def test_refusals_of_callers_with_no_key_count_but_belong_to_no_tenant():
    (ledger,) = routers(1)
    ledger.count("", "refused_401")
    ledger.count("acme", "refused_429", 2)
    assert summarize(totals(ledger).overall())["refusals"] == {"401": 1, "429": 2}
    assert [*totals(ledger).tenants] == ["acme"] and bill(ledger) == []


def test_a_responses_entry_is_small_beside_a_thousand_running_streams():
    (ledger,) = routers(1)
    for number in range(1000):
        ledger.count(f"tenant-{number}", "output_tokens", number + 1)
    ledger.book_prompt("tenant-7", Sources(*range(1000, 1008)), 3000)
    ledger.count("tenant-7", "ended_stop")
    for histogram in rules.HISTOGRAMS:
        ledger.observe(histogram, 1.5)
    ((name, entry),) = ledger.own_records().items()
    assert len(name) + len(entry.body) < 600
    assert add_up([entry]).summary("tenant-7")["output_tokens"] == 8
    assert totals(ledger).overall()["output_tokens"] == 500_500


def test_running_totals_equal_the_sum_to_the_last_bit_however_it_is_split():
    random, (ledger,), running, seconds = Random(0), routers(1), RunningTotals(), 0.0
    for _ in range(60):
        ledger.book_prompt(random.choice("abc"), Sources(*random.choices(range(9), k=8)), 5)
        ledger.observe("e2e_request_latency_seconds", value := random.expovariate(1))
        seconds += value
        before = totals(ledger)
        random.choice([ledger.sum_own, lambda: fold(ledger), lambda: None])()
        list(running.follow(ledger.records()))
        assert (running.tenants, running.histograms) == (before.tenants, before.histograms)
        assert running.summary("a") == summarize(before.tenants.get("a", {}))
    *buckets, total = running.histograms["e2e_request_latency_seconds"]
    assert (sum(buckets), total) == (60, pytest.approx(seconds, abs=1e-4))
    whole = summarize(running.overall())
    error = whole["overestimated_tokens"] - whole["underestimated_tokens"]
    assert whole["expected_tokens"] - error == whole["cached_tokens"]


def test_an_exchange_sends_each_record_once_in_bounded_batches(monkeypatch):
    monkeypatch.setattr(records, "BATCH_BYTES", 3000)
    (ledger,), exchange, theirs = routers(1), RecordExchange(), RecordSet()
    for _ in range(7):
        book(ledger, "a")
    sizes = []
    while not sizes or exchange.is_unfinished:
        theirs.add(batch := exchange.outgoing(ledger.records()))
        sizes.append(len(batch))
    assert sizes == [3, 3, 1] and theirs.records == ledger.records()
    ledger.sum_own()
    theirs.add(exchange.outgoing(ledger.records()))
    assert len(theirs.records) == len(exchange._theirs) == 1


def test_the_earliest_claim_on_format_1_wins_in_any_order():
    early, late = Ledger("r0", "z:1", lambda: 9.0), Ledger("r1", "a", lambda: 10.0)
    for ledger in (early, late):
        ledger.take_claim(ledger.claim())
    early.merge(late.records())
    late.merge(early.records())
    assert heir(early.held) == heir(late.held) == "z:1"


def test_merge_and_add_up_work_on_plain_dicts_of_either_format():
    body = b'{"tenants":{"a":{"requests":%d}},"histograms":{}}'
    (ledger,), copies = routers(1), {"old": Record(1, body % 1)}
    for _ in range(3):
        book(ledger, "a")
        ledger.sum_own()
        merge(copies, {"old": Record(2, body % 10), **ledger.records()})
    assert add_up(copies.values()).overall()["requests"] == 13
