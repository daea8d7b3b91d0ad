"""One job from its arrival to its end, across however many workers that takes.

A flight holds the prompt and every token received, so any worker can continue it. It books the
prompt when it first hears of an admission, and all later work as recomputed. It never waits:
`stream.py` does that for the HTTP layer.
"""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from warmfleet.cluster.link.messages import Abort, Pause
from warmfleet.cluster.router_side.worker_client import WorkerClient
from warmfleet.router.backend import Job, Refusal, Sources
from warmfleet.router.counting.ledger import Ledger
from warmfleet.router.routing.placement import Placement
from warmfleet.worker.protocol import Choice, Output, PromptScores, Request

log = logging.getLogger(__name__)

_MAX_UNREAD_OUTPUTS = 1024  # Past this, the worker pauses the request until its reader catches up.


@dataclass(eq=False)
class Leg:
    """A flight's stay on one worker."""

    id: int
    flight: "Flight"
    worker: WorkerClient
    placement: Placement


class Control(Protocol):
    """What a flight needs from its dispatcher."""

    ledger: Ledger
    clock: Callable[[], float]

    def ground(self, flight: "Flight") -> None:
        """Take a flight off its worker, or out of the queue."""


class Flight:
    """Owns one job's progress: the tokens received so far, and the news that is yet to be read.

    It is on at most one worker at a time, and its prompt enters the ledger at most once.
    """

    def __init__(self, job: Job, root: bytes, hashes: Sequence[int], control: Control) -> None:
        self.job = job
        self.root = root
        self.hashes = hashes
        self.on_news: Callable[[], None] = lambda: None  # Called when `take_news` has something.
        self.placement: Placement | None = None  # This and the next two are as first admitted.
        self.sources = Sources()
        self.retained_tokens = 0
        self.leg: Leg | None = None
        self.generated: list[list[int]] = [[] for _ in range(job.n)]
        self.refused_by: set[str] = set()
        self.lost_workers = 0  # Since its last token.
        self.arrived_s = control.clock()
        self._control = control
        self._ledger = control.ledger
        self._open_choices = set(range(job.n))
        self._scored_until = 1
        self._news: list[PromptScores | Output] = []
        self._refusal: Refusal | None = None
        self._ending = "stop"
        self._is_paused = self._is_closed = False
        self._num_counted = 0
        self._admitted_s = self._first_token_s = self._last_token_s = 0.0

    # What its reader calls.

    @property
    def queue_s(self) -> float:
        return (self._admitted_s if self.is_admitted else self._control.clock()) - self.arrived_s

    def take_news(self) -> list[PromptScores | Output] | None:
        """Return all that is unread: [] once every choice has ended, or None if more is to come."""
        if not self._news:
            if self._refusal:
                raise self._refusal
            return None if self._open_choices else []
        news, self._news = self._news, []
        if self._is_paused:
            self._pause(False)
        return news

    def count(self, num_tokens: int) -> None:
        self._num_counted += num_tokens
        self._ledger.count(self.job.tenant, "output_tokens", num_tokens)

    def stop(self, choice: int) -> None:
        self._news = [n for n in self._news if not (isinstance(n, Output) and n.choice == choice)]
        if choice in self._open_choices:
            if self.leg:
                self.leg.worker.link.send(Abort(self.leg.id, choice))
            self._end_choice(choice)
            self.on_news()

    def close(self) -> bool:
        """Abort what still runs, and book the end. False if there was nothing to book."""
        if self._is_closed:
            return False
        self._is_closed = True
        if self._open_choices:
            self._ending = "error" if self._refusal else "abort"
            self._control.ground(self)
        if self.is_admitted:
            self._book_end()
        return self.is_admitted

    # What the dispatcher calls.

    @property
    def is_admitted(self) -> bool:
        return self.placement is not None

    @property
    def is_unfinished(self) -> bool:
        return bool(self._open_choices)

    def request(self, request_id: int) -> Request:
        """The request for a new worker, with the tokens that earlier workers generated."""
        job, self._is_paused = self.job, False
        return Request(
            id=request_id,
            root=self.root,
            tokens=job.tokens,
            hashes=self.hashes,
            sampling=job.sampling,
            choices=[Choice(n, self.generated[n][:]) for n in sorted(self._open_choices)],
            prompt_logprobs=job.prompt_logprobs if self._scored_until < len(job.tokens) else None,
            priority=job.priority,
            cache_prompt=job.cache_prompt,
            retain_s=job.retain_s,
            retain_tokens=job.retain_tokens,
            displaced=self.is_admitted,
            marks=job.marks,
            tenant=job.tenant,
            weight=job.weight,
        )

    def admit(self, leg: Leg, sources: Sources, retained_tokens: int = 0) -> None:
        job, placement = self.job, leg.placement
        if self.is_admitted:
            resumed = sum(len(self.generated[choice]) for choice in self._open_choices)
            again = len(job.tokens) - sources.cached + resumed
            self._ledger.count(job.tenant, "failovers")
            self._ledger.count(job.tenant, "recomputed_tokens", again)
            log.info("request=%s resumed on worker=%s", job.request_id, leg.worker.id)
            return
        self.placement, self.sources, self._admitted_s = placement, sources, self._control.clock()
        self.retained_tokens = retained_tokens
        self._ledger.book_prompt(job.tenant, sources, placement.expected_tokens)
        for name, amount in placement.notes.items():
            self._ledger.count(job.tenant, name, amount)
        log.debug(
            "request=%s worker=%s reason=%s prompt=%d expected=%d cached=%d",
            *(job.request_id, leg.worker.id, placement.reason, len(job.tokens)),
            *(placement.expected_tokens, sources.cached),
        )

    def take_scores(self, scores: PromptScores) -> None:
        """Keep those that an earlier worker did not already give."""
        if fresh := scores.scores[self._scored_until - scores.start :]:
            self._news.append(PromptScores(scores.request_id, self._scored_until, fresh))
            self._scored_until += len(fresh)
            self.on_news()

    def take_output(self, output: Output, now_s: float) -> None:
        if output.choice not in self._open_choices:
            return
        if not self._first_token_s:
            self._first_token_s = now_s
            self._ledger.observe("time_to_first_token_seconds", now_s - self.arrived_s)
        elif now_s > self._last_token_s:
            self._ledger.observe("inter_token_latency_seconds", now_s - self._last_token_s)
        self._last_token_s, self.lost_workers = now_s, 0
        if output.token is not None:
            self.generated[output.choice].append(output.token)
        self._news.append(output)
        if output.finish:
            self._ending = output.finish
            self._end_choice(output.choice)
        elif len(self._news) > _MAX_UNREAD_OUTPUTS and not self._is_paused:
            self._pause(True)
        self.on_news()

    def fail(self, refusal: Refusal) -> None:
        if self._open_choices and not self._refusal and not self._is_closed:
            self._refusal = refusal
            if not self.is_admitted and refusal.status != 400:
                self._ledger.count(self.job.tenant, "rejected")
            self._control.ground(self)
            self.on_news()

    def _end_choice(self, choice: int) -> None:
        self._open_choices.remove(choice)
        if not self._open_choices:
            self._control.ground(self)

    def _pause(self, paused: bool) -> None:
        self._is_paused = paused
        if self.leg:
            self.leg.worker.link.send(Pause(self.leg.id, paused))

    def _book_end(self) -> None:
        observe, num_tokens = self._ledger.observe, self._num_counted
        self._ledger.count(self.job.tenant, f"ended_{self._ending}")
        observe("request_prompt_tokens", len(self.job.tokens))
        observe("request_generation_tokens", num_tokens)
        observe("request_queue_time_seconds", self.queue_s)
        observe("e2e_request_latency_seconds", self._control.clock() - self.arrived_s)
        if self._first_token_s:
            decode_s = self._last_token_s - self._first_token_s
            observe("request_prefill_time_seconds", max(self._first_token_s - self._admitted_s, 0))
            observe("request_decode_time_seconds", decode_s)
            if (longest := max(map(len, self.generated))) > 1:
                observe("request_time_per_output_token_seconds", decode_s / (longest - 1))
