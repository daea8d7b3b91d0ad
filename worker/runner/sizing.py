"""What each rank does while the pools are sized: it measures its memory, and then takes it."""

from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from warmfleet.worker.config import EngineConfig
from warmfleet.worker.model.transformer import Transformer
from warmfleet.worker.runner.memory import note_size_without_pools
from warmfleet.worker.runner.selfcheck import check_attention, graphs_agree

if TYPE_CHECKING:
    from warmfleet.worker.runner.graphs import StepGraphs


class StepGauge:
    """Made before the trial steps, and read after them."""

    def __init__(self, config: EngineConfig) -> None:
        self._config = config
        if config.device == "cuda":
            torch.cuda.empty_cache()
            self._idle = torch.cuda.memory_reserved()

    def read(self) -> int | None:
        """On a GPU, return the bytes that the largest step leaves for this rank's pool."""
        note_size_without_pools()
        config = self._config
        if config.device == "cpu":
            return None
        # The allocator keeps the peak, so `free` is net of it. Graphs need no more than that again.
        peak = torch.cuda.memory_reserved() - self._idle
        free, total = torch.cuda.mem_get_info()
        usable = free - int(total * (1 - config.gpu_memory_utilization))
        return usable // (config.tensor_parallel_size if config.one_device else 1) - peak


class PoolSizes(NamedTuple):
    block_size: int
    num_blocks: int
    num_host_blocks: int = 0
    graph_limits: tuple[int, int, int] | None = None  # The most requests, context and tokens
    is_zeroed: bool = False
    checked_context: int = 0  # The length of the self-check's attention. 0 checks nothing.

    def allocate(self, model: Transformer) -> tuple[Tensor, "StepGraphs | None"]:
        """Return the device's pool and its graphs. All ranks must capture theirs together."""
        if self.checked_context:
            check_attention(model, self.block_size, self.checked_context)
        kv = model.new_kv(self.num_blocks, self.block_size)
        if self.is_zeroed:
            kv.zero_()
        if self.graph_limits is None:
            return kv, None
        from warmfleet.worker.runner.graphs import StepGraphs

        try:
            graphs = StepGraphs(model, kv, self.block_size, *self.graph_limits)
        except torch.OutOfMemoryError as error:
            raise ValueError(
                "the CUDA graphs do not fit in GPU memory: "
                "lower --gpu-memory-utilization or --cache-tokens, or add --enforce-eager"
            ) from error
        except RuntimeError as error:  # A capture that fails may leave CUDA unusable.
            raise ValueError(
                f"CUDA graphs cannot be captured: add --enforce-eager ({error})"
            ) from error
        if self.checked_context and not graphs_agree(model, kv, graphs, self.checked_context):
            return kv, None
        return kv, graphs
