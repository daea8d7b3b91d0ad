"""Run a light tenant alone, and then beside each heavy caller, on one server."""

import argparse
import asyncio
import gc
import json
import re
import sys
from bisect import bisect_left
from collections.abc import Awaitable, Callable
from itertools import accumulate, count
from math import ceil, inf
from pathlib import Path
from random import Random
from time import monotonic
from typing import Any

import aiohttp

from benchmarks.servers import HOST, OUT, hardware, serving
from benchmarks.tenants import __doc__ as description
from benchmarks.tenants.callers import CALLERS, tokens
from benchmarks.tenants.server import STEPS_FILE, write_one_layer_model
from warmfleet.cluster.local.private_ray import free_port

SYSTEM = "You answer questions about trains, briefly and kindly. " * 56  # 3 KB, and soon cached
CHATS_PER_S, PROBES_PER_S = 5, 10
GIVE_UP_S = 20
STEPS = (OUT / "tenants-steps.txt").resolve()
_numbers = count()


def bearer(tenant: str) -> dict[str, str]:
    return {"Authorization": f"Bearer {tenant}-key"}


def p99(values: list[float]) -> float:
    return sorted(values)[ceil(0.99 * len(values)) - 1]


class Observer:
    """Each of its requests opens a new connection, and a failed one took for ever."""

    def __init__(self, http: aiohttp.ClientSession) -> None:
        self._http = http

    async def first_token_s(self) -> float:
        question = f"When does train {next(_numbers)} leave?"
        messages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": question}]
        # It is held to one word, which is never held back as part of a character.
        body = {"messages": messages, "stream": True, "max_tokens": 4, "logit_bias": {260: 100}}
        started_s = monotonic()
        async with self._http.post("/chat/completions", json=body, headers=bearer("light")) as it:
            is_token = b'"choices"' in await it.content.readline()
            waited_s = monotonic() - started_s
            await it.read()
        return waited_s if is_token else inf

    async def health_s(self) -> float:
        started_s = monotonic()
        async with self._http.get("/health") as response:
            return monotonic() - started_s if response.ok else inf

    async def stats(self) -> dict[str, Any]:
        async with self._http.get("/stats", headers=bearer("root")) as response:
            return await response.json()

    async def watch(self, seconds: float) -> tuple[list[float], list[float]]:
        chats = sample(self.first_token_s, CHATS_PER_S, seconds)
        return await asyncio.gather(chats, sample(self.health_s, PROBES_PER_S, seconds))

    async def wait_until_idle(self) -> None:
        while any(w["num_running"] + w["num_waiting"] for w in (await self.stats())["workers"]):
            await asyncio.sleep(0.2)

    async def saturate(self, tenant: str, prompt_tokens: int, output_tokens: int) -> None:
        while True:
            body = {"prompt": tokens(prompt_tokens), "max_tokens": output_tokens}
            options: dict[str, Any] = {"headers": bearer(tenant), "timeout": None}
            async with self._http.post(
                "/completions", json={**body, "ignore_eos": True}, **options
            ) as response:
                assert response.ok, await response.text()


async def sample(ask: Callable[[], Awaitable[float]], per_s: float, seconds: float) -> list[float]:
    """Ask at random times, whether or not the earlier answers have come."""
    random, tasks, end_s = Random(0), [], monotonic() + seconds
    while monotonic() < end_s:
        tasks.append(asyncio.ensure_future(ask()))
        await asyncio.sleep(random.uniform(0.5, 1.5) / per_s)
    results = await asyncio.gather(*tasks, return_exceptions=True)
    return [result if isinstance(result, float) else inf for result in results]


