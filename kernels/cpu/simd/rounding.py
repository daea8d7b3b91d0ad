"""Rounds a row of activations to 16-bit integers, for a product with codes that are whole numbers.

Each group has a scale of its own, so that its largest value keeps all 16 bits. A rounded row is,
for each group: that scale and the group's sum, in float32, and then the integers, in the pairs that
`PanelReader.pairs` gives.
"""

import math
from functools import cache, partial
from typing import Any

import torch
from numba.core import cgutils, types

from warmfleet.kernels.cpu.simd.codes import POINTEES, RUN
from warmfleet.kernels.cpu.simd.integers import emit_lanes
from warmfleet.kernels.cpu.simd.loops import each_group, repeat
from warmfleet.kernels.cpu.simd.native import F32, I64, PointerValue, ceil_div, routine
from warmfleet.kernels.cpu.simd.vectors import (
    FLOATS,
    SHORTS,
    WORDS,
    emit_fma,
    emit_load,
    keep,
    largest,
    magnitude,
    maximum,
    spread,
    total,
)

ROUNDED = torch.int16
HEAD = 4  # The elements of a group that its scale and its sum take
MAX_ROUNDED_GROUP = 256  # The sum of a longer one's products could overflow 32 bits.
_LIMIT, _LEAST_PEAK = 32_767.0, 1e-30
_SHIFTER = 1.5 * 2**23  # Adding this leaves the nearest integer in the low bits.


def rounded_width(width: int, group_size: int) -> int:
    return math.ceil(width / group_size) * (HEAD + group_size)


def rounded_group(code: Any, row: PointerValue, index: Any, group_size: Any) -> PointerValue:
    return row.plus(code, code.mul(index, code.add(group_size, I64(HEAD))))


@cache
def rounding_routine(operand: torch.dtype, line_depths: int) -> int:
    """The address of a routine of (source, target, width, group_size), which rounds one row."""
    return routine(partial(_emit_rounding, operand, line_depths), 4)


def _emit_rounding(operand: torch.dtype, line_depths: int, code: Any, *arguments: Any) -> None:
    def values(run: Any) -> Any:
        depth = code.add(start, code.mul(run, I64(RUN)))
        loaded = emit_load(code, PointerValue(source, POINTEES[operand]).plus(code, depth))
        return keep(code, loaded, code.sub(width, depth), F32(0))

    source, target, width, group_size = arguments
    order = sorted(range(RUN), key=lambda depth: (depth // line_depths, depth % (line_depths // 2)))
    with each_group(code, width, group_size) as (index, start, size):
        group = rounded_group(code, PointerValue(target, types.int16), index, group_size)
        num_runs = ceil_div(code, size, I64(RUN))
        peaks = cgutils.alloca_once_value(code, FLOATS(_LEAST_PEAK))
        with repeat(code, num_runs) as run:
            code.store(maximum(code, code.load(peaks), magnitude(code, values(run))), peaks)
        peak, sums = largest(code, code.load(peaks)), cgutils.alloca_once_value(code, FLOATS(None))
        factor, scale = spread(code, code.fdiv(F32(_LIMIT), peak)), code.fdiv(peak, F32(_LIMIT))
        with repeat(code, num_runs) as run:
            shifted = emit_fma(code, values(run), factor, FLOATS(_SHIFTER))
            code.store(code.fadd(code.load(sums), code.fsub(shifted, FLOATS(_SHIFTER))), sums)
            integers = emit_lanes(code, code.trunc(code.bitcast(shifted, WORDS), SHORTS), order)
            place = group.plus(code, code.add(I64(HEAD), code.mul(run, I64(RUN))))
            code.store(integers, place.to(code, SHORTS), align=2)
        code.store(scale, group.to(code, F32))
        code.store(
            code.fmul(total(code, code.load(sums)), scale),
            group.plus_bytes(code, I64(4)).to(code, F32),
        )
