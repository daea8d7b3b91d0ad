"""The work between a layer's products: each kernel reads its input once and sums in float32."""

import triton
import triton.language as tl
from torch import Tensor

from warmfleet.kernels.gpu.plan import GpuPlan
from warmfleet.kernels.interface import Attention, Norm


def norm(x: Tensor, norm: Norm) -> Tensor:
    assert x.is_contiguous()
    num_tokens, width = x.shape
    lanes = triton.next_power_of_2(width)
    output = x.new_empty(num_tokens, width)
    _norm[(num_tokens,)](
        *(x, norm.weight, output, norm.eps),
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
    normed = exact * tl.rsqrt(tl.sum(exact * exact, 0) / WIDTH + eps)
    tl.store(output + place, (normed * gain).to(state.dtype), mask=real)


def rotate_and_store(qkv: Tensor, attention: Attention, kv: Tensor, plan: GpuPlan) -> Tensor:
    (num_heads, num_kv_heads, head_dim), rotary = attention.heads, attention.rotary
    all_heads, half = num_heads + 2 * num_kv_heads, rotary.shape[2]
    assert qkv.is_contiguous() and rotary.is_contiguous() and kv.is_contiguous()
    assert qkv.shape == (plan.tables.tokens.numel() // 2, all_heads * head_dim)
    gains: tuple[Tensor | None, Tensor | None, float] = (None, None, 0.0)
    if attention.head_norms is not None:
        query_norm, key_norm = attention.head_norms
        assert query_norm.eps == key_norm.eps
        gains = (query_norm.weight, key_norm.weight, key_norm.eps)
    queries = qkv.new_empty(len(qkv), num_heads, head_dim)
    _rotate_and_store[len(qkv), -(-all_heads // 16)](
        *(qkv, rotary, queries, kv, plan.tables.tokens, attention.layer),
        *(*gains, attention.query_scales),
        HEADS=num_heads,
        KV_HEADS=num_kv_heads,
        HEAD_DIM=head_dim,
        HALF=half,
        BLOCK_SIZE=kv.shape[4],
        BLOCK_STRIDE=kv.stride(0),
        ROWS=16,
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
    layer: tl.int32,
    query_gain: tl.tensor,  # Or None
    key_gain: tl.tensor,
    eps: tl.float32,
    query_scales: tl.tensor,  # Or None
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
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
    x, y = low.to(tl.float32), high.to(tl.float32)
    if query_gain is not None:
        scale = tl.rsqrt(tl.sum(x * x + y * y, 1) / HEAD_DIM + eps)[:, None]
        x *= scale * _pick_gain(query_gain + first, key_gain + first, is_query, in_head)
        y *= scale * _pick_gain(query_gain + second, key_gain + second, is_query, in_head)
    if query_scales is not None:
        boost = tl.where(is_query, tl.load(query_scales + position, mask=block >= 0), 1.0)
        x, y = x * boost, y * boost
    turns = head < HEADS + KV_HEADS
    low = tl.where(turns, (x * cos - y * sin).to(low.dtype), low)
    high = tl.where(turns, (y * cos + x * sin).to(high.dtype), high)

    query = queries + (token * HEADS + head) * HEAD_DIM
    tl.store(query + first, low, mask=real & is_query)
    tl.store(query + second, high, mask=real & is_query)
    # A block's values follow its keys, as they do in `qkv`.
    line = (layer * 2 * KV_HEADS + head - HEADS) * BLOCK_SIZE + position % BLOCK_SIZE
    slot = kv + block * BLOCK_STRIDE + line.to(tl.int64) * HEAD_DIM
    tl.store(slot + first, low, mask=real & (head >= HEADS))
    tl.store(slot + second, high, mask=real & (head >= HEADS))


@triton.jit
def _pick_gain(query: tl.tensor, key: tl.tensor, is_query: tl.tensor, mask: tl.tensor) -> tl.tensor:
    query_gain = tl.load(query, mask=mask, other=0.0)
    return tl.where(is_query, query_gain, tl.load(key, mask=mask, other=0.0)).to(tl.float32)


def gate(gate_up: Tensor) -> Tensor:
    assert gate_up.is_contiguous()
    num_tokens, width = len(gate_up), gate_up.shape[1] // 2
    output = gate_up.new_empty(num_tokens, width)
    _gate[num_tokens, -(-width // 1024)](
        gate_up, output, WIDTH=width, LANES=1024, num_warps=4, enable_fp_fusion=True
    )
    return output


@triton.jit
def _gate(gate_up: tl.tensor, output: tl.tensor, WIDTH: tl.constexpr, LANES: tl.constexpr) -> None:
    """One program gates LANES of one token's activations."""
    token = tl.program_id(0).to(tl.int64)
    lane = tl.program_id(1) * LANES + tl.arange(0, LANES)
    real = lane < WIDTH
    source = gate_up + token * (2 * WIDTH) + lane
    opening = tl.load(source, mask=real, other=0.0).to(tl.float32)
    up = tl.load(source + WIDTH, mask=real, other=0.0)
    result = opening * tl.sigmoid(opening) * up.to(tl.float32)
    tl.store(output + token * WIDTH + lane, result.to(up.dtype), mask=real)
