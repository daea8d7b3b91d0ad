"""Exactly which bytes an operation touches. All but their bounds are worked out only if needed."""

from functools import cached_property

import numpy as np
import torch


class Footprint:
    """Runs of `width` bytes, all within [low, high). `find_starts` is None for a single run."""

    def __init__(self, low, high, width=None, find_starts=None):
        self.low, self.high, self.width = low, high, width or high - low
        self._find_starts = find_starts

    @cached_property
    def starts(self):
        return np.unique(self._find_starts()) if self._find_starts else np.array([self.low])

    def overlaps(self, other):
        if self.high <= other.low or other.high <= self.low:
            return False
        # Of the other's runs that start before one of ours ends, the last reaches furthest.
        count = np.searchsorted(other.starts, self.starts + self.width)
        return bool(((count > 0) & (other.starts[count - 1] + other.width > self.starts)).any())

    def index(self, base):
        """Its bytes in an array that starts at the address `base`."""
        if self._find_starts is None:
            return slice(self.low - base, self.high - base)
        return ((self.starts - base)[:, None] + np.arange(self.width)).ravel()


def footprint_of(tensor, select=None):
    """`select` takes a tensor of the elements' addresses, and returns those that are touched."""
    low, width = tensor.data_ptr(), tensor.itemsize
    if select is None and tensor.is_contiguous():
        return Footprint(low, low + tensor.nbytes)
    axes = list(zip(tensor.shape, tensor.stride(), strict=True))

    def find_starts():
        grids = np.ix_(*(np.arange(size) * stride * width for size, stride in axes))
        addresses = np.asarray(sum(grids, low))
        if select is None:
            return addresses
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            return select(torch.from_numpy(addresses)).numpy()

    last = low + sum((size - 1) * stride for size, stride in axes) * width
    return Footprint(low, last + width, width, find_starts)
