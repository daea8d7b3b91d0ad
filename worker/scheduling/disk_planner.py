"""Decides what is written to the disk, and which prompts wait for it. Others do the I/O.

A prompt's blocks are offered to the disk when they are computed, and its answer's when it ends.
Nothing is held for a write: one that comes too late finds its blocks evicted, and is dropped.

A prompt is read only when its turn has come and it has room, since blocks that came earlier could
be evicted while it waits. It then steps out of the queue, with that room set aside, and the blocks
arrive as a peer's would. Steps go on meanwhile.
"""

from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import inf
from typing import TYPE_CHECKING, NamedTuple
from zlib import crc32

from warmfleet.worker.cache.disk import Catalog, DiskRun, Entry
from warmfleet.worker.cache.order import AWAITED, SPENT
from warmfleet.worker.cache.prefix import Match
from warmfleet.worker.protocol import DiskUse, Request
from warmfleet.worker.scheduling.sequence import Seq

if TYPE_CHECKING:
    from warmfleet.worker.scheduling.scheduler import Scheduler

READ_LATENCY_S = 0.02  # About what a prompt loses by stepping out of the queue and back
MIN_PATIENCE_S = 0.5  # However short a prompt, the disk is given this long.
UNMEASURED_COST = 0.25  # The time to read a token over the time to compute it
RETRY_S = 30.0  # A disk that was too slow, or full, is tried again after this long.
MIN_RUNS = 32  # No run of KV takes more than one part of the disk in this many.


class DiskLimits(NamedTuple):
    max_bytes: int
    block_bytes: int
    min_prefix_tokens: int = 256  # Nothing of a shorter sequence is written.
    min_run_tokens: int = 64  # A shorter end waits for its conversation's next turn.
    max_run_bytes: int = 64 << 20


class Stored(NamedTuple):
    """What the disk can give of a prompt."""

    runs: Sequence[Entry] = ()  # From the root on. The last may go further than the prompt.
    num_blocks: int = 0
    state: Entry | None = None
    num_tokens: int = 0


@dataclass(eq=False)
class Read:
    """Import what memory lacks of `stored`, and then call `finish_read`, whatever has happened."""

    request: Request
    stored: Stored
    first: int  # The blocks before it are in memory.
    patience_s: float  # How long the disk may take in all
    is_over: bool = False  # Nobody waits for it any more.


class Write(NamedTuple):
    """Write these runs in order, and call `finish_write` for each, whatever has happened."""

    root: bytes
    tokens: Sequence[int]
    hashes: Sequence[int]
    entries: Sequence[Entry]


class Delete(NamedTuple):
    names: Sequence[str]


DiskJob = Read | Write | Delete


