from functools import reduce
from operator import xor
from random import Random

import pytest

from warmfleet.router.routing import index as index_module
from warmfleet.router.routing.index import Index, count_leading


@pytest.mark.parametrize("length", [0, 1, 2, 7, 64])
def test_a_match_is_the_leading_run_of_held_blocks(length):
    hashes = list(range(100, 100 + length))
    for held in range(length + 1):
        for known in range(held + 1):
            assert count_leading(hashes, set(hashes[:held]).__contains__, known) == held


@pytest.mark.parametrize("seed", range(5))
def test_the_digest_follows_any_events_even_repeated_ones(seed):
    random, index, truth = Random(seed), Index(), set()
    universe = [random.getrandbits(64) for _ in range(40)]
    for _ in range(200):
        blocks = random.sample(universe, 10)
        if random.random() < 0.1:
            truth = set(blocks)
            index.replace("w", blocks)
        else:
            truth = (truth | set(blocks[:5])) - set(blocks[5:])
            for _ in range(random.randint(1, 2)):
                index.apply("w", blocks[:5], blocks[5:])
        assert (index.num_blocks("w"), index.digest("w")) == (len(truth), reduce(xor, truth, 0))


def test_a_dropped_or_unknown_worker_holds_nothing():
    index = Index()
    index.replace("w", [1, 2])
    index.drop("w")
    index.drop("never")
    assert [index.num_blocks("w"), index.digest("w"), index.num_blocks("never")] == [0, 0, 0]
    assert index.was_evicted(1)


def test_an_announcement_replaces_the_expectation_so_an_eviction_is_believed():
    index = Index()
    index.holdings("w").expect([1, 2, 3], limit=100)
    index.apply("w", [1, 2, 3], [])
    index.apply("w", [], [3])
    assert count_leading([1, 2, 3], index.holdings("w").holds) == 2


def test_only_recent_evictions_are_remembered(monkeypatch):
    monkeypatch.setattr(index_module, "EVICTED_HASHES", 10)
    index = Index()
    for block in range(100):
        index.replace("w", [block])
    remembered = [block for block in range(100) if index.was_evicted(block)]
    assert 10 <= len(remembered) <= 20
    assert remembered[-1] == 98


def test_blocks_that_go_all_at_once_are_lost_until_a_full_cache_evicts_them():
    index = Index()
    index.replace("w", [1, 2, 3])
    index.replace("w", [1, 2])
    index.replace("w", [4])
    assert [index.was_lost(block) for block in (1, 2, 3, 4)] == [True, True, False, False]
    index.apply("w", [1], [])
    index.apply("w", [], [1])
    assert (index.was_lost(1), index.was_evicted(1)) == (False, True)
