"""Where each cached block lives, and who holds it. `evictor` decides which one makes room.

A device block is free, held by sequences, or unheld and waiting for its turn to leave. A node of
the tree has one block, or those of its state, all on the device or all on the host, and a device
node's parent is on the device too. Moves are reported as copies. The runner makes them in order and
before any computation, so a block can be handed on as soon as the copy out of it is listed.
"""

from array import array
from collections import OrderedDict
from collections.abc import Sequence
from itertools import islice
from math import inf, nextafter

from warmfleet.worker.cache.attachments import HIDDEN, Attachments, BlockIds, SavedState
from warmfleet.worker.cache.evictor import Evictor
from warmfleet.worker.cache.moves import CopyList
from warmfleet.worker.cache.order import AWAITED, RETAINED, SPENT, EvictionOrder, Policy
from warmfleet.worker.cache.retention import Dropped, Retention
from warmfleet.worker.cache.tree import NONE, HashJournal, Parent, PrefixTree
from warmfleet.worker.step import Copy, Place

SOUND = -1.0  # In `doubted_s`


class BlockPool:
    """Owns the block ids of both tiers, their reference counts and the prefix tree.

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
        self.num_available = num_blocks  # Those that no sequence holds or has reserved.
        self.num_reserved = 0
        self.journal = HashJournal()
        self.copies = CopyList()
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
        self.retention = Retention(self._max_retained, self.has_states)
        self.node_at = array("i", [NONE]) * self.num_blocks
        self.block_of = array("i", [NONE]) * capacity
        self.on_host = bytearray(capacity)
        self.attached = bytearray(capacity)
        self.scored: OrderedDict[int, None] = OrderedDict()  # With hidden states, oldest first
        # A node's KV is SOUND once finite logits have come of it. Until then, only a sequence that
        # was admitted after this time can vouch for it.
        self.doubted_s = array("d", [0]) * capacity
        self.states: dict[int, SavedState] = {}  # By node.
        self.num_cached = 0  # Device blocks that belong to a node.
        self.state_counts = array("i", [0]) * self.num_blocks  # The states that name each block.
        self.pulled_for: dict[int, int] = {}  # Nodes from a peer, and the request that asked.
        self._kinds = array("b", [0]) * capacity
        self._staying = array("i", [0]) * capacity  # Children on the device that are not leaving.
        unheld = (block for block, count in enumerate(self.ref_counts) if not count)
        self.free = array("i", unheld)[::-1]
        self.free_host = array("i", reversed(range(self.num_host_blocks)))
        self.unheld = EvictionOrder(capacity, self._policy, self._staying.__getitem__)
        self.unheld_host = EvictionOrder(capacity, self._policy, self.tree.children)
        self.evictor = Evictor(self)

    @property
    def round_blocks(self) -> int:
        """How many blocks to move at once, so that a full host tier drops little too soon."""
        return max(len(self.free_host), self.num_host_blocks // 64 or 1)

    def has(self, node: int, needs: Attachments) -> bool:
        return self.attached[node] & needs == needs

    def attach(self, node: int, attached: Attachments) -> None:
        self.attached[node] = attached
        if attached & HIDDEN and self.tree.keys[node]:
            self.scored[node] = None
        else:
            self.scored.pop(node, None)

    def blocks(self, node: int) -> Sequence[int]:
        return self.states[node].block_ids if node in self.states else (self.block_of[node],)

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

    def is_retained(self, node: int) -> bool:
        return node in self.retention.until_s

    def kind(self, node: int) -> int:
        return RETAINED if node in self.retention.until_s else self._kinds[node]

    def tick(self, now_s: float) -> None:
        """Move the clock on. It never stands still, so that a later use is always the newer."""
        self.now_s = max(now_s, nextafter(self.now_s, inf))
        for node in self.retention.expire(self.now_s):
            self.touch(node)

    def take_copies(self) -> list[Copy]:
        copies, self.copies = self.copies, CopyList()
        return copies

    def list_moves(self, nodes: Sequence[int], room: Sequence[int]) -> list[list[int]]:
        """Copy nodes from their tier to blocks of the other, and return each one's new blocks."""
        owned = [self.blocks(node) for node in nodes]
        sources = [block for blocks in owned for block in blocks]
        # Only a node's first block can be KV.
        hidden = {self.blocks(node)[0] for node in nodes if node in self.scored}
        moved = iter(self.copies.move(self.place(nodes[0]).tier, sources, room, hidden))
        return [list(islice(moved, len(blocks))) for blocks in owned]

    def next_free(self, count: int) -> BlockIds:
        """Evict what it takes to allocate `count` blocks, and return those that would be."""
        if len(self.free) < count:
            self.evictor.make_free(count)
        return self.free[len(self.free) - count :]

    def allocate(self) -> int:
        if not self.free:
            self.evictor.make_free(1)
        block = self.free.pop()
        self.ref_counts[block] = 1
        self.num_available -= 1
        return block

    def allocate_many(self, count: int) -> BlockIds:
        """Return device blocks with one holder and no content."""
        blocks = array("i", sorted(self.next_free(count)))
        del self.free[len(self.free) - count :]
        for block in blocks:
            self.ref_counts[block] = 1
        self.num_available -= count
        return blocks

    def reserve(self, count: int) -> None:
        """Promise blocks that will be allocated later. A negative count ends the promise."""
        self.num_reserved += count
        self.num_available -= count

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
            room = max(self.evictor.num_ready + len(self.free_host), self.round_blocks)
            blocks += self._restore(path[len(blocks) : len(blocks) + room])
        if source is not None:
            blocks.append(self._duplicate(source, hidden))
        return blocks

    def hold_state(self, path: Sequence[int], node: int) -> tuple[list[int], BlockIds]:
        """Hold a path's blocks on the device, and those of the state that follows it."""
        state = self.states[node]
        self._dequeue(node)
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
        leaving = self.evictor.leaving
        if self.is_held(node) or (kind == SPENT and node in leaving):
            return
        nodes = [node]
        while nodes[-1] in leaving and (parent := self.tree.parents[nodes[-1]]) in leaving:
            nodes.append(parent)  # It cannot stay on the device without these.
        for each in nodes:
            self._dequeue(each)
            self._enqueue(each, self.now_s)

    def spend_if_useless(self, node: int) -> None:
        """KV that no state follows can never be resumed, so it goes first."""
        is_useless = self.has_states and node != NONE and not self.tree.children(node)
        # A node that waits nowhere is held, or about to be.
        if is_useless and (node in self._order(node) or node in self.evictor.leaving):
            self.touch(node, SPENT)

    def insert(
        self, block: int, parent: Parent, key: bytes, block_hash: int | None, attached: Attachments
    ) -> int:
        """Make a held block's content known, and return its node."""
        node = self.tree.add(parent, key, block_hash)
        self.attach(node, attached)
        self.doubted_s[node] = 0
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
        self.doubted_s[node], self._kinds[node] = 0, SPENT
        self.attach(node, attached)
        self._bind(node, state.block_ids)
        self._enqueue(node, self.now_s)

    def merge(self, block: int, node: int, attached: Attachments) -> int:
        """Trade a private block for the node that has the same content, and return its block."""
        if self.on_host[node] or not self.has(node, attached) or self.doubted_s[node] != SOUND:
            self.doubted_s[node] = self.now_s  # One of its readers has not seen the KV that stays.
        if self.on_host[node]:
            self.unheld_host.remove(node)
            self.free_host.append(self.block_of[node])
            self.attach(node, attached)
            self._bind(node, [block])
            return block
        if not self.has(node, attached):
            self.copies.duplicate(Place("device", block), self.block_of[node], hidden=True)
            self.attach(node, self.attached[node] | attached)
        self.release([block], AWAITED)
        return self._hold(node)

    def remove(self, node: int) -> Dropped:
        """Forget a leaf. Its blocks are free, or else stay with their other owners."""
        if not self.is_held(node):
            self._dequeue(node)
        if self.on_host[node]:
            self.free_host.extend(self.blocks(node))
        else:
            self._unbind(node)
            self.count_staying(node, -1)
        parent = self.tree.parents[node]
        self.tree.remove(node)
        claims = self.retention.drop(node)
        self.pulled_for.pop(node, None)
        self.scored.pop(node, None)
        self.unheld_host.lost_child(parent)
        if self.has_states:
            self.states.pop(node, None)
            self.spend_if_useless(parent)
        return claims

    def pass_on(self, claims: Dropped, node: int) -> None:
        """Retain a node in place of one that was just removed for it, if that was retained."""
        if claims:
            self.retention.inherit(node, claims, len(self.blocks(node)))
            self.touch(node)

    def count_staying(self, node: int, change: int) -> None:
        """Tell a node's parent that it has come to the device, or has begun to leave."""
        if (parent := self.tree.parents[node]) != NONE:
            self._staying[parent] += change
            self.unheld.lost_child(parent)

    def settle_on_host(self, node: int, host_blocks: Sequence[int]) -> None:
        """Take its device blocks from a node that was leaving."""
        self._unbind(node)
        self._settle(node, host_blocks)
        self.on_host[node] = True
        self._enqueue(node, self.unheld.used_s(node))

    def _restore(self, nodes: Sequence[int]) -> list[int]:
        """Bring nodes to the device, and return their blocks, which are held."""
        room = self.allocate_many(sum(len(self.blocks(node)) for node in nodes))
        moved = self.list_moves(nodes, room)
        for node, blocks in zip(nodes, moved, strict=True):
            self.free_host.extend(self.blocks(node))
            self._bind(node, blocks)
        return [block for blocks in moved for block in blocks]

    def _duplicate(self, node: int, hidden: bool) -> int:
        source = self.place(node)
        if source.tier == "device":
            self.touch(node)
        # If this evicts a source on the device, it returns that very block, still intact.
        target = Place("device", self.allocate())
        if source.tier == "host":
            self._enqueue(node, self.now_s)
        if target != source:
            self.copies.duplicate(source, target.block_id, hidden)
        return target.block_id

    def _hold(self, node: int) -> int:
        block = self.block_of[node]
        if self.ref_counts[block] == 0:
            self._dequeue(node)
            self.num_available -= 1
        self.ref_counts[block] += 1
        return block

    def _order(self, node: int) -> EvictionOrder:
        return self.unheld_host if self.on_host[node] else self.unheld

    def _enqueue(self, node: int, used_s: float) -> None:
        self._order(node).push(node, self.kind(node), used_s)

    def _dequeue(self, node: int) -> None:
        if node in self.evictor.leaving:
            self.evictor.cancel(node)
        else:
            self._order(node).remove(node)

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
        self.count_staying(node, 1)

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
