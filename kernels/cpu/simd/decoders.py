"""The two routines that read a coded panel: one multiplies by it, and one restores it.

They are written once for all formats, and compiled for one when a model first needs it. The rest of
the back end calls them by address, so it is the same machine code whatever the weights are.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial, reduce
from itertools import product
from typing import Any

import torch
from llvmlite import ir
from numba.core import cgutils, types

from warmfleet.kernels.cpu.simd.codes import POINTEES, RUN, PanelFormat, PanelReader
from warmfleet.kernels.cpu.simd.integers import PAIRS, emit_pair_dot
from warmfleet.kernels.cpu.simd.loops import each_count, each_group, repeat
from warmfleet.kernels.cpu.simd.native import (
    F32,
    HAS_AVX512,
    I32,
    I64,
    PointerValue,
    routine,
)
from warmfleet.kernels.cpu.simd.rounding import HEAD, ROUNDED, rounded_group
from warmfleet.kernels.cpu.simd.tile import TILE_COLUMNS, Rows, row_start
from warmfleet.kernels.cpu.simd.vectors import (
    FLOATS,
    HALVES,
    LANES,
    WORDS,
    emit_bfloat16,
    emit_fma,
    read,
    spread,
)

CODED_TILE_ROWS = 8 if HAS_AVX512 else 4
_MAX_SUMS = 16 if HAS_AVX512 else 4  # Vectors. More would leave no registers to decode in.

Cell = tuple[int, int]  # A row, and a half of the columns


@cache
def product_routine(form: PanelFormat, operand: torch.dtype) -> int:
    """The address of a routine of (panel, group_size, width, sums, left, offsets, num_rows).

    It multiplies a whole panel by up to CODED_TILE_ROWS rows, which start at the int64 `offsets`
    from `left`, and writes 32 sums for each. `width` is a multiple of RUN.
    """
    return routine(partial(_emit_product, form, operand), 7)


@cache
def restoring_routine(form: PanelFormat, operand: torch.dtype) -> int:
    """The address of a routine of (panel, group_size, first_run, num_runs, target).

    It writes some depths as a plain panel of `operand`, which is paired if that is bfloat16.
    """
    return routine(partial(_emit_restoring, form, operand), 5)


class _FloatProduct:
    """The arithmetic for rows of floats. A step takes one depth.

    A group is first written out as float16, which Zen 3 widens faster from cache than from a
    register.
    """

    no_sum, max_chains = FLOATS(None), 2

    def __init__(self, code: Any, panel: PanelReader, group_size: Any) -> None:
        self._code, self._panel, self._group_size = code, panel, group_size
        self._halves = code.alloca(HALVES, code.mul(group_size, I64(2)))
        self.num_steps = panel.form.line_depths

    def start(self, index: Any, size: Any, rows: list[PointerValue]) -> None:
        code, panel = self._code, self._panel
        self._group, self._size = panel.group(index), size
        self._rows = [row.plus(code, code.mul(index, self._group_size)) for row in rows]
        self._zeros = [panel.zeros(self._group, half) for half in (0, 1)]
        with _each_line(code, panel, size) as depth:
            panel.prefetch(self._group, code.lshr(depth, I64(1)))
            for half, step in product((0, 1), range(self.num_steps)):
                halves = panel.halves(panel.line(self._group, depth, half), step)
                code.store(halves, self._place(depth, half, step))

    def prefetch(self, depth: Any, half: int) -> None:
        """This loop takes over half way, so that memory is busy during both."""
        code = self._code
        if half == 0:
            self._panel.prefetch(self._group, code.lshr(code.add(self._size, depth), I64(1)))

    def columns(self, depth: Any, half: int, step: int) -> Any:
        halves = self._code.load(self._place(depth, half, step))
        return self._panel.widened(halves, self._zeros[half])

    def accumulate(self, sums: Any, columns: Any, row: int, depth: Any, step: int) -> Any:
        code = self._code
        x = read(code, self._rows[row].plus(code, code.add(depth, I64(step))))
        return emit_fma(code, columns, spread(code, x), sums)

    def finish(self, sums: Any, row: int, half: int) -> Any:
        return self._code.fmul(sums, FLOATS(self._panel.form.half_factor))

    def _place(self, depth: Any, half: int, step: int) -> Any:
        code = self._code
        return code.gep(self._halves, [code.add(code.mul(depth, I64(2)), I64(2 * step + half))])


class _RoundedProduct:
    """The arithmetic for rounded rows. A step takes two depths.

    The zeros are subtracted at a group's end, times the sum of its activations.
    """

    no_sum, max_chains = WORDS(None), 1

    def __init__(self, code: Any, panel: PanelReader, group_size: Any) -> None:
        self._code, self._panel, self._group_size = code, panel, group_size
        self.num_steps = panel.form.line_depths // 2

    def start(self, index: Any, size: Any, rows: list[PointerValue]) -> None:
        self._group = self._panel.group(index)
        self._rows = [rounded_group(self._code, row, index, self._group_size) for row in rows]

    def prefetch(self, depth: Any, half: int) -> None:
        self._panel.prefetch(self._group, self._code.add(depth, I64(half * self.num_steps)))

    def columns(self, depth: Any, half: int, step: int) -> Any:
        return self._panel.pairs(self._panel.line(self._group, depth, half), step)

    def accumulate(self, sums: Any, columns: Any, row: int, depth: Any, step: int) -> Any:
        code = self._code
        source = self._rows[row].plus(code, code.add(depth, I64(HEAD + 2 * step)))
        pair = code.bitcast(spread(code, code.load(source.to(code, I32))), PAIRS)
        return emit_pair_dot(code, columns, pair, sums)

    def finish(self, sums: Any, row: int, half: int) -> Any:
        code, (zeros, factor) = self._code, self._panel.pair_zeros(self._group, half)
        head = (self._rows[row].plus_bytes(code, I64(i)).to(code, F32) for i in (0, 4))
        scale, row_sum = (spread(code, code.load(it)) for it in head)
        excess = code.fmul(code.fmul(zeros, FLOATS(-factor)), row_sum)
        return emit_fma(code, code.sitofp(sums, FLOATS), code.fmul(scale, FLOATS(factor)), excess)


def _emit_product(form: PanelFormat, operand: torch.dtype, code: Any, *arguments: Any) -> None:
    """Sum each group's products in registers, and scale them once, at its end."""
    address, group_size, width, output, left, offsets, num_rows = arguments
    panel = PanelReader(code, form, address, group_size)
    arithmetic = (_RoundedProduct if operand == ROUNDED else _FloatProduct)(code, panel, group_size)
    element = types.int16 if operand == ROUNDED else POINTEES[operand]
    source = Rows(PointerValue(left, element), PointerValue(offsets, types.int64))
    for count in each_count(code, num_rows, CODED_TILE_ROWS):
        rows = [row_start(code, source, row) for row in range(count)]
        totals = {
            cell: PointerValue(output, types.float32).plus(code, I64(i * LANES)).to(code, FLOATS)
            for i, cell in enumerate(product(range(count), (0, 1)))
        }
        for total in totals.values():
            code.store(FLOATS(None), total)
        with each_group(code, width, group_size) as (index, _, size):
            group = panel.group(index)
            arithmetic.start(index, size, rows)
            for halves in [(0, 1)] if 2 * count <= _MAX_SUMS else [(0,), (1,)]:
                sums = _emit_sums(code, panel, arithmetic, size, count, halves)
                scales = {half: panel.scales(group, half) for half in halves}
                for (row, half), unscaled in sums.items():
                    value, total = arithmetic.finish(unscaled, row, half), totals[row, half]
                    code.store(emit_fma(code, value, scales[half], code.load(total)), total)
        for (_, half), total in totals.items():
            code.store(code.fmul(code.load(total), panel.row_scales(half)), total)


