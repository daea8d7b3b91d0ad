"""What the Responses and Messages dialects share: a reply is a list of blocks, streamed in turn."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

from warmfleet.router.api.events import Answer, Event, Finish, Usage
from warmfleet.router.text.pieces import CallArguments, CallStart, Reasoning, Text

Kind = Literal["reasoning", "text", "call"]
KINDS: dict[type, Kind] = {Reasoning: "reasoning", Text: "text", CallArguments: "call"}


@dataclass
class Block:
    index: int
    kind: Kind
    call_id: str = ""
    name: str = ""
    parts: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        """For a call, its arguments."""
        return "".join(self.parts)


class BlockWriter(ABC):
    """A `Writer` that leaves to its dialect only the wording of each step."""

    def __init__(self) -> None:
        self.blocks: list[Block] = []
        self.finish: Finish | None = None
        self._started = False

    @abstractmethod
    def body(self, usage: Usage) -> dict[str, Any]:
        """The whole reply so far."""

    @abstractmethod
    def start(self, usage: Usage) -> bytes: ...

    @abstractmethod
    def open_block(self, block: Block) -> bytes: ...

    @abstractmethod
    def extend_block(self, block: Block, text: str) -> bytes: ...

    @abstractmethod
    def close_block(self, block: Block) -> bytes: ...

    def whole(self, answers: Iterable[Answer], usage: Usage) -> dict[str, Any]:
        (answer,) = answers
        for event in answer.events:
            if isinstance(event, CallStart):
                self._add("call", event.id, event.name)
            elif isinstance(event, Text | Reasoning | CallArguments):
                if not self.blocks or self.blocks[-1].kind != KINDS[type(event)]:
                    self._add(KINDS[type(event)])
                self.blocks[-1].parts.append(event.text)
        self.finish = answer.finish
        return self.body(usage)

    def stream(self, choice: int, events: list[Event], usage: Usage) -> bytes:
        data = self.start_once(usage)
        for event in events:
            if isinstance(event, Text | Reasoning | CallArguments):
                kind = KINDS[type(event)]
                if not self.blocks or self.blocks[-1].kind != kind:
                    data += self._close_last() + self.open_block(self._add(kind))
                self.blocks[-1].parts.append(event.text)
                data += self.extend_block(self.blocks[-1], event.text)
            elif isinstance(event, CallStart):
                data += self._close_last()
                data += self.open_block(self._add("call", event.id, event.name))
            elif isinstance(event, Finish):
                self.finish = event
                data += self._close_last()
        return data

    def start_once(self, usage: Usage) -> bytes:
        started, self._started = self._started, True
        return b"" if started else self.start(usage)

    def _add(self, kind: Kind, call_id: str = "", name: str = "") -> Block:
        self.blocks.append(Block(len(self.blocks), kind, call_id, name))
        return self.blocks[-1]

    def _close_last(self) -> bytes:
        return self.close_block(self.blocks[-1]) if self.blocks else b""


def written_tokens(usage: Usage) -> int:
    """The tokens that were computed and that a worker agreed to retain."""
    return max(usage.retained_tokens - usage.sources.cached, 0)
