"""One HTTP exchange, on bare ASGI: a token costs one `send`, with no middleware and no task.

A route's handler gets a `Call` and a validated body. It returns a JSON object, or has the call
answer a query. Whatever refuses before the first byte becomes a status; later, the stream says so.
"""

import asyncio
import logging
import re
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Coroutine, Hashable, Mapping
from dataclasses import dataclass
from secrets import token_hex
from typing import Any, TypeVar

import orjson
from starlette.types import Receive, Scope, Send

from warmfleet.router.api.body import CLIENT_LEFT, parse_body, read_body
from warmfleet.router.api.events import Event, Writer, join_events
from warmfleet.router.api.generation import (
    Generation,
    check_echo,
    check_prompt,
    check_query,
    make_job,
    make_sampling,
)
from warmfleet.router.api.limits import MAX_TOKENIZED
from warmfleet.router.api.omissions import as_header
from warmfleet.router.api.prompts import Prompt, encode_chat, encode_plain
from warmfleet.router.api.query import Body, Chat, Query
from warmfleet.router.api.tenants import ANYONE, Keyring, Role
from warmfleet.router.backend import Accounts, Backend, Refusal, Vault
from warmfleet.router.text.model import ServedModel

logger = logging.getLogger(__name__)

Result = TypeVar("Result")

INLINE_BYTES = 2048  # A longer prompt is tokenized on a thread, so that streams keep flowing.
INLINE_JSON_BYTES = 2**19
INLINE_EVENTS = 1024
IDLE_S = 10.0  # The longest that a stream is silent, and that its status waits for a refusal.
LINGER_S = 0.05  # The longest that a response's last bytes wait for it to be stored.
HARMLESS_ID = re.compile(rb"[A-Za-z0-9_.:-]{1,128}")
ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
}

_afterwork: set[asyncio.Task[None]] = set()  # The event loop holds tasks only weakly.


def openai_error(refusal: Refusal) -> dict[str, Any]:
    general = "server_error" if refusal.status >= 500 else "invalid_request_error"
    return {
        "error": {
            "message": refusal.message,
            "type": refusal.kind or ERROR_TYPES.get(refusal.status, general),
            "param": refusal.param,
            "code": refusal.code,
        }
    }


@dataclass(frozen=True)
class Route:
    method: str
    path: str  # It may end in "/{id}".
    handler: Callable[..., Awaitable[Mapping[str, Any] | None]]  # Takes the call, and any body.
    body: type[Body] | None = None
    word_error: Callable[[Refusal], dict[str, Any]] = openai_error
    roles: tuple[Role, ...] | None = ("user", "operator")  # None needs no key.


