"""Where each tensor lives, what the card has left, and the checks on every use of memory.

A storage that the device can reach carries its `Allocation` as an attribute. Ranges that were
pinned in place are found by their addresses.
"""

import weakref
from collections import Counter
from contextlib import contextmanager

import torch

from tests.gpu.device.allocations import DEVICE, PINNED, REGISTERED, Allocation, Use
from tests.gpu.device.faults import IllegalCapture, Race, WrongDevice

GRAIN = 512  # PyTorch's allocator rounds every size up to this.
MAX_POISONED_BYTES = 2**24  # A larger pool is left untouched, so that it takes no real memory.


@contextmanager
def bare():
    """Let the simulator's own tensor operations bypass it."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        yield


def is_on_device(tensor):
    allocation = getattr(tensor.untyped_storage(), "allocation", None)
    return allocation is not None and allocation.place == DEVICE


def poison(allocation, dtype):
    """Fill memory with NaN, or with integers too large to be an index."""
    if 0 < allocation.stop - allocation.start <= MAX_POISONED_BYTES:
        allocation.bytes[:] = 0xFF if dtype.is_floating_point else 0x7F


def alias(tensor):
    """The same memory, through a storage of its own that does not keep that memory alive."""
    own = tensor.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(
        own.data_ptr(), own.device, own.nbytes()
    )
    storage.allocation = getattr(own, "allocation", None)
    empty = torch.empty(0, dtype=tensor.dtype)
    return empty.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


class CardMemory:
    """Like PyTorch's allocator, it keeps what is freed for the same stream or graph pool."""

    def __init__(self, total):
        self.total, self.peak_allocated, self.peak_reserved = total, 0, 0
        self._used, self._kept = Counter(), Counter()

    @property
    def allocated(self):
        return self._used.total()

    @property
    def reserved(self):
        return self._kept.total()

    def take(self, owner, size):
        size = -(-size // GRAIN) * GRAIN
        if self._growth(owner, size) > self.total - self.reserved:
            self.empty_cache()
        if self._growth(owner, size) > self.total - self.reserved:
            raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size} bytes")
        self._kept[owner] += self._growth(owner, size)
        self._used[owner] += size
        self.peak_allocated = max(self.peak_allocated, self.allocated)
        self.peak_reserved = max(self.peak_reserved, self.reserved)

    def give_back(self, owner, size):
        self._used[owner] -= -(-size // GRAIN) * GRAIN

    def empty_cache(self):
        for owner in self._kept:
            if not getattr(owner, "graphs", None):
                self._kept[owner] = self._used[owner]

    def reset_peaks(self):
        self.peak_allocated, self.peak_reserved = self.allocated, self.reserved

    def _growth(self, owner, size):
        return max(self._used[owner] + size - self._kept[owner], 0)


class Memory:
    def __init__(self, timeline, total_bytes):
        self.card = CardMemory(total_bytes)
        self.registered = []
        self._timeline = timeline
        self._live = weakref.WeakSet()
        self._freed = []  # Those that may have been in use
        self._watched, self._revealed = set(), set()
        timeline.on_progress = self._retire

    def adopt(self, tensor, place, pool=None):
        """Take a new CPU tensor as one of this place, and return the tensor to hand out."""
        storage, stream = tensor.untyped_storage(), self._timeline.current
        self._check_reuse(place, stream)
        allocation = Allocation(place, storage.data_ptr(), storage.nbytes(), stream)
        if place == DEVICE:
            self.card.take(pool or stream, storage.nbytes())
        if pool or place == PINNED:
            allocation.backing, allocation.pool, tensor = storage, pool, alias(tensor)
            storage = tensor.untyped_storage()
        storage.allocation = allocation
        weakref.finalize(storage, self._free, allocation).atexit = False
        self._live.add(allocation)
        return tensor

    def register(self, start, size, shift):
        self.registered.append(allocation := Allocation(REGISTERED, start, size))
        allocation.shift = shift
        return allocation

    def unregister(self, allocation):
        self.registered.remove(allocation)
        self._watched.discard(allocation)
        allocation.is_freed = True

    def allocations_of(self, tensor, footprint):
        """None for pageable memory, and several if a view spans ranges that were pinned apart."""
        if allocation := getattr(tensor.untyped_storage(), "allocation", None):
            return [allocation]
        low, high = footprint.low, footprint.high
        return [it for it in self.registered if it.start < high and low < it.stop]

    def at(self, address, likely=()):
        """What a kernel finds at an address."""
        for allocations in likely, self.registered, self._live:
            for allocation in allocations:
                is_inside = allocation.start <= address - allocation.shift < allocation.stop
                if is_inside and self._is_held(allocation):
                    return allocation
        return None

    @contextmanager
    def operation(self, what):
        """Queue one operation. This yields `touch`, which must come before each use of memory."""
        timeline = self._timeline
        stream = timeline.tick()
        tick, who = stream.clock[stream], f"{what} on {stream}"

        def touch(allocation, footprint, is_write):
            if not self._is_held(allocation):
                raise IllegalCapture(f"a graph replays {what} on memory that has been freed")
            allocation.check(stream.clock, is_write, footprint, who)
            if allocation.place != DEVICE and allocation not in self._revealed:
                self._revealed.add(allocation)
                allocation.reveal()
            allocation.add(Use(stream, tick, is_write, footprint, what), timeline.host)

        try:
            yield touch
        finally:
            while self._revealed:
                self._watched.add(allocation := self._revealed.pop())
                allocation.conceal()

    def touch_from_host(self, tensor, footprint, is_write, what):
        for allocation in self.allocations_of(tensor, footprint):
            allocation.check(self._timeline.host, is_write, footprint, f"{what} on the host")

    def pinned_range(self, tensor, footprint):
        """The allocation that a copy's host side lies in, or None if it is pageable."""
        found = self.allocations_of(tensor, footprint)
        if found and not found[0].start <= footprint.low < footprint.high <= found[0].stop:
            kind = Race if len(found) > 1 else WrongDevice
            raise kind("one copy runs past the end of a range that was pinned by itself")
        return found[0] if found else None

    @staticmethod
    def _is_held(allocation):
        return not allocation.is_freed or allocation.pool is not None

    def _free(self, allocation):
        allocation.is_freed = True
        if allocation.place == DEVICE:
            size = allocation.stop - allocation.start
            self.card.give_back(allocation.pool or allocation.stream, size)
        if allocation.pool:
            allocation.pool.release(allocation)
        else:
            self._freed.append(allocation)

    def _check_reuse(self, place, stream):
        """Any new tensor may be given the memory of any freed one of its stream."""
        host, freed, self._freed = self._timeline.host, self._freed, []
        for old in freed:
            clock = old.stream.clock if old.place == DEVICE else host
            for use in old.unfinished(clock):
                if use.stream in old.protected or use.is_before(host):
                    continue
                if old.place == place and (place == PINNED or old.stream is stream):
                    raise Race(f"{place} memory that {use} was freed, and may now be reused")
                self._freed.append(old)
                break

    def _retire(self):
        """Show the host what it has waited for."""
        host = self._timeline.host
        for allocation in list(self._watched):
            left = [watch for watch in allocation.watches if not watch.use.is_before(host)]
            if len(left) < len(allocation.watches):
                if not left:
                    self._watched.discard(allocation)
                allocation.reveal()
                allocation.watches = left
                allocation.conceal()
