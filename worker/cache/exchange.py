"""The cache's side of a pull: what a peer may read, and what becomes of the blocks it sends."""

from collections.abc import Callable, Sequence

from warmfleet.worker.cache.attachments import STATE, TurnStates
from warmfleet.worker.cache.order import AWAITED
from warmfleet.worker.cache.prefix import Match, PrefixCache
from warmfleet.worker.cache.states import StateCache
from warmfleet.worker.step import Place

# Writes a peer's data to device blocks, the first of which has this index in what is being taken.
Fill = Callable[[Sequence[int], int], None]


class Exchange:
    """No step may be in flight while blocks are taken. `fill` may raise, and then none is kept."""

    def __init__(self, cache: PrefixCache, states: StateCache | None) -> None:
        self._cache, self._pool, self._states = cache, cache.pool, states
        self._size = cache.block_size

    def path(self, root: bytes, tokens: Sequence[int], max_blocks: int) -> list[int]:
        return self._cache.path(root, tokens, min(len(tokens), max_blocks * self._size))

    def state_places(self, root: bytes, tokens: Sequence[int]) -> list[Place]:
        """The blocks of the state that follows exactly these tokens, if there is one."""
        _, node, position, _ = self._cache.match(root, tokens, len(tokens), STATE)
        return self._pool.places(node) if node is not None and position == len(tokens) else []

    def take_blocks(
        self,
        root: bytes,
        tokens: Sequence[int],
        hashes: Sequence[int],
        offered: range,
        fill: Fill,
        request_id: int | None,
    ) -> int:
        """Cache those of the offered blocks that are missing and fit, and return their number."""
        cache, pool, path = self._cache, self._pool, self.path(root, tokens, offered.stop)
        start = len(path)
        match = Match(path, None, start * self._size)
        stop = min(offered.stop, start + pool.num_available - cache.memory_cost(match, start))
        if not offered.start <= start < stop:
            return 0
        lease = cache.claim(match, stop, root, hashes)
        try:
            fill(lease.block_ids[start:], start)
            cache.publish(lease, tokens, stop * self._size)
            if request_id is not None:
                for block in lease.block_ids[start:]:
                    pool.pulled_for[pool.node_at[block]] = request_id
        finally:
            cache.release(lease)
        return stop - start

    def take_state(
        self,
        root: bytes,
        tokens: Sequence[int],
        hashes: Sequence[int],
        fill: Fill,
        request_id: int | None,
    ) -> bool:
        """Cache the state that follows these tokens, and return whether it is here now."""
        cache, pool, states, position = self._cache, self._pool, self._states, len(tokens)
        if states is None or not position:
            raise ValueError("there is no state to take: the model has none, or there is no token")
        if self.state_places(root, tokens):
            return True
        path, size = self.path(root, tokens, position), states.num_blocks(position)
        match = Match(path, None, len(path) * self._size)
        lacks_kv = len(path) < position // self._size
        if lacks_kv or cache.memory_cost(match, len(path) + size) > pool.num_available:
            return False
        lease = cache.claim(match, len(path), root, hashes)
        try:
            lease.state_ids += pool.allocate_many(size)
            fill(lease.state_ids, 0)
            turn = TurnStates(position)
            state = states.insert(lease, tokens, position, lease.state_ids[:], turn)
            assert state is not None
            turn.states.append(state)
            pool.touch(state.node, AWAITED)
            if request_id is not None:
                pool.pulled_for[state.node] = request_id
        finally:
            cache.release(lease)
        return True

    def drop_stateless(self, root: bytes, tokens: Sequence[int], first_block: int) -> None:
        pool = self._pool
        for node in reversed(self.path(root, tokens, len(tokens))[first_block:]):
            if pool.tree.children(node) or pool.is_held(node):
                return
            pool.remove(node)
