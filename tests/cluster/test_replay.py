import json
import subprocess
import sys
from dataclasses import replace
from itertools import count, islice
from random import Random

import pytest
import typer
from typer.testing import CliRunner

from benchmarks.routing_traces import documents_trace
from benchmarks.traffic import at_load, pooled_rate, readers
from warmfleet.cluster.commands.replay.command import replay
from warmfleet.cluster.commands.replay.references import hit_rate, lru_hits, optimal_hits
from warmfleet.cluster.commands.replay.setup import CostModel, Setup
from warmfleet.cluster.commands.replay.simulator import ALL_RULES, Simulator
from warmfleet.cluster.commands.replay.trace import (
    Trace,
    TraceRequest,
    deal_conversations,
    read_trace,
)
from warmfleet.cluster.router_side.recorder import TraceRecorder
from warmfleet.worker.config import SchedulerConfig
from warmfleet.worker.protocol import hash_blocks

LRU = SchedulerConfig(eviction="lru")
CONVERSATION, AGENTS = "mooncake_conversation_trace.jsonl", "coding_agent_trace.jsonl"


def run(trace, **settings):
    return Simulator(trace, Setup(**{"scheduler": LRU} | settings)).run()


def trace_of(*requests):
    """Each request is (time_s, ids, output tokens), in whole blocks of 512."""
    return Trace(
        512, [TraceRequest(at, 512 * len(ids), out, list(ids)) for at, ids, out in requests]
    )


@pytest.fixture(scope="module")
def documents():
    return documents_trace(150)


@pytest.mark.parametrize(
    ("name", "num_blocks", "lru", "optimal"),
    [(CONVERSATION, 3000, 6.53, 29.45), (AGENTS, 1000, 32.54, 63.16), (AGENTS, 6000, 89.72, 90.79)],
)
def test_the_references_give_the_known_rates(public_data, name, num_blocks, lru, optimal):
    trace = read_trace(public_data(name))
    num_ids = sum(len(request.ids) for request in trace.requests)
    rates = [100 * sum(hits(trace, num_blocks)) / num_ids for hits in (lru_hits, optimal_hits)]
    assert rates == pytest.approx([lru, optimal], abs=0.01)


@pytest.mark.parametrize(
    ("name", "num_blocks", "rate"),
    [(CONVERSATION, 6000, 14.20), (AGENTS, 1000, 32.63)],
)
def test_one_worker_alone_gives_the_known_lru_rates(public_data, name, num_blocks, rate):
    scheduler = replace(LRU, max_batch_tokens=2**20)
    trace = read_trace(public_data(name))
    result = run(trace, cache_tokens=512 * num_blocks, serial=True, scheduler=scheduler)
    assert 100 * result["hit_rate"] == pytest.approx(rate, abs=0.1)


def test_one_worker_alone_agrees_with_the_pooled_reference(documents):
    expected = hit_rate(documents, lru_hits(documents, 500))
    assert 0.1 < expected < hit_rate(documents, optimal_hits(documents, 500))
    result = run(documents, cache_tokens=500 * 256, serial=True)
    assert result["hit_rate"] == pytest.approx(expected, abs=0.001)


def test_a_lone_request_takes_what_the_cost_model_says():
    result = run(trace_of((0, range(8), 1001)))
    assert result["ttft_mean_s"] == pytest.approx(4096 / 6000)
    assert result["tbt_mean_s"] == pytest.approx(0.020 + 100e-6 + 40e-9 * (4096 + 500.5))
    assert result["output_tokens"] == 1001


def test_coasting_changes_no_result(documents, monkeypatch):
    trace = documents._replace(requests=documents.requests[:40])
    settings = {"workers": 4, "routing": "round-robin", "cost": CostModel(context_token_s=0)}
    coasted = run(trace, **settings)
    monkeypatch.setattr(f"{Simulator.__module__}.num_plain_steps", lambda engine: 0)
    stepped = run(trace, **settings)
    for name in ("cached_tokens", "ttft_mean_s", "tbt_mean_s", "tbt_p99_s", "duration_s"):
        assert coasted[name] == pytest.approx(stepped[name])


@pytest.mark.parametrize("routing", ALL_RULES)
def test_under_pressure_every_token_has_one_source_and_no_booking_is_left(documents, routing):
    trace = documents._replace(requests=documents.requests[:60])
    setup = Setup(3, 2, cache_tokens=40_000, host_cache_tokens=40_000, routing=routing)
    simulator = Simulator(trace, setup)
    result = simulator.run()
    assert (result["requests"], result["rejected"]) == (60, 0)
    assert sum(result["sources"].values()) == sum(r.num_prompt_tokens for r in trace.requests)
    assert result["output_tokens"] == sum(r.num_output_tokens for r in trace.requests)
    assert not any(p.num_booked(w) for p in simulator.placers for w in simulator.nodes)


