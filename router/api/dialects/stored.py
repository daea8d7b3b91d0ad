"""Keeps responses for later requests to name, in a store that cannot read them.

Each response has a random secret, which stands only in its id and in the ids of its items. Its
name in the store and its encryption key both derive from that secret and the caller's namespace.
"""

import asyncio
import hmac
import re
import zlib
from collections.abc import Sequence
from secrets import token_bytes, token_urlsafe
from typing import Any, NamedTuple

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from warmfleet.router.api.commons import INLINE_BYTES, Portion
from warmfleet.router.api.limits import MAX_STORED_BYTES
from warmfleet.router.api.memory import weigh
from warmfleet.router.backend import Refusal, Vault
from warmfleet.router.text.long_json import TooManyValues, dump_in_parts, load_json
from warmfleet.router.threads import stop_if_abandoned

SECRET = re.compile(r"[a-z]+_([A-Za-z0-9_-]{22})")
NONCE_BYTES = 12
READ_AT_ONCE = 32
# A reply does not wait long for its write, so the next request may come just ahead of it.
RETRY_PAUSES_S = (0.05, 0.25)


def new_secret() -> str:
    return token_urlsafe(16)


def secret_in(some_id: str) -> str:
    found = SECRET.match(some_id)
    return found[1] if found else ""


class SealedPart(NamedTuple):
    data: bytes
    num_json_bytes: int


class Shelf:
    """One namespace's responses. Each has the parts `response`, `input` and `output`."""

    def __init__(self, vault: Vault | None, namespace: str, portion: Portion) -> None:
        self._portion = portion
        self._vault = vault
        self._namespace = namespace.encode()
        self._room = MAX_STORED_BYTES  # What one request may still read.

    @property
    def exists(self) -> bool:
        return self._vault is not None

    async def keep(self, secret: str, sealed_input: SealedPart, **parts: Any) -> None:
        """The input is sealed early, since it then takes far less memory while the reply runs."""
        assert self._vault is not None
        self._portion.expect(INLINE_BYTES + 1)
        sealed = {"input": sealed_input} | await self._portion.compute(
            lambda: {name: self.seal(secret, name, part) for name, part in parts.items()}
        )
        if sum(part.num_json_bytes for part in sealed.values()) <= MAX_STORED_BYTES:
            record = {name: part.data for name, part in sealed.items()}
            await self._vault.put(self._owner, self._name(secret), record)

    def seal(self, secret: str, name: str, part: Any) -> SealedPart:
        text, nonce = b"".join(dump_in_parts(part)), token_bytes(NONCE_BYTES)
        cipher = AESGCM(self._derive(secret, b"key"))
        data = nonce + cipher.encrypt(nonce, zlib.compress(text, 1), name.encode())
        return SealedPart(data, len(text))

    async def find(self, secrets: Sequence[str], *parts: str) -> dict[str, dict[str, Any]]:
        """Some parts of each of these responses, by secret. Stops early at one that is missing."""
        found: dict[str, dict[str, Any]] = {}
        if self._vault is None or "" in secrets:
            return found
        for start in range(0, len(secrets), READ_AT_ONCE):
            batch = secrets[start : start + READ_AT_ONCE]
            for pause_s in (0, *RETRY_PAUSES_S):
                await asyncio.sleep(pause_s)
                rows = await self._vault.get(list(map(self._name, batch)), parts)
                if all(rows):
                    break
            num_bytes = sum(len(data) for row in rows for data in row.values())
            self._portion.hold_more("body", num_bytes)
            self._portion.expect(max(4 * num_bytes, INLINE_BYTES + 1))  # It was compressed.
            opened, opened_bytes = await self._portion.compute(self._open, batch, rows)
            found |= opened
            self._portion.hold_more("body", 2 * opened_bytes - num_bytes)
            self._portion.expect(MAX_STORED_BYTES - self._room)
            if len(found) < start + len(batch):
                break
        return found

    async def delete(self, secret: str) -> None:
        assert self._vault is not None
        await self._vault.delete(self._owner, self._name(secret))

    def missing(self, what: str, some_id: str, status: int, param: str | None) -> Refusal:
        """OpenAI's error, which clients know by its first words."""
        message = f"{what} with id '{some_id[:128]}' not found."
        if self._vault is None:
            message += " This server stores no responses: send the whole conversation as `input`."
        code = "previous_response_not_found" if param == "previous_response_id" else None
        return Refusal(status, message, param=param, code=code, kind="invalid_request_error")

    @property
    def _owner(self) -> str:
        return self._derive("", b"owner")[:8].hex()

    def _name(self, secret: str) -> str:
        return self._derive(secret, b"name")[:16].hex()

    def _derive(self, secret: str, purpose: bytes) -> bytes:
        return hmac.digest(secret.encode(), purpose + b"\0" + self._namespace, "sha256")

    def _open(
        self, secrets: Sequence[str], rows: Sequence[dict[str, bytes]]
    ) -> tuple[dict[str, dict[str, Any]], int]:
        found = {}
        for secret, row in zip(secrets, rows, strict=True):
            stop_if_abandoned()
            cipher = AESGCM(self._derive(secret, b"key"))
            try:
                parts = {
                    name: cipher.decrypt(data[:NONCE_BYTES], data[NONCE_BYTES:], name.encode())
                    for name, data in row.items()
                }
            except (InvalidTag, ValueError):  # Damaged, and so as good as missing.
                continue
            if parts:
                found[secret] = {name: self._unpack(data) for name, data in parts.items()}
        return found, weigh(found)

    def _unpack(self, data: bytes) -> Any:
        text = zlib.decompress(data)
        self._room -= len(text)
        if self._room < 0:
            message = f"The stored responses that it names exceed {MAX_STORED_BYTES} bytes."
            raise Refusal(413, message, param="input")
        try:
            return load_json(text)
        except TooManyValues as error:
            raise Refusal(413, f"A stored response is too large: {error}.", param="input") from None
