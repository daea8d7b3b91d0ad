"""Puts the simulated device in the place of `torch.cuda` and of Triton's launcher."""

import math
import threading
import weakref
from collections import Counter
from contextlib import ExitStack, contextmanager
from functools import partialmethod
from types import SimpleNamespace
from unittest.mock import patch

import torch
import triton
from triton.language import target_info
from triton.runtime.interpreter import InterpretedFunction

from tests.gpu.device.calls import Calls, place_of, record_stream
from tests.gpu.device.driver import CudaDriver
from tests.gpu.device.faults import DeviceFault
from tests.gpu.device.graphs import GraphPool, SimulatedGraph
from tests.gpu.device.launches import Launcher
from tests.gpu.device.memory import Memory
from tests.gpu.device.nccl import SimulatedNccl
from tests.gpu.device.operations import Operators
from tests.gpu.device.timeline import SimulatedEvent, SimulatedStream, Timeline


class HostGenerator(torch.Generator):
    def __new__(cls, device="cpu"):
        return super().__new__(cls, "cpu")


def _bound(kind, *parts):
    """A subclass that takes the arguments of PyTorch's class."""
    return type(kind.__name__, (kind,), {"__init__": partialmethod(kind.__init__, *parts)})


class SimulatedGpu:
    """A context manager. Inside it, and in threads that start there, there is one CUDA device."""

    def __init__(
        self,
        seed=0,  # Decides which queries find their work done.
        promptness=1 / 3,  # How many of them do. At 0, work ends only when it is waited for.
        memory_bytes=2**28,
        max_pinned_bytes=math.inf,  # Beyond this many, cudaHostRegister fails.
        remaps=False,  # Kernels know each such range by another address than the host does.
        capability=(9, 0),
        num_processors=2,
        name="Simulated GPU",
        index=0,  # Of the one GPU that this process may use
        num_devices=1,
        interprets=False,  # Run kernels in Triton's interpreter, which is far slower.
    ):
        assert not (remaps and interprets), "Triton's interpreter follows addresses by itself"
        self.counts = Counter()
        self._device, self._num_devices = torch.device("cuda", index), num_devices
        self._timeline = timeline = Timeline(seed, promptness, self.counts)
        self._memory = memory = Memory(timeline, memory_bytes)
        self._launcher = Launcher(timeline, memory, interprets)
        self.driver = CudaDriver(timeline, memory, max_pinned_bytes, remaps)
        self.event_waits = timeline.event_waits  # "module.function" of each that could have blocked
        self._properties = SimpleNamespace(
            name=name,
            major=capability[0],
            minor=capability[1],
            multi_processor_count=num_processors,
            total_memory=memory_bytes,
        )

    @contextmanager
    def serving(self, is_serving=True):
        """In here, a wait for anything but an event is a fault, and so is a compilation."""
        before, self._timeline.is_serving = self._timeline.is_serving, is_serving
        try:
            yield
        finally:
            self._timeline.is_serving = before

    def __enter__(self):
        def launch(kernel, *args, **kwargs):
            return self._launcher.launch(kernel, *args, **kwargs)

        def run_thread(thread, run=threading.Thread._bootstrap_inner):
            with self._intercepting():
                run(thread)

        nccl = _bound(SimulatedNccl, self._timeline, self._memory)
        with ExitStack() as stack:
            for patcher in (
                patch.multiple(torch.cuda, **self._streams(), **self._card()),
                patch.object(torch.distributed, "ProcessGroupNCCL", nccl, create=True),
                patch.object(torch.Tensor, "record_stream", record_stream),
                patch.object(torch, "Generator", HostGenerator),
                patch.object(InterpretedFunction, "run", launch),
                patch.object(triton.JITFunction, "run", launch),
                patch.object(target_info, "current_target", lambda: None),
                patch.object(threading.Thread, "_bootstrap_inner", run_thread),
                self._intercepting(),
            ):
                stack.enter_context(patcher)
            self._patches = stack.pop_all()
        self._older_finalizers = set(weakref.finalize._registry)
        return self

    def __exit__(self, kind, error, traceback):
        with self._patches, self.serving(False):
            try:
                # What the product would do to the device later, it must do while there is one.
                for finalizer, entry in list(weakref.finalize._registry.items()):
                    is_ours = str(getattr(entry.func, "__module__", "")).startswith("warmfleet.")
                    if is_ours and finalizer not in self._older_finalizers:
                        finalizer()
                self._synchronize()
                for fault in self.driver.late_faults:
                    raise fault
            except DeviceFault:
                if kind is None:  # Otherwise it would hide the first.
                    raise

    @contextmanager
    def _intercepting(self):
        parts = self._timeline, self._memory, self.driver
        with Operators(*parts) as operators, Calls(*parts, operators, self._device):
            yield

    def _synchronize(self, device=None):
        self._timeline.stall("torch.cuda.synchronize", self._timeline.streams)

    @contextmanager
    def _capture(self, graph, pool=None, stream=None, capture_error_mode="global"):
        self._synchronize()
        self._empty_cache()
        with self._timeline.using(stream or SimulatedStream(self._timeline)):
            graph.capture_begin(pool, capture_error_mode)
            try:
                yield
            finally:
                graph.capture_end()

    def _empty_cache(self):
        self._timeline.stall("torch.cuda.empty_cache", self._timeline.streams)
        self._memory.card.empty_cache()

    def _streams(self):
        timeline = self._timeline

        return {
            "Stream": _bound(SimulatedStream, timeline),
            "Event": _bound(SimulatedEvent, timeline),
            "CUDAGraph": _bound(SimulatedGraph, timeline, self._memory),
            "stream": timeline.using,
            "current_stream": lambda device=None: timeline.current,
            "default_stream": lambda device=None: timeline.default_stream,
            "synchronize": self._synchronize,
            "graph": self._capture,
            "graph_pool_handle": GraphPool,
            "is_current_stream_capturing": lambda: timeline.thread.capture is not None,
            "cudart": lambda: self.driver,
            "_cudart": self.driver,
        }

    def _card(self):
        card, properties = self._memory.card, self._properties
        return {
            "is_available": lambda: True,
            "device_count": lambda: self._num_devices,
            "current_device": lambda: self._device.index,
            "set_device": lambda device: place_of(device, self._device),
            "get_device_properties": lambda device=None: properties,
            "get_device_name": lambda device=None: properties.name,
            "get_device_capability": lambda device=None: (properties.major, properties.minor),
            "empty_cache": self._empty_cache,
            "mem_get_info": lambda device=None: (card.total - card.reserved, card.total),
            "memory_allocated": lambda device=None: card.allocated,
            "memory_reserved": lambda device=None: card.reserved,
            "max_memory_allocated": lambda device=None: card.peak_allocated,
            "max_memory_reserved": lambda device=None: card.peak_reserved,
            "reset_peak_memory_stats": lambda device=None: card.reset_peaks(),
        }
