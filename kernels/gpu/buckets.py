"""The sizes to which steps are padded for CUDA graphs, which fix every launch grid."""

from typing import NamedTuple

import numpy as np

from warmfleet.kernels.interface import Batch

SAVES_PER_PROMPT = 2  # On average. A prompt that saves more states counts as several.


class Bucket(NamedTuple):
    """The most that a padded step holds. Of two that fit a step, the lesser wastes less."""

    num_tokens: int
    num_prompts: int  # Spans of several tokens, or that save a state
    num_requests: int

    @classmethod
    def of(cls, size: "Bucket | int") -> "Bucket":
        """A number stands for so many requests that decode."""
        return size if isinstance(size, Bucket) else cls(size, 0, size)

    @classmethod
    def around(cls, batch: Batch) -> "Bucket":
        """The least that holds a batch."""
        lengths = batch.spans[:, 1] - batch.spans[:, 0]
        is_prompt, num_saves = lengths > 1, 0
        if batch.recurrent:
            is_prompt[batch.recurrent.saves[:, 0]] = True
            num_saves = len(batch.recurrent.saves)
        num_prompts = max(int(np.count_nonzero(is_prompt)), -(-num_saves // SAVES_PER_PROMPT))
        return cls(int(lengths.sum()), num_prompts, len(lengths))

    @property
    def num_saves(self) -> int:
        return SAVES_PER_PROMPT * self.num_prompts

    def holds(self, other: "Bucket") -> bool:
        return all(map(int.__ge__, self, other))
