"""The changes that a sequence makes to what it copies, so that a draft can make them too.

An agent seldom copies to the letter. It renames a variable wherever it occurs, or quotes a file in
JSON, where every line break becomes an escape. Each such change is seen as a *detour*: the answer
leaves its source, and rejoins it a few tokens later. What it wrote in between is kept as an edit.
"""

from collections.abc import Sequence
from typing import NamedTuple

MAX_SKIPPED, MAX_WRITTEN = 5, 8  # Tokens of the source and of the answer, in one detour
MAX_EDITS = 256


class Edit(NamedTuple):
    old: list[int]
    new: list[int]


class Detour(NamedTuple):
    source: Sequence[int]
    at: int  # The first position of the source that was not copied
    length: int  # Of the match until then
    written: list[int]

    def rejoins(self, token: int) -> int | None:
        """The position of the source from which this token would go on copying."""
        ahead = self.source[self.at : self.at + MAX_SKIPPED + 1]
        return self.at + ahead.index(token) if token in ahead else None


class Edits:
    """Each is found by its first old token, and by whether the token before it was changed too."""

    def __init__(self) -> None:
        self._edits: dict[tuple[int, bool], Edit] = {}

    def find(self, source: Sequence[int], at: int, in_detour: bool) -> Edit | None:
        edit = self._edits.get((source[at], in_detour))
        return edit if edit and list(source[at : at + len(edit.old)]) == edit.old else None

    def learn(self, detour: Detour, stop: int) -> None:
        """The answer has rejoined its source at `stop`."""
        old, new = list(detour.source[detour.at : stop]), detour.written
        if not old or not new:  # An insertion or a deletion is tied to the token that follows it.
            old, new = [*old, detour.source[stop]], [*new, detour.source[stop]]
        if old != new:
            self._keep(Edit(old, new), in_detour=False)
        # A tokenizer merges an escape with whatever precedes it. The rest is the same every time.
        if len(old) > 1 and len(new) > 1:
            self._keep(Edit(old[1:], new[1:]), in_detour=True)

    def forget(self, token: int) -> None:
        self._edits.pop((token, False), None)

    def _keep(self, edit: Edit, in_detour: bool) -> None:
        self._edits[edit.old[0], in_detour] = edit
        if len(self._edits) > MAX_EDITS:
            del self._edits[next(iter(self._edits))]
