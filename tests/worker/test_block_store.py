from random import Random

import numpy as np
import pytest
import torch

from warmfleet.worker.runner.blocks import BlockStore, merge_copies
from warmfleet.worker.runner.hidden import HiddenStore
from warmfleet.worker.step import Copy, Place


def device(block_id):
    return Place("device", block_id)


def host(block_id):
    return Place("host", block_id)


def new_store(num_blocks=6):
    kv = torch.arange(num_blocks * 8).to(torch.bfloat16).view(num_blocks, 1, 2, 1, 2, 2)
    return BlockStore(kv, num_blocks)


@pytest.mark.parametrize("seed", range(50))
def test_merged_copies_act_as_if_made_one_by_one(seed):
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


def test_swapping_neighbouring_blocks_takes_two_transfers():
    swaps = [(Copy(device(n), host(n)), Copy(host(50 + n), device(n))) for n in range(20)]
    merged = merge_copies([copy for swap in swaps for copy in swap])
    assert list(merged) == [(device(0), host(0), 20), (host(50), device(0), 20)]


def test_streams_wait_for_each_other_only_over_the_same_blocks(monkeypatch):
    waits = []

    def note_wait(stream, other):
        waits.append("compute" if stream is torch.cpu.current_stream() else "copies")

    monkeypatch.setattr(torch.cpu.Stream, "wait_stream", note_wait)
    store = new_store()
    store.use(np.array([[1, 2]]))
    store.copy([Copy(device(3), host(1))])
    store.use(np.array([[1, 2]]))
    assert waits == []
    store.use(np.array([[1, 3]]))
    assert waits == ["compute"]
    store.copy([Copy(host(1), device(3))])
    assert waits == ["compute", "copies"]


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
