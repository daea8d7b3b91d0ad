"""Replays decode steps as CUDA graphs, which cost the host one launch for the whole model.

A graph fixes every address and launch grid. So a batch is padded to the next of a few sizes, and
its tokens and plan are copied into buffers that stay put. Those copies queue behind the step
before, which makes it safe to prepare a step while another runs. On a CPU, the same buffers feed
the model directly.
"""

import gc
from bisect import bisect_left
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from warmfleet.kernels.gpu.backend import TritonKernels
from warmfleet.kernels.gpu.plan import PaddedPlans
from warmfleet.kernels.interface import Batch
from warmfleet.worker.model.transformer import Transformer

MAX_SIZE = 512  # A larger step outlasts its launches anyway.

Forward = Callable[[], Tensor]


def bucket_sizes(max_running: int) -> list[int]:
    largest = min(max_running, MAX_SIZE)
    sizes = [1, 2, 4, 8, *range(16, 128, 16), *range(128, MAX_SIZE, 32)]
    return [*(size for size in sizes if size < largest), largest]


class DecodeGraphs:
    def __init__(
        self, model: Transformer, kv: Tensor, block_size: int, max_running: int, max_model_len: int
    ) -> None:
        """Capture every size, with and without shared prefixes. The pool is left as it is."""
        assert isinstance(model.kernels, TritonKernels)
        self._sizes = bucket_sizes(max_running)
        self._max_model_len = max_model_len
        self._tokens = torch.zeros(self._sizes[-1], dtype=torch.int64, device=kv.device)
        self._plans = PaddedPlans(
            model.heads,
            block_size,
            self._sizes[-1],
            max_model_len,
            model.kernels.tuning,
            kv.device,
            model.layout(block_size),
        )
        # The largest comes first, so that the others fit in the memory that it leaves.
        self._forwards: dict[tuple[int, bool], Forward] = {
            (size, shared): partial(model.forward, self._tokens[:size], kv, plan)
            for size in reversed(self._sizes)
            for shared, plan in reversed(self._plans.variants(size).items())
        }
        if kv.is_cuda:
            gc.collect()  # Freeing an old graph or pinned pool during a capture would break it.
            stream, pool = torch.cuda.Stream(), torch.cuda.graph_pool_handle()
            for key, forward in self._forwards.items():
                self._forwards[key] = _Graph(forward, stream, pool)

    def takes(self, batch: Batch) -> bool:
        starts, stops = batch.spans.T
        return (
            0 < len(stops) <= self._sizes[-1]
            and bool((stops - starts == 1).all())
            and not (batch.recurrent and len(batch.recurrent.saves))
            and int(stops.max()) <= self._max_model_len
        )

    def forward(self, tokens: Tensor, batch: Batch) -> Tensor:
        """Return the final hidden states, [requests, hidden], of a batch that it `takes`."""
        num_requests = len(batch.spans)
        size = self._sizes[bisect_left(self._sizes, num_requests)]
        self._tokens[:num_requests].copy_(tokens, non_blocking=True)
        shared = self._plans.load(batch, size)
        # The graphs share their memory, so the next replay may overwrite this one's output.
        return self._forwards[size, shared]()[:num_requests].clone()


class _Graph:
    def __init__(
        self, forward: Forward, stream: torch.cuda.Stream, pool: "torch.cuda._POOL_HANDLE"
    ) -> None:
        self._forward = forward  # Keeps alive the tensors whose addresses the graph holds.
        self._graph = torch.cuda.CUDAGraph()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            forward()  # Compiling a kernel and setting up cuBLAS cannot be captured.
        with torch.cuda.graph(self._graph, pool, stream, capture_error_mode="thread_local"):
            self._output = forward()

    def __call__(self) -> Tensor:
        self._graph.replay()
        return self._output
