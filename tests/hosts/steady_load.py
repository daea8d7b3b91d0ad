"""Clients that stream replies all through a restart, and hold the ledger to what they were told."""

import json
import os
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from threading import Event

import httpx

from tests.harness import wait_until
from tests.live.traffic import words

NUM_CLIENTS = 4


class SteadyLoad:
    def __init__(self, endpoint):
        self._endpoint, self._done = endpoint, Event()
        self._replies = []  # The time at which each ended, and its counts.
        self._failures = []  # A status, an error's name, or "cut" for a reply that had begun.

    def __enter__(self):
        self._before = self._endpoint.stats()["totals"]
        self._pool = ThreadPoolExecutor(NUM_CLIENTS)
        self._clients = [self._pool.submit(self._client, number) for number in range(NUM_CLIENTS)]
        self._await_replies()
        return self

    def __exit__(self, error, *_):
        try:
            if not error:
                self._await_replies()
        finally:
            self._done.set()
            for client in self._clients:
                client.result()

    def check(self):
        """Require that no reply was cut and that the totals are exact, and describe the pause."""
        assert "cut" not in self._failures, Counter(self._failures)
        told = sum((counts for _, counts in self._replies), Counter())
        stats = self._endpoint.stats()
        counted = {name: stats["totals"][name] - self._before[name] for name in told}
        assert counted == told and not stats["ledger_stale"], (counted, told)
        ends_s = sorted(end_s for end_s, _ in self._replies)
        pause_s = max(later - earlier for earlier, later in pairwise(ends_s))
        return (
            f"a pause of {pause_s:.0f} s, at a load average of {os.getloadavg()[1]:.1f}. "
            f"The totals equal what {len(ends_s)} replies told, and none was cut. "
            f"Turned away meanwhile: {dict(Counter(self._failures))}."
        )

    def _await_replies(self):
        wanted = len(self._replies) + 5 * NUM_CLIENTS
        wait_until(lambda: len(self._replies) >= wanted, 300, "replies")

    def _client(self, number):
        body = {"prompt": words(number, 60), "max_tokens": 16, "ignore_eos": True, "stream": True}
        body["stream_options"] = {"include_usage": True}
        while not self._done.is_set():
            if failure := self._send(body):
                self._failures.append(failure)
                time.sleep(0.5)

    def _send(self, body):
        url, has_begun = f"{self._endpoint.url}/v1/completions", False
        options = {"json": body, "headers": self._endpoint.headers, "timeout": 300}
        try:
            with httpx.stream("POST", url, **options) as response:
                if not response.is_success:
                    return response.status_code
                for line in response.iter_lines():
                    # A request that only waits for a worker gets a 200 too, and then comments.
                    has_begun = has_begun or '"choices"' in line
                    if line.startswith("data: {") and (usage := json.loads(line[6:]).get("usage")):
                        self._replies.append((time.monotonic(), _counts(usage)))
                        return None
        except httpx.TransportError as error:
            return "cut" if has_begun else type(error).__name__
        return "cut" if has_begun else "unanswered"


def _counts(usage):
    return Counter(
        requests=1,
        prompt_tokens=usage["prompt_tokens"],
        cached_tokens=usage["prompt_tokens_details"]["cached_tokens"],
        output_tokens=usage["completion_tokens"],
    )
