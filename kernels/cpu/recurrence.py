"""The gated DeltaNet. One task takes one request and one key head, with that one's value heads.

A head's matrix is stored as slices of 32 columns, which are independent of each other, and a slice
stays in the first-level cache while a run of tokens passes through it. One sweep over a slice both
applies the last token's correction and reads it with this token's key and query. That is four
operations for each element, where the chunked form of a GPU needs three and its triangles besides,
so prefill and decode are the same code here.
"""

import math
from typing import NamedTuple

import numpy as np

from warmfleet.kernels.cpu.rowwise import rms_norm, sigmoid
from warmfleet.kernels.cpu.simd.native import (
    FLOAT32,
    INT32,
    INT64,
    Pointer,
    Record,
    at,
    ceil_div,
    clear,
    compiled,
    copy,
    local,
    prefetch,
)
from warmfleet.kernels.cpu.simd.vectors import LANES, Vector, keep, load, splat, store, total
from warmfleet.kernels.cpu.stage import Precision

RUN = 32  # Tokens
SLICE = 2 * LANES  # Columns


class Run(NamedTuple):
    """Some tokens of one request. Each buffer has a line for every token."""

    request: int
    row: int  # Of the first token
    length: int
    queries: Pointer
    keys: Pointer
    values: Pointer  # One value head's, and then its outputs


@compiled
def recur(stage: Record, step: Record, task: int, precision: Precision) -> None:
    request, key_head = divmod(task, stage.num_key_heads)
    span, size = at(step.spans, INT64) + 5 * request, RUN * stage.line_width
    row, position, stop, save, last_save = span[0], span[1], span[2], span[3], span[4]
    lines = local(3 * size, FLOAT32)
    if position == 0:
        _copy_state(stage, step, key_head, request, -1)
    while position < stop:
        saved_at = at(step.saves, INT64)[save] if save < last_save else stop + 1
        count = min(RUN, stop - position, saved_at - position)
        run = Run(request, row, count, lines, lines + size, lines + 2 * size)
        _take_run(stage, step, key_head, run, precision)
        row, position = row + count, position + count
        if position == saved_at:
            _copy_state(stage, step, key_head, step.num_requests + save, request)
            save += 1


@compiled
def _take_run(stage: Record, step: Record, key_head: int, run: Run, precision: Precision) -> None:
    width, group = stage.line_width, stage.num_value_heads // stage.num_key_heads
    _convolve(stage, step, run, key_head, run.queries)
    _convolve(stage, step, run, stage.num_key_heads + key_head, run.keys)
    # For each token: query · key, the fade, and how strongly it writes
    numbers = local(3 * RUN, FLOAT32)
    for token in range(run.length):
        query, key = run.queries + token * width, run.keys + token * width
        _normalize(query, stage.key_dim, 1 / math.sqrt(stage.key_dim))
        _normalize(key, stage.key_dim, 1.0)
        numbers[3 * token] = _dot(query, key, stage.key_dim)
    for head in range(key_head * group, (key_head + 1) * group):
        _convolve(stage, step, run, 2 * stage.num_key_heads + head, run.values)
        _read_gates(stage, run, head, numbers)
        square = _line(stage, step, run.request, head * width)
        num_slices = ceil_div(stage.value_dim, SLICE)
        for index in range(num_slices):
            own = square + index * width * SLICE
            upcoming = own + width * SLICE
            if index + 1 == num_slices:
                upcoming = _line(
                    stage, step, run.request, min(head + 1, stage.num_value_heads - 1) * width
                )
            _sweep(stage, run, (own, upcoming), index * SLICE, numbers)
        _finish(stage, run, head, precision)


@compiled
def _line(stage: Record, step: Record, state: int, line: int) -> Pointer:
    """Find one of this layer's lines in a state."""
    block, within = divmod(stage.first_line + line, step.lines_per_block)
    block_id = at(step.states, INT32)[state * step.state_blocks + block]
    return at(step.kv + block_id * step.block_bytes, FLOAT32) + within * stage.line_width


@compiled
def _history_line(stage: Record, unit: int, tap: int) -> int:
    return stage.num_value_heads * stage.line_width + unit * (stage.taps - 1) + tap


@compiled
def _copy_state(stage: Record, step: Record, key_head: int, target: int, source: int) -> None:
    """Copy this task's part of a state, or with a source of -1 clear it."""
    width, group = stage.line_width, stage.num_value_heads // stage.num_key_heads
    for index in range(-2, group):  # The query, the key, and then the values
        head = key_head * group + index
        unit = (2 + min(index, 0)) * stage.num_key_heads + (key_head if index < 0 else head)
        for tap in range(stage.taps - 1):
            _copy_floats(stage, step, target, source, _history_line(stage, unit, tap), width)
        if index >= 0:
            _copy_floats(stage, step, target, source, head * width, width * width)


@compiled
def _copy_floats(
    stage: Record, step: Record, target: int, source: int, line: int, size: int
) -> None:
    if source < 0:
        clear(_line(stage, step, target, line), size)
    else:
        copy(_line(stage, step, target, line), _line(stage, step, source, line), size)


