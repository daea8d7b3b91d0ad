"""Each quantised format gives its oracle's decoded model, or is refused by name."""

import json
import os
import pickle
import shutil
import subprocess
import sys
from functools import cache
from itertools import pairwise

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from benchmarks.gpu_check.states import Tables
from tests.harness import ROOT
from tests.oracles import CHECKPOINTS, LIBRARIES
from tests.tiny import SHAPE, edit_config, edit_weights, save_tiny_model
from tests.worker.test_families import make_kernels
from tests.worker.test_model_folders import our_warnings
from tests.worker.test_split import Team, logits_of
from warmfleet.kernels.quantized import Quantized
from warmfleet.kernels.reference import ReferenceKernels
from warmfleet.worker.model.census import take_census
from warmfleet.worker.model.config import ModelConfig
from warmfleet.worker.model.config_reader import parse_config
from warmfleet.worker.model.quantize import RECIPES, quantize
from warmfleet.worker.model.transformer import Transformer
from warmfleet.worker.model.weights import load_weights

ATTENTION = "model.layers.0.self_attn."
QUERIES = f"{ATTENTION}q_proj"


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    if not LIBRARIES.exists():
        pytest.skip("needs scripts/install-oracles")
    folder = tmp_path_factory.mktemp("formats")
    env = os.environ | {"PYTHONPATH": str(LIBRARIES), "HF_HUB_OFFLINE": "1"}
    subprocess.run([sys.executable, "-m", "tests.oracles", folder], cwd=ROOT, env=env, check=True)
    return folder


@pytest.fixture
def copy_of(written, tmp_path):
    return lambda name: shutil.copytree(written / name, tmp_path / name)


@cache
def decoded_model(folder):
    is_wrapped = "text_config" in json.loads((folder / "config.json").read_text())
    auto = AutoModelForImageTextToText if is_wrapped else AutoModelForCausalLM
    return auto.from_pretrained(folder / "decoded", experts_implementation="eager")


def census_of(folder):
    return take_census(ModelConfig.load(folder), load_weights(folder, torch.float32, "cpu"))


def load(folder):
    return Transformer(ModelConfig.load(folder), census_of(folder), ReferenceKernels())


@torch.no_grad()
def check_logits(folder, kernels, steps=(19, 20)):
    """Each step computes the tokens up to its position."""
    weights = load_weights(folder, torch.float32, getattr(kernels, "device", "cpu"))
    model, tokens = Transformer(ModelConfig.load(folder), weights, kernels), torch.arange(30, 50)
    tables, spans = Tables(model.layout(16)), list(pairwise((0, *steps)))
    batches = [tables.batch([(0, start, stop, ())]) for start, stop in spans]
    kv, expected = model.new_kv(tables.num_blocks(), 16), decoded_model(folder)(tokens[None])
    for batch, (start, stop) in zip(batches, spans, strict=True):
        plan = kernels.plan(batch, model.heads, 16)
        logits = model.logits(model.forward(tokens[start:stop].to(model.device), kv, plan))
        torch.testing.assert_close(logits.cpu(), expected.logits[0, start:stop], atol=1e-4, rtol=0)


def edit_declaration(folder, **changes):
    declared = json.loads((folder / "config.json").read_text())["quantization_config"]
    edit_config(folder, quantization_config=declared | changes)


def rename_tensors(folder, old, new):
    def rename(tensors):
        names = [name for name in tensors if old in name]
        assert names
        tensors.update({name.replace(old, new): tensors.pop(name) for name in names})

    edit_weights(folder, rename)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # The interpreter's, of masked lanes
