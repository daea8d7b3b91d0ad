"""A model that is split over processes, through the real engine, with gloo between the ranks."""

import asyncio
import gc
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from queue import SimpleQueue
from random import Random

import psutil
import pytest
import torch

from benchmarks.gpu_check.common import DEVICE, eager_tuning
from benchmarks.pulls import Peer
from tests.harness import is_alive, wait_until
from tests.stateful import FULL, GPT_OSS, QWEN_NEXT, RECURRENT, layers
from tests.tiny import save_tiny_model
from tests.worker.faulty_ranks import FailsToLoad, PinsLittle, SlowFollower
from tests.worker.real import BLOCK_SIZE, ROOT, request, run
from warmfleet.cluster.worker_side.transfer import Prefix
from warmfleet.kernels.reference import ReferenceKernels
from warmfleet.worker import build
from warmfleet.worker.build import assemble_engine, build_engine, random_engine
from warmfleet.worker.config import EngineConfig, SchedulerConfig
from warmfleet.worker.model.census import Form, take_census
from warmfleet.worker.model.config import ModelConfig
from warmfleet.worker.model.transformer import Transformer
from warmfleet.worker.model.weights import load_weights
from warmfleet.worker.protocol import Sampling, hash_blocks
from warmfleet.worker.ranks import processes
from warmfleet.worker.ranks.processes import RankError

GREEDY = Sampling(max_tokens=4, logprobs=2)
SHAPE = ModelConfig(2, 32, 64, 4, 2, 16, 64, 1024)
TWO_RANKS = EngineConfig(Path(), dtype="float32", cache_tokens=1024, tensor_parallel_size=2)
MIXTURE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
FOUR_KEYS = layers(RECURRENT, FULL) | {"linear_num_key_heads": 4, "head_dim": 64}
WIDE = {"hidden_size": 128, "head_dim": 32, "intermediate_size": 256}
MODELS = {  # The architecture, its keys, and the engine's settings
    "dense": ("qwen2", {}, {}),
    "experts": ("qwen3_moe", MIXTURE, {}),
    "recurrent": ("qwen3_next", QWEN_NEXT | FOUR_KEYS, {}),
    "windowed": ("gpt_oss", GPT_OSS, {}),
    "quantised": ("llama", WIDE, {"quantization": "int4"}),
}


def text(seed, length=70):
    return Random(seed).choices(range(60), k=length)


def followers():
    return [it for it in psutil.Process().children() if processes.__package__ in it.cmdline()]


@pytest.fixture(autouse=True)
def no_rank_is_left():
    yield
    assert not followers()


def on_one_rank(config):
    config, shape = replace(config, tensor_parallel_size=1), ModelConfig.load(config.folder)
    weights = load_weights(config.folder, torch.float32, "cpu")
    census = take_census(shape, weights, Form(config.quantization, config.kv_cache_dtype))
    return assemble_engine(config, Transformer(shape, census, ReferenceKernels()))


def answer(engine, prompts, sampling=GREEDY, **fields):
    return run(engine, [request(prompt, sampling, **fields) for prompt in prompts])


def assert_alike(found, expected, tolerance=1e-4):
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.tokens and ours.tokens == theirs.tokens
        assert logprobs(ours) == pytest.approx(logprobs(theirs), abs=tolerance)


def logprobs(answer):
    return [it.logprob for it in (*answer.prompt_scores, *(out.score for out in answer.outputs))]


def export(engine, prompt):
    """What a pull would take of a prompt, as a function that gives it to an engine."""
    position = engine.resumable_tokens(ROOT, prompt) if engine.state_blocks else len(prompt)
    prefix = ROOT, prompt[:position], hash_blocks(ROOT, prompt[:position], BLOCK_SIZE)
    count, blocks = engine.export_blocks(*prefix, 0, 100)
    _, state = engine.export_state(*prefix[:2], 0, 1000) if engine.state_blocks else (0, b"")

    def give(to):
        size = len(blocks) // count
        assert to.import_blocks(*prefix, 0, 1, blocks[:size], None) == 1
        assert to.import_blocks(*prefix, 0, count, blocks, None) == count - 1
        assert not state or to.import_state(*prefix, state, None)

    return give


