"""A router's side of its callers' accounts: their keys' limits, their refusals and their usage.

`router/counting/quotas.py` says how limits hold over all routers. Redis has no part in it.
"""

import asyncio
from collections.abc import Callable, Mapping
from functools import partial

from warmfleet.cluster.link.messages import Charge, Spent
from warmfleet.cluster.router_side.books import Books
from warmfleet.cluster.router_side.dispatcher import QUIET_AFTER_BEATS, Dispatcher
from warmfleet.cluster.router_side.links import WorkerLinks
from warmfleet.cluster.router_side.worker_client import WorkerClient
from warmfleet.router.api.tenants import Caller
from warmfleet.router.counting.quotas import (
    RUNNING_LEASE_S,
    Limits,
    Meter,
    Spending,
    Use,
    find_obstacle,
)
from warmfleet.router.counting.rate_limits import rate_limit_headers, rate_limit_refusal
from warmfleet.router.counting.stats import UsageReport

_ANSWER_WAIT_S = 0.25  # After this a router decides by its own last reading.


class _Account:
    """One limited key, as this router knows it."""

    def __init__(self, key_id: str, limits: Limits, now_s: float) -> None:
        self.key_id = key_id
        self.meter = Meter(limits, Use(), now_s)  # The last reading, and all that was told since.
        self.running = 0
        self.asking = 0  # Requests whose answer is on its way. They count as running meanwhile.
        self.requests = self.tokens = 0  # Charges that no worker has been told of.

    def read(self, now_s: float) -> Use:
        others, requests, tokens = self.meter.read(now_s)
        return Use(others + self.running, requests + self.requests, max(tokens + self.tokens, 0))

    def take_spending(self, now_s: float) -> Spending:
        own = Use(self.running + self.asking, self.requests, self.tokens)
        spending = Spending(self.key_id, self.meter.limits, own, self.meter.read(now_s))
        self.meter.add("self", own._replace(running=0), now_s)
        self.requests = self.tokens = 0
        return spending


class KeyPermit:
    """The `Permit` of a fleet. That of a key with no limits has no account."""

    def __init__(
        self,
        headers: Mapping[str, str],
        account: _Account | None = None,
        tell: Callable[[list[_Account]], None] = lambda _: None,
    ) -> None:
        self.headers = headers
        self._account, self._tell = account, tell

    def spend(self, num_tokens: int) -> None:
        if self._account:
            self._account.tokens += num_tokens

    def close(self, unused_tokens: int = 0) -> None:
        if account := self._account:
            self._account = None
            account.running -= 1
            account.tokens -= unused_tokens
            self._tell([account])


class FleetAccounts:
    """The `Accounts` of a fleet."""

    def __init__(self, dispatcher: Dispatcher, links: WorkerLinks, books: Books) -> None:
        self._ledger, self._clock = dispatcher.ledger, dispatcher.clock
        self._workers = dispatcher.workers
        self._links = links
        self._books = books
        self._accounts: dict[str, _Account] = {}

    def count_refusal(self, tenant: str | None, status: int) -> None:
        self._ledger.count(tenant or "", f"refused_{status}")

    async def usage(self, tenant: str | None, first: str | None, last: str | None) -> UsageReport:
        return await self._books.usage(tenant, first, last)

    async def admit(self, caller: Caller, num_tokens: int) -> KeyPermit:
        limits = Limits(caller.max_running, caller.requests_per_minute, caller.tokens_per_minute)
        if not any(limits):
            return KeyPermit({})
        key_id = caller.key_id or caller.namespace
        if key_id not in self._accounts:
            self._accounts[key_id] = _Account(key_id, limits, self._clock())
        account = self._accounts[key_id]
        account.meter.limits = limits
        use = await self._charge(account, limits, num_tokens)
        if limits.max_running and account.running < limits.max_running <= use.running:
            # The request's forerunner may have ended on another router, whose word came just after.
            use = await self._charge(account, limits, num_tokens)
        if obstacle := find_obstacle(limits, use, num_tokens):
            raise rate_limit_refusal(limits, use, obstacle)
        after = Use(use.running + 1, use.requests + 1, use.tokens + num_tokens)
        return KeyPermit(rate_limit_headers(limits, after), account, self._tell)

    async def run(self) -> None:
        """Renew the leases of running requests, and pass on their output tokens."""
        while True:
            await asyncio.sleep(RUNNING_LEASE_S / 4)
            now_s, accounts = self._clock(), self._accounts.items()
            self._accounts = {key: it for key, it in accounts if it.asking or any(it.read(now_s))}
            self._tell([account for account in self._accounts.values() if account.running])

    def _keeper(self) -> WorkerClient | None:
        """The worker that keeps the meters. Routers that hear the same workers agree on it."""
        heard = (it for it in self._workers.values() if it.silent_beats < QUIET_AFTER_BEATS)
        return min(heard, key=lambda worker: worker.id, default=None)

    def _tell(self, accounts: list[_Account]) -> None:
        spendings = [account.take_spending(self._clock()) for account in accounts]
        if spendings and (keeper := self._keeper()):
            keeper.link.send(Spent(spendings))

    async def _charge(self, account: _Account, limits: Limits, num_tokens: int) -> Use:
        """Charge a request unless it meets an obstacle, and return the key's use before it."""
        spending, answer = account.take_spending(self._clock()), None
        if keeper := self._keeper():
            account.asking += 1
            try:
                question = partial(Charge, spending=spending, num_tokens=num_tokens)
                answer = await self._links.ask(keeper, question, _ANSWER_WAIT_S)
            except asyncio.CancelledError:
                account.asking -= 1
                self._tell([account])
                raise
            account.asking -= 1
        now_s = self._clock()
        use = answer.use if answer and answer.use else account.read(now_s)
        if answer:
            account.meter = Meter(limits, use, now_s)
            account.meter.add("others", Use(use.running - spending.own.running), now_s)
        if not find_obstacle(limits, use, num_tokens):
            account.running += 1
            account.meter.add("self", Use(0, 1, num_tokens), now_s)
        elif spending.own.running > account.running:
            self._tell([account])  # It had counted requests that were then refused.
        return use