@pytest.mark.parametrize("back_end", ["reference", "cpu", "triton"])
@pytest.mark.parametrize("name", CHECKPOINTS)
def test_logits_equal_those_of_the_decoded_model(name, back_end, written, caplog):
    # The interpreter takes seconds for a prompt, so it gets two tokens.
    check_logits(written / name, make_kernels(back_end), (2,) if back_end == "triton" else (19, 20))
    assert our_warnings(caplog) == []


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_every_weight_is_the_oracles_and_stays_small(name, written):
    ours, theirs = census_of(written / name), census_of(written / name / "decoded")
    in_memory = on_disk = 0
    for key, shape in ours.shapes.items():
        if key in theirs.shapes:  # Unless the oracle fused the experts
            torch.testing.assert_close(
                ours.weights(key, shape), theirs.weights(key, shape), rtol=1e-6, atol=0
            )
        if num_bytes := ours.weights.quantized_bytes(key):
            matrices = list(ours.weights.matrices(key, shape, transposed=name == "mxfp4"))
            assert all(isinstance(matrix, Quantized) for matrix in matrices)
            # Headers do not say how much of a row's last word is padding.
            slack = 3 * shape[0] if shape[-1] % 8 else 0
            assert 0 <= num_bytes - sum(matrix.nbytes for matrix in matrices) <= slack
            stored = ours.weights.tensors[key]
            on_disk += sum(part.read().nbytes for part in (stored, *stored.parts.values()))
            in_memory += num_bytes
    # Every row has its own float32 for a shared scale, which weighs on rows this short.
    assert 0 < in_memory < (1.15 if "nvfp4" in name or "modelopt" in name else 1.1) * on_disk


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_the_config_alone_gives_the_size(name, written):
    config = pickle.loads(pickle.dumps(ModelConfig.load(written / name)))
    expected = census_of(written / name).num_bytes(torch.bfloat16)
    assert take_census(config, None).num_bytes(torch.bfloat16) == pytest.approx(expected, rel=0.02)


@pytest.mark.parametrize("name", ["awq", "gptq", "fp8-block", "nvfp4", "mxfp4", "mixed"])
def test_a_quantised_checkpoint_is_cut_over_ranks_through_its_groups_and_blocks(name, written):
    whole, split = (logits_of(written / name, Team(count)) for count in (1, 4))
    torch.testing.assert_close(split, whole, atol=1e-4, rtol=0)


def test_gptq_names_its_second_version_in_its_own_config(copy_of):
    folder = copy_of("gptq-v2")
    declared = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": False}
    edit_config(folder, quantization_config=declared | {"checkpoint_format": "gptq_v2"})
    check_logits(folder, ReferenceKernels())


def test_headers_decide_where_the_config_names_modules_in_another_way(copy_of):
    folder = copy_of("gptq")
    edit_declaration(folder, dynamic={"decoder.0.ffn": {"bits": 8, "group_size": -1}})
    check_logits(folder, ReferenceKernels())


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("fp8-mistral", "weight_scale_inv", "qscale_weight"),
        ("fp8-mistral", "weight_scale_inv", "weight_scale"),
        ("fp8-fused", "_proj_scale_inv", "_proj_weight_scale"),
        ("w4a16-gemma", ".experts.", ".moe.experts."),
    ],
)
def test_other_publishers_names_are_read(name, old, new, copy_of, caplog):
    rename_tensors(folder := copy_of(name), old, new)
    check_logits(folder, ReferenceKernels())
    assert our_warnings(caplog) == []


def poke(name, value):
    return lambda tensors: tensors[name].view(-1)[-1:].copy_(torch.tensor(value))


def replace(name, change):
    return lambda tensors: tensors.update({name: change(tensors[name]).contiguous()})


def drop(name):
    return lambda tensors: tensors.pop(name)


BLOCKS = "model.layers.0.mlp.experts.down_proj"


@pytest.mark.parametrize(
    ("name", "edit", "named"),
    [
        ("fp8-tensor", poke(f"{QUERIES}.weight", torch.nan), r"q_proj\.weight holds NaN"),
        ("fp8-tensor", poke(f"{QUERIES}.weight_scale", torch.inf), "weight_scale holds NaN"),
        ("nvfp4", poke(f"{QUERIES}.weight_scale", torch.nan), "weight_scale holds NaN"),
        ("nvfp4", poke(f"{QUERIES}.weight_global_scale", 0.0), "global_scale holds NaN"),
        ("mxfp4", poke(f"{BLOCKS}_scales", 255), "down_proj_scales holds NaN"),
        ("awq", poke(f"{QUERIES}.scales", torch.nan), r"q_proj\.scales holds NaN"),
        ("gptq", poke(f"{QUERIES}.g_idx", 0), r"g_idx reorders the inputs \(desc_act\)"),
        ("w4a8", poke(f"{QUERIES}.weight", 8), "do not fit in 4 bits"),
        ("auto-round", poke(f"{QUERIES}.qzeros", 0), "qzeros has zero points"),
        ("fp8-tensor", drop(f"{QUERIES}.weight_scale"), "F8_E4M3: quantised weights need scales"),
        ("nvfp4", drop(f"{QUERIES}.weight_global_scale"), "has no global scale"),
        ("w4a16-zeros", drop(f"{QUERIES}.weight_zero_point"), "has no zero points"),
        ("w4a16", replace(f"{QUERIES}.weight_scale", lambda it: it[:, :1]), r"implies \[64, 2\]"),
        (
            "fp8-tensor",
            replace(f"{QUERIES}.weight", lambda it: it.view(torch.float8_e5m2)),
            "is F8_E5M2; config.json implies F8_E4M3",
        ),
    ],
)
def test_damaged_weights_stop_the_load_by_name(name, edit, named, copy_of):
    edit_weights(folder := copy_of(name), edit)
    with pytest.raises(ValueError, match=named):
        load(folder)


