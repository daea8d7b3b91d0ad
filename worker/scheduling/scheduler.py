"""Decides what each step computes: continuous batching, with chunked prefill.

Running streams get their one token first. What is left of the step's token budget goes to prompts,
whether they are running already or `admission` lets them start now. `dealer` divides it, and
`referee` divides slots and blocks; without fairness, prompts simply go in order of rank. What a
model's states add to this is decided in `state_planner`, what a host tier adds in `copy_planner`,
and what a disk adds in `disk_planner`. A step with no prompt may get drafts, from `draft_planner`.
"""

from array import array
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from warmfleet.worker.cache.hidden_budget import HiddenBudget
from warmfleet.worker.cache.order import AWAITED, Policy
from warmfleet.worker.cache.prefix import PrefixCache
from warmfleet.worker.cache.states import StateCache
from warmfleet.worker.config import SchedulerConfig
from warmfleet.worker.protocol import Admitted, Recomputed
from warmfleet.worker.scheduling.admission import Doorkeeper
from warmfleet.worker.scheduling.copy_planner import CopyPlanner
from warmfleet.worker.scheduling.dealer import Dealer
from warmfleet.worker.scheduling.disk_planner import DiskPlanner
from warmfleet.worker.scheduling.draft_planner import DraftPlanner
from warmfleet.worker.scheduling.referee import Referee
from warmfleet.worker.scheduling.retainer import Retainer
from warmfleet.worker.scheduling.sequence import Seq
from warmfleet.worker.scheduling.state_planner import StatePlanner
from warmfleet.worker.scheduling.tenancy import Tenancies
from warmfleet.worker.scheduling.waiting import WaitingQueue, by_rank, overtake
from warmfleet.worker.step import Runner, Save, Scoring, Span


@dataclass(slots=True)
class Schedule:
    """One step's work, with the sequence that each piece is for, and what is left to spend."""

    budget: int
    score_budget: int  # Scoring computes logits even for cached tokens.
    resting: set[int] = field(default_factory=set)  # The ids of sequences that may draw no token.
    decodes: list[Seq] = field(default_factory=list)
    prefills: list[Seq] = field(default_factory=list)
    spans: list[Span] = field(default_factory=list)  # The decodes, then the prefills.
    scorings: list[tuple[Seq, Scoring]] = field(default_factory=list)
    admitted: list[Admitted] = field(default_factory=list)
    recomputed: list[Recomputed] = field(default_factory=list)
    served: set[Seq] = field(default_factory=set)  # The prompts that it admits or works on.
    # Blocks set aside for running sequences to grow into. It is counted only if an admission needs
    # it.
    promised: int | None = None
    num_drafted: int = 0

    @property
    def only_decodes(self) -> bool:
        return bool(self.decodes) and not (self.prefills or self.scorings)


