"""Start a server for a benchmark on loopback, and leave none of its processes behind."""

import asyncio
import os
import platform
import re
import signal
import subprocess
import sys
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from statistics import median
from time import perf_counter

import aiohttp
import psutil

VECTOR_FLAGS = ("amx_bf16", "avx512_bf16", "avx512f", "avx2")  # The best first
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
HOST = "127.0.0.1"
PEERS = Path.home() / ".cache" / "warmfleet" / "peers"
OUT = Path("build") / "bench"
WARMFLEET = Path(sys.executable).with_name("warmfleet")
START_TIMEOUT_S = 1200
STOP_TIMEOUT_S = 30
NO_OUTSIDE_CALLS = {"HF_HUB_OFFLINE": "1", "VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1"}

Command = Sequence[object]


def download(model: str) -> Path:
    from huggingface_hub import snapshot_download

    if Path(model).is_dir():
        return Path(model).resolve()
    patterns = ["*.json", "*.txt", "model*.safetensors", "*.jinja"]
    return Path(snapshot_download(model, allow_patterns=patterns))


def run(*command: object) -> None:
    subprocess.run([str(part) for part in command], check=True, stdout=sys.stderr)


def note(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def spread(values: Sequence[float], digits: int) -> str:
    """The median and the range."""
    low, middle, high = (f"{pick(values):.{digits}f}" for pick in (min, median, max))
    return f"{middle} ({low} to {high})"


def cores() -> list[int]:
    return sorted(os.sched_getaffinity(0))


def hardware() -> str:
    described = Path("/proc/cpuinfo").read_text()
    name = re.search(r"model name\s*: (.*)", described)
    best = [f" ({flag})" for flag in VECTOR_FLAGS if flag in described.split()][:1]
    return "".join([f"{len(cores())} cores of {name[1] if name else platform.machine()}", *best])


def family(pid: int) -> list[psutil.Process]:
    parent = psutil.Process(pid)
    return [parent, *parent.children(recursive=True)]


@asynccontextmanager
async def serving(
    command: Command, port: int, log: Path, env: Mapping[str, str] | None = None
) -> AsyncIterator[int]:
    """Run `command` until the block ends. Enter, with its process id, once /health is green."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Unwind, as for Ctrl-C.
    log.parent.mkdir(parents=True, exist_ok=True)
    with log.open("w") as output:
        process = subprocess.Popen(
            [str(part) for part in command],
            env={**os.environ, **NO_OUTSIDE_CALLS, **(env or {})},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    try:
        await _wait_for_health(process, port, log)
        yield process.pid
    finally:
        _stop(process)


async def _wait_for_health(process: subprocess.Popen[bytes], port: int, log: Path) -> None:
    deadline_s = perf_counter() + START_TIMEOUT_S
    async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=5)) as http:
        while process.poll() is None and perf_counter() < deadline_s:
            with suppress(aiohttp.ClientError, TimeoutError):
                async with http.get(f"http://{HOST}:{port}/health") as response:
                    if response.status == 200:
                        return
            await asyncio.sleep(0.1)
    raise RuntimeError(f"the server did not start: see {log}")


def _stop(process: subprocess.Popen[bytes]) -> None:
    if process.poll() is not None:
        return
    members = family(process.pid)
    process.send_signal(signal.SIGTERM)
    with suppress(subprocess.TimeoutExpired):
        process.wait(STOP_TIMEOUT_S)
    for member in members:
        with suppress(psutil.NoSuchProcess):
            member.kill()
    process.wait()
