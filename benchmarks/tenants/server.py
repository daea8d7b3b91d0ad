"""The server under test: `warmfleet serve` with keys, whose worker notes the time of each step."""

import json
import os
import shutil
import sys
import time
from pathlib import Path

from benchmarks.servers import MODEL, download
from warmfleet.worker.config import EngineConfig
from warmfleet.worker.engine import Engine
from warmfleet.worker.protocol import Progress

STEPS_FILE = "WARMFLEET_BENCH_STEPS"  # The variable that names it
KEYS = [
    "light-key tenant=light",
    "heavy-key tenant=heavy",
    "triple-key tenant=triple weight=3",
    "root-key role=operator",
]
MAX_MODEL_LEN = 32768


def write_one_layer_model(folder: Path) -> None:
    """The default model's first layer. Its steps are short, so they hide no stall of a router."""
    from safetensors.torch import load_file, save_file

    source = download(MODEL)
    folder.mkdir(parents=True, exist_ok=True)
    for path in source.glob("*.json"):
        shutil.copyfile(path, folder / path.name)
    config = json.loads((source / "config.json").read_bytes())
    config |= {"num_hidden_layers": 1, "max_position_embeddings": MAX_MODEL_LEN}
    (folder / "config.json").write_text(json.dumps(config))
    weights = load_file(source / "model.safetensors").items()
    kept = {name: it for name, it in weights if ".layers." not in name or ".layers.0." in name}
    save_file(kept, folder / "model.safetensors")


def build_engine(config: EngineConfig) -> Engine:
    from warmfleet.worker import build

    engine = build.build_engine(config)
    step, notes = engine.step, Path(os.environ[STEPS_FILE]).open("a", buffering=1)  # noqa: SIM115

    def timed_step(now_s: float) -> Progress:
        progress = step(now_s)
        notes.write(f"{now_s} {time.monotonic()}\n")
        return progress

    engine.step = timed_step  # type: ignore[method-assign]
    return engine


if __name__ == "__main__":
    from warmfleet.cluster.local import launch
    from warmfleet.cluster.settings import parse_settings

    # One core is the worker's, and the other the router's, HAProxy's and the clients'.
    fixed = {"device": "cpu", "threads": 1, "cache_tokens": 2**18, "api_key": KEYS}
    settings = parse_settings(fixed, json.loads(sys.argv[1]))
    launch.serve(settings, "benchmarks.tenants.server:build_engine")
