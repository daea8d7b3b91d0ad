"""What must hold of an engine between any two calls, worked out afresh from its parts."""

from collections import Counter

from tests.worker.toy import NAN, entries_of, state_of
from warmfleet.worker.cache.attachments import HIDDEN
from warmfleet.worker.cache.pool import SOUND
from warmfleet.worker.cache.tree import NONE


def common_length(tokens, others):
    pairs = enumerate(zip(tokens, others, strict=False))
    return next((at for at, (a, b) in pairs if a != b), min(len(tokens), len(others)))


def live_nodes(engine):
    return [
        node for node, key in enumerate(engine.pool.tree.keys) if key or node in engine.pool.states
    ]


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
    orders += [list(pool.evictor.leaving), list(pool.scored), list(pool.evictor.aside)]
    return orders, pool.ref_counts[:], pool.node_at[:], pool.copies[:], engine.load()


def blocks_of(seq):
    return [*seq.block_ids, *seq.state_ids, *saved_blocks(seq)]


def saved_blocks(seq):
    return [block for save in (*seq.saves, *seq.draft_saves) for block in save.block_ids]


def check_windows(engine, step):
    """A sequence holds one window and one step's tokens, in whole rows."""
    shape, size = engine.runner.state_shape, engine.capacity.block_size
    for span in step.spans:
        rows = span.state_ids[shape.recurrent_blocks :]
        positions = shape.window + span.stop - span.start + 2 * (size - 1)
        assert len(rows) * size <= positions * shape.row_blocks, "a window was kept too long"


