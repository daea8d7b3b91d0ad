"""What is checked, in order. With no GPU the list is shorter, and the sizes are toys."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from triton.runtime.errors import OutOfResources

from benchmarks.gpu_check import attention_speed, engine, kernels, quantized
from benchmarks.gpu_check.common import (
    DTYPES,
    GEMMA4_31B,
    HALF,
    LLAMA_8B,
    MIXTURE,
    MODELS,
    ON_GPU,
    QWEN3_06B,
    QWEN35_27B,
    Figure,
    heads_of,
)
from benchmarks.gpu_check.quantized import LAYOUTS
from warmfleet.kernels.gpu.tuning import Tile
from warmfleet.kernels.interface import DeltaHeads, Heads, Routing

# A layer's routing, its hidden size and its experts' width
EXPERT_LAYERS = (
    {
        "Qwen3-30B-A3B": (Routing(128, 8), 2048, 768),
        "grouped sigmoid": (Routing(40, 6, "sigmoid", num_groups=5, top_groups=2), 1000, 330),
    }
    if ON_GPU
    else {"toy": (Routing(4, 2), 24, 8)}
)
# Heads, and a window that the checks' prompts outgrow
ATTENTION_LAYERS = {
    "window layer, gpt-oss": (Heads(64, 8, 64), 128),
    "window layer, Gemma-4-31B": (Heads(32, 16, 256), 100),
    "full layer, Gemma-4-31B": (Heads(32, 4, 512), 0),
}
# Each tile is one more compilation, so only these layouts take the larger ones.
EVERY_TILE = ("FP8 in blocks", "int4 in 32s")


class Check(NamedTuple):
    name: str
    run: Callable[[], Any]


def correctness() -> Iterator[Check]:
    """Each returns its worst error."""
    for model, shape in MODELS.items():
        for dtype in DTYPES if ON_GPU else [HALF]:
            heads, tag = heads_of(shape), f"{model}, {str(dtype).removeprefix('torch.')}"
            yield Check(f"attention, {tag}", partial(_attend, heads, dtype))
            yield Check(f"rotary and cache write, {tag}", partial(_rotate, heads, dtype))
            yield Check(f"norm, {tag}", partial(kernels.check_norm, shape.hidden_size, dtype))
            yield Check(f"gate, {tag}", partial(kernels.check_gate, shape.intermediate_size, dtype))
            yield Check(f"engine's logprobs, {tag}", partial(engine.check_engine, shape, dtype))
        repeats = 50 if ON_GPU else 1
        yield Check(f"sampling, {model}", partial(kernels.check_pick, shape.vocab_size, repeats))
    for dtype in DTYPES if ON_GPU else [HALF]:
        tag = str(dtype).removeprefix("torch.")
        for model, layer in EXPERT_LAYERS.items():
            yield Check(f"experts, {model}, {tag}", partial(_experts, *layer, dtype))
    # In 16 bits, rounding may choose another expert than the float32 reference does.
    yield Check("engine's logprobs, mixture", partial(engine.check_engine, MIXTURE, torch.float32))
    if ON_GPU:
        yield Check("attention, 14 heads of 64 over 2", partial(_attend, Heads(14, 2, 64), HALF))
        yield from _with_states()
    yield from _quantized()
    yield from _fitted()


def _quantized() -> Iterator[Check]:
    """In gpt-oss's width, which leaves a short last group and a short last turn of each loop."""
    shape = (2880, 736) if ON_GPU else (40, 8)
    for name, layout in LAYOUTS.items():
        sizes = (1, 13, 50, 300) if ON_GPU and name in EVERY_TILE else (1, 13)
        check = partial(quantized.check_products, layout, *shape, sizes, HALF)
        yield Check(f"products, {name}", check)
    if not ON_GPU:
        return
    for name, dtype in ("AWQ", torch.float16), ("NVFP4", torch.float32):
        check = partial(quantized.check_products, LAYOUTS[name], 1000, 330, (1, 37), dtype)
        yield Check(f"products, {name}, {str(dtype).removeprefix('torch.')}", check)
    for name in "MXFP4", "FP8 in blocks":
        check = partial(quantized.check_experts, LAYOUTS[name], 2880, 736, (1, 9, 300), HALF)
        yield Check(f"experts, {name}", check)
    heads = heads_of(LLAMA_8B)
    yield Check("FP8 KV, attention", partial(_attend, heads, HALF, fp8=True))
    yield Check("FP8 KV, cache write", partial(kernels.check_fp8_store, heads, HALF))


