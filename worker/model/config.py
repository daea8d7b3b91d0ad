"""A model's shape, read from its config.json. Whatever we do not compute is refused by name.

This reads the file itself, because importing transformers would add seconds to a worker's start.
"""

import json
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Literal

# What transformers assumes for each architecture when config.json leaves a key out.
DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {"max_position_embeddings": 2048},
    "mistral": {
        "max_position_embeddings": 131072,
        "num_key_value_heads": 8,
        "sliding_window": 4096,
    },
    "qwen2": {"max_position_embeddings": 32768, "sliding_window": 4096},
    "qwen3": {"max_position_embeddings": 32768, "sliding_window": 4096, "head_dim": 128},
}


@dataclass(frozen=True)
class RotaryConfig:
    """The names are those of `rope_parameters` in config.json."""

    rope_type: Literal["default", "llama3", "yarn"] = "default"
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

    def __post_init__(self) -> None:
        if self.num_heads % self.num_kv_heads:
            raise ValueError("num_attention_heads must be a multiple of num_key_value_heads")
        if self.head_dim % 2:
            raise ValueError("head_dim must be even")

    @classmethod
    def load(cls, folder: Path | str) -> "ModelConfig":
        path = Path(folder) / "config.json"
        try:
            return _parse(read_json(path))
        except (ValueError, TypeError, AttributeError) as error:
            raise ValueError(f"cannot serve {path}: {error}") from error


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise ValueError(f"{path.name} is not readable JSON ({error})") from error
    if not isinstance(content, dict):
        raise ValueError(f"{path.name} must hold a JSON object")
    return content


def _parse(given: dict[str, Any]) -> ModelConfig:
    family = _family(given)
    raw = DEFAULTS[family] | given
    hidden_size, num_heads = _size(raw, "hidden_size"), _size(raw, "num_attention_heads")
    max_model_len = _size(raw, "max_position_embeddings")
    rotary = _rotary(raw, max_model_len)
    if rotary.rope_type == "yarn":  # Users switch it on without raising max_position_embeddings.
        stretched = int(rotary.original_max_position_embeddings * rotary.factor)
        max_model_len = max(max_model_len, stretched)
    attention_bias = family in ("llama", "qwen3") and bool(raw.get("attention_bias"))
    config = ModelConfig(
        num_layers=_size(raw, "num_hidden_layers"),
        hidden_size=hidden_size,
        intermediate_size=_size(raw, "intermediate_size"),
        num_heads=num_heads,
        num_kv_heads=_size(raw, "num_key_value_heads", num_heads),
        head_dim=_size(raw, "head_dim", hidden_size // num_heads),
        vocab_size=_size(raw, "vocab_size"),
        max_model_len=max_model_len,
        norm_eps=float(raw.get("rms_norm_eps", 1e-6)),
        rotary=rotary,
        tied_embeddings=bool(raw.get("tie_word_embeddings")),
        qkv_bias=attention_bias or family == "qwen2",
        output_bias=attention_bias,
        mlp_bias=family == "llama" and bool(raw.get("mlp_bias")),
        head_norms=family == "qwen3",
    )
    _refuse_unsupported(raw, family, config)
    return config


def _family(raw: dict[str, Any]) -> str:
    family = str(raw.get("model_type"))
    expected = f"{family.capitalize()}ForCausalLM"
    named = raw.get("architectures") or [expected]
    if family not in DEFAULTS or expected not in named:
        raise ValueError(
            f"the architecture {named[0]} (model_type {family}) is not supported; "
            "Llama, Mistral, Qwen2 and Qwen3 causal language models are"
        )
    return family


def _size(raw: dict[str, Any], key: str, default: int | None = None) -> int:
    value = default if raw.get(key) is None else raw[key]
    if type(value) is not int or value <= 0:
        raise ValueError(f"{key} must be a positive integer, not {value!r}")
    return value


def _rotary(raw: dict[str, Any], max_positions: int) -> RotaryConfig:
    scaling = raw.get("rope_scaling") or {}  # The older spelling, which users still add by hand.
    given = {
        "rope_theta": raw.get("rope_theta"),
        "partial_rotary_factor": raw.get("partial_rotary_factor"),
        **(raw.get("rope_parameters") or {}),
        **scaling,
    }
    given = {
        key: value
        for key, value in given.items()
        if value is not None and (value or not key.startswith("mscale"))  # There, 0 means unset.
    }
    kind = scaling.get("rope_type") or given.get("type") or given.get("rope_type", "default")
    if kind not in ("default", "llama3", "yarn"):
        raise ValueError(f"the rotary scaling {kind} is not supported; llama3 and yarn are")
    if given.get("partial_rotary_factor", 1) != 1:
        raise ValueError("partial_rotary_factor is not supported")
    original = _size(given, "original_max_position_embeddings", max_positions)
    given = {"factor": max_positions / original} | given
    given |= {"rope_type": kind, "original_max_position_embeddings": original}
    known = {field.name: given[field.name] for field in fields(RotaryConfig) if field.name in given}
    for key, value in known.items():
        if key not in ("rope_type", "truncate") and not (type(value) in (int, float) and value > 0):
            raise ValueError(f"the rotary parameter {key} must be a positive number")
    return RotaryConfig(**known)


def _refuse_unsupported(raw: dict[str, Any], family: str, config: ModelConfig) -> None:
    if quantization := raw.get("quantization_config") or raw.get("quantization"):
        method = quantization.get("quant_method", "quantization_config")
        raise ValueError(f"quantised weights ({method}) are not supported")
    if raw.get("hidden_act", "silu") not in ("silu", "swish"):
        raise ValueError(f"the activation {raw['hidden_act']} is not supported; silu is")
    window = raw.get("sliding_window")
    if _slides(raw, family, config) and window is not None and window < config.max_model_len:
        raise ValueError(f"a sliding window (sliding_window {window}) is not supported")


def _slides(raw: dict[str, Any], family: str, config: ModelConfig) -> bool:
    if family in ("llama", "mistral"):
        return family == "mistral"
    if not raw.get("use_sliding_window"):
        return False
    if raw.get("layer_types"):
        return "sliding_attention" in raw["layer_types"]
    return bool(raw.get("max_window_layers", 28) < config.num_layers)
