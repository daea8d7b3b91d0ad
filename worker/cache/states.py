"""The states of recurrent and window layers: a running sequence's own, and those that are saved.

A state is made of ordinary blocks, so states and KV draw on one memory. Recurrent blocks change at
every token, and each owner has its own. A window's row is only appended to, like KV, so a saved
state just names the rows of the sequence that it came from, and whoever resumes it shares them.
"""

from array import array
from collections.abc import Sequence
from typing import NamedTuple

from warmfleet.worker.cache.attachments import (
    HIDDEN,
    STATE,
    Attachments,
    BlockIds,
    SavedState,
    TurnStates,
)
from warmfleet.worker.cache.order import AWAITED
from warmfleet.worker.cache.prefix import Lease, Match, PrefixCache
from warmfleet.worker.cache.tree import Parent
from warmfleet.worker.protocol import state_hash
from warmfleet.worker.step import Place, Save, StateShape


class PendingSave(NamedTuple):
    """A state that a step in flight is making. Its blocks are held until that step has landed."""

    save: Save
    block_ids: BlockIds  # As in `SavedState`


class StateCache:
    """Gives leases their states, and turns those into nodes of the prefix cache."""

    def __init__(self, cache: PrefixCache, shape: StateShape) -> None:
        self.shape = shape
        self._cache, self._pool, self._size = cache, cache.pool, cache.block_size

    def num_blocks(self, position: int) -> int:
        """Count the blocks of a state that is saved at a position."""
        return bool(position % self._size) + self.shape.num_blocks(position, self._size)

    def most_blocks(self, length: int) -> int:
        """Count those of the largest state in a sequence of this length."""
        return 1 + self.shape.recurrent_blocks + self.window_blocks(0, length, 0)

    def window_blocks(self, first_row: int, length: int, step_tokens: int) -> int:
        """Count the most blocks, of rows from `first_row` on, that a sequence holds at once."""
        at_once = -(-max(self.shape.window + step_tokens - 2, 0) // self._size) + 1
        return self.shape.row_blocks * min(-(-length // self._size) - first_row, at_once)

    def claim(
        self,
        match: Match,
        num_blocks: int,
        root: bytes,
        hashes: Sequence[int] | None,
        needs: Attachments,
    ) -> Lease:
        """Hold `num_blocks` of KV that begin with the match, and a state that goes on from it."""
        pool, shape = self._pool, self.shape
        blocks: list[int] = []
        if match.source is None:
            own = pool.allocate_many(shape.recurrent_blocks)
        else:
            blocks, saved = pool.hold_state(match.path, match.source)
            own, has_tail = saved[:], bool(match.num_tokens % self._size)
            written = [*range(has_tail + shape.recurrent_blocks)]
            written += range(len(saved) - has_tail * shape.row_blocks, len(saved))
            for index, block in zip(written, pool.allocate_many(len(written)), strict=True):
                own[index] = block
                self._copy(saved[index], own[index], needs & HIDDEN if index < has_tail else 0)
            pool.release([saved[index] for index in written], AWAITED)
            if has_tail:
                blocks.append(own.pop(0))
        blocks += pool.allocate_many(num_blocks - len(blocks))
        num_rows = -(-match.num_tokens // self._size)
        epoch = self._cache.epoch
        held = array("i", blocks)
        return Lease(root, hashes, needs | STATE, epoch, held, len(match.path), own, num_rows)

    def slide(self, lease: Lease, start: int) -> None:
        """Let go of the rows that no position from `start` on can see."""
        first, wanted = self.shape.recurrent_blocks, self._row_index(lease, start)
        if wanted > first:
            self._pool.release(lease.state_ids[first:wanted], AWAITED)
            del lease.state_ids[first:wanted]

    def extend(self, lease: Lease, stop: int) -> None:
        """Add rows for the positions before `stop`."""
        count = -(-stop // self._size) - lease.num_rows
        lease.state_ids += self._pool.allocate_many(count * self.shape.row_blocks)
        lease.num_rows += count

    def rewind(self, lease: Lease, position: int, saves: Sequence[Save]) -> None:
        """Go back to a position of the last span, and let go of the states that it saved."""
        size, spent = self.shape.recurrent_blocks, array("i")
        for save in saves:
            blocks = array("i", save.block_ids)
            if save.position == position:
                blocks, lease.state_ids[:size] = lease.state_ids[:size], blocks
            spent += blocks
        num_rows = -(-position // self._size)
        stop = len(lease.state_ids) - (lease.num_rows - num_rows) * self.shape.row_blocks
        self._pool.release(spent + lease.state_ids[stop:], AWAITED)
        del lease.state_ids[stop:]
        lease.num_rows = num_rows

    def save_cost(self, position: int) -> int:
        return bool(position % self._size) + self.shape.recurrent_blocks

    def begin_save(self, lease: Lease, position: int) -> PendingSave:
        """Hold blocks for the state at a position of the span that is being planned."""
        fresh = self._pool.allocate_many(self.save_cost(position))
        rows = self._rows(lease, position)
        self._pool.share(rows)
        recurrent = fresh[len(fresh) - self.shape.recurrent_blocks :]
        return PendingSave(Save(position, recurrent), fresh + rows)

    def finish_save(
        self, lease: Lease, tokens: Sequence[int], pending: PendingSave, turn: TurnStates
    ) -> SavedState | None:
        """Offer a state that has landed. The KV before it has been published."""
        position, block_ids = pending.save.position, pending.block_ids
        state = self.insert(lease, tokens, position, block_ids, turn)
        if state and state.block_ids is block_ids and position % self._size:
            self._copy(lease.block_ids[position // self._size], block_ids[0], lease.needs & HIDDEN)
        self._pool.release(block_ids, AWAITED)
        return state

    def leave(
        self, lease: Lease, tokens: Sequence[int], position: int, turn: TurnStates
    ) -> SavedState | None:
        """Offer the lease's own state, which is about to be released. Nothing is copied."""
        tail = lease.block_ids[position // self._size : -(-position // self._size)]
        own = lease.state_ids[: self.shape.recurrent_blocks] + self._rows(lease, position)
        return self.insert(lease, tokens, position, tail + own, turn)

    def insert(
        self,
        lease: Lease,
        tokens: Sequence[int],
        position: int,
        block_ids: BlockIds,
        turn: TurnStates,
    ) -> SavedState | None:
        """Make a spent node of held blocks. Return its state, or that of a node that came first."""
        if lease.epoch != self._cache.epoch:
            return None
        pool, (depth, offset) = self._pool, divmod(position, self._size)
        assert depth <= lease.num_shared, "a state needs all the KV before it"
        parent: Parent = pool.node_at[lease.block_ids[depth - 1]] if depth else lease.root
        key = self._cache.codec.pack(tokens, position - offset, position)
        attached = lease.needs | STATE | (0 if offset else HIDDEN)  # No token lacks a hidden state.
        twin = pool.tree.find(parent, key)
        if twin is not None and pool.has(twin, attached):
            return pool.states[twin]
        claims = {} if twin is None else pool.remove(twin)
        announced = None
        if isinstance(parent, int) and lease.hashes is not None:
            announced = state_hash(pool.tree.hashes[parent])
        state = SavedState(position, block_ids, turn)
        pool.insert_state(state, parent, key, announced, attached)
        pool.pass_on(claims, state.node)
        return state

    def _row_index(self, lease: Lease, position: int) -> int:
        """Where in a lease's state the first row lies that `position` can see."""
        rows_after = lease.num_rows - self.shape.first_row(position, self._size)
        return len(lease.state_ids) - rows_after * self.shape.row_blocks

    def _rows(self, lease: Lease, position: int) -> BlockIds:
        count = self.shape.num_blocks(position, self._size) - self.shape.recurrent_blocks
        first = self._row_index(lease, position)
        return lease.state_ids[first : first + count]

    def _copy(self, source: int, target: int, hidden: Attachments) -> None:
        self._pool.copies.duplicate(Place("device", source), target, bool(hidden))
