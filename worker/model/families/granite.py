"""Granite and GraniteMoE: Llama with four constant multipliers."""

from collections.abc import Mapping
from typing import Any, ClassVar

from warmfleet.kernels.interface import Attention, Routing
from warmfleet.worker.model.config import ModelConfig
from warmfleet.worker.model.families.llama import Llama
from warmfleet.worker.model.feed_forward import Mixture
from warmfleet.worker.model.loader import Loader


class Granite(Llama):
    model_type = "granite"
    architecture = "GraniteForCausalLM"

    def __init__(self, config: ModelConfig, load: Loader) -> None:
        if not config.options["logits_scaling"]:
            raise ValueError("logits_scaling must not be 0")
        self.embedding_scale = float(config.options["embedding_multiplier"])
        self.residual_scale = float(config.options["residual_multiplier"])
        self.logit_scale = 1 / config.options["logits_scaling"]
        super().__init__(config, load)

    def load_attention(self, load: Loader, index: int) -> Attention:
        scale = float(self.options["attention_multiplier"])
        return super().load_attention(load, index)._replace(scale=scale)


class GraniteMoe(Granite):
    model_type = "granitemoe"
    architecture = "GraniteMoeForCausalLM"
    renames: ClassVar = {
        r"\.block_sparse_moe\.": ".mlp.",
        r"\.router(\.layer)?\.": ".gate.",
        r"\.input_linear\.weight": ".experts.gate_up_proj",
        r"\.output_linear\.weight": ".experts.down_proj",
    }

    @staticmethod
    def read_options(options: Mapping[str, Any]) -> dict[str, Any]:
        return {"qkv_bias": options["attention_bias"], "output_bias": options["attention_bias"]}

    def load_mlp(self, load: Loader, index: int) -> Mixture:
        # Its softmax over the chosen logits equals a softmax over all of them, normalized.
        routing = Routing(self.options["num_local_experts"], self.options["num_experts_per_tok"])
        return Mixture.load(load, self.config.hidden_size, self.config.intermediate_size, routing)
