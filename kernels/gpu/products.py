"""The products that PyTorch does not offer: by quantised weights, by experts, or by both.

One kernel decodes tiles of weights for the tensor cores. For a lone token those would mostly
multiply padding, so a second one multiplies each weight as it is read.

Each expert's pairs (see `routing`) are cut into tiles. The grid has room for the most tiles that
any choice could make, and a program finds its own tile from the counts on the device, or exits. So
the grid depends only on the number of tokens, and a CUDA graph can hold it.
"""

import triton
import triton.language as tl
from torch import Tensor

from warmfleet.kernels.eager import dense
from warmfleet.kernels.gpu.codes import GAIN, GpuQuantized, boosts, load_runs, spread
from warmfleet.kernels.gpu.pointwise import activated
from warmfleet.kernels.gpu.routing import GpuRoutes
from warmfleet.kernels.gpu.tuning import ProductTile, product_tile
from warmfleet.kernels.interface import Activation, Projection


def multiply(
    x: Tensor,  # [tokens, inputs], or with a row for each pair
    matrix: Projection | GpuQuantized,
    routes: GpuRoutes | None = None,
    gate: Activation | None = None,
    residual: Tensor | None = None,  # If given, it gains `scale` times the product.
    scale: float = 1.0,
    tile: ProductTile | None = None,
) -> Tensor:  # [tokens, outputs], or [tokens, top_k, outputs] whose padding is not written
    if isinstance(matrix, GpuQuantized):
        tensors, form = matrix[:5], (matrix.code, matrix.inputs, matrix.group, matrix.run)
    else:
        tensors, form = (dense(matrix), None, None, None, matrix.bias), ("", x.shape[-1], 0, 0)
    weights, (code, inputs, _, run) = tensors[0], form
    assert isinstance(weights, Tensor) and weights.is_contiguous()
    assert x.is_contiguous() and x.shape[-1] == inputs
    num_experts, width = len(weights), weights.shape[1] // (2 if gate else 1)
    num_tokens, top_k = routes.ids.shape if routes else (len(x), 1)
    num_pairs = num_tokens * top_k
    shape = (num_tokens, top_k, width) if routes else (num_tokens, width)
    output = x.new_empty(shape) if residual is None else residual
    assert output.is_contiguous() and output.shape == shape
    tile = tile or product_tile(num_pairs, num_experts, width, inputs, run, x.itemsize, bool(gate))
    shared = (x, *tensors, output, None if residual is None else float(scale))
    constants = (*form, width, top_k if gate else 1, gate and tuple(gate), tile.columns, tile.depth)
    options = {"num_warps": tile.num_warps, "num_stages": tile.num_stages, "enable_fp_fusion": True}
    num_panels = -(-width // tile.columns)
    if tile.rows == 1:
        ids = routes and routes.ids
        _multiply_row[num_panels, num_pairs](*shared, ids, *constants, **options)
        return output
    max_tiles = min(num_pairs, (num_pairs - 1) // tile.rows + num_experts)
    _multiply_tile[(max_tiles * num_panels,)](
        *(*shared, routes and routes.counts, routes and routes.pairs, num_tokens, *constants),
        ROWS=tile.rows,
        EXPERTS=num_experts,
        EXPERT_LANES=triton.next_power_of_2(num_experts),
        SWAP=tile.swap,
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
    CODE: tl.constexpr,
    INPUTS: tl.constexpr,
    GROUP: tl.constexpr,
    RUN: tl.constexpr,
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
    parts = tl.zeros([COLUMNS * HALVES, DEPTH // RUN], tl.float32)
    for start in range(0, INPUTS, DEPTH):
        run = start // RUN + tl.arange(0, DEPTH // RUN)
        packed, scale_of, zero = load_runs(
            words, scales, zeros, line, run, CODE, INPUTS, GROUP, RUN, INPUTS % DEPTH == 0
        )
        at = (run[:, None] * RUN + tl.arange(0, RUN)[None, :])[None, :, :]
        factors = tl.load(x + at, mask=(at < INPUTS) | (INPUTS % DEPTH == 0), other=0.0)
        factors = factors.to(tl.float32)
        boosted = factors * boosts(CODE, RUN)[None, None, :]
        products = tl.sum(spread(packed, CODE) * boosted, 2) * GAIN
        if CODE == "uint4" or CODE == "uint8":
            products -= zero * tl.sum(factors, 2)
        parts += products * scale_of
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
    num_tokens: tl.int32,
    CODE: tl.constexpr,  # Empty if the weights are not quantised
    INPUTS: tl.constexpr,
    GROUP: tl.constexpr,
    RUN: tl.constexpr,
    WIDTH: tl.constexpr,
    PAIRS_PER_ROW: tl.constexpr,
    GATE: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    ROWS: tl.constexpr,
    EXPERTS: tl.constexpr,
    EXPERT_LANES: tl.constexpr,
    SWAP: tl.constexpr,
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
    left = x + (pair // PAIRS_PER_ROW * INPUTS)[:, None] + depth[None, :]

    if SWAP:
        sums = tl.zeros([COLUMNS * HALVES, ROWS], tl.float32)
    else:
        sums = tl.zeros([ROWS, COLUMNS * HALVES], tl.float32)
    for start in range(0, INPUTS, DEPTH):
        inside = ((start + depth < INPUTS) | (INPUTS % DEPTH == 0))[None, :]
        factors = tl.load(left + start, mask=inside, other=0.0)
        if CODE == "":
            place = weights + (line * INPUTS)[:, None] + (start + depth)[None, :]
            values = tl.load(place, mask=inside, other=0.0)
        else:
            run = start // RUN + tl.arange(0, DEPTH // RUN)
            packed, scale_of, zero = load_runs(
                weights, scales, zeros, line, run, CODE, INPUTS, GROUP, RUN, INPUTS % DEPTH == 0
            )
            values = spread(packed, CODE) * boosts(CODE, RUN)[None, None, :]
            values *= (scale_of * GAIN)[:, :, None]
            if CODE == "uint4" or CODE == "uint8":
                values -= (zero * scale_of)[:, :, None]
            values = tl.reshape(values.to(factors.dtype), [COLUMNS * HALVES, DEPTH])
        if SWAP:
            sums = tl.dot(values, tl.trans(factors), sums, input_precision="ieee")
        else:
            sums = tl.dot(factors, tl.trans(values), sums, input_precision="ieee")
    if SWAP:
        sums = tl.trans(sums)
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
