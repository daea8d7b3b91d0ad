"""The pinned buffers through which blocks go to and from a peer. `step.Parcel` gives their use."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from warmfleet.worker.runner.shelves import BlockShelf
from warmfleet.worker.step import Bytes, Parcel, Place

NUM_PARCELS = 8
PARCEL_BYTES = 16 << 20


class PinnedParcel:
    """One rank's. Its memory is copied by numpy, which lets other threads run meanwhile."""

    def __init__(self, max_blocks: int, block_bytes: int, device: torch.device) -> None:
        self.max_blocks, self.block_bytes = max_blocks, block_bytes
        pinned = device.type == "cuda"
        memory = torch.empty(max_blocks, block_bytes, dtype=torch.uint8, pin_memory=pinned)
        self.shelf = BlockShelf(memory, device)
        self.last_use: Any = None  # The event of the device's last copy to or from it

    def fill(self, num_blocks: int, data: Bytes) -> None:
        check_size(data, num_blocks, self.block_bytes)
        self.rows(num_blocks)[:] = np.frombuffer(data, np.uint8).reshape(num_blocks, -1)

    def take(self, num_blocks: int) -> Bytes:
        return self.rows(num_blocks).copy().reshape(-1).data

    def rows(self, num_blocks: int) -> np.ndarray:
        """The first blocks, [blocks, bytes], once the device is done with them."""
        if self.last_use is not None:
            self.last_use.synchronize()
        return self.shelf.words[:num_blocks].numpy().view(np.uint8)


def parcel_blocks(num_blocks: int, block_bytes: int) -> int:
    """The parcels of a small pool, like that of the trial steps, are no larger than it is."""
    return max(min(PARCEL_BYTES // block_bytes, num_blocks // NUM_PARCELS), 1)


def read_through(
    parcel: Parcel, pack: Callable[[Sequence[Place], Any], None], places: Sequence[Place]
) -> bytes:
    pieces = []
    for at in range(0, len(places), parcel.max_blocks):
        pack(some := places[at : at + parcel.max_blocks], parcel)
        pieces.append(parcel.take(len(some)))
    return b"".join(pieces)


def write_through(
    parcel: Parcel,
    unpack: Callable[[Sequence[int], Any, int], None],
    block_ids: Sequence[int],
    data: bytes,
) -> None:
    size = parcel.block_bytes
    check_size(data, len(block_ids), size)
    for at in range(0, len(block_ids), parcel.max_blocks):
        some = block_ids[at : at + parcel.max_blocks]
        parcel.fill(len(some), memoryview(data)[at * size : (at + len(some)) * size])
        unpack(some, parcel, 0)


def check_size(data: Bytes, num_blocks: int, block_bytes: int) -> None:
    if len(data) != (size := num_blocks * block_bytes):
        raise ValueError(f"{num_blocks} blocks take {size} bytes, not {len(data)}")
