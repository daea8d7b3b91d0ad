"""Tiny models with states on a real cluster, through HTTP, against transformers.

A start is slow, so only `make states-test` takes every family.
"""

import json
import os
from random import Random

import httpx
import psutil
import pytest
import torch

from tests.harness import Server, wait_until
from tests.live.traffic import cached, complete, complete_at_once, sources
from tests.stateful import STATEFUL
from tests.tiny import save_character_tokenizer, save_tiny_model

IN_EVERY_RUN = ("qwen3_5", "gemma4-shared")
CHARACTERS = [chr(code) for code in range(32, 127)]
SHAPE = {"vocab_size": len(CHARACTERS), "max_position_embeddings": 2048}
ASKED = {"max_tokens": 6, "logprobs": 0, "ignore_eos": True}


def text(seed, length):
    return Random(seed).choices(range(len(CHARACTERS)), k=length)


class Cluster:
    """Two workers that take requests in turn."""

    def __init__(self, server, reference):
        self.server, self._reference = server, reference

    def ask(self, prompt):
        body = complete(self.server, prompt, **ASKED)
        self.check(prompt, body["choices"])
        return body

    def ask_both(self, prompt):
        """The sources of a prompt that is too short to pull, which are alike on both workers."""
        one, other = self.ask(prompt), self.ask(prompt)
        assert one["worker"] != other["worker"] and cached(one) == cached(other)
        return sources(one)

    @torch.inference_mode()
    def check(self, prompt, pieces):
        tokens = [CHARACTERS.index(it) for piece in pieces for it in piece["text"]]
        logprobs = [it for piece in pieces for it in piece["logprobs"]["token_logprobs"]]
        logits = self._reference(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1]
        expected = logits.log_softmax(1)[range(len(tokens)), tokens]
        assert tokens and (logits.log_softmax(1).amax(1) - expected).max() < 1e-4
        assert logprobs == pytest.approx(expected.tolist(), abs=1e-3)


@pytest.fixture(scope="module", params=STATEFUL)
def cluster(request, tmp_path_factory):
    if request.param not in IN_EVERY_RUN and not os.environ.get("WARMFLEET_LONG"):
        pytest.skip("run by `make states-test`")
    folder, (architecture, config) = tmp_path_factory.mktemp("model"), STATEFUL[request.param]
    reference = save_tiny_model(folder, architecture, **config | SHAPE)
    save_character_tokenizer(folder, CHARACTERS)
    sizes = {"cache_tokens": 2560, "host_cache_tokens": 2**15, "max_batch_tokens": 64}
    # A tiny model loops, and drafts would end its answers before they are preempted or lost.
    fleet = {"workers": 2, "routing": "round-robin", "eviction": "lru", "draft_tokens": 0}
    with Server(model=folder, device="cpu", dtype="float32", **sizes, **fleet) as server:
        yield Cluster(server, reference)


def test_pulled(cluster):
    """It comes first, since a tiny model is soon measured to compute faster than it pulls."""
    prompt = text("pulled", 601)
    assert cached(cluster.ask(prompt)) == 0
    wait_until(lambda: all(it["index_agrees"] for it in cluster.server.stats()["workers"]))
    wait_until(lambda: any(it["indexed_blocks"] > 37 for it in cluster.server.stats()["workers"]))
    assert sources(cluster.ask(prompt))["peer"] == 600


def test_cold_and_warm(cluster):
    assert [cluster.ask_both(text("warm", 70))["device"] for _ in range(2)] == [0, 69]


def test_forked_in_mid_block(cluster):
    shared, before = text("fork", 87), cluster.server.metrics()
    _, second, third = (cluster.ask_both([*shared, at, *text(at, 20)]) for at in range(3))
    assert (second["device"], second["stateless"], third["device"]) == (0, 87, 87)
    name = ("warmfleet:prompt_tokens_by_source_total", "stateless")
    assert cluster.server.metrics()[name] - before[name] >= 2 * 87


def test_from_the_host_tier(cluster):
    cluster.ask_both(prompt := text("host", 100))
    for seed in range(16):
        cluster.ask_both(text(f"filler {seed}", 200))
    assert cluster.ask_both(prompt)["host"] == 99


def test_preempted(cluster):
    prompts = [text(f"long {seed}", 20) for seed in range(12)]
    bodies = complete_at_once(cluster.server, prompts, **ASKED | {"max_tokens": 600})
    for prompt, body in zip(prompts, bodies, strict=True):
        cluster.check(prompt, body["choices"])
    assert cluster.server.stats()["totals"]["preemptions"]


def test_failed_over(cluster):
    server, prompt, pieces = cluster.server, text("lost", 50), []
    workers = {it["id"]: psutil.Process(it["pid"]) for it in server.stats()["workers"]}
    body = ASKED | {"prompt": prompt, "max_tokens": 1400, "temperature": 0, "stream": True}
    with httpx.stream("POST", f"{server.url}/v1/completions", json=body, timeout=120) as response:
        for line in response.iter_lines():
            if line.startswith("data: {"):
                if not pieces:
                    workers[response.headers["x-warmfleet-worker"]].kill()
                pieces += json.loads(line.removeprefix("data: "))["choices"]
    assert sum(len(piece["text"]) for piece in pieces) == 1400
    cluster.check(prompt, [piece for piece in pieces if piece["text"]])
    assert server.stats()["totals"]["failovers"] == 1
