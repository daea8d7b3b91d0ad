"""Keeps copies to and from the host out of the forward pass's way, where the two can overlap.

A prompt takes its blocks chunk by chunk, so a step needs few of them however long the prompt is.
Enough for several steps are written to the host ahead of need. A chunk whose blocks are still being
copied, as after a hit on the host, is left out of the steps that streams are in.
"""

from array import array
from collections.abc import Callable, Sequence

from warmfleet.worker.cache.pool import BlockPool
from warmfleet.worker.config import SchedulerConfig
from warmfleet.worker.scheduling.sequence import Seq
from warmfleet.worker.step import STATELESS, Runner

STEPS_AHEAD = 3
CATCH_UP = 2  # A step writes at most this many steps' blocks.
STATES_PER_STEP = 3  # A prompt's own, and two that it saves
HOST_SHARE = 8  # Going ahead takes at most one host block in this many,
DEVICE_SHARE = 4  # and settles the order of one device block in this many.
MAX_WAITS = 256  # After this many steps a chunk goes ahead, and the runner does the waiting.


class CopyPlanner:
    def __init__(self, config: SchedulerConfig, pool: BlockPool, runner: Runner) -> None:
        shape = getattr(runner, "state_shape", STATELESS)
        self._pool, self._row_size = pool, 1 + shape.row_blocks
        self._is_copying: Callable[[Sequence[int]], bool] | None
        self._is_copying = getattr(runner, "is_copying", None)
        num_rows = -(-config.max_batch_tokens // config.block_size) + 1
        self._step_blocks = num_rows * self._row_size + STATES_PER_STEP * shape.recurrent_blocks
        self.max_ahead = pool.num_host_blocks // HOST_SHARE  # Leaving, and set aside
        self._num_wanted = min(STEPS_AHEAD * self._step_blocks, pool.num_blocks // DEVICE_SHARE)

    def before_growth(self, num_growing: int) -> None:
        self._pool.evictor.put_back(num_growing * self._row_size)

    def must_wait(self, seq: Seq, num_new: int) -> bool:
        """Whether a chunk that takes `num_new` more blocks would hold up the rest of its step."""
        pool = self._pool
        if not seq.num_waits:
            seq.awaited = array("i", pool.next_free(num_new))
            if seq.is_just_claimed:
                seq.awaited += seq.block_ids + array("i", seq.state_ids)
        is_listed = not pool.copies.moving.isdisjoint(seq.awaited)
        waits = is_listed or bool(self._is_copying and self._is_copying(seq.awaited))
        seq.num_waits += waits
        return waits and seq.num_waits <= MAX_WAITS

    def look_ahead(self, num_running: int) -> None:
        """List the copies that later steps will be glad of. They come last in this one's."""
        evictor = self._pool.evictor
        num_aside = min(num_running * self._row_size, self.max_ahead // 2)
        evictor.set_aside(num_aside)
        count = min(self._num_wanted - evictor.num_ready, CATCH_UP * self._step_blocks)
        if count > 0:
            evictor.write_ahead(count, self.max_ahead - num_aside)
