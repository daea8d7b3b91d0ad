"""Back ends that misbehave in a follower's process alone. Followers import this, so it is light."""

import ctypes
import os

from warmfleet.kernels.reference import ReferenceKernels
from warmfleet.worker.runner import blocks, shelves


class _Placed(ReferenceKernels):
    def __init__(self):
        self._first_id = os.getpid()

    @property
    def in_follower(self):
        return os.getpid() != self._first_id


class FailsToLoad(_Placed):
    def build(self, definition):
        if self.in_follower:
            raise OSError("the disk is gone")
        return super().build(definition)


class PinsLittle(_Placed):
    NUM_BLOCKS = 5

    def build(self, definition):
        if self.in_follower:
            blocks.HostTier = lambda count, *rest: shelves.HostTier(
                min(count, self.NUM_BLOCKS), *rest
            )
        return super().build(definition)


class SlowFollower(_Placed):
    """It holds the interpreter's lock as it loads and in one step, as a compiler would."""

    DELAY_S = 2
    SLOW_LENGTH = 13

    def build(self, definition):
        self._stall()
        return super().build(definition)

    def plan(self, batch, heads, block_size):
        if batch.spans[0, 1] == self.SLOW_LENGTH:
            self._stall()
        return super().plan(batch, heads, block_size)

    def _stall(self):
        if self.in_follower:
            ctypes.PyDLL(None).sleep(self.DELAY_S)
