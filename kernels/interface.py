"""The operations in which a model is written, and what a back end must offer to run them.

A model family writes its forward pass once, as calls of `Operations` on values that it cannot look
into. The reference and Triton back ends run each call at once (`eager`). The CPU back end makes the
calls once, at loading, and records them. `reference` is the specification of each operation.

The KV pool is [blocks, layers, 2, kv_heads, block_size, head_dim], so that a block travels as one
piece. A back end may order one layer's part of a block as it likes, and names that in `layout`.
Windows and recurrent states lie in blocks of the same pool, as the module `layout` describes.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

import warmfleet.compat  # noqa: F401  (old names keep importing)
from warmfleet.kernels.quantized import Weight

# Each back end has its own types for these three.
Value = Any  # Activations, with one row for each token
Routes = Any  # Each token's chosen experts, and their weights
Matrix = Any  # Weights, in the form in which the back end multiplies by them

# What a matrix is for. A gated one holds the gate's outputs, then as many that they multiply.
MatrixRole = Literal["plain", "gated", "router"]


class Heads(NamedTuple):
    num_heads: int
    num_kv_heads: int
    head_dim: int


class DeltaHeads(NamedTuple):
    """The shape of a gated DeltaNet layer. Neighbouring value heads share a key head."""

    num_key_heads: int
    num_value_heads: int
    key_dim: int
    value_dim: int
    taps: int  # The tokens that the convolution sees

    @property
    def values(self) -> int:
        return self.num_value_heads * self.value_dim

    @property
    def channels(self) -> int:
        """The queries, keys and values of all heads, which pass through the convolution."""
        return 2 * self.num_key_heads * self.key_dim + self.values

    @property
    def num_units(self) -> int:
        """A unit is one head's query, key or value."""
        return 2 * self.num_key_heads + self.num_value_heads

    @property
    def unit_dims(self) -> list[int]:
        return [self.key_dim] * 2 * self.num_key_heads + [self.value_dim] * self.num_value_heads

    @property
    def width(self) -> int:
        """What a unit is padded to in a state."""
        return max(32, 1 << (max(self.key_dim, self.value_dim) - 1).bit_length())

    @property
    def squares_per_layer(self) -> int:
        return self.num_value_heads + math.ceil(self.num_units * (self.taps - 1) / self.width)


class WindowRows(NamedTuple):
    size: int
    heads: Heads
    # [requests, max_rows, row_blocks]. A request's first row is the first that its `start` sees.
    block_ids: NDArray[np.int32]


class RecurrentStates(NamedTuple):
    block_ids: NDArray[np.int32]  # [requests + saves, blocks]: each one's state, then the saves'
    saves: NDArray[np.int32]  # [saves, 2], sorted: a request, and the position after which to save


class Batch(NamedTuple):
    """Where a step's tokens lie, on the host. Requests are packed end to end."""

    spans: NDArray[np.int32]  # [requests, 2]: each request's [start, stop) positions
    block_ids: NDArray[np.int32]  # [requests, max_blocks]; entries past a request's end are 0
    window: WindowRows | None = None
    recurrent: RecurrentStates | None = None


class Activation(NamedTuple):
    """How a gate g acts on a value u: g * sigmoid(slope * g + cubic * g ** 3) * (u + shift)."""

    slope: float = 1.0
    cubic: float = 0.0
    limit: float = math.inf  # First g is clamped from above, and u from both sides.
    shift: float = 0.0
    is_bare: bool = False  # Whether the first factor g is left out


SILU, SIGMOID = Activation(), Activation(is_bare=True)
GELU = Activation(math.sqrt(8 / math.pi), 0.044715 * math.sqrt(8 / math.pi))  # In its tanh form


class Projection(NamedTuple):
    weight: Weight  # [outputs, inputs]
    bias: Tensor | None


class Norm(NamedTuple):
    """An RMSNorm."""

    weight: Tensor  # [width]
    eps: float


class Attention(NamedTuple):
    """One layer's causal attention, from its queries, keys and values to the heads' outputs."""

    layer: int  # Its place among the full layers of the pool, or among the window layers
    heads: Heads
    scale: float  # Multiplies the scores before the softmax
    # [positions, 2, rotary_dim / 2], float32: cosines, then sines. Only the first rotary_dim
    # elements of a head are rotated, and element i pairs with element i + rotary_dim / 2.
    rotary: Tensor
    head_norms: tuple[Norm, Norm] | None = None  # For each query and each key, before rotation
    query_scales: Tensor | None = None  # [positions], float32: multiplies a token's queries
    window: int = 0  # A token sees only so many positions, its own included. 0 is all of them.
    sinks: Tensor | None = None  # [heads], float32: a score that joins each softmax, with no value
    norms_values: bool = False  # As the keys are normed, but with no weight
    stores: bool = True  # If not, it is given only queries, and reads what another layer stored.
    # An FP8 pool holds the keys and the values divided by these, and clamped to the type's range.
    kv_scales: tuple[float, float] = (1.0, 1.0)


