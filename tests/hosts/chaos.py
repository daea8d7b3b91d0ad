"""`make chaos`: real traffic while parts fail, held to an undisturbed run and to the ledger.

Each fault has a round of its own: traffic starts, the fault strikes, the cluster recovers, traffic
ends, and then every text, each tenant's bill, the blocks and the index are checked. A few rounds
aim their fault at one request instead, and have modules of their own.
"""

import argparse
import secrets
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from random import Random
from threading import Event
from typing import NamedTuple

import httpx

from tests.harness import ROOT, wait_until
from tests.hosts import bills, long_reply, pulls
from tests.hosts.client import COUNTS, Client, completion, key_header
from tests.live.traffic import words

EVENING_S = 12  # How long before its midnight a round starts
AIMED = {
    "long_reply": long_reply.outlive_routers,
    "kill_holder": pulls.kill_holder,
    "freeze_holder": pulls.freeze_holder,
    "cut_holder_off": pulls.cut_holder_off,
}


class Keys(NamedTuple):
    """By default, those of a server that has none."""

    tenants: dict = {"default": None}  # noqa: RUF012
    operator: str | None = None
    metrics: str | None = None

    @classmethod
    def draw(cls):
        tenants = {name: secrets.token_hex(16) for name in ("acme", "birch", "cedar")}
        return cls(tenants, secrets.token_hex(16), secrets.token_hex(16))

    @property
    def entries(self):
        """The tenants share one cache, so that a slow machine has no more to compute."""
        users = [f"{key} tenant={name} namespace=all" for name, key in self.tenants.items()]
        return ", ".join([*users, f"{self.operator} role=operator", f"{self.metrics} role=metrics"])


class Death(NamedTuple):
    """A router died between two times, and may have lost the bookings of its last `unsaved_s`."""

    after_s: float
    gone_s: float  # Its process had ended, and so all its sockets were closed.
    before_s: float  # The cluster had missed it.
    unsaved_s: float

    def may_cut(self, reply):
        return reply.sent_s <= self.before_s and self.after_s <= reply.ended_s

    def may_lose(self, reply):
        return self.unsaved_s and self.after_s - self.unsaved_s <= reply.ended_s <= self.before_s


def check_cuts(cut, deaths, num_clients):
    """Only a router's death may cut a request, and the proxy must then turn to the other routers.

    A killed process closes its sockets one at a time, so a client that is cut and sends again at
    once may reach the same router, any number of times. Once the process is gone, a client may
    still meet a pooled connection that the proxy has not yet seen to be closed.
    """

    def describe(replies):
        return deaths, [(it.sent_s, it.ended_s, it.cut_by) for it in replies[:20]]

    unexplained = [it for it in cut if not any(death.may_cut(it) for death in deaths)]
    assert not unexplained, f"cut while no router died: {describe(unexplained)}"
    for death in deaths:
        late = [it for it in cut if death.gone_s < it.sent_s <= death.before_s]
        assert len(late) <= num_clients, f"{len(late)} sent to a dead router: {describe(late)}"


