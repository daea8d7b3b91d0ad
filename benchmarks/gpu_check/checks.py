"""What is checked, in order. With no GPU the list is shorter, and the sizes are toys."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from triton.runtime.errors import OutOfResources

from benchmarks.gpu_check import attention_speed, engine, kernels
from benchmarks.gpu_check.common import DTYPES, HALF, LLAMA_8B, MODELS, ON_GPU, Figure, heads_of
from warmfleet.kernels.gpu.tuning import Tile
from warmfleet.kernels.interface import Heads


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
            yield Check(f"norm, {tag}", partial(_add_norm, shape.hidden_size, dtype))
            yield Check(f"gate, {tag}", partial(kernels.check_gate, shape.intermediate_size, dtype))
            yield Check(f"engine's logprobs, {tag}", partial(engine.check_engine, shape, dtype))
        repeats = 50 if ON_GPU else 1
        yield Check(f"sampling, {model}", partial(kernels.check_pick, shape.vocab_size, repeats))
    if ON_GPU:
        yield Check("attention, 14 heads of 64 over 2", partial(_attend, Heads(14, 2, 64), HALF))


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
    model, shape = next(iter(MODELS.items()))
    yield Check(model, partial(attention_speed.planning, heads_of(shape)))
    measures = (attention_speed.decode, attention_speed.prefill)
    for attempt, tiles in zip(measures, attention_speed.other_tiles(), strict=True):
        for tile in tiles:
            name = f"{model}, Tile{tuple(tile)}"
            yield Check(name, partial(_try_tile, attempt, heads_of(shape), tile))


def _attend(heads: Heads, dtype: torch.dtype) -> float:
    return max(kernels.check_attend(scene, heads, dtype) for scene in kernels.SCENES.values())


def _rotate(heads: Heads, dtype: torch.dtype) -> float:
    cases = [(kernels.SCENES["mixed"], True), (kernels.SCENES["64-bit offsets"], False)]
    return max(
        kernels.check_rotate_and_store(scene, heads, dtype, normed) for scene, normed in cases
    )


def _add_norm(width: int, dtype: torch.dtype) -> float:
    return max(kernels.check_add_norm(width, dtype, adds) for adds in (False, True))


def _try_tile(
    measure: Callable[[Heads, Tile], list[Figure]], heads: Heads, tile: Tile
) -> list[Figure]:
    """A tile that is not in use has no target, and need not fit this GPU."""
    try:
        return [Figure(*figure[:3]) for figure in measure(heads, tile)]
    except OutOfResources:
        return [Figure("too large for this GPU", None, "")]
