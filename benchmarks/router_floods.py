"""What a heavy caller costs the others in the router alone, over a backend that costs little.

python -m benchmarks.router_floods [NAME ...]

Each flood gets a fresh router, in a process of its own. Beside it, another tenant sends chats of
4 KB and asks for /health.
"""

import asyncio
import gc
import multiprocessing
import random
import socket
import sys
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import orjson
import psutil
import uvicorn
from huggingface_hub import snapshot_download

from warmfleet.router.api.app import build_app
from warmfleet.router.api.tenants import Keyring
from warmfleet.router.backend import Job, Sources
from warmfleet.router.text.model import ServedModel
from warmfleet.worker.protocol import Output, PromptScores, Score

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FLOOD_S = 6.0
STEP_S = 0.01
CHAT, COMPLETE = "/v1/chat/completions", "/v1/completions"


class Stepping:
    """A stream that gives each choice a token at every step."""

    worker_id = "stepping"

    def __init__(self, job: Job) -> None:
        self.sources = Sources(new=len(job.tokens))
        self._job, self._num_made = job, 0
        self._scored_until = len(job.tokens) if job.prompt_logprobs is None else 1

    def _score(self) -> Score | None:
        num_top = self._job.sampling.logprobs
        if num_top is None:
            return None
        return Score(-random.random(), [(1000 + rank, -random.random()) for rank in range(num_top)])

    async def read(self) -> list[Any]:
        await asyncio.sleep(STEP_S)
        job, start = self._job, self._scored_until
        if start < len(job.tokens):
            self._scored_until = min(start + 512, len(job.tokens))
            return [PromptScores(0, start, [self._score()] * (self._scored_until - start))]  # type: ignore[list-item]
        self._num_made += 1
        finish = "length" if self._num_made >= job.sampling.max_tokens else None
        score = self._score()
        return [Output(0, choice, 1000, finish, score) for choice in range(job.n)]  # type: ignore[arg-type]

    def count(self, num_tokens: int) -> None: ...

    async def close(self) -> None: ...


class SteppingBackend:
    max_model_len = 2**17
    healthy = True
    submit = Stepping


def serve(listener: socket.socket) -> None:
    model = ServedModel.load(Path(snapshot_download(MODEL, allow_patterns="*.json")), MODEL)
    backend: Any = SteppingBackend()
    app = build_app(backend, model, Keyring.parse("a tenant=heavy, b tenant=light"))
    gc.freeze()  # As Serve does.
    uvicorn.Server(uvicorn.Config(app, lifespan="off", log_level="error")).run([listener])


def prose(num_words: int) -> str:
    words = ["the", "of", "river", "house", "green", "quickly", "and", "tower,", "stone.", "light"]
    return " ".join(random.choices(words, k=num_words))


def chat(text: str, **fields: Any) -> dict[str, Any]:
    return {"messages": [{"role": "user", "content": text}], "max_tokens": 1, **fields}


def wide_schema(number: int) -> dict[str, Any]:
    members = {f"p{number}_{index}": {"type": "string"} for index in range(2000)}
    return {"type": "object", "properties": members}


def agent(number: int) -> dict[str, Any]:
    """All agents share 100,000 tokens of history, so that the flood is not one of tokenizing."""
    random.seed(0)
    history = [{"role": ("user", "assistant")[i % 2], "content": prose(420)} for i in range(200)]
    return {"messages": [*history, {"role": "user", "content": f"{number}"}], "max_tokens": 9999}


Flood = tuple[int, str, Callable[[int], dict[str, Any]]]  # Connections, the path, and each's body.
FLOODS: dict[str, Flood] = {
    "echo": (
        *(1, COMPLETE),
        lambda _: (
            {"prompt": [[1000] * 4096] * 8, "n": 128, "echo": True, "logprobs": 0}
            | {"max_tokens": 1}
        ),
    ),
    "spaces": (14, CHAT, lambda _: chat(" " * 2_000_000)),
    "keys": (4, CHAT, lambda _: chat("Hi") | {f"{key:x}": 0 for key in range(700_000)}),
    "fewer-keys": (4, CHAT, lambda _: chat("Hi") | {f"{key:x}": 0 for key in range(130_000)}),
    "unfinished": (60, CHAT, lambda _: chat("a" * 8_000_000)),
    "logprobs": (
        2,
        CHAT,
        lambda _: chat("Hi", logprobs=True, top_logprobs=20, n=128, max_tokens=200),
    ),
    "grammars": (100, CHAT, lambda number: chat("Hi", guided_json=wide_schema(number))),
    "blocks": (
        *(8, "/v1/messages"),
        lambda _: {
            "messages": [{"role": "user", "content": [{"type": "text", "text": "a"}] * 60_000}]
        },
    ),
    "batches": (8, COMPLETE, lambda _: {"prompt": [[1000] * 5000] * 256, "max_tokens": 1}),
    "tokenize": (8, "/tokenize", lambda _: {"prompt": prose(250_000), "return_token_strs": True}),
    "agents": (300, CHAT, agent),
}


