"""PyTorch's operators, as its dispatcher sees them: what each reads, writes and waits for."""

from functools import cache, partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from tests.gpu.device.allocations import DEVICE, PINNED
from tests.gpu.device.faults import WrongDevice
from tests.gpu.device.footprints import footprint_of
from tests.gpu.device.memory import alias, is_on_device, poison

aten = torch.ops.aten
COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
# These touch only part of their first argument: what this function picks, given the next ones.
SELECTIONS = {
    "index": lambda addresses, indices, *_: aten.index(addresses, indices),
    "index_select": lambda addresses, dim, index: addresses.index_select(dim, index),
    "gather": lambda addresses, dim, index, *_: addresses.gather(dim, index),
}
SELECTIONS |= dict.fromkeys(["index_put_", "_index_put_impl_"], SELECTIONS["index"])
SELECTIONS |= dict.fromkeys(["scatter_", "scatter_add_"], SELECTIONS["gather"])
SELECTIONS |= dict.fromkeys(
    ["index_copy_", "index_add_", "index_fill_"],
    lambda addresses, dim, index, *_: addresses.index_select(dim, index),
)
TAKE_INDICES = ("index", "index_put", "index_put_", "_index_put_impl_")


class Traits(NamedTuple):
    name: str
    is_composite: bool
    is_view: bool
    is_factory: bool  # A tensor among its arguments gives only a shape or a type.
    is_empty: bool
    tells_host: bool  # Its result, or the shape of it, depends on values.
    written: tuple  # The position and the name of each argument that it changes


@cache
def traits_of(op):
    name, arguments = op.overloadpacket.__name__, op._schema.arguments
    dependent = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}
    return Traits(
        name,
        op.has_kernel_for_dispatch_key(COMPOSITE) and not op.has_kernel_for_dispatch_key("CPU"),
        op.is_view or name == "_unsafe_view" or torch.Tag.inplace_view in op.tags,
        name.startswith("new_") or name.endswith("_like"),
        "empty" in name,
        bool(dependent & set(op.tags)) and name not in TAKE_INDICES,
        tuple(
            (position, argument.name)
            for position, argument in enumerate(arguments)
            if argument.alias_info and argument.alias_info.is_write
        ),
    )


def tensors_in(values):
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += tensors_in(value)
    return found


