"""The `warmfleet usage` command: a bill, from /usage."""

import asyncio
import json
import sys
from collections import Counter
from enum import StrEnum
from typing import Annotated
from urllib.parse import urlencode

import typer
from typer import Argument, Option

from warmfleet.cluster.commands.remote import (
    DEFAULT_URL,
    KEY_HELP,
    Remote,
    RemoteError,
    own_key,
    printable,
)

LONGEST_S = 600
NAMES = ("day", "model", "tenant")
COUNTS = ("requests", "prompt_tokens", "cached_tokens", "output_tokens")


class UsageFormat(StrEnum):
    TABLE = "table"
    JSON = "json"
    CSV = "csv"


def usage(
    url: Annotated[str, Argument(help="Any router of the cluster.")] = DEFAULT_URL,
    first: Annotated[
        str | None, Option("--from", metavar="YYYY-MM-DD", help="The first day, in UTC.")
    ] = None,
    last: Annotated[str | None, Option("--to", metavar="YYYY-MM-DD", help="The last day.")] = None,
    tenant: Annotated[str | None, Option(help="Only this tenant.")] = None,
    form: Annotated[UsageFormat, Option("--format", help="How to print it.")] = UsageFormat.TABLE,
    api_key: Annotated[str | None, Option(help=KEY_HELP)] = None,
) -> None:
    """Show requests and tokens by day, model and tenant. Only an operator sees other tenants."""
    sent_as = "csv" if form is UsageFormat.CSV else "json"
    given = {"from": first, "to": last, "tenant": tenant, "format": sent_as}
    query = {name: value for name, value in given.items() if value is not None}
    try:
        remote = Remote.parse(url, own_key(api_key))
        path = f"/usage?{urlencode(query, errors='replace')}"
        body, headers = asyncio.run(remote.fetch(path, LONGEST_S))
        if (is_stale := headers.get("x-warmfleet-ledger-stale")) is None:
            raise RemoteError(f"{remote.url} is not a warmfleet server")
    except RemoteError as error:
        typer.echo(f"error: {error}", err=True)
        raise typer.Exit(1) from None
    if is_stale == "true":
        typer.echo("warning: the server has no working Redis, so these may be too low.", err=True)
    if form is UsageFormat.TABLE:
        print(_tabulate(body))
    else:
        sys.stdout.buffer.write(body + b"\n" * (form is UsageFormat.JSON))


def _tabulate(body: bytes) -> str:
    """Plain columns, since rich would take minutes over a year of a thousand tenants."""
    lines = [[name.replace("_", " ").capitalize() for name in (*NAMES, *COUNTS)]]
    total: Counter[str] = Counter()
    for row in json.loads(body):
        total.update({name: row[name] for name in COUNTS})
        names = [printable(row[name] or "undated") for name in NAMES]
        lines.append([*names, *(f"{row[name]:,}" for name in COUNTS)])
    lines.append(["Total", "", "", *(f"{total[name]:,}" for name in COUNTS)])
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    sides = "<" * len(NAMES) + ">" * len(COUNTS)
    layout = "  ".join(f"{{:{side}{width}}}" for side, width in zip(sides, widths, strict=True))
    return "\n".join(layout.format(*line) for line in lines)