def test_misses_get_their_causes():
    trace = trace_of((0, [1, 2], 1), (10, [1, 2], 1), (20, [3, 4], 1), (30, [5, 6], 1))
    trace.requests.append(trace.requests[0]._replace(time_s=40))
    result = run(trace, workers=2, cache_tokens=1536, routing="round-robin", kv_pull=False)
    assert result["sources"] == {
        "device": 512,  # The last request finds its first block.
        "host": 0,
        "peer": 0,
        "new": 3 * 1023,
        "evicted": 511,
        "elsewhere": 1023,
        "required": 5,
        "stateless": 0,
        "disk": 0,
    }


def test_a_state_serves_at_a_prompts_end_and_from_a_forks_second_visit():
    prompts = [[1, 2, 3], [1, 2, 3, 4], [1, 2, 5], [1, 2, 6]]
    trace = trace_of(*((10 * number, ids, 1) for number, ids in enumerate(prompts)))
    sources = run(trace, state_tokens=2350)["sources"]
    assert (sources["device"], sources["stateless"]) == ((3 + 2) * 512, 2 * 512)


@pytest.mark.parametrize(
    ("name", "cache_tokens", "share"), [(AGENTS, 512_000, 0.95), (CONVERSATION, 2_048_000, 0.85)]
)
def test_states_keep_most_of_the_hits_of_a_model_with_none(public_data, name, cache_tokens, share):
    trace, fleet = read_trace(public_data(name)), Setup(workers=8, cache_tokens=cache_tokens)
    plain, stateful = (
        Simulator(trace, replace(fleet, state_tokens=size)).run()["hit_rate"] for size in (0, 2350)
    )
    assert share * plain <= stateful < plain


def test_a_conversation_stays_with_its_tenant_although_all_share_a_start():
    prompts = [0, 1], [0, 2], [0, 3], [0, 2, 4], [0, 1, 5], [0, 2, 4, 6]
    assert deal_conversations(trace_of(*((0, ids, 1) for ids in prompts)), 2) == [0, 1, 0, 1, 0, 1]


def test_fairness_costs_little_past_capacity_with_a_short_cache(documents):
    sizes = {"workers": 2, "cache_tokens": 60_000, "tenants": 5}
    fair = run(documents, **sizes)
    plain = run(documents, scheduler=replace(LRU, fairness=False), **sizes)
    assert fair["ttft_p99_s"] != plain["ttft_p99_s"] > 10
    assert fair["hit_rate"] > plain["hit_rate"] - 0.02
    assert fair["duration_s"] < 1.05 * plain["duration_s"]


def test_a_recording_keeps_its_marks(tmp_path):
    recorder, tokens = TraceRecorder(tmp_path / "trace", 16), list(range(200))
    for second, tail in enumerate(([1] * 40, [2] * 40)):
        recorder.record(second, hash_blocks(b"", tokens + tail, 16), 240, 0, [200, 237])
    recorder.close()
    assert run(read_trace(tmp_path / "trace"), state_tokens=100)["cached_tokens"] == 192


def test_a_pull_is_a_peer_hit_once_the_index_has_heard():
    trace = trace_of((0, range(20), 1), (5, range(21), 1))
    pulled = run(trace, workers=2, routing="round-robin")
    late = run(trace, workers=2, routing="round-robin", cost=CostModel(index_delay_s=60))
    assert (pulled["sources"]["peer"], late["sources"]["peer"]) == (20 * 512, 0)
    assert pulled["ttft_mean_s"] < late["ttft_mean_s"]


def test_only_what_a_cache_cannot_hold_is_rejected():
    trace = trace_of((0, range(5), 1), *((0, [10 + n], 1) for n in range(1100)))
    result = run(trace, cache_tokens=2048)
    assert (result["requests"], result["rejected"]) == (1100, 1)


def test_a_recorded_turn_hits_the_answer_before_it(tmp_path):
    recorder, tokens = TraceRecorder(tmp_path / "trace", 16), list(range(300))
    recorder.record(0, hash_blocks(b"", tokens[:100], 16), 40, 60)
    recorder.record(9, hash_blocks(b"", tokens[:130], 16), 125, 5)
    recorder.record(19, hash_blocks(b"", tokens[:200], 16), 200, 0)
    recorder.close()
    assert run(read_trace(tmp_path / "trace"), cache_tokens=4096)["cached_tokens"] == 96 + 128


def test_our_rule_beats_the_plain_ones(documents):
    ours = run(documents, workers=8)
    for routing in ("round-robin", "least-loaded"):
        theirs = run(documents, workers=8, routing=routing, kv_pull=False)
        assert ours["hit_rate"] > 1.3 * theirs["hit_rate"]
        assert ours["ttft_mean_s"] < theirs["ttft_mean_s"]


