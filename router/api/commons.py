"""What the requests of one router share, its threads and its memory, and one request's part."""

import asyncio
import os
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from secrets import token_bytes
from typing import Any

from warmfleet.router.api.access import AccessEntry
from warmfleet.router.api.limits import MAX_MEMORY_BYTES
from warmfleet.router.api.memory import MemoryBudget, MemoryLease
from warmfleet.router.api.tenants import ANYONE
from warmfleet.router.backend import Refusal
from warmfleet.router.threads import FairThreads, Result

INLINE_BYTES = 2048  # A longer prompt is tokenized on a thread, so that streams keep flowing.
INLINE_JSON_BYTES = 8192
SHORT_BYTES = 2**16  # Up to here, a request has threads that no longer one can occupy.
REQUEST_BYTES = 2**15  # What a request holds whatever its size: its connection, tasks and frames.
# The event loop gives up the GIL at each system call, and waits this long to take it back from a
# busy thread. At Python's 5 ms, that alone would make a short request ten times slower.
SWITCH_INTERVAL_S = 0.0002


class Commons:
    def __init__(
        self,
        fairness: bool = True,
        secret: bytes | None = None,
        max_memory_bytes: int = MAX_MEMORY_BYTES,
    ) -> None:
        sys.setswitchinterval(min(sys.getswitchinterval(), SWITCH_INTERVAL_S))
        num_shared = min(max((os.cpu_count() or 1) // 2, 1), 4)
        self.short_work = FairThreads("short", num_shared, fairness)
        self.long_work = FairThreads("long", num_shared, fairness)
        # A small schema can be slow to compile, and must not hold up a prompt's tokenizing.
        self.grammars = FairThreads("grammar", num_shared, fairness)
        self.memory = MemoryBudget(max_memory_bytes, fairness)
        self.upload_turns: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)  # By tenant
        self.secret = secret or token_bytes(32)


class Portion:
    """One request's use of the commons. It must be closed."""

    def __init__(
        self, commons: Commons, entry: AccessEntry, on_loss: Callable[[Refusal], None]
    ) -> None:
        self._commons = commons
        self._entry = entry
        self._on_loss = on_loss
        self._size = 0  # In bytes. It decides where the request's work runs.
        self._lease: MemoryLease | None = None
        self._held: dict[str, int] = {}

    @property
    def is_large(self) -> bool:
        return self._size > INLINE_BYTES

    def expect(self, num_bytes: int) -> None:
        """The request's work will be like that of a body of this size, or a larger one."""
        self._size = max(self._size, num_bytes)

    async def compute(self, function: Callable[..., Result], /, *arguments: Any) -> Result:
        """Do work that grows with the request's size."""
        if not self.is_large:
            return function(*arguments)
        commons = self._commons
        threads = commons.short_work if self._size <= SHORT_BYTES else commons.long_work
        return await self._run_on(threads, function, arguments)

    async def translate(self, function: Callable[..., Result], /, *arguments: Any) -> Result:
        """Like `compute`, for the far lighter work of reading and reshaping JSON."""
        if self._size <= INLINE_JSON_BYTES:
            return function(*arguments)
        return await self.compute(function, *arguments)

    async def compile(self, function: Callable[..., Result], /, *arguments: Any) -> Result:
        """Write a grammar and try it out."""
        return await self._run_on(self._commons.grammars, function, arguments)

    async def take_upload_turn(self) -> None:
        """However many bodies a tenant sends, a pass of the event loop reads one part of one."""
        async with self._commons.upload_turns[(self._entry.caller or ANYONE).tenant]:
            await asyncio.sleep(0)

    def hold(self, purpose: str, num_bytes: int) -> None:
        """Say how much memory the request now holds for one purpose. May refuse."""
        change = num_bytes - self._held.get(purpose, 0)
        self._held[purpose] = num_bytes
        if self._lease is None:
            self._lease = self._commons.memory.lease(self._entry.caller or ANYONE, self._on_loss)
            change += REQUEST_BYTES
        self._lease.add(change)

    def hold_more(self, purpose: str, num_bytes: int) -> None:
        self.hold(purpose, self._held.get(purpose, 0) + num_bytes)

    def close(self) -> None:
        if self._lease is not None:
            self._lease.close()

    async def _run_on(
        self, threads: FairThreads, function: Callable[..., Result], arguments: tuple[Any, ...]
    ) -> Result:
        entry, asked_s = self._entry, time.monotonic()
        caller, began_s = entry.caller or ANYONE, None

        def work() -> Result:
            nonlocal began_s
            began_s = time.monotonic()
            return function(*arguments)

        try:
            return await threads.run(caller.tenant, caller.weight, entry.arrived_s, work)
        finally:
            entry.thread_wait_s += (began_s or time.monotonic()) - asked_s
