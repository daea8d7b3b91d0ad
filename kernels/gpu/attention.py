"""Paged attention: one kernel runs the items of `work`, and another merges partial results.

Every size is a compile-time constant of the model and every step's numbers come from tables, so
nothing is compiled again while serving.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from warmfleet.kernels.gpu.codes import as_bytes, from_fp8
from warmfleet.kernels.gpu.plan import GpuPlan
from warmfleet.kernels.gpu.tuning import tile_for
from warmfleet.kernels.gpu.work import COLUMNS
from warmfleet.kernels.layout import planes_per_block
from warmfleet.kernels.quantized import FP8


def attend(
    queries: Tensor,  # [tokens, heads, head_dim]
    kv: Tensor,  # [blocks, layers, 2, kv_heads, block_size, head_dim]
    layer: int,
    plan: GpuPlan,
    scale: float | None = None,  # None is head_dim ** -0.5
    sinks: Tensor | None = None,  # [heads], float32
    kv_scales: tuple[float, float] = (1.0, 1.0),
) -> Tensor:  # [tokens, heads * head_dim]; the rows of padding are not written
    num_heads, num_kv_heads, head_dim = plan.heads
    assert queries.is_contiguous() and kv.is_contiguous()
    assert queries.shape[1:] == (num_heads, head_dim) and num_heads % num_kv_heads == 0
    tables, group = plan.tables, num_heads // num_kv_heads
    dims = max(16, 1 << (head_dim - 1).bit_length())
    output = queries.new_empty(len(queries), num_heads * head_dim)
    partials = queries.new_empty(max(plan.num_partials, 1), num_heads, dims, dtype=torch.float32)
    log_sums = partials.new_empty(partials.shape[:2])

    for items, tile, item_tokens in (
        (tables.wide, plan.tuning.wide, plan.tuning.wide.tokens(plan.heads)),
        (tables.narrow, plan.tuning.narrow, 1),
    ):
        if not items.numel():
            continue
        tile = tile_for(tile, dims, queries.itemsize, plan.tuning)
        grid = (items.numel() // COLUMNS.wide * num_kv_heads, -(-item_tokens * group // tile.rows))
        _attend[grid](
            *(queries, as_bytes(kv), output, partials, log_sums, items, tables.rows),
            *(tables.block_ids, layer, sinks, *(kv_scales if kv.dtype == FP8 else (None, None))),
            WINDOW=plan.window_size,
            ROW_BLOCKS=plan.row_blocks or 1,
            PLANES=planes_per_block(kv, plan.heads) if plan.row_blocks else 0,
            SCALE=math.log2(math.e) * (head_dim**-0.5 if scale is None else scale),
            GROUP=group,
            KV_HEADS=num_kv_heads,
            HEAD_DIM=head_dim,
            BLOCK_SIZE=kv.shape[4],
            BLOCK_STRIDE=kv.stride(0),
            ROWS=tile.rows,
            KEYS=tile.keys,
            DIMS=dims,
            num_warps=tile.num_warps,
            num_stages=tile.num_stages,
            enable_fp_fusion=True,
        )
    if tables.merges.numel():
        _merge[tables.merges.numel() // COLUMNS.merges, num_heads](
            *(partials, log_sums, output, tables.merges),
            HEADS=num_heads,
            HEAD_DIM=head_dim,
            DIMS=dims,
            PARTS=16,
            num_warps=2,
            enable_fp_fusion=True,
        )
    return output


@triton.jit(do_not_specialize=["layer"])
def _attend(
    queries: tl.tensor,
    kv: tl.tensor,
    output: tl.tensor,
    partials: tl.tensor,
    log_sums: tl.tensor,
    items: tl.tensor,
    rows: tl.tensor,
    block_ids: tl.tensor,
    layer: tl.int32,
    sinks: tl.tensor,  # Or None
    key_scale: tl.tensor,  # These two are None unless the pool is FP8.
    value_scale: tl.tensor,
    WINDOW: tl.constexpr,  # 0 in a full layer, whose rows are single blocks
    ROW_BLOCKS: tl.constexpr,
    PLANES: tl.constexpr,
    SCALE: tl.constexpr,
    GROUP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    DIMS: tl.constexpr,
) -> None:
    """One program attends one item for one KV head. Its rows are (token, query head) pairs.

    The grid's second axis is for a tile that is smaller than the item.
    """
    item = items + tl.program_id(0) // KV_HEADS * 6
    kv_head = tl.program_id(0) % KV_HEADS
    rows += tl.load(item) * 3
    num_pairs = tl.load(item + 1) * GROUP
    block_ids += tl.load(item + 2) * ROW_BLOCKS
    start = tl.load(item + 3)
    stop = tl.load(item + 4)
    part = tl.load(item + 5)
    if tl.program_id(1) * ROWS >= num_pairs:
        return

    # Spare rows repeat the last one, so that only the stores need their mask.
    pair = tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    row = rows + tl.minimum(pair, num_pairs - 1) // GROUP * 3
    head = kv_head * GROUP + pair % GROUP
    dim = tl.arange(0, DIMS)[None, :]
    in_head = (dim < HEAD_DIM) | (DIMS == HEAD_DIM)
    place = (tl.load(row).to(tl.int64) * (KV_HEADS * GROUP) + head)[:, None] * HEAD_DIM + dim
    query = tl.load(queries + place, mask=in_head, other=0.0)
    positions = tl.load(row + 1)
    if key_scale is None:
        scale = tl.full([], SCALE, tl.float32)
    else:
        scale = SCALE * key_scale
        if query.dtype == tl.bfloat16:  # FP8 becomes float16 far sooner than it does bfloat16.
            query = tl.clamp(query.to(tl.float32), -65504.0, 65504.0).to(tl.float16)

    weighted = tl.zeros([ROWS, DIMS], tl.float32)
    total = tl.zeros([ROWS], tl.float32)
    peak = tl.full([ROWS], -1e30, tl.float32)  # Finite, since a part may lie before a row's window.
    if sinks is not None:
        peak = tl.where(part <= 0, tl.load(sinks + head) * 1.4426950408889634, peak)
        total = tl.where(part <= 0, 1.0, total)
    if WINDOW > 0:
        plane = layer * KV_HEADS + kv_head
        block_ids += plane // PLANES
        keys = kv + (plane % PLANES).to(tl.int64) * (2 * BLOCK_SIZE * HEAD_DIM)
        values = keys + BLOCK_SIZE * HEAD_DIM
        oldest = tl.maximum(tl.min(positions, 0) - WINDOW + 1, 0)
        start = tl.maximum(start, oldest // BLOCK_SIZE * BLOCK_SIZE)
    else:
        keys = kv + (layer * 2 * KV_HEADS + kv_head).to(tl.int64) * (BLOCK_SIZE * HEAD_DIM)
        values = keys + KV_HEADS * BLOCK_SIZE * HEAD_DIM
    # Keys that all of a wide tile's tokens can see need no causal mask, so they get a loop of their
    # own. A narrow tile would gain nothing by that, and would fill its pipeline of loads twice.
    # The largest heads leave no registers for a second loop.
    if ROWS > 16 and WINDOW == 0 and DIMS < 512:
        clear = start + (tl.minimum(stop, tl.load(rows + 1) + 1) - start) // KEYS * KEYS
        weighted, total, peak = _absorb(
            weighted, total, peak, query, positions, keys, values, block_ids, start, clear,
            scale, 0, 1, HEAD_DIM, BLOCK_SIZE, BLOCK_STRIDE, KEYS, DIMS, MASKED=False,
        )  # fmt: skip
        start = clear
    weighted, total, peak = _absorb(
        weighted, total, peak, query, positions, keys, values, block_ids, start, stop,
        scale, WINDOW, ROW_BLOCKS, HEAD_DIM, BLOCK_SIZE, BLOCK_STRIDE, min(KEYS, 64), DIMS,
        MASKED=True,
    )  # fmt: skip

    total = tl.where(total == 0, 1.0, total)
    result = weighted * (1.0 / total)[:, None]
    if value_scale is not None:
        result *= value_scale
    real = pair < num_pairs
    if part < 0:
        tl.store(output + place, result.to(output.dtype.element_ty), mask=real[:, None] & in_head)
    else:
        slot = (tl.load(row + 2) + part).to(tl.int64) * (KV_HEADS * GROUP) + head
        tl.store(partials + slot[:, None] * DIMS + dim, result, mask=real[:, None])
        tl.store(log_sums + slot, peak + tl.log2(total), mask=real)


@triton.jit
def _absorb(
    weighted: tl.tensor,  # [ROWS, DIMS]: the sum so far of values times 2 ** (score - peak)
    total: tl.tensor,  # [ROWS]: the sum of those weights
    peak: tl.tensor,  # [ROWS]: the highest score
    query: tl.tensor,
    positions: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    block_ids: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    scale: tl.tensor,
    WINDOW: tl.constexpr,
    ROW_BLOCKS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    KEYS: tl.constexpr,
    DIMS: tl.constexpr,
    MASKED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Add keys [start, stop) to an online softmax, as in FlashAttention."""
    lane = tl.arange(0, KEYS)
    dim = tl.arange(0, DIMS)[None, :]
    in_head = (dim < HEAD_DIM) | (DIMS == HEAD_DIM)
    blocks = _find_blocks(block_ids, start, ROW_BLOCKS, BLOCK_SIZE, KEYS)
    for first in range(start, stop, KEYS):
        # Items start on a block, so a turn of whole blocks has the same offsets every time.
        within = (lane if KEYS % BLOCK_SIZE == 0 else first + lane) % BLOCK_SIZE
        place = blocks.to(tl.int64)[:, None] * BLOCK_STRIDE + (within[:, None] * HEAD_DIM + dim)
        # Reading the ids a turn ahead leaves all of the pipeline's stages to the keys and values.
        blocks = _find_blocks(block_ids, first + KEYS, ROW_BLOCKS, BLOCK_SIZE, KEYS)
        # Unwritten slots may hold NaN, which a weight of zero would not hide.
        written = (first + lane < stop)[:, None] & in_head if MASKED else in_head
        key = tl.load(keys + place, mask=written, other=0.0)
        value = tl.load(values + place, mask=written, other=0.0)
        if key.dtype == tl.uint8:
            key, value = from_fp8(key).to(query.dtype), from_fp8(value).to(query.dtype)

        scores = tl.dot(query, tl.trans(key), input_precision="ieee")
        if MASKED:
            seen = (first + lane)[None, :] <= tl.minimum(positions, stop - 1)[:, None]
            if WINDOW > 0:
                seen &= (first + lane)[None, :] > positions[:, None] - WINDOW
            scores = tl.where(seen, scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1) * scale)
        weights = tl.exp2(scores * scale - new_peak[:, None])
        fade = tl.exp2(peak - new_peak)
        total = total * fade + tl.sum(weights, 1)
        weighted = weighted * fade[:, None]
        weighted = tl.dot(weights.to(value.dtype), value, weighted, input_precision="ieee")
        peak = new_peak
    return weighted, total, peak


