"""The work between a layer's products: each kernel reads its input once and sums in float32."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from warmfleet.kernels.gpu.codes import as_bytes, to_fp8
from warmfleet.kernels.gpu.plan import GpuPlan
from warmfleet.kernels.interface import SILU, Activation, Attention, Norm
from warmfleet.kernels.layout import planes_per_block
from warmfleet.kernels.quantized import FP8


def norm(x: Tensor, norm: Norm) -> Tensor:
    return _launch_norm(torch.empty_like(x), x, norm, None)


def norm_add(residual: Tensor, x: Tensor, norm: Norm, scale: float) -> Tensor:
    return _launch_norm(residual, x, norm, float(scale))


def _launch_norm(output: Tensor, x: Tensor, norm: Norm, scale: float | None) -> Tensor:
    assert x.is_contiguous() and output.is_contiguous() and output.shape == x.shape
    num_tokens, width = x.shape
    lanes = triton.next_power_of_2(width)
    _norm[(num_tokens,)](
        *(x, norm.weight, output, norm.eps, scale),
        WIDTH=width,
        LANES=lanes,
        num_warps=min(max(lanes // 512, 1), 16),
        enable_fp_fusion=True,
    )
    return output


@triton.jit
def _norm(
    x: tl.tensor,
    weight: tl.tensor,
    output: tl.tensor,
    eps: tl.float32,
    scale: tl.tensor,  # None overwrites the output. Otherwise it is added to, and then scaled.
    WIDTH: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """One program norms one token."""
    lane = tl.arange(0, LANES)
    real = lane < WIDTH
    place = tl.program_id(0).to(tl.int64) * WIDTH + lane
    gain = tl.load(weight + lane, mask=real, other=0.0).to(tl.float32)
    state = tl.load(x + place, mask=real, other=0.0)
    exact = state.to(tl.float32)
    result = exact * tl.rsqrt(tl.sum(exact * exact, 0) / WIDTH + eps) * gain
    if scale is not None:
        result = (result + tl.load(output + place, mask=real, other=0.0).to(tl.float32)) * scale
    tl.store(output + place, result.to(state.dtype), mask=real)


def rotate_and_store(qkv: Tensor, attention: Attention, kv: Tensor, plan: GpuPlan) -> Tensor:
    (num_heads, num_kv_heads, head_dim), rotary = attention.heads, attention.rotary
    all_heads, half = num_heads + 2 * num_kv_heads * attention.stores, rotary.shape[2]
    assert qkv.is_contiguous() and rotary.is_contiguous() and kv.is_contiguous()
    assert qkv.shape == (plan.tables.tokens.numel() // 2, all_heads * head_dim)
    gains: tuple[Tensor | None, Tensor | None, float] = (None, None, 0.0)
    if attention.head_norms is not None:
        query_norm, key_norm = attention.head_norms
        assert query_norm.eps == key_norm.eps
        gains = (query_norm.weight, key_norm.weight, key_norm.eps)
    queries = qkv.new_empty(len(qkv), num_heads, head_dim)
    rows = 16 if head_dim <= 256 else 8
    _rotate_and_store[len(qkv), -(-all_heads // rows)](
        *(qkv, rotary, queries, as_bytes(kv), plan.tables.tokens, plan.tables.block_ids),
        *(attention.layer, *gains, attention.query_scales),
        *(attention.kv_scales if kv.dtype == FP8 else (None, None)),
        HEADS=num_heads,
        KV_HEADS=num_kv_heads * attention.stores,
        NORMS_VALUES=attention.norms_values,
        ROW_BLOCKS=plan.row_blocks,
        PLANES=planes_per_block(kv, attention.heads) if plan.row_blocks else 0,
        HEAD_DIM=head_dim,
        HALF=half,
        BLOCK_SIZE=kv.shape[4],
        BLOCK_STRIDE=kv.stride(0),
        ROWS=rows,
        LANES=triton.next_power_of_2(head_dim // 2),
        num_warps=4 if head_dim > 64 else 2,
        enable_fp_fusion=True,
    )
    return queries


@triton.jit(do_not_specialize=["layer"])
def _rotate_and_store(
    qkv: tl.tensor,
    rotary: tl.tensor,
    queries: tl.tensor,
    kv: tl.tensor,
    tokens: tl.tensor,
    block_ids: tl.tensor,
    layer: tl.int32,
    query_gain: tl.tensor,  # Or None
    key_gain: tl.tensor,
    eps: tl.float32,
    query_scales: tl.tensor,  # Or None
    key_scale: tl.tensor,  # These two are None unless the pool is FP8.
    value_scale: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    NORMS_VALUES: tl.constexpr,
    ROW_BLOCKS: tl.constexpr,  # 0 but in a window, where a token's block is the number of its row
    PLANES: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    HALF: tl.constexpr,  # Half of the rotated part of a head
    BLOCK_SIZE: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    ROWS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """One program takes ROWS of one token's heads, be they queries, keys or values.

    A lane holds a pair of a head's elements. Those past the rotated part are paired up too, and
    turned by an angle of 0.
    """
    token = tl.program_id(0).to(tl.int64)
    position = tl.load(tokens + token * 2)
    block = tl.load(tokens + token * 2 + 1).to(tl.int64)
    head = tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]
    lane = tl.arange(0, LANES)[None, :]
    first, second = lane, lane + HALF
    if 2 * HALF < HEAD_DIM:
        first = tl.where(lane < HALF, first, lane + HALF)
        second = tl.where(lane < HALF, second, lane + HEAD_DIM // 2)
    in_head = (lane < HEAD_DIM // 2) & (block >= 0)  # Padding reads and writes nothing.
    real = (head < HEADS + 2 * KV_HEADS) & in_head
    source = qkv + (token * (HEADS + 2 * KV_HEADS) + head) * HEAD_DIM
    low = tl.load(source + first, mask=real, other=0.0)
    high = tl.load(source + second, mask=real, other=0.0)
    angles = rotary + position.to(tl.int64) * (2 * HALF) + lane
    cos = tl.load(angles, mask=in_head & (lane < HALF), other=1.0)
    sin = tl.load(angles + HALF, mask=in_head & (lane < HALF), other=0.0)

    is_query = head < HEADS
    low, high = low.to(tl.float32), high.to(tl.float32)
    x, y = low, high
    if query_gain is not None:
        scale = tl.rsqrt(tl.sum(x * x + y * y, 1) / HEAD_DIM + eps)[:, None]
        if NORMS_VALUES:
            low, high = x * scale, y * scale
        x *= scale * _pick_gain(query_gain + first, key_gain + first, is_query, in_head)
        y *= scale * _pick_gain(query_gain + second, key_gain + second, is_query, in_head)
    if query_scales is not None:
        boost = tl.where(is_query, tl.load(query_scales + position, mask=block >= 0), 1.0)
        x, y = x * boost, y * boost
    turns = head < HEADS + KV_HEADS
    low = tl.where(turns, x * cos - y * sin, low)
    high = tl.where(turns, y * cos + x * sin, high)

    query = queries + (token * HEADS + head) * HEAD_DIM
    tl.store(query + first, low, mask=real & is_query)
    tl.store(query + second, high, mask=real & is_query)
    if KV_HEADS > 0:
        slab = layer * 2 * KV_HEADS + head - HEADS  # A block's values follow its keys, as in `qkv`.
        if ROW_BLOCKS > 0:
            is_stored = (head >= HEADS) & (head < HEADS + 2 * KV_HEADS) & (block >= 0)
            index = tl.maximum(head - HEADS, 0)
            plane = layer * KV_HEADS + index % KV_HEADS
            slab = plane % PLANES * 2 + index // KV_HEADS
            ids = block_ids + block * ROW_BLOCKS + plane // PLANES
            block = tl.load(ids, mask=is_stored, other=0).to(tl.int64)
        line = slab * BLOCK_SIZE + position % BLOCK_SIZE
        slot = kv + block * BLOCK_STRIDE + line.to(tl.int64) * HEAD_DIM
        if key_scale is not None:
            divisor = tl.where(turns, key_scale, value_scale)
            low, high = to_fp8(low / divisor), to_fp8(high / divisor)
        tl.store(slot + first, low, mask=real & (head >= HEADS))
        tl.store(slot + second, high, mask=real & (head >= HEADS))


@triton.jit
def _pick_gain(query: tl.tensor, key: tl.tensor, is_query: tl.tensor, mask: tl.tensor) -> tl.tensor:
    query_gain = tl.load(query, mask=mask, other=0.0)
    return tl.where(is_query, query_gain, tl.load(key, mask=mask, other=0.0)).to(tl.float32)


def gate(gate_up: Tensor, activation: Activation = SILU) -> Tensor:
    opening, up = gate_up.chunk(2, dim=1)
    return activate(opening, up, activation)


def activate(gate: Tensor, x: Tensor, activation: Activation) -> Tensor:
    num_tokens, width = x.shape
    assert gate.shape in ((num_tokens, width), (num_tokens, 1))
    assert all(it.stride(1) == 1 or it.shape[1] == 1 for it in (gate, x))
    output = x.new_empty(num_tokens, width)
    _gate[num_tokens, -(-width // 1024)](
        *(gate, x, output, *activation),
        GATE_PITCH=gate.stride(0),
        GATES_ROW=gate.shape[1] == 1,
        PITCH=x.stride(0),
        WIDTH=width,
        LANES=1024,
        num_warps=4,
        enable_fp_fusion=True,
    )
    return output


@triton.jit
def _gate(
    gates: tl.tensor,
    x: tl.tensor,
    output: tl.tensor,
    SLOPE: tl.constexpr,
    CUBIC: tl.constexpr,
    LIMIT: tl.constexpr,
    SHIFT: tl.constexpr,
    IS_BARE: tl.constexpr,
    GATE_PITCH: tl.constexpr,
    GATES_ROW: tl.constexpr,
    PITCH: tl.constexpr,
    WIDTH: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """One program gates LANES of one token's activations."""
    token = tl.program_id(0).to(tl.int64)
    lane = tl.program_id(1) * LANES + tl.arange(0, LANES)
    real = lane < WIDTH
    gates += token * GATE_PITCH
    gate = tl.load(gates) if GATES_ROW else tl.load(gates + lane, mask=real, other=0.0)
    up = tl.load(x + token * PITCH + lane, mask=real, other=0.0)
    result = activated(gate.to(tl.float32), up.to(tl.float32), SLOPE, CUBIC, LIMIT, SHIFT, IS_BARE)
    tl.store(output + token * WIDTH + lane, result.to(up.dtype), mask=real)


@triton.jit
def activated(
    gate: tl.tensor,
    up: tl.tensor,
    SLOPE: tl.constexpr,
    CUBIC: tl.constexpr,
    LIMIT: tl.constexpr,
    SHIFT: tl.constexpr,
    IS_BARE: tl.constexpr,
) -> tl.tensor:
    """The constants are the fields of an `Activation`."""
    if LIMIT < 1e30:
        gate, up = tl.minimum(gate, LIMIT), tl.maximum(tl.minimum(up, LIMIT), -LIMIT)
    opening = tl.sigmoid(gate * (SLOPE + CUBIC * gate * gate) if CUBIC != 0 else gate * SLOPE)
    return (opening if IS_BARE else gate * opening) * (up + SHIFT)
