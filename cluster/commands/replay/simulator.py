"""Runs a trace through real placers and engines on a virtual clock.

As on a live link, a worker takes new requests between steps, and its load and its news reach the
routers when a step ends. While every sequence only decodes, a worker coasts: it sleeps through
those steps, and is told afterwards how many have passed.
"""

from collections.abc import Callable
from dataclasses import dataclass
from heapq import heappop, heappush
from itertools import count
from math import ceil
from typing import Any, NamedTuple

from warmfleet.cluster.commands.replay.peers import PEER_RULES
from warmfleet.cluster.commands.replay.report import Tally
from warmfleet.cluster.commands.replay.setup import Setup
from warmfleet.cluster.commands.replay.trace import Trace, TraceRequest
from warmfleet.cluster.commands.replay.worker import (
    ROOT,
    VirtualRunner,
    build_engine,
    cache_answer,
    engine_request,
)
from warmfleet.router.routing.placement import Placement, Placer
from warmfleet.router.routing.rules import RULES
from warmfleet.worker.protocol import CacheEvents, Load, Progress, Request
from warmfleet.worker.scheduling.fast_forward import num_plain_steps, skip_steps

ALL_RULES = RULES | PEER_RULES


@dataclass(slots=True)
class SimulatedFlight:
    traced: TraceRequest
    request: Request
    placer: Placer
    placement: Placement
    arrived_s: float
    first_token_s: float | None = None
    pulled: range = range(0)  # The blocks that came from a peer with it.


class Coast(NamedTuple):
    start_s: float
    step_s: float
    num_steps: int
    num_sequences: int


class Node:
    """One worker."""

    def __init__(self, worker_id: str, setup: Setup, block_size: int) -> None:
        self.id = worker_id
        self.runner = VirtualRunner(setup, block_size)
        self.engine = build_engine(setup, self.runner, block_size)
        self.inbox: list[SimulatedFlight] = []
        self.is_awake = False
        self.coast: Coast | None = None
        self.link_free_s = 0.0  # Its pulls take turns.


