"""Which router asked for each of a worker's requests, and so who hears what of a step.

Routers number their requests for themselves, so the worker gives each an id of its own.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from itertools import count
from typing import Any

from warmfleet.cluster.link.messages import Channel, Process, StepNews
from warmfleet.router.counting.ledger import RecordExchange
from warmfleet.worker.protocol import Drafted, Failure, Load, Progress, Request


@dataclass(eq=False)
class LinkedRouter:
    link: Channel
    process: Process
    request_ids: dict[int, int] = field(default_factory=dict)  # The router's ids, to ours.
    exchange: RecordExchange = field(default_factory=RecordExchange)
    silent_beats: int = 0
    last_reset: int = 0  # The last one that it has heard of.


@dataclass(slots=True)
class OpenRequest:
    router: LinkedRouter
    their_id: int
    choices: set[int]  # Those that have not ended.


def _no_news(load: Load) -> Any:
    """A `StepNews` whose lists and maps are yet to be filled."""
    return StepNews(load, [], Progress([], [], [], [], []), {}, {}, [], {})


class Switchboard:
    """Owns the open requests. It has no socket and no clock."""

    def __init__(self) -> None:
        self.routers: list[LinkedRouter] = []
        self.requests: dict[int, OpenRequest] = {}
        self._request_ids = count()

    def open(self, router: LinkedRouter, request: Request) -> Request:
        """Note a router's request, and return it under this worker's id."""
        request_id = router.request_ids[request.id] = next(self._request_ids)
        choices = {choice.number for choice in request.choices}
        self.requests[request_id] = OpenRequest(router, request.id, choices)
        return request._replace(id=request_id)

    def end(self, request_id: int, choice: int | None) -> None:
        """Note that one choice, or with None the whole request, is over."""
        if entry := self.requests.get(request_id):
            entry.choices -= entry.choices if choice is None else {choice}
            if not entry.choices:
                del self.requests[request_id], entry.router.request_ids[entry.their_id]

    def send_back(self, request_id: int, load: Load) -> None:
        """Tell a request's router to find it another worker."""
        entry, news = self.requests[request_id], _no_news(load)
        news.progress.failures.append(Failure(entry.their_id, "draining", "the worker is leaving"))
        entry.router.link.send(news)

    def report(self, step: Progress, load: Load, received: list[int]) -> None:
        """Send every router the load, and its own share of a step."""
        news = defaultdict[LinkedRouter, Any](lambda: _no_news(load))
        for request_id in received:
            if entry := self.requests.get(request_id):
                news[entry.router].received.append(entry.their_id)
        for kind, items in enumerate(step):
            for item in items:  # type: ignore[attr-defined]
                if entry := self.requests.get(item[0]):
                    # This is `item._replace(request_id=...)`, which is too slow for every token.
                    theirs = tuple.__new__(type(item), (entry.their_id, *item[1:]))
                    news[entry.router].progress[kind].append(theirs)
        for admitted in step.admitted:
            for detail in ("stateless", "retained", "disk"):
                if (figure := getattr(admitted, detail)) and admitted.request_id in self.requests:
                    entry = self.requests[admitted.request_id]
                    getattr(news[entry.router], detail)[entry.their_id] = figure
        for request_id, *counts in step.drafts:
            if entry := self.requests.get(request_id):
                news[entry.router].drafts.append(Drafted(entry.their_id, *counts))
        for router in self.routers:
            router.link.send(news[router])
        for output in step.outputs:
            if output.finish:
                self.end(output.request_id, output.choice)
        for failure in step.failures:
            self.end(failure.request_id, None)
