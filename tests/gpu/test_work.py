"""How attention is divided, at real sizes. No kernel runs here."""

import numpy as np
import pytest
import torch

from benchmarks.gpu_check.common import Share, eager_tuning, make_batch
from warmfleet.kernels.gpu.buckets import Bucket
from warmfleet.kernels.gpu.chunks import cut_into_chunks
from warmfleet.kernels.gpu.plan import PaddedPlans
from warmfleet.kernels.gpu.sharing import find_sharing
from warmfleet.kernels.gpu.tuning import tuning_for
from warmfleet.kernels.gpu.work import bounds, divide, divide_window
from warmfleet.kernels.interface import Heads
from warmfleet.kernels.layout import PoolLayout
from warmfleet.worker.runner.batch import make_batch as runner_batch
from warmfleet.worker.step import Save, Span

H100, HEADS = tuning_for((9, 0), 132), Heads(32, 8, 128)


def decoding(lengths, shares=()):
    return make_batch([(length - 1, length) for length in lengths], 16, shares)


def stretches(batch):
    order, found = find_sharing(batch, HEADS, 16, H100)
    return sorted(
        (sorted(order[first : first + size].tolist()), 16 * start, 16 * stop)
        for first, size, start, stop in found
    )


def random_batch(random, block_size, only_decodes):
    """Requests that fork from earlier ones at any block, so that their prefixes form a tree."""
    longest = random.choice([40, 700, 20_000])
    spans, shares = [], []
    for request in range(random.choice([1, 3, 9, 70, 256])):
        start = random.integers(longest // random.choice([1, 1, 30]))
        length = 1 if only_decodes or random.random() < 0.9 else random.integers(2, 200)
        if request and random.random() < 0.8:
            parent = random.integers(min(request, random.choice([2, 20])))
            shared = spans[parent][0] // random.choice([1, 1, 2, 3])
            shares.append(Share([parent, request], shared))
            start += shared
        spans.append((start, start + length))
    return make_batch(spans, block_size, shares)


def check_tables(batch, tables, num_partials, block_size):
    """Each token reads each of its keys once, from its own blocks, into slots that are merged."""
    owners = np.repeat(np.arange(len(batch.spans)), np.diff(batch.spans)[:, 0])
    reads = [[] for _ in owners]
    for first_row, num_rows, offset, start, stop, part in [*tables.narrow, *tables.wide]:
        assert start % block_size == 0
        blocks = np.arange(start // block_size, -(-stop // block_size))
        rows = tables.rows[first_row : first_row + num_rows]
        own = batch.block_ids[owners[rows[:, :1]], blocks]
        assert (own == tables.block_ids[offset + blocks, 0]).all()
        for token, position, first_partial in rows.tolist():
            assert start <= position
            assert min(stop, rows[0, 1] + 1) <= position + 1, "an unmasked turn sees the future"
            slot = None if part < 0 else first_partial + part
            reads[token].append((start, min(stop, position + 1), slot))

    merges = {token: range(first, first + count) for token, first, count in tables.merges.tolist()}
    assert sorted(slot for slots in merges.values() for slot in slots) == list(range(num_partials))
    positions = np.concatenate([np.arange(*span) for span in batch.spans])
    for token, position in enumerate(positions):
        starts, stops, slots = zip(*sorted(reads[token]), strict=True)
        assert (0, *stops) == (*starts, position + 1)
        assert list(slots) == list(merges.get(token, [None]))


@pytest.mark.parametrize("seed", range(60))
def test_every_key_is_read_once_and_the_tables_fit_a_graph(seed):
    random = np.random.default_rng(seed)
    block_size, only_decodes = int(random.choice([4, 16, 16, 24, 256])), seed % 3 == 0
    heads = [HEADS, Heads(14, 2, 64), Heads(4, 4, 64), Heads(24, 1, 128)][random.integers(4)]
    tuning = H100 if seed % 2 else eager_tuning(132)
    batch = random_batch(random, block_size, only_decodes)
    tables, num_partials = divide(batch, heads, block_size, tuning)
    check_tables(batch, tables, num_partials, block_size)
    lines, max_partials = bounds(Bucket.around(batch), batch.block_ids.shape[1], heads, tuning)
    assert all(len(table) <= most for table, most in zip(tables, lines, strict=True))
    assert num_partials <= (max_partials if len(tables.wide) else lines.narrow)


@pytest.mark.parametrize("seed", range(30))
def test_windows_and_saved_states_fit_the_least_bucket_that_holds_them(seed):
    random = np.random.default_rng(seed)
    window = int(random.choice([2, 17, 128, 4096]))
    layout = PoolLayout((1, 2, 8, 16, 128), 2, window, 3, Heads(32, 16, 256))
    for _ in range(20):
        spans = []
        for index in range(random.choice([1, 2, 9, 40])):
            start = int(random.integers(random.choice([1, 40, 6000])))
            stop = start + int(random.choice([1, 1, 2, 31, 33, 65, 500]))
            saves = np.unique(random.integers(start + 1, stop + 1, random.choice([0, 0, 1, 7])))
            state, saves = [1] * 3000, [Save(at, [1, 1]) for at in saves.tolist()]
            spans.append(Span(index, (), start, stop, range(500), state_ids=state, saves=saves))
        batch = runner_batch(spans, layout, 16)
        bucket, longest = Bucket.around(batch), int(batch.spans.max())
        plans = PaddedPlans(HEADS, 16, bucket, longest, H100, torch.device("cpu"), layout)
        plan = plans.variants(bucket)[plans.load(batch, bucket)]
        for padded, exact in [
            (plan.window.tables, divide_window(batch, 16, H100)[0]),
            (plan.recurrent, cut_into_chunks(batch)),
        ]:
            for found, table in zip(padded, exact, strict=True):
                assert np.array_equal(found[: table.size], table.ravel())


def test_a_prefix_that_64_requests_share_is_read_once_a_tile():
    tables, _ = divide(decoding([8300] * 64, [Share(range(64), 8192)]), HEADS, 16, H100)
    keys_read = [(items[:, 4] - items[:, 3]).sum() for items in (tables.wide, tables.narrow)]
    assert keys_read == [2 * 8192, 64 * 108]


def test_separate_and_nested_groups_are_all_found():
    even, odd, few = list(range(0, 40, 2)), list(range(1, 40, 2)), [0, 4, 8, 12, 16]
    batch = decoding([5000] * 41, [Share(even, 1024), Share(odd, 2048), Share(few, 4096)])
    assert stretches(batch) == [(even, 0, 1024), (few, 1024, 4096), (odd, 0, 2048)]


def test_a_short_common_head_joins_the_groups_behind_it():
    groups = [list(range(8)), list(range(8, 16))]
    batch = decoding([3000] * 16, [Share(range(16), 32), *(Share(g, 2048) for g in groups)])
    assert stretches(batch) == [(group, 0, 2048) for group in groups]


@pytest.mark.parametrize(("num_sharers", "num_tokens"), [(3, 16_000), (64, 64), (4, 512)])
def test_sharing_that_saves_too_little_is_left_alone(num_sharers, num_tokens):
    assert stretches(decoding([16_100] * 64, [Share(range(num_sharers), num_tokens)])) == []


@pytest.mark.parametrize("span", [(4095, 4096), (100_000, 100_001), (100_000, 100_040)])
def test_one_long_context_is_spread_over_the_whole_gpu(span):
    tables, _ = divide(make_batch([span], 16), HEADS, 16, H100)
    assert (len(tables.narrow) + len(tables.wide)) * HEADS.num_kv_heads >= H100.num_processors


def test_a_new_prompt_needs_no_merge():
    assert divide(make_batch([(0, 4096)], 16), HEADS, 16, H100)[1] == 0
