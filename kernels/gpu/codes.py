"""Reads quantised weights and FP8 KV with shifts and masks, which every supported GPU does fast.

A GPU converts integers to floats slowly. But a code that is masked out of its word, with a float's
sign moved to the top, already is a float32: a tiny one that is proportional to its value. One exact
multiplication by a power of two, the *boost*, makes it its value over `GAIN`, and that factor joins
the scale. In 16 bits the same works on both halves of a word at once.

Codes are kept in *runs* of four words, which one thread loads at once. A run is a few *slices* of
eight inputs, and each word has two neighbours of every slice, one in each of its halves. That is
how tensor cores deal a row out to four threads, so a decoded weight is already where it is needed.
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

from warmfleet.kernels.gpu.tuning import MIN_PROGRAMS
from warmfleet.kernels.quantized import BITS, FP8, Code, Quantized, pack, unpack

GAIN = tl.constexpr(2.0**49)
RUN_BYTES = 16


class GpuQuantized(NamedTuple):
    """The tensors of `Quantized`, for each expert or just once. Rows are padded to whole runs."""

    words: Tensor  # [experts, outputs, words], int32
    scales: Tensor  # [experts, outputs, groups]; FP8 as its bytes
    zeros: Tensor | None
    row_scales: Tensor | None
    bias: Tensor | None
    code: Code
    inputs: int
    group: int
    arrivals: Tensor  # int32, 0 between products: how many parts of each panel are done

    @classmethod
    def stack(cls, weights: Iterable[Quantized], count: int, bias: Tensor | None) -> "GpuQuantized":
        for index, it in enumerate(weights):
            parts = _deal(it), as_bytes(it.scales), it.zeros, it.row_scales
            if index == 0:
                stacks = [None if p is None else p.new_empty(count, *p.shape) for p in parts]
            for stack, part in zip(stacks, parts, strict=True):
                if stack is not None and part is not None:
                    stack[index] = part
        # A group that is the whole row must be whole runs too.
        group = it.group if it.group < it.inputs else triton.next_power_of_2(max(it.inputs, 32))
        arrivals = it.codes.new_zeros(MIN_PROGRAMS, dtype=torch.int32)
        return cls(*stacks, bias, it.code, it.inputs, group, arrivals)  # type: ignore[arg-type, call-arg]

    @property
    def run(self) -> int:
        return 8 * RUN_BYTES // BITS[self.code]

    @property
    def span(self) -> int:
        """How many inputs of a run are sure to share a scale."""
        return math.gcd(self.group, self.run)


def _deal(weight: Quantized) -> Tensor:
    codes = unpack(F.pad(weight.codes, (0, -weight.codes.shape[1] % RUN_BYTES)), weight.bits)
    by_slice = codes.view(len(codes), -1, 16 // weight.bits, 4, 2)
    return pack(by_slice.permute(0, 1, 3, 4, 2).flatten(1), weight.bits).view(torch.int32)


def as_bytes(tensor: Tensor) -> Tensor:
    """Triton has no FP8 type before sm_89."""
    return tensor.view(torch.uint8) if tensor.dtype == FP8 else tensor


@triton.jit
def load_words(
    words: tl.tensor,
    line: tl.tensor,  # [lines], int64: rows of the stack
    start: tl.tensor,
    DEPTH: tl.constexpr,
    INPUTS: tl.constexpr,
    RUN: tl.constexpr,
) -> tl.tensor:  # [lines, runs, 4]: those of DEPTH inputs from `start`
    PITCH: tl.constexpr = (INPUTS + RUN - 1) // RUN * 4
    word = (start // RUN * 4 + tl.arange(0, DEPTH // RUN * 4))[None, :]
    inside = (word < PITCH) | (INPUTS % DEPTH == 0)
    packed = tl.load(words + (line * PITCH)[:, None] + word, mask=inside, other=0)
    return tl.reshape(packed, [line.shape[0], DEPTH // RUN, 4])


@triton.jit
def load_scales(
    scales: tl.tensor,
    zeros: tl.tensor,  # Or None
    line: tl.tensor,
    span: tl.tensor,  # [spans]
    CODE: tl.constexpr,
    INPUTS: tl.constexpr,
    GROUP: tl.constexpr,
    SPAN: tl.constexpr,
    IS_WHOLE: tl.constexpr,  # Whether no span lies past the row's end
) -> tuple[tl.tensor, tl.tensor]:  # [lines, spans], float32: the scales, and the zeros
    inside = ((span * SPAN < INPUTS) | IS_WHOLE)[None, :]
    first = line * ((INPUTS + GROUP - 1) // GROUP)
    group = first[:, None] + (span // (GROUP // SPAN))[None, :]
    scale = tl.load(scales + group, mask=inside, other=0)
    if scale.dtype == tl.uint8:
        scale = from_fp8(scale)
    if zeros is not None:
        zero = tl.load(zeros + group, mask=inside, other=0).to(tl.float32)
    else:
        zero = tl.full([1, 1], 8 if CODE == "uint4" else 128, tl.float32)
    return scale.to(tl.float32), zero


@triton.jit
def field(
    packed: tl.tensor, SLICE: tl.constexpr, HALF: tl.constexpr, CODE: tl.constexpr
) -> tl.tensor:
    """One code of each word, as a tiny float. An integer stays where it is in its half."""
    half = packed.to(tl.uint32) >> (16 * HALF)
    if CODE == "uint4":
        bits = half & (15 << (4 * SLICE))
    elif CODE == "uint8":
        bits = half & (255 << (8 * SLICE))
    elif CODE == "e2m1":
        bits = (packed << (28 - 16 * HALF - 4 * SLICE) >> 6) & -0x7E400000  # 0x81C00000
    else:
        bits = (packed << (24 - 16 * HALF - 8 * SLICE) >> 4) & -0x78100000  # 0x87F00000
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def boosted(x: tl.tensor, SLICE: tl.constexpr, CODE: tl.constexpr) -> tl.tensor:
    """Boost a slice's tiny floats, or else the inputs that they multiply."""
    if CODE == "uint4" or CODE == "uint8":
        x *= 2.0 ** (100 - (4 if CODE == "uint4" else 8) * SLICE)
    else:
        x *= 2.0 ** (77 if CODE == "e2m1" else 71)
    return x


