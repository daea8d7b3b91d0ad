"""Divides a step's attention into pieces: some tokens against some positions of one request.

Blocks that several requests share make one piece for all of their tokens, and are read once
(cascade attention). A long context is cut up when there would otherwise be too few pieces to keep
the threads busy (split-KV). Pieces meet only between the chunks in which attention reduces.

The window layers have a plan of their own, whose positions count from each request's first row.
"""

from array import array
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator
from itertools import accumulate, pairwise
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from warmfleet.kernels.cpu.simd.vectors import LANES
from warmfleet.kernels.interface import Batch, Heads
from warmfleet.kernels.layout import window_origins

MAX_PIECE_ROWS = 192  # Tokens times the query heads of one KV head
MIN_PIECE_POSITIONS = CHUNK = 256
TASKS_PER_THREAD = 2
PIECE_FIELDS = 6

# Not NumPy's arrays: a step flushes the caches, and a cold NumPy call is slow.
Ints: TypeAlias = "array[int]"


class Segment(NamedTuple):
    rows: list[int]  # Tokens, by their place in the step
    request: int  # Whose blocks to read
    start: int  # A multiple of 16
    stop: int
    leads: bool = True  # Whether its tokens see nothing before `start`


class StatePlan(NamedTuple):
    spans: Ints  # [requests, 5]: first row, start, stop, first save, end of its saves
    saves: Ints  # [saves]: positions
    states: Ints  # [requests + saves, blocks], of 32 bits


class CpuPlan(NamedTuple):
    """A token has one partial result for the piece that leads, and one for each later chunk."""

    block_ids: Ints  # As in the batch or its window, of 32 bits; the others have 64
    requests: Ints  # [tokens]
    positions: Ints  # [tokens]
    pieces: Ints  # [pieces, 6]: where its tokens are listed, their number, and then as `Segment`
    entry_rows: Ints  # The pieces' tokens, end to end
    partial_bounds: Ints  # [tokens + 1]: where each token's partial results lie
    origins: Ints  # [requests]: the position in the text that counts as 0
    window: "CpuPlan | None" = None
    recurrent: StatePlan | None = None


def make_plan(batch: Batch, heads: Heads, block_size: int, num_threads: int) -> CpuPlan:
    plan = _divide(batch, heads, block_size, num_threads, [0] * len(batch.spans))
    if window := batch.window:
        origins = window_origins(batch, block_size)
        own = Batch(batch.spans - origins[:, None], window.block_ids)
        windowed = _divide(
            own, window.heads, block_size, num_threads, origins.tolist(), window.size
        )
        plan = plan._replace(window=windowed)
    return plan._replace(recurrent=_plan_states(batch)) if batch.recurrent else plan


def _plan_states(batch: Batch) -> StatePlan:
    assert batch.recurrent is not None
    saves, table, row = batch.recurrent.saves.tolist(), array("q"), 0
    assert all(earlier < later for earlier, later in pairwise(saves))
    for request, (start, stop) in enumerate(batch.spans.tolist()):
        own = bisect_left(saves, [request]), bisect_left(saves, [request + 1])
        assert all(start < position <= stop for _, position in saves[slice(*own)])
        table.extend([row, start, stop, *own])
        row += stop - start
    return StatePlan(table, array("q", [at for _, at in saves]), _ids(batch.recurrent.block_ids))


def _ids(block_ids: NDArray[np.int32]) -> Ints:
    return array("I", block_ids.astype("int32", copy=False).tobytes())


