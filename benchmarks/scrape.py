"""What the ledger costs with 1,000 tenants, 365 days and 1,000 past routers.

Each past router served every tenant on one of the days, and one of the two live routers has served
every tenant on every day. They and three workers that compute nothing share this process, so the
times include the workers' part. Redis is real. Both routers book a request before each scrape.
"""

import asyncio
import statistics
import tempfile
import time
import tracemalloc
from collections.abc import Awaitable, Callable
from itertools import pairwise
from pathlib import Path
from random import Random
from unittest.mock import patch

import orjson

from benchmarks.standin import EmptyRunner
from warmfleet.cluster.link.connection import Credentials
from warmfleet.cluster.link.messages import Address, Process
from warmfleet.cluster.local import private_redis
from warmfleet.cluster.router_side import books
from warmfleet.cluster.router_side.fleet import Fleet
from warmfleet.cluster.settings import parse_settings
from warmfleet.cluster.store.client import Store
from warmfleet.cluster.worker_side.worker_server import WorkerServer
from warmfleet.router.backend import Job, Sources
from warmfleet.router.counting import ledger
from warmfleet.worker.engine import Engine
from warmfleet.worker.protocol import Sampling

NUM_TENANTS, NUM_DAYS, NUM_PAST_ROUTERS = 1000, 365, 1000
TENANTS = [f"tenant-{number}" for number in range(NUM_TENANTS)]
CREDENTIALS = Credentials(b"secret", "none")
SETTINGS = parse_settings({"workers": 3, "routers": 2})


async def ask(fleet: Fleet, tenant: str) -> None:
    stream = fleet.submit(Job("", [1] * 40, Sampling(1), tenant=tenant))
    while news := await stream.read():
        stream.count(len(news))
    await stream.close()


def serve_a_day(router: ledger.Ledger, days_ago: int, random: Random) -> None:
    """Book one large request for each tenant, with counts that compress as badly as real ones."""
    with patch.object(router, "_wall_clock", lambda: time.time() - 86400 * days_ago):
        for tenant in TENANTS:
            sources = Sources._make([random.getrandbits(20) for _ in Sources._fields])
            router.book_prompt(tenant, sources, random.getrandbits(22))
            router.count(tenant, "output_tokens", random.getrandbits(20))
            router.count(tenant, "ended_stop", random.getrandbits(10))
        router.records()


