"""Quantised weights and the FP8 pool on the CPU, against `Quantized.decode` and the reference."""

import ctypes
from typing import NamedTuple

import pytest
import torch

from benchmarks.gpu_check.states import RECURRENT_PASSES, WINDOW_PASSES, Tables
from tests.kernels.test_cpu_operations import PATHS, check, mixture, unit_norm
from warmfleet.kernels.cpu.backend import CpuKernels
from warmfleet.kernels.cpu.coded import MAX_CODED_ROWS
from warmfleet.kernels.cpu.simd import decoders, integers, rounding
from warmfleet.kernels.cpu.simd.decoders import CODED_TILE_ROWS
from warmfleet.kernels.cpu.simd.rounding import MAX_ROUNDED_GROUP
from warmfleet.kernels.interface import (
    Attention,
    Definition,
    DeltaHeads,
    Heads,
    Norm,
    Projection,
    Recurrence,
    Routing,
)
from warmfleet.kernels.layout import lay_out
from warmfleet.kernels.quantized import BITS, FP8, Code, Quantized, pack
from warmfleet.kernels.reference import ReferenceKernels


class Scheme(NamedTuple):
    code: Code
    group: int  # 0 is the whole row.
    scale_type: torch.dtype
    has_zeros: bool = False
    has_row_scales: bool = False

    def draw(self, outputs, inputs, generator=None):
        """Any code but NaN, and scales of either sign that keep a product near 1."""
        group, top = self.group or inputs, 1 << BITS[self.code]
        shape, options = (outputs, -(-inputs // group)), {"generator": generator}
        codes = torch.randint(top, (outputs, inputs), dtype=torch.uint8, **options)
        if self.code == "e4m3":
            codes -= (codes & 0x7F == 0x7F).byte()
        size = inputs**-0.5 / {"uint4": 6, "uint8": 100, "e2m1": 3, "e4m3": 100}[self.code]
        scales = torch.randn(shape, **options) * (1 if self.has_row_scales else size)
        return Quantized(
            *(self.code, inputs, group, pack(codes, BITS[self.code]), scales.to(self.scale_type)),
            torch.randint(top, shape, dtype=torch.uint8, **options) if self.has_zeros else None,
            size * (0.5 + torch.rand(outputs, **options)) if self.has_row_scales else None,
        )


SCHEMES = {
    "int4": Scheme("uint4", 32, torch.bfloat16),
    "awq": Scheme("uint4", 128, torch.float16, has_zeros=True),
    "int8-by-row": Scheme("uint8", 0, torch.bfloat16),
    "int8-with-all": Scheme("uint8", 48, FP8, has_zeros=True, has_row_scales=True),
    "fp8": Scheme("e4m3", 128, torch.float32),
    "mxfp4": Scheme("e2m1", 32, torch.bfloat16),
    "nvfp4": Scheme("e2m1", 16, FP8, has_row_scales=True),
}
each_scheme = pytest.mark.parametrize("scheme", SCHEMES.values(), ids=SCHEMES)
each_path = pytest.mark.parametrize("path", PATHS.values(), ids=PATHS)


def unembedder(weight, dtype, dot=False):
    """A function that multiplies rows by `weight`."""
    kernels = CpuKernels(2, dot)
    table = kernels.matrix(Projection(torch.zeros(1, 2, dtype=dtype), None), "plain")
    matrix = kernels.matrix(Projection(weight, None), "plain")
    definition = Definition(lambda ops: ops.pick(ops.embed(table)), matrix, 1.0, dtype, "cpu")
    return kernels.build(definition).logits


def check_logits(scheme, dtype, dot, inputs):
    weight = scheme.draw(70, inputs)
    multiply, decoded = unembedder(weight, dtype, dot), weight.decode().double()
    for num_rows in [*range(1, CODED_TILE_ROWS + 2), MAX_CODED_ROWS + 1, 300]:
        x = (torch.randn(num_rows, inputs) + 0.5).to(dtype)
        precision = 2**-21 if dtype == torch.float32 else 2**-15
        if dot and (scheme.code == "e4m3" or scheme.group > MAX_ROUNDED_GROUP):
            precision = 2**-8  # That instruction takes weights that are rounded to bfloat16.
        error = (multiply(x) - x.double() @ decoded.T).abs()
        bound = precision * x.double().abs().amax(1, keepdim=True) * decoded.abs().sum(1)
        assert (error <= bound).all(), (inputs, num_rows)


@each_scheme
@each_path
def test_products_equal_those_of_the_decoded_matrix(scheme, path):
    # Less than a group, odd, a short last group, and more than is restored at once
    for inputs in [6, 47, 51, 176, 1104, 1101]:
        check_logits(scheme, path.dtype, path.bfloat16_dot, inputs)


def test_a_float16_model_takes_quantised_weights():
    check_logits(SCHEMES["awq"], torch.float16, False, 176)


@pytest.mark.parametrize("group", [272, 512])
def test_long_groups(group):
    for dot in False, True:
        check_logits(SCHEMES["awq"]._replace(group=group), torch.bfloat16, dot, 1101)


def test_the_largest_codes_and_activations_do_not_overflow():
    codes = torch.full((1, 1024), 255, dtype=torch.uint8)
    multiply = unembedder(
        Quantized("uint8", 1024, 1024, codes, torch.ones(1, 1).bfloat16()), torch.bfloat16
    )
    found = multiply(torch.tensor([[3.0], [-3.0], [0.0]]).expand(3, 1024))
    torch.testing.assert_close(found[:, 0], torch.tensor([3.0, -3, 0]) * 127 * 1024)


def test_an_outlier_or_a_nan_costs_other_activations_nothing():
    weight = SCHEMES["int4"].draw(40, 96)
    weight.scales[:, 1] = 0
    multiply, x = unembedder(weight, torch.bfloat16), torch.randn(3, 96).bfloat16()
    expected = multiply(x)
    x[0, 40], x[1, 3] = 1e9, torch.nan
    found = multiply(x)
    assert found[1].isnan().all() and torch.equal(found[::2], expected[::2])


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 0), (torch.bfloat16, 1e-4)])
@pytest.mark.parametrize("num_rows", [1, 256])
@pytest.mark.parametrize("code", BITS)
def test_every_code_is_read_at_every_place(code, num_rows, dtype, tolerance):
    codes = (torch.arange(256)[:, None] + torch.arange(256)) % (1 << BITS[code])
    codes = codes.where((codes & 0x7F != 0x7F) | (code != "e4m3"), 0).byte()
    scale_type = torch.float32 if code == "e4m3" else torch.bfloat16
    weight = Quantized(code, 256, 256, pack(codes, BITS[code]), torch.ones(256, 1).to(scale_type))
    multiply = unembedder(weight, dtype)
    found = torch.cat([multiply(rows) for rows in torch.eye(256).split(num_rows)])
    torch.testing.assert_close(found, weight.decode().T, rtol=0, atol=tolerance)


