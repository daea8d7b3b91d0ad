"""The lines of the table, and their rows in the JSON report."""

from typing import Any

from benchmarks.gpu_check.common import Figure
from benchmarks.gpu_check.isolation import Outcome

Row = dict[str, Any]


def correctness_row(name: str, outcome: Outcome) -> Row:
    return {"name": name, "error": outcome.value, **_how_it_went(outcome)}


def speed_rows(subject: str, outcome: Outcome, is_timed: bool) -> list[Row]:
    """The interpreter's timings mean nothing, so they are dropped."""
    rows = []
    for figure in outcome.value or [Figure("", None, "")]:
        value, met = figure.value if is_timed else None, None
        if value is not None and figure.at_least is not None:
            met = value >= figure.at_least
        if value is not None and figure.under is not None:
            met = value < figure.under
        row = {"subject": subject, **figure._asdict(), "value": value, "met": met}
        rows.append(row | _how_it_went(outcome))
    return rows


def format_correctness(row: Row) -> str:
    verdict = _trouble(row) or f"ok  {row['error']:.1e}"
    return f"  {row['name']:<64} {verdict}"


def format_speed(row: Row) -> str:
    if trouble := _trouble(row):
        return f"  {row['subject']:<64} {trouble}"
    value = "-" if row["value"] is None else f"{row['value']:,.2f}"
    bounds = (f"{key} {row[key]:g}" for key in ("at_least", "under") if row[key] is not None)
    target = "".join(bounds).replace("_", " ")
    verdict = {True: "met", False: "MISSED", None: ""}[row["met"]]
    name = f"{row['subject']}: {row['name']}"
    return f"  {name:<80} {value:>10} {row['unit']:<26} {target:<12} {verdict}".rstrip()


def summary(rows: list[Row]) -> str:
    num_failed = sum(bool(row["failure"]) for row in rows)
    num_missed = sum(row.get("met") is False for row in rows)
    text = f"Checks that failed: {num_failed}. Targets missed: {num_missed}."
    if num_cut := sum(not row["has_run"] for row in rows):
        text += f" Checks NOT RUN: {num_cut}. Run it again, or raise --minutes."
    return text


def _how_it_went(outcome: Outcome) -> Row:
    return {name: value for name, value in outcome._asdict().items() if name != "value"}


def _trouble(row: Row) -> str | None:
    if not row["has_run"]:
        return "not run: the time is up"
    return row["failure"] and f"FAILED  {row['failure']}"
