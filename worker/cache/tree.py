"""The prefix tree: which block of tokens follows which.

A node is an index into flat arrays, so a million of them give the garbage collector almost nothing
to visit. Its key is its tokens, and only keys are compared: hashes serve just to tell routers what
is here. Siblings are sorted by key, so the one that shares most with a key lies next to it.
"""

from array import array
from bisect import bisect_left, bisect_right, insort
from collections.abc import Iterable, Sequence

from warmfleet.worker.protocol import CacheEvents

NONE = -1  # An array's stand-in for None.
Parent = int | bytes  # A node, or the root that names a namespace.


class HashJournal:
    """The set of hashes that a worker holds, and its net change since the last report."""

    def __init__(self) -> None:
        self._counts: dict[int, int] = {}  # Above 1 only where hashes collide.
        self._changes: dict[int, bool] = {}  # True for stored, False for evicted.

    def add(self, block_hash: int) -> None:
        count = self._counts.get(block_hash, 0)
        self._counts[block_hash] = count + 1
        if count == 0:
            self._note(block_hash, stored=True)

    def remove(self, block_hash: int) -> None:
        count = self._counts.pop(block_hash)
        if count > 1:
            self._counts[block_hash] = count - 1
        else:
            self._note(block_hash, stored=False)

    def clear(self) -> None:
        for block_hash in self._counts:
            self._note(block_hash, stored=False)
        self._counts = {}

    def take(self) -> CacheEvents:
        events = CacheEvents([], [])
        for block_hash, stored in self._changes.items():
            (events.stored if stored else events.evicted).append(block_hash)
        self._changes = {}
        return events

    def _note(self, block_hash: int, stored: bool) -> None:
        if self._changes.pop(block_hash, None) is None:  # Otherwise it undoes the last change.
            self._changes[block_hash] = stored


class PrefixTree:
    """Owns the nodes of a trie over blocks. Only leaves leave, and the journal is told."""

    def __init__(self, capacity: int, journal: HashJournal) -> None:
        self.keys = [b""] * capacity
        self.hashes = array("Q", [0]) * capacity
        self.announced = bytearray(capacity)  # Whether a node has a hash that routers know of.
        self.parents = array("i", [NONE]) * capacity  # NONE right under a root.
        self._roots: dict[int, bytes] = {}
        self._only_child = array("i", [NONE]) * capacity
        self._siblings: dict[Parent, array[int]] = {}  # For roots and for nodes that branch.
        self._unused = array("i", reversed(range(capacity)))
        self._journal = journal

    def __len__(self) -> int:
        return len(self.keys) - len(self._unused)

    def parent(self, node: int) -> Parent:
        parent = self.parents[node]
        return self._roots[node] if parent == NONE else parent

    def children(self, parent: Parent) -> Sequence[int]:
        if isinstance(parent, int) and (child := self._only_child[parent]) != NONE:
            return (child,)
        return self._siblings.get(parent, ())

    def find(self, parent: Parent, key: bytes) -> int | None:
        children = self.children(parent)
        if not children:
            return None
        node = children[self._position(children, key) % len(children) if len(children) > 1 else 0]
        return node if self.keys[node] == key else None

    def descend(self, root: bytes, keys: Iterable[bytes]) -> list[int]:
        """Return the nodes that spell the leading keys."""
        path: list[int] = []
        only_child, own_keys, child = self._only_child, self.keys, NONE
        for key in keys:
            if child == NONE or own_keys[child] != key:  # Most nodes have one child, and skip this.
                if (found := self.find(path[-1] if path else root, key)) is None:
                    break
                child = found
            path.append(child)
            child = only_child[child]
        return path

    def around(self, parent: Parent, key: bytes, reach: int) -> Sequence[int]:
        """Return the children that sort within `reach` places of `key`, on either side."""
        children = self.children(parent)
        position = self._position(children, key)
        return children[max(position - reach, 0) : position + reach]

    def up_to(self, parent: Parent, key: bytes) -> int | None:
        """Return the last child that does not sort after `key`."""
        children = self.children(parent)
        count = bisect_right(children, key, key=self.keys.__getitem__)
        return children[count - 1] if count else None

    def add(self, parent: Parent, key: bytes, block_hash: int | None) -> int:
        node = self._unused.pop()
        self.keys[node] = key
        self.announced[node] = block_hash is not None
        if block_hash is not None:
            self.hashes[node] = block_hash
            self._journal.add(block_hash)
        if isinstance(parent, bytes):
            self.parents[node], self._roots[node] = NONE, parent
            self._add_sibling(parent, node)
        else:
            self.parents[node] = parent
            if self._only_child[parent] == NONE and parent not in self._siblings:
                self._only_child[parent] = node
            else:
                self._add_sibling(parent, node)
        return node

    def remove(self, node: int) -> None:
        assert self._only_child[node] == NONE and node not in self._siblings, "it is not a leaf"
        parent = self.parents[node]
        if parent != NONE and self._only_child[parent] == node:
            self._only_child[parent] = NONE
        else:
            self._remove_sibling(self._roots.pop(node, parent), node)
        if self.announced[node]:
            self._journal.remove(self.hashes[node])
        self.keys[node] = b""
        self._unused.append(node)

    def _add_sibling(self, parent: Parent, node: int) -> None:
        if parent not in self._siblings:
            self._siblings[parent] = array("i", self.children(parent))
            if isinstance(parent, int):
                self._only_child[parent] = NONE
        insort(self._siblings[parent], node, key=self.keys.__getitem__)

    def _remove_sibling(self, parent: Parent, node: int) -> None:
        siblings = self._siblings[parent]
        del siblings[self._position(siblings, self.keys[node])]
        if not siblings:
            del self._siblings[parent]

    def _position(self, siblings: Sequence[int], key: bytes) -> int:
        return bisect_left(siblings, key, key=self.keys.__getitem__)
