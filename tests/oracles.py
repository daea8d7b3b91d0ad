"""Tiny checkpoints in every quantised format, each written and decoded by that format's library.

`python -m tests.oracles FOLDER` writes each of `CHECKPOINTS` to FOLDER/name, and the same model in
float32 to FOLDER/name/decoded. It is a process of its own, with `LIBRARIES` on its path, since
these libraries patch transformers.
"""

import json
import re
import shutil
import sys
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch import nn

from tests.stateful import FULL, GEMMA4_EXPERTS, GPT_OSS, QWEN_MOE, RECURRENT, SLIDING, layers
from tests.tiny import edit_config, save_character_tokenizer, save_tiny_model

LIBRARIES = Path(__file__).parents[1] / ".venv" / "oracles"
ROUTERS = r"re:.*\.(gate|router\.layer|router\.proj|shared_expert_gate)$"
PROJECTION = re.compile(r"layers\.\d.*(proj(_\w+)?\.weight|_proj|_linear\.weight|w\d\.weight)$")


def write_fp8(folder, plain, static=False, **options):
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Quantize, _dequantize_fp8_weight

    config = FineGrainedFP8Config("static" if static else "dynamic", **options)
    quantizer, block = (
        Fp8Quantize(SimpleNamespace(quantization_config=config)),
        config.weight_block_size,
    )
    stored, decoded = dict(plain), dict(plain)
    for name in filter(PROJECTION.search, plain):
        if any(f"{module}." in name for module in config.modules_to_not_convert or ()):
            continue
        # transformers reads ragged blocks, which publishers write, but writes only whole ones.
        rows, columns = plain[name].shape[-2:]
        padding = (0, -columns % block[1], 0, -rows % block[0]) if block else (0, 0)
        written = quantizer.convert({name: F.pad(plain[name], padding)})
        codes, scales = written[name][..., :rows, :columns], written[f"{name}_scale_inv"]
        if static:  # As Mistral publishes it
            scales = scales.bfloat16().reshape(())
            stored[name.replace(".weight", ".activation_scale")] = torch.tensor(0.5).bfloat16()
        stored |= {name: codes, f"{name}_scale_inv": scales}
        decoded[name] = _dequantize_fp8_weight(codes, scales, block, torch.float32)
    edit_config(folder, quantization_config=config.to_dict())
    return stored, decoded


def write_compressed(
    folder, plain, groups, ignore=(ROUTERS, "lm_head"), dtype="bfloat16", fuse=False, format=None
):
    """`groups` gives each target a preset's name, or the arguments of its weights."""
    from compressed_tensors import quantization
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.entrypoints.convert import MoEExpertPacker

    model, modules = _as_modules(plain, getattr(torch, dtype))
    schemes = {
        f"group_{index}": quantization.preset_name_to_scheme(given, [target])
        if isinstance(given, str)
        else quantization.QuantizationScheme(targets=[target], weights=given)
        for index, (target, given) in enumerate(groups.items())
    }
    config = quantization.QuantizationConfig(config_groups=schemes, ignore=list(ignore))
    quantization.apply_quantization_config(model, config, show_progress=False)
    modules = {name: it for name, it in modules.items() if hasattr(it, "quantization_scheme")}
    for module in modules.values():
        _observe(module)
    compressor = ModelCompressor.from_pretrained_model(model, format)
    compressor.compress_model(model)
    compressor.update_config(folder)
    edit_config(folder, dtype=dtype)

    stored, decoded = dict(plain), dict(plain)
    for name, module in modules.items():
        state, shape = module.state_dict(), stored.pop(name).shape
        decoded[name] = _decompress(state, module.quantization_scheme).view(shape)
        for key, tensor in state.items():
            if key.startswith("weight"):
                is_stack = len(shape) == 3 and tensor.ndim == 2
                tensor = tensor.unflatten(0, (shape[0], -1)) if is_stack else tensor
                stored[name + key.removeprefix("weight")] = tensor
            else:
                stored[f"{name.removesuffix('.weight')}.{key}"] = tensor
    if fuse:
        save_file(stored, folder / "model.safetensors")
        stored = MoEExpertPacker.from_pretrained(folder).process(stored)
    return stored, decoded


