"""The whole engine's speed, with the token budget and the cache that this card gets by default."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from statistics import median
from time import perf_counter

from torch.profiler import ProfilerActivity, profile

from benchmarks.gpu_check.common import FULL_SIZE, HALF, Figure
from benchmarks.gpu_check.driver import (
    BLOCK_SIZE,
    Driver,
    configure,
    default_limits,
    engine_kernels,
    replaying,
    start,
)
from benchmarks.gpu_check.timing import copy_bytes_per_s, matmul_flops
from warmfleet.worker.config import EngineConfig
from warmfleet.worker.model.census import take_census
from warmfleet.worker.model.config import ModelConfig, Quantization
from warmfleet.worker.model.loader import EMBEDDING, Form
from warmfleet.worker.protocol import Sampling

NUM_RUNNING, LONG_PROMPT, NUM_STEPS = (64, 2048, 64) if FULL_SIZE else (2, 5, 2)
PROMPTS = (512, 256, 128, 64, 16) if FULL_SIZE else (2,)  # The batch takes the first that fits.
CACHED, NEW, NUM_TURNS = (4096, 32, 9) if FULL_SIZE else (8, 2, 1)
MAX_TOKENS = 3 * NUM_STEPS + 2


def engine_speed(
    shape: ModelConfig, has_targets: bool = False, quantization: Quantization | None = None
) -> list[Figure]:
    bandwidth, flops = copy_bytes_per_s(), matmul_flops()
    token_bytes, token_flops = token_costs(shape, quantization)
    config, kernels = _config(quantization), engine_kernels()
    driver = start(shape, config, kernels)
    with replaying(config, kernels):
        driver.answer(driver.text(NEW), Sampling(max_tokens=3))

    room = driver.engine.capacity.num_blocks * BLOCK_SIZE // NUM_RUNNING - MAX_TOKENS - BLOCK_SIZE
    length = next((it for it in PROMPTS if it <= room), PROMPTS[-1])
    with _decoding(driver, [driver.text(PROMPTS[0])], Sampling(MAX_TOKENS)):
        alone = _decode_rate(driver)
    first_token_s, step_s = _cached_prompt(driver)
    prefill_rate(driver, 1)
    prefill = prefill_rate(driver, NUM_RUNNING // 4 or 1)
    prompts = [driver.text(length) for _ in range(NUM_RUNNING)]
    with _decoding(driver, prompts, Sampling(MAX_TOKENS, temperature=0.7, top_p=0.9)):
        together = _decode_rate(driver)
        gaps, span = _gaps(driver)

    decode_share, prefill_share = alone * token_bytes / bandwidth, prefill * token_flops / flops
    cached = f"first token, {NEW} new after {CACHED:,} cached"
    batch, long_gaps = f"{NUM_RUNNING} requests of {length}", [gap for gap in gaps if gap > 10]
    figures = [
        Figure("one request", alone, "tokens/s"),
        Figure("one request", 100 * decode_share, "% of the weights' rate", at_least=80),
        Figure(cached, 1e3 * first_token_s, "ms"),
        Figure(cached, first_token_s / step_s, "x a decode step", under=1.5),
        Figure("prefill", prefill, "tokens/s"),
        Figure("prefill", 100 * prefill_share, "% of the product's rate", at_least=75),
        Figure(batch, together, "tokens/s"),
        Figure(batch, 100 * sum(gaps) / span, "% idle", under=5),
        Figure(batch, 100 * sum(long_gaps) / span, "% idle in gaps over 10 us"),
    ]
    return figures if has_targets else [Figure(*figure[:3]) for figure in figures]


def compile_engine(shape: ModelConfig, quantization: Quantization | None = None) -> None:
    """A start with next to no cache and no graphs, whose warm-up compiles a timing's kernels."""
    config = replace(_config(quantization), cache_tokens=2 * CACHED, gpu_memory_utilization=1.0)
    start(shape, replace(config, enforce_eager=True), engine_kernels())