class Recurrence(NamedTuple):
    """One layer's gated DeltaNet. `reference_delta` has its equations."""

    layer: int  # Its place in a recurrent state
    heads: DeltaHeads
    convolution: Tensor  # [channels, taps], float32. The last tap is the token's own.
    decay_rates: Tensor  # [value_heads], float32
    decay_biases: Tensor  # [value_heads], float32
    norm: Norm  # Of each head's output, before its gate


class Routing(NamedTuple):
    """How a mixture of experts turns its router's logits into a choice of experts."""

    num_experts: int
    top_k: int  # Experts for each token
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    normalize: bool = True  # Whether the chosen experts' scores are scaled to sum to 1
    scale: float = 1.0  # Multiplies the weights, after that
    bias: Tensor | None = None  # [experts]: added to scores for choosing, but not for weighting
    # Experts form equal groups, each ranked by the sum of its two best, and only the best groups'
    # experts can be chosen.
    num_groups: int = 1
    top_groups: int = 1
    expert_scales: Tensor | None = None  # [experts], float32: multiplies each one's weight


class Operations(Protocol):
    """One step's arithmetic. The back end knows the step's tokens, positions and KV pool."""

    def embed(self, table: Matrix, scale: float = 1.0) -> Value:
        """Each token's row of the table, times `scale`. This starts the residual stream."""

    def norm(self, residual: Value, norm: Norm) -> Value: ...

    def norm_add(self, residual: Value, x: Value, norm: Norm, scale: float = 1.0) -> Value:
        """scale * (residual + norm(x)), of a projection or a residual. It may be in place."""

    def zeros(self, residual: Value) -> Value:
        """A second residual stream of the same shape."""

    def copy(self, residual: Value) -> Value:
        """The stream as it stands, for where a norm's result would go."""

    def activate(self, gate: Value, x: Value, activation: Activation) -> Value:
        """Let a projection act on `x`, element by element. One of width 1 acts on a whole row."""

    def project(self, x: Value, matrix: Matrix) -> Value:
        """x @ weight.T + bias"""

    def project_gate(self, x: Value, matrix: Matrix, activation: Activation = SILU) -> Value:
        """`activate`, of the two halves of a gated matrix's projection."""

    def project_add(self, residual: Value, x: Value, matrix: Matrix, scale: float = 1.0) -> Value:
        """residual + scale * project(x, matrix). It may overwrite `residual`."""

    def attention(self, qkv: Value, attention: Attention) -> Value:
        """Store this step's keys and values in the pool, and attend to all up to each token.

        A row of `qkv` is the queries, then the keys, then the values.
        """

    def recur(self, inputs: Value, recurrence: Recurrence) -> Value:
        """Take each request's state through its tokens, and write the states that it saves.

        A row of `inputs` is the queries, keys and values, the gates of the outputs, and for each
        value head first how strongly it writes and then how fast it decays.
        """

    def pick(self, x: Value) -> Value:
        """Keep only the rows whose output the caller wants. No mixing of tokens may follow."""

    def route(self, x: Value, router: Matrix, routing: Routing) -> Routes: ...

    def experts_gate(
        self, x: Value, routes: Routes, experts: Matrix, activation: Activation = SILU
    ) -> Value:
        """`project_gate` of each token by each of its experts: top_k rows for a token."""

    def experts_add(
        self, residual: Value, x: Value, routes: Routes, experts: Matrix, scale: float = 1.0
    ) -> Value:
        """`project_add` of each row of `experts_gate` by its expert, times that one's weight."""


class Definition(NamedTuple):
    """A loaded model, as its family hands it to a back end."""

    forward: Callable[[Operations], Value]  # Returns the picked rows' final hidden states, normed
    unembedding: Matrix
    logit_scale: float
    dtype: torch.dtype
    device: torch.device
    fp8_kv: bool = False  # Whether the pool's type is `quantized.FP8`, and not `dtype`


class Model(Protocol):
    """The methods of `worker.model.transformer.Transformer` that touch tensors."""

    def new_kv(self, shape: tuple[int, ...]) -> Tensor: ...

    def forward(self, tokens: Tensor, kv: Tensor, plan: Any, rows: Tensor | None) -> Tensor: ...

    def logits(self, hidden: Tensor) -> Tensor: ...


class MatrixMaker(Protocol):
    """Puts weights in a back end's own form. The caller then drops the tensors that it gave.

    A router and a table for `embed` are never quantised.
    """

    def matrix(self, projection: Projection, role: MatrixRole) -> Matrix: ...

    def experts(
        self, weights: Iterable[Weight], count: int, role: MatrixRole, biases: Tensor | None = None
    ) -> Matrix:
        """Take `count` matrices of one shape and kind. Each is read when it is reached."""

    def joined(self, parts: Sequence[Matrix]) -> Matrix:
        """Plain matrices of different kinds, whose outputs `project` puts end to end."""


class Kernels(MatrixMaker, Protocol):
    """A back end."""

    layout: str

    def build(self, definition: Definition) -> Model: ...

    def plan(self, batch: Batch, heads: Heads, block_size: int) -> Any:
        """Work out, once a step, what attention and recurrence need in every layer."""
