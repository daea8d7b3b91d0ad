"""Where each cached block lives, who holds it, and which one makes room.

A device block is free, held by sequences, or unheld and waiting in the eviction order. A node of
the tree has one block, or those of its state, all on the device or all on the host, and a device
node's parent is on the device too. Moves are reported as copies. The runner makes them in order and
before any computation, so a block can be handed on as soon as the copy out of it is listed.
"""

from array import array
from collections.abc import Sequence
from math import inf, nextafter

from warmfleet.worker.cache.attachments import HIDDEN, Attachments, BlockIds, SavedState
from warmfleet.worker.cache.order import AWAITED, RETAINED, SPENT, EvictionOrder, Policy
from warmfleet.worker.cache.retention import Retention
from warmfleet.worker.cache.tree import NONE, HashJournal, Parent, PrefixTree
from warmfleet.worker.step import Copy, Place


class BlockPool:
    """Owns the block ids of both tiers, their reference counts, the prefix tree and eviction.

    A block's reference count is the number of sequences that hold it, and a held block is never
    evicted. No node leaves a tier before its children, so what is cached is always a whole prefix.
    A state is never held as a whole: it can leave at any time, and frees the blocks that no
    sequence holds and no other state names.
    """

    def __init__(
        self,
        num_blocks: int,
        num_host_blocks: int,
        policy: Policy,
        max_retained: int,
        has_states: bool = False,
    ) -> None:
        self.has_states = has_states
        self.num_blocks = num_blocks
        self.num_host_blocks = num_host_blocks
        self.ref_counts = array("i", [0]) * num_blocks
        self.num_available = num_blocks  # Those that no sequence holds.
        self.journal = HashJournal()
        self.copies: list[Copy] = []
        self.now_s = 0.0
        self._policy = policy
        self._max_retained = max_retained
        self.clear()

    def clear(self) -> None:
        """Forget all content. Held blocks stay with their holders, and are free after them."""
        # A state that ends on a whole block may have no block of its own, but its parent has one.
        capacity = (self.num_blocks + self.num_host_blocks) * (1 + self.has_states)
        self.journal.clear()
        self.tree = PrefixTree(capacity, self.journal)
        self.retention = Retention(self._max_retained)
        self.node_at = array("i", [NONE]) * self.num_blocks
        self.block_of = array("i", [NONE]) * capacity
        self.on_host = bytearray(capacity)
        self.attached = bytearray(capacity)
        self.states: dict[int, SavedState] = {}  # By node.
        self.num_cached = 0  # Device blocks that belong to a node.
        self.state_counts = array("i", [0]) * self.num_blocks  # The states that name each block.
        self.pulled_for: dict[int, int] = {}  # Nodes from a peer, and the request that asked.
        self._kinds = array("b", [0]) * capacity
        self._device_children = array("i", [0]) * capacity
        unheld = (block for block, count in enumerate(self.ref_counts) if not count)
        self.free = array("i", unheld)[::-1]
        self.free_host = array("i", reversed(range(self.num_host_blocks)))
        self.unheld = EvictionOrder(capacity, self._policy, self._device_children.__getitem__)
        self.unheld_host = EvictionOrder(capacity, self._policy, self.tree.children)

    def has(self, node: int, needs: Attachments) -> bool:
        return self.attached[node] & needs == needs

    def place(self, node: int) -> Place:
        return Place("host" if self.on_host[node] else "device", self.block_of[node])

    def places(self, node: int) -> list[Place]:
        if node not in self.states:
            return [self.place(node)]
        tier = self.place(node).tier
        return [Place(tier, block) for block in self.states[node].block_ids]

    def is_held(self, node: int) -> bool:
        block = self.block_of[node]
        return block != NONE and not self.on_host[node] and self.ref_counts[block] > 0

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
        while not self.free:
            self._evict()
        block = self.free.pop()
        self.ref_counts[block] = 1
        self.num_available -= 1
        return block

    def allocate_many(self, count: int) -> BlockIds:
        return array("i", [self.allocate() for _ in range(count)])

    def share(self, blocks: Sequence[int]) -> None:
        """Add a holder to blocks of a state."""
        ref_counts = self.ref_counts
        for block in blocks:
            self.num_available -= not ref_counts[block]
            ref_counts[block] += 1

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

    def hold_state(self, path: Sequence[int], node: int) -> tuple[list[int], BlockIds]:
        """Hold a path's blocks on the device, and those of the state that follows it."""
        state = self.states[node]
        self._order(node).remove(node)
        blocks = self.hold(path, None, hidden=False)
        if self.on_host[node]:
            self._restore([node])
        else:
            self.share(state.block_ids)
        self._kinds[node] = AWAITED
        self._enqueue(node, self.now_s)
        return blocks, state.block_ids

    def release(self, blocks: Sequence[int], kind: int) -> None:
        ref_counts, retained = self.ref_counts, self.retention.until_s
        for block in reversed(blocks):  # So that a sequence is evicted from its end.
            ref_counts[block] = count = ref_counts[block] - 1
            assert count >= 0, "a block was released twice"
            if count:
                continue
            self.num_available += 1
            node = self.node_at[block]
            if node != NONE:
                self._kinds[node] = kind
                self.unheld.push(node, RETAINED if node in retained else kind, self.now_s)
            elif not self.state_counts[block]:
                self.free.append(block)

    def touch(self, node: int, kind: int | None = None) -> None:
        """Count a node as just used, and perhaps as of another kind."""
        if kind is not None:
            self._kinds[node] = kind
        if not self.is_held(node):
            self._order(node).remove(node)
            self._enqueue(node, self.now_s)

    def spend_if_useless(self, node: int) -> None:
        """KV that no state follows can never be resumed, so it goes first."""
        is_useless = self.has_states and node != NONE and not self.tree.children(node)
        if is_useless and node in self._order(node):  # Otherwise it is held, or about to be.
            self.touch(node, SPENT)

    def insert(
        self, block: int, parent: Parent, key: bytes, block_hash: int | None, attached: Attachments
    ) -> int:
        """Make a held block's content known, and return its node."""
        node = self.tree.add(parent, key, block_hash)
        self.attached[node] = attached
        self._bind(node, [block])
        return node

    def insert_state(
        self,
        state: SavedState,
        parent: Parent,
        key: bytes,
        state_hash: int | None,
        attached: Attachments,
    ) -> None:
        """Make a state of held blocks known. It is spent until it is touched."""
        node = state.node = self.tree.add(parent, key, state_hash)
        self.states[node], self.block_of[node] = state, NONE
        self.attached[node], self._kinds[node] = attached, SPENT
        self._bind(node, state.block_ids)
        self._enqueue(node, self.now_s)

    def merge(self, block: int, node: int, attached: Attachments) -> int:
        """Trade a private block for the node that has the same content, and return its block."""
        if self.on_host[node]:
            self.unheld_host.remove(node)
            self.free_host.append(self.block_of[node])
            self.attached[node] = attached
            self._bind(node, [block])
            return block
        if not self.has(node, attached):
            self.copies.append(Copy(Place("device", block), self.place(node), hidden=True))
            self.attached[node] |= attached
        self.release([block], AWAITED)
        return self._hold(node)

    def remove(self, node: int) -> None:
        """Forget a leaf. Its blocks are free, or else stay with their other owners."""
        if not self.is_held(node):
            self._order(node).remove(node)
        if self.on_host[node]:
            self.free_host.extend(self._blocks(node))
        else:
            self._unbind(node)
        parent = self.tree.parents[node]
        self.tree.remove(node)
        self.retention.drop(node)
        self.pulled_for.pop(node, None)
        self.unheld_host.lost_child(parent)
        if self.has_states:
            self.states.pop(node, None)
            self.spend_if_useless(parent)

    def _blocks(self, node: int) -> Sequence[int]:
        return self.states[node].block_ids if node in self.states else (self.block_of[node],)

    def _evict(self) -> None:
        """Move the node that is worth least to the host, or else forget it."""
        assert self.unheld.size, "the caller checks for room"
        node = self.unheld.victim(self.now_s)
        if node in self.states:
            node = self._pass_over_states(node)
        if not self.num_host_blocks or not self._make_host_room(node):
            return self.remove(node)
        sources = self.places(node)
        self.unheld.remove(node)
        self._unbind(node)
        self._settle(node, array("i", [self.free_host.pop() for _ in sources]))
        self.on_host[node] = True
        self._list_copies(node, sources)
        self._enqueue(node, self.unheld.used_s(node))

    def _pass_over_states(self, node: int) -> int:
        """Go on from a victim to the next, for as long as it is a state that is in use.

        KV does not age while it is held, however long an answer takes, and nor should its state.
        If nothing else is left, a state that many sequences share, like a system prompt's, stays
        the longest.
        """
        passed: dict[int, int] = {}
        while node not in passed:
            num_users = self._num_users(node)
            is_fresh = self.unheld.used_s(node) == self.now_s
            if num_users == 0 or (num_users == 1 and is_fresh):
                return node
            passed[node] = num_users
            self.touch(node)
            node = self.unheld.victim(self.now_s)
        return min(passed, key=passed.__getitem__)

    def _num_users(self, node: int) -> int:
        """Count the sequences that hold the KV before a state that is still wanted."""
        parent = self.tree.parents[node]
        if node not in self.states or parent == NONE or self.unheld.is_spent(node):
            return 0
        return self.ref_counts[self.block_of[parent]]

    def _make_host_room(self, node: int) -> bool:
        """Return whether a node is worth a place on the host, and now has one."""
        size = len(self._blocks(node))
        if size > self.num_host_blocks:
            return False
        while len(self.free_host) < size and self.unheld_host.size and not self._is_done(node):
            self.remove(self.unheld_host.victim(self.now_s))
        return len(self.free_host) >= size and not self._is_done(node)

    def _is_done(self, node: int) -> bool:
        return self.unheld.is_spent(node) and not self.tree.children(node)

    def _restore(self, nodes: Sequence[int]) -> list[int]:
        """Bring nodes to the device, and return their blocks, which are held."""
        rooms = [self.allocate_many(len(self._blocks(node))) for node in nodes]
        for node, blocks in zip(nodes, rooms, strict=True):
            sources = self.places(node)
            self.free_host.extend(self._blocks(node))
            self._bind(node, blocks)
            self._list_copies(node, sources)
        return [block for blocks in rooms for block in blocks]

    def _list_copies(self, node: int, sources: Sequence[Place]) -> None:
        hidden = self.has(node, HIDDEN)
        for source, target in zip(sources, self.places(node), strict=True):
            self.copies.append(Copy(source, target, hidden))
            hidden = False  # Only a node's first block can be KV.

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
            self.num_available -= 1
        self.ref_counts[block] += 1
        return block

    def _order(self, node: int) -> EvictionOrder:
        return self.unheld_host if self.on_host[node] else self.unheld

    def _enqueue(self, node: int, used_s: float) -> None:
        kind = RETAINED if node in self.retention.until_s else self._kinds[node]
        self._order(node).push(node, kind, used_s)

    def _settle(self, node: int, blocks: Sequence[int]) -> None:
        if node not in self.states:
            [self.block_of[node]] = blocks
        elif blocks is not self.states[node].block_ids:
            self.states[node].block_ids = array("i", blocks)

    def _bind(self, node: int, blocks: Sequence[int]) -> None:
        """Give a node device blocks."""
        self.on_host[node] = False
        if node in self.states:
            self._settle(node, blocks)
            for block in blocks:
                self.num_cached += not self.state_counts[block]
                self.state_counts[block] += 1
        else:
            self.block_of[node], self.node_at[blocks[0]] = blocks[0], node
            self.num_cached += 1
        if (parent := self.tree.parents[node]) != NONE:
            self._device_children[parent] += 1

    def _unbind(self, node: int) -> None:
        """Take its device blocks from a node, and free those that have no other owner."""
        if node in self.states:
            for block in reversed(self.states[node].block_ids):
                self.state_counts[block] -= 1
                self.num_cached -= not self.state_counts[block]
                if not (self.ref_counts[block] or self.state_counts[block]):
                    self.free.append(block)
        else:
            block = self.block_of[node]
            self.node_at[block] = NONE
            self.num_cached -= 1
            if not self.ref_counts[block]:
                self.free.append(block)
        if (parent := self.tree.parents[node]) != NONE:
            self._device_children[parent] -= 1
            self.unheld.lost_child(parent)
