"""GLM-4 MoE (GLM-4.5 to 4.7): a few dense layers, then routed experts beside shared ones."""

from collections.abc import Mapping
from typing import Any

from warmfleet.kernels.interface import Routing
from warmfleet.worker.model.config import ModelConfig, positive_int
from warmfleet.worker.model.families.llama import Llama
from warmfleet.worker.model.feed_forward import Mixture, Mlp
from warmfleet.worker.model.loader import Loader


class Glm4Moe(Llama):
    model_type = "glm4_moe"
    architecture = "Glm4MoeForCausalLM"
    partial_rotary = True

    @staticmethod
    def read_options(options: Mapping[str, Any]) -> dict[str, Any]:
        return {"qkv_bias": options["attention_bias"], "head_norms": options["use_qk_norm"]}

    @staticmethod
    def unused(config: ModelConfig) -> list[str]:
        return [rf"model\.layers\.{config.num_layers}\."]  # For multi-token prediction

    def load_mlp(self, load: Loader, index: int) -> Mlp | Mixture:
        options, hidden = self.options, self.config.hidden_size
        if index < options["first_k_dense_replace"]:
            return super().load_mlp(load, index)
        routing = Routing(
            num_experts=options["n_routed_experts"],
            top_k=options["num_experts_per_tok"],
            scoring="sigmoid",
            normalize=options["norm_topk_prob"],
            scale=float(options["routed_scaling_factor"]),
            bias=load.vector("gate.e_score_correction_bias", options["n_routed_experts"]),
            num_groups=options["n_group"],
            top_groups=options["topk_group"],
        )
        width, shared = positive_int(options, "moe_intermediate_size"), None
        if options["n_shared_experts"]:
            with load.scope("shared_experts"):
                shared = Mlp.load(load, hidden, width * options["n_shared_experts"])
        return Mixture.load(load, hidden, width, routing, shared)
