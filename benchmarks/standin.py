"""Servers whose model computes nothing, so that all that is left to measure is the serving.

Both give a first token at once, and then one token to every stream at each step. One is the whole
of warmfleet over an empty runner; the other is a bare HTTP server, to put other routers before.
"""

import asyncio
import sys
import time
from collections.abc import Sequence
from typing import Any

import orjson
from aiohttp import web

from benchmarks.servers import HOST
from warmfleet.worker.config import EngineConfig
from warmfleet.worker.engine import Engine
from warmfleet.worker.protocol import Sampling
from warmfleet.worker.step import STATELESS, Drawn, Place, Step, StepResult

STEP_S = 0.025  # About what a step takes on a GPU with a large batch.
CACHE_TOKENS = 1 << 18
TOKEN, TEXT = 260, " the"  # The same, in SmolLM2's vocabulary.


class EmptyRunner:
    num_host_blocks = 0
    overlaps = False
    state_shape = STATELESS

    def __init__(self, num_blocks: int) -> None:
        self.num_blocks = num_blocks

    def ready(self, sampling: Sampling) -> bool:
        return True

    def launch(self, step: Step) -> None:
        self._step = step

    def collect(self) -> StepResult:
        spans = self._step.spans
        if all(span.draws and span.start >= span.draws[0].num_prompt_tokens for span in spans):
            time.sleep(STEP_S)
        return StepResult([Drawn(TOKEN)] * sum(len(span.draws) for span in spans), [])

    def release(self, sequence_id: int) -> None:
        pass

    def read_blocks(self, places: Sequence[Place]) -> bytes:
        return b""

    def write_blocks(self, block_ids: Sequence[int], data: bytes) -> None:
        pass


def build_engine(config: EngineConfig) -> Engine:
    return Engine(config.scheduler, EmptyRunner(CACHE_TOKENS // config.scheduler.block_size))


def serve_warmfleet(port: int, folder: str) -> None:
    from warmfleet.cluster.local import launch
    from warmfleet.cluster.settings import parse_settings

    settings = parse_settings({"model": folder, "port": port, "device": "cpu"})
    launch.serve(settings, "benchmarks.standin:build_engine")


def serve_http(port: int) -> None:
    import uvloop

    async def health(request: web.Request) -> web.Response:
        return web.json_response({})

    app = web.Application(client_max_size=1 << 24)
    app.add_routes([web.get("/health", health), web.post("/v1/chat/completions", _chat)])
    web.run_app(app, host=HOST, port=port, access_log=None, loop=uvloop.new_event_loop())


async def _chat(request: web.Request) -> web.StreamResponse:
    body = orjson.loads(await request.read())
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await response.prepare(request)
    for _ in range(body["max_tokens"] - 1):
        await response.write(_event(choices=[{"index": 0, "delta": {"content": TEXT}}]))
        await asyncio.sleep(STEP_S - time.monotonic() % STEP_S)
    last = {"index": 0, "delta": {"content": TEXT}, "finish_reason": "length"}
    num_words = sum(message["content"].count(" ") for message in body["messages"])
    usage = {"prompt_tokens": num_words, "completion_tokens": body["max_tokens"]}
    await response.write_eof(_event(choices=[last], usage=usage) + b"data: [DONE]\n\n")
    return response


def _event(**fields: Any) -> bytes:
    head = {"id": f"chatcmpl-{0:032}", "object": "chat.completion.chunk", "model": "stand-in"}
    return b"data: " + orjson.dumps({**head, "created": int(time.time()), **fields}) + b"\n\n"


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["warmfleet", port, folder]:
            serve_warmfleet(int(port), folder)
        case ["http", port]:
            serve_http(int(port))
        case _:
            sys.exit("usage: python -m benchmarks.standin (warmfleet PORT FOLDER | http PORT)")
