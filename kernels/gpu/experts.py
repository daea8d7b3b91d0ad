"""The experts' products, as one grouped matrix product over all experts.

Each expert's pairs (see `routing`) are cut into tiles. The grid has room for the most tiles that
any choice could make, and a program finds its own tile from the counts on the device, or exits. So
the grid depends only on the number of tokens, and a CUDA graph can hold it.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from warmfleet.kernels.gpu.pointwise import activated
from warmfleet.kernels.gpu.routing import GpuRoutes
from warmfleet.kernels.gpu.tuning import FEW_TOKENS, FLOAT32_TOKENS, MANY_TOKENS
from warmfleet.kernels.interface import SILU, Activation, Projection


def experts_gate(
    x: Tensor,  # [tokens, hidden]
    routes: GpuRoutes,
    experts: Projection,  # [experts, 2 * width, hidden]
    activation: Activation = SILU,
) -> Tensor:  # [tokens, top_k, width]; the rows of padding are not written
    return _multiply(x, routes, experts, activation)


def experts_add(
    residual: Tensor,  # [tokens, hidden]
    x: Tensor,  # [tokens, top_k, width]
    routes: GpuRoutes,
    experts: Projection,  # [experts, hidden, width]
    scale: float,
) -> Tensor:
    assert residual.is_contiguous()
    outputs = _multiply(x, routes, experts, None)
    num_tokens, top_k, width = outputs.shape
    _combine[num_tokens, -(-width // 1024)](
        *(residual, outputs, routes.ids, routes.weights, scale),
        TOP_K=top_k,
        WIDTH=width,
        LANES=1024,
        num_warps=4,
        enable_fp_fusion=True,
    )
    return residual


def _multiply(
    x: Tensor, routes: GpuRoutes, matrices: Projection, gate: Activation | None
) -> Tensor:
    (experts, biases), gated = matrices, gate is not None
    assert x.is_contiguous() and experts.is_contiguous() and x.shape[-1] == experts.shape[2]
    (num_tokens, top_k), num_experts = routes.ids.shape, len(experts)
    num_pairs, width = num_tokens * top_k, experts.shape[1] // (2 if gated else 1)
    tile = FEW_TOKENS if num_pairs <= FEW_TOKENS.rows * num_experts else MANY_TOKENS
    if x.dtype == torch.float32:
        tile = FLOAT32_TOKENS
    max_tiles = min(num_pairs, num_pairs // tile.rows + num_experts)
    output = x.new_empty(num_tokens, top_k, width)
    _multiply_tile[(max_tiles * -(-width // tile.columns),)](
        *(x, experts, biases, output, routes.counts, routes.pairs, num_tokens, *(gate or SILU)),
        GATED=gated,
        PAIRS_PER_ROW=top_k if gated else 1,
        EXPERTS=num_experts,
        EXPERT_LANES=triton.next_power_of_2(num_experts),
        INPUTS=experts.shape[2],
        WIDTH=width,
        ROWS=tile.rows,
        COLUMNS=tile.columns,
        DEPTH=tile.depth,
        num_warps=tile.num_warps,
        num_stages=tile.num_stages,
        enable_fp_fusion=True,
    )
    return output


@triton.jit(do_not_specialize=["num_tokens"])
def _multiply_tile(
    x: tl.tensor,
    experts: tl.tensor,
    biases: tl.tensor,  # Or None
    output: tl.tensor,
    counts: tl.tensor,
    pairs: tl.tensor,
    num_tokens: tl.int32,
    SLOPE: tl.constexpr,
    CUBIC: tl.constexpr,
    LIMIT: tl.constexpr,
    SHIFT: tl.constexpr,
    IS_BARE: tl.constexpr,
    GATED: tl.constexpr,
    PAIRS_PER_ROW: tl.constexpr,  # How many pairs read one row of x
    EXPERTS: tl.constexpr,
    EXPERT_LANES: tl.constexpr,
    INPUTS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """One program computes COLUMNS outputs for up to ROWS pairs of one expert."""
    tile = tl.program_id(0) // tl.cdiv(WIDTH, COLUMNS)
    each = tl.arange(0, EXPERT_LANES)
    num_tiles = tl.cdiv(tl.load(counts + each, mask=each < EXPERTS, other=0), ROWS)
    is_earlier = tl.cumsum(num_tiles, 0) <= tile
    expert = tl.sum(is_earlier.to(tl.int32), 0).to(tl.int64)
    if expert >= EXPERTS:
        return

    # Spare rows and columns repeat the last one, so that only the store needs their masks.
    count = tl.load(counts + expert)
    row = (tile - tl.sum(tl.where(is_earlier, num_tiles, 0), 0)) * ROWS + tl.arange(0, ROWS)
    pair = tl.load(pairs + expert * num_tokens + tl.minimum(row, count - 1)).to(tl.int64)
    column = tl.program_id(0) % tl.cdiv(WIDTH, COLUMNS) * COLUMNS + tl.arange(0, COLUMNS)
    line = expert * (2 * WIDTH if GATED else WIDTH) + tl.minimum(column, WIDTH - 1)
    depth = tl.arange(0, DEPTH)
    left = x + (pair // PAIRS_PER_ROW * INPUTS)[:, None] + depth[None, :]
    right = experts + (line * INPUTS)[None, :] + depth[:, None]

    sums, up = tl.zeros([ROWS, COLUMNS], tl.float32), tl.zeros([ROWS, COLUMNS], tl.float32)
    for start in range(0, INPUTS, DEPTH):
        inside = (start + depth < INPUTS) | (INPUTS % DEPTH == 0)
        factors = tl.load(left + start, mask=inside[None, :], other=0.0)
        weights = tl.load(right + start, mask=inside[:, None], other=0.0)
        sums = tl.dot(factors, weights, sums, input_precision="ieee")
        if GATED:
            weights = tl.load(right + start + WIDTH * INPUTS, mask=inside[:, None], other=0.0)
            up = tl.dot(factors, weights, up, input_precision="ieee")
    if biases is not None:
        sums += tl.load(biases + line).to(tl.float32)[None, :]
        if GATED:
            up += tl.load(biases + line + WIDTH).to(tl.float32)[None, :]
    if GATED:
        sums = activated(sums, up, SLOPE, CUBIC, LIMIT, SHIFT, IS_BARE)
    real = (row < count)[:, None] & (column < WIDTH)[None, :]
    place = output + (pair * WIDTH)[:, None] + column[None, :]
    tl.store(place, sums.to(output.dtype.element_ty), mask=real)


@triton.jit
def _combine(
    residual: tl.tensor,
    outputs: tl.tensor,
    ids: tl.tensor,
    weights: tl.tensor,
    scale: tl.float32,
    TOP_K: tl.constexpr,
    WIDTH: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """One program adds its experts' weighted outputs to LANES of one token's residual."""
    token = tl.program_id(0).to(tl.int64)
    lane = tl.program_id(1) * LANES + tl.arange(0, LANES)
    real = (lane < WIDTH) & (tl.load(ids + token * TOP_K) >= 0)
    update = tl.zeros([LANES], tl.float32)
    for slot in tl.static_range(TOP_K):
        output = tl.load(outputs + (token * TOP_K + slot) * WIDTH + lane, mask=real, other=0.0)
        update += tl.load(weights + token * TOP_K + slot) * output.to(tl.float32)
    place = residual + token * WIDTH + lane
    state = tl.load(place, mask=real, other=0.0)
    tl.store(place, (state.to(tl.float32) + scale * update).to(state.dtype), mask=real)
