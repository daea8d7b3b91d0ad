"""Decides where each grammar's masks are computed, so that costly ones hold up nobody else.

A cheap mask is computed inside the step that needs it, where a GPU's forward pass hides it. Any
other is computed on a thread, while its sequence sits steps out, and so is a resumed sequence's
replay. What a mask costs is known only afterwards, so two allowances of processor time decide:

- A grammar's pays for all its masks. While it is overdrawn, the grammar is costly.
- A tenant's pays for its masks inside steps, however many grammars they are spread over. While it
  is overdrawn, all that tenant's grammars count as costly.

A grammar can turn costly in the middle of a step. Once its tenant is far overdrawn, the rest of
that tenant's draws in the step are late: they are void, and their sequences queue again.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, field
from functools import partial
from time import monotonic, sleep, thread_time
from typing import TYPE_CHECKING, NamedTuple

from warmfleet.worker.protocol import Request
from warmfleet.worker.sampling.grammars import Constraint, GrammarCache, TenantGrammar, TokenMask

if TYPE_CHECKING:
    from warmfleet.worker.sampling.sampler import Row

GRAMMAR_MASK_S = 0.0005  # What a grammar earns with each mask
TENANT_MASK_S = 0.0001  # What a tenant earns with each mask,
TENANT_SHARE = 0.1  # and the part of all time that it earns too
MAX_ALLOWANCE_S = 0.03  # Enough for a schema's first masks, which build its lexer
MAX_OVERDRAFT_S = 0.03
REPLAY_HOLD_S = 0.0002  # A replay holds the GIL, and lets go of it this often.


@dataclass(slots=True)
class Allowance:
    left_s: float = MAX_ALLOWANCE_S

    def add(self, seconds: float) -> None:
        self.left_s = min(self.left_s + seconds, MAX_ALLOWANCE_S)


class MaskOutcome(NamedTuple):
    mask: TokenMask | ValueError
    cost_s: float  # Without any replay, which says nothing of the masks to come


@dataclass(slots=True, eq=False)
class GrammarWalk:
    """One sequence's way through its grammar. While it has a job, that owns the constraint."""

    party: "Party"
    tokens: Sequence[int]
    start: int
    position: int  # That of its next draw. It is past `tokens` while the last one is in flight.
    constraint: Constraint | None = None
    job: Future[MaskOutcome] | None = None  # For the mask at `position`
    has_left: bool = False

    @property
    def has_mask(self) -> bool:
        return self.job.done() if self.job else self.position == self.start

    @property
    def num_consumed(self) -> int:
        return self.constraint.position if self.constraint else self.start

    def advance(self, output: Sequence[int]) -> MaskOutcome:
        try:
            constraint = self._begun()
            if len(output) > 1:
                self._replay(constraint, output[:-1])
        except ValueError as error:
            return MaskOutcome(error, 0)
        start_s = thread_time()
        try:
            constraint.extend(output[-1:])
            return MaskOutcome(constraint.next_mask(), thread_time() - start_s)
        except ValueError as error:
            return MaskOutcome(error, thread_time() - start_s)

    def forced(self) -> list[int]:
        constraint = self._begun()
        constraint.extend(self.tokens[constraint.position :])
        return constraint.forced()

    def _begun(self) -> Constraint:
        if self.constraint is None:
            self.constraint = self.party.grammar.result().constraint.copy(self.start)
        return self.constraint

    def _replay(self, constraint: Constraint, output: Sequence[int]) -> None:
        held_s = thread_time()
        for token in output:
            if self.has_left:
                raise ValueError("its request has left")
            constraint.extend((token,))
            if thread_time() - held_s > REPLAY_HOLD_S:
                sleep(0)
                held_s = thread_time()


@dataclass(slots=True, eq=False)
class Party:
    """The sequences that follow one grammar."""

    grammar: TenantGrammar
    allowance: Allowance = field(default_factory=Allowance)
    walks: dict[int, GrammarWalk] = field(default_factory=dict)  # By sequence id
    resumed: set[GrammarWalk] = field(default_factory=set)  # Those whose replay has yet to begin
    jobs: list[Future[MaskOutcome]] = field(default_factory=list)  # Until they are paid for
    has_failed: bool = False


