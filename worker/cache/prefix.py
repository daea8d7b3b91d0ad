"""The prefix cache, as a sequence meets it: look up, claim, publish, release.

Whole blocks are shared. A partial block is a leaf that only its author appends to; anyone else who
matches its start, or the start of a whole block, gets a copy. A model with states keeps a
partial block only as part of a state, and `states` has what its sequences do besides.
"""

from array import array
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import NamedTuple

from warmfleet.worker.cache.attachments import HIDDEN, NOTHING, STATE, Attachments, BlockIds
from warmfleet.worker.cache.codec import Codec
from warmfleet.worker.cache.order import AWAITED
from warmfleet.worker.cache.pool import SOUND, BlockPool
from warmfleet.worker.cache.tree import NONE, Parent

# Siblings are sorted, so the best partial match lies next to the key. A scoring request needs one
# with hidden states, and looks this many places to each side.
SCORED_REACH = 16


class Match(NamedTuple):
    """The longest cached prefix. It is good until the cache next changes."""

    path: list[int]  # The nodes of its whole blocks.
    source: int | None  # The node whose first tokens supply the rest, or the state's.
    num_tokens: int
    num_stateless: int = 0  # How much further the cached KV matches, with no state to resume.


@dataclass(slots=True, eq=False)
class Lease:
    """The blocks that one sequence holds."""

    root: bytes
    hashes: Sequence[int] | None  # Of the prompt. None keeps the blocks from routers.
    needs: Attachments  # With HIDDEN, every position has its final hidden state stored.
    epoch: int
    block_ids: BlockIds  # An array, which the runner reads in one copy at every step
    num_shared: int  # The leading whole blocks that are in the tree.
    state_ids: BlockIds = field(default_factory=lambda: array("i"))  # As `StateShape` orders them.
    num_rows: int = 0  # The window's rows so far, those that it has slid past included.
    num_reserved: int = 0  # Blocks for its prompt that it was promised, and has yet to take.