class Call:
    """Owns one HTTP exchange, and sends exactly one response to it."""

    def __init__(
        self,
        backend: Backend,
        model: ServedModel,
        scope: Scope,
        receive: Receive,
        send: Send,
        vault: Vault | None = None,
        accounts: Accounts | None = None,
    ) -> None:
        self.accounts = accounts
        self.query_string: bytes = scope.get("query_string", b"")
        self.backend = backend
        self.vault = vault
        self.path_id: str = scope.get("path", "").rstrip("/").rpartition("/")[2]
        self.model = model
        self.caller = ANYONE
        self.id = token_hex(16)
        self._headers: dict[bytes, bytes] = dict(scope["headers"])
        # Serve makes this header if the client did not, and repeats it in the response.
        given = self._headers.get(b"x-request-id", b"")
        self._request_id = given.decode() if HARMLESS_ID.fullmatch(given) else self.id
        self._receive = receive
        self._send = send
        self._body_size = 0
        self._worker_id: str | None = None
        self._streaming: Writer | None = None  # Set once a stream's status has been sent.
        self._sending = asyncio.Lock()
        self._last_sent_s = time.monotonic()
        self._ignored: set[str] = set()
        self._unenforced: set[str] = set()

    async def serve(self, route: Route, keyring: Keyring) -> None:
        try:
            self._authorize(route, keyring)
            body = [await self._read(route.body)] if route.body else []
            if (result := await route.handler(self, *body)) is not None:
                await self.respond(orjson.dumps(result))
        except Refusal as refusal:
            await self._refuse(route, refusal)
        except Exception:
            logger.exception("request %s failed", self._request_id)
            message = f"The server failed on request {self._request_id}; its log says why."
            await self._refuse(route, Refusal(500, message))

    async def respond(
        self,
        body: bytes,
        content_type: str = "application/json",
        status: int = 200,
        **headers: str | None,
    ) -> None:
        await self._start(status, content_type, content_length=str(len(body)), **headers)
        await self._send({"type": "http.response.body", "body": body})

    async def compute(self, function: Callable[..., Result], *arguments: Any) -> Result:
        """Do work that grows with the request's size."""
        if self._body_size <= INLINE_BYTES:
            return function(*arguments)
        return await asyncio.to_thread(function, *arguments)

    async def translate(self, function: Callable[..., Result], *arguments: Any) -> Result:
        """Like `compute`, for the far lighter work of reading and reshaping JSON."""
        if self._body_size <= INLINE_JSON_BYTES:
            return function(*arguments)
        return await asyncio.to_thread(function, *arguments)

    async def tokenize(self, chat: Chat) -> list[int]:
        arguments = (self.model, chat, MAX_TOKENIZED, self._scope(""))
        prompt = await self.compute(encode_chat, *arguments)
        self._ignored.update(chat.ignored, prompt.ignored)
        return prompt.tokens

    def count_as_large(self) -> None:
        """The request stands for more than its body holds, so its work belongs on a thread."""
        self._body_size = INLINE_JSON_BYTES + 1

    async def answer(
        self,
        query: Query,
        writer: Writer,
        store: Callable[[], Coroutine[None, None, None]] | None = None,
    ) -> None:
        """Run a query and send its response. A client that leaves ends it, at any stage.

        `store` is started once the response is whole.
        """
        generation = Generation(self.model, query)
        tasks, storing = [], None
        try:
            async with asyncio.timeout(None) as presence:
                tasks.append(asyncio.create_task(self._expire_on_disconnect(presence)))
                if query.options.stream:
                    tasks.append(asyncio.create_task(self._keep_alive(generation, writer)))
                await self._submit(query, generation)
                if query.options.stream:
                    last = await self._stream(generation, writer)
                else:
                    last = await self._collect(generation, writer, query.echo)
            if store is not None:
                storing, deadline_s = asyncio.create_task(store()), time.monotonic() + LINGER_S
                _afterwork.add(storing)
                storing.add_done_callback(_afterwork.discard)
        except TimeoutError:
            if not presence.expired():
                raise
            raise Refusal(CLIENT_LEFT, "The client has left.") from None
        finally:
            for task in tasks:
                task.cancel()
            await generation.close()
        if storing is not None:
            await asyncio.wait([storing], timeout=max(deadline_s - time.monotonic(), 0))
        if query.options.stream:
            await self._send({"type": "http.response.body", "body": last})
        else:
            await self.respond(last)

    def _authorize(self, route: Route, keyring: Keyring) -> None:
        if route.roles is None:
            return
        scheme, _, bearer = self._headers.get(b"authorization", b"").partition(b" ")
        keys = [
            bearer if scheme.lower() == b"bearer" else b"",
            self._headers.get(b"x-api-key", b""),
        ]
        caller = next(filter(None, (keyring.identify(key.strip()) for key in keys)), None)
        if caller is None:
            message = "Send a valid API key, as `Authorization: Bearer KEY` or `x-api-key: KEY`."
            raise Refusal(401, message, code="invalid_api_key")
        if caller.role not in route.roles:
            raise Refusal(403, f"{route.path} needs a key with role={' or '.join(route.roles)}.")
        self.caller = caller

    async def _read(self, kind: type[Body]) -> Body:
        data = await read_body(self._receive, self._headers.get(b"content-length", b""))
        self._body_size = len(data)
        body = await self.translate(parse_body, data, kind)
        if body.model and body.model not in self.model.names:
            message = f"The model `{body.model}` is not served here; `{self.model.name}` is."
            raise Refusal(404, message, param="model", code="model_not_found")
        return body

    async def _expire_on_disconnect(self, presence: asyncio.Timeout) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass
        presence.reschedule(0)

    def _scope(self, cache_salt: str) -> Hashable:
        return self.caller.namespace, cache_salt

    def _encode(self, query: Query, limit: int) -> list[Prompt]:
        model, options = self.model, query.options
        prompts = []
        for source in [query.prompt] if isinstance(query.prompt, Chat) else query.prompt:
            if isinstance(source, Chat):
                scope = self._scope(options.cache_salt) if options.cache_prompt else None
                prompts.append(encode_chat(model, source, limit, scope, query.breakpoints))
            else:
                prompts.append(encode_plain(model, source, limit, query.add_special_tokens))
            check_prompt(model, query, prompts[-1], limit)
        check_echo(query, prompts)
        return prompts

    async def _submit(self, query: Query, generation: Generation) -> None:
        check_query(self.model, query)
        limit = self.backend.max_model_len
        prompts = await self.compute(self._encode, query, limit)
        tools = None
        if isinstance(chat := query.prompt, Chat):
            tools = chat.tools
            self._ignored.update(chat.ignored, prompts[0].ignored)
        arguments = (prompts[0].tail, tools, query.structure, self._unenforced)
        grammar = await self.model.markup.grammar(*arguments)
        jobs = []
        for prompt in prompts:
            sampling = make_sampling(self.model, query, limit - len(prompt.tokens), grammar)
            jobs.append(make_job(self._request_id, self.caller, query, prompt, sampling))
        generation.submit(self.backend, jobs, prompts)

    async def _stream(self, generation: Generation, writer: Writer) -> bytes:
        """Send all but the last bytes, and return those."""
        usage = generation.usage
        news = await generation.read()
        self._worker_id = generation.worker_id
        await self._push(writer, b"")
        while True:
            data = b""
            for choice, events in news.items():
                data += writer.stream(choice, events, usage)
            if generation.finished:
                return data + writer.end(usage)
            if data:
                await self._push(writer, data)
            news = await generation.read()

    async def _keep_alive(self, generation: Generation, writer: Writer) -> None:
        """Proxies and clients give up on a stream that waits in a queue or holds back a call."""
        while True:
            await asyncio.sleep(self._last_sent_s + IDLE_S - time.monotonic())
            if time.monotonic() >= self._last_sent_s + IDLE_S:
                await self._push(writer, writer.idle(generation.usage))

    async def _push(self, writer: Writer, data: bytes) -> None:
        """Send more of a stream, after its status if that has not gone yet."""
        async with self._sending:
            self._last_sent_s = time.monotonic()
            if self._streaming is None:
                self._streaming = writer
                headers = {"cache_control": "no-cache", "x_accel_buffering": "no"}
                await self._start(200, "text/event-stream", **headers)
            if data:
                await self._send({"type": "http.response.body", "body": data, "more_body": True})

    async def _collect(self, generation: Generation, writer: Writer, echo: bool) -> bytes:
        by_choice: dict[int, list[Event]] = defaultdict(list)
        usage = generation.usage
        while not generation.finished:
            for choice, events in (await generation.read()).items():
                by_choice[choice] += events
            self._worker_id = generation.worker_id

        def word() -> bytes:
            answers = [join_events(by_choice[choice]) for choice in sorted(by_choice)]
            return orjson.dumps(writer.whole(answers, usage))

        if not echo and usage.completion_tokens <= INLINE_EVENTS:
            return word()
        return await asyncio.to_thread(word)

    async def _start(self, status: int, content_type: str, **headers: str | None) -> None:
        headers.update(content_type=content_type, x_warmfleet_worker=self._worker_id)
        if self._ignored or self._unenforced:
            headers["x_warmfleet_ignored"] = as_header(self._ignored)
            headers["x_warmfleet_unenforced"] = as_header(self._unenforced)
        pairs = [(k.replace("_", "-").encode(), v.encode()) for k, v in headers.items() if v]
        await self._send({"type": "http.response.start", "status": status, "headers": pairs})

    async def _refuse(self, route: Route, refusal: Refusal) -> None:
        if self._streaming is not None:
            await self._send({"type": "http.response.body", "body": self._streaming.fail(refusal)})
            return
        await self.respond(
            orjson.dumps(route.word_error(refusal)),
            status=refusal.status,
            retry_after=None if refusal.retry_after_s is None else str(refusal.retry_after_s),
            www_authenticate="Bearer" if refusal.status == 401 else None,
        )
