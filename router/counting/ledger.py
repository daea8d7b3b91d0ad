"""The totals of a cluster, counted exactly once.

Each start of a router adds only to its own record. A record holds absolute values and a number
that grows with them, so copies can be exchanged in any order and any number of times: the copy
with the highest number wins, and the cluster's totals are the sum of the winners.
"""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from fractions import Fraction
from typing import Any, NamedTuple

import orjson
from msgspec import Raw, Struct, json

from warmfleet.router.backend import Sources
from warmfleet.router.counting.stats import Summary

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
ENDINGS = ("stop", "length", "abort", "error")


class Record(NamedTuple):
    number: int
    body: bytes  # JSON, which docs/redis.md describes.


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


class _Skimmed(Struct):
    """A record's body with each tenant's counts left as text, since few change at a time."""

    tenants: dict[str, Raw]
    histograms: dict[str, list[Any]]


_skim = json.Decoder(_Skimmed).decode
_read_counts = json.Decoder(dict[str, int]).decode


class RunningTotals(Totals):
    """The sum of every router's newest record. A change costs what that one record does."""

    def __init__(self) -> None:
        super().__init__()
        self._added: dict[str, Record] = {}
        self._overall: Counter[str] = Counter()
        self._summaries: dict[str, Summary] = {}  # Of the tenants that have not changed since.
        # Floats would round by the order of the records, and a sum that differs in its last bit
        # from one router to the next looks to Prometheus like a counter that was reset.
        self._sums = dict.fromkeys(HISTOGRAMS, Fraction())

    def update(self, router_id: str, record: Record) -> bool:
        """Put a record in the place of its older copy. False if it is no newer."""
        earlier = self._added.get(router_id)
        if earlier and earlier.number >= record.number:
            return False
        self._added[router_id] = record
        old, new = _skim(earlier.body) if earlier else _Skimmed({}, {}), _skim(record.body)
        for tenant, counts in new.tenants.items():
            if counts != (before := old.tenants.get(tenant)):
                self._add_counts(tenant, _read_counts(before or b"{}"), _read_counts(counts))
        for name in HISTOGRAMS.keys() & new.histograms.keys():
            cells = new.histograms[name]
            self._add_cells(name, old.histograms.get(name, [0] * len(cells)), cells)
        return True

    def overall(self) -> Counter[str]:
        return self._overall

    def summary(self, tenant: str) -> Summary:
        if tenant not in self._summaries:
            self._summaries[tenant] = summarize(self.tenants.get(tenant, {}))
        return self._summaries[tenant]

    def _add_counts(self, tenant: str, old: Mapping[str, int], new: Mapping[str, int]) -> None:
        self._summaries.pop(tenant, None)
        counts = self.tenants[tenant]
        for name, value in new.items():
            if growth := value - old.get(name, 0):
                counts[name] += growth
                self._overall[name] += growth

    def _add_cells(self, name: str, old: list[Any], new: list[Any]) -> None:
        cells = self.histograms[name]
        for i in range(len(cells) - 1):
            cells[i] += new[i] - old[i]
        self._sums[name] += Fraction(new[-1]) - Fraction(old[-1])
        cells[-1] = float(self._sums[name])


def summarize(counts: Mapping[str, int]) -> Summary:
    """Spell out one set of counts, with all that follows from them."""
    count = counts.get
    sources = {name: count(name, 0) for name in Sources._fields}
    prompt_tokens = sum(sources.values())
    cached_tokens = Sources._make(sources.values()).cached
    return {
        "requests": count("requests", 0),
        "rejected": count("rejected", 0),
        "prompt_tokens": prompt_tokens,
        "cached_tokens": cached_tokens,
        "output_tokens": count("output_tokens", 0),
        "hit_rate": cached_tokens / max(prompt_tokens, 1),
        "sources": sources,
        "expected_tokens": count("expected_tokens", 0),
        "overestimated_tokens": count("overestimated_tokens", 0),
        "underestimated_tokens": count("underestimated_tokens", 0),
        "recomputed_tokens": count("recomputed_tokens", 0),
        "preemptions": count("preemptions", 0),
        "failovers": count("failovers", 0),
        "endings": {ending: count(f"ended_{ending}", 0) for ending in ENDINGS},
        "refusals": {
            name.removeprefix("refused_"): number
            for name, number in counts.items()
            if name.startswith("refused_")
        },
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


class RecordExchange:
    """Knows which copies the other end of an exchange holds, so that only news travels."""

    def __init__(self, numbers: Mapping[str, int] = {}) -> None:
        self._numbers = dict(numbers)

    def outgoing(self, records: Mapping[str, Record]) -> dict[str, Record]:
        """Those that the other end lacks. From now on it is taken to have them."""
        news = {name: r for name, r in records.items() if r.number > self._numbers.get(name, -1)}
        self.incoming(news)
        return news

    def incoming(self, records: Mapping[str, Record]) -> None:
        for name, record in records.items():
            self._numbers[name] = max(record.number, self._numbers.get(name, 0))

    def wanted(self, records: Mapping[str, Record]) -> list[str]:
        """The routers whose record the other end has newer, or may have: 0 is a lost number."""
        return [
            name
            for name, theirs in self._numbers.items()
            if not (ours := records.get(name))
            or ours.number < theirs
            or (ours.number and not theirs)
        ]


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
            own = self._own
            body = {"number": self.number, "tenants": own.tenants, "histograms": own.histograms}
            self._records[self.router_id] = Record(self.number, orjson.dumps(body))
        return dict(self._records)