def _divide(
    batch: Batch,
    heads: Heads,
    block_size: int,
    num_threads: int,
    origins: list[int],
    window: int = 0,
) -> CpuPlan:
    spans = batch.spans.tolist()
    assert all(0 <= start < stop <= batch.block_ids.shape[1] * block_size for start, stop in spans)
    positions = [position for span in spans for position in range(*span)]
    max_tokens = max(1, MAX_PIECE_ROWS * heads.num_kv_heads // heads.num_heads)
    # Windows move apart, so each request reads its own, as if no two had a block in common.
    block_ids = [[request] for request in range(len(spans))] if window else batch.block_ids.tolist()
    regions = _regions(spans, block_ids, block_size, max_tokens)
    pieces = [piece for it in regions for piece in _by_rows(it, positions, max_tokens, window)]
    if num_threads > 1:
        pieces = list(
            _cut(pieces, -(-TASKS_PER_THREAD * num_threads // heads.num_kv_heads), origins)
        )
    pieces.sort(key=_cost, reverse=True)
    table, entry_rows, num_partials = array("q"), array("q"), [1] * len(positions)
    for rows, request, start, stop, leads in pieces:
        table.extend([len(entry_rows), len(rows), request, start, stop, leads])
        entry_rows.extend(rows)
        for row in () if leads else rows:
            num_partials[row] += max(-((start - min(stop, positions[row] + 1)) // CHUNK), 0)
    return CpuPlan(
        block_ids=_ids(batch.block_ids),
        requests=array("q", [request for request, span in enumerate(spans) for _ in range(*span)]),
        positions=array("q", positions),
        pieces=table,
        entry_rows=entry_rows,
        partial_bounds=array("q", accumulate(num_partials, initial=0)),
        origins=array("q", origins),
    )


def _regions(
    spans: list[list[int]], block_ids: list[list[int]], block_size: int, max_tokens: int
) -> Iterator[Segment]:
    """Walk down the tree of shared prefixes, and cover every request's positions once."""
    firsts = list(accumulate([stop - start for start, stop in spans], initial=0))
    rows = [list(range(firsts[i], firsts[i + 1])) for i in range(len(spans))]
    # Each holds requests, the number of blocks they are known to share, and the positions covered.
    pending = [(list(range(len(spans))), 0, 0)]
    while pending:
        members, depth, covered = pending.pop()
        branches = defaultdict(list)
        for request in members:
            may_share = len(rows[request]) < max_tokens and spans[request][0] // block_size > depth
            branches[block_ids[request][depth] if may_share else -1 - request].append(request)
        for branch in branches.values():
            leader = branch[0]
            if len(branch) == 1:
                yield Segment(rows[leader], leader, covered, spans[leader][1], not covered)
                continue
            limit = min(spans[request][0] for request in branch) // block_size
            shared = depth + _common_length([block_ids[i][depth:limit] for i in branch])
            stop = shared * block_size // CHUNK * CHUNK
            if stop > covered:
                sharers = [row for request in branch for row in rows[request]]
                yield Segment(sharers, leader, covered, stop, not covered)
            pending.append((branch, shared, stop))


def _by_rows(region: Segment, positions: list[int], max_tokens: int, window: int) -> list[Segment]:
    """Give each piece at most `max_tokens` tokens, and only the positions that some of them see."""
    all_rows, request, start, stop, leads = region
    pieces = []
    for first in range(0, len(all_rows), max_tokens):
        rows = all_rows[first : first + max_tokens]
        if window:
            start = max(positions[rows[0]] - window + 1, 0) // LANES * LANES
        end = min(stop, max([positions[row] for row in rows]) + 1)
        pieces.append(Segment(rows, request, start, end, leads))
    return pieces


def _common_length(lists: list[list[int]]) -> int:
    low, high = min(lists), max(lists)  # Whatever these two share, all between them share.
    return next((i for i in range(len(low)) if low[i] != high[i]), len(low))


def _cost(piece: Segment) -> int:
    return (len(piece.rows) + 2) * (piece.stop - piece.start)  # Reading costs about two tokens.


def _cut(pieces: list[Segment], num_wanted: int, origins: list[int]) -> Iterator[Segment]:
    whole = sum(map(_cost, pieces))
    for piece in pieces:
        rows, request, start, stop, leads = piece
        first = (
            start - (start + origins[request] // LANES * LANES) % CHUNK
        )  # Where its chunk begins
        num_parts = -(-_cost(piece) * num_wanted // whole)
        size = max(round((stop - first) / (num_parts * CHUNK)), 1) * CHUNK
        for left, right in pairwise([start, *range(first + size, stop, size), stop]):
            yield Segment(rows, request, left, right, leads and left == start)
