"""What is done to each token by itself: norms, gates, rotation and the write to the pool.

In a block, a layer's part is [kv_heads, strips, 2, strip_size * head_dim]: a strip's keys and its
values are one run of memory. Each is ordered as the right side of its product, keys as
[head_dim / pair, positions, pair] and values as [positions / pair, head_dim, pair].
"""

import math

from warmfleet.kernels.cpu.simd.native import (
    E4M3,
    FLOAT32,
    INT32,
    INT64,
    Element,
    Pointer,
    Record,
    at,
    ceil_div,
    clear,
    compiled,
    copy,
    itemsize,
    local,
)
from warmfleet.kernels.cpu.simd.vectors import (
    LANES,
    LOG2_E,
    Vector,
    exp2,
    keep,
    load,
    maximum,
    minimum,
    splat,
    store,
    total,
)
from warmfleet.kernels.cpu.stage import Precision


@compiled
def norm(stage: Record, step: Record, row: int, precision: Precision) -> None:
    source = at(stage.source, FLOAT32) + row * stage.source_pitch
    target = at(stage.target, precision.operand) + row * stage.target_pitch
    rms_norm(target, source, at(stage.weights, FLOAT32), stage.width, stage.eps)


@compiled
def rms_norm(target: Pointer, source: Pointer, weight: Pointer, width: int, eps: float) -> None:
    scale = _inverse_rms(source, width, eps)
    for index in range(0, width, LANES):
        store(target + index, load(source + index) * scale * load(weight + index))


@compiled
def _inverse_rms(source: Pointer, width: int, eps: float) -> float:
    squares = splat(0.0)
    for index in range(0, width, LANES):
        x = keep(load(source + index), width - index, 0.0)
        squares = squares + x * x
    return 1 / math.sqrt(total(squares) / width + eps)


@compiled
def norm_add(stage: Record, row: int) -> None:
    source = at(stage.source, FLOAT32) + row * stage.source_pitch
    target, weight = (
        at(stage.target, FLOAT32) + row * stage.target_pitch,
        at(stage.weights, FLOAT32),
    )
    scale = _inverse_rms(source, stage.width, stage.eps)
    for index in range(0, stage.width, LANES):
        normed = load(source + index) * scale * load(weight + index)
        store(target + index, (load(target + index) + normed) * stage.scale)


@compiled
def convert(stage: Record, row: int, precision: Precision) -> None:
    source = at(stage.source, FLOAT32) + row * stage.source_pitch
    target = at(stage.target, precision.operand) + row * stage.target_pitch
    for index in range(0, stage.width, LANES):
        store(target + index, keep(load(source + index), stage.width - index, 0.0))


@compiled
def zeros(stage: Record, row: int) -> None:
    clear(at(stage.target, FLOAT32) + row * stage.target_pitch, stage.target_pitch)


@compiled
def sigmoid(x: Vector, precision: Element) -> Vector:
    return 1.0 / (exp2(minimum(x * -LOG2_E, 80.0), precision) + 1.0)


@compiled
def activated(stage: Record, gate: Vector, up: Vector, precision: Element) -> Vector:
    gate, up = minimum(gate, stage.limit), maximum(minimum(up, stage.limit), -stage.limit)
    opened = sigmoid(gate * (gate * gate * stage.cubic + stage.slope), precision) * (
        up + stage.shift
    )
    return opened if stage.is_bare else opened * gate


@compiled
def activate(stage: Record, row: int, precision: Precision) -> None:
    gates = at(stage.source, FLOAT32) + row * stage.source_pitch
    source = at(stage.other, precision.operand) + row * stage.other_pitch
    target = at(stage.target, precision.operand) + row * stage.target_pitch
    for index in range(0, stage.width, LANES):
        gate = splat(gates[0]) if stage.gate_width == 1 else load(gates + index)
        result = activated(stage, gate, load(source + index), precision.operand)
        store(target + index, keep(result, stage.width - index, 0.0))


@compiled
def pick(stage: Record, step: Record, row: int) -> None:
    """Copy one wanted row. The stage's width is a row's pitch, in 4-byte words of any type."""
    source = at(stage.source, FLOAT32) + at(step.picks, INT64)[row] * stage.width
    copy(at(stage.target, FLOAT32) + row * stage.width, source, stage.width)


@compiled
def pool_itemsize(step: Record, precision: Precision) -> int:
    return 1 if step.fp8_kv else itemsize(precision.stored)


