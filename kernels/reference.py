"""Each operation in plain PyTorch: the specification that the other back ends are tested against.

Arithmetic is in float32, and a result is rounded once, to the type of its input.
"""

from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from warmfleet.kernels.interface import Batch, Heads, Linear


class RequestSlots(NamedTuple):
    rows: slice  # Its tokens among the step's
    start: int
    block_ids: Tensor  # [stop]: the block of each of its positions
    offsets: Tensor  # [stop]: and the place within that block


class ReferencePlan(NamedTuple):
    heads: Heads
    requests: list[RequestSlots]


class ReferenceKernels:
    layout = "token-major"

    def linear(self, weight: Tensor, bias: Tensor | None) -> Linear:
        return partial(F.linear, weight=weight, bias=bias)

    def plan(self, batch: Batch, heads: Heads, block_size: int) -> ReferencePlan:
        requests, row = [], 0
        for (start, stop), block_ids in zip(batch.spans.tolist(), batch.block_ids, strict=True):
            positions = torch.arange(stop)
            blocks = torch.tensor(block_ids, dtype=torch.int64)[positions // block_size]
            rows = slice(row, row + stop - start)
            requests.append(RequestSlots(rows, start, blocks, positions % block_size))
            row = rows.stop
        return ReferencePlan(heads, requests)

    def add_norm(
        self, update: Tensor | None, residual: Tensor, weight: Tensor, eps: float
    ) -> Tensor:
        if update is not None:
            residual += update
        return rms_norm(residual.float(), weight, eps).to(residual.dtype)

    def rotate_and_store(
        self,
        qkv: Tensor,
        rotary: Tensor,
        head_norms: tuple[Tensor, Tensor, float] | None,
        kv: Tensor,
        layer: int,
        plan: ReferencePlan,
    ) -> Tensor:
        num_heads, num_kv_heads, head_dim = plan.heads
        by_head = qkv.float().unflatten(1, (-1, head_dim))
        queries, keys, values = by_head.split([num_heads, num_kv_heads, num_kv_heads], dim=1)
        if head_norms is not None:
            query_weight, key_weight, eps = head_norms
            queries, keys = rms_norm(queries, query_weight, eps), rms_norm(keys, key_weight, eps)
        rotated = torch.zeros_like(queries)
        for rows, start, block_ids, offsets in plan.requests:
            angles = rotary[start : len(offsets)]
            blocks, places = block_ids[start:], offsets[start:]
            rotated[rows] = rotate(queries[rows], angles)
            kv[blocks, layer, 0, :, places] = rotate(keys[rows], angles).to(kv.dtype)
            kv[blocks, layer, 1, :, places] = values[rows].to(kv.dtype)
        return rotated.to(qkv.dtype)

    def attend(self, queries: Tensor, kv: Tensor, layer: int, plan: ReferencePlan) -> Tensor:
        num_heads, num_kv_heads, head_dim = plan.heads
        output = torch.zeros_like(queries)
        for rows, start, block_ids, offsets in plan.requests:
            stored = kv[block_ids, layer, :, :, offsets].float()  # [stop, 2, kv_heads, head_dim]
            keys, values = stored.repeat_interleave(num_heads // num_kv_heads, dim=2).unbind(1)
            scores = torch.einsum("qhd,khd->hqk", queries[rows].float(), keys) * head_dim**-0.5
            positions = torch.arange(len(offsets), device=kv.device)
            scores.masked_fill_(positions > positions[start:, None], -torch.inf)
            output[rows] = torch.einsum("hqk,khd->qhd", scores.softmax(-1), values).to(kv.dtype)
        return output.flatten(1)

    def gate(self, gate_up: Tensor) -> Tensor:
        gate, up = gate_up.float().chunk(2, dim=1)
        return (F.silu(gate) * up).to(gate_up.dtype)


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * weight.float()


def rotate(
    x: Tensor,  # [tokens, heads, head_dim]; element i pairs with element i + head_dim / 2
    angles: Tensor,  # [tokens, 2, head_dim / 2]
) -> Tensor:
    cos, sin = angles[:, None].unbind(2)
    first, second = x.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)
