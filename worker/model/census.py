"""Matches a checkpoint to its family before the model is loaded.

The family is built once with a loader that only takes notes. That adds up the model's size and
checks every name and shape, so that a mistake shows at once, and not after minutes of reading.
"""

import logging
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

import torch
from torch import Tensor

from warmfleet.kernels.interface import Matrix, MatrixRole, Projection
from warmfleet.kernels.quantized import Weight
from warmfleet.worker.model.config import ModelConfig, Quantization
from warmfleet.worker.model.families import find_family
from warmfleet.worker.model.joining import Arrange
from warmfleet.worker.model.loader import (
    EMBEDDING,
    UNEMBEDDING,
    Census,
    Footprint,
    Form,
    Loader,
    stored_shape,
)
from warmfleet.worker.model.quantize import RECIPES
from warmfleet.worker.model.split import Axis, Cut, IndivisibleError, Rank
from warmfleet.worker.model.weights import Checkpoint, Shape, Weights

log = logging.getLogger(__name__)

NOTHING = torch.empty(0)
MAX_RANKS = 16  # The most that `usable_splits` tries

# How the language model's names start in a wrapped checkpoint, before and since transformers 5
WRAPPED = {r"^language_model\.": "", r"^model\.language_model\.": "model."}
TOWERS = (
    "visual|vision_tower|vision_embedder|audio_tower|multi_modal_projector|embed_(vision|audio)"
)
UNUSED = rf"(model\.)?({TOWERS})\.|.*\.rotary_emb\.inv_freq$"


def take_census(
    config: ModelConfig,
    weights: Weights | None,  # None goes by the config alone.
    form: Form = Form(),  # noqa: B008
) -> Census:
    family, tied = find_family(config.model_type), config.tied_embeddings
    if form.quantization and config.scheme:
        raise ValueError(
            f"--quantization is for 16-bit weights, and these are already {config.scheme.name}"
        )
    if isinstance(weights, Checkpoint):
        weights = weights.renamed(lambda name: _rename(name, WRAPPED | family.renames))
        if tied:
            weights, tied = _settle_tie(weights, (config.vocab_size, config.hidden_size))
    try:
        census = _count(config, Census(weights, tied, {}, {}, form))
    except IndivisibleError as error:
        raise ValueError(
            f"--tensor-parallel-size {form.rank.count} does not divide this model, which has "
            f"{error}; these sizes do: {', '.join(map(str, usable_splits(config)))}"
        ) from None
    if isinstance(weights, Checkpoint) and form.rank.index == 0:
        _warn_of_leftovers(weights, census, family.unused(config))
    return census


def usable_splits(config: ModelConfig) -> list[int]:
    """The numbers of ranks over which the model can be cut."""
    counts = []
    for count in range(1, min(config.num_heads, MAX_RANKS) + 1):
        with suppress(IndivisibleError):
            _count(config, Census(None, True, {}, {}, Form(rank=Rank(0, count))))
            counts.append(count)
    return counts


def _count(config: ModelConfig, census: Census) -> Census:
    find_family(config.model_type)(config, _Counter(config, census))
    return census


def _rename(name: str, renames: Mapping[str, str]) -> str:
    for pattern, replacement in renames.items():
        name = re.sub(pattern, replacement, name)
    return name


def _settle_tie(weights: Checkpoint, shape: Shape) -> tuple[Checkpoint, bool]:
    """Do as transformers does when the config says that the two tables are one."""
    if UNEMBEDDING not in weights.tensors:
        return weights, True
    if EMBEDDING not in weights.tensors:
        return weights.renamed(lambda name: EMBEDDING if name == UNEMBEDDING else name), True
    if not torch.equal(weights(EMBEDDING, shape), weights(UNEMBEDDING, shape)):
        log.warning("tie_word_embeddings is set, but %s differs: it is used as saved", UNEMBEDDING)
        return weights, False
    rest = {name: stored for name, stored in weights.tensors.items() if name != UNEMBEDDING}
    return replace(weights, tensors=rest), True


def _warn_of_leftovers(weights: Checkpoint, census: Census, unused: Iterable[str]) -> None:
    expected = re.compile("|".join([UNUSED, *unused]))
    names = sorted(
        stored.name
        for name, stored in weights.tensors.items()
        if name not in census.shapes and not expected.match(name)
    )
    if names:
        log.warning(
            "%d tensors are not used, since config.json has no place for them: %s",
            *(len(names), ", ".join(names[:3]) + (", ..." if len(names) > 3 else "")),
        )


class _Counter(Loader):
    """The loader of a census."""

    def __init__(self, config: ModelConfig, census: Census) -> None:
        super().__init__(census, _NoMatrices())
        self._scheme = config.scheme

    def computed(self, make: Callable[[], Tensor]) -> Tensor:
        return NOTHING

    def number(self, full_name: str) -> float:
        self._read(full_name, (1,))
        return 1.0

    def split(self, name: str, shape: Shape, count: int, axis: int = 0) -> list[Matrix]:
        self._read(f"{name}.weight", shape)
        return [None] * count

    def _join(
        self, weights: list[Weight], biases: list[Tensor], role: MatrixRole, arrange: Arrange | None
    ) -> list[Projection]:
        return [Projection(NOTHING, None)]

    def _matrices(
        self,
        name: str,
        shape: Sequence[Axis],
        quantization: Quantization | None,
        transposed: bool = False,
    ) -> Iterator[Weight]:
        name, _ = self._note(name, stored_shape(shape, transposed))
        weights, num_bytes = self._census.weights, None
        if quantization:
            *leading, inputs = stored_shape(shape)
            num_bytes = RECIPES[quantization].num_bytes(math.prod(leading), inputs)
        elif isinstance(weights, Checkpoint):
            num_bytes = weights.quantized_bytes(name)
        elif self._scheme:
            num_bytes = self._scheme.quantized_bytes(name, stored_shape(shape))
        self._weigh(name, shape, num_bytes)
        yield NOTHING

    def _read(self, name: str, shape: Sequence[Axis], arrange: Arrange | None = None) -> Tensor:
        name, _ = self._note(name, stored_shape(shape))
        if len(shape) > 1:
            self._weigh(name, shape, None)
        return NOTHING

    def _note(self, name: str, shape: Shape) -> tuple[str, Shape]:
        name = self._prefix + name
        if isinstance(self._census.weights, Checkpoint):
            self._census.weights.check(name, shape)
        self._census.shapes[name] = shape
        return name, shape

    def _weigh(self, name: str, shape: Sequence[Axis], whole_bytes: int | None) -> None:
        kept = math.prod(Cut.of(size).size for size in shape)
        self._census.footprints[name] = (
            Footprint(0, whole_bytes * kept // math.prod(stored_shape(shape)))
            if whole_bytes
            else Footprint(kept, 0)
        )


class _NoMatrices:
    def matrix(self, projection: Projection, role: MatrixRole) -> None:
        return None

    def experts(
        self, weights: Iterable[Weight], count: int, role: MatrixRole, biases: Tensor | None = None
    ) -> list[Weight]:
        return list(weights)

    def joined(self, parts: Sequence[Matrix]) -> None:
        return None
