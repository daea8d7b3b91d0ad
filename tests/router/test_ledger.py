from random import Random

import pytest

from warmfleet.router.backend import Sources
from warmfleet.router.counting.ledger import Ledger, RunningTotals, add_up, summarize


def totals(ledger):
    return summarize(add_up(ledger.records().values()).overall())


@pytest.mark.parametrize("seed", range(30))
def test_copies_that_arrive_late_twice_or_never_count_each_prompt_once(seed):
    random = Random(seed)
    ledgers = [Ledger(f"r{number}") for number in range(3)]
    letters, shown, prompt_tokens, cached_tokens = [], [0] * 3, 0, 0
    for _ in range(100):
        number = random.randrange(3)
        ledger = ledgers[number]
        sources = Sources(*(random.randrange(50) for _ in Sources._fields))
        ledger.book_prompt(random.choice("ab"), sources, random.randrange(150))
        prompt_tokens, cached_tokens = prompt_tokens + sum(sources), cached_tokens + sources.cached
        letters.append(random.choice(ledgers).records())
        ledger.merge(random.choice(letters))
        assert shown[number] <= totals(ledger)["prompt_tokens"] <= prompt_tokens
        shown[number] = totals(ledger)["prompt_tokens"]
    for ledger in ledgers:
        ledgers[0].merge(ledger.records())
    final = totals(ledgers[0])
    assert (final["prompt_tokens"], final["cached_tokens"]) == (prompt_tokens, cached_tokens)
    error = final["overestimated_tokens"] - final["underestimated_tokens"]
    assert final["expected_tokens"] - error == cached_tokens


@pytest.mark.parametrize("seed", range(10))
def test_running_totals_equal_the_sum_in_any_order_to_the_last_bit(seed):
    random, ledgers, copies = Random(seed), [Ledger(f"r{number}") for number in range(4)], []
    for _ in range(60):
        ledger = random.choice(ledgers)
        ledger.book_prompt(random.choice("abc"), Sources(*random.choices(range(9), k=7)), 5)
        ledger.observe("e2e_request_latency_seconds", random.expovariate(1))
        copies += ledger.records().items()
    first, second = RunningTotals(), RunningTotals()
    for running in (first, second):
        for router_id, record in random.sample(copies, len(copies)):
            running.update(router_id, record)
            assert running.summary("a") == summarize(running.tenants.get("a", {}))
    whole = add_up(dict(copies).values())
    assert (first.tenants, first.overall()) == (whole.tenants, whole.overall())
    assert first.histograms == second.histograms
    for name, cells in whole.histograms.items():
        assert first.histograms[name] == pytest.approx(cells)
