"""The CPU back end against the reference, on one pool each through a series of mixed steps."""

import os
import subprocess
import sys
import threading
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from warmfleet.kernels.cpu.backend import CpuKernels
from warmfleet.kernels.cpu.packing import Packer
from warmfleet.kernels.cpu.plan import CHUNK, PIECE_FIELDS, make_plan
from warmfleet.kernels.cpu.simd.native import FEATURES
from warmfleet.kernels.interface import Batch, Heads, Projection
from warmfleet.kernels.reference import ReferenceKernels
from warmfleet.worker.model.config import ModelConfig
from warmfleet.worker.model.transformer import Transformer
from warmfleet.worker.model.weights import random_weights

PLAIN = ModelConfig(
    num_layers=2,
    hidden_size=96,
    intermediate_size=160,
    num_heads=6,
    num_kv_heads=2,
    head_dim=64,
    vocab_size=128,
    max_model_len=1024,
    tied_embeddings=True,
)
AWKWARD = ModelConfig(
    num_layers=2,
    hidden_size=51,
    intermediate_size=77,
    num_heads=7,
    num_kv_heads=1,
    head_dim=22,
    vocab_size=101,
    max_model_len=1024,
    qkv_bias=True,
    output_bias=True,
    mlp_bias=True,
    head_norms=True,
)
UNGROUPED = replace(PLAIN, num_heads=2, head_dim=128, head_norms=True)
TOLERANCES = {torch.float32: 5e-5, torch.bfloat16: 0.15, torch.float16: 0.02}

# Each step maps a sequence to its new length. 1, 2 and 3 start with blocks of 0, and 4 with 1's.
STEPS = [
    {0: 1},
    {0: 601, 5: 17},
    {0: 602},
    {1: 540, 5: 18},
    {0: 603, 1: 541, 2: 385, 3: 203, 5: 19},
    {1: 542, 4: 529, 0: 604, 2: 386, 3: 204, 5: 160},
]
FORKS = {1: (0, 384), 2: (0, 384), 3: (0, 192), 4: (1, 528)}


def build(config, dtype, kernels, values=None):
    """A model in `dtype`, whose weights are rounded to `values`."""
    weights = random_weights(config, values or dtype, "cpu")

    def sharpened(name, shape):  # Attention that looks at few positions shows a wrong one.
        return weights(name, shape).to(dtype) * (2 if ".q_" in name else 1)

    return Transformer(config, sharpened, kernels)


