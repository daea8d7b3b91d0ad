"""An eviction policy that learns which conversations come back, and how soon.

Prompts are sorted into kinds by their turn number, their conversation's pace and the size of what
they add to the turn before. For each kind the policy estimates a hazard rate, as in survival
analysis: of the prompts that reached an age with no next turn, the share whose next turn came at
that age, whether they were still cached or not. A block's worth is its hit density: the most
expected hits, for each second in the cache, that keeping it can still earn.

A kind with little evidence borrows the estimate of all kinds together. Among blocks of equal worth
the oldest is evicted, so giving all the same worth makes the policy LRU. It does that until there
is evidence, and whenever LRU would keep most of what turns come back for, since there is then
little to win and much to lose.
"""

from bisect import bisect_right
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from math import inf, sqrt

from warmfleet.worker.cache.order import AWAITED, Policy

TURN_EDGES = (2, 4)
PACE_EDGES_S = (16, 64, 256)
NEW_TOKEN_EDGES = (1024, 4096)
AGE_EDGES_S = tuple(1.5**power for power in range(25))  # Where each age ends: 1 s to 4.7 hours.
AGE_WIDTHS_S = tuple(b - a for a, b in zip((0, *AGE_EDGES_S), AGE_EDGES_S, strict=False))
AWAITED_S = 30.0  # How long blocks that an open request needs are worth more than any other.
MIN_RETURNS = 32  # With less evidence than this, everything is worth the same.
PRIOR_RETURNS = 4.0  # How much evidence a borrowed figure counts as.
MAX_TRIALS = 4096  # Past this many, older evidence fades.
MIN_MISSED_SHARE = 0.25  # Of the blocks that turns come back for. Below it, the policy is LRU.
FADING = 0.998  # So the last 500 or so turns decide that share.
MAX_VISITS = 2**15
MAX_RETURNS = 1  # A block that more prompts continue from is a common prefix, not a chat.
MARGIN_TOKENS = 16  # Chat templates rewrite a prompt's very end, so a return need not match that.


@dataclass(slots=True)
class Visit:
    """One prompt, from its admission until it is forgotten."""

    time_s: float
    num_stored: int  # Blocks that the cache had taken in before it.
    turn: int = 0
    pace_s: float = 0.0  # The usual time between its conversation's turns.
    kind: int = AWAITED
    mark: int | None = None  # The block hash by which a later turn is recognised.
    return_age: int | None = None
    num_returns: int = 0


class LifeTable:
    def __init__(self) -> None:
        self.trials = [0.0] * len(AGE_EDGES_S)
        self.returns = [0.0] * len(AGE_EDGES_S)

    def record(self, age: int, returned: bool) -> None:
        self.trials[age] += 1
        self.returns[age] += returned
        if self.trials[age] > MAX_TRIALS:
            self.trials[age] /= 2
            self.returns[age] /= 2

    def chances(self, pooled: "LifeTable") -> list[float]:
        """Estimate the chance of a return at each age, shrunk towards that of all kinds."""
        if sum(pooled.returns) < MIN_RETURNS:
            return [0.0] * len(AGE_EDGES_S)
        usual = [r / max(n, 1) for r, n in zip(pooled.returns, pooled.trials, strict=True)]
        expected = sum(chance * n for chance, n in zip(usual, self.trials, strict=True))
        scale = (sum(self.returns) + PRIOR_RETURNS) / (expected + PRIOR_RETURNS)
        return [
            min(scale * chance * (r + PRIOR_RETURNS) / (scale * chance * n + PRIOR_RETURNS), 1)
            for chance, r, n in zip(usual, self.returns, self.trials, strict=True)
        ]


def best_rates(chances: Sequence[float]) -> list[float]:
    """For each age, the most hits a second that keeping a block until some later age earns."""
    rates = []
    stretches: list[tuple[float, float, float]] = []  # (hits, seconds, share left), nearest last
    for chance, width_s in zip(reversed(chances), reversed(AGE_WIDTHS_S), strict=True):
        hits, seconds, left = chance, width_s * (1 - chance / 2), 1 - chance
        while stretches and stretches[-1][0] / stretches[-1][1] > hits / seconds:
            more_hits, more_seconds, more_left = stretches.pop()
            hits += left * more_hits
            seconds += left * more_seconds
            left *= more_left
        stretches.append((hits, seconds, left))
        rates.append(hits / seconds)
    return rates[::-1]


