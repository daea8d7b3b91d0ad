"""Each operation in plain PyTorch: the specification that the other back ends are tested against.

Arithmetic is in float32, and a result is rounded once, to the type of its input.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from warmfleet.kernels.eager import EagerKernels, dense
from warmfleet.kernels.interface import (
    SILU,
    Activation,
    Attention,
    Batch,
    Heads,
    MatrixRole,
    Norm,
    Projection,
    Recurrence,
    RecurrentStates,
    Routing,
)
from warmfleet.kernels.layout import planes_per_block, window_origins
from warmfleet.kernels.quantized import FP8, FP8_MAX, Quantized, Weight
from warmfleet.kernels.reference_delta import StoredState, delta_rule


class RequestSlots(NamedTuple):
    """Where a request's positions lie, from the first that is kept to its `stop`."""

    rows: slice  # Its tokens among the step's
    start: int
    block_ids: Tensor  # [positions], or in a window [positions, row_blocks]
    offsets: Tensor  # [positions]: the place within a block
    positions: Tensor


class ReferencePlan(NamedTuple):
    heads: Heads
    requests: list[RequestSlots]
    window_size: int = 0  # Only in the window layers' plan
    window: "ReferencePlan | None" = None
    recurrent: RecurrentStates | None = None


class ExpertChoices(NamedTuple):
    ids: Tensor  # [tokens, top_k]
    weights: Tensor  # [tokens, top_k], float32


class QuantizedStack(NamedTuple):
    weight: list[Quantized]  # One for each expert, or just one
    bias: Tensor | None


Experts = Projection | QuantizedStack


