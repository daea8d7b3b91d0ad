"""Streams, events and the host, ordered by vector clocks.

Work really runs as soon as it is queued. The clocks say what a GPU would guarantee: a clock maps
each stream to how many of its operations are certain to have ended. All of the host's threads
share one clock.
"""

import sys
import threading
from contextlib import contextmanager
from pathlib import Path
from random import Random

from tests.gpu.device.faults import HiddenWait, IllegalCapture


def join(clock, other):
    for stream, tick in other.items():
        if tick > clock.get(stream, 0):
            clock[stream] = tick


class ThreadState(threading.local):
    stream = None  # None is the default stream.
    capture = None  # The graph that this thread is capturing


class Timeline:
    def __init__(self, seed, promptness, counts):
        self.host, self.streams, self.counts = {}, [], counts
        self.thread, self.lock = ThreadState(), threading.RLock()
        self.is_serving = False
        self.event_waits = []
        self.on_progress = lambda: None
        self._random, self._promptness = Random(seed), promptness
        self.default_stream = SimulatedStream(self)

    @property
    def current(self):
        return self.thread.stream or self.default_stream

    @contextmanager
    def using(self, stream):
        before, self.thread.stream = self.thread.stream, stream or self.thread.stream
        try:
            yield
        finally:
            self.thread.stream = before

    def tick(self):
        """Queue one operation on the current stream, after all that the host knows has ended."""
        stream = self.current
        join(stream.clock, self.host)
        stream.clock[stream] = stream.clock.get(stream, 0) + 1
        return stream

    def refuse_in_capture(self, what):
        if self.thread.capture:
            raise IllegalCapture(f"{what} during a capture")

    def stall(self, what, streams=None):
        """The host waits for all the work of some streams, by default the current one."""
        self.refuse_in_capture(f"the host waits for the device in {what}")
        if self.is_serving:
            raise HiddenWait(f"the host waits for the device in {what}")
        for stream in streams or [self.current]:
            self.learn(stream.clock)

    def learn(self, clock):
        with self.lock:
            join(self.host, clock)
            self.on_progress()

    def knows(self, clock):
        return all(tick <= self.host.get(stream, 0) for stream, tick in clock.items())

    def poll(self, clock):
        """Whether work has ended. Unless the host has waited for it, that is left to chance."""
        self.refuse_in_capture("a query")
        if not self.knows(clock) and self._random.random() >= self._promptness:
            self.counts["early queries"] += 1
            return False
        self.learn(clock)
        return True


class SimulatedStream:
    def __init__(self, timeline, device=None, priority=0):
        self.clock, self._timeline = {}, timeline
        self.waited_for = []  # The stream of each event that held it back
        self._number = len(timeline.streams)
        timeline.streams.append(self)

    def __repr__(self):
        return f"stream {self._number}" if self._number else "the default stream"

    def wait_event(self, event):
        event.wait(self)

    def wait_stream(self, other):
        self.wait_event(other.record_event())

    def record_event(self, event=None):
        event = event or SimulatedEvent(self._timeline)
        event.record(self)
        return event

    def query(self):
        return self._timeline.poll(self.clock)

    def synchronize(self):
        self._timeline.stall("Stream.synchronize", [self])


class SimulatedEvent:
    """Until it is recorded it counts as done, as in CUDA."""

    def __init__(self, timeline, enable_timing=False, blocking=False):
        self._clock, self._stream, self._timeline = {}, None, timeline

    def record(self, stream=None):
        self._timeline.refuse_in_capture("an event is recorded")
        with self._timeline.lock:
            self._stream = stream or self._timeline.current
            self._clock = dict(self._stream.clock)

    def wait(self, stream=None):
        timeline = self._timeline
        timeline.refuse_in_capture("a stream waits for another")
        with timeline.lock:
            stream = stream or timeline.current
            join(stream.clock, timeline.host)
            if any(tick > stream.clock.get(other, 0) for other, tick in self._clock.items()):
                timeline.counts["stream waits"] += 1
                stream.waited_for.append(self._stream)
            join(stream.clock, self._clock)

    def query(self):
        return self._timeline.poll(self._clock)

    def synchronize(self):
        timeline = self._timeline
        timeline.refuse_in_capture("the host waits for an event")
        if not timeline.knows(self._clock):
            caller = sys._getframe(1).f_code
            timeline.event_waits.append(f"{Path(caller.co_filename).stem}.{caller.co_name}")
        timeline.learn(self._clock)
