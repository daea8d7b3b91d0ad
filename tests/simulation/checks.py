"""What the cluster promises of its requests, of its index and, in docs/counting.md, of totals."""

from collections import Counter
from math import inf

from tests.simulation.faults import Faults
from tests.worker.invariants import check_blocks, live_nodes, spell
from warmfleet.router.backend import Refusal
from warmfleet.router.counting import ledger
from warmfleet.router.counting.ledger import RecordSet, add_up, summarize
from warmfleet.worker.protocol import hash_blocks, state_hash

COUNTS = ("requests", "prompt_tokens", "cached_tokens", "output_tokens")
OUT_OF_TOUCH = (*Faults.NETWORK, "freeze_router", "freeze_worker", "lose_workers_host")
LOSE_A_WORKER = (*OUT_OF_TOUCH, "kill_worker", "drain_worker")


def counts_of(summary):
    return Counter({name: summary[name] for name in COUNTS})


def usage_of(clients):
    return sum((client.usage for client in clients), Counter())


def bill_of(clients):
    return sum((client.bill for client in clients), Counter())


async def read_bill(router):
    """Its /usage by day, tenant and count, and whether it is stale."""
    report = await router.fleet.accounts.usage(None, None, None)
    rows = [row async for day in report.days for row in day]
    bill = Counter({(row["day"], row["tenant"], n): row[n] for row in rows for n in COUNTS})
    return +bill, report.is_stale