def call(address, *arguments):
    numbers = [it.data_ptr() if isinstance(it, torch.Tensor) else it for it in arguments]
    ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * len(numbers))(address)(*numbers)


@pytest.mark.parametrize("name", ["nvfp4", "fp8"])
def test_other_processors_tiles_and_look_up_give_the_same_products(name, monkeypatch):
    """AVX-512's tiles, and the look-up of a processor with no byte shuffle, run anywhere."""
    monkeypatch.setattr(decoders, "CODED_TILE_ROWS", 8)
    monkeypatch.setattr(decoders, "_MAX_SUMS", 16)
    monkeypatch.setattr(integers, "FEATURES", frozenset())
    weight, x = SCHEMES[name].draw(32, 176), torch.randn(8, 176)
    matrix, left = CpuKernels(1).matrix(Projection(weight, None), "plain"), x
    form, group_size = matrix.form, matrix.group_size
    if form.has_whole_numbers:
        left = torch.empty(8, rounding.rounded_width(176, group_size), dtype=rounding.ROUNDED)
        for row, rounded in zip(x, left, strict=True):
            call(
                rounding.rounding_routine(x.dtype, form.line_depths), row, rounded, 176, group_size
            )
    routine = decoders.product_routine.__wrapped__(form, left.dtype)
    for count in range(1, 9):
        sums, offsets = torch.empty(count, 32), torch.arange(8) * left.shape[1]
        call(routine, matrix.panels, group_size, 176, sums, left, offsets, count)
        torch.testing.assert_close(sums, x[:count] @ weight.decode().T, atol=3e-4, rtol=0)


