"""Runs each operation as it is called, as PyTorch's matrix products and a back end's kernels.

Nothing here reads a tensor's values on the host, so a pass can be captured in a CUDA graph.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from warmfleet.kernels.interface import (
    SILU,
    Activation,
    Attention,
    Definition,
    Matrix,
    MatrixRole,
    Norm,
    Projection,
    Recurrence,
    Routing,
)
from warmfleet.kernels.quantized import FP8, Quantized, Weight


class Joined(NamedTuple):
    parts: Sequence[Matrix]


class EagerKernels(ABC):
    """A back end, but for the kernels that the reference and Triton each write."""

    layout = "token-major"

    def matrix(self, projection: Projection, role: MatrixRole) -> Matrix:
        weight, bias = projection
        if isinstance(weight, Quantized):
            return self.quantized([weight], 1, role, None if bias is None else bias[None])
        if role == "router":  # Logits rounded to 16 bits would often tie.
            weight = weight.float()
        return Projection(weight, None if bias is None else bias.to(weight.dtype))

    def experts(
        self, weights: Iterable[Weight], count: int, role: MatrixRole, biases: Tensor | None = None
    ) -> Matrix:
        first = next(rest := iter(weights))
        each: Iterable[Any] = chain([first], rest)
        if isinstance(first, Quantized):
            return self.quantized(each, count, role, biases)
        stacked = first.new_empty(count, *first.shape)
        for place, weight in zip(stacked, each, strict=True):
            place.copy_(weight)
        return Projection(stacked, biases)

    def joined(self, parts: Sequence[Matrix]) -> Joined:
        return Joined(parts)

    def project(self, x: Tensor, matrix: Matrix) -> Tensor:
        if isinstance(matrix, Joined):
            return torch.cat([self.project(x, part) for part in matrix.parts], dim=1)
        if isinstance(matrix, Projection):
            return F.linear(x, dense(matrix), matrix.bias)
        return self.quantized_product(x, matrix)

    def project_gate(self, x: Tensor, matrix: Matrix, activation: Activation) -> Tensor:
        return self.gate(self.project(x, matrix), activation)

    def project_add(self, residual: Tensor, x: Tensor, matrix: Matrix, scale: float) -> Tensor:
        if not isinstance(matrix, Projection):
            return self.quantized_product(x, matrix, residual, scale)
        if matrix.bias is not None:
            residual.add_(matrix.bias, alpha=scale)
        return residual.addmm_(x, dense(matrix).T, alpha=scale)

    @abstractmethod
    def quantized(
        self, weights: Iterable[Quantized], count: int, role: MatrixRole, biases: Tensor | None
    ) -> Matrix:
        """Take a layer's experts, or one dense matrix."""

    @abstractmethod
    def quantized_product(
        self, x: Tensor, matrix: Matrix, residual: Tensor | None = None, scale: float = 1.0
    ) -> Tensor:
        """`project`, or with a residual `project_add`."""

    def build(self, definition: Definition) -> "EagerModel":
        return EagerModel(definition, self)

    @abstractmethod
    def norm(self, x: Tensor, norm: Norm) -> Tensor: ...

    @abstractmethod
    def norm_add(self, residual: Tensor, x: Tensor, norm: Norm, scale: float) -> Tensor: ...

    @abstractmethod
    def activate(
        self,
        gate: Tensor,  # [tokens, width or 1]; its rows may be apart, and those of `x` too
        x: Tensor,  # [tokens, width]
        activation: Activation,
    ) -> Tensor: ...

    def gate(self, gate_up: Tensor, activation: Activation = SILU) -> Tensor:
        gate, up = gate_up.chunk(2, dim=1)
        return self.activate(gate, up, activation)

    @abstractmethod
    def recur(
        self,
        inputs: Tensor,  # [tokens, channels + values + 2 * value_heads]
        recurrence: Recurrence,
        kv: Tensor,
        plan: Any,
    ) -> Tensor:  # [tokens, values]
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
        sinks: Tensor | None = None,
        kv_scales: tuple[float, float] = (1.0, 1.0),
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
        experts: Matrix,  # [experts, 2 * width, hidden]
        activation: Activation = SILU,
    ) -> Tensor:  # [tokens, top_k, width]
        ...

    @abstractmethod
    def experts_add(
        self,
        residual: Tensor,  # [tokens, hidden]; it is added to in place, and returned
        x: Tensor,  # [tokens, top_k, width]
        routes: Any,
        experts: Matrix,  # [experts, hidden, width]
        scale: float,
    ) -> Tensor: ...


