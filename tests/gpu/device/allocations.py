"""One stretch of memory that the device can reach, and its uses that may not have ended.

The host can also reach pinned memory through numpy, which nothing intercepts. So until the host
knows that a use of such memory has ended, its bytes are watched for changes, and those that the
device wrote are replaced by garbage.
"""

import ctypes
from collections import defaultdict, deque
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from tests.gpu.device.faults import Race
from tests.gpu.device.footprints import Footprint

DEVICE, PINNED, REGISTERED = "device", "pinned", "registered"


class Use(NamedTuple):
    stream: Any
    tick: int
    is_write: bool
    footprint: Footprint
    what: str

    def __str__(self):
        return f"{self.what} on {self.stream} {'writes' if self.is_write else 'reads'}"

    def is_before(self, clock):
        return self.tick <= clock.get(self.stream, 0)


@dataclass
class Watch:
    use: Use
    index: Any
    shown: Any = None  # What the host should find there
    written: Any = None


class Allocation:
    def __init__(self, place, start, size, stream=None):
        self.place, self.start, self.stop = place, start, start + size
        self.stream = stream  # The allocator gives its memory to this stream's later tensors.
        self.protected = set()  # The streams that the allocator waits for before it does
        self.backing = None  # Keeps the bytes, if they must outlast their tensors.
        self.pool = None  # Of a graph
        self.shift = 0  # From the host's address to the one by which kernels know it
        self.is_freed = False
        self.watches = []
        self._uses = defaultdict(deque)

    @cached_property
    def bytes(self):
        array = (ctypes.c_uint8 * (self.stop - self.start)).from_address(self.start)
        return np.frombuffer(array, np.uint8)

    def unfinished(self, clock):
        """The uses that are not certain to have ended by this clock."""
        for stream, uses in self._uses.items():
            ended = clock.get(stream, 0)
            for use in reversed(uses):
                if use.tick <= ended:
                    break
                yield use

    def check(self, clock, is_write, footprint, who):
        for use in self.unfinished(clock):
            if (is_write or use.is_write) and use.footprint.overlaps(footprint):
                verb = "writes" if is_write else "reads"
                raise Race(f"{who} {verb} {self.place} memory that {use}, with no wait between")

    def add(self, use, host_clock):
        uses = self._uses[use.stream]
        while uses and uses[0].is_before(host_clock):
            uses.popleft()
        uses.append(use)
        if self.place != DEVICE:
            self.watches.append(Watch(use, use.footprint.index(self.start)))

    def reveal(self):
        """Put the true bytes in place."""
        watches = [watch for watch in self.watches if watch.shown is not None]
        changed = [it.use for it in watches if not np.array_equal(self.bytes[it.index], it.shown)]
        for watch in watches:
            watch.shown = None
            if watch.use.is_write:
                self.bytes[watch.index] = watch.written
        if changed:
            raise Race(f"the host changed {self.place} memory that {changed[0]}, with no wait")

    def conceal(self):
        writes = [watch for watch in self.watches if watch.use.is_write]
        for watch in writes:
            watch.written = self.bytes[watch.index].copy()
        for watch in writes:
            self.bytes[watch.index] = 0xFF
        for watch in self.watches:
            watch.shown = self.bytes[watch.index].copy()