def check_blocks(engine):
    pool = engine.pool
    seqs = [seq for group in engine.groups.values() for seq in group.seqs.values()]
    held = Counter(block for seq in seqs for block in blocks_of(seq))
    assert held == {block: count for block, count in enumerate(pool.ref_counts) if count}
    nodes = live_nodes(engine)
    on_host = [node for node in nodes if pool.on_host[node]]
    on_device = [node for node in nodes if not pool.on_host[node]]
    kv = {pool.block_of[node]: node for node in on_device if node not in pool.states}
    assert kv == {block: node for block, node in enumerate(pool.node_at) if node != NONE}
    states = [pool.states[node] for node in on_device if node in pool.states]
    in_states = Counter(block for state in states for block in state.block_ids)
    assert in_states == {block: count for block, count in enumerate(pool.state_counts) if count}
    free, leaving = [*pool.free, *pool.evictor.aside], pool.evictor.leaving
    unheld = [block for block in [*kv, *in_states] if block not in held]
    assert sorted([*held, *unheld, *free]) == list(range(pool.num_blocks))
    reserved = sum(seq.lease.num_reserved for seq in seqs if seq.lease)
    assert pool.num_available == len(unheld) + len(free) - reserved >= 0, "over-admitted"
    host_blocks = [place.block_id for node in on_host for place in pool.places(node)]
    host_blocks += [block for blocks in leaving.values() for block in blocks]
    assert sorted([*host_blocks, *pool.free_host]) == list(range(pool.num_host_blocks))
    evictable = len(states) + sum(block not in held for block in kv) - len(leaving)
    assert (pool.unheld.size, pool.unheld_host.size) == (evictable, len(on_host))
    load = engine.load()
    assert load.held_blocks == len(held) + reserved
    assert (load.cached_blocks, load.host_blocks) == (len(kv) + len(in_states), len(host_blocks))
    assert load.num_waiting == sum(seq.state in ("waiting", "attached") for seq in seqs)
    check_tenancies(engine, seqs)
    if planner := engine.scheduler.states:
        assert Counter(planner.waiting) == Counter(engine.scheduler.waiting)
    assert load.num_running == sum(seq.state == "running" for seq in seqs)
    assert load.num_running <= engine.scheduler.config.max_running
    assert load.queued_tokens >= len(engine.scheduler.waiting)
    check_repeats(engine)
    writable = {(block, seq.id) for seq in seqs for block in blocks_of(seq)}
    for _, writers in engine.runner.in_flight:
        assert writable >= set(writers.items()), "a block was let go while a step writes to it"
    if engine.scheduler.config.admission == "reserve":
        size = engine.capacity.block_size
        owed = [
            -(-seq.max_computed // size) - len(seq.block_ids) for seq in engine.scheduler.running
        ]
        saving = sum(len(saved_blocks(seq)) for seq in seqs)
        assert sum(owed) <= pool.num_available + saving + reserved, "over-admitted"


def check_repeats(engine):
    waiting, size = engine.scheduler.waiting, engine.capacity.block_size
    lacking = [
        block
        for seq in waiting
        if seq.group.request.cache_prompt and not seq.group.lacks_scores
        for at, block in enumerate(seq.group.request.hashes)
        if len(seq.tokens) - waiting.num_expected(seq) <= at * size < len(seq.tokens) - size
    ]
    begun = waiting.repeats._begun
    assert begun <= set(lacking)
    assert waiting.repeats.num_tokens == (len(lacking) - len(set(lacking) - begun)) * size


def check_tenancies(engine, seqs):
    """Each tenant's counts are true, and nothing is kept of one that has no request."""
    tenancies = engine.scheduler.tenancies
    assert set(tenancies._by_name.values()) == {seq.group.tenancy for seq in seqs}
    assert set(tenancies.holders) == {seq.group.tenancy for seq in engine.scheduler.running}
    for tenancy in tenancies._by_name.values():
        own = [seq for seq in seqs if seq.group.tenancy is tenancy]
        assert set(tenancy.running) == {seq for seq in own if seq.state == "running"}
        assert tenancy.num_queued == sum(seq.state in ("waiting", "attached") for seq in own)
        assert abs(tenancy.num_blocks - sum(seq.footprint for seq in tenancy.running)) < 1e-6


def check_leaving(engine):
    """Duplicates are few and true, and a node is never due to leave before its children."""
    pool, kv, planner = engine.pool, engine.runner.kv, engine.scheduler.copies
    evictor, gone = pool.evictor, set()
    assert evictor.num_leaving == sum(map(len, evictor.leaving.values()))
    if planner:
        assert evictor.num_leaving <= pool.num_host_blocks // 8, "too many duplicates"
    for node, host_blocks in evictor.leaving.items():
        assert not pool.is_held(node) and not pool.on_host[node], "a leaving node is in use"
        for child in pool.tree.children(node):
            assert pool.on_host[child] or child in gone, "it would leave before its child"
        gone.add(node)
        if node not in pool.states and not pool.copies:
            assert kv["host"][host_blocks[0]] == kv["device"][pool.block_of[node]], "stale KV"


def check_hidden(engine):
    """The runner stores no more than it allows, unless one prompt alone has needed more."""
    pool, store = engine.pool, engine.runner.hidden
    marked = {node for node in live_nodes(engine) if pool.has(node, HIDDEN)}
    assert set(pool.scored) == {node for node in marked if pool.tree.keys[node]}
    if budget := engine.scheduler.hidden:
        seqs = [seq for group in engine.groups.values() for seq in group.seqs.values()]
        assert budget.keepers == {seq.lease for seq in seqs if seq.lease and seq.keeps_hidden}
        assert len(budget.keepers) <= 1 or store.max_blocks >= sum(
            len(seq.block_ids) for seq in engine.scheduler.prefilling if seq.keeps_hidden
        ), "too many hidden states were promised"


def matches(found, wanted, is_poisoned):
    """Whether a block starts with these values, or with NaN where that is allowed."""
    pairs = zip(found[: len(wanted)], wanted, strict=True)
    return all(value == right or (is_poisoned and value == NAN) for value, right in pairs)


def check_contents(engine):
    """Every node can be found, and its block holds the KV of its tokens."""
    pool, tree, size = engine.pool, engine.pool.tree, engine.capacity.block_size
    pending = {copy.target for copy in pool.copies}
    for node in live_nodes(engine):
        assert tree.find(tree.parent(node), tree.keys[node]) == node
        tokens = spell(engine, node)[1]
        wanted = [entries_of(tokens)[(len(tokens) - 1) // size * size :]]
        if node in pool.states:
            assert pool.states[node].position == len(tokens)
            wanted = state_of(tokens, engine.runner.state_shape, size)
        places = pool.places(node)
        if node in pool.states and not pending.isdisjoint(places):
            continue
        in_doubt = engine.runner.nan_after is not None and pool.doubted_s[node] != SOUND
        for (tier, block), values in zip(places, wanted, strict=True):
            assert matches(engine.runner.kv[tier][block], values, in_doubt), "stale KV or state"
        if pool.has(node, HIDDEN) and tree.keys[node] and places[0] not in pending:
            stored = engine.runner.hidden.read(places[0])
            assert matches(stored, wanted[0], in_doubt), "stale hidden state"
