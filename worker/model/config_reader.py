"""Reads config.json through transformers, which knows each key's default and older spellings.

Whatever we do not compute is refused by name.
"""

import json
import logging
from dataclasses import fields
from pathlib import Path
from typing import Any

from transformers import CONFIG_MAPPING

from warmfleet.worker.model.config import (
    FULL,
    SLIDING,
    ModelConfig,
    RotaryConfig,
    positive_int,
    read_json,
)
from warmfleet.worker.model.families import all_families, find_family
from warmfleet.worker.model.families.llama import Llama
from warmfleet.worker.model.formats.declarations import find_declaration, read_scheme
from warmfleet.worker.model.formats.scheme import Scheme

log = logging.getLogger(__name__)

# Models that wrap a language model with towers for vision or sound, which are left on disk
WRAPPERS = {
    "gemma3": "Gemma3ForConditionalGeneration",
    "gemma4": "Gemma4ForConditionalGeneration",
    "gemma4_unified": "Gemma4UnifiedForConditionalGeneration",
    "mistral3": "Mistral3ForConditionalGeneration",
    "qwen3_5": "Qwen3_5ForConditionalGeneration",
    "qwen3_5_moe": "Qwen3_5MoeForConditionalGeneration",
}
ROTARY_TYPES = ("default", "linear", "llama3", "yarn", "proportional")
ROTARY_KEYS = {field.name for field in fields(RotaryConfig)}
MAX_LAYERS = 1024  # transformers makes lists of this length.


def read_config(path: Path) -> ModelConfig:
    try:
        if not path.exists() and path.with_name("adapter_config.json").exists():
            raise ValueError("the folder holds only an adapter: merge it into its base model")
        if not path.exists() and any(path.parent.glob("*.gguf")):
            raise ValueError("quantised weights (GGUF) are not supported")
        return parse_config(read_json(path), path.parent)
    except (ValueError, TypeError, AttributeError) as error:
        raise ValueError(f"cannot serve {path}: {error}") from error


