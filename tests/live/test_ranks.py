"""Two workers of two ranks each, with an FP8 cache, on four of Ray's logical GPUs.

The ranks really run on the CPU. The tests share one server, so those that harm it come last.
"""

import json
import signal
import time
from dataclasses import replace
from itertools import pairwise
from random import Random

import httpx
import psutil
import pytest

from tests.harness import Server, is_alive, wait_until
from tests.live.traffic import cached, complete, sources
from warmfleet.worker.build import build_engine

CHARACTERS = [chr(code) for code in range(32, 127)]
TOTALS = ("failovers", "prompt_tokens", "cached_tokens", "output_tokens")
ASKED = {"max_tokens": 200, "ignore_eos": True, "temperature": 0}


def build_on_cpu(config):
    return build_engine(replace(config, device="cpu"))


def text(seed, length):
    return Random(seed).choices(range(len(CHARACTERS)), k=length)


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    from tests.tiny import save_character_tokenizer, save_tiny_model  # Workers import this module.

    folder = tmp_path_factory.mktemp("model")
    save_tiny_model(folder, vocab_size=len(CHARACTERS))
    save_character_tokenizer(folder, CHARACTERS)
    with Server(
        engine_factory=f"{__name__}:build_on_cpu",
        num_gpus=4,
        draft_tokens=0,  # A looping answer must still be running when its rank is lost.
        model=folder,
        dtype="float32",
        tensor_parallel_size=2,
        kv_cache_dtype="fp8",
        cache_tokens=2048,
        routing="round-robin",
    ) as server:
        yield server


def followers(server):
    """Each worker's id, and the process of its rank 1."""
    workers = server.stats()["workers"]
    return {it["id"]: psutil.Process(it["pid"]).children()[0] for it in workers}


def test_there_is_a_worker_for_each_two_gpus_and_none_shares_one(fleet):
    devices = [it["device"].removeprefix("cuda:").split(",") for it in fleet.stats()["workers"]]
    assert [len(it) for it in devices] == [2, 2] and len({*devices[0], *devices[1]}) == 4
    seen = [it.environ()["CUDA_VISIBLE_DEVICES"].split(",") for it in followers(fleet).values()]
    assert seen == devices


def test_a_pull_brings_every_ranks_part(fleet):
    prompt = text("pulled", 601)
    first = complete(fleet, prompt, max_tokens=4, logprobs=0)
    wait_until(lambda: all(it["index_agrees"] for it in fleet.stats()["workers"]))
    wait_until(lambda: any(it["indexed_blocks"] >= 37 for it in fleet.stats()["workers"]))
    second = complete(fleet, prompt, max_tokens=4, logprobs=0)
    assert cached(first) == 0 and sources(second)["peer"] == 592
    one, other = (it["choices"][0]["logprobs"]["token_logprobs"] for it in (first, second))
    assert other == pytest.approx(one, abs=0.01)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_a_stream_survives_the_loss_of_a_rank_with_exact_totals(fleet, number):
    wait_until(lambda: len(fleet.stats()["workers"]) == 2, 120, "the lost worker's successor")
    prompt, ranks, before = text(int(number), 50), followers(fleet), fleet.stats()["totals"]
    whole = complete(fleet, prompt, **ASKED)
    body = ASKED | {"prompt": prompt, "stream": True, "stream_options": {"include_usage": True}}
    chunks, times_s = [], []
    with httpx.stream("POST", f"{fleet.url}/v1/completions", json=body, timeout=60) as response:
        rank = ranks[response.headers["x-warmfleet-worker"]]
        for line in response.iter_lines():
            if line.startswith("data: {"):
                if not chunks:
                    rank.send_signal(number)
                chunks.append(json.loads(line.removeprefix("data: ")))
                times_s.append(time.monotonic())
    pause_s = max(later - earlier for earlier, later in pairwise(times_s))
    print(f"the stream paused for {pause_s:.2f} s")
    assert pause_s < 10 and not is_alive(rank)
    streamed = "".join(choice["text"] for chunk in chunks for choice in chunk["choices"])
    assert streamed == whole["choices"][0]["text"]
    after, told = fleet.stats()["totals"], [whole, chunks[-1]]
    assert {name: after[name] - before[name] for name in TOTALS} == {
        "failovers": 1,
        "prompt_tokens": 2 * len(prompt),
        "cached_tokens": sum(map(cached, told)),
        "output_tokens": sum(it["usage"]["completion_tokens"] for it in told),
    }


def test_an_idle_worker_that_loses_a_rank_leaves_and_says_why(fleet):
    (worker_id, rank), *_ = followers(fleet).items()
    rank.terminate()
    wait_until(lambda: worker_id not in [it["id"] for it in fleet.stats()["workers"]], 5)
    wait_until(lambda: "rank 1 was ended by signal 15" in fleet.log, 10)
