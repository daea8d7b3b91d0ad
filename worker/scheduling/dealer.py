"""Deals out what a step has left for prompts: among tenants, and then among each one's prompts.

The budget goes in small grants, each to the tenant that has had the least for its weight. A token
that is computed or scored is charged, and a cached one is free. A tenant's grant goes to its first
prompt by rank, which is admitted only then. While that one is long, prompts that are much shorter
get every other grant. A tenant that waits for another's prefix spends its own grants on that.
"""

from dataclasses import dataclass, field
from heapq import heapify, heappop, heapreplace
from math import inf
from typing import TYPE_CHECKING, NamedTuple

from warmfleet.worker.scheduling.fair_clock import FairClock
from warmfleet.worker.scheduling.sequence import Seq
from warmfleet.worker.scheduling.tenancy import Tenancy
from warmfleet.worker.scheduling.waiting import overtake

if TYPE_CHECKING:
    from warmfleet.worker.scheduling.scheduler import Schedule, Scheduler

NUM_GRANTS = 8  # In a step. A prompt that needs no more than half of the step gets it in one.
# Admitting a cached prompt costs no budget, but takes time for each block. The tenants of a step
# divide this many blocks, though each may always try one prompt.
MAX_LOOKUP_BLOCKS = 8192


class Chore(NamedTuple):
    """A running prompt that a tenant wants computed as far as `stop`, for one of its sequences."""

    seq: Seq
    wanted_by: Seq
    stop: float = inf


@dataclass(slots=True)
class Hand:
    """One tenant's part in one step."""

    tenancy: Tenancy
    number: int  # Breaks ties.
    chores: list[Chore] = field(default_factory=list)
    may_admit: bool = True  # Until its first prompt finds no room
    may_pass: bool = True  # Whether a short prompt may still be admitted out of turn
    num_looked_up: int = 0  # In blocks
    newest_served: float = -inf  # A sequence's id


Turn = tuple[bool, tuple[float, ...], Hand]  # The lowest is next.


