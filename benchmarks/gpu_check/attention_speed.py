"""Attention's speed, beside the memory's and PyTorch's flash attention."""

import math
from collections.abc import Callable
from functools import partial
from timeit import repeat

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right

from benchmarks.gpu_check.common import (
    DEVICE,
    FULL_SIZE,
    HALF,
    Figure,
    Share,
    eager_tuning,
    make_batch,
    noise,
    require_close,
)
from benchmarks.gpu_check.timing import copy_bytes_per_s, seconds
from warmfleet.kernels.gpu.attention import attend
from warmfleet.kernels.gpu.backend import TritonKernels
from warmfleet.kernels.gpu.plan import PaddedPlans, make_plan
from warmfleet.kernels.gpu.tuning import Tile, Tuning
from warmfleet.kernels.interface import Batch, Heads
from warmfleet.kernels.quantized import FP8
from warmfleet.kernels.reference import ReferenceKernels

BLOCK_SIZE = 16
# Layers take turns, so that the L2 cache does not hold a layer's KV from the time before.
NUM_LAYERS = 4 if FULL_SIZE else 1
NUM_REQUESTS, CONTEXT, SHARED, TAIL = (64, 4096, 8192, 128) if FULL_SIZE else (4, 32, 32, 3)
PREFILLS = [(0, 4096), (100_000, 101_000)] if FULL_SIZE else [(0, 20), (40, 45)]


def decode(heads: Heads, narrow: Tile | None = None) -> list[Figure]:
    tuning = _tuning()._replace(narrow=narrow or _tuning().narrow)
    batch = make_batch([(CONTEXT - 1, CONTEXT)] * NUM_REQUESTS, BLOCK_SIZE)
    num_bytes = NUM_REQUESTS * CONTEXT * 2 * heads.num_kv_heads * heads.head_dim * HALF.itemsize
    share = num_bytes / _time_decode(batch, heads, tuning) / copy_bytes_per_s()
    name = f"decode attention, {NUM_REQUESTS} x {CONTEXT:,}"
    return [Figure(name, 100 * share, "% of copy bandwidth", at_least=85)]


def decode_fp8(heads: Heads) -> list[Figure]:
    batch = make_batch([(CONTEXT - 1, CONTEXT)] * NUM_REQUESTS, BLOCK_SIZE)
    plain, small = (_time_decode(batch, heads, _tuning(), dtype) for dtype in (HALF, FP8))
    return [Figure(f"decode attention, {NUM_REQUESTS} x {CONTEXT:,}", plain / small, "x 16 bits")]


def shared_prefix(heads: Heads) -> list[Figure]:
    spans = [(SHARED + TAIL - 1, SHARED + TAIL)] * NUM_REQUESTS
    batch = make_batch(spans, BLOCK_SIZE, [Share(range(NUM_REQUESTS), SHARED)])
    apart = _time_decode(batch, heads, _tuning()._replace(min_saved_bytes=math.inf))
    ratio = apart / _time_decode(batch, heads, _tuning())
    name = f"attention, {NUM_REQUESTS} sharing {SHARED:,}, {TAIL} their own"
    return [Figure(name, ratio, "x unshared", at_least=3)]


def prefill(heads: Heads, wide: Tile | None = None) -> list[Figure]:
    tuning = _tuning()._replace(wide=wide or _tuning().wide)
    return [
        Figure(
            f"prefill attention, {stop - start:,} after {start:,}",
            _against_flash(start, stop, heads, tuning),
            "x flash attention",
            at_least=1,
        )
        for start, stop in PREFILLS
    ]


def planning(heads: Heads) -> list[Figure]:
    """The host's work on a full batch, which a step in flight must outlast."""
    spans, groups = [(CONTEXT - 1, CONTEXT)] * 256, np.arange(256).reshape(16, 16).tolist()
    figures = []
    for name, shares in ("apart", []), ("in 16 groups", [Share(g, CONTEXT // 2) for g in groups]):
        batch = make_batch(spans, BLOCK_SIZE, shares)
        work = partial(make_plan, batch, heads, BLOCK_SIZE, _tuning(), DEVICE)
        fastest = min(repeat(work, number=1, repeat=20))
        figures.append(
            Figure(f"planning 256 x {CONTEXT:,}, {name}", fastest * 1e6, "us of host time")
        )
    return figures


def other_tiles() -> tuple[list[Tile], list[Tile]]:
    """Narrow and wide tiles to hold against those in use."""
    narrow, wide = _tuning().narrow, _tuning().wide
    narrows = [
        narrow._replace(num_stages=2, num_resident=5),
        narrow._replace(keys=32, num_stages=4, num_resident=4),
        narrow._replace(keys=128, num_stages=2),
        narrow._replace(max_waves=8),
    ]
    wides = [
        wide._replace(keys=64),
        wide._replace(keys=128, num_stages=2),
        wide._replace(keys=64, num_warps=4, num_stages=2, num_resident=2),
        wide._replace(rows=64, keys=64, num_warps=4, num_resident=2),
    ]
    return (narrows, wides) if FULL_SIZE else (narrows[:1], wides[:1])


def _tuning() -> Tuning:
    return TritonKernels().tuning if FULL_SIZE else eager_tuning()


def _pool(batch: Batch, heads: Heads) -> Tensor:
    shape = (NUM_LAYERS, 2, heads.num_kv_heads, BLOCK_SIZE, heads.head_dim)
    return noise(int(batch.block_ids.max()) + 1, *shape, dtype=HALF)


def _time_layer(work: Callable[[int], Tensor]) -> float:
    return seconds(lambda: list(map(work, range(NUM_LAYERS)))) / NUM_LAYERS


def _time_decode(batch: Batch, heads: Heads, tuning: Tuning, dtype: torch.dtype = HALF) -> float:
    """Time a layer with the padded grids that serving uses, once its result has proved right."""
    size, kv = len(batch.spans), _pool(batch, heads).to(dtype)
    queries = noise(size, heads.num_heads, heads.head_dim, dtype=HALF)
    plans = PaddedPlans(heads, BLOCK_SIZE, size, int(batch.spans.max()), tuning, DEVICE)
    plan = plans.variants(size)[plans.load(batch, size)]
    reference = ReferenceKernels()
    expected = reference.attend(queries, kv, 0, reference.plan(batch, heads, BLOCK_SIZE))
    require_close(attend(queries, kv, 0, plan), expected)
    return _time_layer(lambda layer: attend(queries, kv, layer, plan))


def _against_flash(start: int, stop: int, heads: Heads, tuning: Tuning) -> float:
    batch = make_batch([(start, stop)], BLOCK_SIZE)
    kv, plan = _pool(batch, heads), make_plan(batch, heads, BLOCK_SIZE, tuning, DEVICE)
    queries = noise(stop - start, heads.num_heads, heads.head_dim, dtype=HALF)
    in_order = kv[batch.block_ids[0].tolist()].permute(1, 2, 3, 0, 4, 5).flatten(3, 4)
    contiguous = in_order[:, :, None, :, :stop].contiguous()  # [layers, 2, 1, heads, keys, dim]
    mask = causal_lower_right(stop - start, stop)

    def flash(layer: int) -> Tensor:
        keys, values = contiguous[layer]
        by_head = queries[None].transpose(1, 2)
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            return F.scaled_dot_product_attention(by_head, keys, values, mask, enable_gqa=True)

    require_close(attend(queries, kv, 0, plan), flash(0)[0].transpose(0, 1).flatten(1))
    return _time_layer(flash) / _time_layer(lambda layer: attend(queries, kv, layer, plan))
