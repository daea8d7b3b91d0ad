"""The whole engine, with graphs and overlap, against a float32 pass of the reference kernels.

Each check returns its worst logprob's distance from the reference's. The models are cut down, so
that several checks fit one GPU and share their compiled kernels.
"""

from contextlib import closing
from dataclasses import replace
from typing import Any

import torch

from benchmarks.gpu_check.common import DEVICE, FULL_SIZE, eager_tuning
from benchmarks.gpu_check.driver import (
    BLOCK_SIZE,
    GREEDY,
    ROOT,
    Driver,
    Judge,
    configure,
    engine_kernels,
    has_graphs,
    never_waiting,
    replaying,
    start,
)
from warmfleet.kernels.gpu.backend import TritonKernels
from warmfleet.kernels.reference import ReferenceKernels
from warmfleet.worker.config import EngineConfig, SchedulerConfig
from warmfleet.worker.model.config import ModelConfig
from warmfleet.worker.model.transformer import Transformer
from warmfleet.worker.model.weights import random_weights
from warmfleet.worker.protocol import Drafted
from warmfleet.worker.runner.graphs import MAX_TOKENS

NUM_LAYERS, VOCAB_SIZE = 3, 32_000
SMALL_STEPS = SchedulerConfig(
    BLOCK_SIZE, max_batch_tokens=2 * BLOCK_SIZE, max_running=8, eviction="lru"
)
# The lengths of the prompts that arrive together, while others decode
ARRIVALS = (
    [[2], [17], [33, 40], [200], [9] * 20, [300, 3, 250], [1000], [1100]]
    if FULL_SIZE
    else [[2], [3, 2], [9]]
)


def cut_down(shape: ModelConfig, max_model_len: int = 16 * BLOCK_SIZE) -> ModelConfig:
    return replace(
        shape,
        num_layers=min(shape.num_layers, NUM_LAYERS),
        vocab_size=min(shape.vocab_size, VOCAB_SIZE),
        max_model_len=max_model_len,
        window=shape.window and BLOCK_SIZE + 3,
    )


def small_config(
    shape: ModelConfig,
    dtype: torch.dtype,
    limits: SchedulerConfig,
    num_blocks: int,
    num_states: int,
    **options: Any,
) -> EngineConfig:
    """A pool for so many blocks and states, and a host tier eight times as large."""
    if shape.layer_types:
        model = Transformer(shape, random_weights(shape, dtype, DEVICE), ReferenceKernels())
        layout = model.layout(BLOCK_SIZE)
        num_blocks += num_states * (layout.recurrent_blocks + 3 * layout.row_blocks)
    num_tokens = num_blocks * BLOCK_SIZE
    sizes = {"cache_tokens": num_tokens, "host_cache_tokens": 8 * num_tokens}
    # The checks that run beside this one have been given their part of the GPU's memory.
    return configure(dtype, limits, gpu_memory_utilization=1.0, **sizes, **options)


def check_engine(shape: ModelConfig, dtype: torch.dtype, **options: Any) -> float:
    """The traffic has chunked prefill, a shared prefix, padding and a return from host memory.

    `options` are those of `EngineConfig`.
    """
    shape, kernels = cut_down(shape), TritonKernels(eager_tuning())
    config = small_config(shape, dtype, SMALL_STEPS, 13, 5, **options)
    driver = start(shape, config, kernels)
    with closing(driver.engine), never_waiting(config), replaying(config, kernels):
        (_evict_states if shape.layer_types else _evict_blocks)(driver)
    assert driver.host_hits, "nothing came back from host memory"
    driver.stop()
    return Judge(shape, config).error(driver)


def _evict_blocks(driver: Driver) -> None:
    system = driver.text(2 * BLOCK_SIZE + 1)
    driver.answer(system, GREEDY)
    for max_tokens in (6, 5, 5, 4, 4):
        driver.submit(system + driver.text(1), GREEDY._replace(max_tokens=max_tokens))
    driver.drain()
    driver.answer(driver.text(12 * BLOCK_SIZE + 1), GREEDY)  # Pushes all the others out.
    driver.answer(system + driver.text(2), GREEDY)


def _evict_states(driver: Driver) -> None:
    system, greedy = driver.text(2 * BLOCK_SIZE + 1), GREEDY._replace(max_tokens=3)
    for _ in range(3):
        driver.submit(system + driver.text(1), greedy)
    driver.drain()
    for _ in range(6):  # They push the others out.
        driver.answer(driver.text(3 * BLOCK_SIZE), greedy)
    driver.answer(driver.prompts[0], greedy)


def check_mixed_steps(shape: ModelConfig, dtype: torch.dtype) -> float:
    """Prompts of all sizes join running requests, in graphs from the smallest to the largest."""
    budget, kernels = MAX_TOKENS if FULL_SIZE else 2 * BLOCK_SIZE, engine_kernels()
    shape = cut_down(shape, 2 * budget)
    limits = replace(SMALL_STEPS, max_batch_tokens=budget, max_running=32 if FULL_SIZE else 4)
    config = small_config(shape, dtype, limits, 4 * budget // BLOCK_SIZE, 3 * limits.max_running)
    driver = start(shape, config, kernels)
    with never_waiting(config), replaying(config, kernels) as mixed:
        for lengths in ARRIVALS:
            for length in lengths:
                driver.submit(driver.text(length), GREEDY._replace(max_tokens=5))
            driver.step()
            driver.step()
        driver.drain()
    assert budget in mixed or not has_graphs(config, kernels), "the largest graph was not replayed"
    driver.stop()
    return Judge(shape, config).error(driver)


def check_drafts(shape: ModelConfig, dtype: torch.dtype) -> float:
    """Prompts come again, and draft from their first answers, of which one token is spoiled."""
    shape, kernels = cut_down(shape), engine_kernels()
    driver = start(shape, small_config(shape, dtype, SMALL_STEPS, 32, 32), kernels)
    drafts, greedy = driver.engine.scheduler.drafts, GREEDY._replace(max_tokens=14)
    assert drafts is not None
    prompts, checked = [driver.text(BLOCK_SIZE + extra) for extra in (1, 3)], list[Drafted]()
    with never_waiting(driver.config), replaying(driver.config, kernels):
        for prompt in prompts:
            answer = [it.token or 0 for it in driver.outputs[driver.answer(prompt, greedy)]]
            answer[9] = (answer[9] + 1) % shape.vocab_size
            driver.engine.reset_cache()
            drafts.answers.add(ROOT, prompt + answer)
            driver.submit(prompt, greedy)
            while driver.engine.busy:
                checked += driver.step().drafts
    assert any(it.num_accepted for it in checked), "no drafted token was accepted"
    driver.stop()
    return Judge(shape, driver.config).error(driver)
