"""What each `quant_method` says of which modules it quantises, and how."""

import fnmatch
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from warmfleet.worker.model.formats.keys import (
    Declaration,
    Selector,
    block_size,
    group_size,
    listed_names,
    name_or_pattern,
    one_of,
    refuse,
    regex,
    typed,
)
from warmfleet.worker.model.formats.scheme import WHOLE, Encoding

Choices = Iterator[tuple[Selector, Encoding | None]]  # The first that selects a module decides.

PER_TENSOR, PER_CHANNEL = (WHOLE, WHOLE), (1, WHOLE)
NVFP4 = Encoding("e2m1", (1, 16), scale_bytes=1, has_global_scale=True)
MXFP4, MXFP8 = Encoding("e2m1", (1, 32), scale_bytes=2), Encoding("e4m3", (1, 32), scale_bytes=2)

# What every format quantises unless it is told otherwise: a layer's matrices, less its routers
PROJECTIONS = re.compile(r"(?!.*\.(gate|router|router\.proj|shared_expert_gate)$).*\blayers\.\d")
NO_MODULE = re.compile("(?!)")
COMPRESSED_FORMATS = (
    *(f"{kind}-quantized" for kind in ("float", "int", "naive", "pack", "mxfp8")),
    *("nvfp4-pack-quantized", "mxfp4-pack-quantized", "mixed-precision"),
)


def _fp8(declared: Declaration) -> Choices:
    for key, usual in (("fmt", "e4m3"), ("expert_dtype", "fp8"), ("store_dtype", "fp8")):
        one_of(declared, key, (usual, "float8_e4m3fn"), usual)
    scale_bytes = 2 if declared.get("scale_fmt") == "ue8m0" else 4
    encoding = Encoding(
        "e4m3", block_size(declared, "weight_block_size") or PER_TENSOR, scale_bytes
    )
    yield from _unquantized(declared, "modules_to_not_convert", "ignored_layers")
    for selector in (
        PROJECTIONS,
        *map(name_or_pattern, listed_names(declared, "modules_to_convert")),
    ):
        yield selector, encoding
    if "weight_block_size" not in declared:  # To transformers, though not to vLLM, that means 128.
        yield NO_MODULE, encoding._replace(block=(128, 128))


def _mxfp4(declared: Declaration) -> Choices:
    yield from _unquantized(declared, "modules_to_not_convert")
    yield re.compile(r".*\.experts\.(gate_up|down)_proj$"), MXFP4._replace(packing="mxfp4")


def _awq(declared: Declaration) -> Choices:
    for key in ("version", "format", "checkpoint_format"):
        one_of(declared, key, ("gemm",), "gemm")
    if declared.get("backend") == "llm-awq":
        raise ValueError("the backend llm-awq is not supported")
    encoding = _integers({**declared, "sym": not typed(declared, "zero_point", bool, True)}, "awq")
    yield from _unquantized(declared, "modules_to_not_convert")
    yield from _with_head(declared, [PROJECTIONS], encoding)


def _gptq(declared: Declaration) -> Choices:
    formats = "gptq", "gptq_v2"
    packing = one_of(declared, "format", formats, "gptq")
    packing = one_of(declared, "checkpoint_format", formats, packing)
    one_of(declared, "pack_dtype", ("int32", "torch.int32"), "int32")
    refuse(declared, "is_marlin_format", "adapter", "rotation")
    encoding = _integers(declared, packing)
    yield from _unquantized(declared, "modules_to_not_convert")
    for pattern, changes in typed(declared, "dynamic", dict, {}).items():
        if pattern.startswith("-:"):
            yield regex(pattern[2:]), None
        elif changes and isinstance(changes, dict):
            yield regex(pattern.removeprefix("+:")), _integers({**declared, **changes}, packing)
    key = "modules_in_block_to_quantize"
    lists = (it if isinstance(it, list) else [it] for it in typed(declared, key, list, []))
    listed = [name for names in lists for name in listed_names({key: names}, key)]
    yield from _with_head(declared, listed or [PROJECTIONS], encoding)


def _auto_round(declared: Declaration) -> Choices:
    """AutoRound's own config, over the tensors of AWQ or GPTQ."""
    packings = {
        "auto_round:auto_gptq": "gptq",
        "auto_round:auto_awq": "awq",
        "auto_round:gptqmodel": "gptq_v2",
        "auto_round": "gptq_v2",
    }
    packing = packings[one_of(declared, "packing_format", packings)]
    refuse(declared, *(key for key in declared if re.search("rotation|hadamard|spinquant", key)))

    def encoding(changes: Declaration) -> Encoding | None:
        options = {**declared, **changes}
        if options.get("bits") in (16, 32):
            return None
        one_of(options, "data_type", ("int",), "int")
        return _integers(options, packing)

    for name in (extra := typed(declared, "extra_config", dict, {})):
        yield name_or_pattern(name), encoding(typed(extra, name, dict, {}))
    yield PROJECTIONS, encoding({})


