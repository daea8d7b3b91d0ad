"""A tiny wrapped model in a folder that changes under a running cluster, and that cluster's end."""

import json
from contextlib import suppress
from pathlib import Path

import httpx
import psutil
import pytest
import torch
from transformers import AutoTokenizer

from tests.harness import Server, is_alive, read_each, wait_until
from tests.tiny import edit_weights, save_tiny_model

PROMPT = list(range(30, 50))
SHAPE = {"vocab_size": 49152, "sliding_window": 256}


@pytest.fixture(scope="module")
def folder(tmp_path_factory, model_folder):
    folder = tmp_path_factory.mktemp("model")
    save_tiny_model(folder, "mistral", wrapper={}, **SHAPE)
    tokenizer = AutoTokenizer.from_pretrained(model_folder)
    tokenizer.add_special_tokens({"pad_token": "<pad>"})
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def served(folder):
    with Server(model=folder, device="cpu", cache_tokens=1024, max_model_len=256) as running:
        yield running


def chat(server, content, **fields):
    messages = [{"role": "user", "content": content}]
    return server.post("/v1/chat/completions", messages=messages, max_tokens=60, **fields)


def health(server):
    with suppress(httpx.TransportError):  # The router may be restarting.
        return httpx.get(f"{server.url}/health").text
    return ""


def test_structured_output_works_with_a_tokenizer_that_is_larger_than_the_model(served):
    schema = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
    shape = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
    reply = chat(served, "Hello", response_format=shape).raise_for_status().json()
    assert json.loads(reply["choices"][0]["message"]["content"])["ok"] in (True, False)


def test_an_image_is_refused_by_name(served):
    reply = chat(served, [{"type": "image_url", "image_url": {"url": "data:image/png;base64,AA"}}])
    assert reply.status_code == 400 and "image_url" in reply.json()["error"]["message"]


def test_a_broken_folder_is_named_and_a_new_model_is_then_served(served, folder):
    def ruin(tensors):
        tensors["language_model.model.norm.weight"][0] = torch.nan

    [worker] = served.stats()["workers"]
    edit_weights(folder, ruin)
    psutil.Process(worker["pid"]).kill()
    wait_until(lambda: "model.norm.weight holds NaN" in health(served), 120)
    reply = chat(served, "Hello")
    assert reply.status_code == 503 and "holds NaN" in reply.json()["error"]["message"]

    reference = save_tiny_model(folder, "mixtral", **SHAPE)
    wait_until(lambda: '"ok"' in health(served), 180)
    reply = served.post("/v1/completions", prompt=PROMPT, max_tokens=1, temperature=0, logprobs=0)
    [logprob] = reply.raise_for_status().json()["choices"][0]["logprobs"]["token_logprobs"]
    expected = reference(torch.tensor([PROMPT])).logits[0, -1].log_softmax(0).max().item()
    assert logprob == pytest.approx(expected, abs=1e-3)
    assert "has changed: restarting" in served.log


def test_a_server_that_is_killed_outright_leaves_nothing_behind(served):
    family, folder = served.family(), served.run_folder
    assert served.family("haproxy") and served.family("redis-server", "valkey-server")
    maps = read_each(family, psutil.Process.memory_maps)
    mapped = {Path(region.path) for regions in maps.values() for region in regions}
    served.process.kill()
    wait_until(lambda: not any(map(is_alive, family)))
    assert not folder.exists()
    assert not [path for path in mapped if path.is_relative_to("/dev/shm") and path.exists()]
