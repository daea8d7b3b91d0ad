"""What is checked, the most telling first, and how many GiB of the GPU each check takes.

Each shape and type costs compilations, so checks share them where they can. Under the interpreter
the list is shorter, and the sizes are toys.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from triton.runtime.errors import OutOfResources

from benchmarks.gpu_check import attention_speed, incidents, kernels, quantized, timing
from benchmarks.gpu_check.common import (
    FULL_SIZE,
    GEMMA4_31B,
    GPT_OSS,
    HALF,
    LLAMA_8B,
    MIXTURE,
    QWEN3_06B,
    QWEN3_30B_A3B,
    QWEN35_27B,
    TOY,
    TOY_RECURRENT,
    TOY_WINDOWED,
    Figure,
    heads_of,
)
from benchmarks.gpu_check.defaults import serve_until_full
from benchmarks.gpu_check.engine import check_drafts, check_engine, check_mixed_steps
from benchmarks.gpu_check.engine_speed import compile_engine, engine_speed
from benchmarks.gpu_check.isolation import Check
from benchmarks.gpu_check.quantized import LAYOUTS
from benchmarks.gpu_check.session import Stage
from warmfleet.kernels.gpu.tuning import Tile
from warmfleet.kernels.interface import DeltaHeads, Heads, Routing
from warmfleet.worker.model.config import FULL, RECURRENT, SLIDING, ModelConfig, Quantization

LLAMA, SMALL = "Llama-3.1-8B", "Qwen3-0.6B"
# A layer's routing, its hidden size and its experts' width
QWEN_EXPERTS = Routing(128, 8), 2048, 768
GROUPED_EXPERTS = Routing(40, 6, "sigmoid", num_groups=5, top_groups=2), 1000, 330
DELTA_HEADS = DeltaHeads(16, 48, 128, 128, 4)
# Heads, and a window that the checks' prompts outgrow
ATTENTION_LAYERS = {
    "window layer, gpt-oss": (Heads(64, 8, 64), 128),
    "window layer, Gemma-4-31B": (Heads(32, 16, 256), 100),
    "full layer, Gemma-4-31B": (Heads(32, 4, 512), 0),
}
# Each tile is one more compilation, so only these layouts take the larger ones.
EVERY_TILE = ("FP8 in blocks", "int4 in 32s")
# As many whole turns of their layers as leave room for a cache in 24 GB
TIMED_FAMILIES = {
    "Qwen3-30B-A3B, 8 of 48 layers": replace(QWEN3_30B_A3B, num_layers=8),
    "Qwen3.5-27B, 8 of 64 layers": replace(
        QWEN35_27B, num_layers=8, layer_types=(*[RECURRENT] * 3, FULL) * 2
    ),
    "Gemma-4-31B, 6 of 60 layers": replace(
        GEMMA4_31B, num_layers=6, layer_types=(*[SLIDING] * 5, FULL)
    ),
}


def stages() -> list[Stage]:
    if not FULL_SIZE:
        return [Stage([*_toys()], [*_toy_speed()])]
    return [
        Stage([*_as_served()], [*_targets()]),
        Stage([*_fitted(), *_other_types()], [*_families_speed(), *_quantized_speed()]),
        Stage([], [*_other_attention()]),
    ]


def _as_served() -> Iterator[Check]:
    """Each kind of layer in bfloat16. An engine's later checks find its kernels compiled."""
    recurrent, windowed = "Qwen3.5-27B", "gpt-oss with 4 experts"
    yield _engine("engine", check_engine, LLAMA, LLAMA_8B, 5)
    yield _engine("engine", check_engine, recurrent, QWEN35_27B, 8)
    yield _engine("engine", check_engine, windowed, GPT_OSS, 4)
    # In 16 bits, rounding may choose another expert than the float32 reference does.
    yield _engine("engine", check_engine, "32 experts", MIXTURE, 2, torch.float32)
    yield from _kernels(LLAMA, LLAMA_8B, HALF)
    yield Check(f"sampling, {LLAMA}", partial(kernels.check_pick, LLAMA_8B.vocab_size, 50), 3)
    yield Check("experts, Qwen3-30B-A3B", partial(_experts, *QWEN_EXPERTS, HALF), 2)
    yield Check(f"DeltaNet, {recurrent}", partial(kernels.check_recurrence, DELTA_HEADS, HALF))
    for name, (heads, window) in ATTENTION_LAYERS.items():
        yield Check(name, partial(kernels.check_window, heads, window, HALF))
    choices = f"{incidents.NUM_PROMPTS} prompts with n={incidents.NUM_CHOICES}"
    yield _engine(choices, incidents.check_many_choices, SMALL, QWEN3_06B, 3)
    yield _engine("mixed steps", check_mixed_steps, LLAMA, LLAMA_8B, 7)
    yield _engine("mixed steps", check_mixed_steps, recurrent, QWEN35_27B, 11)
    yield _engine("mixed steps", check_mixed_steps, windowed, GPT_OSS, 5)
    yield _engine("drafts", check_drafts, recurrent, QWEN35_27B, 11)
    yield _engine("drafts", check_drafts, windowed, GPT_OSS, 5)
    yield _engine("NaN fails one request", incidents.check_nan, windowed, GPT_OSS, 4)
    yield _engine("NaN fails one request", incidents.check_nan, recurrent, QWEN35_27B, 10)
    yield _engine("pull", incidents.check_pull, LLAMA, LLAMA_8B, 8)
    yield _engine("pull", incidents.check_pull, recurrent, QWEN35_27B, 10)