def check_tiers_and_pulls(engine, prompt, expected, tolerance=1e-4):
    """The prompt is cached. Push it to the host tier, and later bring it in as from a peer."""
    filler = text(100, engine.capacity.max_model_len - 1)  # It takes the device's whole pool.
    answer(engine, [filler], Sampling(1))
    give = export(engine, prompt)
    restored = answer(engine, [prompt])
    assert restored[0].admitted.host >= 4 * BLOCK_SIZE
    engine.reset_cache()
    answer(engine, [filler], Sampling(1), cache_prompt=False)
    give(engine)
    pulled = answer(engine, [prompt])
    assert pulled[0].admitted.device >= 4 * BLOCK_SIZE
    assert_alike(restored + pulled, [expected] * 2, tolerance)


@pytest.mark.parametrize("count", [2, 4])
@pytest.mark.parametrize("name", MODELS)
def test_a_split_model_answers_as_one_rank_does(tmp_path, name, count):
    architecture, keys, settings = MODELS[name]
    save_tiny_model(tmp_path, architecture, **keys)
    config = replace(
        TWO_RANKS,
        folder=tmp_path,
        tensor_parallel_size=count,
        cache_tokens=384 if name == "windowed" else 192,
        host_cache_tokens=16384,
        scheduler=SchedulerConfig(max_batch_tokens=64),
        **settings,
    )
    whole, prompts = on_one_rank(config), [text(0), text(1, 1), text(2, 17)]
    with closing(build_engine(config)) as engine:
        assert len(followers()) == count - 1 and engine.layout != whole.layout
        expected = answer(whole, prompts)
        assert_alike(answer(engine, prompts), expected)
        check_tiers_and_pulls(engine, prompts[0], expected[0])
        scored = [answer(it, [text(3)], prompt_logprobs=1) for it in (engine, whole)]
        assert scored[0][0].prompt_scores
        assert_alike(*scored)


@pytest.mark.parametrize("count", [1, 2])
def test_an_fp8_pool_halves_a_block_and_goes_through_tiers_and_pulls(tmp_path, count):
    save_tiny_model(tmp_path)
    plain = replace(TWO_RANKS, folder=tmp_path, dtype="bfloat16", tensor_parallel_size=1)
    config = replace(plain, kv_cache_dtype="fp8", cache_tokens=256, host_cache_tokens=4096)
    prompt = text(0)
    prefix = ROOT, prompt, hash_blocks(ROOT, prompt, BLOCK_SIZE)

    def block_bytes(engine):
        answer(engine, [prompt])
        return len(engine.export_blocks(*prefix, 0, 1)[1])

    with closing(build_engine(replace(config, tensor_parallel_size=count))) as engine:
        assert 2 * block_bytes(engine) == block_bytes(build_engine(plain))
        # From here on, each answer computes the same few tokens on the same rounded keys.
        [expected] = answer(engine, [prompt])
        check_tiers_and_pulls(engine, prompt, expected, tolerance=0.05)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # Of what lies in padding rows
def test_graphs_and_a_token_that_is_still_being_drawn_reach_every_rank():
    from warmfleet.kernels.gpu.backend import TritonKernels

    limits = SchedulerConfig(max_batch_tokens=32, max_running=4)
    config = replace(TWO_RANKS, device=DEVICE.type, scheduler=limits, one_device=True)
    prompts = [text(0, 5), text(1, 9), text(2, 3)]
    whole = random_engine(replace(config, tensor_parallel_size=1), SHAPE, ReferenceKernels())
    options = {"overlaps": True, "graphs": DEVICE.type == "cpu"}
    with closing(random_engine(config, SHAPE, TritonKernels(eager_tuning()), **options)) as engine:
        assert_alike(answer(engine, prompts), answer(whole, prompts), 1e-3)


async def test_ranks_keep_the_least_host_tier_and_pulls_reach_every_rank():
    config, prompt = replace(TWO_RANKS, host_cache_tokens=1024), text(0, 400)
    prefix = Prefix(ROOT, prompt, hash_blocks(ROOT, prompt, BLOCK_SIZE))
    with closing(random_engine(config, SHAPE, PinsLittle())) as engine:
        assert engine.capacity.num_host_blocks == PinsLittle.NUM_BLOCKS
        answer(engine, [prompt])
        exported = engine.export_blocks(*prefix, 0, 99)
        await (peer := Peer()).start(engine)
        # The same blocks go out and come in, under other names. Several pulls share the parcels.
        others = [Prefix(bytes([n]), *prefix[1:]).cut(160, BLOCK_SIZE) for n in range(3)]
        export_blocks = engine.export_blocks
        engine.export_blocks = lambda _, *arguments: export_blocks(ROOT, *arguments)
        await asyncio.gather(*(peer.transfers.pull(peer.address, it, None, 60) for it in others))
        found = await peer.thread.call(lambda _: [export_blocks(*it, 0, 99) for it in others])
        peer.close()
    assert found == [(10, exported[1][: 10 * 8192])] * 3


