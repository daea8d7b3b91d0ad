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
from collections.abc import Iterable
from math import ceil
from typing import TYPE_CHECKING

from warmfleet.worker.cache.prefix import Match
from warmfleet.worker.scheduling.fair_clock import FairClock
from warmfleet.worker.scheduling.sequence import Seq
from warmfleet.worker.scheduling.tenancy import Tenancy
from warmfleet.worker.scheduling.waiting import by_rank

if TYPE_CHECKING:
    from warmfleet.worker.scheduling.scheduler import Schedule, Scheduler

CENSUS_STEPS = 16  # Footprints are counted afresh this often.
# Lost blocks must be computed again, and some will soon be free anyway. So a tenant that has half
# of its share of them waits this many steps before it preempts.
PATIENT_STEPS = 64
OVERDUE_STEPS = 512
PROTECTED_TOKENS = 256  # An overdue sequence keeps its room until it has drawn this many.
ROUNDING = 1 + 1e-9


class Referee:
    def __init__(self, scheduler: "Scheduler") -> None:
        self._scheduler, self._door, self._pool = scheduler, scheduler.door, scheduler.cache.pool
        self._tenancies, self._lines = scheduler.tenancies, scheduler.waiting.lines
        self._holders = scheduler.tenancies.holders
        self._clock = FairClock()
        self._slots = self._blocks = 0.0  # A share, for each unit of weight
        self._largest_crowd = 0.0  # The most blocks of a tenant with several sequences and too many
        self._has_slot_victim = False
        self.invited: dict[Tenancy, None] = {}  # Who may try for room in this step, in turn
        self._overdue: Seq | None = None  # Nobody else is invited.
        self._protected: Seq | None = None
        self._protected_until = 0  # A position
        self._arrivals: list[Seq] = []  # Since the last step
        self._was_short = self._found_victim_busy = False
        self._census_in = 0

    # Before a step.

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
        lacks_slots = self._has_slot_victim and num_slots > self._num_free_slots
        return lacks_slots or 0 < num_blocks > self._pool.num_available - self._door.num_promised()

    def begin_step(self) -> None:
        self._arrivals.clear()
        self._found_victim_busy = False
        self._census_in -= 1
        if self._census_in <= 0 and self._tenancies.are_several:
            self._take_census()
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
        self._overdue, self.invited = None, {}
        if not (self._tenancies.are_several and self._lines):
            self._clock.meet(())
            self.invited = dict.fromkeys(self._lines if self._num_free_slots else ())
            return
        self._measure()
        self._advance_clock()
        firsts = [self._lines[it].first for it in self._in_turn()]
        num_slots, num_blocks = self._num_free_slots, float(self._pool.num_available)
        if num_slots or self._has_slot_victim:
            owed = [seq for seq in firsts if self._is_owed(seq)]
            self.invited = dict.fromkeys(seq.group.tenancy for seq in owed)
            num_slots -= len(owed)
            num_blocks -= sum([seq.footprint for seq in owed])
            for seq in firsts:
                if (tenancy := seq.group.tenancy) in self.invited:
                    continue
                has_slot = num_slots > 0 or self._has_slot_right(tenancy)
                if has_slot and (num_blocks >= 0 or self._has_block_right(seq)):
                    self.invited[tenancy] = None
                num_slots -= 1
                num_blocks -= seq.footprint
        self._was_short = len(self.invited) < len(firsts)
        self._watch_for_starving(firsts)

    def _in_turn(self) -> list[Tenancy]:
        return sorted(self._lines, key=self._clock.tags.__getitem__)

    def _advance_clock(self) -> None:
        """While room is short, charge each tenant for the kind that it holds the most of."""
        self._clock.meet(self._lines)
        if self._was_short:
            slots, blocks = self._scheduler.max_running, self._pool.num_blocks
            for it in self._holders:
                if it in self._clock.tags:
                    self._clock.charge(it, max(len(it.running) / slots, it.num_blocks / blocks))

    def _watch_for_starving(self, firsts: list[Seq]) -> None:
        seq = next((seq for seq in firsts if not seq.group.tenancy.running), None)
        if seq is None or self._clock.tags[seq.group.tenancy] > self._clock.now * ROUNDING:
            return
        seq.num_steps_next += 1
        if seq.num_steps_next > OVERDUE_STEPS and self._protected is None:
            self._overdue, self.invited = seq, {seq.group.tenancy: None}

    # Shares.

    @property
    def _num_free_slots(self) -> int:
        return self._scheduler.max_running - len(self._scheduler.running)

    def _measure(self) -> float:
        """Work out the shares, and return the weight of all tenants with work."""
        slots, blocks = self._scheduler.max_running, float(self._pool.num_blocks)
        served = [it for it in self._holders if it not in self._lines]
        weight = sum([it.weight for it in self._lines])
        total = weight + sum([it.weight for it in served])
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
        """Likewise, a newcomer may have the blocks for one request that is small beside a crowd."""
        tenancy = seq.group.tenancy
        is_within = tenancy.num_blocks + seq.footprint <= self._blocks * tenancy.weight
        return is_within or (tenancy.is_new and 2 * seq.footprint < self._largest_crowd)

    def _is_owed(self, seq: Seq) -> bool:
        return self._has_slot_right(seq.group.tenancy) and self._has_block_right(seq)

    def _may_take_blocks(self, seq: Seq) -> bool:
        tenancy = seq.group.tenancy
        is_far_below = 2 * (tenancy.num_blocks + seq.footprint) <= self._blocks * tenancy.weight
        is_urgent = is_far_below or tenancy.is_new or tenancy.num_denials >= PATIENT_STEPS
        return is_urgent and self._is_owed(seq)

    def _take_census(self) -> None:
        self._census_in = CENSUS_STEPS
        for tenancy in self._holders:
            for seq in tenancy.running:
                seq.footprint = self._num_held(seq) + self._door.num_owed(seq)
            tenancy.num_blocks = sum([seq.footprint for seq in tenancy.running])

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
        ahead = [] if has_slot_right and has_block_right else self._ahead_of(tenancy)
        num_aside = 0.0 if has_block_right else sum([it.footprint for it in ahead])
        while has_slot_right or self._num_free_slots > len(ahead):
            if not door.has_room(schedule, seq, match, num_aside):
                victim = self._block_victim(seq)
            elif not self._num_free_slots:
                victim = self._slot_victim(seq)
            else:
                if is_overdue:
                    self._protect(seq)
                return match
            if victim is None:
                break
            if not self._scheduler.preempt(schedule, victim):
                self._found_victim_busy = True
                break
            self.invited.pop(victim.group.tenancy, None)
            match = door.lookup(seq)
        self._was_short = True
        tenancy.num_denials += self._is_owed(seq)
        return None

    def _ahead_of(self, tenancy: Tenancy) -> list[Seq]:
        """The next sequence of each tenant that has a better claim to what is free."""
        tags, lines = self._clock.tags, self._lines
        return [
            lines[it].first
            for it in self.invited
            if it in lines
            and it is not tenancy
            and (tags[it] < tags[tenancy] or self._is_owed(lines[it].first))
        ]

    def _protect(self, seq: Seq) -> None:
        self._protected, self._protected_until = seq, len(seq.tokens) + PROTECTED_TOKENS
        self._overdue, seq.num_steps_next = None, 0

    def _slot_victim(self, seq: Seq) -> Seq | None:
        over = [it for it in self._holders if seq is self._overdue or self._exceeds_slots(it)]
        over.sort(key=lambda it: len(it.running) / it.weight, reverse=True)
        return self._last_of(it for it in over if it is not seq.group.tenancy)

    def _block_victim(self, seq: Seq) -> Seq | None:
        tenancy, over = seq.group.tenancy, self._by_blocks()
        if seq is not self._overdue:
            if not self._may_take_blocks(seq):
                return None
            is_within = tenancy.num_blocks + seq.footprint <= self._blocks * tenancy.weight
            over = [it for it in over if self._exceeds_blocks(it)]
            over = [it for it in over if is_within or len(it.running) > 1]
        return self._last_of(it for it in over if it is not tenancy)

    def growth_victim(self) -> Seq:
        """Who makes way when a running sequence needs a block, and there is none."""
        victim = self._last_of(self._by_blocks()) or self._protected
        assert victim is not None
        return victim

    def _by_blocks(self) -> list[Tenancy]:
        return sorted(self._holders, key=lambda it: it.num_blocks / it.weight, reverse=True)

    def _last_of(self, tenancies: Iterable[Tenancy]) -> Seq | None:
        """The sequence that ranks last, of the first of these tenants that has one to give."""
        for tenancy in tenancies:
            if seqs := [seq for seq in tenancy.running if seq is not self._protected]:
                return max(seqs, key=by_rank)
        return None
