"""A router's mirror of which worker holds which blocks.

Hashes are chained and workers evict a prefix from its end, so whoever holds a block holds all the
blocks before it. A match is therefore a binary search, however long the prompt is. A worker also
announces each saved state, as the `state_hash` of the last whole block before it. What is on its
disk it announces apart, under the `disk_hash`.

Beside what a worker has announced, the mirror keeps what this router expects it to hold because it
sent the prompt there. An announcement replaces the expectation. If none comes, as without Redis,
expectations age out at about the pace of the worker's own cache. A block that is evicted while a
prompt waits for it is expected again.
"""

from bisect import bisect_left
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import reduce
from itertools import compress, islice, takewhile
from operator import xor

from warmfleet.worker.protocol import disk_hash

EVICTED_HASHES = 250_000  # The mirror remembers between one and two times as many evictions.


def count_leading(hashes: Sequence[int], holds: Callable[[int], bool], known: int = 0) -> int:
    """Count the leading hashes that are held, taking the first `known` for granted."""
    if known >= len(hashes) or not holds(hashes[known]):
        return known
    return bisect_left(hashes, True, known + 1, key=lambda block: not holds(block))


def count_resumable(
    state_hashes: Sequence[int], holds: Callable[[int], bool], num_held: int, known: int = 0
) -> int:
    """Count the blocks up to the deepest state among `num_held`, or else give `known`."""
    has_state = map(holds, reversed(state_hashes[known:num_held]))
    return next(compress(range(num_held, known, -1), has_state), known)


class RecentHashes:
    """A set that forgets its older half whenever the newer half is full."""

    def __init__(self) -> None:
        self.newer: set[int] = set()
        self.older: set[int] = set()

    def __contains__(self, block: int) -> bool:
        return block in self.newer or block in self.older

    def add(self, hashes: Iterable[int], limit: int) -> None:
        if len(self.newer) >= limit:
            self.newer, self.older = set(), self.newer
        self.newer.update(hashes)

    def discard(self, hashes: Collection[int]) -> None:
        for half in (self.newer, self.older):
            if half:
                half.difference_update(hashes)


class Holdings:
    """One worker's blocks."""

    def __init__(self) -> None:
        self.announced: set[int] = set()
        self.expected = RecentHashes()
        self.awaited: dict[object, Sequence[int]] = {}  # Prompts that it has yet to compute
        self.digest = 0
        self.followed = False  # Whether its announcements reach this router.
        self.is_linked = False  # Whether this router can send it prompts.
        self.has_disk = False

    def has_announced(self, block: int) -> bool:
        return block in self.announced or (self.has_disk and disk_hash(block) in self.announced)

    def holds(self, block: int) -> bool:
        """Whether it is in memory or on the disk."""
        return self.in_memory(block) or (self.has_disk and disk_hash(block) in self.announced)

    def in_memory(self, block: int) -> bool:
        return (
            block in self.announced or block in self.expected.newer or block in self.expected.older
        )

    def expect(self, hashes: Sequence[int], limit: int, states: Iterable[int] = ()) -> None:
        self.expected.add(hashes[count_leading(hashes, self.announced.__contains__) :], limit)
        self.expected.newer.update(state for state in states if state not in self.announced)

    def expect_again(self, evicted: set[int]) -> None:
        """A waiting prompt will compute what it loses, so others that share it should follow."""
        for hashes in self.awaited.values():
            kept = count_leading(hashes, self.announced.__contains__)
            self.expected.newer.update(takewhile(evicted.__contains__, islice(hashes, kept, None)))

    def withdraw(self, key: object, announced_blocks: int) -> None:
        """An awaited prompt has ended uncomputed, so it will not bring back what it lost."""
        lost = set(self.awaited.pop(key, ())[:announced_blocks]) - self.announced
        if lost and self.followed:
            self.expected.discard(lost)
            self.expect_again(lost)


class Index:
    """Owns this router's mirror of every worker's block hashes, and a memory of evicted ones.

    It may be stale, which costs a hit and never an answer: a worker matches the tokens itself.
    Blocks that went all at once, with their worker or in a reset, are remembered apart as lost,
    since a larger cache would not have kept them.
    """

    def __init__(self) -> None:
        self._workers: dict[str, Holdings] = {}
        self._evicted = RecentHashes()
        self._lost = RecentHashes()

    def holdings(self, worker_id: str) -> Holdings:
        if worker_id not in self._workers:
            self._workers[worker_id] = Holdings()
        return self._workers[worker_id]

    def replace(self, worker_id: str, hashes: Iterable[int]) -> None:
        """Take a worker's whole set."""
        worker, blocks = self.holdings(worker_id), set(hashes)
        if not worker.followed:  # Its evictions went unheard, so any expectation may be wrong.
            worker.expected = RecentHashes()
        gone = worker.announced - blocks
        was_emptied = len(gone) == len(worker.announced)
        self.apply(worker_id, blocks, gone)
        if was_emptied:
            self.note_lost(gone)

    def apply(self, worker_id: str, stored: Collection[int], evicted: Collection[int]) -> None:
        """Take one batch of events. Repeating it changes nothing."""
        worker = self.holdings(worker_id)
        gone = worker.announced.intersection(evicted)
        worker.announced -= gone
        added = set(stored) - worker.announced
        worker.announced |= added
        worker.digest ^= reduce(xor, gone, 0) ^ reduce(xor, added, 0)
        worker.expected.discard(stored)
        if gone:
            worker.expect_again(gone)
        worker.followed = True
        self._note_evicted(gone)

    def unfollow(self, worker_id: str) -> None:
        """A worker's announcements have stopped. What it held is now only expected."""
        worker = self.holdings(worker_id)
        if not worker.is_linked:
            return self.drop(worker_id)
        self._note_evicted(worker.announced)  # If one misses now, that is why.
        worker.expected.older |= worker.announced
        worker.announced, worker.digest, worker.followed = set(), 0, False

    def drop(self, worker_id: str) -> None:
        """Forget all about a worker. What it held counts as lost."""
        if worker := self._workers.pop(worker_id, None):
            self.note_lost(worker.announced)

    def note_lost(self, blocks: Collection[int]) -> None:
        if blocks:
            self._lost.add(blocks, EVICTED_HASHES)

    def digest(self, worker_id: str) -> int:
        """The XOR of the hashes that a worker has announced."""
        return self._workers[worker_id].digest if worker_id in self._workers else 0

    def num_blocks(self, worker_id: str) -> int:
        return len(self._workers[worker_id].announced) if worker_id in self._workers else 0

    def was_evicted(self, block: int) -> bool:
        """Whether it was cached once and has gone since, for either reason."""
        return block in self._evicted or disk_hash(block) in self._evicted or self.was_lost(block)

    def was_lost(self, block: int) -> bool:
        return block in self._lost or disk_hash(block) in self._lost

    def _note_evicted(self, blocks: Collection[int]) -> None:
        if blocks:
            self._evicted.add(blocks, EVICTED_HASHES)
            self._lost.discard(blocks)
