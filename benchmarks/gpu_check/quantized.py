"""The quantised products, in the layout of each published format: first right, then fast."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from benchmarks.gpu_check.common import (
    DEVICE,
    FULL_SIZE,
    HALF,
    Figure,
    make_batch,
    noise,
    poisoned_outputs,
    require_close,
)
from benchmarks.gpu_check.timing import copy_bytes_per_s, matmul_flops, seconds
from warmfleet.kernels.eager import EagerKernels
from warmfleet.kernels.gpu.backend import TritonKernels
from warmfleet.kernels.interface import SILU, Heads, Matrix, MatrixRole, Projection, Routing
from warmfleet.kernels.quantized import BITS, FP8, Code, Quantized, Weight, pack
from warmfleet.kernels.reference import ReferenceKernels
from warmfleet.worker.model.config import ModelConfig

# Layers take turns until they are this large, so that the L2 cache holds none from the time before.
ROTATED_BYTES = 400e6 if FULL_SIZE else 1
BATCHES = (16, 64, 2048) if FULL_SIZE else (2,)
NUM_PASSES = 16 if FULL_SIZE else 1


class Layout(NamedTuple):
    code: Code
    group: int  # 0 is the whole row.
    scale_type: torch.dtype
    has_zeros: bool = False
    has_row_scales: bool = False

    def draw(self, outputs: int, inputs: int) -> Quantized:
        """Random codes, and scales that keep a product near 1."""
        group, bits = self.group or inputs, BITS[self.code]
        shape, top = (outputs, -(-inputs // group)), 1 << bits
        codes = torch.randint(top, (outputs, inputs), dtype=torch.uint8, device=DEVICE)
        if self.code == "e4m3":
            codes -= (codes & 0x7F == 0x7F).byte()  # That one is NaN.
        size = inputs**-0.5 / {"uint4": 6, "uint8": 100, "e2m1": 3, "e4m3": 100}[self.code]
        scales = 0.5 + torch.rand(shape, device=DEVICE)
        row_scales = size * (0.5 + torch.rand(outputs, device=DEVICE)) / 200
        return Quantized(
            *(self.code, inputs, group, pack(codes, bits)),
            (scales * (200 if self.has_row_scales else size)).to(self.scale_type),
            torch.randint_like(scales, top, dtype=torch.uint8) if self.has_zeros else None,
            row_scales if self.has_row_scales else None,
        )


LAYOUTS = {
    "FP8 in blocks": Layout("e4m3", 128, torch.float32),
    "int8 by row": Layout("uint8", 0, torch.bfloat16),
    "int4 in 32s": Layout("uint4", 32, torch.bfloat16),
    "AWQ": Layout("uint4", 128, torch.float16, has_zeros=True),
    "MXFP4": Layout("e2m1", 32, torch.bfloat16),
    "NVFP4": Layout("e2m1", 16, FP8, has_row_scales=True),
}


def check_products(
    layout: Layout, hidden: int, width: int, sizes: tuple[int, ...], dtype: torch.dtype
) -> float:
    """A gated product, one that adds to the residual, and a plain one, for so many tokens."""
    first = Projection(layout.draw(2 * width, hidden), noise(2 * width, dtype=dtype))
    second = Projection(layout.draw(hidden, width), None)

    @cache
    def matrices(kernels: EagerKernels) -> tuple[Matrix, Matrix]:
        return kernels.matrix(first, "gated"), kernels.matrix(second, "plain")

    def run(kernels: EagerKernels, x: Tensor, y: Tensor) -> list[Tensor]:
        gate_up, down = matrices(kernels)
        added = kernels.project_add(x / 16, y, down, 0.7)
        return [kernels.project_gate(x, gate_up, SILU), added, kernels.project(y, down)]

    return max(
        _compare(run, noise(size, hidden, dtype=dtype), noise(size, width, dtype=dtype))
        for size in sizes
    )


def check_experts(
    layout: Layout, hidden: int, width: int, sizes: tuple[int, ...], dtype: torch.dtype
) -> float:
    routing = Routing(count := 5, 2)
    first = [layout.draw(2 * width, hidden) for _ in range(count)]
    second = [layout.draw(hidden, width) for _ in range(count)]
    biases = noise(count, hidden, dtype=dtype)

    def run(kernels: EagerKernels, x: Tensor) -> list[Tensor]:
        logits = x[:, :count].float() + torch.arange(count, device=DEVICE) / 4099  # No ties
        routes = kernels.route(logits, routing, _plan(kernels, len(x)))
        gated = kernels.experts_gate(x, routes, kernels.experts(first, count, "gated"))
        down = kernels.experts(second, count, "plain", biases)
        return [kernels.experts_add(x / 16, gated, routes, down, 0.7)]

    return max(_compare(run, noise(size, hidden, dtype=dtype)) for size in sizes)


@cache
def _triton() -> TritonKernels:
    return TritonKernels()


def _compare(run: Callable[..., list[Tensor]], *inputs: Tensor) -> float:
    with poisoned_outputs():
        found = run(_triton(), *inputs)
    expected = run(ReferenceKernels(), *(it.float() for it in inputs))
    return max(map(require_close, found, expected))


def speed(shape: ModelConfig, layout: Layout, has_batches: bool) -> list[Figure]:
    """Time the four products of a layer, against the memory and against 16-bit weights."""
    small = _Layers(shape, layout.draw)
    plain = _Layers(shape, _plain)
    share = small.num_bytes / small.seconds(1) / copy_bytes_per_s()
    return [
        Figure("products, 1 token", 100 * share, "% of copy bandwidth", at_least=75),
        *(
            Figure(
                f"products, batch of {size:,}",
                plain.seconds(size) / small.seconds(size),
                "x 16 bits",
            )
            for size in ((1, *BATCHES) if has_batches else [1])
        ),
    ]


def experts_speed(routing: Routing, hidden: int, width: int, layout: Layout | None) -> list[Figure]:
    """Time a layer's experts, less their routing. Each pass goes to other experts than the last."""
    kernels, count, draw = TritonKernels(), routing.num_experts, layout.draw if layout else _plain
    first, second = draw(2 * width, hidden), draw(hidden, width)
    gate_up = kernels.experts([first] * count, count, "gated")
    down = kernels.experts([second] * count, count, "plain")

    def measure(size: int) -> Figure:
        x, plan = noise(size, hidden, dtype=HALF), _plan(kernels, size)
        logits, residual = noise(NUM_PASSES, size, count, dtype=torch.float32), torch.zeros_like(x)
        passes = [kernels.route(it, routing, plan) for it in logits]

        def run() -> None:
            for routes in passes:
                gated = kernels.experts_gate(x, routes, gate_up)
                kernels.experts_add(residual, gated, routes, down, 1.0)

        name, total_s = f"experts, batch of {size:,}", seconds(run)
        if size > count:
            flops = len(passes) * size * routing.top_k * 6 * hidden * width / total_s
            return Figure(name, 100 * flops / matmul_flops(), "% of the product's rate")
        num_read = sum(int(routes.counts.count_nonzero()) for routes in passes)
        rate = num_read * (first.nbytes + second.nbytes) / total_s
        return Figure(name, 100 * rate / copy_bytes_per_s(), "% of copy bandwidth")

    return [measure(size) for size in (1, *BATCHES)]


