"""One worker's engine: requests go in, the scheduler plans, a runner computes, progress comes out.

A step is *launched* when the runner gets it, and *lands* when its results have been read. With a
runner that overlaps, each step is planned and launched while the one before is in flight. A
sequence may then turn out to have ended with a span still in flight; it keeps its blocks until that
step has landed. A step with drafts lands before the next is planned, since only its results say
where each sequence goes on. The engine has no clock and no tensors, and is used from one thread.
"""

import weakref
from collections import deque
from collections.abc import Callable, Sequence
from itertools import count
from math import inf
from typing import TYPE_CHECKING

from warmfleet.worker import pulls
from warmfleet.worker.cache.attachments import STATE
from warmfleet.worker.cache.codec import Codec
from warmfleet.worker.cache.conversations import ConversationPolicy
from warmfleet.worker.cache.exchange import ArrivingState, Exchange
from warmfleet.worker.cache.hottest import hottest_prefixes
from warmfleet.worker.cache.order import Policy
from warmfleet.worker.cache.pool import BlockPool
from warmfleet.worker.cache.prefix import PrefixCache
from warmfleet.worker.cache.states import StateCache
from warmfleet.worker.config import SchedulerConfig
from warmfleet.worker.landing import Lander
from warmfleet.worker.protocol import (
    CacheEvents,
    Capacity,
    Failure,
    Load,
    Progress,
    Request,
)
from warmfleet.worker.scheduling.disk_planner import DiskLimits, DiskPlanner
from warmfleet.worker.scheduling.scheduler import Schedule, Scheduler
from warmfleet.worker.scheduling.sequence import Seq, SeqGroup, count_common
from warmfleet.worker.step import STATELESS, Parcel, Place, Runner, Step

if TYPE_CHECKING:
    from warmfleet.worker.ranks.leader import Followers


