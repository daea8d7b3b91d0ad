"""Puts a step's tables on the device, in copies that the host does not wait for."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from warmfleet.kernels.gpu.buckets import Bucket
from warmfleet.kernels.gpu.chunks import STATE_COLUMNS, StateTables, cut_into_chunks, state_bounds
from warmfleet.kernels.gpu.tuning import Tuning
from warmfleet.kernels.gpu.work import (
    COLUMNS,
    Ints,
    Tables,
    bounds,
    divide,
    divide_window,
    window_bounds,
)
from warmfleet.kernels.interface import Batch, Heads
from warmfleet.kernels.layout import PoolLayout

OVERREAD = 512  # Attention reads rows of block ids up to two turns past the end, and drops them.


class GpuPlan(NamedTuple):
    heads: Heads
    tuning: Tuning
    tables: Tables[Tensor]  # Flat, int32. Their lengths decide the launch grids.
    num_partials: int
    window_size: int = 0  # These two are 0 but in the window layers' plan.
    row_blocks: int = 0
    window: "GpuPlan | None" = None
    recurrent: StateTables[Tensor] | None = None
    state_blocks: int = 0  # In one recurrent state


def make_plan(
    batch: Batch, heads: Heads, block_size: int, tuning: Tuning, device: torch.device
) -> GpuPlan:
    def upload(tables: Sequence[Ints], spare: int = 0) -> list[Tensor]:
        sizes = [table.size for table in tables]
        buffer = _Buffer(sizes, spare, device)
        buffer.fill(tables, sizes)
        return buffer.views(sizes)

    tables, num_partials = divide(batch, heads, block_size, tuning)
    plan = GpuPlan(heads, tuning, Tables(*upload(tables, OVERREAD)), num_partials)
    if window := batch.window:
        tables, num_partials = divide_window(batch, block_size, tuning)
        row_blocks = window.block_ids.shape[2]
        own = Tables(*upload(tables, OVERREAD * row_blocks))
        windowed = GpuPlan(window.heads, tuning, own, num_partials, window.size, row_blocks)
        plan = plan._replace(window=windowed)
    if batch.recurrent:
        states = StateTables(*upload(cut_into_chunks(batch)))
        plan = plan._replace(recurrent=states, state_blocks=batch.recurrent.block_ids.shape[1])
    return plan


class _Room(NamedTuple):
    """The size of each of a bucket's tables."""

    full: Sequence[int]
    num_partials: int
    states: Sequence[int]
    window: Sequence[int] = ()
    window_partials: int = 0


