"""The Triton kernels against the reference: on the GPU if there is one, or else interpreted."""

import pytest
import torch
import triton
import triton.language as tl

from benchmarks.gpu_check import kernels as checks
from benchmarks.gpu_check import quantized
from benchmarks.gpu_check.common import DEVICE, DTYPES, HALF, TOLERANCES, make_batch, noise
from benchmarks.gpu_check.kernels import SCENES
from benchmarks.gpu_check.quantized import LAYOUTS
from warmfleet.kernels.gpu.backend import TritonKernels
from warmfleet.kernels.gpu.codes import from_fp8, to_fp8
from warmfleet.kernels.gpu.tuning import product_tile
from warmfleet.kernels.interface import (
    GELU,
    SIGMOID,
    Activation,
    DeltaHeads,
    Heads,
    Norm,
    Projection,
    Routing,
)

each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)
CLAMPED = Activation(1.702, limit=2.0, shift=1.0)


@each_dtype
@pytest.mark.parametrize("scene", SCENES)
def test_attention_matches_the_reference(scene, dtype):
    assert checks.check_attend(SCENES[scene], Heads(3, 1, 64), dtype) <= TOLERANCES[dtype]


@pytest.mark.parametrize(
    ("scene", "heads"),
    [
        ("mixed", Heads(8, 2, 128)),
        ("mixed", Heads(2, 2, 80)),
        ("mixed", Heads(20, 1, 8)),
        ("mixed", Heads(2, 1, 256)),
        ("shared", Heads(7, 1, 128)),
        ("blocks of 24", Heads(7, 1, 24)),
    ],
    ids=str,
)
def test_attention_takes_any_group_and_head_size(scene, heads):
    assert checks.check_attend(SCENES[scene], heads, HALF) <= TOLERANCES[HALF]


@each_dtype
@pytest.mark.parametrize(
    ("scene", "heads", "normed"),
    [
        ("mixed", Heads(14, 2, 128), True),
        ("mixed", Heads(3, 1, 64), False),
        ("blocks of 24", Heads(2, 2, 24), True),
        ("64-bit offsets", Heads(4, 2, 64), False),
    ],
    ids=str,
)
def test_rotary_writes_this_steps_slots_and_no_others(scene, heads, normed, dtype):
    assert checks.check_rotate_and_store(SCENES[scene], heads, dtype, normed) <= TOLERANCES[dtype]


@each_dtype
@pytest.mark.parametrize("width", [7, 576, 4096])
def test_norm_matches_the_reference(width, dtype):
    assert checks.check_norm(width, dtype) <= TOLERANCES[dtype]


@each_dtype
@pytest.mark.parametrize("width", [7, 1024, 1537])
def test_gate_matches_the_reference(width, dtype):
    assert checks.check_gate(width, dtype) <= TOLERANCES[dtype]


@pytest.mark.parametrize("normed", [False, True])
@pytest.mark.parametrize(("head_dim", "rotary_dim"), [(128, 64), (22, 6)])
def test_partial_rotary_leaves_the_rest_of_a_head_unturned(head_dim, rotary_dim, normed):
    scene, heads = SCENES["mixed"], Heads(3, 1, head_dim)
    assert checks.check_rotate_and_store(scene, heads, HALF, normed, rotary_dim) <= TOLERANCES[HALF]


@each_dtype
@pytest.mark.parametrize(
    ("routing", "num_tokens"),
    [
        (Routing(37, 5, normalize=False), 1),
        (Routing(18, 4, "sigmoid", scale=2.5, num_groups=6, top_groups=2), 9),
        (Routing(3, 2), 110),  # An expert's tokens take several of the larger tiles.
    ],
    ids=["softmax", "sigmoid-groups", "many"],
)
def test_experts_match_the_reference(routing, num_tokens, dtype):
    assert checks.check_experts(routing, 130, 37, num_tokens, dtype) <= TOLERANCES[dtype]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])
def test_each_expert_lists_its_pairs_even_when_a_token_is_nan(scoring):
    kernels, logits = TritonKernels(), noise(130, 12, dtype=torch.float32)
    logits[3] = torch.nan
    plan = kernels.plan(make_batch([(0, 130)], 16), Heads(1, 1, 16), 16)
    routes = kernels.route(logits, Routing(12, 8, scoring, num_groups=3, top_groups=2), plan)
    assert all(len(set(ids) & set(range(12))) == 8 for ids in routes.ids.tolist())
    for expert, count in enumerate(routes.counts):
        [expected] = torch.where(routes.ids.flatten() == expert)
        assert routes.pairs[expert, :count].tolist() == expected.tolist()


