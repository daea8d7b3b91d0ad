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
from warmfleet.kernels.gpu.buckets import Bucket
from warmfleet.kernels.gpu.plan import PaddedPlans
from warmfleet.kernels.reference import ReferenceKernels
from warmfleet.worker.model.transformer import Transformer
from warmfleet.worker.model.weights import random_weights
from warmfleet.worker.runner.graphs import StepGraphs, bucket_sizes, list_buckets

# Nothing writes a padding row's attention, and the interpreter's numpy warns of what lies there.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def toy(kernels, config=TOY):
    return Transformer(config, random_weights(config, torch.float32, DEVICE), kernels)


@pytest.mark.parametrize("max_running", [1, 3, 16, 100, 256, 512])
def test_the_sizes_end_at_the_largest_batch(max_running):
    sizes = bucket_sizes(max_running)
    assert sizes == sorted(set(sizes))
    assert (sizes[0], sizes[-1]) == (1, max_running)


@pytest.mark.parametrize("limits", [(256, 2048), (1, 2048), (1000, 8192), (7, 100), (3, 3)])
def test_every_step_of_up_to_1024_tokens_has_a_bucket_that_wastes_little(limits):
    (max_running, max_tokens), buckets = limits, list_buckets(*limits)
    for num_tokens in range(1, min(max_tokens, 1024) + 1):
        for num_requests in 1, min(num_tokens, max_running):
            step = Bucket(
                num_tokens, min(num_tokens - num_requests, num_requests, 64), num_requests
            )
            best = next(bucket for bucket in buckets if bucket.holds(step))
            assert best.num_tokens <= max(num_tokens + 15, 1.25 * num_tokens)
            assert best.num_prompts <= (4 if num_requests == 1 else 64)


def test_graphs_take_only_what_fits():
    model = toy(TritonKernels())
    graphs = StepGraphs(model, model.new_kv(2, 16), 16, 2, 64, 20)
    for spans in [(0, 1), (63, 64)], [(0, 1), (5, 24)]:
        assert graphs.takes(make_batch(spans, 16))
    for spans in [(0, 1), (5, 25)], [(0, 1)] * 3, [(64, 65)]:
        assert not graphs.takes(make_batch(spans, 16))


def test_a_lone_token_that_saves_a_state_needs_a_mixed_graph():
    model = toy(TritonKernels(), TOY_RECURRENT)
    graphs, tables = StepGraphs(model, model.new_kv(2, 16), 16, 2, 64), Tables(model.layout(16))
    assert [graphs.takes(tables.batch([(0, 5, 6, saves)])) for saves in ((), (6,))] == [True, False]


def replay_against_the_reference(config, batches, num_blocks, unchecked=0):
    """Both outputs and pools must agree. The first `unchecked` batches only fill the pools."""
    model, reference = toy(TritonKernels(eager_tuning()), config), toy(ReferenceKernels(), config)
    kv = model.new_kv(num_blocks, 16).normal_()
    expected_kv, graphs = kv.clone(), StepGraphs(model, kv, 16, 8, 256, 48)
    for index, batch in enumerate(batches):
        size = int((batch.spans @ [-1, 1]).sum())
        tokens = torch.randint(config.vocab_size, (size,), device=DEVICE)
        plan = reference.kernels.plan(batch, model.heads, 16)
        expected = reference.forward(tokens, expected_kv, plan)
        if index < unchecked:
            kv.copy_(expected_kv)
            continue
        torch.testing.assert_close(graphs.forward(tokens, batch), expected, atol=1e-4, rtol=0)
        torch.testing.assert_close(kv, expected_kv, atol=1e-4, rtol=0)


@pytest.mark.parametrize("config", [TOY, MIXTURE], ids=["dense", "mixture"])
def test_padded_steps_match_the_reference_and_write_only_their_own_slots(config):
    def lone(*lengths):
        return [(length - 1, length) for length in lengths]

    # A smaller batch follows a larger one, both within a bucket and across buckets.
    batches = [
        make_batch([*lone(35, 33, 40, 47), (150, 157), (0, 3)], 16, [Share(range(4), 32)]),
        make_batch(lone(35, 33, 40, 47, 2, 36), 16, [Share([0, 1, 2, 3, 5], 32)]),
        make_batch(lone(1, 17, 16, 3, 9), 16),
        make_batch(lone(200, 5, 30), 16),
    ]
    replay_against_the_reference(config, batches, 32)


@pytest.mark.parametrize("config", [TOY_RECURRENT, TOY_WINDOWED], ids=["recurrent", "windowed"])
def test_padded_steps_go_on_from_states_and_save_them_as_the_reference_does(config):
    tables = Tables(toy(ReferenceKernels(), config).layout(16))
    passes = [
        [(0, 0, 50, ()), (1, 0, 1, ()), (2, 0, 31, ())],
        [(0, 50, 51, ()), (1, 1, 2, (2,)), (2, 31, 40, (33, 40)), (3, 0, 2, ())],
        [(0, 51, 52, ()), (1, 2, 3, ()), (2, 40, 41, ())],
        [(0, 52, 53, ())],
    ]
    batches = list(map(tables.batch, passes))
    replay_against_the_reference(config, batches, tables.num_blocks(), unchecked=1)


def test_the_engine_answers_as_the_reference_does_with_padding_sharing_and_overlap(monkeypatch):
    seen, load = set(), PaddedPlans.load

    def spy(self, batch, bucket):
        is_wide = load(self, batch, bucket)
        seen.add((bucket.num_prompts > 0, bucket.num_tokens > Bucket.around(batch)[0], is_wide))
        return is_wide

    monkeypatch.setattr(PaddedPlans, "load", spy)
    assert check_engine(TOY, torch.float32) < 1e-3
    assert {(True, True, True), (False, True, True), (False, False, False)} <= seen
