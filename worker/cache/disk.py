"""What a worker's disk holds, and what leaves it first. There is no I/O here.

The disk holds *runs*, each in one file: consecutive whole blocks of KV, or one state. A run follows
some block of another, so the runs form a tree. It is keyed by hashes, which only find a candidate:
whoever reads a block checks it against the prompt's root and tokens.

The disk keeps copies. A run is written soon after it is computed, and stays when it is read. So a
crash loses little, and eviction from memory never waits for a write.
"""

from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from warmfleet.worker.cache.tree import HashJournal
from warmfleet.worker.protocol import disk_hash, state_hash

# What a file takes beside its blocks, at most: its header, and the rest of its last page.
FILE_BYTES, HEADER_BYTES_PER_BLOCK = 4200, 24


class DiskRun(NamedTuple):
    first: int  # How many whole blocks come before it
    after: int  # The hash of the last of those, or 0
    num_blocks: int
    hashes: Sequence[int] = ()  # Of its KV blocks. A state has none.
    position: int = 0  # The number of tokens that a state follows
    tail: int = 0  # A checksum of those after the last whole block


@dataclass(slots=True, eq=False)
class Entry:
    """A run's place in the tree."""

    run: DiskRun
    start: int  # Its first block that no other run has. Runs that two workers wrote may overlap.
    parent: "Entry | None"
    name: str | None = None  # Of its file. None until that is written.
    children: dict["Entry", None] = field(default_factory=dict)  # The KV runs that follow it
    states: dict["Entry", None] = field(default_factory=dict)
    is_gone: bool = False

    @property
    def stop(self) -> int:
        return self.run.first + len(self.run.hashes)

    @property
    def own_hashes(self) -> Sequence[int]:
        return self.run.hashes[self.start - self.run.first :]

    def lineage(self) -> Iterator["Entry"]:
        """This entry and all that it follows, the root's last."""
        entry: Entry | None = self
        while entry:
            yield entry
            entry = entry.parent


class Catalog:
    """Owns the entries, in order of last use. A parent is always later than its children."""

    def __init__(self, max_bytes: int, block_bytes: int) -> None:
        self.max_bytes, self.block_bytes = max_bytes, block_bytes
        self.num_bytes = self.num_blocks = 0  # Those that are yet to be written count too.
        self.entries: OrderedDict[Entry, None] = OrderedDict()
        self.journal = HashJournal()
        self.doomed: list[str] = []  # Files that are to be deleted
        self._owners: dict[int, Entry] = {}  # By the hash of each KV block

    def size(self, run: DiskRun) -> int:
        return run.num_blocks * (self.block_bytes + HEADER_BYTES_PER_BLOCK) + FILE_BYTES

    def find(self, hashes: Sequence[int], first: int = 0) -> tuple[Entry | None, int]:
        """Return the entry of the last leading hash that is here, and the position after it.

        `hashes` begin at block `first`. Changes nothing.
        """
        count = bisect_left(hashes, True, key=lambda block: block not in self._owners)
        entry = self._owner(hashes[count - 1], first + count - 1) if count else None
        return entry, first + count if entry else first

    def add(self, run: DiskRun, name: str | None = None) -> Entry | None:
        """Enter a run, unless it follows nothing that is here, or adds nothing. Touch it later."""
        parent, start = self.find(run.hashes, run.first)
        if run.first and not parent:
            parent = self._owner(run.after, run.first - 1)
        entry = Entry(run, start, parent)
        if (start and not parent) or not (run.position or entry.own_hashes):
            return None
        if parent and run.position and any(it.run == run for it in parent.states):
            return None
        if parent:
            (parent.states if run.position else parent.children)[entry] = None
        for block in entry.own_hashes:
            self._owners.setdefault(block, entry)
        self.entries[entry] = None
        self.num_bytes += self.size(run)
        self.num_blocks += run.num_blocks
        if name:
            self.settle(entry, name)
        return entry

    def settle(self, entry: Entry, name: str) -> None:
        """Note that an entry's file is whole, and tell routers."""
        if entry.is_gone:
            return self.doomed.append(name)
        entry.name = name
        for block in _announced(entry):
            self.journal.add(block)

    def touch(self, entry: Entry | None) -> None:
        for each in entry.lineage() if entry else ():
            self.entries.move_to_end(each)

    def spend(self, state: Entry) -> None:
        """Let a state go before all else."""
        self.entries.move_to_end(state, last=False)

    def shrink(self, max_bytes: int, spared: Entry | None = None) -> bool:
        """Evict down to a size. False if that would take `spared`, which has just been touched."""
        while self.entries and self.num_bytes > max_bytes:
            if (victim := next(iter(self.entries))) is spared:
                return False
            self.remove(victim)
        return self.num_bytes <= max_bytes

    def remove(self, top: Entry) -> None:
        """Remove an entry and all that follow it."""
        if top.is_gone:
            return
        if top.parent:
            del (top.parent.states if top.run.position else top.parent.children)[top]
        entries = [top]
        for entry in entries:
            entries += [*entry.children, *entry.states]
            entry.is_gone, entry.children, entry.states = True, {}, {}
            del self.entries[entry]
            self.num_bytes -= self.size(entry.run)
            self.num_blocks -= entry.run.num_blocks
            for block in entry.own_hashes:
                if self._owners.get(block) is entry:
                    del self._owners[block]
            if entry.name:
                self.doomed.append(entry.name)
                for block in _announced(entry):
                    self.journal.remove(block)

    def clear(self) -> None:
        """Forget everything. The files have gone, or are about to."""
        self.shrink(0)
        self.doomed.clear()

    def _owner(self, block: int, index: int) -> Entry | None:
        entry = self._owners.get(block)
        is_there = entry and entry.start <= index < entry.stop
        return entry if is_there else None


def _announced(entry: Entry) -> Iterator[int]:
    run = entry.run
    return map(disk_hash, [state_hash(run.after)] if run.position else entry.own_hashes)
