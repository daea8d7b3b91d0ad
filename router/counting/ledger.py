"""One router's ledger: it books counts, seals them as entries, and sums entries up.

records.py has the rule that keeps the totals exact, whoever sums what and when. The rules here for
when to sum only keep the records few, and keep two routers from summing the same entries.
"""

import time
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from datetime import date, timedelta

from warmfleet.router.backend import Sources
from warmfleet.router.counting.records import (
    Book,
    Posting,
    Record,
    RecordExchange,
    RecordSet,
    fold_record,
    merge,
    run_record,
)
from warmfleet.router.counting.sheet import Sheet
from warmfleet.router.counting.totals import (
    ACCEPTED,
    CELLS,
    ENDED,
    ENDINGS,
    HISTOGRAMS,
    SUM_PARTS,
    Totals,
    add_up,
    read_format_1,
    summarize,
)

__all__ = ["ENDINGS", "HISTOGRAMS", "Ledger", "Record", "RecordExchange", "RecordSet", "Totals"]
__all__ += ["add_up", "merge", "summarize"]

SUM_AT = 64  # A router sums its own records after this many entries.
QUIET_S = 60.0  # A router's records are folded once it has added nothing to their book for this.
_FOLD_BYTES = 256 << 10  # About the most that one fold takes in, so that it is quick.
_FEW_TENANTS = 8
_DAY_S = 86400
_LAST_COUNTS = {*ENDED.values(), "rejected"}  # A response ends with one of these.

# Format 1's records are runs in a book of their own. It is never folded, since a router of that
# format can only write its whole record again. The earliest claim says which model they go to.
UNDATED, _CLAIM = Book("undated", ""), "claim"

_Counts = defaultdict[str, int]


