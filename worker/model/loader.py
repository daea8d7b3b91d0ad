"""Turns the weights that a family declares, by name and shape, into a back end's matrices."""

import logging
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import reduce
from operator import add
from time import monotonic
from typing import Any, NamedTuple

import torch
from torch import Tensor

from warmfleet.kernels.interface import Matrix, MatrixMaker, MatrixRole, Norm, Projection
from warmfleet.kernels.quantized import Quantized, Weight
from warmfleet.worker.model.config import KvCacheDtype, Quantization
from warmfleet.worker.model.joining import Arrange, join_rows, kind_of, map_rows
from warmfleet.worker.model.quantize import quantize
from warmfleet.worker.model.split import Axis, Cut, Partial, Rank
from warmfleet.worker.model.weights import Checkpoint, Shape, Weights

log = logging.getLogger(__name__)

EMBEDDING, UNEMBEDDING = "model.embed_tokens.weight", "lm_head.weight"
PROGRESS_PERIOD_S = 5.0
# A matrix with this many times more inputs than outputs drives gates: it is small, and sensitive.
THIN = 32


class Form(NamedTuple):
    """What the user chose about how a model is held."""

    quantization: Quantization | None = None
    kv_cache_dtype: KvCacheDtype = "auto"
    rank: Rank = Rank()


class Footprint(NamedTuple):
    """What one rank keeps of a matrix. One of the two is 0."""

    plain_weights: int
    quantized_bytes: int


class Census(NamedTuple):
    """What is known of a model's weights before they are read."""

    weights: Weights | None  # Under the names that the family uses
    tied: bool  # Whether one table is both the embedding and the unembedding
    shapes: dict[str, Shape]  # Of every tensor that the family reads
    footprints: dict[str, Footprint]
    form: Form = Form()

    @property
    def num_weights(self) -> int:
        """Those of the matrices. Norms and biases would add about a ten-thousandth."""
        return sum(math.prod(shape) for shape in self.shapes.values() if len(shape) > 1)

    def num_bytes(self, dtype: torch.dtype) -> int:
        """What this rank's matrices take in memory."""
        return sum(plain * dtype.itemsize + small for plain, small in self.footprints.values())