@triton.jit
def _find_blocks(
    block_ids: tl.tensor,
    first: tl.tensor,
    ROW_BLOCKS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    KEYS: tl.constexpr,
) -> tl.tensor:
    """Return the block of each of the KEYS keys from `first`; past a request, anything."""
    lane = tl.arange(0, KEYS)
    if KEYS % BLOCK_SIZE == 0:
        places = block_ids + first // BLOCK_SIZE * ROW_BLOCKS + lane // BLOCK_SIZE * ROW_BLOCKS
    else:
        places = block_ids + (first + lane) // BLOCK_SIZE * ROW_BLOCKS
    return tl.load(places)


@triton.jit
def _merge(
    partials: tl.tensor,
    log_sums: tl.tensor,
    output: tl.tensor,
    merges: tl.tensor,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    DIMS: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    """One program averages the partial results of one head of one token, by their weights."""
    line = merges + tl.program_id(0) * 3
    head = tl.program_id(1)
    token = tl.load(line).to(tl.int64)
    first_partial = tl.load(line + 1).to(tl.int64)
    num_parts = tl.load(line + 2)
    if num_parts < 0:
        return

    dim = tl.arange(0, DIMS)
    weighted = tl.zeros([DIMS], tl.float32)
    total = tl.zeros([1], tl.float32)
    peak = tl.full([1], float("-inf"), tl.float32)
    for first in range(0, num_parts, PARTS):
        part = first + tl.arange(0, PARTS)
        slot = (first_partial + part) * HEADS + head
        real = part < num_parts
        log_sum = tl.load(log_sums + slot, mask=real, other=float("-inf"))
        partial = tl.load(partials + slot[:, None] * DIMS + dim, mask=real[:, None], other=0.0)
        new_peak = tl.maximum(peak, tl.max(log_sum, 0))
        weights = tl.exp2(log_sum - new_peak)
        fade = tl.exp2(peak - new_peak)
        total = total * fade + tl.sum(weights, 0)
        weighted = weighted * fade + tl.sum(partial * weights[:, None], 0)
        peak = new_peak
    result = (weighted / total).to(output.dtype.element_ty)
    tl.store(output + (token * HEADS + head) * HEAD_DIM + dim, result, mask=dim < HEAD_DIM)
