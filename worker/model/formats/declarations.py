"""Reads a config's `quantization_config`, in each publisher's words, into a `Scheme`.

Whatever we cannot decode is refused here by name, so before any weights are downloaded.
"""

import fnmatch
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import groupby
from pathlib import Path
from typing import Any

from warmfleet.worker.model.config import read_json
from warmfleet.worker.model.formats.scheme import WHOLE, Encoding, Rule, Scheme

Declaration = Mapping[str, Any]
Selector = str | re.Pattern[str]  # Of modules: see `Rule`.
Choices = Iterator[tuple[Selector, Encoding | None]]  # The first that selects a module decides.

MODELOPT_FILE = "hf_quant_config.json"
MIN_GROUP = 16  # As in `kernels.quantized`, which imports torch
PER_TENSOR, PER_CHANNEL = (WHOLE, WHOLE), (1, WHOLE)
NVFP4 = Encoding("e2m1", (1, 16), scale_bytes=1, has_global_scale=True)
MXFP4, MXFP8 = Encoding("e2m1", (1, 32), scale_bytes=2), Encoding("e4m3", (1, 32), scale_bytes=2)

# What every format quantises unless it is told otherwise: a layer's matrices, less its routers
PROJECTIONS = re.compile(r"(?!.*\.(gate|router|router\.proj|shared_expert_gate)$).*\blayers\.\d")
NOTHING = re.compile("(?!)")


def find_declaration(config: Mapping[str, Any], folder: Path | None = None) -> Declaration:
    """What config.json says of quantisation, or else ModelOpt's own file. Empty if nothing."""
    parts = config, _get(config, "text_config", dict, {})
    keys = "quantization_config", "compression_config", "quantization"
    found = (_get(part, key, dict, {}) for part in parts for key in keys)
    declared: dict[str, Any] = next(filter(None, found), {})
    if (method := _method(declared)) in (None, "modelopt"):
        path = folder and folder / MODELOPT_FILE
        for source in (declared, read_json(path) if path and path.exists() else {}):
            declared = _get(source, "quantization", dict, source) | declared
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
    if method := _get(declared, "quant_method", str, "").lower():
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


def _fp8(declared: Declaration) -> Choices:
    for key, usual in (("fmt", "e4m3"), ("expert_dtype", "fp8"), ("store_dtype", "fp8")):
        _choice(declared, key, (usual, "float8_e4m3fn"), usual)
    scale_bytes = 2 if declared.get("scale_fmt") == "ue8m0" else 4
    encoding = Encoding("e4m3", _block(declared, "weight_block_size") or PER_TENSOR, scale_bytes)
    yield from _unquantized(declared, "modules_to_not_convert", "ignored_layers")
    for selector in (PROJECTIONS, *map(_name_or_pattern, _names(declared, "modules_to_convert"))):
        yield selector, encoding
    if "weight_block_size" not in declared:  # To transformers, though not to vLLM, that means 128.
        yield NOTHING, encoding._replace(block=(128, 128))


def _mxfp4(declared: Declaration) -> Choices:
    yield from _unquantized(declared, "modules_to_not_convert")
    yield re.compile(r".*\.experts\.(gate_up|down)_proj$"), MXFP4._replace(packing="mxfp4")


def _awq(declared: Declaration) -> Choices:
    for key in ("version", "format", "checkpoint_format"):
        _choice(declared, key, ("gemm",), "gemm")
    if declared.get("backend") == "llm-awq":
        raise ValueError("the backend llm-awq is not supported")
    encoding = _integers({**declared, "sym": not _get(declared, "zero_point", bool, True)}, "awq")
    yield from _unquantized(declared, "modules_to_not_convert")
    yield from _with_head(declared, [PROJECTIONS], encoding)


def _gptq(declared: Declaration) -> Choices:
    formats = "gptq", "gptq_v2"
    packing = _choice(declared, "format", formats, "gptq")
    packing = _choice(declared, "checkpoint_format", formats, packing)
    _choice(declared, "pack_dtype", ("int32", "torch.int32"), "int32")
    _refuse(declared, "is_marlin_format", "adapter", "rotation")
    encoding = _integers(declared, packing)
    yield from _unquantized(declared, "modules_to_not_convert")
    for pattern, changes in _get(declared, "dynamic", dict, {}).items():
        if pattern.startswith("-:"):
            yield _compile(pattern[2:]), None
        elif changes and isinstance(changes, dict):
            yield _compile(pattern.removeprefix("+:")), _integers({**declared, **changes}, packing)
    key = "modules_in_block_to_quantize"
    lists = (it if isinstance(it, list) else [it] for it in _get(declared, key, list, []))
    listed = [name for names in lists for name in _names({key: names}, key)]
    yield from _with_head(declared, listed or [PROJECTIONS], encoding)


