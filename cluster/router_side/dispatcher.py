"""Puts flights on workers, hands them their news, and moves them when a worker is lost."""

import time
from collections.abc import Awaitable, Callable, Sequence
from itertools import count

from warmfleet.cluster.link.packing import pack_request
from warmfleet.cluster.router_side.flight import Flight, Leg
from warmfleet.cluster.router_side.worker_client import WorkerClient
from warmfleet.router.backend import Refusal
from warmfleet.router.counting.ledger import Ledger
from warmfleet.router.routing.placement import Placer
from warmfleet.worker.protocol import Failure, Progress

# A request that has lost two workers with no token in between may be what kills them. Suspects
# go one at a time, so that the next death blames the right one, and that death fails it.
_SUSPECT_AFTER_LOSSES = 2
_MAX_WAIT_FOR_WORKER_S = 600.0


def _overloaded(message: str) -> Refusal:
    return Refusal(429, message, code="overloaded", retry_after_s=1)


class Dispatcher:
    """Owns the question of where each open flight is: on one worker, or parked until one is free.

    Every placement that it books is finished exactly once, in `ground`.
    """

    def __init__(
        self,
        placer: Placer,
        ledger: Ledger,
        max_waiting: int,
        settle: Callable[[Flight], Awaitable[None]],
    ) -> None:
        self.ledger = ledger
        self.workers: dict[str, WorkerClient] = {}
        self._placer = placer
        self._max_waiting = max_waiting
        self._settle = settle
        self._legs: dict[int, Leg] = {}
        self._leg_ids = count()
        self._parked: dict[Flight, float] = {}  # Those with no worker to go to, and since when.
        self._suspect: Flight | None = None

    def add_worker(self, worker: WorkerClient) -> None:
        self.workers[worker.id] = worker
        self._placer.add_worker(worker.id, worker.capacity)

    def lose_worker(self, worker: WorkerClient) -> None:
        del self.workers[worker.id]
        flights = [leg.flight for leg in self._legs.values() if leg.worker is worker]
        for flight in flights:
            self.ground(flight)
        self._placer.remove_worker(worker.id)
        for flight in flights:
            flight.lost_workers += 1
            if flight.lost_workers <= _SUSPECT_AFTER_LOSSES:
                self.send(flight)
            else:  # Not a status that clients retry.
                message = f"{flight.lost_workers} workers in a row were lost on this request."
                flight.fail(Refusal(422, message, code="request_kills_workers"))

    def retry_parked(self, trouble: str = "") -> None:
        """With `trouble`, the reason why no worker is coming, only begun answers keep waiting."""
        now_s = time.monotonic()
        for flight, since_s in list(self._parked.items()):
            flight.refused_by.clear()
            if now_s - since_s > _MAX_WAIT_FOR_WORKER_S or (trouble and not flight.is_admitted):
                message = f"No worker is up. {trouble}".strip()
                flight.fail(Refusal(503, message, code="no_worker", retry_after_s=10))
            else:
                self.send(flight)

    def send(self, flight: Flight) -> None:
        """Send a flight to a worker. With none to be had, it waits here or is refused."""
        is_suspect = flight.lost_workers >= _SUSPECT_AFTER_LOSSES
        if is_suspect and self._suspect and self._suspect.lost_workers:
            self._park(flight)
            return
        job = flight.job
        leaving = {worker.id for worker in self.workers.values() if worker.status.draining}
        full = flight.refused_by | {w.id for w in self.workers.values() if self._is_full(w)}
        placement = self._placer.place(
            flight.hashes,
            len(job.tokens),
            time.monotonic(),
            cache_prompt=job.cache_prompt,
            exclude=leaving | full,
        )
        if placement:
            self._parked.pop(flight, None)
            self._suspect = flight if is_suspect else self._suspect
            worker = self.workers[placement.worker_id]
            flight.leg = leg = Leg(next(self._leg_ids), flight, worker, placement)
            self._legs[leg.id] = leg
            holder = self.workers[placement.pull_from].address if placement.pull_from else None
            request = pack_request(flight.request(leg.id))
            worker.link.send("submit", request, holder, placement.pull_blocks)
        elif len(leaving) == len(self.workers) or flight.is_admitted or flight in self._parked:
            self._park(flight)
        else:
            limit = f"max_waiting is {self._max_waiting}"
            flight.fail(_overloaded(f"Every worker's queue is full ({limit}). Try again shortly."))

    def ground(self, flight: Flight) -> None:
        """Take a flight off its worker, or out of the parked ones."""
        self._parked.pop(flight, None)
        if flight is self._suspect:
            self._suspect = None
        if leg := flight.leg:
            flight.leg = None
            del self._legs[leg.id]
            self._placer.finish(leg.placement)
            if flight.is_unfinished:
                leg.worker.link.send("abort", leg.id, None)

    async def settle(self, flight: Flight) -> None:
        await self._settle(flight)

    def deliver(self, received: Sequence[int], progress: Progress) -> None:
        """Hand out one step's news. What concerns a flight that has left is dropped."""
        legs, placer, now_s = self._legs, self._placer, time.monotonic()
        for leg_id in received:
            if leg := legs.get(leg_id):
                placer.received(leg.placement)
        for admitted in progress.admitted:
            if leg := legs.get(admitted.request_id):
                leg.flight.admit(leg, placer.admit(leg.placement, admitted))
        for leg_id, num_tokens, num_preemptions in progress.recomputed:
            if leg := legs.get(leg_id):
                self.ledger.count(leg.flight.job.tenant, "preemptions", num_preemptions)
                self.ledger.count(leg.flight.job.tenant, "recomputed_tokens", num_tokens)
        for scores in progress.prompt_scores:
            if leg := legs.get(scores.request_id):
                leg.flight.take_scores(scores)
        for output in progress.outputs:
            if leg := legs.get(output.request_id):
                placer.first_token(leg.placement)
                leg.flight.take_output(output, now_s)
        for failure in progress.failures:
            if leg := legs.get(failure.request_id):
                self._take_failure(leg, failure)

    def _take_failure(self, leg: Leg, failure: Failure) -> None:
        if failure.kind == "invalid":
            leg.flight.fail(Refusal(400, failure.message))
            return
        if failure.kind == "draining":
            leg.worker.status = leg.worker.status._replace(draining=True)
        leg.flight.refused_by.add(leg.worker.id)
        self.ground(leg.flight)
        self.send(leg.flight)

    def _is_full(self, worker: WorkerClient) -> bool:
        room = worker.capacity.max_running + self._max_waiting
        return (
            worker.load.num_waiting >= self._max_waiting
            or self._placer.num_booked(worker.id) >= room
        )

    def _park(self, flight: Flight) -> None:
        if flight in self._parked or flight.is_admitted or len(self._parked) < self._max_waiting:
            self._parked.setdefault(flight, time.monotonic())
        else:
            flight.fail(_overloaded(f"{len(self._parked)} requests already wait for a worker."))
