"""Runs one or many replays beside their references, and presents them."""

from collections import defaultdict
from functools import cache
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import track
from rich.table import Table

from warmfleet.cluster.commands.replay.references import hit_rate, lru_hits, optimal_hits
from warmfleet.cluster.commands.replay.setup import Setup
from warmfleet.cluster.commands.replay.simulator import Simulator
from warmfleet.cluster.commands.replay.trace import Trace

Result = dict[str, Any]

REFERENCES = {"pooled_lru_hit_rate": "one pooled LRU", "optimal_hit_rate": "optimal"}
FIGURES = {
    "requests": ("requests", "{:,}"),
    "rejected": ("rejected", "{:,}"),
    "hit_rate": ("hit rate", "{:.2%}"),
    "pooled_lru_hit_rate": ("pooled LRU", "{:.2%}"),
    "optimal_hit_rate": ("optimal", "{:.2%}"),
    "ttft_mean_s": ("first token, mean", "{:.2f} s"),
    "ttft_p99_s": ("first token, p99", "{:.2f} s"),
    "tbt_mean_s": ("between tokens, mean", "{:.3f} s"),
    "tbt_p99_s": ("between tokens, p99", "{:.3f} s"),
    "request_imbalance": ("busiest worker's requests", "{:.2f} × mean"),
    "prefill_imbalance": ("busiest worker's prefill", "{:.2f} × mean"),
    "pulls": ("KV pulls", "{:,}"),
    "preemptions": ("preemptions", "{:,}"),
}
SWEEP_FIGURES = ("hit_rate", "pooled_lru_hit_rate", "ttft_mean_s", "ttft_p99_s", "rejected")


def run_all(trace: Trace, setups: list[Setup]) -> list[Result]:
    @cache
    def references(num_blocks: int) -> Result:
        return {
            "pooled_lru_hit_rate": hit_rate(trace, lru_hits(trace, num_blocks)),
            "optimal_hit_rate": hit_rate(trace, optimal_hits(trace, num_blocks)),
        }

    def run(setup: Setup) -> Result:
        tiers = setup.cache_tokens, setup.host_cache_tokens
        num_blocks = setup.workers * sum(tokens // trace.block_size for tokens in tiers)
        # The disk keeps copies of what memory has, so the two do not add up.
        num_blocks = max(num_blocks, setup.workers * (setup.disk_cache_tokens // trace.block_size))
        names = "routing", "kv_pull", "workers", "routers", "cache_tokens", "host_cache_tokens"
        more = "state_tokens", "tenants", "disk_cache_gib", "disk_cache_tokens"
        settings = {name: getattr(setup, name) for name in (*names, *more)}
        settings["fairness"] = setup.scheduler.fairness
        return settings | Simulator(trace, setup).run() | references(num_blocks)

    console = Console(stderr=True)
    bar = track(
        setups, "Replaying", console=console, transient=True, disable=not console.is_terminal
    )
    return [run(setup) for setup in bar]


def show(results: list[Result]) -> None:
    Console().print(_sweep_table(results) if len(results) > 1 else _table(results[0]))


def _figure(result: Result, name: str) -> str:
    return "-" if result[name] is None else FIGURES[name][1].format(result[name])


def _table(result: Result) -> Table:
    table = Table(box=None, show_header=False)
    for name, (label, _) in FIGURES.items():
        table.add_row(label, _figure(result, name))
    for source, num_tokens in result["sources"].items():
        share = num_tokens / max(result["prompt_tokens"], 1)
        table.add_row(f"prompt tokens: {source}", f"{num_tokens:,} ({share:.1%})")
    return table


def _sweep_table(results: list[Result]) -> Table:
    labels = [FIGURES[name][0] for name in SWEEP_FIGURES]
    columns = {"routing": "routing", "workers": "workers", "cache_tokens": "cache tokens"}
    if any(result["disk_cache_gib"] for result in results):
        columns["disk_cache_gib"] = "disk GiB"
    table = Table(*columns.values(), *labels, box=None, pad_edge=False)
    table.columns[0].no_wrap = True
    for result in results:
        setup = (str(result[name]).removesuffix(".0") for name in columns)
        table.add_row(*setup, *(_figure(result, name) for name in SWEEP_FIGURES))
    return table


def draw(results: list[Result], path: Path) -> None:
    """Plot hit rate and mean wait against the fleet's whole cache."""
    from matplotlib.figure import Figure

    def total(result: Result) -> float:
        in_memory = result["cache_tokens"] + result["host_cache_tokens"]
        return result["workers"] * max(in_memory, result["disk_cache_tokens"]) / 1e6

    results = sorted(results, key=total)
    lines = defaultdict(list)
    sweeps_size = (
        len({(result["cache_tokens"], result["disk_cache_gib"]) for result in results}) > 1
    )
    for result in results:
        fleet = f", {result['workers']} workers" if sweeps_size else ""
        lines[result["routing"] + fleet].append(result)
    figure = Figure(figsize=(9, 3.4), dpi=90, layout="constrained")
    hits, waits = figure.subplots(1, 2, sharex=True)
    for label, line in lines.items():
        sizes = list(map(total, line))
        hits.plot(sizes, [100 * result["hit_rate"] for result in line], marker="o", label=label)
        waits.plot(sizes, [result["ttft_mean_s"] for result in line], marker="o")
    for (name, label), style in zip(REFERENCES.items(), ("k--.", "k:."), strict=True):
        hits.plot(list(map(total, results)), [100 * r[name] for r in results], style, label=label)
    for axes, label in ((hits, "hit rate, %"), (waits, "mean time to first token, s")):
        axes.set(xlabel="the fleet's cache, million tokens", ylabel=label, ylim=(0, None))
        axes.grid(alpha=0.3)
    figure.legend(loc="outside right upper", frameon=False)
    figure.savefig(path)