class Scheduler:
    """Owns the waiting queue and the set of running sequences.

    A step never passes `max_batch_tokens` or `max_running`. Every running sequence holds the blocks
    for all positions launched so far, and a waiting one holds none. A sequence's blocks are
    released only when no step in flight writes to them.
    """

    def __init__(
        self,
        config: SchedulerConfig,
        cache: PrefixCache,
        policy: Policy,
        runner: Runner,
        states: StateCache | None = None,
    ) -> None:
        self.states = StatePlanner(config, cache, states) if states else None
        self._row_size = 1 + (states.shape.row_blocks if states else 0)  # Blocks that growth takes
        copies_overlap = runner.overlaps and cache.pool.num_host_blocks
        self.copies = CopyPlanner(config, cache.pool, runner) if copies_overlap else None
        room = getattr(runner, "hidden_store", None)
        self.hidden = HiddenBudget(cache.pool, config.block_size, room) if room else None
        self.config = config
        self.cache = cache
        self.max_running = min(config.max_running, config.max_batch_tokens)
        self.waiting = WaitingQueue(self.states.waiting if self.states else None, config.block_size)
        self.tenancies = Tenancies(config.fairness)
        self.running: dict[Seq, None] = {}
        self.prefilling: dict[Seq, None] = {}  # The running ones whose prompt is not yet computed.
        self.num_preemptions = 0
        self.policy = policy
        self._runner = runner
        self._unready_ids: Callable[[], Collection[int]] = getattr(runner, "unready", tuple)
        self.disk: DiskPlanner | None = None
        self.retainer = Retainer(config, cache, self.states)
        self.door = Doorkeeper(self)
        self.referee = Referee(self)
        self._dealer = Dealer(self)
        has_drafts = config.draft_tokens > 0 and hasattr(runner, "forced")
        self.drafts = DraftPlanner(self, runner, states) if has_drafts else None
        self._unready: list[Seq] = []  # Their grammars are being compiled.

    @property
    def can_admit(self) -> bool:
        first = self.waiting.first
        if self.tenancies.are_several:
            return first is not None  # It may come to preempt another tenant.
        has_slot = len(self.running) < self.max_running
        return has_slot and first is not None and first is not self.door.stalled

    @property
    def can_plan_ahead(self) -> bool:
        """Whether a step can be planned before the results of the one in flight are known."""
        # A preemption frees blocks, and the step in flight may be writing to them.
        if self.referee.needs_landing:
            return False
        available = self.cache.pool.num_available // self._row_size
        return available >= len(self.running) or available >= len(self._outgrown())

    def enqueue(self, seq: Seq) -> None:
        if seq.group.paused:
            return self.tenancies.move(seq, "paused")
        self.tenancies.move(seq, "waiting")
        if not (num_cached := seq.num_seen):
            match = self.door.lookup(seq)
            num_cached = self.door.expected_tokens(seq, match)
            seq.footprint = self.door.cost(seq, match)
        num_tokens = max(len(seq.tokens) - num_cached, 1)
        self.waiting.add(seq, num_tokens)
        self.referee.note_arrival(seq)
        if seq.group.request.sampling.grammar is not None and not self._can_draw(seq):
            # It follows itself, which sets it aside until `_wake_ready` finds its grammar compiled.
            self.waiting.follow(seq, seq, 0, num_tokens)
            self._unready.append(seq)

    def withdraw(self, seq: Seq) -> None:
        """Plan nothing more for a sequence. It keeps its blocks until `release`."""
        if seq.state == "waiting":
            if self.disk:
                self.disk.release(seq)
            self.waiting.remove(seq)
        elif seq.state == "running":
            del self.running[seq]
            self.prefilling.pop(seq, None)
            self.publish(seq)
            self.waiting.wake(seq)

    def release(self, seq: Seq) -> None:
        """Leave a withdrawn sequence's blocks to the cache."""
        assert seq.num_computed == seq.num_launched, "a step in flight writes to these blocks"
        if seq.lease is None:
            return
        self.publish(seq)
        assert seq.group.kind is not None
        request, kind = seq.group.request, AWAITED if seq.group.seqs else seq.group.kind
        if self.states:
            self.states.leave(seq, kind)
        if self.drafts:
            self.drafts.leave(seq)
        if self.disk:
            self.disk.offer_sequence(seq)
        if request.retain_s > 0 and request.cache_prompt:
            self.retainer.keep(seq)
        if len(seq.tokens) > seq.prefill_stop:  # It has drawn a token from these blocks.
            self.cache.vouch(seq.lease, len(seq.tokens) - 1, seq.claimed_s)
        self._stop_keeping_hidden(seq)
        self.cache.release(seq.lease, kind)
        if seq.lease.num_shared:
            pool = self.cache.pool
            pool.spend_if_useless(pool.node_at[seq.block_ids[seq.lease.num_shared - 1]])
        seq.num_seen = max(seq.num_seen, seq.num_computed)
        seq.lease, seq.block_ids, seq.state_ids, self.door.stalled = None, array("i"), (), None

    def requeue(self, seq: Seq) -> None:
        self.withdraw(seq)
        self.release(seq)
        self.enqueue(seq)

    def preempt(self, schedule: Schedule, seq: Seq) -> bool:
        """Send a running sequence back to the queue, unless the step in flight has a span of it."""
        decodes = seq in schedule.decodes
        if seq.num_launched - decodes > seq.num_computed:
            return False
        if decodes:
            index = schedule.decodes.index(seq)
            del schedule.decodes[index], schedule.spans[index]
            seq.num_launched -= 1
            schedule.budget += 1
        self.requeue(seq)
        schedule.recomputed.append(Recomputed(seq.group.id, num_preemptions=1))
        schedule.promised = None
        self.num_preemptions += 1
        return True

    def publish(self, seq: Seq) -> None:
        """Offer all that a sequence has computed to the prefix cache."""
        assert seq.lease is not None
        tokens, stop = seq.tokens, seq.num_computed
        if stop <= tokens.num_prompt or not self.config.cache_outputs:
            self.cache.publish(seq.lease, tokens.prompt, min(stop, tokens.num_prompt))
        else:
            self.cache.publish(seq.lease, tokens, min(stop, len(tokens)))
        if self.states and seq.saves:
            self.states.finish_saves(seq)

    def prefilled(self, seq: Seq) -> None:
        """Share the chunk of a running sequence's prompt that a step has just computed."""
        self.publish(seq)
        self.retainer.prefilled(seq)
        self.door.stalled = None
        if self.states:
            self.states.prefilled(seq)
        if seq.num_computed < seq.prefill_stop:
            self.waiting.wake(seq, seq.num_computed)
        else:
            del self.prefilling[seq]
            self.waiting.wake(seq)
            if self.disk:
                self.disk.offer_sequence(seq)

    def reset_cache(self) -> None:
        self.cache.reset()
        if self.drafts:
            self.drafts.reset()
        if self.disk:
            self.disk.reset()
        for seq in self.prefilling:
            self.waiting.wake(seq)

    def schedule(self) -> Schedule:
        budget = self.config.max_batch_tokens
        schedule = Schedule(budget, budget, set(self._unready_ids()))
        self._wake_ready()
        self.referee.begin_step()
        schedule.resting.update(seq.id for seq in self.referee.resting())
        if self.states:
            for seq in self.prefilling:
                self.states.slide(seq)
        self._grow(schedule)
        self._limit_keepers()
        self._plan_decodes(schedule)
        if self.config.fairness:
            self._dealer.deal(schedule)
        else:
            self._plan_by_rank(schedule)
        if self.drafts:
            self.drafts.plan(schedule)
        if self.copies:
            self.copies.look_ahead(len(self.running))
        if self.hidden:
            self.hidden.make_room(schedule.spans)
        return schedule

    def _limit_keepers(self) -> None:
        """An answer's hidden states are kept only while they take no room that a prompt needs."""
        first, self.door.next_keeper = self.door.next_keeper, None
        if not (self.hidden and self.hidden.keepers):
            return
        if not (first and first.state == "waiting"):
            first = None if self.tenancies.are_several else self.waiting.first
        wanted = self.door.num_blocks(first) if first and first.group.needs else None
        if not self.hidden.fits(wanted):
            self.door.next_keeper = first if wanted and self.tenancies.are_several else None
            for seq in self.running:
                if seq.keeps_hidden and seq not in self.prefilling:
                    self._stop_keeping_hidden(seq)

    def _stop_keeping_hidden(self, seq: Seq) -> None:
        if self.hidden and seq.lease and seq.keeps_hidden:
            self.hidden.let_go(seq.lease)
            seq.keeps_hidden, self.door.stalled = False, None

    def _can_draw(self, seq: Seq) -> bool:
        can_draw = getattr(self._runner, "can_draw", None)
        return can_draw(seq.id) if can_draw else self._runner.ready(seq.group.request.sampling)

    def _wake_ready(self) -> None:
        unready, self._unready = self._unready, []
        for seq in unready:
            if seq.state != "waiting" or self._can_draw(seq):
                self.waiting.wake(seq)
            else:
                self._unready.append(seq)

    def _outgrown(self) -> list[Seq]:
        """The running sequences whose next token needs a new block."""
        size = self.config.block_size
        return [
            seq
            for seq in self.running
            if len(seq.block_ids) * size == seq.num_launched < seq.max_computed
            and seq.num_launched >= seq.prefill_stop
        ]

    def _grow(self, schedule: Schedule) -> None:
        """Give each outgrown sequence a block. With none left, preempt for it."""
        pool = self.cache.pool
        outgrown = [seq for seq in self._outgrown() if seq.id not in schedule.resting]
        if self.copies:
            self.copies.before_growth(len(outgrown))
        for seq in outgrown:
            if self.states and seq.state == "running":
                self.states.slide(seq)
            while seq.state == "running" and pool.num_available < self._row_size:
                is_gone = self.preempt(schedule, self.referee.growth_victim())
                assert is_gone, "the step in flight has landed"
            if seq.state == "running":
                seq.block_ids.append(pool.allocate())
                if self.states:
                    self.states.extend(seq, seq.num_launched + 1)

    def _plan_decodes(self, schedule: Schedule) -> None:
        schedule.decodes = [
            seq for seq in self.running if seq.prefill_stop <= seq.num_launched < seq.max_computed
        ]
        if schedule.resting:
            schedule.decodes = [seq for seq in schedule.decodes if seq.id not in schedule.resting]
        for seq in schedule.decodes:
            start = seq.num_launched
            seq.num_launched = stop = start + 1
            fields = (
                seq.id, seq.tokens, start, stop, seq.block_ids, seq.draws, seq.keeps_hidden,
                seq.state_ids, (), (),
            )  # fmt: skip
            schedule.spans.append(tuple.__new__(Span, fields))  # Twice as fast as Span(*fields).
        schedule.budget -= len(schedule.decodes)

    def plan_prefill(self, schedule: Schedule, seq: Seq, num_kept: int = 0) -> None:
        """Give a running prompt what it can use of both budgets, but for `num_kept` of each."""
        schedule.served.add(seq)
        start = seq.num_launched
        stop = min(seq.prefill_stop, start + schedule.budget - num_kept)
        if self.states:
            stop = self.states.reachable(seq, stop)
        if self._waits_for_copies(schedule, seq, stop):
            return
        if seq.group.lacks_scores:
            self._plan_scoring(schedule, seq, stop, schedule.score_budget - num_kept)
        if seq.group.lacks_scores or seq.id in schedule.resting:
            # Hold back the last token, which draws. A prompt's scores come before its first output.
            stop = min(stop, seq.prefill_stop - 1)
        if stop == start:
            return
        if count := self._num_lacking(seq, stop):
            assert seq.lease is not None
            self.cache.extend(seq.lease, count)
        draws = list(seq.draws) if stop == seq.prefill_stop else []
        if draws and not seq.tokens.generated:
            fresh = (other for other in seq.attached if not other.tokens.generated)
            draws += [other.draws[0] for other in fresh if other.state != "done"]
        saves: list[Save] = []
        if self.states:
            self.states.extend(seq, stop)
            self.states.foresee(seq)
            saves, schedule.promised = self.states.plan_saves(seq, stop), None
        fields = seq.id, seq.tokens, start, stop, seq.block_ids, draws, seq.keeps_hidden
        schedule.prefills.append(seq)
        schedule.spans.append(Span(*fields, seq.state_ids, saves))
        if start < seq.num_seen:
            schedule.recomputed.append(Recomputed(seq.group.id, min(stop, seq.num_seen) - start))
        schedule.budget -= stop - start
        seq.num_launched, seq.is_just_claimed, seq.num_waits = stop, False, 0

    def _num_lacking(self, seq: Seq, stop: int) -> int:
        return max(-(-stop // self.config.block_size) - len(seq.block_ids), 0)

    def _waits_for_copies(self, schedule: Schedule, seq: Seq, stop: int) -> bool:
        """Whether a chunk sits this step out, so that the others need not wait for its blocks."""
        if not (self.copies and schedule.spans and stop > seq.num_launched):
            return False
        for_states = self.states.chunk_cost(seq, stop) if self.states else 0
        if not self.copies.must_wait(seq, self._num_lacking(seq, stop) + for_states):
            return False
        if seq.num_waits == 1:  # Otherwise one step would admit and restore without limit.
            schedule.budget -= stop - seq.num_launched
        return True

    def _plan_scoring(self, schedule: Schedule, seq: Seq, num_hidden: int, budget: int) -> None:
        group, request = seq.group, seq.group.request
        assert request.prompt_logprobs is not None
        start = group.next_score
        stop = min(num_hidden + 1, len(request.tokens), start + budget)
        if stop > start:
            scoring = Scoring(request.tokens, start, stop, seq.block_ids, request.prompt_logprobs)
            schedule.scorings.append((seq, scoring))
            schedule.score_budget -= stop - start
            group.next_score = stop

    def _plan_by_rank(self, schedule: Schedule) -> None:
        for seq in sorted(self.prefilling, key=by_rank):
            if seq.num_launched < seq.prefill_stop:
                self._admit(schedule, ahead_of=seq)
                if schedule.budget == 0 and any(other.id > seq.id for other in schedule.prefills):
                    overtake(seq)
                self.plan_prefill(schedule, seq)
        self._admit(schedule)

    def _admit(self, schedule: Schedule, ahead_of: Seq | None = None) -> None:
        """Start waiting sequences while there is room, or only those ranked `ahead_of` one."""
        while schedule.budget and self.can_admit:
            seq = self.waiting.first
            assert seq is not None
            if ahead_of is not None and ahead_of.rank < seq.rank:
                return
            match = self.door.lookup(seq)
            if self.door.follow_leader(seq, match):
                continue
            if not self.door.has_room(schedule, seq, match):
                self.door.stalled = seq
                return
            if self.door.let_in(schedule, seq, match):
                self.plan_prefill(schedule, seq)
