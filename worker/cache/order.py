"""The order in which one tier gives up its unheld blocks.

Each kind of block has a queue in order of last use, and the policy says which end of which queue is
worth least. A block never leaves before its children: one whose turn comes too soon is parked, and
goes to the front of its queue when its last child has gone.
"""

from array import array
from collections.abc import Callable, Iterator, Sequence
from heapq import merge

from warmfleet.worker.cache.tree import NONE

SPENT = -1  # The kind that no later prompt is expected to want. It goes first, and to no tier.
RETAINED = 0  # The kind that goes only when no other is left.
AWAITED = 1  # Blocks that an open request will come back for. A policy may add further kinds.


class Policy:
    """Least recently used: all blocks are of one kind."""

    num_kinds = 1

    def classify(self, hashes: Sequence[int], num_cached: int, now_s: float) -> int:
        """Learn from an admitted prompt and the blocks it found, and return its kind."""
        return AWAITED

    def worth(self, kind: int, age_s: float) -> float:
        return -age_s


class EvictionOrder:
    """Owns the queues of one tier's unheld blocks, and names the next to evict."""

    def __init__(self, capacity: int, policy: Policy, has_children: Callable[[int], object]):
        # Circular linked lists. Entry `capacity + kind` is both ends of that kind's queue, and the
        # last entry is that of SPENT.
        self._ends = range(capacity, capacity + policy.num_kinds + 2)
        self._next = array("i", [NONE]) * capacity + array("i", self._ends)
        self._previous = self._next[:]
        self._kinds = array("b", [0]) * capacity
        self._used_s = array("d", [0]) * capacity
        self._parked: set[int] = set()
        self._policy = policy
        self._has_children = has_children
        # A run of blocks with one time of last use is evicted as a whole. This remembers the entry
        # before the current run, and that time.
        self._run = (self._ends[RETAINED], -1.0)
        self.size = 0

    def __contains__(self, node: int) -> bool:
        return self._next[node] != NONE or node in self._parked

    def is_spent(self, node: int) -> bool:
        return self._kinds[node] == SPENT

    def used_s(self, node: int) -> float:
        return self._used_s[node]

    def push(self, node: int, kind: int, used_s: float) -> None:
        self._kinds[node], self._used_s[node] = kind, used_s
        self._link(node, self._previous[self._ends[kind]])
        self.size += 1

    def remove(self, node: int) -> None:
        if self._next[node] == NONE:
            self._parked.remove(node)
        else:
            self._unlink(node)
        self.size -= 1

    def victim(self, now_s: float) -> int:
        """Return the childless block that is worth least."""
        while self._has_children(node := self._cheapest(now_s)):
            self._unlink(node)
            self._parked.add(node)
        return node

    def lost_child(self, node: int) -> None:
        if node in self._parked and not self._has_children(node):
            self._parked.remove(node)
            self._link(node, self._ends[self._kinds[node]])

    def newest_first(self) -> Iterator[int]:
        return merge(*map(self._backwards, self._ends), key=self.used_s, reverse=True)

    def _cheapest(self, now_s: float) -> int:
        if (node := self._next[self._ends[SPENT]]) != self._ends[SPENT]:
            return node
        before, run_s = self._run
        node = self._next[before]
        if 0 <= node < self._ends.start and self._used_s[node] == run_s and self._kinds[node]:
            return node
        offers = [
            (self._policy.worth(kind, now_s - self._used_s[node]), self._used_s[node], node)
            for kind, end in enumerate(self._ends)
            if kind != RETAINED and self._next[end] != end
            for node in (self._next[end], self._previous[end])
        ]
        if not offers:
            return self._next[self._ends[RETAINED]]
        _, run_s, node = min(offers)
        while (before := self._previous[node]) < self._ends.start and self._used_s[before] == run_s:
            node = before
        self._run = (before, run_s)
        return node

    def _backwards(self, end: int) -> Iterator[int]:
        node = end
        while (node := self._previous[node]) != end:
            yield node

    def _link(self, node: int, before: int) -> None:
        after = self._next[before]
        self._previous[node], self._next[node] = before, after
        self._next[before] = self._previous[after] = node

    def _unlink(self, node: int) -> None:
        before, after = self._previous[node], self._next[node]
        self._next[before], self._previous[after] = after, before
        self._next[node] = NONE
