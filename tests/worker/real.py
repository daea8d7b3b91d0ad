"""Drive a real engine, on real tensors, until it has nothing left to do."""

from collections import defaultdict
from dataclasses import dataclass, field
from itertools import count

from warmfleet.worker.build import assemble_engine
from warmfleet.worker.config import EngineConfig, SchedulerConfig
from warmfleet.worker.protocol import Admitted, Failure, Request, Sampling, hash_blocks, root_hash

BLOCK_SIZE = 16
ROOT = root_hash("model")

_request_ids = count()


@dataclass
class Answer:
    admitted: Admitted | None = None
    failure: Failure | None = None
    prompt_scores: list = field(default_factory=list)
    outputs: list = field(default_factory=list)

    @property
    def tokens(self):
        return [output.token for output in self.outputs]


def engine_for(model, folder, cache_tokens=2048, host_cache_tokens=0, overlaps=False, **limits):
    config = EngineConfig(
        folder,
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
        for failure in progress.failures:
            answers[failure.request_id].failure = failure
    return [answers[each.id] for each in requests]
