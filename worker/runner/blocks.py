"""The KV blocks of both tiers, the copies between them, and the streams on which those run.

Each kind of copy has a stream of its own, so that none queues behind a kind that is less urgent.
`hazards` makes streams wait for each other, only where their work conflicts.
"""

import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from warmfleet.worker.runner.hazards import Hazards, Lane, Queued, Touch
from warmfleet.worker.runner.parcels import (
    NUM_PARCELS,
    PinnedParcel,
    parcel_blocks,
    read_through,
    write_through,
)
from warmfleet.worker.runner.shelves import BlockShelf, HostTier, Ids
from warmfleet.worker.runner.waves import CopyGroup, group_copies
from warmfleet.worker.step import Copy, Place, Tier

# The most that one launch copies, and so the most that a pass waits for on account of one block.
GROUP_BYTES = 128 << 20
# A copy over the bus is slow, and each of its programs keeps a processor from the forward pass.
BACKGROUND_PROGRAMS = 2
URGENT_PROGRAMS = 8
DEVICE_PROGRAMS = 512

NO_BLOCKS = np.empty(0, np.intp)


class Lanes(NamedTuple):
    compute: Lane  # Forward passes, and copies within the device, which take microseconds
    restore: Lane  # From the host, with the copies that make room for those or must follow them
    evict: Lane  # To the host, of blocks that this step's pass overwrites
    background: Lane  # To the host, ahead of need
    peer: Lane  # To and from parcels


class BlockStore:
    def __init__(self, kv: Tensor, num_host_blocks: int, num_ranks: int = 1) -> None:
        device, pool = torch.get_device_module(kv.device), BlockShelf(kv, kv.device)
        size = pool.block_bytes
        # These are pinned first, so that it is the host tier that meets any limit.
        shape = parcel_blocks(len(kv), size * num_ranks), size, kv.device
        *self.parcels, self.spare_parcel = (PinnedParcel(*shape) for _ in range(NUM_PARCELS + 1))
        self.host = HostTier(num_host_blocks, size, kv.device)
        self._shelves: dict[Tier, BlockShelf] = {"device": pool, "host": self.host}
        self._group_blocks = max(GROUP_BYTES // size, 1)
        streams = [None, *(device.Stream(priority=priority) for priority in (-1, -1, 0, 0))]
        self._lanes = Lanes(*map(Lane, streams))
        sizes = {tier: len(shelf) for tier, shelf in self._shelves.items()}
        self._hazards = Hazards(device, sizes, list(self._lanes))
        weakref.finalize(self, _let_go, self._lanes, pool, self.host).atexit = False
        if kv.is_cuda:
            device.synchronize()  # What has touched the pool so far is unknown to the hazards.
            self.read([Place("device", 0)])  # Compiles the kernel.

    def copy(self, copies: Sequence[Copy], overwritten: Ids = NO_BLOCKS) -> None:
        """`overwritten` are the device blocks that are written next. Their copies go first."""
        lanes = self._lanes
        for group in group_copies(copies, overwritten, self._group_blocks):
            if group.needed_by == "nothing":
                self._copy(group, lanes.background, BACKGROUND_PROGRAMS)
            elif group.needed_by == "a pass":
                self._copy(group, lanes.evict, URGENT_PROGRAMS)
            elif "host" in (group.source, group.target):
                self._copy(group, lanes.restore, URGENT_PROGRAMS)
            else:
                self._copy_within_device(group)

    def is_copying(self, block_ids: Sequence[int]) -> bool:
        """Whether copies may still hold up a pass over these device blocks. It never waits."""
        ids, lanes = np.asarray(block_ids, np.intp), self._lanes
        read, write = _touch("device", False, ids), _touch("device", True, ids)
        # What a peer reads is cached, and so is not written.
        asked = [
            (lanes.peer, read),
            *((lane, write) for lane in (lanes.restore, lanes.evict, lanes.background)),
        ]
        return any(lane.blocked(touch).any() for lane, touch in asked)

    def computing(
        self, reads: Callable[[], Ids], writes: Callable[[], Ids]
    ) -> AbstractContextManager[Queued]:
        """Queue a forward pass in the body. Its blocks are asked for only if they matter."""
        touches = [Touch("device", False, reads), Touch("device", True, writes)]
        return self._hazards.queue(self._lanes.compute, touches)

    def pack(self, places: Sequence[Place], parcel: PinnedParcel) -> None:
        block_ids = np.array([place.block_id for place in places])
        for tier, shelf in self._shelves.items():
            if len(rows := np.flatnonzero([place.tier == tier for place in places])):
                copy = partial(shelf.copy_to, parcel.shelf, block_ids[rows], rows)
                self._use(parcel, _touch(tier, False, block_ids[rows]), copy)

    def unpack(self, block_ids: Sequence[int], parcel: PinnedParcel, first: int) -> None:
        assert 0 <= first <= parcel.max_blocks - len(block_ids), "the parcel has no such blocks"
        targets, rows = np.array(block_ids, np.intp), np.arange(first, first + len(block_ids))
        copy = partial(parcel.shelf.copy_to, self._shelves["device"], rows, targets)
        self._use(parcel, _touch("device", True, targets), copy)

    def read(self, places: Sequence[Place]) -> bytes:
        return read_through(self.spare_parcel, self.pack, places)

    def write(self, block_ids: Sequence[int], data: bytes) -> None:
        write_through(self.spare_parcel, self.unpack, block_ids, data)

    def _copy_within_device(self, group: CopyGroup) -> None:
        """Those that must wait for the bus stay off the passes' stream, which they would stall."""
        compute, *others = self._lanes
        waits = np.any([lane.blocked(it) for lane in others for it in _touches(group)], axis=0)
        for lane, chosen in (compute, ~waits), (self._lanes.restore, waits):
            if chosen.any():
                sources, targets = group.source_ids[chosen], group.target_ids[chosen]
                self._copy(
                    group._replace(source_ids=sources, target_ids=targets), lane, DEVICE_PROGRAMS
                )

    def _copy(self, group: CopyGroup, lane: Lane, num_programs: int) -> None:
        source, target = self._shelves[group.source], self._shelves[group.target]
        with self._hazards.queue(lane, _touches(group)) as work:
            work.kept = source.copy_to(target, group.source_ids, group.target_ids, num_programs)

    def _use(self, parcel: PinnedParcel, touch: Touch, copy: Callable[[int], object]) -> None:
        with self._hazards.queue(self._lanes.peer, [touch]) as work:
            work.kept = copy(BACKGROUND_PROGRAMS), parcel.shelf
        parcel.last_use = work.done


def _touch(tier: Tier, writes: bool, block_ids: Ids) -> Touch:
    return Touch(tier, writes, lambda: block_ids)


def _touches(group: CopyGroup) -> tuple[Touch, Touch]:
    source, target, source_ids, target_ids, _ = group
    return _touch(source, False, source_ids), _touch(target, True, target_ids)


def _let_go(lanes: Lanes, pool: BlockShelf, host: HostTier) -> None:
    """Keep both tiers until the last copy has ended, since torch knows nothing of our streams."""
    for lane in lanes:
        if copies := [work for work in lane.pending if work.kept is not None]:
            copies[-1].done.synchronize()
    host.shrink(0)
