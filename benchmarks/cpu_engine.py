"""One CPU engine's speed, with no server around it: `python -m benchmarks.cpu_engine`."""

from itertools import count
from random import Random
from statistics import median
from time import perf_counter

import psutil
import typer

from benchmarks.servers import MODEL, download
from warmfleet.worker.build import build_engine
from warmfleet.worker.config import Dtype, EngineConfig
from warmfleet.worker.engine import Engine
from warmfleet.worker.model.config import KvCacheDtype, ModelConfig, Quantization
from warmfleet.worker.protocol import Request, Sampling, hash_blocks, root_hash

ROOT = root_hash("benchmark")
OUTPUT_TOKENS = 48
PREFILLS = [(512, 5), (4096, 1)]  # Prompt tokens, repeats
# Requests, the tokens that they share, and each one's own
DECODES = [(1, 0, 512), (4, 0, 512), (16, 0, 512), (16, 2000, 64), (1, 0, 4000)]

_request_ids = count()


def run(engine: Engine, prompts: list[list[int]], max_tokens: int) -> list[tuple[float, int]]:
    """Serve the prompts together. Return each step's seconds and its number of new tokens."""
    for tokens in prompts:
        hashes = hash_blocks(ROOT, tokens, engine.capacity.block_size)
        engine.submit(Request(next(_request_ids), ROOT, tokens, hashes, Sampling(max_tokens)))
    steps = []
    while engine.busy:
        start_s = perf_counter()
        progress = engine.step(start_s)
        steps.append((perf_counter() - start_s, len(progress.outputs)))
        assert not progress.failures, progress.failures
    return steps


def main(
    model: str = MODEL,
    dtype: Dtype = "bfloat16",
    threads: int | None = None,
    quantization: Quantization | None = None,
    kv_cache_dtype: KvCacheDtype = "auto",
) -> None:
    folder, rng = download(model), Random(0)
    vocabulary = range(ModelConfig.load(folder).vocab_size)
    start_s = perf_counter()
    engine = build_engine(
        EngineConfig(
            folder,
            dtype=dtype,
            num_threads=threads,
            cache_tokens=10_240,
            quantization=quantization,
            kv_cache_dtype=kv_cache_dtype,
        )
    )
    print(f"{'load and warm up':50}{perf_counter() - start_s:8.1f} s")
    for length, repeats in PREFILLS:
        runs = [run(engine, [rng.choices(vocabulary, k=length)], 1) for _ in range(repeats)]
        rate = length / median(sum(seconds for seconds, _ in steps) for steps in runs)
        print(f"{f'prefill {length}':50}{rate:8.0f} tokens/s")
    for batch, shared, own in DECODES:
        prefix = rng.choices(vocabulary, k=shared)
        prompts = [prefix + rng.choices(vocabulary, k=own) for _ in range(batch)]
        steps = run(engine, prompts, OUTPUT_TOKENS)
        rate = batch / median(seconds for seconds, drawn in steps if drawn == batch)
        name = f"decode {batch}, after {shared} shared and {own} own tokens"
        print(f"{name:50}{rate:8.0f} tokens/s")
    print(f"{'resident memory':50}{psutil.Process().memory_info().rss / 2**20:8.0f} MiB")


if __name__ == "__main__":
    typer.run(main)
