"""Throughput and memory at ten times capacity, and the pause in a stream whose worker is killed."""

import asyncio
import os
import signal
from itertools import count, pairwise
from random import Random
from time import perf_counter
from typing import Any

import aiohttp

from benchmarks.servers import HOST, MODEL, OUT, WARMFLEET, family, hardware, serving
from warmfleet.cluster.local.private_ray import free_port

PROMPT_TOKENS, OUTPUT_TOKENS = 512, 64
WORKERS, MAX_RUNNING = 2, 4
SETTLE_S, WINDOW_S = 8, 30
_seeds = count()


def body(**fields: Any) -> dict[str, Any]:
    prompt = Random(next(_seeds)).choices(range(100, 40_000), k=PROMPT_TOKENS)
    defaults = {"max_tokens": OUTPUT_TOKENS, "ignore_eos": True, "temperature": 0, "stream": True}
    return {"prompt": prompt, **defaults, **fields}


async def ask(http: aiohttp.ClientSession) -> None:
    async with http.post("/v1/completions", json=body()) as response:
        assert response.status in (200, 429), await response.text()
        await response.read()


async def stats(http: aiohttp.ClientSession) -> dict[str, Any]:
    async with http.get("/stats") as response:
        return await response.json()


async def window(http: aiohttp.ClientSession, pid: int, name: str) -> float:
    """Watch a steady load, and return its output tokens a second."""
    await asyncio.sleep(SETTLE_S)
    marks = []
    for pause_s in (0, WINDOW_S):
        await asyncio.sleep(pause_s)
        now = await stats(http)
        routers = {router["pid"] for router in now["routers"]}
        resident = sum(p.memory_info().rss for p in family(pid) if p.pid in routers)
        marks.append((now["totals"]["output_tokens"], now["totals"]["rejected"], resident >> 20))
    (tokens, rejected, first_mib), (tokens_after, rejected_after, last_mib) = marks
    rate = (tokens_after - tokens) / WINDOW_S
    print(
        f"{name}: {rate:.0f} output tokens/s, {rejected_after - rejected} refused, "
        f"router at {first_mib} MiB and then {last_mib} MiB"
    )
    return rate


async def overload(http: aiohttp.ClientSession, pid: int) -> None:
    tasks: list[asyncio.Task[None]] = []

    async def keep_asking() -> None:
        while True:
            await ask(http)

    async def flood(per_s: float) -> None:
        while True:
            tasks.append(asyncio.create_task(ask(http)))
            await asyncio.sleep(1 / per_s)

    tasks += [asyncio.create_task(keep_asking()) for _ in range(2 * WORKERS * MAX_RUNNING - 2)]
    capacity = await window(http, pid, "At capacity")
    for task in tasks:
        task.cancel()
    tasks.append(asyncio.create_task(flood(10 * capacity / OUTPUT_TOKENS)))
    flooded = await window(http, pid, "At ten times that")
    print(f"Throughput kept: {flooded / capacity:.0%}")
    for task in tasks:
        task.cancel()
    await asyncio.sleep(2)


async def failover(http: aiohttp.ClientSession) -> None:
    pids = {worker["id"]: worker["pid"] for worker in (await stats(http))["workers"]}
    times_s = [perf_counter()]
    async with http.post("/v1/completions", json=body()) as response:
        async for line in response.content:
            if line.strip():
                times_s.append(perf_counter())
                if len(times_s) == 10:
                    os.kill(pids[response.headers["x-warmfleet-worker"]], signal.SIGKILL)
    assert (await stats(http))["totals"]["failovers"] == 1
    prefill_s, *gaps_s = [later - earlier for earlier, later in pairwise(times_s)]
    print(
        f"A killed worker's stream paused {max(gaps_s):.2f} s; its prefill took {prefill_s:.2f} s"
    )


async def main() -> None:
    port = free_port()
    queues = ("--max-running", MAX_RUNNING, "--max-waiting", MAX_RUNNING)
    command = [WARMFLEET, "serve", MODEL, "--port", port, "--workers", WORKERS, *queues]
    print(f"On {hardware()}:")
    async with (
        serving(
            [*command, "--cache-tokens", 8192, "--draft-tokens", 0], port, OUT / "resilience.log"
        ) as pid,
        aiohttp.ClientSession(f"http://{HOST}:{port}") as http,
    ):
        await overload(http, pid)
        await failover(http)


if __name__ == "__main__":
    asyncio.run(main())
