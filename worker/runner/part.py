"""One rank's weights and pools, and what a step does to them. With one rank, they are the whole."""

from functools import partial
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from warmfleet.kernels.interface import Batch
from warmfleet.worker.model.transformer import Transformer
from warmfleet.worker.runner.blocks import BlockStore
from warmfleet.worker.runner.footprint import blocks_read, blocks_written
from warmfleet.worker.runner.transfer import upload

if TYPE_CHECKING:
    from warmfleet.worker.runner.graphs import StepGraphs

Rows = NDArray[np.int64] | None  # The tokens whose output is wanted. None is all of them.


class RankPart:
    def __init__(
        self,
        model: Transformer,
        kv: Tensor,
        block_size: int,
        num_host_blocks: int,
        graphs: "StepGraphs | None",
        num_ranks: int = 1,
    ) -> None:
        self.block_bytes = kv[0].nbytes
        self.graphs = graphs
        self._model = model
        self._kv = kv
        self._block_size = block_size
        self.blocks = blocks = BlockStore(kv, num_host_blocks, num_ranks)
        self.copy, self.read, self.write = blocks.copy, blocks.read, blocks.write
        self.parcels, self.pack, self.unpack = blocks.parcels, blocks.pack, blocks.unpack

    @property
    def num_host_blocks(self) -> int:
        return len(self.blocks.host)

    def forward(self, tokens: Tensor, batch: Batch, rows: Rows) -> Tensor:
        """Queue a forward pass, and return its final hidden states. `batch` must never change."""
        reads = partial(blocks_read, batch, self._block_size)
        writes = partial(blocks_written, batch, self._block_size)
        with self.blocks.computing(reads, writes):
            return self._forward(tokens, batch, rows)

    def check(self) -> None:
        """Raise if the passes that have ended cannot be trusted. One rank's always can."""

    def _forward(self, tokens: Tensor, batch: Batch, rows: Rows) -> Tensor:
        picked = None if rows is None else upload(rows, tokens.device)
        if self.graphs is not None and self.graphs.takes(batch):
            hidden = self.graphs.forward(tokens, batch)
            return hidden if picked is None else hidden[picked]
        plan = self._model.kernels.plan(batch, self._model.heads, self._block_size)
        return self._model.forward(tokens, self._kv, plan, picked)
