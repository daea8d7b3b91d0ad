"""Window attention and the gated DeltaNet against the reference, over several passes.

Any back end can be checked, since each pass is a model of little else than the one operation.
"""

from collections.abc import Sequence
from itertools import count, islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from warmfleet.kernels.interface import (
    Attention,
    Batch,
    Definition,
    DeltaHeads,
    Heads,
    Norm,
    Operations,
    Projection,
    Recurrence,
    RecurrentStates,
    Value,
    WindowRows,
)
from warmfleet.kernels.layout import PoolLayout, lay_out, window_origins
from warmfleet.kernels.reference import ReferenceKernels

FULL_HEADS = Heads(1, 1, 16)  # They make a block so small that a state takes many.
NUM_POSITIONS = 256
# A span is (sequence, start, stop, saves). A state saved at position p becomes the sequence -p.
Span = tuple[int, int, int, Sequence[int]]
WINDOW_PASSES: list[list[Span]] = [
    [(0, 0, 150, ()), (1, 0, 1, ()), (2, 0, 17, ())],
    [(0, 150, 151, ()), (1, 1, 2, ()), (2, 17, 65, ())],
    [(2, 65, 66, ()), (0, 151, 220, ())],
]
RECURRENT_PASSES: list[list[Span]] = [
    [(0, 0, 70, (1, 35, 70)), (1, 0, 1, ()), (2, 0, 2, ())],
    [(0, 70, 71, ()), (1, 1, 2, (2,)), (2, 2, 9, (3,))],
    [*((-at, at, at + 1 + at % 2, ()) for at in (1, 2, 3, 35, 70)), (2, 9, 10, ())],
]


class Tables:
    """Gives each sequence blocks of its own for KV, for every row and for a recurrent state."""

    def __init__(self, layout: PoolLayout, first_block: int = 1) -> None:
        self._layout, self._ids = layout, count(first_block)
        self._blocks: dict[tuple[int, int], list[int]] = {}

    def batch(self, spans: Sequence[Span]) -> Batch:
        size = self._layout.block_shape[3]
        width = max(-(-stop // size) for _, _, stop, _ in spans)
        block_ids = [[self._take(it[0], row, 1)[0] for row in range(width)] for it in spans]
        batch = Batch(np.int32([it[1:3] for it in spans]), np.int32(block_ids))  # type: ignore[arg-type]
        return self.add_states(batch, spans)

    def add_states(self, batch: Batch, spans: Sequence[Span] = ()) -> Batch:
        layout, size = self._layout, self._layout.block_shape[3]
        spans = spans or [
            (i, start, stop, ()) for i, (start, stop) in enumerate(batch.spans.tolist())
        ]
        if layout.window_heads:
            batch = batch._replace(
                window=WindowRows(layout.window, layout.window_heads, batch.spans)
            )
            firsts = (window_origins(batch, size) // size).tolist()
            width = max(-(-it[2] // size) - first for it, first in zip(spans, firsts, strict=True))
            rows = [
                [self._take(it[0], -2 - first - row, layout.row_blocks) for row in range(width)]
                for it, first in zip(spans, firsts, strict=True)
            ]
            window = WindowRows(layout.window, layout.window_heads, np.array(rows, np.int32))
            batch = batch._replace(window=window)
        if layout.recurrent_blocks:
            saves = [(index, at) for index, it in enumerate(spans) for at in it[3]]
            owners = [it[0] for it in spans] + [-at for _, at in saves]
            states = [self._take(owner, -1, layout.recurrent_blocks) for owner in owners]
            places = np.array(saves, np.int32).reshape(-1, 2)
            batch = batch._replace(recurrent=RecurrentStates(np.array(states, np.int32), places))
        return batch

    def num_blocks(self) -> int:
        return next(self._ids)

    def _take(self, sequence: int, part: int, size: int) -> list[int]:
        if (sequence, part) not in self._blocks:
            self._blocks[sequence, part] = list(islice(self._ids, size))[::-1]
        return self._blocks[sequence, part]


def window_errors(
    kernels: Any, heads: Heads, window: int, dtype: torch.dtype, extras: bool, block_size: int = 16
) -> Tensor:
    """With `extras` there are sinks, and all three kinds of head are normed. 0 is no window."""
    noise = _Noise(kernels)
    angles = 3 * noise(NUM_POSITIONS, heads.head_dim // 2)
    rotary = torch.stack([angles.cos(), angles.sin()], dim=1)
    attention = Attention(2, heads, 2 * heads.head_dim**-0.5, rotary, window=window)
    if extras:
        norm = Norm(1 + noise(heads.head_dim) / 4, 0.1)
        sinks = 2 + noise(heads.num_heads)
        attention = attention._replace(head_norms=(norm, norm), norms_values=True, sinks=sinks)
    table = noise(NUM_POSITIONS, (heads.num_heads + 2 * heads.num_kv_heads) * heads.head_dim)
    full_heads = FULL_HEADS._replace(head_dim=3 * heads.head_dim) if window else heads
    return _errors(kernels, attention, table.to(dtype), full_heads, block_size, WINDOW_PASSES)


def recurrence_errors(kernels: Any, heads: DeltaHeads, dtype: torch.dtype) -> Tensor:
    """Heads fade at very different paces, and half of the tokens are one token repeated."""
    noise, num_heads = _Noise(kernels), heads.num_value_heads
    rates = torch.logspace(-3, 1.2, num_heads, device=noise.device)
    convolution, norm = noise(heads.channels, heads.taps) / 2, Norm(noise(heads.value_dim), 1e-3)
    recurrence = Recurrence(1, heads, convolution, rates, noise(num_heads), norm)
    table = noise(NUM_POSITIONS, heads.channels + heads.values + 2 * num_heads)
    table[36:] = table[36]
    return _errors(kernels, recurrence, table.to(dtype), FULL_HEADS, 16, RECURRENT_PASSES)


def _errors(
    kernels: Any,
    mixer: Attention | Recurrence,
    table: Tensor,  # The operation's input, by position
    heads: Heads,
    block_size: int,
    passes: list[list[Span]],
) -> Tensor:
    """Each output row's error, relative to its norm."""
    tables = Tables(layout := lay_out([mixer], heads, block_size, table.itemsize))
    batches, results = [tables.batch(spans) for spans in passes], []
    shape = (tables.num_blocks(), *layout.block_shape)
    for back_end in kernels, ReferenceKernels():
        matrix = back_end.matrix(Projection(table, None), "plain")

        def forward(ops: Operations, matrix: Any = matrix) -> Value:
            x = ops.embed(matrix)
            mixed = ops.attention(x, mixer) if isinstance(mixer, Attention) else ops.recur(x, mixer)
            return ops.pick(mixed)

        model = back_end.build(Definition(forward, matrix, 1.0, table.dtype, table.device))
        kv, outputs = model.new_kv(shape).fill_(torch.nan), []
        for batch in batches:
            tokens = torch.cat([torch.arange(*span) for span in batch.spans.tolist()])
            plan = back_end.plan(batch, heads, block_size)
            outputs.append(model.forward(tokens.to(table.device), kv, plan, None).double())
        results.append(torch.cat(outputs))
    found, expected = results
    return (found - expected).norm(dim=1) / expected.norm(dim=1)


class _Noise:
    def __init__(self, kernels: Any) -> None:
        self.device, self._generator = getattr(kernels, "device", "cpu"), torch.Generator()

    def __call__(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator).to(self.device)
