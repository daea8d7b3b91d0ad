"""One prompt of a query, in flight: turns its stream's outputs into each choice's events."""

import marshal
from collections import deque
from sys import getsizeof

from warmfleet.router.api.choice import ChoiceDecoder
from warmfleet.router.api.events import PACKED_TOKENS, Event, PackedLogprobs, Usage
from warmfleet.router.api.prompts import Prompt
from warmfleet.router.api.query import Chat, Query
from warmfleet.router.backend import Job, Sources, Stream
from warmfleet.router.text.model import ServedModel
from warmfleet.worker.protocol import Output, PromptScores, Score

News = dict[int, list[Event]]  # By choice.

OUTPUTS_AT_ONCE = 32
UNREAD_OUTPUTS = 1024  # A back end pauses a stream that has this many.
ENTRY_BYTES = 140  # The objects of an output, or of one of its logprobs.


class PromptRun:
    def __init__(
        self, stream: Stream, job: Job, prompt: Prompt, first: int, model: ServedModel, query: Query
    ) -> None:
        """`first` is the number of its first choice, among those of all the query's prompts."""
        self.stream = stream
        self.job = job
        self.num_open = job.n
        self.num_bytes = 0  # Of its scores, and later of its echo.
        self.backlog: deque[PromptScores | Output] = deque()
        self._prompt = prompt
        self._first = first
        self._model = model
        self._query = query
        self._choices: dict[int, ChoiceDecoder] = {}
        self._has_answered = False
        self._scores: list[bytes] = []  # Packed, from the second token on.
        self._scored_until = 1
        self._echo: tuple[ChoiceDecoder, list[Event]] | None = None  # All choices share it.

    @property
    def is_admitted(self) -> bool:
        return self._has_answered or any(getattr(self.stream, "sources", None) or ())

    @property
    def needs_echo(self) -> bool:
        """Whether `make_echo` must come before the next `take`."""
        return self._query.echo and not self._echo and isinstance(self.backlog[0], Output)

    def max_unread_bytes(self) -> int:
        """What the stream and the backlog may come to hold while nobody reads."""
        job, num_top = self.job, self.job.sampling.logprobs
        num_items = len(self.backlog) + min(UNREAD_OUTPUTS, job.n * job.sampling.max_tokens)
        if job.prompt_logprobs is not None:
            num_items += len(job.tokens) - self._scored_until
        return num_items * ENTRY_BYTES * (1 if num_top is None else 2 + num_top)

    def receive(self, items: list[PromptScores | Output], usage: Usage) -> None:
        self.backlog += items
        if self._has_answered:
            return
        self._has_answered = True
        job, sources = self.job, self.stream.sources
        usage.sources = Sources(*map(sum, zip(usage.sources, sources, strict=True)))
        usage.first_uncached_message = self._prompt.first_uncached_message(sources.cached)
        asked = (job.retain_tokens or len(job.tokens)) if job.retain_s else 0
        usage.retained_tokens += getattr(self.stream, "retained_tokens", asked)

    def make_echo(self) -> None:
        """It grows with the prompt, so it may run on a thread."""
        scores = (Score(*row) for packed in self._scores for row in marshal.loads(packed))
        decoder = self._new_choice()
        events = decoder.echo(self._prompt, None if self._query.logprobs is None else scores)
        self._echo, self._scores = (decoder, events), []
        packs = [event for event in events if isinstance(event, PackedLogprobs)]
        self.num_bytes = sum(getsizeof(chunk) for pack in packs for chunk in pack.chunks)
        if self.job.n > 1 and not self._query.options.stream:
            self.num_bytes *= 3  # Their JSON is made once, and kept for the other choices.
            for pack in packs:
                pack.worded = {}
        if self._prompt.text is None:
            self.num_bytes += sum(getsizeof(getattr(event, "text", "")) for event in events[:1])

    def take(self, usage: Usage, news: News) -> bool:
        """Decode a little of the backlog. Returns whether the news holds an echo."""
        backlog, num_tokens, has_echoed = self.backlog, 0, False
        if isinstance(backlog[0], PromptScores):
            self._keep_scores(backlog[0])
            return False
        for _ in range(min(len(backlog), OUTPUTS_AT_ONCE)):
            item = backlog.popleft()
            assert isinstance(item, Output), "a prompt's scores precede its outputs"
            events: list[Event] = []
            if (choice := self._choices.get(item.choice)) is None:
                choice = self._choices[item.choice] = self._new_choice()
                if self._echo:
                    events, has_echoed = [*self._echo[1]], True
            elif choice.finished:
                continue
            events += choice.feed(item)
            num_tokens += item.token is not None
            if events:
                news.setdefault(self._first + item.choice, []).extend(events)
            if choice.finished:
                self.num_open -= 1
                usage.reasoning_tokens += choice.num_reasoning_tokens
                if item.finish is None:
                    self.stream.stop(item.choice)
        usage.completion_tokens += num_tokens
        self.stream.count(num_tokens)
        return has_echoed

    def _keep_scores(self, item: PromptScores) -> None:
        at = self._scored_until - item.start
        scores = item.scores[at : at + PACKED_TOKENS]
        self._scores.append(marshal.dumps(list(map(tuple, scores))))
        self._scored_until += len(scores)
        self.num_bytes += getsizeof(self._scores[-1])
        if at + len(scores) >= len(item.scores):
            self.backlog.popleft()

    def _new_choice(self) -> ChoiceDecoder:
        chat = self._query.prompt if isinstance(self._query.prompt, Chat) else None
        parser = self._model.markup.parser(self._prompt.tail, chat.tools if chat else None)
        if self._echo:
            return self._echo[0].after_echo(parser)
        starts_text = chat is not None and not chat.continue_final_message
        return ChoiceDecoder(self._model.vocabulary, self._query.options, parser, starts_text)
