"""Gemma 3 and 4: five window layers to a full one, and a norm on both sides of every block."""

from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from warmfleet.kernels.interface import GELU, Attention, Matrix, Norm, Operations, Routing, Value
from warmfleet.worker.model.config import FULL, SLIDING, ModelConfig, positive_int
from warmfleet.worker.model.families.llama import Llama, cut_heads, sliding_window
from warmfleet.worker.model.feed_forward import Mixture, Mlp
from warmfleet.worker.model.loader import Loader
from warmfleet.worker.model.mixers import Mixer, SelfAttention


class Experts(NamedTuple):
    """A mixture that runs beside a layer's dense network."""

    dense_norm: Norm
    router_norm: Norm
    input_norm: Norm
    mixture: Mixture
    output_norm: Norm

    def join(self, ops: Operations, x: Value, dense: Value) -> Value:
        routes = self.mixture.route(ops, ops.norm(x, self.router_norm))
        mixed = self.mixture.add_routed(ops, ops.zeros(x), ops.norm(x, self.input_norm), routes)
        both = ops.norm_add(ops.zeros(x), dense, self.dense_norm)
        return ops.norm_add(both, mixed, self.output_norm)


class LayerEmbedding(NamedTuple):
    """What a layer reads of the token itself."""

    table: Matrix
    table_scale: float
    projection: Matrix  # Of the token's first embedding
    projection_norm: Norm
    gate: Matrix
    output: Matrix
    output_norm: Norm

    def read(self, ops: Operations, embedded: Value) -> Value:
        own, projected = (
            ops.embed(self.table, self.table_scale),
            ops.project(embedded, self.projection),
        )
        return ops.copy(ops.norm_add(own, projected, self.projection_norm, 2**-0.5))

    def add(self, ops: Operations, x: Value, read: Value, scale: float) -> Value:
        gated = ops.activate(ops.project(ops.copy(x), self.gate), read, GELU)
        return ops.norm_add(x, ops.project(gated, self.output), self.output_norm, scale)


class GemmaLayer(NamedTuple):
    attention_norm: Norm
    mixer: Mixer
    output: Matrix
    output_norm: Norm
    mlp_norm: Norm
    mlp: Mlp
    mlp_output_norm: Norm
    experts: Experts | None = None
    embedding: LayerEmbedding | None = None
    scale: float = 1.0  # Multiplies the residual stream after the layer


class Gemma3(Llama):
    model_type = "gemma3_text"
    architecture = "Gemma3ForCausalLM"
    activations = ("gelu_pytorch_tanh", "gelu_new")
    fits_float16 = False
    norm_offset = 1.0

    @staticmethod
    def read_options(options: Mapping[str, Any]) -> dict[str, Any]:
        if options["use_bidirectional_attention"] in (True, "all"):
            raise ValueError("use_bidirectional_attention is for embedding, and is not supported")
        bias, window = options["attention_bias"], sliding_window(options)
        return {"qkv_bias": bias, "output_bias": bias, "head_norms": True, "window": window}

    def __init__(self, config: ModelConfig, load: Loader) -> None:
        self.embedding_scale = config.hidden_size**0.5
        self.logit_cap = config.options["final_logit_softcapping"]
        super().__init__(config, load)

    def forward(self, ops: Operations) -> Value:
        x = ops.embed(self.embedding, self.embedding_scale)
        embedded = ops.copy(x) if self.layers[0].embedding else None
        for layer in self.layers:
            attended = layer.mixer.mix(ops, ops.norm(x, layer.attention_norm))
            read = layer.embedding and layer.embedding.read(ops, embedded)
            if layer is self.layers[-1]:
                x, attended = ops.pick(x), ops.pick(attended)
                read = layer.embedding and ops.pick(read)
            x = ops.norm_add(x, ops.project(attended, layer.output), layer.output_norm)
            y = ops.project(layer.mlp.expand(ops, ops.norm(x, layer.mlp_norm)), layer.mlp.down)
            if layer.experts:
                y = layer.experts.join(ops, x, y)
            x = ops.norm_add(x, y, layer.mlp_output_norm, 1.0 if layer.embedding else layer.scale)
            if layer.embedding:
                x = layer.embedding.add(ops, x, read, layer.scale)
        return ops.norm(x, self.final_norm)

    def load_layer(self, load: Loader, index: int) -> GemmaLayer:
        with load.scope("mlp"):
            mlp = Mlp.load(load, self.config.hidden_size, self.mlp_width(index))
        return GemmaLayer(
            self.load_norm(load, "input_layernorm"),
            *self.load_mixer(load, index),
            self.load_norm(load, "post_attention_layernorm"),
            self.load_norm(load, "pre_feedforward_layernorm"),
            mlp._replace(activation=GELU),
            self.load_norm(load, "post_feedforward_layernorm"),
        )

    def load_attention(self, load: Loader, index: int) -> Attention:
        scale = self.options.get("query_pre_attn_scalar", 1) ** -0.5  # Gemma 4 has none.
        return super().load_attention(load, index)._replace(scale=scale)

    def mlp_width(self, index: int) -> int:
        return self.config.intermediate_size