class Chaos:
    ON_ONE_MACHINE = (
        *("kill_worker", "freeze_worker", "kill_router"),
        *("kill_redis", "freeze_redis", "empty_redis"),
    )
    MIDNIGHTS = ("midnight", "midnight_without_redis")
    ON_HOSTS = (*ON_ONE_MACHINE, *MIDNIGHTS, "cut_host_off", "scale", "redeploy", *AIMED)

    def __init__(self, cluster, seed, num_kinds, num_clients, keys=None, calendar=None):
        self.cluster, self.random, self.num_clients = cluster, Random(seed), num_clients
        self.keys, self.calendar = keys or Keys(), calendar or bills.Calendar()
        self.http = httpx.Client(base_url=cluster.url, headers=key_header(self.keys.operator))
        self.told = Counter()  # By all completed responses of the rounds.
        self.num_cut = 0
        self.spared = set()  # The ids of processes that no fault picks.
        self._replies, self._deaths = [], []  # Of this round.
        self._shown = dict.fromkeys(COUNTS, 0)
        stats = self.stats()
        self.size = (len(stats["workers"]), len(stats["routers"]))
        self.kinds = [self._make_request(f"{seed} {number}") for number in range(num_kinds)]
        self.expected = [self.send(body).texts for body in self.kinds]

    def run(self, faults, min_requests):
        for fault in self.random.sample(faults, len(faults)):
            self.round(fault, -(-min_requests // len(faults)))

    def round(self, fault, min_requests):
        started_s, before, bill = time.monotonic(), self.stats()["totals"], self.bill()
        if fault in self.MIDNIGHTS:
            self.calendar.skip_to_evening(EVENING_S)
        self._replies, self._deaths = [], []
        if fault in AIMED:
            AIMED[fault](self)
        else:
            with self.traffic():
                getattr(self, fault)()
                self.wait_until_whole()
                wait_until(lambda: len(self._replies) >= min_requests, 600)
        self._check_cuts()
        self._check_books(before)
        self._check_bills(bill, spans_midnight=fault in self.MIDNIGHTS)
        print(
            f"{fault}: passed in {time.monotonic() - started_s:.0f} s; "
            f"{self.told['requests']} requests so far, {self.num_cut} cut with their router",
            flush=True,
        )

    @contextmanager
    def traffic(self):
        """Keep every client busy, and hold each whole reply to its undisturbed text."""
        done, num_before = Event(), len(self._replies)

        def keep_sending(seat, seed):
            random = Random(seed)
            with self._client(seat) as client:
                while not done.is_set():
                    number = random.randrange(len(self.kinds))
                    reply = client.complete(self._vary(self.kinds[number], random))
                    self._replies.append(reply)
                    assert reply.cut_by or reply.texts == self.expected[number], (
                        f"{reply} should read {self.expected[number]}"
                    )

        with ThreadPoolExecutor(self.num_clients) as pool:
            seeds = [self.random.random() for _ in range(self.num_clients)]
            clients = [pool.submit(keep_sending, *pair) for pair in enumerate(seeds)]
            try:
                wait_until(lambda: len(self._replies) > num_before, 120, "a first reply")
                yield
            finally:
                done.set()
                for finished in clients:
                    finished.result()

    def send(self, body):
        """One request that must end whole. It counts in this round's books."""
        with self._client(0) as client:
            reply = client.complete(body)
        assert not reply.cut_by, f"cut after {reply.ended_s - reply.sent_s:.0f} s: {reply.cut_by!r}"
        self._replies.append(reply)
        return reply

    def stats(self):
        """Scrape, and require that no total has dipped. A scrape's own connection may be cut."""

        def get():
            with suppress(httpx.HTTPError):
                return self.http.get("/stats", timeout=5).raise_for_status().json()

        stats = wait_until(get, 120)
        if stats["ledger_partial"]:  # Then /metrics has no totals, which Prometheus must confirm.
            return stats
        shown, self._shown = self._shown, {name: stats["totals"][name] for name in COUNTS}
        assert all(shown[name] <= self._shown[name] for name in COUNTS), (
            f"the totals fell from {shown} to {self._shown}"
        )
        return stats

    def bill(self, key=None):
        """The operator's, or another key's, from a router that has Redis."""

        def get():
            with suppress(httpx.HTTPError):
                response = self.http.get("/usage", headers=key_header(key), timeout=10)
                if response.raise_for_status().headers["x-warmfleet-ledger-stale"] == "false":
                    return response

        return bills.read_bill(wait_until(get, 120, "a fresh /usage").json())

    def ids(self, kind):
        return {process["id"] for process in self.stats()[kind]}

    def wait_until_whole(self):
        def is_behind(stats):
            return stats["ledger_stale"] or stats["ledger_partial"]

        def is_whole():
            views = [self.stats() for _ in range(2 * self.size[1])]
            sizes = {(len(stats["workers"]), len(stats["routers"])) for stats in views}
            if sizes == {self.size} and not any(map(is_behind, views)):
                return True
            time.sleep(0.2)  # Scrapes take the cores that a starting replica needs.

        wait_until(is_whole, 600, "every worker, every router and Redis")

    # Faults.

    def kill_worker(self):
        worker = self._busy_worker()
        self.cluster.signal(worker, "KILL")
        self._wait_until_missed("workers", worker)

    def freeze_worker(self):
        worker = self._busy_worker()
        self.cluster.signal(worker, "STOP")
        self._wait_until_missed("workers", worker)
        self.cluster.signal(worker, "CONT")

    def kill_router(self, unsaved_s=0):
        router, started_s = self.random.choice(self._victims("routers")), time.monotonic()
        self.cluster.signal(router, "KILL")
        self.cluster.wait_for_exit(router)
        gone_s = time.monotonic()
        self._wait_until_missed("routers", router)
        self._deaths.append(Death(started_s, gone_s, time.monotonic(), unsaved_s))

    def kill_redis(self):
        self.cluster.kill_redis()
        self._stay_stale()
        self.cluster.start_redis()

    def freeze_redis(self):
        self.cluster.signal_redis("STOP")
        self._stay_stale()
        self.cluster.signal_redis("CONT")

    def empty_redis(self):
        self.cluster.empty_redis()

    def midnight(self):
        """A router dies just after, with both days in its books."""
        self._pass_midnight()
        self.kill_router()

    def midnight_without_redis(self):
        self.cluster.kill_redis()
        self._pass_midnight()
        self.cluster.start_redis()

    def cut_host_off(self):
        nodes = {worker["node"] for worker in self.stats()["workers"]} - {self.cluster.head}
        self.cluster.cut_off(self.random.choice(sorted(nodes)), seconds=8)

    def scale(self):
        for workers in (self.size[0] - 1, self.size[0]):
            self.cluster.deploy(num_workers=workers)
            wait_until(lambda workers=workers: len(self.stats()["workers"]) == workers, 600)

    def redeploy(self, lingering=frozenset()):
        """Replace every replica. Those in `lingering` have a request that they must end first."""
        stats = self.stats()
        old = (self.ids("workers") | self.ids("routers")) - lingering
        self.cluster.deploy(max_running=stats["workers"][0]["max_running"] - 1)

        def is_replaced():
            time.sleep(0.2)
            stats = self.stats()
            ids = {process["id"] for process in stats["workers"] + stats["routers"]}
            return not old & ids and len(ids - lingering) == sum(self.size)

        wait_until(is_replaced, 1800, "new replicas in place of the old")

    def _client(self, seat):
        tenants = list(self.keys.tenants.items())
        return closing(Client(self.cluster.url, *tenants[seat % len(tenants)]))

    def _pass_midnight(self):
        """Wait until every tenant has had a whole reply in the new day."""
        day = self.calendar.day
        old = day(min(reply.sent_s for reply in self._replies))

        def is_past():
            served = {it.tenant for it in self._replies if day(it.sent_s) > old and not it.cut_by}
            return served == self.keys.tenants.keys()

        wait_until(is_past, 300, "a reply to each tenant after midnight")

    def _victims(self, kind):
        return [process for process in self.stats()[kind] if process["id"] not in self.spared]

    def _busy_worker(self):
        return max(self._victims("workers"), key=lambda worker: worker["num_running"])

    def _wait_until_missed(self, kind, process):
        wait_until(lambda: process["id"] not in self.ids(kind), 60, f"{process} to be missed")

    def _stay_stale(self):
        wait_until(lambda: self.stats()["ledger_stale"], what="a stale ledger")
        time.sleep(4)

    # Checks.

    def _check_cuts(self):
        cut = [reply for reply in self._replies if reply.cut_by]
        check_cuts(cut, self._deaths, self.num_clients)
        self.num_cut += len(cut)

    def _check_books(self, before):
        def is_settled():
            keys = ("num_running", "num_waiting", "held_blocks", "booked")
            rows = [row for _ in range(2 * self.size[1]) for row in self.stats()["workers"]]
            return all(row["index_agrees"] and not any(row[key] for key in keys) for row in rows)

        wait_until(is_settled, 5, "no block to be held, and the index to agree")
        for reply in self._replies:
            self.told.update({} if reply.cut_by else reply.counts)
        after = self.stats()["totals"]
        # A router that lives books a cut request as one of these, so each was on a dead router.
        for ending in ("abort", "error"):
            assert after["endings"][ending] == before["endings"][ending], after["endings"]

    def _check_bills(self, before, spans_midnight):
        def may_lose(reply):
            return any(death.may_lose(reply) for death in self._deaths)

        for _ in range(2 * self.size[1]):  # So that every router is asked
            bill = self.bill()
            bills.check_growth(before, bill, self._replies, may_lose, self.calendar.day)
            bills.check_sums(bill, self.stats())
        days = {place[0] for place in bill if bill[place] != before.get(place)}
        assert len(days) == 2 or not spans_midnight, f"a midnight's requests are on {days}"
        for tenant, key in self.keys.tenants.items():
            assert self.bill(key) == {place: bill[place] for place in bill if place[1] == tenant}

    # Requests.

    def _make_request(self, seed):
        random = Random(seed)
        return completion(
            f"{words(random.randrange(3), 40)}. Once upon a time, {words(seed, 20)}",
            max_tokens=16,
            n=random.choice([1, 1, 1, 2]),
            temperature=random.choice([0, 0.8]),
            seed=random.randrange(1000),
        )

    def _vary(self, body, random):
        """A subclass may change here whatever leaves the text alone."""
        return body


def main():
    from tests.hosts.lab import Lab, Prometheus, enter_lab

    parser = argparse.ArgumentParser(prog="make chaos ARGS=", description=__doc__)
    known = ", ".join(Chaos.ON_HOSTS)
    parser.add_argument("rounds", nargs="*", help=f"any of {known}; by default all")
    parser.add_argument("--seed", type=int, default=0, help="draws the order and the victims")
    options = parser.parse_args()
    if unknown := set(options.rounds) - set(Chaos.ON_HOSTS):
        parser.error(f"there is no round {min(unknown)!r}. The rounds are {known}.")
    rounds = options.rounds or Chaos.ON_HOSTS

    enter_lab("tests.hosts.chaos")
    (ROOT / "build").mkdir(exist_ok=True)  # Unlike /tmp, it is the same folder on every host.
    keys, calendar = Keys.draw(), bills.Calendar(ROOT / "build/chaos-clock")
    env = {"WARMFLEET_API_KEYS": keys.entries, **calendar.env}
    with Lab(env, workers=3, dtype="float32") as lab, Prometheus(lab, keys.metrics) as prometheus:
        chaos = Chaos(lab, options.seed, num_kinds=40, num_clients=12, keys=keys, calendar=calendar)
        before = chaos.stats()["totals"]["prompt_tokens"]
        chaos.run(rounds, min_requests=225 * len(rounds))
        total = chaos.stats()["totals"]["prompt_tokens"]
        wait_until(lambda: prometheus.query("vllm:prefix_cache_queries_total") == [total])
        assert prometheus.query("resets(vllm:prefix_cache_queries_total[2h])") == [0]
        if {"kill_redis", "freeze_redis"} & set(rounds):
            assert prometheus.query("max_over_time(warmfleet:ledger_stale[2h])") == [1]
        print(
            f"Prometheus saw {total - before} prompt tokens and no dip; "
            f"completed responses told of {chaos.told['prompt_tokens']}."
        )
        for (day, tenant), counts in chaos.bill().items():
            print(day, tenant, dict(counts))


if __name__ == "__main__":
    main()