def test_quantised_tensors_need_a_config_that_says_how(copy_of):
    edit_config(folder := copy_of("awq"), quantization_config=None)
    with pytest.raises(ValueError, match=r"qweight is quantised, but config\.json does not say"):
        load(folder)


def compressed(weights, **keys):
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    declared = {"quant_method": "compressed-tensors", "format": "pack-quantized"}
    return declared | {"config_groups": groups} | keys


def config_with(declared, **keys):
    return parse_config(SHAPE | {"model_type": "llama", "quantization_config": declared} | keys)


GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True}
INT4 = {"num_bits": 4, "group_size": 128}


@pytest.mark.parametrize(
    ("declared", "named"),
    [
        ({"quant_method": "bitsandbytes"}, "bitsandbytes"),
        ({"load_in_4bit": True}, "bitsandbytes"),
        ({"quant_method": "gguf"}, "gguf"),
        ({"bits": 4, "group_size": 64}, "MLX"),
        (GPTQ | {"desc_act": True}, "desc_act"),
        (GPTQ | {"bits": 3}, "bits 3"),
        (GPTQ | {"dynamic": {"+:.*mlp.*": {"bits": 2}}}, "bits 2"),
        (GPTQ | {"dynamic": {"-:(": {}}}, "not a regular expression"),
        (GPTQ | {"checkpoint_format": "marlin"}, "marlin"),
        (GPTQ | {"group_size": 8}, "group of 8"),
        (GPTQ | {"group_size": "128"}, "group_size must be an integer"),
        ({"quant_method": "awq", "bits": 4, "version": "GEMV"}, "GEMV"),
        ({"quant_method": "awq", "bits": 8}, "bits 8"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "e5m2"),
        ({"quant_method": "fp8", "expert_dtype": "fp4"}, "expert_dtype 'fp4'"),
        ({"quant_method": "fp8", "weight_block_size": [128]}, "weight_block_size"),
        ({"quant_method": "fp8", "ignored_layers": "lm_head"}, "ignored_layers must be a list"),
        (compressed(INT4 | {"actorder": "group"}), "actorder"),
        (compressed(INT4 | {"num_bits": 2}), "num_bits 2"),
        (compressed(INT4 | {"type": "codebook"}), "codebook"),
        (compressed(INT4, format="marlin-24"), "marlin-24"),
        (compressed(INT4, format="dense"), "dense"),
        (compressed(None, sparsity_config={"format": "sparse-24-bitmask"}), "sparsity"),
        (compressed(INT4, transform_config={"config_groups": {"u": {}}}), "transform_config"),
        ({"quant_algo": "W4A16_AWQ"}, "W4A16_AWQ"),
        ({"quant_method": "auto-round", "packing_format": "auto_round:mlx"}, "auto_round:mlx"),
    ],
)
def test_any_other_scheme_is_refused_from_the_config(declared, named):
    with pytest.raises(ValueError, match=f"quantised weights.*{named}"):
        config_with(declared)


def test_gpt_oss_is_refused_in_any_format_but_its_own():
    with pytest.raises(ValueError, match=r"\(gptq\) are not supported for gpt_oss"):
        config_with(GPTQ, model_type="gpt_oss")


def test_a_folder_of_gguf_is_refused_by_name(tmp_path):
    (tmp_path / "model-Q4_0.gguf").touch()
    with pytest.raises(ValueError, match="GGUF"):
        ModelConfig.load(tmp_path)


@pytest.mark.parametrize(
    "declared",
    [
        GPTQ | {"desc_act": True, "group_size": -1},
        GPTQ | {"desc_act": True, "static_groups": True},
        GPTQ | {"desc_act": True, "meta": {"static_groups": True}},
        compressed(INT4 | {"actorder": "weight"}, sparsity_config={"format": "dense"}),
    ],
)
def test_an_order_of_quantising_that_moves_no_input_is_accepted(declared):
    assert config_with(declared).scheme.quantized_bytes(f"{QUERIES}.weight", (8, 128)) == 8 * 66


