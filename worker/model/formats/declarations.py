"""Reads a config's `quantization_config`, in each publisher's words, into a `Scheme`.

Whatever we cannot decode is refused here by name, so before any weights are downloaded.
"""

import re
from collections.abc import Iterator, Mapping
from itertools import groupby
from pathlib import Path
from typing import Any

from warmfleet.worker.model.config import read_json
from warmfleet.worker.model.formats.keys import Declaration, typed
from warmfleet.worker.model.formats.methods import READERS, Choices
from warmfleet.worker.model.formats.scheme import Rule, Scheme

MODELOPT_FILE = "hf_quant_config.json"
MIN_GROUP = 16  # As in `kernels.quantized`, which imports torch


def find_declaration(config: Mapping[str, Any], folder: Path | None = None) -> Declaration:
    """What config.json says of quantisation, or else ModelOpt's own file. Empty if nothing."""
    parts = config, typed(config, "text_config", dict, {})
    keys = "quantization_config", "compression_config", "quantization"
    found = (typed(part, key, dict, {}) for part in parts for key in keys)
    declared: dict[str, Any] = next(filter(None, found), {})
    if (method := _method(declared)) in (None, "modelopt"):
        path = folder and folder / MODELOPT_FILE
        for source in (declared, read_json(path) if path and path.exists() else {}):
            declared = typed(source, "quantization", dict, source) | declared
        method = "modelopt" if declared else None
    if method is None:
        return {}
    dtypes = (part.get(key) for part in parts for key in ("dtype", "torch_dtype"))
    return declared | {"quant_method": method, "model_dtype": next(filter(None, dtypes), None)}


def read_scheme(declared: Declaration) -> Scheme | None:
    """None if no weight is quantised, as when a checkpoint has only scales for its KV."""
    if not declared:
        return None
    if (method := declared["quant_method"]) not in READERS:
        known = ", ".join(READERS)
        raise ValueError(f"quantised weights ({method}) are not supported; these are: {known}")
    try:
        scheme = Scheme(method, tuple(_rules(READERS[method](declared))))
    except ValueError as error:
        raise ValueError(f"quantised weights ({method}): {error}") from error
    return scheme if scheme.encodings else None


def has_8_bit_kv_scales(declared: Declaration) -> bool:
    """Scales that were fitted to int8 also suit FP8, whose range is wider. Those of FP4 do not."""
    scheme = declared.get("kv_cache_scheme") or declared.get("kv_cache_quant_algo") or "FP8"
    return scheme.get("num_bits", 8) == 8 if isinstance(scheme, dict) else "8" in str(scheme)


def _method(declared: Declaration) -> str | None:
    if method := typed(declared, "quant_method", str, "").lower():
        return "modelopt" if method.startswith("modelopt") else method.replace("_", "-")
    if declared.keys() & {"quant_algo", "producer"}:
        return "modelopt"
    if declared.keys() & {"load_in_4bit", "load_in_8bit"}:
        return "bitsandbytes"
    if declared.keys() >= {"bits", "group_size"}:
        return "MLX, or another with no quant_method"
    return "no quant_method" if declared else None


def _rules(choices: Choices) -> Iterator[Rule]:
    for encoding, run in groupby(choices, key=lambda choice: choice[1]):
        if encoding and encoding.block[1] % MIN_GROUP:
            raise ValueError(f"a group of {encoding.block[1]} is not a multiple of {MIN_GROUP}")
        selectors = [selector for selector, _ in run]
        names = frozenset(it for it in selectors if isinstance(it, str))
        yield Rule(names, tuple(it for it in selectors if isinstance(it, re.Pattern)), encoding)
