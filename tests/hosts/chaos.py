"""`make chaos`: real traffic while parts fail, held to an undisturbed run and to the ledger.

Each fault has a round of its own: traffic starts, the fault strikes, the cluster recovers, traffic
ends, and then every text, the totals, the blocks and the index are checked.
"""

import json
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from random import Random
from threading import Event

import httpx

from tests.harness import wait_until
from tests.live.traffic import words

COUNTS = ("requests", "prompt_tokens", "cached_tokens", "output_tokens")
MAX_TOKENS = 16


class Chaos:
    ON_ONE_MACHINE = (
        *("kill_worker", "freeze_worker", "kill_router"),
        *("kill_redis", "freeze_redis", "empty_redis"),
    )
    ON_HOSTS = (*ON_ONE_MACHINE, "cut_host_off", "scale", "redeploy")

    def __init__(self, cluster, seed, num_kinds, num_clients):
        self.cluster, self.random, self.num_clients = cluster, Random(seed), num_clients
        self.http = httpx.Client(base_url=cluster.url, timeout=600)
        self.told = Counter()  # By all completed responses.
        self.num_cut = 0
        stats = self.stats()
        self.size = (len(stats["workers"]), len(stats["routers"]))
        self.kinds = [self._make_request(f"{seed} {number}") for number in range(num_kinds)]
        self.expected = [self._send(body)[0] for body in self.kinds]

    def run(self, faults, min_requests):
        for fault in self.random.sample(faults, len(faults)):
            started_s = time.monotonic()
            self._round(fault, -(-min_requests // len(faults)))
            print(
                f"{fault}: passed in {time.monotonic() - started_s:.0f} s; "
                f"{self.told['requests']} requests so far, {self.num_cut} cut with their router",
                flush=True,
            )

    def stats(self):
        """A scrape's own connection may be cut too."""

        def get():
            with suppress(httpx.HTTPError):
                return self.http.get("/stats", timeout=5).raise_for_status().json()

        return wait_until(get, 120)

    def kill_worker(self):
        self._lose("workers", self._busy_worker(), "KILL")

    def freeze_worker(self):
        worker = self._busy_worker()
        self._lose("workers", worker, "STOP")
        self.cluster.signal(worker, "CONT")

    def kill_router(self):
        self._lose("routers", self.random.choice(self.stats()["routers"]), "KILL")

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

    def cut_host_off(self):
        nodes = {worker["node"] for worker in self.stats()["workers"]} - {self.cluster.head}
        self.cluster.cut_off(self.random.choice(sorted(nodes)), seconds=8)

    def scale(self):
        for workers in (self.size[0] - 1, self.size[0]):
            self.cluster.deploy(num_workers=workers)
            wait_until(lambda workers=workers: len(self.stats()["workers"]) == workers, 600)

    def redeploy(self):
        def ids():
            stats = self.stats()
            return {process["id"] for process in stats["workers"] + stats["routers"]}

        old = ids()
        self.cluster.deploy(max_running=self.random.randrange(64, 256))
        wait_until(lambda: not old & ids(), 900)

    def _round(self, fault, min_requests):
        before, told_before, done = self.stats()["totals"], self.told.copy(), Event()
        results = []

        def client(seed):
            random = Random(seed)
            while not done.is_set():
                number = random.randrange(len(self.kinds))
                try:
                    results.append((number, *self._send(self.kinds[number])))
                except (httpx.HTTPError, EOFError) as error:
                    results.append((number, error, None))

        with ThreadPoolExecutor(self.num_clients) as pool:
            clients = [pool.submit(client, self.random.random()) for _ in range(self.num_clients)]
            try:
                wait_until(lambda: results, 120)
                getattr(self, fault)()
                wait_until(self._is_whole, 600)
                wait_until(lambda: len(results) >= min_requests, 600)
            finally:
                done.set()
        for finished in clients:
            finished.result()
        cut = [texts for _, texts, usage in results if usage is None]
        assert len(cut) <= (self.num_clients if fault == "kill_router" else 0), (fault, cut)
        assert all(isinstance(error, httpx.TransportError | EOFError) for error in cut), cut
        self.num_cut += len(cut)
        for number, texts, usage in results:
            if usage:
                assert texts == self.expected[number], (fault, texts, self.expected[number])
                self.told.update(usage)
        self._check_books(before, self.told - told_before, len(cut))

    def _check_books(self, before, told, num_cut):
        def is_settled():
            keys = ("num_running", "num_waiting", "held_blocks", "booked")
            rows = [row for _ in range(2 * self.size[1]) for row in self.stats()["workers"]]
            return all(row["index_agrees"] and not any(row[key] for key in keys) for row in rows)

        wait_until(is_settled, 5, "no block to be held, and the index to agree")
        after = self.stats()["totals"]
        longest = max(len(body["prompt"]) for body in self.kinds)
        for name, most in zip(COUNTS, (1, longest, longest, 2 * MAX_TOKENS), strict=True):
            untold = after[name] - before[name] - told[name]
            assert 0 <= untold <= num_cut * most, f"{name} is off by {untold}"

    def _make_request(self, seed):
        random = Random(seed)
        return {
            "prompt": f"{words(random.randrange(3), 40)}. Once upon a time, {words(seed, 20)}",
            "max_tokens": MAX_TOKENS,
            "ignore_eos": True,
            "n": random.choice([1, 1, 1, 2]),
            "temperature": random.choice([0, 0.8]),
            "seed": random.randrange(1000),
            "stream": True,
            "stream_options": {"include_usage": True},
        }

    def _send(self, body):
        texts = [""] * body["n"]
        with self.http.stream("POST", "/v1/completions", json=body) as response:
            if response.is_server_error and "json" not in response.headers.get("content-type", ""):
                raise EOFError  # A proxy's word for a router that died. Our own errors are JSON.
            response.raise_for_status()
            for line in filter(None, response.iter_lines()):
                chunk = json.loads(line.removeprefix("data: "))
                assert "error" not in chunk, chunk
                for choice in chunk["choices"]:
                    texts[choice["index"]] += choice["text"]
                if usage := chunk.get("usage"):
                    hit = usage["prompt_tokens_details"]["cached_tokens"]
                    values = (1, usage["prompt_tokens"], hit, usage["completion_tokens"])
                    return texts, dict(zip(COUNTS, values, strict=True))
        raise EOFError

    def _busy_worker(self):
        return max(self.stats()["workers"], key=lambda worker: worker["num_running"])

    def _lose(self, kind, process, signal_name):
        self.cluster.signal(process, signal_name)
        wait_until(lambda: process["id"] not in {other["id"] for other in self.stats()[kind]}, 60)

    def _stay_stale(self):
        wait_until(lambda: self.stats()["ledger_stale"])
        time.sleep(4)

    def _is_whole(self):
        views = [self.stats() for _ in range(2 * self.size[1])]
        sizes = {(len(stats["workers"]), len(stats["routers"])) for stats in views}
        return sizes == {self.size} and not any(stats["ledger_stale"] for stats in views)


def main():
    from tests.hosts.lab import Lab, Prometheus, enter_lab

    enter_lab("tests.hosts.chaos")
    with Lab(workers=3, dtype="float32") as lab, Prometheus(lab) as prometheus:
        chaos = Chaos(lab, seed=0, num_kinds=40, num_clients=12)
        before = chaos.stats()["totals"]["prompt_tokens"]
        chaos.run(Chaos.ON_HOSTS, min_requests=2000)
        total = chaos.stats()["totals"]["prompt_tokens"]
        wait_until(lambda: prometheus.query("vllm:prefix_cache_queries_total") == [total])
        resets = prometheus.query("resets(vllm:prefix_cache_queries_total[2h])")
        assert resets == [0] and prometheus.query("max_over_time(warmfleet:ledger_stale[2h])") == [
            1
        ]
        print(
            f"Prometheus saw {total - before} prompt tokens and no dip; "
            f"completed responses told of {chaos.told['prompt_tokens']}."
        )


if __name__ == "__main__":
    main()
