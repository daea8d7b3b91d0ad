"""The hidden states that scoring keeps stay within a budget, on a real model."""

from random import Random

import pytest

from tests.tiny import save_tiny_model
from tests.worker.real import Subject, check_score, request, run
from warmfleet.worker.protocol import Sampling
from warmfleet.worker.runner import hidden

BUDGET_BLOCKS = 16


@pytest.fixture
def subject(tmp_path, monkeypatch):
    subject = Subject(tmp_path, save_tiny_model(tmp_path), [])
    block_bytes = 16 * 4 * subject.model.config.hidden_size
    monkeypatch.setattr(hidden, "SLAB_BYTES", 4 * block_bytes)
    monkeypatch.setattr(hidden, "BUDGET_BYTES", BUDGET_BLOCKS * block_bytes)
    return subject


def score(subject, engine, prompts):
    answers = run(engine, [request(prompt, Sampling(0), prompt_logprobs=2) for prompt in prompts])
    for prompt, answer in zip(prompts, answers, strict=True):
        rows = subject.logprobs(tuple(prompt))[:-1]
        for row, token, found in zip(rows, prompt[1:], answer.prompt_scores, strict=True):
            check_score(row, token, found)
    return [answer.admitted.cached for answer in answers]


def prompt(seed, length=60):
    return [seed, *Random(seed).choices(range(200), k=length - 1)]


def test_the_oldest_prompts_lose_their_hidden_states_and_keep_their_kv(subject):
    engine = subject.engine()
    score(subject, engine, [prompt(seed) for seed in range(12)])
    assert engine.runner.hidden_store.num_bytes <= hidden.BUDGET_BYTES
    assert score(subject, engine, [prompt(11)]) == [59]
    assert subject.answer(engine, [prompt(1)])[0].admitted.cached == 59
    assert score(subject, engine, [prompt(0)]) == [0]


def test_a_prompt_larger_than_the_budget_is_scored_and_then_gives_the_room_back(subject):
    engine = subject.engine()
    score(subject, engine, [prompt(0, 25 * 16), prompt(1)])
    assert engine.runner.hidden_store.num_blocks <= BUDGET_BLOCKS
