"""An eviction policy that learns which prompts come back, and how soon.

A prompt *comes back* when a later one repeats most of it: a chat's next turn, or another question
about a document. Prompts are sorted into kinds by how often that has happened to their text before,
at what pace, and by how much they add. For each kind the policy estimates a hazard rate, as in
survival analysis: of the blocks that reached an age unused, the share that came back at that age,
whether they were still cached or not. A block's worth is its hit density: the most expected hits,
for each second in the cache, that keeping it can still earn.

A kind with little evidence borrows the estimate of all kinds together. Among blocks of equal worth
the oldest is evicted, so giving all the same worth makes the policy LRU. It does that until there
is evidence, and whenever LRU would keep nearly all that comes back, since there is then little to
win and much to lose.
"""

from bisect import bisect_right
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from math import inf, sqrt

from warmfleet.worker.cache.order import AWAITED, Policy

TURN_EDGES = (2, 3, 6, 16)
PACE_EDGES_S = (16, 64, 256)
NEW_TOKEN_EDGES = (1024, 4096)
AGE_EDGES_S = tuple(1.5**power for power in range(25))  # Where each age ends: 1 s to 4.7 hours.
AGE_WIDTHS_S = tuple(b - a for a, b in zip((0, *AGE_EDGES_S), AGE_EDGES_S, strict=False))
AWAITED_S = 30.0  # How long blocks that an open request needs are worth more than any other.
MIN_RETURNS = 32  # With less evidence than this, everything is worth the same.
PRIOR_RETURNS = 4.0  # How much evidence a borrowed figure counts as, in prompts.
MAX_TRIALS = 4096  # Past this many prompts, older evidence fades.
MIN_MISSED_SHARE = 0.15  # Of the blocks that come back. Below it, the policy is LRU.
FADING = 0.998  # So the last 500 or so prompts decide that share.
SAMPLE_TOKENS = 128  # The policy follows one block in this many tokens, and counts in those.
MAX_SAMPLES = 2**17  # It remembers between one and two times as many.
# What has been used this often, and is followed by this share of new text, is a system prompt.
COMMON_USES, COMMON_NEW_SHARE = 16, 0.15


@dataclass(slots=True, eq=False)
class Visit:
    """One prompt, from its admission until it is forgotten."""

    time_s: float
    num_stored: int  # Blocks that the cache had taken in before it.
    generation: int
    size: int
    num_left: int  # Its samples that no later prompt has used
    num_returned: int = 0  # Those that have come back at its present age
    turn: int = 0
    pace_s: float = 0.0  # The usual time between returns.
    kind: int = AWAITED


Sighting = tuple[Visit, int]  # A sample's last prompt, and how many have had it


