"""Runs a query on the backend: makes its jobs, reads their streams, and keeps the usage."""

import asyncio
from collections.abc import Sequence
from secrets import randbits

from warmfleet.router.api import limits
from warmfleet.router.api.choice import ChoiceDecoder
from warmfleet.router.api.events import Event, Usage
from warmfleet.router.api.prompts import Overlong, Prompt, check_tokens
from warmfleet.router.api.query import Chat, Query
from warmfleet.router.api.tenants import Caller
from warmfleet.router.backend import Backend, Job, Refusal, Sources, Stream
from warmfleet.router.text.model import ServedModel
from warmfleet.worker.protocol import Output, PromptScores, Sampling, Score

News = dict[int, list[Event]]  # By choice.

MIN_TEMPERATURE = 1e-5  # Dividing by less could overflow, and greedy is what it means.


def check_query(model: ServedModel, query: Query) -> None:
    """Refuse what can be refused before tokenizing."""
    options = query.options
    check_tokens(model, list(options.logit_bias), "logit_bias")
    check_tokens(model, options.stop_token_ids, "stop_token_ids")
    if options.max_tokens is not None and options.min_tokens > options.max_tokens:
        raise Refusal(400, "`min_tokens` is above `max_tokens`.", param="min_tokens")
    if not isinstance(query.prompt, Chat) and len(query.prompt) * options.n > limits.MAX_CHOICES:
        message = f"The number of prompts times `n` may be at most {limits.MAX_CHOICES}."
        raise Refusal(400, message, param="n")


def check_prompt(model: ServedModel, query: Query, prompt: Prompt, limit: int) -> None:
    param = "messages" if isinstance(query.prompt, Chat) else "prompt"
    size, options = len(prompt.tokens), query.options
    wanted = max(options.min_tokens, 1)
    if options.max_tokens is not None:
        wanted = min(wanted, options.max_tokens) if query.fits_max_tokens else options.max_tokens
    if not size:
        raise Refusal(400, f"`{param}` is empty: it needs at least one token.", param=param)
    if size + wanted > limit:
        asked = f"the request needs {size + wanted}: {size} for the prompt and {wanted} to generate"
        raise Overlong(limit, asked, param, size + wanted)
    if param == "prompt" or len(model.vocabulary.data) > model.vocab_size:
        check_tokens(model, prompt.tokens, param)


def check_echo(query: Query, prompts: Sequence[Prompt]) -> None:
    copies = query.options.n * (1 + (query.logprobs or 0))
    if query.echo and copies * sum(len(prompt.tokens) for prompt in prompts) > limits.MAX_ECHOED:
        message = (
            f"With `echo`, tokens × `n` × (1 + `logprobs`) may be at most {limits.MAX_ECHOED}."
        )
        raise Refusal(400, message, param="echo")


def make_sampling(model: ServedModel, query: Query, room: int, grammar: str | None) -> Sampling:
    options = query.options
    chosen = {
        name: default if (value := getattr(options, name)) is None else value
        for name, default in model.defaults.items()
    }
    # A grammar that is complete allows only an end token, so that cannot be ignored.
    ends = () if options.ignore_eos and grammar is None else model.end_tokens
    is_greedy = chosen["temperature"] < MIN_TEMPERATURE or chosen["top_p"] == 0
    return Sampling(
        max_tokens=room if options.max_tokens is None else min(options.max_tokens, room),
        temperature=0.0 if is_greedy else float(chosen["temperature"]),
        top_p=float(chosen["top_p"]) or 1.0,
        top_k=chosen["top_k"] if 0 < chosen["top_k"] < model.vocab_size else 0,
        min_p=float(chosen["min_p"]),
        seed=randbits(63) if options.seed in (None, -1) else options.seed % 2**63,
        presence_penalty=options.presence_penalty,
        frequency_penalty=options.frequency_penalty,
        repetition_penalty=float(chosen["repetition_penalty"]),
        logit_bias=tuple(options.logit_bias.items()),
        min_tokens=options.min_tokens,
        stop_token_ids=tuple(sorted({*ends, *options.stop_token_ids})),
        logprobs=query.logprobs,
        grammar=grammar,
    )