class PaddedPlans:
    """Plans whose addresses and grids depend only on a bucket, for CUDA graphs.

    All buckets use the same buffers, so only the plan that was loaded last is valid.
    """

    def __init__(
        self,
        heads: Heads,
        block_size: int,
        max_size: Bucket | int,  # It holds every bucket that will be used.
        max_model_len: int,
        tuning: Tuning,
        device: torch.device,
        layout: PoolLayout = PoolLayout(()),  # noqa: B008
    ) -> None:
        self._heads, self._tuning, self._layout = heads, tuning, layout
        self._block_size, self._max_blocks = block_size, -(-max_model_len // block_size)
        self._rooms: dict[Bucket, _Room] = {}
        room = self._room(max_size)
        self._full = _Buffer(room.full, OVERREAD, device).padded()
        if layout.window:
            self._window = _Buffer(room.window, OVERREAD * layout.row_blocks, device).padded()
        if layout.recurrent_blocks:
            self._states = _Buffer(room.states, 0, device).padded()

    def variants(self, size: Bucket | int) -> dict[bool, GpuPlan]:
        """Return a bucket's plans, by whether they launch wide tiles.

        Decoding needs those only for shared prefixes. Until the first `load`, all is padding.
        """
        room, layout = self._room(size), self._layout
        tables = Tables(*self._full.views(room.full))
        wide = GpuPlan(self._heads, self._tuning, tables, room.num_partials)
        if heads := layout.window_heads:
            own, window = Tables(*self._window.views(room.window)), layout.window
            windowed = GpuPlan(heads, self._tuning, own, room.window_partials, window)
            wide = wide._replace(window=windowed._replace(row_blocks=layout.row_blocks))
        if layout.recurrent_blocks:
            states = StateTables(*self._states.views(room.states))
            wide = wide._replace(recurrent=states, state_blocks=layout.recurrent_blocks)
        if Bucket.of(size).num_prompts:
            return {True: wide}
        narrow = wide._replace(
            tables=tables._replace(wide=tables.wide[:0]),
            num_partials=len(tables.narrow) // COLUMNS.narrow,
        )
        return {False: narrow, True: wide} if len(tables.wide) else {False: narrow}

    def load(self, batch: Batch, size: Bucket | int) -> bool:
        """Fill this bucket's plans with a batch, and say which of them to run."""
        room = self._room(size)
        tables, num_partials = divide(batch, self._heads, self._block_size, self._tuning)
        assert num_partials <= room.num_partials, "plan overflows"
        self._full.fill(tables, room.full)
        if batch.window:
            windowed, num_partials = divide_window(batch, self._block_size, self._tuning)
            assert num_partials <= room.window_partials, "plan overflows"
            self._window.fill(windowed, room.window)
        if batch.recurrent:
            self._states.fill(cut_into_chunks(batch), room.states)
        return len(tables.wide) > 0 or Bucket.of(size).num_prompts > 0

    def _room(self, size: Bucket | int) -> _Room:
        bucket, layout = Bucket.of(size), self._layout
        if bucket not in self._rooms:
            lines, num_partials = bounds(bucket, self._max_blocks, self._heads, self._tuning)
            states = _sizes(state_bounds(bucket, layout.recurrent_blocks), STATE_COLUMNS)
            room = _Room(_sizes(lines, COLUMNS), num_partials, states)
            if layout.window:
                lines, num_partials = window_bounds(bucket, layout, self._block_size, self._tuning)
                room = room._replace(window=_sizes(lines, COLUMNS), window_partials=num_partials)
            self._rooms[bucket] = room
        return self._rooms[bucket]


def _sizes(lines: Sequence[int], columns: Sequence[int]) -> list[int]:
    return [count * width for count, width in zip(lines, columns, strict=True)]


class _Buffer:
    """Tables on the device, end to end. Each has room for a size, and the last lists block ids."""

    def __init__(self, sizes: Sequence[int], spare: int, device: torch.device) -> None:
        self.values = torch.empty(_starts(sizes)[-1] + spare, dtype=torch.int32, device=device)

    def padded(self) -> "_Buffer":
        self.values.fill_(-1)
        return self

    def views(self, sizes: Sequence[int]) -> list[Tensor]:
        return [
            self.values[at : at + size] for at, size in zip(_starts(sizes), sizes, strict=False)
        ]

    def fill(self, tables: Sequence[Ints], sizes: Sequence[int]) -> None:
        assert all(it.size <= size for it, size in zip(tables, sizes, strict=True)), (
            "plan overflows"
        )
        *starts, _ = _starts(sizes)
        # PyTorch reuses pinned memory only once the copy from it has run, however far ahead we are.
        length, on_gpu = starts[-1] + tables[-1].size, self.values.is_cuda
        staging = torch.empty(length, dtype=torch.int32, device="cpu", pin_memory=on_gpu)
        values = staging.numpy()
        values[: starts[-1]] = -1
        for start, table in zip(starts, tables, strict=True):
            values[start : start + table.size].reshape(table.shape)[:] = table
        self.values[:length].copy_(staging, non_blocking=True)


def _starts(sizes: Sequence[int]) -> list[int]:
    """Each table's start, then the end. They align to 16 bytes, or Triton would recompile."""
    return [0, *accumulate(-(-size // 4) * 4 for size in sizes)]