def test_ranks_share_the_memory_listen_on_loopback_and_end_with_their_engine(monkeypatch):
    monkeypatch.setattr(build, "free_host_bytes", lambda: 2**24)
    before = set(psutil.Process().net_connections())
    engine = random_engine(replace(TWO_RANKS, cache_tokens=None), SHAPE, ReferenceKernels())
    assert engine.capacity.num_blocks * 8192 == 2**23
    sockets = {*followers()[0].net_connections(), *psutil.Process().net_connections()} - before
    assert {it.laddr.ip for it in sockets} == {"127.0.0.1"}
    with pytest.raises(ValueError, match="1 blocks take 8192 bytes, not 4096"):
        engine.runner.write_blocks([0], bytes(4096))
    assert len(answer(engine, [text(0)])[0].tokens) == GREEDY.max_tokens
    del engine
    gc.collect()
    assert not followers()


@pytest.mark.parametrize(
    ("number", "is_busy", "cause"),
    [
        (signal.SIGKILL, False, "rank 1 was ended by signal 9"),
        (signal.SIGKILL, True, "rank 1 was ended by signal 9"),
        (signal.SIGSTOP, False, "rank 1 has been frozen"),
        (signal.SIGSTOP, True, "rank 1 has been frozen"),
    ],
)
def test_a_lost_rank_fails_the_engine_within_seconds(number, is_busy, cause):
    failures = SimpleQueue()
    with closing(random_engine(TWO_RANKS, SHAPE, ReferenceKernels())) as engine:
        engine.on_failure(failures.put)
        [follower], started_s = followers(), time.monotonic()
        threading.Timer(0.1, follower.send_signal, [number]).start()
        if not is_busy:
            wait_until(failures.qsize, 10)
        with pytest.raises(RankError, match=cause):
            while time.monotonic() < started_s + 10:
                answer(engine, [text(0)], Sampling(500))
        assert time.monotonic() < started_s + 10
        assert cause in str(failures.get(timeout=1))
        wait_until(lambda: not is_alive(follower), 5)


def test_a_slow_load_a_long_step_and_a_short_stop_are_no_failure(monkeypatch):
    monkeypatch.setattr(processes, "FROZEN_AFTER_S", SlowFollower.DELAY_S / 2)
    with closing(random_engine(TWO_RANKS, SHAPE, SlowFollower())) as engine:
        [follower] = followers()
        for _ in range(5):
            follower.suspend()
            time.sleep(processes.FROZEN_AFTER_S / 3)
            follower.resume()
            time.sleep(3 * processes.LOOK_EVERY_S)
        assert answer(engine, [text(0, SlowFollower.SLOW_LENGTH)])[0].tokens


def test_a_followers_error_at_the_start_names_its_cause():
    with pytest.raises(ValueError, match=r"^rank 1 failed: OSError: the disk is gone$"):
        random_engine(TWO_RANKS, SHAPE, FailsToLoad())


def test_a_size_that_does_not_divide_the_model_is_refused_with_those_that_do():
    with pytest.raises(ValueError, match=r"--tensor-parallel-size 3 does not .* 1, 2, 4$"):
        random_engine(replace(TWO_RANKS, tensor_parallel_size=3), SHAPE, ReferenceKernels())


def test_no_rank_outlives_a_worker_that_is_killed_outright():
    arguments = TWO_RANKS, SHAPE, ReferenceKernels()
    script = f"""
import pickle
from warmfleet.worker.build import random_engine

engine = random_engine(*pickle.loads({pickle.dumps(arguments)!r}))
print(flush=True)
input()
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as worker:
        worker.stdout.readline()
        [follower] = psutil.Process(worker.pid).children()
        follower.suspend()  # So it cannot notice anything by itself.
        os.kill(worker.pid, signal.SIGKILL)
    try:
        wait_until(lambda: not is_alive(follower), 5)
    finally:
        if is_alive(follower):
            follower.kill()
