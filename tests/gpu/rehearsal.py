"""Runs `make gpu-check`'s checks at their full sizes, on a GPU that computes nothing.

`python -m tests.gpu.rehearsal [--card L4|H100] [--only REGEX] [--compile]` prints a line of JSON
for each check: its peak memory, and the kernels that it is the first to need. `--compile` also
builds those, and gives their processor time and their most shared memory.

Tensors lie on PyTorch's meta device and claim to be on the GPU, so the CUDA branches run. Whatever
the host reads from them is 0. The peak is that of live tensors, with none of an allocator's waste.
"""

import argparse
import gc
import json
import os
import re
import traceback
import weakref
from contextlib import nullcontext
from functools import partial
from importlib import import_module
from types import SimpleNamespace
from unittest.mock import patch

import torch
import triton
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from triton.backends.compiler import GPUTarget

GIB = 2**30
CONTEXT_BYTES = GIB // 2  # Taken to be CUDA's own
# Compute capability, multiprocessors and GiB. The L4 has the least memory of the 24 GB cards.
CARDS = {"L4": ((8, 9), 58, 22), "H100": ((9, 0), 132, 79)}
CUDA = torch.device("cuda")
aten = torch.ops.aten


class MetaMemory(TorchDispatchMode):
    """Counts the meta tensors' bytes, and makes up the results that would depend on values."""

    def __init__(self, total):
        super().__init__()
        self.total, self.allocated, self.reserved, self.peak = total, 0, 0, 0
        self._live = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if any(isinstance(it, Tensor) and it.is_meta for it in tree_leaves(args)):
            if function.overloadpacket in (aten._local_scalar_dense, aten.item, aten.is_nonzero):
                return 0
            if function is aten.copy_.default:
                return args[0] if args[0].is_meta else args[0].zero_()
            if function is aten._unique2.default:
                return (torch.zeros(1, dtype=torch.int64),) * 3
            if function is aten.nonzero.default:
                return args[0].new_empty(args[0].numel(), args[0].ndim, dtype=torch.int64)
            if function.overloadpacket not in (aten.index, aten.index_put_):
                args = tree_map_only(Tensor, lambda it: it.to("meta"), args)
        result = function(*args, **kwargs)
        for tensor in tree_leaves(result):
            if isinstance(tensor, Tensor) and tensor.is_meta:
                self._note(tensor.untyped_storage())
        return result

    def empty_cache(self):
        self.reserved = self.allocated

    def reset_peak(self):
        self.peak = self.allocated

    def free(self):
        return self.total - CONTEXT_BYTES - self.reserved

    def _note(self, storage):
        if (key := id(storage)) not in self._live:
            self._live.add(key)
            self.allocated += storage.nbytes()
            self.reserved, self.peak = (
                max(it, self.allocated) for it in (self.reserved, self.peak)
            )
            weakref.finalize(storage, self._forget, key, storage.nbytes())
            if self.free() < 0:
                raise torch.OutOfMemoryError(f"{self.allocated / GIB:.1f} GiB are in use")

    def _forget(self, key, num_bytes):
        self._live.remove(key)
        self.allocated -= num_bytes


class MetaAsCuda(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = function.__name__, dict(kwargs or {})
        is_meta = args and isinstance(args[0], Tensor) and args[0].is_meta
        if name == "__get__" and is_meta:
            claims = {"device": CUDA, "is_cuda": True}
            return claims.get(function.__self__.__name__) or function(*args)
        if name == "pin_memory":
            return args[0]
        if name == "to":
            return self._to(*args, **kwargs)
        if name in ("cpu", "tolist") and is_meta:
            return function(self._to(args[0], "cpu"))
        if name == "scaled_dot_product_attention":  # The meta device's would make every score.
            return torch.empty_like(args[0])
        if str(kwargs.get("device")).startswith("cuda"):
            kwargs["device"] = "meta"
        kwargs.pop("pin_memory", None)
        return function(*args, **kwargs)

    def _to(self, tensor, *args, **kwargs):
        device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **kwargs)
        if device is None or (device.type == "cpu" and not tensor.is_meta):
            return tensor.to(dtype or tensor.dtype)
        if device.type == "cpu":
            return torch.zeros(tensor.shape, dtype=dtype or tensor.dtype)
        # The reference's positions keep their values, since shapes follow from them.
        is_kept = tensor.dtype == torch.int64 and not non_blocking
        return tensor if is_kept else tensor.to("meta", dtype)


class Idle:
    """A stream, an event, a graph or the CUDA runtime. Every call succeeds, and work is done."""

    def __init__(self, *args, **kwargs):
        pass

    def __getattr__(self, name):
        return lambda *args, **kwargs: name == "query"