class Pacer:
    """Owns each sequence's place in its grammar. Only the engine's thread calls it."""

    def __init__(self, grammars: GrammarCache) -> None:
        self.grammars = grammars
        self._parties: dict[TenantGrammar, Party] = {}
        self._walks: dict[int, GrammarWalk] = {}
        self._allowances: defaultdict[str, Allowance] = defaultdict(Allowance)  # By tenant
        self._unexpected: dict[int, Constraint] = {}
        self._now_s = monotonic()

    def expect(self, request: Request, histories: Mapping[int, Sequence[int]]) -> None:
        assert request.sampling.grammar is not None
        grammar = self.grammars.hold(request.tenant, request.sampling.grammar, request.priority)
        party = self._parties.setdefault(grammar, Party(grammar))
        for sequence_id, tokens in histories.items():
            walk = GrammarWalk(party, tokens, len(request.tokens), len(tokens))
            self._walks[sequence_id] = party.walks[sequence_id] = walk
            if walk.position > walk.start:
                party.resumed.add(walk)

    def release(self, sequence_id: int) -> None:
        self._unexpected.pop(sequence_id, None)
        if (walk := self._walks.pop(sequence_id, None)) is None:
            return
        party, walk.has_left = walk.party, True
        if walk.job:
            walk.job.cancel()
        del party.walks[sequence_id]
        party.resumed.discard(walk)
        if not party.walks:
            del self._parties[party.grammar]
            is_free = all(job.done() for job in party.jobs)
            self.grammars.let_go(party.grammar, is_free and not party.has_failed)

    def can_draw(self, sequence_id: int) -> bool:
        walk = self._walks[sequence_id]
        return walk.party.grammar.is_compiled and (walk.has_mask or self._is_in_step(walk.party))

    def unready(self, patience_s: float) -> list[int]:
        """Start the masks that threads must compute, after waiting a little for earlier ones."""
        if patience_s and (jobs := [job for it in self._parties.values() for job in it.jobs]):
            wait(jobs, patience_s, FIRST_COMPLETED)
        last_s, self._now_s = self._now_s, monotonic()
        for tenant, allowance in list(self._allowances.items()):
            allowance.add(TENANT_SHARE * (self._now_s - last_s))
            if allowance.left_s == MAX_ALLOWANCE_S:
                del self._allowances[tenant]
        for party in self._parties.values():
            if party.jobs:
                self._pay_for_jobs(party)
        unready: list[int] = []
        for party in self._parties.values():
            if not party.grammar.is_compiled:
                unready += party.walks
            elif not self._is_in_step(party):
                self._start_jobs(party)
                unready += [id_ for id_, walk in party.walks.items() if not walk.has_mask]
        return unready

    def mask(self, row: "Row") -> TokenMask | None:
        """The mask for a draw, or None if it is late. Raises ValueError if the grammar failed."""
        if (walk := self._walks.get(row.draw.sequence_id)) is None:
            return self._unexpected_mask(row)
        try:
            mask = self._find_mask(walk, row)
        except ValueError:
            walk.party.has_failed = True  # Its lexer may have failed too.
            raise
        if mask:
            walk.position = row.position + 1
            self.grammars.note_use(walk.party.grammar)
        return mask

    def forced(self, sequence_id: int) -> list[int] | None:
        """What must follow a sequence's tokens. None unless its masks are computed inside steps."""
        walk = self._walks.get(sequence_id)
        if walk is None or walk.job or walk.party.has_failed or not self._is_in_step(walk.party):
            return None
        start_s = thread_time()
        tokens = walk.forced()
        cost_s = thread_time() - start_s
        walk.party.allowance.add(-cost_s)
        self._allowances[walk.party.grammar.tenant].add(-cost_s)
        return tokens

    def _find_mask(self, walk: GrammarWalk, row: "Row") -> TokenMask | None:
        party = walk.party
        if row.position == walk.start:
            return party.grammar.result().mask
        if walk.job and walk.job.done():
            mask, walk.job = walk.job.result().mask, None
        elif party.jobs or self._allowances[party.grammar.tenant].left_s < -MAX_OVERDRAFT_S:
            return None
        else:
            mask, cost_s = walk.advance(row.since(walk.num_consumed))
            self._pay(party, cost_s, cost_s)
        if isinstance(mask, ValueError):
            raise mask
        return mask

    def _is_cheap(self, party: Party) -> bool:
        return party.allowance.left_s > 0 and self._allowances[party.grammar.tenant].left_s > 0

    def _is_in_step(self, party: Party) -> bool:
        return not (party.jobs or party.resumed) and self._is_cheap(party)

    def _start_jobs(self, party: Party) -> None:
        """A grammar that is cheap again gets only replays, so that its jobs run out."""
        for walk in party.resumed if self._is_cheap(party) else party.walks.values():
            if walk.job is None and walk.start < walk.position == len(walk.tokens):
                job = partial(walk.advance, walk.tokens[walk.num_consumed :])
                walk.job = self.grammars.threads.submit(party.grammar.tenant, party, job)
                party.jobs.append(walk.job)
        party.resumed.clear()

    def _pay_for_jobs(self, party: Party) -> None:
        jobs, party.jobs = party.jobs, []
        for job in jobs:
            if not job.done():
                party.jobs.append(job)
            elif not job.cancelled():
                self._pay(party, job.result().cost_s, 0)

    def _pay(self, party: Party, cost_s: float, in_step_s: float) -> None:
        party.allowance.add(GRAMMAR_MASK_S - cost_s)
        self._allowances[party.grammar.tenant].add(TENANT_MASK_S - in_step_s)

    def _unexpected_mask(self, row: "Row") -> TokenMask:
        """For a caller that drives a runner without `expect`, all is done on the spot."""
        sequence_id, _, start, sampling = row.draw
        if sequence_id not in self._unexpected:
            assert sampling.grammar is not None
            self._unexpected[sequence_id] = self.grammars.start(sampling.grammar, start)
        constraint = self._unexpected[sequence_id]
        constraint.extend(row.since(constraint.position))
        return constraint.next_mask()
