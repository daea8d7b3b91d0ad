"""The one machine's disk that a seed's workers share, and what goes wrong with it.

The files are real. Faults have their own random numbers, so they change no other part of a seed.
"""

import asyncio
import errno
import shutil
import tempfile
from contextlib import contextmanager
from pathlib import Path
from random import Random
from unittest.mock import patch

from warmfleet.cluster.worker_side.disk.run_file import RunFormat
from warmfleet.cluster.worker_side.disk.tier import DiskConfig
from warmfleet.worker.protocol import disk_hash, state_hash


class Disk:
    FAULTS = ("flip_a_bit", "flip_a_bit", "cut_a_file_short", "fill_up", "slow_down", "vanish")

    def __init__(self, world, seed):
        self.world, self.random = world, Random(f"disk {seed}")
        self.max_bytes = self.random.choice([30_000, 300_000])
        self.is_full, self.delay_s = False, 0.0

    @contextmanager
    def mounted(self):
        append = RunFormat.append

        def append_if_room(*arguments):
            append(*arguments)
            if self.is_full:
                raise OSError(errno.ENOSPC, "No space left on device")

        with (
            tempfile.TemporaryDirectory() as folder,
            patch.object(RunFormat, "append", append_if_room),
        ):
            self.base = Path(folder, "cache", "warmfleet-default")
            try:
                yield
            finally:
                for worker in self.world.all_workers:
                    release_locks(worker)

    @property
    def config(self):
        return DiskConfig(self.base, self.max_bytes, "toy", self.world.settings.workers)

    async def strike(self, kind):
        await getattr(self, kind)()

    async def flip_a_bit(self):
        for path in self._some_files():
            data = bytearray(path.read_bytes())
            data[self.random.randrange(len(data))] ^= 1 << self.random.randrange(8)
            path.write_bytes(data)

    async def cut_a_file_short(self):
        for path in self._some_files():
            path.write_bytes(path.read_bytes()[: self.random.randrange(1, path.stat().st_size + 1)])

    async def fill_up(self):
        self.is_full = True
        await asyncio.sleep(self.random.uniform(0.5, 4))
        self.is_full = False

    async def slow_down(self):
        self.delay_s = self.random.choice([0.1, 0.8])
        await asyncio.sleep(self.random.uniform(0.5, 4))
        self.delay_s = 0.0

    async def vanish(self):
        shutil.rmtree(self.base.parent, ignore_errors=True)

    def _some_files(self):
        return [path for path in sorted(self.base.glob("*/*.kv")) if self.random.random() < 0.5]

    def check(self, worker):
        """Return what a worker should have announced of its disk, whose files it knows exactly."""
        tier = worker.server._disk
        entries = list(tier.planner.catalog.entries)
        assert tier.folder.is_in_place(), "a worker is left without a folder"
        files = {path.name: path.stat().st_size for path in tier.folder.path.iterdir()}
        assert files.keys() == {entry.name for entry in entries}, "the catalog is not true"
        assert sum(files.values()) <= self.max_bytes, "the disk is over its size"
        assert not tier.planner.readers and not tier.planner.num_reserved
        runs = [entry.run for entry in entries]
        hashes = {block for run in runs for block in run.hashes}
        allowed = {h for c in self.world.clients if c.flight for h in c.flight.hashes[:1]}
        assert {run.hashes[0] for run in runs if not run.first} <= allowed, "an opt-out was written"
        return set(map(disk_hash, hashes | {state_hash(run.after) for run in runs if run.position}))


def release_locks(worker):
    """What the kernel does for a process that has ended."""
    if worker.server._disk:
        worker.server._disk.folder.close()
