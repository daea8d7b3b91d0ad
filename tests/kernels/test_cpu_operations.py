"""Each CPU operation against the reference, in a program of little else.

The bfloat16 dot runs on every processor: one that lacks the instruction emulates it.
"""

from typing import NamedTuple

import numpy as np
import pytest
import torch

from benchmarks.gpu_check.states import recurrence_errors, window_errors
from warmfleet.kernels.cpu.backend import CpuKernels
from warmfleet.kernels.interface import (
    GELU,
    SIGMOID,
    Activation,
    Attention,
    Batch,
    Definition,
    DeltaHeads,
    Heads,
    Norm,
    Projection,
    Routing,
)
from warmfleet.kernels.reference import ReferenceKernels


class Path(NamedTuple):
    dtype: torch.dtype
    bfloat16_dot: bool
    tolerance: float  # Of a row's norm. In 16 bits the reference's own rounding is most of it.


PATHS = {
    "float32": Path(torch.float32, False, 1e-5),
    "bfloat16-widened": Path(torch.bfloat16, False, 1.6e-2),
    "bfloat16-dot": Path(torch.bfloat16, True, 1.6e-2),
}
# One row, a tile and one more, too many to read 12-bit weights in place, and more than a band
each_size = pytest.mark.parametrize("num_tokens", [1, 9, 70, 300])
each_width = pytest.mark.parametrize("width", [51, 96])  # Only the second is held in 12 bits.


@pytest.fixture(params=PATHS)
def path(request):
    return PATHS[request.param]


class Parts:
    """Makes the same random weights for either back end."""

    def __init__(self, kernels, dtype):
        self.kernels, self.dtype, self._generator = kernels, dtype, torch.Generator()

    def noise(self, *shape):
        return torch.randn(shape, generator=self._generator)

    def weight(self, outputs, inputs):
        return (self.noise(outputs, inputs) * inputs**-0.5).to(self.dtype)

    def matrix(self, outputs, inputs, role="plain", bias=False):
        biases = self.noise(outputs).to(self.dtype) if bias else None
        return self.kernels.matrix(Projection(self.weight(outputs, inputs), biases), role)

    def experts(self, count, outputs, inputs, role):
        each = (self.weight(outputs, inputs) for _ in range(count))
        return self.kernels.experts(each, count, role)

    def signs(self, outputs, inputs):
        """A table whose rows a unit norm leaves as they are, so that no back end rounds them."""
        weight = self.noise(outputs, inputs).sign().to(self.dtype)
        return self.kernels.matrix(Projection(weight, None), "plain")


def unit_norm(width):
    return Norm(torch.ones(width), 0.0)