def map_tensors(function, value):
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, dict):
        return {key: map_tensors(function, item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map_tensors(function, item) for item in value)
    return value


class Operators(TorchDispatchMode):
    """One thread's. `Calls` sets `place`, since every tensor here seems to be on the CPU."""

    def __init__(self, timeline, memory, driver):
        super().__init__()
        self.place = None  # Of the tensors that the current call makes
        self._timeline, self._memory, self._driver = timeline, memory, driver

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # Skipping it would import it, which takes seconds.

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        traits, kwargs = traits_of(op), kwargs or {}
        if traits.is_composite:
            with self:
                return op._op_dk(COMPOSITE, *args, **kwargs)
        if traits.is_view:
            return op(*args, **kwargs)
        with self._timeline.lock, torch._C.DisableTorchFunction():
            operands = [] if traits.is_factory else tensors_in([*args, *kwargs.values()])
            places = [is_on_device(operand) for operand in operands]
            if traits.name == "copy_" and places[0] != places[1]:
                return self._transfer(*args, **kwargs)
            if any(places) or (self.place == DEVICE and not operands):
                self._check(traits, args, operands, places)
                return self._queue(op, args, kwargs)
            return self._on_host(op, args, kwargs)

    def _check(self, traits, args, operands, places):
        name, stall = traits.name, self._timeline.stall
        indices = tensors_in(args[1]) if name in TAKE_INDICES else []
        written = tensors_in(args[at] for at, _ in traits.written if at < len(args))
        for operand, on_device in zip(operands, places, strict=True):
            if on_device:
                continue
            if places[0] and any(operand is index for index in indices):
                stall(f"{name}, to upload an index")
            elif (
                operand.dim() or any(operand is it for it in written) or (indices and not places[0])
            ):
                raise WrongDevice(f"{name} is given tensors of both the device and the host")
        if any(index.dtype in (torch.bool, torch.uint8) for index in indices):
            stall(f"{name}, to count a mask")
        if traits.tells_host:
            stall("item" if name == "_local_scalar_dense" else name)
        if not traits.is_empty and name != "copy_":
            self._driver.check_launch()

    def _on_host(self, op, args, kwargs):
        for tensor, footprint, is_write in _uses(op, args, kwargs):
            self._memory.touch_from_host(tensor, footprint, is_write, traits_of(op).name)
        result = op(*args, **kwargs)
        if self.place != PINNED or traits_of(op).written:
            return result
        self._timeline.refuse_in_capture("pinned memory is allocated")
        return self._memory.adopt(result, PINNED)

    def _transfer(self, target, source, non_blocking=False):
        timeline, is_upload = self._timeline, is_on_device(target)
        host, other = (source, target) if is_upload else (target, source)
        if not target.numel():
            return target
        pinned = self._memory.pinned_range(host, footprint_of(host))
        # PyTorch gathers a host tensor with gaps in a pageable one.
        is_direct = pinned and host.is_contiguous() and host.numel() >= other.numel()
        why = "a pageable copy" if non_blocking else "a blocking copy"
        if waits := not (is_direct and non_blocking):
            timeline.stall(why)
        elif pinned.place == PINNED:
            pinned.protected.add(timeline.current)
        timeline.counts["uploads" if is_upload else "downloads"] += 1
        self._queue(aten.copy_.default, (target, source), {})
        if waits:
            timeline.stall(why)
        return target

    def _queue(self, op, args, kwargs):
        traits = traits_of(op)
        if graph := self._timeline.thread.capture:
            return self._tape(graph, op, args, kwargs)
        if traits.is_empty:
            result = self._memory.adopt(op(*args, **kwargs), DEVICE)
            poison(result.untyped_storage().allocation, result.dtype)
            return result
        self._timeline.counts["operators"] += 1
        return self._run(op, args, kwargs)

    def _run(self, op, args, kwargs, outputs=None):
        """`outputs` are where a graph keeps the results."""
        memory, traits = self._memory, traits_of(op)
        with memory.operation(traits.name) as touch:
            for tensor, footprint, is_write in _uses(op, args, kwargs):
                for allocation in memory.allocations_of(tensor, footprint):
                    touch(allocation, footprint, is_write)
            result = op(*args, **kwargs)
            for index, made in enumerate([] if traits.written else tensors_in([result])):
                kept = outputs[index].copy_(made) if outputs else memory.adopt(made, DEVICE)
                touch(kept.untyped_storage().allocation, footprint_of(kept), True)
        return result

    def _tape(self, graph, op, args, kwargs):
        traits = traits_of(op)
        if traits.written:
            changed = _written(traits, args, kwargs)
            result = changed[0] if len(changed) == 1 else tuple(changed)
        else:
            # Only the results' shapes are wanted, and the inputs may not hold valid indices yet.
            blank = partial(map_tensors, lambda it: torch.zeros_like(it) if it.dim() else it)
            result = map_tensors(partial(self._in_pool, graph), op(*blank(args), **blank(kwargs)))
        if not traits.is_empty:
            outputs = [] if traits.written else tensors_in([result])
            frozen = map_tensors(self._freeze, (() if traits.is_factory else args, kwargs, outputs))
            if traits.is_factory:
                frozen = (blank(args), *frozen[1:])
            graph.record(traits.name, partial(self._run, op, *frozen))
        return result

    def _in_pool(self, graph, tensor):
        tensor = self._memory.adopt(tensor, DEVICE, graph.pool())
        allocation = tensor.untyped_storage().allocation
        graph.own(allocation, tensor.dtype)
        poison(allocation, tensor.dtype)
        return tensor

    def _freeze(self, tensor):
        """A graph holds an address, but the value of a scalar that is on the host."""
        is_reachable = self._memory.allocations_of(tensor, footprint_of(tensor))
        return alias(tensor) if is_reachable else tensor.clone()


def _written(traits, args, kwargs):
    return tensors_in(args[at] if at < len(args) else kwargs[name] for at, name in traits.written)


def _uses(op, args, kwargs):
    """Yield each operand that has elements, its footprint, and whether it is written."""
    traits = traits_of(op)
    if traits.is_factory:
        return
    written, select = _written(traits, args, kwargs), None
    if traits.name in SELECTIONS:  # The indices may change before they are needed.
        rest = map_tensors(Tensor.clone, args[1:3])
        select = lambda addresses: SELECTIONS[traits.name](addresses, *rest)  # noqa: E731
    for position, tensor in enumerate(tensors_in([*args, *kwargs.values()])):
        if tensor.numel() and not tensor.is_meta:
            footprint = footprint_of(tensor, None if position else select)
            yield tensor, footprint, any(tensor is it for it in written)
