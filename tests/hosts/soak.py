"""`make soak`: many requests on a tiny model, with a fault in every round, and nothing may grow.

The rounds and their checks are those of `make chaos`. One router and one worker are spared, so that
they live through it all, and `flatness.py` holds them, Ray's processes, logs and Redis flat.
"""

import argparse
import json
import shutil
import socket
import string
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from random import Random

import redis
import torch

from tests.harness import ROOT
from tests.hosts import flatness, footprint
from tests.hosts.chaos import Chaos
from tests.hosts.client import completion
from tests.hosts.lab import Lab, enter_lab
from tests.tiny import save_character_tokenizer, save_tiny_model
from warmfleet.router.routing.index import EVICTED_HASHES
from warmfleet.worker.cache.conversations import MAX_VISITS

FOLDER = ROOT / "build/soak"
NUM_REQUESTS = 100_000
MIN_ROUND_REQUESTS = 1500
MIN_SAMPLES = 8  # Fewer may leave a quarter of the run with none.
CHARACTERS = string.ascii_letters + string.digits + string.punctuation + " \n"
MAX_TOKENS = 6
TIE = 1e-3
BLOCK_SIZE = 16
FILLING_BATCH = 4  # Each request is one entry, and a router's spare records hold about 7,000.


class Soak(Chaos):
    FAULTS = (
        *Chaos.ON_ONE_MACHINE,
        *("freeze_router", "make_redis_read_only", "kill_router_without_redis"),
    )

    def __init__(self, lab, seed, model, tokenizer):
        self._model, self._tokenizer, self._greedy_texts = model, tokenizer, {}
        super().__init__(lab, seed, num_kinds=200, num_clients=24)
        for body, texts in zip(self.kinds, self.expected, strict=True):
            if body["temperature"] == 0:
                assert set(texts) == {self._greedy_texts[body["prompt"]]}, "transformers differs"
        # All prompts end alike, so this shows that a text depends on the KV of what came before.
        assert len({texts[0] for texts in self.expected}) > len(self.kinds) / 2
        stats = self.stats()
        self.spared = {stats["workers"][0]["id"], stats["routers"][0]["id"]}
        self.redis = redis.Redis(lab.head, 6380, password=lab.redis_password)
        self.struck = Counter()
        self._started = self.ids("workers") | self.ids("routers")
        self._num_sent = 0

    def fill_tables(self):
        """Fill each worker's record of prompts, and each router's of evictions and spare records.

        The rounds alone would take most of the soak to do it, and until then they look like leaks.
        """
        num_prompts = MAX_VISITS * self.size[0]
        length = BLOCK_SIZE * (2 * EVICTED_HASHES // num_prompts + 1) + 1

        def send_batch(seed):
            random = Random(f"filling {seed}")
            prompts = [_text(random, length) for _ in range(FILLING_BATCH)]
            body = completion(prompts, 1, temperature=0, stream=False)
            self.http.post("/v1/completions", json=body, timeout=60).raise_for_status()

        started_s = time.monotonic()
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(send_batch, range(num_prompts // FILLING_BATCH)))
        print(f"{num_prompts} prompts fill the tables: {time.monotonic() - started_s:.0f} s")

    def soak(self, num_requests):
        """Return a sample of the footprint from the end of each round."""
        samples = []
        while self.told["requests"] < num_requests:
            for fault in self.random.sample(self.FAULTS, len(self.FAULTS)):
                # Emptying Redis would hide its growth, so the second half only ends with that.
                is_late = self.told["requests"] > num_requests * 0.4
                if self.told["requests"] < num_requests and not (
                    fault == "empty_redis" and is_late
                ):
                    self.round(fault, MIN_ROUND_REQUESTS)
                    samples.append(self._sample())
                    (FOLDER / "footprint.json").write_text(json.dumps(samples))
        self.round("empty_redis", MIN_ROUND_REQUESTS)
        return samples

    def round(self, fault, min_requests):
        super().round(fault, min_requests)
        self.struck[fault] += 1

    def kill_router(self, unsaved_s=0.5):
        """With the cores this busy, Redis may take longer to store a booking than a reply waits."""
        super().kill_router(unsaved_s)

    def kill_router_without_redis(self):
        self.cluster.kill_redis()
        self._stay_stale()
        self.kill_router(unsaved_s=3)
        self.cluster.start_redis()

    def freeze_router(self):
        """Serve would replace a router that stayed frozen for ten seconds."""
        router = self.random.choice(self._victims("routers"))
        self.cluster.signal(router, "STOP")
        time.sleep(3)
        self.cluster.signal(router, "CONT")

    def make_redis_read_only(self):
        """Make it the replica of a primary that never answers, as a failover may."""
        with socket.create_server((socket.gethostname(), 0)) as primary:
            self.redis.replicaof(*primary.getsockname())
            self._stay_stale()
            self.redis.replicaof("NO", "ONE")

    def _sample(self):
        stats = self.stats()
        replicas = stats["workers"] + stats["routers"]
        assert self.spared <= {it["id"] for it in replicas}, "a spared replica was lost"
        self._started |= {it["id"] for it in replicas}
        return footprint.sample(self.redis, stats, self.told["requests"], self._started)

    def _make_request(self, seed):
        """A question about one of a few documents. Most are greedy, with no near tie."""
        random = Random(seed)
        while True:
            document = _text(Random(random.randrange(4)), 288)
            prompt = f"{document}{_text(random, random.randrange(100, 400))} Answer:"
            if text := self._ask_transformers(prompt):
                self._greedy_texts[prompt] = text
                return completion(
                    prompt,
                    MAX_TOKENS,
                    n=random.choice([1] * 7 + [2]),
                    temperature=random.choice([0] * 9 + [0.8]),
                    seed=random.randrange(1000),
                    stream=random.random() < 0.75,
                )

    @torch.inference_mode()
    def _ask_transformers(self, prompt):
        """The greedy text, unless two tokens so nearly tie that rounding may choose either."""
        tokens = self._tokenizer.encode(prompt).ids
        for _ in range(MAX_TOKENS):
            best = self._model(torch.tensor([tokens])).logits[0, -1].topk(2)
            if best.values[0] - best.values[1] < TIE:
                return None
            tokens.append(best.indices[0].item())
        return self._tokenizer.decode(tokens[-MAX_TOKENS:])

    def _vary(self, body, random):
        """A new salt makes every block new to the cluster, so hashes never stop coming."""
        self._num_sent += 1
        return body | {"cache_salt": str(self._num_sent // 100)}


def _text(random, length):
    return "".join(random.choices(CHARACTERS, k=length))


def main():
    parser = argparse.ArgumentParser(prog="make soak ARGS=", description=__doc__)
    parser.add_argument("requests", nargs="?", type=int, default=NUM_REQUESTS)
    parser.add_argument("--seed", type=int, default=0, help="draws the faults and the victims")
    options = parser.parse_args()
    if options.requests < 1:
        parser.error("the number of requests must be at least 1.")

    enter_lab("tests.hosts.soak")
    shutil.rmtree(FOLDER, ignore_errors=True)
    torch.set_num_threads(1)
    model = save_tiny_model(FOLDER / "model", vocab_size=len(CHARACTERS))
    tokenizer = save_character_tokenizer(FOLDER / "model", CHARACTERS)
    settings = {"model": str(FOLDER / "model"), "workers": 3, "cache_tokens": 16384}
    with Lab(env=flatness.SMALL_LOGS, **settings) as lab:
        try:
            soak = Soak(lab, options.seed, model, tokenizer)
            soak.fill_tables()
            before, started_s = soak.stats()["totals"], time.monotonic()
            samples = soak.soak(options.requests)
            after, elapsed_s = soak.stats()["totals"], time.monotonic() - started_s
        finally:
            footprint.save_logs(FOLDER / "logs")

    print(f"\n{soak.struck.total()} faults in {elapsed_s:.0f} s: {dict(soak.struck)}")
    print(f"{soak.told['requests']} requests ended whole, and {soak.num_cut} were cut.")
    for name, told in soak.told.items():
        print(f"{name}: {after[name] - before[name]} in the totals, {told} told to clients")
    print(f"{after['failovers']} failovers; prompt tokens by source: {after['sources']}\n")
    if len(samples) < MIN_SAMPLES:
        print(f"SKIPPED: flatness needs {MIN_SAMPLES} rounds, and there were {len(samples)}.")
        return
    rows = flatness.judge(samples)
    print(flatness.table(rows))
    assert all(row.is_flat for row in rows), "something has grown: see the table"


if __name__ == "__main__":
    main()
