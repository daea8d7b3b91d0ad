"""The one inner loop: a few rows times 32 columns, summed in registers.

Weights, keys and values all pass through it as the right-hand matrix, stored so that one load
gives 16 columns. In a paired matrix, each column's 32-bit word holds two depths of bfloat16, which
is what the bfloat16 dot instruction takes. Rows of float32 multiply columns that are widened as
they are read.
"""

from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Any, NamedTuple

from llvmlite import ir
from numba.core import cgutils, types

from warmfleet.kernels.cpu.simd.loops import each_count, repeat
from warmfleet.kernels.cpu.simd.native import (
    F32,
    HAS_AVX512,
    HAS_BFLOAT16_DOT,
    I32,
    I64,
    PointerValue,
    call,
    instruction,
    prefetch,
)
from warmfleet.kernels.cpu.simd.squeeze import GROUP_WORDS, NUM_BASES, emit_decode, emit_vectors
from warmfleet.kernels.cpu.simd.vectors import (
    BRAIN_FLOAT,
    FLOATS,
    LANES,
    WORDS,
    emit_fma,
    emit_load,
    spread,
)

TILE_ROWS = 8 if HAS_AVX512 else 6
TILE_COLUMNS = 2 * LANES
# The rows whose 32 sums fit in registers. More take two passes, of 16 columns each.
_MAX_ROWS, _MAX_DECODING_ROWS = (8, 8) if HAS_AVX512 else (3, 2)


class Rows(NamedTuple):
    start: Any  # A pointer
    pitch: Any  # Elements from one row to the next, or a pointer to each row's int64 offset


class Walk(NamedTuple):
    """A path down 32 columns of a matrix. Distances are in bytes."""

    start: Any  # A pointer to the first 16 columns
    gap: Any  # From those to the other 16
    stride: Any  # From one step to the next


@instruction(types.none)
def multiply(
    code: Any,
    output: Any,  # Rows of float32
    adding: Any,  # Whether the sums go on from `output`, or from 0
    left: Any,  # Rows
    num_rows: Any,  # 1 to TILE_ROWS
    right: Any,  # A Walk, or a pointer to a squeezed panel
    ahead: Any,  # A Walk that is only prefetched, so that memory is busy while we compute
    num_steps: Any,  # At least 1. A step takes one depth, or a pair.
) -> None:
    """`right` is paired if it points at int32, or if `left` is bfloat16.

    A product that is cut into several calls, each adding to the last, gives the same bits as one.
    """
    squeezed = isinstance(right, PointerValue)
    if squeezed and right.element != types.int32:
        return  # Only pairs are ever squeezed.
    for count in each_count(code, num_rows, TILE_ROWS):
        starts = [row_start(code, Rows(*left), row) for row in range(count)]
        one_pass = count <= (_MAX_DECODING_ROWS if squeezed else _MAX_ROWS)
        for halves in [(0, 1)] if one_pass else [(0,), (1,)]:
            places = {
                (row, half): row_start(code, Rows(*output), row).plus(code, I64(half * LANES))
                for row in range(count)
                for half in halves
            }
            sums = {cell: cgutils.alloca_once_value(code, FLOATS(None)) for cell in places}
            with code.if_then(adding):
                for cell, place in places.items():
                    code.store(emit_load(code, place), sums[cell])
            if squeezed:
                _emit_squeezed_loop(code, sums, starts, right, Walk(*ahead), num_steps)
            else:
                _emit_loop(code, sums, starts, Walk(*right), Walk(*ahead), num_steps)
            for cell, place in places.items():
                code.store(code.load(sums[cell]), place.to(code, FLOATS), align=4)


def row_start(code: Any, rows: Rows, row: int) -> PointerValue:
    if isinstance(rows.pitch, PointerValue):
        return rows.start.plus(code, code.load(rows.pitch.plus(code, I64(row)).to(code, I64)))
    return rows.start.plus(code, code.mul(rows.pitch, I64(row)))


def _emit_loop(
    code: Any,
    sums: dict[tuple[int, int], Any],
    left: list[PointerValue],
    right: Walk,
    ahead: Walk,
    steps: Any,
) -> None:
    def columns(half: int) -> Any:
        source = _place(code, right, step, half)
        return code.load(source.to(code, WORDS), align=2) if paired else emit_load(code, source)

    paired = left[0].element == types.uint16 or right.start.element == types.int32
    with repeat(code, steps) as step:
        for half in sorted({half for _, half in sums}) if _prefetches(sums) else ():
            prefetch(code, _place(code, ahead, step, half))
        _emit_step(code, sums, left, step, columns, paired)


