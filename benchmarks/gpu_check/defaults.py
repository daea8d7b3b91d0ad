"""A worker as it starts with no flag, until its cache is full and evicts to host memory."""

from time import perf_counter

from benchmarks.gpu_check.common import FULL_SIZE, GIB, HALF, Figure, require, require_within
from benchmarks.gpu_check.driver import (
    BLOCK_SIZE,
    GREEDY,
    Driver,
    Judge,
    configure,
    default_limits,
    engine_kernels,
    never_waiting,
    replaying,
    scored,
    start,
)
from benchmarks.gpu_check.engine_speed import LONG_PROMPT, prefill_rate
from warmfleet.worker.model.config import ModelConfig

MOST_PROMPTS = 32  # In one timing
# The same steps on the same bytes give the same result, wherever those bytes have been meanwhile.
REPEAT_TOLERANCE = 1e-3
TOY_SIZES = {"cache_tokens": 12 * BLOCK_SIZE, "host_cache_tokens": 48 * BLOCK_SIZE}


def serve_until_full(shape: ModelConfig) -> list[Figure]:
    config = configure(HALF, default_limits(), **({} if FULL_SIZE else TOY_SIZES))
    kernels, began = engine_kernels(), perf_counter()
    driver = start(shape, config, kernels)
    start_s, capacity = perf_counter() - began, driver.engine.capacity
    block_gib = driver.engine.runner.block_bytes / GIB  # type: ignore[attr-defined]
    prompt_blocks = -(-LONG_PROMPT // BLOCK_SIZE)
    num_fitting = capacity.num_blocks // prompt_blocks
    num_timed = max(min(MOST_PROMPTS, num_fitting - 2), 1)

    with never_waiting(config):
        prefill_rate(driver, 1)
        empty = [prefill_rate(driver, num_timed)]
        prompt = driver.text(4 * BLOCK_SIZE + 1)
        with replaying(config, kernels):
            cold, warm = _ask(driver, prompt), _ask(driver, prompt)
        _fill(driver, num_fitting + 1)
        full = prefill_rate(driver, num_timed)
        # Three prompts share steps, in blocks that others have just left.
        later = [_ask(driver, prompt), *_ask_together(driver)]
        # A card slows as it warms up, so the empty cache is timed on both sides of the full one.
        driver.engine.reset_cache()
        empty.append(prefill_rate(driver, num_timed))
    driver.stop()

    if capacity.num_host_blocks >= 2 * (num_timed + 4) * prompt_blocks:  # It had room to spare.
        assert driver.hits[later[0]].host, "nothing came back from host memory"
    if driver.hits[later[0]].cached == driver.hits[warm].cached:
        (tokens, logprobs), (again, found) = (scored(driver.outputs[it]) for it in (warm, later[0]))
        require(tokens == again, "a prompt's answer changed when it came back from host memory")
        require_within((found - logprobs).abs().max().item(), REPEAT_TOLERANCE)
    # The whole model would not fit in float32.
    error = Judge(shape, config, held_in=HALF).error(driver, [cold, warm, *later])

    def pool(name: str, num_blocks: int) -> Figure:
        return Figure(
            f"{name} of {num_blocks * BLOCK_SIZE:,} tokens", num_blocks * block_gib, "GiB"
        )

    share = 100 * full * len(empty) / sum(empty)
    host = "a host tier" if capacity.num_host_blocks else "NO host tier"
    return [
        Figure(f"start, with steps of {config.scheduler.max_batch_tokens:,} tokens", start_s, "s"),
        pool("cache", capacity.num_blocks),
        pool("host tier", capacity.num_host_blocks),
        Figure("answers before and after the cache filled", error, "worst logprob error"),
        Figure(f"prefill, full cache and {host}", share, "% of an empty one's", at_least=95),
    ]


def _ask(driver: Driver, prompt: list[int]) -> int:
    return driver.answer(prompt, GREEDY._replace(max_tokens=4))


def _ask_together(driver: Driver) -> list[int]:
    prompts = (driver.text(length * BLOCK_SIZE + 3) for length in (0, 1, 3))
    ids = [driver.submit(prompt, GREEDY._replace(max_tokens=4)) for prompt in prompts]
    driver.drain()
    return ids


def _fill(driver: Driver, num_prompts: int) -> None:
    for first in range(0, num_prompts, MOST_PROMPTS):
        prefill_rate(driver, min(MOST_PROMPTS, num_prompts - first))
