"""A loaded model: its family's equations and its weights, on one back end's kernels."""

from typing import Any

from torch import Tensor

from warmfleet.kernels.interface import Definition, Heads, Kernels
from warmfleet.kernels.layout import PoolLayout, lay_out
from warmfleet.worker.model.census import take_census
from warmfleet.worker.model.config import ModelConfig
from warmfleet.worker.model.families import find_family
from warmfleet.worker.model.loader import Census, Loader
from warmfleet.worker.model.weights import Weights


class Transformer:
    """Owns the weights. The KV pool is the caller's, and a pass changes nothing else."""

    def __init__(self, config: ModelConfig, weights: Weights | Census, kernels: Kernels) -> None:
        self.config = config = config.limited_to(None)
        self.kernels = kernels
        self.heads = Heads(config.num_heads, config.num_kv_heads, config.head_dim)
        census = weights if isinstance(weights, Census) else take_census(config, weights)
        load = Loader(census, kernels)
        family = find_family(config.model_type)(config, load)
        self.dtype, self.device = load.dtype, load.device
        self._mixers = [layer.mixer.spec for layer in family.layers]
        self._logit_cap = family.logit_cap
        self._model = kernels.build(
            Definition(
                family.forward, family.unembedding, family.logit_scale, self.dtype, self.device
            )
        )

    def layout(self, block_size: int) -> PoolLayout:
        return lay_out(self._mixers, self.heads, block_size, self.dtype.itemsize)

    def new_kv(self, num_blocks: int, block_size: int) -> Tensor:
        """Allocate a pool, which holds anything until it is written."""
        return self._model.new_kv((num_blocks, *self.layout(block_size).block_shape))

    def forward(
        self,
        tokens: Tensor,  # [tokens], int32 or int64
        kv: Tensor,
        plan: Any,
        rows: Tensor | None = None,  # [rows], integers: the only tokens whose output is wanted
    ) -> Tensor:  # [tokens or rows, hidden]: the final hidden states, normed
        return self._model.forward(tokens, kv, plan, rows)

    def logits(self, hidden: Tensor) -> Tensor:  # [rows, vocab], float32
        logits, cap = self._model.logits(hidden), self._logit_cap
        return logits.div_(cap).tanh_().mul_(cap) if cap else logits