class AnyGenerator(torch.Generator):
    def __new__(cls, device="cpu"):
        return super().__new__(cls, "cpu")


def pretend_card(name):
    (major, minor), num_processors, gib = CARDS[name]
    memory = MetaMemory(gib * GIB)
    card = SimpleNamespace(
        name=name, major=major, minor=minor, multi_processor_count=num_processors
    )
    answers = {
        "is_available": True,
        "device_count": 1,
        "current_device": 0,
        "get_device_properties": card,
        "get_device_capability": (major, minor),
        **dict.fromkeys(["stream", "graph"], nullcontext()),
        **dict.fromkeys(["synchronize", "set_sync_debug_mode", "_sleep", "graph_pool_handle"]),
    }
    patch.multiple(
        torch.cuda,
        **{call: lambda *_, answer=answer, **__: answer for call, answer in answers.items()},
        **dict.fromkeys(["Stream", "Event", "CUDAGraph", "current_stream", "cudart"], Idle),
        mem_get_info=lambda *_: (memory.free(), memory.total),
        memory_reserved=lambda *_: memory.reserved,
        memory_allocated=lambda: memory.allocated,
        max_memory_allocated=lambda: memory.peak,
        reset_peak_memory_stats=memory.reset_peak,
        empty_cache=memory.empty_cache,
    ).start()
    torch.Generator = AnyGenerator
    return memory


def pretend_launches(capability, compiles):
    """Return a list that gains (kernel, seconds, shared bytes) for each distinct compilation."""
    built, run, build = [], triton.JITFunction.run, triton.JITFunction._do_compile
    target = GPUTarget("cuda", 10 * capability[0] + capability[1], 32)

    def note(self, key, signature, device, *arguments):
        began, kernel = sum(os.times()[:4]), SimpleNamespace(metadata=SimpleNamespace(shared=0))
        if compiles:
            kernel = build(self, key, signature, device, *arguments)
        self.device_caches[device][0][key] = kernel
        built.append((self.__name__, sum(os.times()[:4]) - began, kernel.metadata.shared))
        return kernel

    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: target,
        )
    )
    triton.JITFunction._do_compile = note
    triton.JITFunction.run = lambda *args, warmup, **kwargs: run(*args, warmup=True, **kwargs)
    return built


def list_checks():
    """Import the checks, less what needs real values, a profiler or a second process."""
    import_module("benchmarks.gpu_check.common").require = lambda *_: None
    from benchmarks.gpu_check import attention_speed, checks, engine_speed, timing
    from warmfleet.kernels.reference import ReferenceKernels
    from warmfleet.worker.runner import card

    def bench(work, **_):
        work()
        return 1.0

    def gaps(driver):
        for _ in range(engine_speed.NUM_STEPS // 2):
            driver.step()
        return [0], 1

    card._problems, timing.do_bench_cudagraph, engine_speed._gaps = lambda _: [], bench, gaps
    attention_speed.causal_lower_right = lambda *_: None  # It cannot be made in a dispatch mode.
    # It takes one token at a time, which is slow and needs next to no memory.
    ReferenceKernels.recur = lambda _, x, it, *__: x.new_empty(len(x), it.heads.values)
    for stage in checks.stages():
        ahead = [it.ahead._replace(name=f"{it.name}, ahead") for it in stage.speed if it.ahead]
        alone = [it._replace(gib=0) for it in stage.speed]  # A timing has the whole card.
        for check in [*stage.correctness, *ahead, *alone]:
            if "one_device" in getattr(check.run, "keywords", {}):  # One rank holds what two would.
                check = check._replace(run=partial(check.run, tensor_parallel_size=1))
            yield check


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--card", choices=CARDS, default="L4")
    parser.add_argument("--only", default="")
    parser.add_argument("--compile", action="store_true")
    arguments = parser.parse_args()
    memory = pretend_card(arguments.card)
    built = pretend_launches(CARDS[arguments.card][0], arguments.compile)
    for check in list_checks():
        if not re.search(arguments.only, check.name):
            continue
        row = {"name": check.name, "gib": check.gib, "figures": [], "failure": None}
        try:
            with memory, MetaAsCuda():
                result = check.run()
            row["figures"] = [it.name for it in result] if isinstance(result, list) else []
        except Exception:
            row["failure"] = traceback.format_exc()
        gc.collect()
        row |= {"peak_gib": memory.peak / GIB, "left_gib": memory.allocated / GIB, "kernels": built}
        print(json.dumps(row), flush=True)
        for reset in built.clear, memory.empty_cache, memory.reset_peak:
            reset()


if __name__ == "__main__":
    main()
