import json
import os
from pathlib import Path

import pytest

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="session")
def model_folder():
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(MODEL, allow_patterns=["*.json", "model*.safetensors", "*.txt"]))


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
