"""Finds the stretches of blocks that several decoding requests share, for cascade attention.

Sorted by their block ids, the requests that share a prefix are neighbours, and each node of their
prefix tree is a run of neighbours. Nodes nest: a system prompt, a document and the choices of one
request are three stretches, and each is read once.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from warmfleet.kernels.gpu.tuning import Tuning
from warmfleet.kernels.interface import Batch, Heads


class Stretch(NamedTuple):
    """Blocks [start, stop) are the same for the requests order[first : first + size]."""

    first: int
    size: int
    start: int
    stop: int


class Sharing(NamedTuple):
    order: NDArray[np.intp]
    stretches: list[Stretch]  # An outer one comes before those inside it, which continue it.


NO_SHARING = Sharing(np.empty(0, np.intp), [])


def max_shared_tiles(num_requests: int, tuning: Tuning) -> int:
    return num_requests // tuning.min_sharers


def find_sharing(batch: Batch, heads: Heads, block_size: int, tuning: Tuning) -> Sharing:
    """Return the stretches that are worth reading together, if they save enough between them."""
    min_blocks = -(-tuning.min_shared_keys // block_size)
    order, common = _sort_by_prefix(batch, block_size, min_blocks, tuning.min_sharers)
    tile_tokens = tuning.wide.tokens(heads)

    def num_tiles(stretch: Stretch) -> int:
        return -(-stretch.size // tile_tokens)

    def saved_blocks(stretch: Stretch) -> int:
        # A wide tile's pass over a block costs up to two narrow ones.
        return (stretch.size - 2 * num_tiles(stretch)) * (stretch.stop - stretch.start)

    nodes = [
        node
        for node in _tree_nodes(common)
        if node.size >= tuning.min_sharers and node.stop - node.start >= min_blocks
    ]
    room, chosen = max_shared_tiles(len(batch.spans), tuning), []
    for node in sorted(nodes, key=saved_blocks, reverse=True):
        if num_tiles(node) <= room and saved_blocks(node) > 0:
            room -= num_tiles(node)
            chosen.append(node)

    stretches = _close_gaps(chosen, len(order))
    block_bytes = 2 * heads.num_kv_heads * block_size * heads.head_dim * 2
    if not stretches or sum(map(saved_blocks, stretches)) * block_bytes < tuning.min_saved_bytes:
        return NO_SHARING
    return Sharing(order, stretches)


def _sort_by_prefix(
    batch: Batch, block_size: int, min_blocks: int, min_sharers: int
) -> tuple[NDArray[np.intp], list[int]]:
    """Sort the requests that may share, and count the blocks each has in common with the next."""
    starts, stops = batch.spans.T
    past_blocks = starts // block_size
    requests = np.flatnonzero((stops - starts == 1) & (past_blocks >= min_blocks))
    if len(requests) >= min_sharers:
        probes = batch.block_ids[requests, min_blocks - 1]
        _, groups, sizes = np.unique(probes, return_inverse=True, return_counts=True)
        requests = requests[sizes[groups] >= min_sharers]
    if len(requests) < min_sharers:
        return requests[:0], []

    width = np.sort(past_blocks[requests])[-min_sharers]
    ids = batch.block_ids[:, :width]
    order = np.array(sorted(requests.tolist(), key=lambda request: ids[request].tobytes()))
    ids, past_blocks = ids[order], past_blocks[order]
    differs = ids[1:] != ids[:-1]
    common = np.where(differs.any(axis=1), differs.argmax(axis=1), width)
    return order, np.minimum(common, np.minimum(past_blocks[1:], past_blocks[:-1])).tolist()


def _tree_nodes(common: list[int]) -> Iterator[Stretch]:
    """Yield each branch of the prefix tree, from its parent's depth to its own."""
    path = [(0, 0)]  # The depth and the first request of each node that is still open.
    for last, depth in enumerate([*common, 0]):
        first = last
        while path[-1][0] > depth:
            stop, first = path.pop()
            yield Stretch(first, last + 1 - first, max(depth, path[-1][0]), stop)
        if path[-1][0] < depth:
            path.append((depth, first))


def _close_gaps(nodes: list[Stretch], num_requests: int) -> list[Stretch]:
    """Start each node where its nearest chosen ancestor stops."""
    covered = [0] * num_requests
    stretches = []
    for node in sorted(nodes, key=lambda node: node.stop):
        stretches.append(node._replace(start=covered[node.first]))
        covered[node.first : node.first + node.size] = [node.stop] * node.size
    return stretches