def _as_modules(plain, dtype):
    """A module for each matrix, as llm-compressor makes of a model. A stack is one tall matrix."""
    model, modules = nn.Module(), {}
    for name, tensor in plain.items():
        if tensor.ndim == 2 or PROJECTION.search(name):
            *parents, last = name.removesuffix(".weight").split(".")
            parent = model
            for word in parents:
                parent = parent._modules.setdefault(word, nn.Module())
            modules[name] = nn.Embedding(1, 1) if "embed" in name else nn.Linear(1, 1, bias=False)
            modules[name].weight = nn.Parameter(tensor.flatten(0, -2).to(dtype), False)
            parent.add_module(last, modules[name])
    return model, modules


def _observe(module):
    """The library leaves it to its caller to find each block's least and greatest weight."""
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    arguments, weight = module.quantization_scheme.weights, module.weight
    height, width = arguments.block_structure or (1, arguments.group_size or weight.shape[1])
    if arguments.strategy == "tensor":
        height = len(weight)
    pool = partial(F.max_pool2d, kernel_size=(height, width), ceil_mode=True)
    low, high = -pool(-weight[None])[0], pool(weight[None])[0]
    found = {}
    if arguments.strategy == "tensor_group":
        found["weight_global_scale"] = generate_gparam(low.min(), high.max())
    found["weight_scale"], found["weight_zero_point"] = calculate_qparams(
        low, high, arguments, found.get("weight_global_scale")
    )
    for name, tensor in module.named_parameters():
        if name in found:
            tensor.data.copy_(found[name].reshape(tensor.shape))
        elif name != "weight":
            tensor.data.fill_(1)


def _decompress(state, scheme):
    """As the library does, but with no rounding to 16 bits."""
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.compressors.mx_utils import decompress_mx_scale
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
    from compressed_tensors.quantization import dequantize

    scale, arguments = state["weight_scale"], scheme.weights
    scale = (decompress_mx_scale(scale) if scale.dtype == torch.uint8 else scale).float()
    if arguments.type == "int":
        compressor = BaseCompressor.get_value_from_registry(scheme.format)
        return compressor.decompress(state | {"weight_scale": scale}, scheme)["weight"]
    if (packed := state.get("weight_packed")) is None:
        return dequantize(state["weight"], scale, args=arguments)
    values = unpack_fp4_from_uint8(packed, len(packed), 2 * packed.shape[1], torch.float32)
    return dequantize(values, scale, args=arguments, global_scale=state.get("weight_global_scale"))


def write_modelopt(folder, plain, groups, declared, own_file):
    """ModelOpt needs a GPU. Its converter in compressed-tensors says what its tensors mean."""
    from compressed_tensors.entrypoints.convert import ModelOptConverter

    compressed, _ = write_compressed(folder, plain, groups, dtype="float32")
    stored = {}
    for name, tensor in compressed.items():
        if name.endswith("global_scale"):
            name = name.replace("weight_global_scale", "weight_scale_2").replace("global_", "")
            tensor = 1 / tensor
        stored[name.removesuffix("_packed")] = tensor.squeeze() if tensor.numel() == 1 else tensor
    edit_config(folder, quantization_config=None if own_file else declared)
    if own_file:
        content = {"producer": {"name": "modelopt"}, "quantization": declared}
        (folder / "hf_quant_config.json").write_text(json.dumps(content))

    converter, decoded = ModelOptConverter.from_pretrained(folder), dict(plain)
    converted = converter.validate(dict(stored))
    schemes = converter.update_config(None).config_groups.values()
    for module, state in _by_module(converted, "weight_scale").items():
        bits = 4 if "weight_packed" in state else 8
        [scheme] = [scheme for scheme in schemes if scheme.weights.num_bits == bits]
        decoded[f"{module}.weight"] = _decompress(state, scheme)
    return stored, decoded


def write_mxfp4(folder, plain):
    """gpt-oss as it is published. transformers decodes it, and would need a GPU to write it."""
    from transformers import Mxfp4Config
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    experts = {name: it.mT for name, it in plain.items() if name.endswith("_proj")}
    compressed, _ = write_compressed(folder, experts, {"Linear": "MXFP4A16"})
    stored, decoded = {name: it for name, it in plain.items() if name not in experts}, dict(plain)
    for name in experts:
        blocks = compressed[f"{name}_packed"].unflatten(2, (-1, 16))
        stored |= {f"{name}_blocks": blocks, f"{name}_scales": compressed[f"{name}_scale"]}
        decoded[name] = convert_moe_packed_tensors(blocks, stored[f"{name}_scales"]).float()
    kept = [
        "model.layers.*.self_attn",
        "model.layers.*.mlp.router",
        "model.embed_tokens",
        "lm_head",
    ]
    edit_config(folder, quantization_config=Mxfp4Config(kept).to_dict())
    return stored, decoded