def memory_mib(pid: int, field: str) -> float:
    found = re.search(rf"{field}:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(found[1]) / 1024 if found else inf


def step_p99_s(since_s: float) -> float:
    """The length of the step that a request finds under way, so each counts by its time."""
    pairs = (map(float, line.split()) for line in STEPS.read_text().splitlines()[:-1])
    steps = sorted(end_s - start_s for start_s, end_s in pairs if end_s > since_s)
    return steps[bisect_left(list(accumulate(steps)), 0.99 * sum(steps))]


async def beside_callers(observer: Observer, port: int, names: list[str], seconds: float) -> None:
    await observer.watch(3)
    [router] = (await observer.stats())["routers"]
    alone, probes = await observer.watch(seconds)
    idle_mib = memory_mib(router["pid"], "VmRSS")
    print(
        "| Beside | First token, p99 | Allowed | Step, p99 | /health, p99 | /health, worst "
        "| Router's growth, MiB | The caller's requests |\n|---|--:|--:|--:|--:|--:|--:|---|\n"
        f"| nobody | {1e3 * p99(alone):.0f} | | | {1e3 * p99(probes):.0f} | "
        f"{1e3 * max(probes):.0f} | | |"
    )
    for name in names:
        Path(f"/proc/{router['pid']}/clear_refs").write_text("5")  # Forget the peak so far.
        command = sys.executable, "-m", "benchmarks.tenants.callers", name, str(port)
        caller = await asyncio.create_subprocess_exec(*command, stdout=asyncio.subprocess.PIPE)
        assert caller.stdout
        try:
            await caller.stdout.readline()
            started_s = monotonic()
            chats, probes = await observer.watch(seconds)
        finally:
            caller.terminate()
        outcomes = (await caller.communicate())[0].decode().strip()
        assert outcomes, "the caller has failed"
        step_s = step_p99_s(started_s)
        await observer.wait_until_idle()
        times_s = p99(chats), 3 * p99(alone) + 2 * step_s, step_s, p99(probes), max(probes)
        growth = memory_mib(router["pid"], "VmHWM") - idle_mib
        cells = [name, *(f"{1e3 * it:.0f}" for it in times_s), f"{growth:.0f}", outcomes]
        print(f"| {' | '.join(cells)} |", flush=True)


async def shares(observer: Observer, seconds: float) -> None:
    async def work() -> list[int]:
        tenants = (await observer.stats())["tenants"]
        rows = tenants["triple"], tenants["heavy"]
        return [it["prompt_tokens"] - it["cached_tokens"] + it["output_tokens"] for it in rows]

    for sizes in ((16, 16), (500, 4)):
        loads = (
            observer.saturate(name, *sizes) for _ in range(300) for name in ("heavy", "triple")
        )
        load = asyncio.gather(*loads)
        await asyncio.sleep(seconds / 3)
        before = await work()
        await asyncio.sleep(seconds)
        triple, single = (now - then for then, now in zip(before, await work(), strict=True))
        assert not load.done(), load.exception()
        load.cancel()
        await asyncio.gather(load, return_exceptions=True)
        await observer.wait_until_idle()
        print(
            f"Weights 3 and 1, with prompts of {sizes[0]} and answers of {sizes[1]}: work in a "
            f"ratio of {triple / single:.2f}, and {(triple + single) / seconds:.0f} tokens/s in all"
        )


async def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tenants", description=description)
    parser.add_argument("rows", nargs="*", help=f"of {', '.join(CALLERS)} and shares; else all")
    parser.add_argument("--seconds", type=float, default=30, help="for each row")
    parser.add_argument("--no-fairness", action="store_true")
    options, port, folder = parser.parse_args(), free_port(), (OUT / "one-layer").resolve()
    rows = options.rows or [*CALLERS, "shares"]
    if unknown := set(rows) - {*CALLERS, "shares"}:
        parser.error(f"there is no row {min(unknown)}")
    write_one_layer_model(folder)
    gc.freeze()  # A collection of PyTorch's objects here would count as the server's delay.
    STEPS.write_text("")
    settings = {"model": str(folder), "port": port, "fairness": not options.no_fairness}
    command = [sys.executable, "-m", "benchmarks.tenants.server", json.dumps(settings)]
    env = {"PYTHONPATH": str(Path.cwd()), STEPS_FILE: str(STEPS)}
    print(f"On {hardware()}, in milliseconds:")
    async with (
        serving(command, port, OUT / "tenants.log", env),
        aiohttp.ClientSession(
            f"http://{HOST}:{port}",
            connector=aiohttp.TCPConnector(limit=0, force_close=True),
            timeout=aiohttp.ClientTimeout(total=GIVE_UP_S),
        ) as http,
    ):
        if names := [row for row in rows if row in CALLERS]:
            await beside_callers(Observer(http), port, names, options.seconds)
        if "shares" in rows:
            await shares(Observer(http), options.seconds)


if __name__ == "__main__":
    asyncio.run(main())
