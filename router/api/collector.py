"""Keeps the events of an answer that is not streamed, in little memory and few objects."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from sys import getsizeof

from warmfleet.router.api.events import (
    PACKED_TOKENS,
    Answer,
    Event,
    Logprobs,
    PackedLogprobs,
    join_events,
)
from warmfleet.router.text.pieces import CallArguments, Reasoning, Text

JOINED_CHARS = 1024
EVENT_BYTES = 128


class Collector:
    def __init__(self) -> None:
        self.num_bytes = 0
        self._events: dict[int, list[Event]] = defaultdict(list)  # By choice, like the next.
        self._logprobs: dict[int, list[PackedLogprobs]] = defaultdict(list)

    def add(self, news: Mapping[int, list[Event]]) -> None:
        for choice, events in news.items():
            for event in events:
                if isinstance(event, Logprobs):
                    packs = self._logprobs[choice]
                    if not packs or packs[-1].num_tokens >= PACKED_TOKENS:
                        packs.append(PackedLogprobs())
                    self.num_bytes += packs[-1].add(event.tokens)
                else:
                    self._keep(event, self._events[choice])

    def answers(self) -> Iterator[Answer]:
        """Each is joined only when it is asked for, since each has its own copy of an echo."""
        for choice in sorted(self._events):
            yield join_events([*self._events.pop(choice), *self._logprobs.pop(choice, ())])

    def _keep(self, event: Event, kept: list[Event]) -> None:
        last = kept[-1] if kept else None
        if not isinstance(event, Text | Reasoning | CallArguments):
            kept.append(event)
            self.num_bytes += EVENT_BYTES
        elif isinstance(last, type(event)) and len(last.text) < JOINED_CHARS:
            text = last.text + event.text
            kept[-1] = Text(text) if type(last) is Text else replace(last, text=text)
            self.num_bytes += getsizeof(text) - getsizeof(last.text)
        else:
            kept.append(event)
            # A longer text is an echo, which all the choices of a prompt share.
            self.num_bytes += EVENT_BYTES + min(getsizeof(event.text), 4 * JOINED_CHARS)