def token_costs(shape: ModelConfig, quantization: Quantization | None) -> tuple[float, float]:
    """The bytes of weights that a lone token reads, and a prompt token's operations.

    Attention is not counted, nor the rest of the last layer, which only a prompt's end needs.
    """
    census, options = take_census(shape, None, Form(quantization)), shape.options
    num_experts = options.get("num_experts") or options.get("num_local_experts", 1)
    last, num_bytes, flops = f"model.layers.{shape.num_layers - 1}.", 0.0, 0.0
    for name, (plain, quantized) in census.footprints.items():
        share = options["num_experts_per_tok"] / num_experts if ".experts." in name else 1
        if name != EMBEDDING or census.tied:
            num_bytes += share * (plain * HALF.itemsize + quantized)
        is_skipped = name.startswith(last) and (".mlp." in name or ".o_proj." in name)
        if ".layers." in name and not is_skipped:
            flops += share * 2 * math.prod(census.shapes[name])
    return num_bytes, flops


def prefill_rate(driver: Driver, num_prompts: int) -> float:
    prompts = (driver.text(LONG_PROMPT) for _ in range(num_prompts))
    requests = [driver.request(prompt, Sampling(max_tokens=1)) for prompt in prompts]
    began = perf_counter()
    for request in requests:
        driver.engine.submit(request)
    driver.drain()
    return num_prompts * LONG_PROMPT / (perf_counter() - began)


def _config(quantization: Quantization | None) -> EngineConfig:
    limits = replace(default_limits(), max_running=NUM_RUNNING, draft_tokens=0)
    sizes = {"cache_tokens": None if FULL_SIZE else 32 * BLOCK_SIZE, "host_cache_tokens": 0}
    return configure(HALF, limits, quantization=quantization, **sizes)


@contextmanager
def _decoding(driver: Driver, prompts: list[list[int]], sampling: Sampling) -> Iterator[None]:
    ids = [driver.submit(prompt, sampling) for prompt in prompts]
    while any(len(driver.outputs[request_id]) < 2 for request_id in ids):
        driver.step()
    yield
    assert driver.engine.load().num_running == len(ids), "the batch shrank while timed"
    for request_id in ids:
        driver.engine.abort(request_id)
    driver.drain()


def _decode_rate(driver: Driver) -> float:
    began = perf_counter()
    num_tokens = sum(len(driver.step().outputs) for _ in range(NUM_STEPS))
    return num_tokens / (perf_counter() - began)


def _cached_prompt(driver: Driver) -> tuple[float, float]:
    """Return the time to a turn's first token on an idle engine, and a decode step's after it."""
    prompt, times = driver.text(CACHED), []
    driver.answer(prompt, Sampling(max_tokens=1))
    for _ in range(NUM_TURNS):
        prompt = prompt + driver.text(NEW)
        request = driver.request(prompt, Sampling(max_tokens=2))
        began = perf_counter()
        driver.engine.submit(request._replace(marks=[len(prompt)]))
        while not driver.outputs[request.id]:
            driver.step()
        times.append(perf_counter() - began)
        driver.drain()
    assert len(prompt) - driver.hits[request.id].cached <= NEW + BLOCK_SIZE, "it was not cached"
    with _decoding(driver, [prompt], Sampling(MAX_TOKENS)):
        return median(times), 1 / _decode_rate(driver)


def _gaps(driver: Driver) -> tuple[list[float], float]:
    """Profile some steps. Return the gaps in the device's work and their span, in microseconds."""
    activity = ProfilerActivity.CUDA if FULL_SIZE else ProfilerActivity.CPU
    with profile(activities=[activity]) as trace:
        for _ in range(NUM_STEPS // 2):
            driver.step()
    events = (event for event in trace.events() if event.device_type.name == activity.name)
    spells = sorted((event.time_range.start, event.time_range.end) for event in events)
    assert spells, "the profiler saw no work on the device"
    spells = spells[len(spells) // 4 :]  # The queue ran dry while the profiler started.
    gaps, busy_until = [], spells[0][0]
    for began, end in spells:
        gaps.append(max(began - busy_until, 0))
        busy_until = max(busy_until, end)
    return gaps, busy_until - spells[0][0]
