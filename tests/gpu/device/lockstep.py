"""Runs a Triton kernel's own source on numpy, with all of its programs at once.

Triton's interpreter takes programs one by one, and is too slow for traffic. Here every value has a
first axis with an entry for each program. When programs disagree about a branch or a loop's length,
their stores are undone, and each group that agrees starts again by itself.
"""

from math import prod
from types import FunctionType

import numpy as np
import triton.language as tl
from torch import Tensor
from triton.runtime import KernelInterface

from tests.gpu.device.language import Language, loop
from tests.gpu.device.values import BFLOAT16, Diverged, Pointer, as_value

MAX_PROGRAMS = 128  # At once, which bounds the size of the arrays


class Lockstep:
    def __init__(self):
        self._language = Language()
        self._functions = {}

    def run(self, kernel, grid, arguments, memory):
        function, annotations = self._translate(kernel), kernel.fn.__annotations__
        values = {
            name: _constant(it)
            if "constexpr" in str(annotations.get(name))
            else _argument(it, memory)
            for name, it in arguments.items()
        }
        programs = np.indices(grid, np.int32).reshape(3, prod(grid))
        groups = [programs[:, at : at + MAX_PROGRAMS] for at in range(0, prod(grid), MAX_PROGRAMS)]
        while groups:
            group = groups.pop()
            self._language.start(grid, group, memory)
            try:
                function(**values)
            except Diverged as split:
                self._language.undo()
                groups += [group[:, split.choices == it] for it in np.unique(split.choices)]

    def _translate(self, kernel):
        """The same code, with other meanings for the global names that it uses."""
        source = kernel.fn
        if source not in self._functions:
            scope = {"range": loop}
            self._functions[source] = FunctionType(
                source.__code__, scope, source.__name__, source.__defaults__
            )
            for name in source.__globals__.keys() & source.__code__.co_names:
                scope[name] = self._meaning(source.__globals__[name])
        return self._functions[source]

    def _meaning(self, value):
        if value is tl:
            return self._language
        return self._translate(value) if isinstance(value, KernelInterface) else _constant(value)


def _constant(value):
    return value.value if isinstance(value, tl.constexpr) else value


def _argument(value, memory):
    if isinstance(value, tuple):
        return tuple(_argument(it, memory) for it in value)
    if isinstance(value, Tensor):
        name = str(value.dtype).removeprefix("torch.")
        dtype = BFLOAT16 if name == "bfloat16" else np.dtype(name)
        return Pointer(np.array([memory.address_of(value)]), dtype)
    return None if value is None else as_value(value)
