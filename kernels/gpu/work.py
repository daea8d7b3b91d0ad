"""Divides a step's attention into items, on the host.

An item is some tokens and a range of keys that all of them read. Prefill, decode, a split context
and a shared prefix differ only in their items. A token that is in one item gets its output from
it; a token that is in several gets a partial result from each, and those are merged. For a long
context that is known as split-KV or flash decoding, and for a shared prefix as cascade attention.
"""

import math
from typing import Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from warmfleet.kernels.gpu.buckets import Bucket
from warmfleet.kernels.gpu.sharing import Sharing, find_sharing, max_shared_tiles
from warmfleet.kernels.gpu.tuning import Tile, Tuning
from warmfleet.kernels.interface import Batch, Heads
from warmfleet.kernels.layout import PoolLayout, window_origins

Ints = NDArray[np.integer]
T = TypeVar("T")


class Tables(NamedTuple, Generic[T]):
    """What the kernels read. A line of -1 in any table is padding."""

    tokens: T  # (position, block id)
    rows: T  # (token, position, first partial): every token, and then those that share
    narrow: T  # Items: (first row, rows, table offset, first key, end of keys, part or -1)
    wide: T  # Items, likewise
    merges: T  # (token, first partial, partials)
    block_ids: T  # (block id): each request's, end to end


COLUMNS = Tables(tokens=2, rows=3, narrow=6, wide=6, merges=3, block_ids=1)


class _Reads(NamedTuple):
    """Neighbouring rows that read the same blocks: a request's own tokens, or a shared stretch."""

    first_row: Ints
    num_rows: Ints
    table_offset: Ints
    start: Ints
    reach: Ints  # The end of the keys that the first row sees.
    causal: Ints  # 1 if each further row sees one more key.

    def select(self, mask: NDArray[np.bool_]) -> "_Reads":
        return _Reads(*(column[mask] for column in self))


