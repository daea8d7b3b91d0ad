"""The products that PyTorch does not offer: by quantised weights, by experts, or by both.

One kernel decodes tiles of weights for the tensor cores. For a lone token those would mostly
multiply padding, so a second one multiplies each weight as it is read.

Each expert's pairs (see `routing`) are cut into tiles. The grid has room for the most tiles that
any choice could make, and a program finds its own tile from the counts on the device, or exits. So
the grid depends only on the number of tokens, and a CUDA graph can hold it.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from warmfleet.kernels.eager import dense
from warmfleet.kernels.gpu.codes import (
    GAIN,
    GpuQuantized,
    boosted,
    decode,
    field,
    load_scales,
    load_words,
)
from warmfleet.kernels.gpu.pointwise import activated
from warmfleet.kernels.gpu.routing import GpuRoutes
from warmfleet.kernels.gpu.tuning import product_tile
from warmfleet.kernels.interface import Activation, Projection


class _Form(NamedTuple):
    """The first constants of both kernels."""

    inputs: int
    code: str = ""  # Empty if the weights are not quantised
    group: int = 0
    run: int = 0
    span: int = 0


def multiply(
    x: Tensor,  # [tokens, inputs], or with a row for each pair
    matrix: Projection | GpuQuantized,
    routes: GpuRoutes | None = None,
    gate: Activation | None = None,
    residual: Tensor | None = None,  # If given, it gains `scale` times the product.
    scale: float = 1.0,
) -> Tensor:  # [tokens, outputs], or [tokens, top_k, outputs] whose padding is not written
    if isinstance(matrix, GpuQuantized):
        weights, factors = matrix.words, (matrix.scales, matrix.zeros, matrix.row_scales)
        form = _Form(matrix.inputs, matrix.code, matrix.group, matrix.run, matrix.span)
    else:
        weights, factors = dense(matrix), (None, None, None)  # type: ignore[assignment]
        form = _Form(weights.shape[2])
    assert x.is_contiguous() and weights.is_contiguous() and x.shape[-1] == form.inputs
    (num_experts, lines, _), halves = weights.shape, 2 if gate else 1
    num_tokens, top_k = routes.ids.shape if routes else (len(x), 1)
    num_pairs, width = num_tokens * top_k, lines // halves
    shape = (num_tokens, top_k, width) if routes else (num_tokens, width)
    output = x.new_empty(shape) if residual is None else residual
    assert output.is_contiguous() and output.shape == shape

    tile = product_tile(num_pairs, num_experts, lines, form.inputs, form.run, x.itemsize)
    num_panels, pairs_per_row = -(-lines // tile.lines), top_k if gate else 1
    tensors = x, weights, *factors, matrix.bias, output, None if residual is None else float(scale)
    constants = *form, width, pairs_per_row, gate and tuple(gate), tile.lines // halves, tile.depth
    options = {"num_warps": tile.num_warps, "num_stages": tile.num_stages, "enable_fp_fusion": True}
    if tile.rows == 1:
        ids = routes and routes.ids
        _multiply_row[num_panels, num_pairs](*tensors, ids, *constants, **options)
        return output
    num_programs = num_panels * min(num_pairs, (num_pairs - 1) // tile.rows + num_experts)
    partials = arrivals = None
    if tile.parts > 1:
        assert isinstance(matrix, GpuQuantized) and num_programs <= len(matrix.arrivals)
        partials = x.new_empty(num_programs, tile.parts, tile.rows, tile.lines, dtype=torch.float32)
        arrivals = matrix.arrivals
    _multiply_tile[num_programs, tile.parts](
        *(*tensors, routes and routes.counts, routes and routes.pairs, partials, arrivals),
        *(num_tokens, *constants),
        ROWS=tile.rows,
        PARTS=tile.parts,
        EXPERTS=num_experts,
        EXPERT_LANES=triton.next_power_of_2(num_experts),
        **options,
    )
    return output


@triton.jit
def _multiply_row(
    x: tl.tensor,
    words: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,  # These three may be None.
    row_scales: tl.tensor,
    biases: tl.tensor,
    output: tl.tensor,
    scale: tl.tensor,  # None overwrites the output.
    ids: tl.tensor,  # Each pair's expert; None for a dense matrix
    INPUTS: tl.constexpr,
    CODE: tl.constexpr,
    GROUP: tl.constexpr,
    RUN: tl.constexpr,
    SPAN: tl.constexpr,
    WIDTH: tl.constexpr,
    PAIRS_PER_ROW: tl.constexpr,  # How many pairs read one row of x
    GATE: tl.constexpr,  # An `Activation`, or None
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """One program computes COLUMNS outputs of one pair. A thread takes one run of every line."""
    pair = tl.program_id(1).to(tl.int64)
    HALVES: tl.constexpr = 1 if GATE is None else 2
    each = tl.arange(0, COLUMNS * HALVES)
    column = tl.program_id(0) * COLUMNS + each // HALVES
    line = (tl.minimum(column, WIDTH - 1) + each % HALVES * WIDTH).to(tl.int64)
    if ids is not None:
        expert = tl.load(ids + pair).to(tl.int64)
        if expert < 0:
            return
        line += expert * (HALVES * WIDTH)
    x += pair // PAIRS_PER_ROW * INPUTS
    IS_WHOLE: tl.constexpr = INPUTS % DEPTH == 0
    parts = tl.zeros([COLUMNS * HALVES, DEPTH // RUN], tl.float32)
    for start in range(0, INPUTS, DEPTH):
        run = start // RUN + tl.arange(0, DEPTH // RUN)
        packed = load_words(words, line, start, DEPTH, INPUTS, RUN)
        for within in tl.static_range(RUN // SPAN):
            span = run * (RUN // SPAN) + within
            factor, zero = load_scales(
                scales, zeros, line, span, CODE, INPUTS, GROUP, SPAN, IS_WHOLE
            )
            products = tl.zeros(packed.shape, tl.float32)
            total = tl.zeros([1, DEPTH // RUN, 4], tl.float32)  # Of the inputs, for the zero
            for SLICE in tl.static_range(within * SPAN // 8, (within + 1) * SPAN // 8):
                at = (run * RUN + SLICE * 8)[None, :, None] + tl.arange(0, 8)[None, None, :]
                inputs = tl.load(x + at, mask=(at < INPUTS) | IS_WHOLE, other=0.0).to(tl.float32)
                even, odd = tl.split(tl.reshape(inputs, [1, DEPTH // RUN, 4, 2]))
                products += field(packed, SLICE, 0, CODE) * boosted(even, SLICE, CODE)
                products += field(packed, SLICE, 1, CODE) * boosted(odd, SLICE, CODE)
                total += even + odd
            product = tl.sum(products, 2) * GAIN
            if CODE == "uint4" or CODE == "uint8":
                product -= zero * tl.sum(total, 2)
            parts += product * factor
    sums = _finish(tl.sum(parts, 1)[None, :], line, row_scales, biases)
    if GATE is not None:
        opening, up = tl.split(tl.reshape(sums, [1, COLUMNS, 2]))
        sums = activated(opening, up, GATE[0], GATE[1], GATE[2], GATE[3], GATE[4])
    column = (tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    _write(output + pair * WIDTH + column, sums, column < WIDTH, scale)


@triton.jit(do_not_specialize=["num_tokens"])
def _multiply_tile(
    x: tl.tensor,
    weights: tl.tensor,
    scales: tl.tensor,  # These four may be None.
    zeros: tl.tensor,
    row_scales: tl.tensor,
    biases: tl.tensor,
    output: tl.tensor,
    scale: tl.tensor,
    counts: tl.tensor,  # These two are None for a dense matrix.
    pairs: tl.tensor,
    partials: tl.tensor,  # These two are None unless several programs divide the inputs.
    arrivals: tl.tensor,
    num_tokens: tl.int32,
    INPUTS: tl.constexpr,
    CODE: tl.constexpr,
    GROUP: tl.constexpr,
    RUN: tl.constexpr,
    SPAN: tl.constexpr,
    WIDTH: tl.constexpr,
    PAIRS_PER_ROW: tl.constexpr,
    GATE: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    ROWS: tl.constexpr,
    EXPERTS: tl.constexpr,
    EXPERT_LANES: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    """One program computes COLUMNS outputs for up to ROWS pairs of one expert."""
    HALVES: tl.constexpr = 1 if GATE is None else 2
    # Spare rows and columns repeat the last one, so that only the store needs their masks.
    if counts is None:  # Neighbouring programs share their weights.
        num_tiles = tl.cdiv(num_tokens, ROWS)
        panel, expert, count = tl.program_id(0) // num_tiles, tl.zeros([], tl.int64), num_tokens
        row = tl.program_id(0) % num_tiles * ROWS + tl.arange(0, ROWS)
        pair = tl.minimum(row, count - 1).to(tl.int64)
    else:
        tile = tl.program_id(0) // tl.cdiv(WIDTH, COLUMNS)
        panel, lane = tl.program_id(0) % tl.cdiv(WIDTH, COLUMNS), tl.arange(0, EXPERT_LANES)
        num_tiles = tl.cdiv(tl.load(counts + lane, mask=lane < EXPERTS, other=0), ROWS)
        is_earlier = tl.cumsum(num_tiles, 0) <= tile
        expert = tl.sum(is_earlier.to(tl.int32), 0).to(tl.int64)
        if expert >= EXPERTS:
            return
        count = tl.load(counts + expert)
        row = (tile - tl.sum(tl.where(is_earlier, num_tiles, 0), 0)) * ROWS + tl.arange(0, ROWS)
        pair = tl.load(pairs + expert * num_tokens + tl.minimum(row, count - 1)).to(tl.int64)
    each = tl.arange(0, COLUMNS * HALVES)
    column = panel * COLUMNS + each // HALVES
    line = (expert * HALVES + each % HALVES) * WIDTH + tl.minimum(column, WIDTH - 1)
    depth = tl.arange(0, DEPTH)
    rows = x + (pair // PAIRS_PER_ROW * INPUTS)[:, None] + depth[None, :]

    # The weights are the left operand, which Hopper's tensor cores can take from registers.
    sums = tl.zeros([COLUMNS * HALVES, ROWS], tl.float32)
    for start in range(tl.program_id(1) * DEPTH, INPUTS, PARTS * DEPTH):
        inside = ((start + depth < INPUTS) | (INPUTS % DEPTH == 0))[None, :]
        factors = tl.load(rows + start, mask=inside, other=0.0)
        if CODE == "":
            place = weights + (line * INPUTS)[:, None] + (start + depth)[None, :]
            values = tl.load(place, mask=inside, other=0.0)
        else:
            span = start // SPAN + tl.arange(0, DEPTH // SPAN)
            packed = load_words(weights, line, start, DEPTH, INPUTS, RUN)
            factor, zero = load_scales(
                scales, zeros, line, span, CODE, INPUTS, GROUP, SPAN, INPUTS % DEPTH == 0
            )
            values = decode(packed, factor, zero, CODE, factors.dtype)
        sums = tl.dot(values, tl.trans(factors), sums, input_precision="ieee")
    sums = tl.trans(sums)
    if PARTS > 1:  # The last part to arrive adds them all up, in a fixed order.
        partials += tl.program_id(0) * (PARTS * sums.numel)
        partials += tl.arange(0, ROWS)[:, None] * (COLUMNS * HALVES) + each[None, :]
        tl.store(partials + tl.program_id(1) * sums.numel, sums, mask=(row < count)[:, None])
        tl.debug_barrier()
        if tl.atomic_add(arrivals + tl.program_id(0), 1) < PARTS - 1:
            return
        tl.store(arrivals + tl.program_id(0), 0)
        sums = tl.zeros_like(sums)
        for part in tl.static_range(PARTS):
            place = partials + part * sums.numel
            sums += tl.load(place, mask=(row < count)[:, None], other=0.0, cache_modifier=".cg")
    sums = _finish(sums, line, row_scales, biases)
    if GATE is not None:
        opening, up = tl.split(tl.reshape(sums, [ROWS, COLUMNS, 2]))
        sums = activated(opening, up, GATE[0], GATE[1], GATE[2], GATE[3], GATE[4])
    column = (panel * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    real = (row < count)[:, None] & (column < WIDTH)
    _write(output + (pair * WIDTH)[:, None] + column, sums, real, scale)


@triton.jit
def _finish(
    sums: tl.tensor, line: tl.tensor, row_scales: tl.tensor, biases: tl.tensor
) -> tl.tensor:
    if row_scales is not None:
        sums *= tl.load(row_scales + line)[None, :]
    if biases is not None:
        sums += tl.load(biases + line).to(tl.float32)[None, :]
    return sums


@triton.jit
def _write(place: tl.tensor, sums: tl.tensor, real: tl.tensor, scale: tl.tensor) -> None:
    if scale is not None:
        sums = tl.load(place, mask=real, other=0.0).to(tl.float32) + scale * sums
    tl.store(place, sums.to(place.dtype.element_ty), mask=real)
