"""Llama: the decoder-only transformer of which every other family is a variation."""

from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

from torch import Tensor

from warmfleet.kernels.interface import Attention, Heads, Matrix, Norm, Operations, Value
from warmfleet.worker.model.config import FULL, SLIDING, ModelConfig, RotaryConfig
from warmfleet.worker.model.feed_forward import Mixture, Mlp
from warmfleet.worker.model.loader import Loader
from warmfleet.worker.model.mixers import Mixer, SelfAttention
from warmfleet.worker.model.rotary import rotary_table
from warmfleet.worker.model.split import Cut


class Layer(NamedTuple):
    attention_norm: Norm
    mixer: Mixer
    output: Matrix
    mlp_norm: Norm
    mlp: Mlp | Mixture


class Llama:
    model_type = "llama"
    architecture = "LlamaForCausalLM"
    renames: ClassVar[dict[str, str]] = {}  # From a pattern in a checkpoint's names to ours
    partial_rotary = False  # Whether transformers' model reads `partial_rotary_factor`
    rotary_keys: tuple[str, ...] = ()  # Keys of `rope_parameters` that the family itself reads
    layer_types: tuple[str, ...] = (FULL, SLIDING)  # Those that the config's list may have
    activations: tuple[str, ...] = ("silu", "swish")  # The config's names for what it computes
    fits_float16 = True  # Whether a trained model's activations do
    embedding_scale = residual_scale = logit_scale = 1.0
    logit_cap: float | None = None  # Logits become cap * tanh(logits / cap).
    norm_offset = 0.0  # Norms multiply by this plus their weight.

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
        self._rotaries: dict[tuple[RotaryConfig, int], Tensor] = {}
        self.layers: list[Any] = []
        for index in range(config.num_layers):
            with load.scope(f"model.layers.{index}"):
                self.layers.append(self.load_layer(load, index))
        self.final_norm = self.load_norm(load, "model.norm")

    def forward(self, ops: Operations) -> Value:
        x = ops.embed(self.embedding, self.embedding_scale)
        for layer in self.layers:
            attended = layer.mixer.mix(ops, ops.norm(x, layer.attention_norm))
            if layer is self.layers[-1]:  # The cache is written, so only wanted rows need go on.
                x, attended = ops.pick(x), ops.pick(attended)
            x = ops.project_add(x, attended, layer.output, self.residual_scale)
            x = layer.mlp.add(ops, x, ops.norm(x, layer.mlp_norm), self.residual_scale)
        return ops.norm(x, self.final_norm)

    def load_layer(self, load: Loader, index: int) -> Any:
        attention_norm = self.load_norm(load, "input_layernorm")
        mixer, output = self.load_mixer(load, index)
        mlp_norm = self.load_norm(load, "post_attention_layernorm")
        with load.scope("mlp"):
            return Layer(attention_norm, mixer, output, mlp_norm, self.load_mlp(load, index))

    def load_norm(self, load: Loader, name: str, width: int | None = None) -> Norm:
        config = self.config
        return load.norm(name, width or config.hidden_size, config.norm_eps, self.norm_offset)

    def load_mixer(self, load: Loader, index: int) -> tuple[Mixer, Matrix]:
        """A layer's mixer, and the projection of its output."""
        config = self.config.for_layer(index)
        queries, _ = cut_heads(load, config)
        with load.scope("self_attn"):
            mixer = self.load_self_attention(load, index)
            return mixer, load.matrix({"o_proj": config.hidden_size}, queries, config.output_bias)

    def load_self_attention(self, load: Loader, index: int) -> SelfAttention:
        config = self.config.for_layer(index)
        queries, keys = cut_heads(load, config)
        outputs = {"q_proj": queries, "k_proj": keys, "v_proj": keys}
        qkv = load.matrix(outputs, config.hidden_size, config.qkv_bias)
        return SelfAttention(qkv, self.load_attention(load, index))

    def load_attention(self, load: Loader, index: int) -> Attention:
        config, norms = self.config.for_layer(index), None
        heads, head_dim = load.rank.heads(heads_of(config)), config.head_dim
        if config.head_norms:
            norms = (
                self.load_norm(load, "q_norm", head_dim),
                self.load_norm(load, "k_norm", head_dim),
            )
        if (key := (config.rotary, head_dim)) not in self._rotaries:
            self._rotaries[key] = load.computed(lambda: rotary_table(config))
        layer, rotary = self.config.cache_index(index), self._rotaries[key]
        attention = Attention(layer, heads, head_dim**-0.5, rotary, norms)
        return attention._replace(window=config.window or 0, kv_scales=load.kv_scales())

    def load_mlp(self, load: Loader, index: int) -> Mlp | Mixture:
        config = self.config
        return Mlp.load(load, config.hidden_size, config.intermediate_size, config.mlp_bias)


def heads_of(config: ModelConfig) -> Heads:
    return Heads(config.num_heads, config.num_kv_heads, config.head_dim)


def cut_heads(load: Loader, config: ModelConfig) -> tuple[Cut, Cut]:
    """This rank's part of the elements of all queries, and of all keys."""
    queries, keys = load.rank.queries(config.num_heads), load.rank.keys(config.num_kv_heads)
    return queries * config.head_dim, keys * config.head_dim


def sliding_window(options: Mapping[str, Any]) -> int | None:
    """The window of a family that has one, unless the config's list of layers uses it nowhere."""
    slides = SLIDING in (options.get("layer_types") or [SLIDING])
    return options["sliding_window"] if slides else None
