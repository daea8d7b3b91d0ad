"""Compiles what the launchers would launch, for a GPU that need not be there.

`python -m tests.gpu.compiler 90` prints each kernel's resources as JSON, and with a further word
does so for the shapes of `published` models, or for `quantized` weights and an FP8 pool. It is a
program of its own because a process that has imported Triton's interpreter cannot compile.

The models' tensors are on PyTorch's meta device, where reading a value on the host is an error. So
a pass that gets through here would never wait for a GPU.
"""

import json
import re
import subprocess
import sys
import tempfile
from dataclasses import replace
from itertools import product
from types import SimpleNamespace
from unittest.mock import patch

import torch
import triton
from triton.backends.compiler import GPUTarget

from benchmarks.gpu_check.common import DEVICE, GEMMA4_31B, LLAMA_8B, QWEN35_27B, Share, make_batch
from benchmarks.gpu_check.quantized import LAYOUTS
from benchmarks.gpu_check.states import Tables
from warmfleet.kernels.gpu.backend import TritonKernels
from warmfleet.kernels.gpu.buckets import Bucket
from warmfleet.kernels.gpu.copying import copy_blocks, locate
from warmfleet.kernels.gpu.plan import PaddedPlans
from warmfleet.kernels.gpu.sampling import pick
from warmfleet.kernels.gpu.tuning import tuning_for
from warmfleet.kernels.interface import SILU, Attention, Heads, Projection, Routing
from warmfleet.kernels.quantized import FP8
from warmfleet.worker.model.config import ModelConfig
from warmfleet.worker.model.loader import Loader
from warmfleet.worker.model.transformer import Transformer

QWEN2_05B = ModelConfig(17, 896, 4864, 14, 2, 64, 151936, 65536)
EVERY_TYPE = [
    replace(LLAMA_8B, head_norms=True),
    QWEN2_05B,
    replace(
        QWEN2_05B, model_type="mixtral", options={"num_local_experts": 8, "num_experts_per_tok": 2}
    ),
]
# The smallest and a large step, as a worker's warm-up has them
FIRST_BATCHES = [make_batch([(4000, 4001)], 16), make_batch([(4000, 4001), (0, 2047)], 16)]
MIXED = Bucket(48, 4, 7)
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


def launch_steps(kernels, config, dtype, compiled):
    """Return how many kernels the later steps compile."""
    if not config.layer_types:
        config = replace(config, num_layers=17 if config.model_type == "llama" else 4)
    elif not config.options.get("num_kv_shared_layers"):
        config = replace(config, num_layers=min(config.num_layers, 6))
    with torch.device("meta"), patch.object(Loader, "number", lambda *_: 1.0):
        model = Transformer(config, lambda _, shape: torch.empty(shape, dtype=dtype), kernels)
    kv, layout = model.new_kv(1, 16), model.layout(16)
    padded = PaddedPlans(model.heads, 16, MIXED, 1000, kernels.tuning, DEVICE, layout)
    first, later = (
        [kernels.plan(Tables(layout).add_states(batch), model.heads, 16) for batch in batches]
        for batches in (FIRST_BATCHES, LATER_BATCHES)
    )
    later += [plan for size in (1, 7, MIXED) for plan in padded.variants(size).values()]
    for plans in first, later:
        num_warm = len(compiled)
        for plan in plans:
            tokens = torch.empty(plan.tables.tokens.numel() // 2, dtype=torch.int64, device="meta")
            model.forward(tokens, kv, plan)
    return len(compiled) - num_warm


def launch_quantized(kernels):
    """Every layout through both kernels, and the widest codes through every tile."""
    half, heads = torch.bfloat16, Heads(8, 2, 128)
    for name, layout in LAYOUTS.items():
        matrix = kernels.matrix(Projection(layout.draw(256, 2880), None), "plain")
        for size in (1, 16, 64, 2048) if name == "FP8 in blocks" else (1, 16):
            x = empty(size, 2880, dtype=half)
            kernels.project_add(empty(size, 256, dtype=half), x, matrix, 1.0)
    experts = kernels.experts([LAYOUTS["MXFP4"].draw(256, 2880)] * 4, 4, "gated")
    for batch in FIRST_BATCHES:
        plan = kernels.plan(batch, heads, 16)
        size, kv = plan.tables.tokens.numel() // 2, empty(1, 1, 2, 2, 16, 128, dtype=FP8)
        routes = kernels.route(empty(size, 4, dtype=torch.float32), Routing(4, 2), plan)
        kernels.experts_gate(empty(size, 2880, dtype=half), routes, experts, SILU)
        attention = Attention(0, heads, 1.0, empty(1, 2, 64, dtype=torch.float32))
        queries = kernels.rotate_and_store(empty(size, 12 * 128, dtype=half), attention, kv, plan)
        kernels.attend(queries, kv, 0, plan)


def dump(kernel, option):
    with tempfile.NamedTemporaryFile() as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, option, cubin.name]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def describe(kernel):
    registers, stack = re.search(r"REG:(\d+) STACK:(\d+)", dump(kernel, "-res-usage")).groups()
    names = kernel.src.fn.arg_names
    constants = {names[index]: value for (index, *_), value in kernel.src.constants.items()}
    return {
        "name": kernel.name,
        "type": next(iter(kernel.src.signature.values())),
        "head_dim": constants.get("HEAD_DIM"),
        "code": constants.get("CODE"),
        "precision": constants.get("PRECISION"),
        "warps": kernel.metadata.num_warps,
        "shared_bytes": kernel.metadata.shared,
        "registers": int(registers),
        "spilled_bytes": int(stack),
        "wgmma": "wgmma" in kernel.asm["ptx"],
        "async_loads": "cp.async.cg" in kernel.asm["ptx"],
    }


def launch_models(kernels, published, compiled):
    logits, settings = empty(1, 151936, dtype=torch.float32), empty(1, 4, dtype=torch.float32)
    pick(logits, settings, empty(1, 2, dtype=torch.int32))
    blocks, table = empty(2, 2**19, dtype=torch.int32), empty(1, 2, dtype=torch.int64)
    copy_blocks(blocks, blocks, table, 8)
    locate(blocks, table)
    cases = [*product(EVERY_TYPE, (torch.bfloat16, torch.float16, torch.float32))]
    cases += product([QWEN35_27B, GEMMA4_31B], (torch.bfloat16, torch.float32))
    if published:
        from tests.published import PUBLISHED, published_config

        cases = [(published_config(name), torch.bfloat16) for name in PUBLISHED]
    return sum(launch_steps(kernels, *case, compiled) for case in cases)


def main(arch, which=None):
    compiled, kernels = pretend_gpu(arch), TritonKernels(tuning_for(divmod(arch, 10), 132))
    if which == "quantized":
        num_late = launch_quantized(kernels)
    else:
        num_late = launch_models(kernels, which == "published", compiled)
    json.dump({"kernels": list(map(describe, compiled.values())), "late": num_late}, sys.stdout)


if __name__ == "__main__":
    main(int(sys.argv[1]), *sys.argv[2:])
