"""The repetition, presence and frequency penalties."""

from array import array
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from warmfleet.worker.protocol import Sampling
from warmfleet.worker.runner.transfer import upload

MAX_REPETITION = 1e15  # Beyond this factor, either way, a logit could leave float32's range.


def penalizes(sampling: Sampling) -> bool:
    penalties = sampling.presence_penalty, sampling.frequency_penalty, sampling.repetition_penalty
    return penalties != (0, 0, 1)


class Penalties:
    """One sequence's distinct tokens. Their logits shrink by `factor`, then fall by their costs."""

    def __init__(self, sampling: Sampling, prompt: Sequence[int]) -> None:
        self._sampling = sampling
        self.position = len(prompt)
        self.factor = min(max(sampling.repetition_penalty, 1 / MAX_REPETITION), MAX_REPETITION)
        self.tokens = array("q", set(prompt) if self.factor != 1 else ())
        self.costs = array("f", [0]) * len(self.tokens)
        self._slots = {token: slot for slot, token in enumerate(self.tokens)}
        self._counts: dict[int, int] = {}  # In the output alone.

    def extend(self, output: Sequence[int]) -> None:
        presence, frequency = self._sampling.presence_penalty, self._sampling.frequency_penalty
        for token in output:
            if token not in self._slots:
                self._slots[token] = len(self.tokens)
                self.tokens.append(token)
                self.costs.append(0)
            count = self._counts[token] = self._counts.get(token, 0) + 1
            self.costs[self._slots[token]] = presence + frequency * count
        self.position += len(output)


def apply_penalties(logits: Tensor, rows: dict[int, Penalties]) -> None:
    states, device = rows.values(), logits.device
    sizes = [len(state.tokens) for state in states]
    tokens = np.frombuffer(b"".join(state.tokens for state in states), np.int64)
    places = upload(np.repeat(list(rows), sizes) * logits.shape[1] + tokens, device)
    factors = upload(np.array([state.factor for state in states], "f4").repeat(sizes), device)
    costs = upload(np.frombuffer(bytearray().join(state.costs for state in states), "f4"), device)
    values = logits.view(-1).index_select(0, places)
    values = torch.where(values > 0, values / factors, values * factors) - costs
    logits.view(-1).index_copy_(0, places, values)