def _targets() -> Iterator[Check]:
    yield Check("this device", timing.limits, 3)
    yield Check(f"{LLAMA}, default sizes", partial(serve_until_full, LLAMA_8B), 19)
    yield Check(f"{LLAMA}, engine", partial(engine_speed, LLAMA_8B, True), 19)
    heads = heads_of(LLAMA_8B)
    yield _timed(LLAMA, partial(attention_speed.decode, heads), 7)
    yield _timed(LLAMA, partial(attention_speed.prefill, heads), 7)
    yield _timed(LLAMA, partial(attention_speed.shared_prefix, heads), 9.5)


def _fitted() -> Iterator[Check]:
    """The options that make a model fit. Ranks share a GPU if there is only one."""
    yield _engine("engine in int4", check_engine, SMALL, QWEN3_06B, 1, quantization="int4")
    yield _engine("engine with FP8 KV", check_engine, SMALL, QWEN3_06B, 1, kv_cache_dtype="fp8")
    is_shared = torch.cuda.device_count() < 2
    ranks: dict[str, Any] = {"tensor_parallel_size": 2, "one_device": is_shared}
    name = "two ranks on one GPU" if is_shared else "two GPUs"
    yield _engine(f"{name} in fp8", check_engine, SMALL, QWEN3_06B, 3, quantization="fp8", **ranks)
    yield _engine(name, check_engine, "Qwen3.5-27B", QWEN35_27B, 8, **ranks)
    # gpt-oss's width leaves a short last group, and a short last turn of each loop.
    for name, layout in LAYOUTS.items():
        sizes = (1, 13, 50, 300) if name in EVERY_TILE else (1, 13)
        check = partial(quantized.check_products, layout, 2880, 736, sizes, HALF)
        yield Check(f"products, {name}", check)
    for name in "MXFP4", "FP8 in blocks":
        check = partial(quantized.check_experts, LAYOUTS[name], 2880, 736, (1, 9, 300), HALF)
        yield Check(f"experts, {name}", check)
    heads = heads_of(LLAMA_8B)
    yield Check("FP8 KV, attention", partial(_attend, heads, HALF, fp8=True), 3)
    yield Check("FP8 KV, cache write", partial(kernels.check_fp8_store, heads, HALF))