class ReferenceKernels(EagerKernels):
    def quantized(
        self, weights: Iterable[Quantized], count: int, role: MatrixRole, biases: Tensor | None
    ) -> QuantizedStack:
        return QuantizedStack(list(weights), biases)

    def quantized_product(
        self, x: Tensor, matrix: QuantizedStack, residual: Tensor | None = None, scale: float = 1.0
    ) -> Tensor:
        output = _by_expert(x, matrix, 0)
        return output.to(x.dtype) if residual is None else residual.copy_(residual + scale * output)

    def plan(self, batch: Batch, heads: Heads, block_size: int) -> ReferencePlan:
        def slots(tables: Iterable[NDArray[np.int32]], origins: list[int]) -> list[RequestSlots]:
            requests, row = [], 0
            for (start, stop), ids, origin in zip(
                batch.spans.tolist(), tables, origins, strict=True
            ):
                positions, rows = torch.arange(origin, stop), slice(row, row + stop - start)
                blocks = torch.tensor(ids, dtype=torch.int64)[(positions - origin) // block_size]
                requests.append(
                    RequestSlots(rows, start, blocks, positions % block_size, positions)
                )
                row = rows.stop
            return requests

        plan = ReferencePlan(heads, slots(batch.block_ids, [0] * len(batch.spans)))
        if window := batch.window:
            requests = slots(window.block_ids, window_origins(batch, block_size).tolist())
            plan = plan._replace(window=ReferencePlan(window.heads, requests, window.size))
        return plan._replace(recurrent=batch.recurrent)

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        return rms_norm(x.float(), *norm).to(x.dtype)

    def norm_add(self, residual: Tensor, x: Tensor, norm: Norm, scale: float) -> Tensor:
        return residual.copy_(scale * (residual.float() + rms_norm(x.float(), *norm)))

    def activate(self, gate: Tensor, x: Tensor, activation: Activation) -> Tensor:
        slope, cubic, limit, shift, is_bare = activation
        gate, up = gate.float().clamp(max=limit), x.float().clamp(-limit, limit)
        opening = torch.sigmoid(gate * (slope + cubic * gate * gate))
        return ((opening if is_bare else gate * opening) * (up + shift)).to(x.dtype)

    def rotate_and_store(
        self, qkv: Tensor, attention: Attention, kv: Tensor, plan: ReferencePlan
    ) -> Tensor:
        num_heads, num_kv_heads, head_dim = attention.heads
        by_head, num_stored = (
            qkv.float().unflatten(1, (-1, head_dim)),
            num_kv_heads * attention.stores,
        )
        queries, keys, values = by_head.split([num_heads, num_stored, num_stored], dim=1)
        if attention.head_norms is not None:
            query_norm, key_norm = attention.head_norms
            queries, keys = rms_norm(queries, *query_norm), rms_norm(keys, *key_norm)
            if attention.norms_values:
                values = rms_norm(values, torch.ones_like(key_norm.weight), key_norm.eps)
        rotated = torch.zeros_like(queries)
        for request in plan.requests:
            rows, new = request.rows, request.positions >= request.start
            positions = request.positions[new].to(kv.device)
            rotated[rows] = rotate(queries[rows], attention.rotary[positions])
            if attention.query_scales is not None:
                rotated[rows] *= attention.query_scales[positions, None, None]
            if attention.stores:
                planes, blocks, places, offsets = _locate(kv, attention.layer, plan, request)
                both = torch.stack(
                    [rotate(keys[rows], attention.rotary[positions]), values[rows]], 2
                )
                if kv.dtype == FP8:
                    both /= both.new_tensor(attention.kv_scales)[:, None]
                    both.clamp_(-FP8_MAX, FP8_MAX)
                planes[blocks[new], places, :, offsets[new]] = both.to(kv.dtype)
        return rotated.to(qkv.dtype)

    def attend(
        self,
        queries: Tensor,
        kv: Tensor,
        layer: int,
        plan: ReferencePlan,
        scale: float | None = None,
        sinks: Tensor | None = None,
        kv_scales: tuple[float, float] = (1.0, 1.0),
    ) -> Tensor:
        num_heads, num_kv_heads, head_dim = plan.heads
        scale = head_dim**-0.5 if scale is None else scale
        output = torch.zeros_like(queries)
        for request in plan.requests:
            planes, blocks, places, offsets = _locate(kv, layer, plan, request)
            stored = planes[blocks, places, :, offsets].float()  # [positions, kv_heads, 2, dim]
            if kv.dtype == FP8:
                stored *= stored.new_tensor(kv_scales)[:, None]
            keys, values = stored.repeat_interleave(num_heads // num_kv_heads, dim=1).unbind(2)
            scores = torch.einsum("qhd,khd->hqk", queries[request.rows].float(), keys) * scale
            positions = request.positions.to(kv.device)
            ages = positions[positions >= request.start, None] - positions
            scores.masked_fill_((ages < 0) | (ages >= (plan.window_size or torch.inf)), -torch.inf)
            total = scores.logsumexp(-1, keepdim=True)
            if sinks is not None:
                total = torch.logaddexp(total, sinks[:, None, None])
            weights = (scores - total).exp()
            output[request.rows] = torch.einsum("hqk,khd->qhd", weights, values)
        return output.flatten(1)

    def recur(
        self, inputs: Tensor, recurrence: Recurrence, kv: Tensor, plan: ReferencePlan
    ) -> Tensor:
        assert plan.recurrent is not None
        heads, (block_ids, saves) = recurrence.heads, plan.recurrent
        states = [StoredState(kv, ids, recurrence) for ids in block_ids]
        saved = {
            tuple(save): states[len(plan.requests) + i] for i, save in enumerate(saves.tolist())
        }
        output = inputs.new_zeros(len(inputs), heads.values)
        for index, (rows, start, *_) in enumerate(plan.requests):
            state = states[index].read(is_empty=start == 0)
            for position, row in enumerate(range(rows.start, rows.stop), start + 1):
                output[row], state = delta_rule(inputs[row].float(), state, recurrence)
                if (index, position) in saved:
                    saved[index, position].write(state)
            states[index].write(state)
        return output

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
        if routing.expert_scales is not None:
            weights = weights * routing.expert_scales[ids]
        return ExpertChoices(ids, weights * routing.scale)

    def experts_gate(
        self, x: Tensor, routes: ExpertChoices, experts: Experts, activation: Activation = SILU
    ) -> Tensor:
        gated = x.new_zeros(*routes.ids.shape, _weight_of(experts, 0).shape[0] // 2)
        for expert in routes.ids.unique().tolist():
            tokens, slots = torch.where(routes.ids == expert)
            gate_up = _by_expert(x[tokens], experts, expert)
            gated[tokens, slots] = self.gate(gate_up, activation).to(x.dtype)
        return gated

    def experts_add(
        self, residual: Tensor, x: Tensor, routes: ExpertChoices, experts: Experts, scale: float
    ) -> Tensor:
        update = torch.zeros_like(residual, dtype=torch.float32)
        for expert in routes.ids.unique().tolist():
            tokens, slots = torch.where(routes.ids == expert)
            output = _by_expert(x[tokens, slots], experts, expert)
            update[tokens] += routes.weights[tokens, slots, None] * output
        return residual.copy_(residual.float() + scale * update)


def _locate(
    kv: Tensor, layer: int, plan: ReferencePlan, request: RequestSlots
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the pool as [blocks, planes, 2, block_size, head_dim], and a layer's places in it.

    They are each position's block for each KV head, each head's plane and each position's offset.
    """
    heads, offsets = torch.arange(plan.heads.num_kv_heads), request.offsets[:, None]
    if not plan.window_size:
        return kv[:, layer].transpose(1, 2), request.block_ids[:, None], heads, offsets
    shape = (planes_per_block(kv, plan.heads), 2, kv.shape[4], plan.heads.head_dim)
    planes = kv.flatten(1)[:, : math.prod(shape)].unflatten(1, shape)
    index = layer * len(heads) + heads
    return planes, request.block_ids[:, index // shape[0]], index % shape[0], offsets


def _by_expert(x: Tensor, experts: Experts, expert: int) -> Tensor:
    weight, bias = _weight_of(experts, expert), experts.bias
    decoded = weight.decode() if isinstance(weight, Quantized) else weight.float()
    return F.linear(x.float(), decoded, None if bias is None else bias[expert].float())


def _weight_of(experts: Experts, expert: int) -> Weight:
    return (dense(experts) if isinstance(experts, Projection) else experts.weight)[expert]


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
