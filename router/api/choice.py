"""Turns one choice's tokens into events: bytes, then text, then markup, then stop strings."""

from collections.abc import Iterable
from itertools import accumulate, chain, islice

from warmfleet.router.api.events import (
    PACKED_TOKENS,
    Event,
    Finish,
    Logprobs,
    PackedLogprobs,
    ScoredToken,
)
from warmfleet.router.api.prompts import Prompt
from warmfleet.router.api.query import Options
from warmfleet.router.text.decoder import StopMatcher, Utf8Stream, Vocabulary
from warmfleet.router.text.pieces import Piece, Reasoning, Text
from warmfleet.router.text.reply import ReplyParser
from warmfleet.router.threads import stop_if_abandoned
from warmfleet.worker.protocol import Output, Score


class ChoiceDecoder:
    def __init__(
        self, vocabulary: Vocabulary, options: Options, parser: ReplyParser, starts_text: bool
    ) -> None:
        """`starts_text` says that the output begins a new text, and does not continue one."""
        self.num_tokens = 0
        self.num_reasoning_tokens = 0
        self.finished = False
        self._options = options
        self._parser = parser
        self._vocabulary = vocabulary
        self._data = vocabulary.data
        self._hidden = vocabulary.special_ids - parser.marker_ids
        if not options.skip_special_tokens:
            self._hidden = frozenset()
        self._padded = starts_text and vocabulary.pads_start
        self._utf8 = Utf8Stream()
        self._stops = StopMatcher([stop for stop in options.stop if stop])
        self._num_chars = 0
        self._scored: list[ScoredToken] = []  # They wait for their text.

    def echo(self, prompt: Prompt, scores: Iterable[Score] | None) -> list[Event]:
        """Repeat the prompt, as it was sent if it was text. `scores` begin at its second token."""
        parts = [self._utf8.feed(self._data[token]) for token in prompt.tokens]
        decoded = "".join(parts)
        text = decoded if prompt.text is None else prompt.text
        added = max(decoded.find(text), 0)  # The tokenizer's BOS and leading space.
        self._num_chars = len(text)
        events: list[Event] = [Text(text)] if text else []
        if scores is not None:
            offsets = accumulate(map(len, parts), initial=-added)
            scored = (
                ScoredToken(token, self._data[token], max(offset, 0), score)
                for token, offset, score in zip(
                    prompt.tokens, offsets, chain([None], scores), strict=False
                )
            )
            while batch := list(islice(scored, PACKED_TOKENS)):
                stop_if_abandoned()
                events.append(pack := PackedLogprobs())
                pack.add(batch)
        return events

    def after_echo(self, parser: ReplyParser) -> "ChoiceDecoder":
        """Another choice of the same prompt, which goes on from this one's echo."""
        other = ChoiceDecoder(self._vocabulary, self._options, parser, starts_text=False)
        other._num_chars, other._utf8.pending = self._num_chars, self._utf8.pending
        return other

    def feed(self, output: Output) -> list[Event]:
        _, _, token, finish, score = output
        events: list[Event] = []
        stop = None
        if token is not None:
            self.num_tokens += 1
            text = self._decode(token, finish == "stop", score)
            if text and (pieces := self._parser.feed(text)):
                if type(pieces[0]) is Reasoning:
                    self.num_reasoning_tokens = self.num_tokens
                stop = self._pass_on(pieces, events)
        if finish or stop:
            events += self._finish(cut=not stop and finish == "length", stop=stop)
        elif self._scored and not self._stops.held and not self._utf8.pending:
            events.append(Logprobs(self._scored))
            self._scored = []
        return events

    def _pass_on(self, pieces: list[Piece], events: list[Event]) -> str | None:
        """Add pieces up to a stop string, which counts only in the answer's own text."""
        if not self._options.stop or self.num_tokens < self._options.min_tokens:
            events += pieces
            return None
        for piece in pieces:
            if type(piece) is Text:
                text, stop = self._stops.feed(piece.text)
                events += [Text(text)] if text else []
                if stop:
                    return stop
            else:
                events += [Text(self._stops.held), piece] if self._stops.held else [piece]
                self._stops.held = ""
        return None

    def _decode(self, token: int, is_stop: bool, score: Score | None) -> str:
        hidden = token in self._hidden or (is_stop and not self._options.include_stop_str_in_output)
        data = b"" if hidden else self._data[token]
        if self._padded and data:
            data, self._padded = data.removeprefix(b" "), False
        if score is not None:
            self._scored.append(ScoredToken(token, data, self._num_chars, score))
        text = self._utf8.feed(data)
        self._num_chars += len(text)
        return text

    def _finish(self, cut: bool, stop: str | None) -> list[Event]:
        """Flush a near miss. A character that lacks its last bytes is dropped."""
        self.finished = True
        events: list[Event] = []
        stop = stop or self._pass_on(self._parser.finish(cut), events)
        shown = held = self._stops.held
        if stop:
            shown = stop if self._options.include_stop_str_in_output else ""
        events += [Text(shown)] if shown else []
        if self._scored:
            self._trim_scored(len(held[len(shown) :].encode()) + len(self._utf8.pending))
            events.append(Logprobs(self._scored))
        if cut and not stop:
            return [*events, Finish("length")]
        return [*events, Finish("tool_calls" if self._parser.num_calls else "stop", stop)]

    def _trim_scored(self, num_bytes: int) -> None:
        """Take from the last tokens the bytes that the text does not show."""
        for scored in reversed(self._scored):
            size = len(scored.data)
            scored.data = scored.data[: max(size - num_bytes, 0)]
            num_bytes = max(num_bytes - size, 0)
