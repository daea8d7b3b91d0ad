"""The heavy callers. Each runs in a process of its own, and repeats itself until it is ended."""

import asyncio
import os
import resource
import signal
import sys
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import cache
from itertools import count
from random import Random
from typing import Any

import aiohttp
import orjson

from benchmarks.servers import HOST

_seeds = count(os.getpid() << 20)


def tokens(length: int) -> list[int]:
    return Random(next(_seeds)).choices(range(100, 40_000), k=length)


class HeavyClient:
    def __init__(self, http: aiohttp.ClientSession, port: int) -> None:
        self.outcomes: Counter[str] = Counter()
        self._http, self._port = http, port

    async def post(self, body: bytes | dict[str, Any], patience_s: float | None = None) -> None:
        data = body if isinstance(body, bytes) else orjson.dumps({"ignore_eos": True, **body})
        self.outcomes["sent"] += 1
        try:
            async with (
                asyncio.timeout(patience_s),
                self._http.post("/v1/completions", data=data) as response,
            ):
                self.outcomes[str(response.status)] += 1
                async for _ in response.content.iter_any():
                    pass
            await asyncio.sleep(0 if response.ok else 0.5)
        except (TimeoutError, aiohttp.ClientError) as error:
            self.outcomes["left" if isinstance(error, TimeoutError) else "cut"] += 1

    async def hold(self, data: bytes) -> None:
        """Send these bytes and no more, until the server answers or closes."""
        self.outcomes["sent"] += 1
        with suppress(OSError):
            reader, writer = await asyncio.open_connection(HOST, self._port)
            writer.write(data)
            try:
                self.outcomes[(await reader.read(12))[9:].decode() or "cut"] += 1
            finally:
                writer.transport.abort()
        await asyncio.sleep(2)


@cache
def _unknown_keys() -> bytes:
    return orjson.dumps({"prompt": "a", **{f"{key:x}": 0 for key in range(700_000)}})


@cache
def _unfinished_body() -> bytes:
    head = b"POST /v1/completions HTTP/1.1\r\nHost: here\r\nAuthorization: Bearer heavy-key\r\n"
    return head + b"Content-Length: %d\r\n\r\n" % 2**23 + b" " * (2**23 - 1)


def _echo() -> dict[str, Any]:
    prompts = [tokens(4096) for _ in range(8)]
    return {"prompt": prompts, "n": 128, "echo": True, "logprobs": 0, "max_tokens": 1}


def _long_answers(num_prompts: int, **fields: Any) -> dict[str, Any]:
    return {"prompt": [tokens(20) for _ in range(num_prompts)], "max_tokens": 4000, **fields}


def _backlog(num_prompts: int, **fields: Any) -> dict[str, Any]:
    return {"prompt": [tokens(500) for _ in range(num_prompts)], "max_tokens": 16, **fields}


def _document() -> str:
    """100 KB, or about 25,000 tokens, of which all are new."""
    return f"{next(_seeds)}: " + "The quick brown fox jumps over the lazy dog again. " * 2000


def _regex(pattern: str, **fields: Any) -> dict[str, Any]:
    return {"prompt": tokens(20), "structured_outputs": {"regex": pattern}, **fields}


def _new_grammar() -> dict[str, Any]:
    random = Random(next(_seeds))
    words = (f"{random.getrandbits(48):x}" for _ in range(300))
    return _regex(f"(({'|'.join(words)}) ){{8}}", max_tokens=32)


# By name: how many run at once, and what each does.
CALLERS: dict[str, tuple[int, Callable[[HeavyClient], Awaitable[None]]]] = {
    "echo": (1, lambda it: it.post(_echo())),
    "choices": (1, lambda it: it.post(_long_answers(2, n=128, stream=True))),
    "priority": (4, lambda it: it.post(_backlog(100, priority=-1_000_000))),
    "long-prompt": (1, lambda it: it.post({"prompt": tokens(30_000), "max_tokens": 1})),
    "spaces": (14, lambda it: it.post({"prompt": " " * 2_000_000}, patience_s=5)),
    "unknown-keys": (1, lambda it: it.post(_unknown_keys())),
    "unfinished-bodies": (60, lambda it: it.hold(_unfinished_body())),
    "logprobs": (1, lambda it: it.post(_long_answers(1, n=128, logprobs=20))),
    "regex": (1, lambda it: it.post(_regex(r"(.|\n)*a(.|\n){200}z", n=16, max_tokens=500))),
    "grammars": (100, lambda it: it.post(_new_grammar())),
    "silent": (4100, lambda it: it.hold(b"")),
    "retention": (
        1,
        lambda it: it.post(
            {"prompt": tokens(4000), "max_tokens": 1, "prompt_cache_retention": "24h"}
        ),
    ),
    "burst": (400, lambda it: it.post(_backlog(1))),
    "agents": (300, lambda it: it.post({"prompt": _document(), "max_tokens": 100})),
}


async def main(name: str, port: int) -> None:
    at_once, act = CALLERS[name]
    ended = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, ended.set)
    async with aiohttp.ClientSession(
        f"http://{HOST}:{port}",
        headers={"Authorization": "Bearer heavy-key"},
        connector=aiohttp.TCPConnector(limit=0),
        timeout=aiohttp.ClientTimeout(),
    ) as http:
        client = HeavyClient(http, port)

        async def repeat() -> None:
            while True:
                await act(client)

        tasks = [asyncio.create_task(repeat()) for _ in range(at_once)]
        print(flush=True)  # It has begun.
        await ended.wait()
        assert not any(task.done() for task in tasks), "a caller has failed"
        print(", ".join(f"{n} {outcome}" for outcome, n in client.outcomes.items()), flush=True)
        os._exit(0)


if __name__ == "__main__":
    os.nice(19)  # A real one would have a machine of its own.
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    asyncio.run(main(sys.argv[1], int(sys.argv[2])))
