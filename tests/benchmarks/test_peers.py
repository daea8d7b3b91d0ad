import pytest

from benchmarks.peers import report
from benchmarks.peers.workloads import decode_rate
from warmfleet.cluster.commands.bench.client import TimedReply


@pytest.mark.parametrize("tokens_per_chunk", [1, 4])
def test_decode_rate_leaves_out_prefill_and_the_tail(tokens_per_chunk):
    def answer(first_s):
        chunks_s = [first_s + token / 10 for token in range(0, 41, tokens_per_chunk)]
        return TimedReply(0, chunks_s=chunks_s, output_tokens=41)

    assert decode_rate([answer(5), answer(6.03), answer(7.5)]) == pytest.approx(30)


def test_requests_served_one_after_another_have_no_batched_rate():
    answers = [TimedReply(0, chunks_s=[at, at + 1], output_tokens=2) for at in (0, 2)]
    with pytest.raises(RuntimeError, match="never decoded together"):
        decode_rate(answers)


def test_report_compares_with_the_faster_peer_and_shows_failures(tmp_path):
    results = {
        **{"model": "small", "hardware": "2 cores", "cache_gib": 1},
        "limits": {"memory": {"bytes_per_s": 4e10, "decode_1": 150}, "products": {"decode_1": 110}},
        "engines": {
            "vllm": {"decode_1": 50, "start_s": 100, "errors": []},
            "llama.cpp": {"decode_1": 60, "start_s": 1, "errors": ["a request failed"]},
            "warmfleet": {"decode_1": 90, "decode_4": 300, "start_s": 20, "errors": []},
        },
    }
    table = report.markdown(results)
    assert "| 50 | 60 | 90 | 110 | 150 | 1.50× llama.cpp |" in table
    assert "|  |  | 300 |  |  |  |" in table
    assert "0.20× vLLM" in table
    assert "llama.cpp failed: a request failed" in table
    report.draw(results, tmp_path / "chart.png")
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")
