"""The part of `triton.language` that the product's kernels use, on `values`."""

import numpy as np
import triton.language as tl

from tests.gpu.device.values import (
    BFLOAT16,
    FLOAT32,
    INT32,
    NUMPY_TYPES,
    Diverged,
    Pointer,
    Value,
    agreed,
    aligned,
    as_value,
    promoted,
)


def loop(*bounds, **hints):
    """`range`. Programs stay together if they take equally many turns, wherever they start."""
    if not any(isinstance(bound, Value) for bound in bounds):
        return range(*bounds)
    start, stop, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    distance, stride = promoted(as_value(stop) - start, step)
    turns = agreed(np.maximum(-(-distance // stride), 0))
    return (as_value(start) + turn * step for turn in range(turns))


def _elementwise(function):
    return staticmethod(lambda x: Value(function(as_value(x).data)))


def _pairwise(function):
    return staticmethod(lambda a, b: Value(function(*promoted(a, b))))


def _widened(data):
    """Triton reduces narrow types in 32 bits."""
    if data.dtype.itemsize >= 4:
        return data
    return data.astype(FLOAT32 if data.dtype.kind == "f" else INT32)


def _reduction(ufunc):
    def reduce(x, axis=None):
        data = _widened(x.data)
        axes = tuple(range(1, data.ndim)) if axis is None else axis % len(x.shape) + 1
        return Value(ufunc.reduce(data, axes, data.dtype))

    return staticmethod(reduce)


def _spread(*arrays):
    arrays = aligned(*arrays)
    shape = np.broadcast(*arrays).shape
    return [it if it.shape == shape else np.broadcast_to(it, shape) for it in arrays]


class Language:
    """Stands for the module `tl` while one group of programs runs."""

    def __getattr__(self, name):
        found = getattr(tl, name)
        if not isinstance(found, tl.dtype) and found is not tl.pointer_type:
            raise NotImplementedError(f"add tl.{name} to {__file__}")
        setattr(self, name, found)
        return found

    def start(self, grid, programs, memory):
        self._grid, self._programs, self._memory, self._stores = grid, programs, memory, []

    def undo(self):
        for addresses, before in reversed(self._stores):
            self._memory.store(addresses, before)

    def program_id(self, axis):
        ids = self._programs[axis]
        return Value(ids[:1] if self._grid[axis] == 1 else ids)

    def num_programs(self, axis):
        return as_value(self._grid[axis])

    def load(self, pointer, mask=None, other=0, **hints):
        if pointer.element == BFLOAT16:
            assert other == 0
            bits = self.load(Pointer(pointer.data, np.dtype("uint16")), mask).data
            return Value((bits.astype("uint32") << 16).view(FLOAT32))
        if mask is None:
            found = self._memory.load(pointer.data.ravel(), pointer.element)
            return Value(found.reshape(pointer.data.shape))
        addresses, mask, other = _spread(pointer.data, as_value(mask).data, as_value(other).data)
        found = other.astype(pointer.element, order="C")
        found[mask] = self._memory.load(addresses[mask], pointer.element)
        return Value(found)

    def store(self, pointer, value, mask=True, **hints):
        values = as_value(value).data.astype(pointer.element, copy=False)
        addresses, values, mask = _spread(pointer.data, values, as_value(mask).data)
        addresses = addresses[mask]
        self._stores.append((addresses, self._memory.store(addresses, values[mask])))

    def atomic_add(self, pointer, value, **hints):
        if (count := self._programs.shape[1]) > 1:
            raise Diverged(np.arange(count))
        before = self.load(pointer)
        self.store(pointer, before + value)
        return before

    range = staticmethod(loop)
    static_range = staticmethod(loop)
    abs = _elementwise(np.abs)
    exp = _elementwise(np.exp)
    exp2 = _elementwise(np.exp2)
    log = _elementwise(np.log)
    log2 = _elementwise(np.log2)
    rsqrt = _elementwise(lambda x: 1 / np.sqrt(x))
    sigmoid = _elementwise(lambda x: 1 / (1 + np.exp(-x)))
    zeros_like = _elementwise(np.zeros_like)
    trans = _elementwise(lambda x: x.swapaxes(1, 2))
    # A GPU's minimum and maximum pass over NaN.
    minimum, maximum = _pairwise(np.fmin), _pairwise(np.fmax)
    min, max, sum = _reduction(np.fmin), _reduction(np.fmax), _reduction(np.add)
    join = _pairwise(lambda a, b: np.stack(np.broadcast_arrays(a, b), -1))

    def constexpr(self, value):
        return value

    def multiple_of(self, value, factor):
        return value

    def debug_barrier(self):
        """A program's threads are always together here."""

    def static_assert(self, condition, message=""):
        assert condition, message

    def arange(self, start, stop):
        assert (stop - start).bit_count() == 1, "a range's length must be a power of 2"
        return Value(np.arange(start, stop, dtype=INT32)[None])

    def full(self, shape, value, dtype):
        (data, _) = aligned(as_value(value).data, np.empty([1] * (len(shape) + 1)))
        return Value(np.full((len(data), *shape), data, NUMPY_TYPES[dtype]))

    def zeros(self, shape, dtype):
        return Value(np.zeros((1, *shape), NUMPY_TYPES[dtype]))

    def cast(self, x, dtype, bitcast=False):
        return (x if isinstance(x, Pointer) else as_value(x)).to(dtype, bitcast)

    def cdiv(self, a, b):
        return (a + b - 1) // b

    def clamp(self, x, low, high):
        return self.minimum(self.maximum(x, low), high)

    def where(self, condition, a, b):
        if isinstance(a, Pointer):
            return Pointer(self.where(condition, Value(a.data), Value(b.data)).data, a.element)
        return Value(np.where(*aligned(as_value(condition).data, *promoted(a, b))))

    def argmax(self, x, axis):
        return Value(x.data.argmax(axis + 1).astype(INT32))

    def cumsum(self, x, axis):
        data = _widened(x.data)
        return Value(data.cumsum(axis + 1, data.dtype))

    def dot(self, a, b, acc=None, input_precision=None):
        product = Value(_widened(a.data) @ _widened(b.data))
        return product if acc is None else product + acc

    def reshape(self, x, shape):
        return Value(x.data.reshape(len(x.data), *shape))

    def permute(self, x, axes):
        return Value(x.data.transpose(0, *(axis + 1 for axis in axes)))

    def split(self, x):
        return Value(x.data[..., 0]), Value(x.data[..., 1])
