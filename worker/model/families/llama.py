"""Llama: the decoder-only transformer of which every other family is a variation."""

from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

from warmfleet.kernels.interface import Attention, Heads, Matrix, Norm, Operations, Value
from warmfleet.worker.model.config import ModelConfig
from warmfleet.worker.model.feed_forward import Mixture, Mlp
from warmfleet.worker.model.loader import Loader
from warmfleet.worker.model.rotary import rotary_table


class Layer(NamedTuple):
    attention_norm: Norm
    qkv: Matrix
    attention: Attention
    output: Matrix
    mlp_norm: Norm
    mlp: Mlp | Mixture


class Llama:
    model_type = "llama"
    architecture = "LlamaForCausalLM"
    renames: ClassVar[dict[str, str]] = {}  # From a pattern in a checkpoint's names to ours
    partial_rotary = False  # Whether transformers' model reads `partial_rotary_factor`
    rotary_keys: tuple[str, ...] = ()  # Keys of `rope_parameters` that the family itself reads
    embedding_scale = residual_scale = logit_scale = 1.0

    @staticmethod
    def read_options(options: Mapping[str, Any]) -> dict[str, Any]:
        """The fields of `ModelConfig` for which each family has keys of its own."""
        bias = options["attention_bias"]
        return {"qkv_bias": bias, "output_bias": bias, "mlp_bias": options["mlp_bias"]}

    @staticmethod
    def unused(config: ModelConfig) -> list[str]:
        """Patterns for the tensors that checkpoints hold and that serving does not need."""
        return []

    def __init__(self, config: ModelConfig, load: Loader) -> None:
        self.config, self.options = config, config.options
        self.embedding, self.unembedding = load.tables(config.vocab_size, config.hidden_size)
        self.rotary = load.computed(lambda: rotary_table(config))
        self.layers = [self.load_layer(load, index) for index in range(config.num_layers)]
        self.final_norm = load.norm("model.norm", config.hidden_size, config.norm_eps)

    def forward(self, ops: Operations) -> Value:
        x = ops.embed(self.embedding, self.embedding_scale)
        for layer in self.layers:
            qkv = ops.project(ops.norm(x, layer.attention_norm), layer.qkv)
            attended = ops.attention(qkv, layer.attention)
            if layer is self.layers[-1]:  # All KV is stored, so only the wanted rows need go on.
                x, attended = ops.pick(x), ops.pick(attended)
            x = ops.project_add(x, attended, layer.output, self.residual_scale)
            x = layer.mlp.add(ops, x, ops.norm(x, layer.mlp_norm), self.residual_scale)
        return ops.norm(x, self.final_norm)

    def load_layer(self, load: Loader, index: int) -> Layer:
        config, hidden, eps = self.config, self.config.hidden_size, self.config.norm_eps
        queries, keys = config.num_heads * config.head_dim, config.num_kv_heads * config.head_dim
        with load.scope(f"model.layers.{index}"):
            attention_norm = load.norm("input_layernorm", hidden, eps)
            with load.scope("self_attn"):
                outputs = {"q_proj": queries, "k_proj": keys, "v_proj": keys}
                qkv = load.matrix(outputs, hidden, config.qkv_bias)
                attention = self.load_attention(load, index)
                output = load.matrix({"o_proj": hidden}, queries, config.output_bias)
            mlp_norm = load.norm("post_attention_layernorm", hidden, eps)
            with load.scope("mlp"):
                mlp = self.load_mlp(load, index)
        return Layer(attention_norm, qkv, attention, output, mlp_norm, mlp)

    def load_attention(self, load: Loader, index: int) -> Attention:
        config, head_dim, eps = self.config, self.config.head_dim, self.config.norm_eps
        heads, norms = Heads(config.num_heads, config.num_kv_heads, head_dim), None
        if config.head_norms:
            norms = load.norm("q_norm", head_dim, eps), load.norm("k_norm", head_dim, eps)
        return Attention(index, heads, head_dim**-0.5, self.rotary, norms)

    def load_mlp(self, load: Loader, index: int) -> Mlp | Mixture:
        config = self.config
        return Mlp.load(load, config.hidden_size, config.intermediate_size, config.mlp_bias)


def sliding_window(options: Mapping[str, Any]) -> int | None:
    """The window of a family that has one, unless the config's list of layers uses it nowhere."""
    slides = "sliding_attention" in (options.get("layer_types") or ["sliding_attention"])
    return options["sliding_window"] if slides else None
