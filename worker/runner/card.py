"""The GPU that a worker runs on, and the size of step that suits it."""

from typing import NamedTuple

import torch

from warmfleet.worker.runner.speed import peak_flops

# Running streams wait for a whole step, so a step gets tokens in proportion to the card's speed.
# The least is what graphs cover. Past the most, products are no more efficient.
_STEP_TOKENS_PER_FLOPS = 10 / 1e12
_STEP_TOKENS = (1024, 2048, 4096, 8192)


class Card(NamedTuple):
    name: str
    capability: tuple[int, int]
    num_processors: int


def measure_card(index: int = 0) -> Card:
    gpu = torch.cuda.get_device_properties(index)
    return Card(gpu.name, (gpu.major, gpu.minor), gpu.multi_processor_count)


def step_tokens(card: Card) -> int:
    """The default of --max-batch-tokens."""
    wanted = peak_flops(card.capability, card.num_processors) * _STEP_TOKENS_PER_FLOPS
    return max((size for size in _STEP_TOKENS if size <= wanted), default=_STEP_TOKENS[0])
