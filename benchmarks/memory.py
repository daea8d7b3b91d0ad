"""A worker's resident memory beyond its weights and its cache, over many short requests."""

import argparse
import asyncio
from random import Random

import psutil

from benchmarks.peers.engines import Setup, warmfleet
from benchmarks.servers import HOST, MODEL, OUT, download, hardware, serving
from warmfleet.cluster.commands.bench import loads
from warmfleet.cluster.commands.bench.client import connect
from warmfleet.cluster.commands.remote import Remote
from warmfleet.cluster.local.private_ray import free_port

CACHE_GIB = 1
CONCURRENCY = 32
READINGS = 10


async def measure(model: str, num_requests: int) -> None:
    setup, port, rng = Setup(download(model), CACHE_GIB), free_port(), Random(0)
    weight_bytes = sum(path.stat().st_size for path in setup.folder.glob("model*.safetensors"))
    launch, remote = warmfleet(setup), Remote(f"http://{HOST}:{port}")
    command = [*launch.command, "--port", port]
    async with serving(command, port, OUT / "memory.log", launch.env), connect(remote) as client:
        print(
            f"{model} on {hardware()}: {weight_bytes >> 20} MiB of weights, {CACHE_GIB} GiB of KV"
        )
        print("\n| Requests | Cache filled | Resident (MiB) | Beyond weights and cache (MiB) |")
        print("| --: | --: | --: | --: |")
        for reading in range(1, READINGS + 1):
            sessions = loads.completions(rng, num_requests // READINGS, 12, 4)
            if errors := [a.error for a in await client.play(sessions, CONCURRENCY) if a.error]:
                raise SystemExit(f"{len(errors)} requests failed: {errors[0]}")
            (worker,) = (await remote.get("/stats"))["workers"]
            resident = psutil.Process(worker["pid"]).memory_info().rss
            # Cache that was never written may not be resident, so only what is filled is deducted.
            filled = worker["cached_blocks"] / worker["num_blocks"]
            beyond = resident - weight_bytes - round(filled * (CACHE_GIB << 30))
            sent = reading * (num_requests // READINGS)
            print(
                f"| {sent:,} | {filled:.0%} | {resident >> 20:,} | {beyond >> 20:,} |", flush=True
            )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.memory", description=__doc__)
    parser.add_argument("--model", default=MODEL, help="a hub name or a folder")
    parser.add_argument("--requests", type=int, default=10_000)
    arguments = parser.parse_args()
    asyncio.run(measure(arguments.model, arguments.requests))


if __name__ == "__main__":
    main()
