"""Puts weights in the order in which the inner loop reads them, in memory with huge pages."""

import math
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from warmfleet.kernels.cpu.simd.squeeze import MAX_WIDTH, squeeze, squeezed_words
from warmfleet.kernels.cpu.simd.tile import TILE_COLUMNS
from warmfleet.kernels.cpu.simd.vectors import LANES
from warmfleet.kernels.interface import Projection

SLAB_BYTES = 256 << 20
PAGE_BYTES = 4096
BATCH_PANELS = 16


class Packed(NamedTuple):
    panels: Tensor  # [outputs / 32, bytes]; a plain panel is [inputs / pair, 32, pair]
    width: int  # Inputs, padded to whole pairs
    squeezed: bool
    bias: Tensor | None  # float32
    inputs: int  # These two are not padded. A gated matrix counts its outputs after gating.
    outputs: int

    @property
    def bias_address(self) -> int:
        return 0 if self.bias is None else self.bias.data_ptr()


class PackedExperts(NamedTuple):
    each: list[Packed]
    table: Tensor  # [experts, 4], int64, as `Stage.weights` describes it

    @classmethod
    def of(cls, each: list[Packed]) -> "PackedExperts":
        rows = [
            (it.panels.data_ptr(), it.panels.shape[1], it.squeezed, it.bias_address) for it in each
        ]
        return cls(each, torch.tensor(rows, dtype=torch.int64))


def allocate(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Reserve aligned memory through NumPy, which, unlike torch, asks Linux for huge pages."""
    size = math.prod(shape) * dtype.itemsize
    memory = np.empty(size + PAGE_BYTES, np.uint8)
    start = -memory.ctypes.data % PAGE_BYTES
    return torch.from_numpy(memory[start : start + size]).view(dtype).view(shape)


def padded(width: int) -> int:
    return math.ceil(width / TILE_COLUMNS) * TILE_COLUMNS


def pad(tensor: Tensor, multiple: int, axis: int = -1) -> Tensor:
    """Add zeros to the end of an axis, which is counted from the last."""
    missing = -tensor.shape[axis] % multiple
    return F.pad(tensor, (0, 0) * (-1 - axis) + (0, missing)) if missing else tensor


class Packer:
    """Lays matrices end to end, since most are too small for a huge page of their own."""

    def __init__(self, pair: int) -> None:
        self._pair = pair
        self._free = torch.empty(0, dtype=torch.uint8)

    def pack(self, projection: Projection) -> Packed:
        weight = pad(pad(projection.weight, self._pair), TILE_COLUMNS, axis=-2).contiguous()
        bias = None if projection.bias is None else pad(projection.bias.float(), TILE_COLUMNS)
        outputs, inputs = projection.weight.shape
        num_panels, width = len(weight) // TILE_COLUMNS, weight.shape[1]
        units = weight.view(torch.int32) if self._pair == 2 else weight  # A pair moves as one.
        ordered = units.view(num_panels, TILE_COLUMNS, -1).transpose(1, 2)
        if self._pair == 2 and width % 4 == 0 and width <= MAX_WIDTH:
            panels = self._room(num_panels, 4 * squeezed_words(width))
            if all(map(_squeeze, panels.split(BATCH_PANELS), ordered.split(BATCH_PANELS))):
                return Packed(self._claim(panels), width, True, bias, inputs, outputs)
        panels = self._room(num_panels, weight.nbytes // num_panels)
        panels.view(ordered.dtype).view(ordered.shape).copy_(ordered)
        return Packed(self._claim(panels), width, False, bias, inputs, outputs)

    def pack_gated(self, gate_up: Projection) -> Packed:
        """Give each panel 16 columns of the gate and the 16 that they multiply."""

        def interleave(rows: Tensor) -> Tensor:
            halves = pad(rows.unflatten(0, (2, -1)), LANES, axis=-2)
            return halves.unflatten(1, (-1, LANES)).transpose(0, 1).flatten(0, 2)

        weight, bias = gate_up
        bias = None if bias is None else interleave(bias[:, None])[:, 0]
        return self.pack(Projection(interleave(weight), bias))._replace(outputs=len(weight) // 2)

    def _room(self, num_panels: int, panel_bytes: int) -> Tensor:
        size = num_panels * panel_bytes
        if size > len(self._free):
            self._free = allocate((max(size, SLAB_BYTES),), torch.uint8)
        return self._free[:size].view(num_panels, panel_bytes)

    def _claim(self, room: Tensor) -> Tensor:
        self._free = self._free[room.numel() :]
        return room


def _squeeze(panels: Tensor, ordered: Tensor) -> bool:
    plain = ordered.clone(memory_format=torch.contiguous_format)
    num_panels, num_pairs, _ = plain.shape
    return squeeze(
        panels.data_ptr(), plain.data_ptr(), num_panels, 2 * num_pairs, panels.shape[1] // 4
    )
