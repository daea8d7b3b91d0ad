"""Stands for NCCL: a collective is one operation on the current stream, and gloo moves its data."""

from functools import partial
from types import SimpleNamespace

import torch.distributed as dist

from tests.gpu.device.faults import WrongDevice
from tests.gpu.device.footprints import footprint_of
from tests.gpu.device.memory import alias, bare, is_on_device


class SimulatedNccl:
    Options = SimpleNamespace

    def __init__(self, timeline, memory, store, index, count, options):
        self._timeline, self._memory, self._is_connected = timeline, memory, False
        own = dist.ProcessGroupGloo._Options()
        own._devices = [dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
        own._timeout = options._timeout
        self._gloo = dist.ProcessGroupGloo(store, index, count, own)

    def allreduce(self, tensors, options):
        self._queue("allreduce", *tensors, options)

    def broadcast(self, tensors, options):
        self._queue("broadcast", *tensors, options)

    def abort(self):
        self._gloo.abort()

    def _queue(self, name, tensor, options):
        assert not options.asyncOp, "NCCL's own stream is not simulated"
        if not self._is_connected:
            self._timeline.stall("NCCL's first use")
            self._is_connected = True
        with self._timeline.lock, bare():
            if not is_on_device(tensor):
                raise WrongDevice(f"NCCL's {name} is given a host tensor")
            if graph := self._timeline.thread.capture:
                graph.record(name, partial(self._run, name, alias(tensor), options))
            else:
                self._run(name, tensor, options)

    def _run(self, name, tensor, options):
        self._timeline.counts["collectives"] += 1
        with self._memory.operation(name) as touch:
            if tensor.numel():
                touch(tensor.untyped_storage().allocation, footprint_of(tensor), True)
            if (work := getattr(self._gloo, name)([tensor], options)) is not None:
                work.wait()
