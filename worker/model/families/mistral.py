"""Mistral, Ministral and Mixtral. Mistral Small 3 and Ministral 3 come wrapped, in `mistral3`."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

from warmfleet.kernels.interface import Attention, Routing
from warmfleet.worker.model.families.llama import Llama, sliding_window
from warmfleet.worker.model.feed_forward import Mixture
from warmfleet.worker.model.loader import Loader


class Mistral(Llama):
    model_type = "mistral"
    architecture = "MistralForCausalLM"
    layer_types: tuple[str, ...] = ()

    @staticmethod
    def read_options(options: Mapping[str, Any]) -> dict[str, Any]:
        return {"window": sliding_window(options)}


class Ministral(Mistral):
    """Only some of its layers have the window."""

    model_type = "ministral"
    architecture = "MinistralForCausalLM"
    layer_types = Llama.layer_types


class Ministral3(Mistral):
    """Queries grow with their position, which keeps attention sharp in a long context."""

    model_type = "ministral3"
    architecture = "Ministral3ForCausalLM"
    rotary_keys = ("llama_4_scaling_beta", "max_position_embeddings")

    def load_attention(self, load: Loader, index: int) -> Attention:
        if index == 0:
            self.query_scales = load.computed(self._query_scales)
        return super().load_attention(load, index)._replace(query_scales=self.query_scales)

    def _query_scales(self) -> Tensor:
        beta = self.options["rope_parameters"].get("llama_4_scaling_beta") or 0.0
        original = self.config.rotary.original_max_position_embeddings
        return 1 + beta * torch.log1p(torch.arange(self.config.max_model_len) // original)


class Mixtral(Mistral):
    model_type = "mixtral"
    architecture = "MixtralForCausalLM"
    renames: ClassVar = {
        r"\.block_sparse_moe\.": ".mlp.",
        r"\.w1\.": ".gate_proj.",
        r"\.w3\.": ".up_proj.",
        r"\.w2\.": ".down_proj.",
    }

    def load_mlp(self, load: Loader, index: int) -> Mixture:
        routing = Routing(self.options["num_local_experts"], self.options["num_experts_per_tok"])
        return Mixture.load(load, self.config.hidden_size, self.config.intermediate_size, routing)
