"""A model that is cut over ranks computes what the whole one does. Here the ranks are threads."""

from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest
import torch

from benchmarks.gpu_check.states import Tables
from tests.published import published_config
from tests.stateful import STATEFUL
from tests.tiny import save_tiny_model
from tests.worker.test_families import MODELS, VARIANTS
from warmfleet.kernels.reference import ReferenceKernels
from warmfleet.worker.model.census import take_census, usable_splits
from warmfleet.worker.model.config import ModelConfig
from warmfleet.worker.model.loader import Form
from warmfleet.worker.model.split import Rank
from warmfleet.worker.model.transformer import Transformer
from warmfleet.worker.model.weights import load_weights

FAMILIES = MODELS | STATEFUL | {"mixtral-fused": VARIANTS["mixtral-fused"]}
# Four ranks repeat KV heads, and get unequal parts of each width.
DIVISIBLE = {
    "intermediate_size": 160,
    "moe_intermediate_size": 80,
    "shared_expert_intermediate_size": 96,
    "head_dim": 16,
    "global_head_dim": 32,
    "vocab_size": 259,
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
    "linear_value_head_dim": 16,
}


class Team:
    def __init__(self, count):
        self.count, self.num_sums = count, 0
        self._parts, self._barrier = [None] * count, Barrier(count, timeout=30)

    def rank(self, index):
        def all_reduce(tensor):
            self._parts[index] = tensor.clone()
            self._barrier.wait()
            tensor.copy_(sum(self._parts))
            self.num_sums += index == 0
            self._barrier.wait()

        return Rank(index, self.count, all_reduce)


def logits_of(folder, team, **form):
    config, weights = ModelConfig.load(folder), load_weights(folder, torch.float32, "cpu")
    kernels, tokens = ReferenceKernels(), torch.arange(20, 41)

    def run(model):
        tables = Tables(model.layout(16))
        batches = [tables.batch([(0, start, stop, ())]) for start, stop in ((0, 18), (18, 21))]
        kv = model.new_kv(tables.num_blocks(), 16)
        for batch, rows in zip(batches, ([], [0, 2]), strict=True):
            plan, rows = kernels.plan(batch, model.heads, 16), torch.tensor(rows, dtype=torch.int64)
            hidden = model.forward(tokens[slice(*batch.spans[0])], kv, plan, rows)
        return hidden

    forms = [Form(rank=team.rank(index), **form) for index in range(team.count)]
    models = [Transformer(config, take_census(config, weights, it), kernels) for it in forms]
    with ThreadPoolExecutor(team.count) as pool:
        first, *others = pool.map(run, models)
    assert all(torch.equal(first, other) for other in others)
    return models[0].logits(first)


@pytest.mark.parametrize("name", FAMILIES)
def test_two_and_four_ranks_give_the_logits_of_one(name, tmp_path):
    architecture, config = FAMILIES[name]
    save_tiny_model(tmp_path, architecture, **config | DIVISIBLE)
    plain, quantized = (logits_of(tmp_path, Team(1), quantization=it) for it in (None, "int4"))
    assert (plain - quantized).abs().max() > 0.01
    torch.testing.assert_close(logits_of(tmp_path, Team(2)), plain, atol=1e-4, rtol=0)
    for quantization, whole in (None, plain), ("int4", quantized):
        found = logits_of(tmp_path, Team(4), quantization=quantization)
        torch.testing.assert_close(found, whole, atol=1e-4, rtol=0)


def test_routed_and_shared_experts_take_one_sum_between_them(tmp_path):
    architecture, config = STATEFUL["qwen3_5_moe"]
    save_tiny_model(tmp_path, architecture, **config | DIVISIBLE)
    logits_of(tmp_path, team := Team(2))
    assert team.num_sums == 2 * 2 * 3 - 2  # The first pass wants no row from the last layer.


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("Qwen3.5-27B", [1, 2, 4, 8]),
        ("GLM-4.5-Air", [1, 2, 4, 8, 16]),
        ("Gemma-4-E2B", [1, 2, 4, 8]),
    ],
)
def test_a_size_that_does_not_divide_the_model_is_refused_with_those_that_do(name, sizes):
    config = published_config(name)
    assert usable_splits(config) == sizes
    with pytest.raises(ValueError, match=r"size 3 does not divide .* heads; these sizes do: 1, 2"):
        take_census(config, None, Form(rank=Rank(0, 3)))


def test_the_census_knows_what_a_rank_and_a_quantisation_save():
    config = published_config("Qwen3.5-27B")
    tables = 2 * config.vocab_size * config.hidden_size * 2

    def layers_gb(**form):
        return (take_census(config, None, Form(**form)).num_bytes(torch.bfloat16) - tables) / 1e9

    assert layers_gb() == pytest.approx(48.7, abs=0.1)
    assert layers_gb(rank=Rank(0, 4)) == pytest.approx(layers_gb() / 4, rel=0.001)
    assert layers_gb(quantization="int4") == pytest.approx(layers_gb() * 4.5 / 16, rel=0.005)
    assert layers_gb(quantization="fp8") == pytest.approx(layers_gb() * 8.125 / 16, rel=0.005)
