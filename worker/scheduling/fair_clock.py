"""Whose turn it is, among tenants that want the same thing: start-time fair queueing.

A tenant's *tag* is the work that it has had, over its weight, and the lowest tag goes next. `now`
is where every tag would be if work could be split exactly. A tenant that did not contend starts
from there, so it has banked nothing.
"""

from collections.abc import Collection
from itertools import filterfalse

from warmfleet.worker.scheduling.tenancy import Tenancy, total_weight

ROUNDING = 1 + 1e-9


class FairClock:
    def __init__(self) -> None:
        self.now = 0.0
        self.tags: dict[Tenancy, float] = {}
        self._weight = 0.0  # Of all who contend

    def meet(self, contenders: Collection[Tenancy]) -> list[Tenancy]:
        """Begin a step, and return those who are new to the contest."""
        tags = self.tags
        if not (tags or contenders):
            self.now = 0.0  # So that it never outgrows a float's precision.
            return []
        absent = {it: tags.pop(it) for it in list(filterfalse(contenders.__contains__, tags))}
        now = self.now = max(self.now, min(tags.values(), default=self.now))
        newcomers = list(filterfalse(tags.__contains__, contenders))
        tags.update(dict.fromkeys(newcomers, now))
        # A tenant that is ahead stays so while it has requests.
        tags.update({it: tag for it, tag in absent.items() if tag > now and it.groups})
        self._weight = total_weight(contenders)
        return newcomers

    def is_ahead(self, tenancy: Tenancy) -> bool:
        return self.tags.get(tenancy, 0) > self.now * ROUNDING

    def lead(self, tenancy: Tenancy) -> float:
        """How much more work a contender has had than its share."""
        return (self.tags[tenancy] - self.now) * tenancy.weight

    def charge(self, tenancy: Tenancy, work: float) -> None:
        self.tags[tenancy] += work / tenancy.weight
        self.now += work / self._weight

    def excuse(self, tenancy: Tenancy) -> None:
        """A tenant had no use for its turn, and cannot keep it for later."""
        if self.tags[tenancy] <= self.now:
            del self.tags[tenancy]
