"""Puts flights on workers, hands them their news, and moves them when a worker is lost.

It has no socket and no timer. Its owner passes on what workers say, and calls `beat` at each
heartbeat.
"""

from collections.abc import Callable, Iterable
from itertools import count

from warmfleet.cluster.link.messages import Abort, Beat, Peers, Process, Status, StepNews, Submit
from warmfleet.cluster.router_side.backlog import Backlog
from warmfleet.cluster.router_side.flight import Flight, Leg
from warmfleet.cluster.router_side.worker_client import WorkerClient
from warmfleet.router.backend import Refusal
from warmfleet.router.counting.ledger import Ledger
from warmfleet.router.routing.announcements import IndexFollower
from warmfleet.router.routing.placement import Placer
from warmfleet.worker.protocol import NOT_FINITE, Failure

# Silence is counted in beats, so that this router's own stalls blame nobody.
_LOST_AFTER_BEATS = 12
# A flight that has lost a worker avoids those that are this quiet. Otherwise a router that is cut
# off would try one dead link after another, and blame the flight for each.
QUIET_AFTER_BEATS = 4
# A request that has lost two workers with no token in between may be what kills them. Suspects
# go one at a time, so that the next death blames the right one, and that death fails it.
_SUSPECT_AFTER_LOSSES = 2
_MAX_WAIT_FOR_WORKER_S = 600.0


def _overloaded(message: str) -> Refusal:
    return Refusal(429, message, code="overloaded", retry_after_s=1)


def _in_turn(flights: Iterable[Flight]) -> list[Flight]:
    """Begun answers first, and otherwise as they came."""
    return sorted(flights, key=lambda flight: not flight.is_admitted)


