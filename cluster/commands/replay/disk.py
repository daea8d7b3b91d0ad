"""A worker's disk, in a replay. The real planner decides, and only the I/O is modelled."""

from collections.abc import Callable
from functools import partial

from warmfleet.cluster.commands.replay.setup import Setup
from warmfleet.cluster.commands.replay.worker import ROOT, IdTokens, take_prefix
from warmfleet.worker.cache.disk import Entry
from warmfleet.worker.engine import Engine
from warmfleet.worker.scheduling.disk_planner import DiskLimits, Read, Write

DISK_LATENCY_S = 0.002
# Has the engine do some work between two steps, no sooner than a given time.
Post = Callable[[float, Callable[[], None]], None]


class VirtualDisk:
    """Reads take turns, and so do writes. Neither slows the other."""

    def __init__(self, engine: Engine, setup: Setup, post: Post) -> None:
        self._engine, self._post, self._size = engine, post, engine.capacity.block_size
        block_bytes = setup.token_bytes * self._size
        self.planner = engine.add_disk(DiskLimits(int(setup.disk_cache_gib * 2**30), block_bytes))
        self.planner.prefill_tokens_per_s = setup.cost.prefill_tokens_per_s
        self.block_read_s = block_bytes / (1e9 * setup.cost.disk_read_gb_per_s)
        self._block_write_s = block_bytes / (1e9 * setup.cost.disk_write_gb_per_s)
        self._reads_end_s = self._writes_end_s = 0.0
        self.written_tokens = 0

    def start_jobs(self, now_s: float) -> None:
        for job in self.planner.take_jobs():
            if isinstance(job, Read):
                self._start_read(job, now_s)
            elif isinstance(job, Write):
                for entry in job.entries:
                    seconds = entry.run.num_blocks * self._block_write_s
                    self._writes_end_s = max(self._writes_end_s, now_s) + seconds
                    self._post(self._writes_end_s, partial(self._finish_write, job, entry))

    def _start_read(self, read: Read, now_s: float) -> None:
        stored = read.stored
        num_blocks = max(stored.num_blocks - read.first, 0)
        num_blocks += stored.state.run.num_blocks if stored.state else 0
        seconds = DISK_LATENCY_S + num_blocks * self.block_read_s
        share = min(read.patience_s / seconds, 1)  # Of a disk that is too slow, a part is read.
        self._reads_end_s = max(self._reads_end_s, now_s) + share * seconds

        def finish() -> None:
            stop = stored.num_blocks - round((1 - share) * num_blocks)
            if not read.is_over and (share == 1 or not stored.state):
                take_prefix(self._engine, read.request.hashes[:stop], 0, read.request.id)
            self.planner.finish_read(read, int(share * num_blocks * self._size), share * seconds)

        self._post(self._reads_end_s, finish)

    def _finish_write(self, write: Write, entry: Entry) -> None:
        """A write succeeds if memory has kept its blocks until now."""
        engine, run = self._engine, entry.run
        tokens = IdTokens(write.hashes, entry.stop * self._size, self._size)
        if run.position:
            is_here = engine.resumable_tokens(ROOT, tokens) == run.position
        else:
            is_here = engine.cached_blocks(ROOT, tokens, write.hashes) == entry.stop
        self.written_tokens += is_here * run.num_blocks * self._size
        self.planner.finish_write(entry, "file" if is_here else None)