class Ledger:
    """Owns what one router has booked and not yet sealed, and its copy of every record."""

    def __init__(
        self, router_id: str, model: str = "", wall_clock: Callable[[], float] | None = None
    ) -> None:
        self.router_id = router_id
        self.model = model
        self.number = 0  # Grows with each booking.
        self.held = RecordSet()
        self._wall_clock = wall_clock or time.time
        # Not yet sealed: counts by day and tenant, and the histograms' cells.
        self._open: defaultdict[tuple[float, str], _Counts] = defaultdict(lambda: defaultdict(int))
        self._cells: _Counts = defaultdict(int)
        self._ended: set[str] = set()  # The tenants among them with a response that has ended.
        self._num_entries: defaultdict[Book, int] = defaultdict(int)
        self._own: dict[str, Record] = {}  # This router's runs, and some that were folded since.
        self._num_unsummed = 0
        self._quiet: dict[tuple[Book, str], tuple[int, float]] = {}  # A last entry, and since when.

    # Booking. Each count goes to the day on which it is booked.

    def book_prompt(self, tenant: str, sources: Sources, expected_tokens: int) -> None:
        """Book a prompt at its first admission. Its length and its hit follow from `sources`."""
        counts = self._open[self._wall_clock() // _DAY_S, tenant]
        for name, amount in (
            ("requests", 1),
            ("expected_tokens", expected_tokens),
            ("overestimated_tokens", max(expected_tokens - sources.cached, 0)),
            ("underestimated_tokens", max(sources.cached - expected_tokens, 0)),
            *zip(Sources._fields, sources, strict=True),
        ):
            if amount:
                counts[name] += amount
        self.number += 1

    def book_draft(self, tenant: str, num_tokens: int, num_accepted: int) -> None:
        self.count(tenant, "draft_tokens", num_tokens)
        self.count(tenant, "accepted_tokens", num_accepted)
        self.observe(ACCEPTED, num_accepted)

    def count(self, tenant: str, name: str, amount: int = 1) -> None:
        assert amount >= 0, "totals never fall"
        self._open[self._wall_clock() // _DAY_S, tenant][name] += amount
        self.number += 1
        if name in _LAST_COUNTS:
            self._ended.add(tenant)

    def observe(self, histogram: str, value: float) -> None:
        names = CELLS[histogram]
        self._cells[names[bisect_left(HISTOGRAMS[histogram], value)]] += 1
        self._cells[names[-1]] += round(value * SUM_PARTS[histogram])
        self.number += 1

    # Records.

    def merge(self, others: Mapping[str, Record]) -> None:
        self.held.add(others)

    def records(self) -> dict[str, Record]:
        """Every record, with all that this router has booked."""
        self._seal([*self._open])
        return dict(self.held.records)

    def own_records(self) -> dict[str, Record]:
        """This router's, with every response that has ended.

        If many tenants have streams running, theirs stay open, so that the newest entry is small.
        """
        is_few = len(self._open) <= _FEW_TENANTS
        self._seal([key for key in self._open if is_few or key[1] in self._ended])
        return {name: record for name, record in self._own.items() if name in self.held.records}

    def _seal(self, keys: Collection[tuple[float, str]]) -> None:
        days: defaultdict[float, dict[str, _Counts]] = defaultdict(dict)
        for day, tenant in keys:
            days[day][tenant] = self._open.pop((day, tenant))
        if self._cells and not days:
            days[self._wall_clock() // _DAY_S] = {}
        self._ended.clear()
        for day, tenants in days.items():
            book = Book((date(1970, 1, 1) + timedelta(day)).isoformat(), self.model)
            sheet, after = Sheet.of(tenants, self._cells), self._num_entries[book]
            self._cells.clear()
            self._num_entries[book] += 1
            self._num_unsummed += 1
            self._add_own(run_record(book, self.router_id, after, after + 1, sheet.pack()))

    def _add_own(self, records: dict[str, Record]) -> None:
        self._own.update(records)
        self.held.add(records)

    # Keeping them few. Call these only just after an exchange that others have a part in: a router
    # that is cut off would not know that some of its entries have been folded.

    @property
    def is_sum_due(self) -> bool:
        return self._num_unsummed >= SUM_AT

    def sum_own(self) -> None:
        """Put one record in the place of this router's many, in each book that has them."""
        counted, self._num_unsummed = self.held.counted, 0
        self._own = {name: record for name, record in self._own.items() if name in counted}
        books: defaultdict[Book, list[Posting]] = defaultdict(list)
        for name in self._own:
            books[counted[name].book].append(counted[name])
        for book, runs in books.items():
            if len(runs) > 1:
                runs.sort(key=lambda run: run.spans[self.router_id])
                after = runs[0].spans[self.router_id][0]
                lasts = {self.router_id: after}
                sheet = _add_sheets(_continuing(runs, lasts))
                self._add_own(run_record(book, self.router_id, after, lasts[self.router_id], sheet))

    def foldable(self, now_s: float) -> list[Book]:
        """This model's books in which some router has fallen quiet. Asking starts the watch."""
        seen, self._quiet = self._quiet, {}
        for book, chapter in self.held.chapters.items():
            if book.model == self.model and is_dated(book):
                for router_id in _next_routers(chapter.counted):
                    last, since_s = seen.get((book, router_id), (0, now_s))
                    newest = chapter.lasts[router_id]
                    self._quiet[book, router_id] = newest, since_s if newest == last else now_s
        return [*{book: None for book, r in self._quiet if self._is_quiet(book, r, now_s)}]

    def fold(self, book: Book, now_s: float) -> None:
        """Add some of a book's quiet routers to its fold. They may have ended, or only be idle."""
        counted = self.held.chapters[book].counted
        taken = [posting for posting in counted[:1] if posting.is_fold]
        lasts = {router_id: last for fold in taken for router_id, (_, last) in fold.spans.items()}
        quiet = {r for r in self.held.chapters[book].lasts if self._is_quiet(book, r, now_s)}
        runs = [run for run in counted[len(taken) :] if quiet.issuperset(run.spans)]
        num_bytes = 0
        for run in _continuing(runs, lasts):
            taken.append(run)
            if (num_bytes := num_bytes + run.num_bytes) >= _FOLD_BYTES:
                break
        if num_bytes:
            self.held.add(fold_record(book, lasts, _add_sheets(taken)))

    def _is_quiet(self, book: Book, router_id: str, now_s: float) -> bool:
        last, since_s = self._quiet.get((book, router_id), (0, now_s))
        return last == self.held.chapters[book].lasts[router_id] and now_s - since_s >= QUIET_S

    # Format 1.

    def claim(self) -> str:
        """The text with which this router would claim format 1's totals for its model."""
        return f"{round(self._wall_clock() * 1e6):020}:{self.model}"

    def take_claim(self, claim: str) -> None:
        stamp, _, model = claim.partition(":")
        self.held.add(run_record(Book(_CLAIM, model), stamp, 0, 1, Sheet().pack()))

    def take_format_1(self, router_id: str, record: Record) -> None:
        sheet = read_format_1(record.body).pack()
        self.held.add(run_record(UNDATED, router_id, 0, max(record.number, 1), sheet))


def is_dated(book: Book) -> bool:
    return book.day not in (UNDATED.day, _CLAIM)


def heir(held: RecordSet) -> str | None:
    """The model that format 1's totals appear under."""
    claims = [(min(c.lasts), book.model) for book, c in held.chapters.items() if book.day == _CLAIM]
    return min(claims)[1] if claims else None


def _next_routers(counted: list[Posting]) -> Iterator[str]:
    """The routers with a run that starts where the fold ends."""
    folded = counted[0].spans if counted[0].is_fold else {}
    for run in counted[bool(folded) :]:
        ((router_id, (after, _)),) = run.spans.items()
        if after == folded.get(router_id, (0, 0))[1]:
            yield router_id


def _continuing(runs: Iterable[Posting], lasts: dict[str, int]) -> Iterator[Posting]:
    """The runs that go on from `lasts` with no gap. Each one yielded has moved `lasts` past it."""
    for run in runs:
        ((router_id, (after, last)),) = run.spans.items()
        if after == lasts.get(router_id, 0):
            lasts[router_id] = last
            yield run


def _add_sheets(postings: Iterable[Posting]) -> bytes:
    total = Sheet()
    for posting in postings:
        total.add(posting.record.sheet)
    return total.pack()
