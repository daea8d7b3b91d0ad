"""Send sessions to an OpenAI-compatible server and note when each piece of an answer arrives."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

import aiohttp
import orjson

from warmfleet.cluster.commands.bench.loads import Session
from warmfleet.cluster.commands.remote import Remote, RemoteError, describe_refusal

MAX_EVENT_BYTES = 1 << 20


@dataclass
class TimedReply:
    """One request, as the client saw it. Token counts are the server's own, from `usage`."""

    sent_s: float
    ended_s: float = 0.0
    chunks_s: list[float] = field(default_factory=list)  # When each piece of text arrived.
    prompt_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int | None = None  # None if the server did not say.
    finished: bool = False
    error: str | None = None


@dataclass(frozen=True)
class Client:
    http: aiohttp.ClientSession
    url: str
    model: str
    ignore_eos: bool

    async def play(
        self,
        sessions: Iterable[Session],
        concurrency: int,
        on_answer: Callable[[], object] = lambda: None,
    ) -> list[TimedReply]:
        """Run each session at its time, or as soon after as fewer than `concurrency` run."""
        answers: list[TimedReply] = []
        room = asyncio.Semaphore(concurrency)

        async def run(session: Session) -> None:
            async for answer in self._converse(session):
                answers.append(answer)
                on_answer()
            room.release()

        start_s = perf_counter()
        async with asyncio.TaskGroup() as group:
            for session in sessions:
                await asyncio.sleep(start_s + session.start_s - perf_counter())
                await room.acquire()
                group.create_task(run(session))
        return answers

    async def _converse(self, session: Session) -> AsyncIterator[TimedReply]:
        messages = [{"role": "system", "content": session.system}] if session.system else []
        for prompt in session.prompts:
            messages.append({"role": "user", "content": prompt})
            if session.system is None:
                answer, text = await self._ask("completions", session, prompt=prompt)
            else:
                answer, text = await self._ask("chat/completions", session, messages=messages)
            messages.append({"role": "assistant", "content": text})
            yield answer

    async def _ask(self, route: str, session: Session, **prompt: object) -> tuple[TimedReply, str]:
        body = {
            "model": self.model,
            "max_tokens": session.output_tokens,
            "temperature": 0,
            "stream": True,
            "stream_options": {"include_usage": True},
            **({"ignore_eos": True} if self.ignore_eos else {}),
            **prompt,
        }
        data = orjson.dumps(body)
        answer, pieces = TimedReply(perf_counter()), list[str]()
        try:
            async with self.http.post(f"{self.url}/v1/{route}", data=data) as response:
                await _read(response, answer, pieces)
        except RemoteError as error:
            answer.error = str(error)
        except TimeoutError:
            answer.error = f"no whole answer within {self.http.timeout.total:g} s"
        except aiohttp.ClientError as error:
            answer.error = f"the connection failed ({type(error).__name__})"
        except (ValueError, LookupError, TypeError, AttributeError):
            answer.error = "the stream is not in OpenAI's format"
        answer.ended_s = perf_counter()
        return answer, "".join(pieces)


@asynccontextmanager
async def connect(
    remote: Remote, model: str | None = None, *, ignore_eos: bool = True, timeout_s: float = 600
) -> AsyncIterator[Client]:
    """Open a client for `model`, or for the first model that the server lists."""
    if model is None:
        listing = await remote.get("/v1/models")
        try:
            model = listing["data"][0]["id"]
        except (LookupError, TypeError):
            raise RemoteError(f"{remote.url} lists no model: name one with --model") from None
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2),  # Servers close at 5 s.
        headers={**remote.headers, "Content-Type": "application/json"},
        timeout=aiohttp.ClientTimeout(total=timeout_s),
    ) as http:
        yield Client(http, remote.url, model, ignore_eos)


async def _read(response: aiohttp.ClientResponse, answer: TimedReply, pieces: list[str]) -> None:
    if response.status != 200:
        body = await response.content.read(MAX_EVENT_BYTES)
        raise RemoteError(describe_refusal(f"HTTP {response.status}", body))
    rest = b""
    async for data in response.content.iter_any():
        now_s = perf_counter()
        *lines, rest = (rest + data).split(b"\n")
        if len(rest) > MAX_EVENT_BYTES:
            raise RemoteError(f"an event is longer than {MAX_EVENT_BYTES:,} bytes")
        for line in lines:
            if line.startswith(b"data:") and (event := line[5:].strip()) != b"[DONE]":
                _take(orjson.loads(event), now_s, answer, pieces)
    if not answer.finished:
        raise RemoteError("the stream ended before the answer did")
    if not answer.prompt_tokens:
        raise RemoteError("the stream had no usage")


def _take(event: dict[str, Any], now_s: float, answer: TimedReply, pieces: list[str]) -> None:
    if event.get("error"):
        raise RemoteError(describe_refusal("in the stream", orjson.dumps(event)))
    for choice in event.get("choices") or ():
        delta = choice.get("delta") or {}
        if text := choice.get("text") or delta.get("content"):
            pieces.append(text)
        answer.finished |= bool(choice.get("finish_reason"))
        # A chunk with only a role is no token. An answer with no text at all starts at its end.
        thought = delta.get("reasoning_content") or delta.get("reasoning")
        if text or thought or (answer.finished and not answer.chunks_s):
            answer.chunks_s.append(now_s)
    if usage := event.get("usage"):
        answer.prompt_tokens = int(usage["prompt_tokens"])
        answer.output_tokens = int(usage["completion_tokens"])
        cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
        answer.cached_tokens = None if cached is None else int(cached)
