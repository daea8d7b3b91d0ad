"""Each operation in plain PyTorch: the specification that the other back ends are tested against.

Arithmetic is in float32, and a result is rounded once, to the type of its input.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from warmfleet.kernels.eager import EagerKernels
from warmfleet.kernels.interface import Attention, Batch, Heads, Norm, Routing


class RequestSlots(NamedTuple):
    rows: slice  # Its tokens among the step's
    start: int
    block_ids: Tensor  # [stop]: the block of each of its positions
    offsets: Tensor  # [stop]: and the place within that block


class ReferencePlan(NamedTuple):
    heads: Heads
    requests: list[RequestSlots]


class ExpertChoices(NamedTuple):
    ids: Tensor  # [tokens, top_k]
    weights: Tensor  # [tokens, top_k], float32


class ReferenceKernels(EagerKernels):
    def plan(self, batch: Batch, heads: Heads, block_size: int) -> ReferencePlan:
        requests, row = [], 0
        for (start, stop), block_ids in zip(batch.spans.tolist(), batch.block_ids, strict=True):
            positions = torch.arange(stop)
            blocks = torch.tensor(block_ids, dtype=torch.int64)[positions // block_size]
            rows = slice(row, row + stop - start)
            requests.append(RequestSlots(rows, start, blocks, positions % block_size))
            row = rows.stop
        return ReferencePlan(heads, requests)

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        return rms_norm(x.float(), *norm).to(x.dtype)

    def rotate_and_store(
        self, qkv: Tensor, attention: Attention, kv: Tensor, plan: ReferencePlan
    ) -> Tensor:
        (num_heads, num_kv_heads, head_dim), layer = attention.heads, attention.layer
        by_head = qkv.float().unflatten(1, (-1, head_dim))
        queries, keys, values = by_head.split([num_heads, num_kv_heads, num_kv_heads], dim=1)
        if attention.head_norms is not None:
            query_norm, key_norm = attention.head_norms
            queries, keys = rms_norm(queries, *query_norm), rms_norm(keys, *key_norm)
        rotated = torch.zeros_like(queries)
        for rows, start, block_ids, offsets in plan.requests:
            angles = attention.rotary[start : len(offsets)]
            blocks, places = block_ids[start:], offsets[start:]
            rotated[rows] = rotate(queries[rows], angles)
            if attention.query_scales is not None:
                rotated[rows] *= attention.query_scales[start : len(offsets), None, None]
            kv[blocks, layer, 0, :, places] = rotate(keys[rows], angles).to(kv.dtype)
            kv[blocks, layer, 1, :, places] = values[rows].to(kv.dtype)
        return rotated.to(qkv.dtype)

    def attend(
        self,
        queries: Tensor,
        kv: Tensor,
        layer: int,
        plan: ReferencePlan,
        scale: float | None = None,
    ) -> Tensor:
        num_heads, num_kv_heads, head_dim = plan.heads
        scale = head_dim**-0.5 if scale is None else scale
        output = torch.zeros_like(queries)
        for rows, start, block_ids, offsets in plan.requests:
            stored = kv[block_ids, layer, :, :, offsets].float()  # [stop, 2, kv_heads, head_dim]
            keys, values = stored.repeat_interleave(num_heads // num_kv_heads, dim=2).unbind(1)
            scores = torch.einsum("qhd,khd->hqk", queries[rows].float(), keys) * scale
            positions = torch.arange(len(offsets), device=kv.device)
            scores.masked_fill_(positions > positions[start:, None], -torch.inf)
            output[rows] = torch.einsum("hqk,khd->qhd", scores.softmax(-1), values).to(kv.dtype)
        return output.flatten(1)

    def gate(self, gate_up: Tensor) -> Tensor:
        gate, up = gate_up.float().chunk(2, dim=1)
        return (F.silu(gate) * up).to(gate_up.dtype)

    def route(self, logits: Tensor, routing: Routing, plan: object) -> ExpertChoices:
        scores = logits.softmax(1) if routing.scoring == "softmax" else logits.sigmoid()
        ranks = scores if routing.bias is None else scores + routing.bias
        if routing.top_groups < routing.num_groups:
            groups = ranks.unflatten(1, (routing.num_groups, -1))
            best = groups.topk(2).values.sum(2).topk(routing.top_groups).indices
            is_open = torch.zeros_like(groups[..., 0], dtype=torch.bool).scatter_(1, best, True)
            ranks = groups.masked_fill(~is_open[..., None], -torch.inf).flatten(1)
        ids = ranks.topk(routing.top_k).indices
        weights = scores.gather(1, ids)
        if routing.normalize:
            weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
        return ExpertChoices(ids, weights * routing.scale)

    def experts_gate(self, x: Tensor, routes: ExpertChoices, experts: Tensor) -> Tensor:
        gated = x.new_zeros(*routes.ids.shape, experts.shape[1] // 2)
        for expert in routes.ids.unique():
            tokens, slots = torch.where(routes.ids == expert)
            gate_up = F.linear(x[tokens].float(), experts[expert].float())
            gated[tokens, slots] = self.gate(gate_up).to(x.dtype)
        return gated

    def experts_add(
        self, residual: Tensor, x: Tensor, routes: ExpertChoices, experts: Tensor, scale: float
    ) -> Tensor:
        update = torch.zeros_like(residual, dtype=torch.float32)
        for expert in routes.ids.unique():
            tokens, slots = torch.where(routes.ids == expert)
            output = F.linear(x[tokens, slots].float(), experts[expert].float())
            update[tokens] += routes.weights[tokens, slots, None] * output
        return residual.copy_(residual.float() + scale * update)


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * weight.float()


def rotate(
    x: Tensor,  # [tokens, heads, head_dim]
    angles: Tensor,  # [tokens, 2, rotary_dim / 2]
) -> Tensor:
    cos, sin = angles[:, None].unbind(2)
    half = angles.shape[2]
    first, second, rest = x.split([half, half, x.shape[2] - 2 * half], dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], dim=-1)
