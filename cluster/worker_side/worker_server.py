"""A worker's end of its links: takes requests from routers, and sends each its share of a step."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress

from warmfleet.cluster.background import Background
from warmfleet.cluster.link import messages
from warmfleet.cluster.link.connection import (
    HANDSHAKE_TIMEOUT_S,
    HEARTBEAT_S,
    LINK_ERRORS,
    Credentials,
    Link,
)
from warmfleet.cluster.link.messages import Address, Done, LinkRefused, Process, Status, Welcome
from warmfleet.cluster.store.client import Store
from warmfleet.cluster.store.index_store import publish
from warmfleet.cluster.worker_side.disk.tier import DiskConfig, DiskTier
from warmfleet.cluster.worker_side.engine_thread import EngineThread
from warmfleet.cluster.worker_side.switchboard import LinkedRouter, Switchboard
from warmfleet.cluster.worker_side.transfer import Transfers, prefix_to_pull
from warmfleet.router.counting.quotas import Meters
from warmfleet.router.counting.records import RecordSet
from warmfleet.router.routing.announcements import IndexPublisher
from warmfleet.router.routing.rules import NO_ESTIMATE, RateEstimate
from warmfleet.worker.engine import Engine
from warmfleet.worker.protocol import CacheEvents, DiskUse, Load, Progress, Request

log = logging.getLogger(__name__)

_ROUTER_SILENT_BEATS = 120
_HAND_OVER_TIMEOUT_S = 10.0
_FLUSH_TIMEOUT_S = 5.0
_MIN_PULL_TIMEOUT_S = 2.0
_RESET_HEARD_TIMEOUT_S = 5.0  # A router that takes longer is frozen or cut off.


class WorkerServer:
    """Owns a worker's links, the thread of its engine and its tasks.

    When a router's link closes, its requests are aborted.
    """

    def __init__(
        self,
        process: Process,
        device: str,
        credentials: Credentials,
        store: Store,
        thread: type[EngineThread] = EngineThread,
    ) -> None:
        self.process = process
        self.load = Load()
        self._device = device
        self._credentials = credentials
        self._store = store
        self._tasks = Background()
        self._engine = thread(self._report, self.close)
        self._index = IndexPublisher(process.id)
        self._index_changed = asyncio.Event()
        self._board = Switchboard()
        self._routers = self._board.routers
        self._pulls: dict[int, asyncio.Task[None]] = {}  # By the request that waits for each.
        self._records = RecordSet()
        self._meters = Meters()
        self._peers: Sequence[Address] = ()
        self._disk: DiskTier | None = None
        self._draining = False
        self._fleet_was_whole = False

    async def start(
        self,
        build: Callable[[], Engine],
        host: str,
        estimate: Callable[[Engine], RateEstimate] | None = None,
        disk: DiskConfig | None = None,
    ) -> None:
        engine = await self._engine.start(build)
        self._estimate = estimate(engine) if estimate else NO_ESTIMATE
        self.capacity, self._state_blocks = engine.capacity, engine.state_blocks
        self._transfers = Transfers(
            self._engine, self.capacity, engine.layout, self._credentials, self._state_blocks
        )
        self._block_bytes = engine.block_bytes if engine.parcels or disk else 0
        if disk:
            self._disk = DiskTier(
                self._engine, engine, self._transfers.intake, disk, self.process.id
            )
            self._disk.planner.prefill_tokens_per_s = self._estimate.prefill_tokens_per_s
            self._transfers.disk = self._disk
            await self._disk.start(self._tasks)
        self._server = await asyncio.start_server(self._accept, host, 0)
        self.address: Address = (host, self._server.sockets[0].getsockname()[1])
        self._tasks.start(self._beat())
        self._tasks.start(publish(self._store, self._index, self._index_changed))

    @property
    def num_routers(self) -> int:
        return len(self._routers)

    def check_health(self) -> None:
        try:
            self._tasks.check_health()
            if failure := self._engine.failure:
                raise RuntimeError("the engine has stopped") from failure
        except RuntimeError:
            self.close()  # Routers move its requests at once.
            raise

    async def drain(self, timeout_s: float) -> None:
        """Take no more work, give the cache to peers, and send back what outlasts `timeout_s`."""
        requests = self._board.requests
        if self._server.is_serving():
            self._draining = True
            self._send_status()
            await asyncio.sleep(HEARTBEAT_S)  # Routers answer with the peers that stay.
            await self._hand_over()
            if requests:
                await _wait_until(lambda: not requests, timeout_s, every_s=0.05)
                await self._hand_over()  # What those requests added.
            for request_id in list(requests):
                self._send_back(request_id)
            await asyncio.sleep(HEARTBEAT_S)
            if self._disk:
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._disk.flush(), _FLUSH_TIMEOUT_S)
        self.close()

    def close(self) -> None:
        self._server.close()
        self._engine.stop()
        self._tasks.cancel()
        if self._disk:
            self._disk.close()

    async def _hand_over(self) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(_HAND_OVER_TIMEOUT_S):
                await self._transfers.hand_over(self.address, self._peers)

    # Links.

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        link = Link(reader, writer)
        self._tasks.start(self._serve(link)).add_done_callback(lambda _: link.close())

    async def _serve(self, link: Link) -> None:
        try:
            await link.shake_hands(self._credentials, b"worker", b"caller")
            async with asyncio.timeout(HANDSHAKE_TIMEOUT_S):
                opening = await link.receive(messages.OPENING)
            match opening:
                case messages.Hello(process):
                    await self._serve_router(link, LinkedRouter(link, process))
                case messages.Pull():
                    await self._transfers.serve_pull(link, opening)
                case messages.Adopt():
                    await self._transfers.serve_adopt(link, opening)
        except LinkRefused as error:
            log.warning("Refused a link: %s", error)
        except LINK_ERRORS:
            pass

    async def _serve_router(self, link: Link, router: LinkedRouter) -> None:
        self._routers.append(router)
        try:
            sizes = self.capacity, self._state_blocks
            link.send(
                Welcome(self.process, self._device, *sizes, self._estimate, self._block_bytes)
            )
            self._send_status()
            link.send(messages.StepNews(self.load, [], Progress([], [], [], [], [])))
            while True:
                self._obey(router, await link.receive(messages.FROM_ROUTER))
        finally:
            self._routers.remove(router)
            for request_id in list(router.request_ids.values()):
                self._abort(request_id, None)

    def _obey(self, router: LinkedRouter, message: messages.FromRouter) -> None:
        """An abort or a pause may cross the request's end, and is then too late to matter."""
        router.silent_beats = 0
        match message:
            case messages.Submit(request, holder, pull_blocks):
                self._submit(self._board.open(router, request), holder, pull_blocks)
            case messages.Abort(their_id, choice) if their_id in router.request_ids:
                self._abort(router.request_ids[their_id], choice)
            case messages.Pause(their_id, paused) if their_id in router.request_ids:
                request_id = router.request_ids[their_id]
                self._engine.post(lambda engine: engine.pause(request_id, paused))
            case messages.Beat(fleet_was_whole, last_reset):
                self._fleet_was_whole |= fleet_was_whole
                router.last_reset = last_reset
            case messages.Peers(addresses):
                self._peers = addresses
            case messages.Reset(call_id):
                self._engine.reset(lambda events: self._announce_reset(events, router, call_id))
            case messages.SwapRecords(call_id, records):
                self._records.add(records)
                router.exchange.incoming(records)
                router.link.send(Done(call_id, router.exchange.outgoing(self._records.records)))
            case messages.Spent(spendings):
                self._meters.note(router.process.id, spendings, self._engine.clock())
            case messages.Charge(call_id, spending, num_tokens):
                now_s = self._engine.clock()
                use = self._meters.charge(router.process.id, spending, num_tokens, now_s)
                router.link.send(Done(call_id, use=use))

    def _load_in_step(self) -> Load | None:
        if (glance := self._engine.glance()) is None:
            return None
        num_running, held_blocks = glance
        num_open = sum(len(request.choices) for request in self._board.requests.values())
        num_waiting = max(num_open - num_running, 0)
        return self.load._replace(
            num_running=num_running, num_waiting=num_waiting, held_blocks=held_blocks
        )

    def _send_status(self) -> None:
        index, routers = self._index, [router.process for router in self._routers]
        flags = self._draining, self._fleet_was_whole
        loads = self._load_in_step(), self._disk.planner.use if self._disk else DiskUse()
        status = Status(*flags, index.last_reset, index.digest, routers, *loads)
        for router in self._routers:
            router.link.send(status)

    async def _beat(self) -> None:
        while True:
            await asyncio.sleep(HEARTBEAT_S)
            self._send_status()
            self._meters.forget_idle(self._engine.clock())
            for router in self._routers:
                router.silent_beats += 1
                if router.silent_beats > _ROUTER_SILENT_BEATS:
                    router.link.close()

    # Requests.

    def _submit(self, request: Request, holder: Address | None, pull_blocks: int) -> None:
        if self._draining:
            self._send_back(request.id)
        elif holder:
            pull = self._pull_and_submit(request, holder, pull_blocks)
            self._pulls[request.id] = self._tasks.start(pull)
        else:
            self._engine.submit(request)

    async def _pull_and_submit(self, request: Request, holder: Address, num_blocks: int) -> None:
        prefix = prefix_to_pull(request, num_blocks, self.capacity.block_size, self._state_blocks)
        # Waiting longer than the computation would take gains nothing.
        rate = self.load.prefill_tokens_per_s or self._estimate.prefill_tokens_per_s
        compute_s = len(prefix.tokens) / (rate or float("inf"))
        await self._transfers.pull(holder, prefix, request.id, max(compute_s, _MIN_PULL_TIMEOUT_S))
        del self._pulls[request.id]
        still_open = self._board.requests[request.id].choices
        choices = [choice for choice in request.choices if choice.number in still_open]
        self._engine.submit(request._replace(choices=choices))

    def _abort(self, request_id: int, choice: int | None) -> None:
        self._board.end(request_id, choice)
        if request_id in self._pulls and request_id not in self._board.requests:
            self._pulls.pop(request_id).cancel()
        self._engine.post(lambda engine: engine.abort(request_id, choice))

    def _send_back(self, request_id: int) -> None:
        self._board.send_back(request_id, self.load)
        self._abort(request_id, None)

    def _report(self, step: Progress, load: Load, events: CacheEvents, received: list[int]) -> None:
        pull_rate = self._transfers.rate.per_s(load.prefill_tokens_per_s)
        self.load = load._replace(pull_tokens_per_s=pull_rate)
        if events.stored or events.evicted:
            self._index.add(events)
            self._index_changed.set()
        self._board.report(step, self.load, received)

    # Resets.

    def _announce_reset(self, events: CacheEvents, asker: LinkedRouter, call_id: int) -> None:
        self._index.add(events)
        self._index.mark_reset()
        self._index_changed.set()
        self._send_status()
        removal = self._disk.reset() if self._disk else None
        self._tasks.start(self._confirm_reset(self._index.last_reset, removal, asker, call_id))

    async def _confirm_reset(
        self, reset: int, removal: Awaitable[bool] | None, asker: LinkedRouter, call_id: int
    ) -> None:
        """Answer once every router has heard, so that none of them expects a hit afterwards.

        Files that could not be removed leave the reset unconfirmed.
        """
        await _wait_until(
            lambda: all(router.last_reset >= reset for router in self._routers),
            _RESET_HEARD_TIMEOUT_S,
            every_s=0.005,
        )
        if removal is None or await removal:
            asker.link.send(Done(call_id))


async def _wait_until(condition: Callable[[], bool], timeout_s: float, every_s: float) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(timeout_s):
            while not condition():
                await asyncio.sleep(every_s)
