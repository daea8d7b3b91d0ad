"""Mixtures of experts: choose each token's experts, sort the tokens by expert, and multiply.

A pair is one token with one of its experts. Sorted by expert, the pairs form bands, and the
products visit only those bands, so an expert that nobody chose is never read. The first product
reads each token where it lies and the second adds straight to the residual: nothing is gathered.

Which bands there are depends on the data, but the number of tasks does not. A thread that is late
may count a stage's tasks long after the stage has ended and its buffers have been reused.
"""

import math
from typing import NamedTuple

import numpy as np

from warmfleet.kernels.cpu.linear import Band, Panel, band_height, multiply_band
from warmfleet.kernels.cpu.rowwise import sigmoid
from warmfleet.kernels.cpu.simd.native import (
    FLOAT32,
    INT64,
    Pointer,
    Record,
    address_of,
    at,
    clear,
    compiled,
    local,
)
from warmfleet.kernels.cpu.simd.vectors import LANES, LOG2_E, exp2, load, store
from warmfleet.kernels.cpu.stage import Precision

GATE_TASKS_PER_THREAD = 16
ADD_TASKS_PER_THREAD = 2  # Each reads all of the source, so few are better.
WORDS_PER_PAIR = 6  # The most that `SortedPairs` takes, in 8-byte words
LAST_RANK = -1e30


class SortedPairs(NamedTuple):
    num_bands: Pointer
    bands: Pointer  # [bands, 3]: an expert, and the [top, bottom) of some of its pairs
    tokens: Pointer  # [pairs]
    weights: Pointer  # [pairs], float32


@compiled
def _sorted_pairs(address: int, num_pairs: int) -> SortedPairs:
    tokens = at(address, INT64) + 1 + 3 * num_pairs
    weights = at(address_of(tokens + num_pairs), FLOAT32)
    return SortedPairs(at(address, INT64), at(address, INT64) + 1, tokens, weights)


@compiled
def route(stage: Record, row: int) -> None:
    """Write one token's experts, as int64, and after them their weights, as float32."""
    num_experts, logits = stage.num_experts, at(stage.source, FLOAT32) + row * stage.source_pitch
    scores, ranks = local(num_experts + LANES, FLOAT32), local(num_experts, FLOAT32)
    mass = _score(scores, logits, num_experts, stage.softmax)
    for expert in range(num_experts):
        rank = scores[expert] / mass + (at(stage.bias, FLOAT32)[expert] if stage.bias else 0.0)
        # NaN ranks last, so that even a ruined token names distinct experts that exist.
        ranks[expert] = rank if rank > LAST_RANK else LAST_RANK
    if stage.top_groups < stage.num_groups:
        _close_worse_groups(ranks, stage)
    ids = at(stage.target, INT64) + row * stage.target_pitch
    weights, chosen = at(address_of(ids + stage.top_k), FLOAT32), 1e-20
    for slot in range(stage.top_k):
        ids[slot] = _take_best(ranks, num_experts)
        chosen += scores[ids[slot]]
    for slot in range(stage.top_k):
        own = at(stage.expert_scales, FLOAT32)[ids[slot]] if stage.expert_scales else 1.0
        weights[slot] = (
            scores[ids[slot]] * stage.scale * own / (chosen if stage.normalize else mass)
        )


@compiled
def _score(scores: Pointer, logits: Pointer, num_experts: int, softmax: int) -> float:
    """Write the experts' scores, and return the number by which they are still to be divided."""
    if not softmax:
        for index in range(0, num_experts, LANES):
            store(scores + index, sigmoid(load(logits + index), FLOAT32))
        return 1.0
    peak, mass = logits[0], 0.0
    for expert in range(num_experts):
        peak = max(peak, logits[expert])
    for index in range(0, num_experts, LANES):
        store(scores + index, exp2((load(logits + index) - peak) * LOG2_E, FLOAT32))
    for expert in range(num_experts):
        mass += scores[expert]
    return mass