class Gemma4(Gemma3):
    """By size it adds experts or per-layer embeddings, and shares keys with values or layers."""

    model_type = "gemma4_text"
    architecture = "Gemma4ForCausalLM"
    renames: ClassVar = {r"\.moe\.experts\.": ".experts."}  # As some quantised checkpoints have it
    norm_offset = 0.0

    @staticmethod
    def read_options(options: Mapping[str, Any]) -> dict[str, Any]:
        """The config's own heads are the window layers', and it lists what the others change."""
        own = {key: options[key] for key in ("num_key_value_heads", "head_dim")}
        changes = {int(at): it for at, it in (options.get("per_layer_config") or {}).items()}
        kinds = list(enumerate(options["layer_types"]))
        full = own | next((changes.get(at, {}) for at, kind in kinds if kind == FULL), {})
        expected = {FULL: full, SLIDING: own}
        if full.keys() - own or any(own | changes.get(at, {}) != expected[it] for at, it in kinds):
            raise ValueError("per_layer_config may change only the heads, alike in all full layers")
        return Gemma3.read_options(options) | {
            "num_kv_heads": positive_int(full, "num_key_value_heads"),
            "head_dim": positive_int(full, "head_dim"),
            "window_heads": (
                positive_int(own, "num_key_value_heads"),
                positive_int(own, "head_dim"),
            ),
        }

    @staticmethod
    def unused(config: ModelConfig) -> list[str]:
        sharing = range(_first_sharing_layer(config), config.num_layers)
        return [rf"model\.layers\.{index}\.self_attn\.[kv]_" for index in sharing]

    def __init__(self, config: ModelConfig, load: Loader) -> None:
        self._width = width = config.options.get("hidden_size_per_layer_input") or 0
        if width:
            if config.options["vocab_size_per_layer_input"] < config.vocab_size:
                raise ValueError("vocab_size_per_layer_input must be at least vocab_size")
            count, hidden, rows = config.num_layers, config.hidden_size, config.num_layers * width
            shape = config.options["vocab_size_per_layer_input"], rows
            self._tables = load.split("model.embed_tokens_per_layer", shape, count, axis=1)
            self._projections = load.split(
                "model.per_layer_model_projection", (rows, hidden), count
            )
            # The projection is scaled by hidden ** -0.5 before this norm, which only eps can tell.
            eps = config.norm_eps * hidden
            self._projection_norm = load.norm("model.per_layer_projection_norm", width, eps)
        super().__init__(config, load)

    def load_layer(self, load: Loader, index: int) -> GemmaLayer:
        has_experts = self.options.get("enable_moe_block")
        return super().load_layer(load, index)._replace(
            experts=self._load_experts(load) if has_experts else None,
            embedding=self._load_embedding(load, index) if self._width else None,
            scale=load.number("layer_scalar"),
        )  # fmt: skip

    def load_self_attention(self, load: Loader, index: int) -> SelfAttention:
        config, first_sharing = self.config.for_layer(index), _first_sharing_layer(self.config)
        kind, (queries, keys) = config.layer_type(index), cut_heads(load, config)
        if index >= first_sharing:
            owners = [at for at in range(first_sharing) if config.layer_type(at) == kind]
            if not owners:
                raise ValueError(f"num_kv_shared_layers leaves no {kind} layer to share with")
            norm = self.load_norm(load, "q_norm", config.head_dim)
            attention = self.layers[owners[-1]].mixer.spec
            attention = attention._replace(head_norms=(norm, norm), stores=False)
            return SelfAttention(
                load.matrix({"q_proj": queries}, config.hidden_size, config.qkv_bias), attention
            )
        outputs, arrange = {"q_proj": queries, "k_proj": keys, "v_proj": keys}, None
        if self.options["attention_k_eq_v"] and kind == FULL:
            del outputs["v_proj"]

            def arrange(rows: Tensor) -> Tensor:
                return torch.cat([rows, rows[queries.size :]])

        qkv = load.matrix(outputs, config.hidden_size, config.qkv_bias, arrange=arrange)
        return SelfAttention(qkv, self.load_attention(load, index)._replace(norms_values=True))

    def mlp_width(self, index: int) -> int:
        is_double = self.options["use_double_wide_mlp"] and index >= _first_sharing_layer(
            self.config
        )
        return self.config.intermediate_size * (2 if is_double else 1)

    def _load_experts(self, load: Loader) -> Experts:
        options, hidden = self.options, self.config.hidden_size
        count, width = (
            positive_int(options, it) for it in ("num_experts", "moe_intermediate_size")
        )
        scales = load.tensor("router.per_expert_scale", (count,), Tensor.float)
        routing = Routing(count, positive_int(options, "top_k_experts"), expert_scales=scales)
        gains = load.tensor("router.scale", (hidden,), lambda it: it.float() * hidden**-0.5)
        mixture = Mixture.load(load, hidden, width, routing, router_name="router.proj")
        return Experts(
            self.load_norm(load, "post_feedforward_layernorm_1"),
            Norm(gains, self.config.norm_eps),
            self.load_norm(load, "pre_feedforward_layernorm_2"),
            mixture._replace(activation=GELU),
            self.load_norm(load, "post_feedforward_layernorm_2"),
        )

    def _load_embedding(self, load: Loader, index: int) -> LayerEmbedding:
        hidden, width = self.config.hidden_size, self._width
        return LayerEmbedding(
            self._tables[index],
            width**0.5,
            self._projections[index],
            self._projection_norm,
            load.matrix({"per_layer_input_gate": width}, hidden),
            load.matrix({"per_layer_projection": hidden}, width),
            self.load_norm(load, "post_per_layer_input_norm"),
        )


class Gemma4Unified(Gemma4):
    """The sizes that have no vision tower. Their text part is the same."""

    model_type = "gemma4_unified_text"
    architecture = "Gemma4UnifiedForCausalLM"


def _first_sharing_layer(config: ModelConfig) -> int:
    """From this one on, a layer reads the KV of the last one of its type before it."""
    return config.num_layers - config.options["num_kv_shared_layers"]
