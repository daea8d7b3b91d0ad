"""PyTorch's Python calls: those that name a device, and those that bypass its dispatcher."""

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tests.gpu.device.allocations import DEVICE, PINNED
from tests.gpu.device.faults import WrongDevice
from tests.gpu.device.footprints import footprint_of
from tests.gpu.device.memory import is_on_device

CUDA, HOST = torch.device("cuda"), "pageable"
FROM_DATA = ("tensor", "as_tensor", "asarray", "new_tensor")


def place_of(device, own):
    """None for a kind of device that is not simulated."""
    device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    if device.type == "cuda" and device.index not in (None, own.index):
        raise WrongDevice(f"{device} is used by the process that has {own}")
    return {"cuda": DEVICE, "cpu": HOST}.get(device.type)


def record_stream(tensor, stream):
    if not is_on_device(tensor):
        raise WrongDevice("record_stream is for the device's tensors")
    tensor.untyped_storage().allocation.protected.add(stream)


class Calls(TorchFunctionMode):
    def __init__(self, timeline, memory, driver, operators, device):
        super().__init__()
        self._timeline, self._memory, self._driver = timeline, memory, driver
        self._operators, self._device = operators, device
        self._properties = {"device": device, "is_cuda": True, "is_cpu": False}

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = function.__name__, kwargs or {}
        if name == "__get__":
            field = getattr(function.__self__, "__name__", None)
            if field in self._properties and is_on_device(args[0]):
                return self._properties[field]
            return function(*args)
        if special := getattr(self, f"_call_{name}", None):
            return special(*args, **kwargs)
        place = DEVICE if any(isinstance(it, Tensor) and is_on_device(it) for it in args) else None
        if kwargs.get("device") is not None and (place := place_of(kwargs["device"], self._device)):
            kwargs = kwargs | {"device": "cpu"}
        if kwargs.get("pin_memory"):
            if place == DEVICE:
                raise WrongDevice("only the host's memory can be pinned")
            place, kwargs = PINNED, kwargs | {"pin_memory": False}
        if name in FROM_DATA and place:
            made = function(*args, **kwargs)
            if place == PINNED:
                return self._call_pin_memory(made)
            return self._call_to(made, CUDA if place == DEVICE else "cpu")
        return self._placing(place, function, *args, **kwargs)

    def _placing(self, place, function, /, *args, **kwargs):
        before, self._operators.place = self._operators.place, place
        try:
            return function(*args, **kwargs)
        finally:
            self._operators.place = before

    def _call_to(self, tensor, *args, copy=False, **kwargs):
        if args and isinstance(args[0], Tensor):
            args = (CUDA if is_on_device(args[0]) else args[0].device, args[0].dtype, *args[1:])
        device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **kwargs)
        here = DEVICE if is_on_device(tensor) else HOST
        there = here if device is None else place_of(device, self._device)
        if there is None or tensor.is_meta:
            return tensor.to(*args, copy=copy, **kwargs)
        if there == here:
            return self._placing(here, tensor.to, dtype or tensor.dtype, copy=copy)
        place = PINNED if there == HOST and non_blocking else there
        target = self._placing(place, torch.empty_like, tensor, dtype=dtype)
        return target.copy_(tensor, non_blocking)

    def _call_cpu(self, tensor):
        return self._call_to(tensor, "cpu")

    def _call_cuda(self, tensor, device=CUDA, non_blocking=False):
        return self._call_to(tensor, device, non_blocking=non_blocking)

    def _call_pin_memory(self, tensor):
        if is_on_device(tensor):
            raise WrongDevice("only the host's memory can be pinned")
        return tensor if self._call_is_pinned(tensor) else self._placing(PINNED, tensor.clone)

    def _call_is_pinned(self, tensor):
        """As in PyTorch, it is the start of the storage that counts."""
        storage = tensor.untyped_storage()
        if allocation := getattr(storage, "allocation", None):
            return allocation.place == PINNED
        return any(it.start <= storage.data_ptr() < it.stop for it in self._memory.registered)

    def _call_data_ptr(self, tensor):
        self._driver.note_address(tensor.untyped_storage())
        return tensor.data_ptr()

    def _call_tolist(self, tensor):
        return self._readable(self._call_cpu(tensor), "tolist").tolist()

    def _call_numpy(self, tensor, force=False):
        if is_on_device(tensor) and not force:
            raise WrongDevice("numpy is given a tensor of the device")
        return self._readable(self._call_cpu(tensor), "numpy").numpy(force=force)

    def _call___array__(self, tensor, *args, **kwargs):
        return self._call_numpy(tensor).__array__(*args, **kwargs)

    def _call___repr__(self, tensor, **options):
        """A report of a failure prints tensors, which must not cause another."""
        with torch._C._DisableTorchDispatch():
            return repr(tensor)

    def _readable(self, tensor, what):
        if tensor.numel():
            with self._timeline.lock:
                self._memory.touch_from_host(tensor, footprint_of(tensor), False, what)
        return tensor
