"""A worker's end of its links: takes requests from routers, and sends each its share of a step."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count
from typing import Any

from warmfleet.cluster.link.connection import (
    HEARTBEAT_S,
    LINK_ERRORS,
    Address,
    Credentials,
    Link,
    LinkRefused,
    Process,
)
from warmfleet.cluster.link.packing import unpack_request
from warmfleet.cluster.store.client import Store
from warmfleet.cluster.store.index_store import IndexPublisher
from warmfleet.cluster.worker_side.engine_thread import EngineThread
from warmfleet.cluster.worker_side.transfer import Prefix, Transfers
from warmfleet.router.counting.ledger import Record, merge
from warmfleet.worker.engine import Engine
from warmfleet.worker.protocol import CacheEvents, Failure, Load, Progress, Request

log = logging.getLogger(__name__)

_ROUTER_SILENT_BEATS = 120
_HAND_OVER_TIMEOUT_S = 10.0
_MIN_PULL_TIMEOUT_S = 2.0


@dataclass(eq=False)
class _LinkedRouter:
    link: Link
    process: Process
    request_ids: dict[int, int] = field(default_factory=dict)  # The router's ids, to ours.


@dataclass
class _Open:
    router: _LinkedRouter
    their_id: int
    choices: set[int]
    pull: asyncio.Task[None] | None = None


def _no_news() -> tuple[Progress, list[int]]:
    return Progress([], [], [], [], []), []


class WorkerServer:
    """Owns a worker's links, the thread of its engine, and which router asked for each request.

    News goes only to that router, and when a router's link closes, its requests are aborted.
    """

    def __init__(self, process: Process, device: str, credentials: Credentials, store: Store):
        self.process = process
        self.load = Load()
        self._device = device
        self._credentials = credentials
        self._engine = EngineThread(self._report, self.close)
        self._index = IndexPublisher(store, process.id)
        self._routers: list[_LinkedRouter] = []
        self._open: dict[int, _Open] = {}
        self._request_ids = count()
        self._records: dict[str, Record] = {}
        self._peers: Sequence[Address] = ()
        self._num_resets = 0
        self._draining = False
        self._fleet_was_whole = False

    async def start(self, build: Callable[[], Engine], host: str) -> None:
        engine = await self._engine.start(build)
        self.capacity = engine.capacity
        self._transfers = Transfers(self._engine, self.capacity, engine.layout, self._credentials)
        self._server = await asyncio.start_server(self._accept, host, 0)
        self.address: Address = (host, self._server.sockets[0].getsockname()[1])
        self._tasks = [asyncio.create_task(job) for job in (self._beat(), self._index.run())]

    @property
    def num_routers(self) -> int:
        return len(self._routers)

    def check_health(self) -> None:
        if failure := self._engine.failure:
            self.close()
            raise RuntimeError("the engine has stopped") from failure

    async def drain(self, timeout_s: float) -> None:
        """Take no more work, give the cache to peers, and send back what outlasts `timeout_s`."""
        if self._server.is_serving():
            self._draining = True
            self._send_status()
            await asyncio.sleep(HEARTBEAT_S)  # Routers answer with the peers that stay.
            await self._hand_over()
            if self._open:
                with suppress(TimeoutError):
                    async with asyncio.timeout(timeout_s):
                        while self._open:
                            await asyncio.sleep(0.05)
                await self._hand_over()  # What those requests added.
            for request_id in list(self._open):
                self._send_back(request_id)
            await asyncio.sleep(HEARTBEAT_S)
        self.close()

    def close(self) -> None:
        self._server.close()
        self._engine.stop()
        for task in self._tasks:
            task.cancel()
        for router in self._routers:
            router.link.close()

    async def _hand_over(self) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(_HAND_OVER_TIMEOUT_S):
                await self._transfers.hand_over(self.address, self._peers)

    async def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        link = Link(reader, writer)
        try:
            await link.shake_hands(self._credentials, b"worker", b"caller")
            purpose, *details = await link.receive()
            if purpose == "pull":
                await self._transfers.serve_pull(link, *details)
            elif purpose == "adopt":
                await self._transfers.serve_adopt(link, *details)
            else:
                await self._serve_router(_LinkedRouter(link, Process(*details)))
        except LinkRefused as error:
            log.warning("Refused a link: %s", error)
        except LINK_ERRORS:
            pass
        finally:
            link.close()

    async def _serve_router(self, router: _LinkedRouter) -> None:
        self._routers.append(router)
        router.link.send(self.process, self._device, self.capacity)
        self._send_status()
        try:
            while True:
                await self._obey(router, await router.link.receive())
        finally:
            self._routers.remove(router)
            for request_id in list(router.request_ids.values()):
                self._abort(request_id, None)

    async def _obey(self, router: _LinkedRouter, message: tuple[Any, ...]) -> None:
        match message:
            case ("submit", fields, holder, pull_blocks):
                self._submit(router, unpack_request(fields), holder, pull_blocks)
            case ("abort", their_id, choice) if their_id in router.request_ids:
                self._abort(router.request_ids[their_id], choice)
            case ("pause", their_id, paused) if their_id in router.request_ids:
                request_id = router.request_ids[their_id]
                self._engine.post(lambda engine: engine.pause(request_id, paused))
            case ("beat", fleet_was_whole):
                self._fleet_was_whole |= fleet_was_whole
            case ("peers", peers):
                self._peers = peers
            case ("reset", call_id):
                await self._engine.call(lambda engine: engine.reset_cache())
                self._num_resets += 1
                self._send_status()
                router.link.send("reply", call_id, None)
            case ("records", call_id, records):
                merge(self._records, {name: Record(*fields) for name, fields in records.items()})
                router.link.send("reply", call_id, self._records)

    def _submit(
        self, router: _LinkedRouter, request: Request, holder: Address | None, pull_blocks: int
    ) -> None:
        their_id, request = request.id, request._replace(id=next(self._request_ids))
        router.request_ids[their_id] = request.id
        entry = _Open(router, their_id, {choice.number for choice in request.choices})
        self._open[request.id] = entry
        if self._draining:
            self._send_back(request.id)
        elif holder:
            entry.pull = asyncio.create_task(self._pull_and_submit(request, holder, pull_blocks))
        else:
            self._engine.submit(request)

    async def _pull_and_submit(self, request: Request, holder: Address, num_blocks: int) -> None:
        tokens = request.tokens[: num_blocks * self.capacity.block_size]
        prefix = Prefix(request.root, tokens, request.hashes[:num_blocks])
        # Waiting longer than the computation would take gains nothing.
        compute_s = len(tokens) / (self.load.prefill_tokens_per_s or float("inf"))
        await self._transfers.pull(holder, prefix, request.id, max(compute_s, _MIN_PULL_TIMEOUT_S))
        entry = self._open[request.id]
        choices = [choice for choice in request.choices if choice.number in entry.choices]
        entry.pull = None
        self._engine.submit(request._replace(choices=choices))

    def _abort(self, request_id: int, choice: int | None) -> None:
        self._end(request_id, choice)
        self._engine.post(lambda engine: engine.abort(request_id, choice))

    def _end(self, request_id: int, choice: int | None) -> None:
        """Note that one choice, or with None the whole request, is over."""
        entry = self._open[request_id]
        entry.choices -= entry.choices if choice is None else {choice}
        if not entry.choices:
            del self._open[request_id], entry.router.request_ids[entry.their_id]
            if entry.pull:
                entry.pull.cancel()

    def _send_back(self, request_id: int) -> None:
        entry = self._open[request_id]
        progress, received = _no_news()
        progress.failures.append(Failure(entry.their_id, "draining", "the worker is leaving"))
        entry.router.link.send("step", self.load, received, progress)
        self._abort(request_id, None)

    def _report(self, step: Progress, load: Load, events: CacheEvents, received: list[int]) -> None:
        self.load = load._replace(pull_tokens_per_s=self._transfers.rate.per_s)
        self._index.add(events)
        news: defaultdict[_LinkedRouter, tuple[Any, list[int]]] = defaultdict(_no_news)
        for request_id in received:
            if entry := self._open.get(request_id):
                news[entry.router][1].append(entry.their_id)
        for kind, items in enumerate(step):
            for request_id, *rest in items:  # type: ignore[attr-defined]
                if entry := self._open.get(request_id):
                    news[entry.router][0][kind].append((entry.their_id, *rest))
        for router in self._routers:
            progress, their_ids = news[router]
            router.link.send("step", self.load, their_ids, progress)
        for output in step.outputs:
            if output.finish and output.request_id in self._open:
                self._end(output.request_id, output.choice)
        for failure in step.failures:
            if failure.request_id in self._open:
                self._end(failure.request_id, None)

    def _send_status(self) -> None:
        routers = [router.process for router in self._routers]
        status = (self._draining, self._fleet_was_whole, self._num_resets, self._index.digest)
        for router in self._routers:
            router.link.send("status", *status, routers)

    async def _beat(self) -> None:
        while True:
            await asyncio.sleep(HEARTBEAT_S)
            self._send_status()
            for router in self._routers:
                router.link.silent_beats += 1
                if router.link.silent_beats > _ROUTER_SILENT_BEATS:
                    router.link.close()
