"""A router's sockets: one link to each worker, kept up for as long as Serve lists that worker."""

import asyncio
import logging
from collections.abc import Callable, Collection
from itertools import count

from warmfleet.cluster.background import Background
from warmfleet.cluster.link.connection import HANDSHAKE_TIMEOUT_S, LINK_ERRORS, Credentials, connect
from warmfleet.cluster.link.messages import (
    FROM_WORKER,
    WELCOME,
    Address,
    Done,
    Hello,
    LinkMessage,
    LinkRefused,
    Process,
)
from warmfleet.cluster.router_side.dispatcher import Dispatcher
from warmfleet.cluster.router_side.worker_client import WorkerClient

log = logging.getLogger(__name__)

_RECONNECT_S = 0.5


class WorkerLinks:
    """Tells the dispatcher of each worker that comes, speaks or goes."""

    def __init__(
        self,
        process: Process,
        credentials: Credentials,
        dispatcher: Dispatcher,
        tasks: Background,
    ) -> None:
        self.refusals: dict[Address, str] = {}  # Why each worker that is up cannot be used.
        self._process = process
        self._credentials = credentials
        self._dispatcher = dispatcher
        self._tasks = tasks
        self._addresses: Collection[Address] = ()
        self._kept: set[Address] = set()
        self._call_ids = count()
        self._calls: dict[int, tuple[WorkerClient, asyncio.Future[Done | None]]] = {}

    def set_addresses(self, addresses: Collection[Address]) -> None:
        """Link to these workers. A link to any other lasts until that worker has drained."""
        self._addresses = addresses
        for address in addresses:
            if address not in self._kept:
                self._kept.add(address)
                self._tasks.start(self._keep_link(address))

    def are_linked(self) -> list[bool]:
        """Whether each worker that Serve lists is linked, leaving out those of another fleet."""
        linked = {worker.address for worker in self._dispatcher.workers.values()}
        return [address in linked for address in self._addresses if address not in self.refusals]

    async def call(
        self, worker: WorkerClient, question: Callable[[int], LinkMessage], timeout_s: float
    ) -> bool:
        """Send `question(call_id)`, and say whether the worker answered in time."""
        return await self.ask(worker, question, timeout_s) is not None

    async def ask(
        self, worker: WorkerClient, question: Callable[[int], LinkMessage], timeout_s: float
    ) -> Done | None:
        if self._dispatcher.workers.get(worker.id) is not worker:
            return None
        call_id, answer = next(self._call_ids), asyncio.get_running_loop().create_future()
        self._calls[call_id] = worker, answer
        worker.link.send(question(call_id))
        try:
            await asyncio.wait([answer], timeout=timeout_s)
        finally:
            self._calls.pop(call_id, None)
        return answer.result() if answer.done() else None

    async def _keep_link(self, address: Address) -> None:
        while address in self._addresses:
            try:
                await self._link(address)
            except LinkRefused as error:
                refusal = f"A worker cannot be used: {error}."
                if self.refusals.get(address) != refusal:
                    log.warning("Not using the worker at %s:%d: %s", *address, error)
                self.refusals[address] = refusal
            except LINK_ERRORS:
                pass
            await asyncio.sleep(_RECONNECT_S)
        self._kept.remove(address)
        self.refusals.pop(address, None)

    async def _link(self, address: Address) -> None:
        link = await connect(address, self._credentials)
        try:
            link.send(Hello(self._process))
            async with asyncio.timeout(HANDSHAKE_TIMEOUT_S):
                worker = WorkerClient(link, address, await link.receive(WELCOME))
            self.refusals.pop(address, None)
            self._dispatcher.add_worker(worker)
            try:
                while True:
                    message = await link.receive(FROM_WORKER)
                    if isinstance(message, Done):
                        self._take_answer(worker, message)
                    else:
                        self._dispatcher.hear(worker, message)
            finally:
                self._lose(worker)
        finally:
            link.close()

    def _take_answer(self, worker: WorkerClient, answer: Done) -> None:
        # The worker never sends a record twice, so even those of a late answer must be kept.
        worker.exchange.incoming(answer.records)
        worker.records.update(answer.records)
        self._dispatcher.ledger.merge(answer.records)
        if call := self._calls.pop(answer.call_id, None):
            call[1].set_result(answer)

    def _lose(self, worker: WorkerClient) -> None:
        log.info("Worker %s %s.", worker.id, "has left" if worker.status.draining else "is lost")
        self._dispatcher.lose_worker(worker)
        for call_id, (asked, answer) in list(self._calls.items()):
            if asked is worker:
                del self._calls[call_id]
                answer.set_result(None)
