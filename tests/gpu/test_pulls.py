"""Pulls between two real engines on the simulated device, over a real link, while both decode."""

import asyncio
import threading
from pathlib import Path

import pytest

from benchmarks.gpu_check.common import TOY, TOY_RECURRENT, TOY_WINDOWED
from benchmarks.pulls import Peer
from tests.gpu.device.gpu import SimulatedGpu
from tests.gpu.device.timeline import SimulatedEvent
from warmfleet.cluster.worker_side import chunks
from warmfleet.cluster.worker_side.transfer import Prefix
from warmfleet.kernels.gpu.backend import TritonKernels
from warmfleet.worker.build import random_engine
from warmfleet.worker.config import EngineConfig, SchedulerConfig
from warmfleet.worker.protocol import Request, Sampling, hash_blocks, root_hash
from warmfleet.worker.runner import shelves

ROOT, PROMPT = root_hash("pulls"), list(range(1, 54))


def new_engine(shape, **settings):
    limits = SchedulerConfig(4, max_model_len=128, max_batch_tokens=64, max_running=2)
    settings = {"cache_tokens": 1024, "host_cache_tokens": 0} | settings
    config = EngineConfig(Path(), "cuda", "float32", scheduler=limits, **settings)
    return random_engine(config, shape, TritonKernels(), graphs=False, checks=False)


def request(request_id, tokens, max_tokens):
    hashes = hash_blocks(ROOT, tokens, 4)
    return Request(request_id, ROOT, tokens, hashes, Sampling(max_tokens, logprobs=1))


def answer(engine, request_id):
    engine.submit(request(request_id, PROMPT, 2))
    steps = []
    while engine.busy:
        steps.append(engine.step(0.0))
    scores = [output.score.logprob for step in steps for output in step.outputs]
    return steps[0].admitted[0], scores


async def pull_while_decoding(holder, taker):
    peers = Peer(), Peer()
    for peer, engine in zip(peers, (holder, taker), strict=True):
        await peer.start(engine)
        peer.thread.submit(request(9, [7], 100))
    prefix = Prefix(ROOT, PROMPT[:-1], hash_blocks(ROOT, PROMPT, 4))
    await peers[1].transfers.pull(peers[0].address, prefix, 1, timeout_s=60)
    for peer in peers:
        assert await peer.thread.call(lambda engine: engine.has_step_in_flight)
        await peer.thread.call(lambda engine: engine.abort(9))
        thread = await peer.thread.call(lambda _: threading.current_thread())
        peer.close()
        await asyncio.to_thread(thread.join, 60)


@pytest.mark.parametrize(
    "shape", [TOY, TOY_RECURRENT, TOY_WINDOWED], ids=["dense", "recurrent", "windowed"]
)
def test_a_pull_makes_neither_the_device_nor_an_engines_thread_wait(shape, monkeypatch):
    waits, synchronize = [], SimulatedEvent.synchronize

    def note_wait(event):
        if threading.current_thread().name == "engine":
            waits.append(event._stream)
        synchronize(event)

    monkeypatch.setattr(SimulatedEvent, "synchronize", note_wait)
    with SimulatedGpu(promptness=0) as gpu:
        holder, taker = new_engine(shape), new_engine(shape)
        monkeypatch.setattr(chunks, "CHUNK_BYTES", 2 * holder.runner.block_bytes)
        with gpu.serving():
            _, expected = answer(holder, 0)
            for engine in holder, taker:
                monkeypatch.setattr(engine, "settle", lambda *_, **__: pytest.fail("it drained"))
            asyncio.run(pull_while_decoding(holder, taker))
            compute = waits[0]
            assert set(waits) == {compute}, "an engine's thread waits only for its steps"
            assert compute.waited_for == []
            admitted, found = answer(taker, 1)
    assert admitted.peer == 52 and found == pytest.approx(expected, abs=1e-4)


def test_an_engine_that_cannot_pin_its_host_tier_has_a_smaller_one_and_says_so(monkeypatch, caplog):
    monkeypatch.setattr(shelves, "CHUNK_BYTES", 2**14)  # 16 blocks
    with SimulatedGpu(max_pinned_bytes=3 * 2**14):
        engine = new_engine(TOY, host_cache_tokens=1024)
        assert engine.capacity.num_host_blocks == 32 and answer(engine, 0)[1]
    assert "holds 128 tokens, not 1024" in caplog.text