def play(model, block_size=16):
    """Run STEPS over shuffled blocks of a pool full of NaN, and return all their logits."""
    rng = np.random.default_rng(0)
    width = 624 // block_size + 1
    tables = rng.permutation(6 * width).reshape(6, width).astype(np.int32)
    lengths = dict.fromkeys(range(6), 0)
    for child, (parent, length) in FORKS.items():
        tables[child, : length // block_size] = tables[parent, : length // block_size]
        lengths[child] = length // block_size * block_size
    kv = model.new_kv(tables.size, block_size).fill_(torch.nan)
    logits = []
    for step in STEPS:
        spans = np.int32([(lengths[sequence], stop) for sequence, stop in step.items()])
        plan = model.kernels.plan(Batch(spans, tables[list(step)]), model.heads, block_size)
        tokens = torch.from_numpy(rng.integers(model.config.vocab_size, size=np.diff(spans).sum()))
        logits.append(model.logits(model.forward(tokens, kv, plan)))
        lengths |= step
    return torch.cat(logits)


def check_against_reference(config, dtype, block_size, num_threads=2, bfloat16_dot=False):
    expected = play(build(config, torch.float32, ReferenceKernels(), dtype), block_size)
    logits = play(build(config, dtype, CpuKernels(num_threads, bfloat16_dot)), block_size)
    torch.testing.assert_close(logits, expected, atol=TOLERANCES[dtype], rtol=0)


@pytest.mark.parametrize(
    ("dtype", "dot"),
    [(torch.float32, False), (torch.bfloat16, False), (torch.bfloat16, True)],
    ids=str,
)
@pytest.mark.parametrize(
    ("config", "block_size", "num_threads"),
    [
        (PLAIN, 16, 1),
        (PLAIN, 32, 2),
        (PLAIN, 24, 3),
        (AWKWARD, 16, 2),
        (AWKWARD, 2, 5),
        (UNGROUPED, 16, 2),
    ],
)
def test_logits_match_the_reference(config, block_size, num_threads, dtype, dot):
    check_against_reference(config, dtype, block_size, num_threads, dot)


def test_bfloat16_is_no_further_from_float32_than_the_reference_is():
    exact = play(build(PLAIN, torch.float32, ReferenceKernels(), torch.bfloat16))
    ours, theirs = (
        play(build(PLAIN, torch.bfloat16, k))
        for k in (CpuKernels(2, bfloat16_dot=True), ReferenceKernels())
    )
    assert (ours - exact).norm() <= (theirs - exact).norm()


def with_unembedding(matrix, dot):
    """A model with 12-bit weights whose unembedding is `matrix`, [128, 96]."""
    weights = random_weights(PLAIN, torch.bfloat16, "cpu")
    given = {"model.embed_tokens.weight": matrix}
    kernels = CpuKernels(2, dot)
    return Transformer(PLAIN, lambda n, shape: given.get(n, weights(n, shape)), kernels)


def hard_weights(share_of_zeros):
    """Outputs of every scale, one of zeros, and weights far below the rest of their output."""
    generator = torch.Generator().manual_seed(0)
    matrix = torch.randn(128, 96, generator=generator)
    matrix[torch.rand(128, 96, generator=generator) < share_of_zeros] = 0
    matrix[[0, 31, 31, 77, 127], [0, 94, 95, 3, 95]] = torch.tensor([1e-9, -1e-6, 0, -0.0, 3e-5])
    matrix[40] = 0
    matrix[50, :18] = 8 * 0.5 ** torch.arange(18)  # Each exponent in reach, and two beyond
    return (matrix * 2 ** torch.linspace(-60, 60, 128)[:, None]).bfloat16()


@pytest.mark.parametrize("dot", [False, True])
@pytest.mark.parametrize("share_of_zeros", [0, 0.5])
def test_every_bit_of_a_weight_is_kept(share_of_zeros, dot):
    matrix = hard_weights(share_of_zeros)
    model, units = with_unembedding(matrix, dot), torch.eye(96, dtype=torch.bfloat16)
    for num_rows in [1, 2, 3, 5, 8, 19, 96]:  # Each stray adds a correction, in float32.
        found = torch.cat([model.logits(part) for part in units.split(num_rows)]).T
        assert ((found - matrix).abs() <= matrix.abs().amax(1, keepdim=True) * 2**-36).all()


def test_dense_weights_take_12_bits_and_pruned_ones_stay_plain():
    dense = torch.randn(64, 2048, generator=torch.Generator().manual_seed(0)).bfloat16()
    pack = Packer(pair=2).pack
    assert pack(Projection(dense, None)).panels.nbytes < 0.76 * dense.nbytes
    assert not pack(Projection(dense.relu(), None)).squeezed


def test_float16_matches_the_reference():
    check_against_reference(AWKWARD, torch.float16, 16)


def test_float32_takes_an_odd_block_size():
    check_against_reference(PLAIN, torch.float32, 5)


@pytest.mark.skipif("+avx2" not in FEATURES, reason="this processor cannot run AVX2")
def test_bfloat16_and_its_emulated_dot_match_the_reference_with_only_avx2():
    script = (
        "from tests.kernels.test_cpu import *\n"
        "assert CpuKernels.layout == 'strips'\n"
        "check_against_reference(PLAIN, torch.bfloat16, 16)\n"
        "check_against_reference(AWKWARD, torch.bfloat16, 3)\n"
        "check_against_reference(PLAIN, torch.bfloat16, 16, bfloat16_dot=True)\n"
        "check_against_reference(AWKWARD, torch.bfloat16, 2, bfloat16_dot=True)\n"
        "test_every_bit_of_a_weight_is_kept(0, dot=False)\n"
    )
    processor = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma,+f16c"}
    subprocess.run([sys.executable, "-c", script], env=os.environ | processor, check=True)


@pytest.mark.skipif("+avx2" not in FEATURES, reason="LLVM compiles for this architecture alone")
def test_the_real_dot_instruction_compiles_on_any_x86_processor():
    script = (
        "from tests.kernels.test_cpu import *\n"
        "from numba import typeof\n"
        "from warmfleet.kernels.cpu import stage, team\n"
        "from warmfleet.kernels.cpu.simd.native import BFLOAT16, INT32\n"
        "arrays = np.zeros(1, stage.STAGE), np.zeros(1, stage.PASS), np.zeros((1, 1), np.int64)\n"
        "kinds = tuple(map(typeof, (0, *arrays, stage.Precision(BFLOAT16, BFLOAT16, INT32))))\n"
        "work = team._work\n"
        "work._cache.disable()\n"  # Code from the cache cannot be inspected.
        "work.compile(kinds)\n"
        "assert 'vdpbf16ps' in work.inspect_asm(kinds)\n"
        "from warmfleet.kernels.cpu.simd import codes, decoders, native, rounding\n"
        "def uses(instruction):\n"
        "    lines = native._libraries[-1].get_asm_str().splitlines()\n"
        "    return any(instruction in line and 'zmm' in line for line in lines)\n"
        "fp4 = codes.PanelFormat('e2m1', torch.float8_e4m3fn, 0, False, True)\n"
        "fp8 = codes.PanelFormat('e4m3', torch.float32, 0, False, False)\n"
        "assert rounding.rounding_routine(torch.bfloat16, 8)\n"
        "assert decoders.product_routine(fp4, torch.int16) and uses('vpshufb')\n"
        "assert (uses('vpmaddwd') or uses('vpdpwssd')) and not uses('vpmulld')\n"
        "assert decoders.product_routine(fp8, torch.bfloat16) and uses('vcvtph2ps')\n"
        "assert decoders.restoring_routine(fp8, torch.bfloat16) and uses('vcvtneps2bf16')\n"
    )
    features = "+avx2,+fma,+f16c,+avx512f,+avx512bw,+avx512dq,+avx512vl,+avx512bf16"
    processor = {"NUMBA_CPU_NAME": "znver4", "NUMBA_CPU_FEATURES": features}
    subprocess.run([sys.executable, "-c", script], env=os.environ | processor, check=True)


def test_threads_that_outnumber_the_cores_always_give_the_same_bits():
    model = build(PLAIN, torch.float32, CpuKernels(8))
    first = play(model)
    assert all(torch.equal(play(model), first) for _ in range(5))


def test_helper_threads_end_with_their_kernels():
    before = set(threading.enumerate())
    kernels = CpuKernels(3)
    helpers = set(threading.enumerate()) - before
    del kernels
    for helper in helpers:
        helper.join(10)
    assert [helper.is_alive() for helper in helpers] == [False, False]


@pytest.mark.parametrize(
    ("token", "span", "block_id", "named"),
    [
        (128, (0, 1), 0, "token"),
        (-1, (0, 1), 0, "token"),
        (0, (0, 1), 2, "block"),
        (0, (1024, 1025), 0, "position"),
    ],
)
def test_index_out_of_range_never_reaches_compiled_code(token, span, block_id, named):
    model = build(PLAIN, torch.float32, CpuKernels(1))
    batch = Batch(np.int32([span]), np.full((1, 65), block_id, np.int32))
    plan = model.kernels.plan(batch, model.heads, 16)
    with pytest.raises(AssertionError, match=named):
        model.forward(torch.tensor([token]), model.new_kv(2, 16), plan)


def test_shared_prefix_is_read_once():
    block_ids = np.int32([[*range(125), 200 + request] for request in range(16)])
    plan = make_plan(Batch(np.int32([(2005, 2006)] * 16), block_ids), Heads(9, 3, 64), 16, 2)
    pieces = np.reshape(plan.pieces, (-1, PIECE_FIELDS))
    assert sum(pieces[:, 4] - pieces[:, 3]) == 7 * CHUNK + 16 * (2006 - 7 * CHUNK)


@settings(deadline=None, max_examples=60)
@given(st.integers(0, 2**32), st.sampled_from([3, 16, 40]), st.integers(1, 9))
def test_plan_shows_every_token_each_of_its_positions_once(seed, block_size, num_threads):
    rng = np.random.default_rng(seed)
    num_requests, width = rng.integers(1, 12), 900 // block_size + 1
    block_ids = np.arange(num_requests * width, dtype=np.int32).reshape(num_requests, width)
    starts = rng.integers(800, size=num_requests)
    for request in range(1, num_requests):
        shared = rng.integers(starts[request] + 1) // block_size
        block_ids[request, :shared] = block_ids[rng.integers(request), :shared]
    spans = np.int32([starts, starts + rng.choice([1, 1, 1, 5, 99], num_requests)]).T
    plan = make_plan(Batch(spans, block_ids), Heads(8, 2, 64), block_size, num_threads)
    seen = np.zeros((len(plan.positions), 900), int)
    for first, count, request, start, stop, leads in np.reshape(plan.pieces, (-1, PIECE_FIELDS)):
        blocks = np.arange(start, stop) // block_size
        assert start % CHUNK == 0 and start < stop and leads == (start == 0)
        for row in plan.entry_rows[first : first + count]:
            assert (block_ids[plan.requests[row], blocks] == block_ids[request, blocks]).all()
            seen[row, start:stop] += 1
    assert (seen[np.arange(900) <= np.array(plan.positions)[:, None]] == 1).all()
