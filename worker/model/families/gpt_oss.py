"""gpt-oss: window and full layers in turn, attention sinks, and experts with a clamped gate."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from warmfleet.kernels.interface import Activation, Attention, Routing
from warmfleet.worker.model.families.llama import Llama, sliding_window
from warmfleet.worker.model.feed_forward import Mixture, check_routing
from warmfleet.worker.model.loader import Loader


class GptOss(Llama):
    model_type = "gpt_oss"
    architecture = "GptOssForCausalLM"

    @staticmethod
    def read_options(options: Mapping[str, Any]) -> dict[str, Any]:
        bias = options["attention_bias"]
        return {"qkv_bias": bias, "output_bias": bias, "window": sliding_window(options)}

    def load_attention(self, load: Loader, index: int) -> Attention:
        sinks = load.tensor("sinks", (load.rank.queries(self.config.num_heads),), Tensor.float)
        return super().load_attention(load, index)._replace(sinks=sinks)

    def load_mlp(self, load: Loader, index: int) -> Mixture:
        options, hidden = self.options, self.config.hidden_size
        width = load.rank.width(self.config.intermediate_size)
        # Its softmax over the chosen logits equals a softmax over all of them, normalized.
        routing = Routing(count := options["num_local_experts"], options["num_experts_per_tok"])
        check_routing(routing)
        router = load.matrix({"router": count}, hidden, bias=True, role="router")
        with load.scope("experts"):
            gate_up = load.biased_experts(
                "gate_up_proj", count, width * 2, hidden, "gated", _gate_first
            )
            down = load.biased_experts(
                "down_proj", count, hidden, width, "plain", Tensor.contiguous
            )
        slope, limit = float(options.get("swiglu_alpha", 1.702)), float(options["swiglu_limit"])
        activation = Activation(slope, limit=limit, shift=1.0)
        return Mixture(router, routing, gate_up, down, None, activation)


def _gate_first(rows: Tensor) -> Tensor:
    """The gate's outputs alternate with those that they multiply."""
    return torch.cat([rows[0::2], rows[1::2]])
