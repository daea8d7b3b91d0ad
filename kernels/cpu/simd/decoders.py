"""The two routines that read a coded panel: one multiplies by it, and one restores it.

They are written once for all formats, and compiled for one when a model first needs it. The rest of
the back end calls them by address, so it is the same machine code whatever the weights are.
"""

from functools import cache, partial
from itertools import product
from typing import Any

import torch
from llvmlite import ir
from numba.core import cgutils, types

from warmfleet.kernels.cpu.simd.codes import POINTEES, RUN, PanelFormat, PanelReader
from warmfleet.kernels.cpu.simd.native import HAS_AVX512, I32, I64, PointerValue, prefetch, routine
from warmfleet.kernels.cpu.simd.tile import TILE_COLUMNS, Rows, each_count, repeat, row_start
from warmfleet.kernels.cpu.simd.vectors import (
    FLOATS,
    LANES,
    emit_bfloat16,
    emit_fma,
    emit_load,
    emit_read,
    emit_total,
    spread,
)

MAX_CODED_ROWS = 8 if HAS_AVX512 else 4  # For more it is cheaper to restore the panel once.
_MAX_SUMS = 16 if HAS_AVX512 else 4  # Vectors. More would leave no registers to decode in.
_LEAD_BYTES = 2048  # How far a product prefetches ahead of itself

Cell = tuple[int, int]  # A row, and a half of the columns


@cache
def product_routine(form: PanelFormat, operand: torch.dtype) -> int:
    """The address of a routine of (panel, group_size, width, sums, left, offsets, num_rows).

    It multiplies a whole panel by up to MAX_CODED_ROWS rows, which start at the int64 `offsets`
    from `left`, and writes 32 sums for each. `width` is a multiple of RUN.
    """
    return routine(partial(_emit_product, form, operand), 7)


@cache
def restoring_routine(form: PanelFormat, operand: torch.dtype) -> int:
    """The address of a routine of (panel, group_size, first_run, num_runs, target).

    It writes some depths as a plain panel of `operand`, which is paired if that is bfloat16.
    """
    return routine(partial(_emit_restoring, form, operand), 5)


def _emit_product(form: PanelFormat, operand: torch.dtype, code: Any, *arguments: Any) -> None:
    address, group_size, width, sums, left, offsets, num_rows = arguments
    panel = PanelReader(code, form, address, group_size)
    source = Rows(PointerValue(left, POINTEES[operand]), PointerValue(offsets, types.int64))
    num_groups = code.udiv(code.add(width, code.sub(group_size, I64(1))), group_size)
    for count in each_count(code, num_rows, MAX_CODED_ROWS):
        rows = [row_start(code, source, row) for row in range(count)]
        totals = {
            cell: PointerValue(sums, types.float32).plus(code, I64(i * LANES)).to(code, FLOATS)
            for i, cell in enumerate(product(range(count), (0, 1)))
        }
        for total in totals.values():
            code.store(FLOATS(None), total)
        with repeat(code, num_groups) as index:
            start = code.mul(index, group_size)
            rest = code.sub(width, start)
            size = code.select(code.icmp_signed("<", rest, group_size), rest, group_size)
            own = [row.plus(code, start) for row in rows]
            _emit_group(code, panel, panel.group(index), size, own, totals)
        for (_, half), total in totals.items():
            code.store(code.fmul(code.load(total), panel.row_scales(half)), total)


def _emit_group(
    code: Any,
    panel: PanelReader,
    group: PointerValue,
    size: Any,
    rows: list[PointerValue],
    totals: dict[Cell, Any],
) -> None:
    """Add scale * (sum(x * code) - zero * sum(x)), so that the inner loop sees only codes."""
    row_sums = [_emit_sum(code, row, size) for row in rows if panel.form.is_integer]
    for halves in [(0, 1)] if 2 * len(rows) <= _MAX_SUMS else [(0,), (1,)]:
        products = _emit_products(code, panel, group, size, rows, halves)
        for (row, half), parts in products.items():
            value = FLOATS(-0.0)
            if row_sums:
                value = code.fmul(code.fneg(panel.zeros(group, half)), row_sums[row])
            for part, factor in parts:
                value = emit_fma(code, part, FLOATS(factor), value)
            total = totals[row, half]
            code.store(emit_fma(code, value, panel.scales(group, half), code.load(total)), total)


