"""What the router, Serve and the link cost over a stand-in worker, with vllm-router beside them."""

import argparse
import asyncio
import json
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from random import Random
from statistics import median
from typing import Any

import psutil

from benchmarks.peers.workloads import play
from benchmarks.servers import (
    HOST,
    MODEL,
    OUT,
    PEERS,
    download,
    family,
    hardware,
    note,
    run,
    serving,
)
from warmfleet.cluster.commands.bench import loads
from warmfleet.cluster.commands.bench.client import Client, connect
from warmfleet.cluster.commands.remote import Remote
from warmfleet.cluster.local.private_ray import free_port

VLLM_ROUTER_VERSION = "0.1.17"
STANDIN = (sys.executable, "-m", "benchmarks.standin")
SHORT_REQUESTS = 100
STREAMS, STREAM_TOKENS = 128, 256
LONG_CHAT_TOKENS, LONG_CHAT_TURNS = 32_000, 21
COLUMNS = {
    "first_token_ms": "First token, short prompt (ms)",
    "cpu_us_per_token": "CPU for each token (µs)",
    "long_turn_ms": "Next turn of a 32,000-token chat (ms)",
}


async def first_token_ms(client: Client, sessions: Sequence[loads.Session], skip: int) -> float:
    answers = [answer for session in sessions for answer in await play(client, [session])]
    return 1000 * median(answer.chunks_s[0] - answer.sent_s for answer in answers[skip:])


def cpu_s(pids: Sequence[int]) -> dict[str, float]:
    """CPU time so far, for each of these processes and their descendants."""
    times = {}
    for process in (member for pid in pids for member in family(pid)):
        try:
            times[f"{process.name()} {process.pid}"] = sum(process.cpu_times()[:2])
        except psutil.NoSuchProcess:
            continue
    return times


async def measure(port: int, model: str | None, pids: Sequence[int]) -> dict[str, Any]:
    rng = Random(0)
    async with connect(Remote(f"http://{HOST}:{port}"), model) as client:
        await play(client, list(loads.chats(rng, STREAMS, 16, 8, 0, 1)))
        short = list(loads.chats(rng, SHORT_REQUESTS, 16, 2, 0, 1))
        long = list(loads.chats(rng, 1, 16, 2, LONG_CHAT_TOKENS, LONG_CHAT_TURNS))
        figures: dict[str, Any] = {
            "first_token_ms": await first_token_ms(client, short, skip=0),
            "long_turn_ms": await first_token_ms(client, long, skip=1),
        }
        before = cpu_s(pids)
        await play(client, list(loads.chats(rng, STREAMS, 16, STREAM_TOKENS, 0, 1)))
        shares = {
            name: 1e6 * (time_s - before.get(name, 0)) / (STREAMS * STREAM_TOKENS)
            for name, time_s in cpu_s(pids).items()
        }
    return {**figures, "cpu_us_per_token": sum(shares.values()), "cpu_us_by_process": shares}


async def measure_warmfleet(out: Path) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        copy_with_long_context(download(MODEL), Path(folder))
        port = free_port()
        command, env = [*STANDIN, "warmfleet", port, folder], {"PYTHONPATH": str(Path.cwd())}
        async with serving(command, port, out / "warmfleet.log", env) as pid:
            return {"warmfleet": await measure(port, None, [pid])}


def copy_with_long_context(source: Path, target: Path) -> None:
    for path in source.iterdir():
        if path.name != "config.json":
            (target / path.name).symlink_to(path)
    config = json.loads((source / "config.json").read_text())
    config["max_position_embeddings"] = 2 * LONG_CHAT_TOKENS
    (target / "config.json").write_text(json.dumps(config))


async def measure_peers(out: Path) -> dict[str, Any]:
    router, direct, port = install_vllm_router(), free_port(), free_port()
    command = [
        *(router, "--host", HOST, "--port", port, "--worker-urls", f"http://{HOST}:{direct}"),
        *("--policy", "cache_aware", "--log-level", "error"),
        *("--prometheus-host", HOST, "--prometheus-port", free_port()),
    ]
    async with serving([*STANDIN, "http", direct], direct, out / "standin.log") as standin:
        alone = await measure(direct, "stand-in", [standin])
        async with serving(command, port, out / "vllm-router.log") as pid:
            routed = await measure(port, "stand-in", [standin, pid])
    return {"HTTP stand-in alone": alone, f"vllm-router {VLLM_ROUTER_VERSION}": routed}


def install_vllm_router() -> Path:
    home = PEERS / "vllm-router"
    if not (program := home / "bin" / "vllm-router").exists():
        note(f"Installing vllm-router into {home}")
        run(sys.executable, "-m", "venv", home)
        run(home / "bin" / "pip", "install", "-q", f"vllm-router=={VLLM_ROUTER_VERSION}")
    return program


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.overhead", description=__doc__)
    parser.add_argument("--no-peers", action="store_true", help="measure only warmfleet")
    parser.add_argument("--out", type=Path, default=OUT / "overhead", help="for results and logs")
    arguments = parser.parse_args()
    results = {} if arguments.no_peers else asyncio.run(measure_peers(arguments.out))
    results |= asyncio.run(measure_warmfleet(arguments.out))
    (arguments.out / "overhead.json").write_text(json.dumps(results, indent=2) + "\n")
    print(f"On {hardware()}:\n\n| | {' | '.join(COLUMNS.values())} |\n| --- | --: | --: | --: |")
    for name, figures in results.items():
        print(f"| {name} | {' | '.join(f'{figures[key]:.1f}' for key in COLUMNS)} |")


if __name__ == "__main__":
    main()
