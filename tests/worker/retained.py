"""What must hold of retention between any two calls to an engine."""

from collections import Counter

from warmfleet.worker.cache.order import RETAINED
from warmfleet.worker.cache.tree import NONE


def check_retention(engine):
    """The accounts add up, prefixes are whole, and only open requests have room reserved."""
    pool, retention = engine.pool, engine.pool.retention
    holdings = retention.holdings.values()
    sizes = {node: len(pool.blocks(node)) for node in retention.until_s}
    assert set(sizes) == {node for holding in holdings for node in holding.claims}
    reserved = Counter()
    for holding in holdings:
        reserved.update(holding.reserved)
        claimed = sum(sizes[node] for node in holding.claims)
        assert holding.num_blocks == claimed + sum(holding.reserved.values())
        assert holding.weight or engine.groups, "a pin outlived its request"
        for node, claim in holding.claims.items():
            assert claim[0] > pool.now_s, "a claim outlived its time"
            if (parent := pool.tree.parents[node]) != NONE:
                assert holding.claims[parent] > claim, "a parent would be let go before its child"
    assert set(reserved) <= set(engine.groups), "a reservation outlived its request"
    assert (retention.num_blocks, retention.num_reserved) == (sum(sizes.values()), reserved.total())
    cap = engine.scheduler.config.retained_share * pool.num_blocks
    assert retention.num_blocks + retention.num_reserved <= cap, "retention is overbooked"
    for order in (pool.unheld, pool.unheld_host):
        for node in order.newest_first():
            assert (order._kinds[node] == RETAINED) == (node in sizes), "it waits in a wrong queue"


def retained_tokens(engine, request):
    """How much of a prompt its tenant retains, worked out from the tree alone."""
    pool, tree, size = engine.pool, engine.pool.tree, engine.capacity.block_size
    holding = pool.retention.holdings.get(
        request.tenant if engine.scheduler.config.fairness else ""
    )
    most, parents = 0, [(request.root, 0)]
    for parent, start in parents:
        key = engine.cache.codec.pack(request.tokens, start, start + size)
        for node in tree.children(parent):
            if holding and node in holding.claims:
                count = engine.cache.codec.common(key, tree.keys[node])
                if count == size:
                    parents.append((node, start + size))
                is_state = node in pool.states and pool.states[node].position == start + count
                if is_state or not pool.has_states:
                    most = max(most, start + count)
    return most
