"""How much sooner a cached prompt gets its first token: `python -m benchmarks.cache_hits`.

It drives one engine directly, whose device cache has room for one prompt and not for two.
"""

from itertools import count, pairwise
from random import Random
from statistics import median
from time import perf_counter

import typer

from benchmarks.servers import MODEL, download
from warmfleet.worker.build import build_engine
from warmfleet.worker.config import EngineConfig
from warmfleet.worker.engine import Engine
from warmfleet.worker.model.config import ModelConfig
from warmfleet.worker.protocol import Admitted, Request, Sampling, hash_blocks, root_hash

ROOT = root_hash("benchmark")

_request_ids = count()


def first_token(engine: Engine, tokens: list[int]) -> tuple[float, Admitted]:
    """The seconds from hashing a prompt to its first token, and the hit that it had."""
    start = perf_counter()
    hashes = hash_blocks(ROOT, tokens, engine.capacity.block_size)
    engine.submit(Request(next(_request_ids), ROOT, tokens, hashes, Sampling(max_tokens=1)))
    admitted = []
    while engine.busy:
        admitted += engine.step(perf_counter()).admitted
    return perf_counter() - start, admitted[0]


def main(model: str = MODEL, prompt_tokens: int = 4000, rounds: int = 3, gpu: bool = False) -> None:
    folder = download(model)
    config = EngineConfig(
        folder,
        device="cuda" if gpu else "cpu",
        cache_tokens=prompt_tokens + 32,
        host_cache_tokens=3 * prompt_tokens,
    )
    engine, vocabulary = build_engine(config), range(ModelConfig.load(folder).vocab_size)
    prompts = [Random(seed).choices(vocabulary, k=prompt_tokens) for seed in range(rounds + 1)]
    first_token(engine, prompts[0])
    runs: dict[str, list[tuple[float, Admitted]]] = {"cold": [], "repeated": [], "host tier": []}
    for earlier, prompt in pairwise(prompts):  # Each prompt pushes the one before to the host.
        runs["cold"].append(first_token(engine, prompt))
        runs["repeated"].append(first_token(engine, prompt))
        runs["host tier"].append(first_token(engine, earlier))
        first_token(engine, prompt)
    cold_s = median(seconds for seconds, _ in runs["cold"])
    for name, results in runs.items():
        seconds, hit = median(seconds for seconds, _ in results), results[-1][1]
        print(
            f"{name:10}{1000 * seconds:9.1f} ms{cold_s / seconds:7.1f}x"
            f"   cached: {hit.device} on the device, {hit.host} on the host"
        )


if __name__ == "__main__":
    typer.run(main)
