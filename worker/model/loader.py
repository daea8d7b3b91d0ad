"""Turns the weights that a family declares, by name and shape, into a back end's matrices."""

import logging
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from time import monotonic
from typing import NamedTuple

import torch
from torch import Tensor

from warmfleet.kernels.interface import Matrix, MatrixMaker, MatrixRole, Norm, Projection
from warmfleet.worker.model.weights import Checkpoint, Shape, Weights

log = logging.getLogger(__name__)

EMBEDDING, UNEMBEDDING = "model.embed_tokens.weight", "lm_head.weight"
PROGRESS_PERIOD_S = 5.0

Arrange = Callable[[Tensor], Tensor]  # From a checkpoint's order or form to the operation's


class Census(NamedTuple):
    """What is known of a model's weights before they are read."""

    weights: Weights  # Under the names that the family uses
    tied: bool  # Whether one table is both the embedding and the unembedding
    shapes: dict[str, Shape]  # Of every tensor that the family reads

    @property
    def num_weights(self) -> int:
        """Those of the matrices. Norms and biases would add about a ten-thousandth."""
        return sum(math.prod(shape) for shape in self.shapes.values() if len(shape) > 1)


class Loader:
    """Reads one matrix at a time and hands it to the back end, so the model is never held twice.

    Names are those of the checkpoint, less the enclosing scopes and the last `.weight` or `.bias`.
    """

    def __init__(self, census: Census, kernels: MatrixMaker) -> None:
        self.dtype, self.device = torch.float32, torch.device("cpu")  # Until `tables` is called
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

        def table(name: str) -> Matrix:
            weight = self._read({name: (vocab_size, width)})
            self.dtype, self.device = weight.dtype, weight.device
            return self._kernels.matrix(Projection(weight, None), "plain")

        embedding = table(EMBEDDING)
        return embedding, embedding if self._census.tied else table(UNEMBEDDING)

    def computed(self, make: Callable[[], Tensor]) -> Tensor:
        """A table that follows from the config."""
        return make().to(self.device)

    def vector(self, full_name: str, size: int) -> Tensor:
        return self._read({full_name: (size,)})

    def tensor(self, full_name: str, shape: Shape, arrange: Arrange) -> Tensor:
        return self._read({full_name: shape}, arrange).contiguous()

    def number(self, full_name: str) -> float:
        return self._read({full_name: (1,)}).item()

    def norm(self, name: str, width: int, eps: float, offset: float = 0.0) -> Norm:
        """`offset` is added to the stored weight, in float32: 16 bits would round most away."""
        arrange = (lambda weight: weight.float() + offset) if offset else None
        return Norm(self._read({f"{name}.weight": (width,)}, arrange), eps)

    def matrix(
        self,
        outputs: Mapping[str, int],
        inputs: int,
        bias: bool = False,
        role: MatrixRole = "plain",
        arrange: Arrange | None = None,  # Of the rows, of the weight and of the bias
    ) -> Matrix:
        """One matrix that gives the named projections' outputs, end to end."""
        weights = {f"{name}.weight": (size, inputs) for name, size in outputs.items()}
        biases = {f"{name}.bias": (size,) for name, size in outputs.items()}
        weight = self._read(weights, arrange)
        projection = Projection(weight, self._read(biases, arrange) if bias else None)
        return self._kernels.matrix(projection, role)

    def split(self, name: str, shape: Shape, count: int, axis: int = 0) -> list[Matrix]:
        """Equal matrices that are stored side by side."""
        parts = self._read({f"{name}.weight": shape}).chunk(count, axis)
        return [self._kernels.matrix(Projection(it.contiguous(), None), "plain") for it in parts]

    def experts(
        self, count: int, fused: str, outputs: Mapping[str, int], inputs: int, role: MatrixRole
    ) -> Matrix:
        """A `matrix` for each expert, stored under its number or with the others under `fused`."""

        def each() -> Iterator[Tensor]:
            weights = self._census.weights
            if isinstance(weights, Checkpoint) and self._prefix + fused in weights.tensors:
                yield from self._read({fused: (count, sum(outputs.values()), inputs)})
                return
            for index in range(count):
                yield self._read({f"{index}.{n}.weight": (m, inputs) for n, m in outputs.items()})

        return self._kernels.experts(each(), count, role)

    def biased_experts(
        self, name: str, count: int, outputs: int, inputs: int, role: MatrixRole, arrange: Arrange
    ) -> Matrix:
        """Experts that are stored together and transposed, with their biases under `name`_bias."""
        biases = self.tensor(f"{name}_bias", (count, outputs), lambda it: arrange(it.T).T)
        weights = self._read({name: (count, inputs, outputs)})
        return self._kernels.experts((arrange(it.T) for it in weights), count, role, biases)

    def _read(self, shapes: Mapping[str, Shape], arrange: Arrange | None = None) -> Tensor:
        parts = [self._census.weights(self._prefix + name, shape) for name, shape in shapes.items()]
        unread = {self._prefix + name: shape for name, shape in shapes.items() if len(shape) > 1}
        self._num_read += sum(math.prod(unread[name]) for name in unread.keys() - self._names_read)
        self._names_read.update(unread)
        if monotonic() - self._reported_s >= PROGRESS_PERIOD_S:
            self._reported_s, total = monotonic(), self._census.num_weights
            log.info(
                "Loaded %d%% of %.1f billion weights", 100 * self._num_read / total, total / 1e9
            )
        whole = torch.cat(parts) if len(parts) > 1 else parts[0]
        return arrange(whole) if arrange else whole