def _fitted() -> Iterator[Check]:
    """The engine with the options that make a model fit. Ranks share a GPU if there is only one."""
    if not ON_GPU:
        return
    check = partial(engine.check_engine, QWEN3_06B, HALF)
    yield Check("engine's logprobs, int4", partial(check, quantization="int4"))
    yield Check("engine's logprobs, FP8 KV", partial(check, kv_cache_dtype="fp8"))
    is_shared = torch.cuda.device_count() < 2
    ranks = {"tensor_parallel_size": 2, "one_device": is_shared}
    name = "two ranks on one GPU" if is_shared else "two GPUs"
    yield Check(f"{name}, Qwen3-0.6B in fp8", partial(check, quantization="fp8", **ranks))
    yield Check(f"{name}, Qwen3.5", partial(engine.check_engine, QWEN35_27B, HALF, **ranks))


def _with_states() -> Iterator[Check]:
    for dtype in torch.float32, HALF:
        tag, delta = str(dtype).removeprefix("torch."), DeltaHeads(16, 48, 128, 128, 4)
        yield Check(
            f"DeltaNet, Qwen3.5-27B, {tag}", partial(kernels.check_recurrence, delta, dtype)
        )
        for name, (heads, window) in ATTENTION_LAYERS.items():
            yield Check(f"{name}, {tag}", partial(kernels.check_window, heads, window, dtype))
    # Gemma's scores have no scale, so with random weights 16 bits would round them far apart.
    for model, shape, dtype in (
        ("Qwen3.5", QWEN35_27B, HALF),
        ("Gemma-4", GEMMA4_31B, torch.float32),
    ):
        yield Check(f"engine's logprobs, {model}", partial(engine.check_engine, shape, dtype))


def speed() -> Iterator[Check]:
    """Each returns figures."""
    yield Check("this device", attention_speed.limits)
    for model, shape in MODELS.items():
        for measure in (
            attention_speed.decode,
            attention_speed.prefill,
            attention_speed.shared_prefix,
        ):
            yield Check(model, partial(measure, heads_of(shape)))
        yield Check(model, partial(engine.engine_speed, shape, shape is LLAMA_8B or not ON_GPU))
    if ON_GPU:
        for model, shape in ("Qwen3.5-27B", QWEN35_27B), ("Gemma-4-31B", GEMMA4_31B):
            yield Check(model, partial(attention_speed.decode, heads_of(shape)))
        yield Check("Qwen3.5-27B", partial(attention_speed.prefill, heads_of(QWEN35_27B)))
    model, shape = next(iter(MODELS.items()))
    yield Check(f"{model}, FP8 KV", partial(attention_speed.decode_fp8, heads_of(shape)))
    for name, layout in list(LAYOUTS.items())[: None if ON_GPU else 1]:
        yield Check(f"{model}, {name}", partial(quantized.speed, shape, layout, name in EVERY_TILE))
    mixture, layer = next(iter(EXPERT_LAYERS.items()))
    for name in ("16 bits", "FP8 in blocks", "AWQ") if ON_GPU else ["AWQ"]:
        yield Check(
            f"{mixture}, {name}", partial(quantized.experts_speed, *layer, LAYOUTS.get(name))
        )
    for quantization in ("fp8", "int4") if ON_GPU else ():
        yield Check(
            f"{model} in {quantization}", partial(engine.quantized_speed, shape, quantization)
        )
    yield Check(model, partial(attention_speed.planning, heads_of(shape)))
    measures = (attention_speed.decode, attention_speed.prefill)
    for attempt, tiles in zip(measures, attention_speed.other_tiles(), strict=True):
        for tile in tiles:
            name = f"{model}, Tile{tuple(tile)}"
            yield Check(name, partial(_try_tile, attempt, heads_of(shape), tile))


def _attend(heads: Heads, dtype: torch.dtype, fp8: bool = False) -> float:
    return max(kernels.check_attend(scene, heads, dtype, fp8) for scene in kernels.SCENES.values())


def _rotate(heads: Heads, dtype: torch.dtype) -> float:
    mixed, far = kernels.SCENES["mixed"], kernels.SCENES["64-bit offsets"]
    return max(
        kernels.check_rotate_and_store(mixed, heads, dtype, True),
        kernels.check_rotate_and_store(mixed, heads, dtype, True, heads.head_dim // 2),
        kernels.check_rotate_and_store(far, heads, dtype, False),
    )


def _experts(routing: Routing, hidden: int, width: int, dtype: torch.dtype) -> float:
    sizes = (1, 37, 700) if ON_GPU else (3,)
    return max(kernels.check_experts(routing, hidden, width, size, dtype) for size in sizes)


def _try_tile(
    measure: Callable[[Heads, Tile], list[Figure]], heads: Heads, tile: Tile
) -> list[Figure]:
    """A tile that is not in use has no target, and need not fit this GPU."""
    try:
        return [Figure(*figure[:3]) for figure in measure(heads, tile)]
    except OutOfResources:
        return [Figure("too large for this GPU", None, "")]
