"""Puts weights in the order in which the inner loop reads them, in memory with huge pages."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from warmfleet.kernels.cpu.simd.codes import RUN, PanelFormat
from warmfleet.kernels.cpu.simd.rounding import MAX_ROUNDED_GROUP
from warmfleet.kernels.cpu.simd.squeeze import MAX_WIDTH, squeeze, squeezed_words
from warmfleet.kernels.cpu.simd.tile import TILE_COLUMNS
from warmfleet.kernels.cpu.simd.vectors import LANES
from warmfleet.kernels.interface import Projection
from warmfleet.kernels.quantized import Quantized, pack, unpack

SLAB_BYTES = 256 << 20
PAGE_BYTES = 4096
CACHE_LINE_BYTES = 64
BATCH_PANELS = 16


class Packed(NamedTuple):
    panels: Tensor  # [outputs / 32, bytes]; a plain panel is [inputs / pair, 32, pair]
    width: int  # Inputs, padded to whole pairs
    squeezed: bool
    bias: Tensor | None  # float32
    inputs: int  # These two are not padded. A gated matrix counts its outputs after gating.
    outputs: int
    form: PanelFormat | None = None  # Only quantised weights have these two.
    group_size: int = 0
    deterministic: bool = False  # Whether few rows must take the arithmetic of many

    @property
    def bias_address(self) -> int:
        return 0 if self.bias is None else self.bias.data_ptr()


class PackedParts(NamedTuple):
    each: Sequence[Packed]


class PackedExperts(NamedTuple):
    each: list[Packed]
    table: Tensor  # [experts, 4], int64, as `Stage.weights` describes it

    @classmethod
    def of(cls, each: list[Packed]) -> "PackedExperts":
        assert len({(it.form, it.group_size, it.inputs, it.outputs) for it in each}) == 1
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
        bias = None if projection.bias is None else pad(projection.bias.float(), TILE_COLUMNS)
        if isinstance(projection.weight, Quantized):
            return self._pack_coded(_in_short_groups(projection.weight), bias)
        weight = pad(pad(projection.weight, self._pair), TILE_COLUMNS, axis=-2).contiguous()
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
            halves = pad(rows.unflatten(0, (2, -1)), LANES, axis=-rows.dim())
            return halves.unflatten(1, (-1, LANES)).transpose(0, 1).flatten(0, 2)

        weight, bias = gate_up
        mixed = weight.map_rows(interleave) if isinstance(weight, Quantized) else interleave(weight)
        packed = self.pack(Projection(mixed, None if bias is None else interleave(bias)))
        return packed._replace(outputs=weight.shape[0] // 2)

    def _pack_coded(self, weight: Quantized, bias: Tensor | None) -> Packed:
        """In the layout that `simd.codes` describes."""
        (outputs, inputs), form = weight.shape, PanelFormat.of(weight)
        group_size = math.ceil(min(weight.group, inputs) / RUN) * RUN
        lines = (
            pad(_whole_pairs(weight), group_size * weight.bits // 8).contiguous().view(form.unit)
        )
        lines = _by_panel(lines).unflatten(1, (weight.scales.shape[1], -1))
        heads = [_by_panel(it) for it in (weight.scales, weight.zeros) if it is not None]
        parts = [torch.cat([_as_bytes(it, 2) for it in (*heads, lines)], dim=2).flatten(1)]
        if weight.row_scales is not None:
            parts.insert(0, _as_bytes(_by_panel(weight.row_scales[:, None]), 1))
        # The last group keeps only the runs that it needs.
        spare_bytes = -inputs % group_size // RUN * RUN * TILE_COLUMNS * weight.bits // 8
        parts[-1] = parts[-1][:, : parts[-1].shape[1] - spare_bytes]
        panels = self._room(len(lines), sum(part.shape[1] for part in parts))
        torch.cat(parts, dim=1, out=panels)
        width = inputs + inputs % 2
        return Packed(self._claim(panels), width, False, bias, inputs, outputs, form, group_size)

    def _room(self, num_panels: int, panel_bytes: int) -> Tensor:
        size = num_panels * panel_bytes
        if size > len(self._free):
            self._free = allocate((max(size, SLAB_BYTES),), torch.uint8)
        return self._free[:size].view(num_panels, panel_bytes)

    def _claim(self, room: Tensor) -> Tensor:
        self._free = self._free[math.ceil(room.numel() / CACHE_LINE_BYTES) * CACHE_LINE_BYTES :]
        return room


def _in_short_groups(weight: Quantized) -> Quantized:
    """Cut long groups into equal ones, if that can be done, so that activations can be rounded."""
    group, size = min(weight.group, weight.inputs), MAX_ROUNDED_GROUP
    if group <= size or (group % size and group < weight.inputs):
        return weight
    groups = torch.arange(0, weight.inputs, size) // group
    zeros = None if weight.zeros is None else weight.zeros[:, groups]
    return replace(weight, group=size, scales=weight.scales[:, groups], zeros=zeros)


def _whole_pairs(weight: Quantized) -> Tensor:
    """The codes, with one more that stands for 0 if there is an odd number."""
    if weight.inputs % 2 == 0:
        return weight.codes
    codes = F.pad(unpack(weight.codes, weight.bits)[:, : weight.inputs], (0, 1))
    codes[:, -1] = weight.default_zero if weight.zeros is None else weight.zeros[:, -1]
    return pack(codes, weight.bits)


def _by_panel(rows: Tensor) -> Tensor:
    """From [outputs, n] to [panels, n, 32]."""
    return pad(rows, TILE_COLUMNS, axis=-2).unflatten(0, (-1, TILE_COLUMNS)).transpose(1, 2)


def _as_bytes(tensor: Tensor, axis: int) -> Tensor:
    """Join the axes from `axis` on."""
    return tensor.contiguous().flatten(axis).view(torch.uint8)


def _squeeze(panels: Tensor, ordered: Tensor) -> bool:
    plain = ordered.clone(memory_format=torch.contiguous_format)
    num_panels, num_pairs, _ = plain.shape
    return squeeze(
        panels.data_ptr(), plain.data_ptr(), num_panels, 2 * num_pairs, panels.shape[1] // 4
    )
