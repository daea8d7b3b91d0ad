"""Triton's tensors and pointers, as numpy arrays whose first axis runs over programs.

That axis has one entry if all programs agree. Types combine by Triton's rules, not numpy's.
"""

from functools import cache
from math import prod

import numpy as np
import triton.language as tl

NAMES = ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")
NUMPY_TYPES = {getattr(tl, it): np.dtype(it) for it in (*NAMES, "float16", "float32", "float64")}
NUMPY_TYPES[tl.int1] = np.dtype(bool)
TRITON_TYPES = {numpy_type: triton_type for triton_type, numpy_type in NUMPY_TYPES.items()}
INT32, INT64, FLOAT16, FLOAT32 = map(np.dtype, ("int32", "int64", "float16", "float32"))
BFLOAT16 = np.dtype("V2")  # numpy has no such type, so it can only be loaded, as float32.
KINDS = {"b": 0, "i": 1, "u": 1, "f": 2}


class Diverged(Exception):
    def __init__(self, choices):
        self.choices = choices  # Programs with equal entries go the same way.


def agreed(choices):
    if len(choices) > 1 and (choices != choices[0]).any():
        raise Diverged(choices)
    return choices[0].item()


def _own_type(number):
    if isinstance(number, bool):
        return np.dtype(bool)
    if isinstance(number, float):
        return FLOAT32
    return INT32 if -(2**31) <= number < 2**31 else INT64


def as_value(it):
    return it if isinstance(it, Value) else Value(np.array([it], _own_type(it)))


@cache
def _common_type(a, b):
    return max(a, b, key=lambda it: (KINDS[it.kind], it.itemsize, it.kind == "u"))


def aligned(*arrays):
    """Give arrays equal ranks, so that they broadcast as their programs' tensors would."""
    rank = max(array.ndim for array in arrays)
    return [
        it if it.ndim == rank else it.reshape(len(it), *[1] * (rank - it.ndim), *it.shape[1:])
        for it in arrays
    ]


def promoted(a, b):
    """Two operands' arrays in one type. A plain number takes the other's, if of a lower kind."""
    if not isinstance(b, Value):
        a = as_value(a).data
        if KINDS[(own := _own_type(b)).kind] > KINDS[a.dtype.kind]:
            a = a.astype(own)
        return a, np.array([b], a.dtype)
    if not isinstance(a, Value):
        return promoted(b, a)[::-1]
    a, b = a.data, b.data
    if a.dtype != b.dtype:
        dtype = _common_type(a.dtype, b.dtype)
        a, b = a.astype(dtype, copy=False), b.astype(dtype, copy=False)
    return (a, b) if a.ndim == b.ndim else aligned(a, b)


def _divide(a, b):
    return np.divide(a, b, dtype=FLOAT32 if a.dtype.itemsize < 8 or a.dtype.kind != "f" else None)


def _quotient(a, b):
    return (a - np.fmod(a, b)) // b  # Towards zero, as in C


def _operator(function):
    def forward(self, other):
        return NotImplemented if type(other) is Pointer else Value(function(*promoted(self, other)))

    return forward, lambda self, other: Value(function(*promoted(other, self)))


class Value:
    __slots__ = ("data",)

    def __init__(self, data):
        self.data = data

    __add__, __radd__ = _operator(np.add)
    __sub__, __rsub__ = _operator(np.subtract)
    __mul__, __rmul__ = _operator(np.multiply)
    __truediv__, __rtruediv__ = _operator(_divide)
    __floordiv__, __rfloordiv__ = _operator(_quotient)
    __mod__, __rmod__ = _operator(np.fmod)
    __and__, __rand__ = _operator(np.bitwise_and)
    __or__, __ror__ = _operator(np.bitwise_or)
    __xor__, __rxor__ = _operator(np.bitwise_xor)
    __lshift__, __rlshift__ = _operator(np.left_shift)
    __rshift__, __rrshift__ = _operator(np.right_shift)
    __lt__, __gt__ = _operator(np.less)
    __le__, __ge__ = _operator(np.less_equal)
    __eq__, __ne__ = _operator(np.equal)[0], _operator(np.not_equal)[0]

    def __neg__(self):
        return Value(-self.data)

    def __invert__(self):
        return Value(~self.data)

    def __bool__(self):
        return agreed(self.data.reshape(len(self.data)) != 0)

    def __getitem__(self, axes):
        return Value(self.data[:, *(axes if isinstance(axes, tuple) else [axes])])

    @property
    def dtype(self):
        return TRITON_TYPES[self.data.dtype]

    @property
    def shape(self):
        return self.data.shape[1:]

    @property
    def numel(self):
        return prod(self.shape)

    def to(self, dtype, bitcast=False):
        if dtype.is_ptr():
            return Pointer(self.data.astype(INT64), NUMPY_TYPES[dtype.element_ty])
        target = NUMPY_TYPES[dtype]
        return Value(self.data.view(target) if bitcast else self.data.astype(target, copy=False))


class Pointer:
    __slots__ = ("data", "element")

    def __init__(self, addresses, element):
        self.data, self.element = addresses, element

    def __add__(self, offset):
        addresses, offsets = aligned(self.data, as_value(offset).data)
        return Pointer(addresses + offsets.astype(INT64) * self.element.itemsize, self.element)

    __radd__ = __add__

    def __sub__(self, offset):
        return self + -offset

    def __getitem__(self, axes):
        return Pointer(Value(self.data)[axes].data, self.element)

    @property
    def dtype(self):
        return tl.pointer_type(TRITON_TYPES[self.element])

    def to(self, dtype, bitcast=False):
        return Value(self.data).to(dtype)
