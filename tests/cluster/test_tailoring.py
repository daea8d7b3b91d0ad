"""A worker suits its steps to its card, and tells routers the rates that it expects."""

from dataclasses import replace
from pathlib import Path

import pytest

from warmfleet.cluster.settings import parse_settings
from warmfleet.cluster.worker_side import tailoring
from warmfleet.kernels.reference import ReferenceKernels
from warmfleet.worker.build import random_engine
from warmfleet.worker.model.config import ModelConfig
from warmfleet.worker.model.config_reader import parse_config
from warmfleet.worker.runner import card, speed
from warmfleet.worker.runner.machine import Card

L4, A100, H100 = Card("L4", (8, 9), 58), Card("A100", (8, 0), 108), Card("H100", (9, 0), 132)
H100_SLICE = H100._replace(num_processors=16)
SMALL = ModelConfig(2, 64, 128, 4, 2, 16, 100, 512)
LLAMA_8B = ModelConfig(32, 4096, 14336, 32, 8, 128, 128256, 4096)


def configure(shape=SMALL, **values):
    settings = parse_settings({"device": "cuda", "dtype": "bfloat16"} | values)
    return settings.engine_config(Path(), shape, 1), settings


@pytest.mark.parametrize(
    ("gpu", "values", "expected"),
    [
        (L4, {}, 1024),
        (A100, {}, 2048),
        (H100, {}, 8192),
        (H100_SLICE, {}, 1024),
        (H100, {"max_batch_tokens": 2048}, 2048),
        (L4, {"max_running": 1500}, 1500),
        (H100, {"device": "cpu"}, 512),
    ],
)
def test_a_step_suits_the_card_unless_its_size_is_given(monkeypatch, gpu, values, expected):
    monkeypatch.setattr(card, "measure_card", lambda: gpu)
    assert tailoring.suit_to_card(*configure(**values)).scheduler.max_batch_tokens == expected


def test_enforce_eager_reaches_the_engine():
    assert configure(enforce_eager=True)[0].enforce_eager and not configure()[0].enforce_eager


@pytest.mark.parametrize(
    ("keys", "billions"),
    [  # As their makers give them, less the tables
        ({"model_type": "mixtral"}, 12.9 - 0.26),
        ({"model_type": "gpt_oss"}, 5.13 - 0.58),
    ],
)
def test_only_a_tokens_own_experts_count(keys, billions):
    assert speed.active_weights(parse_config(keys)) == pytest.approx(billions * 1e9, rel=0.01)


def test_prefill_follows_the_model_the_card_and_the_ranks(monkeypatch):
    def estimate(gpu, shape=LLAMA_8B, **values):
        monkeypatch.setattr(speed, "measure_card", lambda: gpu)
        return speed.estimate_prefill(configure(shape, **values)[0], shape)

    one = estimate(H100)
    assert estimate(H100, tensor_parallel_size=2) == pytest.approx(2 * one)
    assert estimate(H100, replace(LLAMA_8B, num_layers=64)) == pytest.approx(one / 2)
    assert estimate(L4) < estimate(A100) < one < 989e12 / 14e9  # The data sheet's limit


@pytest.mark.parametrize(("values", "element_bytes"), [({}, 2), ({"kv_cache_dtype": "fp8"}, 1)])
def test_a_pull_follows_the_bytes_of_a_tokens_kv(values, element_bytes):
    config, _ = configure(device="cpu", cache_tokens=256, **values)
    rates = tailoring.estimate_rates(config, random_engine(config, SMALL, ReferenceKernels()))
    token_bytes = 2 * SMALL.num_layers * SMALL.num_kv_heads * SMALL.head_dim * element_bytes
    assert rates.pull_tokens_per_s * token_bytes == tailoring.PULL_BYTES_PER_S
