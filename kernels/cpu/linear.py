"""Products with weights. One task multiplies a band of rows by one panel of 32 columns.

A panel is one run of memory, in the order in which the inner loop reads it. While it is in use
the next one is prefetched, so the same code serves one row and thousands.
"""

from warmfleet.kernels.cpu.native import (
    FLOAT32,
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
from warmfleet.kernels.cpu.stage import Op, Precision
from warmfleet.kernels.cpu.tile import TILE_COLUMNS, TILE_ROWS, Rows, Walk, multiply
from warmfleet.kernels.cpu.vectors import LANES, LOG2_E, exp2, load, minimum, store

BAND_ROWS = 16 * TILE_ROWS  # A band's inputs stay in the second-level cache.


@compiled
def panel_address(stage: Record, task: int, precision: Precision) -> int:
    panel_bytes = stage.width * TILE_COLUMNS * itemsize(precision.stored)
    return stage.weights + task % stage.num_panels * panel_bytes


@compiled
def project(stage: Record, num_rows: int, task: int, upcoming: int, precision: Precision) -> None:
    band, panel = divmod(task, stage.num_panels)
    all_tiles, num_bands = ceil_div(num_rows, TILE_ROWS), ceil_div(num_rows, BAND_ROWS)
    first_tile = all_tiles * band // num_bands
    num_tiles = all_tiles * (band + 1) // num_bands - first_tile
    pair = 4 // itemsize(precision.operand)
    num_steps, half_bytes = stage.width // pair, LANES * pair * itemsize(precision.stored)
    gate_up = local(TILE_ROWS * TILE_COLUMNS, FLOAT32)
    start = at(panel_address(stage, task, precision), precision.stored)
    weights = Walk(start, half_bytes, 2 * half_bytes)
    # Each tile prefetches its part of the next panel. A lone tile is faster left to the hardware.
    share = ceil_div(2 * half_bytes, num_tiles) if num_tiles > 1 else 0
    for tile in range(num_tiles):
        row = (first_tile + tile) * TILE_ROWS
        count = min(TILE_ROWS, num_rows - row)
        left = Rows(
            at(stage.source, precision.operand) + row * stage.source_pitch, stage.source_pitch
        )
        output = Rows(gate_up, TILE_COLUMNS)
        if stage.op != Op.PROJECT_GATE:
            corner = row * stage.target_pitch + panel * TILE_COLUMNS
            output = Rows(at(stage.target, FLOAT32) + corner, stage.target_pitch)
        ahead = Walk(at(upcoming + tile * share * num_steps, FLOAT32), share // 2, share)
        multiply(output, stage.op == Op.PROJECT_ADD, left, count, weights, ahead, num_steps)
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
    source = at(panel_address(stage, panel, precision), precision.stored) + column * pair
    gathered = local(stage.target_pitch, precision.stored)
    clear(gathered, stage.target_pitch)
    for index in range(stage.width):
        gathered[index] = source[index // pair * TILE_COLUMNS * pair + index % pair]
    target = at(stage.target, FLOAT32) + row * stage.target_pitch
    for index in range(0, stage.target_pitch, LANES):
        store(target + index, load(gathered + index))
