"""Arithmetic on a pair of 16-bit integers in each of the sixteen lanes."""

from collections.abc import Sequence
from typing import Any

from llvmlite import ir

from warmfleet.kernels.cpu.simd.native import FEATURES, I8, I32, call
from warmfleet.kernels.cpu.simd.vectors import LANES

PAIRS = ir.VectorType(ir.IntType(16), 2 * LANES)
_OCTETS = ir.VectorType(I8, 4 * LANES)


def emit_pair_dot(code: Any, a: Any, b: Any, sums: Any) -> Any:
    """Add to each lane's sum the products of its two pairs. LLVM knows this as `pmaddwd`."""
    wide = ir.VectorType(I32, 2 * LANES)
    products = code.mul(code.sext(a, wide), code.sext(b, wide))
    even, odd = (emit_lanes(code, products, range(first, 2 * LANES, 2)) for first in (0, 1))
    return code.add(sums, code.add(even, odd))


def emit_look_up(code: Any, table: list[int], pairs: Any) -> Any:
    """Replace each byte, which is under 16, by its entry in the table."""
    indices, size = code.bitcast(pairs, _OCTETS), _OCTETS.count
    if "+avx512bw" in FEATURES:
        found = call(code, "llvm.x86.avx512.pshuf.b.512", _OCTETS, _OCTETS(table * 4), indices)
    elif "+avx2" in FEATURES:
        kind = ir.VectorType(I8, size // 2)
        parts = (emit_lanes(code, indices, range(i, i + kind.count)) for i in (0, kind.count))
        low, high = (call(code, "llvm.x86.avx2.pshuf.b", kind, kind(table * 2), it) for it in parts)
        found = code.shuffle_vector(low, high, ir.VectorType(I32, size)(list(range(size))))
    else:
        found = _OCTETS(None)
        for index, entry in enumerate(table):
            is_it = code.icmp_unsigned("==", indices, _OCTETS(index))
            found = code.select(is_it, _OCTETS(entry), found)
    return code.bitcast(found, PAIRS)


def emit_lanes(code: Any, vector: Any, lanes: Sequence[int]) -> Any:
    return code.shuffle_vector(vector, vector, ir.VectorType(I32, len(lanes))(list(lanes)))
