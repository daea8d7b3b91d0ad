"""Sixteen float32 lanes as a numba value. LLVM maps them onto whatever registers there are.

Loads and stores convert from and to the pointer's type, and always touch all sixteen elements:
buffers are padded to allow that.
"""

import operator
from math import nan
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import types
from numba.extending import models, register_model

from warmfleet.kernels.cpu.simd.native import (
    F32,
    HAS_BFLOAT16_DOT,
    I8,
    I32,
    PointerValue,
    call,
    instruction,
)
from warmfleet.kernels.quantized import FP8_MAX

Vector = Any
LANES = 16
LOG2_E = float(np.log2(np.e))


class _BrainFloat(ir.Type):
    def _to_string(self) -> str:
        return "bfloat"


FLOATS, WORDS = ir.VectorType(F32, LANES), ir.VectorType(I32, LANES)
SHORTS, HALVES = ir.VectorType(ir.IntType(16), LANES), ir.VectorType(ir.HalfType(), LANES)
BYTES = ir.VectorType(I8, LANES)
BRAIN_FLOAT = _BrainFloat()


class VectorType(types.Type):
    def __init__(self) -> None:
        super().__init__("vector")


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: VectorType) -> None:
        super().__init__(manager, kind, FLOATS)


VECTOR = VectorType()


def spread(code: Any, value: Any) -> Any:
    """Emit a scalar in every lane. A vector stays as it is."""
    if isinstance(value.type, ir.VectorType):
        return value
    single = code.insert_element(ir.VectorType(value.type, LANES)(None), value, I32(0))
    return code.shuffle_vector(single, single, WORDS(None))


def emit_load(code: Any, source: PointerValue) -> Any:
    if source.element == types.float32:
        return code.load(source.to(code, FLOATS), align=4)
    if source.element == types.uint8:
        on_top = code.shl(code.zext(code.load(source.to(code, BYTES), align=1), SHORTS), SHORTS(8))
        values = code.fpext(emit_as_halves(code, on_top, 8, 4), FLOATS)
        values = code.fmul(values, FLOATS(half_factor(4)))
        # NaN's code has become 480.
        size = call(code, "llvm.fabs.v16f32", FLOATS, values)
        return code.select(code.fcmp_ordered(">", size, FLOATS(FP8_MAX)), FLOATS(nan), values)
    bits = code.load(source.to(code, SHORTS), align=2)
    if source.element == types.int16:
        return code.fpext(code.bitcast(bits, HALVES), FLOATS)
    return code.bitcast(code.shl(code.zext(bits, WORDS), WORDS(16)), FLOATS)


def emit_as_halves(code: Any, shorts: Any, bits: int, exponent_bits: int) -> Any:
    """Turn the small floats in each lane's top bits into float16, divided by `half_factor`.

    At the low end of a float16's exponent, a code keeps its value but for a power of two. That
    holds for subnormal codes too, which in a float32 would be slow.
    """
    gap = 5 - exponent_bits
    mask = 0x8000 | ((1 << (bits - 1)) - 1) << (16 - bits - gap)
    return code.bitcast(code.and_(code.ashr(shorts, SHORTS(gap)), SHORTS(mask)), HALVES)


def half_factor(exponent_bits: int) -> float:
    return 2.0 ** (16 - 2 ** (exponent_bits - 1))


def emit_fma(code: Any, a: Any, b: Any, c: Any) -> Any:
    return call(code, "llvm.fmuladd.v16f32", FLOATS, a, b, c)


def emit_bfloat16(code: Any, vector: Any) -> Any:
    if HAS_BFLOAT16_DOT:
        name, kind = "llvm.x86.avx512bf16.cvtneps2bf16.512", ir.VectorType(BRAIN_FLOAT, LANES)
        return code.bitcast(call(code, name, kind, vector), SHORTS)
    bits = code.bitcast(vector, WORDS)
    to_even = code.add(code.and_(code.lshr(bits, WORDS(16)), WORDS(1)), WORDS(0x7FFF))
    return code.trunc(code.lshr(code.add(bits, to_even), WORDS(16)), SHORTS)


def _to_e4m3(code: Any, vector: Any) -> Any:
    """Clamp to the type's range, and round to the nearest even."""
    size = _bound(code, ">", call(code, "llvm.fabs.v16f32", FLOATS, vector), F32(FP8_MAX))
    # Added to a number 2 ** 20 times its leading bit, it is rounded, and counts steps from 8 up.
    exponent = code.and_(
        code.bitcast(_bound(code, "<", size, F32(2**-6)), WORDS), WORDS(0xFF << 23)
    )
    shifter = code.bitcast(code.add(exponent, WORDS(20 << 23)), FLOATS)
    steps = code.and_(code.bitcast(code.fadd(size, shifter), WORDS), WORDS(0x1F))
    codes = code.add(code.sub(code.lshr(exponent, WORDS(20)), WORDS((127 - 6) << 3)), steps)
    codes = code.select(code.fcmp_unordered("uno", vector, vector), WORDS(0x7F), codes)
    sign = code.and_(code.lshr(code.bitcast(vector, WORDS), WORDS(24)), WORDS(0x80))
    return code.trunc(code.or_(codes, sign), BYTES)