class DiskPlanner:
    """Owns the catalog, and the room of the sequences that wait for a read."""

    def __init__(self, scheduler: "Scheduler", limits: DiskLimits) -> None:
        self.catalog = Catalog(limits.max_bytes, limits.block_bytes)
        self.prefill_tokens_per_s = 0.0  # Its owner keeps this current. 0 is unknown.
        self.readers: dict[Seq, tuple[Read, int]] = {}  # With the blocks set aside for each
        self.num_reserved = self.num_resets = 0
        self._scheduler, self._limits, self._cache = scheduler, limits, scheduler.cache
        self._pool, self._size = scheduler.cache.pool, scheduler.config.block_size
        self._jobs: list[DiskJob] = []
        self._unwritten: dict[Entry, None] = {}
        self._num_unwritten = 0  # In blocks
        self._read_tokens = self._read_s = 0.0  # Of the last several reads
        self._last_read_s = self._full_s = -inf
        self._fits_bytes = 0  # What the disk had room for, when it was last full

    @property
    def use(self) -> DiskUse:
        """It reads only numbers, which another thread may do."""
        catalog, seconds = self.catalog, self._read_s
        rate = self._read_tokens / seconds if seconds and not self._is_on_trial() else 0.0
        return DiskUse(catalog.num_bytes, catalog.max_bytes, rate)

    def take_jobs(self) -> list[DiskJob]:
        """Deletions come first, since they make room for the writes."""
        jobs, self._jobs = self._jobs, []
        names, self.catalog.doomed = self.catalog.doomed, []
        return [Delete(names), *jobs] if names else jobs

    def lookup(self, tokens: Sequence[int], hashes: Sequence[int], limit: int) -> Stored:
        """Find what can be resumed within `limit` tokens. Changes nothing."""
        tip, count = self.catalog.find(hashes)
        while tip and not tip.name:
            count, tip = tip.start, tip.parent
        state, num_tokens = None, min(count * self._size, limit)
        if self._pool.has_states:
            whole = (it for it in self._states(tip, tokens, hashes, limit) if it.name)
            if (state := max(whole, key=lambda it: it.run.position, default=None)) is None:
                return Stored()
            tip, count, num_tokens = state.parent, state.run.first, state.run.position
        return Stored([*tip.lineage()][::-1], count, state, num_tokens) if tip else Stored()

    # Reading.

    def expected_tokens(self, seq: Seq, match: Match) -> int:
        """The hit that a sequence will have, once any read that is worth its wait is done."""
        return max(self._worth_reading(seq, match).num_tokens, match.num_tokens)

    def follow_reader(self, seq: Seq, match: Match) -> bool:
        """Wait for whoever is reading this sequence's next block, if anyone is."""
        hashes, index = seq.group.request.hashes, len(match.path)
        for reader, (read, _) in self.readers.items():
            is_ahead = index < min(read.stored.num_blocks, len(hashes))
            is_same = is_ahead and read.request.hashes[index] == hashes[index]
            if reader is seq or (is_same and reader.group.root == seq.group.root):
                waiting = self._scheduler.waiting
                waiting.follow(seq, reader, 0, waiting.num_expected(seq))
                return True
        return False

    def start_read(self, seq: Seq, match: Match) -> bool:
        """Set aside a sequence that could start now, if the disk would be quicker."""
        if not (stored := self._worth_reading(seq, match)).runs:
            return False
        group, scheduler = seq.group, self._scheduler
        for node in reversed(match.path):
            self._pool.touch(node, AWAITED)
        self.catalog.touch(stored.state or stored.runs[-1])
        if group.num_pulled is None:
            group.num_pulled = scheduler.door.sources(seq, match)[2]
        compute_s = (stored.num_tokens - match.num_tokens) / (self.prefill_tokens_per_s or inf)
        read = Read(group.request, stored, self._in_memory(match), max(compute_s, MIN_PATIENCE_S))
        self.readers[seq] = read, (cost := scheduler.door.cost(seq, match))
        self.num_reserved += cost
        seq.has_read = True
        scheduler.waiting.follow(seq, seq, 0, len(seq.tokens) - stored.num_tokens)
        self._jobs.append(read)
        return True

    def finish_read(self, read: Read, num_tokens: int, seconds: float) -> None:
        """The disk gave this many tokens' worth of blocks, and was waited for this long."""
        if seconds:
            kept = 0.0 if self._is_on_trial() else 0.8  # A trial is judged on its own.
            self._read_tokens = kept * self._read_tokens + max(num_tokens, 1)
            self._read_s = kept * self._read_s + seconds
            self._last_read_s = self._pool.now_s
        is_slow = self._cost() >= 1
        for seq in [seq for seq, (it, _) in self.readers.items() if it is read or is_slow]:
            self.release(seq)

    def release(self, seq: Seq) -> None:
        """End a sequence's wait for the disk, if it has one, and that of its followers."""
        if seq in self.readers:
            read, cost = self.readers.pop(seq)
            read.is_over, self._scheduler.door.stalled = True, None
            self.num_reserved -= cost
            self._scheduler.waiting.wake(seq)

    # Writing.

    def offer_sequence(self, seq: Seq) -> None:
        """Offer what a sequence has published, unless it may be private, stale or unsound."""
        lease, group = seq.lease, seq.group
        if lease and lease.hashes is not None and lease.epoch == self._cache.epoch:
            tokens = seq.tokens if self._scheduler.config.cache_outputs else seq.tokens.prompt
            path = [self._pool.node_at[block] for block in lease.block_ids[: lease.num_shared]]
            if not group.has_nan:
                self.offer(group.root, tokens, path)

    def offer(self, root: bytes, tokens: Sequence[int], path: Sequence[int]) -> None:
        """Count the disk's copy of a path as used, and write what is worth adding to it."""
        hashes = array("Q", map(self._pool.tree.hashes.__getitem__, path))
        tip, count = self.catalog.find(hashes)
        self.catalog.touch(tip)
        length, entries = len(path) * self._size, list[Entry]()
        if self._pool.has_states:
            entries = self._plan_states(root, tokens, path, hashes)
        elif self._is_worth_writing(length, length - count * self._size):
            entries = self._plan_kv(hashes)
        if entries:
            self._jobs.append(Write(root, tokens, hashes, entries))

    def finish_write(self, entry: Entry, name: str | None, is_full: bool = False) -> None:
        """`name` is the new file's, or None if there is none."""
        del self._unwritten[entry]
        self._num_unwritten -= entry.run.num_blocks
        if name:
            return self.catalog.settle(entry, name)
        self.catalog.remove(entry)
        if is_full:  # Keep within what fits, or else old runs would never make way for new ones.
            self._call_off_writes()
            self._fits_bytes, self._full_s = self.catalog.num_bytes, self._pool.now_s

    # The files come and go.

    def adopt(self, files: Sequence[tuple[str, DiskRun]], num_resets: int) -> None:
        """Take over files, parents first, unless a reset has come since they were listed."""
        if num_resets != self.num_resets:
            return
        catalog = self.catalog
        self._call_off_writes()  # No file may follow a run that is not written.
        entries = {name: catalog.add(run, name) for name, run in files}
        for name, entry in entries.items():
            if entry is None:
                catalog.doomed.append(name)
            elif not (entry.children or entry.states):
                catalog.touch(entry)
        catalog.shrink(catalog.max_bytes)

    def forget(self, seq: Seq) -> None:
        """A sequence has had NaN. Remove what memory has just dropped of its prompt, as suspect."""
        request = seq.group.request
        tip, count = self.catalog.find(request.hashes if request.cache_prompt else ())
        match = self._cache.match(request.root, request.tokens, len(request.tokens), 0)
        resumable = self._scheduler.door.lookup(seq).num_tokens
        for state in list(self._states(tip, request.tokens, request.hashes, len(request.tokens))):
            if state.run.position > resumable:
                self.catalog.remove(state)
        for entry in tip.lineage() if tip else ():
            if min(entry.stop, count) > len(match.path):
                self.catalog.remove(entry)

    def reset(self) -> None:
        """Forget everything. The caller has the files removed."""
        self.num_resets += 1
        self.catalog.clear()
        for seq in list(self.readers):
            self.release(seq)

    # The rest is the planner's own.

    def _is_on_trial(self) -> bool:
        is_slow = self.prefill_tokens_per_s * self._read_s >= self._read_tokens
        return is_slow and self._pool.now_s - self._last_read_s >= RETRY_S

    def _cost(self) -> float:
        rate = self.use.read_tokens_per_s
        return self.prefill_tokens_per_s / rate if rate else UNMEASURED_COST

    def _beats_computing(self, num_saved: int, num_moved: int) -> bool:
        lost = num_moved * self._cost() + READ_LATENCY_S * self.prefill_tokens_per_s
        return num_saved >= self._limits.min_run_tokens and num_saved > lost

    def _is_worth_writing(self, length: int, num_new: int) -> bool:
        """A run's neighbours are read with it, so it is the whole prefix that must pay."""
        is_long = (
            length >= self._limits.min_prefix_tokens and num_new >= self._limits.min_run_tokens
        )
        return is_long and self._beats_computing(length, length)

    def _in_memory(self, match: Match) -> int:
        return (match.num_tokens + match.num_stateless) // self._size

    def _worth_reading(self, seq: Seq, match: Match) -> Stored:
        request = seq.group.request
        if seq.has_read or seq.group.needs or not request.cache_prompt:
            return Stored()  # The disk has no hidden states, which scoring needs.
        stored = self.lookup(request.tokens, request.hashes, len(request.tokens) - 1)
        num_blocks = max(stored.num_blocks - self._in_memory(match), 0)
        num_blocks += stored.state.run.num_blocks if stored.state else 0
        num_saved = stored.num_tokens - match.num_tokens
        return stored if self._beats_computing(num_saved, num_blocks * self._size) else Stored()

    def _tail(self, tokens: Sequence[int], position: int) -> int:
        return crc32(self._cache.codec.pack(tokens, position - position % self._size, position))

    def _states(
        self, tip: Entry | None, tokens: Sequence[int], hashes: Sequence[int], limit: int
    ) -> Iterator[Entry]:
        """The disk's states that follow a prompt's first tokens, up to `limit` of them."""
        limit = min(limit, (len(hashes) + 1) * self._size - 1)
        for entry in tip.lineage() if tip else ():
            for state in entry.states:
                run = state.run
                is_near = run.position <= limit and hashes[run.first - 1] == run.after
                if is_near and run.tail == self._tail(tokens, run.position):
                    yield state

    def _plan_kv(self, hashes: Sequence[int]) -> list[Entry]:
        """Enter runs of equal length for the blocks that the disk lacks, while there is room."""
        limits, (tip, start) = self._limits, self.catalog.find(hashes)
        longest = min(limits.max_run_bytes, limits.max_bytes // MIN_RUNS) // limits.block_bytes
        longest = max(longest, -(-limits.min_run_tokens // self._size))
        entries = []
        for num_runs in range(-(-(len(hashes) - start) // longest), 0, -1):
            stop = start + (len(hashes) - start) // num_runs
            run = DiskRun(
                start, hashes[start - 1] if start else 0, stop - start, hashes[start:stop]
            )
            if (tip := self._enter(run, tip)) is None:
                break
            entries.append(tip)
            start = stop
        return entries

    def _plan_states(
        self, root: bytes, tokens: Sequence[int], path: Sequence[int], hashes: Sequence[int]
    ) -> list[Entry]:
        """Enter the states that spare enough beyond the one before, and the KV that they need."""
        catalog, pool, entries = self.catalog, self._pool, []
        limit = min(len(tokens), (len(path) + 1) * self._size - 1)
        known = self._states(catalog.find(hashes)[0], tokens, hashes, limit)
        on_disk = {state.run.position: state for state in known}
        for node in reversed(list(self._cache.states_along(root, tokens, path, limit))):
            position, is_spent = pool.states[node].position, pool.kind(node) == SPENT
            if (twin := on_disk.get(position)) and not twin.is_gone:
                (catalog.spend if is_spent else catalog.touch)(twin)
                continue
            depth, size = position // self._size, len(pool.blocks(node))
            num_saved = position - max((at for at in on_disk if at < position), default=0)
            if is_spent or not depth or position < self._limits.min_prefix_tokens:
                continue
            if self._beats_computing(num_saved, num_saved + size * self._size):
                entries += self._plan_kv(hashes[:depth])
                run = DiskRun(
                    depth, hashes[depth - 1], size, (), position, self._tail(tokens, position)
                )
                tip, count = catalog.find(hashes[:depth])
                if count == depth and (state := self._enter(run, tip)):
                    entries.append(state)
                    on_disk[position] = state
        return entries

    def _enter(self, run: DiskRun, parent: Entry | None) -> Entry | None:
        """Make room for a run that is to be written, unless the disk is too far behind."""
        catalog, pool = self.catalog, self._pool
        is_full = pool.now_s - self._full_s < RETRY_S
        room = self._fits_bytes if is_full else catalog.max_bytes
        if (
            self._num_unwritten >= pool.num_blocks + pool.num_host_blocks
            or catalog.size(run) > room
        ):
            return None
        catalog.touch(parent)
        entry = catalog.add(run) if catalog.shrink(room - catalog.size(run), parent) else None
        if entry:
            catalog.touch(entry)
            self._unwritten[entry] = None
            self._num_unwritten += run.num_blocks
        return entry

    def _call_off_writes(self) -> None:
        for entry in self._unwritten:
            self.catalog.remove(entry)