def _emit_sum(code: Any, row: PointerValue, size: Any) -> Any:
    sums = cgutils.alloca_once_value(code, FLOATS(-0.0))
    with repeat(code, code.udiv(size, I64(RUN))) as run:
        values = emit_load(code, row.plus(code, code.mul(run, I64(RUN))))
        code.store(code.fadd(code.load(sums), values), sums)
    return spread(code, emit_total(code, code.load(sums)))


def _emit_products(
    code: Any,
    panel: PanelReader,
    group: PointerValue,
    size: Any,
    rows: list[PointerValue],
    halves: tuple[int, ...],
) -> dict[Cell, list[tuple[Any, float]]]:
    """Each cell's sum(x * code), in parts that have a factor each."""
    # Two depths go to sums of their own if there is room, so that neither waits for the other.
    period = 2 if 2 * len(rows) * len(halves) <= _MAX_SUMS else 1
    cells, factors = list(product(range(len(rows)), halves)), {}
    sums = {
        key: cgutils.alloca_once_value(code, FLOATS(None)) for key in product(cells, range(period))
    }
    with repeat(code, code.udiv(size, I64(panel.form.line_depths))) as index:
        start = code.mul(index, I64(panel.form.line_depths))
        line = panel.line(group, start)
        if 0 in halves:
            prefetch(code, line.plus(code, I64(_LEAD_BYTES)))
        for depth, half in product(range(panel.form.line_depths), halves):
            codes, factors[half, depth % period] = panel.codes(line, half, depth, period)
            for row, source in enumerate(rows):
                x = spread(code, emit_read(code, source.plus(code, code.add(start, I64(depth)))))
                slot = sums[(row, half), depth % period]
                code.store(emit_fma(code, codes, x, code.load(slot)), slot)
    return {
        cell: [(code.load(sums[cell, turn]), factors[cell[1], turn]) for turn in range(period)]
        for cell in cells
    }


def _emit_restoring(form: PanelFormat, operand: torch.dtype, code: Any, *arguments: Any) -> None:
    address, group_size, first_run, num_runs, target = arguments
    panel, plain = (
        PanelReader(code, form, address, group_size),
        PointerValue(target, POINTEES[operand]),
    )
    with repeat(code, num_runs) as run:
        start = code.mul(code.add(first_run, run), I64(RUN))
        group, within = panel.group(code.udiv(start, group_size)), code.urem(start, group_size)
        for half in 0, 1:
            scales = code.fmul(panel.scales(group, half), panel.row_scales(half))
            offsets = code.fmul(code.fneg(panel.zeros(group, half)), scales)
            with repeat(code, I64(RUN // form.line_depths)) as index:
                top = code.mul(index, I64(form.line_depths))
                line, weights = panel.line(group, code.add(within, top)), []
                for depth in range(form.line_depths):
                    codes, factor = panel.codes(line, half, depth, period=2)
                    weights.append(
                        emit_fma(code, codes, code.fmul(scales, FLOATS(factor)), offsets)
                    )
                done = code.mul(code.add(code.mul(run, I64(RUN)), top), I64(TILE_COLUMNS))
                _emit_plain(code, plain.plus(code, done), half, weights)


def _emit_plain(code: Any, target: PointerValue, half: int, depths: list[Any]) -> None:
    """Store a half's weights at some depths in a row."""
    vectors = depths
    if target.element == types.uint16:
        shorts = [emit_bfloat16(code, weights) for weights in depths]
        order = ir.VectorType(I32, 2 * LANES)([i // 2 + i % 2 * LANES for i in range(2 * LANES)])
        vectors = [code.shuffle_vector(*shorts[i : i + 2], order) for i in range(0, len(shorts), 2)]
    for step, vector in enumerate(vectors):
        place = target.plus_bytes(code, I64((2 * step + half) * 4 * LANES))
        code.store(vector, place.to(code, vector.type))