def write_auto_round(folder, plain, format, group_size=32, **options):
    from auto_round import AutoRound
    from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

    model, decoded = AutoModelForCausalLM.from_pretrained(folder / "decoded"), dict(plain)
    with TemporaryDirectory() as scratch:
        characters = save_character_tokenizer(Path(scratch), "ab")
        tokenizer = PreTrainedTokenizerFast(tokenizer_object=characters)
        options |= {"group_size": group_size, "iters": 0, "disable_opt_rtn": True}
        AutoRound(model, tokenizer, device_map="cpu", **options).quantize_and_save(scratch, format)
        [path] = Path(scratch).rglob("model*.safetensors")
        stored = {name: tensor.clone() for name, tensor in load_file(path).items()}
        declared = json.loads(path.with_name("config.json").read_text())["quantization_config"]
    edit_config(folder, quantization_config=declared)
    for module, state in _by_module(stored, "qweight").items():
        shape = plain[f"{module}.weight"].shape
        kind = declared.get("packing_format", declared["quant_method"]).split(":")[-1]
        decoded[f"{module}.weight"] = _decode_auto_round(state, kind, *shape).T
    return stored, decoded


def _decode_auto_round(state, kind, outputs, inputs):
    from auto_round.export.export_to_awq.utils import dequantize_gemm
    from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp

    codes, zeros, scales = state["qweight"], state["qzeros"], state["scales"].float()
    bits, group = 32 * zeros.shape[1] // outputs, inputs // len(scales)
    if kind.endswith("awq"):
        return dequantize_gemm(codes, zeros, scales, bits, group)
    library = qlinear_torch_zp if kind.endswith("gptq") else qlinear_torch
    layer = library.QuantLinear(bits, group, inputs, outputs, bias=False)
    layer.qweight, layer.qzeros, layer.scales = codes, zeros, scales
    return layer(torch.eye(inputs))


def _by_module(tensors, having):
    modules = {}
    for name, tensor in tensors.items():
        module, _, key = name.rpartition(".")
        modules.setdefault(module, {})[key] = tensor
    return {module: state for module, state in modules.items() if having in state}


LLAMA = "llama", {"num_hidden_layers": 1}
ODD = "qwen2", LLAMA[1] | {"hidden_size": 66, "intermediate_size": 37, "head_dim": 22}
EXPERTS = LLAMA[1] | {"num_local_experts": 3, "num_experts_per_tok": 2}
QWEN3_MOE = "qwen3_moe", EXPERTS | {"moe_intermediate_size": 32}
DENSE_THEN_EXPERTS = "qwen3_moe", QWEN3_MOE[1] | {"num_hidden_layers": 2, "mlp_only_layers": [0]}
# Blocks of 32 leave the gate a short one, and yet fusing does not change their number.
RAGGED_EXPERTS = EXPERTS | {"moe_intermediate_size": 56}
# In blocks of 128, its 192 inputs have two scales, as they would in blocks of 96.
HYBRID = QWEN_MOE | layers(RECURRENT, FULL) | {"hidden_size": 192, "wrapper": {}}
GATES = [f"model.language_model.layers.0.linear_attn.in_proj_{letter}" for letter in "ab"]
INT4 = {"num_bits": 4, "group_size": 32}
SOME_LAYERS = {"model.layers.0.mlp.down_proj": {"bits": 8, "group_size": -1}}
NO_KEYS = {"model.layers.0.self_attn.k_proj": {"bits": 16}}
MODELOPT_LAYERS = {
    **{f"model.layers.0.self_attn.{it}_proj": {"quant_algo": "FP8"} for it in "qkvo"},
    "model.layers.0.mlp.experts": {"quant_algo": "NVFP4", "group_size": 16},
}

