"""One seed: a cluster, its traffic and its faults, and then a calm in which all must come right.

Routers and workers are the real `Fleet` and `WorkerServer`, with real links and engines. The model
is the toy. The clock, the network, Redis and what Ray Serve does are modelled.
"""

import asyncio
import logging
from collections import Counter
from contextlib import contextmanager, nullcontext
from itertools import count
from random import Random
from unittest.mock import patch

from tests.simulation.checks import Checks
from tests.simulation.clients import Client, Traffic
from tests.simulation.disks import Disk
from tests.simulation.faults import Faults
from tests.simulation.loop import OWNER, SimulatedProcess, VirtualLoop
from tests.simulation.members import Router, Worker
from tests.simulation.network import Network
from tests.simulation.redis_model import RedisHost
from warmfleet.cluster.router_side import books, flight
from warmfleet.cluster.router_side.books import Books
from warmfleet.cluster.settings import parse_settings
from warmfleet.cluster.worker_side import chunks
from warmfleet.router.counting import ledger, records
from warmfleet.router.counting.ledger import add_up
from warmfleet.router.routing import announcements
from warmfleet.worker.step import StateShape

FINISH_WITHIN_S = 120
SETTLE_WITHIN_S = 40  # A worker waits 30 s for a router whose host was lost.
STATE_SHAPES = {
    "attention": StateShape(),
    "recurrent": StateShape(recurrent_blocks=9),  # More than a pull's first chunk
    "windowed": StateShape(window=40, row_blocks=1),
}
# A seed keeps to some kinds of fault, since a run with all of them promises the least.
THEMES = (
    Faults.ALL,
    Faults.ALL,
    Faults.WORKERS,
    (*Faults.WORKERS, *Faults.NETWORK),
    (*Faults.REDIS, *Faults.ROUTERS, "reset_cache"),
    (*Faults.REDIS, "kill_router", "reset_cache", "add_worker"),
)


