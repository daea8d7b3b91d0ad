"""A router's end of its link to one worker."""

import asyncio
from collections.abc import Sequence
from itertools import count
from typing import Any, NamedTuple

from warmfleet.cluster.link.connection import Address, Credentials, Link, Process, connect
from warmfleet.worker.protocol import Capacity, Load


class Status(NamedTuple):
    """What a worker says at every heartbeat."""

    draining: bool = False
    fleet_was_whole: bool = False  # Some router has seen every worker and router up.
    num_resets: int = 0
    digest: int = 0
    routers: Sequence[tuple[str, int, str]] = ()


class WorkerClient:
    def __init__(self, link: Link, address: Address, greeting: Sequence[Any]) -> None:
        self.link = link
        self.address = address
        self.process = Process(*greeting[0])
        self.device: str = greeting[1]
        self.capacity = Capacity(*greeting[2])
        self.id = self.process.id
        self.load = Load()
        self.status = Status()
        self._call_ids = count()
        self._calls: dict[int, asyncio.Future[Any]] = {}

    @classmethod
    async def open(
        cls, address: Address, credentials: Credentials, router: Process
    ) -> "WorkerClient":
        link = await connect(address, credentials)
        try:
            link.send("router", *router)
            return cls(link, address, await asyncio.wait_for(link.receive(), 5))
        except BaseException:
            link.close()
            raise

    async def call(self, name: str, *arguments: Any, timeout_s: float) -> Any:
        """Ask, and wait for the reply or a TimeoutError."""
        call_id = next(self._call_ids)
        self._calls[call_id] = reply = asyncio.get_running_loop().create_future()
        self.link.send(name, call_id, *arguments)
        try:
            return await asyncio.wait_for(reply, timeout_s)
        finally:
            del self._calls[call_id]

    def take_reply(self, call_id: int, value: Any) -> None:
        if (reply := self._calls.get(call_id)) and not reply.done():
            reply.set_result(value)
