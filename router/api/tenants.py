"""API keys: who is calling, what they may do, how much they may use, and whose cache they read.

Entries are separated by commas or line ends, and a `#` after white space begins a comment:

    KEY [tenant=NAME] [role=user|metrics|operator] [namespace=NAME] [weight=N] [priority=N]
        [max_running=N] [requests_per_minute=N] [tokens_per_minute=N]
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache
from hashlib import pbkdf2_hmac, sha256
from typing import Any, Literal, NamedTuple, get_args

Role = Literal["user", "metrics", "operator"]

NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}")
COMMENT = re.compile(r"(^|\s)#.*")
# Read as two entries, `tokens_per_minute=100,000` would let anyone in with the key `000`.
NUMBER_WITH_COMMA = re.compile(
    r"\s(weight|priority|max_running|\w+_per_minute)=[-\d.]+,[\d.]+(?![^\s,])"
)


class _Setting(NamedTuple):
    pattern: str
    read: Callable[[str], Any]
    takes: str


_A_NAME = _Setting(NAME.pattern, str, "1 to 64 letters, digits, '_', '.' and '-'")
_A_LIMIT = _Setting(r"[1-9](_?[0-9]){0,11}", int, "a whole number from 1 up, of 12 digits at most")
_SETTINGS = {
    "tenant": _A_NAME,
    "role": _Setting("|".join(get_args(Role)), str, "user, metrics or operator"),
    "namespace": _A_NAME,
    "weight": _Setting(
        r"(?=.*[1-9])[0-9]{0,3}(\.[0-9]{1,2})?|1000", float, "a number from 0.01 to 1000"
    ),
    "priority": _Setting(r"[-+]?[0-9]{1,9}", int, "a whole number, of 9 digits at most"),
    "max_running": _A_LIMIT,
    "requests_per_minute": _A_LIMIT,
    "tokens_per_minute": _A_LIMIT,
}
SETTINGS = tuple(_SETTINGS)


@dataclass(frozen=True)
class Caller:
    tenant: str
    role: Role
    namespace: str
    key_id: str = field(default="", compare=False)  # Names the key, and does not reveal it.
    weight: float = 1.0  # The same for all of a tenant's keys.
    priority: int | None = None  # Of requests that state none, and the most urgent that any may.
    max_running: int | None = None
    requests_per_minute: int | None = None
    tokens_per_minute: int | None = None


ANYONE = Caller("default", "operator", "")


class Keyring:
    """With no keys it is open: every caller is the operator, and all share one cache."""

    def __init__(self, callers: Mapping[str, Caller] | None = None) -> None:
        self._by_digest = {
            sha256(key.encode()).digest(): caller for key, caller in (callers or {}).items()
        }
        self.callers = list(self._by_digest.values())  # `adopt` puts another list in its place.

    @classmethod
    def parse(cls, text: str) -> "Keyring":
        """Raise ValueError for a bad entry. It never quotes the text, which may be a secret."""
        callers: dict[str, Caller] = {}
        weights: dict[str, float] = {}  # By tenant.
        for number, line in enumerate(text.replace("\ufeff", "").splitlines(), 1):
            try:
                for key, *words in _split_entries(COMMENT.sub("", line)):
                    settings = _read_settings(key, words)
                    caller = _make_caller(key, settings)
                    if callers.setdefault(key, caller) != caller:
                        raise ValueError("this key was given before, with other settings")
                    weight = settings.get("weight")
                    if weight and weights.setdefault(caller.tenant, weight) != weight:
                        raise ValueError("another key of this tenant has another weight")
            except ValueError as error:
                raise ValueError(f"API keys, line {number}: {error}") from None
        if any(caller.tenant in callers for caller in callers.values()):
            raise ValueError("API keys: a tenant's name is public, so it must not be a key")
        return cls({k: replace(c, weight=weights.get(c.tenant, 1.0)) for k, c in callers.items()})

    @property
    def is_open(self) -> bool:
        return not self._by_digest

    def adopt(self, other: "Keyring") -> None:
        """Take another's keys in place of these."""
        self._by_digest, self.callers = other._by_digest, other.callers

    def identify(self, key: bytes) -> Caller | None:
        """Find a key's owner. The time that it takes tells of digests, which reveal no key."""
        return ANYONE if self.is_open else self._by_digest.get(sha256(key).digest())


def _split_entries(line: str) -> list[list[str]]:
    if NUMBER_WITH_COMMA.search(line):
        raise ValueError("a comma separates keys, so write numbers as 100000, 100_000 or 1.5")
    return [entry.split() for entry in line.split(",") if entry.strip()]


def _read_settings(key: str, words: list[str]) -> dict[str, Any]:
    if key.startswith(tuple(f"{name}=" for name in SETTINGS)):
        raise ValueError("the key comes first, and spaces, not commas, separate its settings")
    if not (key.isascii() and key.isprintable()):
        raise ValueError("a key is printable ASCII")
    settings: dict[str, Any] = {}
    for word in words:
        name, _, value = word.partition("=")
        if name not in _SETTINGS or name in settings:
            known = ", ".join(f"{name}=" for name in SETTINGS)
            raise ValueError(f"a key is followed only by {known}, each once at most")
        pattern, read, takes = _SETTINGS[name]
        if not re.fullmatch(pattern, value):
            raise ValueError(f"{name}= takes {takes}")
        settings[name] = read(value)
    return settings


def _make_caller(key: str, settings: dict[str, Any]) -> Caller:
    derived, shared = _derive(key), settings.get("namespace")
    key_id = f"key-{derived[:12]}"
    namespace = f"shared:{shared}" if shared else f"key:{derived[32:]}"
    fields = {"tenant": key_id, "role": "user", **settings, "namespace": namespace}
    return Caller(**fields, key_id=key_id)


@lru_cache(maxsize=2**16)  # Reading a changed file again then costs only its new keys.
def _derive(key: str) -> str:
    """Every router must derive the same names. The slow hash hinders guessing a weak key."""
    return pbkdf2_hmac("sha256", key.encode(), b"warmfleet tenant", 10_000).hex()
