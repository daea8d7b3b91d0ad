"""Drive a real engine, on real tensors, until it has nothing left to do."""

from collections import defaultdict
from dataclasses import dataclass, field
from functools import cache
from itertools import count

import pytest
import torch

from warmfleet.kernels.cpu.backend import CpuKernels
from warmfleet.worker.build import assemble_engine
from warmfleet.worker.config import EngineConfig, SchedulerConfig
from warmfleet.worker.model.config import ModelConfig
from warmfleet.worker.model.transformer import Transformer
from warmfleet.worker.model.weights import load_weights
from warmfleet.worker.protocol import Admitted, Failure, Request, Sampling, hash_blocks, root_hash

BLOCK_SIZE = 16
ROOT = root_hash("model")
GREEDY = Sampling(max_tokens=8, logprobs=2)

_request_ids = count()


@dataclass
class Answer:
    admitted: Admitted | None = None
    failure: Failure | None = None
    prompt_scores: list = field(default_factory=list)
    outputs: list = field(default_factory=list)
    drafts: list = field(default_factory=list)

    @property
    def tokens(self):
        return [output.token for output in self.outputs]


def engine_for(model, folder, cache_tokens=2048, host_cache_tokens=0, overlaps=False, **limits):
    config = EngineConfig(
        folder,
        device=model.device.type,
        dtype="float32",
        cache_tokens=cache_tokens,
        host_cache_tokens=host_cache_tokens,
        scheduler=SchedulerConfig(block_size=BLOCK_SIZE, **limits),
    )
    return assemble_engine(config, model, overlaps=overlaps)


def request(tokens, sampling: Sampling, **fields):
    hashes = hash_blocks(ROOT, tokens, BLOCK_SIZE)
    return Request(next(_request_ids), ROOT, list(tokens), hashes, sampling, **fields)


def run(engine, requests) -> list[Answer]:
    answers = defaultdict(Answer)
    for each in requests:
        engine.submit(each)
    while engine.busy:
        progress = engine.step(0.0)
        for admitted in progress.admitted:
            answers[admitted.request_id].admitted = admitted
        for scores in progress.prompt_scores:
            answers[scores.request_id].prompt_scores += scores.scores
        for output in progress.outputs:
            answers[output.request_id].outputs.append(output)
        for drafted in progress.drafts:
            answers[drafted.request_id].drafts.append(drafted)
        for failure in progress.failures:
            answers[failure.request_id].failure = failure
    return [answers[each.id] for each in requests]


class Subject:
    """A model as we run it and as transformers does, with some prompts."""

    def __init__(self, folder, reference, prompts, kernels=None):
        kernels = kernels or CpuKernels(2)
        weights = load_weights(folder, torch.float32, getattr(kernels, "device", "cpu"))
        self.model = Transformer(ModelConfig.load(folder), weights, kernels)
        self.folder, self.reference, self.prompts = folder, reference, prompts
        self.logprobs = cache(self._logprobs)

    def engine(self, **options):
        return engine_for(self.model, self.folder, **options)

    @torch.inference_mode()
    def _logprobs(self, tokens):
        return self.reference(torch.tensor([tokens])).logits[0].log_softmax(-1)

    def check(self, prompt, answer, num_tokens=GREEDY.max_tokens):
        assert len(answer.outputs) == num_tokens
        rows = self.logprobs((*prompt, *answer.tokens))[len(prompt) - 1 : -1]
        for row, output in zip(rows, answer.outputs, strict=True):
            assert row.max() - row[output.token] < 1e-4
            check_score(row, output.token, output.score)

    def answer(self, engine, prompts, sampling=GREEDY, **fields):
        answers = run(engine, [request(prompt, sampling, **fields) for prompt in prompts])
        for prompt, answer in zip(prompts, answers, strict=True):
            self.check(prompt, answer, sampling.max_tokens)
        return answers


def check_score(row, token, score):
    assert score.logprob == pytest.approx(row[token].item(), abs=1e-3)
    assert [value for _, value in score.top] == pytest.approx(row.topk(2)[0].tolist(), abs=1e-3)
    for other, value in score.top:
        assert value == pytest.approx(row[other].item(), abs=1e-3)
        assert other != token or value == score.logprob
