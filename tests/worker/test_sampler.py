from random import Random

import pytest
import torch
from transformers import RepetitionPenaltyLogitsProcessor

from warmfleet.kernels.cpu import sampling as kernels
from warmfleet.worker.protocol import Sampling
from warmfleet.worker.sampling.sampler import Row, Sampler
from warmfleet.worker.step import Draw

VOCAB_SIZE = 50
PROMPT = [1, 2, 2, 3]


@pytest.fixture
def sampler(tmp_path):
    return Sampler(tmp_path, VOCAB_SIZE, torch.device("cpu"), kernels)


def row(sampling, output=(), sequence_id=0, choice=0):
    tokens = [*PROMPT, *output]
    return Row(Draw(sequence_id, choice, len(PROMPT), sampling), len(tokens), tokens)


def draw(sampler, logits, rows):
    return sampler.draw(logits.clone(), rows)[1].read()


def random_logits(num_rows, seed=0):
    return torch.randn(num_rows, VOCAB_SIZE, generator=torch.Generator().manual_seed(seed))


def test_a_draw_depends_on_seed_choice_and_position_but_not_on_the_batch(sampler):
    warm = Sampling(1, temperature=1.0)
    flat = torch.zeros(30, VOCAB_SIZE)
    for rows in (
        [row(warm._replace(seed=2**63 - 1 - n), sequence_id=n) for n in range(30)],
        [row(warm, sequence_id=n, choice=n) for n in range(30)],
        [row(warm, [0] * n, sequence_id=n) for n in range(30)],
    ):
        together = draw(sampler, flat, rows)
        assert len({drawn.token for drawn in together}) > 15
        assert together == [draw(sampler, flat[:1], [each])[0] for each in rows]


@pytest.mark.parametrize("repetition", [1.0, 1.4, 0.7])
def test_penalties_follow_their_definitions_and_survive_a_release(sampler, repetition):
    sampling = Sampling(
        60, presence_penalty=0.5, frequency_penalty=-0.25, repetition_penalty=repetition
    )
    random, output = Random(0), []
    for step in range(60):
        logits = random_logits(2, step)
        expected = RepetitionPenaltyLogitsProcessor(repetition)(
            torch.tensor([PROMPT + output]), logits[1:].clone()
        )[0]
        counts = torch.tensor(output, dtype=torch.int64).bincount(minlength=VOCAB_SIZE)
        expected += 0.25 * counts - 0.5 * (counts > 0)
        sampler.draw(logits, [row(Sampling(1), sequence_id=1), row(sampling, output)])
        torch.testing.assert_close(logits[1], expected)
        assert torch.equal(logits[0], random_logits(2, step)[0])
        output.append(random.randrange(12))
        if step % 25 == 24:
            sampler.release(0)


def test_rows_with_different_prompts_are_each_penalized_by_their_own(sampler):
    prompts, factors = [[5, 6, 5], [9], [1, 2, 3, 4]], [1.5, 1.0, 0.5]
    rows = [
        Row(Draw(n, 0, len(prompt), Sampling(1, repetition_penalty=factor)), len(prompt), prompt)
        for n, (prompt, factor) in enumerate(zip(prompts, factors, strict=True))
    ]
    logits, expected = torch.ones(3, VOCAB_SIZE), torch.ones(3, VOCAB_SIZE)
    expected[0, [5, 6]], expected[2, 1:5] = 1 / 1.5, 2
    sampler.draw(logits, rows)
    torch.testing.assert_close(logits, expected)


def test_logit_bias_forces_and_bans_tokens_in_its_own_row_only(sampler):
    logits = random_logits(1).repeat(4, 1)
    best, second = logits[0].topk(2).indices.tolist()
    biases = [[(7, 100.0)], [(best, -100.0)], [(VOCAB_SIZE + 7, 100.0)], []]
    rows = [row(Sampling(1, logit_bias=bias), sequence_id=n) for n, bias in enumerate(biases)]
    assert [drawn.token for drawn in draw(sampler, logits, rows)] == [7, second, best, best]


def test_stop_tokens_wait_for_min_tokens(sampler):
    sampling = Sampling(9, 1.0, min_tokens=2, stop_token_ids=[7], logit_bias=[(7, 100.0)])
    rows = [row(sampling, [0] * n, sequence_id=n) for n in range(4)]
    stopped = [drawn.token == 7 for drawn in draw(sampler, random_logits(4), rows)]
    assert stopped == [False, False, True, True]


def test_logprobs_ignore_every_setting_and_each_row_gets_its_own_count(sampler):
    logits = random_logits(4)
    changed = Sampling(1, 0.3, top_k=5, repetition_penalty=2.0, logit_bias=[(2, 100.0)])
    counts = [3, None, 0, VOCAB_SIZE + 10]
    rows = [row(changed._replace(logprobs=n), sequence_id=i) for i, n in enumerate(counts)]
    few, none, zero, every = draw(sampler, logits, rows)
    logprobs = logits.log_softmax(1)
    assert few.token == 2 and few.score.logprob == pytest.approx(logprobs[0, 2].item())
    assert [token for token, _ in few.score.top] == logprobs[0].topk(3).indices.tolist()
    assert none.score is None and zero.score.top == []
    assert len(every.score.top) == VOCAB_SIZE and dict(every.score.top)[2] == every.score.logprob


@pytest.mark.parametrize(
    "extreme",
    [
        {"temperature": 1e-30},
        {"temperature": 5e-324},
        {"temperature": 1e-9},
        {"temperature": 1.0, "top_p": 1e-9},
        {"temperature": 1.0, "top_p": 5e-324},
        {"temperature": 1.0, "min_p": 1.0},
        {"temperature": 1e300, "top_k": 1},
        {"temperature": 1e-6, "top_k": 2**63},
        {"temperature": 1e-6, "repetition_penalty": 1e300},
    ],
)
def test_extreme_settings_tend_to_greedy(sampler, extreme):
    logits = random_logits(20)
    logits[:, PROMPT] = -1.0
    rows = [row(Sampling(1, seed=n, **extreme), sequence_id=n) for n in range(20)]
    assert [drawn.token for drawn in draw(sampler, logits, rows)] == logits.argmax(1).tolist()


def test_a_vanishing_repetition_penalty_repeats_the_likeliest_seen_token(sampler):
    logits = random_logits(1)
    logits[0, [1, 2, 3]] = torch.tensor([0.1, 0.2, -0.3])
    [drawn] = draw(sampler, logits, [row(Sampling(1, 1.0, repetition_penalty=5e-324))])
    assert drawn.token == 2


def test_a_grammar_on_a_model_with_no_tokenizer_fails_only_its_own_row(sampler):
    logits = random_logits(2)
    rows = [row(Sampling(1, grammar='start: "a"')), row(Sampling(1), sequence_id=1)]
    failed, plain = draw(sampler, logits, rows)
    assert "tokenizer.json" in failed.error
    assert plain == (logits[1].argmax().item(), None, None)
