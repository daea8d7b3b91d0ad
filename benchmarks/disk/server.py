"""A one-worker server for the disk benchmarks, and what they do to its files."""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from random import Random
from time import perf_counter
from typing import Any, NamedTuple

from benchmarks.servers import HOST, OUT, WARMFLEET, serving
from warmfleet.cluster.commands.bench.client import Client, connect
from warmfleet.cluster.commands.remote import Remote
from warmfleet.cluster.local.private_ray import free_port


class Completion(NamedTuple):
    seconds: float
    choice: dict[str, Any]  # Its text and logprobs
    disk_tokens: int


class DiskServer(NamedTuple):
    remote: Remote
    client: Client
    start_s: float  # How long it took to become healthy

    async def complete(self, prompt: list[int], max_tokens: int, **fields: object) -> Completion:
        body = {"prompt": prompt, "max_tokens": max_tokens, "temperature": 0, "logprobs": 0}
        url, started_s = f"{self.remote.url}/v1/completions", perf_counter()
        async with self.client.http.post(url, json=body | fields) as response:
            response.raise_for_status()
            answer = await response.json()
        sources = answer["usage"]["prompt_tokens_details"]["sources"]
        return Completion(perf_counter() - started_s, answer["choices"][0], sources["disk"])

    async def worker(self) -> dict[str, Any]:
        (worker,) = (await self.remote.get("/stats"))["workers"]
        return worker


@asynccontextmanager
async def disk_server(
    model: Path, cache_tokens: int, disk: Path | None = None, gib: float = 0
) -> AsyncIterator[DiskServer]:
    port, started_s = free_port(), perf_counter()
    command = [WARMFLEET, "serve", model, "--port", port, "--cache-tokens", cache_tokens]
    command += [
        "--draft-tokens",
        0,
        *(["--disk-cache", disk, "--disk-cache-gib", gib] * bool(disk)),
    ]
    remote = Remote(f"http://{HOST}:{port}")
    async with serving(command, port, OUT / f"disk-{'on' if disk else 'off'}.log"):
        start_s = perf_counter() - started_s
        async with connect(remote) as client:
            yield DiskServer(remote, client, start_s)


def token_ids(seed: object, length: int) -> list[int]:
    return Random(str(seed)).choices(range(100, 30_000), k=length)


def drop_page_cache(folder: Path) -> None:
    """Make the next read of these files go to the device."""
    os.sync()
    for path in folder.rglob("*.kv"):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
