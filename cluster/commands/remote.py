"""A server that a command talks to."""

import json
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

DEFAULT_URL = "http://127.0.0.1:8000"
KEY_VARIABLE = "WARMFLEET_API_KEY"
KEY_HELP = f"The key, if the server needs one. Default: ${KEY_VARIABLE}."
MAX_MESSAGE_CHARS = 200
TIMEOUT_S = 10


class RemoteError(Exception):
    """The server could not be reached, refused, or made no sense."""


class Document(NamedTuple):
    body: bytes
    headers: Mapping[str, str]


@dataclass(frozen=True)
class Remote:
    url: str  # With a scheme, and with no closing slash or /v1.
    api_key: str | None = field(default=None, repr=False)

    @classmethod
    def parse(cls, url: str, api_key: str | None = None) -> "Remote":
        """Take an address as people type it: `host:8000`, or a client's base URL."""
        url = url.strip().rstrip("/").removesuffix("/v1")
        api_key = api_key.strip() if api_key else None
        if api_key and not api_key.isprintable():
            raise RemoteError("the API key holds a control character")
        return cls(url if "://" in url else f"http://{url}", api_key)

    @property
    def headers(self) -> dict[str, str]:
        return {"Authorization": f"Bearer {self.api_key}"} if self.api_key else {}

    async def get(self, path: str) -> Any:
        """Fetch a JSON document."""
        try:
            return json.loads((await self.fetch(path)).body)
        except (ValueError, RecursionError):
            raise RemoteError(f"{self.url}{path} did not answer with JSON") from None

    async def fetch(self, path: str, total_s: float | None = None) -> Document:
        """Fetch all of a document or none. A long one may be given more than the usual time."""
        import aiohttp

        url, limit_s = self.url + path, total_s or TIMEOUT_S
        timeout = aiohttp.ClientTimeout(total=limit_s, connect=TIMEOUT_S, sock_read=TIMEOUT_S)
        try:
            async with aiohttp.request("GET", url, headers=self.headers, timeout=timeout) as reply:
                body = await reply.read()
        except TimeoutError as error:
            waited_s = TIMEOUT_S if isinstance(error, aiohttp.ServerTimeoutError) else limit_s
            raise RemoteError(f"{url} did not answer within {waited_s} s") from None
        except aiohttp.ClientPayloadError:
            raise RemoteError(f"the answer of {url} was cut off") from None
        except (aiohttp.InvalidURL, aiohttp.NonHttpUrlClientError):
            raise RemoteError(f"{self.url} is not an HTTP address") from None
        except aiohttp.ClientError as error:
            raise RemoteError(f"cannot reach {self.url}: {error}") from None
        if reply.status == 401:
            raise RemoteError(f"{self.url} needs a valid key: pass --api-key or set {KEY_VARIABLE}")
        if reply.status != 200:
            raise RemoteError(describe_refusal(f"{url} answered HTTP {reply.status}", body))
        return Document(body, reply.headers)


def own_key(flag: str | None) -> str | None:
    """The flag's key, or else the environment's. An empty flag sends none."""
    return os.environ.get(KEY_VARIABLE) if flag is None else flag


def describe_refusal(where: str, body: bytes) -> str:
    """Put a server's complaint on one short line that is safe to print."""
    message = body.decode(errors="replace")
    with suppress(ValueError, LookupError, TypeError, RecursionError):
        message = str(json.loads(message)["error"]["message"])
    return f"{where}: {printable(message[:MAX_MESSAGE_CHARS])}"


def printable(text: object) -> str:
    """Keep a server's text from steering the terminal."""
    return "".join(char if char.isprintable() else " " for char in str(text))