@each_scheme
def test_weights_stay_as_small_as_they_came(scheme):
    weight = scheme.draw(64, 1040)
    for role in "plain", "gated":
        panels = CpuKernels(1).matrix(Projection(weight, None), role).panels
        assert weight.nbytes <= panels.nbytes <= 1.01 * weight.nbytes


def quantizing(parts, scheme):
    """From now on, `parts` makes matrices in this scheme."""
    generator = torch.Generator()
    parts.weight = lambda outputs, inputs: scheme.draw(outputs, inputs, generator)


@each_path
@pytest.mark.parametrize("num_tokens", [1, 3, 300])
@pytest.mark.parametrize(("name", "width"), [("awq", 51), ("nvfp4", 96), ("int8-with-all", 176)])
def test_a_gated_block_with_biases(path, name, width, num_tokens):
    def write(parts):
        table, residual = parts.signs(num_tokens, width), parts.matrix(num_tokens, 45)
        quantizing(parts, SCHEMES[name])
        gate_up = parts.matrix(2 * (width + 16), width, "gated", bias=True)
        down = parts.matrix(45, width + 16, bias=True)

        def forward(ops):
            x = ops.norm(ops.pick(ops.embed(table)), unit_norm(width))
            gated = ops.project_gate(x, gate_up)
            return ops.project_add(ops.pick(ops.embed(residual)), gated, down, 0.3)

        return forward

    check(path, write, num_tokens)


@each_path
@pytest.mark.parametrize("num_tokens", [1, 9, 300])
@pytest.mark.parametrize(("name", "width"), [("int4", 51), ("mxfp4", 96), ("fp8", 176)])
def test_experts(path, name, width, num_tokens):
    def write(parts):
        plain_experts = parts.experts

        def experts(*shape):
            quantizing(parts, SCHEMES[name])
            return plain_experts(*shape)

        parts.experts = experts
        return mixture(Routing(4, 3), width, num_tokens)(parts)

    check(path._replace(tolerance=2 * path.tolerance), write, num_tokens)


@each_path
@pytest.mark.parametrize("num_tokens", [1, 70])
def test_joined_matrices_put_their_outputs_end_to_end(path, num_tokens):
    def write(parts):
        table, each = parts.signs(num_tokens, 96), [parts.matrix(5, 96, bias=True)]
        for name, outputs in [("int4", 70), ("fp8", 1), ("awq", 32)]:
            quantizing(parts, SCHEMES[name])
            each.append(parts.matrix(outputs, 96, bias=name == "int4"))
        joined = parts.kernels.joined(each)
        return lambda ops: ops.project(ops.copy(ops.pick(ops.embed(table))), joined)

    check(path, write, num_tokens)


def mix(kernels, mixer, table, heads, block_size, passes):
    """Each position's row of `table` goes through one mixer, over an FP8 pool full of NaN."""
    tables = Tables(layout := lay_out([mixer], heads, block_size, FP8.itemsize))
    batches = [tables.batch(spans) for spans in passes]
    matrix = kernels.matrix(Projection(table, None), "plain")

    def forward(ops):
        operation = ops.attention if isinstance(mixer, Attention) else ops.recur
        return ops.pick(operation(ops.embed(matrix), mixer))

    model = kernels.build(Definition(forward, matrix, 1.0, table.dtype, table.device, fp8_kv=True))
    kv, outputs = model.new_kv((tables.num_blocks(), *layout.block_shape)).fill_(torch.nan), []
    assert kv.dtype == FP8
    for batch in batches:
        tokens = torch.cat([torch.arange(*span) for span in batch.spans.tolist()])
        outputs.append(model.forward(tokens, kv, kernels.plan(batch, heads, block_size), None))
    return torch.cat(outputs).float()