def divide(batch: Batch, heads: Heads, block_size: int, tuning: Tuning) -> tuple[Tables[Ints], int]:
    """Return a step's tables, and how many partial results it makes."""
    starts, stops = batch.spans.T.astype(np.int64)
    lengths, num_blocks = stops - starts, -(-stops // block_size)
    sharing = find_sharing(batch, heads, block_size, tuning)
    reads = _list_reads(starts, lengths, _offsets(num_blocks), sharing, block_size)

    is_wide = reads.num_rows > 1
    kinds = [(~is_wide, tuning.narrow), (is_wide, tuning.wide)]
    num_parts = np.ones_like(reads.start)
    for mask, tile in kinds:
        if mask.any():
            num_parts[mask] = _count_parts(reads.select(mask), tile, heads, block_size, tuning)
    first_part, request_parts = _number_parts(num_parts, sharing)
    narrow, wide = (
        _list_items(reads.select(mask), num_parts[mask], first_part[mask], tile, heads, block_size)
        for mask, tile in kinds
    )

    requests, steps = _enumerate(lengths)
    positions = starts[requests] + steps
    partials = np.where(request_parts > 1, request_parts, 0)[requests]
    tokens, first_partial = np.arange(len(requests)), _offsets(partials)
    rows = _table(tokens, positions, first_partial)
    block_ids = [ids[:n] for ids, n in zip(batch.block_ids, num_blocks.tolist(), strict=True)]
    return Tables(
        tokens=_table(positions, batch.block_ids[requests, positions // block_size]),
        rows=np.concatenate([rows, rows[reads.first_row[sharing.order]]]),
        narrow=narrow,
        wide=wide,
        merges=_table(tokens, first_partial, partials)[partials > 0],
        block_ids=np.concatenate(block_ids)[:, None],
    ), int(partials.sum())


def divide_window(batch: Batch, block_size: int, tuning: Tuning) -> tuple[Tables[Ints], int]:
    """`divide` for the window layers, where what stands for a block is a row of several.

    Positions count from each request's first row, but in `tokens`, from which they are rotated.
    """
    assert batch.window is not None
    origins, block_ids = window_origins(batch, block_size), batch.window.block_ids
    spans = batch.spans - origins[:, None]
    num_rows, index = -(-spans[:, 1] // block_size), np.arange(block_ids.shape[1])
    numbers = (_offsets(num_rows)[:, None] + index).astype(np.int32)
    alone = tuning._replace(min_sharers=len(spans) + 1)
    tables, num_partials = divide(Batch(spans, numbers), batch.window.heads, block_size, alone)
    tables.tokens[:, 0] += origins.repeat(np.diff(spans)[:, 0])
    rows = block_ids[index < num_rows[:, None]]
    return tables._replace(block_ids=rows.reshape(-1, 1)), num_partials


def bounds(
    bucket: Bucket, max_blocks: int, heads: Heads, tuning: Tuning
) -> tuple[Tables[int], int]:
    """Return the most lines and partials that `divide` makes of a batch in this bucket."""

    def max_splits(num_tiles: int, tile: Tile) -> int:
        """The most items that splitting adds to so many tiles."""
        programs = tuning.num_processors * tile.num_resident * tile.max_waves
        return min(num_tiles * (tuning.max_parts - 1), programs // heads.num_kv_heads)

    (num_tokens, num_prompts, num_requests), tile_tokens = bucket, tuning.wide.tokens(heads)
    shared = max_shared_tiles(num_requests, tuning)
    # Only the last of a prompt's tiles is less than full.
    tiles = shared + (num_prompts + num_tokens // tile_tokens if num_prompts else 0)
    narrow_splits, wide_splits = (
        max_splits(num_requests, tuning.narrow),
        max_splits(tiles, tuning.wide),
    )
    lines = Tables(
        tokens=num_tokens,
        rows=num_tokens + num_requests,
        narrow=num_requests + narrow_splits,
        wide=tiles + wide_splits,
        merges=num_tokens,
        block_ids=num_requests * max_blocks,
    )
    return lines, num_tokens + narrow_splits + (shared + wide_splits) * min(num_tokens, tile_tokens)


def window_bounds(
    bucket: Bucket, layout: PoolLayout, block_size: int, tuning: Tuning
) -> tuple[Tables[int], int]:
    """`bounds` for `divide_window`."""
    assert layout.window_heads is not None
    alone = tuning._replace(min_sharers=bucket.num_requests + 1)
    lines, num_partials = bounds(bucket, 0, layout.window_heads, alone)
    # A span has the rows of its window and of its own tokens, and a part of one at each end.
    num_rows = (bucket.num_requests * layout.window + bucket.num_tokens) // block_size
    num_rows += 2 * bucket.num_requests
    return lines._replace(block_ids=num_rows * layout.row_blocks), num_partials


def decode_bounds(
    num_requests: int, max_blocks: int, heads: Heads, tuning: Tuning
) -> tuple[Tables[int], int]:
    return bounds(Bucket.of(num_requests), max_blocks, heads, tuning)


def _list_reads(
    starts: Ints, lengths: Ints, table_offsets: Ints, sharing: Sharing, block_size: int
) -> _Reads:
    """List each request's own read, which starts where its sharing ends, then the shared ones."""
    covered, num_tokens, shared = np.zeros_like(starts), int(lengths.sum()), []
    for first, size, start, stop in sharing.stretches:
        covered[sharing.order[first : first + size]] = stop * block_size
        offset = table_offsets[sharing.order[first]]
        shared.append((num_tokens + first, size, offset, start * block_size, stop * block_size, 0))
    own = _table(
        _offsets(lengths), lengths, table_offsets, covered, starts + 1, np.ones_like(starts)
    )
    return _Reads(*(np.concatenate([own, shared]) if shared else own).T)


def _count_parts(reads: _Reads, tile: Tile, heads: Heads, block_size: int, tuning: Tuning) -> Ints:
    """Split the long reads, so that the programs fill the GPU and take about equally long."""
    num_keys = reads.reach - reads.start
    num_tiles = -(-reads.num_rows // tile.tokens(heads))
    mean_keys = num_keys + reads.causal * (reads.num_rows // 2)
    total_keys = int(num_tiles @ mean_keys) * heads.num_kv_heads
    wave = tuning.num_processors * tile.num_resident
    num_waves = min(max(total_keys // (wave * tuning.wave_keys), 1), tile.max_waves)
    part_keys = max(
        -(-total_keys // (wave * num_waves)), tile.min_part_keys, _grain(tile, block_size)
    )
    return np.minimum(np.maximum(num_keys // part_keys, 1), tuning.max_parts)


def _number_parts(num_parts: Ints, sharing: Sharing) -> tuple[Ints, Ints]:
    """Return each read's first part, -1 if it is its tokens' only one, and each request's parts."""
    num_requests = len(num_parts) - len(sharing.stretches)
    first_part = np.zeros_like(num_parts)
    for read, (first, size, _, _) in enumerate(sharing.stretches, num_requests):
        members = sharing.order[first : first + size]
        first_part[read] = first_part[members[0]]
        first_part[members] += num_parts[read]
    request_parts = (first_part + num_parts)[:num_requests]
    first_part[:num_requests][request_parts == 1] = -1
    return first_part, request_parts


def _list_items(
    reads: _Reads, num_parts: Ints, first_part: Ints, tile: Tile, heads: Heads, block_size: int
) -> Ints:
    """Cut reads into tiles and parts, longest first so that the GPU ends on short ones.

    Every part starts before `reach`, so no row is left without a key.
    """
    if not len(num_parts):
        return np.empty((0, COLUMNS.wide), np.int64)
    tile_tokens, grain = tile.tokens(heads), _grain(tile, block_size)
    read, index = _enumerate(-(-reads.num_rows // tile_tokens) * num_parts)
    first_row, num_rows, table_offset, start, reach, causal = (column[read] for column in reads)
    num_parts = num_parts[read]
    row, part = index // num_parts * tile_tokens, index % num_parts
    num_rows = np.minimum(num_rows - row, tile_tokens)

    num_grains = -((start - reach) // grain)
    first_key = start + num_grains * part // num_parts * grain
    end = np.where(
        part + 1 < num_parts,
        start + num_grains * (part + 1) // num_parts * grain,
        reach + causal * (row + num_rows - 1),
    )
    items = _table(first_row + row, num_rows, table_offset, first_key, end, first_part[read] + part)
    return items[np.argsort(first_key - end, kind="stable")]


def _grain(tile: Tile, block_size: int) -> int:
    return math.lcm(tile.keys, block_size)


def _table(*columns: Ints) -> Ints:
    return np.array(columns).T


def _offsets(counts: Ints) -> Ints:
    return counts.cumsum() - counts


def _enumerate(counts: Ints) -> tuple[Ints, Ints]:
    """For counts [2, 3], return [0, 0, 1, 1, 1] and [0, 1, 0, 1, 2]."""
    owners = np.arange(len(counts)).repeat(counts)
    return owners, np.arange(len(owners)) - _offsets(counts)[owners]
