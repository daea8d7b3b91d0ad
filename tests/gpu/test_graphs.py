"""Padding and bucketing, alone and under the real engine. On a GPU, real graphs are replayed."""

import pytest
import torch

from benchmarks.gpu_check.common import (
    DEVICE,
    MIXTURE,
    TOY,
    TOY_RECURRENT,
    TOY_WINDOWED,
    Share,
    eager_tuning,
    make_batch,
)
from benchmarks.gpu_check.engine import check_engine
from benchmarks.gpu_check.states import Tables
from warmfleet.kernels.gpu.backend import TritonKernels
from warmfleet.kernels.gpu.plan import PaddedPlans
from warmfleet.kernels.reference import ReferenceKernels
from warmfleet.worker.model.transformer import Transformer
from warmfleet.worker.model.weights import random_weights
from warmfleet.worker.runner.graphs import DecodeGraphs, bucket_sizes

# Nothing writes a padding row's attention, and the interpreter's numpy warns of what lies there.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def toy(kernels, config=TOY):
    return Transformer(config, random_weights(config, torch.float32, DEVICE), kernels)


@pytest.mark.parametrize("max_running", [1, 3, 16, 100, 256, 512])
def test_the_sizes_end_at_the_largest_batch(max_running):
    sizes = bucket_sizes(max_running)
    assert sizes == sorted(set(sizes))
    assert (sizes[0], sizes[-1]) == (1, max_running)


def test_graphs_take_only_one_token_spans_that_fit():
    model = toy(TritonKernels())
    graphs = DecodeGraphs(model, model.new_kv(2, 16), 16, 2, 64)
    assert graphs.takes(make_batch([(0, 1), (63, 64)], 16))
    for spans in [(0, 1), (5, 7)], [(0, 1)] * 3, [(64, 65)]:
        assert not graphs.takes(make_batch(spans, 16))


@pytest.mark.parametrize("config", [TOY, MIXTURE], ids=["dense", "mixture"])
def test_padded_steps_match_the_reference_and_write_only_their_own_slots(config):
    model, reference = toy(TritonKernels(eager_tuning()), config), toy(ReferenceKernels(), config)
    kv = model.new_kv(24, 16).normal_()
    expected_kv = kv.clone()
    graphs = DecodeGraphs(model, kv, 16, 8, 256)
    # A smaller batch follows a larger one, both within a size and across sizes.
    for lengths, shares in [
        ([35, 33, 40, 47, 2, 36], [Share([0, 1, 2, 3, 5], 32)]),
        ([1, 17, 16, 3, 9], []),
        ([200, 5, 30], []),
    ]:
        batch = make_batch([(length - 1, length) for length in lengths], 16, shares)
        tokens = torch.randint(TOY.vocab_size, (len(lengths),), device=DEVICE)
        plan = reference.kernels.plan(batch, reference.heads, 16)
        expected = reference.forward(tokens, expected_kv, plan)
        torch.testing.assert_close(graphs.forward(tokens, batch), expected, atol=1e-4, rtol=0)
        torch.testing.assert_close(kv, expected_kv, atol=1e-4, rtol=0)


@pytest.mark.parametrize("config", [TOY_RECURRENT, TOY_WINDOWED], ids=["recurrent", "windowed"])
def test_padded_steps_go_on_from_states_as_the_reference_does(config):
    model, reference = toy(TritonKernels(eager_tuning()), config), toy(ReferenceKernels(), config)
    tables, lengths = Tables(model.layout(16)), [50, 1, 31]
    first = tables.batch([(i, 0, length, ()) for i, length in enumerate(lengths)])
    steps = [
        tables.batch([(i, lengths[i] + step, lengths[i] + step + 1, ()) for i in range(size)])
        for step, size in enumerate([3, 3, 1])
    ]
    kv = model.new_kv(tables.num_blocks(), 16).zero_()

    def expect(batch, kv):
        tokens = torch.randint(
            config.vocab_size, (int((batch.spans @ [-1, 1]).sum()),), device=DEVICE
        )
        return tokens, reference.forward(tokens, kv, reference.kernels.plan(batch, model.heads, 16))

    expect(first, kv)
    expected_kv, graphs = kv.clone(), DecodeGraphs(model, kv, 16, 4, 256)
    for batch in steps:
        tokens, expected = expect(batch, expected_kv)
        torch.testing.assert_close(graphs.forward(tokens, batch), expected, atol=1e-4, rtol=0)
        torch.testing.assert_close(kv, expected_kv, atol=1e-4, rtol=0)


def test_a_step_that_saves_a_state_is_not_for_a_graph():
    model = toy(TritonKernels(), TOY_RECURRENT)
    graphs, tables = DecodeGraphs(model, model.new_kv(2, 16), 16, 2, 64), Tables(model.layout(16))
    assert [graphs.takes(tables.batch([(0, 5, 6, saves)])) for saves in ((), (6,))] == [True, False]


def test_the_engine_answers_as_the_reference_does_with_padding_sharing_and_overlap(monkeypatch):
    seen, load = set(), PaddedPlans.load

    def spy(self, batch, size):
        shared = load(self, batch, size)
        seen.add((size > len(batch.spans), shared))
        return shared

    monkeypatch.setattr(PaddedPlans, "load", spy)
    assert check_engine(TOY, torch.float32) < 1e-3
    assert {(True, True), (False, False)} <= seen