def _emit_sums(
    code: Any,
    panel: PanelReader,
    arithmetic: _FloatProduct | _RoundedProduct,
    size: Any,
    num_rows: int,
    halves: tuple[int, ...],
) -> dict[Cell, Any]:
    """The inner loop, down one group. Returns each cell's sums."""
    cells = list(product(range(num_rows), halves))
    # If there is room, steps take turns at several sums, so that one need not wait for the last.
    chains = range(min(arithmetic.max_chains, _MAX_SUMS // len(cells)))
    slots = {
        cell: [cgutils.alloca_once_value(code, arithmetic.no_sum) for _ in chains] for cell in cells
    }
    with _each_line(code, panel, size) as depth:
        for half in halves:
            arithmetic.prefetch(depth, half)
        for step in range(arithmetic.num_steps):
            columns = {half: arithmetic.columns(depth, half, step) for half in halves}
            for row, half in cells:
                slot = slots[row, half][step % len(chains)]
                sums = arithmetic.accumulate(code.load(slot), columns[half], row, depth, step)
                code.store(sums, slot)
    return {cell: reduce(code.fadd, map(code.load, own)) for cell, own in slots.items()}


@contextmanager
def _each_line(code: Any, panel: PanelReader, num_depths: Any) -> Iterator[Any]:
    """Emit a loop that gives each line's first depth."""
    with repeat(code, code.udiv(num_depths, I64(panel.form.line_depths))) as index:
        yield code.mul(index, I64(panel.form.line_depths))


def _emit_restoring(form: PanelFormat, operand: torch.dtype, code: Any, *arguments: Any) -> None:
    address, group_size, first_run, num_runs, target = arguments
    panel = PanelReader(code, form, address, group_size)
    plain = PointerValue(target, POINTEES[operand])
    factors = [code.fmul(panel.row_scales(half), FLOATS(form.half_factor)) for half in (0, 1)]
    with repeat(code, num_runs) as run:
        start = code.mul(code.add(first_run, run), I64(RUN))
        group, within = panel.group(code.udiv(start, group_size)), code.urem(start, group_size)
        scales = [code.fmul(panel.scales(group, half), factors[half]) for half in (0, 1)]
        zeros = [panel.zeros(group, half) for half in (0, 1)]
        with _each_line(code, panel, I64(RUN)) as depth:
            done = code.mul(code.add(code.mul(run, I64(RUN)), depth), I64(TILE_COLUMNS))
            for half in 0, 1:
                line = panel.line(group, code.add(within, depth), half)
                codes = (panel.halves(line, step) for step in range(form.line_depths))
                weights = [code.fmul(panel.widened(it, zeros[half]), scales[half]) for it in codes]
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
