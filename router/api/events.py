"""The one stream of events that answers a query, and what a dialect needs to word it."""

import marshal
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from sys import getsizeof
from typing import Any, Literal, Protocol

import orjson

from warmfleet.router.backend import Refusal, Sources
from warmfleet.router.text.pieces import CallArguments, CallStart, Piece, Reasoning, Text
from warmfleet.worker.protocol import Score

PACKED_TOKENS = 512  # About as many as are packed, and later worded, at a time.


@dataclass(slots=True)
class ScoredToken:
    token: int
    data: bytes  # What it added to the output: nothing for a stop token or within a stop string.
    offset: int  # The characters before it.
    score: Score | None  # None only for the first token of an echoed prompt.


@dataclass(slots=True)
class Logprobs:
    """Follows the text of its tokens."""

    tokens: list[ScoredToken]


@dataclass(slots=True)
class PackedLogprobs:
    """Logprobs as bytes: a seventh of the memory, and nothing for the garbage collector to walk."""

    chunks: list[bytes] = field(default_factory=list)
    num_tokens: int = 0
    worded: dict[str, orjson.Fragment] | None = None  # By column, if several choices share them.

    def add(self, tokens: Sequence[ScoredToken]) -> int:
        """Returns the bytes that they take."""
        rows = [(it.token, it.data, it.offset, it.score and tuple(it.score)) for it in tokens]
        self.chunks.append(marshal.dumps(rows))
        self.num_tokens += len(rows)
        return getsizeof(self.chunks[-1])

    def unpack(self) -> list[ScoredToken]:
        return [
            ScoredToken(token, data, offset, score and Score(*score))
            for chunk in self.chunks
            for token, data, offset, score in marshal.loads(chunk)
        ]


@dataclass(slots=True)
class Finish:
    """Each choice's last event."""

    reason: Literal["stop", "length", "tool_calls"]
    stop: str | None = None  # The stop string, if one ended it.


Event = Piece | Logprobs | PackedLogprobs | Finish
Wording = Callable[[list[ScoredToken]], list[Any]]
SSE_COMMENT = b": keep-alive\n\n"


@dataclass(slots=True)
class Usage:
    """The counts so far. A single prompt's are complete before its first event."""

    prompt_tokens: int
    sources: Sources = field(default_factory=Sources)
    completion_tokens: int = 0
    reasoning_tokens: int = 0  # A part of `completion_tokens`.
    retained_tokens: int = 0  # The length of the prefix that a worker agreed to retain.
    first_uncached_message: int | None = None  # An index into `Chat.messages`.


@dataclass
class ToolCall:
    id: str
    name: str
    arguments: str


@dataclass
class Answer:
    """One choice's events, joined."""

    text: str = ""
    reasoning: str = ""
    calls: list[ToolCall] = field(default_factory=list)
    tokens: list[ScoredToken] = field(default_factory=list)
    finish: Finish | None = None
    events: Sequence[Event] = ()  # As they came, for a dialect that keeps their order.
    packed: list[PackedLogprobs] = field(default_factory=list)  # They come before `tokens`.

    def columns(self, **wordings: Wording) -> dict[str, Any]:
        """Make lists of the scored tokens: at once, or if they are many, for `dump_in_parts`."""
        if len(self.packed) > 1:
            return {name: self._batches(name, word) for name, word in wordings.items()}
        tokens = [*self.packed[0].unpack(), *self.tokens] if self.packed else self.tokens
        return {name: word(tokens) for name, word in wordings.items()}

    def _batches(self, name: str, word: Wording) -> Iterator[list[Any]]:
        for pack in self.packed:
            if pack.worded is None:
                yield word(pack.unpack())
                continue
            if name not in pack.worded:
                pack.worded[name] = orjson.Fragment(orjson.dumps(word(pack.unpack()))[1:-1])
            yield [pack.worded[name]]
        yield word(self.tokens)


def join_events(events: Sequence[Event]) -> Answer:
    answer = Answer(events=events)
    answer.text = "".join(event.text for event in events if isinstance(event, Text))
    answer.reasoning = "".join(event.text for event in events if isinstance(event, Reasoning))
    arguments: dict[int, list[str]] = defaultdict(list)
    for event in events:
        if isinstance(event, CallArguments):
            arguments[event.index].append(event.text)
        elif isinstance(event, Logprobs):
            answer.tokens += event.tokens
        elif isinstance(event, PackedLogprobs):
            answer.packed.append(event)
        elif isinstance(event, Finish):
            answer.finish = event
    starts = (event for event in events if isinstance(event, CallStart))
    answer.calls = [ToolCall(s.id, s.name, "".join(arguments[s.index])) for s in starts]
    return answer


class Writer(Protocol):
    """Words one response in a dialect: either `whole`, or `stream` until `end` or `fail`.

    Choices are numbered through all of a query's prompts, `n` for each.
    """

    def whole(self, answers: Iterable[Answer], usage: Usage) -> dict[str, Any]:
        """A value for `dump_in_parts`."""

    def stream(self, choice: int, events: list[Event], usage: Usage) -> bytes:
        """Word one or more events of one choice. This runs for every token."""

    def idle(self, usage: Usage) -> bytes:
        """Show that a stream is alive, with bytes that add nothing to the reply."""

    def end(self, usage: Usage) -> bytes: ...

    def fail(self, refusal: Refusal) -> bytes:
        """End a stream whose status has already been sent."""


def sse(data: Any, event: str | None = None) -> bytes:
    """Frame one server-sent event."""
    line = b"data: %b\n\n" % orjson.dumps(data)
    return line if event is None else b"event: %b\n%b" % (event.encode(), line)
