"""How a node leaves the device: it is chosen, copied to the host, and then gives up its blocks.

Between the last two it is *leaving*. It is still on the device, where a hit finds it and calls the
move off, but its place in the eviction order is settled: leaving nodes go first, in the order in
which they were chosen, and so children before their parents. Nobody holds a leaving node, so its
copy cannot go stale.

When blocks are needed at once, the three follow each other directly. `write_ahead` does the first
two some steps early, so that the blocks can later be handed on with no copy to wait for.
"""

from collections import OrderedDict, deque
from collections.abc import Sequence
from typing import TYPE_CHECKING

from warmfleet.worker.cache.order import SPENT
from warmfleet.worker.cache.tree import NONE

if TYPE_CHECKING:
    from warmfleet.worker.cache.pool import BlockPool


class Evictor:
    """Owns the leaving nodes' host blocks, and the free blocks that are set aside."""

    def __init__(self, pool: "BlockPool") -> None:
        self._pool = pool
        self.leaving: OrderedDict[int, Sequence[int]] = OrderedDict()  # Node -> its host blocks
        self.num_leaving = 0  # In host blocks
        # Free blocks that are kept for streams to grow into, oldest first. A large restore takes
        # all others, and a stream would then wait behind its copies.
        self.aside: deque[int] = deque()

    @property
    def num_ready(self) -> int:
        """Count the blocks that can be had with no new copy, if no two states share any."""
        return len(self._pool.free) + self.num_leaving

    def make_free(self, count: int) -> None:
        """Evict until the pool has this many free blocks."""
        pool = self._pool
        while len(pool.free) < count:
            if self.leaving:
                self._finish(next(iter(self.leaving)))
            elif pool.unheld.size:
                missing = count - len(pool.free)
                self._choose(min(missing, pool.round_blocks) if pool.num_host_blocks else missing)
            else:
                assert self.aside, "the caller checks for room"
                pool.free.append(self.aside.pop())

    def write_ahead(self, count: int, max_leaving: int) -> None:
        """Get up to `count` more blocks ready, without passing `max_leaving` host blocks."""
        self._choose(count, max_leaving - self.num_leaving)

    def set_aside(self, count: int) -> None:
        """Keep `count` free blocks aside, or as many as are ready."""
        self.put_back(len(self.aside) - count)
        while len(self.aside) < count and (self._pool.free or self.leaving):
            if self._pool.free:
                self.aside.append(self._pool.free.pop())
            else:
                self._finish(next(iter(self.leaving)))

    def put_back(self, count: int) -> None:
        """Make the oldest blocks that are aside the next to be allocated."""
        self._pool.free.extend(self.aside.popleft() for _ in range(min(count, len(self.aside))))

    def cancel(self, node: int) -> None:
        """Drop a leaving node's copy. The caller holds, queues or removes the node."""
        host_blocks = self.leaving.pop(node)
        self.num_leaving -= len(host_blocks)
        self._pool.free_host.extend(host_blocks)
        self._pool.count_staying(node, 1)

    def _choose(self, count: int, early_room: int | None = None) -> None:
        """Start the nodes that are worth least on their way, or forget those that the host refuses.

        Ahead of need, `early_room` host blocks may be taken, and only a spent node is forgotten.
        """
        pool, is_early = self._pool, early_room is not None
        goal, total, chosen = len(pool.free) + count, 0, []
        while pool.unheld.size and len(pool.free) + total < goal:
            node = pool.unheld.victim(pool.now_s)
            if node in pool.states:
                node = self._pass_over_states(node)
            if not pool.num_host_blocks or self._is_done(node):
                pool.remove(node)
                continue
            size = len(pool.blocks(node))
            if early_room is not None and (total + size > early_room or pool.is_retained(node)):
                break
            if self._make_host_room(node, total + size, is_early):
                pool.unheld.remove(node)
                pool.count_staying(node, -1)
                self.leaving[node] = ()
                chosen.append(node)
                total += size
            elif is_early or chosen:
                break
            else:
                pool.remove(node)
        if chosen:
            self._copy_out(chosen, total)

    def _copy_out(self, nodes: list[int], total: int) -> None:
        pool = self._pool
        first = len(pool.free_host) - total
        room = pool.free_host[first:]
        del pool.free_host[first:]
        self.num_leaving += total
        self.leaving.update(zip(nodes, pool.list_moves(nodes, room), strict=True))

    def _finish(self, node: int) -> None:
        if self._is_done(node):
            self._pool.remove(node)
            return
        host_blocks = self.leaving.pop(node)
        self.num_leaving -= len(host_blocks)
        self._pool.settle_on_host(node, host_blocks)

    def _pass_over_states(self, node: int) -> int:
        """Go on from a victim to the next, for as long as it is a state that is in use.

        KV does not age while it is held, however long an answer takes, and nor should its state.
        If nothing else is left, a state that many sequences share, like a system prompt's, stays
        the longest.
        """
        pool = self._pool
        passed: dict[int, int] = {}
        while node not in passed:
            num_users = self._num_users(node)
            is_fresh = pool.unheld.used_s(node) == pool.now_s
            if num_users == 0 or (num_users == 1 and is_fresh):
                return node
            passed[node] = num_users
            pool.touch(node)
            node = pool.unheld.victim(pool.now_s)
        return min(passed, key=passed.__getitem__)

    def _num_users(self, node: int) -> int:
        """Count the sequences that hold the KV before a state that is still wanted."""
        pool, parent = self._pool, self._pool.tree.parents[node]
        if node not in pool.states or parent == NONE or pool.unheld.is_spent(node):
            return 0
        return pool.ref_counts[pool.block_of[parent]]

    def _make_host_room(self, node: int, size: int, is_early: bool) -> bool:
        """Return whether a node is worth a place on the host, and `size` blocks are free there."""
        pool = self._pool
        if size > pool.num_host_blocks:
            return False
        while len(pool.free_host) < size and pool.unheld_host.size:
            victim = pool.unheld_host.victim(pool.now_s)
            if is_early and pool.is_retained(victim):
                return False
            pool.remove(victim)
            if self._is_done(node):  # That was the last state to follow it.
                return False
        return len(pool.free_host) >= size

    def _is_done(self, node: int) -> bool:
        return self._pool.kind(node) == SPENT and not self._pool.tree.children(node)
