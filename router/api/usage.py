"""GET /usage: the ledger's rows, as JSON or as CSV."""

import csv
import io
import re
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import suppress
from datetime import date
from urllib.parse import parse_qsl

import orjson

from warmfleet.router.api.http import Call, Route
from warmfleet.router.backend import Refusal
from warmfleet.router.counting.stats import UsageRow

PARAMETERS = ("from", "to", "tenant", "format")
COLUMNS = tuple(UsageRow.__annotations__)
ROWS_A_PART = 500
# Where a spreadsheet may take a name for a formula: before one of these signs, narrow or wide, at
# its start or after a separator. In many countries a semicolon separates cells.
FORMULA = re.compile(r'(?:^|(?<=[;\t\r\n]))(?=[\s"]*[-=+@\uff0d\uff1d\uff0b\uff20])')


async def usage(call: Call) -> None:
    """Requests and tokens by UTC day, model and tenant. Only an operator sees other tenants.

    The parameters are all optional: `from` and `to` (YYYY-MM-DD, inclusive), `tenant`, and
    `format` (json or csv).
    """
    given = _read_parameters(call.query_string)
    first, last, tenant = _day(given, "from"), _day(given, "to"), given.get("tenant")
    if first and last and first > last:
        raise Refusal(400, f"`from` ({first}) is after `to` ({last}).", param="from")
    if (form := given.get("format", "json")) not in FORMATS:
        raise Refusal(400, "`format` is json or csv.", param="format")
    if call.caller.role != "operator":
        if tenant not in (None, call.caller.tenant):
            raise Refusal(403, "Another tenant's usage needs role=operator.", param="tenant")
        tenant = call.caller.tenant
    if call.accounts is None:
        raise Refusal(501, "This server's back end keeps no accounts, so it has no /usage.")
    report = await call.accounts.usage(tenant, first, last)
    word, content_type = FORMATS[form]
    await call.respond_in_parts(
        word(_in_parts(report.days)),
        content_type,
        cache_control="no-store",
        x_warmfleet_ledger_stale=str(report.is_stale).lower(),
    )


def _read_parameters(query_string: bytes) -> dict[str, str]:
    given: dict[str, str] = {}
    for name, value in parse_qsl(query_string.decode(errors="replace"), keep_blank_values=True):
        if name not in PARAMETERS:
            message = f"/usage has no parameter `{name[:64]}`. It takes {', '.join(PARAMETERS)}."
            raise Refusal(400, message, param=name[:64])
        if name in given or not value:
            raise Refusal(400, f"`{name}` takes exactly one value.", param=name)
        given[name] = value
    return given


def _day(given: dict[str, str], name: str) -> str | None:
    if (text := given.get(name)) is None:
        return None
    with suppress(ValueError):
        if date.fromisoformat(text).isoformat() == text:  # It also reads weeks, and 20260131.
            return text
    raise Refusal(400, f"`{name}` must be a day of the calendar, as YYYY-MM-DD.", param=name)


async def _in_parts(days: AsyncIterator[list[UsageRow]]) -> AsyncIterator[list[UsageRow]]:
    """A few rows at a time, and never none. Other requests have a turn between two parts."""
    async for rows in days:
        for start in range(0, len(rows), ROWS_A_PART):
            yield rows[start : start + ROWS_A_PART]


async def _as_json(parts: AsyncIterator[list[UsageRow]]) -> AsyncIterator[bytes]:
    lead = b"["
    async for rows in parts:
        yield lead + orjson.dumps(rows)[1:-1]
        lead = b","
    yield b"[]" if lead == b"[" else b"]"


async def _as_csv(parts: AsyncIterator[list[UsageRow]]) -> AsyncIterator[bytes]:
    lead = _csv_lines([COLUMNS]).encode("utf-8-sig")  # With no mark, Excel guesses the encoding.
    try:
        async for rows in parts:
            yield lead + _csv_lines(map(_cells, rows)).encode()
            lead = b""
    except Exception:
        if not lead:  # The connection is cut too, but whoever opens the file cannot see that.
            yield b"ERROR: the server failed here and rows are missing\r\n"
        raise
    yield lead


def _cells(row: UsageRow) -> Sequence[object]:
    names = {"model": FORMULA.sub("'", row["model"]), "tenant": FORMULA.sub("'", row["tenant"])}
    cells = {**row, **names}
    return [cells[column] for column in COLUMNS]


def _csv_lines(rows: Iterable[Sequence[object]]) -> str:
    text = io.StringIO()
    csv.writer(text).writerows(rows)
    return text.getvalue()


FORMATS = {"json": (_as_json, "application/json"), "csv": (_as_csv, "text/csv; charset=utf-8")}
ROUTES = [Route("GET", "/usage", usage)]