def test_a_wrapper_may_leave_the_declaration_to_its_language_model():
    text = SHAPE | {"model_type": "mistral", "quantization_config": GPTQ}
    assert parse_config({"model_type": "mistral3", "text_config": text}).scheme.name == "gptq"


@pytest.mark.parametrize(
    "declared",
    [
        GPTQ | {"dynamic": {"lm_head": {}, "-:.*attn.*": {}}},
        GPTQ | {"modules_in_block_to_quantize": [["mlp.up_proj"], ["mlp.down_proj"]]},
        {"quant_method": "awq", "bits": 4, "modules_to_not_convert": ["self_attn"]},
        {"quant_method": "fp8", "ignored_layers": [f"language_model.{QUERIES}"]},
        {"quant_method": "fp8", "modules_to_not_convert": ["model.layers.*.self_attn"]},
        compressed(INT4, ignore=["lm_head", r"re:model\.language_model\..*q_proj$"]),
        {"quant_algo": "FP8", "ignore": ["model.layers.0.self_attn*"]},
    ],
)
def test_each_publishers_list_of_unquantised_modules_is_honoured(declared):
    modules = [QUERIES, "model.layers.0.mlp.gate", "model.embed_tokens", "lm_head"]
    scheme, quantized = config_with(declared).scheme, "model.layers.0.mlp.up_proj"
    found = [it for it in (*modules, quantized) if scheme.quantized_bytes(f"{it}.weight", (8, 8))]
    assert found == [quantized]


PER_HEAD = [[[0.125]], [[0.25]]]


@pytest.mark.parametrize(
    ("stored", "bits", "expected"),
    [
        ({}, 8, (1.0, 1.0)),
        ({"k_scale": [0.25], "v_scale": [0.5], "q_scale": [2.0]}, 8, (0.25, 0.5)),
        ({"k_proj.k_scale": 0.25, "v_proj.v_scale": 0.5}, 8, (0.25, 0.5)),
        ({"k_proj.output_scale": 0.25, "v_proj.output_scale": 0.5}, 8, (0.25, 0.5)),
        ({"kv_scale": 0.5}, 8, (0.5, 0.5)),
        ({"k_scale": PER_HEAD, "v_scale": [0.0]}, 8, (0.25, 1.0)),
        ({"k_scale": [0.25], "k_global_scale": [3.0]}, 4, (1.0, 1.0)),
    ],
)
def test_a_checkpoints_kv_scales_are_found_in_any_spelling(
    stored, bits, expected, tmp_path, caplog
):
    save_tiny_model(tmp_path, "mistral", wrapper={})
    scales = {f"language_model.{ATTENTION}{end}": torch.tensor(it) for end, it in stored.items()}
    edit_weights(tmp_path, lambda tensors: tensors.update(scales))
    declared = compressed(None, format="dense", kv_cache_scheme={"num_bits": bits, "type": "float"})
    edit_config(tmp_path, quantization_config=declared)
    assert ModelConfig.load(tmp_path).scheme is None
    assert census_of(tmp_path).weights.kv_scales(ATTENTION) == expected
    assert our_warnings(caplog) == []


@pytest.mark.parametrize(
    ("quantization", "error"), [("fp8", 0.027), ("int8", 0.007), ("int4", 0.083)]
)
def test_quantising_at_load_keeps_the_error_of_normal_weights_small(quantization, error):
    """With its largest weight always at -8, as in Q4_0, int4's error would be 0.086."""
    weight = torch.randn(300, 333, generator=torch.Generator().manual_seed(0)).bfloat16()
    weight[7] = 0
    quantized = quantize(weight, quantization)
    assert (quantized.decode() - weight).norm() / weight.float().norm() < error
    assert not quantized.decode()[7].any()
    assert quantized.nbytes == RECIPES[quantization].num_bytes(300, 333)


@pytest.mark.parametrize("reach", [7, 8])
def test_weights_that_were_trained_for_int4_lose_nothing(reach):
    weight = torch.randint(-7, 8, (5, 64), generator=torch.Generator().manual_seed(0)) / 64
    weight[:, ::32] = -reach / 64
    assert torch.equal(quantize(weight.bfloat16(), "int4").decode(), weight)
