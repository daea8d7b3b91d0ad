"""What goes to the disk, and who waits for it."""

import pytest

from tests.worker.toy import ROOT, Client
from tests.worker.toy_disk import ToyDisk
from warmfleet.worker.protocol import NOT_FINITE
from warmfleet.worker.scheduling.disk_planner import RETRY_S
from warmfleet.worker.step import StateShape


class DiskClient(Client):
    def __init__(self, files=None, limits=None, **config):
        super().__init__(**config)
        self.disk = ToyDisk(self.engine, limits, files=files)
        self.disk.planner.prefill_tokens_per_s = 1000

    def drain(self):
        while self.engine.busy or not self.disk.is_idle:
            self.disk.work()
            self.step()

    @property
    def runs(self):
        return [(file[0].first, file[0].num_blocks) for file in self.disk.files.values()]


def text(number, length):
    return [number] * length


def files_of(*texts, **config):
    client = DiskClient(**config)
    for tokens in texts:
        client.serve(tokens)
    return client.disk.files


def test_runs_are_long_and_nothing_is_written_twice():
    client = DiskClient(limits={"max_run_bytes": 20 * 128})
    for length in (250, 330, 330, 350, 400, 1000):
        client.serve(text(1, length))
    assert client.runs == [(0, 20), (20, 5), (25, 18), (43, 19)]


def test_a_prompt_is_written_while_its_answer_runs_and_the_answer_at_its_end():
    client = DiskClient()
    client.submit(text(1, 320), 200)
    client.step()
    client.disk.work()
    assert client.runs == [(0, 20)]
    client.drain()
    assert client.runs == [(0, 20), (20, 12)]


@pytest.mark.parametrize(("prefill_tokens_per_s", "hit"), [(1000, 320), (20_000, 0)])
def test_a_prompt_waits_only_if_that_beats_computing(prefill_tokens_per_s, hit):
    client = DiskClient(files_of(text(1, 321)))
    client.disk.planner.prefill_tokens_per_s = prefill_tokens_per_s
    assert client.serve(text(1, 321)).admitted.disk == hit


def test_a_disk_that_is_slower_than_computing_is_left_alone_for_a_while():
    client = DiskClient(files_of(*(text(number, 321) for number in range(3))))
    client.disk.read_s = 1
    assert [client.serve(text(number, 321)).cached for number in (0, 1, 9)] == [320, 0, 0]
    assert len(client.runs) == 3
    client.now_s += RETRY_S
    assert client.serve(text(2, 321)).cached == 320


def test_a_queue_of_prompts_far_larger_than_memory_loses_no_hit():
    texts = [text(number, 641) for number in range(8)]
    client = DiskClient(files_of(*texts), num_blocks=100)
    answers = [client.submit(tokens, 20) for tokens in texts]
    client.drain()
    assert [answer.admitted.disk for answer in answers] == [640] * 8


def test_others_run_during_a_read_but_leave_it_its_room():
    client = DiskClient(files_of(text(1, 641)), num_blocks=64)
    reader, small, large = (client.submit(text(*it), 5) for it in ((1, 641), (2, 50), (3, 600)))
    Client.drain(client)
    assert small.done and not (reader.admitted or large.admitted)
    client.drain()
    assert reader.cached == 640 and large.done


def test_a_prefix_in_use_outlasts_newer_runs_on_the_disk():
    client = DiskClient(
        limits={"max_bytes": 22_000, "max_run_bytes": 1 << 20, "min_run_tokens": 320}
    )
    for number in (0, 1, 2, 0, 3):
        client.serve(text(number, 321))
    assert sorted(file[2][0] for file in client.disk.files.values()) == [0, 2, 3]


def test_a_state_is_written_only_if_it_spares_more_than_it_costs():
    client = DiskClient(state_shape=StateShape(recurrent_blocks=40), num_blocks=1024)
    for length in (400, 500, 900):
        client.serve(text(1, length), marks=[length - 10])
    positions = [file[0].position for file in client.disk.files.values() if file[0].position]
    assert positions == [390, 890]


def test_nan_that_has_reached_the_disk_fails_one_request_and_is_gone():
    client = DiskClient()
    client.runner.nan_after = 5
    client.submit(text(1, 321), 0)
    client.drain()
    client = DiskClient(client.disk.files)
    ruined = client.submit(text(1, 321))
    client.drain()
    assert ruined.failure.message == NOT_FINITE
    assert client.serve(text(1, 321)).cached == 0


@pytest.mark.parametrize(("branch_tokens", "kept"), [(10, 0), (400, 320)])
def test_a_pulled_prefix_goes_first_unless_much_branches_from_it(branch_tokens, kept):
    client, shared = Client(num_blocks=128, eviction="lru"), text(1, 320)
    client.serve(text(9, 320))
    for number in (2, 3):
        client.serve(shared + text(number, branch_tokens))
    client.engine.give_up(ROOT, shared, client.hashes(ROOT, shared), 0)
    client.serve(text(8, 16 * (len(client.engine.pool.free) + 22) - 1), 0)
    assert client.engine.cache.lookup(ROOT, [*shared, 0]).num_tokens == kept


def test_a_pulled_prefix_stays_for_a_request_that_waits():
    client, shared = Client(num_blocks=64, eviction="lru"), text(1, 320)
    for tokens in (text(9, 320), shared):
        client.serve(tokens)
    client.submit(text(8, 600), 0)
    waiting = client.submit([*shared, 0])
    client.engine.give_up(ROOT, shared, client.hashes(ROOT, shared), 0)
    client.drain()
    assert waiting.cached == 320
