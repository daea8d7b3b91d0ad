"""The order in which one tier gives up its unheld blocks.

Each kind of block has a least-recently-used queue, and the policy says which queue's head is worth
least. A block never leaves before its children: one that reaches the head too soon is parked, and
returns to the head when its last child has gone.
"""

from array import array
from collections.abc import Callable, Iterator, Sequence
from heapq import merge

from warmfleet.worker.cache.tree import NONE

RETAINED = 0  # The kind that goes only when no other is left. A policy's kinds count from 1.


class Policy:
    """Least recently used: all blocks are of one kind."""

    num_kinds = 1

    def classify(self, hashes: Sequence[int], now_s: float) -> int:
        """Learn from an admitted prompt, and return the kind of its blocks."""
        return 1

    def worth(self, kind: int, age_s: float) -> float:
        return -age_s


class EvictionOrder:
    def __init__(self, capacity: int, policy: Policy, has_children: Callable[[int], object]):
        # Circular linked lists. Entry `capacity + kind` is both ends of that kind's queue.
        self._ends = range(capacity, capacity + policy.num_kinds + 1)
        self._next = array("i", [NONE]) * capacity + array("i", self._ends)
        self._previous = self._next[:]
        self._kinds = bytearray(capacity)
        self._used_s = array("d", [0]) * capacity
        self._parked: set[int] = set()
        self._policy = policy
        self._has_children = has_children
        self._last = (self._ends[1], -1.0)  # The last victim's queue and time of use.
        self.size = 0

    def __contains__(self, node: int) -> bool:
        return self._next[node] != NONE or node in self._parked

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
        while self._has_children(node := self._next[self._cheapest_queue(now_s)]):
            self._unlink(node)
            self._parked.add(node)
        return node

    def lost_child(self, node: int) -> None:
        if node in self._parked and not self._has_children(node):
            self._parked.remove(node)
            self._link(node, self._ends[self._kinds[node]])

    def newest_first(self) -> Iterator[int]:
        return merge(*map(self._backwards, self._ends), key=self.used_s, reverse=True)

    def _cheapest_queue(self, now_s: float) -> int:
        heads, used_s = self._next, self._used_s
        end, last_used_s = self._last
        if heads[end] != end and used_s[heads[end]] == last_used_s:
            return end  # Blocks that were released together are worth the same.
        offers = [
            (self._policy.worth(kind, now_s - used_s[heads[end]]), used_s[heads[end]], end)
            for kind, end in enumerate(self._ends)
            if heads[end] != end and kind != RETAINED
        ]
        if not offers:
            return self._ends[RETAINED]
        _, last_used_s, end = min(offers)
        self._last = (end, last_used_s)
        return end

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
