"""The HTTP layer's own CPU time: the ASGI application alone, over a backend that costs nothing.

python -m benchmarks.http_layer
"""

import asyncio
import random
import statistics
import time
from pathlib import Path
from typing import Any

import orjson
from huggingface_hub import snapshot_download

from warmfleet.router.api.app import build_app
from warmfleet.router.api.tenants import Keyring
from warmfleet.router.backend import Job, Sources
from warmfleet.router.text.model import ServedModel
from warmfleet.worker.protocol import Output

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NUM_TOKENS = 2000


class Instant:
    """A backend and its one stream, which gives one token for each read."""

    max_model_len = 65536
    worker_id = "instant"
    sources = Sources()

    def __init__(self, tokens: list[int]) -> None:
        self._outputs = [[Output(0, 0, token)] for token in tokens]
        self.num_prompt_tokens = 0

    def submit(self, job: Job) -> "Instant":
        self.num_prompt_tokens = len(job.tokens)
        last = [Output(0, 0, 2, "stop")]
        self._left = iter([*self._outputs[: job.sampling.max_tokens - 1], last])
        return self

    async def read(self) -> list[Output]:
        return next(self._left)

    def count(self, num_tokens: int) -> None: ...

    async def close(self) -> None: ...


async def cpu_s(app: Any, **fields: Any) -> float:
    """The CPU time of one streamed chat completion, over all threads."""
    messages = [{"type": "http.request", "body": orjson.dumps({"stream": True, **fields})}]
    scope = {"type": "http", "method": "POST", "path": "/v1/chat/completions", "headers": []}

    async def receive() -> dict[str, Any]:
        return messages.pop() if messages else await asyncio.Future()

    async def send(message: dict[str, Any]) -> None:
        assert message.get("status", 200) == 200

    start = time.process_time()
    await app(scope, receive, send)
    return time.process_time() - start


async def main() -> None:
    model = ServedModel.load(Path(snapshot_download(MODEL, allow_patterns="*.json")), MODEL)
    words = [d.decode() for d in model.vocabulary.data if d[:1] == b" " and d[1:].isalpha()]
    rng = random.Random(0)

    def turn(num_words: int) -> list[dict[str, str]]:
        texts = ("".join(rng.choices(words, k=num_words)) for _ in range(2))
        return [
            {"role": r, "content": t} for r, t in zip(("assistant", "user"), texts, strict=True)
        ]

    backend: Any = Instant(model.tokenizer.encode("".join(rng.choices(words, k=NUM_TOKENS))))
    app = build_app(backend, model, Keyring())

    async def median(repeats: int, history: list[dict[str, str]], **fields: Any) -> float:
        times = [await cpu_s(app, messages=history + turn(10), **fields) for _ in range(repeats)]
        return statistics.median(times)

    print(f"a short request: {await median(300, [], max_tokens=1) * 1e3:.2f} ms")
    for name, stop in [
        ("a streamed token", []),
        ("with four stop strings", [" a!", "\n", "e!", "#"]),
    ]:
        seconds = await median(9, [], max_tokens=NUM_TOKENS, stop=stop)
        print(f"{name}: {seconds / NUM_TOKENS * 1e6:.1f} µs")
    history = [message for _ in range(64) for message in turn(245)]
    cold, warm = await median(1, history, max_tokens=1), await median(15, history, max_tokens=1)
    print(f"a chat of {backend.num_prompt_tokens} tokens in {len(history) + 2} messages:")
    print(f"  at first sight {cold * 1e3:.1f} ms, its next turn {warm * 1e3:.1f} ms")


if __name__ == "__main__":
    asyncio.run(main())
