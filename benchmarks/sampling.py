"""What each way of sampling costs a decode step: `python -m benchmarks.sampling`.

Each way has an engine of its own. They take turns step by step, so that all meet the same noise.
"""

from itertools import count
from statistics import median
from time import perf_counter

import typer
from llguidance import LLMatcher
from tokenizers import Tokenizer

from benchmarks.servers import MODEL, download
from warmfleet.worker.build import build_engine
from warmfleet.worker.config import EngineConfig, SchedulerConfig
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


def time_steps(engines: dict[str, Engine], prompts: list[list[int]]) -> dict[str, float]:
    """Each way's mean seconds for a step, once every prompt has its first token."""
    for way, engine in engines.items():
        for seed, tokens in enumerate(prompts):
            hashes = hash_blocks(ROOT, tokens, engine.capacity.block_size)
            sampling = WAYS[way]._replace(seed=seed)
            engine.submit(Request(next(_request_ids), ROOT, tokens, hashes, sampling))
        while len(engine.step(perf_counter()).outputs) < len(prompts):
            assert engine.busy, f"{way} failed"
    seconds = dict.fromkeys(engines, 0.0)
    for _ in range(NUM_STEPS):
        for way, engine in engines.items():
            start = perf_counter()
            outputs = engine.step(start).outputs
            seconds[way] += (perf_counter() - start) / NUM_STEPS
            assert len(outputs) == len(prompts), f"{way} ended early"
    return seconds


def main(model: str = MODEL, rounds: int = 3) -> None:
    folder = download(model)
    config = EngineConfig(folder, cache_tokens=2048, scheduler=SchedulerConfig(draft_tokens=0))
    engines = {way: build_engine(config) for way in WAYS}
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    for num_requests in (1, 16):
        texts = [f"Team {n} has these people, listed in JSON:\n" for n in range(num_requests)]
        prompts = [tokenizer.encode(text).ids for text in texts]
        times = [time_steps(engines, prompts) for _ in range(rounds)]
        for way in WAYS:
            step_ms = 1000 * median(each[way] for each in times)
            speed = median(each["greedy"] / each[way] for each in times)
            print(f"{num_requests:3} x {way:28}{step_ms:7.2f} ms a step{speed:7.0%} of greedy's")


if __name__ == "__main__":
    typer.run(main)