def test_routers_that_know_of_each_other_herd_less():
    random, ids = Random(0), count()
    prompts = (list(islice(ids, random.randint(4, 24))) for _ in range(320))
    trace = trace_of(*((2 * (n // 8), prompt, 50) for n, prompt in enumerate(prompts)))
    strangers = Simulator(trace, Setup(workers=8, routers=4))
    for placer in strangers.placers:
        placer.set_routers("alone", [])
    assert run(trace, workers=8, routers=4)["ttft_mean_s"] < 0.8 * strangers.run()["ttft_mean_s"]


@pytest.fixture
def command(tmp_path):
    app, path = typer.Typer(), tmp_path / "trace.jsonl"
    app.command()(replay)
    line = {"input_length": 1000, "output_length": 3, "hash_ids": [0, 1]}
    path.write_text("".join(json.dumps(line | {"timestamp": at}) + "\n" for at in (0, 5000)))
    return lambda *flags, path=path: CliRunner(env={"COLUMNS": "200"}).invoke(
        app, [str(path), *flags]
    )


def test_the_command_reports_as_json_and_as_a_table(command):
    result = json.loads(command("--json", "--workers", "2", "--eviction", "lru").stdout)
    assert (result["hit_rate"], result["rejected"]) == (999 / 2000, 0)
    assert 0 < result["ttft_mean_s"] < result["ttft_p99_s"]
    assert "49.95%" in command().stdout


def test_the_command_sweeps_the_disk(command):
    flags = "--disk-cache-gib", "0, 1.5,100", "--token-bytes", "1024"
    results = json.loads(command("--json", *flags).stdout)
    assert [it["disk_cache_tokens"] for it in results] == [0, 3 << 19, 100 << 20]
    assert [it["disk_written_tokens"] for it in results] == [0, 512, 512]
    assert "disk GiB" in command(*flags).stdout
    for size in ("1,000", "-1", "nan", "1e9", "10GiB", "70000"):
        assert "expected numbers from 0" in command("--disk-cache-gib", size).output


@pytest.mark.parametrize("state_tokens", [0, 512])
def test_a_disk_gives_the_hits_of_a_larger_memory_unless_it_is_too_slow(state_tokens):
    ids = count()
    chats = [list(islice(ids, 40)) for _ in range(12)]
    turns = [
        (9 * (12 * turn + at), chat[: 20 + 4 * turn], 9)
        for turn in range(5)
        for at, chat in enumerate(chats)
    ]
    trace, fleet = trace_of(*turns), {"workers": 2, "state_tokens": state_tokens}
    small, slow = {"cache_tokens": 40_000, **fleet}, CostModel(disk_read_gb_per_s=0.1)
    large, tiered = run(trace, **fleet), run(trace, disk_cache_gib=50, **small)
    plain, crawling = run(trace, **small), run(trace, disk_cache_gib=50, cost=slow, **small)
    assert tiered["cached_tokens"] == large["cached_tokens"] < 1.1 * tiered["sources"]["disk"]
    assert large["ttft_mean_s"] < tiered["ttft_mean_s"] < plain["ttft_mean_s"] / 2
    assert crawling["hit_rate"] < 0.1 and crawling["ttft_mean_s"] < 1.3 * plain["ttft_mean_s"]


def test_near_capacity_the_fleet_keeps_the_hits_of_a_pooled_cache():
    setup = Setup(workers=8, scheduler=replace(LRU, fairness=False))
    trace = at_load(readers(), 0.85, setup)
    assert Simulator(trace, setup).run()["hit_rate"] >= 0.97 * pooled_rate(trace, setup)


def test_the_command_takes_tenants_and_can_turn_fairness_off(command):
    result = json.loads(command("--json", "--tenants", "3", "--no-fairness").stdout)
    assert (result["tenants"], result["fairness"]) == (3, False)


def test_the_command_survives_a_trace_that_is_rejected_whole(command):
    result = json.loads(command("--json", "--max-model-len", "100").stdout)
    assert (result["rejected"], result["hit_rate"], result["ttft_mean_s"]) == (2, 0, None)
    assert command("--max-model-len", "100").exit_code == 0


def test_a_sweep_runs_every_combination_and_draws_it(command, tmp_path):
    plot = tmp_path / "plot.svg"
    flags = "--workers", "1,2", "--routing", "affinity,dynamo", "--plot", str(plot), "--json"
    results = json.loads(command(*flags).stdout)
    assert [(r["routing"], r["workers"], r["kv_pull"]) for r in results] == [
        ("affinity", 1, True),
        ("affinity", 2, True),
        ("dynamo", 1, False),
        ("dynamo", 2, False),
    ]
    assert "one pooled LRU" in plot.read_text()


@pytest.mark.parametrize(
    ("flag", "value"),
    [
        ("--workers", "0"),
        ("--workers", "1000000"),
        ("--cache-tokens", "512,000"),
        ("--cache-tokens", "100"),
        ("--cache-tokens", "1000000000000"),
        ("--routing", "best"),
        ("--step-s", "nan"),
        ("--plot", "plot.txt"),
    ],
)
def test_a_bad_flag_is_named(command, flag, value):
    result = command(flag, value)
    assert (result.exit_code, flag in result.stderr) == (2, True)


def test_a_bad_trace_ends_in_one_line(command, tmp_path):
    result = command(path=tmp_path / "missing")
    assert (result.exit_code, result.stderr.count("\n")) == (1, 1)


def test_replay_needs_no_model_ray_or_redis():
    code = "import sys, warmfleet.cluster.replay.sweep; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"torch", "ray", "redis"} & set(modules)