async def ask(port: int, key: str, path: str, body: bytes = b"", num_missing: int = 0) -> int:
    """Send one request, read all of its response, and return the status."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    head = f"{'POST' if body else 'GET'} {path} HTTP/1.1\r\nhost: x\r\nx-api-key: {key}\r\n"
    head += f"connection: close\r\ncontent-length: {len(body) + num_missing}\r\n\r\n"
    try:
        writer.write(head.encode())
        for at in range(0, len(body), 2**16):
            writer.write(body[at : at + 2**16])
            await writer.drain()
        status = int((await reader.readline()).split()[1])
        while await reader.read(2**20):
            pass
        return status
    except (ConnectionError, IndexError):
        return 0  # Refused before the body's end.
    finally:
        writer.transport.abort()


def flood(port: int, name: str, pipe: Any) -> None:
    """Each connection asks again when it has an answer, or a second after a 429."""
    num_connections, path, make_body = FLOODS[name]
    is_varied = name in ("grammars", "agents")
    bodies = [orjson.dumps(make_body(it)) for it in range(num_connections if is_varied else 1)]
    statuses: Counter[int] = Counter()

    async def repeat(body: bytes) -> None:
        while True:
            status = await ask(port, "a", path, body, num_missing=name == "unfinished")
            statuses[status] += 1
            await asyncio.sleep(status in (0, 429))

    async def run() -> None:
        tasks = [
            asyncio.create_task(repeat(bodies[i % len(bodies)])) for i in range(num_connections)
        ]
        await asyncio.wait(tasks, timeout=FLOOD_S)

    pipe.send("begun")
    asyncio.run(run())
    pipe.send(dict(statuses))


async def probe(port: int, router: psutil.Process, seconds: float) -> tuple[str, int]:
    """The light tenant's times, and the router's largest size."""
    chats, healths, most_bytes, end_s = list[float](), list[float](), 0, time.monotonic() + seconds
    while time.monotonic() < end_s:
        body = orjson.dumps(chat(prose(700), stream=True))
        for times, request in ((chats, (CHAT, body)), (healths, ("/health", b""))):
            started_s = time.monotonic()
            assert await ask(port, "b", *request) == 200
            times.append(1000 * (time.monotonic() - started_s))
        most_bytes = max(most_bytes, router.memory_info().rss)
        await asyncio.sleep(0.01)
    chats.sort()
    chat_times = f"chat {chats[len(chats) // 2]:.0f} ms, at most {chats[-1]:.0f}"
    return f"{chat_times}; /health at most {max(healths):.0f} ms", most_bytes


def measure(name: str) -> None:
    with socket.create_server(("127.0.0.1", 0), backlog=1024) as listener:
        port = listener.getsockname()[1]
        server = multiprocessing.Process(target=serve, args=(listener,), daemon=True)
        server.start()
    router, (ours, theirs) = psutil.Process(server.pid), multiprocessing.Pipe()
    asyncio.run(probe(port, router, 0.01))
    alone, base_bytes = asyncio.run(probe(port, router, 1))
    multiprocessing.Process(target=flood, args=(port, name, theirs), daemon=True).start()
    ours.recv()
    beside, most_bytes = asyncio.run(probe(port, router, FLOOD_S))
    statuses = ours.recv()
    time.sleep(0.5)
    after = f"CPU {router.cpu_percent(0.5):.0f}% after it left"
    print(f"{name}: {beside}; +{(most_bytes - base_bytes) >> 20} MiB; {after}; got {statuses}")
    print(f"  alone: {alone}", flush=True)
    server.kill()


if __name__ == "__main__":
    for name in sys.argv[1:] or FLOODS:
        measure(name)
