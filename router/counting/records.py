"""The ledger's records, and the rule that counts each entry once.

A *book* is one model's day. Each router numbers its *entries* in a book from 1, and an entry never
changes. A *record* is the sum of some entries, and says which: a run of one router's, or, in a
*fold*, the first so many of several routers'. Whoever holds records counts a choice of them in
which no entry comes twice. So copies may arrive late, twice or from two routers that folded at
once, and no clock or lock is trusted. A record is dropped only when the choice covers all of it.
"""

import re
from bisect import bisect_right
from collections import defaultdict, deque
from collections.abc import Collection, Iterable, Mapping
from hashlib import sha256
from typing import NamedTuple
from urllib.parse import quote, unquote

from msgspec import msgpack

SPARE_BYTES = 8 << 20
BATCH_BYTES = 1 << 20
_OVERHEAD_BYTES = 1000  # What Python needs to hold a record, beyond its body.

_NAME = re.compile(r"([\w-]+)/([^/]*)/(?:([^/]*)/(\d+)-(\d+)|fold-\w+)")
_read_body = msgpack.Decoder(tuple[dict[str, int], bytes]).decode


class Record(NamedTuple):
    number: int  # Format 1 counted a record's changes. It is 0 in format 2, where none changes.
    body: bytes  # docs/redis.md describes it.

    @property
    def sheet(self) -> bytes:
        return _read_body(self.body)[1]


class Book(NamedTuple):
    day: str
    model: str


class Posting(NamedTuple):
    """A record, with the entries that it sums: of each router, those in (after, last]."""

    name: str
    record: Record
    book: Book
    spans: dict[str, tuple[int, int]]
    is_fold: bool

    @property
    def num_entries(self) -> int:
        return sum(last - after for after, last in self.spans.values())

    @property
    def num_bytes(self) -> int:
        return len(self.record.body) + _OVERHEAD_BYTES


def run_record(
    book: Book, router_id: str, after: int, last: int, sheet: bytes
) -> dict[str, Record]:
    name = f"{book.day}/{quote(book.model, '')}/{quote(router_id, '')}/{after + 1}-{last}"
    return {name: Record(0, msgpack.encode(({}, sheet)))}


def fold_record(book: Book, lasts: Mapping[str, int], sheet: bytes) -> dict[str, Record]:
    lasts = dict(sorted(lasts.items()))
    digest = sha256(msgpack.encode(lasts)).hexdigest()[:24]
    name = f"{book.day}/{quote(book.model, '')}/fold-{digest}"
    return {name: Record(0, msgpack.encode((lasts, sheet)))}


def book_of(name: str) -> Book | None:
    """None if this is no record's name."""
    found = _NAME.fullmatch(name)
    return Book(found[1], unquote(found[2])) if found else None


def _parse(name: str, record: Record) -> Posting | None:
    if not (found := _NAME.fullmatch(name)):
        return None
    day, model, router_id, first, last = found.groups()
    if router_id is None:
        spans = {router: (0, n) for router, n in _read_body(record.body)[0].items()}
    else:
        spans = {unquote(router_id): (int(first) - 1, int(last))}
    return Posting(name, record, Book(day, unquote(model)), spans, router_id is None)


class Chapter:
    """The records held of one book."""

    def __init__(self, counted: Iterable[Posting] = ()) -> None:
        self.counted: list[Posting] = []  # The fold if there is one, and each router's in order.
        self.rivals: list[Posting] = []  # These overlap the counted ones, and hold more.
        self.lasts: dict[str, int] = {}  # Each router's last counted entry.
        for posting in counted:
            self.append(posting)

    def append(self, posting: Posting) -> None:
        self.counted.append(posting)
        self.lasts.update({router: last for router, (_, last) in posting.spans.items()})

    def can_append(self, posting: Posting) -> bool:
        follows = (after >= self.lasts.get(r, 0) for r, (after, _) in posting.spans.items())
        return not posting.is_fold and not self.rivals and all(follows)


class RecordSet:
    """The records that one process holds, and which of them count.

    Two sums may overlap with neither covering the other, as when a router sums its entries while
    another folds some of them. So the records dropped last are kept as spares, from which a choice
    that covers both can be made.
    """

    def __init__(self) -> None:
        self.records: dict[str, Record] = {}
        self.counted: dict[str, Posting] = {}
        self.chapters: defaultdict[Book, Chapter] = defaultdict(Chapter)
        self._spares: deque[Posting] = deque()
        self._spare_bytes = 0

    def add(self, records: Mapping[str, Record]) -> None:
        unsettled: defaultdict[Book, list[Posting]] = defaultdict(list)
        for name in [name for name in records if name not in self.records]:
            if posting := _parse(name, records[name]):
                self.records[name], chapter = posting.record, self.chapters[posting.book]
                if chapter.can_append(posting):
                    chapter.append(posting)
                    self.counted[name] = posting
                else:
                    unsettled[posting.book].append(posting)
        for book, postings in unsettled.items():
            self._settle(book, postings)

    def _settle(self, book: Book, newcomers: list[Posting]) -> None:
        before = self.chapters[book]
        held = [*before.counted, *before.rivals, *newcomers]
        chosen = _choose(held)
        if rivals := _uncovered(held, chosen):
            spares = [posting for posting in self._spares if posting.book == book]
            chosen = _choose({posting.name: posting for posting in held + spares}.values())
            rivals = _uncovered(held, chosen)
        self.chapters[book] = Chapter(chosen)
        self.chapters[book].rivals = rivals
        kept = {posting.name: posting.record for posting in chosen + rivals}
        for posting in held:
            self.counted.pop(posting.name, None)
            if posting.name not in kept:
                self._drop(posting)
        self.records.update(kept)
        self.counted.update({posting.name: posting for posting in chosen})

    def _drop(self, posting: Posting) -> None:
        del self.records[posting.name]
        self._spares.append(posting)
        self._spare_bytes += posting.num_bytes
        while self._spare_bytes > SPARE_BYTES:
            self._spare_bytes -= self._spares.popleft().num_bytes