def _auto_round(declared: Declaration) -> Choices:
    """AutoRound's own config, over the tensors of AWQ or GPTQ."""
    packings = {
        "auto_round:auto_gptq": "gptq",
        "auto_round:auto_awq": "awq",
        "auto_round:gptqmodel": "gptq_v2",
        "auto_round": "gptq_v2",
    }
    packing = packings[_choice(declared, "packing_format", packings)]
    _refuse(declared, *(key for key in declared if re.search("rotation|hadamard|spinquant", key)))

    def encoding(changes: Declaration) -> Encoding | None:
        options = {**declared, **changes}
        if options.get("bits") in (16, 32):
            return None
        _choice(options, "data_type", ("int",), "int")
        return _integers(options, packing)

    for name in (extra := _get(declared, "extra_config", dict, {})):
        yield _name_or_pattern(name), encoding(_get(extra, name, dict, {}))
    yield PROJECTIONS, encoding({})


def _integers(options: Declaration, packing: Any) -> Encoding:
    """AWQ's or GPTQ's encoding."""
    bits = _choice(options, "bits", (4,) if packing == "awq" else (4, 8))
    group = _group(options, default=128)
    # With one group, or with groups that were fixed beforehand, the inputs keep their order.
    if _get(options, "desc_act", bool, False) and group and not options.get("static_groups"):
        raise ValueError("desc_act, which reorders a matrix's inputs, is not supported")
    has_zeros = not _get(options, "sym", bool, False)
    return Encoding("uint4" if bits == 4 else "uint8", (1, group), 2, has_zeros, packing=packing)


def _with_head(declared: Declaration, selectors: Iterable[Selector], encoding: Encoding) -> Choices:
    yield from ((selector, encoding) for selector in selectors)
    if declared.get("lm_head"):
        yield "lm_head", encoding


def _compressed_tensors(declared: Declaration) -> Choices:
    _refuse(declared, "transform_config", "moe_sparsity_config")
    if (sparsity := _get(declared, "sparsity_config", dict, {}).get("format", "dense")) != "dense":
        raise ValueError(f"sparsity ({sparsity}) is not supported")
    classes: dict[str, list[Selector]] = {
        "Linear": [PROJECTIONS, "lm_head"],
        "Embedding": ["embed_tokens"],
    }

    def selectors(target: str) -> list[Selector]:
        return classes.get(target) or [_compile(target[3:]) if target[:3] == "re:" else target]

    targets: dict[str, Encoding | None] = {}
    for name in (groups := _get(declared, "config_groups", dict, {})):
        group = _get(groups, name, dict, {})
        if weights := _get(group, "weights", dict, {}):
            _choice(group, "format", COMPRESSED_FORMATS, declared.get("format"))
            encoding = _compressed_encoding(weights, declared["model_dtype"])
            targets |= dict.fromkeys(_names(group, "targets"), encoding)
    for target in _names(declared, "ignore"):
        yield from ((selector, None) for selector in selectors(target))
    # As in that library, a name wins over a pattern, and a pattern over a class.
    for target in sorted(targets, key=lambda it: (it in classes, it.startswith("re:"), it)):
        yield from ((selector, targets[target]) for selector in selectors(target))


def _compressed_encoding(weights: Declaration, model_dtype: str | None) -> Encoding:
    is_float = _choice(weights, "type", ("int", "float"), "int") == "float"
    bits, group = _choice(weights, "num_bits", (4, 8), 8), _group(weights, default=-1)
    if weights.get("actorder") not in (None, False, "weight", "static"):
        raise ValueError("actorder, where it reorders a matrix's inputs, is not supported")
    blocks = {
        "tensor": PER_TENSOR,
        "channel": PER_CHANNEL,
        "group": (1, group),
        "tensor_group": (1, group),
        "block": _block(weights, "block_structure") or (128, 128),
    }
    implied = "tensor" if weights.get("group_size") is None else "group"
    strategy = _choice(weights, "strategy", blocks, implied)
    has_zeros = not _get(weights, "symmetric", bool, True)
    if is_float and has_zeros:
        raise ValueError("floats with a zero point are not supported")
    if is_float and bits == 4:
        return NVFP4 if _choice(weights, "group_size", (16, 32)) == 16 else MXFP4
    scale_dtype = weights.get("scale_dtype") or model_dtype
    scale_bytes = 4 if str(scale_dtype).endswith("float32") else 2
    code: Any = "e4m3" if is_float else f"uint{bits}"
    return Encoding(code, blocks[strategy], scale_bytes, has_zeros, strategy == "tensor_group")


