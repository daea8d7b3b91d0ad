"""The blocks that a forward pass reads, and those that it writes."""

import numpy as np

from warmfleet.kernels.interface import Batch
from warmfleet.kernels.layout import window_origins
from warmfleet.worker.runner.shelves import Ids


def blocks_read(batch: Batch, block_size: int) -> Ids:
    """Recurrent states are left out, since a pass writes all those that it reads."""
    stops = -(-batch.spans[:, 1] // block_size)
    parts = [_leading(batch.block_ids, stops)]
    if batch.window:
        origins = window_origins(batch, block_size) // block_size
        parts.append(_leading(batch.window.block_ids, stops - origins))
    return np.concatenate(parts, axis=None, dtype=np.intp)


def blocks_written(batch: Batch, block_size: int) -> Ids:
    firsts = batch.spans[:, 0] // block_size
    counts = -(-batch.spans[:, 1] // block_size) - firsts
    requests = np.arange(len(counts)).repeat(counts)
    columns = np.arange(len(requests)) + (firsts + counts - counts.cumsum())[requests]
    parts = [batch.block_ids[requests, columns]]
    if batch.window:
        origins = window_origins(batch, block_size) // block_size
        parts.append(batch.window.block_ids[requests, columns - origins[requests]])
    if batch.recurrent:
        parts.append(batch.recurrent.block_ids)
    return np.concatenate(parts, axis=None, dtype=np.intp)


def _leading(table: Ids, counts: Ids) -> Ids:
    """The first entries of each row. The rest is padding, which would pass for block 0."""
    return table[np.arange(table.shape[1], dtype=counts.dtype) < counts[:, None]]
