"""What a replay counts, and the figures that it derives."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Collection, Mapping
from itertools import accumulate
from typing import Any

from warmfleet.router.backend import Sources
from warmfleet.router.routing.placement import Placement
from warmfleet.worker.protocol import CacheEvents


class Tally:
    def __init__(self, worker_ids: list[str]) -> None:
        self.rejected = 0
        self._sources = dict.fromkeys(Sources._fields, 0)
        self._reasons: Counter[str] = Counter()
        self._requests = dict.fromkeys(worker_ids, 0)
        self._computed_tokens = dict.fromkeys(worker_ids, 0)
        self._first_token_waits: list[float] = []
        self._gaps: Counter[float] = Counter()  # Decoded tokens, by the length of their step.
        self._streaming_s = 0.0
        self._output_tokens = self._later_tokens = self._expected_tokens = 0
        self._pulls = self._event_hashes = 0

    def admitted(self, placement: Placement, sources: Sources) -> None:
        for name, num_tokens in sources._asdict().items():
            self._sources[name] += num_tokens
        self._reasons[placement.reason] += 1
        self._requests[placement.worker_id] += 1
        self._computed_tokens[placement.worker_id] += sum(sources) - sources.cached
        self._expected_tokens += placement.expected_tokens
        self._pulls += sources.peer > 0

    def decoded(self, step_s: float, num_tokens: int) -> None:
        if num_tokens:
            self._gaps[round(step_s, 4)] += num_tokens

    def answered(self, wait_s: float, streaming_s: float, num_tokens: int) -> None:
        self._first_token_waits.append(wait_s)
        self._streaming_s += streaming_s
        self._output_tokens += num_tokens
        self._later_tokens += max(num_tokens - 1, 0)

    def announced(self, events: CacheEvents) -> None:
        self._event_hashes += len(events.stored) + len(events.evicted)

    def summary(self, duration_s: float, preemptions: int) -> dict[str, Any]:
        sources, waits = Sources(**self._sources), self._first_token_waits
        return {
            "requests": len(waits),
            "rejected": self.rejected,
            "prompt_tokens": sum(sources),
            "cached_tokens": sources.cached,
            "expected_tokens": self._expected_tokens,
            "output_tokens": self._output_tokens,
            "hit_rate": _ratio(sources.cached, sum(sources)) or 0.0,
            "sources": self._sources,
            "reasons": dict(self._reasons),
            "ttft_mean_s": _ratio(sum(waits), len(waits)),
            "ttft_p50_s": _percentile(Counter(waits), 0.5),
            "ttft_p99_s": _percentile(Counter(waits), 0.99),
            "tbt_mean_s": _ratio(self._streaming_s, self._later_tokens),
            "tbt_p99_s": _percentile(self._gaps, 0.99),
            "request_imbalance": _imbalance(self._requests.values()),
            "prefill_imbalance": _imbalance(self._computed_tokens.values()),
            "pulls": self._pulls,
            "preemptions": preemptions,
            "index_event_hashes": self._event_hashes,
            "duration_s": duration_s,
        }


def _ratio(total: float, count: float) -> float | None:
    return total / count if count else None


def _imbalance(shares: Collection[int]) -> float | None:
    """The busiest worker's share over the mean."""
    return _ratio(max(shares) * len(shares), sum(shares))


def _percentile(counts: Mapping[float, int], share: float) -> float | None:
    values = sorted(counts)
    totals = list(accumulate(counts[value] for value in values))
    return values[bisect_left(totals, share * totals[-1])] if values else None
