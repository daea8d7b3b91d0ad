"""Holds /usage to what each tenant's clients were told, day by day, on a clock that we can move."""

import time
from collections import Counter, defaultdict
from datetime import UTC, datetime
from pathlib import Path

from tests.hosts.client import COUNTS

DAY_S = 86400


class Calendar:
    """The replicas' wall clock. They follow it if `env` is in their environment."""

    def __init__(self, path=None):
        self._path, self.shift_s = path, 0.0
        self._wall_s = time.time() - time.monotonic()
        if path:
            self._write()

    @property
    def env(self):
        folder = Path(__file__).with_name("shifted_clock")
        return {"PYTHONPATH": str(folder), "CLOCK_SHIFT_FILE": str(self._path)}

    def day(self, monotonic_s):
        wall_s = self._wall_s + monotonic_s + self.shift_s
        return datetime.fromtimestamp(wall_s, UTC).date().isoformat()

    def skip_to_evening(self, left_s):
        """Move the clock forward to `left_s` before a midnight. No request may be running."""
        self.shift_s += -(time.time() + self.shift_s + left_s) % DAY_S
        self._write()

    def _write(self):
        draft = self._path.with_suffix(".new")
        draft.write_text(str(self.shift_s))
        draft.replace(self._path)


def read_bill(rows):
    """{(day, tenant): counts}, from the rows of one model."""
    bill = {(row["day"], row["tenant"]): Counter({it: row[it] for it in COUNTS}) for row in rows}
    assert len(bill) == len(rows), f"a day and a tenant have two rows: {rows}"
    return bill


def check_growth(before, after, replies, may_lose, day_of):
    """Each row, and each tenant's sum, must have grown by what the replies were told.

    A cut reply may have added up to its most, and one that `may_lose` names may have added nothing.
    One that spans a midnight is in its tenant's sum, and may be in the row of either day.
    """
    grown, least, most = (defaultdict(Counter) for _ in range(3))
    for day, tenant in before.keys() | after.keys():
        for place in (day, tenant), ("any day", tenant):
            grown[place].update(after.get((day, tenant), {}))
            grown[place].subtract(before.get((day, tenant), {}))
    for reply in replies:
        days = {day_of(reply.sent_s), day_of(reply.ended_s)}
        for day in *days, "any day":
            most[day, reply.tenant].update(reply.most_counts if reply.cut_by else reply.counts)
            if not (reply.cut_by or may_lose(reply)) and (len(days) == 1 or day == "any day"):
                least[day, reply.tenant].update(reply.counts)
    for place in grown.keys() | most.keys():
        for name in COUNTS:
            low, found, high = least[place][name], grown[place][name], most[place][name]
            assert low <= found <= high, f"{name} of {place} grew by {found}, not {low} to {high}"


def check_sums(bill, stats):
    """The rows must add up to the totals of /stats, for each tenant and for all."""
    for tenant, totals in [(None, stats["totals"]), *stats["tenants"].items()]:
        rows = [counts for (_, owner), counts in bill.items() if tenant in (None, owner)]
        for name in COUNTS:
            added = sum(counts[name] for counts in rows)
            assert added == totals[name], (
                f"{name} of {tenant}: {added}, and {totals[name]} in /stats"
            )
