"""How one pool of equal blocks holds KV, windows and recurrent states.

A block is sized for the full layers' KV, as [layers, 2, kv_heads, block_size, head_dim]. The same
memory can instead be part of a state:

- A window's *row* is the window layers' KV for `block_size` positions. It is cut into *planes* of
  [2, block_size, head_dim], one for each layer and KV head, and a block holds as many as fit.
- A recurrent state is *lines* of `DeltaHeads.width` float32. Each layer has a square matrix for
  each value head, and then the convolution's last inputs. A block holds whole squares.

A back end may order a plane or a square as it likes, and names that in its `layout`.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from warmfleet.kernels.interface import Attention, Batch, DeltaHeads, Heads, Recurrence


class PoolLayout(NamedTuple):
    block_shape: tuple[int, ...]
    recurrent_blocks: int = 0  # In one state
    window: int = 0
    row_blocks: int = 0
    window_heads: Heads | None = None


def lay_out(
    mixers: Sequence[Attention | Recurrence], heads: Heads, block_size: int, itemsize: int
) -> PoolLayout:
    """`heads` are those of the full layers. A block is widened if it would hold too little."""
    attentions = [it for it in mixers if isinstance(it, Attention)]
    windows = [it for it in attentions if it.window]
    recurrences = [it for it in mixers if isinstance(it, Recurrence)]
    layer_bytes = 2 * heads.num_kv_heads * block_size * heads.head_dim * itemsize
    plane_bytes = 2 * block_size * windows[0].heads.head_dim * itemsize if windows else 1
    square_bytes = 4 * recurrences[0].heads.width ** 2 if recurrences else 1
    num_layers = max(
        _count_layers([it for it in attentions if not it.window]),
        math.ceil(max(plane_bytes, square_bytes) / layer_bytes),
    )
    layout = PoolLayout((num_layers, 2, heads.num_kv_heads, block_size, heads.head_dim))
    if recurrences:
        num_squares = _count_layers(recurrences) * recurrences[0].heads.squares_per_layer
        per_block = num_layers * layer_bytes // square_bytes
        layout = layout._replace(recurrent_blocks=math.ceil(num_squares / per_block))
    if windows:
        _, window_heads, *_ = first = windows[0]
        num_planes = _count_layers(windows) * window_heads.num_kv_heads
        row_blocks = math.ceil(num_planes / (num_layers * layer_bytes // plane_bytes))
        layout = layout._replace(
            window=first.window, row_blocks=row_blocks, window_heads=window_heads
        )
    return layout


def planes_per_block(kv: Tensor, heads: Heads) -> int:
    return math.prod(kv.shape[1:]) // (2 * kv.shape[4] * heads.head_dim)


def lines_per_block(kv: Tensor, heads: DeltaHeads) -> int:
    return math.prod(kv.shape[1:]) * kv.itemsize // (4 * heads.width**2) * heads.width


def window_origins(batch: Batch, block_size: int) -> NDArray[np.int32]:
    """The position at which each request's first row starts."""
    assert batch.window is not None
    return np.maximum(batch.spans[:, 0] - batch.window.size + 1, 0) // block_size * block_size


def _count_layers(mixers: Sequence[Attention | Recurrence]) -> int:
    return max((it.layer + 1 for it in mixers), default=0)