def _emit_squeezed_loop(
    code: Any,
    sums: dict[tuple[int, int], Any],
    left: list[PointerValue],
    panel: PointerValue,
    ahead: Walk,
    steps: Any,
) -> None:
    def columns(within: int, half: int) -> Any:
        return emit_decode(code, codes, bases)[2 * within + half]

    bases, num_groups = emit_vectors(code, panel, 2), code.lshr(steps, I64(1))
    if len(halves := {half for _, half in sums}) == 1:  # Two passes share the prefetching.
        gap, stride = code.lshr(ahead.gap, I64(1)), code.lshr(ahead.stride, I64(1))
        done = code.mul(code.mul(num_groups, stride), I64(halves.pop()))
        ahead = Walk(ahead.start.plus_bytes(code, done), gap, stride)
    with repeat(code, num_groups) as group:
        for third in range(3):
            prefetch(code, _place(code, ahead, group, third))
        codes = panel.plus(code, code.add(I64(NUM_BASES), code.mul(group, I64(GROUP_WORDS))))
        for within in range(2):
            step = code.add(code.mul(group, I64(2)), I64(within))
            _emit_step(code, sums, left, step, partial(columns, within), paired=True)


def _emit_step(
    code: Any,
    sums: dict[tuple[int, int], Any],
    left: list[PointerValue],
    step: Any,
    columns: Callable[[int], Any],  # Emits the load of a half's columns
    paired: bool,
) -> None:
    def accumulate(emit: Any, kind: Any, index: Any, vectors: dict[int, Any]) -> None:
        for (row, half), slot in sums.items():
            if half in vectors:
                source = left[row].plus_bytes(code, code.mul(index, I64(4)))
                factor = spread(code, code.load(source.to(code, kind)))
                code.store(emit(code, vectors[half], factor, code.load(slot)), slot)

    halves = sorted({half for _, half in sums})
    if left[0].element == types.uint16:
        accumulate(_emit_dot, I32, step, {half: columns(half) for half in halves})
    elif not paired:
        accumulate(emit_fma, F32, step, {half: columns(half) for half in halves})
    else:
        for half, depth in product(halves, (1, 0)):
            # Both depths share one load, unless the sums leave no register to keep it in.
            if not HAS_AVX512 and (depth or len(sums) == 2 * _MAX_ROWS):
                _forget_loads(code)
            index = code.add(code.mul(step, I64(2)), I64(depth))
            accumulate(emit_fma, F32, index, {half: _widen(code, columns(half), depth)})


def _forget_loads(code: Any) -> None:
    """Keep LLVM from reusing or hoisting a load, for which it would spill a sum."""
    code.asm(ir.FunctionType(ir.VoidType(), []), "", "~{memory}", [], side_effect=True)


def _widen(code: Any, pairs: Any, depth: int) -> Any:
    """One bfloat16 of each pair, as float32."""
    bits = code.and_(pairs, WORDS(0xFFFF0000)) if depth else code.shl(pairs, WORDS(16))
    return code.bitcast(bits, FLOATS)


def _prefetches(sums: dict[tuple[int, int], Any]) -> bool:
    """With one or two rows the loads run far enough ahead, and the hardware does better alone."""
    return max(row for row, _ in sums) >= 2


def _place(code: Any, walk: Walk, step: Any, half: int) -> PointerValue:
    distance = code.add(code.mul(step, walk.stride), code.mul(walk.gap, I64(half)))
    return PointerValue(code.add(walk.start.value, distance), walk.start.element)


def _emit_dot(code: Any, a: Any, b: Any, sums: Any) -> Any:
    """Add to each lane's sum the products of its two pairs of bfloat16."""
    if not HAS_BFLOAT16_DOT:  # As the instruction does it, but for flushing denormals to zero
        for depth in (1, 0):
            sums = emit_fma(code, _widen(code, a, depth), _widen(code, b, depth), sums)
        return sums
    pairs = (code.bitcast(words, ir.VectorType(BRAIN_FLOAT, 2 * LANES)) for words in (a, b))
    return call(code, "llvm.x86.avx512bf16.dpbf16ps.512", FLOATS, sums, *pairs)