@compiled
def _close_worse_groups(ranks: Pointer, stage: Record) -> None:
    size, merits = stage.num_experts // stage.num_groups, local(stage.num_groups, FLOAT32)
    for group in range(stage.num_groups):
        best = second = np.float32(-math.inf)
        for expert in range(group * size, (group + 1) * size):
            best, second = max(best, ranks[expert]), max(second, min(best, ranks[expert]))
        merits[group] = best + second
    for _ in range(stage.top_groups):
        _take_best(merits, stage.num_groups)
    for expert in range(stage.num_experts):
        if merits[expert // size] > -math.inf:
            ranks[expert] = -math.inf


@compiled
def _take_best(ranks: Pointer, count: int) -> int:
    """Find the highest rank, and replace it by minus infinity."""
    best, highest = 0, ranks[0]
    for index in range(1, count):
        if ranks[index] > highest:
            best, highest = index, ranks[index]
    ranks[best] = -math.inf
    return best


@compiled
def sort_by_expert(stage: Record, num_rows: int) -> None:
    """A counting sort of what `route` wrote, as one task."""
    pairs = _sorted_pairs(stage.target, num_rows * stage.top_k)
    cursors = local(stage.num_experts, INT64)
    clear(cursors, stage.num_experts)
    for row in range(num_rows):
        ids = at(stage.source, INT64) + row * stage.source_pitch
        for slot in range(stage.top_k):
            cursors[ids[slot]] = cursors[ids[slot]] + 1
    start = num_bands = 0
    for expert in range(stage.num_experts):
        stop = start + cursors[expert]
        if stop > start:
            height = band_height(stop - start)
            for top in range(start, stop, height):
                band, num_bands = pairs.bands + 3 * num_bands, num_bands + 1
                band[0], band[1], band[2] = expert, top, min(top + height, stop)
        cursors[expert], start = start, stop
    pairs.num_bands[0] = num_bands
    for row in range(num_rows):
        ids = at(stage.source, INT64) + row * stage.source_pitch
        weights = at(address_of(ids + stage.top_k), FLOAT32)
        for slot in range(stage.top_k):
            place = cursors[ids[slot]]
            pairs.tokens[place], pairs.weights[place] = row, weights[slot]
            cursors[ids[slot]] = place + 1


@compiled
def experts_gate(
    stage: Record, num_rows: int, task: int, num_tasks: int, precision: Precision
) -> None:
    """One task takes an equal run of the list of every band by every panel."""
    pairs = _sorted_pairs(stage.routes, num_rows * stage.top_k)
    size = pairs.num_bands[0] * stage.num_panels
    for item in range(size * task // num_tasks, size * (task + 1) // num_tasks):
        index, place = divmod(item, stage.num_panels)
        band, following = pairs.bands + 3 * index, min(item + 1, size - 1)
        upcoming = _panel(stage, pairs, following // stage.num_panels, following % stage.num_panels)
        rows = Band(band[1], band[2], address_of(pairs.tokens), 0, 0)
        multiply_band(stage, rows, _panel(stage, pairs, index, place), upcoming.address, precision)


@compiled
def experts_add(
    stage: Record, num_rows: int, task: int, num_tasks: int, precision: Precision
) -> None:
    """One task owns some columns of the residual, and adds every band's product to them.

    So no two threads write one place, and a token's experts are always summed in the same order.
    """
    pairs = _sorted_pairs(stage.routes, num_rows * stage.top_k)
    first, stop = stage.num_panels * task // num_tasks, stage.num_panels * (task + 1) // num_tasks
    for index in range(pairs.num_bands[0]):
        band = pairs.bands + 3 * index
        rows = Band(band[1], band[2], 0, address_of(pairs.tokens), address_of(pairs.weights))
        for place in range(first, stop):
            panel = _panel(stage, pairs, index, place)
            upcoming = panel.address + panel.num_bytes
            if place + 1 == stop and index + 1 < pairs.num_bands[0]:
                upcoming = _panel(stage, pairs, index + 1, first).address
            multiply_band(stage, rows, panel, upcoming, precision)


@compiled
def _panel(stage: Record, pairs: SortedPairs, band: int, place: int) -> Panel:
    matrix = at(stage.weights, INT64) + 4 * pairs.bands[3 * band]
    return Panel(place, matrix[0] + place * matrix[1], matrix[1], matrix[2], matrix[3])
