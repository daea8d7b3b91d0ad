"""The gated DeltaNet in plain PyTorch, a token at a time, and its state's place in the pool."""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from warmfleet.kernels.interface import Recurrence
from warmfleet.kernels.layout import lines_per_block


class DeltaState(NamedTuple):
    matrices: Tensor  # [value_heads, key_dim, value_dim]
    history: Tensor  # [channels, taps - 1]: the convolution's last inputs


def delta_rule(row: Tensor, state: DeltaState, recurrence: Recurrence) -> tuple[Tensor, DeltaState]:
    """One token of a gated DeltaNet.

    Each head's matrix maps keys to values. It fades, is corrected towards this token's value at
    this token's key, and is then read with the query.
    """
    heads = recurrence.heads
    num_keys, group = (
        heads.num_key_heads * heads.key_dim,
        heads.num_value_heads // heads.num_key_heads,
    )
    channels, gates, writes, decays = row.split(
        [heads.channels, heads.values, *[heads.num_value_heads] * 2]
    )
    seen = torch.cat([state.history, channels[:, None]], dim=1)
    mixed = F.silu((seen * recurrence.convolution).sum(1))
    query, key = (
        (it * torch.rsqrt(it.square().sum(1, keepdim=True) + 1e-6)).repeat_interleave(group, dim=0)
        for it in mixed[: 2 * num_keys].view(2, -1, heads.key_dim)
    )
    value = mixed[2 * num_keys :].view(-1, heads.value_dim)

    fade = torch.exp(-recurrence.decay_rates * F.softplus(decays + recurrence.decay_biases))
    matrices = state.matrices * fade[:, None, None]
    error = value - torch.einsum("hk,hkv->hv", key, matrices)
    matrices = matrices + torch.einsum("hk,hv->hkv", key, writes.sigmoid()[:, None] * error)
    read = torch.einsum("hk,hkv->hv", query * heads.key_dim**-0.5, matrices)
    gains, eps = recurrence.norm
    output = F.rms_norm(read, read.shape[1:], gains.float(), eps).flatten() * F.silu(gates)
    return output, DeltaState(matrices, seen[:, 1:])


class StoredState:
    """One layer's part of a recurrent state in the pool."""

    def __init__(self, kv: Tensor, block_ids: NDArray[np.int32], recurrence: Recurrence) -> None:
        self._heads = heads = recurrence.heads
        per_block, width = lines_per_block(kv, heads), heads.width
        floats = kv.flatten(1).view(torch.float32)
        self._lines = floats[:, : per_block * width].unflatten(1, (-1, width))
        first = recurrence.layer * heads.squares_per_layer * width
        self._num_square_lines = heads.num_value_heads * width
        index = first + torch.arange(self._num_square_lines + heads.num_units * (heads.taps - 1))
        self._places = torch.tensor(block_ids).long()[index // per_block], index % per_block
        self._is_channel = torch.arange(width) < torch.tensor(heads.unit_dims)[:, None]

    def read(self, is_empty: bool) -> DeltaState:
        lines, heads = self._lines[self._places], self._heads
        squares, units = self._split(lines.zero_() if is_empty else lines)
        return DeltaState(squares[:, : heads.key_dim, : heads.value_dim], units[self._is_channel])

    def write(self, state: DeltaState) -> None:
        lines, heads = torch.zeros_like(self._lines[self._places]), self._heads
        squares, units = self._split(lines)
        squares[:, : heads.key_dim, : heads.value_dim], units[self._is_channel] = state
        self._lines[self._places] = lines

    def _split(self, lines: Tensor) -> tuple[Tensor, Tensor]:
        squares, history = lines[: self._num_square_lines], lines[self._num_square_lines :]
        units = history.unflatten(0, (self._heads.num_units, -1)).transpose(1, 2)
        return squares.unflatten(0, (-1, self._heads.width)), units
