"""Divides a step's attention into pieces: some tokens against some positions of one request.

Blocks that several requests share make one piece for all of their tokens, and are read once.
A long context is cut up when there would otherwise be too few pieces to keep the threads busy.
"""

from collections import defaultdict
from collections.abc import Iterator
from itertools import accumulate, chain
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from warmfleet.kernels.cpu.vectors import LANES
from warmfleet.kernels.interface import Batch, Heads

MAX_PIECE_ROWS = 96  # Tokens times the query heads of one KV head
MIN_PIECE_POSITIONS = 128
TASKS_PER_THREAD = 3

Ints = NDArray[np.int64]


class Piece(NamedTuple):
    rows: list[int]  # Tokens, by their place in the step
    request: int  # Whose blocks to read
    start: int  # A multiple of 16
    stop: int


class Plan(NamedTuple):
    """An entry is one token in one piece, and gets one partial result for each head."""

    block_ids: Ints  # [requests, max_blocks]
    requests: Ints  # [tokens]
    positions: Ints  # [tokens]
    pieces: Ints  # [pieces, 5]: first entry, number of entries, request, start, stop
    entry_rows: Ints  # [entries]: each one's token
    entries_by_row: Ints  # [entries], ordered by token
    entry_bounds: Ints  # [tokens + 1]: where each token's entries lie in that order


def make_plan(batch: Batch, heads: Heads, block_size: int, num_threads: int) -> Plan:
    spans = batch.spans.tolist()
    requests = [request for request, span in enumerate(spans) for _ in range(*span)]
    positions = [position for span in spans for position in range(*span)]
    max_tokens = max(1, MAX_PIECE_ROWS * heads.num_kv_heads // heads.num_heads)
    pieces = [
        Piece(rows, request, start, min(stop, max(positions[row] for row in rows) + 1))
        for all_rows, request, start, stop in _regions(batch, block_size, max_tokens)
        for rows in (all_rows[i : i + max_tokens] for i in range(0, len(all_rows), max_tokens))
    ]
    if num_threads > 1:
        pieces = list(_cut(pieces, -(-TASKS_PER_THREAD * num_threads // heads.num_kv_heads)))
    pieces.sort(key=_cost, reverse=True)
    firsts = accumulate((len(piece.rows) for piece in pieces), initial=0)
    table = [(first, len(p.rows), *p[1:]) for first, p in zip(firsts, pieces, strict=False)]
    entry_rows = np.fromiter(chain.from_iterable(piece.rows for piece in pieces), np.int64)
    order = entry_rows.argsort(kind="stable")
    return Plan(
        block_ids=batch.block_ids.astype(np.int64, order="C"),
        requests=np.array(requests, np.int64),
        positions=np.array(positions, np.int64),
        pieces=np.array(table, np.int64),
        entry_rows=entry_rows,
        entries_by_row=order,
        entry_bounds=entry_rows[order].searchsorted(np.arange(len(positions) + 1)),
    )


def _regions(batch: Batch, block_size: int, max_tokens: int) -> Iterator[Piece]:
    """Walk down the tree of shared prefixes, and cover every request's positions once."""
    spans = batch.spans.tolist()
    firsts = list(accumulate((stop - start for start, stop in spans), initial=0))
    rows = [list(range(firsts[i], firsts[i + 1])) for i in range(len(spans))]
    # Each holds requests, the number of blocks they are known to share, and the positions covered.
    pending = [(list(range(len(spans))), 0, 0)]
    while pending:
        members, depth, covered = pending.pop()
        branches = defaultdict(list)
        for request in members:
            may_share = len(rows[request]) < max_tokens and spans[request][0] // block_size > depth
            branches[batch.block_ids[request, depth] if may_share else -1 - request].append(request)
        for branch in branches.values():
            leader = branch[0]
            if len(branch) == 1:
                yield Piece(rows[leader], leader, covered, spans[leader][1])
                continue
            limit = min(spans[request][0] for request in branch) // block_size
            block_ids = batch.block_ids[branch, depth:limit]
            agree = (block_ids == block_ids[0]).all(axis=0)
            shared = limit if agree.all() else depth + int(agree.argmin())
            stop = shared * block_size // LANES * LANES
            if stop - covered < MIN_PIECE_POSITIONS:
                stop = covered
            else:
                yield Piece([row for i in branch for row in rows[i]], leader, covered, stop)
            pending.append((branch, shared, stop))


def _cost(piece: Piece) -> int:
    return (len(piece.rows) + 2) * (piece.stop - piece.start)  # Reading costs about two tokens.


def _cut(pieces: list[Piece], num_wanted: int) -> Iterator[Piece]:
    whole = sum(map(_cost, pieces))
    for piece in pieces:
        length = piece.stop - piece.start
        parts = min(-(-_cost(piece) * num_wanted // whole), max(1, length // MIN_PIECE_POSITIONS))
        size = -(-length // (parts * LANES)) * LANES
        for start in range(piece.start, piece.stop, size):
            yield Piece(piece.rows, piece.request, start, min(start + size, piece.stop))
