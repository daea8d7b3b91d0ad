"""`warmfleet serve` beside ten busy processes for each core, which makes all of it far slower."""

import os

import pytest

from benchmarks.shared_cores import busy_processes
from tests.conftest import MODEL
from tests.harness import Server
from tests.live.traffic import complete


class SlowServer(Server):
    start_timeout_s = 1700


@pytest.mark.skipif(not os.environ.get("WARMFLEET_LONG"), reason="minutes: set WARMFLEET_LONG=1")
@pytest.mark.timeout(1800)
def test_it_starts_and_answers_on_a_busy_machine():
    with (
        busy_processes(10 * len(os.sched_getaffinity(0))),
        SlowServer(model=MODEL, device="cpu", cache_tokens=4096) as server,
    ):
        reply = complete(server, "The capital of France is", max_tokens=8)
    assert "Paris" in reply["choices"][0]["text"]
