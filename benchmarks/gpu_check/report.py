"""The lines of the speed table."""

from typing import Any

from benchmarks.gpu_check.common import Figure

Row = dict[str, Any]


def speed_row(subject: str, figure: Figure, failure: str | None, on_gpu: bool) -> Row:
    """The interpreter's timings mean nothing, so they are dropped."""
    value, met = figure.value if on_gpu else None, None
    if value is not None and figure.at_least is not None:
        met = value >= figure.at_least
    if value is not None and figure.under is not None:
        met = value < figure.under
    return {"subject": subject, **figure._asdict(), "value": value, "met": met, "failure": failure}


def format_speed(row: Row) -> str:
    if row["failure"]:
        return f"  {row['subject']}: FAILED  {row['failure']}"
    value = "-" if row["value"] is None else f"{row['value']:,.2f}"
    bounds = (f"{key} {row[key]:g}" for key in ("at_least", "under") if row[key] is not None)
    target = "".join(bounds).replace("_", " ")
    verdict = {True: "met", False: "MISSED", None: ""}[row["met"]]
    name = f"{row['subject']}: {row['name']}"
    return f"  {name:<76} {value:>10} {row['unit']:<26} {target:<12} {verdict}".rstrip()
