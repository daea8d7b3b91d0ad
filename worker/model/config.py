"""A model's shape, as plain data that any process can hold. `config_reader` fills it in."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from warmfleet.worker.model.formats.scheme import Scheme

FULL, SLIDING, RECURRENT = "full_attention", "sliding_attention", "linear_attention"

Quantization = Literal["fp8", "int8", "int4"]
KvCacheDtype = Literal["auto", "fp8"]


@dataclass(frozen=True)
class RotaryConfig:
    """The names are those of `rope_parameters` in config.json."""

    rope_type: Literal["default", "linear", "llama3", "yarn", "proportional"] = "default"
    rope_theta: float = 10_000.0
    factor: float = 1.0
    original_max_position_embeddings: int = 0
    low_freq_factor: float = 1.0  # Llama 3
    high_freq_factor: float = 4.0
    beta_fast: float = 32.0  # YaRN, from here on
    beta_slow: float = 1.0
    truncate: bool = True
    attention_factor: float | None = None
    mscale: float | None = None
    mscale_all_dim: float | None = None
    partial_rotary_factor: float = 1.0  # The share of a head that is rotated


@dataclass(frozen=True)
class ModelConfig:
    num_layers: int
    hidden_size: int
    intermediate_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    vocab_size: int
    max_model_len: int
    norm_eps: float = 1e-6
    rotary: RotaryConfig = RotaryConfig()
    tied_embeddings: bool = False
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    head_norms: bool = False  # Queries and keys are normed, head by head.
    model_type: str = "llama"  # Names the family, in `families`.
    window: int | None = None  # The sliding window of some or all layers
    # All that transformers read, with its defaults, for what only one family needs
    options: Mapping[str, Any] = field(default_factory=dict, hash=False, repr=False)
    layer_types: tuple[str, ...] = ()  # None listed means that all are alike.
    # Where the window layers differ from the full ones: their rotation, and (KV heads, head_dim)
    window_rotary: RotaryConfig | None = None
    window_heads: tuple[int, int] | None = None
    scheme: Scheme | None = None  # How the checkpoint is quantised, if it is

    def __post_init__(self) -> None:
        if self.num_heads % self.num_kv_heads:
            raise ValueError("num_attention_heads must be a multiple of num_key_value_heads")
        if self.head_dim % 2:
            raise ValueError("head_dim must be even")
        if self.rotary_dim % 2 or not 0 < self.rotary_dim <= self.head_dim:
            raise ValueError("partial_rotary_factor must leave an even part of head_dim")
        if self.window is not None and (type(self.window) is not int or self.window < 2):
            raise ValueError(f"sliding_window must be a whole number from 2, not {self.window!r}")
        if self.window_rotary or self.window_heads:
            self._for_windows()  # Checks them too.

    @classmethod
    def load(cls, folder: Path | str) -> "ModelConfig":
        """This imports transformers, which takes seconds. Call it once, and pass the result on."""
        from warmfleet.worker.model.config_reader import read_config

        return read_config(Path(folder) / "config.json")

    @property
    def rotary_dim(self) -> int:
        if self.rotary.rope_type == "proportional":  # Its still part has frequencies of 0.
            return self.head_dim
        return int(self.head_dim * self.rotary.partial_rotary_factor)

    def layer_type(self, index: int) -> str:
        return self.layer_types[index] if self.layer_types else SLIDING if self.window else FULL

    def for_layer(self, index: int) -> "ModelConfig":
        """The config with one layer's heads, rotation and window as its own."""
        return self._for_windows() if self.layer_type(index) == SLIDING else self._unwindowed()

    def cache_index(self, index: int) -> int:
        """A layer's place among those that keep the same kind of cache."""
        kinds = [self.layer_type(at) for at in range(index + 1)]
        kinds = [FULL if kind == SLIDING and not self.window else kind for kind in kinds]
        return kinds[:-1].count(kinds[-1])

    def limited_to(self, max_model_len: int | None) -> "ModelConfig":
        """The same model with the context that it will serve. None is its own."""
        wanted = max_model_len or self.max_model_len
        if wanted > self.max_model_len:
            raise ValueError(
                f"--max-model-len {wanted} is more than the model's own {self.max_model_len} tokens"
            )
        # A window that the context cannot outgrow is plain KV, which can be resumed anywhere.
        has_window = self.window_heads or (self.window or wanted) < wanted
        return replace(self, max_model_len=wanted, window=self.window if has_window else None)

    def _for_windows(self) -> "ModelConfig":
        num_kv_heads, head_dim = self.window_heads or (self.num_kv_heads, self.head_dim)
        heads: dict[str, Any] = {"num_kv_heads": num_kv_heads, "head_dim": head_dim}
        rotary = self.window_rotary or self.rotary
        return replace(self, **heads, rotary=rotary, window_rotary=None, window_heads=None)

    def _unwindowed(self) -> "ModelConfig":
        return replace(self, window=None, window_rotary=None, window_heads=None)


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise ValueError(f"{path.name} is not readable JSON ({error})") from error
    if not isinstance(content, dict):
        raise ValueError(f"{path.name} must hold a JSON object")
    return content


def positive_int(options: Mapping[str, Any], key: str, default: int | None = None) -> int:
    value = default if options.get(key) is None else options[key]
    if type(value) is not int or value <= 0:
        raise ValueError(f"{key} must be a positive integer, not {value!r}")
    return value
