"""Memory that holds blocks: the device's pool, the host tier, or a parcel's buffer.

The host tier is one range of addresses, pinned a chunk at a time. A system that limits pinned
memory then costs us only the chunks past its limit.
"""

import math
import mmap
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

CHUNK_BYTES = 256 << 20
_PORTABLE_AND_MAPPED = 3  # cudaHostRegister's flags: any GPU's kernels may touch the memory.

Ids = NDArray[np.integer[Any]]


class BlockShelf:
    def __init__(self, blocks: Tensor, device: torch.device) -> None:
        """`device` makes the copies, wherever the blocks lie."""
        self.words = blocks.flatten(1).view(torch.int32)
        self.block_bytes = 4 * self.words.shape[1]
        self._device = device
        # Each block's distance from the first, in bytes and as the device sees it
        self._starts = np.arange(len(blocks), dtype=np.int64) * self.block_bytes

    def __len__(self) -> int:
        return len(self._starts)

    def copy_to(
        self, target: "BlockShelf", ours: Ids, theirs: Ids, num_programs: int
    ) -> Tensor | None:
        """Queue copies that are independent. What is returned must be kept until they have run."""
        if self._device.type == "cpu":
            with torch.inference_mode():  # A pool that was made in this mode needs it to change.
                for source_id, target_id in zip(ours.tolist(), theirs.tolist(), strict=True):
                    target.words[target_id] = self.words[source_id]
            return None
        from warmfleet.kernels.gpu.copying import UNIT_BYTES, copy_blocks

        starts = np.stack([self._starts[ours], target._starts[theirs]], axis=1)
        table = torch.from_numpy(starts // UNIT_BYTES).pin_memory()
        copy_blocks(self.words, target.words, table, num_programs)
        return table


class HostTier(BlockShelf):
    """Beside a GPU it has as many of the wanted blocks as could be pinned."""

    def __init__(self, num_blocks: int, block_bytes: int, device: torch.device) -> None:
        super().__init__(_whole_pages(num_blocks, block_bytes), device)
        # A chunk is whole blocks and whole pages, so that no block or page lies in two.
        least = mmap.PAGESIZE // math.gcd(block_bytes, mmap.PAGESIZE)
        self._chunk_blocks = max(CHUNK_BYTES // block_bytes // least, 1) * least
        self._pinned: list[Tensor] = []
        if device.type == "cuda" and num_blocks:
            self._runtime = torch.cuda.cudart()
            self._pin()
            self._locate()

    def shrink(self, num_blocks: int) -> None:
        """Give up the later blocks. No copy of them may be under way."""
        while len(self._pinned) > -(-num_blocks // self._chunk_blocks):
            self._runtime.cudaHostUnregister(self._pinned.pop().data_ptr())
        self.words, self._starts = self.words[:num_blocks], self._starts[:num_blocks]

    def _pin(self) -> None:
        """Pin in place, since `pin_memory` would round each size up to a power of two."""
        for chunk in self.words.split(self._chunk_blocks):
            memory = chunk.data_ptr(), chunk.nbytes
            if int(self._runtime.cudaHostRegister(*memory, _PORTABLE_AND_MAPPED)):
                _clear_last_error(self._device)
                # Every step pins a little memory too, so one chunk is left for that.
                self.shrink(max(len(self._pinned) - 1, 0) * self._chunk_blocks)
                return
            self._pinned.append(chunk)

    def _locate(self) -> None:
        """On some systems the device has other addresses for the chunks, and not in one range."""
        from warmfleet.kernels.gpu.copying import locate

        found = torch.empty(len(self._pinned), dtype=torch.int64, device=self._device)
        for index, chunk in enumerate(self._pinned):
            locate(chunk, found[index:])
        addresses = found.cpu().numpy()
        chunks, offsets = np.divmod(np.arange(len(self)), self._chunk_blocks)
        self._starts = (addresses - addresses[:1])[chunks] + offsets * self.block_bytes


def _whole_pages(num_blocks: int, block_bytes: int) -> Tensor:
    """Blocks that start on a page, and take memory only as they are touched."""
    size = num_blocks * block_bytes
    memory = torch.empty(size + 2 * mmap.PAGESIZE, dtype=torch.uint8)
    return memory.narrow(0, -memory.data_ptr() % mmap.PAGESIZE, size).view(num_blocks, block_bytes)


def _clear_last_error(device: torch.device) -> None:
    """CUDA keeps a call's error until it is read. torch reads and raises it after any kernel."""
    with suppress(RuntimeError):
        torch.ones(1, device=device)
