"""Gathers a step's spans into the tables from which a back end plans its work."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from warmfleet.kernels.interface import Batch, RecurrentStates, WindowRows
from warmfleet.kernels.layout import PoolLayout
from warmfleet.worker.step import Span, StateShape


def make_batch(spans: Sequence[Span], layout: PoolLayout, block_size: int) -> Batch:
    widths = [-(-span.stop // block_size) for span in spans]
    block_ids = np.zeros((len(spans), max(widths)), np.int32)
    for row, (span, width) in enumerate(zip(spans, widths, strict=True)):
        block_ids[row, :width] = span.block_ids[:width]
    return Batch(
        np.array([(span.start, span.stop) for span in spans], np.int32),
        block_ids,
        _window_rows(spans, widths, layout, block_size) if layout.window else None,
        _recurrent_states(spans, layout.recurrent_blocks) if layout.recurrent_blocks else None,
    )


def blocks_of(batch: Batch) -> NDArray[np.int32]:
    """Every block that a forward pass may touch."""
    states = [part.block_ids.ravel() for part in (batch.window, batch.recurrent) if part]
    return np.concatenate([batch.block_ids.ravel(), *states]) if states else batch.block_ids


def _window_rows(
    spans: Sequence[Span], widths: list[int], layout: PoolLayout, block_size: int
) -> WindowRows:
    assert layout.window_heads is not None
    shape, row_blocks = StateShape(window=layout.window), layout.row_blocks
    counts = [
        (width - shape.first_row(span.start, block_size)) * row_blocks
        for span, width in zip(spans, widths, strict=True)
    ]
    block_ids = np.zeros((len(spans), max(counts)), np.int32)
    for row, (span, count) in enumerate(zip(spans, counts, strict=True)):
        block_ids[row, :count] = span.state_ids[-count:]
    rows = block_ids.reshape(len(spans), -1, row_blocks)
    return WindowRows(layout.window, layout.window_heads, rows)


def _recurrent_states(spans: Sequence[Span], num_blocks: int) -> RecurrentStates:
    saves = [(request, save) for request, span in enumerate(spans) for save in span.saves]
    states = [span.state_ids[:num_blocks] for span in spans] + [it.block_ids for _, it in saves]
    places = np.array([(request, save.position) for request, save in saves], np.int32)
    return RecurrentStates(np.array(states, np.int32), places.reshape(-1, 2))
