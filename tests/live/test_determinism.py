"""200 prompts in bfloat16 on two workers: cold, warm, batched and after a failover."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from random import Random

import pytest

from tests.harness import Server, wait_until
from tests.live.traffic import cached, complete, complete_at_once, words

pytestmark = [
    pytest.mark.skipif(not os.environ.get("WARMFLEET_LONG"), reason="run `make determinism-test`"),
    pytest.mark.timeout(1800),
]

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
SEEDED = {"temperature": 0.8, "seed": 1, "max_tokens": 8, "logprobs": 5, "ignore_eos": True}


def prompt(seed):
    """Every tenth starts with 600 common words, so that a batch reads them once for all."""
    own = words(seed, Random(seed).randint(3, 60))
    return f"{words('common', 600)} {own}" if seed % 10 == 0 else own


def test_logprobs_are_identical_by_every_path():
    prompts = list(map(prompt, range(200)))
    settings = {"device": "cpu", "dtype": "bfloat16", "workers": 2, "cache_tokens": 32768}
    with Server(model=MODEL, deterministic=True, **settings) as server:

        def one_by_one(**fields):
            with ThreadPoolExecutor(2) as pool:  # One for each worker
                return list(pool.map(lambda it: complete(server, it, **SEEDED, **fields), prompts))

        def check(name, bodies):
            same = sum(a["choices"] == b["choices"] for a, b in zip(bodies, cold, strict=True))
            totals = server.stats()["totals"]
            print(f"{name}: {same} of {len(prompts)} identical, {sum(map(cached, bodies))} cached")
            assert same == len(prompts)
            return totals

        cold = one_by_one(cache_prompt=False)
        check("Batched", complete_at_once(server, prompts, **SEEDED))
        assert check("Warm", one_by_one())["accepted_tokens"], "nothing was drafted"
        with ThreadPoolExecutor(1) as pool:
            before = server.stats()["totals"]["output_tokens"]
            bodies = pool.submit(complete_at_once, server, prompts, **SEEDED)
            wait_until(lambda: server.stats()["totals"]["output_tokens"] > before + 300, 300)
            busiest = max(server.stats()["workers"], key=lambda it: it["num_running"])
            os.kill(busiest["pid"], signal.SIGKILL)
            num_moved = check("After a failover", bodies.result())["failovers"]
        print(f"{num_moved} requests moved to the other worker")
        assert num_moved
