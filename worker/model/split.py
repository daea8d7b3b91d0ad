"""How a model is cut over ranks, as in Megatron-LM's tensor parallelism.

A rank keeps some heads of each mixer, and some of each feed-forward network's width. So the first
matrix of a block is cut by its outputs, and the last by its inputs. That one's product is partial:
the true one is the sum over all ranks. Everything else is whole, and the same, on every rank.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from warmfleet.kernels.interface import DeltaHeads, Heads, Matrix, Norm, Operations, Routes

GRAIN = 32  # Widths are cut on multiples of this, which leaves the usual small groups whole.


class IndivisibleError(ValueError):
    """The model cannot be cut over this many ranks."""


@dataclass(frozen=True)
class Cut:
    """What one rank keeps of an axis."""

    whole: int
    ranges: tuple[range, ...]

    @classmethod
    def of(cls, axis: "Axis") -> "Cut":
        return axis if isinstance(axis, Cut) else cls(axis, (range(axis),))

    @property
    def size(self) -> int:
        return sum(map(len, self.ranges))

    def __add__(self, other: "Cut") -> "Cut":
        """Two axes, end to end."""
        moved = (range(self.whole + it.start, self.whole + it.stop) for it in other.ranges)
        return Cut(self.whole + other.whole, (*self.ranges, *moved))

    def __mul__(self, size: int) -> "Cut":
        """Each element becomes so many neighbours."""
        ranges = tuple(range(it.start * size, it.stop * size) for it in self.ranges)
        return Cut(self.whole * size, ranges)

    def take(self, tensor: Tensor, axis: int = 0) -> Tensor:
        """A part is a copy, so that the whole can be freed."""
        if self.size == self.whole:
            return tensor
        return torch.cat([tensor.narrow(axis, it.start, len(it)) for it in self.ranges], axis)


Axis = int | Cut


class Rank(NamedTuple):
    index: int = 0  # type: ignore[assignment]
    count: int = 1  # type: ignore[assignment]
    all_reduce: Callable[[Tensor], object] | None = None  # Sums over the ranks, in place

    def queries(self, num_heads: int, kind: str = "attention") -> Cut:
        if num_heads % self.count:
            raise IndivisibleError(f"{num_heads} {kind} heads")
        return self._part(num_heads)

    def keys(self, num_heads: int) -> Cut:
        """If there are fewer KV heads than ranks, neighbouring ranks repeat one."""
        if self.count % num_heads:
            return self.queries(num_heads, "KV")
        head = self.index * num_heads // self.count
        return Cut(num_heads, (range(head, head + 1),))

    def heads(self, heads: Heads) -> Heads:
        queries, keys = self.queries(heads.num_heads), self.keys(heads.num_kv_heads)
        return Heads(queries.size, keys.size, heads.head_dim)

    def delta_heads(self, heads: DeltaHeads) -> DeltaHeads:
        return heads._replace(
            num_key_heads=self.queries(heads.num_key_heads, "linear key").size,
            num_value_heads=heads.num_value_heads // self.count,
        )

    def width(self, width: int) -> Cut:
        """The parts need not be equal."""
        for grain in GRAIN, GRAIN // 2, 1:
            if (num_grains := math.ceil(width / grain)) >= self.count:
                (part,) = (self._part(num_grains) * grain).ranges
                return Cut(width, (range(part.start, min(part.stop, width)),))
        raise IndivisibleError(f"a feed-forward width of {width}")

    def _part(self, whole: int) -> Cut:
        start, stop = (whole * at // self.count for at in (self.index, self.index + 1))
        return Cut(whole, (range(start, stop),))


class Partial(NamedTuple):
    """A matrix that is cut by its inputs. Only rank 0 has its bias."""

    matrix: Matrix


class SplitOperations:
    """Adds the sums over ranks to the `Operations` of an eager back end.

    Rank 0 adds its partial products to the residual, and the others add theirs to zeros. The sum
    waits until the residual is next read, so routed and shared experts need only one between them.
    """

    def __init__(self, ops: Operations, rank: Rank) -> None:
        assert rank.all_reduce is not None
        self._ops, self._is_first, self._all_reduce = ops, rank.index == 0, rank.all_reduce
        self._unsummed: Tensor | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ops, name)

    def norm(self, residual: Tensor, norm: Norm) -> Tensor:
        return self._summed().norm(residual, norm)

    def norm_add(self, residual: Tensor, x: Tensor, norm: Norm, scale: float = 1.0) -> Tensor:
        return self._summed().norm_add(residual, x, norm, scale)

    def copy(self, residual: Tensor) -> Tensor:
        return self._summed().copy(residual)

    def pick(self, x: Tensor) -> Tensor:
        return self._summed().pick(x)

    def project(self, x: Tensor, matrix: Matrix) -> Tensor:
        if not isinstance(matrix, Partial):
            return self._ops.project(x, matrix)
        self._unsummed = product = self._summed().project(x, matrix.matrix)
        self._summed()
        return product

    def project_add(self, residual: Tensor, x: Tensor, part: Partial, scale: float = 1.0) -> Tensor:
        return self._ops.project_add(self._share_of(residual), x, part.matrix, scale)

    def experts_add(
        self, residual: Tensor, x: Tensor, routes: Routes, part: Partial, scale: float = 1.0
    ) -> Tensor:
        return self._ops.experts_add(self._share_of(residual), x, routes, part.matrix, scale)

    def _share_of(self, residual: Tensor) -> Tensor:
        if residual is not self._unsummed:
            self._summed()
            self._unsummed = residual if self._is_first else residual.zero_()
        return residual

    def _summed(self) -> Operations:
        if self._unsummed is not None and self._unsummed.numel():
            self._all_reduce(self._unsummed)
        self._unsummed = None
        return self._ops
