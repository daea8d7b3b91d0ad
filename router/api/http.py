"""Routes, and the call that serves one.

A route's handler gets a `Call` and a validated body. It returns a JSON object, or has the call
answer a query. Whatever refuses before the first byte becomes a status; later, the stream says so.
"""

import asyncio
import logging
import weakref
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any

import orjson
from starlette.types import Receive, Scope, Send

from warmfleet.router.api.access import CLIENT_LEFT
from warmfleet.router.api.answering import Answering, Store
from warmfleet.router.api.body import parse_body, read_body
from warmfleet.router.api.commons import INLINE_BYTES, Commons, Portion
from warmfleet.router.api.events import Writer
from warmfleet.router.api.limits import MAX_TOKENIZED
from warmfleet.router.api.memory import weigh
from warmfleet.router.api.omissions import as_header
from warmfleet.router.api.prompts import encode_chat
from warmfleet.router.api.query import Body, Chat, Query
from warmfleet.router.api.tenants import ANYONE, Keyring, Role
from warmfleet.router.api.wire import HttpWire
from warmfleet.router.backend import Accounts, Backend, Refusal, Vault
from warmfleet.router.text.model import ServedModel

logger = logging.getLogger(__name__)

ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
}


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


class Call(HttpWire):
    """One request to a route. Work that grows with it goes through `compute` or `translate`."""

    def __init__(
        self,
        backend: Backend,
        model: ServedModel,
        scope: Scope,
        receive: Receive,
        send: Send,
        vault: Vault | None = None,
        accounts: Accounts | None = None,
        commons: Commons | None = None,
    ) -> None:
        super().__init__(scope, receive, send)
        self.backend = backend
        self.model = model
        self.vault = vault
        self.accounts = accounts
        self.commons = commons or Commons()
        # A cycle would leave every request to the garbage collector, which stalls all streams.
        on_loss = partial(HttpWire.interrupt, weakref.proxy(self))
        self.portion = Portion(self.commons, self.entry, on_loss)
        self.compute, self.translate = self.portion.compute, self.portion.translate
        self.caller = ANYONE
        self.query_string: bytes = scope.get("query_string", b"")
        self.path_id: str = scope.get("path", "").rstrip("/").rpartition("/")[2]

    async def serve(self, route: Route, keyring: Keyring) -> None:
        self.entry.route = route.path
        try:
            if refusal := await self._attempt(route, keyring):
                await self._refuse(route, refusal)
        finally:
            if self.has_started and not self.has_ended and not self.entry.error:
                self.entry.error = CLIENT_LEFT
            self.entry.end(self.accounts)

    async def tokenize(self, chat: Chat) -> Sequence[int]:
        if chat.tools:
            self.portion.expect(INLINE_BYTES + 1)
        scope = (self.caller.namespace, "")
        prompt = await self.compute(encode_chat, self.model, chat, MAX_TOKENIZED, scope)
        ignored = await self.translate(as_header, chain(chat.ignored, prompt.ignored))
        self.response_headers["x-warmfleet-ignored"] = ignored
        return prompt.tokens

    async def answer(self, query: Query, writer: Writer, store: Store | None = None) -> None:
        """Run a query and send its response. The query loses its prompt's text on the way."""
        answering = Answering(self, self.portion, self.model, query, writer)
        await answering.run(self.backend, self.accounts, store)

    async def _attempt(self, route: Route, keyring: Keyring) -> Refusal | None:
        try:
            self._authorize(route, keyring)
            await self.run(self._handle(route))
        except Refusal as refusal:
            # Its frames hold all of the request's memory, and its reader may be slow.
            refusal.__traceback__ = refusal.__context__ = refusal.__cause__ = None
            return refusal
        except asyncio.CancelledError as cancelled:  # As Serve does when the client leaves.
            raise cancelled.with_traceback(None) from None
        except Exception:
            logger.exception("request %s failed", self.entry.id)
            return Refusal(500, f"The server failed on request {self.entry.id}; its log says why.")
        finally:
            self.portion.close()
        return None

    def _authorize(self, route: Route, keyring: Keyring) -> None:
        caller = self.identify(keyring)
        if route.roles is None:
            return
        if caller is None:
            message = "Send a valid API key, as `Authorization: Bearer KEY` or `x-api-key: KEY`."
            raise Refusal(401, message, code="invalid_api_key")
        if caller.role not in route.roles:
            raise Refusal(403, f"{route.path} needs a key with role={' or '.join(route.roles)}.")
        self.caller = caller

    async def _handle(self, route: Route) -> None:
        bodies = []
        if route.body:
            bodies.append(await self._read(route.body))
        elif route.roles:
            self.watch_for_leaving()
        if (result := await route.handler(self, *bodies)) is None:
            return
        data = await self.translate(orjson.dumps, result)
        if self.portion.is_large:
            del result, bodies
            self.portion.hold("body", len(data))
        await self.respond(data)

    async def _read(self, kind: type[Body]) -> Body:
        hold = partial(self.portion.hold, "body")
        length = self.request_headers.get(b"content-length", b"")
        data = await read_body(self.receive, length, hold, self.portion.take_upload_turn)
        self.watch_for_leaving()
        self.portion.expect(len(data))

        def parse() -> tuple[Body, int]:
            body = parse_body(data, kind)
            return body, weigh(body) if self.portion.is_large else 0

        body, num_bytes = await self.translate(parse)
        hold(num_bytes + min(num_bytes, 4 * len(data)))  # A dialect copies texts into a chat.
        if body.model and body.model not in self.model.names:
            message = f"The model `{body.model}` is not served here; `{self.model.name}` is."
            raise Refusal(404, message, param="model", code="model_not_found")
        return body

    async def _refuse(self, route: Route, refusal: Refusal) -> None:
        self.entry.code = refusal.code
        if self.has_started:
            self.entry.error = refusal.status
            if self.word_failure is not None:
                await self.write(self.word_failure(refusal), is_last=True)
            return
        self.response_headers.update(refusal.headers)
        if refusal.retry_after_s is not None:
            self.response_headers["retry-after"] = str(refusal.retry_after_s)
        if refusal.status == 401:
            self.response_headers["www-authenticate"] = "Bearer"
        await self.respond(orjson.dumps(route.word_error(refusal)), status=refusal.status)
