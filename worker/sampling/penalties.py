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


class PromptTokens:
    """A prompt's distinct tokens. Its choices share them, and they are uploaded only once."""

    def __init__(self, prompt: Sequence[int]) -> None:
        self.prompt = prompt
        self._distinct: Tensor | None = None

    def distinct(self, device: torch.device) -> Tensor:
        if self._distinct is None:
            self._distinct = upload(np.flatnonzero(np.bincount(self.prompt)), device)
        return self._distinct


class Penalties:
    """One sequence's distinct tokens. Their logits shrink by `factor`, then fall by their costs."""

    def __init__(self, sampling: Sampling, prompt: Sequence[int] | PromptTokens) -> None:
        self._sampling = sampling
        self.prompt = prompt if isinstance(prompt, PromptTokens) else PromptTokens(prompt)
        self.position = len(self.prompt.prompt)
        self.factor = min(max(sampling.repetition_penalty, 1 / MAX_REPETITION), MAX_REPETITION)
        self.tokens, self.costs = array("q"), array("f")  # Of the output alone
        self._slots: dict[int, int] = {}
        self._counts: dict[int, int] = {}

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
    # The output's tokens are read first and written last, so one in the prompt too shrinks once.
    values = _shrunk(logits, places, factors) - costs
    if repeating := {row: state for row, state in rows.items() if state.factor != 1}:
        _shrink_prompts(logits, repeating)
    logits.view(-1).index_copy_(0, places, values)


def _shrink_prompts(logits: Tensor, rows: dict[int, Penalties]) -> None:
    """The host's work here grows with the rows, and not with their prompts."""
    device = logits.device
    prompts = [state.prompt.distinct(device) for state in rows.values()]
    places = torch.cat(prompts)
    # Each token's owner is the number of prompts that have ended before it.
    ends = upload(np.cumsum([prompt.shape[0] for prompt in prompts])[:-1], device)
    owners = torch.zeros_like(places, dtype=torch.int32).index_fill_(0, ends, 1).cumsum_(0)
    places += upload(np.array(list(rows)) * logits.shape[1], device).index_select(0, owners)
    factors = upload(np.array([state.factor for state in rows.values()], "f4"), device)
    logits.view(-1).index_copy_(0, places, _shrunk(logits, places, factors.index_select(0, owners)))


def _shrunk(logits: Tensor, places: Tensor, factors: Tensor) -> Tensor:
    values = logits.view(-1).index_select(0, places)
    return torch.where(values > 0, values / factors, values * factors)