class Checks:
    def __init__(self, world):
        self.world, self.faults, self.clock = world, world.faults, world.loop.time
        # The last totals and the last bill that any router showed, and when.
        self._floors = dict.fromkeys(("totals", "bill"), (Counter(), 0.0))

    # While the faults last.

    async def scrape(self, router):
        floor, started_s, own_floor = self._floors["totals"], self.clock(), router.shown
        stats = await router.fleet.stats(None)
        shown = router.shown = counts_of(stats["totals"])
        assert own_floor <= shown, "a router's totals dipped"
        assert shown <= usage_of(self.world.clients), "something was counted twice"
        is_whole = not stats["ledger_partial"] and started_s > router.started_s + 0.1
        self._check_floor("totals", shown, floor, is_whole)
        self._check_blindness(router)

    async def bill(self, router):
        floor, started_s, own_floor = self._floors["bill"], self.clock(), router.billed
        try:
            billed, _ = await read_bill(router)
        except Refusal:
            troubles = self.faults.during(started_s - 3, self.clock())
            assert troubles, "a bill was refused for no reason"
            return
        router.billed = own_floor | billed
        assert own_floor <= billed, "a router's bill dipped"
        assert billed <= bill_of(self.world.clients), (
            "something was counted twice, or on a wrong day"
        )
        troubles = self.faults.during(started_s - 6, self.clock(), LOSE_A_WORKER)
        is_whole = not troubles and started_s > router.started_s + 0.1
        self._check_floor("bill", billed, floor, is_whole)

    def _check_floor(self, kind, shown, last, is_whole):
        """From router to router the workers carry the totals. One that loses them must say so."""
        floor, floor_s = last
        strikes = self.faults.during(floor_s - 6, self.clock(), LOSE_A_WORKER)
        if any(not it.victim.startswith("r") for it in strikes):
            self._floors[kind] = Counter(), self.clock()
        elif is_whole:
            assert floor <= shown, f"the {kind} dipped from one router to the next"
            self._floors[kind] = shown, self.clock()

    def _check_blindness(self, router):
        now_s = self.clock()
        lost = self.faults.during(now_s, now_s, ("stop_redis", "freeze_redis", "cut_redis_off"))
        if any(strike.start_s < now_s - 3 for strike in lost) and not router.was_frozen:
            mirrors = router.placer.index._workers.values()
            assert not any(m.followed or m.announced for m in mirrors), "a frozen mirror is in use"

    async def reset_cache(self, router):
        started_s, reset = self.clock(), list(router.dispatcher.workers)
        try:
            await router.fleet.reset_cache()
        except Refusal:  # A router that leaves closes its links, and cannot hear the answer.
            lost = self.faults.during(started_s - 4, self.clock(), LOSE_A_WORKER)
            assert lost or router.is_leaving
            return
        if self.faults.during(started_s - 6, self.clock(), LOSE_A_WORKER):
            return
        if len(self.faults.during(started_s - 2, self.clock(), ["reset_cache"])) > 1:
            return
        for other in self.world.routers:
            sent = {h for c in other.clients if c.flight for h in c.flight.hashes
                    if c.started_s >= started_s or (c.ended_s or inf) >= started_s}  # fmt: skip
            for worker in self.world.workers:
                if worker.name in reset and worker.name in other.dispatcher.workers:
                    mirror = other.placer.index.holdings(worker.name)
                    expected = mirror.announced | mirror.expected.newer | mirror.expected.older
                    stale = expected - worker.stored_since_reset - sent - {*map(state_hash, sent)}
                    assert not stale, "a router expects a hit after a reset"

    # Once they have stopped.

    def check_clients(self):
        for client in self.world.clients:
            client.check_text()
            if client.refusal:
                self._check_refusal(client, client.refusal.status)

    def _check_refusal(self, client, status):
        if status == 429:
            assert not client.flight.is_admitted, "a stream was refused for want of room"
        elif status == 422:
            losses = self.faults.during(client.started_s - 4, client.ended_s, LOSE_A_WORKER)
            assert len(losses) >= 2, "a harmless request was blamed for one fault"
        else:
            assert status == 504 and client.job.timeout_s, f"refused with {status}"

    def check_logs(self):
        """An outage of Redis is one line in each process's log."""
        lines = Counter(name for name, text in self.world.log if "Requests are served" in text)
        assert max(lines.values(), default=0) <= len(self.faults.strikes), "a flood of warnings"

    async def check_settled(self):
        """All that must come true by itself. It is asked again until it has."""
        world = self.world
        for worker in world.workers:
            assert not worker.engine.groups and not worker.server._board.requests, "work is left"
            free = worker.server._transfers.intake.staging._free
            assert free.qsize() == len(worker.engine.parcels), "a parcel was lost or doubled"
        for router in world.routers:
            assert set(router.dispatcher.workers) == {w.name for w in world.workers}, "not linked"
            mirrored = set(router.placer.index._workers)
            assert mirrored == set(router.dispatcher.workers), "the mirror has a ghost"
        self._check_index()
        views = [await router.process.start(router.fleet.stats(None)) for router in world.routers]
        stored = self._check_stored()
        for stats in views:
            assert not stats["ledger_stale"], "the ledger stays stale"
            assert not stats["ledger_partial"], "the totals stay partial"
            assert not any(row["booked"] or row["held_blocks"] for row in stats["workers"])
            assert all(row["index_agrees"] for row in stats["workers"])
            assert stats["totals"] == summarize(stored.overall()), "Redis lacks some totals"
        bills = [await router.process.start(read_bill(router)) for router in world.routers]
        assert all(bill == (bills[0][0], False) for bill in bills), "the routers' bills differ"
        self._check_bill(bills[0][0], views[0]["tenants"])
        for worker in world.workers:
            check_blocks(worker.engine)
        live = {member.process for member in world.workers + world.routers}
        ends = [s for s in world.network.sockets if {s.process, s.peer.process} <= live]
        assert len(ends) == 2 * len(world.workers) * len(world.routers), "a socket was left open"

    def _check_stored(self):
        """Redis has no entry twice, and, if the seed lets them be folded, one record for a day."""
        model, held = self.world.redis.model, RecordSet()
        stored = model.read(model.read_names())
        held.add(stored)
        assert held.counted.keys() == stored.keys(), "Redis keeps a record that does not count"
        if ledger.QUIET_S < 1 and not self.faults.during(0, inf, Faults.REDIS + Faults.NETWORK):
            assert all(posting.is_fold for posting in held.counted.values()), "never folded"
        return add_up(stored.values())

    def _check_index(self):
        for worker in self.world.workers:
            engine, held = worker.engine, set()
            nodes = live_nodes(engine)
            for leaf in set(nodes) - {engine.pool.tree.parent(node) for node in nodes}:
                held.update(hash_blocks(*spell(engine, leaf), engine.capacity.block_size))
            for node in engine.pool.states:
                last = hash_blocks(*spell(engine, node), engine.capacity.block_size)[-1:]
                held.update(map(state_hash, last))
            held |= self.world.disk.check(worker) if self.world.disk else set()
            published = self.world.redis.model.read_set(worker.name)
            assert published and set(published.hashes) == held, "the index is not true in Redis"
            for router in self.world.routers:
                mirror = router.placer.index.holdings(worker.name)
                assert mirror.followed and mirror.announced == held, "the index is not true"
                assert not mirror.awaited, "a prompt that has ended is still awaited"

    def _check_bill(self, billed, tenants):
        assert billed <= bill_of(self.world.clients), (
            "something was counted twice, or on a wrong day"
        )
        for router in self.world.all_routers:
            promised = bill_of(c for c in router.clients if self._is_promised(router, c))
            assert promised <= billed, f"the totals have lost some of {router.name}'s"
        over_all_days = Counter()
        for (_, tenant, name), amount in billed.items():
            over_all_days[tenant, name] += amount
        totals = Counter({(tenant, n): tenants[tenant][n] for tenant in tenants for n in COUNTS})
        assert over_all_days == totals, "the bill and the totals differ"

    def _is_promised(self, router, client):
        """Whether the table of what a failure can lose says that this request is not lost."""
        faults, ended_s = self.faults, client.ended_s
        if router.process.is_alive:
            return True
        if ended_s is None:
            return False
        has_witness = self.world.steady_router is not None
        if faults.during(0, inf, Faults.REDIS_LOSSES) and not has_witness:
            return False  # Redis's data and every router's copy may have gone at once.
        if not faults.during(ended_s - 3, ended_s + 3, (*Faults.REDIS, *Faults.NETWORK)):
            return True  # Redis had it before the response ended.
        # Otherwise the workers got it within three seconds, and passed it on within eleven more.
        left_s = router.ended_s if router.has_closed else ended_s + 3
        in_touch = not faults.during(ended_s - 6, left_s + 12, LOSE_A_WORKER)
        return has_witness and in_touch and left_s <= router.ended_s
