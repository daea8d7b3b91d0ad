import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.tiny import edit_config, save_tiny_model
from warmfleet.kernels.cpu.backend import CpuKernels
from warmfleet.kernels.interface import Batch
from warmfleet.kernels.reference import ReferenceKernels
from warmfleet.worker.model.config import ModelConfig
from warmfleet.worker.model.transformer import Transformer
from warmfleet.worker.model.weights import load_weights

LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 5e5,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e4,
    "factor": 4.0,
    "original_max_position_embeddings": 256,
}
MODELS = {
    "llama": ("llama", {}),
    "llama-tied-sharded": ("llama", {"tie_word_embeddings": True, "max_shard_size": "100KB"}),
    "llama-biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "llama3-scaling": ("llama", {"rope_parameters": LLAMA3}),
    "mistral": ("mistral", {"head_dim": 24, "num_key_value_heads": 1}),
    "qwen2": ("qwen2", {"hidden_size": 72, "intermediate_size": 50, "vocab_size": 301}),
    "qwen2-yarn": ("qwen2", {"rope_parameters": YARN}),
    "qwen3": ("qwen3", {"head_dim": 32, "attention_bias": True}),
    "qwen3-yarn": ("qwen3", {"rope_parameters": YARN | {"truncate": False, "beta_fast": 8.0}}),
    "yarn-mscale-unset": ("llama", {"rope_parameters": YARN | {"mscale_all_dim": 0}}),
    "yarn-mscale": ("llama", {"rope_parameters": YARN | {"mscale": 2.0, "mscale_all_dim": 0.5}}),
}


@pytest.fixture(params=["reference", "cpu"])
def kernels(request):
    return CpuKernels(2) if request.param == "cpu" else ReferenceKernels()


def load(folder, kernels):
    weights = load_weights(folder, torch.float32, "cpu")
    return Transformer(ModelConfig.load(folder), weights, kernels)


def run(model, kv, tokens, start, stop, rows=None):
    batch = Batch(np.int32([[start, stop]]), np.int32([[5, 0, 3, 1, 6]]))
    plan = model.kernels.plan(batch, model.heads, 16)
    return model.logits(model.forward(tokens[start:stop], kv, plan, rows))


@pytest.mark.parametrize("name", MODELS)
def test_logits_equal_those_of_transformers(name, kernels, tmp_path):
    architecture, config = MODELS[name]
    expected = save_tiny_model(tmp_path, architecture, **config)
    model = load(tmp_path, kernels)
    tokens = torch.randint(256, (70,), generator=torch.Generator().manual_seed(1))
    kv = model.new_kv(7, 16).fill_(torch.nan)
    logits = torch.cat([run(model, kv, tokens, *span) for span in [(0, 37), (37, 69), (69, 70)]])
    with torch.no_grad():
        torch.testing.assert_close(logits, expected(tokens[None]).logits[0], atol=1e-4, rtol=0)


@pytest.mark.parametrize("rows", [[], [39], [7, 0, 7]])
def test_chosen_rows_equal_the_same_rows_of_a_whole_pass(rows, kernels, tmp_path):
    save_tiny_model(tmp_path)
    model = load(tmp_path, kernels)
    tokens, rows = torch.arange(40), torch.tensor(rows, dtype=torch.int64)
    whole_kv, kv = model.new_kv(7, 16).zero_(), model.new_kv(7, 16).zero_()
    whole = run(model, whole_kv, tokens, 0, 40)
    torch.testing.assert_close(run(model, kv, tokens, 0, 40, rows), whole[rows])
    torch.testing.assert_close(kv, whole_kv)


@pytest.mark.parametrize(
    ("architecture", "changes", "named"),
    [
        ("llama", {"model_type": "gemma", "architectures": ["GemmaForCausalLM"]}, "Gemma"),
        ("llama", {"architectures": ["LlamaForSequenceClassification"]}, "Classification"),
        ("llama", {"quantization_config": {"quant_method": "awq"}}, "quantised.*awq"),
        ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2}}, "dynamic"),
        ("llama", {"rope_scaling": {"type": "yarn", "factor": "4"}}, "factor"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"hidden_act": "gelu"}, "gelu"),
        ("llama", {"hidden_size": "64"}, "hidden_size"),
        ("llama", {"num_key_value_heads": 3}, "num_key_value_heads"),
        ("llama", {"intermediate_size": 128}, "gate_proj.weight has the shape"),
        ("llama", {"num_hidden_layers": 3}, "lack model.layers.2"),
        ("llama", {"quantization_config": {"quant_method": "mxfp4"}}, "quantised.*mxfp4"),
        ("mistral", {"sliding_window": 1}, "sliding_window"),
        ("qwen2", {"layer_types": ["chunked_attention"] * 2}, "chunked_attention"),
        (
            "llama",
            {"model_type": "gemma3_text", "architectures": None, "sliding_window": 8}
            | {"use_bidirectional_attention": True, "rope_parameters": None},
            "bidirectional",
        ),
        ("qwen3_5_text", {"linear_num_value_heads": 17}, "linear_num_value_heads"),
    ],
)
def test_what_we_do_not_compute_is_refused_by_name(architecture, changes, named, tmp_path):
    save_tiny_model(tmp_path, architecture)
    edit_config(tmp_path, **changes)
    with pytest.raises(ValueError, match=named):
        load(tmp_path, ReferenceKernels())


@pytest.mark.parametrize(("architecture", "window"), [("mistral", 1024), ("qwen2", 512)])
def test_window_that_has_no_effect_is_accepted(architecture, window, tmp_path):
    save_tiny_model(tmp_path, architecture)
    edit_config(tmp_path, sliding_window=window)
    assert ModelConfig.load(tmp_path).limited_to(None).window is None


def test_mistral_with_a_list_of_layers_has_the_window_only_where_that_says(tmp_path):
    save_tiny_model(tmp_path, "mistral")
    edit_config(tmp_path, sliding_window=8, layer_types=["full_attention", "sliding_attention"])
    assert [ModelConfig.load(tmp_path).for_layer(index).window for index in range(2)] == [None, 8]


def test_yarn_added_in_an_editor_stretches_the_context(tmp_path):
    save_tiny_model(tmp_path, "qwen2")
    edit_config(tmp_path, rope_scaling={"type": "yarn", "factor": 4.0})
    path = tmp_path / "config.json"
    path.write_text(path.read_text() + "\r\n\r\n", encoding="utf-8-sig")
    config = ModelConfig.load(tmp_path)
    assert (config.rotary.rope_type, config.max_model_len) == ("yarn", 4096)


def test_unusable_weight_files_are_refused_by_name(tmp_path):
    save_tiny_model(tmp_path)
    path = tmp_path / "model.safetensors"
    save_file({name: tensor.to(torch.int8) for name, tensor in load_file(path).items()}, path)
    with pytest.raises(ValueError, match="I8: quantised"):
        load(tmp_path, ReferenceKernels())
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(ValueError, match="not a whole safetensors file"):
        load(tmp_path, ReferenceKernels())
    path.unlink()
    with pytest.raises(ValueError, match=r"has no model\.safetensors"):
        load(tmp_path, ReferenceKernels())