def make_job(
    request_id: str, caller: Caller, query: Query, prompt: Prompt, sampling: Sampling
) -> Job:
    options = query.options
    retain_tokens = None
    if query.retain_messages and prompt.message_ends:
        retain_tokens = prompt.message_ends[: query.retain_messages][-1]
    return Job(
        request_id=request_id,
        tokens=prompt.tokens,
        sampling=sampling,
        tenant=caller.tenant,
        namespace=caller.namespace,
        cache_salt=options.cache_salt,
        n=options.n,
        prompt_logprobs=query.logprobs if query.echo else None,
        priority=options.priority,
        cache_prompt=options.cache_prompt,
        retain_s=float(max(query.retain_s, options.retain_s)) if options.cache_prompt else 0.0,
        retain_tokens=retain_tokens,
        timeout_s=options.timeout,
        marks=prompt.marks,
    )


class _PromptRun:
    """One prompt of a query, in flight."""

    def __init__(
        self, stream: Stream, prompt: Prompt, choices: list[ChoiceDecoder], first: int, query: Query
    ) -> None:
        self.stream = stream
        self.num_open = len(choices)
        self._prompt = prompt
        self._choices = choices
        self._first = first
        self._echo = query.echo
        self._scores: list[Score] | None = None if query.logprobs is None else []
        self._admitted = False

    def take(self, items: list[PromptScores | Output], usage: Usage, news: News) -> None:
        assert items, "a stream ends only after its choices"
        if not self._admitted:
            self._admit(usage)
        num_tokens = 0
        for item in items:
            if isinstance(item, PromptScores):
                assert self._scores is not None
                self._scores[item.start - 1 :] = item.scores
                continue
            choice = self._choices[item.choice]
            if choice.finished:
                continue
            echoed = self._echo and not choice.num_tokens
            events = choice.echo(self._prompt, self._scores) if echoed else []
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

    def _admit(self, usage: Usage) -> None:
        self._admitted = True
        sources = self.stream.sources
        usage.sources = Sources(*map(sum, zip(usage.sources, sources, strict=True)))
        usage.first_uncached_message = self._prompt.first_uncached_message(sources.cached)


class Generation:
    """A query in flight. It must be closed, even if `submit` refused."""

    def __init__(self, model: ServedModel, query: Query) -> None:
        self.usage = Usage(prompt_tokens=0)
        self.worker_id: str | None = None  # The first to answer.
        self.finished = False
        self._model = model
        self._query = query
        self._parts: list[_PromptRun] = []
        self._reads: dict[asyncio.Task[list[PromptScores | Output]], _PromptRun] = {}

    def submit(self, backend: Backend, jobs: Sequence[Job], prompts: Sequence[Prompt]) -> None:
        for job, prompt in zip(jobs, prompts, strict=True):
            choices = [self._new_choice(prompt) for _ in range(job.n)]
            first = len(self._parts) * job.n
            self._parts.append(_PromptRun(backend.submit(job), prompt, choices, first, self._query))
            self.usage.prompt_tokens += len(job.tokens)
            if job.retain_s:
                self.usage.retained_tokens += job.retain_tokens or len(job.tokens)
        if len(self._parts) > 1:
            self._reads = {asyncio.create_task(p.stream.read()): p for p in self._parts}

    async def read(self) -> News:
        """Wait for the backend. There may be no events, as when text is being held back."""
        news: News = {}
        if self._reads:
            part = await self._read_any(news)
            self.finished = not self._reads
        else:
            part = self._parts[0]
            part.take(await part.stream.read(), self.usage, news)
            self.finished = not part.num_open
        self.worker_id = self.worker_id or part.stream.worker_id
        return news

    async def close(self) -> None:
        parts, self._parts = self._parts, []
        if len(parts) == 1:
            await parts[0].stream.close()
        elif parts:
            for read in self._reads:
                read.cancel()
            closes = [part.stream.close() for part in parts]
            await asyncio.shield(asyncio.gather(*self._reads, *closes, return_exceptions=True))

    async def _read_any(self, news: News) -> _PromptRun:
        """Read every stream at once: one left unread would look like a slow reader."""
        done, _ = await asyncio.wait(self._reads, return_when=asyncio.FIRST_COMPLETED)
        for read in done:
            part = self._reads.pop(read)
            part.take(read.result(), self.usage, news)
            if part.num_open:
                self._reads[asyncio.create_task(part.stream.read())] = part
        return part

    def _new_choice(self, prompt: Prompt) -> ChoiceDecoder:
        chat = self._query.prompt if isinstance(self._query.prompt, Chat) else None
        parser = self._model.markup.parser(prompt.tail, chat.tools if chat else None)
        starts_text = chat is not None and not chat.continue_final_message
        return ChoiceDecoder(self._model.vocabulary, self._query.options, parser, starts_text)
