"""Flights that wait, counted in choices for each tenant, to share a full queue by weight."""

from collections import Counter

from warmfleet.cluster.router_side.flight import Flight


class Backlog:
    def __init__(self) -> None:
        self.size = 0
        self._flights: dict[str, dict[Flight, None]] = {}  # By tenant, in order of arrival.
        self._sizes: Counter[str] = Counter()
        self._weights: dict[str, float] = {}

    def __contains__(self, tenant: str) -> bool:
        return tenant in self._flights

    def add(self, flight: Flight) -> None:
        job = flight.job
        self.discard(flight)
        self._flights.setdefault(job.tenant, {})[flight] = None
        self._weights[job.tenant] = job.weight
        self._sizes[job.tenant] += job.n
        self.size += job.n

    def discard(self, flight: Flight) -> None:
        job = flight.job
        if flight in (flights := self._flights.get(job.tenant, {})):
            del flights[flight]
            self._sizes[job.tenant] -= job.n
            self.size -= job.n
            if not flights:
                del self._flights[job.tenant], self._sizes[job.tenant], self._weights[job.tenant]

    def is_within_share(self, flight: Flight, room: int) -> bool:
        """Whether its tenant, with this flight too, would hold no more than its share of `room`."""
        job = flight.job
        all_weights = sum(self._weights.values()) - self._weights.get(job.tenant, 0) + job.weight
        return (self._sizes[job.tenant] + job.n) * all_weights <= room * job.weight

    def newest_of_greediest(self) -> Flight:
        tenant = max(self._sizes, key=lambda name: self._sizes[name] / self._weights[name])
        return next(reversed(self._flights[tenant]))