def _plain(outputs: int, inputs: int) -> Tensor:
    return noise(outputs, inputs, dtype=HALF).mul_(inputs**-0.5)


def _plan(kernels: Any, num_tokens: int) -> Any:
    return kernels.plan(make_batch([(0, num_tokens)], 16), Heads(1, 1, 16), 16)


class _Layers:
    def __init__(self, shape: ModelConfig, draw: Callable[[int, int], Weight]) -> None:
        hidden, width = shape.hidden_size, shape.intermediate_size
        self._widths = hidden, (queries := shape.num_heads * shape.head_dim)
        qkv = queries + 2 * shape.num_kv_heads * shape.head_dim
        sizes = (qkv, hidden), (hidden, queries), (2 * width, hidden), (hidden, width)
        roles: list[MatrixRole] = ["plain", "plain", "gated", "plain"]
        self._kernels = TritonKernels()
        self._layers: list[list[Matrix]] = []
        self.num_bytes = 0
        while self.num_bytes * len(self._layers) < ROTATED_BYTES:
            weights = [draw(*size) for size in sizes]
            self.num_bytes = sum(weight.nbytes for weight in weights)
            projections = (Projection(weight, None) for weight in weights)
            self._layers.append(list(map(self._kernels.matrix, projections, roles)))

    def seconds(self, num_tokens: int) -> float:
        x, attended = (noise(num_tokens, width, dtype=HALF) for width in self._widths)
        kernels, residual = self._kernels, torch.zeros_like(x)

        def run() -> None:
            for qkv, output, gate_up, down in self._layers:
                kernels.project(x, qkv)
                kernels.project_add(residual, attended, output, 1.0)
                kernels.project_add(residual, kernels.project_gate(x, gate_up, SILU), down, 1.0)

        return seconds(run) / len(self._layers)
