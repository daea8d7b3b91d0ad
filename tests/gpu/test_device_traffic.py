"""Seeded traffic through the product's CUDA branches, and the faults that it must bring out."""

import logging
import os

import pytest
import torch

from tests.gpu.device.faults import HiddenWait, IllegalCapture, Race, WrongDevice
from tests.gpu.device.serving import serve
from tests.gpu.device.traffic import DraftedTraffic
from tests.stateful import STATEFUL
from tests.worker.test_families import MODELS
from warmfleet.kernels.gpu.plan import PaddedPlans
from warmfleet.worker.model.transformer import Transformer
from warmfleet.worker.runner import graphs, hazards, parcels, runner, shelves
from warmfleet.worker.sampling import sampler

NUM_SEEDS = int(os.environ.get("DEVICE_SEEDS", 1))
OPTIONS = {
    "float16": ("qwen3_5_moe", {"dtype": "float16"}),
    "int4 and an FP8 pool": ("qwen3_moe", {"quantization": "int4", "kv_cache_dtype": "fp8"}),
    "two ranks": ("qwen3_next", {"tensor_parallel_size": 2, "has_peer": False}),
    "remapped and partly pinned": ("llama", {"gpu": {"remaps": True, "max_pinned_bytes": 2**16}}),
    "a device that lags": ("gpt_oss", {"gpu": {"promptness": 0}}),
}


@pytest.mark.parametrize("seed", range(NUM_SEEDS))
@pytest.mark.parametrize("name", MODELS | STATEFUL)
def test_a_family_answers_as_the_reference_does_with_no_fault(name, seed, tiny_checkpoint):
    counts = serve(tiny_checkpoint(name), f"{name} {seed}")
    assert counts["replays"] and counts["kernel _copy_blocks"]


@pytest.mark.parametrize("seed", range(NUM_SEEDS))
@pytest.mark.parametrize("case", OPTIONS)
def test_an_option_answers_as_the_reference_does_with_no_fault(case, seed, tiny_checkpoint):
    name, options = OPTIONS[case]
    counts = serve(tiny_checkpoint(name), seed, **options)
    assert counts["replays"] and bool(counts["collectives"]) == (case == "two ranks")


@pytest.mark.parametrize(("name", "num_ranks"), [("llama", 1), ("gpt_oss", 1), ("qwen3_next", 2)])
def test_drafts_replay_graphs_and_change_no_answer(name, num_ranks, tiny_checkpoint):
    options = {"has_peer": False, "kind": DraftedTraffic, "tensor_parallel_size": num_ranks}
    assert serve(tiny_checkpoint(name), **options)["replays"]


def test_enforce_eager_replays_no_graph(tiny_checkpoint):
    counts = serve(tiny_checkpoint("llama"), has_peer=False, enforce_eager=True)
    assert counts["launches"] and not counts["replays"]


def test_a_worker_whose_graphs_are_wrong_says_so_and_answers_without_them(
    tiny_checkpoint, monkeypatch, caplog
):
    monkeypatch.setattr(graphs._Graph, "__call__", lambda graph: graph._output)
    with caplog.at_level(logging.WARNING):
        counts = serve(tiny_checkpoint("llama"), has_peer=False)
    assert "this worker uses no graphs" in caplog.text and not counts["replays"]


def read_a_token_at_once(original, *arguments):
    tokens, pending = original(*arguments)
    tokens[0].item()
    return tokens, pending


def upload_from_pageable_memory(original, array, device):
    return torch.from_numpy(array).to(device, non_blocking=True)


def leave_settings_on_the_host(original, array, device):
    return torch.from_numpy(array)


def collect_before_the_step_has_ended(original, self):
    self._in_flight[0] = self._in_flight[0]._replace(done=torch.cuda.Event())
    return original(self)


def see_no_conflict(original, self, touch, settled):
    return iter(())


def take_a_parcel_before_it_is_packed(original, self, num_blocks):
    self.last_use = None
    return original(self, num_blocks)


def drop_a_copys_table(original, *arguments):
    original(*arguments)


def ask_for_a_value_in_the_forward_pass(original, self, tokens, *arguments):
    if torch.cuda.is_current_stream_capturing():
        tokens.max().item()
    return original(self, tokens, *arguments)


def let_go_of_a_graphs_inputs(original, self, *arguments):
    original(self, *arguments)
    self._tokens = self._tokens.clone()
    for graph in self._forwards.values():
        graph._forward = None


def leave_a_request_out_of_the_plan(original, self, batch, bucket):
    if len(batch.spans) > 2:
        batch = batch._replace(spans=batch.spans[:-1], block_ids=batch.block_ids[:-1])
    return original(self, batch, bucket)


@pytest.mark.parametrize(
    ("owner", "name", "fault", "found", "symptom"),
    [
        (sampler.Sampler, "draw", read_a_token_at_once, HiddenWait, "in item"),
        (runner, "upload", upload_from_pageable_memory, HiddenWait, "a pageable copy"),
        (sampler, "upload", leave_settings_on_the_host, WrongDevice, "host"),
        (runner.ModelRunner, "collect", collect_before_the_step_has_ended, Race, "on the host"),
        (hazards.Lane, "conflicts", see_no_conflict, Race, "_copy_blocks"),
        (parcels.PinnedParcel, "rows", take_a_parcel_before_it_is_packed, Race, "_copy_blocks"),
        (shelves.BlockShelf, "copy_to", drop_a_copys_table, Race, "was freed"),
        (Transformer, "forward", ask_for_a_value_in_the_forward_pass, IllegalCapture, "in item"),
        (graphs.StepGraphs, "__init__", let_go_of_a_graphs_inputs, IllegalCapture, "freed"),
        (PaddedPlans, "load", leave_a_request_out_of_the_plan, AssertionError, "wrong numbers|NaN"),
    ],
    ids=lambda value: value.__name__ if getattr(value, "__module__", "") == __name__ else "",
)
def test_the_traffic_finds_a_planted_fault(
    owner, name, fault, found, symptom, tiny_checkpoint, monkeypatch
):
    original = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: fault(original, *arguments))
    with pytest.raises(found, match=symptom):
        serve(tiny_checkpoint("llama"))
