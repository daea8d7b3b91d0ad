import platform
from pathlib import Path
from random import Random

import numpy as np
import pytest
import torch

from warmfleet.kernels.interface import Batch, Heads, RecurrentStates, WindowRows
from warmfleet.worker.config import EngineConfig
from warmfleet.worker.runner.blocks import BlockStore
from warmfleet.worker.runner.footprint import blocks_read, blocks_written
from warmfleet.worker.runner.hidden import HiddenStore
from warmfleet.worker.runner.memory import size_pools
from warmfleet.worker.runner.waves import group_copies
from warmfleet.worker.step import Copy, Place

WSL = "5.15.167.4-microsoft-standard-WSL2"


def device(block_id):
    return Place("device", block_id)


def host(block_id):
    return Place("host", block_id)


def new_store(num_blocks=6):
    kv = torch.arange(num_blocks * 8).to(torch.bfloat16).view(num_blocks, 1, 2, 1, 2, 2)
    return BlockStore(kv, num_blocks)


@pytest.mark.parametrize("seed", range(50))
def test_grouped_copies_act_as_if_made_one_by_one(seed):
    random, store = Random(seed), new_store()
    store.copy([Copy(device(5 - n), host(n)) for n in range(6)])
    places = [tier(n) for tier in (device, host) for n in range(6)]
    expected = {place: store.read([place]) for place in places}
    copies = []
    for _ in range(5):
        source, target = random.sample(range(10), 2)
        copies += [
            Copy(places[source + n], places[target + n]) for n in range(random.randint(1, 3))
        ]
    for copy in copies:
        expected[copy.target] = expected[copy.source]
    store.copy(copies)
    assert store.read(places) == b"".join(expected.values())


def test_copies_are_grouped_by_what_needs_them():
    swaps = [(Copy(device(n), host(9 - n)), Copy(host(50 + n), device(n))) for n in (4, 0, 2)]
    copies = [
        *(copy for swap in swaps for copy in swap),
        *(Copy(device(n), host(n)) for n in (1, 3)),
    ]
    groups = group_copies(copies, overwritten=np.array([3]), max_blocks=2)
    assert [(it.source, it.source_ids.tolist(), it.needed_by) for it in groups] == [
        ("device", [4, 0], "copies"),
        ("device", [2], "copies"),
        ("device", [1], "nothing"),
        ("device", [3], "a pass"),
        ("host", [54, 50], None),
        ("host", [52], None),
    ]


def test_a_pass_writes_only_where_its_tokens_lie_and_reads_no_padding():
    rows = np.int32([[[20, 21], [22, 23], [24, 25]], [[30, 31], [0, 0], [0, 0]]])
    batch = Batch(
        np.int32([(11, 13), (3, 4)]),
        np.int32([[1, 2, 3, 4], [5, 0, 0, 0]]),
        WindowRows(6, Heads(1, 1, 2), rows),
        RecurrentStates(np.int32([[40], [41], [42]]), np.int32([(0, 12)])),
    )
    assert blocks_read(batch, 4).tolist() == [1, 2, 3, 4, 5, *range(20, 26), 30, 31]
    assert blocks_written(batch, 4).tolist() == [3, 4, 5, *range(22, 26), 30, 31, 40, 41, 42]


@pytest.mark.parametrize(
    ("release", "asked", "num_blocks"),
    [("6.8.0-generic", None, 400), (WSL, None, 0), (WSL, 160, 10)],
)
def test_wsl_has_a_host_tier_only_if_asked(release, asked, num_blocks, monkeypatch):
    monkeypatch.setattr(platform, "release", lambda: release)
    config = EngineConfig(Path(), host_cache_tokens=asked)
    assert size_pools(config, 1, 10_000, free_gpu=100) == (100, num_blocks)


def test_blocks_reach_a_peer_bit_for_bit_and_a_wrong_size_changes_nothing():
    holder, peer = new_store(), new_store()
    holder.copy([Copy(device(4), host(0))])
    data = holder.read([host(0), device(2)])
    with pytest.raises(ValueError, match="32 bytes, not 31"):
        peer.write([0, 1], data[:-1])
    assert peer.read([device(0)]) == holder.read([device(0)])
    peer.write([1, 0], data)
    assert peer.read([device(1), device(0)]) == holder.read([device(4), device(2)])


def test_a_copied_block_keeps_its_hidden_head_and_grows_its_own_tail():
    store, rows = HiddenStore(4, torch.device("cpu")), torch.arange(20.0)[:, None]
    store.write([0, 1], 0, rows[:5])
    store.write([0, 1], 5, rows[5:8])
    store.copy([Copy(device(1), host(0), hidden=True), Copy(host(0), device(2), hidden=True)])
    store.write([0, 2, 3], 6, rows[16:])
    assert store.read([0, 1], 1, 8).flatten().tolist() == [1, 2, 3, 4, 5, 6, 7]
    assert store.read([0, 2, 3], 5, 9).flatten().tolist() == [5, 16, 17, 18]
