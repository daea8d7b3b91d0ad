"""The limits on a key, and what the key has used of them.

A limit for each minute is a leaky bucket: use adds to it, and it drains by the limit in a minute.
One worker keeps the meters for all routers, which ask it before they run a limited key's request.
Each router also keeps the last reading, to decide by when no worker answers, and to start the
meter of a worker that takes over.
"""

from collections.abc import Iterable
from typing import Literal, NamedTuple

RUNNING_LEASE_S = 2.0  # A router's running requests stop counting this long after its last word.


class Limits(NamedTuple):
    """None is no limit."""

    max_running: int | None = None
    requests_per_minute: int | None = None
    tokens_per_minute: int | None = None


class Use(NamedTuple):
    running: int = 0
    requests: float = 0.0
    tokens: float = 0.0


class Spending(NamedTuple):
    """One router's word on one key."""

    key_id: str
    limits: Limits
    own: Use  # Its requests that run now, and what it has charged since its last word.
    known: Use  # The key's use before that, as far as the router knows.


class Obstacle(NamedTuple):
    limit: Literal["max_running", "requests_per_minute", "tokens_per_minute"]
    wait_s: float  # Until the request would pass, if nothing else is charged.


def find_obstacle(limits: Limits, use: Use, num_tokens: int) -> Obstacle | None:
    """The limit that holds one more request back the longest, if any does.

    A prompt above the whole limit passes once the bucket is empty, or it could never be served.
    """
    obstacles = []
    if limits.max_running and use.running >= limits.max_running:
        obstacles.append(Obstacle("max_running", 1.0))
    if (most := limits.requests_per_minute) and (over := use.requests + 1 - most) > 0:
        obstacles.append(Obstacle("requests_per_minute", 60 * over / most))
    if (most := limits.tokens_per_minute) and (
        over := use.tokens + min(num_tokens, most) - most
    ) > 0:
        obstacles.append(Obstacle("tokens_per_minute", 60 * over / most))
    return max(obstacles, key=lambda obstacle: obstacle.wait_s, default=None)


class Meter:
    """One key's two buckets, and the requests that each router runs for it."""

    def __init__(self, limits: Limits, use: Use, now_s: float) -> None:
        self.limits = limits
        self._requests, self._tokens, self._drained_s = use.requests, use.tokens, now_s
        self._running: dict[str, tuple[int, float]] = {}  # By router, with the lease's end.

    def read(self, now_s: float) -> Use:
        minutes, self._drained_s = (now_s - self._drained_s) / 60, now_s
        self._requests = _drain(self._requests, self.limits.requests_per_minute, minutes)
        self._tokens = _drain(self._tokens, self.limits.tokens_per_minute, minutes)
        self._running = {name: it for name, it in self._running.items() if it[1] > now_s}
        return Use(sum(count for count, _ in self._running.values()), self._requests, self._tokens)

    def add(self, router_id: str, own: Use, now_s: float) -> None:
        """Take a router's running requests as they stand, and its charges on top of the rest."""
        self.read(now_s)
        self._running[router_id] = own.running, now_s + RUNNING_LEASE_S
        self._requests += own.requests
        self._tokens = max(self._tokens + own.tokens, 0)  # A refund is negative.


def _drain(level: float, per_minute: int | None, minutes: float) -> float:
    return max(level - per_minute * minutes, 0) if per_minute else 0


class Meters:
    """Owns the meters of the keys that have lately been used, on the worker that keeps them."""

    def __init__(self) -> None:
        self._meters: dict[str, Meter] = {}

    def note(self, router_id: str, spendings: Iterable[Spending], now_s: float) -> None:
        for key_id, limits, own, known in spendings:
            if key_id not in self._meters:
                self._meters[key_id] = Meter(limits, known, now_s)
            meter = self._meters[key_id]
            meter.add(router_id, own, now_s)
            meter.limits = limits

    def charge(self, router_id: str, spending: Spending, num_tokens: int, now_s: float) -> Use:
        """Charge one more request unless it meets an obstacle, and return the use before it."""
        self.note(router_id, [spending], now_s)
        meter = self._meters[spending.key_id]
        use = meter.read(now_s)
        if not find_obstacle(spending.limits, use, num_tokens):
            meter.add(router_id, Use(spending.own.running + 1, 1, num_tokens), now_s)
        return use

    def forget_idle(self, now_s: float) -> None:
        self._meters = {key: it for key, it in self._meters.items() if any(it.read(now_s))}
