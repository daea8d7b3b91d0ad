"""The parts of a request that are left out so that the rest can be served, and naming them."""

import re
from collections.abc import Iterable

from warmfleet.router.backend import Refusal

MAX_NAMED = 16


class Omissions:
    def __init__(self) -> None:
        self.names: set[str] = set()
        self._refusal: Refusal | None = None

    def add(self, name: str) -> None:
        self.names.add(name)

    def attachment(self, kind: object, role: str, param: str) -> str:
        """Leave out an image or the like, and return the note that the model gets in its place."""
        name = _harmless(str(kind))
        self.add(name)
        if role == "user" and self._refusal is None:
            message = f"`{param}` has a part of type {name!r} with no text; only text is served."
            self._refusal = Refusal(400, message, param=param)
        return f"[{name} left out: this model reads only text]"

    def check(self, has_tools: bool) -> None:
        """Outside an agent's loop, a user's attachment is what the question is about."""
        if self._refusal and not has_tools:
            raise self._refusal


def as_header(names: Iterable[str]) -> str:
    return ", ".join(sorted(set(map(_harmless, names)))[:MAX_NAMED])


def _harmless(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9_.$\[\]-]", "_", name[:64])
