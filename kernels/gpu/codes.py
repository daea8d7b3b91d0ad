"""Reads quantised weights and FP8 KV with shifts and masks, which every supported GPU does fast.

Converting an integer to a float takes as long as eight other instructions. But a code that is
masked out of its word, with a float's sign moved to the top, already is a float32: a tiny one that
is proportional to its value. One exact multiplication by a power of two, the *boost*, makes it
its value over `GAIN`, and that factor joins the scale.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor
from triton.language.target_info import cuda_capability_geq

from warmfleet.kernels.quantized import BITS, FP8, Code, Quantized

GAIN = tl.constexpr(2.0**49)
LOAD_BYTES = 16


class GpuQuantized(NamedTuple):
    """The tensors of `Quantized`, for each expert or just once. Rows are padded to whole loads."""

    words: Tensor  # [experts, outputs, words], int32
    scales: Tensor  # [experts, outputs, groups]; FP8 as its bytes
    zeros: Tensor | None
    row_scales: Tensor | None
    bias: Tensor | None
    code: Code
    inputs: int
    group: int

    @classmethod
    def stack(cls, weights: Iterable[Quantized], count: int, bias: Tensor | None) -> "GpuQuantized":
        for index, it in enumerate(weights):
            words = F.pad(it.codes, (0, -it.codes.shape[1] % LOAD_BYTES)).view(torch.int32)
            parts = words, as_bytes(it.scales), it.zeros, it.row_scales
            if index == 0:
                stacks = [None if p is None else p.new_empty(count, *p.shape) for p in parts]
            for stack, part in zip(stacks, parts, strict=True):
                if stack is not None and part is not None:
                    stack[index] = part
        group = it.group if it.group < it.inputs else triton.next_power_of_2(max(it.inputs, 32))
        return cls(*stacks, bias, it.code, it.inputs, group)  # type: ignore[arg-type, call-arg]

    @property
    def run(self) -> int:
        """The inputs that one thread loads at once. They share a scale."""
        return math.gcd(self.group, 8 * LOAD_BYTES // BITS[self.code])


def as_bytes(tensor: Tensor) -> Tensor:
    """Triton has no FP8 type before sm_89."""
    return tensor.view(torch.uint8) if tensor.dtype == FP8 else tensor


@triton.jit
def load_runs(
    words: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,  # Or None
    line: tl.tensor,  # [lines], int64: rows of the stack
    run: tl.tensor,  # [runs]
    CODE: tl.constexpr,
    INPUTS: tl.constexpr,
    GROUP: tl.constexpr,
    RUN: tl.constexpr,
    IS_WHOLE: tl.constexpr,  # Whether no run lies past the row's end
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return the words, [lines, runs, words], and each run's scale and zero in float32."""
    PER_WORD: tl.constexpr = 4 if CODE == "uint8" or CODE == "e4m3" else 8
    PITCH: tl.constexpr = (INPUTS + 4 * PER_WORD - 1) // (4 * PER_WORD) * 4
    inside = ((run * RUN < INPUTS) | IS_WHOLE)[None, :]
    word = run[:, None] * (RUN // PER_WORD) + tl.arange(0, RUN // PER_WORD)[None, :]
    place = words + (line * PITCH)[:, None, None] + word[None, :, :]
    packed = tl.load(place, mask=inside[:, :, None], other=0)
    group = (line * ((INPUTS + GROUP - 1) // GROUP))[:, None] + (run // (GROUP // RUN))[None, :]
    scale = tl.load(scales + group, mask=inside, other=0)
    if scale.dtype == tl.uint8:
        scale = from_fp8(scale)
    if zeros is not None:
        zero = tl.load(zeros + group, mask=inside, other=0).to(tl.float32)
    else:
        zero = tl.full([1, 1], 8 if CODE == "uint4" else 128 if CODE == "uint8" else 0, tl.float32)
    return packed, scale.to(tl.float32), zero


@triton.jit
def spread(packed: tl.tensor, CODE: tl.constexpr) -> tl.tensor:
    """From [lines, runs, words] to the tiny floats, [lines, runs, inputs]."""
    even, odd = _pair(packed, 0, CODE), _pair(packed, 1, CODE)
    fields = tl.join(even, odd)
    PER_WORD: tl.constexpr = 4 if CODE == "uint8" or CODE == "e4m3" else 8
    return tl.reshape(fields, [packed.shape[0], packed.shape[1], packed.shape[2] * PER_WORD])


@triton.jit
def _pair(packed: tl.tensor, AT: tl.constexpr, CODE: tl.constexpr) -> tl.tensor:
    """Every second code of each word. A join's own axis is the last, so it counts fastest."""
    low, high = _field(packed, AT, CODE), _field(packed, AT + 2, CODE)
    if CODE == "uint4" or CODE == "e2m1":
        low = tl.join(low, _field(packed, AT + 4, CODE))
        high = tl.join(high, _field(packed, AT + 6, CODE))
    return tl.join(low, high)


@triton.jit
def _field(packed: tl.tensor, AT: tl.constexpr, CODE: tl.constexpr) -> tl.tensor:
    """An integer stays where it is in its half of the word, and `boosts` makes up for that."""
    if CODE == "uint4":
        bits = (packed >> (AT // 4 * 16)) & (15 << (AT % 4 * 4))
    elif CODE == "uint8":
        bits = (packed >> (AT // 2 * 16)) & (255 << (AT % 2 * 8))
    elif CODE == "e2m1":
        bits = (packed << (28 - 4 * AT) >> 6) & -0x7E400000  # 0x81C00000
    else:
        bits = (packed << (24 - 8 * AT) >> 4) & -0x78100000  # 0x87F00000
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def boosts(CODE: tl.constexpr, RUN: tl.constexpr) -> tl.tensor:
    """The power of two for each input of a run."""
    at = tl.arange(0, RUN)
    if CODE == "uint4":
        exponent = 149 - at % 4 * 4
    elif CODE == "uint8":
        exponent = 149 - at % 2 * 8
    else:
        exponent = tl.full([RUN], 126 if CODE == "e2m1" else 120, tl.int32)
    return ((exponent - 49 + 127) << 23).to(tl.float32, bitcast=True)


@triton.jit
def from_fp8(codes: tl.tensor) -> tl.tensor:
    """From the bytes of e4m3 to float16, which holds them all exactly."""
    if cuda_capability_geq(8, 9):
        values = codes.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    else:
        bits = (codes.to(tl.int8, bitcast=True).to(tl.int16) << 7) & -0x4080  # 0xBF80
        values = (bits.to(tl.int16).to(tl.float16, bitcast=True) * 256).to(tl.float16)
    return values


@triton.jit
def to_fp8(values: tl.tensor) -> tl.tensor:
    """From float32 to the bytes of e4m3: clamped, and rounded to the nearest, ties to even."""
    bits = (tl.minimum(tl.abs(values), 448.0) * 2.0**-120).to(tl.int32, bitcast=True)
    magnitude = (bits + 0x7FFFF + (bits >> 20 & 1)) >> 20
    return (magnitude | values.to(tl.int32, bitcast=True) >> 24 & 0x80).to(tl.uint8)