def parse_config(given: dict[str, Any], folder: Path | None = None) -> ModelConfig:
    """`folder` may hold ModelOpt's file, which says how the weights are quantised."""
    _check_architecture(given)
    scheme = _scheme(given, folder)
    options = _resolve(given)
    family = find_family(options["model_type"])
    activation = options.get("hidden_activation") or options["hidden_act"]
    if activation not in family.activations:
        raise ValueError(
            f"the activation {activation} is not supported; {family.activations[0]} is"
        )
    hidden_size = positive_int(options, "hidden_size")
    num_heads = positive_int(options, "num_attention_heads")
    max_model_len = positive_int(options, "max_position_embeddings")
    given_rotary = options["rope_parameters"]  # For all layers, or for each type of layer
    rotary = _rotary(given_rotary.get(FULL, given_rotary), options, family)
    window_rotary = given_rotary.get(SLIDING) and _rotary(given_rotary[SLIDING], options, family)
    # Users add these, and leave the length as it was. Gemma's length is stretched already.
    if rotary.rope_type in ("linear", "yarn") and not window_rotary:
        stretched = int(rotary.original_max_position_embeddings * rotary.factor)
        max_model_len = max(max_model_len, stretched)
    shape: dict[str, Any] = {
        "num_layers": positive_int(options, "num_hidden_layers"),
        "hidden_size": hidden_size,
        "intermediate_size": positive_int(
            options, "intermediate_size", options.get("moe_intermediate_size")
        ),
        "num_heads": num_heads,
        "num_kv_heads": positive_int(options, "num_key_value_heads", num_heads),
        "head_dim": positive_int(options, "head_dim", hidden_size // num_heads),
        "vocab_size": positive_int(options, "vocab_size"),
        "max_model_len": max_model_len,
        "norm_eps": options["rms_norm_eps"],
        "rotary": rotary,
        "tied_embeddings": options["tie_word_embeddings"],
        "model_type": family.model_type,
        "options": options,
        "layer_types": _layer_types(options, family),
        "window_rotary": window_rotary,
        "scheme": scheme,
    }
    return ModelConfig(**shape | family.read_options(options))


def _scheme(given: dict[str, Any], folder: Path | None) -> Scheme | None:
    scheme = read_scheme(find_declaration(given, folder))
    # gpt-oss's experts are transposed and interleaved, which other formats store in many ways.
    if scheme and (scheme.name == "mxfp4") != (given["model_type"] == "gpt_oss"):
        raise ValueError(
            f"quantised weights ({scheme.name}) are not supported for {given['model_type']}: "
            "mxfp4 is gpt-oss's only format, and no other family's"
        )
    return scheme


def _layer_types(options: dict[str, Any], family: type[Llama]) -> tuple[str, ...]:
    """A family whose model in transformers reads no such list has all its layers alike."""
    if not family.layer_types:
        return ()
    kinds = tuple(options.get("layer_types") or ())
    if unknown := sorted(set(kinds) - set(family.layer_types)):
        raise ValueError(f"the layer type {unknown[0]} is not supported for {family.model_type}")
    if len(kinds) not in (0, options["num_hidden_layers"]):
        raise ValueError("layer_types must have one entry for each of num_hidden_layers")
    return kinds


def _resolve(given: dict[str, Any]) -> dict[str, Any]:
    """Return the language model's keys, as transformers understands them."""
    if given["model_type"] == "mistral" and "layer_types" in given:  # As AutoConfig has it
        given = given | {"model_type": "ministral"}
    for part in (given, given.get("text_config") or {}):
        if positive_int(part, "num_hidden_layers", 1) > MAX_LAYERS:
            raise ValueError(f"num_hidden_layers is over the limit of {MAX_LAYERS}")
        _merge_rope_scaling(part)
    try:
        whole = CONFIG_MAPPING[given["model_type"]].from_dict(given)
    except Exception as error:  # Its checks raise errors of many classes.
        raise ValueError(" ".join(str(error).split())) from error
    text = whole.get_text_config()
    options = json.loads(text.to_json_string(use_diff=False))
    options |= {alias: options[key] for alias, key in text.attribute_map.items() if key in options}
    # A wrapper has the unembedding, so it decides whether that is tied.
    return options | {"tie_word_embeddings": bool(whole.tie_word_embeddings)}


def _check_architecture(given: dict[str, Any]) -> None:
    known = {name: family.architecture for name, family in all_families().items()} | WRAPPERS
    model_type = str(given.get("model_type"))
    named = given.get("architectures") or [known.get(model_type)]
    if model_type not in known or known[model_type] not in named:
        raise ValueError(
            f"the architecture {named[0]} (model_type {model_type}) is not supported; "
            f"these are: {', '.join(sorted(known.values()))}"
        )


def _merge_rope_scaling(given: dict[str, Any]) -> None:
    """Model cards tell users to add `rope_scaling` by hand, beside the saved `rope_parameters`.

    transformers would then drop the saved ones, and with them the `rope_theta` of the training.
    """
    saved, added = given.get("rope_parameters"), given.get("rope_scaling")
    if saved and added and saved != added and FULL not in saved:
        log.warning("config.json has rope_parameters and rope_scaling: the second amends the first")
        kept = {key: value for key, value in saved.items() if key not in ("type", "rope_type")}
        given["rope_scaling"] = kept | added


def _rotary(
    parameters: dict[str, Any], options: dict[str, Any], family: type[Llama]
) -> RotaryConfig:
    given = {
        key: value
        for key, value in parameters.items()
        # To transformers, a 0 in these means unset.
        if value is not None and (value or not key.startswith(("mscale", "beta")))
    }
    if (kind := given["rope_type"]) not in ROTARY_TYPES:
        known_types = ", ".join(ROTARY_TYPES[1:])
        raise ValueError(f"the rotary scaling {kind} is not supported; these are: {known_types}")
    if given.get("partial_rotary_factor", 1) != 1 and not (
        family.partial_rotary or kind == "proportional"
    ):
        raise ValueError(f"partial_rotary_factor is not supported for {family.model_type}")
    if unread := given.keys() - ROTARY_KEYS - {"type", *family.rotary_keys}:
        names = ", ".join(sorted(unread))
        log.warning("config.json has rotary keys that we ignore, as transformers does: %s", names)
    longest = options["max_position_embeddings"]
    original = positive_int(given, "original_max_position_embeddings", longest)
    given = {"factor": longest / original} | given | {"original_max_position_embeddings": original}
    known = {key: value for key, value in given.items() if key in ROTARY_KEYS}
    for key, value in known.items():
        if key not in ("rope_type", "truncate") and not (type(value) in (int, float) and value > 0):
            raise ValueError(f"the rotary parameter {key} must be a positive number")
    return RotaryConfig(**known)
