"""Runs each operation as it is called, as PyTorch's matrix products and a back end's kernels.

Nothing here reads a tensor's values on the host, so a pass can be captured in a CUDA graph.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from warmfleet.kernels.interface import (
    Attention,
    Definition,
    MatrixRole,
    Norm,
    Projection,
    Routing,
)


class EagerKernels(ABC):
    """A back end, but for the kernels that the reference and Triton each write."""

    layout = "token-major"

    def matrix(self, projection: Projection, role: MatrixRole) -> Projection:
        weight, bias = projection
        if role == "router":  # Logits rounded to 16 bits would often tie.
            weight = weight.float()
        return Projection(weight, None if bias is None else bias.to(weight.dtype))

    def experts(self, weights: Iterable[Tensor], count: int, role: MatrixRole) -> Tensor:
        for index, weight in enumerate(weights):
            if index == 0:
                stacked = weight.new_empty(count, *weight.shape)
            stacked[index] = weight
        return stacked

    def build(self, definition: Definition) -> "EagerModel":
        return EagerModel(definition, self)

    @abstractmethod
    def norm(self, x: Tensor, norm: Norm) -> Tensor: ...

    @abstractmethod
    def gate(
        self,
        gate_up: Tensor,  # [tokens, 2 * width]: the gate's half, then the other
    ) -> Tensor:  # [tokens, width]: silu(gate) * up
        ...

    @abstractmethod
    def rotate_and_store(
        self,
        qkv: Tensor,  # [tokens, (heads + 2 * kv_heads) * head_dim]
        attention: Attention,
        kv: Tensor,  # The whole pool; this step's keys and values are written to it
        plan: Any,
    ) -> Tensor:  # [tokens, heads, head_dim]: the queries, normed, rotated and scaled
        ...

    @abstractmethod
    def attend(
        self,
        queries: Tensor,  # [tokens, heads, head_dim]
        kv: Tensor,  # Positions past a request's stop hold anything, NaN included
        layer: int,
        plan: Any,
        scale: float | None = None,  # None is head_dim ** -0.5
    ) -> Tensor:  # [tokens, heads * head_dim]
        ...

    @abstractmethod
    def route(
        self,
        logits: Tensor,  # [tokens, experts], float32
        routing: Routing,
        plan: Any,
    ) -> Any: ...

    @abstractmethod
    def experts_gate(
        self,
        x: Tensor,  # [tokens, hidden]
        routes: Any,
        experts: Tensor,  # [experts, 2 * width, hidden]
    ) -> Tensor:  # [tokens, top_k, width]
        ...

    @abstractmethod
    def experts_add(
        self,
        residual: Tensor,  # [tokens, hidden]; it is added to in place, and returned
        x: Tensor,  # [tokens, top_k, width]
        routes: Any,
        experts: Tensor,  # [experts, hidden, width]
        scale: float,
    ) -> Tensor: ...


class EagerModel(NamedTuple):
    definition: Definition
    kernels: EagerKernels

    def new_kv(self, shape: tuple[int, ...]) -> Tensor:
        return torch.empty(shape, dtype=self.definition.dtype, device=self.definition.device)

    def forward(self, tokens: Tensor, kv: Tensor, plan: Any, rows: Tensor | None) -> Tensor:
        return self.definition.forward(EagerOperations(self.kernels, tokens, kv, plan, rows))

    def logits(self, hidden: Tensor) -> Tensor:
        logits = F.linear(hidden, *self.definition.unembedding).float()
        return _scaled(logits, self.definition.logit_scale)


class EagerOperations(NamedTuple):
    """The `Operations` of one step."""

    kernels: EagerKernels
    tokens: Tensor
    kv: Tensor
    plan: Any
    rows: Tensor | None

    def embed(self, table: Projection, scale: float = 1.0) -> Tensor:
        return _scaled(F.embedding(self.tokens, table.weight), scale)

    def norm(self, residual: Tensor, norm: Norm) -> Tensor:
        return self.kernels.norm(residual, norm)

    def project(self, x: Tensor, matrix: Projection) -> Tensor:
        return F.linear(x, *matrix)

    def project_gate(self, x: Tensor, matrix: Projection) -> Tensor:
        return self.kernels.gate(F.linear(x, *matrix))

    def project_add(
        self, residual: Tensor, x: Tensor, matrix: Projection, scale: float = 1.0
    ) -> Tensor:
        if matrix.bias is not None:
            residual.add_(matrix.bias, alpha=scale)
        return residual.addmm_(x, matrix.weight.T, alpha=scale)

    def attention(self, qkv: Tensor, attention: Attention) -> Tensor:
        queries = self.kernels.rotate_and_store(qkv, attention, self.kv, self.plan)
        return self.kernels.attend(queries, self.kv, attention.layer, self.plan, attention.scale)

    def pick(self, x: Tensor) -> Tensor:
        return x if self.rows is None else x[self.rows]

    def route(self, x: Tensor, router: Projection, routing: Routing) -> Any:
        return self.kernels.route(F.linear(x.float(), *router), routing, self.plan)

    def experts_gate(self, x: Tensor, routes: Any, experts: Tensor) -> Tensor:
        return self.kernels.experts_gate(x, routes, experts)

    def experts_add(
        self, residual: Tensor, x: Tensor, routes: Any, experts: Tensor, scale: float = 1.0
    ) -> Tensor:
        return self.kernels.experts_add(residual, x, routes, experts, scale)


def _scaled(x: Tensor, scale: float) -> Tensor:
    return x if scale == 1 else x.mul_(scale)
