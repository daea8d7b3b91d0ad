"""The one stream of events that answers a query, and what a dialect needs to word it."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

import orjson

from warmfleet.router.backend import Refusal, Sources
from warmfleet.worker.protocol import Score


@dataclass(slots=True)
class Text:
    choice: int  # With several prompts: the prompt's index times `n`, plus the choice's.
    text: str  # Never empty, in this event or the next three.


@dataclass(slots=True)
class Reasoning:
    choice: int
    text: str


@dataclass(slots=True)
class CallStart:
    choice: int
    index: int  # Counts this choice's calls from 0.
    id: str
    name: str


@dataclass(slots=True)
class CallArguments:
    """More of the latest call's JSON."""

    choice: int
    index: int
    text: str


@dataclass(slots=True)
class ScoredToken:
    token: int
    data: bytes  # What it added to the output: nothing for a stop token or within a stop string.
    offset: int  # The characters before it.
    score: Score | None  # None only for the first token of an echoed prompt.


@dataclass(slots=True)
class Logprobs:
    """Follows the text of its tokens."""

    choice: int
    tokens: list[ScoredToken]


@dataclass(slots=True)
class Finish:
    """Each choice's last event."""

    choice: int
    reason: Literal["stop", "length", "tool_calls"]
    stop: str | None = None  # The stop string, if one ended it.


Event = Text | Reasoning | CallStart | CallArguments | Logprobs | Finish


@dataclass(slots=True)
class Usage:
    """The counts so far. A single prompt's are complete before its first event."""

    prompt_tokens: int
    sources: Sources = field(default_factory=Sources)
    completion_tokens: int = 0
    reasoning_tokens: int = 0  # A part of `completion_tokens`.
    retained_tokens: int = 0  # The length of the prefix that the request asked to retain.
    first_uncached_message: int | None = None  # An index into `Chat.messages`.


@dataclass
class ToolCall:
    id: str
    name: str
    arguments: str


@dataclass
class Answer:
    """One choice's events, joined."""

    choice: int
    text: str = ""
    reasoning: str = ""
    calls: list[ToolCall] = field(default_factory=list)
    tokens: list[ScoredToken] = field(default_factory=list)
    finish: Finish | None = None


def join_events(events: Iterable[Event]) -> list[Answer]:
    """Join events by choice, in the order of the choices."""
    by_choice: dict[int, list[Event]] = defaultdict(list)
    for event in events:
        by_choice[event.choice].append(event)
    return [_join_choice(choice, by_choice[choice]) for choice in sorted(by_choice)]


def _join_choice(choice: int, events: Sequence[Event]) -> Answer:
    answer = Answer(choice)
    answer.text = "".join(event.text for event in events if isinstance(event, Text))
    answer.reasoning = "".join(event.text for event in events if isinstance(event, Reasoning))
    arguments: dict[int, list[str]] = defaultdict(list)
    for event in events:
        if isinstance(event, CallArguments):
            arguments[event.index].append(event.text)
        elif isinstance(event, Logprobs):
            answer.tokens += event.tokens
        elif isinstance(event, Finish):
            answer.finish = event
    starts = (event for event in events if isinstance(event, CallStart))
    answer.calls = [ToolCall(s.id, s.name, "".join(arguments[s.index])) for s in starts]
    return answer


class Writer(Protocol):
    """Words one response in a dialect: either `whole`, or `stream` until `end` or `fail`."""

    def whole(self, answers: list[Answer], usage: Usage) -> dict[str, Any]: ...

    def stream(self, events: list[Event], usage: Usage) -> bytes:
        """Word one or more events. This runs for every token."""

    def end(self, usage: Usage) -> bytes: ...

    def fail(self, refusal: Refusal) -> bytes:
        """End a stream whose status has already been sent."""


def sse(data: Any, event: str | None = None) -> bytes:
    """Frame one server-sent event."""
    line = b"data: %b\n\n" % orjson.dumps(data)
    return line if event is None else b"event: %b\n%b" % (event.encode(), line)
