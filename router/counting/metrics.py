"""The cluster's figures in Prometheus's text format, under vLLM's names where vLLM has them."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Any

from prometheus_client import generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from warmfleet.router.counting.stats import Stats
from warmfleet.router.counting.totals import ACCEPTED, HISTOGRAMS

# Metric name, key in the totals, help.
_COUNTERS = (
    ("vllm:prefix_cache_queries", "prompt_tokens", "Prompt tokens, each counted once."),
    ("vllm:prefix_cache_hits", "cached_tokens", "Prompt tokens found in any cache."),
    ("vllm:prompt_tokens", "prompt_tokens", "Prompt tokens."),
    ("vllm:generation_tokens", "output_tokens", "Output tokens."),
    ("vllm:num_preemptions", "preemptions", "Preemptions."),
    ("vllm:spec_decode_num_draft_tokens", "draft_tokens", "Guessed tokens that were checked."),
    ("vllm:spec_decode_num_accepted_tokens", "accepted_tokens", "Guessed tokens that were right."),
    ("warmfleet:requests", "requests", "Admitted prompts."),
    ("warmfleet:rejected_requests", "rejected", "Prompts refused for want of room or time."),
    ("warmfleet:failovers", "failovers", "Moves of an admitted request to another worker."),
    ("warmfleet:recomputed_tokens", "recomputed_tokens", "Work after a preemption or failover."),
    ("warmfleet:expected_hit_tokens", "expected_tokens", "Hits that routers expected."),
    ("warmfleet:overestimated_hit_tokens", "overestimated_tokens", "Hits expected but not found."),
    (
        "warmfleet:underestimated_hit_tokens",
        "underestimated_tokens",
        "Hits found but not expected.",
    ),
)
_WORKER_GAUGES = (
    ("num_running", "Requests that the worker runs."),
    ("num_waiting", "Requests that wait at the worker."),
    ("queued_tokens", "Prompt tokens that the worker has yet to compute."),
    ("kv_cache_usage", "The share of the worker's blocks that running requests hold."),
    ("cached_blocks", "Device blocks with reusable content."),
    ("host_blocks", "Blocks in the worker's host tier."),
    ("disk_bytes", "Bytes in the worker's disk tier."),
)


class _Scrape(Collector):
    def __init__(self, stats: Mapping[str, Any], histograms: Mapping[str, Sequence[float]]) -> None:
        self._stats = stats
        self._histograms = histograms
        self._model = stats["model"]

    def collect(self) -> Iterator[Metric]:
        yield from self._gauges()
        # Prometheus bridges a gap, but takes a dip for a restart and counts the whole total again.
        if not self._stats.get("ledger_partial"):
            yield from self._counters()
            yield from self._drafts()
            yield from self._distributions()

    def _drafts(self) -> Iterator[Metric]:
        """vLLM counts by position the drafts that held that far, which is a histogram's tail."""
        *cells, _ = self._histograms[ACCEPTED]
        num_drafts, *reached = reversed(list(accumulate(reversed(cells))))
        kind, name = CounterMetricFamily, "vllm:spec_decode_num_drafts"
        yield self._single(kind, name, "Drafts that were checked.", num_drafts)
        counts = {str(position): n for position, n in enumerate(reached) if n or not position}
        name = "vllm:spec_decode_num_accepted_tokens_per_pos"
        yield self._split(
            kind, name, "Accepted tokens, by their place in a draft.", "position", counts
        )

    def _distributions(self) -> Iterator[Metric]:
        for name, edges in HISTOGRAMS.items():
            if name == ACCEPTED:
                continue
            *cells, total = self._histograms[name]
            buckets = list(zip([*map(str, edges), "+Inf"], accumulate(cells), strict=True))
            help_text = f"Distribution of {name.replace('_', ' ')}."
            histogram = HistogramMetricFamily(f"vllm:{name}", help_text, labels=["model_name"])
            histogram.add_metric([self._model], buckets, total)
            yield histogram

    def _counters(self) -> Iterator[Metric]:
        totals, kind = self._stats["totals"], CounterMetricFamily
        for name, key, help_text in _COUNTERS:
            yield self._single(kind, name, help_text, totals[key])
        name, help_text = "warmfleet:prompt_tokens_by_source", "Prompt tokens, by their source."
        yield self._split(kind, name, help_text, "source", totals["sources"])
        name, help_text = "vllm:request_success", "Ended requests, by how they ended."
        yield self._split(kind, name, help_text, "finished_reason", totals["endings"])
        name, help_text = "warmfleet:refused_requests", "Responses with an error, by their status."
        yield self._split(kind, name, help_text, "status", totals.get("refusals", {}))

    def _gauges(self) -> Iterator[Metric]:
        stats, workers, kind = self._stats, self._stats["workers"], GaugeMetricFamily

        def total(key: str) -> int:
            return sum(worker[key] for worker in workers)

        usage = total("held_blocks") / max(total("num_blocks"), 1)
        for name, help_text, value in (
            ("vllm:num_requests_running", "Running requests.", total("num_running")),
            ("vllm:num_requests_waiting", "Waiting requests.", total("num_waiting")),
            ("vllm:kv_cache_usage_perc", "The share of blocks that requests hold.", usage),
            ("warmfleet:workers", "Workers that this router reaches.", len(workers)),
            ("warmfleet:routers", "Routers that those workers reach.", len(stats["routers"])),
            ("warmfleet:ledger_stale", "1 while Redis does not work.", stats["ledger_stale"]),
        ):
            yield self._single(kind, name, help_text, value)
        for key, help_text in _WORKER_GAUGES:
            values = {worker["id"]: worker.get(key, 0) for worker in workers}
            yield self._split(kind, f"warmfleet:worker_{key}", help_text, "worker", values)

    def _single(self, kind: Any, name: str, help_text: str, value: float) -> Metric:
        family = kind(name, help_text, labels=["model_name"])
        family.add_metric([self._model], value)
        return family

    def _split(
        self, kind: Any, name: str, help_text: str, label: str, values: Mapping[str, float]
    ) -> Metric:
        family = kind(name, help_text, labels=["model_name", label])
        for key, value in values.items():
            family.add_metric([self._model, key], value)
        return family


def render(stats: Stats, histograms: Mapping[str, Sequence[float]]) -> bytes:
    """Render the body of /stats, and the ledger's histograms."""
    return generate_latest(_Scrape(stats, histograms))
