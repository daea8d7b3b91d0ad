"""Products with quantised weights.

Codes are decoded in registers, by the routine of their format, for one tile of rows at a time. For
many rows of floats it is cheaper to decode a stretch of the panel once, into cache, and to pass it
through the plain loop. The two round differently, so a deterministic matrix always does the second.
"""

from warmfleet.kernels.cpu.simd.codes import RUN
from warmfleet.kernels.cpu.simd.decoders import CODED_TILE_ROWS
from warmfleet.kernels.cpu.simd.native import (
    FLOAT32,
    Element,
    Pointer,
    Record,
    address_of,
    at,
    ceil_div,
    compiled,
    invoke,
    itemsize,
    local,
)
from warmfleet.kernels.cpu.simd.tile import TILE_COLUMNS, TILE_ROWS, Rows, Walk, multiply
from warmfleet.kernels.cpu.simd.vectors import LANES

MAX_CODED_ROWS = 4 * CODED_TILE_ROWS  # Of floats
STRETCH = 1024  # Depths


@compiled
def round_rows(stage: Record, token: int, operand: Element) -> None:
    """Round a token's row, or its row for each of its experts."""
    for row in range(token * stage.top_k, (token + 1) * stage.top_k):
        source = address_of(at(stage.source, operand) + row * stage.source_pitch)
        target = stage.target + 2 * row * stage.target_pitch
        invoke(stage.routine, (source, target, stage.width, stage.group_size))


@compiled
def multiply_coded(
    stage: Record,
    sums: Pointer,  # [num_rows, 32]
    offsets: Pointer,  # Where each row starts in the stage's source
    num_rows: int,
    panels: tuple[int, int],  # The addresses of this one, and of the one to prefetch
    operand: Element,
) -> None:
    # The plain loop has the bfloat16 dot instruction, and so pays sooner.
    most = CODED_TILE_ROWS if itemsize(operand) == 2 else MAX_CODED_ROWS
    if stage.restorer and (num_rows > most or stage.width % RUN or not stage.routine):
        _multiply_restored(stage, sums, offsets, num_rows, panels, operand)
        return
    for top in range(0, num_rows, CODED_TILE_ROWS):
        output, count = address_of(sums + top * TILE_COLUMNS), min(CODED_TILE_ROWS, num_rows - top)
        rows = stage.source, address_of(offsets + top), count
        invoke(stage.routine, (panels[0], stage.group_size, stage.width, output, *rows))


@compiled
def _multiply_restored(
    stage: Record,
    sums: Pointer,
    offsets: Pointer,
    num_rows: int,
    panels: tuple[int, int],
    operand: Element,
) -> None:
    (panel, upcoming), width, pair = panels, stage.width, 4 // itemsize(operand)
    restored = local(STRETCH * TILE_COLUMNS, operand)
    weights = Walk(restored, 4 * LANES, 4 * TILE_COLUMNS)
    stretch_bytes = stage.panel_bytes * min(STRETCH, width) // width
    for start in range(0, width, STRETCH):
        size = min(STRETCH, width - start)
        runs = start // RUN, ceil_div(size, RUN)
        invoke(stage.restorer, (panel, stage.group_size, *runs, address_of(restored)))
        # The tiles share the prefetching of the next stretch.
        ahead = panel + stage.panel_bytes * (start + size) // width
        ahead, num_steps = ahead if start + size < width else upcoming, size // pair
        pace = ceil_div(stretch_bytes, ceil_div(num_rows, TILE_ROWS) * num_steps)
        for top in range(0, num_rows, TILE_ROWS):
            output = Rows(sums + top * TILE_COLUMNS, TILE_COLUMNS)
            left = Rows(at(stage.source, operand) + start, offsets + top)
            count, walk = min(TILE_ROWS, num_rows - top), Walk(at(ahead, FLOAT32), pace // 2, pace)
            multiply(output, start > 0, left, count, weights, walk, num_steps)
            ahead += pace * num_steps
