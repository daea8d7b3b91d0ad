"""Gathers the blocks of a Responses or Messages request into the turns that a template reads."""

from collections import defaultdict
from typing import Any

from warmfleet.router.api import limits
from warmfleet.router.api.query import Chat, Options, Query
from warmfleet.router.backend import Refusal
from warmfleet.router.text.grammar import Structure


class Transcript:
    def __init__(self) -> None:
        self._retain_s = 0.0
        self._retain_messages: int | None = None
        self._turns: list[tuple[dict[str, Any], dict[str, list[str]]]] = []  # Fields, and texts.

    def say(self, role: str, text: str, key: str = "content") -> None:
        """Neighbouring blocks of one role make one turn, since many templates insist on that."""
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

    def messages(self) -> list[dict[str, Any]]:
        return [
            fields | {key: "\n".join(parts) for key, parts in texts.items()}
            for fields, texts in self._turns
        ]

    def query(self, chat: Chat, options: Options, structure: Structure | None) -> Query:
        retained = self._retain_messages
        if options.retain_s or (retained and retained >= len(chat.messages)):
            retained = None  # The whole prompt.
        return Query(chat, options, structure, retain_s=self._retain_s, retain_messages=retained)

    def _turn(self, role: str) -> tuple[dict[str, Any], dict[str, list[str]]]:
        if role == "tool" or not self._turns or self._turns[-1][0]["role"] != role:
            if len(self._turns) >= limits.MAX_MESSAGES:
                raise Refusal(400, f"A conversation may have at most {limits.MAX_MESSAGES} turns.")
            self._turns.append(({"role": role, "content": ""}, defaultdict(list)))
        return self._turns[-1]


def text_as_parts(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def function_tool(
    name: str, description: str | None, parameters: dict[str, Any] | None, strict: bool
) -> dict[str, Any]:
    """A tool in the shape of a chat completion's, so that every dialect renders it alike."""
    function = {"name": name, "description": description, "parameters": parameters}
    given = {key: value for key, value in function.items() if value is not None}
    return {"type": "function", "function": given | {"strict": True} if strict else given}