def check_mixer(path, *arguments):
    found = mix(CpuKernels(3, path.bfloat16_dot), *arguments)
    expected = mix(ReferenceKernels(), *arguments)
    assert ((found - expected).norm(dim=1) <= 2 * path.tolerance * expected.norm(dim=1)).all()


def quarter_turns(num_positions, head_dim):
    """A rotation that rounds nothing, so that both back ends round the same keys."""
    angles = torch.randint(4, (num_positions, head_dim // 2)) * torch.pi / 2
    return torch.stack([angles.cos(), angles.sin()], dim=1).round()


@each_path
@pytest.mark.parametrize(
    ("heads", "window", "block_size"),
    [
        (Heads(6, 2, 22), 0, 6),
        (Heads(4, 4, 64), 0, 16),
        (Heads(8, 1, 128), 0, 32),
        (Heads(6, 2, 22), 9, 2),
        (Heads(4, 2, 64), 33, 16),
    ],
    ids=str,
)
def test_attention_over_an_fp8_pool(path, heads, window, block_size):
    rotary, scales = quarter_turns(256, heads.head_dim), (0.005, 0.37)  # Some keys are clamped.
    attention = Attention(1, heads, heads.head_dim**-0.5, rotary, window=window, kv_scales=scales)
    table = torch.randn(256, (heads.num_heads + 2 * heads.num_kv_heads) * heads.head_dim)
    check_mixer(path, attention, table.to(path.dtype), heads, block_size, WINDOW_PASSES)


def test_the_fp8_pool_rounds_and_clamps_as_torch_does():
    steps = torch.arange(127, dtype=torch.uint8).view(FP8).float()
    ties = (steps[1:] + steps[:-1]) / 2
    near = [ties.nextafter(torch.tensor(limit)) for limit in (0.0, 1e9)]
    sizes = torch.cat([steps, ties, *near, torch.tensor([1e-30, 449, 464, 465, 1e4, 1e9, 1e30])])
    values, heads = torch.cat([sizes, -sizes]).view(-1, 32), Heads(1, 1, 32)
    # With a window of one, a token's output is its own value.
    attention = Attention(0, heads, 1.0, quarter_turns(len(values), 32), window=1)
    table = torch.cat([torch.zeros(len(values), 64), values], dim=1)
    found = mix(CpuKernels(1), attention, table, heads, 16, [[(0, 0, len(values), ())]])
    expected = values.clamp(-448, 448).to(FP8).float()
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-15)


@each_path
def test_nan_in_an_fp8_pool_reaches_the_tokens_that_attend_to_it(path):
    heads, table, rotary = (
        Heads(1, 1, 32),
        torch.randn(20, 96).to(path.dtype),
        quarter_turns(20, 32),
    )
    rotary[17] = torch.nan
    attention, passes = Attention(0, heads, 1.0, rotary), [[(0, 0, 19, ())], [(0, 19, 20, ())]]
    found = mix(CpuKernels(1, path.bfloat16_dot), attention, table, heads, 16, passes)
    assert found[:17].isfinite().all() and found[17:].isnan().all()


def test_recurrent_states_in_an_fp8_pool_stay_float32():
    heads, noise = DeltaHeads(2, 4, 10, 37, 4), torch.randn
    norm = Norm(noise(heads.value_dim), 1e-3)
    recurrence = Recurrence(1, heads, noise(heads.channels, 4) / 2, torch.rand(4), noise(4), norm)
    table = noise(256, heads.channels + heads.values + 2 * 4)
    check_mixer(PATHS["float32"], recurrence, table, Heads(1, 1, 16), 16, RECURRENT_PASSES)
