import itertools
import os
import subprocess
import sys

import pytest
import torch

from warmfleet.kernels import sampling
from warmfleet.kernels.cpu import sampling as cpu
from warmfleet.kernels.sampling import noise_keys

# The interpreter computes with numpy, which warns of log(0) and the like.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def triton_pick(*tensors):
    gpu = pytest.importorskip("warmfleet.kernels.gpu.sampling")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    return gpu.pick(*(tensor.to(device) for tensor in tensors)).cpu()


def keys_for(draws):
    return torch.from_numpy(noise_keys(draws))


def awkward_batch(vocab_size, repeats):
    """Every mix of settings, on logits that are flat or peaked, tied or not, and partly banned."""
    mixes = itertools.product([0.3, 1.0, 5.0], [0, 3, 400], [1.0, 0.6, 1e-9], [0.0, 0.05])
    extremes = [(0, 0, 1, 0), (1e-10, 0, 0.5, 0), (1e10, 2, 1, 0), (1, 0, 1e-30, 0), (1, 0, 1, 1)]
    settings = torch.tensor([*mixes, *extremes] * repeats)
    generator = torch.Generator().manual_seed(vocab_size)
    logits = torch.randn(len(settings), vocab_size, generator=generator)
    logits *= 4 * torch.rand(len(settings), 1, generator=generator)
    logits[::2] = logits[::2].bfloat16().float()
    logits[::5, 2::3] = -torch.inf
    logits[::7, 2:] = -torch.inf
    logits[::3, 0] = -1e30
    return logits, settings, keys_for((7, 0, row) for row in range(len(settings)))


@pytest.mark.parametrize(
    ("pick", "vocab_size", "repeats"),
    [(cpu.pick, 5, 4), (cpu.pick, 257, 8), (cpu.pick, 9001, 4), (triton_pick, 4099, 1)],
)
def test_back_end_draws_the_specified_tokens(pick, vocab_size, repeats):
    batch = awkward_batch(vocab_size, repeats)
    assert pick(*batch).tolist() == sampling.pick(*batch).tolist()


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "min_p", "num_kept"),
    [
        (1.0, 0, 1.0, 0.0, 6),
        (2.5, 0, 1.0, 0.0, 6),
        (1.0, 4, 1.0, 0.0, 4),
        (1.0, 0, 0.7, 0.0, 3),
        (1.0, 0, 1.0, 0.2, 4),
        (1.0, 3, 0.7, 0.0, 2),  # top_p applies to what top_k leaves.
        (0.5, 0, 1.0, 0.2, 2),  # min_p applies after the temperature.
    ],
)
def test_draws_follow_the_truncated_distribution(temperature, top_k, top_p, min_p, num_kept):
    probabilities, tokens = torch.tensor([0.4, 0.25, 0.15, 0.1, 0.07, 0.03]), [9, 0, 299, 4, 5, 256]
    num_draws = 20_000
    logits = torch.full((num_draws, 300), -torch.inf)
    logits[:, tokens] = probabilities.log()
    settings = torch.tensor([[temperature, top_k, top_p, min_p]] * num_draws)
    keys = keys_for((row % 50, row // 50 % 4, row // 200) for row in range(num_draws))
    counts = cpu.pick(logits, settings, keys).bincount(minlength=300)[tokens[:num_kept]]
    expected = probabilities[:num_kept] ** (1 / temperature)
    expected *= num_draws / expected.sum()
    assert counts.sum() == num_draws
    assert ((counts - expected) ** 2 / expected).sum() < 25  # Chi-squared, p < 0.0002.


def test_a_long_tail_gets_its_share_evenly():
    num_draws, vocab_size = 4000, 4096
    logits = torch.zeros(num_draws, vocab_size)
    logits[:, 0] = torch.tensor(vocab_size - 1.0).log()
    settings = torch.tensor([[1.0, 0, 1, 0]] * num_draws)
    tokens = cpu.pick(logits, settings, keys_for((1, 0, row) for row in range(num_draws)))
    tail = tokens[tokens > 0]
    assert abs(len(tail) - num_draws / 2) < 4 * (num_draws / 4) ** 0.5
    for bins in (tail % 16, tail // 256):
        assert ((bins.bincount() - len(tail) / 16) ** 2 / (len(tail) / 16)).sum() < 45


@pytest.mark.parametrize("forbid", [sampling.forbid, cpu.forbid])
def test_a_mask_forbids_the_tokens_with_clear_bits_in_its_own_row(forbid):
    logits = torch.ones(3, 70)
    masks = torch.zeros(2, 12, dtype=torch.uint8)
    masks[0, 0], masks[0, 8], masks[1, 4:8] = 0b10000010, 0b11100000, 0xFF
    forbid(logits, torch.tensor([2, 0]), masks)
    kept = [row.isfinite().nonzero().flatten().tolist() for row in logits]
    assert kept == [list(range(32, 64)), list(range(70)), [1, 7, 69]]


@pytest.mark.parametrize("pick", [cpu.pick, triton_pick])
def test_broken_logits_still_give_a_token_of_the_vocabulary(pick):
    logits = torch.randn(8, 300, generator=torch.Generator().manual_seed(0))
    logits[0], logits[1], logits[2], logits[3] = torch.nan, -torch.inf, torch.inf, -torch.nan
    logits[4, 7], logits[5, 7], logits[6, 7] = torch.nan, torch.inf, -torch.nan
    keys = keys_for((0, 0, row) for row in range(8))
    for setting in ([0.0, 0, 1, 0], [1.0, 0, 0.1, 0], [1.0, 20, 0.5, 0.1]):
        settings = torch.tensor([setting] * 8)
        tokens = pick(logits, settings, keys)
        assert ((tokens >= 0) & (tokens < 300)).all()
        assert tokens[7] == sampling.pick(logits[7:], settings[7:], keys[7:])


def test_triton_kernel_compiles_for_an_h100_with_no_spills(tmp_path):
    pytest.importorskip("triton")
    script = """
import subprocess, sys, triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from warmfleet.kernels.gpu.sampling import LAUNCH, TILE, pick_kernel

constants = {"VOCAB": 151936, "TILE": TILE}
pointers = {"logits": "*fp32", "settings": "*fp32", "keys": "*i32", "tokens": "*i64"}
aligned = {(index,): [["tt.divisibility", 16]] for index in range(4)}
signature = pointers | dict.fromkeys(constants, "constexpr")
source = ASTSource(pick_kernel, signature, constants, aligned)
kernel = triton.compile(source, GPUTarget("cuda", 90, 32), LAUNCH)
open(sys.argv[1], "wb").write(kernel.asm["cubin"])
subprocess.run([triton.knobs.nvidia.cuobjdump.path, "-res-usage", sys.argv[1]], check=True)
"""
    command = [sys.executable, "-c", script, tmp_path / "pick.cubin"]
    usage = subprocess.check_output(command, env=os.environ | {"TRITON_INTERPRET": "0"}, text=True)
    assert " STACK:0 " in usage
