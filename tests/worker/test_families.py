"""Every family, written once, gives transformers' answers on every back end."""

from copy import deepcopy
from importlib.util import find_spec
from random import Random

import pytest
import torch
from transformers import CONFIG_MAPPING, AutoModelForCausalLM

from tests.published import PUBLISHED, published_config
from tests.stateful import STATEFUL
from tests.tiny import save_tiny_model
from tests.worker.real import GREEDY, Subject
from warmfleet.kernels.cpu.backend import CpuKernels
from warmfleet.kernels.reference import ReferenceKernels
from warmfleet.worker.model.census import take_census
from warmfleet.worker.model.families import all_families

# No size is a multiple of a vector, a tile or a panel.
AWKWARD = {
    "hidden_size": 66,
    "intermediate_size": 37,
    "num_attention_heads": 3,
    "num_key_value_heads": 1,
    "head_dim": 22,
    "vocab_size": 259,
}
GRANITE = {
    "embedding_multiplier": 12.0,
    "residual_multiplier": 0.7,
    "attention_multiplier": 0.11,
    "logits_scaling": 0.6,
    "attention_bias": True,
}
EXPERTS = {"num_local_experts": 5, "num_experts_per_tok": 3}
QWEN3_MOE = {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 19}
GLM = {
    "head_dim": 20,
    "n_routed_experts": 15,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 19,
    "routed_scaling_factor": 2.5,
}
GLM_GROUPS = {"n_group": 5, "topk_group": 2, "n_shared_experts": 2, "use_qk_norm": True}
LINEAR = {"rope_type": "linear", "rope_theta": 1e4, "factor": 3.0}
YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e4,
    "factor": 4.0,
    "original_max_position_embeddings": 8,
}
GROWING_QUERIES = {"rope_parameters": YARN | {"llama_4_scaling_beta": 0.3}}
MODELS = {
    "llama": ("llama", {"rope_parameters": LINEAR}),
    "mistral": ("mistral", {"wrapper": {"tie_word_embeddings": False}}),
    "ministral": ("ministral", {"sliding_window": 1024}),
    "ministral3": ("ministral3", {"wrapper": {}, "fused": True, **GROWING_QUERIES}),
    "qwen2": ("qwen2", {}),
    "qwen3": ("qwen3", {}),
    "granite": ("granite", GRANITE | {"mlp_bias": True}),
    "granitemoe": ("granitemoe", GRANITE | EXPERTS),
    "mixtral": ("mixtral", EXPERTS),
    "qwen3_moe": ("qwen3_moe", QWEN3_MOE | {"mlp_only_layers": [1]}),
    "glm4_moe": ("glm4_moe", GLM | GLM_GROUPS | {"attention_bias": True}),
}
# These differ only in what is loaded, so one back end will do.
VARIANTS = {
    "granitemoe-fused": ("granitemoe", EXPERTS | {"fused": True, "tie_word_embeddings": True}),
    "mixtral-fused": ("mixtral", EXPERTS | {"fused": True}),
    "qwen3_moe-fused": ("qwen3_moe", QWEN3_MOE | {"fused": True, "norm_topk_prob": True}),
    "qwen3_moe-sparse-step": ("qwen3_moe", QWEN3_MOE | {"decoder_sparse_step": 2}),
    "glm4_moe-fused": ("glm4_moe", GLM | {"fused": True, "norm_topk_prob": False}),
    "glm4_moe-yarn": ("glm4_moe", GLM | {"rope_parameters": YARN, "max_shard_size": "20KB"}),
    "ministral3-bare": ("ministral3", GROWING_QUERIES),
}


def make_kernels(back_end):
    if back_end != "triton":
        return CpuKernels(2) if back_end == "cpu" else ReferenceKernels()
    if find_spec("triton") is None:
        pytest.skip("Triton has wheels only for Linux")
    from warmfleet.kernels.gpu.backend import TritonKernels

    return TritonKernels()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # The interpreter's, of masked lanes
@pytest.mark.parametrize(
    ("name", "back_end"),
    [(name, back_end) for name in MODELS for back_end in ("reference", "cpu", "triton")]
    + [(name, "cpu") for name in VARIANTS],
)
def test_answers_equal_those_of_transformers_cold_warm_and_batched(name, back_end, tmp_path):
    architecture, config = (MODELS | VARIANTS)[name]
    reference, random = save_tiny_model(tmp_path, architecture, **AWKWARD | config), Random(0)
    prefix = random.choices(range(20, 259), k=17)
    prompts = [prefix + random.choices(range(20, 259), k=length) for length in (2, 5, 1)]
    subject = Subject(tmp_path, reference, prompts, make_kernels(back_end))
    engine, short = subject.engine(max_batch_tokens=13), GREEDY._replace(max_tokens=2)
    [cold] = subject.answer(engine, prompts[:1], short)
    batched = subject.answer(engine, prompts, short)
    assert [answer.admitted.cached for answer in (cold, *batched)] == [0, 18, 17, 17]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    ("name", "back_end"),
    [(name, back_end) for name in STATEFUL for back_end in ("reference", "cpu")]
    # The interpreter is slow, and the others differ from one of these only in what is loaded.
    + [
        (name, "triton")
        for name in STATEFUL
        if name.startswith(("qwen3_5_", "gemma4-", "gpt", "mis"))
    ],
)
def test_a_model_with_states_equals_transformers_cold_warm_and_forked(
    name, back_end, tmp_path, caplog
):
    architecture, config = STATEFUL[name]
    reference, random = save_tiny_model(tmp_path, architecture, **AWKWARD | config), Random(0)
    prefix = random.choices(range(20, 259), k=28)
    prompts = [prefix + random.choices(range(20, 259), k=length) for length in (2, 5, 1)]
    subject = Subject(tmp_path, reference, prompts, make_kernels(back_end))
    engine, short = (
        subject.engine(max_batch_tokens=25, cache_tokens=2**14),
        GREEDY._replace(max_tokens=2),
    )
    [cold] = subject.answer(engine, prompts[:1], short, marks=[28])
    batched = subject.answer(engine, prompts, short)
    assert [answer.admitted.cached for answer in (cold, *batched)] == [0, 29, 28, 28]
    assert not [record for record in caplog.records if record.name.startswith("warmfleet")]


def test_every_family_is_tested():
    assert {architecture for architecture, _ in (MODELS | STATEFUL).values()} == set(all_families())


@pytest.mark.parametrize("name", PUBLISHED)
def test_the_size_of_a_published_model_is_known_before_loading(name):
    (billions, given), config = PUBLISHED[name], published_config(name)
    text = CONFIG_MAPPING[given["model_type"]].from_dict(deepcopy(given)).get_text_config()
    with torch.device("meta"):
        theirs = AutoModelForCausalLM.from_config(text)
    num_weights = take_census(config, None).num_weights
    assert num_weights == sum(each.numel() for each in theirs.parameters() if each.ndim > 1)
    assert num_weights / 1e9 == pytest.approx(billions, rel=0.03)
