"""How a panel holds quantised weights, and how they become numbers in registers.

A coded panel is 32 columns. First come their row scales, if the format has any. Then each group
has its 32 scales, its 32 zeros if there are any, and its codes. A *line* of codes is 16 bits for
each column, which hold its next two or four depths.
"""

from typing import Any, NamedTuple

import torch
from llvmlite import ir
from numba.core import types

from warmfleet.kernels.cpu.simd.native import I8, I64, PointerValue
from warmfleet.kernels.cpu.simd.tile import TILE_COLUMNS
from warmfleet.kernels.cpu.simd.vectors import (
    FLOATS,
    LANES,
    SHORTS,
    WORDS,
    emit_load,
    emit_small_floats,
)
from warmfleet.kernels.quantized import BITS, FP8, Code, Quantized

LINE_BYTES = 2 * TILE_COLUMNS
RUN = LANES  # Groups and panels are padded to whole runs of so many depths.
POINTEES = {
    torch.float32: types.float32,
    torch.bfloat16: types.uint16,
    torch.float16: types.int16,
    FP8: types.uint8,
}
_EXPONENT_BITS = {"e2m1": 2, "e4m3": 4}


class PanelFormat(NamedTuple):
    code: Code
    scale_type: torch.dtype
    default_zero: int
    has_zeros: bool
    has_row_scales: bool

    @classmethod
    def of(cls, weight: Quantized) -> "PanelFormat":
        optional = weight.zeros is not None, weight.row_scales is not None
        return cls(weight.code, weight.scales.dtype, weight.default_zero, *optional)

    @property
    def is_integer(self) -> bool:
        """If so, a line's first 16 columns alternate with its last 16."""
        return self.code not in _EXPONENT_BITS

    @property
    def line_depths(self) -> int:
        return 16 // BITS[self.code]


class PanelReader:
    """Emits the loads from one panel. A half is 16 of its columns."""

    def __init__(self, code: Any, form: PanelFormat, address: Any, group_size: Any) -> None:
        self.form, self.group_size = form, group_size
        self._code, self._start = code, PointerValue(address, types.uint8)
        self._scale_bytes = TILE_COLUMNS * form.scale_type.itemsize
        self._head_bytes = I64(self._scale_bytes + TILE_COLUMNS * form.has_zeros)

    def group(self, index: Any) -> PointerValue:
        code = self._code
        first = self._start.plus(code, I64(4 * TILE_COLUMNS * self.form.has_row_scales))
        return first.plus(code, code.mul(index, self._distance(self.group_size)))

    def line(self, group: PointerValue, depth: Any) -> PointerValue:
        """`depth` counts from the group's start."""
        return group.plus(self._code, self._distance(depth))

    def scales(self, group: PointerValue, half: int) -> Any:
        return self._floats(group, self.form.scale_type, half)

    def row_scales(self, half: int) -> Any:
        if not self.form.has_row_scales:
            return FLOATS(1.0)
        return self._floats(self._start, torch.float32, half)

    def zeros(self, group: PointerValue, half: int) -> Any:
        if not self.form.has_zeros:
            return FLOATS(float(self.form.default_zero))
        code = self._code
        source = group.plus(code, I64(self._scale_bytes + half * LANES))
        return code.uitofp(code.load(source.to(code, ir.VectorType(I8, LANES)), align=1), FLOATS)

    def codes(self, line: PointerValue, half: int, depth: int, period: int) -> tuple[Any, float]:
        """One depth's codes as numbers, and the power of two that they must be multiplied by.

        An integer is masked where it lies, which spares most shifts. Depths that are `period` apart
        get the same factor.
        """
        code, bits = self._code, BITS[self.form.code]
        if not self.form.is_integer:
            source = line.plus(code, I64(half * LINE_BYTES // 2))
            shorts = code.load(source.to(code, SHORTS), align=2)
            on_top = code.shl(shorts, SHORTS(16 - bits * (depth + 1)))
            return emit_small_floats(code, on_top, bits, _EXPONENT_BITS[self.form.code])
        words = code.load(line.to(code, WORDS), align=2)
        shift, place = depth // period * period * bits, 16 * half + depth % period * bits
        if place + bits == 32:  # There, its highest bit would be a sign.
            shift, place = place, 0
        fields = code.and_(code.lshr(words, WORDS(shift)), WORDS(((1 << bits) - 1) << place))
        return code.sitofp(fields, FLOATS), 2.0**-place

    def _distance(self, depth: Any) -> Any:
        """The bytes from a group's start to a depth in it."""
        codes = self._code.mul(depth, I64(LINE_BYTES // self.form.line_depths))
        return self._code.add(codes, self._head_bytes)

    def _floats(self, start: PointerValue, dtype: torch.dtype, half: int) -> Any:
        source = PointerValue(start.value, POINTEES[dtype]).plus(self._code, I64(half * LANES))
        return emit_load(self._code, source)
