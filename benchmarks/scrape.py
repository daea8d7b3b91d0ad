"""How long a scrape takes with 1,000 tenants and 100 past routers, each of which served them all.

Two routers, three workers that compute nothing and their links share this process, so the times
include the workers' part. Redis is real. Both routers book a request before each scrape.
"""

import asyncio
import statistics
import tempfile
import time
from collections.abc import Awaitable, Callable
from pathlib import Path

import orjson

from benchmarks.standin import EmptyRunner
from warmfleet.cluster.link.connection import Credentials
from warmfleet.cluster.link.messages import Process
from warmfleet.cluster.local import private_redis
from warmfleet.cluster.router_side.fleet import Fleet
from warmfleet.cluster.settings import parse_settings
from warmfleet.cluster.store.client import Store
from warmfleet.cluster.worker_side.worker_server import WorkerServer
from warmfleet.router.backend import Job, Sources
from warmfleet.router.counting.ledger import Ledger
from warmfleet.worker.engine import Engine
from warmfleet.worker.protocol import Sampling

NUM_TENANTS, NUM_PAST_ROUTERS, NUM_SCRAPES = 1000, 100, 50
CREDENTIALS = Credentials(b"secret", "none")
SETTINGS = parse_settings({"workers": 3, "routers": 2})


async def ask(fleet: Fleet, tenant: int) -> None:
    stream = fleet.submit(Job("", [1] * 40, Sampling(1), tenant=f"tenant-{tenant}"))
    while news := await stream.read():
        stream.count(len(news))
    await stream.close()


async def start(url: str) -> list[Fleet]:
    store = Store(url, None, "scrape")
    for number in range(NUM_PAST_ROUTERS):
        ledger = Ledger(f"past-{number}")
        for tenant in range(NUM_TENANTS):
            ledger.book_prompt(f"tenant-{tenant}", Sources(*range(1000, 1007)), 3000)
            ledger.count(f"tenant-{tenant}", "output_tokens", 500)
        await store.ledger.write(ledger.records())
    addresses, fleets = [], []
    for name in ("w0", "w1", "w2"):
        worker = WorkerServer(Process(name, 0, ""), "cpu", CREDENTIALS, Store(url, None, "scrape"))
        await worker.start(lambda: Engine(SETTINGS.scheduler, EmptyRunner(256)), "127.0.0.1")
        addresses.append(worker.address)
    for name in ("r0", "r1"):
        store = Store(url, None, "scrape")
        fleets.append(Fleet(Process(name, 0, ""), SETTINGS, CREDENTIALS, store, 4096))
        fleets[-1].set_addresses(addresses)
    for fleet in fleets:
        await asyncio.gather(*(ask(fleet, tenant) for tenant in range(NUM_TENANTS)))
    return fleets


async def measure(url: str) -> None:
    fleets = await start(url)

    async def stats() -> bytes:
        return orjson.dumps(await fleets[0].stats(None))

    await asyncio.sleep(3)
    totals = orjson.loads(await stats())["totals"]
    assert totals["requests"] == (NUM_PAST_ROUTERS + 2) * NUM_TENANTS
    pages: dict[str, Callable[[], Awaitable[bytes]]] = {
        "/metrics": fleets[0].metrics,
        "/stats": stats,
    }
    for name, scrape in pages.items():
        times_ms = []
        for number in range(NUM_SCRAPES):
            await asyncio.gather(*(ask(fleet, number) for fleet in fleets))
            started_s = time.perf_counter()
            await scrape()
            times_ms.append(1000 * (time.perf_counter() - started_s))
        low, median, high = statistics.quantiles(times_ms, n=4)
        print(f"{name}: median {median:.1f} ms, quartiles {low:.1f} and {high:.1f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        redis, url = private_redis.start(
            private_redis.find_server() or "redis-server", Path(folder)
        )
        try:
            asyncio.run(measure(url))
        finally:
            redis.kill()
