"""How a panel holds quantised weights, and how they become numbers in registers.

A coded panel is 32 columns. First come their row scales, if the format has any. Then each group
has its 32 scales, its 32 zeros if there are any, and its codes. A *line* of codes is one unit for
each column, which holds that column's next few depths.
"""

from typing import Any, NamedTuple

import torch
from llvmlite import ir
from numba.core import types

from warmfleet.kernels.cpu.simd.integers import PAIRS, emit_look_up
from warmfleet.kernels.cpu.simd.native import I8, I64, PointerValue, prefetch
from warmfleet.kernels.cpu.simd.tile import TILE_COLUMNS
from warmfleet.kernels.cpu.simd.vectors import (
    FLOATS,
    HALVES,
    LANES,
    SHORTS,
    emit_as_halves,
    emit_load,
    half_factor,
)
from warmfleet.kernels.quantized import BITS, E2M1, FP8, Code, Quantized

RUN = LANES  # Groups and panels are padded to whole runs of so many depths.
POINTEES = {
    torch.float32: types.float32,
    torch.bfloat16: types.uint16,
    torch.float16: types.int16,
    FP8: types.uint8,
}
_LEAD_BYTES = 4096  # How far a product prefetches ahead of itself
_EXPONENT_BITS = {"e2m1": 2, "e4m3": 4}
# As a whole number, an e2m1 code counts halves, from the lowest value up.
_E2M1_ZERO = int(2 * max(E2M1))
_E2M1_COUNTS = [_E2M1_ZERO + int(2 * sign * size) for sign in (1, -1) for size in E2M1]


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
    def has_whole_numbers(self) -> bool:
        """Whether its codes can be read as small integers. e4m3 would need 19 bits."""
        return self.code != "e4m3"

    @property
    def half_factor(self) -> float:
        """An integer is read as a subnormal float16."""
        return half_factor(_EXPONENT_BITS[self.code]) if self.code in _EXPONENT_BITS else 2.0**24

    @property
    def unit(self) -> torch.dtype:
        """As wide as the lanes in which its fastest product takes the codes apart."""
        return torch.int32 if self.has_whole_numbers else torch.int16

    @property
    def line_depths(self) -> int:
        return 8 * self.unit.itemsize // BITS[self.code]


class PanelReader:
    """Emits the loads from one panel. A half is 16 of its columns."""

    def __init__(self, code: Any, form: PanelFormat, address: Any, group_size: Any) -> None:
        self.form, self._bits, self._group_size = form, BITS[form.code], group_size
        self._code, self._start = code, PointerValue(address, types.uint8)
        self._scale_bytes = TILE_COLUMNS * form.scale_type.itemsize

    def group(self, index: Any) -> PointerValue:
        code = self._code
        first = self._start.plus(code, I64(4 * TILE_COLUMNS * self.form.has_row_scales))
        return first.plus(code, code.mul(index, self._distance(self._group_size)))

    def line(self, group: PointerValue, depth: Any, half: int) -> PointerValue:
        """`depth` counts from the group's start."""
        start = group.plus(self._code, self._distance(depth))
        return start.plus(self._code, I64(half * LANES * self.form.unit.itemsize))

    def prefetch(self, group: PointerValue, depth: Any) -> None:
        prefetch(self._code, self.line(group, depth, 0).plus(self._code, I64(_LEAD_BYTES)))

    def scales(self, group: PointerValue, half: int) -> Any:
        return self._load(group, self.form.scale_type, half)

    def row_scales(self, half: int) -> Any:
        if not self.form.has_row_scales:
            return FLOATS(1.0)
        return self._load(self._start, torch.float32, half)

    def zeros(self, group: PointerValue, half: int) -> Any:
        if not self.form.has_zeros:
            return FLOATS(float(self.form.default_zero))
        code = self._code
        source = group.plus(code, I64(self._scale_bytes + half * LANES))
        return code.uitofp(code.load(source.to(code, ir.VectorType(I8, LANES)), align=1), FLOATS)

    def halves(self, line: PointerValue, depth: int) -> Any:
        """One depth's codes as float16, divided by the format's `half_factor`."""
        code, bits, size = self._code, self._bits, 8 * self.form.unit.itemsize
        kind = ir.VectorType(ir.IntType(size), LANES)
        on_top = code.shl(code.load(line.to(code, kind), align=2), kind(size - bits * (depth + 1)))
        shorts = code.trunc(code.lshr(on_top, kind(size - 16)), SHORTS)
        if self.form.code in _EXPONENT_BITS:
            return emit_as_halves(code, shorts, bits, _EXPONENT_BITS[self.form.code])
        return code.bitcast(code.lshr(shorts, SHORTS(16 - bits)), HALVES)

    def widened(self, halves: Any, zeros: Any) -> Any:
        """`halves` less their zeros, in float32. They still lack the factor."""
        code = self._code
        zeros = code.fmul(zeros, FLOATS(1 / self.form.half_factor))
        return code.fsub(code.fpext(halves, FLOATS), zeros)

    def pairs(self, line: PointerValue, depth: int) -> Any:
        """As whole numbers, the codes at a depth and at the one that is half a line further."""
        code, bits = self._code, self._bits
        units = code.load(line.to(code, PAIRS), align=2)
        if self.form.code == "e2m1":  # Each look-up serves two depths, and leaves them as bytes.
            nibbles = code.and_(code.lshr(units, PAIRS(depth % 2 * 4)), PAIRS(0x0F0F))
            units, depth, bits = emit_look_up(code, _E2M1_COUNTS, nibbles), depth // 2, 8
        return code.and_(code.lshr(units, PAIRS(depth * bits)), PAIRS((1 << bits) - 1))

    def pair_zeros(self, group: PointerValue, half: int) -> tuple[Any, float]:
        """What to subtract from `pairs`, and the factor that they must then be multiplied by."""
        if self.form.code == "e2m1":
            return FLOATS(float(_E2M1_ZERO)), 0.5
        return self.zeros(group, half), 1.0

    def _distance(self, depth: Any) -> Any:
        """The bytes from a group's start to a depth in it."""
        head = I64(self._scale_bytes + TILE_COLUMNS * self.form.has_zeros)
        return self._code.add(head, self._code.mul(depth, I64(TILE_COLUMNS * self._bits // 8)))

    def _load(self, start: PointerValue, dtype: torch.dtype, half: int) -> Any:
        source = PointerValue(start.value, POINTEES[dtype]).plus(self._code, I64(half * LANES))
        return emit_load(self._code, source)