class LifeTable:
    def __init__(self) -> None:
        self.visits, self.trials, self.returns = ([0.0] * len(AGE_EDGES_S) for _ in range(3))

    def record(self, age: int, visit: Visit) -> None:
        self.visits[age] += 1
        self.trials[age] += visit.num_left + visit.num_returned
        self.returns[age] += visit.num_returned
        if self.visits[age] > MAX_TRIALS:
            for counts in (self.visits, self.trials, self.returns):
                counts[age] /= 2

    def chances(self, pooled: "LifeTable") -> list[float]:
        """Estimate the chance of a return at each age, shrunk towards that of all kinds."""
        prior = PRIOR_RETURNS * max(pooled.trials[0] / max(pooled.visits[0], 1), 1)
        usual = [r / max(n, 1) for r, n in zip(pooled.returns, pooled.trials, strict=True)]
        expected = sum(chance * n for chance, n in zip(usual, self.trials, strict=True))
        scale = (sum(self.returns) + prior) / (expected + prior)
        return [
            min(scale * chance * (r + prior) / (scale * chance * n + prior), 1)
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
        self._block_size, self._num_blocks = block_size, num_blocks
        self._stride = max(SAMPLE_TOKENS // block_size, 1)
        # By hash, in two generations. A collision only misjudges a kind.
        self._newer: dict[int, Sighting] = {}
        self._older: dict[int, Sighting] = {}
        self._by_age: list[deque[Visit]] = [deque() for _ in AGE_EDGES_S]
        self._pooled = LifeTable()
        self._tables = [LifeTable() for _ in range(self.num_kinds + 1)]
        self._rates: dict[int, list[float]] = {}  # By kind, worked out when first needed.
        self._generation = self._num_visits = self._num_returns = self._num_stored = 0
        self._wanted = self._missed = 0.0  # Samples that recent prompts came back for.

    def classify(self, hashes: Sequence[int], num_cached: int, now_s: float) -> int:
        self._grow_older(now_s)
        if len(self._newer) > MAX_SAMPLES:
            self._newer, self._older, self._generation = {}, self._newer, self._generation + 1
        samples = hashes[self._stride - 1 :: self._stride]
        visit = Visit(now_s, self._num_stored, self._generation, len(samples), len(samples))
        self._num_stored += len(hashes) + 1 - num_cached
        known = self._sight(visit, samples)
        self._judge_lru(visit, known, num_cached // self._stride)
        if known:
            self._continue(visit, known)
        for earlier, _ in known:
            earlier.num_left -= 1
        visit.kind = self._kind(visit, (len(hashes) - len(known) * self._stride) * self._block_size)
        if samples:
            self._by_age[0].append(visit)
        self._num_visits += 1
        self._rates.pop(self._num_visits % self.num_kinds + 1, None)  # Each is renewed in turn.
        return visit.kind

    def worth(self, kind: int, age_s: float) -> float:
        if kind == AWAITED and age_s < AWAITED_S:
            return inf
        if self._num_returns < MIN_RETURNS or self._missed <= MIN_MISSED_SHARE * self._wanted:
            return 0.0
        if kind not in self._rates:
            self._rates[kind] = [*best_rates(self._tables[kind].chances(self._pooled)), 0.0]
        return self._rates[kind][bisect_right(AGE_EDGES_S, age_s)]

    def _sight(self, visit: Visit, samples: Sequence[int]) -> list[Sighting]:
        """Make these samples a visit's, and return what was known of the leading ones."""
        known, sightings = [], {0: (visit, 1)}  # Shared, to give the collector less to do
        for sample in samples:
            if last := self._newer.get(sample) or self._older.get(sample):
                known.append(last)
            uses = last[1] if last else 0
            self._newer[sample] = sightings.setdefault(uses, (visit, uses + 1))
        return known

    def _continue(self, visit: Visit, known: list[Sighting]) -> None:
        """Link a visit to the last one that had its deepest known sample."""
        earlier, uses = known[-1]
        if uses >= COMMON_USES and visit.size - len(known) >= COMMON_NEW_SHARE * len(known):
            return
        if 2 * (count := sum(it is earlier for it, _ in known)) > earlier.num_left:
            earlier.num_returned += count
            self._num_returns += 1
        # A chat template may rewrite a prompt's very end.
        is_next_turn = uses == 1 and len(known) >= earlier.size - 1
        visit.turn = earlier.turn + 1 if is_next_turn else uses
        visit.pace_s = visit.time_s - earlier.time_s
        if earlier.turn and (is_next_turn or 2 * len(known) > earlier.size):
            visit.pace_s = sqrt(visit.pace_s * earlier.pace_s)

    def _judge_lru(self, visit: Visit, known: list[Sighting], num_cached: int) -> None:
        """Estimate LRU's misses: the samples that did miss, and those it would have evicted."""
        horizon = visit.num_stored - self._num_blocks
        num_kept = sum(earlier.num_stored > horizon for earlier, _ in known[:num_cached])
        self._wanted = FADING * self._wanted + len(known)
        self._missed = FADING * self._missed + len(known) - num_kept

    def _kind(self, visit: Visit, num_new_tokens: int) -> int:
        turn, pace = bisect_right(TURN_EDGES, visit.turn), bisect_right(PACE_EDGES_S, visit.pace_s)
        history = 1 + turn * (len(PACE_EDGES_S) + 1) + pace if visit.turn else 0
        size = bisect_right(NEW_TOKEN_EDGES, num_new_tokens)
        return AWAITED + 1 + history * (len(NEW_TOKEN_EDGES) + 1) + size

    def _grow_older(self, now_s: float) -> None:
        """Record each visit's outcome when an age is over, so that early returns weigh no more."""
        work = 1000  # A long silence is caught up with over several calls.
        for age, visits in enumerate(self._by_age):
            while work and visits and now_s - visits[0].time_s >= AGE_EDGES_S[age]:
                work -= 1
                if (visit := visits.popleft()).generation < self._generation - 1:
                    continue  # Its samples are forgotten, so a return would go unseen.
                self._pooled.record(age, visit)
                self._tables[visit.kind].record(age, visit)
                visit.num_returned = 0
                if visit.num_left and age + 1 < len(AGE_EDGES_S):
                    self._by_age[age + 1].append(visit)
