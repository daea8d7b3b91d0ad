"""What a model needs from a back end. `reference` is the specification of each operation.

The KV pool is [blocks, layers, 2, kv_heads, block_size, head_dim], so that a block travels as one
piece. A back end may order one layer's part of a block as it likes, and names that in `layout`.
"""

from collections.abc import Callable, Iterable
from typing import Any, Generic, NamedTuple, Protocol, TypeVar, runtime_checkable

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

import warmfleet.compat  # noqa: F401  (old names keep importing)

Linear = Callable[[Tensor], Tensor]  # [tokens, inputs] -> [tokens, outputs]
Matrix = TypeVar("Matrix")


class Batch(NamedTuple):
    """Where a step's tokens lie, on the host. Requests are packed end to end."""

    spans: NDArray[np.int32]  # [requests, 2]: each request's [start, stop) positions
    block_ids: NDArray[np.int32]  # [requests, max_blocks]; entries past a request's end are 0


class Heads(NamedTuple):
    num_heads: int
    num_kv_heads: int
    head_dim: int


class Kernels(Protocol):
    layout: str

    def linear(self, weight: Tensor, bias: Tensor | None) -> Linear:
        """Prepare a product with `weight`, [outputs, inputs], which the caller then drops."""

    def plan(self, batch: Batch, heads: Heads, block_size: int) -> Any:
        """Work out, once a step, what `rotate_and_store` and `attend` need in every layer."""

    def add_norm(
        self,
        update: Tensor | None,  # [tokens, hidden]
        residual: Tensor,  # [tokens, hidden]; `update` is added to it in place
        weight: Tensor,  # [hidden]
        eps: float,
    ) -> Tensor:  # [tokens, hidden]: the RMSNorm of the new residual
        ...

    def rotate_and_store(
        self,
        qkv: Tensor,  # [tokens, (heads + 2 * kv_heads) * head_dim]
        rotary: Tensor,  # [positions, 2, head_dim / 2], float32: cosines, then sines
        head_norms: tuple[Tensor, Tensor, float] | None,  # Qwen3's query and key weights, and eps
        kv: Tensor,  # The whole pool; this step's keys and values are written to it
        layer: int,
        plan: Any,
    ) -> Tensor:  # [tokens, heads, head_dim]: the rotated queries
        ...

    def attend(
        self,
        queries: Tensor,  # [tokens, heads, head_dim]
        kv: Tensor,  # Positions past a request's stop hold anything, NaN included
        layer: int,
        plan: Any,
    ) -> Tensor:  # [tokens, heads * head_dim]
        ...

    def gate(
        self,
        gate_up: Tensor,  # [tokens, 2 * width]: the gate's half, then the other
    ) -> Tensor:  # [tokens, width]: silu(gate) * up
        ...


class Projection(NamedTuple):
    weight: Tensor  # [outputs, inputs]
    bias: Tensor | None


class Layer(NamedTuple, Generic[Matrix]):
    attention_norm: Tensor
    qkv: Matrix
    head_norms: Tensor | None  # [2, head_dim]: Qwen3's, for queries and for keys
    output: Matrix
    mlp_norm: Tensor
    gate_up: Matrix
    down: Matrix


class Parameters(NamedTuple):
    heads: Heads
    eps: float
    rotary: Tensor
    embedding: Tensor
    layers: Iterable[Layer[Projection]]  # Each is read from disk when it is reached.
    final_norm: Tensor
    head: Tensor  # The very object `embedding`, when the two are tied


class Model(Protocol):
    """The methods of `worker.model.transformer.Transformer` that touch tensors."""

    def new_kv(self, shape: tuple[int, ...]) -> Tensor: ...

    def forward(self, tokens: Tensor, kv: Tensor, plan: Any, rows: Tensor | None) -> Tensor: ...

    def logits(self, hidden: Tensor) -> Tensor: ...


@runtime_checkable
class FusedKernels(Protocol):
    """A back end that chains the operations of `Kernels` itself, with no return to Python."""

    layout: str

    def plan(self, batch: Batch, heads: Heads, block_size: int) -> Any: ...

    def fuse(self, parameters: Parameters) -> Model: ...
