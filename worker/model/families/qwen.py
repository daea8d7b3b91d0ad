"""Qwen2 (which covers 2.5), Qwen3 and Qwen3-MoE."""

from collections.abc import Mapping
from typing import Any

from warmfleet.kernels.interface import Routing
from warmfleet.worker.model.config import positive_int
from warmfleet.worker.model.families.llama import Llama, sliding_window
from warmfleet.worker.model.feed_forward import Mixture, Mlp
from warmfleet.worker.model.loader import Loader


class Qwen2(Llama):
    model_type = "qwen2"
    architecture = "Qwen2ForCausalLM"

    @staticmethod
    def read_options(options: Mapping[str, Any]) -> dict[str, Any]:
        return {"qkv_bias": True, "window": sliding_window(options)}


class Qwen3(Llama):
    model_type = "qwen3"
    architecture = "Qwen3ForCausalLM"

    @staticmethod
    def read_options(options: Mapping[str, Any]) -> dict[str, Any]:
        bias, window = options["attention_bias"], sliding_window(options)
        return {"qkv_bias": bias, "output_bias": bias, "head_norms": True, "window": window}


class Qwen3Moe(Qwen3):
    model_type = "qwen3_moe"
    architecture = "Qwen3MoeForCausalLM"
    layer_types = ()

    def load_mlp(self, load: Loader, index: int) -> Mlp | Mixture:
        options, count = self.options, self.options["num_experts"]
        if not has_experts(options, index):
            return super().load_mlp(load, index)
        routing = Routing(
            count, options["num_experts_per_tok"], normalize=options["norm_topk_prob"]
        )
        width = positive_int(options, "moe_intermediate_size")
        return Mixture.load(load, self.config.hidden_size, width, routing)


def has_experts(options: Mapping[str, Any], index: int) -> bool:
    is_skipped = (index + 1) % positive_int(options, "decoder_sparse_step")
    return not (is_skipped or not options["num_experts"] or index in options["mlp_only_layers"])
