import json
import os
import shutil
from pathlib import Path

import pytest

# Triton reads this when it is first imported, which transformers may cause.
if shutil.which("nvidia-smi") is None:
    os.environ.setdefault("TRITON_INTERPRET", "1")

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def download_model():
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(MODEL, allow_patterns=["*.json", "model*.safetensors", "*.txt"]))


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
    """One float32 worker with the real model."""
    from tests.harness import Server

    with Server(model=MODEL, device="cpu", dtype="float32", cache_tokens=32768) as running:
        yield running


@pytest.fixture(scope="module")
def fleet():
    """Two routers and two float32 workers with the real model."""
    from tests.harness import Server

    settings = {"workers": 2, "routers": 2, "cache_tokens": 32768}
    with Server(model=MODEL, device="cpu", dtype="float32", **settings) as running:
        yield running
