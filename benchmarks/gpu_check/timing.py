"""How a kernel is timed, and the limits of this device that its time is held against."""

from collections.abc import Callable
from contextvars import ContextVar
from functools import cache
from time import perf_counter

import torch
import torch.nn.functional as F
from triton.testing import do_bench_cudagraph

from benchmarks.gpu_check.common import FULL_SIZE, HALF, Figure, noise

_is_untimed = ContextVar("is_untimed", default=False)


def seconds(work: Callable[[], object], total_ms: int = 20) -> float:
    """The median time of `work`, replayed from a CUDA graph so that launches cost nothing."""
    if FULL_SIZE and not _is_untimed.get():
        return do_bench_cudagraph(work, rep=total_ms, return_mode="median") / 1e3
    start = perf_counter()
    work()
    return perf_counter() - start


@cache
def copy_bytes_per_s() -> float:
    source = noise(2**29 if FULL_SIZE else 64, dtype=HALF)
    target = torch.empty_like(source)
    # The driver's own copy may leave the multiprocessors out; the limit is the faster way.
    ways = (lambda: target.copy_(source), lambda: torch.neg(source, out=target))
    return 2 * source.nbytes / min(map(seconds, ways))


@cache
def matmul_flops() -> float:
    """Held for a second, so that the clock settles as it does in a long prefill."""
    size = 8192 if FULL_SIZE else 16
    left, right = noise(2, size, size, dtype=HALF)
    return 2 * size**3 / seconds(lambda: F.linear(left, right), total_ms=100)


def limits() -> list[Figure]:
    return [
        Figure("copy bandwidth, read and written", copy_bytes_per_s() / 1e9, "GB/s"),
        Figure("plain matrix product", matmul_flops() / 1e12, "TFLOP/s"),
    ]


def untimed(measure: Callable[[], object]) -> None:
    """Launch a timing's kernels once, which leaves them in Triton's cache on disk."""
    before = _is_untimed.set(True)
    try:
        measure()
    finally:
        _is_untimed.reset(before)
        copy_bytes_per_s.cache_clear()
        matmul_flops.cache_clear()
