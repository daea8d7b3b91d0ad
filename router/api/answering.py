"""Answers one query: tokenizes it, admits it, submits it, and streams or collects the reply."""

import asyncio
import time
from array import array
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from dataclasses import replace
from itertools import chain, pairwise

from warmfleet.router.api.collector import Collector
from warmfleet.router.api.commons import INLINE_BYTES, Portion
from warmfleet.router.api.events import PackedLogprobs, Writer
from warmfleet.router.api.generation import (
    Generation,
    News,
    bytes_in_flight,
    check_echo,
    check_prompt,
    check_query,
    make_job,
    make_sampling,
)
from warmfleet.router.api.memory import weigh
from warmfleet.router.api.omissions import as_header
from warmfleet.router.api.prompts import Prompt, encode_chat, encode_plain
from warmfleet.router.api.query import Chat, Query
from warmfleet.router.api.tenants import ANYONE
from warmfleet.router.api.wire import PART_BYTES, HttpWire
from warmfleet.router.backend import Accounts, Backend, Permit, Refusal
from warmfleet.router.text.long_json import dump_in_parts
from warmfleet.router.text.model import ServedModel
from warmfleet.router.threads import stop_if_abandoned

Store = Callable[[], Coroutine[None, None, None]]

IDLE_S = 10.0  # The longest that a stream is silent, and that its status waits for a refusal.
TEND_S = 1.0  # How often a stream is checked for a reader that has fallen behind.
LINGER_S = 0.05  # The longest that a response's last bytes wait for it to be stored.
INLINE_EVENTS = 1024  # A longer answer is worded on a thread, and sent in parts.
INLINE_HASHED = 8192  # Hashing the blocks of this many tokens takes about 0.3 ms.
WEIGHING_BYTES = 4096  # A stream reports its growth in these steps, and not at each token.
LISTED_TOKENS = 2048  # A request with more keeps them in arrays, at four bytes each.

_afterwork: set[asyncio.Task[None]] = set()  # The event loop holds tasks only weakly.