def _other_types() -> Iterator[Check]:
    exact = torch.float32
    # Gemma's scores have no scale, so with random weights 16 bits would round them far apart.
    yield _engine("engine", check_engine, "Gemma-4-31B", GEMMA4_31B, 10, exact)
    yield _engine("engine", check_engine, SMALL, QWEN3_06B, 1, torch.float16)
    yield Check("experts, grouped sigmoid", partial(_experts, *GROUPED_EXPERTS, HALF))
    yield Check("attention, 14 heads of 64 over 2", partial(_attend, Heads(14, 2, 64), HALF), 5)
    for dtype in exact, torch.float16:
        yield from _kernels(f"{SMALL}, {_name(dtype)}", QWEN3_06B, dtype)
    yield Check("DeltaNet, float32", partial(kernels.check_recurrence, DELTA_HEADS, exact))
    for name, dtype in ("AWQ", torch.float16), ("NVFP4", exact):
        check = partial(quantized.check_products, LAYOUTS[name], 1000, 330, (1, 37), dtype)
        yield Check(f"products, {name}, {_name(dtype)}", check)


def _families_speed() -> Iterator[Check]:
    for name, shape in TIMED_FAMILIES.items():
        yield _timed_engine(f"{name}, engine", shape, 14)
    yield _timed_engine(f"{SMALL}, engine", QWEN3_06B, 4)


def _quantized_speed() -> Iterator[Check]:
    for name, layout in LAYOUTS.items():
        yield _timed(
            f"{LLAMA}, {name}", partial(quantized.speed, LLAMA_8B, layout, name in EVERY_TILE), 5
        )
    yield _timed_engine(f"{LLAMA} in fp8, engine", LLAMA_8B, 13, "fp8")
    yield _timed_engine(f"{LLAMA} in int4, engine", LLAMA_8B, 11, "int4")
    for name in "16 bits", "FP8 in blocks", "AWQ":
        measure = partial(quantized.experts_speed, *QWEN_EXPERTS, LAYOUTS.get(name))
        yield _timed(f"Qwen3-30B-A3B, {name}", measure, 4)


def _other_attention() -> Iterator[Check]:
    heads = heads_of(LLAMA_8B)
    for model, shape in ("Qwen3.5-27B", QWEN35_27B), ("Gemma-4-31B", GEMMA4_31B):
        yield _timed(model, partial(attention_speed.decode, heads_of(shape)), 11)
    yield _timed("Qwen3.5-27B", partial(attention_speed.prefill, heads_of(QWEN35_27B)), 7)
    yield _timed(f"{LLAMA}, FP8 KV", partial(attention_speed.decode_fp8, heads), 7)
    yield Check(LLAMA, partial(attention_speed.planning, heads))
    yield from _other_tiles(LLAMA, heads)


def _other_tiles(model: str, heads: Heads) -> Iterator[Check]:
    measures = (attention_speed.decode, attention_speed.prefill)
    for attempt, tiles in zip(measures, attention_speed.other_tiles(), strict=True):
        for tile in tiles:
            yield _timed(f"{model}, Tile{tuple(tile)}", partial(_try_tile, attempt, heads, tile), 7)


def _toys() -> Iterator[Check]:
    yield _engine("engine", check_engine, "toy", TOY, 1)
    yield from _kernels("toy", TOY, HALF)
    yield Check("sampling, toy", partial(kernels.check_pick, TOY.vocab_size, 1))
    yield Check("experts, toy", partial(_experts, Routing(4, 2), 24, 8, HALF))
    yield _engine("many choices", incidents.check_many_choices, "toy", TOY, 1)
    exact = torch.float32
    for name, shape in (
        ("mixture", MIXTURE),
        ("recurrent", TOY_RECURRENT),
        ("windows", TOY_WINDOWED),
    ):
        yield _engine("mixed steps", check_mixed_steps, name, shape, 1, exact)
        yield _engine("drafts", check_drafts, name, shape, 1, exact)
        yield _engine("NaN fails one request", incidents.check_nan, name, shape, 1, exact)
        yield _engine("pull", incidents.check_pull, name, shape, 1, exact)
    check = partial(quantized.check_products, LAYOUTS["AWQ"], 40, 8, (1, 13), HALF)
    yield Check("products, AWQ", check)


