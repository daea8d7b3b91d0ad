"""A link: length-prefixed msgpack frames over TCP, between ends that share three things.

Each end proves that it knows the cluster's secret by signing the other's random challenge, so the
secret never travels. The ends must also agree on the protocol version and the model's identity.
"""

import asyncio
import hmac
import secrets
from typing import Any, NamedTuple

import msgpack

from warmfleet.worker.protocol import (
    PROTOCOL_VERSION,
)

HEARTBEAT_S = 0.25
_HANDSHAKE_TIMEOUT_S = 5.0
_MAX_HANDSHAKE_BYTES = 4096
_MAX_FRAME_BYTES = 256 << 20

Address = tuple[str, int]


class LinkRefused(ConnectionError):
    """The ends do not belong together."""


# All that a broken, silent or foreign peer can cause.
LINK_ERRORS = (OSError, EOFError)


class Credentials(NamedTuple):
    secret: bytes
    identity: str
    version: int = PROTOCOL_VERSION

    def sign(self, role: bytes, challenge: bytes) -> bytes:
        return hmac.digest(self.secret, role + challenge, "sha256")


class Process(NamedTuple):
    """One start of a router or a worker."""

    id: str
    pid: int
    node: str


class Link:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer
        self._packer = msgpack.Packer()
        self.silent_beats = 0  # The owner counts them; any frame clears them.

    def send(self, *message: Any) -> None:
        """Queue a frame. The reading side reports a closed link, so this never does."""
        transport = self._writer.transport
        if transport.get_write_buffer_size() > _MAX_FRAME_BYTES:
            self.close()
        if not transport.is_closing():
            data = self._packer.pack(message)
            transport.write(len(data).to_bytes(4, "big") + data)

    async def receive(self, max_bytes: int = _MAX_FRAME_BYTES) -> Any:
        size = int.from_bytes(await self._reader.readexactly(4), "big")
        if size > max_bytes:
            raise LinkRefused(f"a frame of {size} bytes passes the limit of {max_bytes}")
        data = await self._reader.readexactly(size)
        self.silent_beats = 0
        return msgpack.unpackb(data, use_list=False)

    def close(self) -> None:
        self._writer.transport.abort()

    async def shake_hands(self, credentials: Credentials, role: bytes, other_role: bytes) -> None:
        try:
            async with asyncio.timeout(_HANDSHAKE_TIMEOUT_S):
                challenge = secrets.token_bytes(16)
                self.send(challenge)
                (their_challenge,) = await self.receive(_MAX_HANDSHAKE_BYTES)
                self.send(credentials.sign(role, their_challenge), *credentials[1:])
                proof, identity, version = await self.receive(_MAX_HANDSHAKE_BYTES)
            if not hmac.compare_digest(proof, credentials.sign(other_role, challenge)):
                raise LinkRefused("the other end does not know the cluster's secret")
        except (TypeError, ValueError) as error:
            raise LinkRefused("the other end does not speak warmfleet's protocol") from error
        if version != credentials.version:
            raise LinkRefused(f"the other end has protocol {version}, not {credentials.version}")
        if identity != credentials.identity:
            raise LinkRefused("the other end serves another model, dtype or block size")


async def connect(address: Address, credentials: Credentials) -> Link:
    async with asyncio.timeout(_HANDSHAKE_TIMEOUT_S):
        link = Link(*await asyncio.open_connection(*address, limit=1 << 20))
    try:
        await link.shake_hands(credentials, b"caller", b"worker")
    except BaseException:
        link.close()
        raise
    return link
