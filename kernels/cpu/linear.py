"""Products with weights. One task multiplies a band of rows by one panel of 32 columns.

A panel is one run of memory, in the order in which the inner loop reads it. While it is in use
the next one is prefetched, so the same code serves one row and thousands.
"""

from warmfleet.kernels.cpu.simd.native import (
    FLOAT32,
    INT32,
    INT64,
    Pointer,
    Record,
    at,
    ceil_div,
    clear,
    compiled,
    itemsize,
    local,
)
from warmfleet.kernels.cpu.simd.squeeze import add_strays, restore
from warmfleet.kernels.cpu.simd.tile import TILE_COLUMNS, TILE_ROWS, Rows, Walk, multiply
from warmfleet.kernels.cpu.simd.vectors import LANES, LOG2_E, exp2, load, minimum, store
from warmfleet.kernels.cpu.stage import Op, Precision

BAND_ROWS = 32 * TILE_ROWS  # A band's inputs stay in the second-level cache.
MAX_SQUEEZED_ROWS = 6 * TILE_ROWS  # For more, it is cheaper to restore the panel once.
LEAD_BYTES = 8192  # How far a lone tile prefetches ahead of itself


@compiled
def panel_address(stage: Record, task: int) -> int:
    return stage.weights + task % stage.num_panels * stage.panel_bytes


@compiled
def project(stage: Record, num_rows: int, task: int, upcoming: int, precision: Precision) -> None:
    """`upcoming` is the address of the panel that this thread is likely to need next."""
    band, panel = divmod(task, stage.num_panels)
    height = ceil_div(num_rows, ceil_div(num_rows, BAND_ROWS) * TILE_ROWS) * TILE_ROWS
    top, bottom = band * height, min((band + 1) * height, num_rows)
    pair, address = 4 // itemsize(precision.operand), panel_address(stage, task)
    num_steps, half_bytes = stage.width // pair, LANES * pair * itemsize(precision.stored)
    gate_up = local(TILE_ROWS * TILE_COLUMNS, FLOAT32)
    restored = local(stage.squeezed * stage.width * TILE_COLUMNS, precision.stored)
    weights = Walk(at(address, precision.stored), half_bytes, 2 * half_bytes)
    squeezed = stage.squeezed != 0 and height <= MAX_SQUEEZED_ROWS
    if stage.squeezed and not squeezed:
        restore(restored, at(address, INT32), stage.width)
        weights = Walk(restored, half_bytes, 2 * half_bytes)
    if height == TILE_ROWS:
        upcoming = address + LEAD_BYTES
    num_turns, touches = (num_steps // 2, 3) if squeezed else (num_steps, 2)
    pace = ceil_div(stage.panel_bytes, height // TILE_ROWS * num_turns)
    for row in range(top, bottom, TILE_ROWS):
        count, adding = min(TILE_ROWS, bottom - row), stage.op == Op.PROJECT_ADD
        source = at(stage.source, precision.operand) + row * stage.source_pitch
        left, output = Rows(source, stage.source_pitch), Rows(gate_up, TILE_COLUMNS)
        if stage.op != Op.PROJECT_GATE:
            corner = row * stage.target_pitch + panel * TILE_COLUMNS
            output = Rows(at(stage.target, FLOAT32) + corner, stage.target_pitch)
        ahead = Walk(at(upcoming, FLOAT32), pace // touches, pace)
        upcoming += pace * num_turns
        if squeezed:
            multiply(output, adding, left, count, at(address, INT32), ahead, num_steps)
            add_strays(output, left, count, at(address, INT32), stage.width)
        else:
            multiply(output, adding, left, count, weights, ahead, num_steps)
        if stage.bias:
            _add_bias(output, count, at(stage.bias, FLOAT32) + panel * TILE_COLUMNS)
        if stage.op == Op.PROJECT_GATE:
            gated = at(stage.target, precision.operand) + row * stage.target_pitch + panel * LANES
            _gate(Rows(gated, stage.target_pitch), gate_up, count, precision)


@compiled
def _add_bias(output: Rows, num_rows: int, bias: Pointer) -> None:
    for row in range(num_rows):
        for column in range(0, TILE_COLUMNS, LANES):
            place = output.start + row * output.pitch + column
            store(place, load(place) + load(bias + column))


@compiled
def _gate(output: Rows, gate_up: Pointer, num_rows: int, precision: Precision) -> None:
    """A gated panel holds 16 columns of the gate, then the same 16 of the other projection."""
    for row in range(num_rows):
        gate, up = load(gate_up + row * TILE_COLUMNS), load(gate_up + row * TILE_COLUMNS + LANES)
        decay = exp2(minimum(gate * -LOG2_E, 80.0), precision.operand)
        store(output.start + row * output.pitch, gate * up / (decay + 1.0))


@compiled
def embed(stage: Record, step: Record, row: int, precision: Precision) -> None:
    """Read a token's column out of a packed table, which the output head may share."""
    panel, column = divmod(at(step.tokens, INT64)[row], TILE_COLUMNS)
    pair = 4 // itemsize(precision.operand)
    source = at(panel_address(stage, panel), precision.stored)
    restored = local(stage.squeezed * stage.width * TILE_COLUMNS, precision.stored)
    if stage.squeezed:
        restore(restored, at(panel_address(stage, panel), INT32), stage.width)
        source = restored
    gathered = local(stage.target_pitch, precision.stored)
    clear(gathered, stage.target_pitch)
    for index in range(stage.width):
        gathered[index] = source[(index // pair * TILE_COLUMNS + column) * pair + index % pair]
    target = at(stage.target, FLOAT32) + row * stage.target_pitch
    for index in range(0, stage.target_pitch, LANES):
        store(target + index, load(gathered + index))
