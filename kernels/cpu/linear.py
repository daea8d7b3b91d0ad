"""Products with weights, one band of rows by one panel of 32 columns at a time.

A panel is one run of memory, in the order in which the inner loop reads it. While it is in use
the next one is prefetched, so the same code serves one row and thousands. Each sum goes down its
column in order, so a row's result does not depend on the other rows.
"""

from typing import NamedTuple

from warmfleet.kernels.cpu.coded import multiply_coded
from warmfleet.kernels.cpu.rowwise import activated
from warmfleet.kernels.cpu.simd.native import (
    FLOAT32,
    HAS_AVX512,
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
from warmfleet.kernels.cpu.simd.squeeze import add_strays, expand, restore
from warmfleet.kernels.cpu.simd.tile import TILE_COLUMNS, TILE_ROWS, Rows, Walk, multiply
from warmfleet.kernels.cpu.simd.vectors import LANES, load, store
from warmfleet.kernels.cpu.stage import Epilogue, Precision

BAND_ROWS = 32 * TILE_ROWS  # A band's inputs stay in the second-level cache.
# For more rows it is cheaper to restore the panel once. Narrow registers have no room to decode.
MAX_SQUEEZED_ROWS = 6 * TILE_ROWS if HAS_AVX512 else TILE_ROWS - 1
LEAD_BYTES = 8192  # How far a lone tile prefetches ahead of itself, if it takes one pass


class Panel(NamedTuple):
    place: int  # Among the panels of its matrix
    address: int
    num_bytes: int
    squeezed: int
    bias: int  # The address of its matrix's


class Band(NamedTuple):
    """Rows [top, bottom) of a product. The lists are addresses, and are 0 for a dense layer."""

    top: int
    bottom: int
    sources: int  # int64: the row of the source that each reads, if not its own
    targets: int  # int64: the row of the target that each writes, if not its own
    weights: int  # float32: a factor for each


@compiled
def panel_address(stage: Record, task: int) -> int:
    return stage.weights + task % stage.num_panels * stage.panel_bytes


@compiled
def band_height(num_rows: int) -> int:
    """Divide rows into as few bands as will do, all of about one height and of whole tiles."""
    return ceil_div(num_rows, ceil_div(num_rows, BAND_ROWS) * TILE_ROWS) * TILE_ROWS


@compiled
def project(stage: Record, num_rows: int, task: int, upcoming: int, precision: Precision) -> None:
    """One task of a dense product is one band by one panel."""
    (band, place), height = divmod(task, stage.num_panels), band_height(num_rows)
    panel = Panel(place, panel_address(stage, task), stage.panel_bytes, stage.squeezed, stage.bias)
    rows = Band(band * height, min((band + 1) * height, num_rows), 0, 0, 0)
    multiply_band(stage, rows, panel, upcoming, precision)


@compiled
def multiply_band(
    stage: Record, band: Band, panel: Panel, upcoming: int, precision: Precision
) -> None:
    """`upcoming` is the address of the panel that this thread is likely to need next."""
    if stage.group_size:
        _multiply_coded_band(stage, band, panel, upcoming, precision)
        return
    num_tiles = ceil_div(band.bottom - band.top, TILE_ROWS)
    num_steps, half_bytes = stage.width // _pair(precision), LANES * itemsize(precision.packed)
    sums, offsets = local(TILE_ROWS * TILE_COLUMNS, FLOAT32), local(TILE_ROWS, INT64)
    restored = local(panel.squeezed * num_steps * TILE_COLUMNS, precision.packed)
    weights = Walk(at(panel.address, precision.packed), half_bytes, 2 * half_bytes)
    squeezed = panel.squeezed != 0 and band.bottom - band.top <= MAX_SQUEEZED_ROWS
    if panel.squeezed and not squeezed:
        expand(restored, at(panel.address, INT32), stage.width)
        weights = Walk(restored, half_bytes, 2 * half_bytes)
    elif num_tiles == 1 and HAS_AVX512:
        upcoming = panel.address + LEAD_BYTES
    # The tiles share the prefetching, so that it ends when they do.
    num_turns, touches = (num_steps // 2, 3) if squeezed else (num_steps, 2)
    pace = ceil_div(panel.num_bytes, max(num_tiles, 1) * num_turns)
    left, output = Rows(at(stage.source, precision.operand), offsets), Rows(sums, TILE_COLUMNS)
    for top in range(band.top, band.bottom, TILE_ROWS):
        count = min(TILE_ROWS, band.bottom - top)
        for row in range(count):
            offsets[row] = _look_up(band.sources, top + row) * stage.source_pitch
        ahead = Walk(at(upcoming, FLOAT32), pace // touches, pace)
        upcoming += pace * num_turns
        if squeezed:
            multiply(output, False, left, count, weights.start, ahead, num_steps)
        else:
            multiply(output, False, left, count, weights, ahead, num_steps)
        if panel.squeezed:  # Last on both paths, so that they round alike.
            add_strays(output, left, count, at(panel.address, INT32), stage.width)
        for row in range(count):
            _finish_row(stage, band, top + row, panel, sums + row * TILE_COLUMNS, precision)


@compiled
def _multiply_coded_band(
    stage: Record, band: Band, panel: Panel, upcoming: int, precision: Precision
) -> None:
    count = band.bottom - band.top
    sums, offsets = local(count * TILE_COLUMNS, FLOAT32), local(count, INT64)
    for row in range(count):
        offsets[row] = _look_up(band.sources, band.top + row) * stage.source_pitch
    multiply_coded(stage, sums, offsets, count, (panel.address, upcoming), precision.operand)
    for row in range(count):
        _finish_row(stage, band, band.top + row, panel, sums + row * TILE_COLUMNS, precision)


@compiled
def _pair(precision: Precision) -> int:
    return itemsize(precision.packed) // itemsize(precision.stored)


@compiled
def _look_up(rows: int, row: int) -> int:
    return at(rows, INT64)[row] if rows else row


@compiled
def _finish_row(
    stage: Record, band: Band, row: int, panel: Panel, sums: Pointer, precision: Precision
) -> None:
    """Apply the bias and the epilogue to one row's 32 sums."""
    low, high, place = load(sums), load(sums + LANES), panel.place
    if panel.bias:
        bias = at(panel.bias, FLOAT32) + place * TILE_COLUMNS
        low, high = low + load(bias), high + load(bias + LANES)
    start = _look_up(band.targets, row) * stage.target_pitch
    if stage.epilogue == Epilogue.GATE:  # A gated panel has 16 of the gate, then the same 16 of up.
        gated = at(stage.target, precision.operand) + start + place * LANES
        store(gated, activated(stage, low, high, precision.operand))
        return
    scale = stage.scale * at(band.weights, FLOAT32)[row] if band.weights else stage.scale
    target = at(stage.target, FLOAT32) + start + place * TILE_COLUMNS
    low, high = low * scale, high * scale
    if stage.epilogue == Epilogue.ADD:
        low, high = low + load(target), high + load(target + LANES)
    store(target, low)
    store(target + LANES, high)


@compiled
def embed(stage: Record, step: Record, row: int, precision: Precision) -> None:
    """Read a token's column out of a packed table, which may also be the unembedding."""
    panel, column = divmod(at(step.tokens, INT64)[row], TILE_COLUMNS)
    pair = _pair(precision)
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
        store(target + index, load(gathered + index) * stage.scale)
