"""What must hold of an engine between any two calls, worked out afresh from its parts."""

from collections import Counter

from tests.worker.toy import entries_of
from warmfleet.worker.cache.tree import NONE


def common_length(tokens, others):
    pairs = enumerate(zip(tokens, others, strict=False))
    return next((at for at, (a, b) in pairs if a != b), min(len(tokens), len(others)))


def live_nodes(engine):
    return [node for node, key in enumerate(engine.pool.tree.keys) if key]


def spell(engine, node):
    """Return the root and all the tokens up to a node's end."""
    tree, tokens = engine.pool.tree, []
    while not isinstance(node, bytes):
        tokens[:0] = engine.cache.codec.unpack(tree.keys[node])
        node = tree.parent(node)
    return node, tokens


def snapshot(engine):
    """All that a question must leave alone."""
    pool = engine.pool
    orders = [list(order.newest_first()) for order in (pool.unheld, pool.unheld_host)]
    return orders, pool.ref_counts[:], pool.node_at[:], pool.copies[:], engine.load()


def check_blocks(engine):
    pool = engine.pool
    seqs = [seq for group in engine.groups.values() for seq in group.seqs.values()]
    held = Counter(block for seq in seqs for block in seq.block_ids)
    assert held == {block: count for block, count in enumerate(pool.ref_counts) if count}
    nodes = live_nodes(engine)
    on_host = [node for node in nodes if pool.on_host[node]]
    on_device = {pool.block_of[node]: node for node in nodes if not pool.on_host[node]}
    assert on_device == {block: node for block, node in enumerate(pool.node_at) if node != NONE}
    unheld = [block for block in on_device if block not in held]
    assert sorted([*held, *unheld, *pool.free]) == list(range(pool.num_blocks))
    host_blocks = [pool.block_of[node] for node in on_host]
    assert sorted([*host_blocks, *pool.free_host]) == list(range(pool.num_host_blocks))
    assert (pool.unheld.size, pool.unheld_host.size) == (len(unheld), len(on_host))
    assert len(pool.retention.until_s) <= engine.scheduler.config.retained_share * pool.num_blocks
    load = engine.load()
    assert load.held_blocks == len(held)
    assert (load.cached_blocks, load.host_blocks) == (len(on_device), len(on_host))
    assert load.num_waiting == sum(seq.state == "waiting" for seq in seqs)
    assert load.num_running == sum(seq.state == "running" for seq in seqs)
    assert load.num_running <= engine.scheduler.config.max_running
    assert load.queued_tokens >= load.num_waiting
    writable = {(block, seq.id) for seq in seqs for block in seq.block_ids}
    for _, writers in engine.runner.in_flight:
        assert writable >= set(writers.items()), "a block was let go while a step writes to it"
    if engine.scheduler.config.admission == "reserve":
        size = engine.capacity.block_size
        owed = [
            -(-seq.max_computed // size) - len(seq.block_ids) for seq in engine.scheduler.running
        ]
        assert sum(owed) <= len(unheld) + len(pool.free), "over-admitted"
        assert load.total_preemptions == 0


def check_contents(engine):
    """Every node can be found, and its block holds the KV of its tokens."""
    pool, tree, size = engine.pool, engine.pool.tree, engine.capacity.block_size
    pending = {copy.target for copy in pool.copies}
    for node in live_nodes(engine):
        assert tree.find(tree.parent(node), tree.keys[node]) == node
        tokens = spell(engine, node)[1]
        wanted = entries_of(tokens)[(len(tokens) - 1) // size * size :]
        tier, block = place = pool.place(node)
        assert engine.runner.kv[tier][block][: len(wanted)] == wanted
        if pool.scored[node] and place not in pending:
            assert engine.runner.hidden[tier][block][: len(wanted)] == wanted, "stale hidden state"
