"""How a worker's set of blocks reaches each router's mirror: as numbered batches of changes.

Each batch names the batch before it and the digest of the set after it, so a follower notices a gap
or a wrong mirror at once, and asks for the whole set. These objects only decide. In service, Redis
carries the batches; a replay hands them over directly.
"""

from collections.abc import Mapping, Sequence
from functools import reduce
from itertools import islice
from operator import xor
from typing import NamedTuple

from warmfleet.router.routing.index import Index
from warmfleet.worker.protocol import CacheEvents

MAX_BATCH_HASHES = 8192


class IndexBatch(NamedTuple):
    worker_id: str
    previous: int | None  # None starts the set again from empty.
    number: int
    digest: int  # The XOR of the set's hashes after this batch.
    stored: Sequence[int]
    evicted: Sequence[int]


class BlockSet(NamedTuple):
    """A worker's published set, as it stood after one batch."""

    number: int
    digest: int
    hashes: Sequence[int]


class IndexPublisher:
    """Owns the difference between what a worker holds and what it has published."""

    def __init__(self, worker_id: str) -> None:
        self.held: set[int] = set()
        self.digest = 0  # Of `held`.
        self.last_reset = 0  # Batches up to this number are from before the cache's last reset.
        self._worker_id = worker_id
        self._number = 0
        self._unsent: set[int] | None = None  # Held or published, but not both. None if unknown.
        self._published_digest = 0

    @property
    def has_news(self) -> bool:
        return self._unsent is None or bool(self._unsent)

    def add(self, events: CacheEvents) -> None:
        changed = {*events.stored, *events.evicted}
        self.held.difference_update(events.evicted)
        self.held.update(events.stored)
        self.digest = reduce(xor, changed, self.digest)
        if self._unsent is not None:
            self._unsent ^= changed

    def start_again(self) -> None:
        """Publish the whole set anew, since a batch may not have arrived."""
        self._unsent = None

    def mark_reset(self) -> None:
        """Void every batch so far. The events of the reset itself have been added."""
        self._number = self.last_reset = self._number + 1
        self.start_again()

    def next_batch(self) -> IndexBatch:
        previous: int | None = self._number
        if self._unsent is None:
            previous, self._unsent, self._published_digest = None, set(self.held), 0
        changed = list(islice(self._unsent, MAX_BATCH_HASHES))
        self._unsent.difference_update(changed)
        self._published_digest = reduce(xor, changed, self._published_digest)
        self._number += 1
        stored = [block for block in changed if block in self.held]
        evicted = [block for block in changed if block not in self.held]
        digest = self._published_digest
        return IndexBatch(self._worker_id, previous, self._number, digest, stored, evicted)


class IndexFollower:
    """Keeps a mirror at some batch of each worker, or else has it stop following that worker."""

    def __init__(self, index: Index) -> None:
        self._index = index
        self._numbers: dict[str, int] = {}  # The last batch of each worker that the mirror has.
        self._audited: Mapping[str, int] = {}  # The newest batches at the last audit.
        self._resets: dict[str, int] = {}

    def take_batch(self, batch: IndexBatch) -> bool:
        """Apply a batch. False means that the mirror needs this worker's whole set."""
        worker_id, known = batch.worker_id, self._numbers.get(batch.worker_id, 0)
        if batch.number <= max(known, self._resets.get(worker_id, 0)):
            return True
        if batch.previous is None:
            self._index.replace(worker_id, batch.stored)
        elif batch.previous == known:
            self._index.apply(worker_id, batch.stored, batch.evicted)
        else:
            return False
        self._numbers[worker_id] = batch.number
        return self._index.digest(worker_id) == batch.digest

    def take_set(self, worker_id: str, blocks: BlockSet | None) -> bool:
        """Take a whole set, or the news that there is none. False means that it is damaged."""
        is_whole = blocks is None or reduce(xor, blocks.hashes, 0) == blocks.digest
        if blocks is None or not is_whole:
            self._unfollow(worker_id)
        elif blocks.number > self._resets.get(worker_id, 0):
            self._index.replace(worker_id, blocks.hashes)
            self._numbers[worker_id] = blocks.number
        return is_whole

    def audit(self, newest: Mapping[str, int]) -> list[str]:
        """Take the newest batch number of each worker that still publishes.

        Return the workers whose whole set is needed: those that the mirror does not follow, and
        those whose batches from before the last audit have still not come.
        """
        for worker_id in [name for name in self._numbers if name not in newest]:
            self._unfollow(worker_id)
        audited, self._audited = self._audited, newest
        return [name for name in newest if self._numbers.get(name, -1) < audited.get(name, 0)]

    def lose_touch(self) -> None:
        """No batch is arriving, so the mirror can no longer be trusted."""
        self.audit({})

    def take_reset(self, worker_id: str, last_reset: int) -> None:
        """A worker has emptied its cache. This news may overtake its earlier batches."""
        self._resets[worker_id] = last_reset
        if self._numbers.get(worker_id, last_reset) < last_reset:
            self._index.replace(worker_id, [])
            self._numbers[worker_id] = last_reset

    def forget_resets(self, worker_id: str) -> None:
        self._resets.pop(worker_id, None)

    def _unfollow(self, worker_id: str) -> None:
        if self._numbers.pop(worker_id, None) is not None:
            self._index.unfollow(worker_id)
