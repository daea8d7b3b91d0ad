"""Cuts a step's spans into chunks for the gated DeltaNet, on the host.

A span of one token is a *step*, which has a kernel of its own. Any other is cut into chunks, and
also wherever a state is to be saved.
"""

from itertools import pairwise
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from warmfleet.kernels.gpu.buckets import Bucket
from warmfleet.kernels.gpu.work import Ints
from warmfleet.kernels.interface import Batch

CHUNK = 32  # Tokens
T = TypeVar("T")


class StateTables(NamedTuple, Generic[T]):
    """What the kernels read. A line of -1 is padding. A request's number is also its state's."""

    requests: T  # (first token, tokens, start, first chunk, chunks)
    steps: T  # Like chunks
    chunks: T  # (request, first token within its span, tokens, the state to save to or -1)
    scans: T  # (request): those that have chunks
    block_ids: T  # (block id): each state's, end to end


STATE_COLUMNS = StateTables(requests=5, steps=4, chunks=4, scans=1, block_ids=1)


def state_bounds(bucket: Bucket, state_blocks: int) -> StateTables[int]:
    """Return the most lines that `cut_into_chunks` makes of a batch in this bucket."""
    num_tokens, num_prompts, num_requests = bucket
    # A chunk is short only where a span ends or a state is saved.
    chunks = min(num_tokens // CHUNK + num_prompts + bucket.num_saves, num_tokens)
    return StateTables(
        requests=num_requests,
        steps=num_requests,
        chunks=chunks if num_prompts else 0,
        scans=num_prompts,
        block_ids=(num_requests + bucket.num_saves) * state_blocks,
    )


def cut_into_chunks(batch: Batch) -> StateTables[Ints]:
    assert batch.recurrent is not None
    (block_ids, saves), (starts, stops) = batch.recurrent, batch.spans.T
    lengths, num_requests = stops - starts, len(starts)
    targets: dict[int, dict[int, int]] = {
        request: {} for request in np.flatnonzero(lengths > 1).tolist()
    }
    for state, (request, position) in enumerate(saves.tolist(), num_requests):
        targets.setdefault(request, {})[position - int(starts[request])] = state
    requests = np.zeros((num_requests, STATE_COLUMNS.requests), np.int32)
    requests[:, :3] = np.stack([lengths.cumsum() - lengths, lengths, starts], axis=1)
    chunks: list[tuple[int, int, int, int]] = []
    for request, saved in targets.items():
        first_chunk = len(chunks)
        for start, stop in pairwise(sorted({0, *saved, int(lengths[request])})):
            for first in range(start, stop, CHUNK):
                end = min(first + CHUNK, stop)
                chunks.append((request, first, end - first, saved.get(end, -1)))
        requests[request, 3:] = first_chunk, len(chunks) - first_chunk
    stepping = np.flatnonzero(requests[:, 4] == 0)
    steps = np.tile(np.array([0, 0, 1, -1], np.int32), (len(stepping), 1))
    steps[:, 0] = stepping
    scans = np.array(list(targets), np.int32)
    return StateTables(requests, steps, np.array(chunks, np.int32), scans, block_ids.reshape(-1, 1))
