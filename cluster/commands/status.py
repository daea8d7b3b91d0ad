"""The `warmfleet status` command: the dashboard, in a terminal."""

import asyncio
import json
import time
from collections.abc import Iterator
from typing import Annotated, cast

import typer
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Table
from rich.text import Text
from typer import Argument, Option

from warmfleet.cluster.commands.remote import (
    DEFAULT_URL,
    KEY_HELP,
    Remote,
    RemoteError,
    own_key,
    printable,
)
from warmfleet.router.counting.stats import Stats, Summary, WorkerStats

INTERVAL_S = 1.0
BAR_WIDTH = 20
SOURCES = {
    "device": ("green", "cached on the worker"),
    "host": ("green", "restored from host memory"),
    "disk": ("green", "read from the disk"),
    "peer": ("green", "pulled from another worker"),
    "new": ("blue", "not seen before"),
    "evicted": ("red", "had been evicted"),
    "elsewhere": ("yellow", "cached only on another worker"),
    "stateless": ("magenta", "cached, but with no state to resume"),
    "required": ("white", "a last token, or opted out"),
}


def status(
    url: Annotated[str, Argument(help="Any router of the cluster.")] = DEFAULT_URL,
    api_key: Annotated[str | None, Option(help=KEY_HELP)] = None,
    watch: Annotated[bool, Option("--watch", help="Refresh every second.")] = False,
    as_json: Annotated[bool, Option("--json", help="Print the body of /stats.")] = False,
) -> None:
    """Show a running cluster's hit rate, throughput and workers, and what would help."""
    try:
        remote = Remote.parse(url, own_key(api_key))
        stats = _fetch(remote)
        if as_json:
            print(json.dumps(stats, indent=2))
            return
        views = _views(remote, stats)
        if not watch:
            Console(highlight=False).print(next(views))
            return
        with Live(auto_refresh=False, console=Console(highlight=False)) as live:
            for view in views:
                live.update(view, refresh=True)
    except RemoteError as error:
        typer.echo(f"error: {error}", err=True)
        raise typer.Exit(1) from None


def _views(remote: Remote, stats: Stats) -> Iterator[RenderableType]:
    while True:
        time.sleep(INTERVAL_S)  # A rate takes two readings.
        earlier, stats = stats, _fetch(remote)
        yield render(stats, earlier)


def _fetch(remote: Remote) -> Stats:
    stats = asyncio.run(remote.get("/stats"))
    if not isinstance(stats, dict) or not {"totals", "workers", "advice"} <= stats.keys():
        raise RemoteError(f"{remote.url} is not a warmfleet server")
    return cast(Stats, stats)


def render(stats: Stats, earlier: Stats) -> RenderableType:
    totals = stats["totals"]
    prompt_rate, output_rate = (
        max(0, totals[key] - earlier["totals"][key])
        / max(stats["time_s"] - earlier["time_s"], INTERVAL_S)
        for key in ("prompt_tokens", "output_tokens")
    )
    return Group(
        Text(printable(stats["model"]), "bold"),
        f"Routers: {len(stats['routers'])}. Requests: {totals['requests']:,}. "
        f"Rejected: {totals['rejected']:,}. Preemptions: {totals['preemptions']:,}. "
        f"Failovers: {totals['failovers']:,}.",
        f"Hit rate: {totals['hit_rate']:.1%}. "
        f"Now: {prompt_rate:,.0f} prompt and {output_rate:,.0f} output tokens a second.",
        _refusals(totals),
        _sources(totals),
        "",
        _workers(stats["workers"]),
        *(Text(f"\n{printable(sentence)}", "yellow") for sentence in stats["advice"]),
    )


def _refusals(totals: Summary) -> Text:
    counts = sorted(totals.get("refusals", {}).items())  # An older server does not count them.
    told = ", ".join(f"{count:,} with status {status}" for status, count in counts if count)
    return Text(f"Refusals: {printable(told)}.\n" if told else "")


def _sources(totals: Summary) -> Table:
    table = _table("Source", "Tokens", "Share")
    for name, (color, meaning) in SOURCES.items():
        num_tokens = totals["sources"].get(name, 0)  # An older server lacks some.
        share = num_tokens / max(totals["prompt_tokens"], 1)
        bar = Text("█" * round(share * BAR_WIDTH), color)
        table.add_row(name, f"{num_tokens:,}", f"{share:.1%}", bar, meaning)
    return table


def _workers(workers: list[WorkerStats]) -> Table:
    table = _table("Worker", "Node", "Device", "Running", "Waiting", "KV held", "Cached", "Host")
    if has_disks := any(worker.get("max_disk_bytes") for worker in workers):
        table.add_column("Disk", justify="right")
    for worker in workers:
        name = f"{worker['id']} (draining)" if worker["draining"] else worker["id"]
        host_blocks, disk_bytes = worker["num_host_blocks"], worker.get("max_disk_bytes")
        table.add_row(
            *(Text(printable(cell)) for cell in (name, worker["node"], worker["device"])),
            str(worker["num_running"]),
            str(worker["num_waiting"]),
            f"{worker['kv_cache_usage']:.0%}",
            f"{worker['cached_blocks'] / worker['num_blocks']:.0%}",
            f"{worker['host_blocks'] / host_blocks:.0%}" if host_blocks else "-",
            *[f"{worker.get('disk_bytes', 0) / disk_bytes:.0%}" if disk_bytes else "-"] * has_disks,
        )
    return table


def _table(first: str, *others: str) -> Table:
    table = Table(first, box=None, pad_edge=False)
    for header in others:
        table.add_column(header, justify="right")
    return table