def _modelopt(declared: Declaration) -> Choices:
    def encoding(options: Declaration) -> Encoding:
        side = _group(options, default=128)
        blocks = Encoding("e4m3", (side, side), 4)
        algorithms = {
            "nvfp4": NVFP4,
            "w4a16_nvfp4": NVFP4,
            "fp8": blocks._replace(block=PER_TENSOR),
            "fp8_per_channel_per_token": blocks._replace(block=PER_CHANNEL),
            "fp8_pb_wo": blocks,
            "fp8_block_scales": blocks,
            "mxfp8": MXFP8,
        }
        found = algorithms[_choice(options, "quant_algo", algorithms)]
        if found == NVFP4:
            _choice(options, "group_size", (16,), 16)
        _refuse(options, "pre_quant_scale", "has_zero_point")
        return found

    for name in _names(declared, "ignore", "exclude_modules"):
        yield re.compile(fnmatch.translate(name)) if "*" in name else name, None
    if str(declared.get("quant_algo")).lower() == "mixed_precision":
        if not (layers := _get(declared, "quantized_layers", dict, {})):
            raise ValueError("MIXED_PRECISION needs quantized_layers")
        yield from ((name, encoding(_get(layers, name, dict, {}))) for name in layers)
    elif declared.get("quant_algo") or not declared.get("kv_cache_quant_algo"):
        yield PROJECTIONS, encoding(declared)


READERS: dict[str, Callable[[Declaration], Choices]] = {
    "fp8": _fp8,
    "compressed-tensors": _compressed_tensors,
    "awq": _awq,
    "gptq": _gptq,
    "auto-round": _auto_round,
    "mxfp4": _mxfp4,
    "modelopt": _modelopt,
}
COMPRESSED_FORMATS = (
    *(f"{kind}-quantized" for kind in ("float", "int", "naive", "pack", "mxfp8")),
    *("nvfp4-pack-quantized", "mxfp4-pack-quantized", "mixed-precision"),
)


def _get(options: Declaration, key: str, kind: type, default: Any) -> Any:
    value = options.get(key)
    if value is not None and type(value) is not kind:
        wanted = {dict: "an object", list: "a list", str: "a string", bool: "true or false"}
        raise ValueError(f"{key} must be {wanted.get(kind, 'an integer')}, not {value!r:.60}")
    return default if value is None else value


def _choice(options: Declaration, key: str, supported: Iterable[Any], default: Any = None) -> Any:
    given, supported = default if options.get(key) is None else options[key], list(supported)
    value = given.lower() if isinstance(given, str) else given
    if value not in supported:
        problem = f"{key} is missing" if given is None else f"{key} {given!r:.60} is not supported"
        raise ValueError(f"{problem}; it can be {', '.join(map(str, supported))}")
    return supported[supported.index(value)]


def _refuse(options: Declaration, *keys: str) -> None:
    if key := next(filter(options.get, keys), None):
        raise ValueError(f"{key} is not supported")


def _group(options: Declaration, default: int) -> int:
    if (size := _get(options, "group_size", int, default)) <= 0 and size != -1:
        raise ValueError(f"group_size must be positive, or -1 for a whole row, not {size}")
    return WHOLE if size == -1 else size


def _block(options: Declaration, key: str) -> tuple[int, int] | None:
    if (given := options.get(key)) is None:
        return None
    # The first versions of compressed-tensors wrote "128x128".
    if not (sides := re.fullmatch(r"\[?([1-9]\d*)(?:, |x)([1-9]\d*)\]?", str(given))):
        raise ValueError(f"{key} must be two positive integers, not {given!r:.60}")
    return int(sides[1]), int(sides[2])


def _names(options: Declaration, *keys: str) -> Iterator[str]:
    for key in keys:
        for name in _get(options, key, list, []):
            yield _get({f"an entry of {key}": name}, f"an entry of {key}", str, "")


def _unquantized(options: Declaration, *keys: str) -> Choices:
    return ((_name_or_pattern(name), None) for name in _names(options, *keys))


def _name_or_pattern(name: str) -> Selector:
    """Some publishers write `layers.*.mlp` and some `.*mlp.*`. Both work as regular expressions."""
    if re.fullmatch(r"[\w.]*", name):
        return name.strip(".")
    return _compile(rf"(.*\.)?({name.removeprefix('re:').lstrip('*')})(\.|$)")


def _compile(pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except re.error as error:
        raise ValueError(f"{pattern!r:.80} is not a regular expression ({error})") from error
