"""Runs a query on the backend: makes its jobs, reads their streams, and keeps the usage."""

import asyncio
from collections import deque
from collections.abc import Sequence
from secrets import randbits

from warmfleet.router.api import limits
from warmfleet.router.api.events import Event, Usage
from warmfleet.router.api.memory import weigh
from warmfleet.router.api.prompt_run import News, PromptRun
from warmfleet.router.api.prompts import Overlong, Prompt, check_tokens
from warmfleet.router.api.query import Chat, Query
from warmfleet.router.api.tenants import Caller
from warmfleet.router.backend import Backend, Job, Refusal, Sources
from warmfleet.router.text.model import ServedModel
from warmfleet.router.threads import Compute
from warmfleet.worker.protocol import Output, PromptScores, Sampling

MIN_TEMPERATURE = 1e-5  # Dividing by less could overflow, and greedy is what it means.
# Rough sizes of what the router and its back end hold, in bytes.
PROMPT_BYTES = 4096  # For each prompt, beside its tokens.
CHOICE_BYTES = 2048
HASH_BYTES = 3  # For each token of a prompt, its part of the blocks' hashes.
OUTPUT_BYTES = 64  # For each token generated, which is kept in case its worker is lost.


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


def bytes_in_flight(prompt: Prompt, num_choices: int) -> int:
    """The memory that a prompt takes from its submission on, before any output."""
    own_bytes = weigh(prompt.tokens, prompt.text, prompt.message_ends)
    return own_bytes + HASH_BYTES * len(prompt.tokens) + PROMPT_BYTES + CHOICE_BYTES * num_choices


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
    priority = options.priority
    if caller.priority is not None:
        is_stated = "priority" in options.model_fields_set
        priority = max(priority, caller.priority) if is_stated else caller.priority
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
        priority=priority,
        cache_prompt=options.cache_prompt,
        retain_s=float(max(query.retain_s, options.retain_s)) if options.cache_prompt else 0.0,
        retain_tokens=retain_tokens,
        timeout_s=options.timeout,
        marks=prompt.marks,
        weight=caller.weight,
    )


class Generation:
    """A query in flight. It must be closed, even if `submit` refused."""

    def __init__(
        self, model: ServedModel, query: Query, compute: Compute = asyncio.to_thread
    ) -> None:
        self.usage = Usage(prompt_tokens=0)
        self.worker_id: str | None = None  # The first to answer.
        self.finished = False
        self.has_echoed = False  # Whether the latest news holds a prompt's echo.
        self.num_bytes = 0  # What its outputs, scores and echoes hold.
        self._model = model
        self._query = query
        self._compute = compute
        self._parts: list[PromptRun] = []
        self._unread: list[PromptRun] = []  # They have no backlog, and no read under way.
        self._reads: dict[asyncio.Task[list[PromptScores | Output]], PromptRun] = {}
        self._ready: deque[PromptRun] = deque()  # They have a backlog.

    def submit(self, backend: Backend, jobs: Sequence[Job], prompts: Sequence[Prompt]) -> None:
        """Add some of the query's prompts, in their order."""
        for job, prompt in zip(jobs, prompts, strict=True):
            first = len(self._parts) * job.n
            part = PromptRun(backend.submit(job), job, prompt, first, self._model, self._query)
            self._parts.append(part)
            self._unread.append(part)
            self.usage.prompt_tokens += len(job.tokens)

    async def read(self) -> News:
        """Wait for the backend. There may be no events, as when text is being held back.

        Each call decodes only a little, so that a backlog never holds up the event loop.
        """
        if self._ready:
            await asyncio.sleep(0)
        elif len(self._parts) == 1:
            self._receive(self._parts[0], await self._unread.pop().stream.read())
        else:
            await self._read_any()
        part, news = self._ready.popleft(), dict[int, list[Event]]()
        self.num_bytes -= part.num_bytes + OUTPUT_BYTES * self.usage.completion_tokens
        if part.needs_echo:
            await self._compute(part.make_echo)
        self.has_echoed = part.take(self.usage, news)
        self.num_bytes += part.num_bytes + OUTPUT_BYTES * self.usage.completion_tokens
        if part.num_open:
            (self._ready if part.backlog else self._unread).append(part)
        self.finished = not (self._unread or self._ready or self._reads)
        return news

    def sources(self) -> Sources | None:
        """Those of every prompt that a worker has admitted, whether or not it has answered."""
        admitted = [part.stream for part in self._parts if part.is_admitted]
        if not admitted:
            return None
        self.worker_id = self.worker_id or admitted[0].worker_id
        return Sources(*map(sum, zip(*(stream.sources for stream in admitted), strict=True)))

    def admitted_tokens(self) -> int:
        return sum(len(part.job.tokens) for part in self._parts if part.is_admitted)

    def queue_s(self) -> float | None:
        """The longest that any prompt waited."""
        streams = (part.stream for part in self._parts)
        return max((it.queue_s for it in streams if hasattr(it, "queue_s")), default=None)

    def max_unread_bytes(self) -> int:
        return sum(part.max_unread_bytes() for part in self._parts if part.num_open)

    async def close(self) -> None:
        parts, self._parts = self._parts, []
        if len(parts) == 1:
            await parts[0].stream.close()
        elif parts:
            for read in self._reads:
                read.cancel()
            closes = [part.stream.close() for part in parts]
            await asyncio.shield(asyncio.gather(*self._reads, *closes, return_exceptions=True))

    async def _read_any(self) -> None:
        """Read every stream at once: one left unread would look like a slow reader."""
        while self._unread:
            part = self._unread.pop()
            self._reads[asyncio.create_task(part.stream.read())] = part
        done, _ = await asyncio.wait(self._reads, return_when=asyncio.FIRST_COMPLETED)
        for read in done:
            self._receive(self._reads.pop(read), read.result())

    def _receive(self, part: PromptRun, items: list[PromptScores | Output]) -> None:
        assert items, "a stream ends only after its choices"
        part.receive(items, self.usage)
        self._ready.append(part)
        self.worker_id = self.worker_id or part.stream.worker_id
