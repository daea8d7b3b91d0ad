"""The one inner loop: a few rows times 32 columns, summed in registers.

Weights, keys and values all pass through it as the right-hand matrix, stored so that one load
gives 16 columns. With a bfloat16 dot instruction each column holds a pair of depths side by side,
and the rows are bfloat16. Otherwise the rows are float32, and the columns are widened on loading.
"""

from typing import Any, NamedTuple

from llvmlite import ir
from numba.core import cgutils, types

from warmfleet.kernels.cpu.native import F32, HAS_AVX512, I8, I32, I64, Address, call, instruction
from warmfleet.kernels.cpu.vectors import (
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
_MAX_SUMS = 16 if HAS_AVX512 else 6  # Vectors that fit in registers beside the operands


class Rows(NamedTuple):
    start: Any  # A pointer
    pitch: Any  # Elements from one row to the next


class Walk(NamedTuple):
    """A path through a matrix that lies in one or more segments. Distances are in bytes."""

    segments: Any  # Points at the segments' addresses
    offset: Any  # From a segment's address to its first 16 columns
    gap: Any  # From those to the other 16
    stride: Any  # From one step to the next


@instruction(types.none)
def multiply(
    code: Any,
    output: Any,  # Rows of float32
    adding: Any,  # Whether to add to `output` or to overwrite it
    left: Any,  # Rows
    num_rows: Any,  # 1 to TILE_ROWS
    right: Any,  # A Walk
    element: Any,  # A pointer of the right-hand matrix's type
    ahead: Any,  # A Walk that is only prefetched, so that memory is busy while we compute
    extent: Any,  # (segments, steps in each); a step takes 4 bytes of each left row
) -> None:
    done = code.append_basic_block("multiplied")
    switch = code.switch(num_rows, done)
    for count in range(1, TILE_ROWS + 1):
        case = code.append_basic_block(f"rows{count}")
        switch.add_case(I64(count), case)
        code.position_at_end(case)
        for halves in [(0, 1)] if 2 * count <= _MAX_SUMS else [(0,), (1,)]:
            sums = {
                (row, half): cgutils.alloca_once_value(code, FLOATS(None))
                for row in range(count)
                for half in halves
            }
            _emit_loops(code, sums, Rows(*left), Walk(*right), element, Walk(*ahead), extent)
            _emit_output(code, sums, Rows(*output), adding)
        code.branch(done)
    code.position_at_end(done)


def _emit_loops(
    code: Any,
    sums: dict[tuple[int, int], Any],
    left: Rows,
    right: Walk,
    element: Address,
    ahead: Walk,
    extent: tuple[Any, Any],
) -> None:
    num_segments, num_steps = extent
    paired = left.start.element == types.uint16
    rows, halves = (sorted(set(axis)) for axis in zip(*sums, strict=True))
    with cgutils.for_range(code, num_segments) as segment:
        start, upcoming = (_segment(code, walk, segment.index) for walk in (right, ahead))
        with cgutils.for_range(code, num_steps) as step:
            columns = {}
            for half in halves:
                _prefetch(code, _place(code, ahead, upcoming, step.index, half))
                source = Address(_place(code, right, start, step.index, half), element.element)
                columns[half] = (
                    code.load(source.to(code, WORDS), align=2)
                    if paired
                    else emit_load(code, source)
                )
            depth = code.add(code.mul(segment.index, num_steps), step.index)
            top = left.start.plus_bytes(code, code.mul(depth, I64(4)))
            for row in rows:
                source = top.plus(code, code.mul(left.pitch, I64(row)))
                factor = spread(code, code.load(source.to(code, I32 if paired else F32)))
                for half in halves:
                    slot = sums[row, half]
                    product = _emit_dot if paired else emit_fma
                    code.store(product(code, columns[half], factor, code.load(slot)), slot)


def _emit_output(code: Any, sums: dict[tuple[int, int], Any], output: Rows, adding: Any) -> None:
    targets = {
        slot: output.start.plus(code, code.add(code.mul(output.pitch, I64(row)), I64(half * LANES)))
        for (row, half), slot in sums.items()
    }
    with code.if_then(adding):
        for slot, target in targets.items():
            code.store(code.fadd(code.load(slot), emit_load(code, target)), slot)
    for slot, target in targets.items():
        code.store(code.load(slot), target.to(code, FLOATS), align=4)


def _segment(code: Any, walk: Walk, index: Any) -> Any:
    return code.add(code.load(walk.segments.plus(code, index).to(code, I64)), walk.offset)


def _place(code: Any, walk: Walk, start: Any, step: Any, half: int) -> Any:
    return code.add(start, code.add(code.mul(step, walk.stride), code.mul(walk.gap, I64(half))))


def _prefetch(code: Any, address: Any) -> None:
    for_reading, second_level, data = I32(0), I32(2), I32(1)
    target = code.inttoptr(address, I8.as_pointer())
    call(code, "llvm.prefetch.p0", ir.VoidType(), target, for_reading, second_level, data)


def _emit_dot(code: Any, a: Any, b: Any, sums: Any) -> Any:
    pairs = (code.bitcast(words, ir.VectorType(BRAIN_FLOAT, 2 * LANES)) for words in (a, b))
    return call(code, "llvm.x86.avx512bf16.dpbf16ps.512", FLOATS, sums, *pairs)
