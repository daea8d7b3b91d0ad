"""Replays steps as CUDA graphs, which cost the host one launch for the whole model.

A graph fixes every address and launch grid. So a batch is padded to the least bucket that holds it,
and its tokens and plan are copied into buffers that stay put. Those copies queue behind the step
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
from warmfleet.kernels.gpu.buckets import Bucket
from warmfleet.kernels.gpu.plan import GpuPlan, PaddedPlans
from warmfleet.kernels.interface import Batch
from warmfleet.worker.model.transformer import Transformer

MAX_SIZE = 512  # Requests in a step that only decodes
MAX_TOKENS = 1024  # A larger step outlasts its launches anyway.
MIXED_SIZES = [*range(16, 128, 16), *range(128, 256, 32), *range(256, MAX_TOKENS, 64)]
# A program with nothing to do still takes a place on the GPU for a moment. So each size of a mixed
# step has a graph for a quiet worker and one for a busy one: (prompts, requests).
CROWDS = (4, 16), (64, MAX_TOKENS)

Forward = Callable[[], Tensor]


def bucket_sizes(max_running: int) -> list[int]:
    sizes = [1, 2, 4, 8, *range(16, 128, 16), *range(128, MAX_SIZE, 32)]
    return _up_to(sizes, min(max_running, MAX_SIZE))


def list_buckets(max_running: int, max_batch_tokens: int) -> list[Bucket]:
    """In order, so that the first one to hold a step is the best."""
    mixed = {
        Bucket(size, min(num_prompts, size, max_running), min(num_requests, size, max_running))
        for size in _up_to(MIXED_SIZES, min(max_batch_tokens, MAX_TOKENS))
        for num_prompts, num_requests in CROWDS
        if size
    }
    return sorted([*map(Bucket.of, bucket_sizes(max_running)), *mixed])


def _up_to(sizes: list[int], largest: int) -> list[int]:
    return [*(size for size in sizes if size < largest), largest]


class StepGraphs:
    def __init__(
        self,
        model: Transformer,
        kv: Tensor,
        block_size: int,
        max_running: int,
        max_model_len: int,
        max_batch_tokens: int = 0,  # 0 captures only steps that decode.
    ) -> None:
        """Capture every bucket. The pool is left as it is."""
        kernels = model.kernels
        assert isinstance(kernels, TritonKernels)
        self.buckets = list_buckets(max_running, max_batch_tokens)
        self._max_model_len = max_model_len
        largest, layout = (
            Bucket(*map(max, zip(*self.buckets, strict=True))),
            model.layout(block_size),
        )
        self._plans = PaddedPlans(
            model.heads, block_size, largest, max_model_len, kernels.tuning, kv.device, layout
        )
        self._tokens = tokens = torch.zeros(largest.num_tokens, dtype=torch.int64, device=kv.device)
        # All graphs end in one buffer. Otherwise each would keep an output of its own.
        hidden = tokens.new_empty(len(tokens), model.config.hidden_size, dtype=model.dtype)

        def forward(size: int, plan: GpuPlan) -> Tensor:
            return hidden[:size].copy_(model.forward(tokens[:size], kv, plan))

        # The largest comes first, so that the others fit in the memory that it leaves.
        self._forwards: dict[tuple[Bucket, bool], Forward] = {
            (bucket, is_wide): partial(forward, bucket.num_tokens, plan)
            for bucket in reversed(self.buckets)
            for is_wide, plan in reversed(self._plans.variants(bucket).items())
        }
        if kv.is_cuda:
            gc.collect()  # Freeing an old graph or pinned pool during a capture would break it.
            stream, pool = torch.cuda.Stream(), torch.cuda.graph_pool_handle()
            for key, each in self._forwards.items():
                self._forwards[key] = _Graph(each, stream, pool)

    def takes(self, batch: Batch) -> bool:
        return self._bucket_for(batch) is not None

    def forward(self, tokens: Tensor, batch: Batch) -> Tensor:
        """Return the final hidden states, [tokens, hidden], of a batch that it `takes`."""
        bucket, num_tokens = self._bucket_for(batch), len(tokens)
        assert bucket is not None
        self._tokens[:num_tokens].copy_(tokens, non_blocking=True)
        is_wide = self._plans.load(batch, bucket)
        return self._forwards[bucket, is_wide]()[:num_tokens].clone()

    def _bucket_for(self, batch: Batch) -> Bucket | None:
        if not len(batch.spans) or batch.spans.max() > self._max_model_len:
            return None
        least = Bucket.around(batch)
        larger = self.buckets[bisect_left(self.buckets, least) :]
        return next((bucket for bucket in larger if bucket.holds(least)), None)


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
