from random import Random

import pytest

from warmfleet.router.backend import Sources
from warmfleet.router.counting.ledger import Ledger, add_up, summarize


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
