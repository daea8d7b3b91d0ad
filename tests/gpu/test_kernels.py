"""The Triton kernels against the reference: on the GPU if there is one, or else interpreted."""

import pytest
import torch

from benchmarks.gpu_check import kernels as checks
from benchmarks.gpu_check.common import DTYPES, HALF, TOLERANCES, noise
from benchmarks.gpu_check.kernels import SCENES
from warmfleet.kernels.gpu.backend import TritonKernels
from warmfleet.kernels.interface import Heads

each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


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
@pytest.mark.parametrize("adds", [False, True])
@pytest.mark.parametrize("width", [7, 576, 4096])
def test_norm_and_residual_match_the_reference(width, adds, dtype):
    assert checks.check_add_norm(width, dtype, adds) <= TOLERANCES[dtype]


@each_dtype
@pytest.mark.parametrize("width", [7, 1024, 1537])
def test_gate_matches_the_reference(width, dtype):
    assert checks.check_gate(width, dtype) <= TOLERANCES[dtype]


def test_a_step_that_wants_no_output_passes_no_rows():
    kernels, none = TritonKernels(), noise(0, 32, dtype=HALF)
    assert kernels.add_norm(none, none, noise(32, dtype=HALF), 1e-6).shape == (0, 32)
    assert kernels.gate(none).shape == (0, 16)