def test_a_step_that_wants_no_output_passes_no_rows():
    kernels, none = TritonKernels(), noise(0, 32, dtype=HALF)
    assert kernels.norm(none, Norm(noise(32, dtype=HALF), 1e-6)).shape == (0, 32)
    assert kernels.gate(none).shape == (0, 16)
    matrix = kernels.matrix(Projection(LAYOUTS["AWQ"].draw(6, 32), None), "gated")
    assert kernels.project_gate(none, matrix, GELU).shape == (0, 3)


@pytest.mark.parametrize("activation", [GELU, SIGMOID, CLAMPED], ids=["gelu", "sigmoid", "clamped"])
def test_every_activation_matches_the_reference_alone_and_in_experts(activation):
    assert checks.check_gate(1537, HALF, activation) <= TOLERANCES[HALF]
    assert checks.check_experts(Routing(5, 2), 130, 37, 9, HALF, activation) <= TOLERANCES[HALF]


@pytest.mark.parametrize(
    ("heads", "window", "dtype", "block_size"),
    [
        (Heads(4, 2, 22), 9, torch.float32, 16),
        (Heads(2, 1, 256), 140, HALF, 24),  # Long enough to be split
        (Heads(2, 1, 512), 0, HALF, 16),
    ],
    ids=str,
)
def test_windows_and_sinks_match_the_reference(heads, window, dtype, block_size):
    assert checks.check_window(heads, window, dtype, block_size) <= 2 * TOLERANCES[dtype]


@pytest.mark.parametrize(
    ("heads", "dtype"),
    [(DeltaHeads(1, 2, 10, 37, 4), torch.float32), (DeltaHeads(1, 1, 128, 128, 2), HALF)],
    ids=str,
)
def test_the_delta_rule_matches_the_reference_in_chunks_steps_and_saved_states(heads, dtype):
    assert checks.check_recurrence(heads, dtype) <= 5 * TOLERANCES[dtype]


@each_dtype
@pytest.mark.parametrize("scene", ["mixed", "blocks of 24"])
def test_attention_reads_an_fp8_pool_with_its_scales(scene, dtype):
    assert checks.check_attend(SCENES[scene], Heads(3, 1, 24), dtype, fp8=True) <= TOLERANCES[dtype]


@each_dtype
def test_an_fp8_pool_gets_the_bytes_that_the_reference_stores(dtype):
    assert checks.check_fp8_store(Heads(3, 2, 64), dtype) <= 1e-3


@triton.jit
def _through_fp8(source, target, COUNT: tl.constexpr):
    index = tl.arange(0, COUNT)
    tl.store(target + index, from_fp8(to_fp8(tl.load(source + index))))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_every_fp8_value_comes_back_from_the_pool_and_nan_too():
    values = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float().to(DEVICE)
    found = torch.empty_like(values)
    _through_fp8[(1,)](values, found, len(values))
    torch.testing.assert_close(found, values, rtol=0, atol=0, equal_nan=True)


@each_dtype
@pytest.mark.parametrize("layout", LAYOUTS)
def test_quantised_products_match_the_decoded_weights(layout, dtype):
    """Every row ends in a short group, and one in half a byte."""
    error = quantized.check_products(LAYOUTS[layout], 150, 19, (1, 3, 17), dtype)
    assert error <= TOLERANCES[dtype]


@pytest.mark.parametrize("layout", ["AWQ", "NVFP4", "FP8 in blocks"])
def test_quantised_experts_match_the_decoded_weights(layout):
    assert quantized.check_experts(LAYOUTS[layout], 150, 19, (1, 9), HALF) <= TOLERANCES[HALF]


def test_programs_that_divide_a_long_row_add_up_their_parts_every_time():
    assert product_tile(3, 1, 38, 800, run=32, itemsize=2).parts == 3
    assert quantized.check_products(LAYOUTS["AWQ"], 800, 19, (3, 3), HALF) <= TOLERANCES[HALF]