class Dealer:
    def __init__(self, scheduler: "Scheduler") -> None:
        self._scheduler, self._door, self._referee = scheduler, scheduler.door, scheduler.referee
        self._waiting, self._clock = scheduler.waiting, FairClock()
        self._grants: dict[Seq, int] = {}  # A prompt has one span, so its grants are added up.
        self._planned: set[Seq] = set()
        self._budget = self._grant_size = self._max_looked_up = 0

    def deal(self, schedule: "Schedule") -> None:
        self._referee.invite()
        hands = self._hands()
        newcomers = set(self._clock.meet(hands))
        if hands:
            self._take_turns(schedule, hands, newcomers)
        self._referee.end_step(schedule)

    def _take_turns(
        self, schedule: "Schedule", hands: dict[Tenancy, Hand], newcomers: set[Tenancy]
    ) -> None:
        self._budget, self._grant_size = schedule.budget, max(schedule.budget // NUM_GRANTS, 1)
        self._max_looked_up = MAX_LOOKUP_BLOCKS // len(hands)
        turns = [self._turn(hand, it in newcomers) for it, hand in hands.items()]
        heapify(turns)
        while turns and schedule.budget:  # It goes round again if grants were left unused.
            self._grant(schedule, turns)
            self._plan_grants(schedule)
        for hand in hands.values():
            for seq, wanted_by, _ in hand.chores:
                if seq is wanted_by and seq.id < hand.newest_served and self._is_passed(seq):
                    overtake(seq)
        self._planned.clear()

    def _hands(self) -> dict[Tenancy, Hand]:
        hands = {it: Hand(it, number) for number, it in enumerate(self._referee.invited)}
        for seq in self._scheduler.prefilling:
            chores = [Chore(seq, seq)] if seq.num_left else []
            if chores and self._scheduler.tenancies.are_several:
                firsts: dict[Tenancy, Chore] = {}
                for follower, stop in self._waiting.followers_of(seq).items():
                    firsts.setdefault(follower.group.tenancy, Chore(seq, follower, stop))
                chores += [chore for it, chore in firsts.items() if it is not seq.group.tenancy]
            for chore in chores:
                tenancy = chore.wanted_by.group.tenancy
                hands.setdefault(tenancy, Hand(tenancy, len(hands))).chores.append(chore)
        return hands

    def _turn(self, hand: Hand, is_newcomer: bool = False) -> Turn:
        """Newcomers go first, the lightest first, so a chat is served however many contend."""
        tenancy = hand.tenancy
        if not is_newcomer:
            return True, (self._clock.tags[tenancy], hand.number), hand
        line = self._waiting.lines.get(tenancy)
        size = self._waiting.num_expected(line.first) if line else 0
        return False, (len(tenancy.running), size, hand.number), hand

    def _is_passed(self, seq: Seq) -> bool:
        return seq.state == "running" and seq not in self._planned

    def _grant(self, schedule: "Schedule", turns: list[Turn]) -> None:
        """Hand out the whole budget, or as much as is wanted."""
        free, half = schedule.budget, self._budget // 2
        while turns and free:
            is_by_tag, _, hand = turns[0]
            if is_by_tag or self._budget - free < half:  # Newcomers go first with half at most.
                if (chore := self._next_chore(schedule, hand)) is None:
                    heappop(turns)
                    self._clock.excuse(hand.tenancy)
                    continue
                seq, left = chore.seq, self._num_left(chore)
                is_in_turn = chore is min(hand.chores, key=_by_rank)
                has_no_rival = len(turns) == 1 and is_in_turn and hand.tenancy.short_lead <= 0
                count = min(left if left <= half or has_no_rival else self._grant_size, free)
                free -= count
                self._charge(hand, chore, count, is_in_turn)
                self._grants[seq] = self._grants.get(seq, 0) + count
                if self._grants[seq] >= seq.num_left:
                    self._plan(schedule, seq)
            heapreplace(turns, self._turn(hand))

    def _charge(self, hand: Hand, chore: Chore, count: int, is_in_turn: bool) -> None:
        tenancy = hand.tenancy
        self._clock.charge(tenancy, count)
        lead = tenancy.short_lead + (-count if is_in_turn else count)
        tenancy.short_lead = max(lead, -self._grant_size)
        hand.newest_served = max(hand.newest_served, chore.wanted_by.id)

    def _plan_grants(self, schedule: "Schedule") -> None:
        """Those that may compute less than their grants come first, and leave it to the others."""

        def uses_all(seq: Seq) -> bool:
            is_held_back = seq.num_waits or seq.group.lacks_scores or seq.id in schedule.resting
            return seq.state == "running" and not is_held_back

        for seq in sorted(self._grants, key=uses_all):
            self._plan(schedule, seq)

    def _plan(self, schedule: "Schedule", seq: Seq) -> None:
        del self._grants[seq]
        self._planned.add(seq)
        if seq.state == "running":  # Otherwise it has been preempted since its grant.
            self._scheduler.plan_prefill(schedule, seq, num_kept=sum(self._grants.values()))

    def _num_left(self, chore: Chore) -> int:
        seq = chore.seq
        if seq.state != "running" or seq in self._planned:
            return 0
        return int(min(seq.num_left, chore.stop - seq.num_launched)) - self._grants.get(seq, 0)

    def _next_chore(self, schedule: "Schedule", hand: Hand) -> Chore | None:
        """Choose what a tenant's next grant is for, and admit it if need be."""
        tenancy, invited = hand.tenancy, self._referee.invited
        while True:
            hand.chores = [chore for chore in hand.chores if self._num_left(chore) > 0]
            first = min(hand.chores, key=_by_rank, default=None)
            line = (
                self._waiting.lines.get(tenancy) if hand.may_admit and tenancy in invited else None
            )
            if line and (first is None or line.first.rank < _by_rank(first)):
                hand.may_admit = self._try_to_start(schedule, hand, line.first)
                continue
            if first is None or first.seq.num_left <= self._budget or tenancy.short_lead > 0:
                return first
            # Below half, sharing the steps gives the two a better mean wait than taking turns.
            limit = self._num_left(first) // 2
            shortest = min(hand.chores, key=self._num_left)
            if line and hand.may_pass and not line.first.group.request.displaced:
                size = min(limit, self._num_left(shortest) - 1)
                if self._waiting.num_expected(line.shortest) <= size:
                    hand.may_pass = self._try_to_start(schedule, hand, line.shortest, size)
                    continue
            return shortest if self._num_left(shortest) <= limit else first

    def _try_to_start(
        self, schedule: "Schedule", hand: Hand, seq: Seq, max_size: float = inf
    ) -> bool:
        """Admit a sequence or put it elsewhere in the queue. False leaves it where it was."""
        door = self._door
        if hand.num_looked_up > self._max_looked_up or not self._referee.is_worth_trying(seq):
            return False
        hand.num_looked_up += door.num_blocks(seq)
        match = door.lookup(seq)
        if (size := len(seq.tokens) - door.expected_tokens(seq, match)) > max_size:
            self._waiting.expect(seq, size)  # It has lost the hit that made it short.
        elif door.follow_leader(seq, match, only_own=size <= self._grant_size):
            leader, stop = self._waiting.leader_of(seq)
            if leader.group.tenancy is not hand.tenancy:
                hand.chores.append(Chore(leader, seq, stop))
        elif found := self._referee.find_room(schedule, seq, match):
            if door.let_in(schedule, seq, found):
                hand.chores.append(Chore(seq, seq))
        else:
            return False
        return True


def _by_rank(chore: Chore) -> tuple[float, int]:
    return chore.wanted_by.rank