def run(kernels, dtype, write, num_tokens, heads=Heads(1, 1, 2), rows=None):  # noqa: B008
    parts = Parts(kernels, dtype)
    forward = write(parts)
    model = kernels.build(Definition(forward, parts.matrix(1, 2), 1.0, dtype, torch.device("cpu")))
    batch = Batch(np.int32([[0, num_tokens]]), np.int32([range(num_tokens // 16 + 1)]))
    kv = model.new_kv((batch.block_ids.size, 1, 2, heads.num_kv_heads, 16, heads.head_dim))
    plan = kernels.plan(batch, heads, 16)
    return model.forward(torch.arange(num_tokens), kv.fill_(torch.nan), plan, rows).float()


def check(path, write, num_tokens, **options):
    found = run(CpuKernels(3, path.bfloat16_dot), path.dtype, write, num_tokens, **options)
    expected = run(ReferenceKernels(), path.dtype, write, num_tokens, **options)
    assert found.shape == expected.shape
    assert ((found - expected).norm(dim=1) <= path.tolerance * expected.norm(dim=1)).all()


@each_width
def test_embed_and_pick(path, width):
    def write(parts):
        table = parts.matrix(70, width)
        return lambda ops: ops.pick(ops.embed(table, 4.0))

    check(path._replace(tolerance=0), write, 70, rows=torch.tensor([69, 0, 33, 33]))


@each_width
def test_norm(path, width):
    def write(parts):
        table, norm = parts.matrix(9, width), Norm(parts.noise(width), 0.01)
        return lambda ops: ops.norm(ops.pick(ops.embed(table)), norm)

    check(path, write, 9)


@each_size
@each_width
@pytest.mark.parametrize("operation", ["project", "project_gate", "project_add"])
def test_products(path, operation, width, num_tokens):
    def write(parts):
        table, residual = parts.signs(num_tokens, width), parts.matrix(num_tokens, 75)
        gated = operation == "project_gate"
        matrix = parts.matrix(150 if gated else 75, width, "gated" if gated else "plain", bias=True)

        def forward(ops):
            x = ops.norm(ops.pick(ops.embed(table)), unit_norm(width))
            if operation == "project_add":
                return ops.project_add(ops.pick(ops.embed(residual)), x, matrix, 0.3)
            return getattr(ops, operation)(x, matrix)

        return forward

    check(path, write, num_tokens)


@pytest.mark.parametrize("extras", [False, True])
@pytest.mark.parametrize(
    ("heads", "rotary_dim"), [(Heads(6, 2, 64), 64), (Heads(3, 1, 32), 10), (Heads(2, 2, 22), 22)]
)
def test_attention(path, heads, rotary_dim, extras):
    def write(parts):
        width = (heads.num_heads + 2 * heads.num_kv_heads) * heads.head_dim
        table, angles = parts.matrix(300, width), 3 * parts.noise(300, rotary_dim // 2)
        attention = Attention(0, heads, 0.13, torch.stack([angles.cos(), angles.sin()], dim=1))
        if extras:
            norms = tuple(Norm(parts.noise(heads.head_dim), 0.1) for _ in range(2))
            scales = 1 + parts.noise(300).abs() / 4
            attention = attention._replace(head_norms=norms, query_scales=scales)
        return lambda ops: ops.pick(ops.attention(ops.embed(table, 16.0), attention))

    check(path._replace(tolerance=2 * path.tolerance), write, 300, heads=heads)


@pytest.mark.parametrize("extras", [False, True])
@pytest.mark.parametrize(
    ("heads", "window", "block_size"),
    [
        (Heads(6, 2, 22), 9, 6),
        (Heads(4, 4, 64), 33, 16),
        (Heads(2, 1, 256), 140, 32),
        (Heads(8, 1, 512), 0, 16),
    ],
    ids=str,
)
def test_windows_and_sinks(path, heads, window, block_size, extras):
    kernels = CpuKernels(3, path.bfloat16_dot)
    errors = window_errors(kernels, heads, window, path.dtype, extras, block_size)
    assert errors.max() <= 2 * path.tolerance


@pytest.mark.parametrize(
    "heads",
    [DeltaHeads(2, 6, 10, 37, 4), DeltaHeads(2, 2, 128, 128, 4), DeltaHeads(3, 3, 40, 8, 2)],
    ids=str,
)
def test_delta_rule(path, heads):
    errors = recurrence_errors(CpuKernels(3, path.bfloat16_dot), heads, path.dtype)
    assert errors.max() <= 2 * path.tolerance


@each_width
@pytest.mark.parametrize("gate_width", [1, None])
@pytest.mark.parametrize("activation", [GELU, SIGMOID, Activation(1.702, limit=0.8, shift=1.0)])
def test_activations_and_norms_after_a_block(path, width, gate_width, activation):
    def write(parts):
        table, norm = parts.signs(9, width), Norm(parts.noise(width), 0.01)
        gate, output = parts.matrix(gate_width or width, width), parts.matrix(width, width)
        gate_up = parts.matrix(2 * width, width, "gated")

        def forward(ops):
            x = ops.pick(ops.embed(table))
            gated = ops.project_gate(ops.copy(x), gate_up, activation)
            gated = ops.activate(ops.project(ops.copy(x), gate), gated, activation)
            return ops.norm_add(x, ops.project_add(ops.zeros(x), gated, output), norm, 0.7)

        return forward

    check(path, write, 9)


def mixture(routing, width, num_tokens, ruin=lambda gate_up, down: None):
    def write(parts):
        table, residual = parts.signs(num_tokens, width), parts.matrix(num_tokens, width)
        count = routing.num_experts
        router = parts.matrix(count, width, "router")
        gate_up = parts.experts(count, 2 * 20, width, "gated")
        down = parts.experts(count, width, 20, "plain")
        ruin(gate_up, down)

        def forward(ops):
            x = ops.norm(ops.pick(ops.embed(table)), unit_norm(width))
            routes = ops.route(x, router, routing)
            gated = ops.experts_gate(x, routes, gate_up)
            return ops.experts_add(ops.pick(ops.embed(residual)), gated, routes, down, 3.0)

        return forward

    return write


@each_size
@each_width
@pytest.mark.parametrize(
    "routing",
    [
        Routing(3, 3),  # Every expert gets more tokens than one band takes.
        Routing(37, 5, normalize=False),
        Routing(18, 4, "sigmoid", True, 2.5, torch.linspace(-0.2, 0.2, 18), 6, 2),
    ],
    ids=["all", "softmax", "sigmoid-groups"],
)
def test_experts(path, routing, width, num_tokens):
    check(path, mixture(routing, width, num_tokens), num_tokens)


def test_an_expert_that_nobody_chose_is_never_read(path):
    def ruin(*stacks):
        for stack in stacks:
            if hasattr(stack, "table"):
                stack.table[1::2, 0] = 0  # Reading these would crash.

    routing = Routing(8, 2, bias=torch.tensor([0, -9.0] * 4))
    check(path, mixture(routing, 96, 40, ruin), 40)


def test_experts_give_the_same_bits_on_any_number_of_threads(path):
    write = mixture(Routing(16, 4), 96, 70)
    results = [run(CpuKernels(n, path.bfloat16_dot), path.dtype, write, 70) for n in [1, 2, 9] * 3]
    assert all(torch.equal(result, results[0]) for result in results)


def test_a_token_of_nan_harms_no_other():
    def write(parts, ruined):
        forward = mixture(Routing(18, 4, num_groups=3, top_groups=2), 64, 9)

        def signs(outputs, inputs):
            weight = parts.noise(outputs, inputs).sign()
            weight[ruined] = torch.nan
            return parts.kernels.matrix(Projection(weight, None), "plain")

        parts.signs = signs
        return forward(parts)

    clean, found = (
        run(CpuKernels(2), torch.float32, lambda parts, rows=rows: write(parts, rows), 9)
        for rows in ([], [4])
    )
    assert found[4].isnan().all()
    assert torch.equal(found[:4], clean[:4]) and torch.equal(found[5:], clean[5:])
