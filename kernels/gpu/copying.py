"""Copies scattered blocks in one launch, within a GPU or to and from pinned host memory.

A kernel can read and write pinned memory where it lies, so a copy needs no buffer on the device.
Triton's launcher turns a pinned tensor's address into the one by which the device knows it.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

UNIT_BYTES = 16  # The widest load. Blocks start at multiples of it.
_TILE_WORDS = 8192  # Each program keeps 32 KiB on its way, to cover the latency of the bus.


def copy_blocks(
    source: Tensor,  # [blocks, words], int32, on the device or pinned
    target: Tensor,  # Likewise
    table: Tensor,  # [copies, 2], int64: where each starts in the source and the target, in units
    num_programs: int,
) -> None:
    """No block may be written twice, or both read and written."""
    words = source.shape[1]
    assert source.dtype == target.dtype == torch.int32 and target.shape[1] == words
    assert table.dtype == torch.int64 and table.is_contiguous() and 4 * words % UNIT_BYTES == 0
    tile = min(_TILE_WORDS, triton.next_power_of_2(words))
    num_tiles = len(table) * triton.cdiv(words, tile)
    share = triton.cdiv(num_tiles, num_programs)
    _copy_blocks[(triton.cdiv(num_tiles, share),)](
        *(source, target, table, num_tiles, share),
        WORDS=words,
        UNIT=UNIT_BYTES // 4,
        TILE=tile,
        num_warps=8,
    )


@triton.jit(do_not_specialize=["num_tiles", "share"])
def _copy_blocks(
    source: tl.tensor,
    target: tl.tensor,
    table: tl.tensor,
    num_tiles: tl.int32,
    share: tl.int32,
    WORDS: tl.constexpr,
    UNIT: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """One program copies `share` tiles, of the blocks laid end to end."""
    TILES: tl.constexpr = (WORDS + TILE - 1) // TILE
    first = tl.program_id(0) * share
    stop = tl.minimum(first + share, num_tiles)
    for copy in range(first // TILES, (stop + TILES - 1) // TILES):
        read = source + tl.load(table + 2 * copy) * UNIT
        written = target + tl.load(table + 2 * copy + 1) * UNIT
        before = copy * TILES
        for tile in range(tl.maximum(first - before, 0), tl.minimum(stop - before, TILES)):
            word = tile * TILE + tl.arange(0, TILE)
            real = word < WORDS
            tl.store(written + word, tl.load(read + word, mask=real), mask=real)


def locate(pinned: Tensor, address: Tensor) -> None:
    """Write to `address`, one int64, where the device finds the start of a pinned tensor."""
    _locate[(1,)](pinned, address, num_warps=1)


@triton.jit(do_not_specialize_on_alignment=["address"])
def _locate(pinned: tl.tensor, address: tl.tensor) -> None:
    tl.store(address, pinned.to(tl.int64))
