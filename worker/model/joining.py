"""Joins projections that read the same input, so that one product gives all of their outputs."""

from collections.abc import Callable, Sequence
from itertools import groupby
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from warmfleet.kernels.interface import Projection
from warmfleet.kernels.quantized import Quantized, Weight

Arrange = Callable[[Tensor], Tensor]  # From a checkpoint's order or form to the operation's


def join_rows(
    weights: Sequence[Weight], biases: Sequence[Tensor], arrange: Arrange
) -> list[Projection]:
    """Put the weights end to end and arrange their rows. Return each run of rows of one kind.

    Checkpoints often leave one small projection in 16 bits beside quantised ones.
    """
    bias = arrange(torch.cat(list(biases))) if biases else None
    blocks = [_stack(list(alike)) for _, alike in groupby(weights, kind_of)]
    if len(blocks) == 1:
        return [Projection(map_rows(blocks[0], arrange), bias)]
    sizes = torch.tensor([block.shape[0] for block in blocks])
    rows, starts = arrange(torch.arange(int(sizes.sum()))), sizes.cumsum(0) - sizes
    owners = torch.bucketize(rows, starts, right=True) - 1
    owners, lengths = owners.unique_consecutive(return_counts=True)
    runs = rows.split(lengths.tolist())
    run_biases = [None] * len(runs) if bias is None else bias.split(lengths.tolist())
    return [
        Projection(map_rows(blocks[owner], itemgetter(run - starts[owner])), run_bias)
        for owner, run, run_bias in zip(owners.tolist(), runs, run_biases, strict=True)
    ]


def kind_of(weight: Weight) -> object:
    return weight.kind if isinstance(weight, Quantized) else None


def map_rows(weight: Weight, change: Arrange) -> Weight:
    return weight.map_rows(change) if isinstance(weight, Quantized) else change(weight)


def _stack(alike: list[Any]) -> Weight:
    if len(alike) == 1:
        return alike[0]
    return Quantized.join(alike) if isinstance(alike[0], Quantized) else torch.cat(alike)
