"""Times answers. Each prompt is cached first, under a salt that has no answer to draft from."""

import asyncio
from itertools import islice
from time import perf_counter
from typing import Any, NamedTuple
from uuid import uuid4

import orjson

from benchmarks.drafts.tasks import Body
from warmfleet.cluster.commands.bench.client import Client

MAX_TOKENS = 1024


class Timed(NamedTuple):
    tokens_per_s: float
    has_ended: bool  # By itself
    text: str


async def time_alone(client: Client, body: Body) -> Timed:
    """From sending the request to the end of its answer."""
    body = await _prime(client, body)
    start_s = perf_counter()
    reply = await _post(client, body)
    seconds, [choice] = perf_counter() - start_s, reply["choices"]
    calls = [call["function"]["arguments"] for call in choice["message"].get("tool_calls") or ()]
    text = "".join([choice["message"].get("content") or "", *calls])
    rate = reply["usage"]["completion_tokens"] / seconds
    return Timed(rate, choice["finish_reason"] != "length", text)


async def time_together(client: Client, bodies: list[Body]) -> float:
    """Tokens a second until a quarter of the answers have ended, so that the batch stays full."""
    bodies = await asyncio.gather(*(_prime(client, body) for body in bodies))
    counts = [0] * len(bodies)

    async def stream(index: int) -> None:
        options = {"include_usage": True, "continuous_usage_stats": True}
        body = bodies[index] | {"stream": True, "stream_options": options, "tool_stream": True}
        async with client.http.post(_url(client), json=body) as response:
            response.raise_for_status()
            async for line in response.content:
                if line.startswith(b"data: {"):
                    counts[index] = orjson.loads(line[5:])["usage"]["completion_tokens"]

    start_s, streams = perf_counter(), [asyncio.create_task(stream(i)) for i in range(len(bodies))]
    for ending in islice(asyncio.as_completed(streams), max(len(bodies) // 4, 1)):
        await ending
    rate = sum(counts) / (perf_counter() - start_s)
    for task in streams:
        task.cancel()
    await asyncio.sleep(1)  # The server drops the rest.
    return rate


async def _prime(client: Client, body: Body) -> Body:
    fixed = {"model": client.model, "temperature": 0, "max_tokens": MAX_TOKENS}
    body = body | fixed | {"cache_salt": uuid4().hex}
    # A call that is cut short is an error to some servers. They have read the prompt all the same.
    async with client.http.post(_url(client), json=body | {"max_tokens": 1}) as response:
        await response.read()
    return body


async def _post(client: Client, body: Body) -> Any:
    async with client.http.post(_url(client), json=body) as response:
        if response.status != 200:
            raise RuntimeError(f"HTTP {response.status}: {(await response.text())[:300]}")
        return await response.json()


def _url(client: Client) -> str:
    return f"{client.url}/v1/chat/completions"