class ConversationPolicy(Policy):
    """Owns the record of recent prompts and the estimates made from it. It never holds a block."""

    def __init__(self, block_size: int, num_blocks: int) -> None:
        num_histories = 1 + (len(TURN_EDGES) + 1) * (len(PACE_EDGES_S) + 1)
        self.num_kinds = AWAITED + num_histories * (len(NEW_TOKEN_EDGES) + 1)
        self._block_size = block_size
        self._num_blocks = num_blocks
        self._marked: dict[int, Visit] = {}  # A collision of hashes only misjudges a kind.
        self._by_age: list[deque[Visit]] = [deque() for _ in AGE_EDGES_S]
        self._pooled = LifeTable()
        self._tables = [LifeTable() for _ in range(self.num_kinds + 1)]
        self._rates: dict[int, list[float]] = {}  # By kind, worked out when first needed.
        self._num_visits = self._num_stored = 0
        self._wanted = self._missed = 0.0  # Blocks that recent turns came back for.

    def classify(self, hashes: Sequence[int], num_cached: int, now_s: float) -> int:
        self._grow_older(now_s)
        visit = Visit(now_s, self._num_stored)
        self._num_stored += len(hashes) + 1 - num_cached
        num_known = self._recognise(visit, hashes, num_cached)
        visit.kind = self._kind(visit, (len(hashes) - num_known) * self._block_size)
        if hashes:
            index = max(len(hashes) - 1 - MARGIN_TOKENS // self._block_size, num_known)
            self._remember(visit, hashes[min(index, len(hashes) - 1)])
        self._num_visits += 1
        self._rates.pop(self._num_visits % self.num_kinds + 1, None)  # Each is renewed in turn.
        return visit.kind

    def worth(self, kind: int, age_s: float) -> float:
        if kind == AWAITED and age_s < AWAITED_S:
            return inf
        if self._missed <= MIN_MISSED_SHARE * self._wanted:
            return 0.0
        if kind not in self._rates:
            self._rates[kind] = [*best_rates(self._tables[kind].chances(self._pooled)), 0.0]
        return self._rates[kind][bisect_right(AGE_EDGES_S, age_s)]

    def _recognise(self, visit: Visit, hashes: Sequence[int], num_cached: int) -> int:
        """Link a visit to the turn before it, and return how many blocks that one had."""
        for index in reversed(range(len(hashes))):
            if earlier := self._marked.get(hashes[index]):
                gap_s = visit.time_s - earlier.time_s
                earlier.num_returns += 1
                if earlier.return_age is None:
                    earlier.return_age = bisect_right(AGE_EDGES_S, gap_s)
                if earlier.num_returns <= MAX_RETURNS:
                    visit.turn = earlier.turn + 1
                    visit.pace_s = sqrt(gap_s * earlier.pace_s) if earlier.turn else gap_s
                    self._judge_lru(earlier, visit, index + 1, num_cached)
                return index + 1
        return 0

    def _judge_lru(self, earlier: Visit, visit: Visit, num_wanted: int, num_cached: int) -> None:
        """Estimate LRU's misses: the blocks that did miss, and those it would have evicted."""
        num_kept = min(num_cached, num_wanted)
        if visit.num_stored - earlier.num_stored >= self._num_blocks:
            num_kept = 0
        self._wanted = FADING * self._wanted + num_wanted
        self._missed = FADING * self._missed + num_wanted - num_kept

    def _kind(self, visit: Visit, num_new_tokens: int) -> int:
        turn, pace = bisect_right(TURN_EDGES, visit.turn), bisect_right(PACE_EDGES_S, visit.pace_s)
        history = 1 + turn * (len(PACE_EDGES_S) + 1) + pace if visit.turn else 0
        size = bisect_right(NEW_TOKEN_EDGES, num_new_tokens)
        return AWAITED + 1 + history * (len(NEW_TOKEN_EDGES) + 1) + size

    def _remember(self, visit: Visit, mark: int) -> None:
        earlier = self._marked.get(mark)
        if earlier is None or earlier.num_returns <= MAX_RETURNS:  # A common prefix stays one.
            visit.mark, self._marked[mark] = mark, visit
        self._by_age[0].append(visit)
        if sum(map(len, self._by_age)) > MAX_VISITS:
            self._forget(next(visits for visits in reversed(self._by_age) if visits).popleft())

    def _forget(self, visit: Visit) -> None:
        if visit.mark is not None and self._marked.get(visit.mark) is visit:
            del self._marked[visit.mark]

    def _grow_older(self, now_s: float) -> None:
        """Record each visit's outcome when an age is over, so that early returns weigh no more."""
        work = 1000  # A long silence is caught up with over several calls.
        for age, visits in enumerate(self._by_age):
            while work and visits and now_s - visits[0].time_s >= AGE_EDGES_S[age]:
                work -= 1
                visit = visits.popleft()
                if visit.return_age is None or visit.return_age >= age:
                    self._pooled.record(age, visit.return_age == age)
                    self._tables[visit.kind].record(age, visit.return_age == age)
                if age + 1 < len(AGE_EDGES_S):
                    self._by_age[age + 1].append(visit)
                else:
                    self._forget(visit)