load = instruction(VECTOR)(lambda code, source: emit_load(code, source))
splat = instruction(VECTOR)(lambda code, value: spread(code, value))


@instruction(types.float32)
def read(code: Any, source: PointerValue) -> Any:
    """Load one element, of float32 or bfloat16."""
    value = code.load(source.to(code, source.scalar))
    if source.element == types.float32:
        return value
    return code.bitcast(code.shl(code.zext(value, I32), I32(16)), F32)


@instruction(types.none)
def store(code: Any, target: PointerValue, vector: Any) -> None:
    if target.element == types.int16:
        vector = code.fptrunc(vector, HALVES)
    elif target.element == types.uint16:
        vector = emit_bfloat16(code, vector)
    elif target.element == types.uint8:
        vector = _to_e4m3(code, vector)
    code.store(vector, target.to(code, vector.type), align=target.itemsize)


@instruction(types.none)
def widen(code: Any, target: PointerValue, source: PointerValue) -> None:
    """Load and store values that the target's type holds exactly, which spares the rounding."""
    vector = emit_load(code, source)
    if target.element != types.uint16:
        store(code, target, vector)
        return
    shorts = code.trunc(code.lshr(code.bitcast(vector, WORDS), WORDS(16)), SHORTS)
    code.store(shorts, target.to(code, SHORTS), align=2)


def _define_arithmetic(spelled: Any, name: str) -> None:
    @instruction(lambda *kinds: VECTOR if VECTOR in kinds else None, spelled)
    def emit(code: Any, a: Any, b: Any) -> Any:
        return getattr(code, name)(spread(code, a), spread(code, b), flags=["contract"])


_define_arithmetic(operator.add, "fadd")
_define_arithmetic(operator.sub, "fsub")
_define_arithmetic(operator.mul, "fmul")
_define_arithmetic(operator.truediv, "fdiv")


def _bound(code: Any, comparison: str, vector: Any, limit: Any) -> Any:
    limit = spread(code, limit)
    return code.select(code.fcmp_ordered(comparison, vector, limit), limit, vector)


maximum = instruction(VECTOR)(lambda code, vector, floor: _bound(code, "<", vector, floor))
minimum = instruction(VECTOR)(lambda code, vector, ceiling: _bound(code, ">", vector, ceiling))
magnitude = instruction(VECTOR)(lambda code, vector: call(code, "llvm.fabs.v16f32", FLOATS, vector))


@instruction(VECTOR)
def keep(code: Any, vector: Any, count: Any, filler: Any) -> Any:
    """Keep the first `count` lanes, which may be under 0 or over 16, and fill the others."""
    kept = code.icmp_signed("<", WORDS(list(range(LANES))), spread(code, code.trunc(count, I32)))
    return code.select(kept, vector, spread(code, filler))


def _fold(code: Any, vector: Any, combine: Any) -> Any:
    for distance in (8, 4, 2, 1):
        partners = WORDS([lane ^ distance for lane in range(LANES)])
        vector = combine(vector, code.shuffle_vector(vector, vector, partners))
    return code.extract_element(vector, I32(0))


@instruction(types.float32)
def total(code: Any, vector: Any) -> Any:
    return _fold(code, vector, code.fadd)


@instruction(types.float32)
def largest(code: Any, vector: Any) -> Any:
    return _fold(code, vector, lambda a, b: _bound(code, "<", a, b))


@instruction(types.float32)
def first(code: Any, vector: Any) -> Any:
    return code.extract_element(vector, I32(0))


@instruction(VECTOR)
def exp2(code: Any, power: Any, precision: Any) -> Any:
    """Raise 2 to powers below 127, as finely as the element `precision` can hold.

    Powers under -80 give 0, which keeps slow denormal numbers out of later products.
    """
    power = spread(code, power)
    # Adding this leaves the nearest integer, plus float32's exponent bias, in the low bits.
    shifter = FLOATS(1.5 * 2**23 + 127)
    shifted = code.fadd(power, shifter)
    fraction = code.fsub(power, code.fsub(shifted, shifter))
    fit = np.polynomial.Chebyshev.interpolate(
        np.exp2, 5 if precision.type == F32 else 3, domain=[-0.5, 0.5]
    )
    *lower, highest = fit.convert(kind=np.polynomial.Polynomial).coef.tolist()
    value = FLOATS(highest)
    for coefficient in reversed(lower):
        value = emit_fma(code, value, fraction, FLOATS(coefficient))
    whole = code.shl(code.bitcast(shifted, WORDS), WORDS(23))
    value = code.fmul(value, code.bitcast(whole, FLOATS))
    return code.select(code.fcmp_ordered("<", power, FLOATS(-80)), FLOATS(None), value)
