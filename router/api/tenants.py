"""API keys: who is calling, what they may do, and whose cache they read.

Entries are separated by commas or line ends, and a `#` after white space begins a comment:

    KEY [tenant=NAME] [role=user|metrics|operator] [namespace=NAME]
"""

import hmac
import re
from collections.abc import Mapping
from dataclasses import dataclass
from hashlib import pbkdf2_hmac, sha256
from typing import Literal, cast, get_args

Role = Literal["user", "metrics", "operator"]

SETTINGS = ("tenant", "role", "namespace")
NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}")
COMMENT = re.compile(r"(^|\s)#.*")


@dataclass(frozen=True)
class Caller:
    tenant: str
    role: Role
    namespace: str
    key_id: str = ""  # Names the key, and does not reveal it.
    weight: float = 1.0  # The same for all of a tenant's keys.
    priority: int | None = None  # Of requests that state none, and the most urgent that any may.
    max_running: int | None = None
    requests_per_minute: int | None = None
    tokens_per_minute: int | None = None


ANYONE = Caller("default", "operator", "")


class Keyring:
    """With no keys it is open: every caller is the operator, and all share one cache."""

    def __init__(self, callers: Mapping[str, Caller] | None = None) -> None:
        self._entries = [
            (sha256(key.encode()).digest(), caller) for key, caller in (callers or {}).items()
        ]

    @classmethod
    def parse(cls, text: str) -> "Keyring":
        """Raise ValueError for a bad entry. It never quotes the text, which may be a secret."""
        callers: dict[str, Caller] = {}
        for number, line in enumerate(text.replace("\ufeff", "").splitlines(), 1):
            for entry in filter(str.strip, COMMENT.sub("", line).split(",")):
                key, *settings = entry.split()
                try:
                    caller = _read_entry(key, settings)
                    if callers.setdefault(key, caller) != caller:
                        raise ValueError("this key was given before, with other settings")
                except ValueError as error:
                    raise ValueError(f"API keys, line {number}: {error}") from None
        if any(caller.tenant in callers for caller in callers.values()):
            raise ValueError("API keys: a tenant's name is public, so it must not be a key")
        return cls(callers)

    @property
    def is_open(self) -> bool:
        return not self._entries

    @property
    def callers(self) -> list[Caller]:
        return [caller for _, caller in self._entries]

    def identify(self, key: bytes) -> Caller | None:
        """Find a key's owner, in a time that tells nothing about any key."""
        if self.is_open:
            return ANYONE
        digest = sha256(key).digest()
        found = [caller for known, caller in self._entries if hmac.compare_digest(known, digest)]
        return found[0] if found else None


def _read_entry(key: str, words: list[str]) -> Caller:
    if key.startswith(tuple(f"{name}=" for name in SETTINGS)):
        raise ValueError("the key comes first, and spaces, not commas, separate its settings")
    if not (key.isascii() and key.isprintable()):
        raise ValueError("a key is printable ASCII")
    settings: dict[str, str] = {}
    for word in words:
        name, _, value = word.partition("=")
        if name not in SETTINGS or name in settings:
            raise ValueError("a key is followed by tenant=, role= and namespace=, once at most")
        if not NAME.fullmatch(value):
            raise ValueError(f"{name}= takes 1 to 64 letters, digits, '_', '.' and '-'")
        settings[name] = value
    role = settings.get("role", "user")
    if role not in get_args(Role):
        raise ValueError("role= takes user, metrics or operator")
    # Every router must derive the same name. The slow hash hinders guessing a weak key from it.
    derived = pbkdf2_hmac("sha256", key.encode(), b"warmfleet tenant", 10_000).hex()
    shared = settings.get("namespace")
    return Caller(
        tenant=settings.get("tenant", f"key-{derived[:12]}"),
        role=cast(Role, role),
        namespace=f"shared:{shared}" if shared else f"key:{derived[32:]}",
    )
