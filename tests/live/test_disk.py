"""The disk tier with the real model, across a full stop and start."""

import subprocess
import sys
from uuid import uuid4

import pytest

from tests.conftest import MODEL
from tests.harness import Server
from tests.live.traffic import complete, sources, token_ids

ASKED = {"max_tokens": 8, "logprobs": 1}


def test_a_prompt_hits_from_the_disk_after_a_restart_until_a_reset(tmp_path):
    settings = {"model": MODEL, "device": "cpu", "cache_tokens": 2048}
    settings |= {"disk_cache": tmp_path / "kv cache", "disk_cache_gib": 0.5}
    prompt = token_ids("disk", 1000)
    with Server(**settings) as server:
        cold = complete(server, prompt, **ASKED)
    for _ in range(3):  # A read that is slower than computing is given up, as on a busy machine.
        with Server(**settings) as server:
            assert sources(complete(server, prompt[:300], cache_salt=str(uuid4())))["disk"] == 0
            warm = complete(server, prompt, **ASKED)
            assert warm["choices"] == cold["choices"]
            if sources(warm)["disk"] < 992:
                print(server.log)
                continue
            assert warm["usage"]["prompt_tokens_details"]["cached_tokens"] == 992
            metrics = server.metrics()
            assert metrics["warmfleet:prompt_tokens_by_source_total", "disk"] == 992
            assert metrics["vllm:prefix_cache_hits_total"] == 992
            assert server.post("/reset_prefix_cache").is_success
            assert not list(tmp_path.rglob("*.kv"))
            return
    pytest.fail("none of three starts read the prompt from the disk")


def test_a_folder_that_cannot_be_made_is_refused_by_name(tmp_path):
    (file := tmp_path / "file").touch()
    flags = ["--disk-cache", file, "--disk-cache-gib", "1"]
    command = [sys.executable, "-m", "warmfleet.cluster", "serve", *flags]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert result.returncode == 1 and f"Cannot keep the disk cache in {file}" in result.stderr
