"""Folders as people really save them give transformers' answer, or name what is wrong."""

import json
import logging
import subprocess
import sys

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.harness import ROOT
from tests.tiny import edit_config, edit_weights, save_tiny_model
from tests.worker.real import GREEDY, Subject, request, run
from warmfleet.kernels.cpu.backend import CpuKernels
from warmfleet.worker.build import build_engine
from warmfleet.worker.config import EngineConfig, SchedulerConfig
from warmfleet.worker.model import files, loader, weights
from warmfleet.worker.model.census import take_census
from warmfleet.worker.model.config import ModelConfig
from warmfleet.worker.model.transformer import Transformer
from warmfleet.worker.model.weights import load_weights

PROMPT = list(range(30, 70))
EMBEDDING, UNEMBEDDING = "model.embed_tokens.weight", "lm_head.weight"
QWEN3_MOE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}


def start(folder, dtype="float32", **limits):
    scheduler = SchedulerConfig(**limits)
    return build_engine(EngineConfig(folder, dtype=dtype, cache_tokens=512, scheduler=scheduler))


def check_against_transformers(folder):
    subject = Subject(folder, AutoModelForCausalLM.from_pretrained(folder), [PROMPT])
    subject.answer(subject.engine(), [PROMPT])


def our_warnings(caplog):
    ours = [record for record in caplog.records if record.name.startswith("warmfleet")]
    return [record.getMessage() for record in ours if record.levelno == logging.WARNING]


@pytest.mark.parametrize(
    ("edit", "tied"),
    [
        (lambda tensors: None, False),
        (lambda tensors: tensors.update({UNEMBEDDING: tensors[EMBEDDING].clone()}), True),
        (lambda tensors: tensors.pop(UNEMBEDDING), True),
        (lambda tensors: tensors.pop(EMBEDDING), True),
    ],
    ids=["different", "equal", "only the embedding", "only the unembedding"],
)
def test_a_config_that_ties_the_tables_yields_to_what_was_saved(edit, tied, tmp_path, caplog):
    save_tiny_model(tmp_path)
    edit_config(tmp_path, tie_word_embeddings=True)
    edit_weights(tmp_path, edit)
    check_against_transformers(tmp_path)
    assert ["lm_head.weight differs" in line for line in our_warnings(caplog)] == [True][tied:]
    stored = load_weights(tmp_path, torch.float32, "cpu")
    assert take_census(ModelConfig.load(tmp_path), stored).tied == tied


def test_an_untied_model_with_no_unembedding_is_refused(tmp_path):
    save_tiny_model(tmp_path, tie_word_embeddings=True)
    edit_config(tmp_path, tie_word_embeddings=False)
    with pytest.raises(ValueError, match=r"lack lm_head\.weight"):
        start(tmp_path)


@pytest.mark.parametrize("architecture", ["mistral", "ministral", "mixtral"])
@pytest.mark.parametrize("longest", [256, 300])
def test_a_window_needs_states_only_if_the_context_outgrows_it(architecture, longest, tmp_path):
    reference = save_tiny_model(tmp_path, architecture, sliding_window=256)
    engine, prompt = start(tmp_path, max_model_len=longest), (PROMPT * 9)[: longest - 8]
    assert bool(engine.state_blocks) == (longest > 256)
    [answer] = run(engine, [request(prompt, GREEDY)])
    expected = reference(torch.tensor([prompt + answer.tokens])).logits[0, len(prompt) - 1 : -1]
    assert answer.tokens == expected.argmax(1).tolist()


def test_a_rotary_key_that_nobody_reads_is_named(tmp_path, caplog):
    rotary = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 2.0, "attn_factor": 0.87}
    save_tiny_model(tmp_path, rope_parameters=rotary)
    check_against_transformers(tmp_path)
    [warning] = our_warnings(caplog)
    assert warning.endswith("attn_factor")


def test_scaling_that_is_added_by_hand_keeps_the_saved_theta(tmp_path, caplog):
    save_tiny_model(tmp_path, "qwen3", rope_parameters={"rope_type": "default", "rope_theta": 1e6})
    edit_config(tmp_path, rope_scaling={"type": "linear", "factor": 2})
    config = ModelConfig.load(tmp_path)
    assert (config.rotary.rope_type, config.rotary.rope_theta) == ("linear", 1e6)
    assert config.max_model_len == 2048 and "rope_scaling" in our_warnings(caplog)[0]


def test_a_config_of_transformers_4_with_keys_left_out_gets_their_defaults(tmp_path):
    save_tiny_model(tmp_path, "mixtral", num_local_experts=8)
    config = json.loads((tmp_path / "config.json").read_text())
    for key in ("rope_parameters", "num_local_experts", "rms_norm_eps", "head_dim", "dtype"):
        del config[key]
    older = {"rope_theta": 500, "rope_scaling": None, "torch_dtype": "float32"}
    (tmp_path / "config.json").write_text(json.dumps(config | older))
    check_against_transformers(tmp_path)


@pytest.mark.parametrize("value", [torch.nan, -torch.inf])
@pytest.mark.parametrize(
    "name", [EMBEDDING, "model.norm.weight", "model.layers.1.mlp.experts.3.down_proj.weight"]
)
def test_one_weight_that_is_not_finite_stops_the_start(name, value, tmp_path):
    save_tiny_model(tmp_path, "qwen3_moe", **QWEN3_MOE)
    edit_weights(tmp_path, lambda tensors: tensors[name].view(-1)[41:42].fill_(value))
    with pytest.raises(ValueError, match=f"{name} holds NaN or infinity"):
        start(tmp_path, "bfloat16")