# Each has a model, as the arguments of `save_tiny_model`, and its writer.
CHECKPOINTS = {
    "fp8": (("qwen3_5_moe_text", HYBRID), partial(write_fp8, modules_to_not_convert=GATES)),
    "fp8-fused": (
        ("qwen3_moe", RAGGED_EXPERTS | {"fused": True}),
        partial(write_fp8, weight_block_size=(32, 32), scale_fmt="ue8m0"),
    ),
    "fp8-mistral": (
        ("ministral3", LLAMA[1] | {"wrapper": {}}),
        partial(
            write_fp8, static=True, weight_block_size=None, modules_to_not_convert=["vision_tower"]
        ),
    ),
    "fp8-tensor": (QWEN3_MOE, partial(write_compressed, groups={"Linear": "FP8"}, fuse=True)),
    "fp8-channel": (
        ("granitemoe", EXPERTS),
        partial(write_compressed, groups={"Linear": "FP8_DYNAMIC"}),
    ),
    "fp8-block": (
        ("qwen3_moe", RAGGED_EXPERTS),
        partial(
            write_compressed,
            groups={"Linear": {"type": "float", "strategy": "block", "block_structure": [32, 32]}},
            fuse=True,
        ),
    ),
    "mxfp8": (LLAMA, partial(write_compressed, groups={"Linear": "MXFP8"})),
    "w8a8": (ODD, partial(write_compressed, groups={"Linear": "W8A8"})),
    "w4a8": (LLAMA, partial(write_compressed, groups={"Linear": INT4}, format="int-quantized")),
    "w8a16-zeros": (
        ODD,
        partial(write_compressed, groups={"Linear": {"strategy": "channel", "symmetric": False}}),
    ),
    "w4a16-channel-zeros": (
        ODD,
        partial(
            write_compressed,
            groups={"Linear": {"num_bits": 4, "strategy": "channel", "symmetric": False}},
            dtype="float32",
        ),
    ),
    "w4a16": (
        ("mixtral", EXPERTS),
        partial(write_compressed, groups={"Linear": INT4}, dtype="float16"),
    ),
    "w4a16-zeros": (
        QWEN3_MOE,
        partial(write_compressed, groups={"Linear": INT4 | {"symmetric": False}}, fuse=True),
    ),
    "w4a16-gemma": (
        ("gemma4_text", GEMMA4_EXPERTS | layers(FULL) | {"moe_intermediate_size": 32}),
        partial(write_compressed, groups={"re:.*experts.*": INT4}),
    ),
    "nvfp4": (QWEN3_MOE, partial(write_compressed, groups={"Linear": "NVFP4"}, fuse=True)),
    "mixed": (
        DENSE_THEN_EXPERTS,
        partial(
            write_compressed,
            groups={
                "Linear": INT4,  # With the router and the unembedding
                "Embedding": {"strategy": "channel"},
                "re:.*self_attn.*": "FP8_DYNAMIC",
                "re:.*experts.*": "MXFP4A16",
                "model.layers.0.self_attn.v_proj": INT4 | {"group_size": 16, "symmetric": False},
            },
            ignore=["model.layers.1.self_attn.k_proj"],
        ),
    ),
    "modelopt": (
        QWEN3_MOE,
        partial(
            write_modelopt,
            groups={"Linear": "NVFP4"},
            declared={
                "quant_algo": "NVFP4",
                "exclude_modules": ["lm_head", "*embed*", "model.layers.0.mlp.gate"],
            },
            own_file=True,
        ),
    ),
    "modelopt-mixed": (
        QWEN3_MOE,
        partial(
            write_modelopt,
            groups={"re:.*self_attn.*": "FP8", "re:.*experts.*": "NVFP4"},
            declared={"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION"}
            | {"quantized_layers": MODELOPT_LAYERS},
            own_file=False,
        ),
    ),
    "mxfp4": (("gpt_oss", GPT_OSS | layers(SLIDING)), write_mxfp4),
    "awq": (
        QWEN3_MOE,
        partial(write_auto_round, format="auto_awq", sym=False, layer_config=NO_KEYS),
    ),
    "gptq": (
        DENSE_THEN_EXPERTS,
        partial(
            write_auto_round, format="auto_gptq", sym=False, layer_config=SOME_LAYERS | NO_KEYS
        ),
    ),
    "gptq-v2": (LLAMA, partial(write_auto_round, format="auto_round:gptqmodel", sym=False)),
    "auto-round": (LLAMA, partial(write_auto_round, format="auto_round", layer_config=SOME_LAYERS)),
}


def write(name, folder):
    (architecture, config), writer = CHECKPOINTS[name]
    save_tiny_model(folder / "decoded", architecture, **config)
    shutil.copy(folder / "decoded/config.json", folder)
    plain = {key: it.clone() for key, it in load_file(folder / "decoded/model.safetensors").items()}
    for place, tensors in zip((folder, folder / "decoded"), writer(folder, plain), strict=True):
        (place / "model.safetensors").unlink(missing_ok=True)
        tensors = {key: tensor.contiguous() for key, tensor in tensors.items()}
        save_file(tensors, place / "model.safetensors", {"format": "pt"})


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    for name in sys.argv[2:] or CHECKPOINTS:
        write(name, Path(sys.argv[1]) / name)