@triton.jit
def decode(
    packed: tl.tensor,  # [lines, runs, 4]
    scale: tl.tensor,  # [lines, spans], as is `zero`
    zero: tl.tensor,
    CODE: tl.constexpr,
    TYPE: tl.constexpr,
) -> tl.tensor:  # [lines, inputs]
    """Where the codes fit a 16-bit type, each instruction takes both halves of a word."""
    # bfloat16 has too few digits for uint8.
    EXACT: tl.constexpr = tl.float32 if CODE == "uint8" and TYPE.is_bf16() else TYPE
    if CODE == "uint4" or CODE == "e2m1":
        even = tl.join(_slice(packed, 0, CODE, EXACT), _slice(packed, 2, CODE, EXACT))
        odd = tl.join(_slice(packed, 1, CODE, EXACT), _slice(packed, 3, CODE, EXACT))
        values = tl.permute(tl.join(even, odd), (0, 1, 4, 5, 2, 3))
    else:
        values = tl.join(_slice(packed, 0, CODE, EXACT), _slice(packed, 1, CODE, EXACT))
        values = tl.permute(values, (0, 1, 4, 2, 3))
    values = tl.reshape(values, [scale.shape[0], scale.shape[1], values.numel // scale.numel])
    scale, zero = scale[:, :, None], zero[:, :, None]
    if EXACT.is_fp32():
        values *= scale * GAIN
        if CODE == "uint4" or CODE == "uint8":
            values -= zero * scale
    else:
        if CODE == "uint4" or CODE == "uint8":
            values -= (zero + 2**EXACT.fp_mantissa_width).to(EXACT)
        elif CODE == "e4m3" and EXACT.is_fp16():  # Its scales alone would often be subnormal.
            scale *= 256
        else:
            BIAS: tl.constexpr = 1 if CODE == "e2m1" else 7
            values *= tl.full([], 2.0 ** (EXACT.exponent_bias - BIAS), EXACT)
        values *= scale.to(EXACT)
    return tl.reshape(values.to(TYPE), [scale.shape[0], values.numel // scale.shape[0]])


@triton.jit
def _slice(
    packed: tl.tensor, SLICE: tl.constexpr, CODE: tl.constexpr, TYPE: tl.constexpr
) -> tl.tensor:
    """Both halves of each word. In 16 bits, 2 ** MANTISSA is added to an integer."""
    if TYPE.is_fp32():
        halves = tl.join(field(packed, SLICE, 0, CODE), field(packed, SLICE, 1, CODE))
        values = boosted(halves, SLICE, CODE)
    else:
        SIZE: tl.constexpr = 4 if CODE == "uint4" or CODE == "e2m1" else 8
        MANTISSA: tl.constexpr = TYPE.fp_mantissa_width
        BOTH: tl.constexpr = 0x10001
        words = packed.to(tl.uint32)
        if CODE == "uint4" or CODE == "uint8":
            bits = (words >> (SIZE * SLICE)) & ((2**SIZE - 1) * BOTH)
            bits |= ((TYPE.exponent_bias + MANTISSA) << MANTISSA) * BOTH
        else:
            LOW: tl.constexpr = MANTISSA - (1 if CODE == "e2m1" else 3)
            if LOW >= SIZE * SLICE:
                bits = words << (LOW - SIZE * SLICE)
            else:
                bits = words >> (SIZE * SLICE - LOW)
            bits &= ((2 ** (SIZE - 1) - 1) << LOW) * BOTH
            bits |= (words << (16 - SIZE - SIZE * SLICE)) & (0x8000 * BOTH)
        values = tl.join(bits.to(tl.uint16), (bits >> 16).to(tl.uint16)).to(TYPE, bitcast=True)
    return values


@triton.jit
def from_fp8(codes: tl.tensor) -> tl.tensor:
    """From the bytes of e4m3 to float16, which holds them all exactly."""
    if cuda_capability_geq(8, 9):
        values = codes.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    else:
        bits = (codes.to(tl.int8, bitcast=True).to(tl.int16) << 7) & -0x4080  # 0xBF80
        values = (bits.to(tl.int16).to(tl.float16, bitcast=True) * 256).to(tl.float16)
        # NaN's code has become 480, the only value that this overflows. Infinity times 0 is NaN.
        values += values * 140.0 * 0.0
    return values


@triton.jit
def to_fp8(values: tl.tensor) -> tl.tensor:
    """From float32 to the bytes of e4m3: clamped, and rounded to the nearest, ties to even."""
    bits = (tl.minimum(tl.abs(values), 448.0) * 2.0**-120).to(tl.int32, bitcast=True)
    magnitude = (bits + 0x7FFFF + (bits >> 20 & 1)) >> 20
    magnitude = tl.where(values != values, 0x7F, magnitude)  # The clamp drops NaN.
    return (magnitude | values.to(tl.int32, bitcast=True) >> 24 & 0x80).to(tl.uint8)
