"""Holds bfloat16 weights in 12 bits with no loss, because decoding waits for memory.

Nearly all of a column's exponents lie within 16 of its largest. A weight's code is its own bits
less the column's base exponent, which leaves four bits of each 16 free, and the free bits of three
vectors carry a fourth. The one weight in 10,000 that is too small gets the code 0, which reads as
the base, and is listed as a stray with its true bits.

A squeezed panel is, in 32-bit words: a base for each of the 32 columns; the codes, 48 words for
each 64 of the plain panel; then (index, bits) for each stray, and -1.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import types

from warmfleet.kernels.cpu.simd.native import (
    BFLOAT16,
    FLOAT32,
    I64,
    INT32,
    Pointer,
    PointerValue,
    address_of,
    at,
    compiled,
    entry_point,
    instruction,
    local,
)
from warmfleet.kernels.cpu.simd.vectors import (
    LANES,
    WORDS,
    largest,
    load,
    magnitude,
    maximum,
    read,
    splat,
    store,
)

NUM_BASES = 2 * LANES
ROW_SIZE = 2 * NUM_BASES  # Weights in one row of a plain panel: a pair for each column
GROUP_WORDS = 3 * LANES  # The codes of 4 depths by 32 columns
MAX_WIDTH = 24_576  # A task may restore a panel on its stack.
OWN_BITS = 0x87FF87FF
# Each carrier, rotated left by so many bits, gives these bits of the fourth vector.
CARRIED = ((24, 0x00780078), (28, 0x07800780), (4, 0x80078007))


def squeezed_words(width: int) -> int:
    """The size of a panel, with room for over ten times the usual number of strays."""
    return NUM_BASES + width // 4 * GROUP_WORDS + (width // 256 + 2) * LANES


@entry_point
def squeeze(target: int, source: int, num_panels: int, width: int, num_words: int) -> bool:
    """Squeeze the panels at `source`, overwriting them. False if one has too many strays."""
    for index in range(num_panels):
        panel, plain = (
            at(target, INT32) + index * num_words,
            at(source, INT32) + index * width * LANES,
        )
        if not _squeeze_panel(panel, plain, width, num_words):
            return False
    return True


@compiled
def _squeeze_panel(panel: Pointer, plain: Pointer, width: int, num_words: int) -> bool:
    _find_bases(panel, at(address_of(plain), BFLOAT16), width)
    if not _list_strays(panel, at(address_of(plain), BFLOAT16), width, num_words):
        return False
    for group in range(width // 4):
        _encode(panel + NUM_BASES + group * GROUP_WORDS, plain + group * 4 * LANES, panel)
    return True


@compiled
def _find_bases(panel: Pointer, weights: Pointer, width: int) -> None:
    tops = local(ROW_SIZE, FLOAT32)
    for lane in range(0, ROW_SIZE, LANES):
        top = splat(0.0)
        for index in range(lane, width * NUM_BASES, ROW_SIZE):
            top = maximum(top, magnitude(load(weights + index)))
        store(tops + lane, top)
    for column in range(NUM_BASES):
        peak = np.float32(max(tops[2 * column], tops[2 * column + 1]))
        exponent = int(peak.view(np.int32)) >> 23
        panel[column] = np.int32((max(exponent - 15, 0) << 7) * 0x10001)


@compiled
def _list_strays(panel: Pointer, weights: Pointer, width: int, num_words: int) -> bool:
    bases, stray = at(address_of(panel), BFLOAT16), NUM_BASES + width // 4 * GROUP_WORDS
    for start in range(0, width * NUM_BASES, ROW_SIZE):
        shortfall = splat(0.0)
        for lane in range(0, ROW_SIZE, LANES):
            shortfall = maximum(
                shortfall, load(bases + lane) - magnitude(load(weights + start + lane))
            )
        for lane in range(ROW_SIZE if largest(shortfall) > 0 else 0):
            if weights[start + lane] & 0x7FFF < bases[lane]:
                if stray + 2 >= num_words:
                    return False
                panel[stray], panel[stray + 1] = (
                    np.int32(start + lane),
                    np.int32(weights[start + lane]),
                )
                weights[start + lane], stray = bases[lane], stray + 2
    panel[stray] = np.int32(-1)
    return True


@compiled
def expand(target: Pointer, panel: Pointer, width: int) -> None:
    """Write out a plain panel in which every stray is its column's base."""
    words = at(address_of(target), INT32)
    for group in range(width // 4):
        _decode(words + group * 4 * LANES, panel + NUM_BASES + group * GROUP_WORDS, panel)


@compiled
def restore(target: Pointer, panel: Pointer, width: int) -> None:
    """Write out the plain panel, bit for bit."""
    expand(target, panel, width)
    stray, weights = panel + NUM_BASES + width // 4 * GROUP_WORDS, at(address_of(target), BFLOAT16)
    while stray[0] >= 0:
        weights[np.int64(stray[0])] = np.uint16(stray[1])
        stray = stray + 2


@compiled
def add_strays(
    output: tuple[Pointer, int],
    left: tuple[Pointer, Pointer],  # Its start, and each row's offset
    num_rows: int,
    panel: Pointer,
    width: int,
) -> None:
    """Correct a product in which every stray was read as its column's base."""
    (sums, sums_pitch), (factors, offsets) = output, left
    bases, stray = at(address_of(panel), BFLOAT16), panel + NUM_BASES + width // 4 * GROUP_WORDS
    while stray[0] >= 0:
        column, depth = stray[0] // 2 % NUM_BASES, stray[0] // ROW_SIZE * 2 + stray[0] % 2
        error = read(at(address_of(stray + 1), BFLOAT16)) - read(bases + 2 * column)
        for row in range(num_rows):
            cell = sums + row * sums_pitch + column
            cell[0] = cell[0] + read(factors + offsets[row] + depth) * error
        stray = stray + 2


def emit_vectors(code: Any, source: PointerValue, count: int) -> list[Any]:
    return [code.load(source.plus(code, I64(i * LANES)).to(code, WORDS)) for i in range(count)]


def emit_decode(code: Any, group: PointerValue, bases: list[Any]) -> list[Any]:
    """Emit the four plain vectors of one group."""
    carriers, fourth = emit_vectors(code, group, 3), WORDS(None)
    for carrier, (turn, bits) in zip(carriers, CARRIED, strict=True):
        fourth = code.or_(fourth, code.and_(_rotate(code, carrier, turn), WORDS(bits)))
    codes = [*(code.and_(carrier, WORDS(OWN_BITS)) for carrier in carriers), fourth]
    # Added as 16-bit lanes, or LLVM would turn the ors into further adds, which it cannot merge.
    shorts = ir.VectorType(ir.IntType(16), 2 * LANES)
    pairs = zip(codes, bases * 2, strict=True)
    sums = (code.add(code.bitcast(a, shorts), code.bitcast(b, shorts)) for a, b in pairs)
    return [code.bitcast(vector, WORDS) for vector in sums]


@instruction(types.none)
def _decode(code: Any, target: PointerValue, group: PointerValue, bases: PointerValue) -> None:
    _emit_stores(code, target, emit_decode(code, group, emit_vectors(code, bases, 2)))


@instruction(types.none)
def _encode(code: Any, group: PointerValue, source: PointerValue, bases: PointerValue) -> None:
    pairs = zip(emit_vectors(code, source, 4), emit_vectors(code, bases, 2) * 2, strict=True)
    *own, fourth = (code.sub(vector, base) for vector, base in pairs)
    carried = (_rotate(code, code.and_(fourth, WORDS(bits)), 32 - turn) for turn, bits in CARRIED)
    _emit_stores(code, group, [code.or_(*pair) for pair in zip(own, carried, strict=True)])


def _emit_stores(code: Any, target: PointerValue, vectors: list[Any]) -> None:
    for i, vector in enumerate(vectors):
        code.store(vector, target.plus(code, I64(i * LANES)).to(code, WORDS))


def _rotate(code: Any, words: Any, turn: int) -> Any:
    return code.or_(code.shl(words, WORDS(turn)), code.lshr(words, WORDS(32 - turn)))
