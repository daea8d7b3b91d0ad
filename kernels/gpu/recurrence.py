"""The gated DeltaNet: one kernel for a lone token, and the chunked form for more.

Within a chunk, token i adds `u[i]` along its key to the faded matrix S, where

    recalled[i] = k[i] @ S * fade(0, i) + sum(k[i] @ k[j] * fade(j, i) * u[j] for j < i)
    u[i] = strength[i] * (v[i] - recalled[i])

That is a triangular system, whose inverse does not depend on S. So `_prepare` inverts it for all
chunks at once, and `_scan` then takes each S through its chunks with matrix products alone. The
columns of S are independent, and are divided among programs.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from warmfleet.kernels.gpu.chunks import CHUNK, STATE_COLUMNS
from warmfleet.kernels.gpu.convolution import convolve, find_line
from warmfleet.kernels.gpu.plan import GpuPlan
from warmfleet.kernels.interface import Recurrence
from warmfleet.kernels.layout import lines_per_block

COLUMNS = 32  # Of S, for one program


class Shape(NamedTuple):
    """The kernels' constants. The first eight are those of `DeltaHeads`."""

    num_key_heads: int
    num_value_heads: int
    key_dim: int
    value_dim: int
    taps: int
    num_units: int
    width: int
    squares_per_layer: int
    query_scale: float
    pitch: int  # Of the inputs
    state_blocks: int
    lines_per_block: int
    block_stride: int  # In float32


