"""Paged attention. One task takes one piece of the plan and one KV head.

Its rows are the piece's tokens times the query heads of that KV head. It walks the keys in chunks,
and each chunk gives a row a *partial*: the weighted sum of values, the sum of weights and the
highest score. Partials are folded together with an online softmax, as in FlashAttention.

Chunks lie at fixed positions of the text, and a row's partials are folded from first to last. So a
token's result has the same bits in every plan. The piece that leads folds as it goes; the others
leave each chunk's partial for `merge`.
"""

import math

import numpy as np

from warmfleet.kernels.cpu.plan import CHUNK, PIECE_FIELDS
from warmfleet.kernels.cpu.rowwise import find_strip, pool_itemsize
from warmfleet.kernels.cpu.simd.native import (
    E4M3,
    FLOAT32,
    INT64,
    Pointer,
    Record,
    address_of,
    at,
    ceil_div,
    clear,
    compiled,
    copy,
    itemsize,
    local,
)
from warmfleet.kernels.cpu.simd.tile import TILE_COLUMNS, TILE_ROWS, Rows, Walk, multiply
from warmfleet.kernels.cpu.simd.vectors import (
    LANES,
    LOG2_E,
    exp2,
    keep,
    largest,
    load,
    maximum,
    splat,
    store,
    total,
    widen,
)
from warmfleet.kernels.cpu.stage import Precision

STRIPS = CHUNK // LANES
NO_SCORE = -1e30
MASS, PEAK = 0, 1  # In a partial, after its sum of values


