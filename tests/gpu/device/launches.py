"""Triton's launches. A kernel's uses of memory are the loads and stores that it really makes."""

import inspect
from functools import cache, partial
from unittest.mock import patch

import numpy as np
import torch
from triton.runtime import interpreter

from tests.gpu.device.faults import HiddenWait, IllegalCapture, WrongDevice
from tests.gpu.device.footprints import Footprint
from tests.gpu.device.lockstep import Lockstep
from tests.gpu.device.memory import alias, bare
from tests.gpu.device.operations import map_tensors, tensors_in

signature_of = cache(inspect.signature)
run_interpreted = interpreter.InterpretedFunction.run


class KernelMemory:
    """All memory, as one launch sees it: by arrays of addresses."""

    def __init__(self, name, memory, arguments, touch):
        self._name, self._memory, self._arguments, self._touch = name, memory, arguments, touch

    def parts(self, addresses, dtype, is_write):
        """Yield each allocation's array, the indices in it, and which addresses those are."""
        width, which = dtype.itemsize, slice(None)
        while len(chosen := addresses[which]):
            low, high = int(chosen.min()), int(chosen.max()) + width
            allocation = self._memory.at(low, self._arguments)
            shift = allocation.shift if allocation else 0
            if allocation is None or low + width > allocation.stop + shift or low % width:
                verb = "writes" if is_write else "reads"
                raise WrongDevice(f"{self._name} {verb} outside the memory that it can reach")
            if is_split := high > allocation.stop + shift:
                which = (addresses >= low) & (addresses + width <= allocation.stop + shift)
                chosen = addresses[which]
                high = int(chosen.max()) + width
            starts = partial(np.subtract, chosen, shift)
            self._touch(allocation, Footprint(low - shift, high - shift, width, starts), is_write)
            base = allocation.start + shift
            array = allocation.bytes[low - base : high - base].view(dtype)
            yield array, (chosen - low) // width, which
            if not is_split:
                return
            which = addresses >= high

    def address_of(self, tensor):
        address = tensor.data_ptr()
        return address + next(
            (it.shift for it in self._arguments if it.start <= address < it.stop), 0
        )

    def load(self, addresses, dtype):
        values = np.empty(len(addresses), dtype)
        for array, indices, which in self.parts(addresses, dtype, False):
            values[which] = array[indices]
        return values

    def store(self, addresses, values):
        """Return what was there before."""
        before = np.empty_like(values)
        for array, indices, which in self.parts(addresses, values.dtype, True):
            before[which] = array[indices]
            array[indices] = values[which]
        return before


class Launcher:
    def __init__(self, timeline, memory, interprets):
        self.compiled = set()
        self._timeline, self._memory = timeline, memory
        self._execute = _interpret if interprets else Lockstep().run

    def launch(self, kernel, *args, grid, warmup, **kwargs):
        timeline, name, signature = self._timeline, kernel.fn.__name__, signature_of(kernel.fn)
        options = {key: kwargs.pop(key) for key in list(kwargs) if key not in signature.parameters}
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        with timeline.lock, bare():
            self._compile(kernel, bound.arguments, options)
            if warmup:
                return
            tensors = tensors_in(bound.arguments.values())
            allocations = [self._reach(name, it) for it in tensors if it.data_ptr()]
            grid = (*(grid(bound.arguments) if callable(grid) else grid), 1, 1)[:3]
            if max(grid[1:]) > 65535:
                raise RuntimeError("Triton Error [CUDA]: invalid argument")
            if graph := timeline.thread.capture:
                arguments = map_tensors(alias, bound.arguments)
                graph.record(name, partial(self._run, kernel, grid, arguments, allocations))
            else:
                timeline.counts["launches"] += 1
                self._run(kernel, grid, bound.arguments, allocations)

    def _reach(self, name, tensor):
        first_byte = Footprint(tensor.data_ptr(), tensor.data_ptr() + 1)
        for allocation in self._memory.allocations_of(tensor, first_byte):
            return allocation
        raise WrongDevice(f"{name} is given a host tensor that is not pinned")

    def _run(self, kernel, grid, arguments, allocations):
        name = kernel.fn.__name__
        if any(it.is_freed and not it.pool for it in allocations):
            raise IllegalCapture(f"a graph replays {name} on memory that has been freed")
        self._timeline.counts[f"kernel {name}"] += 1
        with self._memory.operation(name) as touch, np.errstate(all="ignore"):
            memory = KernelMemory(name, self._memory, allocations, touch)
            self._execute(kernel, grid, arguments, memory)

    def _compile(self, kernel, arguments, options):
        """Triton compiles a kernel again for each new set of constants, types and alignments."""
        settings = getattr(kernel, "kwargs", None) or vars(kernel)
        general = settings.get("do_not_specialize") or ()
        unaligned = settings.get("do_not_specialize_on_alignment") or ()
        key = [kernel.fn, *sorted(options.items())]
        for name, parameter in signature_of(kernel.fn).parameters.items():
            value = arguments[name]
            if "constexpr" not in str(parameter.annotation):
                value = _specialization(value, name not in general, name not in unaligned)
            key.append(value)
        if tuple(key) not in self.compiled:
            what = f"{kernel.fn.__name__} is compiled"
            self._timeline.refuse_in_capture(what)
            if self._timeline.is_serving:
                raise HiddenWait(f"{what} while serving, for {key[1:]}")
            self.compiled.add(tuple(key))


def _specialization(value, by_value, by_alignment):
    if isinstance(value, tuple):
        return tuple(_specialization(it, by_value, by_alignment) for it in value)
    if isinstance(value, torch.Tensor):
        return value.dtype, by_value and by_alignment and value.data_ptr() % 16 == 0
    if type(value) is int:
        is_aligned = by_value and by_alignment and value % 16 == 0
        return -(2**31) <= value < 2**31, by_value and value == 1, is_aligned
    return type(value)


def _interpret(kernel, grid, arguments, memory):
    """Run Triton's own interpreter, and see each of its accesses first."""
    builder = interpreter.interpreter_builder

    def watched(name, is_write, pointer_at, mask_at):
        access = getattr(builder, name)

        def watch(*args):
            pointer = args[pointer_at]
            addresses = pointer.data.astype(np.int64)
            if mask_at is not None:
                addresses = addresses[np.broadcast_to(args[mask_at].data, addresses.shape) != 0]
            dtype = interpreter._get_np_dtype(pointer.get_element_ty())
            list(memory.parts(addresses.ravel(), dtype, is_write))
            return access(*args)

        return patch.object(builder, name, watch)

    with (
        watched("create_masked_load", False, 0, 1),
        watched("create_masked_store", True, 0, 2),
        watched("create_atomic_rmw", True, 1, 3),
        watched("create_atomic_cas", True, 0, None),
    ):
        run_interpreted(kernel, grid=grid, warmup=False, **arguments)
