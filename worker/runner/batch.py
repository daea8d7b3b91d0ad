"""Gathers a step's spans into the tables from which a back end plans its work."""

from array import array
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from warmfleet.kernels.interface import Batch, RecurrentStates, WindowRows
from warmfleet.kernels.layout import PoolLayout
from warmfleet.worker.step import Span, StateShape


def make_batch(spans: Sequence[Span], layout: PoolLayout, block_size: int) -> Batch:
    places = np.array([place for span in spans for place in (span.start, span.stop)], np.int32)
    widths = (-(-places[1::2] // block_size)).tolist()
    return Batch(
        places.reshape(-1, 2),
        _stack([span.block_ids[:width] for span, width in zip(spans, widths, strict=True)]),
        _window_rows(spans, widths, layout, block_size) if layout.window else None,
        _recurrent_states(spans, layout.recurrent_blocks) if layout.recurrent_blocks else None,
    )


def _window_rows(
    spans: Sequence[Span], widths: list[int], layout: PoolLayout, block_size: int
) -> WindowRows:
    assert layout.window_heads is not None
    shape, row_blocks = StateShape(window=layout.window), layout.row_blocks
    counts = [
        (width - shape.first_row(span.start, block_size)) * row_blocks
        for span, width in zip(spans, widths, strict=True)
    ]
    block_ids = _stack([span.state_ids[-count:] for span, count in zip(spans, counts, strict=True)])
    rows = block_ids.reshape(len(spans), -1, row_blocks)
    return WindowRows(layout.window, layout.window_heads, rows)


def _recurrent_states(spans: Sequence[Span], num_blocks: int) -> RecurrentStates:
    saves = [(request, save) for request, span in enumerate(spans) for save in span.saves]
    states = [span.state_ids[:num_blocks] for span in spans] + [it.block_ids for _, it in saves]
    places = np.array([(request, save.position) for request, save in saves], np.int32)
    return RecurrentStates(_stack(states), places.reshape(-1, 2))


def _stack(rows: Sequence[Sequence[int]]) -> NDArray[np.int32]:
    """Rows of block ids, padded with 0. The scheduler's are arrays, which copy as plain memory."""
    width = max(map(len, rows))
    table = array("i", [0]) * (len(rows) * width)
    for index, row in enumerate(rows):
        start = index * width
        table[start : start + len(row)] = row if type(row) is array else array("i", row)
    return np.frombuffer(table, np.int32).reshape(len(rows), width)
