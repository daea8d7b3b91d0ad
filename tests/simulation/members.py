"""Real workers and routers as simulated processes, with taps for what the checks need to see."""

import asyncio
import time
from collections import Counter, deque
from functools import partial
from math import inf
from random import Random

from tests.simulation.clients import VOCAB_SIZE
from tests.simulation.disks import release_locks
from tests.simulation.loop import SimulatedProcess
from tests.simulation.parcels import WithParcels
from tests.worker.drafted import peek
from tests.worker.toy import ToyRunner, uncached_output
from warmfleet.cluster.link.connection import Credentials
from warmfleet.cluster.link.messages import Process
from warmfleet.cluster.router_side.fleet import Fleet
from warmfleet.cluster.worker_side.engine_thread import EngineThread
from warmfleet.cluster.worker_side.worker_server import WorkerServer
from warmfleet.worker.engine import Engine

CREDENTIALS = Credentials(b"secret", "toy")
DECODE_STEP_S = 0.06


class PacedRunner(WithParcels, ToyRunner):
    """The toy model on a device of a known speed, for which `collect` waits."""

    def __init__(self, worker, *arguments):
        super().__init__(*arguments, checks_drafts=worker.world.has_drafts)
        self.worker = worker
        self.has_timed_step = False  # One that is large enough to measure has landed.
        self._ends = deque()
        self._free_s = 0.0

    def launch(self, step):
        super().launch(step)
        lengths = [span.stop - span.start for span in step.spans if not span.draft]
        num_tokens = sum(length for length in lengths if length > 1)
        seconds = max(num_tokens / self.worker.tokens_per_s, DECODE_STEP_S)
        self._free_s = max(self._free_s, self.worker.thread.clock()) + seconds
        self._ends.append((self._free_s, num_tokens))

    def collect(self):
        end_s, num_tokens = self._ends.popleft()
        self.worker.thread.busy_until_s = max(self.worker.thread.busy_until_s, end_s)
        self.has_timed_step |= num_tokens >= 64
        return super().collect()


class SimulatedThread(EngineThread):
    """The engine's thread as a task. It runs ahead of the loop's clock, and then waits for it."""

    def __init__(self, worker, *arguments):
        super().__init__(*arguments)
        self.worker, worker.thread = worker, self
        self.busy_until_s = 0.0
        self._has_work = asyncio.Event()

    def clock(self):
        return max(self._loop.time(), self.busy_until_s)

    async def start(self, build):
        engine = self._time(build())
        self.worker.world.watch(self.worker.process.start(self._work(engine)))
        return engine

    def post(self, work):
        super().post(work)
        self._has_work.set()

    def reset(self, on_reset):
        super().reset(on_reset)
        self.post(lambda engine: self.worker.stored_since_reset.clear())

    async def _work(self, engine):
        while True:
            while not engine.busy and self._inbox.empty():
                self._has_work.clear()
                await self._has_work.wait()
            if not self._take_work(engine):
                return
            news = _, load, events, _ = self._step(engine)
            self.worker.stored_since_reset.update(events.stored)
            self.worker.check_prefill_rate(load.prefill_tokens_per_s)
            await asyncio.sleep(max(self.busy_until_s - self._loop.time(), 1e-4))
            self._deliver(self._report, *news)


class Member:
    def __init__(self, world, name):
        self.world, self.name = world, name
        self.process = SimulatedProcess(world.loop, name)
        self.is_leaving = self.was_frozen = False
        self.ended_s = inf


