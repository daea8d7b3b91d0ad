"""Block copies on the simulated device: what waits for what, and how many calls they take."""

from random import Random

import numpy as np
import pytest
import torch

from benchmarks.gpu_check.common import DEVICE
from tests.gpu.device.faults import Race
from tests.gpu.device.gpu import SimulatedGpu
from warmfleet.kernels.gpu.copying import UNIT_BYTES, copy_blocks
from warmfleet.worker.runner import blocks, hazards, shelves
from warmfleet.worker.runner.blocks import BlockStore
from warmfleet.worker.step import Copy, Place

WORDS = 16


def device(block_id):
    return Place("device", block_id)


def host(block_id):
    return Place("host", block_id)


def moves(source, source_ids, target, target_ids):
    return [Copy(source(a), target(b)) for a, b in zip(source_ids, target_ids, strict=True)]


class Pool:
    """A store in which every word of a block has one value, at first the block's id."""

    def __init__(self, num_blocks=16, num_host_blocks=16):
        self.kv = torch.arange(num_blocks, dtype=torch.int32).repeat_interleave(WORDS)
        self.kv = self.kv.view(num_blocks, WORDS).to("cuda")
        self.store = BlockStore(self.kv, num_host_blocks)
        self.lanes = self.store._lanes

    def compute(self, reads=(), writes=(), value=0):
        """A forward pass. It returns what it read."""
        with self.store.computing(lambda: np.array(reads, int), lambda: np.array(writes, int)):
            seen = [self.kv[block_id].clone() for block_id in reads]
            for block_id in writes:
                self.kv[block_id].fill_(value)
        return seen

    def values(self, places):
        found = np.frombuffer(self.store.read(places), np.int32).reshape(-1, WORDS)
        assert (found == found[:, :1]).all()
        return found[:, 0].tolist()

    def waits(self):
        """Each pair of lanes in which the first has been held back by the second."""
        names = {
            lane.stream or torch.cuda.default_stream(): name
            for name, lane in self.lanes._asdict().items()
        }
        return [(name, names[other]) for it, name in names.items() for other in it.waited_for]


@pytest.fixture
def gpu():
    """Its work ends only when the host waits for it."""
    with SimulatedGpu(promptness=0) as gpu:
        yield gpu