class Cluster:
    def __init__(self, url: str) -> None:
        self.url, self.store = url, Store(url, None, "scrape")
        self.routers: list[Fleet] = []
        self.addresses: list[Address] = []

    async def start(self) -> None:
        random = Random(0)
        for number in range(NUM_PAST_ROUTERS):
            past = ledger.Ledger(f"past-{number}", SETTINGS.model_name)
            serve_a_day(past, number % NUM_DAYS, random)
            await self.store.ledger.write(past.records())
        lasting = self.add_router()._dispatcher.ledger
        for days_ago in range(NUM_DAYS):
            serve_a_day(lasting, days_ago, random)
        for name in ("w0", "w1", "w2"):
            store = Store(self.url, None, "scrape")
            worker = WorkerServer(Process(name, 0, ""), "cpu", CREDENTIALS, store)
            await worker.start(lambda: Engine(SETTINGS.scheduler, EmptyRunner(256)), "127.0.0.1")
            self.addresses.append(worker.address)
        self.routers[0].set_addresses(self.addresses)
        await self.until_whole(self.routers[0])
        await self.until_whole(self.add_router())

    def add_router(self) -> Fleet:
        process, store = Process(f"r{len(self.routers)}", 0, ""), Store(self.url, None, "scrape")
        self.routers.append(Fleet(process, SETTINGS, CREDENTIALS, store, 4096))
        self.routers[-1].set_addresses(self.addresses)
        return self.routers[-1]

    async def until_whole(self, fleet: Fleet) -> None:
        while True:
            stats = await fleet.stats(None)
            if len(stats["workers"]) == 3 and not (
                stats["ledger_stale"] or stats["ledger_partial"]
            ):
                break
        assert stats["totals"]["requests"] >= (NUM_PAST_ROUTERS + NUM_DAYS) * NUM_TENANTS

    async def fold(self) -> None:
        """Let the routers fold now, and not a few days a second after a minute's wait."""
        with patch.object(ledger, "QUIET_S", 0), patch.object(books, "_FOLDS_A_ROUND", 100):
            while len(await self.store.ledger.read_names()) > NUM_DAYS:
                await asyncio.sleep(0.5)
        for fleet in self.routers:
            await self.until_whole(fleet)

    async def time_scrapes(self, num_scrapes: int = 50, num_served: int = 1) -> None:
        async def stats() -> bytes:
            return orjson.dumps(await self.routers[0].stats(None))

        pages: dict[str, Callable[[], Awaitable[bytes]]] = {
            "/metrics": self.routers[0].metrics,
            "/stats": stats,
        }
        for name, scrape in pages.items():
            times_ms = []
            for number in range(num_scrapes):
                for tenant in TENANTS[number : number + num_served]:
                    await ask(self.routers[0], tenant)
                await ask(self.routers[1], TENANTS[number])
                started_s = time.perf_counter()
                await scrape()
                times_ms.append(1000 * (time.perf_counter() - started_s))
            low, median, high = statistics.quantiles(times_ms, n=4)
            print(f"  {name}: median {median:.1f} ms, quartiles {low:.1f} and {high:.1f}")

    async def count_bytes(self) -> None:
        """All that Redis receives from anyone, from one response's end to the next."""
        received = []
        for tenant in TENANTS:
            await ask(self.routers[0], tenant)
            received.append((await self.store.redis.info("stats"))["total_net_input_bytes"])
        sizes = [after - before for before, after in pairwise(received)]
        median, mean = statistics.median(sizes), statistics.mean(sizes)
        print(f"A response's end: median {median:.0f} bytes, mean {mean:.0f} with the sums")

    async def time_bills(self) -> None:
        for tenant, whose in ((TENANTS[7], "one tenant"), (None, "all tenants")):
            started_s = time.perf_counter()
            report = await self.routers[0].accounts.usage(tenant, None, None)
            num_rows = sum([len(rows) async for rows in report.days])
            seconds = time.perf_counter() - started_s
            print(f"A year's usage of {whose}: {num_rows:,} rows in {seconds:.2f} s")

    async def time_a_start(self) -> None:
        await self.store.redis.config_set("slowlog-log-slower-than", 100)
        await self.store.redis.slowlog_reset()
        started_s, longest_s = time.perf_counter(), 0.0
        start = asyncio.create_task(self.until_whole(self.add_router()))
        while not start.done():
            before_s = time.thread_time()
            await asyncio.sleep(0)
            longest_s = max(longest_s, time.thread_time() - before_s)
        await start
        commands = await self.store.redis.slowlog_get(128)
        print(
            f"A new router has the whole ledger in {time.perf_counter() - started_s:.1f} s. "
            f"The loop's longest turn: {1000 * longest_s:.0f} ms of CPU. Redis's longest command: "
            f"{max((command['duration'] for command in commands), default=100) / 1000:.1f} ms"
        )

    async def weigh(self) -> None:
        tracemalloc.start()
        await self.until_whole(self.add_router())
        held_mib = tracemalloc.get_traced_memory()[0] / 2**20
        tracemalloc.stop()
        stored = await self.store.redis.memory_usage(self.store.key("ledger", "records"), 0) or 0
        print(f"Memory: {held_mib:.0f} MiB in a new router, {stored / 2**20:.0f} MiB in Redis")


async def measure(url: str) -> None:
    cluster = Cluster(url)
    with patch.object(ledger, "QUIET_S", 3600):
        await cluster.start()
        print("Before the past routers are folded:")
        await cluster.time_scrapes()
    await cluster.fold()
    print("Folded:")
    await cluster.time_scrapes()
    print("Folded, with 500 tenants served between scrapes:")
    await cluster.time_scrapes(7, 500)
    await cluster.count_bytes()
    await cluster.time_bills()
    await cluster.time_a_start()
    await cluster.weigh()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        redis, url = private_redis.start(
            private_redis.find_server() or "redis-server", Path(folder)
        )
        try:
            asyncio.run(measure(url))
        finally:
            redis.kill()
