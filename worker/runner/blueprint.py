"""All that a rank needs to load its part of a model."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from warmfleet.kernels.interface import Kernels
from warmfleet.worker.config import EngineConfig
from warmfleet.worker.model.census import Form, take_census
from warmfleet.worker.model.config import ModelConfig
from warmfleet.worker.model.split import Rank
from warmfleet.worker.model.transformer import Transformer
from warmfleet.worker.model.weights import Weights


class Blueprint(NamedTuple):
    """It is pickled for the other ranks, which so get rank 0's tuning and make the same plans."""

    config: EngineConfig
    shape: ModelConfig
    kernels: Kernels
    open_weights: Callable[[torch.dtype, str], Weights]  # Takes their type and device.

    def load(self, rank: Rank) -> Transformer:
        config = self.config
        shape = self.shape.limited_to(config.scheduler.max_model_len)
        weights = self.open_weights(getattr(torch, config.dtype), config.device)
        form = Form(config.quantization, config.kv_cache_dtype, rank)
        return Transformer(shape, take_census(shape, weights, form), self.kernels)