class Answering:
    def __init__(
        self,
        wire: HttpWire,
        portion: Portion,
        model: ServedModel,
        query: Query,
        writer: Writer,
    ) -> None:
        self._wire = wire
        self._entry = wire.entry
        self._caller = wire.entry.caller or ANYONE
        self._portion = portion
        self._model = model
        self._query = query
        self._writer = writer
        self._generation = Generation(model, query, portion.compute)
        self._permit: Permit | None = None
        self._sending = asyncio.Lock()
        self._next_weighing = 0

    async def run(self, backend: Backend, accounts: Accounts | None, store: Store | None) -> None:
        """`store` is started once the response is whole."""
        tender = asyncio.create_task(self._tend()) if self._query.options.stream else None
        try:
            await self._submit(backend, accounts)
            ending = await (self._stream() if tender else self._collect())
            if store is not None:
                storing, deadline_s = asyncio.create_task(store()), time.monotonic() + LINGER_S
                _afterwork.add(storing)
                storing.add_done_callback(_afterwork.discard)
        finally:
            if tender:
                tender.cancel()
            await self._close()
        if store is not None:
            await asyncio.wait([storing], timeout=max(deadline_s - time.monotonic(), 0))
        if not isinstance(ending, bytes):
            await self._wire.respond_in_parts(self._in_parts(ending), "application/json")
        elif tender:
            await self._wire.write(ending, is_last=True)
        else:
            await self._wire.respond(ending)

    async def _submit(self, backend: Backend, accounts: Accounts | None) -> None:
        model, query, portion = self._model, self._query, self._portion
        headers = self._wire.response_headers
        check_query(model, query)
        limit = backend.max_model_len
        chat = query.prompt if isinstance(query.prompt, Chat) else None
        if chat and chat.tools:  # References let a small schema stand for a long text.
            portion.expect(INLINE_BYTES + 1)
        prompts, num_bytes = await portion.compute(self._encode, limit)
        portion.hold("body", num_bytes)
        self._entry.prompt_tokens = num_tokens = sum(len(prompt.tokens) for prompt in prompts)
        if query.echo:
            portion.expect(4 * num_tokens * query.options.n * (1 + (query.logprobs or 0)))
        if chat and (chat.ignored or prompts[0].ignored):
            headers["x-warmfleet-ignored"] = await portion.translate(
                as_header, chain(chat.ignored, prompts[0].ignored)
            )
        unenforced: set[str] = set()
        shape = (prompts[0].tail, chat.tools if chat else None, query.structure)
        if grammar := await model.markup.grammar(*shape, unenforced, portion.compile):
            headers["x-warmfleet-unenforced"] = as_header(unenforced)
            portion.hold("grammar", len(grammar))
        if accounts is not None:
            self._permit = await accounts.admit(self._caller, num_tokens)
            headers.update(self._permit.headers)
        for index, prompt in enumerate(prompts):
            if index:
                await asyncio.sleep(0)
            sampling = make_sampling(model, query, limit - len(prompt.tokens), grammar)
            job = make_job(self._entry.id, self._caller, query, prompt, sampling)
            if len(job.tokens) > INLINE_HASHED and hasattr(backend, "prepare"):
                job = await portion.compute(backend.prepare, job)
            self._generation.submit(backend, [job], [prompt])

    def _encode(self, limit: int) -> tuple[list[Prompt], int]:
        """Tokenize the prompts, and let go of their texts. Also weighs what is still held."""
        model, query, options = self._model, self._query, self._query.options
        prompts, num_tokens = [], 0
        for source in [query.prompt] if isinstance(query.prompt, Chat) else query.prompt:
            stop_if_abandoned()
            if isinstance(source, Chat):
                scope = (self._caller.namespace, options.cache_salt)
                arguments = (limit, scope if options.cache_prompt else None, query.breakpoints)
                prompt = encode_chat(model, source, *arguments)
            else:
                prompt = encode_plain(model, source, limit, query.add_special_tokens)
            check_prompt(model, query, prompt, limit)
            if (num_tokens := num_tokens + len(prompt.tokens)) > LISTED_TOKENS:
                text = prompt.text if query.echo else None
                prompt = replace(prompt, tokens=array("I", prompt.tokens), text=text)
            prompts.append(prompt)
        check_echo(query, prompts)
        query.forget_prompt()
        num_bytes = sum(bytes_in_flight(prompt, options.n) for prompt in prompts)
        return prompts, num_bytes + (weigh(query) if self._portion.is_large else 0)

    async def _read(self) -> News:
        generation, entry = self._generation, self._entry
        spent = generation.usage.completion_tokens
        news = await generation.read()
        if self._permit is not None:
            self._permit.spend(generation.usage.completion_tokens - spent)
        if entry.first_token_s is None and generation.usage.completion_tokens:
            entry.first_token_s = time.monotonic() - entry.arrived_s
        if generation.num_bytes > self._next_weighing:
            self._next_weighing = generation.num_bytes + WEIGHING_BYTES
            self._portion.hold("generation", generation.num_bytes)
        return news

    async def _close(self) -> None:
        generation, entry = self._generation, self._entry
        if sources := generation.sources():
            entry.sources, entry.worker = sources, generation.worker_id
            entry.output_tokens = generation.usage.completion_tokens
        entry.queue_s = generation.queue_s()
        try:
            if self._permit is not None:
                self._permit.close((entry.prompt_tokens or 0) - generation.admitted_tokens())
        finally:
            await generation.close()

    async def _stream(self) -> bytes:
        """Send all but the last bytes, and return those."""
        generation, writer, usage = self._generation, self._writer, self._generation.usage
        news = await self._read()
        self._wire.response_headers["x-warmfleet-worker"] = generation.worker_id
        await self._push(b"")
        while True:
            data = b""
            if generation.has_echoed:
                async for part in self._in_parts(self._word_echoes(news)):
                    await self._push(part)
            else:
                for choice, events in news.items():
                    data += writer.stream(choice, events, usage)
            if generation.finished:
                return data + writer.end(usage)
            if data:
                await self._push(data)
            news = await self._read()

    def _word_echoes(self, news: News) -> Iterator[bytes]:
        """The logprobs of a long prompt take several chunks."""
        for choice, events in news.items():
            cuts = [at for at, event in enumerate(events) if type(event) is PackedLogprobs][1:]
            for start, stop in pairwise([0, *cuts, len(events)]):
                yield self._writer.stream(choice, events[start:stop], self._generation.usage)

    async def _tend(self) -> None:
        """Charge for what piles up behind a slow reader, and break a stream's long silence.

        Proxies and clients give up on a stream that waits in a queue or holds back a call.
        """
        wire, generation = self._wire, self._generation
        while True:
            await asyncio.sleep(pause_s := min(TEND_S, IDLE_S))
            is_behind = self._sending.locked()
            try:
                self._portion.hold("unread", generation.max_unread_bytes() if is_behind else 0)
            except Refusal as refusal:
                return wire.interrupt(refusal)
            if not is_behind and time.monotonic() + pause_s >= wire.last_sent_s + IDLE_S:
                await self._push(self._writer.idle(generation.usage))

    async def _push(self, data: bytes) -> None:
        """Send more of a stream, after its status if that has not gone yet."""
        wire = self._wire
        async with self._sending:
            if not wire.has_started:
                wire.word_failure = self._writer.fail
                headers = {"cache_control": "no-cache", "x_accel_buffering": "no"}
                await wire.start(200, "text/event-stream", **headers)
            if data:
                await wire.write(data)

    async def _collect(self) -> bytes | Iterator[bytes]:
        generation, portion, collector = self._generation, self._portion, Collector()
        while not generation.finished:
            collector.add(await self._read())
            portion.hold("answer", collector.num_bytes)
        self._wire.response_headers["x-warmfleet-worker"] = generation.worker_id
        query, usage = self._query, generation.usage
        num_tokens = usage.completion_tokens + query.echo * usage.prompt_tokens * query.options.n
        num_entries = num_tokens * (1 if query.logprobs is None else 2 + query.logprobs)
        if num_entries <= INLINE_EVENTS:
            return b"".join(dump_in_parts(self._writer.whole(collector.answers(), usage)))
        portion.expect(4 * num_entries)
        return dump_in_parts(await portion.compute(self._writer.whole, collector.answers(), usage))

    async def _in_parts(self, pieces: Iterator[bytes]) -> AsyncIterator[bytes]:
        def word_some() -> bytes:
            part = bytearray()
            while len(part) < PART_BYTES and (piece := next(pieces, None)) is not None:
                part += piece
            return bytes(part)

        while part := await self._portion.compute(word_some):
            self._portion.hold("part", len(part))
            yield part
