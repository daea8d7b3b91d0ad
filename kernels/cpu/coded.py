"""Products with quantised weights.

A few rows are multiplied as the codes are decoded, since then memory is what they wait for. For
more rows, a stretch of the panel is decoded once, into cache, and passes through the plain loop.
"""

from warmfleet.kernels.cpu.simd.codes import RUN
from warmfleet.kernels.cpu.simd.decoders import MAX_CODED_ROWS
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

# The depths that are decoded at once. A short stretch stays in the first-level cache, and a long
# one lets many rows be read in order.
SHORT_STRETCH, LONG_STRETCH = 128, 1024
MAX_SHORT_ROWS = 4 * TILE_ROWS


@compiled
def multiply_coded(
    stage: Record,
    sums: Pointer,  # [num_rows, 32]
    offsets: Pointer,  # Where each row starts in the stage's source
    num_rows: int,
    panels: tuple[int, int],  # The addresses of this one, and of the one to prefetch
    operand: Element,
) -> None:
    (panel, upcoming), width, pair = panels, stage.width, 4 // itemsize(operand)
    if num_rows <= MAX_CODED_ROWS and width % RUN == 0:
        rows = stage.source, address_of(offsets), num_rows
        invoke(stage.multiplier, (panel, stage.group_size, width, address_of(sums), *rows))
        return
    stretch = SHORT_STRETCH if num_rows <= MAX_SHORT_ROWS else LONG_STRETCH
    restored = local(stretch * TILE_COLUMNS, operand)
    weights = Walk(restored, 4 * LANES, 4 * TILE_COLUMNS)
    stretch_bytes = stage.panel_bytes * min(stretch, width) // width
    for start in range(0, width, stretch):
        size = min(stretch, width - start)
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