class Simulator:
    def __init__(self, trace: Trace, setup: Setup) -> None:
        self._trace, self._setup, self._cost = trace, setup, setup.cost
        nodes = [Node(f"w{number}", setup, trace.block_size) for number in range(setup.workers)]
        self.nodes = {node.id: node for node in nodes}
        self.placers = [
            Placer(trace.block_size, ALL_RULES[setup.routing](), setup.kv_pull)
            for _ in range(setup.routers)
        ]
        self._tally = Tally(list(self.nodes))
        self._flights: dict[int, SimulatedFlight] = {}
        self._now_s = 0.0
        self._agenda: list[tuple[float, int, Callable[..., None], tuple[Any, ...]]] = []
        self._order = count()
        for number, placer in enumerate(self.placers):
            placer.set_routers(str(number), map(str, range(setup.routers)))
        for node in nodes:
            for placer in self.placers:
                placer.add_worker(node.id, node.engine.capacity)
                placer.index.replace(node.id, [])
            self._report_load(node)

    def run(self) -> dict[str, Any]:
        self._expect_arrival(0)
        while self._agenda:
            self._now_s, _, action, arguments = heappop(self._agenda)
            action(*arguments)
        assert not self._flights, "every request ends"
        preemptions = sum(node.engine.load().total_preemptions for node in self.nodes.values())
        return self._tally.summary(self._now_s, preemptions)

    def _at(self, time_s: float, action: Callable[..., None], *arguments: Any) -> None:
        heappush(self._agenda, (max(time_s, self._now_s), next(self._order), action, arguments))

    def _expect_arrival(self, number: int) -> None:
        if number < len(self._trace.requests):
            self._at(self._trace.requests[number].time_s, self._arrive, number)

    def _arrive(self, number: int) -> None:
        traced, placer = self._trace.requests[number], self.placers[number % len(self.placers)]
        if self._setup.serial:
            traced = traced._replace(num_output_tokens=0)
        request = engine_request(number, traced, self._trace.block_size)
        placement = placer.place(request.hashes, traced.num_prompt_tokens, self._now_s)
        assert placement is not None
        flight = self._flights[number] = SimulatedFlight(
            traced, request, placer, placement, self._now_s
        )
        if not self._setup.serial:
            self._expect_arrival(number + 1)
        node = self.nodes[placement.worker_id]
        if placement.pull_from:
            self._at(
                self._pull(node, self.nodes[placement.pull_from], flight), self._hand_over, flight
            )
        else:
            self._hand_over(flight)

    def _pull(self, node: Node, holder: Node, flight: SimulatedFlight) -> float:
        """Fetch what the holder still has, and return the time at which that is done."""
        prompt = ROOT, flight.request.tokens, flight.request.hashes
        stop = min(holder.engine.cached_blocks(*prompt), flight.placement.pull_blocks)
        flight.pulled = range(node.engine.cached_blocks(*prompt), stop)
        seconds = len(flight.pulled) * self._trace.block_size / self._cost.pull_tokens_per_s
        node.link_free_s = max(node.link_free_s, self._now_s) + seconds
        return node.link_free_s + self._cost.pull_latency_s

    def _hand_over(self, flight: SimulatedFlight) -> None:
        node = self.nodes[flight.placement.worker_id]
        node.inbox.append(flight)
        if node.coast:
            start_s, step_s, num_steps, _ = node.coast
            self._coast(node, node.coast._replace(
                num_steps=min(ceil((self._now_s - start_s) / step_s), num_steps)
            ))  # fmt: skip
        elif not node.is_awake:
            node.is_awake = True
            self._at(self._now_s, self._start_step, node)

    def _start_step(self, node: Node) -> None:
        received, node.inbox = node.inbox, []
        for flight in received:
            request, pulled = flight.request, flight.pulled
            if pulled:
                node.engine.import_blocks(
                    ROOT, request.tokens, request.hashes, pulled.start, len(pulled), b"", request.id
                )
            node.engine.submit(request)
        progress = node.engine.step(self._now_s)
        seconds, num_decoded = node.runner.take_work()
        self._tally.decoded(seconds, num_decoded)
        self._at(self._now_s + seconds, self._end_step, node, received, progress)

    def _end_step(self, node: Node, received: list[SimulatedFlight], progress: Progress) -> None:
        for flight in received:
            flight.placer.received(flight.placement)
        self._read(node, progress)
        load = self._report_load(node)
        events = node.engine.take_events()
        if events.stored or events.evicted:
            self._at(self._now_s + self._cost.index_delay_s, self._announce, node, events)
        if node.inbox:
            self._start_step(node)
        elif num_steps := num_plain_steps(node.engine):
            mean_context = load.context_tokens + load.num_running * (num_steps + 1) / 2
            step_s = self._cost.seconds(0, load.num_running, mean_context)
            self._coast(node, Coast(self._now_s, step_s, num_steps, load.num_running))
        elif node.engine.busy:
            self._start_step(node)
        else:
            node.is_awake = False

    def _coast(self, node: Node, coast: Coast) -> None:
        node.coast = coast
        self._at(coast.start_s + coast.num_steps * coast.step_s, self._end_coast, node, coast)

    def _end_coast(self, node: Node, coast: Coast) -> None:
        if node.coast is coast:  # Otherwise an arrival has cut it short.
            node.coast = None
            skip_steps(node.engine, coast.num_steps)
            self._tally.decoded(coast.step_s, coast.num_steps * coast.num_sequences)
            self._start_step(node)

    def _report_load(self, node: Node) -> Load:
        load = node.engine.load()._replace(
            prefill_tokens_per_s=self._cost.prefill_tokens_per_s,
            pull_tokens_per_s=self._cost.pull_tokens_per_s,
        )
        for placer in self.placers:
            placer.report(node.id, load)
        return load

    def _announce(self, node: Node, events: CacheEvents) -> None:
        self._tally.announced(events)
        for placer in self.placers:
            placer.index.apply(node.id, events.stored, events.evicted)

    def _read(self, node: Node, progress: Progress) -> None:
        for admitted in progress.admitted:
            flight = self._flights[admitted.request_id]
            self._tally.admitted(flight.placement, flight.placer.admit(flight.placement, admitted))
        for output in progress.outputs:
            flight = self._flights[output.request_id]
            if flight.first_token_s is None:
                flight.first_token_s = self._now_s
                flight.placer.first_token(flight.placement)
            if output.finish:
                self._answered(node, flight, flight.first_token_s)
        for failure in progress.failures:
            self._tally.rejected += 1
            self._finish(self._flights[failure.request_id])

    def _answered(self, node: Node, flight: SimulatedFlight, first_token_s: float) -> None:
        room = node.engine.capacity.max_model_len - flight.traced.num_prompt_tokens
        num_tokens = min(flight.traced.num_output_tokens, room)
        self._tally.answered(
            first_token_s - flight.arrived_s, self._now_s - first_token_s, num_tokens
        )
        cache_answer(node.engine, flight.traced)
        self._finish(flight)

    def _finish(self, flight: SimulatedFlight) -> None:
        flight.placer.finish(flight.placement)
        del self._flights[flight.request.id]
        if self._setup.serial:
            self._expect_arrival(flight.request.id + 1)
