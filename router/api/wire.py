"""The wire of one request, on bare ASGI: a token costs one `send`, and no middleware or task."""

import asyncio
import re
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from secrets import token_hex

from starlette.types import Receive, Scope, Send

from warmfleet.router.api.access import CLIENT_LEFT, AccessEntry
from warmfleet.router.api.tenants import Caller, Keyring
from warmfleet.router.backend import Refusal

HARMLESS_ID = re.compile(rb"[A-Za-z0-9_.:-]{1,128}")
# A server takes all that one `send` gives it, and makes only the next one wait for the reader.
PART_BYTES = 2**16


class HttpWire:
    """Sends exactly one response, and notes in `entry` what it was."""

    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.id = token_hex(16)
        self.request_headers: dict[bytes, bytes] = dict(scope["headers"])
        self.response_headers: dict[str, str | None] = {}  # They go with any status.
        # Serve makes this header if the client did not, and repeats it in the response.
        given = self.request_headers.get(b"x-request-id", b"")
        request_id = given.decode() if HARMLESS_ID.fullmatch(given) else self.id
        self.entry = AccessEntry(request_id, scope["method"])
        self.receive = receive
        self.has_started = self.has_ended = False
        self.last_sent_s = time.monotonic()
        self.word_failure: Callable[[Refusal], bytes] | None = None  # Set once a stream has begun.
        self._send = send
        self._scope: asyncio.Timeout | None = None
        self._interruption: Refusal | None = None
        self._watcher: asyncio.Task[None] | None = None

    def identify(self, keyring: Keyring) -> Caller | None:
        scheme, _, bearer = self.request_headers.get(b"authorization", b"").partition(b" ")
        keys = [
            bearer if scheme.lower() == b"bearer" else b"",
            self.request_headers.get(b"x-api-key", b""),
        ]
        self.entry.caller = next(filter(None, (keyring.identify(it.strip()) for it in keys)), None)
        return self.entry.caller

    async def run(self, work: Awaitable[None]) -> None:
        """Do the request's work, which `interrupt` cancels at whatever stage it has reached."""
        try:
            async with asyncio.timeout(None) as self._scope:
                await work
        except TimeoutError:
            if self._interruption is None:
                raise
            raise self._interruption from None
        finally:
            if self._watcher:
                self._watcher.cancel()
            self._scope = self._watcher = None

    def interrupt(self, refusal: Refusal) -> None:
        if self._scope and not self._interruption and not self.has_ended:
            self._interruption = refusal
            self._scope.reschedule(0)

    def watch_for_leaving(self) -> None:
        """Call it once the body has been read, since this takes all further messages."""
        self._watcher = asyncio.create_task(self._watch())

    async def respond(
        self,
        body: bytes,
        content_type: str = "application/json",
        status: int = 200,
        **headers: str | None,
    ) -> None:
        await self.start(status, content_type, content_length=str(len(body)), **headers)
        await self.write(body, is_last=True)

    async def respond_in_parts(
        self, parts: AsyncIterator[bytes], content_type: str, **headers: str | None
    ) -> None:
        """Ask for each part once the reader has room for it.

        A refusal before the first part has its own status. A later one cuts the connection.
        """
        first = await anext(parts, b"")
        await self.start(200, content_type, **headers)
        await self.write(first)
        async for part in parts:
            await self.write(part)
            await asyncio.sleep(0)
        await self.write(b"", is_last=True)

    async def start(self, status: int, content_type: str, /, **headers: str | None) -> None:
        self.has_started, self.entry.status = True, status
        headers = {**self.response_headers, **headers, "content-type": content_type}
        named = {name.replace("_", "-").lower(): value for name, value in headers.items()}
        pairs = [(name.encode(), value.encode()) for name, value in named.items() if value]
        await self._send({"type": "http.response.start", "status": status, "headers": pairs})

    async def write(self, data: bytes, is_last: bool = False) -> None:
        at = 0
        while len(data) - at > PART_BYTES:
            await self.write(data[at : (at := at + PART_BYTES)])
            await asyncio.sleep(0)
        self.last_sent_s = time.monotonic()
        message = {"type": "http.response.body", "body": data[at:], "more_body": not is_last}
        await self._send(message)
        self.has_ended = is_last

    async def _watch(self) -> None:
        while (await self.receive())["type"] != "http.disconnect":
            pass
        self.interrupt(Refusal(CLIENT_LEFT, "The client has left."))
