"""Which prefixes a worker that leaves should hand on."""

from collections.abc import Iterator, Sequence
from itertools import chain

from warmfleet.worker.cache.order import SPENT
from warmfleet.worker.cache.prefix import PrefixCache
from warmfleet.worker.cache.tree import NONE, Parent


def hottest_prefixes(cache: PrefixCache, max_blocks: int) -> list[tuple[bytes, Sequence[int]]]:
    """Return the (root, tokens) of recently used prefixes, of `max_blocks` distinct blocks."""
    if cache.pool.has_states:
        return [_spell(cache, node) for node in _choose_states(cache, max_blocks)]
    chosen = _choose(cache, max_blocks)
    inner = {cache.pool.tree.parents[node] for node in chosen}
    return [_spell(cache, node) for node in chosen if node not in inner]


def _choose(cache: PrefixCache, max_blocks: int) -> dict[int, None]:
    pool, tree = cache.pool, cache.pool.tree
    held = (node for node in pool.node_at if node != NONE and pool.is_held(node))
    chosen: dict[int, None] = {}
    for node in chain(held, _unheld(cache)):
        if len(chosen) >= max_blocks:
            break
        missing = []
        while node != NONE and node not in chosen and tree.announced[node]:
            missing.append(node)
            node = tree.parents[node]
        chosen.update(dict.fromkeys(missing[::-1][: max_blocks - len(chosen)]))
    return chosen


def _choose_states(cache: PrefixCache, max_blocks: int) -> list[int]:
    """Only a prefix that ends in a state is of use, and only if it goes whole."""
    pool, tree = cache.pool, cache.pool.tree
    chosen: list[int] = []
    covered: set[int] = set()
    for node in _unheld(cache):
        if node not in pool.states or not tree.announced[node] or pool.kind(node) == SPENT:
            continue
        missing, parent = [], tree.parents[node]
        while parent != NONE and parent not in covered:
            missing.append(parent)
            parent = tree.parents[parent]
        max_blocks -= len(missing) + len(pool.states[node].block_ids)
        if max_blocks < 0:
            break
        chosen.append(node)
        covered.update(missing)
    return chosen


def _unheld(cache: PrefixCache) -> Iterator[int]:
    pool = cache.pool
    leaving = reversed(pool.evictor.leaving)
    return chain(pool.unheld.newest_first(), leaving, pool.unheld_host.newest_first())


def _spell(cache: PrefixCache, node: Parent) -> tuple[bytes, Sequence[int]]:
    blocks = []
    while isinstance(node, int):
        blocks.append(cache.codec.unpack(cache.pool.tree.keys[node]))
        node = cache.pool.tree.parent(node)
    return node, list(chain.from_iterable(reversed(blocks)))
