"""Where each cached block lives, who holds it, and which one makes room.

A device block is free, held by sequences, or unheld and waiting in the eviction order. Every node
of the tree has exactly one block, on the device or on the host, and a device node's parent is on
the device too. Moves are reported as copies. The runner makes them in order and before any
computation, so a block can be handed on as soon as the copy out of it is listed.
"""

from array import array
from collections.abc import Sequence
from math import inf, nextafter

from warmfleet.worker.cache.order import RETAINED, EvictionOrder, Policy
from warmfleet.worker.cache.retention import Retention
from warmfleet.worker.cache.tree import NONE, HashJournal, Parent, PrefixTree
from warmfleet.worker.step import Copy, Place


class BlockPool:
    """Owns the block ids of both tiers, their reference counts, the prefix tree and eviction.

    A block's reference count is the number of sequences that hold it, and a held block is never
    evicted. No node leaves a tier before its children, so what is cached is always a whole prefix.
    """

    def __init__(self, num_blocks: int, num_host_blocks: int, policy: Policy, max_retained: int):
        self.num_blocks = num_blocks
        self.num_host_blocks = num_host_blocks
        self.ref_counts = array("i", [0]) * num_blocks
        self.journal = HashJournal()
        self.copies: list[Copy] = []
        self.now_s = 0.0
        self._policy = policy
        self._max_retained = max_retained
        self.clear()

    def clear(self) -> None:
        """Forget all content. Held blocks stay with their holders, and are free after them."""
        capacity = self.num_blocks + self.num_host_blocks
        self.journal.clear()
        self.tree = PrefixTree(capacity, self.journal)
        self.retention = Retention(self._max_retained)
        self.node_at = array("i", [NONE]) * self.num_blocks
        self.block_of = array("i", [NONE]) * capacity
        self.on_host = bytearray(capacity)
        self.scored = bytearray(capacity)  # Whether final hidden states are stored with a node.
        self.pulled_for: dict[int, int] = {}  # Nodes from a peer, and the request that asked.
        self._kinds = bytearray(capacity)
        self._device_children = array("i", [0]) * capacity
        unheld = (block for block, count in enumerate(self.ref_counts) if not count)
        self.free = array("i", unheld)[::-1]
        self.free_host = array("i", reversed(range(self.num_host_blocks)))
        self.unheld = EvictionOrder(capacity, self._policy, self._device_children.__getitem__)
        self.unheld_host = EvictionOrder(capacity, self._policy, self.tree.children)

    @property
    def num_available(self) -> int:
        return len(self.free) + self.unheld.size

    def place(self, node: int) -> Place:
        return Place("host" if self.on_host[node] else "device", self.block_of[node])

    def is_held(self, node: int) -> bool:
        return not self.on_host[node] and self.ref_counts[self.block_of[node]] > 0

    def tick(self, now_s: float) -> None:
        """Move the clock on. It never stands still, so that a later use is always the newer."""
        self.now_s = max(now_s, nextafter(self.now_s, inf))
        for node in self.retention.expire(self.now_s):
            self.touch(node)

    def take_copies(self) -> list[Copy]:
        copies, self.copies = self.copies, []
        return copies

    def allocate(self) -> int:
        """Return a device block with one holder and no content."""
        block = self.free.pop() if self.free else self._evict()
        self.ref_counts[block] = 1
        return block

    def hold(self, path: Sequence[int], source: int | None, hidden: bool) -> list[int]:
        """Hold a path's blocks on the device, followed by a private copy of `source`, if any."""
        blocks = [self._hold(node) for node in path if not self.on_host[node]]
        away = path[len(blocks) :]
        # Take the blocks that will be read out of the eviction order, so that making room cannot
        # drop them.
        for node in away:
            self.unheld_host.remove(node)
        if source is not None and self.on_host[source]:
            self.unheld_host.remove(source)
        while len(blocks) < len(path):
            # Restoring a block may first evict another to the host. Doing that in small rounds
            # reuses the host blocks just freed, so that a full host tier drops little.
            room = max(len(self.free) + len(self.free_host), self.num_host_blocks // 64, 1)
            blocks += self._restore(path[len(blocks) : len(blocks) + room])
        if source is not None:
            blocks.append(self._duplicate(source, hidden))
        return blocks

    def release(self, blocks: Sequence[int], kind: int) -> None:
        ref_counts, retained = self.ref_counts, self.retention.until_s
        for block in reversed(blocks):  # So that a sequence is evicted from its end.
            ref_counts[block] = count = ref_counts[block] - 1
            assert count >= 0, "a block was released twice"
            if count:
                continue
            node = self.node_at[block]
            if node == NONE:
                self.free.append(block)
            else:
                self._kinds[node] = kind
                self.unheld.push(node, RETAINED if node in retained else kind, self.now_s)

    def touch(self, node: int) -> None:
        """Count a block as just used."""
        if not self.is_held(node):
            self._order(node).remove(node)
            self._enqueue(node, self.now_s)

    def insert(
        self, block: int, parent: Parent, key: bytes, block_hash: int | None, scored: bool
    ) -> int:
        """Make a held block's content known, and return its node."""
        node = self.tree.add(parent, key, block_hash)
        self.scored[node] = scored
        self._bind(node, block)
        return node

    def merge(self, block: int, node: int, scored: bool) -> int:
        """Trade a private block for the node that has the same content, and return its block."""
        if self.on_host[node]:
            self.unheld_host.remove(node)
            self.free_host.append(self.block_of[node])
            self.scored[node] = scored
            self._bind(node, block)
            return block
        if scored and not self.scored[node]:
            self.copies.append(Copy(Place("device", block), self.place(node), hidden=True))
            self.scored[node] = True
        self.ref_counts[block] = 0
        self.free.append(block)
        return self._hold(node)

    def remove(self, node: int) -> None:
        """Forget a leaf. Its block is free, or else private to its holder."""
        if not self.is_held(node):
            self._order(node).remove(node)
            (self.free_host if self.on_host[node] else self.free).append(self.block_of[node])
        if not self.on_host[node]:
            self._unbind(node)
        self._forget(node)
        self.unheld_host.lost_child(self.tree.parents[node])

    def _forget(self, node: int) -> None:
        self.tree.remove(node)
        self.retention.until_s.pop(node, None)
        self.pulled_for.pop(node, None)

    def _evict(self) -> int:
        assert self.unheld.size, "the caller checks for room"
        if not self.free_host and self.unheld_host.size:
            self.remove(self.unheld_host.victim(self.now_s))
        node = self.unheld.victim(self.now_s)
        self.unheld.remove(node)
        self._unbind(node)
        if not self.free_host:
            self._forget(node)
            return self.block_of[node]
        source = self.place(node)
        self.block_of[node], self.on_host[node] = self.free_host.pop(), True
        self.copies.append(Copy(source, self.place(node), bool(self.scored[node])))
        self._enqueue(node, self.unheld.used_s(node))
        return source.block_id

    def _restore(self, nodes: Sequence[int]) -> list[int]:
        blocks = [self.allocate() for _ in nodes]
        for node, block in zip(nodes, blocks, strict=True):
            source = self.place(node)
            self.copies.append(Copy(source, Place("device", block), bool(self.scored[node])))
            self.free_host.append(source.block_id)
            self._bind(node, block)
        return blocks

    def _duplicate(self, node: int, hidden: bool) -> int:
        source = self.place(node)
        if source.tier == "device":
            self.touch(node)
        # If this evicts a source on the device, it returns that very block, still intact.
        target = Place("device", self.allocate())
        if source.tier == "host":
            self._enqueue(node, self.now_s)
        if target != source:
            self.copies.append(Copy(source, target, hidden))
        return target.block_id

    def _hold(self, node: int) -> int:
        block = self.block_of[node]
        if self.ref_counts[block] == 0:
            self.unheld.remove(node)
        self.ref_counts[block] += 1
        return block

    def _order(self, node: int) -> EvictionOrder:
        return self.unheld_host if self.on_host[node] else self.unheld

    def _enqueue(self, node: int, used_s: float) -> None:
        kind = RETAINED if node in self.retention.until_s else self._kinds[node]
        self._order(node).push(node, kind, used_s)

    def _bind(self, node: int, block: int) -> None:
        self.node_at[block], self.block_of[node], self.on_host[node] = node, block, False
        if (parent := self.tree.parents[node]) != NONE:
            self._device_children[parent] += 1

    def _unbind(self, node: int) -> None:
        self.node_at[self.block_of[node]] = NONE
        if (parent := self.tree.parents[node]) != NONE:
            self._device_children[parent] -= 1
            self.unheld.lost_child(parent)