class Dispatcher:
    """Owns the question of where each open flight is: on one worker, or parked until one is free.

    Every placement that it books is finished exactly once, in `ground`. An answer that has begun is
    never refused for want of room, and no new arrival passes a flight that is parked for room.
    With `fairness`, full queues are full only to the tenants that hold their share of them.
    """

    def __init__(
        self,
        placer: Placer,
        ledger: Ledger,
        max_waiting: int,
        clock: Callable[[], float],
        fairness: bool = True,
    ) -> None:
        self.ledger = ledger
        self.clock = clock
        self.follower = IndexFollower(placer.index)
        self.workers: dict[str, WorkerClient] = {}
        self.fleet_was_whole = False
        self._placer = placer
        self._max_waiting = max_waiting
        self._legs: dict[int, Leg] = {}
        self._leg_ids = count()
        self._parked: dict[Flight, float] = {}  # Those with no worker to go to, and since when.
        self._suspect: Flight | None = None
        self._fairness = fairness
        # The flights that no worker has admitted yet: those on a worker, and the parked ones.
        self._queued, self._unplaced = Backlog(), Backlog()

    @property
    def routers(self) -> set[Process]:
        """Every router that some worker is linked to."""
        return {router for worker in self.workers.values() for router in worker.status.routers}

    def submit(self, flight: Flight) -> None:
        """Send a flight to a worker, in its turn. With none to be had, it waits or is refused."""
        is_next = flight.is_admitted or self._send_parked()
        if self._is_held_back(flight):
            self._park(flight)
        elif not (is_next and self._send(flight)) and not self._claim_share(flight):
            self._park_or_refuse(flight)

    def ground(self, flight: Flight) -> None:
        """Take a flight off its worker, or out of the parked ones."""
        self._unpark(flight)
        self._queued.discard(flight)
        if flight is self._suspect:
            self._suspect = None
        if leg := flight.leg:
            flight.leg = None
            del self._legs[leg.id]
            self._placer.finish(leg.placement)
            if flight.is_unfinished:
                leg.worker.link.send(Abort(leg.id))

    def add_worker(self, worker: WorkerClient) -> None:
        self.workers[worker.id] = worker
        self._placer.add_worker(worker.id, worker.capacity, worker.state_blocks, worker.estimate)

    def lose_worker(self, worker: WorkerClient) -> None:
        """Move a worker's flights to others, once its link has closed."""
        del self.workers[worker.id]
        flights = [leg.flight for leg in self._legs.values() if leg.worker is worker]
        for flight in flights:
            self.ground(flight)
        self._placer.remove_worker(worker.id)
        self.follower.forget_resets(worker.id)
        for flight in _in_turn(flights):
            flight.lost_workers += 1
            if flight.lost_workers <= _SUSPECT_AFTER_LOSSES:
                self.submit(flight)
            else:  # Not a status that clients retry.
                message = f"{flight.lost_workers} workers in a row were lost on this request."
                flight.fail(Refusal(422, message, code="request_kills_workers"))

    def hear(self, worker: WorkerClient, message: StepNews | Status) -> None:
        if worker.silent_beats <= _LOST_AFTER_BEATS:  # A closed link may still have news buffered.
            worker.silent_beats = 0
        if isinstance(message, Status):
            self._take_status(worker, message)
        else:
            worker.load = message.load
            self._placer.report(worker.id, message.load)
            self._deliver(message)

    def beat(self, trouble: str = "") -> None:
        """With `trouble`, the reason why no worker is coming, only begun answers keep waiting."""
        for worker in list(self.workers.values()):
            self._send_beat(worker)
            worker.silent_beats += 1
            if worker.silent_beats > _LOST_AFTER_BEATS:
                worker.link.close()
        self._placer.set_routers(self.ledger.router_id, [router.id for router in self.routers])
        now_s = self.clock()
        for flight, since_s in list(self._parked.items()):
            flight.refused_by.clear()
            if now_s - since_s > _MAX_WAIT_FOR_WORKER_S or (trouble and not flight.is_admitted):
                message = f"No worker is up. {trouble}".strip()
                flight.fail(Refusal(503, message, code="no_worker", retry_after_s=10))
        self._send_parked()

    # Sending.

    def _send(self, flight: Flight, even_if_full: bool = False) -> bool:
        """Send a flight to the best worker that may take it, if there is one."""
        job = flight.job
        unfit = {w.id for w in self.workers.values() if not self._fits(flight, w, even_if_full)}
        placement = self._placer.place(
            flight.hashes,
            len(job.tokens),
            self.clock(),
            cache_prompt=job.cache_prompt,
            exclude=unfit,
            marks=job.marks,
        )
        if placement is None:
            return False
        self._unpark(flight)
        if not flight.is_admitted:
            self._queued.add(flight)
        if flight.lost_workers >= _SUSPECT_AFTER_LOSSES:
            self._suspect = flight
        worker = self.workers[placement.worker_id]
        flight.leg = leg = Leg(next(self._leg_ids), flight, worker, placement)
        self._legs[leg.id] = leg
        holder = self.workers[placement.pull_from].address if placement.pull_from else None
        worker.link.send(Submit(flight.request(leg.id), holder, placement.pull_blocks))
        return True

    def _claim_share(self, flight: Flight) -> bool:
        """Try one full worker, which makes room if another tenant holds too much of its queue."""
        if not self._fairness or flight.refused_by or flight.job.tenant in self._unplaced:
            return False
        if any(parked.is_admitted for parked in self._parked):
            return False
        room = self._max_waiting * len(self.workers)
        return self._queued.is_within_share(flight, room) and self._send(flight, even_if_full=True)

    def _fits(self, flight: Flight, worker: WorkerClient, even_if_full: bool) -> bool:
        if worker.status.draining or worker.id in flight.refused_by:
            return False
        if flight.lost_workers and worker.silent_beats >= QUIET_AFTER_BEATS:
            return False
        return flight.is_admitted or even_if_full or not self._is_full(worker)

    def _is_full(self, worker: WorkerClient) -> bool:
        room = worker.capacity.max_running + self._max_waiting
        return (
            worker.load.num_waiting >= self._max_waiting
            or self._placer.num_booked(worker.id) >= room
        )

    def _is_held_back(self, flight: Flight) -> bool:
        """Whether this is a suspect, and another suspect has yet to prove itself harmless."""
        is_suspect = flight.lost_workers >= _SUSPECT_AFTER_LOSSES
        return is_suspect and self._suspect is not None and self._suspect.lost_workers > 0

    def _send_parked(self) -> bool:
        """Send parked flights in turn. False if one finds no worker."""
        return all(self._is_held_back(it) or self._send(it) for it in _in_turn(self._parked))

    def _park_or_refuse(self, flight: Flight) -> None:
        staying = [worker for worker in self.workers.values() if not worker.status.draining]
        are_full = all(w.id in flight.refused_by or self._is_full(w) for w in staying)
        if staying and are_full and not flight.is_admitted:
            limit = f"max_waiting is {self._max_waiting}"
            flight.fail(_overloaded(f"Every worker's queue is full ({limit}). Try again shortly."))
        else:
            self._park(flight)

    def _park(self, flight: Flight) -> None:
        if not flight.is_admitted:
            unplaced, room = self._unplaced, self._max_waiting
            is_owed = self._fairness and unplaced.is_within_share(flight, room)
            while unplaced.size and unplaced.size + flight.job.n > room:
                refused = unplaced.newest_of_greediest() if is_owed else flight
                refused.fail(_overloaded(f"{unplaced.size} requests already wait for a worker."))
                if refused is flight:
                    return
            unplaced.add(flight)
        self._parked[flight] = self.clock()

    def _unpark(self, flight: Flight) -> None:
        self._parked.pop(flight, None)
        self._unplaced.discard(flight)

    def _send_beat(self, worker: WorkerClient) -> None:
        worker.link.send(Beat(self.fleet_was_whole, worker.status.last_reset))

    # Hearing.

    def _take_status(self, worker: WorkerClient, status: Status) -> None:
        earlier, worker.status = worker.status, status
        worker.load = status.load or worker.load
        self._placer.report_disk(worker.id, status.disk)
        if status.last_reset != earlier.last_reset:
            self._placer.forget(worker.id)
            self.follower.take_reset(worker.id, status.last_reset)
            self._send_beat(worker)  # The worker confirms a reset once every router knows of it.
        if status.draining:
            staying = [w.address for w in self.workers.values() if not w.status.draining]
            worker.link.send(Peers(staying))

    def _deliver(self, news: StepNews) -> None:
        """Hand out one step's news. What concerns a flight that has left is dropped."""
        legs, placer, now_s = self._legs, self._placer, self.clock()
        progress = news.progress
        for leg_id in news.received:
            if leg := legs.get(leg_id):
                placer.received(leg.placement)
        for admitted in progress.admitted:
            if leg := legs.get(admitted.request_id):
                self._queued.discard(leg.flight)
                details = news.stateless.get(leg.id, 0), news.disk.get(leg.id, 0)
                sources = placer.admit(leg.placement, admitted, *details)
                leg.flight.admit(leg, sources, news.retained.get(leg.id, 0))
        for leg_id, num_tokens, num_preemptions in progress.recomputed:
            if leg := legs.get(leg_id):
                self.ledger.count(leg.flight.job.tenant, "preemptions", num_preemptions)
                self.ledger.count(leg.flight.job.tenant, "recomputed_tokens", num_tokens)
        for leg_id, num_tokens, num_accepted in news.drafts:
            if leg := legs.get(leg_id):
                self.ledger.book_draft(leg.flight.job.tenant, num_tokens, num_accepted)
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
            leg.flight.fail(Refusal(500 if failure.message == NOT_FINITE else 400, failure.message))
            return
        leg.flight.refused_by.add(leg.worker.id)
        self.ground(leg.flight)
        self.submit(leg.flight)
