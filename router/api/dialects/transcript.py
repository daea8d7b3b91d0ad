"""Gathers the blocks of a Responses or Messages request into the turns that a template reads."""

from collections import defaultdict
from typing import Any, get_args

from pydantic import BeforeValidator

from warmfleet.router.api import limits
from warmfleet.router.api.dialects.toolbox import Toolbox
from warmfleet.router.api.omissions import Omissions
from warmfleet.router.api.query import Chat, MarkedText, Options, Query
from warmfleet.router.backend import Refusal
from warmfleet.router.text.grammar import Structure


class Transcript:
    def __init__(self) -> None:
        self.toolbox = Toolbox()
        self.omissions = Omissions()
        self._retain_s = 0.0
        self._retain_messages: int | None = None
        self._breakpoints: list[MarkedText] = []
        self._turns: list[tuple[dict[str, Any], dict[str, list[str]]]] = []  # Fields, and texts.

    @property
    def has_begun(self) -> bool:
        """Whether there is more than a system prompt."""
        return any(fields["role"] != "system" for fields, _ in self._turns[:2])

    def say(self, role: str, text: str, key: str = "content") -> None:
        """Neighbouring blocks of one role make one turn, as they would be one chat message."""
        self._turn(role)[1][key].append(text)

    def think(self, text: str) -> None:
        if text:
            self.say("assistant", text, "reasoning_content")

    def call(self, call_id: str, name: str, arguments: str | dict[str, Any]) -> None:
        call = {
            "id": call_id,
            "type": "function",
            "function": {"name": name, "arguments": arguments},
        }
        self._turn("assistant")[0].setdefault("tool_calls", []).append(call)

    def result(self, call_id: str, text: str) -> None:
        self._turn("tool")[0].update(tool_call_id=call_id, content=text)

    def retain(self, seconds: float) -> None:
        """Mark all so far for retention. The last mark sets how much, and the longest how long."""
        self._retain_s = max(self._retain_s, seconds)
        self._retain_messages = max(len(self._turns), 1)
        if self._turns:
            blocks = self._turns[-1][1].get("content") or [""]
            self._breakpoints.append(MarkedText(len(self._turns) - 1, blocks[-1]))

    def messages(self) -> list[dict[str, Any]]:
        return [
            fields | {key: "\n".join(parts) for key, parts in texts.items()}
            for fields, texts in self._turns
        ]

    def query(self, chat: Chat, options: Options, structure: Structure | None) -> Query:
        retained = self._retain_messages
        if options.retain_s or (retained and retained >= len(chat.messages)):
            retained = None  # The whole prompt.
        retention: dict[str, Any] = {"retain_s": self._retain_s, "retain_messages": retained}
        retention["breakpoints"] = self._breakpoints
        # Agents ask for the longest answer that they can take, whatever their prompt's length.
        return Query(chat, options, structure, fits_max_tokens=True, **retention)

    def _turn(self, role: str) -> tuple[dict[str, Any], dict[str, list[str]]]:
        if role == "tool" or not self._turns or self._turns[-1][0]["role"] != role:
            if len(self._turns) >= limits.MAX_MESSAGES:
                raise Refusal(400, f"A conversation may have at most {limits.MAX_MESSAGES} turns.")
            self._turns.append(({"role": role, "content": ""}, defaultdict(list)))
        return self._turns[-1]


def text_as_parts(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def or_other(union: Any) -> BeforeValidator:
    """Read an object of an unknown `type` as one of type "other", with its own type as `kind`."""
    known = {
        name
        for model in get_args(union)
        for name in get_args(model.model_fields["type"].annotation)
    }

    def rename(value: Any) -> Any:
        kind = value.get("type") if isinstance(value, dict) else None
        is_unknown = isinstance(kind, str) and kind not in known
        return value | {"type": "other", "kind": kind} if is_unknown else value

    return BeforeValidator(rename)
