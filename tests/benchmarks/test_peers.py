import pytest
import torch

from benchmarks import quantized_speed
from benchmarks.peers import engines, limits, report
from benchmarks.peers.workloads import decode_rate
from tests.tiny import save_tiny_model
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


def test_report_compares_with_each_rows_best_peer_and_shows_failures(tmp_path):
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
    assert "| 100.0 | 1.0 | 20.0 |  |  | **0.05× llama.cpp** |" in table
    assert "llama.cpp failed: a request failed" in table
    report.draw(results, tmp_path / "chart.png")
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")


def test_both_engines_are_given_weights_of_the_same_width(tmp_path, monkeypatch):
    save_tiny_model(tmp_path / "model", "llama")
    monkeypatch.setattr(engines, "PEERS", tmp_path)
    setup, home = engines.Setup(tmp_path / "model", 3, "int4"), tmp_path / "llama.cpp"
    (home / "build" / "bin").mkdir(parents=True)
    (home / "build" / "bin" / "llama-server").touch()
    (home / f"{setup.model_key}.gguf").touch()
    commands = []

    def run(*command):
        commands.append(command)
        (home / f"{setup.model_key}.partial").touch()

    monkeypatch.setattr(engines, "run", run)
    weights = engines.llama_cpp(setup).command[2]
    assert weights.name.endswith("-Q4_0.gguf") and weights.exists() and commands[-1][-1] == "Q4_0"
    assert engines.warmfleet(setup).command[-2:] == ["--quantization", "int4"]
    assert engines.warmfleet(setup).command[-4:-2] == ["--draft-tokens", 0]
    with pytest.raises(RuntimeError, match="16 bits only"):
        engines.vllm(setup)


def test_quantised_speeds_are_compared_within_a_turn_and_with_the_peers_best_set_up():
    rates = {
        "bfloat16": [10, 20, 10],
        "int4": [20, 50, 21],
        "llama.cpp Q4_0": [10, 25, 10.5],
        "llama.cpp Q4_0 --flash-attn off": [40, 100, 42],
    }
    table = quantized_speed.markdown("Decode", rates)
    assert "| int4 | 21.0 (20.0 to 50.0) | 2.10 | 0.50 |" in table


def test_a_mixtures_limits_count_only_the_experts_that_one_token_meets(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "BUFFER_BYTES", 1 << 20)
    monkeypatch.setattr(torch, "set_num_threads", lambda count: None)
    experts = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
    model = save_tiny_model(tmp_path, "qwen3_moe", tie_word_embeddings=False, **experts)
    met = sum(
        weight.numel() // (4 if ".experts." in name else 1)
        for name, weight in model.named_parameters()
        if weight.dim() > 1 and "embed_tokens" not in name
    )
    measured = limits.measure_limits(tmp_path)
    memory = measured["memory"]
    assert memory["bytes_per_s"] / memory["decode_1"] == pytest.approx(2 * met)
    assert measured["products"]["prefill_512"] > 0