class Loader:
    """Reads one matrix at a time and hands it to the back end, so the model is never held twice.

    Names are those of the checkpoint, less the enclosing scopes and the last `.weight` or `.bias`.
    An axis is a size, or a `Cut` of it from `rank`. `arrange` sees only what the cuts have left.
    """

    def __init__(self, census: Census, kernels: MatrixMaker) -> None:
        self.dtype, self.device = torch.float32, torch.device("cpu")  # Until `tables` is called
        self.rank = census.form.rank
        self._census, self._kernels, self._prefix = census, kernels, ""
        self._num_read, self._reported_s = 0, monotonic()
        self._names_read: set[str] = set()

    @contextmanager
    def scope(self, name: str) -> Iterator[None]:
        outer, self._prefix = self._prefix, f"{self._prefix}{name}."
        yield
        self._prefix = outer

    def tables(self, vocab_size: int, width: int) -> tuple[Matrix, Matrix]:
        """The embedding and the unembedding. They settle the type and device of `computed`."""
        weight = self._read(EMBEDDING, (vocab_size, width))
        self.dtype, self.device = weight.dtype, weight.device
        embedding = self._kernels.matrix(Projection(weight, None), "plain")
        del weight
        if self._census.tied or self.rank.index > 0:  # Only rank 0 computes logits.
            return embedding, embedding
        (stored,) = self._matrices(UNEMBEDDING, (vocab_size, width), None)
        return embedding, self._kernels.matrix(Projection(stored, None), "plain")

    def computed(self, make: Callable[[], Tensor]) -> Tensor:
        """A table that follows from the config."""
        return make().to(self.device)

    def vector(self, full_name: str, size: int) -> Tensor:
        return self._read(full_name, (size,))

    def tensor(self, full_name: str, shape: Sequence[Axis], arrange: Arrange) -> Tensor:
        return self._read(full_name, shape, arrange).contiguous()

    def number(self, full_name: str) -> float:
        return self._read(full_name, (1,)).item()

    def norm(self, name: str, width: int, eps: float, offset: float = 0.0) -> Norm:
        """`offset` is added to the stored weight, in float32: 16 bits would round most away."""
        arrange = (lambda weight: weight.float() + offset) if offset else None
        return Norm(self._read(f"{name}.weight", (width,), arrange), eps)

    def kv_scales(self) -> tuple[float, float]:
        weights = self._census.weights
        is_scaled = self._census.form.kv_cache_dtype == "fp8"
        if is_scaled and isinstance(weights, Checkpoint):
            return weights.kv_scales(self._prefix)
        return 1.0, 1.0

    def matrix(
        self,
        outputs: Mapping[str, Axis],
        inputs: Axis,
        bias: bool = False,
        role: MatrixRole = "plain",
        arrange: Arrange | None = None,  # Of the rows, of the weight and of the bias
    ) -> Matrix:
        """One matrix that gives the named projections' outputs, end to end."""
        biases = [self._read(f"{name}.bias", (size,)) for name, size in outputs.items() if bias]
        if role == "router":
            weights: list[Weight] = [
                self._read(f"{name}.weight", (size, inputs)) for name, size in outputs.items()
            ]
        else:
            weights = self._projections("", outputs, inputs)
        joined = self._join(weights, biases if self._has_bias(inputs) else [], role, arrange)
        parts = [self._kernels.matrix(projection, role) for projection in joined]
        return self._marked(parts[0] if len(parts) == 1 else self._kernels.joined(parts), inputs)

    def split(self, name: str, shape: Shape, count: int, axis: int = 0) -> list[Matrix]:
        """Equal matrices that are stored side by side."""
        parts = self._read(f"{name}.weight", shape).chunk(count, axis)
        return [self._kernels.matrix(Projection(it.contiguous(), None), "plain") for it in parts]

    def experts(
        self, count: int, fused: str, outputs: Mapping[str, Axis], inputs: Axis, role: MatrixRole
    ) -> Matrix:
        """A `matrix` for each expert, stored under its number or with the others under `fused`."""
        weights = self._census.weights
        if isinstance(weights, Checkpoint) and self._prefix + fused in weights.tensors:
            shape = count, reduce(add, map(Cut.of, outputs.values())), inputs
            each = self._matrices(fused, shape, self._census.form.quantization)
        else:
            apart = (self._projections(f"{index}.", outputs, inputs) for index in range(count))
            each = (self._join(parts, [], role, None)[0].weight for parts in apart)
        return self._marked(self._kernels.experts(self._alike(each), count, role), inputs)

    def biased_experts(
        self, name: str, count: int, outputs: Axis, inputs: Axis, role: MatrixRole, arrange: Arrange
    ) -> Matrix:
        """Experts that are stored together and transposed, with their biases under `name`_bias."""
        biases = self.tensor(f"{name}_bias", (count, outputs), lambda it: arrange(it.T).T)
        stored = self._matrices(
            name, (count, outputs, inputs), self._census.form.quantization, transposed=True
        )
        each = (self._join([weight], [], role, arrange)[0].weight for weight in stored)
        experts = self._kernels.experts(
            each, count, role, biases if self._has_bias(inputs) else None
        )
        return self._marked(experts, inputs)

    def _projections(self, scope: str, outputs: Mapping[str, Axis], inputs: Axis) -> list[Weight]:
        weights: list[Weight] = []
        for name, size in outputs.items():
            is_thin = THIN * Cut.of(size).whole <= Cut.of(inputs).whole
            quantization = None if is_thin and not scope else self._census.form.quantization
            weights += self._matrices(f"{scope}{name}.weight", (size, inputs), quantization)
        return weights

    def _has_bias(self, inputs: Axis) -> bool:
        return self.rank.index == 0 or not isinstance(inputs, Cut)

    def _marked(self, matrix: Matrix, inputs: Axis) -> Matrix:
        return Partial(matrix) if self.rank.count > 1 and isinstance(inputs, Cut) else matrix

    def _alike(self, experts: Iterable[Weight]) -> Iterator[Weight]:
        kinds = set()
        for weight in experts:
            kinds.add(kind_of(weight))
            if len(kinds) > 1:
                raise ValueError(f"{self._prefix[:-1]} are not all quantised in the same way")
            yield weight

    def _join(
        self, weights: list[Weight], biases: list[Tensor], role: MatrixRole, arrange: Arrange | None
    ) -> list[Projection]:
        if role == "gated" and len(set(map(kind_of, weights))) > 1:  # It must be one matrix.
            weights = [
                it.decode().to(self.dtype) if isinstance(it, Quantized) else it for it in weights
            ]
        return join_rows(weights, biases, arrange or (lambda rows: rows))

    def _matrices(
        self,
        name: str,
        shape: Sequence[Axis],  # [outputs, inputs], perhaps after a number of experts
        quantization: Quantization | None,
        transposed: bool = False,
    ) -> Iterator[Weight]:
        """A matrix is quantised before its inputs are cut, so that ranks do not change it."""
        rows, columns = Cut.of(shape[-2]), Cut.of(shape[-1])
        (kept,), stored = columns.ranges, self._note(name, stored_shape(shape, transposed))
        for weight in _each_matrix(self._census.weights, *stored, transposed):
            weight = map_rows(weight, rows.take)
            if quantization and isinstance(weight, Tensor):
                weight = quantize(weight, quantization)
            if isinstance(weight, Quantized):
                yield weight.columns(kept.start, kept.stop)
            else:
                yield columns.take(weight, 1)

    def _read(self, name: str, shape: Sequence[Axis], arrange: Arrange | None = None) -> Tensor:
        assert self._census.weights is not None
        tensor = self._census.weights(*self._note(name, stored_shape(shape)))
        for axis, size in enumerate(shape):
            tensor = Cut.of(size).take(tensor, axis)
        return arrange(tensor) if arrange else tensor

    def _note(self, name: str, shape: Shape) -> tuple[str, Shape]:
        """Report progress, and return what to ask the weights for."""
        name = self._prefix + name
        if len(shape) > 1 and name not in self._names_read:
            self._names_read.add(name)
            self._num_read += math.prod(shape)
        if monotonic() - self._reported_s >= PROGRESS_PERIOD_S and self.rank.index == 0:
            self._reported_s, total = monotonic(), self._census.num_weights
            log.info(
                "Loaded %d%% of %.1f billion weights", 100 * self._num_read / total, total / 1e9
            )
        return name, shape


def stored_shape(shape: Sequence[Axis], transposed: bool = False) -> Shape:
    whole = tuple(Cut.of(size).whole for size in shape)
    return (*whole[:-2], whole[-1], whole[-2]) if transposed else whole


def _each_matrix(weights: Any, name: str, shape: Shape, transposed: bool) -> Iterable[Weight]:
    if isinstance(weights, Checkpoint):
        return weights.matrices(name, shape, transposed)
    stack = weights(name, shape).reshape(-1, *shape[-2:])
    return (stack.mT if transposed else stack).unbind()