def recur(inputs: Tensor, recurrence: Recurrence, kv: Tensor, plan: GpuPlan) -> Tensor:
    heads, tables, pool = recurrence.heads, plan.recurrent, kv.view(torch.float32)
    assert tables is not None and inputs.is_contiguous() and kv.is_contiguous()
    shape = Shape(
        *(*heads, heads.num_units, heads.width, heads.squares_per_layer, heads.key_dim**-0.5),
        *(inputs.shape[1], plan.state_blocks, lines_per_block(kv, heads), pool.stride(0)),
    )
    units = convolve(inputs, recurrence, pool, tables, shape)
    read = units.new_empty(len(inputs), heads.num_value_heads, heads.width)
    gates = (inputs, recurrence.decay_rates, recurrence.decay_biases)
    state = (pool, tables.block_ids, recurrence.layer)
    by_slice = (heads.num_value_heads, -(-heads.value_dim // COLUMNS))
    if num_steps := tables.steps.numel() // STATE_COLUMNS.steps:
        _step[num_steps, *by_slice](
            units, read, tables.requests, tables.steps, *gates, *state, shape, COLUMNS, num_warps=4
        )
    if num_chunks := tables.chunks.numel() // STATE_COLUMNS.chunks:
        precision = "ieee" if inputs.dtype == torch.float32 else "tf32"
        triangles = units.new_empty(num_chunks, heads.num_value_heads, 2 * CHUNK + 1, CHUNK)
        work = (units, triangles, tables.requests, tables.chunks)
        _prepare[num_chunks, heads.num_value_heads](
            *work, *gates, shape, CHUNK, precision, num_warps=4
        )
        _scan[tables.scans.numel(), *by_slice](
            *(*work, tables.scans, read, *state, shape, COLUMNS, CHUNK, precision),
            num_warps=8,
            num_stages=1,
        )
    output = inputs.new_empty(len(inputs), heads.values)
    _norm_and_gate[len(inputs), -(-heads.num_value_heads // 8)](
        read, inputs, recurrence.norm.weight, output, recurrence.norm.eps, shape, 8, num_warps=4
    )
    return output


@triton.jit
def _gates(
    gates: tl.tuple, token: tl.tensor, head: tl.tensor, SHAPE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """How strongly a token writes, and the logarithm of its fade."""
    inputs, rates, biases = gates
    place = inputs + token * SHAPE.pitch + (SHAPE.pitch - 2 * SHAPE.num_value_heads) + head
    pace = tl.load(place + SHAPE.num_value_heads).to(tl.float32) + tl.load(biases + head)
    softplus = tl.maximum(pace, 0.0) + tl.log(1 + tl.exp(-tl.abs(pace)))
    return tl.sigmoid(tl.load(place).to(tl.float32)), -tl.load(rates + head) * softplus


@triton.jit
def _units_of(
    units: tl.tensor, token: tl.tensor, head: tl.tensor, SHAPE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Where a value head's query, key and value start."""
    row = units + token * (SHAPE.num_units * SHAPE.width)
    query = row + head // (SHAPE.num_value_heads // SHAPE.num_key_heads) * SHAPE.width
    value = row + (2 * SHAPE.num_key_heads + head) * SHAPE.width
    return query, query + SHAPE.num_key_heads * SHAPE.width, value


@triton.jit
def _slice_of(
    pool: tl.tensor,
    block_ids: tl.tensor,
    state: tl.tensor,
    layer: tl.tensor,
    SHAPE: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:  # [width, COLUMNS]: this program's part of its head's S
    line = (layer * SHAPE.squares_per_layer + tl.program_id(1)) * SHAPE.width
    square = find_line(pool, block_ids, state, line, SHAPE) + tl.program_id(2) * COLUMNS
    return (
        square + tl.arange(0, SHAPE.width)[:, None] * SHAPE.width + tl.arange(0, COLUMNS)[None, :]
    )


@triton.jit(do_not_specialize=["layer"])
def _step(
    units: tl.tensor,
    read: tl.tensor,
    requests: tl.tensor,
    steps: tl.tensor,
    inputs: tl.tensor,
    rates: tl.tensor,
    biases: tl.tensor,
    pool: tl.tensor,
    block_ids: tl.tensor,
    layer: tl.int32,
    SHAPE: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """One program takes some columns of one head's S through one token."""
    request, head = tl.load(steps + tl.program_id(0) * 4), tl.program_id(1)
    if request < 0:
        return
    token, start = tl.load(requests + request * 5).to(tl.int64), tl.load(requests + request * 5 + 2)
    depth, column = tl.arange(0, SHAPE.width), tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)
    query, key, value = _units_of(units, token, head, SHAPE)
    strength, log_fade = _gates((inputs, rates, biases), token, head, SHAPE)
    place = _slice_of(pool, block_ids, request, layer, SHAPE, COLUMNS)

    matrix = tl.load(place, mask=start > 0, other=0.0) * tl.exp(log_fade)
    along = tl.load(key + depth)[:, None]
    matrix += along * (strength * (tl.load(value + column) - tl.sum(matrix * along, 0)))[None, :]
    tl.store(place, matrix)
    result = tl.sum(matrix * tl.load(query + depth)[:, None], 0)
    tl.store(read + (token * SHAPE.num_value_heads + head) * SHAPE.width + column, result)


@triton.jit
def _tokens_of(
    requests: tl.tensor, chunk: tl.tensor, CHUNK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A chunk's tokens, of which the spare ones repeat the last, and which of them are real."""
    first = tl.load(requests + tl.load(chunk) * 5).to(tl.int64) + tl.load(chunk + 1)
    index, count = tl.arange(0, CHUNK), tl.load(chunk + 2)
    return first + tl.minimum(index, count - 1), index < count


@triton.jit
def _prepare(
    units: tl.tensor,
    triangles: tl.tensor,
    requests: tl.tensor,
    chunks: tl.tensor,
    inputs: tl.tensor,
    rates: tl.tensor,
    biases: tl.tensor,
    SHAPE: tl.constexpr,
    CHUNK: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """One program writes, for one head of one chunk, the inverse, the scores and the log fades."""
    chunk, head = chunks + tl.program_id(0) * 4, tl.program_id(1)
    if tl.load(chunk) < 0:
        return
    token, real = _tokens_of(requests, chunk, CHUNK)
    strength, log_fade = _gates((inputs, rates, biases), token, head, SHAPE)
    strength = tl.where(real, strength, 0.0)  # A spare token neither writes nor fades.
    # Below this floor nothing is left anyway, and larger sums would round their differences.
    log_fades = tl.cumsum(tl.where(real, tl.maximum(log_fade, -20.0), 0.0), 0)
    row, column = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    fades = tl.where(
        row >= column, tl.exp(tl.minimum(log_fades[:, None] - log_fades[None, :], 0.0)), 0.0
    )

    query, key, _ = _units_of(units, token, head, SHAPE)
    overlaps, scores = tl.zeros([CHUNK, CHUNK], tl.float32), tl.zeros([CHUNK, CHUNK], tl.float32)
    for first in range(0, SHAPE.width, 32):
        keys = tl.load(key[:, None] + first + tl.arange(0, 32)[None, :])
        queries = tl.load(query[:, None] + first + tl.arange(0, 32)[None, :])
        overlaps = tl.dot(keys, tl.trans(keys), overlaps, input_precision=PRECISION)
        scores = tl.dot(queries, tl.trans(keys), scores, input_precision=PRECISION)
    lower = tl.where(row > column, overlaps * fades * strength[:, None], 0.0)

    # Invert diagonal blocks that double in size. A power series would overflow on equal keys.
    inverse, size = tl.where(row == column, 1.0, 0.0), 1
    while size < CHUNK:
        joins = tl.where(row // size == (column // size ^ 1), lower, 0.0)
        joins = tl.dot(joins, inverse, input_precision=PRECISION)
        inverse -= tl.dot(inverse, joins, input_precision=PRECISION)
        size *= 2

    triangles += (
        (tl.program_id(0).to(tl.int64) * SHAPE.num_value_heads + head) * (2 * CHUNK + 1) * CHUNK
    )
    tl.store(triangles + row * CHUNK + column, inverse * strength[None, :])
    tl.store(triangles + (CHUNK + row) * CHUNK + column, scores * fades)
    tl.store(triangles + 2 * CHUNK * CHUNK + tl.arange(0, CHUNK), log_fades)


@triton.jit(do_not_specialize=["layer"])
def _scan(
    units: tl.tensor,
    triangles: tl.tensor,
    requests: tl.tensor,
    chunks: tl.tensor,
    scans: tl.tensor,
    read: tl.tensor,
    pool: tl.tensor,
    block_ids: tl.tensor,
    layer: tl.int32,
    SHAPE: tl.constexpr,
    COLUMNS: tl.constexpr,
    CHUNK: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """One program takes some columns of one head's S through all of one request's chunks."""
    request, head = tl.load(scans + tl.program_id(0)), tl.program_id(1)
    if request < 0:
        return
    line = requests + request * 5
    first_chunk, num_chunks = tl.load(line + 3), tl.load(line + 4)
    index, depth = tl.arange(0, CHUNK), tl.arange(0, SHAPE.width)[None, :]
    square = index[:, None] * CHUNK + index[None, :]
    column = tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    own = _slice_of(pool, block_ids, request, layer, SHAPE, COLUMNS)
    matrix = tl.load(own, mask=tl.load(line + 2) > 0, other=0.0)
    triangles += (first_chunk.to(tl.int64) * SHAPE.num_value_heads + head) * (2 * CHUNK + 1) * CHUNK

    for chunk in range(first_chunk, first_chunk + num_chunks):
        token, real = _tokens_of(requests, chunks + chunk * 4, CHUNK)
        query, key, value = _units_of(units, token, head, SHAPE)
        log_fades = tl.load(triangles + 2 * CHUNK * CHUNK + index)
        fades, log_whole = tl.exp(log_fades)[:, None], tl.min(log_fades, 0)
        keys = tl.load(key[:, None] + depth)
        errors = tl.load(value[:, None] + column) - fades * tl.dot(
            keys, matrix, input_precision=PRECISION
        )
        added = tl.dot(tl.load(triangles + square), errors, input_precision=PRECISION)
        result = fades * tl.dot(tl.load(query[:, None] + depth), matrix, input_precision=PRECISION)
        scores = tl.load(triangles + CHUNK * CHUNK + square)
        result = tl.dot(scores, added, result, input_precision=PRECISION)
        place = read + ((token * SHAPE.num_value_heads + head) * SHAPE.width)[:, None] + column
        tl.store(place, result, mask=real[:, None])

        added *= tl.exp(log_whole - log_fades)[:, None]
        matrix = tl.dot(
            tl.trans(keys), added, matrix * tl.exp(log_whole), input_precision=PRECISION
        )
        target = tl.load(chunks + chunk * 4 + 3)
        if target >= 0:
            tl.store(_slice_of(pool, block_ids, target, layer, SHAPE, COLUMNS), matrix)
        triangles += SHAPE.num_value_heads * (2 * CHUNK + 1) * CHUNK
    tl.store(_slice_of(pool, block_ids, request, layer, SHAPE, COLUMNS), matrix)


@triton.jit
def _norm_and_gate(
    read: tl.tensor,
    inputs: tl.tensor,
    weight: tl.tensor,
    output: tl.tensor,
    eps: tl.float32,
    SHAPE: tl.constexpr,
    HEADS: tl.constexpr,
) -> None:
    """One program finishes some heads of one token."""
    token, lane = tl.program_id(0).to(tl.int64), tl.arange(0, SHAPE.width)[None, :]
    head = tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None]
    real, values = (
        (head < SHAPE.num_value_heads) & (lane < SHAPE.value_dim),
        SHAPE.num_value_heads * SHAPE.value_dim,
    )
    x = tl.load(
        read + (token * SHAPE.num_value_heads + head) * SHAPE.width + lane, mask=real, other=0.0
    )
    x *= tl.rsqrt(tl.sum(x * x, 1) / SHAPE.value_dim + eps)[:, None]
    x *= tl.load(weight + lane, mask=lane < SHAPE.value_dim, other=0.0).to(tl.float32)
    gates = inputs + token * SHAPE.pitch + (SHAPE.pitch - 2 * SHAPE.num_value_heads - values)
    gate = tl.load(gates + head * SHAPE.value_dim + lane, mask=real, other=0.0).to(tl.float32)
    result = (x * gate * tl.sigmoid(gate)).to(output.dtype.element_ty)
    tl.store(output + token * values + head * SHAPE.value_dim + lane, result, mask=real)
