"""What a start proves, and what becomes of NaN that arises later."""

from dataclasses import replace

import pytest
import torch

from tests.tiny import edit_weights, save_tiny_model
from tests.worker.real import GREEDY, Subject, request, run
from tests.worker.toy import Client
from warmfleet.kernels.cpu.backend import CpuKernels
from warmfleet.worker.build import build_engine
from warmfleet.worker.config import EngineConfig
from warmfleet.worker.protocol import NOT_FINITE, Sampling

PROMPTS = [list(range(10, 50)), list(range(100, 130))]


@pytest.fixture(scope="module")
def subject(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    return Subject(folder, save_tiny_model(folder), PROMPTS)


def test_finite_weights_that_overflow_stop_the_start(tmp_path):
    save_tiny_model(tmp_path)
    edit_weights(tmp_path, lambda tensors: tensors["model.norm.weight"].fill_(60_000))
    config = EngineConfig(tmp_path, dtype="float16", cache_tokens=64)
    with pytest.raises(ValueError, match=r"NaN or infinity from a plain prompt.*--dtype"):
        build_engine(config)
    build_engine(replace(config, dtype="float32"))


@pytest.mark.parametrize(("kv_cache_dtype", "num_lost"), [("auto", 1), ("fp8", 4)])
def test_attention_that_loses_a_little_of_a_long_context_stops_the_start(
    subject, monkeypatch, kv_cache_dtype, num_lost
):
    plan = CpuKernels.plan

    def misread(self, batch, *sizes):
        if batch.spans[0, 0] > 900:
            batch = batch._replace(block_ids=batch.block_ids.copy())
            batch.block_ids[0, 40 : 40 + num_lost] = batch.block_ids[0, 39]
        return plan(self, batch, *sizes)

    config = EngineConfig(subject.folder, cache_tokens=1024, kv_cache_dtype=kv_cache_dtype)
    build_engine(config)
    monkeypatch.setattr(CpuKernels, "plan", misread)
    with pytest.raises(ValueError, match="attention over 1024 tokens differs from the reference"):
        build_engine(config)


@pytest.mark.parametrize("overlaps", [False, True])
@pytest.mark.parametrize("sampling", [GREEDY, Sampling(8, temperature=1.0, top_p=0.9, top_k=5)])
def test_nan_fails_only_its_own_request_and_does_not_stay_in_the_cache(subject, overlaps, sampling):
    engine, (ours, theirs) = subject.engine(overlaps=overlaps), PROMPTS
    subject.answer(engine, [ours])
    root = request(ours, GREEDY).root
    block = engine.pool.block_of[engine.cache.path(root, ours, len(ours))[0]]
    engine.runner._kv[block] = torch.nan
    ruined, other = run(engine, [request(ours, sampling), request(theirs, GREEDY)])
    assert (ruined.outputs, ruined.failure.message) == ([], NOT_FINITE)
    subject.check(theirs, other)
    subject.answer(engine, [ours])


def test_a_prompt_that_always_gives_nan_cannot_clear_a_prefix_that_serves_others():
    client, system = Client(), list(range(64))
    client.serve([*system, *range(100, 120)])
    client.runner.nan_after = 3
    ruined = client.submit([*system, *range(200, 240)])
    client.drain()
    assert ruined.failure.message == NOT_FINITE
    assert client.serve(ruined.request.tokens).cached == 64


def test_a_prompt_whose_scores_are_nan_fails(subject):
    engine = subject.engine()
    forward = engine.runner._part.forward
    engine.runner._part.forward = lambda *given: forward(*given).fill_(torch.nan)
    [answer] = run(engine, [request(PROMPTS[0], Sampling(0), prompt_logprobs=1)])
    assert (answer.prompt_scores, answer.outputs, answer.failure.message) == ([], [], NOT_FINITE)
