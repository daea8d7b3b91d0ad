"""Says why a prompt reused less of an earlier one than it could have.

Clients name the earlier reply by its id. No router remembers replies, so the id itself carries
what the comparison needs: the prompt's length, and a checksum of each of its parts.
"""

import struct
from base64 import urlsafe_b64decode, urlsafe_b64encode
from typing import Literal, NamedTuple
from zlib import crc32

import orjson

from warmfleet.router.api.events import Usage
from warmfleet.router.api.query import Chat

Cause = Literal["hit", "unknown_id", "salt", "tools", "system", "messages", "lost"]
LAYOUT = struct.Struct("<6I")
STAMP_CHARS = 32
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
    def __init__(self, request_id: str, chat: Chat, cache_salt: str) -> None:
        """`request_id` is any random text, whose start makes the reply's id unique."""
        self.nonce = request_id[:NONCE_CHARS]
        self._chat = chat
        self._cache_salt = cache_salt

    def reply_id(self, prefix: str, usage: Usage) -> str:
        stamp = self._stamp(usage.prompt_tokens, len(self._chat.messages))
        return f"{prefix}_{self.nonce}{urlsafe_b64encode(LAYOUT.pack(*stamp)).decode()}"

    def compare(self, earlier_id: str, usage: Usage) -> Diagnosis:
        try:
            earlier = Stamp(*LAYOUT.unpack(urlsafe_b64decode(earlier_id[-STAMP_CHARS:])))
        except (ValueError, struct.error):
            return Diagnosis("unknown_id")
        if earlier.num_messages > earlier.prompt_tokens or earlier.prompt_tokens >= 2**24:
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
        messages = self._chat.messages[:num_messages]
        system = [message for message in messages[:1] if message["role"] == "system"]
        tools = self._chat.tools.specs if self._chat.tools else []
        parts = (self._cache_salt, tools, system, (messages, self._chat.template_kwargs))
        return Stamp(prompt_tokens, num_messages, *(crc32(orjson.dumps(part)) for part in parts))
