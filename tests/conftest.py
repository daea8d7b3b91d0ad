import json
import os
import shutil
from pathlib import Path

import pytest
import torch

# Triton reads this when it is first imported, which transformers may cause.
if shutil.which("nvidia-smi") is None:
    os.environ.setdefault("TRITON_INTERPRET", "1")

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def download_model():
    from tests.hub import download

    return download(MODEL)


@pytest.fixture(autouse=True)
def seeded_tensors():
    """Give a test the same random tensors in every run, whichever tests ran before it.

    Rounding errors have a long tail, so on new input each time any tight tolerance fails sometimes.
    """
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def model_folder():
    return download_model()


@pytest.fixture(scope="session")
def public_data():
    """Find a file of the public data sets that docs/benchmarks.md lists, or skip the test."""
    folder = Path(os.environ.get("WARMFLEET_DATA", Path(__file__).parents[2] / "shared" / "data"))

    def find(name):
        if not (folder / name).exists():
            pytest.skip(f"{name} is not in WARMFLEET_DATA")
        return folder / name

    return find


@pytest.fixture(scope="session")
def mt_bench(public_data):
    lines = public_data("mt_bench_question.jsonl").read_text().splitlines()
    return [json.loads(line)["turns"] for line in lines]


@pytest.fixture(scope="session")
def server():
    """One float32 worker with the real model. A start is slow, so all that can share this one.

    It has room for 1,536 tokens on the device and for more in host memory, and runs seven requests.
    """
    from tests.harness import Server

    sizes = {"cache_tokens": 1536, "host_cache_tokens": 4096, "max_running": 7}
    with Server(model=MODEL, device="cpu", dtype="float32", **sizes) as running:
        yield running