def _choose(postings: Collection[Posting]) -> list[Posting]:
    """The records that hold the most entries and none twice. A tie goes to the larger fold."""
    runs: defaultdict[str, list[tuple[int, int, Posting]]] = defaultdict(list)
    for posting in postings:
        if not posting.is_fold:
            ((router_id, (after, last)),) = posting.spans.items()
            runs[router_id].append((last, after, posting))

    def beside(fold: Posting | None) -> list[Posting]:
        chosen = [fold] if fold else []
        for router_id, candidates in runs.items():
            folded = fold.spans.get(router_id, (0, 0))[1] if fold else 0
            chosen += _longest_chain(sorted(run for run in candidates if run[1] >= folded))
        return chosen

    folds = [posting for posting in postings if posting.is_fold]
    folds.sort(key=lambda fold: (fold.num_entries, fold.name), reverse=True)
    choices = [beside(fold) for fold in (*folds, None)]
    return max(choices, key=lambda chosen: sum(posting.num_entries for posting in chosen))


def _longest_chain(runs: list[tuple[int, int, Posting]]) -> list[Posting]:
    """Weighted interval scheduling, over one router's runs in the order of their ends."""
    ends = [last for last, _, _ in runs]
    best = [(0, 0)]  # From the first so many runs: the most entries, and minus the records used.
    for last, after, _ in runs:
        entries, records = best[bisect_right(ends, after)]
        best.append(max(best[-1], (entries + last - after, records - 1)))
    chain, i = [], len(runs)
    while i:
        if best[i] == best[i - 1]:
            i -= 1
        else:
            chain.append(runs[i - 1][2])
            i = bisect_right(ends, runs[i - 1][1])
    return chain[::-1]


def _uncovered(postings: list[Posting], chosen: list[Posting]) -> list[Posting]:
    """Those that hold an entry which no chosen one does."""
    stretches: defaultdict[str, list[tuple[int, int]]] = defaultdict(list)
    for posting in chosen:
        for router_id, (after, last) in posting.spans.items():
            own = stretches[router_id]
            own.append((own.pop()[0] if own and own[-1][1] == after else after, last))
    names = {posting.name for posting in chosen}
    return [
        posting
        for posting in postings
        if posting.name not in names
        and not all(
            any(start <= after and last <= end for start, end in stretches[router_id])
            for router_id, (after, last) in posting.spans.items()
        )
    ]


def merge(records: dict[str, Record], others: Mapping[str, Record]) -> None:
    """Take in `others`, and drop the records that they have outdated."""
    for name, record in others.items():
        if name not in records or records[name].number < record.number:
            records[name] = record
    held = RecordSet()
    held.add(records)
    for name in [name for name in records if book_of(name) and name not in held.records]:
        del records[name]


def first_batch(records: Iterable[tuple[str, Record]]) -> dict[str, Record]:
    """As many as one message should carry, so that neither end is held up by it."""
    batch, num_bytes = {}, 0
    for name, record in records:
        if num_bytes >= BATCH_BYTES:
            break
        batch[name] = record
        num_bytes += len(record.body) + _OVERHEAD_BYTES
    return batch


class RecordExchange:
    """Knows which records the other end of a link holds, so that only news travels."""

    def __init__(self) -> None:
        self._theirs: set[str] = set()
        self._sent_all = self._got_all = True

    @property
    def is_unfinished(self) -> bool:
        """Whether the last batch in either direction was full, so that more may wait."""
        return not (self._sent_all and self._got_all)

    def outgoing(self, records: Mapping[str, Record]) -> dict[str, Record]:
        """A batch of those that the other end lacks. From now on it is taken to have them."""
        self._theirs.intersection_update(records)
        news = first_batch(item for item in records.items() if item[0] not in self._theirs)
        self._theirs.update(news)
        self._sent_all = not _is_full(news)
        return news

    def incoming(self, records: Mapping[str, Record]) -> None:
        self._theirs.update(records)
        self._got_all = not _is_full(records)


def _is_full(batch: Mapping[str, Record]) -> bool:
    return sum(len(record.body) + _OVERHEAD_BYTES for record in batch.values()) >= BATCH_BYTES