def test_a_weight_that_float16_cannot_hold_stops_the_start(tmp_path):
    save_tiny_model(tmp_path)
    edit_weights(tmp_path, lambda tensors: tensors[UNEMBEDDING][3, 3].fill_(1e5))
    with pytest.raises(ValueError, match=r"lm_head.weight overflows torch.float16.* --dtype"):
        start(tmp_path, "float16")


def test_tensors_with_no_place_in_the_config_are_named(tmp_path, caplog):
    save_tiny_model(tmp_path, attention_bias=True)
    edit_config(tmp_path, attention_bias=False)
    check_against_transformers(tmp_path)
    [warning] = our_warnings(caplog)
    assert warning.startswith("8 tensors are not used") and "k_proj.bias" in warning


def test_a_vision_tower_and_a_draft_layer_are_left_on_disk_in_silence(tmp_path, caplog):
    save_tiny_model(tmp_path / "wrapped", "mistral", wrapper={})
    save_tiny_model(tmp_path / "glm", "glm4_moe", n_routed_experts=8, moe_intermediate_size=8)
    edit_config(tmp_path / "glm", num_hidden_layers=1)
    for name in ("wrapped", "glm"):
        start(tmp_path / name)
    assert our_warnings(caplog) == []


def test_an_index_that_an_earlier_save_left_behind_is_ignored(tmp_path):
    save_tiny_model(tmp_path)
    stale = {"weight_map": {EMBEDDING: "model-00001-of-00002.safetensors"}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(stale))
    check_against_transformers(tmp_path)


def test_an_adapter_alone_is_refused_by_name(tmp_path):
    (tmp_path / "adapter_config.json").write_text("{}")
    with pytest.raises(ValueError, match="only an adapter"):
        start(tmp_path)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"num_experts_per_tok": 9}, "num_experts_per_tok must be 1 to 8"),
        ({"n_group": 3}, "n_group 3"),
        ({"n_group": 4, "topk_group": 1}, "num_experts_per_tok must be 1 to 2"),
        ({"n_routed_experts": 9}, "e_score_correction_bias has the shape"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers is over the limit"),
        ({"moe_intermediate_size": "8"}, "moe_intermediate_size"),
    ],
)
def test_a_mixture_that_cannot_be_is_refused_by_name(changes, named, tmp_path):
    save_tiny_model(tmp_path, "glm4_moe", n_routed_experts=8, moe_intermediate_size=8)
    edit_config(tmp_path, **changes)
    with pytest.raises(ValueError, match=named):
        start(tmp_path)


def test_a_missing_tensor_is_found_before_any_is_read(tmp_path, monkeypatch):
    save_tiny_model(tmp_path)
    edit_weights(tmp_path, lambda tensors: tensors.pop("model.norm.weight"))
    monkeypatch.setattr(weights.Checkpoint, "__call__", lambda *_: pytest.fail("it read one"))
    with pytest.raises(ValueError, match=r"lack model\.norm\.weight"):
        start(tmp_path)


def test_loading_opens_each_file_once_and_shows_progress(tmp_path, monkeypatch, caplog):
    save_tiny_model(tmp_path, "qwen3_moe", max_shard_size="100KB", **QWEN3_MOE)
    opened, safe_open = [], files.safe_open
    monkeypatch.setattr(
        files, "safe_open", lambda path, *a, **k: opened.append(path) or safe_open(path, *a, **k)
    )
    monkeypatch.setattr(loader, "PROGRESS_PERIOD_S", 0)
    caplog.set_level(logging.INFO, "warmfleet")
    Transformer(
        ModelConfig.load(tmp_path), load_weights(tmp_path, torch.float32, "cpu"), CpuKernels(1)
    )
    assert len(opened) > 1 and opened == sorted(tmp_path.glob("*.safetensors"))
    shares = [record.args[0] for record in caplog.records if record.msg.startswith("Loaded")]
    assert shares == sorted(shares) and shares[0] < 50 and shares[-1] == 100


PEAK_OF_LOADING = """
import re, sys, torch
from pathlib import Path
from tests.worker.test_model_folders import CpuKernels, ModelConfig, Transformer, load_weights

def kib(name):
    return int(re.search(name + r":\\s*(\\d+)", Path("/proc/self/status").read_text())[1])

config = ModelConfig.load(sys.argv[1])
Path("/proc/self/clear_refs").write_text("5")  # Forgets the peak so far.
before = kib("VmRSS")
Transformer(config, load_weights(sys.argv[1], torch.float32, "cpu"), CpuKernels(1))
print(1024 * (kib("VmHWM") - before))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_loading_never_holds_the_model_twice(tmp_path):
    sizes = {"num_hidden_layers": 8, "num_experts": 64, "moe_intermediate_size": 512}
    save_tiny_model(tmp_path, "qwen3_moe", **QWEN3_MOE | sizes)
    command = [sys.executable, "-c", PEAK_OF_LOADING, tmp_path]
    peak = int(subprocess.check_output(command, cwd=ROOT))
    assert 0.9 < peak / (tmp_path / "model.safetensors").stat().st_size < 1.25


def test_gemma_is_refused_in_float16(tmp_path):
    save_tiny_model(tmp_path, "gemma3_text", sliding_window=8)
    with pytest.raises(ValueError, match="overflows float16: choose --dtype bfloat16"):
        start(tmp_path, "float16")
