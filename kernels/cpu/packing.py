"""Puts weights in the order in which the inner loop reads them, in memory with huge pages."""

import math
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from warmfleet.kernels.cpu.tile import TILE_COLUMNS
from warmfleet.kernels.cpu.vectors import LANES
from warmfleet.kernels.interface import Projection

SLAB_BYTES = 256 << 20
PAGE_BYTES = 4096


class Packed(NamedTuple):
    panels: Tensor  # [outputs / 32, inputs / pair, 32, pair]
    bias: Tensor | None  # float32

    @property
    def num_panels(self) -> int:
        return self.panels.shape[0]

    @property
    def width(self) -> int:
        return self.panels.shape[1] * self.panels.shape[3]


def allocate(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Reserve aligned memory through NumPy, which, unlike torch, asks Linux for huge pages."""
    size = math.prod(shape) * dtype.itemsize
    memory = np.empty(size + PAGE_BYTES, np.uint8)
    start = -memory.ctypes.data % PAGE_BYTES
    return torch.from_numpy(memory[start : start + size]).view(dtype).view(shape)


def pad(tensor: Tensor, multiple: int, axis: int = -1) -> Tensor:
    """Add zeros to the end of an axis, which is counted from the last."""
    missing = -tensor.shape[axis] % multiple
    return F.pad(tensor, (0, 0) * (-1 - axis) + (0, missing)) if missing else tensor


class Packer:
    """Lays matrices end to end, since most are too small for a huge page of their own."""

    def __init__(self, dtype: torch.dtype, pair: int) -> None:
        self._pair = pair
        self._free = torch.empty(0, dtype=dtype)

    def pack(self, projection: Projection) -> Packed:
        weight, bias = projection
        weight = pad(pad(weight, self._pair), TILE_COLUMNS, axis=-2).contiguous()
        size, dtype = weight.numel(), self._free.dtype
        if size > len(self._free):
            self._free = allocate((max(size, SLAB_BYTES // dtype.itemsize),), dtype)
        panels = self._free[:size].view(len(weight) // TILE_COLUMNS, -1, TILE_COLUMNS, self._pair)
        self._free = self._free[size:]
        unit = torch.int32 if self._pair == 2 else dtype  # A pair moves faster as one word.
        source = weight.view(unit).view(len(panels), TILE_COLUMNS, -1)
        panels.view(unit)[..., 0].copy_(source.transpose(1, 2))
        return Packed(panels, None if bias is None else pad(bias.float(), TILE_COLUMNS))

    def pack_gated(self, gate_up: Projection) -> Packed:
        """Give each panel 16 columns of the gate and the 16 that they multiply."""

        def interleave(rows: Tensor) -> Tensor:
            halves = pad(rows.unflatten(0, (2, -1)), LANES, axis=-2)
            return halves.unflatten(1, (-1, LANES)).transpose(0, 1).flatten(0, 2)

        weight, bias = gate_up
        bias = None if bias is None else interleave(bias[:, None])[:, 0]
        return self.pack(Projection(interleave(weight), bias))