@compiled
def _convolve(stage: Record, step: Record, run: Run, unit: int, target: Pointer) -> None:
    """Write one unit's lines for a run, and move its history on."""
    width, depth, num_keys = stage.line_width, stage.taps - 1, 2 * stage.num_key_heads
    dim = stage.key_dim if unit < num_keys else stage.value_dim
    offset = min(unit, num_keys) * stage.key_dim + max(unit - num_keys, 0) * stage.value_dim
    seen = local((depth + run.length) * width, FLOAT32)
    for tap in range(depth):
        stored = _line(stage, step, run.request, _history_line(stage, unit, tap))
        copy(seen + tap * width, stored, width)
    weights = at(stage.convolution, FLOAT32) + unit * stage.taps * width
    for token in range(run.length):
        source = at(stage.source, FLOAT32) + (run.row + token) * stage.source_pitch + offset
        for column in range(0, width, LANES):
            own = keep(load(source + min(column, dim)), dim - column, 0.0)
            store(seen + (depth + token) * width + column, own)
            sums = own * load(weights + depth * width + column)
            for tap in range(depth):
                earlier = load(seen + (token + tap) * width + column)
                sums = sums + earlier * load(weights + tap * width + column)
            store(target + token * width + column, sums * sigmoid(sums, FLOAT32))
    for tap in range(depth):
        stored = _line(stage, step, run.request, _history_line(stage, unit, tap))
        copy(stored, seen + (run.length + tap) * width, width)


@compiled
def _dot(left: Pointer, right: Pointer, dim: int) -> float:
    sums = splat(0.0)
    for column in range(0, dim, LANES):
        sums = sums + load(left + column) * load(right + column)
    return total(sums)


@compiled
def _normalize(line: Pointer, dim: int, scale: float) -> None:
    factor = scale / math.sqrt(_dot(line, line, dim) + 1e-6)
    for column in range(0, dim, LANES):
        store(line + column, load(line + column) * factor)


@compiled
def _read_gates(stage: Record, run: Run, head: int, numbers: Pointer) -> None:
    num_heads, decays = stage.num_value_heads, at(stage.decays, FLOAT32)
    first = 2 * (stage.num_key_heads * stage.key_dim + num_heads * stage.value_dim) + head
    for token in range(run.length):
        source = at(stage.source, FLOAT32) + (run.row + token) * stage.source_pitch + first
        pace = source[num_heads] + decays[num_heads + head]
        softplus = max(pace, 0.0) + math.log1p(math.exp(-abs(pace)))
        # The floor keeps slow denormal numbers out of the matrix.
        numbers[3 * token + 1] = np.float32(math.exp(max(-decays[head] * softplus, -40.0)))
        numbers[3 * token + 2] = np.float32(1 / (1 + math.exp(-source[0])))


@compiled
def _sweep(
    stage: Record, run: Run, slices: tuple[Pointer, Pointer], column: int, numbers: Pointer
) -> None:
    """Take one slice through a run. Each token's values become its outputs."""
    (own, upcoming), width, dim = slices, stage.line_width, stage.key_dim
    low = high = splat(0.0)  # The last token's correction
    for token in range(run.length):
        key, query = run.keys + token * width, run.queries + token * width
        by_key_low = by_key_high = by_query_low = by_query_high = splat(0.0)
        last_key, last_fade = key + -width, numbers[3 * max(token - 1, 0) + 1]
        for depth in range(dim):
            place = own + depth * SLICE
            first, second = load(place), load(place + LANES)
            if token:
                first = first * last_fade + low * last_key[depth]
                second = second * last_fade + high * last_key[depth]
                store(place, first)
                store(place + LANES, second)
            by_key_low, by_key_high = (
                by_key_low + first * key[depth],
                by_key_high + second * key[depth],
            )
            by_query_low = by_query_low + first * query[depth]
            by_query_high = by_query_high + second * query[depth]
        values = run.values + token * width + column
        low = _correct(values, by_key_low, by_query_low, numbers + 3 * token)
        high = _correct(values + LANES, by_key_high, by_query_high, numbers + 3 * token)
    key, fade = run.keys + (run.length - 1) * width, numbers[3 * run.length - 2]
    for depth in range(dim):
        place = own + depth * SLICE
        prefetch(upcoming + depth * SLICE)
        prefetch(upcoming + depth * SLICE + LANES)
        store(place, load(place) * fade + low * key[depth])
        store(place + LANES, load(place + LANES) * fade + high * key[depth])


@compiled
def _correct(values: Pointer, by_key: Vector, by_query: Vector, numbers: Pointer) -> Vector:
    """Return what a token adds along its key, and replace its values by what its query reads."""
    overlap, fade, strength = numbers[0], numbers[1], numbers[2]
    correction = (load(values) - by_key * fade) * strength
    store(values, by_query * fade + correction * overlap)
    return correction


@compiled
def _finish(stage: Record, run: Run, head: int, precision: Precision) -> None:
    """Norm and gate a head's outputs. No store may run over: the next head is another task's."""
    dim, result = stage.value_dim, local(stage.line_width, precision.operand)
    gates = 2 * stage.num_key_heads * stage.key_dim + (stage.num_value_heads + head) * dim
    for token in range(run.length):
        row, line = run.row + token, run.values + token * stage.line_width
        rms_norm(line, line, at(stage.weights, FLOAT32), dim, stage.eps)
        source = at(stage.source, FLOAT32) + row * stage.source_pitch + gates
        for column in range(0, dim, LANES):
            gate = load(source + column)
            store(result + column, load(line + column) * gate * sigmoid(gate, precision.operand))
        target = at(stage.target, precision.operand) + row * stage.target_pitch + head * dim
        copy(target, result, dim)
        if head + 1 == stage.num_value_heads:
            clear(target + dim, 1)  # A product reads whole pairs.
