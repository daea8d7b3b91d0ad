"""What is done to each token by itself: norms, rotation and the write to the pool.

In a block, a layer's part is [kv_heads, strips, 2, strip_size * head_dim]: a strip's keys and its
values are one run of memory. Each is ordered as the right side of its product, keys as
[head_dim / pair, positions, pair] and values as [positions / pair, head_dim, pair].
"""

import math

from warmfleet.kernels.cpu.simd.native import (
    FLOAT32,
    INT32,
    INT64,
    Pointer,
    Record,
    at,
    compiled,
    copy,
    itemsize,
    local,
)
from warmfleet.kernels.cpu.simd.vectors import LANES, LOG2_E, keep, load, splat, store, total
from warmfleet.kernels.cpu.stage import Precision


@compiled
def norm(stage: Record, step: Record, row: int, precision: Precision) -> None:
    source = at(stage.source, FLOAT32) + row * stage.source_pitch
    target = at(stage.target, precision.operand) + row * stage.target_pitch
    _rms_norm(target, source, at(stage.weights, FLOAT32), stage.width, step.eps)


@compiled
def _rms_norm(target: Pointer, source: Pointer, weight: Pointer, width: int, eps: float) -> None:
    squares = splat(0.0)
    for index in range(0, width, LANES):
        x = keep(load(source + index), width - index, 0.0)
        squares = squares + x * x
    scale = 1 / math.sqrt(total(squares) / width + eps)
    for index in range(0, width, LANES):
        store(target + index, load(source + index) * scale * load(weight + index))


@compiled
def pick(stage: Record, step: Record, row: int) -> None:
    """Copy one wanted row. Its width and pitches count 4-byte words, whatever it holds."""
    source = at(stage.source, FLOAT32) + at(step.picks, INT64)[row] * stage.source_pitch
    copy(at(stage.target, FLOAT32) + row * stage.target_pitch, source, stage.width)


@compiled
def find_strip(
    step: Record, request: int, position: int, plane: int, precision: Precision
) -> Pointer:
    """Find the strip that starts at `position`. `plane` is layer * kv_heads + kv_head."""
    block, offset = divmod(position, step.block_size)
    block_id = at(step.block_ids, INT32)[request * step.max_blocks + block]
    within = (plane * step.block_size + offset) * 2 * step.head_dim
    return at(step.kv, precision.stored) + block_id * step.block_pitch + within


@compiled
def rotate_and_store(stage: Record, step: Record, row: int, precision: Precision) -> None:
    """Write one token's keys and values, and its queries, scaled for a softmax in base 2."""
    head_dim, pair = step.head_dim, 4 // itemsize(precision.operand)
    request, position = at(step.requests, INT64)[row], at(step.positions, INT64)[row]
    angles = at(step.rotary, FLOAT32) + position * step.head_pitch
    qkv = at(stage.source, FLOAT32) + row * stage.source_pitch
    normed, head = local(step.head_pitch + LANES, FLOAT32), local(step.head_pitch, precision.stored)
    queries = at(stage.target, precision.operand) + row * stage.target_pitch
    slot = position % step.strip_size
    for index in range(step.num_heads + step.num_kv_heads):
        source, kv_head = qkv + index * head_dim, index - step.num_heads
        if stage.weights:  # [2, head_pitch]: the queries' norm, then the keys'
            weight = at(stage.weights, FLOAT32) + (step.head_pitch if kv_head >= 0 else 0)
            _rms_norm(normed, source, weight, head_dim, step.eps)
            source = normed
        if kv_head < 0:
            scale = LOG2_E / math.sqrt(head_dim)
            _rotate(queries + index * step.head_pitch, source, angles, step, scale)
            continue
        plane = stage.layer * step.num_kv_heads + kv_head
        strip = find_strip(step, request, position - slot, plane, precision)
        _rotate(head, source, angles, step, 1.0)
        for depth in range(0, head_dim, pair):
            copy(strip + depth * step.strip_size + slot * pair, head + depth, pair)
        source = qkv + (index + step.num_kv_heads) * head_dim
        for column in range(0, head_dim, LANES):
            store(head + column, load(source + column))
        values = strip + (step.strip_size + slot - slot % pair) * head_dim + slot % pair
        for column in range(head_dim):
            values[column * pair] = head[column]


@compiled
def _rotate(target: Pointer, source: Pointer, angles: Pointer, step: Record, scale: float) -> None:
    half = step.head_dim // 2
    cosines, sines = angles, angles + step.head_pitch // 2
    # The first half is finished first, because its last store may run over into the second.
    for index in range(0, half, LANES):
        x, y = load(source + index), load(source + half + index)
        store(target + index, (x * load(cosines + index) - y * load(sines + index)) * scale)
    for index in range(0, half, LANES):
        x, y = load(source + index), load(source + half + index)
        store(target + half + index, (y * load(cosines + index) + x * load(sines + index)) * scale)
