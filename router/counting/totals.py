"""What records add up to: a model's totals for /stats and /metrics, and a day's rows for /usage."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping

import numpy as np
import orjson

from warmfleet.router.backend import Sources
from warmfleet.router.counting.records import Record
from warmfleet.router.counting.sheet import Sheet, grown
from warmfleet.router.counting.stats import Summary, UsageRow
from warmfleet.worker.protocol import MAX_DRAFT_TOKENS

_SECONDS = (
    *(0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75),
    *(1.0, 2.5, 5.0, 7.5, 10.0, 20.0, 40.0, 80.0, 160.0, 640.0, 2560.0),
)
_TOKENS = tuple(float(digit * 10**power) for power in range(6) for digit in (1, 2, 5))
ACCEPTED = "accepted_tokens_per_draft"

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
    ACCEPTED: tuple(map(float, range(MAX_DRAFT_TOKENS))),
}
# The names of a histogram's cells in a sheet: each bucket's count, the count above, and the sum.
CELLS = {
    name: [f"{name}:{cell}" for cell in (*range(len(edges) + 1), "sum")]
    for name, edges in HISTOGRAMS.items()
}
# A sum is a whole number of these parts of its unit. Floats would round by the order of the
# records, and a sum that differs in its last bit between routers looks to Prometheus like a reset.
SUM_PARTS = {name: 10**6 if edges is _SECONDS else 1 for name, edges in HISTOGRAMS.items()}
ENDINGS = ("stop", "length", "abort", "error")
ENDED = {ending: f"ended_{ending}" for ending in ENDINGS}  # The names of their counts.
NO_TENANT = ""  # Has the refusals of callers with no valid key.


def read_format_1(body: bytes) -> Sheet:
    fields = orjson.loads(body)
    cells = {
        cell: value
        for name, (*counts, total) in fields["histograms"].items()
        if name in CELLS
        for cell, value in zip(CELLS[name], [*counts, round(total * SUM_PARTS[name])], strict=True)
        if value
    }
    return Sheet.of(fields["tenants"], cells)


class Totals:
    """Counts for each tenant, and histograms for all of them together."""

    def __init__(self) -> None:
        self._sheet = Sheet()
        self._tenants: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self._spelled_out = self._sheet.counts  # As they were when `_tenants` was last read.
        self._has_changed = False
        self._summaries: dict[str, Summary] = {}  # Of the tenants that have not changed since.

    def add(self, record: Record, sign: int = 1) -> None:
        is_json = record.body.startswith(b"{")
        self._sheet.add(read_format_1(record.body).pack() if is_json else record.sheet, sign)
        self._has_changed = True

    def overall(self) -> Counter[str]:
        sums = self._sheet.counts.sum(1).tolist()
        return +Counter(dict(zip(self._sheet.names, sums, strict=True)))

    @property
    def tenants(self) -> defaultdict[str, Counter[str]]:
        if self._has_changed:
            self._spell_out_changes()
        return self._tenants

    @property
    def histograms(self) -> dict[str, list[float]]:
        """For each, its buckets' own counts, then the count above the last, and then the sum."""
        cells = self._sheet.cells
        return {
            name: [*(cells[bucket] for bucket in buckets), cells[total] / SUM_PARTS[name]]
            for name, (*buckets, total) in CELLS.items()
        }

    def summary(self, tenant: str) -> Summary:
        tenants = self.tenants
        if tenant not in self._summaries:
            self._summaries[tenant] = summarize(tenants.get(tenant, {}))
        return self._summaries[tenant]

    def _spell_out_changes(self) -> None:
        counts, names, tenants = self._sheet.counts, self._sheet.names, [*self._sheet.tenants]
        changed = np.flatnonzero((counts != grown(self._spelled_out, counts.shape)).any(0))
        self._spelled_out, self._has_changed = counts.copy(), False
        for i, column in zip(changed.tolist(), counts.T[changed].tolist(), strict=True):
            if (tenant := tenants[i]) != NO_TENANT:
                own = {name: n for name, n in zip(names, column, strict=True) if n}
                self._tenants[tenant] = Counter(own)
                self._summaries.pop(tenant, None)


class RunningTotals(Totals):
    """The sum of a set of records that changes. A change costs what its own records do."""

    def __init__(self) -> None:
        super().__init__()
        self._added: dict[str, Record] = {}

    def follow(self, records: Mapping[str, Record]) -> Iterator[int]:
        """Become the sum of `records`, one record at a time, yielding the bytes that each had."""
        for name in self._added.keys() - records.keys():
            record = self._added.pop(name)
            self.add(record, -1)
            yield len(record.body)
        for name in records.keys() - self._added.keys():
            record = self._added[name] = records[name]
            self.add(record)
            yield len(record.body)


def add_up(records: Iterable[Record]) -> Totals:
    totals = Totals()
    for record in records:
        totals.add(record)
    return totals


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
        "draft_tokens": count("draft_tokens", 0),
        "accepted_tokens": count("accepted_tokens", 0),
        "endings": {ending: count(name, 0) for ending, name in ENDED.items()},
        "refusals": {name[8:]: counts[name] for name in counts if name[:8] == "refused_"},
    }


def usage_rows(day: str | None, model: str, sheet: Sheet) -> list[UsageRow]:
    """One book's bill, in the order of the tenants' names."""
    sources = Sources._make(map(sheet.row, Sources._fields))
    rows = np.array(
        [sheet.row("requests"), sum(sources), sources.cached, sheet.row("output_tokens")]
    )
    columns = sorted(zip(sheet.tenants, *rows.tolist(), strict=True))
    return [
        {
            "day": day,
            "model": model,
            "tenant": tenant,
            "requests": requests,
            "prompt_tokens": prompt_tokens,
            "cached_tokens": cached_tokens,
            "output_tokens": output_tokens,
        }
        for tenant, requests, prompt_tokens, cached_tokens, output_tokens in columns
        if tenant != NO_TENANT and (requests or prompt_tokens or output_tokens)
    ]
