"""Puts a step's tables on the device, in copies that the host does not wait for."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from warmfleet.kernels.gpu.chunks import STATE_COLUMNS, StateTables, cut_into_chunks
from warmfleet.kernels.gpu.tuning import Tuning
from warmfleet.kernels.gpu.work import COLUMNS, Ints, Tables, decode_bounds, divide, divide_window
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


class PaddedPlans:
    """Plans for one-token spans whose addresses and grids depend only on a size, for CUDA graphs.

    All sizes use the same buffers, so only the plan that was loaded last is valid.
    """

    def __init__(
        self,
        heads: Heads,
        block_size: int,
        max_size: int,
        max_model_len: int,
        tuning: Tuning,
        device: torch.device,
        layout: PoolLayout = PoolLayout(()),  # noqa: B008
    ) -> None:
        self._heads, self._block_size, self._tuning, self._layout = (
            heads,
            block_size,
            tuning,
            layout,
        )
        self._max_blocks = -(-max_model_len // block_size)
        self._full = _Buffer(self._full_sizes(max_size), OVERREAD, device).padded()
        if layout.window:
            spare = OVERREAD * layout.row_blocks
            self._window = _Buffer(self._window_sizes(max_size), spare, device).padded()
        if layout.recurrent_blocks:
            self._states = _Buffer(self._state_sizes(max_size), 0, device).padded()

    def variants(self, size: int) -> dict[bool, GpuPlan]:
        """Return a size's plans, by whether they share. Until the first `load`, all is padding."""
        lines, num_partials = self._bounds(size)
        tables, layout = Tables(*self._full.views(self._full_sizes(size))), self._layout
        shared = GpuPlan(self._heads, self._tuning, tables, num_partials)
        if layout.window_heads:
            own = Tables(*self._window.views(self._window_sizes(size)))
            num_items = len(own.narrow) // COLUMNS.narrow
            windowed = GpuPlan(
                layout.window_heads, self._tuning, own, num_items, layout.window, layout.row_blocks
            )
            shared = shared._replace(window=windowed)
        if layout.recurrent_blocks:
            states = StateTables(*self._states.views(self._state_sizes(size)))
            shared = shared._replace(recurrent=states, state_blocks=layout.recurrent_blocks)
        unshared = tables._replace(wide=tables.wide[:0])
        plans = {False: shared._replace(tables=unshared, num_partials=lines.narrow)}
        return plans | {True: shared} if lines.wide else plans

    def load(self, batch: Batch, size: int) -> bool:
        """Fill the plans of this size with a batch, and say which of them to run."""
        tables, _ = divide(batch, self._heads, self._block_size, self._tuning)
        self._full.fill(tables, self._full_sizes(size))
        if batch.window:
            windowed, _ = divide_window(batch, self._block_size, self._tuning)
            self._window.fill(windowed, self._window_sizes(size))
        if batch.recurrent:
            self._states.fill(cut_into_chunks(batch), self._state_sizes(size))
        return len(tables.wide) > 0

    def _bounds(self, size: int) -> tuple[Tables[int], int]:
        return decode_bounds(size, self._max_blocks, self._heads, self._tuning)

    def _full_sizes(self, size: int) -> list[int]:
        return _sizes(self._bounds(size)[0], COLUMNS)

    def _window_sizes(self, size: int) -> list[int]:
        layout = self._layout
        assert layout.window_heads is not None
        max_ids = (layout.window // self._block_size + 2) * layout.row_blocks
        lines, _ = decode_bounds(size, max_ids, layout.window_heads, self._tuning)
        return _sizes(lines._replace(wide=0), COLUMNS)

    def _state_sizes(self, size: int) -> list[int]:
        lines = StateTables(size, size, 0, size * self._layout.recurrent_blocks)
        return _sizes(lines, STATE_COLUMNS)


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
