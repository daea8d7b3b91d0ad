"""The sequences that wait: for their turn, or for a prefix that another is computing."""

from bisect import bisect_left, insort
from collections.abc import Iterator, Mapping
from math import inf
from operator import attrgetter

from warmfleet.worker.scheduling.prompt_order import PromptOrder
from warmfleet.worker.scheduling.repeats import Repeats
from warmfleet.worker.scheduling.sequence import Seq
from warmfleet.worker.scheduling.tenancy import Tenancy

MAX_OVERTAKEN = 32  # After this many have passed it, a sequence outranks every priority.

by_rank = attrgetter("rank")
by_age = attrgetter("id")


def overtake(seq: Seq) -> None:
    seq.num_overtaken += 1
    if seq.num_overtaken >= MAX_OVERTAKEN:
        seq.rank = (-inf, seq.id)


class TenantLine:
    """One tenant's sequences that could start, sorted in three ways. It is never empty."""

    def __init__(self) -> None:
        self.ranked: list[Seq] = []
        self.aged: list[Seq] = []
        self.sized: list[tuple[int, int, Seq]] = []  # With the tokens to compute, and the id

    @property
    def first(self) -> Seq:
        return self.ranked[0]

    @property
    def shortest(self) -> Seq:
        return self.sized[0][2]


class WaitingQueue:
    """Owns each tenant's order of admission: by priority, then by arrival.

    A sequence that follows a leader is out of that order until it is woken. None waits for ever,
    since one that has been overtaken too often outranks all.
    """

    def __init__(self, by_prompt: PromptOrder | None = None, block_size: int = 16) -> None:
        self._by_prompt = by_prompt  # For a model with states: the same sequences, to find forks.
        self.num_tokens = 0  # What each is expected to compute, summed
        self.repeats = Repeats(block_size)  # The part of that which another will spare it
        self.lines: dict[Tenancy, TenantLine] = {}
        self._expected: dict[Seq, int] = {}
        self._leaders: dict[Seq, Seq] = {}
        self._followers: dict[Seq, dict[Seq, int]] = {}  # With the position that each waits for.

    def __len__(self) -> int:
        return len(self._expected)

    def __iter__(self) -> Iterator[Seq]:
        return iter(self._expected)

    @property
    def first(self) -> Seq | None:
        """The first of the tenant that has waited longest."""
        return next(iter(self.lines.values())).first if self.lines else None

    def num_expected(self, seq: Seq) -> int:
        return self._expected[seq]

    def leader_of(self, seq: Seq) -> tuple[Seq, int]:
        leader = self._leaders[seq]
        return leader, self._followers[leader][seq]

    def followers_of(self, leader: Seq) -> Mapping[Seq, int]:
        return self._followers.get(leader, {})

    def add(self, seq: Seq, num_tokens: int) -> None:
        self._expect(seq, num_tokens)
        self._line_up(seq)
        if self._by_prompt is not None:
            self._by_prompt.add(seq)

    def expect(self, seq: Seq, num_tokens: int) -> None:
        """Correct what a sequence in a line has to compute."""
        self._step_out(seq)
        self._expect(seq, num_tokens)
        self._line_up(seq)

    def remove(self, seq: Seq) -> None:
        if self._by_prompt is not None:
            self._by_prompt.remove(seq)
        if leader := self._leaders.pop(seq, None):
            del self._followers[leader][seq]
        else:
            self._step_out(seq)
        self.num_tokens -= self._expected.pop(seq)
        self.repeats.remove(seq)

    def admit(self, seq: Seq) -> None:
        """Remove a sequence whose turn has come, and see that its tenant's oldest gets one too."""
        oldest = self.lines[seq.group.tenancy].aged[0]
        self.repeats.begin(seq)
        self.remove(seq)
        if oldest is not seq:
            self._step_out(oldest)
            overtake(oldest)
            self._line_up(oldest)

    def follow(self, seq: Seq, leader: Seq, position: int, num_tokens: int) -> None:
        """Set a sequence aside until `leader` is at `position`, which leaves it `num_tokens`."""
        self._step_out(seq)
        self._expect(seq, num_tokens)
        self._leaders[seq] = leader
        self._followers.setdefault(leader, {})[seq] = position

    def wake(self, leader: Seq, position: float = inf) -> None:
        """Line up those who waited for this leader to come no further than `position`."""
        for seq, wanted in self._followers.pop(leader, {}).items():
            if wanted <= position:
                del self._leaders[seq]
                self._line_up(seq)
            else:
                self._followers.setdefault(leader, {})[seq] = wanted

    def _expect(self, seq: Seq, num_tokens: int) -> None:
        if change := num_tokens - self._expected.get(seq, 0):
            self.repeats.put(seq, num_tokens)
        self.num_tokens += change
        self._expected[seq] = num_tokens

    def _line_up(self, seq: Seq) -> None:
        line = self.lines.setdefault(seq.group.tenancy, TenantLine())
        insort(line.ranked, seq, key=by_rank)
        insort(line.aged, seq, key=by_age)
        insort(line.sized, (self._expected[seq], seq.id, seq))

    def _step_out(self, seq: Seq) -> None:
        line = self.lines[seq.group.tenancy]
        del line.ranked[bisect_left(line.ranked, seq.rank, key=by_rank)]
        del line.aged[bisect_left(line.aged, seq.id, key=by_age)]
        del line.sized[bisect_left(line.sized, (self._expected[seq], seq.id))]
        if not line.ranked:
            del self.lines[seq.group.tenancy]