class World:
    def __init__(self, seed, mode="attention"):
        self.random = random = Random(seed)
        self.state_shape = STATE_SHAPES[mode]
        self.loop = VirtualLoop()
        self.network = self.loop.network = Network(self.loop, Random(seed))
        # In most seeds a pull has many chunks, which go through parcels on threads of their own.
        self.staging = Random(f"staging {seed}")
        self.has_drafts = seed % 7 in (3, 4)
        self.pipelines = seed % 4 != 1
        self.loop.thread_delay_s = lambda: self.staging.choice([1e-4] * 9 + [0.01])
        # Midnight comes within the first seconds. Routers sum and fold far sooner than they would.
        self.calendar = Random(f"calendar {seed}")
        self.epoch_s = 20_000 * 86400 - self.calendar.uniform(0, 10)
        self.redis = RedisHost(SimulatedProcess(self.loop, "redis"), self.network)
        # Long prefixes that go to each worker in turn are pulled, or fail to be in one of two ways.
        self.pulls = random.choice(["rare"] * 6 + ["common", "common", "time out", "are refused"])
        self.pulls_fail = self.pulls in ("time out", "are refused")
        pulling = {} if self.pulls == "rare" else {"workers": 2, "routing": "round-robin"}
        self.settings = parse_settings(
            {
                "workers": random.choice([1, 2, 2, 3, 3, 4]),
                "routers": random.choice([1, 2, 2]),
                "routing": random.choice(["affinity", "affinity", "round-robin", "least-loaded"]),
                "max_running": random.choice([1, 2, 8]),
                "max_waiting": random.choice([1, 3, 50]),
                "max_batch_tokens": random.choice([128, 512]),
                "eviction": random.choice(["lru", "lru", "conversation"]),
            },
            pulling,
        )
        self.disk = Disk(self, seed) if seed % 5 in (0, 3) else None
        self.loop.disk_delay_s = lambda: 0.002 + self.disk.delay_s
        self.all_workers, self.all_routers, self.listed = [], [], []
        self.clients, self.log = [], []
        self.steady_router = None  # One that no fault is aimed at.
        self.faults = Faults(self)
        self.checks = Checks(self)
        self._numbers = count()

    @property
    def workers(self):
        return [worker for worker in self.all_workers if worker.process.is_alive]

    @property
    def routers(self):
        return [router for router in self.all_routers if router.process.is_alive]

    def run(self):
        with (
            self._scaled_down(),
            self._logging(),
            self.disk.mounted() if self.disk else nullcontext(),
        ):
            self.loop.run(self._live())
        return self

    def tally(self):
        """How much of each thing happened, to show that the checks had something to check."""
        stored = self.redis.model.read(self.redis.model.read_names())
        counts = add_up(stored.values()).overall()
        return Counter(
            {
                "requests": len(self.clients),
                "faults": len(self.faults.strikes),
                "failovers": counts["failovers"],
                "preemptions": counts["preemptions"],
                "accepted tokens": counts["accepted_tokens"],
                "pulled tokens": counts["peer"],
                "disk tokens": counts["disk"],
                "parcels": sum(it.num_uses for w in self.all_workers for it in w.engine.parcels),
                "stateless tokens": counts["stateless"],
                "folds": sum("/fold-" in name for name in stored),
                "requests across midnight": sum(len({*c.output_days}) > 1 for c in self.clients),
                "refusals": sum(client.refusal is not None for client in self.clients),
                "requests lost with a router": sum(c.ended_s is None for c in self.clients),
                "virtual seconds": round(self.loop.time()),
            }
        )

    def watch(self, task):
        """Fail the run if this task fails."""
        task.add_done_callback(lambda _: task.cancelled() or task.result())
        return task

    # What Ray Serve does.

    def add_worker(self):
        self.all_workers.append(Worker(self, f"w{next(self._numbers):02}"))
        self.listed.append(self.all_workers[-1].address)
        self._announce()

    def unlist(self, worker):
        self.listed.remove(worker.address)
        self._announce()

    def add_router(self):
        self.all_routers.append(Router(self, f"r{next(self._numbers):02}"))
        self._announce()

    def _announce(self):
        for router in self.routers:
            tell = router.fleet.set_addresses, tuple(self.listed)
            self.loop.call_later(0.05, *tell, context=router.process.context)

    # The run.

    async def _live(self):
        random = self.random
        for _ in range(self.settings.workers):
            self.add_worker()
        for _ in range(self.settings.routers):
            self.add_router()
        if self.settings.routers > 1 and random.random() < 0.7:
            self.steady_router = self.all_routers[0]
        if self.pulls == "time out":
            self.network.cut(lambda a, b: a[0] == b[0] == "w")
        await asyncio.sleep(0.1)
        storm_s, theme = random.uniform(3, 9), random.choice(THEMES)
        lengths = random.choices([0, 40, 100, 280, 300], k=4)
        traffic = Traffic(random, lengths if self.pulls == "rare" else [260, 280] * 4)
        events = [(self.faults.strike, random.choice(theme)) for _ in range(random.randint(1, 5))]
        events += [(self._ask, traffic)] * random.randint(10, 30) + [(self._scrape, None)] * 6
        tasks = [self._later(random.uniform(0, storm_s), *event) for event in events]
        for action in (self._bill, self._bill, self._bill, self._step_a_clock):
            tasks.append(self._later(self.calendar.uniform(0, storm_s), action, None))
        for _ in range(self.disk.random.choice([0, 1, 3]) if self.disk else 0):
            start_s, kind = (
                self.disk.random.uniform(0, storm_s),
                self.disk.random.choice(Disk.FAULTS),
            )
            tasks.append(self._later(start_s, self.disk.strike, kind))
        try:
            async with asyncio.timeout(FINISH_WITHIN_S):
                await asyncio.gather(*tasks)
                while any(c.ended_s is None for router in self.routers for c in router.clients):
                    await asyncio.sleep(0.25)
        except TimeoutError:
            self._check_health()
            raise AssertionError("something never finished") from None
        await self._settle()
        self.checks.check_clients()
        self.checks.check_logs()

    async def _later(self, wait_s, action, argument):
        await asyncio.sleep(wait_s)
        await action(argument)

    async def _ask(self, traffic):
        if routers := [router for router in self.routers if not router.is_leaving]:
            router = self.random.choice(routers)
            client = Client(router, traffic.job(router.name), traffic.habit())
            self.clients.append(client)
            router.clients.append(client)
            self.watch(router.process.start(client.run()))

    async def _scrape(self, _):
        if routers := [router for router in self.routers if not router.is_leaving]:
            router = self.random.choice(routers)
            self.watch(router.process.start(self.checks.scrape(router)))

    async def _bill(self, _):
        if routers := [router for router in self.routers if not router.is_leaving]:
            router = self.calendar.choice(routers)
            self.watch(router.process.start(self.checks.bill(router)))

    async def _step_a_clock(self, _):
        self.calendar.choice(self.all_routers).skew_s += self.calendar.choice(
            [0, -5, -86400, 86400]
        )

    async def _settle(self):
        deadline_s = self.loop.time() + SETTLE_WITHIN_S
        while True:
            await asyncio.sleep(0.5)
            self._check_health()
            try:
                return await self.checks.check_settled()
            except AssertionError:
                if self.loop.time() > deadline_s:
                    raise

    def _check_health(self):
        for member in self.all_workers + self.all_routers:
            member.check_health()

    @contextmanager
    def _scaled_down(self):
        """Limits that small requests would never reach."""
        with (
            self._hurried_ledger(),
            patch.object(flight, "_MAX_UNREAD_OUTPUTS", 6),
            patch.object(announcements, "MAX_BATCH_HASHES", self.random.choice([8, 8192, 8192])),
            patch.object(chunks, "CHUNK_BYTES", 400 if self.pipelines else chunks.CHUNK_BYTES),
        ):
            yield

    @contextmanager
    def _hurried_ledger(self):
        """In a scramble every router folds at every chance, as if each thought it was alone."""
        choice, is_scramble = self.calendar.choice, self.calendar.random() < 0.25
        with (
            patch.object(ledger, "SUM_AT", 2 if is_scramble else choice([2, 5, 64])),
            patch.object(ledger, "QUIET_S", 0 if is_scramble else choice([0, 0.5, 2, 60])),
            patch.object(records, "BATCH_BYTES", choice([20_000, 1 << 20])),
            patch.object(books, "_RELAY_S", 0.2 if is_scramble else books._RELAY_S),
            patch.object(Books, "_is_first", (lambda _: True) if is_scramble else Books._is_first),
        ):
            yield

    @contextmanager
    def _logging(self):
        handler, logger = logging.Handler(logging.WARNING), logging.getLogger("warmfleet")
        handler.emit = lambda record: self.log.append((OWNER.get().name, record.getMessage()))
        with patch.multiple(logger, handlers=[handler], propagate=False):
            yield
