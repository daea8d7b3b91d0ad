"""A flight as the HTTP layer reads it, with the waiting and the deadline that it leaves out."""

import asyncio
from collections.abc import Awaitable, Callable

from warmfleet.cluster.router_side.flight import Flight
from warmfleet.router.backend import Refusal, Sources
from warmfleet.worker.protocol import Output, PromptScores


class FlightStream:
    """The `Stream` of a fleet. `settle` stores the booking of a flight that has closed."""

    def __init__(
        self, flight: Flight, timeout_s: float, settle: Callable[[Flight], Awaitable[None]]
    ) -> None:
        self.flight = flight
        self._settle = settle
        self._has_news = asyncio.Event()
        flight.on_news = self._has_news.set
        late = Refusal(504, f"The request passed its deadline of {timeout_s:g} s.", code="timeout")
        self._deadline = asyncio.get_running_loop().call_later(timeout_s, flight.fail, late)

    @property
    def worker_id(self) -> str:
        return self.flight.placement.worker_id if self.flight.placement else ""

    @property
    def sources(self) -> Sources:
        return self.flight.sources

    @property
    def retained_tokens(self) -> int:
        return self.flight.retained_tokens

    @property
    def queue_s(self) -> float:
        return self.flight.queue_s

    async def read(self) -> list[PromptScores | Output]:
        while (news := self.flight.take_news()) is None:
            self._has_news.clear()
            await self._has_news.wait()
        return news

    def count(self, num_tokens: int) -> None:
        self.flight.count(num_tokens)

    def stop(self, choice: int) -> None:
        self.flight.stop(choice)

    async def close(self) -> None:
        self._deadline.cancel()
        if self.flight.close():
            await self._settle(self.flight)
