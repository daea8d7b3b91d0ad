"""Which blocks keep their final hidden states, within what the runner has room for.

A *keeper* is a lease whose every block has them, and it is never deprived. Keepers are admitted
only while they all fit, or alone. What room they leave goes to the nodes that were scored last.
The runner is told only when it would otherwise overflow, and then drops all that is not named.
"""

from collections.abc import Collection, Sequence
from typing import Protocol

from warmfleet.worker.cache.attachments import HIDDEN
from warmfleet.worker.cache.pool import BlockPool
from warmfleet.worker.cache.prefix import Lease
from warmfleet.worker.step import Place, Span

SLACK = 8  # Making room frees one block in this many, so that it is seldom needed.


class HiddenRoom(Protocol):
    """A runner's `hidden_store`. A block shares its rows with its copies until it is written."""

    @property
    def max_blocks(self) -> int: ...

    @property
    def num_blocks(self) -> int: ...

    def keep_only(self, places: Collection[Place]) -> None: ...


class HiddenBudget:
    def __init__(self, pool: BlockPool, block_size: int, room: HiddenRoom) -> None:
        self._pool, self._block_size, self._room = pool, block_size, room
        self.keepers: set[Lease] = set()

    def fits(self, num_blocks: int | None) -> bool:
        """Whether there is room for the keepers, and for one more with this many blocks."""
        sizes = [len(lease.block_ids) + lease.num_reserved for lease in self.keepers]
        sizes += [] if num_blocks is None else [num_blocks]
        # Each may write to one block that it shared, whose rows then exist twice.
        return sum(sizes) + len(sizes) <= self._room.max_blocks

    def let_go(self, lease: Lease) -> None:
        """A keeper writes no more. Its nodes become the newest, of which the last goes first."""
        self.keepers.remove(lease)
        lease.needs &= ~HIDDEN
        scored = self._pool.scored
        for node in map(self._pool.node_at.__getitem__, reversed(lease.block_ids)):
            if node in scored:
                scored.move_to_end(node)

    def make_room(self, spans: Sequence[Span]) -> None:
        """Have the runner drop enough for the step with these spans and the pool's copies."""
        size, room = self._block_size, self._room
        writing = [span for span in spans if span.keep_hidden] if self.keepers else []
        num_written = sum(-(-span.stop // size) - span.start // size for span in writing)
        if room.num_blocks + num_written <= room.max_blocks:
            return
        kept = {Place("device", block) for lease in self.keepers for block in lease.block_ids}
        spare = room.max_blocks - room.max_blocks // SLACK - len(kept) - len(self.keepers)
        kept |= self._trim(spare, kept)
        for span in writing:  # What these blocks have now is an earlier owner's.
            begun = span.block_ids[-(-span.start // size) : -(-span.stop // size)]
            kept -= {Place("device", block) for block in begun}
        # The runner has yet to make the listed copies, so name the places that they will read.
        for source, target, hidden in reversed(self._pool.copies):
            if target in kept:
                kept.remove(target)
                if hidden:
                    kept.add(source)
        room.keep_only(kept)

    def _trim(self, num_spared: int, held: set[Place]) -> set[Place]:
        """Spare the newest nodes that no keeper holds, and return their places."""
        pool, places = self._pool, set()
        for node in list(reversed(pool.scored)):
            place = pool.places(node)[0]  # Only a node's first block can be KV.
            if place in held:
                continue
            if num_spared <= 0:
                pool.attach(node, pool.attached[node] & ~HIDDEN)
                continue
            num_spared -= 1
            places.add(place)
            places.update(Place("host", block) for block in pool.evictor.leaving.get(node, ())[:1])
        return places
