"""What a running engine must come through: NaN, thousands of choices at once, and a pull."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from benchmarks.gpu_check.common import DEVICE, FULL_SIZE, require, require_within
from benchmarks.gpu_check.driver import (
    BLOCK_SIZE,
    GREEDY,
    ROOT,
    Driver,
    Judge,
    configure,
    default_limits,
    engine_kernels,
    has_graphs,
    never_waiting,
    scored,
    start,
)
from benchmarks.gpu_check.engine import SMALL_STEPS, cut_down, small_config
from warmfleet.worker.build import assemble_engine
from warmfleet.worker.cache.exchange import ArrivingState
from warmfleet.worker.engine import Engine
from warmfleet.worker.model.config import ModelConfig
from warmfleet.worker.model.loader import EMBEDDING
from warmfleet.worker.model.transformer import Transformer
from warmfleet.worker.model.weights import random_weights
from warmfleet.worker.protocol import NOT_FINITE, Choice, hash_blocks

NUM_PROMPTS, NUM_CHOICES = (32, 128) if FULL_SIZE else (2, 3)
BUSY_CYCLES = 6 * 10**9  # Two seconds or more, at any GPU's clock


def check_nan(shape: ModelConfig, dtype: torch.dtype) -> float:
    """One token's embedding is NaN. Requests beside it, and later in its blocks, are unharmed."""
    shape, kernels = replace(cut_down(shape), tied_embeddings=False), engine_kernels()
    config = small_config(shape, dtype, SMALL_STEPS, 13, 8)
    weights, ruined = random_weights(shape, dtype, DEVICE), shape.vocab_size - 1

    def spoiled(name: str, size: tuple[int, ...]) -> Tensor:
        tensor = weights(name, size)
        if name == EMBEDDING:
            tensor[ruined] = torch.nan
        return tensor

    options: dict[str, Any] = {"overlaps": True, "graphs": has_graphs(config, kernels)}
    driver = Driver(
        assemble_engine(config, Transformer(shape, spoiled, kernels), **options), config, ruined
    )
    greedy = GREEDY._replace(max_tokens=4)
    with never_waiting(config):
        driver.submit(driver.text(3), greedy)
        driver.step()
        victim = driver.submit([*driver.text(2), ruined, *driver.text(BLOCK_SIZE)], greedy)
        driver.doomed[victim] = None
        driver.submit(driver.text(5), greedy)
        driver.drain()
        for length in 2, 12 * BLOCK_SIZE - 1:
            driver.answer(driver.text(length), greedy)
    driver.stop()
    failure = driver.doomed[victim]
    require(not driver.outputs[victim], "a request with NaN was given a token")
    require(failure and failure.message == NOT_FINITE, f"NaN was reported as {failure}")
    return Judge(shape, config).error(driver)


def check_many_choices(shape: ModelConfig, dtype: torch.dtype) -> float:
    """One step draws every choice from the whole vocabulary, in less memory than their logits."""
    shape = replace(cut_down(shape), vocab_size=shape.vocab_size)
    config = configure(dtype, default_limits(), cache_tokens=512 * BLOCK_SIZE, host_cache_tokens=0)
    driver = start(shape, replace(config, gpu_memory_utilization=1.0), engine_kernels())
    choices = [Choice(number) for number in range(NUM_CHOICES)]
    if FULL_SIZE:
        torch.cuda.reset_peak_memory_stats()
        idle = torch.cuda.memory_allocated()
    with never_waiting(config):
        for seed in range(NUM_PROMPTS):
            request = driver.request(driver.text(3), GREEDY._replace(temperature=1.0, seed=seed))
            driver.engine.submit(request._replace(choices=choices))
        driver.drain()
    if FULL_SIZE:
        grown = torch.cuda.max_memory_allocated() - idle
        all_logits = 4 * NUM_PROMPTS * NUM_CHOICES * shape.vocab_size
        assert grown < all_logits / 2, f"sampling took {grown / 1e9:.1f} GB"

    driver.stop()
    judge, errors = Judge(shape, config), []
    for request_id, prompt in driver.prompts.items():
        outputs = driver.outputs[request_id]
        assert sorted(it.choice for it in outputs) == list(range(NUM_CHOICES)), "choices are lost"
        tokens, found = scored(outputs)
        require(2 * len(set(tokens)) > NUM_CHOICES, "most choices drew the same token")
        errors.append(judge.logprobs(prompt, [])[0, tokens] - found)
    return require_within(torch.cat(errors).abs().max().item(), judge.tolerance)


def check_pull(shape: ModelConfig, dtype: torch.dtype) -> float:
    """One engine resumes prompts from another's blocks, and from its states if it has any.

    The first pull leaves nothing to allocate or load. The second must overtake a long kernel.
    """
    shape = cut_down(shape)
    config = small_config(shape, dtype, SMALL_STEPS, 32, 8)
    giver, taker = (start(shape, config, engine_kernels()) for _ in range(2))
    for beside in nullcontext, _long_kernel:
        prompt = giver.text(10 * BLOCK_SIZE + 1)
        with never_waiting(config):
            giver.answer(prompt, GREEDY)
            with beside():
                pulled = _pull(giver.engine, taker.engine, prompt[:-1])
            hit = taker.hits[taker.answer(prompt, GREEDY._replace(max_tokens=3))]
        assert 0 < pulled <= hit.cached, f"{pulled} tokens were pulled, and {hit.cached} hit"
    giver.stop()
    taker.stop()
    return Judge(shape, config).error(taker)


@contextmanager
def _long_kernel() -> Iterator[None]:
    """Keep the stream of the forward passes busy, and fail unless the body ends first."""
    if not FULL_SIZE:
        yield
        return
    torch.cuda._sleep(BUSY_CYCLES)
    (done := torch.cuda.Event()).record()
    yield
    require(not done.query(), "the pull waited for the stream of the forward passes")


def _pull(source: Engine, target: Engine, tokens: list[int]) -> int:
    """Move blocks through each engine's parcels, as the worker's server does."""
    if source.state_blocks:
        tokens = tokens[: source.resumable_tokens(ROOT, tokens)]
    sent, received = source.parcels[0], target.parcels[0]
    hashes, size = hash_blocks(ROOT, tokens, BLOCK_SIZE), sent.max_blocks
    for first in range(0, len(hashes), size):
        count, _ = source.export_blocks(ROOT, tokens, hashes, first, size, sent)
        received.fill(count, sent.take(count))
        target.import_blocks(ROOT, tokens, hashes, first, count, received, None)
    if source.state_blocks:
        state, first = ArrivingState(), 0
        while count := source.export_state(ROOT, tokens, first, size, sent)[0]:
            received.fill(count, sent.take(count))
            target.import_state_part(state, range(first, first := first + count), received)
        target.import_state(ROOT, tokens, hashes, state, None)
        target.cache.discard(state.root)
    return len(tokens)
