"""Qwen3-Next and Qwen3.5 (which covers 3.6 and 3.8): three DeltaNet layers to one of attention."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from warmfleet.kernels.interface import DeltaHeads, Matrix, Recurrence, Routing
from warmfleet.worker.model.config import FULL, RECURRENT, ModelConfig, positive_int
from warmfleet.worker.model.families.llama import Llama, cut_heads
from warmfleet.worker.model.families.qwen import has_experts
from warmfleet.worker.model.feed_forward import Mixture, Mlp
from warmfleet.worker.model.loader import Loader
from warmfleet.worker.model.mixers import DeltaNet, Mixer, SelfAttention
from warmfleet.worker.model.split import Cut

MAX_DELTA_DIM = 256
MAX_TAPS = 16


class Qwen35(Llama):
    model_type = "qwen3_5_text"
    architecture = "Qwen3_5ForCausalLM"
    layer_types = (FULL, RECURRENT)
    partial_rotary = True
    rotary_keys = ("mrope_section", "mrope_interleaved")  # Text has one position on every axis.
    norm_offset = 1.0

    @staticmethod
    def read_options(options: Mapping[str, Any]) -> dict[str, Any]:
        bias = options["attention_bias"]
        return {"qkv_bias": bias, "output_bias": bias, "head_norms": True}

    @staticmethod
    def unused(config: ModelConfig) -> list[str]:
        return [r"(model\.)?mtp\."]  # For multi-token prediction

    def load_mixer(self, load: Loader, index: int) -> tuple[Mixer, Matrix]:
        if self.config.layer_type(index) == FULL:
            return super().load_mixer(load, index)
        heads, hidden = self._delta_heads(), self.config.hidden_size
        own, (channels, values) = load.rank.delta_heads(heads), _cut_delta(load, heads)
        with load.scope("linear_attn"):
            recurrence = Recurrence(
                self.config.cache_index(index),
                own,
                convolution=load.tensor(
                    "conv1d.weight", (channels, 1, heads.taps), lambda it: it[:, 0].float()
                ),
                decay_rates=load.tensor("A_log", (values,), lambda it: it.float().exp()),
                decay_biases=load.tensor("dt_bias", (values,), Tensor.float),
                norm=load.norm("norm", heads.value_dim, self.config.norm_eps),
            )
            mixer = DeltaNet(self.load_delta_inputs(load, heads), recurrence)
            return mixer, load.matrix({"out_proj": hidden}, values * heads.value_dim)

    def load_self_attention(self, load: Loader, index: int) -> SelfAttention:
        """`q_proj` gives each head's query, and then the gate of that head's output."""
        config = self.config
        queries, keys = cut_heads(load, config)
        both = queries * 2

        def half(rows: Tensor, which: int) -> Tensor:
            return rows[: both.size].unflatten(0, (-1, 2, config.head_dim))[:, which].flatten(0, 1)

        qkv = load.matrix(
            {"q_proj": both, "k_proj": keys, "v_proj": keys},
            *(config.hidden_size, config.qkv_bias),
            arrange=lambda rows: torch.cat([half(rows, 0), rows[both.size :]]),
        )
        gate = load.matrix(
            {"q_proj": both},
            *(config.hidden_size, config.qkv_bias),
            arrange=lambda rows: half(rows, 1),
        )
        return SelfAttention(qkv, self.load_attention(load, index), gate)

    def load_delta_inputs(self, load: Loader, heads: DeltaHeads) -> Matrix:
        channels, values = _cut_delta(load, heads)
        outputs = {"in_proj_qkv": channels, "in_proj_z": values * heads.value_dim}
        outputs |= {"in_proj_b": values, "in_proj_a": values}
        return load.matrix(outputs, self.config.hidden_size)

    def _delta_heads(self) -> DeltaHeads:
        names = (
            "num_key_heads",
            "num_value_heads",
            "key_head_dim",
            "value_head_dim",
            "conv_kernel_dim",
        )
        heads = DeltaHeads(*(positive_int(self.options, f"linear_{name}") for name in names))
        if heads.num_value_heads % heads.num_key_heads:
            raise ValueError("linear_num_value_heads must be a multiple of linear_num_key_heads")
        if heads.width > MAX_DELTA_DIM or not 2 <= heads.taps <= MAX_TAPS:
            raise ValueError(
                f"a linear head may have at most {MAX_DELTA_DIM} elements, "
                f"and linear_conv_kernel_dim must be 2 to {MAX_TAPS}"
            )
        return heads


class Qwen35Moe(Qwen35):
    model_type = "qwen3_5_moe_text"
    architecture = "Qwen3_5MoeForCausalLM"
    normalizes_experts = True

    def load_mlp(self, load: Loader, index: int) -> Mlp | Mixture:
        options, hidden = self.options, self.config.hidden_size
        routing = Routing(
            options["num_experts"],
            options["num_experts_per_tok"],
            normalize=self.normalizes_experts,
        )
        with load.scope("shared_expert"):
            shared = Mlp.load(
                load, hidden, positive_int(options, "shared_expert_intermediate_size")
            )
        shared = shared._replace(volume=load.matrix({"shared_expert_gate": 1}, hidden))
        width = positive_int(options, "moe_intermediate_size")
        return Mixture.load(load, hidden, width, routing, shared)


class Qwen3Next(Qwen35Moe):
    model_type = "qwen3_next"
    architecture = "Qwen3NextForCausalLM"

    def __init__(self, config: ModelConfig, load: Loader) -> None:
        self.normalizes_experts = config.options["norm_topk_prob"]
        super().__init__(config, load)

    def load_mlp(self, load: Loader, index: int) -> Mlp | Mixture:
        loader = Qwen35Moe if has_experts(self.options, index) else Qwen35
        return loader.load_mlp(self, load, index)

    def load_delta_inputs(self, load: Loader, heads: DeltaHeads) -> Matrix:
        """Its two projections list their outputs key head by key head."""
        group = heads.num_value_heads // heads.num_key_heads
        sizes = [heads.key_dim] * 2 + [group * heads.value_dim] * 2, [group] * 2
        keys = load.rank.queries(heads.num_key_heads)
        outputs = {"in_proj_qkvz": keys * sum(sizes[0]), "in_proj_ba": keys * sum(sizes[1])}

        def by_kind(rows: Tensor) -> Tensor:
            projections = zip(rows.split([it.size for it in outputs.values()]), sizes, strict=True)
            return torch.cat([
                part.flatten(0, 1)
                for projection, parts in projections
                for part in projection.unflatten(0, (keys.size, -1)).split(parts, 1)
            ])  # fmt: skip

        return load.matrix(outputs, self.config.hidden_size, arrange=by_kind)


def _cut_delta(load: Loader, heads: DeltaHeads) -> tuple[Cut, Cut]:
    """This rank's channels of the convolution, and its value heads."""
    keys = load.rank.queries(heads.num_key_heads) * heads.key_dim
    values = load.rank.queries(heads.num_value_heads)
    return keys + keys + values * heads.value_dim, values
