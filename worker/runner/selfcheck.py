"""What a worker proves to itself before it serves. Wrong numbers would otherwise pass for answers.

The bounds are far above rounding. They are there to catch a compiler, a driver or a processor that
gets a kernel wrong, and such errors are gross.
"""

import logging
import math
from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from warmfleet.kernels.interface import Attention, Batch, Definition, Operations, Projection, Value
from warmfleet.kernels.quantized import FP8
from warmfleet.kernels.reference import ReferenceKernels
from warmfleet.worker.model.config import ModelConfig
from warmfleet.worker.model.transformer import Transformer
from warmfleet.worker.protocol import Sampling
from warmfleet.worker.runner.batch import make_batch
from warmfleet.worker.runner.warmup import KV_BLOCK, RECURRENT_BLOCK, ROW_BLOCK
from warmfleet.worker.step import Draw, Runner, Span, Step

if TYPE_CHECKING:
    from warmfleet.worker.runner.graphs import StepGraphs

log = logging.getLogger(__name__)

MAX_ERROR = 0.05  # Of a token's output, as a share of its length
MAX_FP8_ERROR = 0.15  # A key that differs in its last bit may round to another FP8 number.
_WIDTH = 64  # Of the inputs from which queries, keys and values are projected
_CHUNK = 21  # Tokens that are computed after a long context, and before a lone one


def check_logits(runner: Runner, config: ModelConfig, max_tokens: int) -> None:
    """Run a few tokens through the whole model, in the warm-up's blocks."""
    tokens, shape = _some_tokens(config, min(max_tokens, 4)), runner.state_shape
    state = [RECURRENT_BLOCK] * shape.recurrent_blocks + [ROW_BLOCK] * shape.row_blocks
    draws = [Draw(0, 0, len(tokens), Sampling(max_tokens=1))]
    runner.launch(Step([], [Span(0, tokens, 0, len(tokens), [KV_BLOCK], draws, False, state)], []))
    if runner.collect().drawn[0].error:
        raise ValueError(
            "the model computes NaN or infinity from a plain prompt. Its weights may be damaged, "
            "or too large for this --dtype: float16 overflows where bfloat16 does not"
        )


@torch.inference_mode()
def check_attention(model: Transformer, block_size: int, context: int) -> None:
    """Attend to a long context, with the model's own heads and pool, as the reference does."""
    num_blocks, kernels = -(-context // block_size), model.kernels
    kv, generator = model.new_kv(num_blocks, block_size), torch.Generator().manual_seed(0)
    num_heads, num_kv_heads, head_dim = heads = model.heads
    inputs = torch.randn(context, _WIDTH, generator=generator).to(model.device, model.dtype)
    weight = torch.randn((num_heads + 2 * num_kv_heads) * head_dim, _WIDTH, generator=generator)
    weight = (weight / _WIDTH**0.5).to(model.device, model.dtype)
    angles = torch.rand(context, head_dim // 2, generator=generator).to(model.device)
    rotary = torch.stack([angles.cos(), angles.sin()], 1)
    attention = Attention(kv.shape[1] - 1, heads, head_dim**-0.5, rotary)
    block_ids = np.random.default_rng(0).permutation(num_blocks).astype(np.int32)[None]

    def batch(start: int, stop: int) -> Batch:
        return Batch(np.array([(start, stop)], np.int32), block_ids)

    table, qkv = (kernels.matrix(Projection(it, None), "plain") for it in (inputs, weight))

    def forward(ops: Operations) -> Value:
        return ops.pick(ops.attention(ops.project(ops.copy(ops.embed(table)), qkv), attention))

    layer = kernels.build(Definition(forward, qkv, 1.0, model.dtype, model.device, kv.dtype == FP8))
    first, found = max(context - _CHUNK - 2, 0), []
    for start, stop in pairwise(sorted({0, first + 1, context - 1, context})):
        plan = kernels.plan(batch(start, stop), heads, block_size)
        tokens = torch.arange(start, stop, device=model.device)
        found.append(layer.forward(tokens, kv, plan, None)[max(first - start, 0) :].clone())

    reference = ReferenceKernels()
    own = torch.empty(num_blocks, 1, *kv.shape[2:], dtype=kv.dtype, device=model.device)
    whole, last = (reference.plan(batch(at, context), heads, block_size) for at in (0, first))
    projected = (inputs.float() @ weight.float().T).to(model.dtype)
    queries = reference.rotate_and_store(projected, attention._replace(layer=0), own, whole)
    error = _error(torch.cat(found), reference.attend(queries[first:], own, 0, last))
    if not error <= (MAX_FP8_ERROR if kv.dtype == FP8 else MAX_ERROR):  # NaN fails too.
        remedy = "Run `make gpu-check` to learn more, or serve with --device cpu"
        raise ValueError(
            f"attention over {context} tokens differs from the reference by {error:.0%} on this "
            f"machine, so answers would be wrong. {remedy if kv.is_cuda else 'Please report this'}"
        )


@torch.inference_mode()
def graphs_agree(model: Transformer, kv: Tensor, graphs: "StepGraphs", context: int) -> bool:
    """Replay a prompt and one more token, and warn unless eager launches give the same.

    The prompt fills its bucket, so that both multiply matrices of the same shapes and round alike.
    """
    block_size = kv.shape[4]
    length = next((it.num_tokens for it in graphs.buckets if it.num_prompts), 1)
    stops = sorted({min(length, context), min(length + 1, context)})
    layout, num_rows = model.layout(block_size), -(-stops[-1] // block_size)
    num_blocks = num_rows * (1 + layout.row_blocks) + layout.recurrent_blocks
    if num_blocks > len(kv):  # A pool that cannot hold this prompt gets a shorter one.
        return context <= 1 or graphs_agree(model, kv, graphs, stops[-1] // 2)
    tokens = torch.tensor(_some_tokens(model.config, stops[-1])).to(model.device)

    def launch(tokens: Tensor, batch: Batch) -> Tensor:
        return model.forward(tokens, kv, model.kernels.plan(batch, model.heads, block_size))

    results = []
    for forward in graphs.forward, launch:
        kv[:num_blocks].view(torch.uint8).zero_()
        hidden = []
        for start, stop in pairwise([0, *stops]):
            size = layout.recurrent_blocks + -(-stop // block_size) * layout.row_blocks
            state = range(num_rows, num_rows + size)
            span = Span(0, (), start, stop, range(num_rows), state_ids=state)
            hidden.append(forward(tokens[start:stop], make_batch([span], layout, block_size)))
        results.append(torch.cat(hidden))
    error = _error(*results)
    # All ranks must decide alike, so their errors are added up.
    if model.rank.all_reduce:
        model.rank.all_reduce(total := torch.full((1,), error, device=model.device))
        error = total.item() / model.rank.count
    if not (agree := error <= MAX_ERROR):
        log.warning(
            "A CUDA graph differs from eager launches by %.0f%%, so this worker uses no graphs and "
            "is slower. Run `make gpu-check` to learn more. --enforce-eager skips their capture.",
            100 * error,
        )
    return agree


def _some_tokens(config: ModelConfig, count: int) -> list[int]:
    """Common ones. Those at either end of a vocabulary are often special, or never trained."""
    return [(config.vocab_size // 100 + 7 * index) % config.vocab_size for index in range(count)]


def _error(found: Tensor, expected: Tensor) -> float:
    """The worst row's relative error."""
    lengths = expected.float().norm(dim=1).clamp(min=math.ulp(1.0))
    return ((found.float() - expected.float()).norm(dim=1) / lengths).max().item()