def _integers(options: Declaration, packing: Any) -> Encoding:
    """AWQ's or GPTQ's encoding."""
    bits = one_of(options, "bits", (4,) if packing == "awq" else (4, 8))
    group = group_size(options, default=128)
    # With one group, or with groups that were fixed beforehand, the inputs keep their order.
    is_static = any(it.get("static_groups") for it in (options, typed(options, "meta", dict, {})))
    if typed(options, "desc_act", bool, False) and group and not is_static:
        raise ValueError("desc_act, which reorders a matrix's inputs, is not supported")
    has_zeros = not typed(options, "sym", bool, False)
    return Encoding("uint4" if bits == 4 else "uint8", (1, group), 2, has_zeros, packing=packing)


def _with_head(declared: Declaration, selectors: Iterable[Selector], encoding: Encoding) -> Choices:
    yield from ((selector, encoding) for selector in selectors)
    if declared.get("lm_head"):
        yield "lm_head", encoding


def _compressed_tensors(declared: Declaration) -> Choices:
    refuse(declared, "transform_config", "moe_sparsity_config")
    if (sparsity := typed(declared, "sparsity_config", dict, {}).get("format", "dense")) != "dense":
        raise ValueError(f"sparsity ({sparsity}) is not supported")
    classes: dict[str, list[Selector]] = {
        "Linear": [PROJECTIONS, "lm_head"],
        "Embedding": ["embed_tokens"],
    }

    def selectors(target: str) -> list[Selector]:
        return classes.get(target) or [regex(target[3:]) if target[:3] == "re:" else target]

    targets: dict[str, Encoding | None] = {}
    for name in (groups := typed(declared, "config_groups", dict, {})):
        group = typed(groups, name, dict, {})
        if weights := typed(group, "weights", dict, {}):
            one_of(group, "format", COMPRESSED_FORMATS, declared.get("format"))
            encoding = _compressed_encoding(weights, declared["model_dtype"])
            targets |= dict.fromkeys(listed_names(group, "targets"), encoding)
    for target in listed_names(declared, "ignore"):
        yield from ((selector, None) for selector in selectors(target))
    # As in that library, a name wins over a pattern, and a pattern over a class.
    for target in sorted(targets, key=lambda it: (it in classes, it.startswith("re:"), it)):
        yield from ((selector, targets[target]) for selector in selectors(target))


def _compressed_encoding(weights: Declaration, model_dtype: str | None) -> Encoding:
    is_float = one_of(weights, "type", ("int", "float"), "int") == "float"
    bits, group = one_of(weights, "num_bits", (4, 8), 8), group_size(weights, default=-1)
    if weights.get("actorder") not in (None, False, "weight", "static"):
        raise ValueError("actorder, where it reorders a matrix's inputs, is not supported")
    blocks = {
        "tensor": PER_TENSOR,
        "channel": PER_CHANNEL,
        "group": (1, group),
        "tensor_group": (1, group),
        "block": block_size(weights, "block_structure") or (128, 128),
    }
    implied = "tensor" if weights.get("group_size") is None else "group"
    strategy = one_of(weights, "strategy", blocks, implied)
    has_zeros = not typed(weights, "symmetric", bool, True)
    if is_float and has_zeros:
        raise ValueError("floats with a zero point are not supported")
    if is_float and bits == 4:
        return NVFP4 if one_of(weights, "group_size", (16, 32)) == 16 else MXFP4
    scale_dtype = weights.get("scale_dtype") or model_dtype
    scale_bytes = 4 if str(scale_dtype).endswith("float32") else 2
    code: Any = "e4m3" if is_float else f"uint{bits}"
    return Encoding(code, blocks[strategy], scale_bytes, has_zeros, strategy == "tensor_group")


def _modelopt(declared: Declaration) -> Choices:
    def encoding(options: Declaration) -> Encoding:
        side = group_size(options, default=128)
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
        found = algorithms[one_of(options, "quant_algo", algorithms)]
        if found == NVFP4:
            one_of(options, "group_size", (16,), 16)
        refuse(options, "pre_quant_scale", "has_zero_point")
        return found

    for name in listed_names(declared, "ignore", "exclude_modules"):
        yield re.compile(fnmatch.translate(name)) if "*" in name else name, None
    if str(declared.get("quant_algo")).lower() == "mixed_precision":
        if not (layers := typed(declared, "quantized_layers", dict, {})):
            raise ValueError("MIXED_PRECISION needs quantized_layers")
        yield from ((name, encoding(typed(layers, name, dict, {}))) for name in layers)
    elif declared.get("quant_algo") or not declared.get("kv_cache_quant_algo"):
        yield PROJECTIONS, encoding(declared)


def _unquantized(options: Declaration, *keys: str) -> Choices:
    return ((name_or_pattern(name), None) for name in listed_names(options, *keys))


READERS: dict[str, Callable[[Declaration], Choices]] = {
    "fp8": _fp8,
    "compressed-tensors": _compressed_tensors,
    "awq": _awq,
    "gptq": _gptq,
    "auto-round": _auto_round,
    "mxfp4": _mxfp4,
    "modelopt": _modelopt,
}
