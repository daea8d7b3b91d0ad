"""How much the ledger's counts have grown lately, for each tenant and for all of them.

"Lately" is the shortest stretch that lasts `MIN_SPAN_S` and holds `ENOUGH_REQUESTS`, and at most
`MAX_SPAN_S`. So a change in busy traffic shows within seconds, and thin traffic is still judged.
"""

from collections import Counter, deque
from collections.abc import Mapping
from math import inf
from typing import NamedTuple

from warmfleet.router.backend import Sources

SAMPLE_EVERY_S = 2.0
MIN_SPAN_S, MAX_SPAN_S = 15.0, 300.0
ENOUGH_REQUESTS = 30
MAX_SAMPLES = 40  # For each tenant. A new one takes a request, so these span enough of both.
EARLY_TOKENS = 64  # A prompt is early if it leaves all that was seen before within this many.
NAMES = (
    *("requests", "rejected", "recomputed_tokens", "preemptions", "failovers", *Sources._fields),
    "early_prompts",
    "early_tokens",  # The `new` tokens of early prompts.
    "lost_tokens",  # The `evicted` tokens that went with a worker or in a reset.
)


class _Sample(NamedTuple):
    time_s: float  # When the counts were last seen to have these values.
    values: tuple[int, ...]  # By `NAMES`.

    @property
    def offered(self) -> int:
        return self.values[0] + self.values[1]


_ZEROS = (0,) * len(NAMES)


def _take(counts: Mapping[str, int], now_s: float) -> _Sample:
    return _Sample(now_s, tuple(map(counts.get, NAMES, _ZEROS)))


class RecentTraffic:
    """Owns a few past samples of each tenant's counts. The tenant None is all of them."""

    def __init__(self) -> None:
        self._samples: dict[str | None, deque[_Sample]] = {}
        self._sampled_s = -inf

    def sample(
        self, overall: Mapping[str, int], tenants: Mapping[str, Mapping[str, int]], now_s: float
    ) -> None:
        """What the first sample finds is of unknown age, and so never counts as recent."""
        if now_s - self._sampled_s < SAMPLE_EVERY_S:
            return
        for tenant, counts in [(None, overall), *tenants.items()]:
            samples = self._samples[tenant] = self._samples_of(tenant)
            latest = _take(counts, now_s)
            if samples[-1].offered == latest.offered:
                samples.pop()
            samples.append(latest)
            while now_s - samples[0].time_s > MAX_SPAN_S:
                samples.popleft()
        self._sampled_s = now_s

    def growth(self, tenant: str | None, counts: Mapping[str, int], now_s: float) -> Counter[str]:
        """What has been added to these counts lately."""
        base = latest = _take(counts, now_s)
        for sample in reversed(self._samples_of(tenant)):
            if now_s - sample.time_s > MAX_SPAN_S:
                break
            base = sample
            if (
                now_s - base.time_s >= MIN_SPAN_S
                and latest.offered - base.offered >= ENOUGH_REQUESTS
            ):
                break
        rows = zip(NAMES, latest.values, base.values, strict=True)
        return Counter({name: new - old for name, new, old in rows if new > old})

    def _samples_of(self, tenant: str | None) -> deque[_Sample]:
        """A tenant with none had no counts when the others were last sampled."""
        return self._samples.get(tenant) or deque([_Sample(self._sampled_s, _ZEROS)], MAX_SAMPLES)
