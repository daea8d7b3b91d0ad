"""Chooses each token's experts, and lists each expert's tokens, all on the device.

A pair is one token with one of its experts, numbered token * top_k + slot. Every tensor's shape
depends only on the number of tokens, so the host never waits to learn what was chosen.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from warmfleet.kernels.gpu.plan import GpuPlan
from warmfleet.kernels.interface import Routing


class GpuRoutes(NamedTuple):
    ids: Tensor  # [tokens, top_k], int32; -1 for a graph's padding
    weights: Tensor  # [tokens, top_k], float32
    counts: Tensor  # [experts], int32: how many tokens chose each
    pairs: Tensor  # [experts, tokens], int32: each expert's pairs, in its first `count` places


def route(logits: Tensor, routing: Routing, plan: GpuPlan) -> GpuRoutes:
    num_tokens, num_experts = logits.shape
    assert logits.is_contiguous() and logits.dtype == torch.float32
    assert num_experts == routing.num_experts and 2 * num_tokens <= plan.tables.tokens.numel()
    ids = logits.new_empty(num_tokens, routing.top_k, dtype=torch.int32)
    weights = logits.new_empty(num_tokens, routing.top_k)
    counts, pairs = ids.new_empty(num_experts), ids.new_empty(num_experts, num_tokens)
    num_groups = routing.num_groups if routing.top_groups < routing.num_groups else 1
    _route[(num_tokens,)](
        *(
            logits,
            routing.bias,
            routing.expert_scales,
            plan.tables.tokens,
            ids,
            weights,
            routing.scale,
        ),
        SOFTMAX=routing.scoring == "softmax",
        NORMALIZE=routing.normalize,
        TOP_K=routing.top_k,
        SLOTS=triton.next_power_of_2(routing.top_k),
        GROUPS=num_groups,
        TOP_GROUPS=routing.top_groups,
        GROUP_SIZE=num_experts // num_groups,
        ROWS=triton.next_power_of_2(num_groups),
        LANES=triton.next_power_of_2(num_experts // num_groups),
        num_warps=1,
    )
    if num_tokens:
        _list_pairs[(num_experts,)](
            ids, counts, pairs, num_tokens, TOP_K=routing.top_k, LANES=1024, num_warps=4
        )
    return GpuRoutes(ids, weights, counts, pairs)


@triton.jit
def _route(
    logits: tl.tensor,
    bias: tl.tensor,  # Or None
    expert_scales: tl.tensor,  # Or None
    tokens: tl.tensor,
    ids: tl.tensor,
    weights: tl.tensor,
    scale: tl.float32,
    SOFTMAX: tl.constexpr,
    NORMALIZE: tl.constexpr,
    TOP_K: tl.constexpr,
    SLOTS: tl.constexpr,
    GROUPS: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """One program chooses one token's experts, which it holds as a row for each group."""
    token = tl.program_id(0).to(tl.int64)
    group, lane = tl.arange(0, ROWS), tl.arange(0, LANES)[None, :]
    real = (group[:, None] < GROUPS) & (lane < GROUP_SIZE)
    expert = tl.where(real, group[:, None] * GROUP_SIZE + lane, GROUPS * GROUP_SIZE)
    logit = tl.load(logits + token * (GROUPS * GROUP_SIZE) + expert, mask=real, other=float("-inf"))
    if SOFTMAX:
        scores = tl.exp(logit - tl.max(logit))
        scores /= tl.sum(scores)
    else:
        scores = tl.sigmoid(logit)
    ranks = scores
    if bias is not None:
        ranks += tl.load(bias + expert, mask=real, other=0.0).to(tl.float32)
    # NaN ranks last, so that even a ruined token names distinct experts that exist.
    ranks = tl.where(real, tl.where(ranks > -1e30, ranks, -1e30), float("-inf"))

    if GROUPS > 1:
        others = tl.where(lane == tl.argmax(ranks, 1)[:, None], float("-inf"), ranks)
        merit = tl.max(ranks, 1) + tl.max(others, 1)
        is_open = group < 0
        for _ in range(TOP_GROUPS):
            is_open |= group == tl.argmax(tl.where(is_open, float("-inf"), merit), 0)
        ranks = tl.where(is_open[:, None], ranks, float("-inf"))

    slot = tl.arange(0, SLOTS)
    chosen, weight = tl.zeros([SLOTS], tl.int32), tl.zeros([SLOTS], tl.float32)
    for index in range(TOP_K):
        best = tl.min(tl.where(ranks == tl.max(ranks), expert, GROUPS * GROUP_SIZE))
        chosen = tl.where(slot == index, best, chosen)
        weight = tl.where(slot == index, tl.sum(tl.where(expert == best, scores, 0.0)), weight)
        ranks = tl.where(expert == best, float("-inf"), ranks)
    if NORMALIZE:
        weight /= tl.sum(weight) + 1e-20
    if expert_scales is not None:
        weight *= tl.load(expert_scales + chosen)
    is_padding = tl.load(tokens + token * 2 + 1) < 0  # It has no block.
    tl.store(ids + token * TOP_K + slot, tl.where(is_padding, -1, chosen), mask=slot < TOP_K)
    tl.store(weights + token * TOP_K + slot, weight * scale, mask=slot < TOP_K)


@triton.jit(do_not_specialize=["num_tokens"])
def _list_pairs(
    ids: tl.tensor,
    counts: tl.tensor,
    pairs: tl.tensor,
    num_tokens: tl.int32,
    TOP_K: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """One program lists one expert's pairs, in the order of their tokens."""
    expert = tl.program_id(0)
    pairs += expert.to(tl.int64) * num_tokens
    count = 0
    for start in range(0, num_tokens * TOP_K, LANES):
        pair = start + tl.arange(0, LANES)
        is_ours = tl.load(ids + pair, mask=pair < num_tokens * TOP_K, other=-1) == expert
        tl.store(pairs + count + tl.cumsum(is_ours.to(tl.int32), 0) - 1, pair, mask=is_ours)
        count += tl.sum(is_ours.to(tl.int32), 0)
    tl.store(counts + expert, count)
