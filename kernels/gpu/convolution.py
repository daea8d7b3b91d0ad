"""The convolution before a gated DeltaNet, and the history of its inputs in a state."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from warmfleet.kernels.gpu.chunks import CHUNK, STATE_COLUMNS, StateTables
from warmfleet.kernels.interface import Recurrence


def convolve(
    inputs: Tensor,  # [tokens, PITCH]
    recurrence: Recurrence,
    pool: Tensor,  # The whole pool, as float32
    tables: StateTables[Tensor],
    shape: Any,  # A `recurrence.Shape`
) -> Tensor:  # [tokens, units, width], float32: the queries and keys normalized, and padded with 0
    heads, convolution = recurrence.heads, recurrence.convolution
    assert convolution.is_contiguous()
    units = inputs.new_empty(len(inputs), heads.num_units, heads.width, dtype=torch.float32)
    state = (pool, tables.block_ids, recurrence.layer)
    for chunks, rows in (tables.steps, 1), (tables.chunks, CHUNK):
        if chunks.numel():
            _convolve[chunks.numel() // STATE_COLUMNS.chunks, heads.num_units](
                *(inputs, convolution, units, tables.requests, chunks, *state),
                SHAPE=shape,
                ROWS=rows,
                num_warps=1 if rows == 1 else 4,
            )
    # The history moves on in a launch of its own, since several chunks may read it.
    _remember[tables.requests.numel() // STATE_COLUMNS.requests, heads.num_units](
        *(inputs, tables.requests, tables.chunks, *state), SHAPE=shape, num_warps=1
    )
    return units


@triton.jit
def find_line(
    pool: tl.tensor, block_ids: tl.tensor, state: tl.tensor, line: tl.tensor, SHAPE: tl.constexpr
) -> tl.tensor:
    """`line` counts over all layers."""
    ids = block_ids + state * SHAPE.state_blocks + line // SHAPE.lines_per_block
    within = line % SHAPE.lines_per_block * SHAPE.width
    return pool + tl.load(ids).to(tl.int64) * SHAPE.block_stride + within


@triton.jit
def _channels(unit: tl.tensor, SHAPE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """A unit's columns in a row of the inputs, and which of them are real."""
    num_keys, lane = 2 * SHAPE.num_key_heads, tl.arange(0, SHAPE.width)
    first = tl.minimum(unit, num_keys) * SHAPE.key_dim
    first += tl.maximum(unit - num_keys, 0) * SHAPE.value_dim
    return first + lane, lane < tl.where(unit < num_keys, SHAPE.key_dim, SHAPE.value_dim)


@triton.jit
def _first_history_line(layer: tl.tensor, unit: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    squares = layer * SHAPE.squares_per_layer + SHAPE.num_value_heads
    return squares * SHAPE.width + unit * (SHAPE.taps - 1)


@triton.jit(do_not_specialize=["layer"])
def _convolve(
    inputs: tl.tensor,
    convolution: tl.tensor,
    units: tl.tensor,
    requests: tl.tensor,
    chunks: tl.tensor,
    pool: tl.tensor,
    block_ids: tl.tensor,
    layer: tl.int32,
    SHAPE: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """One program convolves one unit of one chunk's tokens."""
    chunk, unit = chunks + tl.program_id(0) * 4, tl.program_id(1)
    request = tl.load(chunk)
    if request < 0:
        return
    first_token, start = (
        tl.load(requests + request * 5).to(tl.int64),
        tl.load(requests + request * 5 + 2),
    )
    index = tl.load(chunk + 1) + tl.arange(0, ROWS)  # Within the span
    in_chunk = tl.arange(0, ROWS) < tl.load(chunk + 2)
    channel, real = _channels(unit, SHAPE)
    lane, history = tl.arange(0, SHAPE.width)[None, :], _first_history_line(layer, unit, SHAPE)

    sums = tl.zeros([ROWS, tl.constexpr(SHAPE.width)], tl.float32)
    for tap in tl.static_range(tl.constexpr(SHAPE.taps)):
        seen = index + tap - (SHAPE.taps - 1)
        place = inputs + ((first_token + seen) * SHAPE.pitch)[:, None] + channel[None, :]
        x = tl.load(place, mask=(in_chunk & (seen >= 0))[:, None] & real[None, :], other=0.0)
        x = x.to(tl.float32)
        if tap < SHAPE.taps - 1:
            line = history + tl.minimum(index + tap, SHAPE.taps - 2)
            earlier = find_line(pool, block_ids, request, line, SHAPE)[:, None] + lane
            is_stored = ((seen < 0) & (start > 0))[:, None] & real[None, :]
            x += tl.load(earlier, mask=is_stored, other=0.0)
        sums += x * tl.load(convolution + channel * SHAPE.taps + tap, mask=real, other=0.0)[None, :]
    sums *= tl.sigmoid(sums)
    if unit < 2 * SHAPE.num_key_heads:
        scale = tl.where(unit < SHAPE.num_key_heads, SHAPE.query_scale, 1.0)
        sums *= (tl.rsqrt(tl.sum(sums * sums, 1) + 1e-6) * scale)[:, None]
    place = units + (((first_token + index) * SHAPE.num_units + unit) * SHAPE.width)[:, None] + lane
    tl.store(place, sums, mask=in_chunk[:, None])


@triton.jit(do_not_specialize=["layer"])
def _remember(
    inputs: tl.tensor,
    requests: tl.tensor,
    chunks: tl.tensor,
    pool: tl.tensor,
    block_ids: tl.tensor,
    layer: tl.int32,
    SHAPE: tl.constexpr,
) -> None:
    """One program writes one unit's history to the states that a request saves, and to its own."""
    request, unit = tl.program_id(0), tl.program_id(1)
    line = requests + request * 5
    length = tl.load(line + 1)
    if length < 0:
        return
    inputs += tl.load(line).to(tl.int64) * SHAPE.pitch
    start, first_chunk = tl.load(line + 2), tl.load(line + 3)
    source = (inputs, pool, block_ids, request, start, layer, unit)
    for chunk in range(first_chunk, first_chunk + tl.load(line + 4)):
        target = tl.load(chunks + chunk * 4 + 3)
        if target >= 0:
            end = tl.load(chunks + chunk * 4 + 1) + tl.load(chunks + chunk * 4 + 2)
            _write_history(source, target, end, SHAPE)
    _write_history(source, request, length, SHAPE)


@triton.jit
def _write_history(
    source: tl.tuple, target: tl.tensor, end: tl.tensor, SHAPE: tl.constexpr
) -> None:
    """Write the inputs before token `end` of the span, the oldest first: it may be in place."""
    inputs, pool, block_ids, request, start, layer, unit = source
    channel, real = _channels(unit, SHAPE)
    lane, history = tl.arange(0, SHAPE.width), _first_history_line(layer, unit, SHAPE)
    for tap in tl.static_range(tl.constexpr(SHAPE.taps - 1)):
        seen = end + tap - (SHAPE.taps - 1)
        x = tl.load(inputs + seen * SHAPE.pitch + channel, mask=real & (seen >= 0), other=0.0)
        line = history + tl.minimum(end + tap, SHAPE.taps - 2)
        earlier = find_line(pool, block_ids, request, line, SHAPE) + lane
        x = x.to(tl.float32) + tl.load(earlier, mask=real & (seen < 0) & (start > 0), other=0.0)
        tl.debug_barrier()
        tl.store(find_line(pool, block_ids, target, history + tap, SHAPE) + lane, x)
