"""What each way of sampling costs a decode step: `python -m benchmarks.sampling`.

It drives one engine directly. The ways take turns, and each is given its best round.
"""

from itertools import count
from time import perf_counter

import typer
from llguidance import LLMatcher
from tokenizers import Tokenizer

from benchmarks.servers import MODEL, download
from warmfleet.worker.build import build_engine
from warmfleet.worker.config import EngineConfig
from warmfleet.worker.engine import Engine
from warmfleet.worker.protocol import Request, Sampling, hash_blocks, root_hash

ROOT = root_hash("benchmark")
NUM_STEPS = 48
PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string"},
        "age": {"type": "integer"},
        "role": {"enum": ["cook", "pilot", "nurse"]},
        "hobbies": {"type": "array", "items": {"type": "string"}},
    },
    "required": ["name", "age", "role", "hobbies"],
    "additionalProperties": False,
}
PEOPLE = LLMatcher.grammar_from_json_schema({"type": "array", "items": PERSON, "minItems": 9})
GREEDY = Sampling(max_tokens=NUM_STEPS + 1)
WAYS = {
    "greedy": GREEDY,
    "temperature and top_p": GREEDY._replace(temperature=0.8, top_p=0.9),
    "with top_k and penalties": GREEDY._replace(
        temperature=0.8, top_p=0.9, top_k=20, repetition_penalty=1.05, presence_penalty=0.5
    ),
    "greedy with logprobs": GREEDY._replace(logprobs=5),
    "greedy with a JSON schema": GREEDY._replace(grammar=PEOPLE),
}

_request_ids = count()


def seconds_per_step(engine: Engine, prompts: list[list[int]], sampling: Sampling) -> float:
    """The mean over the steps in which every prompt has a token."""
    for seed, tokens in enumerate(prompts):
        hashes = hash_blocks(ROOT, tokens, engine.capacity.block_size)
        engine.submit(
            Request(next(_request_ids), ROOT, tokens, hashes, sampling._replace(seed=seed))
        )
    ends = []
    while engine.busy:
        if len(engine.step(perf_counter()).outputs) == len(prompts):
            ends.append(perf_counter())
    return (ends[-1] - ends[0]) / (len(ends) - 1)


def main(model: str = MODEL, rounds: int = 5, gpu: bool = False) -> None:
    folder = download(model)
    engine = build_engine(EngineConfig(folder, "cuda" if gpu else "cpu", cache_tokens=16_384))
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    for num_requests in (1, 16):
        texts = [f"Team {n} has these people, listed in JSON:\n" for n in range(num_requests)]
        prompts = [tokenizer.encode(text).ids for text in texts]
        times = [
            {way: seconds_per_step(engine, prompts, sampling) for way, sampling in WAYS.items()}
            for _ in range(rounds)
        ]
        best = {way: min(each[way] for each in times) for way in WAYS}
        for way, seconds in best.items():
            step_ms, speed = 1000 * seconds, best["greedy"] / seconds
            print(
                f"{num_requests:3} x {way:28}{step_ms:7.2f} ms a step{speed:7.0%} of greedy's speed"
            )


if __name__ == "__main__":
    typer.run(main)
