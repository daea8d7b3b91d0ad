"""A loaded model: its family's equations and its weights, on one back end's kernels."""

from typing import Any

from torch import Tensor

from warmfleet.kernels.interface import Definition, Kernels, Value
from warmfleet.kernels.layout import PoolLayout, lay_out
from warmfleet.worker.model.census import take_census
from warmfleet.worker.model.config import ModelConfig
from warmfleet.worker.model.families import find_family
from warmfleet.worker.model.families.llama import heads_of
from warmfleet.worker.model.loader import Census, Loader
from warmfleet.worker.model.split import SplitOperations
from warmfleet.worker.model.weights import Weights


class Transformer:
    """Owns one rank's weights. The KV pool is the caller's, and a pass changes nothing else."""

    def __init__(self, config: ModelConfig, weights: Weights | Census, kernels: Kernels) -> None:
        self.config = config = config.limited_to(None)
        self.kernels = kernels
        census = weights if isinstance(weights, Census) else take_census(config, weights)
        rank, fp8_kv = census.form.rank, census.form.kv_cache_dtype == "fp8"
        self.rank, self.heads = rank, rank.heads(heads_of(config))
        load = Loader(census, kernels)
        family = find_family(config.model_type)(config, load)
        self.dtype, self.device = load.dtype, load.device
        self._mixers = [layer.mixer.spec for layer in family.layers]
        self._logit_cap = family.logit_cap
        self._kv_itemsize = 1 if fp8_kv else self.dtype.itemsize

        def forward(ops: Any) -> Value:
            return family.forward(SplitOperations(ops, rank) if rank.count > 1 else ops)

        self._model = kernels.build(
            Definition(
                forward, family.unembedding, family.logit_scale, self.dtype, self.device, fp8_kv
            )
        )

    def layout(self, block_size: int) -> PoolLayout:
        return lay_out(self._mixers, self.heads, block_size, self._kv_itemsize)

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