@compiled
def find_strip(step: Record, request: int, position: int, plane: int, precision: Precision) -> int:
    """The address of the strip that starts at `position`. `plane` is layer * kv_heads + kv_head."""
    block, offset = divmod(position, step.block_size)
    if step.window:
        column, plane = divmod(plane, step.planes_per_block)
        block = block * step.row_blocks + column
    block_id = at(step.block_ids, INT32)[request * step.max_blocks + block]
    within = (plane * step.block_size + offset) * 2 * step.head_dim
    return step.kv + (block_id * step.block_pitch + within) * pool_itemsize(step, precision)


@compiled
def rotate_and_store(stage: Record, step: Record, row: int, precision: Precision) -> None:
    """Write one token's keys and values, and its queries, scaled for a softmax in base 2."""
    head_dim = step.head_dim
    request, position = at(step.requests, INT64)[row], at(step.positions, INT64)[row]
    in_text = position + at(step.origins, INT64)[request]
    angles = at(stage.rotary, FLOAT32) + in_text * ceil_div(stage.rotary_dim, 2 * LANES) * 2 * LANES
    scale = LOG2_E * stage.scale * stage.key_scale
    if stage.query_scales:
        scale *= at(stage.query_scales, FLOAT32)[in_text]
    qkv = at(stage.source, FLOAT32) + row * stage.source_pitch
    normed = local(step.head_pitch + LANES, FLOAT32)
    key = local(step.head_pitch + LANES, FLOAT32)
    queries = at(stage.target, precision.operand) + row * stage.target_pitch
    slot = position % step.strip_size
    for index in range(step.num_heads + step.num_kv_heads * stage.stores):
        source, kv_head = qkv + index * head_dim, index - step.num_heads
        if stage.weights:  # [2, head_pitch]: the queries' norm, then the keys'
            weight = at(stage.weights, FLOAT32) + (step.head_pitch if kv_head >= 0 else 0)
            rms_norm(normed, source, weight, head_dim, stage.eps)
            source = normed
        if kv_head < 0:
            _rotate(queries + index * step.head_pitch, source, angles, stage, step, scale)
            continue
        plane = stage.layer * step.num_kv_heads + kv_head
        strip = find_strip(step, request, position - slot, plane, precision)
        _rotate(key, source, angles, stage, step, 1.0)
        head = key, qkv + (index + step.num_kv_heads) * head_dim
        if step.fp8_kv:
            _store_head(stage, step, (strip, slot), head, E4M3, precision)
        else:
            _store_head(stage, step, (strip, slot), head, precision.stored, precision)


@compiled
def _store_head(
    stage: Record,
    step: Record,
    place: tuple[int, int],  # A strip's address, and a slot in it
    head: tuple[Pointer, Pointer],  # The key and the value, in float32
    element: Element,
    precision: Precision,
) -> None:
    (key, value), strip, slot = head, at(place[0], element), place[1]
    head_dim, pair = step.head_dim, 4 // itemsize(precision.operand)
    rounded = local(step.head_pitch, element)
    for column in range(0, head_dim, LANES):
        store(rounded + column, load(key + column) / stage.key_scale)
    for depth in range(0, head_dim, pair):
        copy(strip + depth * step.strip_size + slot * pair, rounded + depth, pair)
    gain = _inverse_rms(value, head_dim, stage.eps) if stage.norms_values else 1.0
    for column in range(0, head_dim, LANES):
        store(rounded + column, load(value + column) * gain / stage.value_scale)
    values = strip + (step.strip_size + slot - slot % pair) * head_dim + slot % pair
    for column in range(head_dim):
        values[column * pair] = rounded[column]


@compiled
def _rotate(
    target: Pointer, source: Pointer, angles: Pointer, stage: Record, step: Record, scale: float
) -> None:
    half = stage.rotary_dim // 2
    cosines, sines = angles, angles + ceil_div(half, LANES) * LANES
    # The three parts are written in order, because each one's last store may run into the next.
    for index in range(0, half, LANES):
        x, y = load(source + index), load(source + half + index)
        store(target + index, (x * load(cosines + index) - y * load(sines + index)) * scale)
    for index in range(0, half, LANES):
        x, y = load(source + index), load(source + half + index)
        store(target + half + index, (y * load(cosines + index) + x * load(sines + index)) * scale)
    for index in range(stage.rotary_dim, step.head_dim, LANES):
        store(target + index, load(source + index) * scale)
