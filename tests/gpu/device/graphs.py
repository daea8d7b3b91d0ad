"""CUDA graphs: a capture runs nothing, and a replay runs its tape on the same addresses.

Graphs that share a pool get the worst that the allocator could do to them. Whatever was allocated
after one graph had freed something may lie in that memory, so a replay of that graph ruins it.
"""

from itertools import count
from weakref import WeakSet

import torch

from tests.gpu.device.faults import IllegalCapture
from tests.gpu.device.footprints import Footprint
from tests.gpu.device.memory import bare, poison


class GraphPool:
    def __init__(self):
        self.graphs = WeakSet()
        self.live = {}  # Each allocation's time of birth, its type and its graph's `frees`
        self._time = count()

    def add(self, allocation, dtype, frees):
        self.live[allocation] = next(self._time), dtype, frees

    def release(self, allocation):
        *_, frees = self.live.pop(allocation)
        frees.append(next(self._time))


class SimulatedGraph:
    def __init__(self, timeline, memory):
        self._timeline, self._memory = timeline, memory
        self.reset()

    def reset(self):
        self._pool, self._stream, self._tape = None, None, None
        self._owned, self._frees = set(), []

    def pool(self):
        return self._pool

    def capture_begin(self, pool=None, capture_error_mode="global"):
        timeline = self._timeline
        timeline.refuse_in_capture("another capture begins")
        if timeline.current is timeline.default_stream:
            raise IllegalCapture("the default stream cannot be captured")
        self._pool, self._stream, self._tape = pool or GraphPool(), timeline.current, []
        self._pool.graphs.add(self)
        timeline.thread.capture = self
        timeline.counts["captures"] += 1

    def capture_end(self):
        self._timeline.thread.capture = None

    def record(self, what, work):
        if self._timeline.current is not self._stream:
            raise IllegalCapture(f"{what} runs on {self._timeline.current} during a capture")
        self._tape.append(work)

    def own(self, allocation, dtype):
        self._owned.add(allocation)
        self._pool.add(allocation, dtype, self._frees)
        self.record("an allocation", lambda: self._ruin(allocation, dtype))

    def replay(self):
        timeline = self._timeline
        timeline.refuse_in_capture("a graph is replayed")
        if self._tape is None:
            raise IllegalCapture("a graph is replayed that has not been captured")
        timeline.counts["replays"] += 1
        with timeline.lock, torch.inference_mode(), bare():
            for allocation, (born, dtype, _) in list(self._pool.live.items()):
                if self._frees and born > self._frees[0] and allocation not in self._owned:
                    self._ruin(allocation, dtype)
            for work in self._tape:
                work()

    def _ruin(self, allocation, dtype):
        with self._memory.operation("a graph's replay") as touch:
            touch(allocation, Footprint(allocation.start, allocation.stop), True)
            poison(allocation, dtype)
