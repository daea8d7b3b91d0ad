"""Keeps work on several streams in order, wherever two pieces of it conflict.

Two pieces conflict if one writes a block that the other reads or writes. Each piece on a stream has
a number and an event, and each block is stamped with the last numbers that read and wrote it. New
work waits for the event of the latest piece that it conflicts with, on each other stream.

A forward pass may read 100,000 blocks, so they are listed and stamped only when a write on another
stream could conflict. Copies to the host write no device block, and never cause that.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from warmfleet.worker.runner.shelves import Ids
from warmfleet.worker.step import Tier


class Touch:
    """Some blocks that a piece of work reads or writes."""

    def __init__(self, tier: Tier, writes: bool, list_blocks: Callable[[], Ids]) -> None:
        self.tier, self.writes, self._list_blocks = tier, writes, list_blocks

    @cached_property
    def block_ids(self) -> Ids:
        return self._list_blocks()


class Queued:
    """One piece of work."""

    def __init__(self, number: int, done: Any) -> None:
        self.number = number
        self.done = done  # Its event
        self.kept: object = None  # What it reads, and nothing else keeps alive


class _Stamps:
    """For each block of a tier, the last piece of one stream that read it, or that wrote it."""

    def __init__(self, num_blocks: int) -> None:
        self.last = 0
        self.unstamped: deque[tuple[int, Touch]] = deque()
        self._numbers = np.zeros(num_blocks, np.int64)

    def of(self, block_ids: Ids) -> Ids:
        while self.unstamped:
            number, touch = self.unstamped.popleft()
            self._numbers[touch.block_ids] = number
        return self._numbers.take(block_ids)


class Lane:
    """A stream, and the work on it that is not known to have ended."""

    def __init__(self, stream: Any) -> None:
        self.stream = stream  # None is the current one.
        self.num_ended = 0
        self.pending: deque[Queued] = deque()
        self.stamps: dict[tuple[Tier, bool], _Stamps] = {}
        self.awaited: defaultdict[int, int] = defaultdict(int)  # By the other lane's index

    def retire(self) -> None:
        while self.pending and self.pending[0].done.query():
            self.num_ended = self.pending.popleft().number
            for stamps in self.stamps.values():
                while stamps.unstamped and stamps.unstamped[0][0] <= self.num_ended:
                    stamps.unstamped.popleft()

    def conflicts(self, touch: Touch, settled: int) -> Iterator[Ids]:
        """For each of its blocks, the last piece that conflicts by reading, and then by writing.

        A kind is left out if none of its pieces is later than number `settled`.
        """
        for writes in (False, True) if touch.writes else (True,):
            stamps = self.stamps.get((touch.tier, writes))
            if stamps and stamps.last > settled:
                yield stamps.of(touch.block_ids)

    def blocked(self, touch: Touch) -> NDArray[np.bool_]:
        """Which of these blocks would have to wait for this lane. Asking waits for nothing."""
        self.retire()
        found = np.zeros(len(touch.block_ids), bool)
        for numbers in self.conflicts(touch, self.num_ended):
            found |= numbers > self.num_ended
        return found


class Hazards:
    def __init__(self, device: ModuleType, sizes: Mapping[Tier, int], lanes: list[Lane]) -> None:
        self._device, self._sizes, self._lanes = device, sizes, lanes

    @contextmanager
    def queue(self, lane: Lane, touches: Sequence[Touch]) -> Iterator[Queued]:
        """Put the body's work on a lane, after all earlier work that it conflicts with."""
        with self._device.stream(lane.stream):
            for index, other in enumerate(self._lanes):
                other.retire()
                if other is not lane and other.pending:
                    settled = max(other.num_ended, lane.awaited[index])
                    found = (it for touch in touches for it in other.conflicts(touch, settled))
                    if (
                        number := int(max((it.max(initial=0) for it in found), default=0))
                    ) > settled:
                        other.pending[number - other.num_ended - 1].done.wait()
                        lane.awaited[index] = number
            work = Queued(lane.num_ended + len(lane.pending) + 1, self._device.Event())
            yield work
            work.done.record()
        lane.pending.append(work)
        for touch in touches:
            if (key := (touch.tier, touch.writes)) not in lane.stamps:
                lane.stamps[key] = _Stamps(self._sizes[touch.tier])
            lane.stamps[key].last = work.number
            lane.stamps[key].unstamped.append((work.number, touch))