@pytest.mark.parametrize(("words", "num_programs"), [(4, 1), (100, 8), (8192 * 2 + 12, 4)])
def test_the_kernel_copies_scattered_blocks_and_nothing_else(words, num_programs):
    source, target = torch.randint(2**31 - 1, (2, 5, words), dtype=torch.int32)
    pairs, expected = torch.tensor([(4, 0), (0, 3), (4, 1)]), target.clone()
    expected[pairs[:, 1]] = source[pairs[:, 0]]
    table = pairs * (4 * words // UNIT_BYTES)
    if DEVICE.type == "cuda":
        source, target, table = source.pin_memory(), target.cuda(), table.pin_memory()
    copy_blocks(source, target, table, num_programs)
    assert torch.equal(target.cpu(), expected)


def run_traffic(seed):
    """Copies, passes and a peer's reads and writes, against the same done one by one."""
    random, places = Random(seed), [tier(n) for tier in (device, host) for n in range(16)]
    with SimulatedGpu(seed, promptness=random.choice([0, 0.2])) as gpu:
        pool, seen, packed = Pool(), [], []
        pool.store.copy(moves(device, range(16), host, range(16)))
        expected = {place: place.block_id for place in places}
        with gpu.serving():
            for value in range(100, 140):
                reads, writes = (random.sample(range(16), random.randint(0, n)) for n in (4, 2))
                copies = [Copy(*random.sample(places, 2)) for _ in range(random.randint(0, 4))]
                pool.store.copy(copies, np.array(writes, int))
                for copy in copies:
                    expected[copy.target] = expected[copy.source]
                found = pool.compute(reads, writes, value)
                seen += zip(found, [expected[device(it)] for it in reads], strict=True)
                expected.update(dict.fromkeys(map(device, writes), value))
                if value % 5 == 0:
                    parcel, some = pool.store.parcels[value // 5 % 8], random.sample(places, 2)
                    if random.random() < 0.5:
                        pool.store.pack(some, parcel)
                        packed.append((parcel, [expected[place] for place in some]))
                    else:
                        parcel.fill(2, np.repeat(np.int32([0, -value]), WORDS).tobytes())
                        pool.store.unpack([value % 16], parcel, 1)
                        expected[device(value % 16)] = -value
            for parcel, values in packed:
                assert np.frombuffer(parcel.take(2), np.int32)[::WORDS].tolist() == values
            assert pool.values(places) == list(expected.values())
        assert all(block.cpu().tolist() == [value] * WORDS for block, value in seen)


@pytest.mark.parametrize("seed", range(4))
def test_streams_act_as_one_and_the_host_waits_for_none(seed, monkeypatch):
    monkeypatch.setattr(blocks, "GROUP_BYTES", 3 * 4 * WORDS)
    run_traffic(seed)


@pytest.mark.parametrize("forgotten", [(False, True), (True, False), (True, True)])
def test_a_forgotten_kind_of_conflict_is_caught(forgotten, monkeypatch):
    def conflicts(lane, touch, settled):
        for (tier, writes), stamps in lane.stamps.items():
            if tier == touch.tier and (touch.writes, writes) not in (forgotten, (False, False)):
                yield stamps.of(touch.block_ids)

    monkeypatch.setattr(hazards.Lane, "conflicts", conflicts)
    with pytest.raises(Race):
        for seed in range(8):
            run_traffic(seed)


def test_a_pass_and_a_copy_that_read_one_block_do_not_wait(gpu):
    pool = Pool()
    pool.compute(reads=[1, 2], writes=[2])
    pool.store.copy(moves(device, [1], host, [2]))
    pool.compute(reads=[1, 2], writes=[2])
    assert pool.waits() == []
    pool.store.copy(moves(device, [2], host, [3]))
    assert pool.waits() == [("background", "compute")]


def test_a_pass_waits_for_the_copy_of_its_block_and_not_for_later_ones(gpu):
    pool = Pool()
    pool.store.copy(moves(device, [1], host, [1]))
    pool.store.copy(moves(device, [2], host, [2]))
    pool.compute(writes=[1])
    assert pool.waits() == [("compute", "background")]
    torch.cuda.current_stream().synchronize()
    assert not pool.store.is_copying([1]) and pool.store.is_copying([2])


def test_what_a_pass_needs_does_not_queue_behind_a_write_out(gpu):
    pool = Pool()
    pool.store.copy(moves(device, range(8, 16), host, range(8, 16)))
    evict, restore = moves(device, [0, 1], host, [0, 1]), moves(host, [2], device, [1])
    pool.store.copy([*evict, *restore, *moves(device, [8], device, [2])], np.array([0]))
    pool.compute(reads=[1, 2], writes=[0])
    torch.cuda.current_stream().synchronize()
    assert sorted(pool.waits()) == [("compute", "evict"), ("compute", "restore")]
    assert pool.store.is_copying([15])


def test_passes_go_on_beside_a_restore_and_the_copies_that_follow_it(gpu):
    pool = Pool()
    pool.store.copy(moves(host, [0], device, [0]))
    pool.store.copy(moves(device, [0, 2], device, [1, 3]))
    pool.compute(reads=[3], writes=[3])
    torch.cuda.current_stream().synchronize()
    assert pool.waits() == [] and pool.store.is_copying([1]) and not pool.store.is_copying([2, 3])


def test_a_write_out_never_has_the_blocks_that_a_pass_reads_listed(gpu):
    pool = Pool()
    for block_id in range(4):
        pool.store.copy(moves(device, [block_id], host, [block_id]))
        with pool.store.computing(lambda: pytest.fail("listed"), lambda: np.array([9])):
            pool.kv[9].fill_(0)


def test_a_thousand_scattered_blocks_take_a_launch_for_each_group(gpu, monkeypatch):
    monkeypatch.setattr(blocks, "GROUP_BYTES", 64 * 4 * WORDS)  # As for blocks of 2 MiB
    monkeypatch.setattr(shelves, "CHUNK_BYTES", 128 * 4 * WORDS)
    pool = Pool(2048, 2048)
    sources, targets = (Random(seed).sample(range(2048), 1024) for seed in (0, 1))
    gpu.counts.clear()
    pool.store.copy(moves(device, sources, host, targets), np.array(sources[:128]))
    assert gpu.counts["launches"] == 16 and not gpu.counts["downloads"]
    pool.compute(writes=sources[:128])
    assert pool.waits() == [("compute", "evict")]
    assert pool.values(list(map(host, targets[::50]))) == sources[::50]


@pytest.mark.parametrize(("limit_chunks", "num_blocks"), [(0.5, 0), (3.5, 128), (5, 300)])
def test_a_host_tier_is_what_could_be_pinned_less_a_chunk(limit_chunks, num_blocks, monkeypatch):
    monkeypatch.setattr(shelves, "CHUNK_BYTES", chunk := 64 * 4 * WORDS)
    with SimulatedGpu(max_pinned_bytes=limit_chunks * chunk) as gpu:
        pool = Pool(16, 300)
        assert len(pool.store.host) == num_blocks
        pool.compute(writes=[0])  # It would raise the error of the pinning.
        targets = range(num_blocks)[::-50]
        pool.store.copy(moves(device, range(len(targets)), host, targets))
        assert pool.values(list(map(host, targets))) == list(range(len(targets)))
        del pool
        assert not gpu.driver._memory.registered
