"""Whose turn it is, among tenants that want the same thing: start-time fair queueing.

A tenant's *tag* is the work that it has had, over its weight, and the lowest tag goes next. `now`
is where every tag would be if work could be split exactly. A tenant that did not contend starts
from there, so it has banked nothing.
"""

from collections.abc import Collection

from warmfleet.worker.scheduling.tenancy import Tenancy


class FairClock:
    def __init__(self) -> None:
        self.now = 0.0
        self.tags: dict[Tenancy, float] = {}
        self._weight = 0.0  # Of all who contend

    def meet(self, contenders: Collection[Tenancy]) -> list[Tenancy]:
        """Begin a step, and return those who are new to the contest."""
        tags = {it: tag for it, tag in self.tags.items() if it in contenders}
        now = self.now = max(self.now, min(tags.values(), default=self.now))
        if len(tags) < len(self.tags):  # A tenant that is ahead stays so while it has requests.
            tags |= {it: tag for it, tag in self.tags.items() if tag > now and it.groups}
        newcomers = [it for it in contenders if it not in tags]
        self.tags = tags | dict.fromkeys(newcomers, now)
        self._weight = sum([it.weight for it in contenders])
        if not self.tags:
            self.now = 0.0
        return newcomers

    def charge(self, tenancy: Tenancy, work: float) -> None:
        self.tags[tenancy] += work / tenancy.weight
        self.now += work / self._weight

    def excuse(self, tenancy: Tenancy) -> None:
        """A tenant had no use for its turn, and cannot keep it for later."""
        if self.tags[tenancy] <= self.now:
            del self.tags[tenancy]