def _toy_speed() -> Iterator[Check]:
    heads = heads_of(TOY)
    yield Check("this device", timing.limits)
    yield Check("toy, default sizes", partial(serve_until_full, TOY))
    yield Check("toy, engine", partial(engine_speed, TOY, True))
    for measure in attention_speed.decode, attention_speed.prefill, attention_speed.shared_prefix:
        yield _timed("toy", partial(measure, heads), 1)
    yield _timed_engine("recurrent toy, engine", TOY_RECURRENT, 1)
    yield _timed("toy, AWQ", partial(quantized.speed, TOY, LAYOUTS["AWQ"], False), 1)
    yield _timed(
        "toy, AWQ", partial(quantized.experts_speed, Routing(4, 2), 24, 8, LAYOUTS["AWQ"]), 1
    )
    yield _timed("toy, FP8 KV", partial(attention_speed.decode_fp8, heads), 1)
    yield Check("toy", partial(attention_speed.planning, heads))
    yield from _other_tiles("toy", heads)


def _kernels(tag: str, shape: ModelConfig, dtype: torch.dtype) -> Iterator[Check]:
    heads, far_gib = heads_of(shape), 2 * dtype.itemsize + 0.5  # A pool of over 2**31 elements
    yield Check(f"attention, {tag}", partial(_attend, heads, dtype), far_gib)
    yield Check(f"rotary and cache write, {tag}", partial(_rotate, heads, dtype), far_gib)
    yield Check(f"norm, {tag}", partial(kernels.check_norm, shape.hidden_size, dtype))
    yield Check(f"gate, {tag}", partial(kernels.check_gate, shape.intermediate_size, dtype))


def _engine(
    what: str,
    check: Callable[..., float],
    model: str,
    shape: ModelConfig,
    gib: float,
    dtype: torch.dtype = HALF,
    **options: Any,
) -> Check:
    name = f"{what}, 3 layers of {model}" if FULL_SIZE else f"{what}, {model}"
    name += "" if dtype == HALF else f", {_name(dtype)}"
    return Check(name, partial(check, shape, dtype, **options), gib)


def _timed(name: str, measure: Callable[[], list[Figure]], gib: float) -> Check:
    return Check(name, measure, gib, Check(name, partial(timing.untimed, measure), gib))


def _timed_engine(
    name: str, shape: ModelConfig, gib: float, quantization: Quantization | None = None
) -> Check:
    ahead = Check(name, partial(compile_engine, shape, quantization), gib)
    return Check(name, partial(engine_speed, shape, False, quantization), gib, ahead)


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _attend(heads: Heads, dtype: torch.dtype, fp8: bool = False) -> float:
    names = kernels.SCENES if FULL_SIZE else ["mixed"]
    return max(kernels.check_attend(kernels.SCENES[name], heads, dtype, fp8) for name in names)


def _rotate(heads: Heads, dtype: torch.dtype) -> float:
    mixed, far = kernels.SCENES["mixed"], kernels.SCENES["64-bit offsets"]
    return max(
        kernels.check_rotate_and_store(mixed, heads, dtype, True),
        kernels.check_rotate_and_store(mixed, heads, dtype, True, heads.head_dim // 2),
        kernels.check_rotate_and_store(far, heads, dtype, False),
    )


def _experts(routing: Routing, hidden: int, width: int, dtype: torch.dtype) -> float:
    sizes = (1, 37, 700) if FULL_SIZE else (3,)
    return max(kernels.check_experts(routing, hidden, width, size, dtype) for size in sizes)


def _try_tile(
    measure: Callable[[Heads, Tile], list[Figure]], heads: Heads, tile: Tile
) -> list[Figure]:
    """A tile that is not in use has no target, and need not fit this GPU."""
    try:
        return [Figure(*figure[:3]) for figure in measure(heads, tile)]
    except OutOfResources:
        return [Figure("too large for this GPU", None, "")]
