"""The cache's side of a pull: what a peer may read, and what becomes of the blocks it sends.

Nothing is held between calls, so a pull takes no memory from requests, and may break off anywhere.
"""

from collections.abc import Callable, Sequence
from itertools import count

from warmfleet.worker.cache.attachments import STATE, BlockIds, TurnStates
from warmfleet.worker.cache.order import AWAITED, SPENT
from warmfleet.worker.cache.prefix import Match, PrefixCache
from warmfleet.worker.cache.states import StateCache
from warmfleet.worker.step import Place

# Writes a peer's data to device blocks, the first of which has this index in what is being taken.
Fill = Callable[[Sequence[int], int], None]


class ArrivingState:
    """A peer's state, which may be far too large to keep in buffers until all of it has come.

    Its parts wait in the cache like the KV of a prompt that nobody else knows, and are evicted as
    that would be. Whoever began it must `PrefixCache.discard` its root in the end.
    """

    _numbers = count()

    def __init__(self) -> None:
        self.root = b"arriving state %d" % next(self._numbers)
        self.num_blocks = 0  # Those that have come


class Exchange:
    """`fill` may raise, and then no block is kept."""

    def __init__(self, cache: PrefixCache, states: StateCache | None) -> None:
        self._cache, self._pool, self._states = cache, cache.pool, states
        self._size = cache.block_size

    def path(self, root: bytes, tokens: Sequence[int], max_blocks: int) -> list[int]:
        return self._cache.path(root, tokens, min(len(tokens), max_blocks * self._size))

    def places(self, root: bytes, tokens: Sequence[int], wanted: range) -> list[Place]:
        nodes = self.path(root, tokens, wanted.stop)[wanted.start :]
        return [self._pool.place(node) for node in nodes]

    def state_places(self, root: bytes, tokens: Sequence[int]) -> list[Place]:
        """The blocks of the state that follows exactly these tokens, if there is one."""
        _, node, position, _ = self._cache.match(root, tokens, len(tokens), STATE)
        return self._pool.places(node) if node is not None and position == len(tokens) else []

    def take_blocks(
        self,
        root: bytes,
        tokens: Sequence[int],
        hashes: Sequence[int] | None,  # None keeps the blocks from routers.
        offered: range,
        fill: Fill,
        request_id: int | None,
    ) -> int:
        """Cache those of the offered blocks that are missing and fit, and return their number."""
        if offered.stop > len(tokens) // self._size or (
            hashes is not None and offered.stop > len(hashes)
        ):
            raise ValueError(f"this prompt has fewer than {offered.stop} blocks")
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

    def take_state_part(self, state: ArrivingState, part: range, fill: Fill) -> bool:
        tokens = [0] * (part.stop * self._size)
        state.num_blocks = part.stop
        return self.take_blocks(state.root, tokens, None, part, fill, None) == len(part)

    def take_state(
        self,
        root: bytes,
        tokens: Sequence[int],
        hashes: Sequence[int],
        source: Fill | ArrivingState,
        request_id: int | None,
    ) -> bool:
        """Cache the state that follows these tokens, and return whether it is here now."""
        cache, pool, states, position = self._cache, self._pool, self._states, len(tokens)
        if states is None or not position:
            raise ValueError("there is no state to take: the model has none, or there is no token")
        if self.state_places(root, tokens):
            return True
        path, size = self.path(root, tokens, position), states.num_blocks(position)
        if isinstance(source, ArrivingState) and source.num_blocks != size:
            raise ValueError(f"this state takes {size} blocks, not {source.num_blocks}")
        match = Match(path, None, len(path) * self._size)
        lacks_kv = len(path) < position // self._size
        if lacks_kv or cache.memory_cost(match, len(path) + size) > pool.num_available:
            return False
        lease = cache.claim(match, len(path), root, hashes)
        try:
            if not isinstance(source, ArrivingState):
                lease.state_ids += pool.allocate_many(size)
                source(lease.state_ids, 0)
            elif (blocks := self._hold_parts(source)) is not None:
                lease.state_ids += blocks
            else:
                return False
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

    def give_up(self, root: bytes, tokens: Sequence[int], pulled: range) -> None:
        """Count as spent the end of what a peer has pulled, so that the fleet keeps one copy.

        A node cannot leave before its children, so its branches are spent with it. They may be no
        larger than it is: the old questions about a document, but not a system prompt's chats.
        """
        pool, count = self._pool, self._cache.codec.count
        path = self.path(root, tokens, pulled.stop)[pulled.start :]
        nodes: list[int] = []  # Children come before their parents.
        num_spent = branch_tokens = 0
        for given, node in enumerate(reversed(path), 1):
            branch = [node]
            for each in branch:
                branch_tokens += count(pool.tree.keys[each]) if each != node else 0
                is_wanted = pool.is_held(each) or pool.is_retained(each)
                if is_wanted or branch_tokens > len(path) * self._size:
                    return self._spend(nodes[:num_spent])
                branch += [it for it in pool.tree.children(each) if not nodes or it != nodes[-1]]
            nodes += reversed(branch)
            if branch_tokens <= given * self._size:
                num_spent = len(nodes)
        self._spend(nodes[:num_spent])

    def _spend(self, nodes: Sequence[int]) -> None:
        for node in nodes:
            self._pool.touch(node, SPENT)

    def _hold_parts(self, state: ArrivingState) -> "BlockIds | None":
        """Take a state's blocks from the nodes in which they waited, unless some were dropped."""
        size = state.num_blocks
        path = self.path(state.root, [0] * (size * self._size), size)
        if len(path) < size:
            return None
        lease = self._cache.claim(Match(path, None, size * self._size), size, state.root, None)
        for node in reversed(path):
            self._pool.remove(node)
        return lease.block_ids
