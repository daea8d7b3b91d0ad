"""What `torch.cuda.cudart()` offers of CUDA's runtime: pinning memory in place, and its errors."""

import weakref
from enum import IntEnum
from itertools import count, repeat

import torch

from tests.gpu.device.faults import IllegalCapture, Race


class CudaStatus(IntEnum):
    success = 0
    invalid_value = 1
    out_of_memory = 2
    already_registered = 712
    not_registered = 713

    def __bool__(self):
        return True  # So is every value of the enum that PyTorch binds, even success.


class CudaDriver:
    cudaError = CudaStatus

    def __init__(self, timeline, memory, max_pinned_bytes, remaps):
        self.max_pinned_bytes = max_pinned_bytes
        self.late_faults = []  # Found in finalizers, which cannot raise
        self._timeline, self._memory = timeline, memory
        self._last_error = None
        self._shifts = count(2**48, 2**40) if remaps else repeat(0)
        self._storages = weakref.WeakValueDictionary()

    def note_address(self, storage):
        """Remember whose address was asked for, in case that it is about to be pinned."""
        self._storages[storage.data_ptr()] = storage

    def check_launch(self):
        """After each kernel of its own, PyTorch takes the last error of any call, and raises it."""
        if error := self._last_error:
            self._last_error = None
            raise torch.AcceleratorError(f"CUDA error: {self.cudaGetErrorString(error)}")

    def cudaGetErrorString(self, status):
        return CudaStatus(status).name.replace("_", " ")

    def cudaHostRegister(self, start, size, flags):
        self._timeline.refuse_in_capture("memory is pinned")
        ranges = self._memory.registered
        if not start or not size:
            return self._fail(CudaStatus.invalid_value)
        if any(it.start < start + size and start < it.stop for it in ranges):
            return self._fail(CudaStatus.already_registered)
        if size + sum(it.stop - it.start for it in ranges) > self.max_pinned_bytes:
            return self._fail(CudaStatus.out_of_memory)
        allocation = self._memory.register(start, size, next(self._shifts))
        for address, storage in list(self._storages.items()):
            if address <= start < address + storage.nbytes():
                weakref.finalize(storage, self._lose, allocation).atexit = False
        return CudaStatus.success

    def cudaHostUnregister(self, start):
        timeline = self._timeline
        allocation = next((it for it in self._memory.registered if it.start == start), None)
        if allocation is None:
            return self._fail(CudaStatus.not_registered)
        if timeline.thread.capture:
            self.late_faults.append(IllegalCapture("memory is unpinned during a capture"))
        # The driver lets queued work end first.
        for stream in timeline.streams:
            timeline.learn(stream.clock)
        self._memory.unregister(allocation)
        return CudaStatus.success

    def _fail(self, status):
        self._last_error = status
        return status

    def _lose(self, allocation):
        if not allocation.is_freed:
            self._memory.unregister(allocation)
            self.late_faults.append(Race("host memory was freed while it was still pinned"))
