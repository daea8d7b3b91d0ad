"""Real routers, workers, links and Redis in one event loop, over the toy model and with no Ray."""

import asyncio
import time
from collections import defaultdict
from itertools import count
from random import Random

from tests.worker.toy import ToyRunner, uncached_output
from warmfleet.cluster.link.connection import Credentials
from warmfleet.cluster.link.messages import Process
from warmfleet.cluster.router_side.fleet import Fleet
from warmfleet.cluster.settings import parse_settings
from warmfleet.cluster.store.client import Store
from warmfleet.cluster.worker_side.worker_server import WorkerServer
from warmfleet.router.backend import Job
from warmfleet.router.routing.rules import NO_ESTIMATE
from warmfleet.worker.engine import Engine
from warmfleet.worker.protocol import Choice, Output, Sampling
from warmfleet.worker.step import STATELESS

CREDENTIALS = Credentials(b"secret", "toy")
POISON = 666_666  # A prompt that starts with it stops the engine.


async def until(condition, timeout_s=20):
    deadline_s = time.monotonic() + timeout_s
    while True:
        result = condition()
        if await result if asyncio.iscoroutine(result) else result:
            return
        assert time.monotonic() < deadline_s, "timed out"
        await asyncio.sleep(0.01)


def prompt(seed, length):
    random = Random(seed)
    return [random.randrange(1000) for _ in range(length)]


def job(tokens, max_tokens=4, **fields):
    return Job("test", tokens, Sampling(max_tokens, temperature=1.0, seed=7), **fields)


def undisturbed(job):
    return [uncached_output(job, Choice(n), 1 << 30, 1000)[0] for n in range(job.n)]


class Reading:
    """Reads a stream as the HTTP layer does."""

    def __init__(self, fleet, job):
        self.job, self.stream = job, fleet.submit(job)
        self.choices, self.scores = defaultdict(list), []

    @property
    def tokens(self):
        return [self.choices[number] for number in range(self.job.n)]

    async def read(self):
        news = await self.stream.read()
        for item in news:
            if not isinstance(item, Output):
                self.scores += item.scores
            elif item.token is not None:
                self.choices[item.choice].append(item.token)
                self.stream.count(1)
        return news

    async def finish(self):
        try:
            while await self.read():
                pass
        finally:
            await self.stream.close()
        assert self.tokens == undisturbed(self.job)
        return self.stream


class Rig:
    def __init__(self, redis_url):
        self.redis_url, self.redis_password = redis_url, None
        self.workers, self.routers, self.engines = {}, [], {}
        self.step_s, self.state_shape = 0.0, STATELESS
        self.settings, self.estimate = {}, NO_ESTIMATE
        self.disk = None  # A `DiskConfig`
        self._numbers = count()

    async def start(self, workers=1, routers=1, **settings):
        self.settings = settings
        for _ in range(workers):
            await self.add_worker()
        for _ in range(routers):
            await self.add_router()
        return self.routers[0]

    def store(self):
        return Store(self.redis_url, self.redis_password, "test")

    async def add_worker(self, credentials=CREDENTIALS, layout="toy"):
        name, settings = f"w{next(self._numbers)}", parse_settings(self.settings)
        runner = ToyRunner(16, (settings.cache_tokens or 16384) // 16, state_shape=self.state_shape)
        runner.on_launch = self._on_launch
        self.engines[name] = engine = Engine(settings.scheduler, runner, layout)
        server = WorkerServer(Process(name, 0, "here"), "cpu", credentials, self.store())
        await server.start(lambda: engine, "127.0.0.1", lambda _: self.estimate, self.disk)
        self.workers[name] = server
        self._announce()
        if credentials == CREDENTIALS:
            for fleet in self.routers:
                await until(lambda fleet=fleet: name in fleet._workers)
        return server

    async def add_router(self, keyring=None):
        process = Process(f"r{next(self._numbers)}", 0, "here")
        settings = parse_settings(self.settings, {"workers": len(self.workers) or 1})
        fleet = Fleet(process, settings, CREDENTIALS, self.store(), 4096, keyring=keyring)
        self.routers.append(fleet)
        self._announce()
        await until(lambda: fleet.healthy or not self.workers)
        return fleet

    def kill_worker(self, name):
        self.workers.pop(name).close()
        self._announce()

    async def drain_worker(self, name, timeout_s):
        server = self.workers.pop(name)
        self._announce()
        await server.drain(timeout_s)

    def kill_router(self, fleet):
        """End it with no last write."""
        self.routers.remove(fleet)
        fleet._tasks.cancel()

    async def ask(self, tokens, fleet=None, **fields):
        return await Reading(fleet or self.routers[0], job(tokens, **fields)).finish()

    async def totals(self, fleet=None):
        return (await (fleet or self.routers[0]).stats(None))["totals"]

    async def index_agrees(self):
        return all(
            fleet._placer.index.digest(name) == worker._index.digest
            for fleet in self.routers
            for name, worker in self.workers.items()
        )

    async def is_idle(self):
        rows = [row for fleet in self.routers for row in (await fleet.stats(None))["workers"]]
        keys = ("num_running", "num_waiting", "held_blocks", "booked")
        return not any(row[key] for row in rows for key in keys)

    async def close(self):
        for fleet in list(self.routers):
            self.kill_router(fleet)
        for worker in self.workers.values():
            worker.close()
        await asyncio.sleep(0.02)

    def _announce(self):
        for fleet in self.routers:
            fleet.set_addresses({worker.address for worker in self.workers.values()})

    def _on_launch(self, step):
        assert all(span.tokens[0] != POISON for span in step.spans), "poisoned"
        time.sleep(self.step_s)
