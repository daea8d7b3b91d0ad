"""What can go wrong. Each fault is a coroutine that strikes, waits, and ends what it began."""

import asyncio
from dataclasses import dataclass
from math import inf


@dataclass
class Strike:
    kind: str
    start_s: float
    end_s: float = inf
    victim: str = ""


class Faults:
    WORKERS = ("kill_worker", "lose_workers_host", "freeze_worker", "drain_worker", "add_worker")
    ROUTERS = ("kill_router", "lose_routers_host", "freeze_router", "replace_router")
    NETWORK = ("cut_host_off", "cut_two_apart", "delay_host")
    REDIS_OUTAGES = ("stop_redis", "freeze_redis", "cut_redis_off", "make_redis_read_only")
    REDIS_LOSSES = ("empty_redis", "evict_a_key", "roll_redis_back")
    REDIS = REDIS_OUTAGES + REDIS_LOSSES
    ALL = (*WORKERS, *ROUTERS, *NETWORK, *REDIS, "reset_cache")

    def __init__(self, world):
        self.world, self.random = world, world.random
        self.network, self.redis = world.network, world.redis
        self.strikes = []

    def during(self, start_s, end_s, kinds=ALL):
        return [
            strike
            for strike in self.strikes
            if strike.kind in kinds and strike.start_s <= end_s and start_s <= strike.end_s
        ]

    async def strike(self, kind):
        clock = self.world.loop.time
        if kind in self.REDIS_OUTAGES and self.during(clock(), clock(), [kind]):
            return
        strike = Strike(kind, clock())
        self.strikes.append(strike)
        await getattr(self, kind)(strike)
        strike.end_s = clock()

    async def kill_worker(self, strike, lose_host=False):
        if worker := self._pick(strike, self.world.workers):
            self._kill(worker, lose_host)
            await asyncio.sleep(self.random.uniform(0, 3))  # Serve notices, and starts another.
            self.world.unlist(worker)
            self.world.add_worker()

    async def lose_workers_host(self, strike):
        await self.kill_worker(strike, lose_host=True)

    async def freeze_worker(self, strike):
        await self._freeze(self._pick(strike, self.world.workers))

    async def drain_worker(self, strike):
        started = [worker for worker in self.world.workers if worker.start.done()]  # As in Serve
        if worker := self._pick(strike, started):
            worker.is_leaving = True
            self.world.unlist(worker)
            await worker.process.start(worker.server.drain(self.random.choice([0, 0.5, 30])))
            self._kill(worker)
            if not self.world.listed or self.random.random() < 0.5:
                self.world.add_worker()

    async def add_worker(self, strike):
        self.world.add_worker()

    async def kill_router(self, strike, lose_host=False):
        if router := self._pick(strike, self.world.routers):
            self._kill(router, lose_host)
            await asyncio.sleep(self.random.uniform(0, 2))
            self.world.add_router()

    async def lose_routers_host(self, strike):
        await self.kill_router(strike, lose_host=True)

    async def freeze_router(self, strike):
        await self._freeze(self._pick(strike, self.world.routers))

    async def replace_router(self, strike):
        if router := self._pick(strike, self.world.routers):
            router.is_leaving = True
            self.world.add_router()
            while any(client.ended_s is None for client in router.clients):
                await asyncio.sleep(0.2)
            await router.process.start(router.fleet.close())
            router.has_closed = True
            self._kill(router)

    async def cut_host_off(self, strike):
        if member := self._pick(strike, self.world.workers + self.world.routers):
            await self._for_a_while(self.network.cut(lambda a, b: a == member.name))

    async def cut_two_apart(self, strike):
        if member := self._pick(strike, self.world.workers + self.world.routers):
            ends = member.name, self.random.choice(["redis", *(w.name for w in self.world.workers)])
            await self._for_a_while(self.network.cut(lambda *hosts: hosts == ends))

    async def delay_host(self, strike):
        host = self.random.choice(["redis", *(w.name for w in self.world.workers)])
        await self._for_a_while(self.network.delay(host, self.random.choice([0.02, 0.1, 0.6])))

    async def stop_redis(self, strike):
        self.redis.is_down = True
        await self._for_a_while(lambda: setattr(self.redis, "is_down", False))

    async def freeze_redis(self, strike):
        self.redis.process.freeze()
        await self._for_a_while(self.redis.process.thaw)

    async def cut_redis_off(self, strike):
        await self._for_a_while(self.network.cut(lambda a, b: a == "redis"))

    async def make_redis_read_only(self, strike):
        self.redis.model.is_read_only = True
        await self._for_a_while(lambda: setattr(self.redis.model, "is_read_only", False))

    async def empty_redis(self, strike):
        self.redis.model.empty()

    async def evict_a_key(self, strike):
        keys = [*self.redis.model.keys, "ledger:records", "ledger:records"]
        self.redis.model.evict(self.random.choice(keys))

    async def roll_redis_back(self, strike):
        await self._for_a_while(self.redis.model.back_up())

    async def reset_cache(self, strike):
        routers = [router for router in self.world.routers if router.process.is_running]
        if routers:
            router = self.random.choice(routers)
            self.world.watch(router.process.start(self.world.checks.reset_cache(router)))

    def _pick(self, strike, members):
        spared = self.world.steady_router
        free = [m for m in members if m.process.is_running and not m.is_leaving and m is not spared]
        if not free:
            return None
        (member,) = self.random.choices(free, [0.2 + member.num_requests for member in free])
        strike.victim = member.name
        return member

    def _kill(self, member, lose_host=False):
        if lose_host:  # Nothing tells its peers that its sockets have closed.
            self.network.cut(lambda a, b: a == member.name)
        member.ended_s = self.world.loop.time()
        member.process.kill()

    async def _freeze(self, member):
        if member:
            member.was_frozen = True
            member.process.freeze()
            await self._for_a_while(member.process.thaw)

    async def _for_a_while(self, undo):
        await asyncio.sleep(self.random.choice([0.3, 1.5, 4, 7]) * self.random.uniform(0.8, 1.2))
        undo()
