"""A mixture's two grouped products, and the weighted sum of each token's results."""

import triton
import triton.language as tl
from torch import Tensor

from warmfleet.kernels.gpu.codes import GpuQuantized
from warmfleet.kernels.gpu.products import multiply
from warmfleet.kernels.gpu.routing import GpuRoutes
from warmfleet.kernels.interface import SILU, Activation, Projection


def experts_gate(
    x: Tensor,  # [tokens, hidden]
    routes: GpuRoutes,
    experts: Projection | GpuQuantized,  # [experts, 2 * width, hidden]
    activation: Activation = SILU,
) -> Tensor:  # [tokens, top_k, width]; the rows of padding are not written
    return multiply(x, experts, routes, activation)


def experts_add(
    residual: Tensor,  # [tokens, hidden]
    x: Tensor,  # [tokens, top_k, width]
    routes: GpuRoutes,
    experts: Projection | GpuQuantized,  # [experts, hidden, width]
    scale: float,
) -> Tensor:
    assert residual.is_contiguous()
    outputs = multiply(x, experts, routes)
    num_tokens, top_k, width = outputs.shape
    _combine[num_tokens, -(-width // 1024)](
        *(residual, outputs, routes.ids, routes.weights, scale),
        TOP_K=top_k,
        WIDTH=width,
        LANES=1024,
        num_warps=4,
        enable_fp_fusion=True,
    )
    return residual


@triton.jit
def _combine(
    residual: tl.tensor,
    outputs: tl.tensor,
    ids: tl.tensor,
    weights: tl.tensor,
    scale: tl.float32,
    TOP_K: tl.constexpr,
    WIDTH: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """One program adds its experts' weighted outputs to LANES of one token's residual."""
    token = tl.program_id(0).to(tl.int64)
    lane = tl.program_id(1) * LANES + tl.arange(0, LANES)
    real = (lane < WIDTH) & (tl.load(ids + token * TOP_K) >= 0)
    update = tl.zeros([LANES], tl.float32)
    for slot in tl.static_range(TOP_K):
        output = tl.load(outputs + (token * TOP_K + slot) * WIDTH + lane, mask=real, other=0.0)
        update += tl.load(weights + token * TOP_K + slot) * output.to(tl.float32)
    place = residual + token * WIDTH + lane
    state = tl.load(place, mask=real, other=0.0)
    tl.store(place, (state.to(tl.float32) + scale * update).to(state.dtype), mask=real)
