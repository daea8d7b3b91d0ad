import json

import pytest

from warmfleet.cluster.commands.replay import trace as trace_module
from warmfleet.cluster.commands.replay.trace import Trace, TraceError, TraceRequest, read_trace
from warmfleet.cluster.router_side.recorder import TraceRecorder
from warmfleet.worker.protocol import hash_blocks

FIRST = '{"timestamp": 1000, "input_length": 600, "output_length": 5, "hash_ids": [70, 80]}'
SECOND = '{"timestamp": 3500, "input_length": 1024, "output_length": 0, "hash_ids": [70, 90]}'
CLEAN = Trace(512, [TraceRequest(0, 600, 5, [0, 1], []), TraceRequest(2.5, 1024, 0, [0, 2], [])])


@pytest.fixture
def read(tmp_path):
    def read(content, block_size=None):
        path = tmp_path / "trace.jsonl"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_trace(path, block_size)

    return read


def changed(**fields):
    return json.dumps(json.loads(SECOND) | fields)


@pytest.mark.parametrize(
    "content",
    [
        f"{FIRST}\n{SECOND}\n",
        f"\ufeff{FIRST}\r\n{SECOND}",
        f"\n  {FIRST}  \n\n \t\n{SECOND}\n\n",
        f"{FIRST}\r{SECOND}\r",
        f"{FIRST}\n{changed(input_length=1024.0, note='x', block_size=None, output_hash_ids=None)}",
    ],
)
def test_a_trace_reads_alike_however_it_was_saved(read, content):
    assert read(content) == CLEAN


def test_requests_are_sorted_by_time_and_equal_times_keep_their_order(read):
    trace = read("\n".join([SECOND, changed(output_length=7), FIRST]))
    assert [(r.time_s, r.num_output_tokens) for r in trace.requests] == [(0, 5), (2.5, 0), (2.5, 7)]


def test_an_id_after_another_prefix_is_another_block(read):
    first, second = read(f"{FIRST}\n{changed(hash_ids=['a', 80])}").requests
    assert not set(first.ids) & set(second.ids)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        (SECOND[:-5], "one JSON object on each line"),
        ("[1, 2]", "one JSON object on each line"),
        ("[" * 100_000, "one JSON object on each line"),
        ('{"timestamp": 0}', "input_length is missing"),
        (changed(timestamp="noon"), 'timestamp must be a number .* not "noon"'),
        (changed(timestamp=float("nan")), "one JSON object on each line"),
        (changed(input_length=0, hash_ids=[]), "input_length must be a number from 1"),
        (changed(output_length=-1), "output_length must be a number from 0"),
        (changed(output_length=10**12), "output_length must be a number from 0 to 4,194,304"),
        (changed(output_length=True), "output_length must be a number"),
        (changed(output_length=1.5), "output_length must be a whole number"),
        (changed(hash_ids=[1, [2]]), "hash_ids must be a list of"),
        (changed(hash_ids=[1, 2**70]), "hash_ids must be a list of"),
        (changed(hash_ids=[1, 2, 3]), "need 2 hash_ids, not 3.*--block-size"),
        (changed(block_size=16), "block_size is 16"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_line_is_named_with_its_cause(read, line, words):
    with pytest.raises(TraceError, match=f"line 3: .*{words}"):
        read(f"{FIRST}\n\n{line}\n")


def test_an_unusable_file_is_refused_with_its_cause(read, tmp_path, monkeypatch):
    with pytest.raises(TraceError, match="no requests"):
        read("\n")
    with pytest.raises(TraceError, match="not UTF-8"):
        read(FIRST.encode("utf-16"))
    with pytest.raises(TraceError, match="No such file"):
        read_trace(tmp_path / "missing")
    with pytest.raises(TraceError, match="line 1: over 8 MiB"):
        read(" " * 2**23 + FIRST)
    monkeypatch.setattr(trace_module, "MAX_TRACE_CHARS", 2**20)
    with pytest.raises(TraceError, match="over 1 MiB"):
        read("\n" + (" " * 2**19 + FIRST + "\n") * 2)


def test_the_block_size_can_be_given(read):
    assert read(changed(input_length=100), block_size=64).block_size == 64


def test_routers_record_into_one_file_that_reads_back(tmp_path):
    path, tokens = tmp_path / "trace.jsonl", list(range(1000, 1100))
    one, other = TraceRecorder(path, 16), TraceRecorder(path, 16)
    other.record(1e9 + 2, hash_blocks(b"root", tokens, 16), 100, 0)
    one.record(1e9, hash_blocks(b"root", tokens[:70], 16), 20, 50)
    other.record(1e9 + 3, [], 20, 1)
    one.close()
    other.close()
    assert read_trace(path) == Trace(
        16,
        [
            TraceRequest(0, 20, 50, [0, 1], [2, 3], True),
            TraceRequest(2, 100, 0, [0, 1, 2, 3, 4, 5, 6], [], True),
            TraceRequest(3, 20, 1, [7, 8], [], True),
        ],
    )