class Worker(Member):
    def __init__(self, world, name):
        super().__init__(world, name)
        random, settings = world.random, world.settings
        self.address = (name, 1)
        self.tokens_per_s = random.choice([500, 1000])
        self.stored_since_reset = set()
        sizes = (
            random.choice([40, 80, 160] if world.pulls == "rare" else [160]),
            random.choice([0, 0, 40]),
        )
        shape, overlaps = world.state_shape, random.random() < 0.5
        if any(shape):  # Room for the longest prompt beside its states
            sizes = sizes[0] + 30, sizes[1]
        self.runner = PacedRunner(self, settings.block_size, *sizes, overlaps, VOCAB_SIZE, shape)
        if world.pipelines and world.staging.random() < 0.8:  # The rest are as a user may write.
            self.runner.add_parcels(world.staging.choice([1, 3, 8]), world.staging.choice([2, 5]))
        self.runner.on_launch = self._check_turns
        layout = name if world.pulls == "are refused" else "toy"
        self.engine = Engine(settings.scheduler, self.runner, layout)
        if world.has_drafts:
            expected = partial(uncached_output, max_model_len=4096, vocab_size=VOCAB_SIZE)
            peek(self.engine.scheduler.drafts, expected, Random(name), lambda: VOCAB_SIZE - 1)
        self._started, self._running = set(), set()
        self.server = self.process.context.run(
            WorkerServer,
            *(Process(name, 0, name), "cpu", CREDENTIALS, world.redis.store()),
            partial(SimulatedThread, self),
        )
        self.process.on_death[partial(release_locks, self)] = None
        disk = world.disk and world.disk.config
        self.start = self.process.start(self.server.start(lambda: self.engine, name, None, disk))
        world.watch(self.start)

    @property
    def num_requests(self):
        return len(self.engine.groups)

    def check_health(self):
        self.server.check_health()

    def check_prefill_rate(self, measured):
        if self.runner.has_timed_step and not self.was_frozen:
            error = abs(measured / self.tokens_per_s - 1)
            assert error < 0.02, f"a prefill rate of {self.tokens_per_s} is measured as {measured}"

    def _check_turns(self, step):
        """No request starts here while its tenant has an answer from another worker waiting."""
        scheduler = self.engine.scheduler
        starting = {seq.group for seq in scheduler.running} - self._started
        self._started |= starting
        # One that this very step preempted may have been running still when the other started.
        ran, self._running = self._running, set(scheduler.running)
        for group in starting:
            line = scheduler.waiting.lines.get(group.tenancy)
            if line and not (group.request.displaced or _is_resumed(group)):
                passed = [seq for seq in line.ranked if _is_resumed(seq.group) and seq not in ran]
                assert not passed, "a newcomer passed a stream that had lost its worker"


def _is_resumed(group):
    return any(choice.resumed for choice in group.request.choices)


class Router(Member):
    def __init__(self, world, name):
        super().__init__(world, name)
        self.started_s = world.loop.time()
        self.clients = []
        self.shown = self.billed = Counter()  # The last totals and usage that it showed.
        self.skew_s = world.calendar.uniform(-1, 1)
        self.has_closed = False
        self.fleet = self.process.context.run(
            Fleet,
            *(Process(name, 0, name), world.settings, CREDENTIALS, world.redis.store()),
            *(4096, world.loop.time),
        )
        self.placer, self.dispatcher = self.fleet._placer, self.fleet._dispatcher
        self.dispatcher.ledger._wall_clock = self.wall_clock
        self._last_pulls, self._failed_pulls = {}, set()
        for method in ("place", "first_token"):
            tap = partial(getattr(self, f"_on_{method}"), getattr(self.placer, method))
            setattr(self.placer, method, tap)

    @property
    def num_requests(self):
        return sum(client.is_open for client in self.clients)

    def check_health(self):
        self.fleet.check_health()

    def wall_clock(self):
        return self.world.epoch_s + self.skew_s + self.world.loop.time()

    def today(self):
        return time.strftime("%Y-%m-%d", time.gmtime(self.wall_clock()))

    def _on_place(self, place, hashes, *arguments, **options):
        placement = place(hashes, *arguments, **options)
        if placement:
            self._check_turns(hashes, placement.worker)
        if placement and placement.pull_from:
            now_s, worker = self.world.loop.time(), placement.worker
            if worker in self._failed_pulls:
                assert now_s - self._last_pulls[worker] >= 30, "no back-off from pulls that fail"
            self._last_pulls[worker] = now_s
        return placement

    def _on_first_token(self, first_token, placement):
        """A prompt has been computed, so its worker has reported since the pull before it."""
        if self.world.pulls_fail and placement.pull_from and not placement.is_computed:
            flights = [client.flight for client in self.clients if client.flight]
            if any(f.placement is placement and not f.sources.cached for f in flights):
                self._failed_pulls.add(placement.worker)
        first_token(placement)

    def _check_turns(self, hashes, worker):
        """No newcomer is sent to a worker while a stream that could go there has none."""
        flights = [client.flight for client in self.clients if client.is_open]
        if any(flight.hashes is hashes and flight.is_admitted for flight in flights):
            return
        for flight in flights:
            waits = flight.is_admitted and flight in self.dispatcher._parked
            if waits and flight.lost_workers < 2 and worker.id not in flight.refused_by:
                raise AssertionError("a newcomer passed a stream that had lost its worker")