class PrefixCache:
    """Turns tokens into blocks of the pool. It owns no blocks itself: the leases hold them.

    A lookup changes nothing. A published block holds the KV of exactly the tokens on its path from
    the root, and a whole block is never written again, so any number of sequences can share it.
    """

    def __init__(self, pool: BlockPool, block_size: int, codec: Codec) -> None:
        self.pool = pool
        self.block_size = block_size
        self.codec = codec
        self.epoch = 0  # Counts resets. What was claimed before one is never published.

    def reset(self) -> None:
        self.pool.clear()
        self.epoch += 1

    def path(
        self, root: bytes, tokens: Sequence[int], limit: int, needs: Attachments = NOTHING
    ) -> list[int]:
        """Return the nodes of the leading whole blocks within `limit` tokens. Changes nothing."""
        path = self.pool.tree.descend(root, self.codec.pack_blocks(tokens, limit, self.block_size))
        return list(takewhile(lambda node: self.pool.has(node, needs), path)) if needs else path

    def lookup(self, root: bytes, tokens: Sequence[int], needs: Attachments = NOTHING) -> Match:
        """Match all but the last token, whose logits are needed. Changes nothing."""
        return self.match(root, tokens, len(tokens) - 1, needs | STATE * self.pool.has_states)

    def match(self, root: bytes, tokens: Sequence[int], limit: int, needs: Attachments) -> Match:
        """Find the longest prefix within `limit` tokens that has what is needed."""
        path = self.path(root, tokens, limit, needs & HIDDEN)
        source, stop = None, len(path) * self.block_size
        if stop < limit:
            key = self.codec.pack(tokens, stop, min(stop + self.block_size, limit))
            source, num_common = self._closest(path[-1] if path else root, key, needs & HIDDEN)
            stop += num_common
        if not needs & STATE:
            return Match(path, source, stop)
        for node in self.states_along(root, tokens, path, limit):
            if self.pool.has(node, needs):
                position = self.pool.states[node].position
                return Match(path[: position // self.block_size], node, position, stop - position)
        return Match([], None, 0, stop)

    def states_along(
        self, root: bytes, tokens: Sequence[int], path: Sequence[int], limit: int
    ) -> Iterator[int]:
        """Yield the nodes of the states on a path, within `limit` tokens, the deepest first."""
        tree, codec, size = self.pool.tree, self.codec, self.block_size
        for depth in range(len(path), -1, -1):
            parent, start = path[depth - 1] if depth else root, depth * size
            if depth < len(path) and len(tree.children(parent)) == 1:
                continue
            # Any key that starts ours sorts before it, and starts all the keys in between.
            count = min(size - 1, limit - start)
            while count >= 0:
                key = codec.pack(tokens, start, start + count)
                if (node := tree.up_to(parent, key)) is None:
                    break
                count = codec.common(key, tree.keys[node])
                if count == codec.count(tree.keys[node]):
                    yield node
                    count -= 1

    def memory_cost(self, match: Match, num_blocks: int) -> int:
        """Count what a claim takes from the available blocks, which include all unheld ones."""
        # Blocks that others already hold cost nothing. They form a prefix of the path, so bisection
        # counts them.
        return num_blocks - bisect_left(match.path, True, key=lambda n: not self.pool.is_held(n))

    def sources(self, match: Match, limit: int, request_id: int) -> tuple[int, int, int]:
        """Split a match's first `limit` tokens into those from the device, the host and a peer."""
        device = host = peer = 0
        nodes = match.path if match.source is None else [*match.path, match.source]
        stop = min(match.num_tokens, limit)
        if not (nodes and self.pool.on_host[nodes[-1]]) and self.pool.pulled_for.keys().isdisjoint(
            nodes
        ):
            return stop, 0, 0
        for node, start in zip(nodes, range(0, stop, self.block_size), strict=False):
            num_tokens = min(self.block_size, stop - start)
            if self.pool.pulled_for.get(node) == request_id:
                peer += num_tokens
            elif self.pool.on_host[node]:
                host += num_tokens
            else:
                device += num_tokens
        return device, host, peer

    def state_sources(
        self, match: Match, root: bytes, tokens: Sequence[int], request_id: int
    ) -> tuple[int, int, int]:
        """`sources` of a match that ends in a state. A token counts where its state came from.

        So KV on the device is a hit on the host, if only a state on the host made it of any use.
        """
        pool, limit = self.pool, min(match.num_tokens, len(tokens) - 1)
        local = device = 0
        for node in self.states_along(root, tokens, match.path[: limit // self.block_size], limit):
            if pool.pulled_for.get(node) != request_id:
                local = local or pool.states[node].position
                if not pool.on_host[node]:
                    device = pool.states[node].position
                    break
        if match.source is not None and pool.pulled_for.get(match.source) != request_id:
            local, device = limit, device if pool.on_host[match.source] else limit
        return device, local - device, limit - local

    def claim(
        self,
        match: Match,
        num_blocks: int,
        root: bytes,
        hashes: Sequence[int] | None,
        needs: Attachments = NOTHING,
    ) -> Lease:
        """Hold `num_blocks` device blocks that begin with the match."""
        blocks = array("i", self.pool.hold(match.path, match.source, bool(needs & HIDDEN)))
        blocks += self.pool.allocate_many(num_blocks - len(blocks))
        return Lease(root, hashes, needs, self.epoch, blocks, len(match.path))

    def reserve(self, lease: Lease, num_blocks: int) -> None:
        """Make sure of `num_blocks` in all, but evict nothing for them until `extend`."""
        lease.num_reserved = num_blocks - len(lease.block_ids)
        self.pool.reserve(lease.num_reserved)

    def extend(self, lease: Lease, count: int) -> None:
        """Take some of the reserved blocks."""
        lease.num_reserved -= count
        self.pool.reserve(-count)
        lease.block_ids += self.pool.allocate_many(count)

    def publish(self, lease: Lease, tokens: Sequence[int], stop: int) -> None:
        """Offer the first `stop` tokens, which are computed, to later lookups."""
        if lease.epoch != self.epoch:
            return
        pool, size, index = self.pool, self.block_size, lease.num_shared
        if pool.has_states:
            stop -= stop % size
        parent: Parent = pool.node_at[lease.block_ids[index - 1]] if index else lease.root
        for start in range(index * size, stop, size):
            whole = start + size <= stop
            key = self.codec.pack(tokens, start, start + size if whole else stop)
            own = pool.node_at[lease.block_ids[lease.num_shared]]
            if own != NONE and pool.tree.keys[own] == key:
                return
            claims = {} if own == NONE else pool.remove(own)  # It has grown since it was published.
            if whole:
                node = parent = self._publish_whole(lease, parent, key)
                lease.num_shared += 1
            else:
                node = self._publish_partial(lease, parent, key)
            pool.pass_on(claims, node)

    def ending(
        self, root: bytes, tokens: Sequence[int], path: Sequence[int], stop: int
    ) -> int | None:
        """Return the node that takes a path of whole blocks on to `stop`, a retained one if any.

        That is the state at `stop`, or a block that starts with the tokens that are left.
        """
        pool, start = self.pool, len(path) * self.block_size
        parent, key = path[-1] if path else root, self.codec.pack(tokens, start, stop)
        if pool.has_states:
            return pool.tree.find(parent, key)
        near = pool.tree.around(parent, key, SCORED_REACH) if key else ()
        covers = [it for it in near if self.codec.common(key, pool.tree.keys[it]) == stop - start]
        return max(covers, key=pool.is_retained, default=None)

    def release(self, lease: Lease, kind: int = AWAITED) -> None:
        self.pool.reserve(-lease.num_reserved)
        self.pool.release(lease.state_ids, kind)
        self.pool.release(lease.block_ids, kind)

    def discard(self, root: bytes) -> None:
        """Remove everything under a root, none of which may be held."""
        self._prune(list(self.pool.tree.children(root)))

    def vouch(self, lease: Lease, stop: int, claimed_s: float) -> None:
        """Note that finite logits have come of a lease's first `stop` positions."""
        if lease.epoch == self.epoch:
            doubted_s, node_at = self.pool.doubted_s, self.pool.node_at
            for block in lease.block_ids[: min(stop // self.block_size, lease.num_shared)]:
                if doubted_s[node := node_at[block]] < claimed_s:
                    doubted_s[node] = SOUND

    def forget(self, root: bytes, tokens: Sequence[int]) -> None:
        """Remove the KV that may have given these tokens NaN, but for what is held.

        That is their own tail, and whatever they could hit that nobody has vouched for, with all
        that follows it. So a prompt that always fails cannot clear a prefix that serves others.
        """
        pool, tree, size = self.pool, self.pool.tree, self.block_size
        parents: list[Parent] = [root, *self.path(root, tokens, len(tokens))]
        for depth, parent in reversed(list(enumerate(parents))):
            key = self.codec.pack(tokens, depth * size, min((depth + 1) * size, len(tokens)))
            for node in list(tree.children(parent)):
                num_common = self.codec.common(key, tree.keys[node])
                is_ours = num_common == self.codec.count(tree.keys[node])
                is_suspect = pool.doubted_s[node] != SOUND and (is_ours or num_common or not key)
                if is_suspect or (is_ours and not tree.children(node)):
                    self._prune([node])

    def _prune(self, nodes: list[int]) -> None:
        """Remove these nodes and all below them, except the held ones."""
        for node in nodes:
            nodes += self.pool.tree.children(node)
        for node in reversed(nodes):
            if not (self.pool.is_held(node) or self.pool.tree.children(node)):
                self.pool.remove(node)

    def _closest(self, parent: Parent, key: bytes, needs: Attachments) -> tuple[int | None, int]:
        tree = self.pool.tree
        best, most = None, 0
        for node in tree.around(parent, key, SCORED_REACH if needs else 1):
            num_common = self.codec.common(key, tree.keys[node])
            if num_common > most and self.pool.has(node, needs):
                best, most = node, num_common
        return best, most

    def _publish_whole(self, lease: Lease, parent: Parent, key: bytes) -> int:
        pool, index = self.pool, lease.num_shared
        block, attached = lease.block_ids[index], lease.needs & HIDDEN
        if pool.tree.children(parent):
            if (twin := pool.tree.find(parent, key)) is not None:
                lease.block_ids[index] = pool.merge(block, twin, attached)
                return twin
            self._remove_covered(parent, key, attached)
        return pool.insert(block, parent, key, self._hash(lease, parent, key), attached)

    def _publish_partial(self, lease: Lease, parent: Parent, key: bytes) -> int:
        cover, num_common = self._closest(parent, key, lease.needs)
        if cover is not None and num_common == self.codec.count(key):
            self.pool.touch(cover)
            return cover
        # A block with these very tokens must lack hidden states, or it would have been the cover.
        twin = self.pool.tree.find(parent, key)
        # An author that still holds it keeps it as a private block.
        claims = {} if twin is None else self.pool.remove(twin)
        self._remove_covered(parent, key, lease.needs)
        node = self.pool.insert(lease.block_ids[lease.num_shared], parent, key, None, lease.needs)
        self.pool.pass_on(claims, node)
        return node

    def _remove_covered(self, parent: Parent, key: bytes, attached: Attachments) -> None:
        """Remove a partial block that one with this key makes useless."""
        pool = self.pool
        for node in pool.tree.around(parent, key, 1):
            other = pool.tree.keys[node]
            covered = self.codec.common(key, other) == self.codec.count(other)
            wanted = pool.is_held(node) or pool.is_retained(node)
            if covered and not wanted and not pool.attached[node] & ~attached:
                pool.remove(node)

    def _hash(self, lease: Lease, parent: Parent, key: bytes) -> int | None:
        if lease.hashes is None:
            return None
        if lease.num_shared < len(lease.hashes):
            return lease.hashes[lease.num_shared]
        link = parent if isinstance(parent, bytes) else self.pool.tree.hashes[parent]
        return self.codec.hash(link, key)
