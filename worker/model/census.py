"""Matches a checkpoint to its family before the model is loaded.

The family is built once with a loader that only takes notes. That adds up the model's size and
checks every name and shape, so that a mistake shows at once, and not after minutes of reading.
"""

import logging
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from warmfleet.kernels.interface import Matrix, MatrixRole, Projection
from warmfleet.worker.model.config import ModelConfig
from warmfleet.worker.model.families import find_family
from warmfleet.worker.model.loader import EMBEDDING, UNEMBEDDING, Arrange, Census, Loader
from warmfleet.worker.model.weights import Checkpoint, Shape, Weights

log = logging.getLogger(__name__)

# How the language model's names start in a wrapped checkpoint, before and since transformers 5
WRAPPED = {r"^language_model\.": "", r"^model\.language_model\.": "model."}
TOWERS = (
    "visual|vision_tower|vision_embedder|audio_tower|multi_modal_projector|embed_(vision|audio)"
)
UNUSED = rf"(model\.)?({TOWERS})\.|.*\.rotary_emb\.inv_freq$"


def take_census(config: ModelConfig, weights: Weights) -> Census:
    family, tied = find_family(config.model_type), config.tied_embeddings
    if isinstance(weights, Checkpoint):
        weights = weights.renamed(lambda name: _rename(name, WRAPPED | family.renames))
        if tied:
            weights, tied = _settle_tie(weights, (config.vocab_size, config.hidden_size))
    census = Census(weights, tied, {})
    family(config, _Counter(census, _NoMatrices()))
    if isinstance(weights, Checkpoint):
        _warn_of_leftovers(weights, census, family.unused(config))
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

    def computed(self, make: Callable[[], Tensor]) -> Tensor:
        return torch.empty(0)

    def number(self, full_name: str) -> float:
        self._read({full_name: (1,)})
        return 1.0

    def split(self, name: str, shape: Shape, count: int, axis: int = 0) -> list[Matrix]:
        self._read({f"{name}.weight": shape})
        return [None] * count

    def _read(self, shapes: Mapping[str, Shape], arrange: Arrange | None = None) -> Tensor:
        for name, shape in shapes.items():
            if isinstance(self._census.weights, Checkpoint):
                self._census.weights.check(self._prefix + name, shape)
            self._census.shapes[self._prefix + name] = shape
        return torch.empty(0)


class _NoMatrices:
    def matrix(self, projection: Projection, role: MatrixRole) -> None:
        return None

    def experts(
        self, weights: Iterable[Tensor], count: int, role: MatrixRole, biases: Tensor | None = None
    ) -> list[Tensor]:
        return list(weights)
