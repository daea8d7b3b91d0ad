"""The repetition, presence and frequency penalties."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from warmfleet.worker.protocol import Sampling
from warmfleet.worker.runner.transfer import upload

MAX_REPETITION = 1e15  # Beyond this factor, either way, a logit could leave float32's range.


def penalizes(sampling: Sampling) -> bool:
    return sampling._replace(grammar=None).needs_history


class Penalties:
    """One sequence's distinct tokens, and how often each occurs in its output."""

    def __init__(self, sampling: Sampling, prompt: Sequence[int]) -> None:
        self._sampling = sampling
        self.position = len(prompt)
        self._factor = min(max(sampling.repetition_penalty, 1 / MAX_REPETITION), MAX_REPETITION)
        self.tokens = np.unique(np.array(prompt if self._factor != 1 else (), np.int64))
        self._counts = np.zeros(len(self.tokens), np.float32)

    def extend(self, output: Sequence[int]) -> None:
        for token in output:
            index = self.tokens.searchsorted(token)
            if index == len(self.tokens) or self.tokens[index] != token:
                self.tokens = np.insert(self.tokens, index, token)
                self._counts = np.insert(self._counts, index, 0)
            self._counts[index] += 1
        self.position += len(output)

    def terms(self) -> NDArray[np.float32]:
        """[2, tokens]: what each token's logit is divided by, and then lowered by."""
        terms = np.full((2, len(self.tokens)), self._factor, np.float32)
        terms[1] = self._sampling.frequency_penalty * self._counts
        terms[1] += self._sampling.presence_penalty * (self._counts > 0)
        return terms


def apply_penalties(logits: Tensor, rows: dict[int, Penalties]) -> None:
    places = np.concatenate([row * logits.shape[1] + state.tokens for row, state in rows.items()])
    terms = np.concatenate([state.terms() for state in rows.values()], axis=1)
    index, (factors, costs) = upload(places, logits.device), upload(terms, logits.device)
    values = logits.view(-1).index_select(0, index)
    values = torch.where(values > 0, values / factors, values * factors) - costs
    logits.view(-1).index_copy_(0, index, values)
