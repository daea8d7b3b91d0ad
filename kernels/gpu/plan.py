"""Puts a step's tables on the device, in one copy that the host does not wait for."""

from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from warmfleet.kernels.gpu.tuning import Tuning
from warmfleet.kernels.gpu.work import COLUMNS, Ints, Tables, decode_bounds, divide
from warmfleet.kernels.interface import Batch, Heads

OVERREAD = 512  # Attention reads block ids up to two turns past the table's end, and drops them.


class GpuPlan(NamedTuple):
    heads: Heads
    tuning: Tuning
    tables: Tables[Tensor]  # Flat, int32. Their lengths decide the launch grids.
    num_partials: int


def make_plan(
    batch: Batch, heads: Heads, block_size: int, tuning: Tuning, device: torch.device
) -> GpuPlan:
    tables, num_partials = divide(batch, heads, block_size, tuning)
    lines = Tables(*map(len, tables))
    buffer = torch.empty(_starts(lines)[-1] + OVERREAD, dtype=torch.int32, device=device)
    _upload(tables, lines, buffer)
    return GpuPlan(heads, tuning, _views(buffer, lines), num_partials)


class PaddedPlans:
    """Plans for one-token spans whose addresses and grids depend only on a size, for CUDA graphs.

    All sizes use one buffer, so only the plan that was loaded last is valid.
    """

    def __init__(
        self,
        heads: Heads,
        block_size: int,
        max_size: int,
        max_model_len: int,
        tuning: Tuning,
        device: torch.device,
    ) -> None:
        self._heads, self._block_size, self._tuning = heads, block_size, tuning
        self._max_blocks = -(-max_model_len // block_size)
        length = _starts(self._bounds(max_size)[0])[-1] + OVERREAD
        self._buffer = torch.full((length,), -1, dtype=torch.int32, device=device)

    def variants(self, size: int) -> dict[bool, GpuPlan]:
        """Return a size's plans, by whether they share. Until the first `load`, all is padding."""
        lines, num_partials = self._bounds(size)
        tables = _views(self._buffer, lines)
        unshared = tables._replace(wide=tables.wide[:0])
        plans = {False: GpuPlan(self._heads, self._tuning, unshared, lines.narrow)}
        if lines.wide:
            plans[True] = GpuPlan(self._heads, self._tuning, tables, num_partials)
        return plans

    def load(self, batch: Batch, size: int) -> bool:
        """Fill the plans of this size with a batch, and say which of them to run."""
        tables, _ = divide(batch, self._heads, self._block_size, self._tuning)
        _upload(tables, self._bounds(size)[0], self._buffer)
        return len(tables.wide) > 0

    def _bounds(self, size: int) -> tuple[Tables[int], int]:
        return decode_bounds(size, self._max_blocks, self._heads, self._tuning)


def _starts(lines: Tables[int]) -> list[int]:
    """Each table's start, then the end. They align to 16 bytes, or Triton would recompile."""
    sizes = (-(-n * columns // 4) * 4 for n, columns in zip(lines, COLUMNS, strict=True))
    return [0, *accumulate(sizes)]


def _views(buffer: Tensor, lines: Tables[int]) -> Tables[Tensor]:
    layout = zip(_starts(lines), lines, COLUMNS, strict=False)
    return Tables(*(buffer[start : start + n * columns] for start, n, columns in layout))


def _upload(tables: Tables[Ints], lines: Tables[int], buffer: Tensor) -> None:
    assert all(len(table) <= n for table, n in zip(tables, lines, strict=True)), "plan overflows"
    *starts, _ = _starts(lines)
    # PyTorch reuses pinned memory only once the copy from it has run, however far ahead we are.
    length = starts[-1] + len(tables.block_ids)
    staging = torch.empty(length, dtype=torch.int32, device="cpu", pin_memory=buffer.is_cuda)
    values = staging.numpy()
    values[: starts[-1]] = -1
    for start, table in zip(starts, tables, strict=True):
        values[start : start + table.size].reshape(table.shape)[:] = table
    buffer[:length].copy_(staging, non_blocking=True)
