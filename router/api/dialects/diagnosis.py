"""Says why a prompt reused less of an earlier one than it could have.

Clients name the earlier reply by its id. No router remembers replies, so the id itself carries
what the comparison needs: the prompt's length, and a checksum of each of its parts. Ids end up in
logs and links, so that stamp is encrypted, and opens only for callers who share the prompt's cache.
"""

import hmac
import struct
from array import array
from base64 import urlsafe_b64decode, urlsafe_b64encode
from secrets import token_bytes
from typing import Literal, NamedTuple
from zlib import crc32

import orjson

from warmfleet.router.api.events import Usage
from warmfleet.router.api.query import Chat

Cause = Literal["hit", "unknown_id", "salt", "tools", "system", "messages", "lost"]
LAYOUT = struct.Struct("<IH4I")
TAG_BYTES = 5
STAMP_CHARS = 36  # With its prefix and its nonce, an id is within the 64 that some clients allow.
NONCE_CHARS = 22


class Stamp(NamedTuple):
    prompt_tokens: int
    num_messages: int
    salt: int
    tools: int
    system: int
    messages: int


class Diagnosis(NamedTuple):
    cause: Cause  # "lost": the prompt extends the earlier one, but the cache did not supply it.
    reusable_tokens: int = 0
    missed_tokens: int = 0


class Fingerprint:
    """Making one reads the whole chat, which it does not keep."""

    def __init__(
        self,
        request_id: str,
        chat: Chat,
        cache_salt: str,
        secret: bytes = token_bytes(32),
        namespace: str = "",
    ) -> None:
        """`request_id` is any random text, whose start makes the reply's id unique."""
        self.nonce = request_id[:NONCE_CHARS]
        self._key = hmac.digest(secret, b"reply id\0" + namespace.encode(), "sha256")
        system = [message for message in chat.messages[:1] if message["role"] == "system"]
        parts = (cache_salt, chat.tools.specs if chat.tools else [], system)
        self._checksums = [crc32(orjson.dumps(part)) for part in parts]
        # The checksum of the template's variables with no message, with one, with two...
        self._running = array("I", [crc32(orjson.dumps(chat.template_kwargs))])
        for message in chat.messages:
            self._running.append(crc32(orjson.dumps(message), self._running[-1]))

    def reply_id(self, prefix: str, usage: Usage) -> str:
        """As in SIV encryption, the stamp's tag is also the start of its key stream."""
        plain = LAYOUT.pack(*self._stamp(usage.prompt_tokens, len(self._running) - 1))
        tag = self._tag(self.nonce, plain)
        sealed = tag + self._mask(self.nonce, tag, plain)
        return f"{prefix}_{self.nonce}{urlsafe_b64encode(sealed).decode()}"

    def compare(self, earlier_id: str, usage: Usage) -> Diagnosis:
        if (earlier := self._open(earlier_id)) is None:
            return Diagnosis("unknown_id")
        reusable = min(earlier.prompt_tokens, usage.prompt_tokens - 1)
        missed = reusable - usage.sources.cached
        if missed <= 0:
            return Diagnosis("hit", reusable)
        now = self._stamp(earlier.prompt_tokens, earlier.num_messages)
        parts: tuple[Cause, ...] = ("salt", "tools", "system", "messages")
        changed = [part for part in parts if getattr(now, part) != getattr(earlier, part)]
        return Diagnosis(changed[0] if changed else "lost", reusable, missed)

    def _stamp(self, prompt_tokens: int, num_messages: int) -> Stamp:
        messages = self._running[min(num_messages, len(self._running) - 1)]
        return Stamp._make((prompt_tokens, num_messages, *self._checksums, messages))

    def _open(self, reply_id: str) -> Stamp | None:
        nonce = reply_id[-STAMP_CHARS - NONCE_CHARS : -STAMP_CHARS]
        try:
            sealed = urlsafe_b64decode(reply_id[-STAMP_CHARS:])
        except ValueError:
            return None
        tag = sealed[:TAG_BYTES]
        plain = self._mask(nonce, tag, sealed[TAG_BYTES:])
        is_ours = hmac.compare_digest(tag, self._tag(nonce, plain))
        return Stamp(*LAYOUT.unpack(plain)) if is_ours and len(plain) == LAYOUT.size else None

    def _tag(self, nonce: str, plain: bytes) -> bytes:
        return hmac.digest(self._key, b"tag" + plain + nonce.encode(), "sha256")[:TAG_BYTES]

    def _mask(self, nonce: str, tag: bytes, data: bytes) -> bytes:
        stream = hmac.digest(self._key, b"pad" + tag + nonce.encode(), "sha256")
        return bytes(a ^ b for a, b in zip(data, stream, strict=False))
