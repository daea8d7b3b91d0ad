"""Compiles what the launchers would launch, for a GPU that need not be there.

`python -m tests.gpu.compiler 90` prints each kernel's resources as JSON. It is a program of its own
because a process that has imported Triton's interpreter cannot compile.
"""

import json
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from benchmarks.gpu_check.common import DEVICE, Share, make_batch
from warmfleet.kernels.gpu.backend import TritonKernels
from warmfleet.kernels.gpu.plan import PaddedPlans
from warmfleet.kernels.gpu.sampling import pick
from warmfleet.kernels.gpu.tuning import tuning_for
from warmfleet.kernels.interface import Heads

# Llama-3.1-8B's shapes with Qwen3's head norms, and Qwen2.5-0.5B's.
SHAPES = [(Heads(32, 8, 128), 4096, 14336, True), (Heads(14, 2, 64), 896, 4864, False)]
FIRST_BATCH = make_batch([(4000, 4001), (0, 40)], 16)
LATER_BATCHES = [
    make_batch([(0, 1)], 16),
    make_batch([(16, 32), (31, 32), (50_000, 50_003)], 16),
    make_batch([(9000, 9001)] * 16, 16, [Share(range(16), 8192)]),
]


def empty(*shape, dtype):
    return torch.empty(shape, dtype=dtype, device=DEVICE)


def pretend_gpu(arch):
    """Turn launches into compilations, and return the dict that collects the distinct results."""
    compiled, run = {}, triton.JITFunction.run

    def compile_only(self, *args, warmup, **kwargs):
        kernel = run(self, *args, warmup=True, **kwargs)
        compiled[kernel.hash] = kernel

    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", arch, 32),
    )
    triton.runtime.driver.set_active(driver)
    triton.JITFunction.run = compile_only
    return compiled


def launch_all(kernels, plan, layer, dtype, shape):
    heads, hidden, width, normed = shape
    num_tokens = plan.tables.tokens.numel() // 2
    kv = empty(1, 17, 2, heads.num_kv_heads, 16, heads.head_dim, dtype=dtype)
    qkv = empty(
        num_tokens, (heads.num_heads + 2 * heads.num_kv_heads) * heads.head_dim, dtype=dtype
    )
    gain, rotary = empty(hidden, dtype=dtype), empty(1, dtype=torch.float32)
    norms = (gain, gain, 1e-6) if normed else None
    kernels.attend(kernels.rotate_and_store(qkv, rotary, norms, kv, layer, plan), kv, layer, plan)
    residual = empty(num_tokens, hidden, dtype=dtype)
    kernels.add_norm(None, residual, gain, 1e-6)
    kernels.add_norm(residual, residual, gain, 1e-6)
    kernels.gate(empty(num_tokens, 2 * width, dtype=dtype))


def launch_later_steps(kernels, dtype, shape):
    heads = shape[0]
    plans = [kernels.plan(batch, heads, 16) for batch in LATER_BATCHES]
    padded = PaddedPlans(heads, 16, 7, 1000, kernels.tuning, DEVICE)
    plans += [*padded.variants(1).values(), *padded.variants(7).values()]
    for plan, layer in zip(plans, [1, 16, 3] * 2, strict=True):
        launch_all(kernels, plan, layer, dtype, shape)


def dump(kernel, option):
    with tempfile.NamedTemporaryFile() as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, option, cubin.name]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def describe(kernel):
    registers, stack = re.search(r"REG:(\d+) STACK:(\d+)", dump(kernel, "-res-usage")).groups()
    return {
        "name": kernel.name,
        "type": next(iter(kernel.src.signature.values())),
        "warps": kernel.metadata.num_warps,
        "shared_bytes": kernel.metadata.shared,
        "registers": int(registers),
        "spilled_bytes": int(stack),
        "wgmma": "wgmma" in kernel.asm["ptx"],
        "async_loads": "cp.async.cg" in kernel.asm["ptx"],
    }


def main(arch):
    compiled, kernels = pretend_gpu(arch), TritonKernels(tuning_for(divmod(arch, 10), 132))
    logits, settings = empty(1, 151936, dtype=torch.float32), empty(1, 4, dtype=torch.float32)
    pick(logits, settings, empty(1, 2, dtype=torch.int32))
    num_late = 0
    for dtype in (torch.bfloat16, torch.float16, torch.float32):
        for shape in SHAPES:
            launch_all(kernels, kernels.plan(FIRST_BATCH, shape[0], 16), 0, dtype, shape)
            num_warm = len(compiled)
            launch_later_steps(kernels, dtype, shape)
            num_late += len(compiled) - num_warm
    json.dump({"kernels": list(map(describe, compiled.values())), "late": num_late}, sys.stdout)


if __name__ == "__main__":
    main(int(sys.argv[1]))
