"""What each tenant has on a worker, and its share of the queue."""

from collections.abc import Iterable
from operator import attrgetter
from typing import TYPE_CHECKING

from warmfleet.worker.protocol import Request

if TYPE_CHECKING:
    from warmfleet.worker.scheduling.sequence import Seq, SeqGroup, State

QUEUED = ("attached", "waiting")


class Tenancy:
    """One tenant's stay. It ends with its last request, so an idle tenant has no state at all."""

    def __init__(self, name: str, weight: float) -> None:
        self.name, self.weight = name, weight
        self.groups: dict[SeqGroup, None] = {}  # In order of arrival
        self.running: dict[Seq, None] = {}
        self.num_blocks = 0.0  # The footprints of those that run
        self.num_queued = 0  # In choices
        self.is_new = True  # Whether nothing of it has run yet
        self.short_lead = 0  # How many more tokens its short prompts have had than a long one
        self.num_denials = 0  # The steps in which it found no room, since it last found some


def total_weight(tenancies: Iterable[Tenancy]) -> float:
    return sum(map(attrgetter("weight"), tenancies))


class Tenancies:
    """Owns the tenancies, and keeps their counts. Without fairness, all requests are in one."""

    def __init__(self, is_fair: bool) -> None:
        self._is_fair = is_fair
        self._by_name: dict[str, Tenancy] = {}
        self.holders: dict[Tenancy, None] = {}  # Those with a running sequence
        self.num_queued = 0

    @property
    def are_several(self) -> bool:
        return len(self._by_name) > 1

    def of(self, request: Request) -> Tenancy:
        """Find a request's tenancy, or make one that its group can then join."""
        name, weight = (request.tenant, request.weight) if self._is_fair else ("", 1.0)
        tenancy = self._by_name.get(name) or Tenancy(name, weight)
        tenancy.weight = weight
        return tenancy

    def join(self, group: "SeqGroup") -> None:
        tenancy = self._by_name[group.tenancy.name] = group.tenancy
        tenancy.groups[group] = None
        self._count_queued(tenancy, len(group.seqs))

    def leave(self, group: "SeqGroup") -> None:
        del group.tenancy.groups[group]
        if not group.tenancy.groups:
            del self._by_name[group.tenancy.name]

    def move(self, seq: "Seq", state: "State") -> None:
        """Every change of a sequence's state comes through here."""
        tenancy = seq.group.tenancy
        self._count_queued(tenancy, (state in QUEUED) - (seq.state in QUEUED))
        if seq.state == "running":
            del tenancy.running[seq]
            tenancy.num_blocks -= seq.footprint
            if not tenancy.running:
                del self.holders[tenancy]
                tenancy.num_blocks = 0.0
        if state == "running":
            tenancy.running[seq] = self.holders[tenancy] = None
            tenancy.num_blocks += seq.footprint
            tenancy.is_new, tenancy.num_denials = False, 0
        seq.state = state

    def places_for(
        self, tenancy: Tenancy, num_choices: int, limit: int, num_free_slots: int = 0
    ) -> list["SeqGroup"] | None:
        """Say who must leave a queue of `limit` places for a new request. None refuses it.

        A request that has been admitted is never pushed out. If that leaves too few, a tenant
        below its share comes in all the same. Nobody loses a place to another tenant while the free
        slots have room for the excess, or the largest legal request could never be served.
        """
        lacking = self.num_queued + num_choices - limit
        if lacking <= 0 or not self.num_queued:
            return []
        others = [it for it in self._by_name.values() if it.num_queued and it is not tenancy]
        if others and (lacking := lacking - num_free_slots) <= 0:
            return []
        places = limit / (tenancy.weight + total_weight(others))  # For each weight
        if tenancy.num_queued and tenancy.num_queued + num_choices > places * tenancy.weight:
            return None
        over = {it: it.num_queued for it in others if it.num_queued > places * it.weight}
        if not over:
            return None
        leaving: list[SeqGroup] = []
        newest = {it: filter(_can_be_pushed_out, reversed(it.groups)) for it in over}
        while over and lacking > 0:
            most = max(over, key=lambda it: over[it] / it.weight)
            if group := next(newest[most], None):
                leaving.append(group)
                lacking -= len(group.seqs)
                over[most] -= len(group.seqs)
            if group is None or over[most] <= places * most.weight:
                del over[most]
        return leaving

    def _count_queued(self, tenancy: Tenancy, change: int) -> None:
        tenancy.num_queued += change
        self.num_queued += change


def _can_be_pushed_out(group: "SeqGroup") -> bool:
    return group.kind is None and not (group.request.displaced or group.paused)
