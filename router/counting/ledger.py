"""The totals of a cluster, counted exactly once.

Each start of a router adds only to its own record. A record holds absolute values and a number
that grows with them, so copies can be exchanged in any order and any number of times: the copy
with the highest number wins, and the cluster's totals are the sum of the winners.
"""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import orjson

from warmfleet.router.backend import Sources

_SECONDS = (
    *(0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75),
    *(1.0, 2.5, 5.0, 7.5, 10.0, 20.0, 40.0, 80.0, 160.0, 640.0, 2560.0),
)
_TOKENS = tuple(float(digit * 10**power) for power in range(6) for digit in (1, 2, 5))

# The upper bounds of each histogram's buckets. They are part of the stored format.
HISTOGRAMS = {
    "time_to_first_token_seconds": _SECONDS,
    "inter_token_latency_seconds": _SECONDS,
    "request_time_per_output_token_seconds": _SECONDS,
    "request_queue_time_seconds": _SECONDS,
    "request_prefill_time_seconds": _SECONDS,
    "request_decode_time_seconds": _SECONDS,
    "e2e_request_latency_seconds": _SECONDS,
    "request_prompt_tokens": _TOKENS,
    "request_generation_tokens": _TOKENS,
}
_COUNTS = (
    *("requests", "output_tokens", "recomputed_tokens", "expected_tokens"),
    *("overestimated_tokens", "underestimated_tokens", "preemptions", "failovers", "rejected"),
)
ENDINGS = ("stop", "length", "abort", "error")


class Record(NamedTuple):
    number: int
    body: bytes  # JSON: {"tenants": {tenant: {count: n}}, "histograms": {name: [*buckets, sum]}}


class Totals:
    """Counts for each tenant, and histograms for all of them together."""

    def __init__(self) -> None:
        self.tenants: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self.histograms: dict[str, list[float]] = {
            name: [0] * (len(edges) + 2) for name, edges in HISTOGRAMS.items()
        }

    def add(self, record: Record) -> None:
        body = orjson.loads(record.body)
        for tenant, counts in body["tenants"].items():
            self.tenants[tenant].update(counts)
        for name, cells in self.histograms.items():
            for i, value in enumerate(body["histograms"].get(name, ())):
                cells[i] += value

    def overall(self) -> Counter[str]:
        return sum(self.tenants.values(), Counter())


def summarize(counts: Counter[str]) -> dict[str, Any]:
    """Spell out one set of counts, with all that follows from them."""
    sources = Sources(*(counts[source] for source in Sources._fields))
    return {
        **{name: counts[name] for name in _COUNTS},
        "prompt_tokens": sum(sources),
        "cached_tokens": sources.cached,
        "hit_rate": sources.cached / max(sum(sources), 1),
        "sources": sources._asdict(),
        "endings": {ending: counts[f"ended_{ending}"] for ending in ENDINGS},
    }


def merge(records: dict[str, Record], others: Mapping[str, Record]) -> None:
    """Keep the newer copy of each router's record."""
    for router_id, record in others.items():
        if router_id not in records or records[router_id].number < record.number:
            records[router_id] = record


def add_up(records: Iterable[Record]) -> Totals:
    totals = Totals()
    for record in records:
        totals.add(record)
    return totals


class Ledger:
    """Owns one router's counts, and the newest copy that it has seen of every router's record.

    Counts only grow, and each change raises `number`, so two copies of a record with one number are
    equal.
    """

    def __init__(self, router_id: str) -> None:
        self.router_id = router_id
        self.number = 0
        self._own = Totals()
        self._records: dict[str, Record] = {}

    def book_prompt(self, tenant: str, sources: Sources, expected_tokens: int) -> None:
        """Book a prompt at its first admission. Its length and its hit follow from `sources`."""
        self._own.tenants[tenant].update(
            requests=1,
            expected_tokens=expected_tokens,
            overestimated_tokens=max(expected_tokens - sources.cached, 0),
            underestimated_tokens=max(sources.cached - expected_tokens, 0),
            **sources._asdict(),
        )
        self.number += 1

    def count(self, tenant: str, name: str, amount: int = 1) -> None:
        assert amount >= 0, "totals never fall"
        self._own.tenants[tenant][name] += amount
        self.number += 1

    def observe(self, histogram: str, value: float) -> None:
        cells = self._own.histograms[histogram]
        cells[bisect_left(HISTOGRAMS[histogram], value)] += 1
        cells[-1] += value
        self.number += 1

    def merge(self, others: Mapping[str, Record]) -> None:
        merge(self._records, others)

    def records(self) -> dict[str, Record]:
        """Every record, with this router's as it stands now. An idle router has none."""
        sealed = self._records.get(self.router_id)
        if self.number > (sealed.number if sealed else 0):
            body = {"tenants": self._own.tenants, "histograms": self._own.histograms}
            self._records[self.router_id] = Record(self.number, orjson.dumps(body))
        return dict(self._records)
