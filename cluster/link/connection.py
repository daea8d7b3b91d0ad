"""A link: length-prefixed messages over TCP, between ends that share three things.

Each end proves that it knows the cluster's secret by signing the other's random challenge, so the
secret never travels. The ends must also agree on the protocol version and the model's identity.
"""

import asyncio
import hmac
import secrets
from typing import NamedTuple

from warmfleet.cluster.link.messages import (
    CHALLENGE,
    PROOF,
    Address,
    BadMessage,
    Challenge,
    Expected,
    LinkMessage,
    LinkRefused,
    MessageReader,
    Proof,
    encode,
)
from warmfleet.worker.protocol import PROTOCOL_VERSION

HEARTBEAT_S = 0.25
HANDSHAKE_TIMEOUT_S = 5.0
_MAX_HANDSHAKE_BYTES = 4096
_MAX_FRAME_BYTES = 256 << 20

# All that a broken, silent or foreign peer can cause.
LINK_ERRORS = (OSError, EOFError)


class Credentials(NamedTuple):
    secret: bytes
    identity: str
    version: int = PROTOCOL_VERSION

    def sign(self, role: bytes, challenge: bytes) -> bytes:
        return hmac.digest(self.secret, role + challenge, "sha256")


class Link:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer

    def send(self, message: LinkMessage | Challenge | Proof) -> None:
        """Queue a frame. The reading side reports a closed link, so this never does."""
        transport = self._writer.transport
        if transport.get_write_buffer_size() > _MAX_FRAME_BYTES:
            self.close()
        if not transport.is_closing():
            data = encode(message)
            transport.write(len(data).to_bytes(4, "big") + data)

    async def receive(
        self, expected: MessageReader[Expected], max_bytes: int = _MAX_FRAME_BYTES
    ) -> Expected:
        size = int.from_bytes(await self._reader.readexactly(4), "big")
        if size > max_bytes:
            raise BadMessage(f"a frame of {size} bytes passes the limit of {max_bytes}")
        return expected.read(await self._reader.readexactly(size))

    def close(self) -> None:
        self._writer.transport.abort()

    async def shake_hands(self, credentials: Credentials, role: bytes, other_role: bytes) -> None:
        own = Challenge(secrets.token_bytes(16))
        try:
            async with asyncio.timeout(HANDSHAKE_TIMEOUT_S):
                self.send(own)
                theirs = await self.receive(CHALLENGE, _MAX_HANDSHAKE_BYTES)
                self.send(Proof(credentials.sign(role, theirs.nonce), *credentials[1:]))
                signature, identity, version = await self.receive(PROOF, _MAX_HANDSHAKE_BYTES)
        except BadMessage as error:
            raise LinkRefused("the other end does not speak warmfleet's protocol") from error
        if not hmac.compare_digest(signature, credentials.sign(other_role, own.nonce)):
            raise LinkRefused("the other end does not know the cluster's secret")
        if version != credentials.version:
            raise LinkRefused(f"the other end has protocol {version}, not {credentials.version}")
        if identity != credentials.identity:
            raise LinkRefused("the other end serves another model, or the same in another form")


async def connect(address: Address, credentials: Credentials) -> Link:
    async with asyncio.timeout(HANDSHAKE_TIMEOUT_S):
        link = Link(*await asyncio.open_connection(*address, limit=1 << 20))
    try:
        await link.shake_hands(credentials, b"caller", b"worker")
    except BaseException:
        link.close()
        raise
    return link