class Engine:
    """Owns a worker's open requests, its cache and scheduler, and the steps in flight.

    Every request ends in one way: each choice gets an output with a finish reason, or the request
    gets a failure, or it is aborted. Its cache hit is reported once, before its first output.
    """

    def __init__(
        self,
        config: SchedulerConfig,
        runner: Runner,
        layout: str = "",
        codec: Codec | None = None,
        followers: "Followers | None" = None,  # The other ranks of a split model, which it owns
    ) -> None:
        num_blocks, num_host_blocks = runner.num_blocks, runner.num_host_blocks
        policy = Policy()
        if config.eviction == "conversation":
            policy = ConversationPolicy(config.block_size, num_blocks + num_host_blocks)
        max_retained = int(config.retained_share * num_blocks)
        shape = getattr(runner, "state_shape", STATELESS)
        self.pool = BlockPool(num_blocks, num_host_blocks, policy, max_retained, shape != STATELESS)
        self.cache = PrefixCache(self.pool, config.block_size, codec or Codec())
        states = StateCache(self.cache, shape) if self.pool.has_states else None
        self.scheduler = Scheduler(config, self.cache, policy, runner, states)
        self.runner = runner
        self.parcels: Sequence[Parcel] = getattr(runner, "parcels", ())
        self.layout = layout
        num_tokens = num_blocks * config.block_size
        max_model_len = min(config.max_model_len or num_tokens, num_tokens)
        if self.scheduler.states:
            max_model_len = self.scheduler.states.longest_sequence(max_model_len)
        self.capacity = Capacity(
            config.block_size,
            num_blocks,
            num_host_blocks,
            max_model_len,
            self.scheduler.max_running,
        )
        self.state_blocks = states.most_blocks(max_model_len) if states else 0  # The largest state
        self._exchange = Exchange(self.cache, states)
        self.groups: dict[int, SeqGroup] = {}
        self._config = config
        self._sequence_ids = count()
        self._displaced_ids = count(-(1 << 62))  # A lower id is an earlier arrival.
        self._in_flight: deque[Schedule] = deque()
        self._lander = Lander(self.scheduler, runner, self.groups)
        # The step that the last call landed, if it can be timed, and when that call began
        self._timed: tuple[Schedule, float] | None = None
        self._followers = followers
        if followers:
            weakref.finalize(self, followers.close)

    def on_failure(self, callback: Callable[[Exception], object]) -> None:
        """Have another thread report a lost rank at once. This one may be idle, or stuck."""
        if self._followers:
            self._followers.on_failure(callback)

    def close(self) -> None:
        """End the other ranks' processes. Dropping the engine does so too, but not as promptly."""
        if self._followers:
            self._followers.close()

    @property
    def block_bytes(self) -> int:
        """The size of an exported block. Without parcels, the engine must be idle."""
        if self.parcels:
            return self.parcels[0].block_bytes
        return len(self.runner.read_blocks([Place("device", 0)]))

    def add_disk(self, limits: DiskLimits) -> DiskPlanner:
        """Start a disk tier. The caller must do the jobs that the planner lists."""
        self.scheduler.disk = DiskPlanner(self.scheduler, limits)
        return self.scheduler.disk

    @property
    def busy(self) -> bool:
        """Whether a step has something to do or to report. Paused requests do not count."""
        scheduler = self.scheduler
        # The end of a read comes as a call, so those who wait for one need no step.
        waits = (
            scheduler.can_admit if scheduler.disk and scheduler.disk.readers else scheduler.waiting
        )
        return any((scheduler.running, waits, self._in_flight, *self._lander.progress))

    @property
    def has_step_in_flight(self) -> bool:
        return bool(self._in_flight)

    def load(self) -> Load:
        scheduler, pool = self.scheduler, self.pool
        prefilling = sum(seq.prefill_stop - seq.num_computed for seq in scheduler.prefilling)
        waiting = scheduler.waiting.num_tokens - scheduler.waiting.repeats.num_tokens
        host_blocks = pool.num_host_blocks - len(pool.free_host)
        return Load(
            num_running=len(scheduler.running),
            num_waiting=scheduler.tenancies.num_queued,
            queued_tokens=waiting + prefilling,
            context_tokens=sum([seq.num_computed for seq in scheduler.running]) + prefilling,
            held_blocks=pool.num_blocks - pool.num_available,
            cached_blocks=pool.num_cached,
            host_blocks=host_blocks,
            total_preemptions=scheduler.num_preemptions,
        )

    def submit(self, request: Request) -> None:
        """Queue a request. A refusal comes back as a failure in the next step's progress."""
        assert request.id not in self.groups, "request ids are unique"
        if failure := self._refusal(request) or self._make_queue_room(request):
            self._lander.progress.failures.append(failure)
            return
        tenancies = self.scheduler.tenancies
        group = self.groups[request.id] = SeqGroup(request, tenancies.of(request))
        for choice in sorted(request.choices, key=lambda choice: len(choice.resumed)):
            sequence_id = next(self._displaced_ids if request.displaced else self._sequence_ids)
            group.seqs[choice.number] = Seq(sequence_id, group, choice, self.capacity.max_model_len)
        tenancies.join(group)
        if request.sampling.needs_history and (expect := getattr(self.runner, "expect", None)):
            expect(request, {seq.id: seq.tokens for seq in group.seqs.values()})
        first, *first.attached = group.seqs.values()
        self.scheduler.enqueue(first)

    def abort(self, request_id: int, choice: int | None = None) -> None:
        """End a request or one of its choices. What has ended already is left alone."""
        self._lander.abort(request_id, choice)

    def pause(self, request_id: int, paused: bool) -> None:
        """Hold a request back for a slow reader. Its blocks stay cached while there is room."""
        group = self.groups.get(request_id)
        if group is None or group.paused == paused:
            return
        if paused:
            self._land_all()
        group.paused = paused
        for seq in group.seqs.values():
            if seq.state in ("running", "waiting", "paused"):
                self.scheduler.requeue(seq)

    def step(self, now_s: float) -> Progress:
        """Run one step, and return all that has happened since the last call.

        The time from one call to the next tells the engine what drafts cost.
        """
        self.pool.tick(now_s)
        if self._timed and self.scheduler.drafts:
            self.scheduler.drafts.note_time(self._timed[0], now_s - self._timed[1])
        landed = []
        if self._in_flight and (
            self._in_flight[-1].num_drafted or not self.scheduler.can_plan_ahead
        ):
            landed += self._land_all()
        launched = self._launch(self.scheduler.schedule())
        landed += self._land_all(keep_in_flight=1 if launched and self.runner.overlaps else 0)
        # With nothing left to run, the next call may be long in coming.
        self._timed = (landed[0], now_s) if len(landed) == 1 and self.scheduler.running else None
        return self._lander.take_progress()

    def settle(self, with_copies: bool = False) -> None:
        """Land the steps in flight, and perhaps one more that makes the listed copies."""
        self._land_all()
        if with_copies and self._launch(Schedule(0, 0)):
            self._land_all()

    def take_events(self) -> CacheEvents:
        events = self.pool.journal.take()
        if disk := self.scheduler.disk:
            for hashes, more in zip(events, disk.catalog.journal.take(), strict=True):
                hashes += more
        return events

    def reset_cache(self) -> None:
        """Empty every tier. Running requests carry on, and leave nothing behind."""
        self.scheduler.reset_cache()

    def cached_blocks(self, root: bytes, tokens: Sequence[int], hashes: Sequence[int]) -> int:
        """Count the leading whole blocks that any tier has. Changes nothing."""
        return len(self._exchange.path(root, tokens, len(hashes)))

    def export_blocks(
        self,
        root: bytes,
        tokens: Sequence[int],
        hashes: Sequence[int],
        first_block: int,
        max_blocks: int,
        into: Parcel | None = None,
    ) -> tuple[int, bytes]:
        """Return how many of these blocks are here, and their KV unless it goes into a parcel."""
        pulls.make_copies(self)
        wanted = range(first_block, min(first_block + max_blocks, len(hashes)))
        return pulls.read(self, self._exchange.places(root, tokens, wanted), into)

    def import_blocks(
        self,
        root: bytes,
        tokens: Sequence[int],
        hashes: Sequence[int],
        first_block: int,
        num_blocks: int,
        data: bytes | Parcel,
        request_id: int | None,
    ) -> int:
        """Cache those of a peer's blocks that are missing and fit, and return their number."""
        offered = range(first_block, first_block + num_blocks)
        fill = pulls.writer(self, data, offered)
        return self._exchange.take_blocks(root, tokens, hashes, offered, fill, request_id)

    def resumable_tokens(self, root: bytes, tokens: Sequence[int]) -> int:
        """The position of the deepest state within these tokens, or 0. Changes nothing."""
        return self.cache.match(root, tokens, len(tokens), STATE).num_tokens

    def export_state(
        self,
        root: bytes,
        tokens: Sequence[int],
        first_block: int,
        max_blocks: int,
        into: Parcel | None = None,
    ) -> tuple[int, bytes]:
        """Return some blocks of the state that follows exactly these tokens, if it is here."""
        pulls.make_copies(self)
        places = self._exchange.state_places(root, tokens)
        return pulls.read(self, places[first_block : first_block + max_blocks], into)

    def import_state_part(self, state: ArrivingState, part: range, data: bytes | Parcel) -> bool:
        """Keep the next blocks of a peer's state. Say whether all so far are here."""
        return self._exchange.take_state_part(state, part, pulls.writer(self, data, part))

    def import_state(
        self,
        root: bytes,
        tokens: Sequence[int],
        hashes: Sequence[int],
        data: bytes | ArrivingState,
        request_id: int | None,
    ) -> bool:
        """Cache a peer's whole state, if its KV is here and it fits. Say whether it is here now."""
        source = data if isinstance(data, ArrivingState) else pulls.writer(self, data)
        return self._exchange.take_state(root, tokens, hashes, source, request_id)

    def drop_stateless(self, root: bytes, tokens: Sequence[int], first_block: int) -> None:
        """Undo a pull whose state did not come: forget its KV, unless something else needs it."""
        self._exchange.drop_stateless(root, tokens, first_block)

    def give_up(
        self, root: bytes, tokens: Sequence[int], hashes: Sequence[int], first: int
    ) -> None:
        """A peer has pulled these blocks from `first` on. Let them go first, if none here waits."""
        for seq in self.scheduler.waiting:
            first = max(first, count_common(seq.group.request.hashes, hashes))
        self._exchange.give_up(root, tokens, range(first, len(hashes)))

    def hottest_prefixes(self, max_blocks: int) -> list[tuple[bytes, Sequence[int]]]:
        return hottest_prefixes(self.cache, max_blocks)

    def _refusal(self, request: Request) -> Failure | None:
        limit, num_tokens = self.capacity.max_model_len, len(request.tokens)
        numbers = {choice.number for choice in request.choices}
        if not num_tokens:
            return Failure(request.id, "invalid", "The prompt is empty.")
        if not numbers or len(numbers) != len(request.choices):
            return Failure(request.id, "invalid", "A request needs choices with distinct numbers.")
        if not 0 < request.weight < inf:
            return Failure(request.id, "invalid", "A tenant's weight must be a positive number.")
        resumed = max(len(choice.resumed) for choice in request.choices)
        if (needed := num_tokens + max(resumed, min(request.sampling.max_tokens, 1))) > limit:
            message = (
                f"This model's maximum context length is {limit} tokens, "
                f"but a prompt of {num_tokens} tokens and its answer need at least {needed}."
            )
            return Failure(request.id, "invalid", message)
        return None

    def _make_queue_room(self, request: Request) -> Failure | None:
        """If the queue is full, push out another tenant's newest requests, or refuse this one."""
        if request.displaced:
            return None
        tenancies, limit = self.scheduler.tenancies, self._config.max_waiting
        num_free = self.scheduler.max_running - len(self.scheduler.running)
        leaving = tenancies.places_for(tenancies.of(request), len(request.choices), limit, num_free)
        full = (
            f"The worker's queue is full: it holds {limit} requests, each choice counting as one."
        )
        if leaving is None:
            return Failure(request.id, "overloaded", full)
        for group in leaving:
            message = f"{full} This request's place went to a tenant that had fewer."
            self._lander.progress.failures.append(Failure(group.id, "overloaded", message))
            self.abort(group.id)
        return None

    def _launch(self, schedule: Schedule) -> bool:
        self._lander.progress.admitted.extend(schedule.admitted)
        self._lander.progress.recomputed.extend(schedule.recomputed)
        step = Step(
            self.pool.take_copies(), schedule.spans, [scoring for _, scoring in schedule.scorings]
        )
        if not any(step):
            return False
        self.runner.launch(step)
        self._in_flight.append(schedule)
        return True

    def _land_all(self, keep_in_flight: int = 0) -> list[Schedule]:
        landed = []
        while len(self._in_flight) > keep_in_flight:
            landed.append(self._in_flight.popleft())
            self._lander.land(landed[-1], self.runner.collect())
        return landed
