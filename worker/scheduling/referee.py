"""Shares a worker's *room* among tenants: its slots and its blocks.

A tenant's share of each is its weight's part of what is left by those that want less than theirs.
Within its share, it takes what is free, or else preempts the tenant that is furthest above. Beyond
its share, it takes only what is left once room is set aside for the next sequence of each tenant
that is within its share, or that has held less over time. That order in time settles what shares
cannot: a fraction of a slot, and a request that is larger than a share.

Nobody preempts to go beyond a share, so a preemption is never answered by another. The exception
is an *overdue* sequence, which has been next for long and has still found no room.
"""

from bisect import bisect_left
from collections.abc import Container, Iterable
from math import ceil
from typing import TYPE_CHECKING

from warmfleet.worker.cache.prefix import Match
from warmfleet.worker.scheduling.fair_clock import ROUNDING, FairClock
from warmfleet.worker.scheduling.sequence import Seq
from warmfleet.worker.scheduling.tenancy import Tenancy, total_weight
from warmfleet.worker.scheduling.waiting import by_rank

if TYPE_CHECKING:
    from warmfleet.worker.scheduling.scheduler import Schedule, Scheduler

CENSUS_STEPS = 16  # Footprints are counted afresh this often.
# Blocks that are taken must be computed again, and some will soon be free anyway. So a tenant waits
# this many steps before it preempts for them. One that holds little waits less, and for a short
# prompt not at all.
PATIENT_STEPS = 512
SHORT_TOKENS, TOKENS_PER_PATIENT_STEP = 2048, 16
OVERDUE_STEPS = 2048
PROTECTED_TOKENS = 256  # An overdue sequence keeps its room until it has drawn this many.
MAX_WARM_LEAD = 128  # In steps with all of the worker's room
TINY = 1e-9


