"""Each kernel against the reference, on awkward shapes. A check returns its error, or raises."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from benchmarks.gpu_check.common import (
    DEVICE,
    TOLERANCES,
    Share,
    eager_tuning,
    make_batch,
    noise,
    poisoned_outputs,
    require_close,
    require_within,
)
from benchmarks.gpu_check.states import recurrence_errors, window_errors
from warmfleet.kernels import sampling
from warmfleet.kernels.gpu.backend import TritonKernels
from warmfleet.kernels.gpu.sampling import pick
from warmfleet.kernels.interface import (
    SILU,
    Activation,
    Attention,
    Batch,
    DeltaHeads,
    Heads,
    Norm,
    Projection,
    Routing,
)
from warmfleet.kernels.quantized import FP8
from warmfleet.kernels.reference import ReferenceKernels

REFERENCE = ReferenceKernels()
NUM_LAYERS, LAYER = 3, 1
KV_SCALES = 0.7, 0.004  # Some values are clamped to FP8's range, and some keys are subnormal.


class Scene(NamedTuple):
    spans: Sequence[tuple[int, int]]
    shares: Sequence[Share] = ()
    block_size: int = 16
    far: bool = False  # The blocks lie more than 2**31 elements into the pool.


SCENES = {
    "decode": Scene([(0, 1), (15, 16), (16, 17), (63, 64), (64, 65)]),
    "prefill": Scene([(0, 2), (0, 17), (0, 45), (120, 170)]),
    "split": Scene([(1100, 1101), (260, 265)]),
    "mixed": Scene([(70, 71), (125, 135), (0, 1), (5, 8), (127, 129), (33, 34)]),
    "shared": Scene(
        [(stop - 1, stop) for stop in (81, 49, 90, 7, 100, 49, 85, 60, 50, 55, 49, 33)]
        + [(48, 53)],
        [Share([0, 2, 4, 5, 6, 11, 12], 32), Share([0, 2, 4, 6], 80), Share([1, 7, 8, 9, 10], 48)],
    ),
    "blocks of 24": Scene([(400, 401), (390, 397), (0, 25)], block_size=24),
    "64-bit offsets": Scene([(20, 21), (3, 19)], far=True),
}


def check_attend(scene: Scene, heads: Heads, dtype: torch.dtype, fp8: bool = False) -> float:
    batch, kv = _stage(scene, heads, FP8 if fp8 else dtype)
    for request in REFERENCE.plan(batch, heads, scene.block_size).requests:
        stored = noise(len(request.offsets), 2, heads.num_kv_heads, heads.head_dim, dtype=dtype)
        kv[request.block_ids, LAYER, :, :, request.offsets] = stored.to(kv.dtype)
    # Sharp scores make a single missed key show.
    queries = 2 * noise(_num_tokens(batch), heads.num_heads, heads.head_dim, dtype=dtype)
    results = []
    for kernels in TritonKernels(eager_tuning(132)), REFERENCE:
        plan: Any = kernels.plan(batch, heads, scene.block_size)
        with poisoned_outputs():
            output = kernels.attend(queries, kv, LAYER, plan, kv_scales=(0.7, 3.0))
        results.append(output.view_as(queries))
    return require_close(*results)


def check_fp8_store(heads: Heads, dtype: torch.dtype) -> float:
    """The share of stored bytes that differ. Rounding may flip a rare near tie."""
    batch, kv = _stage(scene := SCENES["mixed"], heads, FP8)
    qkv = noise(_num_tokens(batch), (sum(heads[:2]) + heads[1]) * heads.head_dim, dtype=dtype)
    angles = 3 * noise(int(batch.spans.max()), heads.head_dim // 2, dtype=torch.float32)
    rotary = torch.stack([angles.cos(), angles.sin()], dim=1)
    attention, pools = Attention(LAYER, heads, 1.0, rotary, kv_scales=KV_SCALES), (kv, kv.clone())
    for kernels, pool in zip(_back_ends(), pools, strict=True):
        kernels.rotate_and_store(qkv, attention, pool, kernels.plan(batch, heads, scene.block_size))
    num_wrong = (pools[0].view(torch.uint8) != pools[1].view(torch.uint8)).sum().item()
    return require_within(num_wrong / (2 * len(qkv) * heads.num_kv_heads * heads.head_dim), 1e-3)


def check_rotate_and_store(
    scene: Scene, heads: Heads, dtype: torch.dtype, normed: bool, rotary_dim: int | None = None
) -> float:
    """With `normed`, the heads are normed and the queries are scaled by position."""
    batch, kv = _stage(scene, heads, dtype)
    (num_heads, num_kv_heads, head_dim), num_positions = heads, int(batch.spans.max())
    qkv = noise(_num_tokens(batch), (num_heads + 2 * num_kv_heads) * head_dim, dtype=dtype)
    angles = 3 * noise(num_positions, (rotary_dim or head_dim) // 2, dtype=torch.float32)
    attention = Attention(LAYER, heads, 1.0, torch.stack([angles.cos(), angles.sin()], dim=1))
    if normed:
        norms = Norm(noise(head_dim, dtype=dtype), 0.1), Norm(noise(head_dim, dtype=dtype), 0.1)
        scales = 1 + noise(num_positions, dtype=torch.float32).abs()
        attention = attention._replace(head_norms=norms, query_scales=scales)
    watched = np.union1d(batch.block_ids, [0]).tolist()

    results = []
    for kernels in _back_ends():
        kv[watched] = 1
        plan = kernels.plan(batch, heads, scene.block_size)
        with poisoned_outputs():
            queries = kernels.rotate_and_store(qkv, attention, kv, plan)
        results.append(torch.cat([queries.view(-1, head_dim), kv[watched].view(-1, head_dim)]))
    return require_close(*results)


def check_norm(width: int, dtype: torch.dtype) -> float:
    x, norm = noise(3, width, dtype=dtype), Norm(noise(width, dtype=dtype), 0.1)
    x[0] *= 300  # Its squares overflow float16.
    with poisoned_outputs():
        found = TritonKernels().norm(x, norm)
    added = [it.norm_add(found.clone(), x, norm, 0.7) for it in _back_ends()]
    return max(require_close(found, REFERENCE.norm(x, norm)), require_close(*added))


def check_experts(
    routing: Routing,
    hidden: int,
    width: int,
    num_tokens: int,
    dtype: torch.dtype,
    activation: Activation = SILU,
) -> float:
    """Route, and take both products. With another activation, experts have biases and scales."""
    count, heads = routing.num_experts, Heads(1, 1, 16)
    x, logits = (
        noise(num_tokens, hidden, dtype=dtype),
        noise(num_tokens, count, dtype=torch.float32),
    )
    gate_up = noise(count, 2 * width, hidden, dtype=dtype).mul_(hidden**-0.5)
    down = noise(count, hidden, width, dtype=dtype).mul_(width**-0.5)
    first, second = Projection(gate_up, None), Projection(down, None)
    if activation != SILU:
        first, second = (
            Projection(it, noise(*it.shape[:2], dtype=dtype)) for it in (gate_up, down)
        )
        routing = routing._replace(expert_scales=noise(count, dtype=torch.float32))
    if routing.scoring == "sigmoid":
        routing = routing._replace(bias=noise(count, dtype=torch.float32) / 8)
    results = []
    for kernels in _back_ends():
        plan = kernels.plan(make_batch([(0, num_tokens)], 16), heads, 16)
        with poisoned_outputs():
            routes = kernels.route(logits, routing, plan)
            gated = kernels.experts_gate(x, routes, first, activation)
            results.append(kernels.experts_add(x / 16, gated, routes, second, 0.7))
    return require_close(*results)


def check_gate(width: int, dtype: torch.dtype, activation: Activation = SILU) -> float:
    gate_up = 3 * noise(3, 2 * width, dtype=dtype)
    with poisoned_outputs():
        found = TritonKernels().gate(gate_up, activation)
    return require_close(found, REFERENCE.gate(gate_up, activation))


def check_window(heads: Heads, window: int, dtype: torch.dtype, block_size: int = 16) -> float:
    """With sinks and norms. A window of 0 is a full layer."""
    errors = window_errors(TritonKernels(eager_tuning(132)), heads, window, dtype, True, block_size)
    return require_within(errors.max().item(), 2 * TOLERANCES[dtype])


def check_recurrence(heads: DeltaHeads, dtype: torch.dtype) -> float:
    errors = recurrence_errors(TritonKernels(), heads, dtype)
    return require_within(errors.max().item(), 5 * TOLERANCES[dtype])


def check_pick(vocab_size: int, repeats: int) -> float:
    """The share of draws that differ. Rounding may flip a rare near tie."""
    kinds = [(0, 0, 1, 0), (1, 0, 1, 0), (0.7, 40, 1, 0), (1, 0, 0.5, 0), (1.3, 50, 0.8, 0.02)]
    settings = torch.tensor(kinds * repeats, dtype=torch.float32, device=DEVICE)
    logits = 3 * noise(len(settings), vocab_size, dtype=torch.float32)
    logits[:, ::3] = -torch.inf
    keys = torch.from_numpy(sampling.noise_keys((1, 0, row) for row in range(len(settings))))
    arguments = (logits, settings, keys.to(DEVICE))
    differs = pick(*arguments) != sampling.pick(*arguments)
    return require_within(differs.float().mean().item(), 0.01)


def _back_ends() -> list[Any]:
    return [TritonKernels(), REFERENCE]


def _stage(scene: Scene, heads: Heads, dtype: torch.dtype) -> tuple[Batch, Tensor]:
    """Return the batch, and a pool whose blocks hold NaN."""
    batch = make_batch(scene.spans, scene.block_size, scene.shares)
    shape = (NUM_LAYERS, 2, heads.num_kv_heads, scene.block_size, heads.head_dim)
    first = 2**31 // int(np.prod(shape)) + 1 if scene.far else 0
    batch.block_ids[batch.block_ids > 0] += first
    kv = torch.empty(batch.block_ids.max() + 1, *shape, dtype=dtype, device=DEVICE)
    kv[0] = kv[first:] = torch.nan
    return batch, kv


def _num_tokens(batch: Batch) -> int:
    return int(np.diff(batch.spans).sum())