@compiled
def attend(stage: Record, step: Record, task: int, precision: Precision) -> None:
    first_entry, num_entries, request, start, stop, leads = _piece(step, task)
    group, pitch = step.num_heads // step.num_kv_heads, step.head_pitch
    num_rows, first_head = num_entries * group, task % step.num_kv_heads * group
    tokens, phase = at(step.entry_rows, INT64) + first_entry, at(step.origins, INT64)[request]
    phase -= phase % LANES  # With it, positions count as in the text.
    queries, limits = local(num_rows * pitch, precision.operand), local(num_rows, INT64)
    targets = local(num_rows, INT64)  # The address of the partial into which each row folds
    for row in range(num_rows):
        token, head = tokens[row // group], first_head + row % group
        source = at(stage.source, precision.operand) + token * stage.source_pitch
        copy(queries + row * pitch, source + head * pitch, pitch)
        limits[row] = at(step.positions, INT64)[token] + 1
        if leads:
            targets[row] = _begin_partial(step, at(step.partial_bounds, INT64)[token], head)

    # The addresses of this chunk's keys, then its values, strip by strip; and of the next chunk.
    table, upcoming = local(2 * STRIPS, INT64), local(STRIPS, INT64)
    copies = local(2 * CHUNK * step.head_dim + TILE_COLUMNS * 2, precision.stored)
    # Blocks lie at strides that collide in the caches, so a chunk that is read often is copied.
    in_place = num_rows <= 2 * TILE_ROWS and step.strip_size == LANES and step.head_dim == pitch
    in_place = in_place and not step.fp8_kv  # Its elements are widened as they are copied.
    _locate(upcoming, stage, step, task, start, precision)
    for chunk in range((phase + start) // CHUNK, ceil_div(phase + stop, CHUNK)):
        position = max(chunk * CHUNK - phase, start)
        count = min((chunk + 1) * CHUNK - phase, stop) - position
        for row in range(0 if leads else num_rows):
            if limits[row] > position:
                num_later = (phase + limits[row] - 1) // CHUNK - chunk
                last = at(step.partial_bounds, INT64)[tokens[row // group] + 1] - 1
                targets[row] = _begin_partial(step, last - num_later, first_head + row % group)
        for strip in range(ceil_div(count, TILE_COLUMNS) * 2):
            keys = at(upcoming[strip], precision.stored)
            values = keys + LANES * step.head_dim
            if not in_place or 0 < count - strip * LANES < LANES:
                keys = copies + strip * LANES * step.head_dim
                values = keys + CHUNK * step.head_dim
                _copy_strip((keys, values), stage, step, task, position + strip * LANES, precision)
            table[strip], table[STRIPS + strip] = address_of(keys), address_of(values)
        if position + count < stop:
            _locate(upcoming, stage, step, task, position + count, precision)
        elif task + 1 < step.num_pieces * step.num_kv_heads:
            _locate(upcoming, stage, step, task + 1, _piece(step, task + 1)[3], precision)
        rows = (queries, limits, targets, num_rows)
        _attend_chunk(rows, (table, upcoming, position, count, in_place), step, precision)


@compiled
def _piece(step: Record, task: int) -> tuple[int, int, int, int, int, int]:
    piece = at(step.pieces, INT64) + task // step.num_kv_heads * PIECE_FIELDS
    return piece[0], piece[1], piece[2], piece[3], piece[4], piece[5]


@compiled
def _partial(step: Record, index: int, head: int) -> Pointer:
    return at(step.partials, FLOAT32) + (index * step.num_heads + head) * (step.head_pitch + LANES)


@compiled
def _begin_partial(step: Record, index: int, head: int) -> int:
    partial = _partial(step, index, head)
    clear(partial, step.head_pitch + LANES)
    partial[step.head_pitch + PEAK] = NO_SCORE
    return address_of(partial)


@compiled
def _locate(
    table: Pointer, stage: Record, step: Record, task: int, position: int, precision: Precision
) -> None:
    """List a chunk's strips where they lie in the pool. Past the piece's end, repeat the last."""
    _, _, request, _, stop, _ = _piece(step, task)
    plane = stage.layer * step.num_kv_heads + task % step.num_kv_heads
    for strip in range(STRIPS):
        start = min(position + strip * LANES, (stop - 1) // LANES * LANES)
        table[strip] = find_strip(step, request, start, plane, precision)


@compiled
def _copy_strip(
    targets: tuple[Pointer, Pointer],
    stage: Record,
    step: Record,
    task: int,
    position: int,
    precision: Precision,
) -> None:
    """Assemble 16 positions' keys and values. Values past the end become 0: they may be NaN."""
    _, _, request, _, stop, _ = _piece(step, task)
    plane = stage.layer * step.num_kv_heads + task % step.num_kv_heads
    head_dim, size, pair = step.head_dim, step.strip_size, 4 // itemsize(precision.operand)
    (keys, values), count = targets, max(0, min(LANES, stop - position))
    widened = local(step.fp8_kv * 2 * size * head_dim + LANES, precision.stored)
    for slot in range(0, count, size):
        source = at(find_strip(step, request, position + slot, plane, precision), precision.stored)
        if step.fp8_kv:
            _widen(widened, address_of(source), 2 * size * head_dim)
            source = widened
        if size == LANES:
            copy(keys, source, LANES * head_dim)
        else:
            for depth in range(0, head_dim, pair):
                copy(keys + depth * LANES + slot * pair, source + depth * size, size * pair)
        copy(values + slot * head_dim, source + size * head_dim, size * head_dim)
    whole = ceil_div(count, pair) * pair
    clear(values + whole * head_dim, (LANES - whole) * head_dim)
    if whole > count:
        for column in range(head_dim):
            clear(values + (count - 1) * head_dim + column * pair + 1, 1)


@compiled
def _widen(target: Pointer, address: int, count: int) -> None:
    """Read e4m3, and no byte past the last: the pool may end there."""
    source, tail, whole = at(address, E4M3), local(LANES, E4M3), count // LANES * LANES
    for index in range(0, whole, LANES):
        widen(target + index, source + index)
    if whole < count:
        copy(tail, source + whole, count - whole)
        widen(target + whole, tail)


@compiled
def _attend_chunk(
    rows: tuple[Pointer, Pointer, Pointer, int],
    chunk: tuple[Pointer, Pointer, int, int, bool],
    step: Record,
    precision: Precision,
) -> None:
    queries, limits, targets, num_rows = rows
    table, upcoming, position, count, in_place = chunk
    pitch, pair, stored = step.head_pitch, 4 // itemsize(precision.operand), precision.stored
    half_bytes, value_bytes = (
        LANES * pair * itemsize(stored),
        step.head_dim * pair * itemsize(stored),
    )
    scores = local(TILE_ROWS * CHUNK, FLOAT32)
    weights = local(TILE_ROWS * CHUNK, precision.operand)
    sums = local(TILE_ROWS * (pitch + LANES), FLOAT32)  # A tile's partials for this chunk
    # The next chunk is prefetched in order, at the pace at which this one is used.
    pace = LANES * pair * pool_itemsize(step, precision) // (1 if num_rows <= 2 * TILE_ROWS else 4)
    strip_bytes = 2 * LANES * step.head_dim * pool_itemsize(step, precision)
    cursor = (0, 0)
    for top in range(0, num_rows, TILE_ROWS):
        height, num_strips = min(TILE_ROWS, num_rows - top), 0
        for row in range(top, top + height):
            num_strips = max(
                num_strips, ceil_div(max(min(limits[row] - position, count), 0), LANES)
            )
        if num_strips == 0:
            continue
        left, num_steps = Rows(queries + top * pitch, pitch), step.head_dim // pair
        for strip in range(0, num_strips, 2):
            keys = Walk(at(table[strip], stored), table[strip + 1] - table[strip], half_bytes)
            ahead, cursor = _look_ahead(upcoming, cursor, pace, num_steps, strip_bytes)
            output = Rows(scores + strip * LANES, CHUNK)
            multiply(output, False, left, height, keys, ahead, num_steps)
        for row in range(height):
            visible = min(limits[top + row] - position, count)
            if step.window:
                for index in range(min(limits[top + row] - step.window - position, visible)):
                    scores[row * CHUNK + index] = np.float32(-math.inf)
            line = (scores + row * CHUNK, weights + row * CHUNK, visible, num_strips * LANES)
            _exponentiate(line, sums + row * (pitch + LANES) + pitch, precision)
        run = 1 if in_place else num_strips  # Copied values lie end to end.
        for strip in range(0, num_strips, run):
            left, num_steps = Rows(weights + strip * LANES, CHUNK), run * LANES // pair
            for column in range(0, pitch, TILE_COLUMNS):
                start = at(table[STRIPS + strip], stored) + column * pair
                ahead, cursor = _look_ahead(upcoming, cursor, pace, num_steps, strip_bytes)
                output, values = (
                    Rows(sums + column, pitch + LANES),
                    Walk(start, half_bytes, value_bytes),
                )
                multiply(output, strip > 0, left, height, values, ahead, num_steps)
        for row in range(height):
            if limits[top + row] > position:
                _fold(at(targets[top + row], FLOAT32), sums + row * (pitch + LANES), pitch)


@compiled
def _look_ahead(
    strips: Pointer, cursor: tuple[int, int], pace: int, num_steps: int, strip_bytes: int
) -> tuple[Walk, tuple[int, int]]:
    """Return what to prefetch during some steps, and the (strip, byte) at which that ends."""
    strip, offset = cursor
    if strip == STRIPS:
        return Walk(at(address_of(strips), FLOAT32), 0, 0), cursor
    ahead = Walk(at(strips[strip] + offset, FLOAT32), pace, 2 * pace)
    offset += 2 * pace * num_steps
    return ahead, (strip, offset) if offset < strip_bytes else (strip + 1, 0)


@compiled
def _exponentiate(
    line: tuple[Pointer, Pointer, int, int], totals: Pointer, precision: Precision
) -> None:
    """Turn one row's scores into weights, of which the hidden ones are exactly 0."""
    scores, weights, visible, width = line
    for index in range(max(visible, 0) // LANES * LANES, width, LANES):
        store(scores + index, keep(load(scores + index), visible - index, -math.inf))
    highest = splat(NO_SCORE)
    for index in range(0, width, LANES):
        highest = maximum(highest, load(scores + index))
    peak, mass = largest(highest), splat(0.0)
    for index in range(0, width, LANES):
        weight = exp2(load(scores + index) - peak, precision.operand)
        store(weights + index, weight)
        mass = mass + weight
    store(totals, keep(splat(total(mass)), MASS + 1, peak))


@compiled
def _fold(target: Pointer, source: Pointer, pitch: int) -> None:
    """Add one partial to another, on the scale of the higher peak. An empty one changes no bit."""
    higher, lower = target, source
    if source[pitch + PEAK] > target[pitch + PEAK]:
        higher, lower = source, target
    peak = higher[pitch + PEAK]
    shrink = exp2(lower[pitch + PEAK] - peak, FLOAT32)
    for index in range(0, pitch, LANES):
        store(target + index, load(lower + index) * shrink + load(higher + index))
    store(target + pitch, keep(load(lower + pitch) * shrink + load(higher + pitch), MASS + 1, peak))


@compiled
def merge(stage: Record, step: Record, row: int, precision: Precision) -> None:
    pitch, bounds = step.head_pitch, at(step.partial_bounds, INT64) + row
    target = at(stage.target, precision.operand) + row * stage.target_pitch
    sink = local(pitch + LANES, FLOAT32)
    clear(sink, pitch + LANES)
    for head in range(step.num_heads):
        whole = _partial(step, bounds[0], head)
        for index in range(bounds[0] + 1, bounds[1]):
            _fold(whole, _partial(step, index, head), pitch)
        if stage.sinks:
            sink[pitch + MASS], sink[pitch + PEAK] = 1.0, at(stage.sinks, FLOAT32)[head] * LOG2_E
            _fold(whole, sink, pitch)
        scale = stage.value_scale / whole[pitch + MASS]
        for column in range(0, step.head_dim, LANES):
            store(target + head * step.head_dim + column, load(whole + column) * scale)