class EagerModel(NamedTuple):
    definition: Definition
    kernels: EagerKernels

    def new_kv(self, shape: tuple[int, ...]) -> Tensor:
        dtype = FP8 if self.definition.fp8_kv else self.definition.dtype
        return torch.empty(shape, dtype=dtype, device=self.definition.device)

    def forward(self, tokens: Tensor, kv: Tensor, plan: Any, rows: Tensor | None) -> Tensor:
        return self.definition.forward(EagerOperations(self.kernels, tokens, kv, plan, rows))

    def logits(self, hidden: Tensor) -> Tensor:
        logits = self.kernels.project(hidden, self.definition.unembedding).float()
        return _scaled(logits, self.definition.logit_scale)


class EagerOperations(NamedTuple):
    """The `Operations` of one step."""

    kernels: EagerKernels
    tokens: Tensor
    kv: Tensor
    plan: Any
    rows: Tensor | None

    def embed(self, table: Projection, scale: float = 1.0) -> Tensor:
        return _scaled(F.embedding(self.tokens, dense(table)), scale)

    def norm(self, residual: Tensor, norm: Norm) -> Tensor:
        return self.kernels.norm(residual, norm)

    def norm_add(self, residual: Tensor, x: Tensor, norm: Norm, scale: float = 1.0) -> Tensor:
        return self.kernels.norm_add(residual, x, norm, scale)

    def zeros(self, residual: Tensor) -> Tensor:
        return torch.zeros_like(residual)

    def copy(self, residual: Tensor) -> Tensor:
        return residual.clone()

    def activate(self, gate: Tensor, x: Tensor, activation: Activation) -> Tensor:
        return self.kernels.activate(gate, x, activation)

    def project(self, x: Tensor, matrix: Matrix) -> Tensor:
        return self.kernels.project(x, matrix)

    def project_gate(self, x: Tensor, matrix: Matrix, activation: Activation = SILU) -> Tensor:
        return self.kernels.project_gate(x, matrix, activation)

    def project_add(
        self, residual: Tensor, x: Tensor, matrix: Matrix, scale: float = 1.0
    ) -> Tensor:
        return self.kernels.project_add(residual, x, matrix, scale)

    def attention(self, qkv: Tensor, attention: Attention) -> Tensor:
        kv, plan = self.kv, self.plan.window if attention.window else self.plan
        queries = self.kernels.rotate_and_store(qkv, attention, kv, plan)
        return self.kernels.attend(
            queries,
            kv,
            attention.layer,
            plan,
            attention.scale,
            attention.sinks,
            attention.kv_scales,
        )

    def recur(self, inputs: Tensor, recurrence: Recurrence) -> Tensor:
        return self.kernels.recur(inputs, recurrence, self.kv, self.plan)

    def pick(self, x: Tensor) -> Tensor:
        return x if self.rows is None else x[self.rows]

    def route(self, x: Tensor, router: Projection, routing: Routing) -> Any:
        return self.kernels.route(self.project(x.float(), router), routing, self.plan)

    def experts_gate(
        self, x: Tensor, routes: Any, experts: Matrix, activation: Activation = SILU
    ) -> Tensor:
        return self.kernels.experts_gate(x, routes, experts, activation)

    def experts_add(
        self, residual: Tensor, x: Tensor, routes: Any, experts: Matrix, scale: float = 1.0
    ) -> Tensor:
        return self.kernels.experts_add(residual, x, routes, experts, scale)


def dense(matrix: Projection) -> Tensor:
    assert isinstance(matrix.weight, Tensor)
    return matrix.weight


def _scaled(x: Tensor, scale: float) -> Tensor:
    return x if scale == 1 else x.mul_(scale)