class Referee:
    def __init__(self, scheduler: "Scheduler") -> None:
        self._scheduler, self._door, self._pool = scheduler, scheduler.door, scheduler.cache.pool
        self._tenancies, self._lines = scheduler.tenancies, scheduler.waiting.lines
        self._holders = scheduler.tenancies.holders
        self._clock = FairClock()
        self._slots = self._blocks = 0.0  # A share, for each unit of weight
        self._largest_crowd = 0.0  # The most blocks of a tenant with several sequences and too many
        self._has_slot_victim = False
        self.invited: dict[Tenancy, int] = {}  # Who may try for room in this step, and in what turn
        self._overdue: Seq | None = None  # Nobody else is invited.
        self._protected: Seq | None = None
        self._protected_until = 0  # A position
        self._arrivals: list[Seq] = []  # Since the last step
        self._was_short = self._found_victim_busy = False
        self._census_in = 0

    def note_arrival(self, seq: Seq) -> None:
        if self._tenancies.are_several:
            self._arrivals.append(seq)

    @property
    def needs_landing(self) -> bool:
        """Whether the next step is likely to preempt, which it cannot with one in flight."""
        if self._found_victim_busy:
            return True
        lines = self._lines
        firsts = [
            seq
            for seq in self._arrivals
            if (line := lines.get(seq.group.tenancy)) and line.first is seq
        ]
        if not firsts:
            return False
        self._measure()
        num_slots = sum(self._has_slot_right(seq.group.tenancy) for seq in firsts)
        num_blocks = sum(seq.footprint for seq in firsts if self._may_take_blocks(seq))
        if self._has_slot_victim and num_slots > self._num_free_slots:
            return True
        spare = self._pool.num_available - len(self._scheduler.running)  # Each may grow first.
        return num_blocks > 0 and num_blocks + self._door.num_promised() > spare

    def begin_step(self) -> None:
        self._arrivals.clear()
        self._found_victim_busy = False
        self._census_in -= 1
        if self._census_in <= 0 and self._tenancies.are_several:
            self._census_in = CENSUS_STEPS
            self._recount(self._scheduler.running)
        seq = self._protected
        if seq and (seq.state != "running" or seq.num_computed >= self._protected_until):
            self._protected = None

    def resting(self) -> list[Seq]:
        """Streams that sit a step out, because they would leave none of it to others' prompts."""
        scheduler, budget = self._scheduler, self._scheduler.config.max_batch_tokens
        num_spare = budget - len(scheduler.running) + len(scheduler.prefilling)
        if num_spare > budget // 2 or not self._tenancies.are_several:
            return []
        weight = self._measure()
        most = max(self._holders, key=lambda it: len(it.running) / it.weight)
        wanted = sum(seq.num_left for seq in scheduler.prefilling if seq not in most.running) + sum(
            scheduler.waiting.num_expected(line.first)
            for it, line in self._lines.items()
            if it is not most and self._is_owed(line.first)
        )
        streams = [seq for seq in most.running if seq not in scheduler.prefilling]
        excess = ceil(len(streams) - budget * most.weight / weight)
        count = min(min(wanted, budget // 2) - num_spare, excess, len(streams) - 1)
        return sorted(streams, key=by_rank)[-count:] if count > 0 else []

    def invite(self) -> None:
        """Decide which of the waiting tenants may try for room in this step."""
        lines, self._overdue, self.invited, self._was_short = self._lines, None, {}, False
        if not (self._tenancies.are_several and self._lines):
            self._clock.meet(())
            self.invited = dict.fromkeys(self._lines if self._num_free_slots else (), 0)
            return
        self._measure()
        self._clock.meet(self._lines)
        in_turn = sorted(self._lines, key=self._clock.tags.__getitem__)
        if len(in_turn) <= self._scheduler.max_running:  # With more, newcomers could starve others.
            in_turn.sort(key=lambda it: not (it.is_new and self._has_block_right(lines[it].first)))
        num_slots, num_blocks = self._num_free_slots, float(self._pool.num_available)
        if num_slots or self._has_slot_victim:
            # Of the rest, only those that may have a right to a slot are worth a look.
            least = 0 if self._has_slot_victim else 1 / max(self._slots, TINY)
            hopeful = in_turn[:num_slots] + [it for it in in_turn[num_slots:] if it.weight >= least]
            firsts = [lines[it].first for it in hopeful]
            places = {it: place for place, it in enumerate(hopeful)}
            for seq in sorted(firsts, key=self._is_owed, reverse=True):
                has_slot = num_slots > 0 or self._has_slot_right(seq.group.tenancy)
                if has_slot and (num_blocks >= 0 or self._may_skip_turn(seq)):
                    self.invited[seq.group.tenancy] = places[seq.group.tenancy]
                num_slots -= 1
                num_blocks -= seq.footprint
        self._was_short = len(self.invited) < len(in_turn)
        self._watch_for_starving(in_turn)

    def _watch_for_starving(self, in_turn: list[Tenancy]) -> None:
        tenancy = next((it for it in in_turn if not it.running), None)
        if tenancy is None or self._clock.is_ahead(tenancy):
            return
        seq = self._lines[tenancy].first
        seq.num_steps_next += 1
        if seq.num_steps_next > OVERDUE_STEPS and self._protected is None:
            self._overdue, self.invited = seq, {tenancy: 0}

    def end_step(self, schedule: "Schedule") -> None:
        """If room was short, charge each tenant for the kind of which it holds the most."""
        if not self._tenancies.are_several:
            return
        self._recount(seq for seq in self._scheduler.prefilling if seq in schedule.served)
        if self._was_short:
            slots, blocks = self._scheduler.max_running, self._pool.num_blocks
            for it in filter(self._clock.tags.__contains__, self._holders):
                self._clock.charge(it, max(len(it.running) / slots, it.num_blocks / blocks))

    # Shares.

    @property
    def _num_free_slots(self) -> int:
        return self._scheduler.max_running - len(self._scheduler.running)

    def _measure(self) -> float:
        """Work out the shares, and return the weight of all tenants with work."""
        slots, blocks = self._scheduler.max_running, float(self._pool.num_blocks)
        served = [it for it in self._holders if it not in self._lines]
        weight = total_weight(self._lines)
        total = weight + total_weight(served)
        slots_each, blocks_each = slots / total, blocks / total
        for it in served:
            if len(it.running) > slots_each * it.weight or it.num_blocks > blocks_each * it.weight:
                weight += it.weight
            else:
                slots -= len(it.running)
                blocks -= it.num_blocks
        self._slots = slots * ROUNDING / (weight or total)
        self._blocks = blocks * ROUNDING / (weight or total)
        crowds = [it for it in self._holders if len(it.running) > 1]
        self._has_slot_victim = any(map(self._exceeds_slots, crowds))
        self._largest_crowd = max(
            (it.num_blocks for it in crowds if self._exceeds_blocks(it)), default=0.0
        )
        return total

    def _exceeds_slots(self, tenancy: Tenancy) -> bool:
        """A tenant's only slot is never too many."""
        return len(tenancy.running) > max(self._slots * tenancy.weight, 1)

    def _exceeds_blocks(self, tenancy: Tenancy) -> bool:
        return tenancy.num_blocks > self._blocks * tenancy.weight

    def _has_slot_right(self, tenancy: Tenancy) -> bool:
        """However small its share, a newcomer may have one slot of a tenant with too many."""
        is_within = len(tenancy.running) + 1 <= self._slots * tenancy.weight
        return is_within or (tenancy.is_new and self._has_slot_victim)

    def _has_block_right(self, seq: Seq) -> bool:
        """Likewise, a newcomer may have the blocks for one request that is small beside a crowd.

        A tenant that has held more than its share over time has a right to only half of it, so that
        others with larger requests can catch up.
        """
        tenancy = seq.group.tenancy
        used = self._share_used(seq)
        if used <= 0.5 or (used <= 1 and not self._clock.is_ahead(tenancy)):
            return True
        return tenancy.is_new and 2 * seq.footprint < self._largest_crowd

    def _may_skip_turn(self, seq: Seq) -> bool:
        """Whether it may have blocks that are set aside: by right, or so as not to lose a hit.

        A prompt that mostly repeats its tenant's newest running one needs few blocks now, and would
        find its prefix evicted after everybody's turn. The tenant pays that lead back later.
        """
        if self._has_block_right(seq):
            return True
        group, tenancy = seq.group, seq.group.tenancy
        if not tenancy.running or self._clock.lead(tenancy) > MAX_WARM_LEAD:
            return False
        newest = next(reversed(tenancy.running)).group
        return 4 * group.blocks_in_common(newest) > 3 * len(group.request.hashes)

    def _share_used(self, seq: Seq) -> float:
        """How much of its share of the blocks a tenant would hold with this sequence."""
        tenancy = seq.group.tenancy
        return (tenancy.num_blocks + seq.footprint) / max(self._blocks * tenancy.weight, TINY)

    def _is_owed(self, seq: Seq) -> bool:
        return self._has_slot_right(seq.group.tenancy) and self._has_block_right(seq)

    def _may_take_blocks(self, seq: Seq) -> bool:
        tenancy = seq.group.tenancy
        patience = PATIENT_STEPS
        if tenancy.is_new or self._share_used(seq) <= 0.5:
            extra = self._scheduler.waiting.num_expected(seq) - SHORT_TOKENS
            patience = min(patience, extra // TOKENS_PER_PATIENT_STEP)
        return tenancy.num_denials >= patience and self._is_owed(seq)

    def _recount(self, seqs: Iterable[Seq]) -> None:
        for seq in seqs:
            footprint = self._num_held(seq) + self._door.num_owed(seq)
            seq.group.tenancy.num_blocks += footprint - seq.footprint
            seq.footprint = footprint

    def _num_held(self, seq: Seq) -> float:
        """Count a sequence's blocks, with each shared one split among its holders."""
        assert seq.lease is not None
        blocks, ref_counts = seq.block_ids, self._pool.ref_counts
        start, shared = 0, 0.0
        # Holders only get fewer along a sequence. A run goes on until a quarter have left.
        while start < len(blocks) and (count := ref_counts[blocks[start]]) > 1:
            stop = bisect_left(blocks, -(3 * count // 4), start, key=lambda it: -ref_counts[it])
            start, shared = stop, shared + (stop - start) / count
        return shared + len(blocks) - start + seq.lease.num_reserved + len(seq.state_ids)

    # Within a step.

    def is_worth_trying(self, seq: Seq) -> bool:
        """Whether a sequence may find room, which spares many a lookup."""
        if not self._tenancies.are_several:
            return self._num_free_slots > 0 and seq is not self._door.stalled
        has_right = seq is self._overdue or self._has_slot_right(seq.group.tenancy)
        self._was_short |= not (has_right or self._num_free_slots)
        return has_right or self._num_free_slots > 0

    def find_room(self, schedule: "Schedule", seq: Seq, match: Match) -> Match | None:
        """Preempt others if a sequence may. Return its match as it is now, if it can start."""
        door, tenancy = self._door, seq.group.tenancy
        if not self._tenancies.are_several:
            door.stalled = None if door.has_room(schedule, seq, match) else seq
            return None if door.stalled else match
        seq.footprint = door.cost(seq, match)
        if not door.has_hidden_room(seq):
            return None
        is_overdue = seq is self._overdue
        has_slot_right = is_overdue or self._has_slot_right(tenancy)
        has_block_right = is_overdue or self._has_block_right(seq)
        slots, blocks = (0, 0.0) if has_slot_right and has_block_right else self._aside(tenancy)
        if is_overdue or self._may_skip_turn(seq):
            blocks = 0
        while has_slot_right or self._num_free_slots > slots:
            if not door.has_room(schedule, seq, match, blocks):
                victims = self._over_in_blocks(seq)
            elif not self._num_free_slots:
                victims = self._over_in_slots(seq)
            else:
                if is_overdue:
                    self._protect(seq)
                return match
            others = (it for it in victims if it is not tenancy)
            if (victim := self._last_of(others, schedule.served)) is None:
                break
            if not self._scheduler.preempt(schedule, victim):
                self._found_victim_busy = True
                break
            self.invited.pop(victim.group.tenancy, None)
            match = door.lookup(seq)
        self._was_short = True
        tenancy.num_denials += self._is_owed(seq)
        return None

    def _aside(self, tenancy: Tenancy) -> tuple[int, float]:
        """The slots and blocks to leave for the tenants that have a better claim than this one."""
        own_place, budget = self.invited[tenancy], self._scheduler.config.max_batch_tokens
        slots, blocks = 0, 0.0
        for it, place in self.invited.items():
            if it is tenancy or (line := self._lines.get(it)) is None:
                continue
            if self._is_owed(seq := line.first):  # It may start as many as a step can compute.
                in_step = min(len(line.ranked), budget // self._scheduler.waiting.num_expected(seq))
                count = max(min(in_step, int(self._slots * it.weight) - len(it.running)), 1)
                lacking = max(self._blocks * it.weight - it.num_blocks, seq.footprint)
                slots, blocks = slots + count, blocks + min(count * seq.footprint, lacking)
            if place < own_place:
                slots, blocks = slots + 1, blocks + seq.footprint
        return slots, blocks

    def _protect(self, seq: Seq) -> None:
        self._protected, self._protected_until = seq, len(seq.tokens) + PROTECTED_TOKENS
        self._overdue, seq.num_steps_next = None, 0

    def _over_in_slots(self, seq: Seq) -> list[Tenancy]:
        over = [it for it in self._holders if seq is self._overdue or self._exceeds_slots(it)]
        return sorted(over, key=lambda it: len(it.running) / it.weight, reverse=True)

    def _over_in_blocks(self, seq: Seq) -> list[Tenancy]:
        if seq is self._overdue:
            return self._by_blocks()
        if not self._may_take_blocks(seq):
            return []
        least = 1 if self._share_used(seq) <= 1 else 2  # A newcomer takes only from a crowd.
        over = filter(self._exceeds_blocks, self._by_blocks())
        return [it for it in over if len(it.running) >= least]

    def growth_victim(self) -> Seq:
        """Who makes way when a running sequence needs a block, and there is none."""
        victim = self._last_of(self._by_blocks()) or self._protected
        assert victim is not None
        return victim

    def _by_blocks(self) -> list[Tenancy]:
        return sorted(self._holders, key=lambda it: it.num_blocks / it.weight, reverse=True)

    def _last_of(self, tenancies: Iterable[Tenancy], spared: Container[Seq] = ()) -> Seq | None:
        """The sequence that ranks last, of the first of these tenants that has one to give."""
        for tenancy in tenancies:
            seqs = [it for it in tenancy.running if it is not self._protected and it not in spared]
            if seqs:
                return max(seqs, key=by_rank)
        return None
