"""Runs a trace through the cluster's own dispatchers, indexes and engines, on a virtual clock.

Only the links and the time that work takes are modelled. As on a live link, a worker takes new
requests between steps, and its load and its news reach the routers when a step ends. While every
sequence only decodes, a worker coasts: it sleeps through those steps, and is told afterwards how
many have passed.
"""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from heapq import heappop, heappush
from itertools import count
from math import ceil
from typing import Any, NamedTuple

from warmfleet.cluster.commands.replay.disk import DISK_LATENCY_S, VirtualDisk
from warmfleet.cluster.commands.replay.peers import PEER_RULES
from warmfleet.cluster.commands.replay.report import Tally
from warmfleet.cluster.commands.replay.setup import Setup
from warmfleet.cluster.commands.replay.trace import Trace, TraceRequest, deal_conversations
from warmfleet.cluster.commands.replay.worker import (
    ROOT,
    IdTokens,
    VirtualRunner,
    build_engine,
    cache_answer,
    engine_request,
    take_prefix,
)
from warmfleet.cluster.link.messages import LinkMessage, Process, Status, Submit, Welcome
from warmfleet.cluster.router_side.dispatcher import Dispatcher
from warmfleet.cluster.router_side.flight import Flight
from warmfleet.cluster.router_side.worker_client import WorkerClient
from warmfleet.cluster.worker_side.switchboard import LinkedRouter, Switchboard
from warmfleet.router.backend import Job, Refusal
from warmfleet.router.counting.ledger import Ledger
from warmfleet.router.routing.announcements import IndexBatch, IndexPublisher
from warmfleet.router.routing.placement import Placer
from warmfleet.router.routing.rules import RULES
from warmfleet.worker.protocol import DiskUse, Load, Progress, Request
from warmfleet.worker.scheduling.fast_forward import num_plain_steps, skip_steps

ALL_RULES = RULES | PEER_RULES


@dataclass(slots=True)
class SimulatedFlight:
    """A flight, as its client sees it."""

    number: int
    flight: Flight
    first_token_s: float | None = None


class Coast(NamedTuple):
    start_s: float
    step_s: float
    num_steps: int
    num_sequences: int


class Wire(NamedTuple):
    """A `Channel` that delivers at once."""

    send: Callable[[Any], None]

    def close(self) -> None:
        raise AssertionError("no worker is lost in a replay")


class Node:
    """One worker."""

    def __init__(self, worker_id: str, setup: Setup, block_size: int) -> None:
        self.id = worker_id
        self.runner = VirtualRunner(setup, block_size)
        self.engine = build_engine(setup, self.runner, block_size)
        self.board = Switchboard()
        self.publisher = IndexPublisher(worker_id)
        self.disk: VirtualDisk | None = None
        self.inbox: list[Callable[[], None]] = []  # Work for the engine, between two steps
        self.received: list[int] = []
        self.traced: dict[int, TraceRequest] = {}  # Its open requests.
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
        self._dispatchers = [
            Dispatcher(placer, Ledger(str(number)), sys.maxsize, lambda: self._now_s)
            for number, placer in enumerate(self.placers)
        ]
        self._tenants = deal_conversations(trace, setup.tenants)
        self._tally = Tally(list(self.nodes))
        self._traced: dict[Sequence[int], TraceRequest] = {}  # Those under way, by their prompt.
        self._now_s = 0.0
        self._agenda: list[tuple[float, int, Callable[..., None], tuple[Any, ...]]] = []
        self._order = count()
        for node in nodes:
            if setup.disk_cache_gib:
                node.disk = VirtualDisk(node.engine, setup, partial(self._post_at, node))
            self._link(node)
        for dispatcher in self._dispatchers:
            dispatcher.beat()

    def run(self) -> dict[str, Any]:
        self._expect_arrival(0)
        while self._agenda:
            self._now_s, _, action, arguments = heappop(self._agenda)
            action(*arguments)
        assert not self._traced, "every request ends"
        preemptions = sum(node.engine.load().total_preemptions for node in self.nodes.values())
        written = sum(node.disk.written_tokens for node in self.nodes.values() if node.disk)
        return self._tally.summary(self._now_s, preemptions) | {"disk_written_tokens": written}

    def _at(self, time_s: float, action: Callable[..., None], *arguments: Any) -> None:
        heappush(self._agenda, (max(time_s, self._now_s), next(self._order), action, arguments))

    def _link(self, node: Node) -> None:
        welcome = Welcome(
            Process(node.id, 0, ""), "", node.engine.capacity, node.engine.state_blocks
        )
        for dispatcher in self._dispatchers:
            self._link_router(node, welcome, dispatcher)
        routers, disk = [router.process for router in node.board.routers], DiskUse()
        if node.disk:
            rate = self._trace.block_size / node.disk.block_read_s
            disk = node.disk.planner.use._replace(read_tokens_per_s=rate)
        status = Status(routers=routers, disk=disk)
        for router in node.board.routers:
            router.link.send(status)
        self._report(node, Progress([], [], [], [], []), [])
        self._follow(node.publisher.next_batch())

    def _link_router(self, node: Node, welcome: Welcome, dispatcher: Dispatcher) -> None:
        client = WorkerClient(Wire(lambda it: self._obey(node, router, it)), (node.id, 0), welcome)
        process = Process(dispatcher.ledger.router_id, 0, "")
        router: LinkedRouter = LinkedRouter(Wire(partial(dispatcher.hear, client)), process)
        node.board.routers.append(router)
        dispatcher.add_worker(client)

    # Clients.

    def _expect_arrival(self, number: int) -> None:
        if number < len(self._trace.requests):
            self._at(self._trace.requests[number].time_s, self._arrive, number)

    def _arrive(self, number: int) -> None:
        traced = self._trace.requests[number]
        if self._setup.serial:
            traced = traced._replace(num_output_tokens=0)
        else:
            self._expect_arrival(number + 1)
        request = engine_request(number, traced, self._trace.block_size)
        self._traced[request.tokens] = traced
        dispatcher = self._dispatchers[number % len(self._dispatchers)]
        tenant = str(self._tenants[number])
        job = Job(str(number), request.tokens, request.sampling, tenant, marks=request.marks)
        flight = Flight(job, ROOT, request.hashes, dispatcher)
        flight.on_news = partial(self._read, SimulatedFlight(number, flight))
        dispatcher.submit(flight)

    def _read(self, client: SimulatedFlight) -> None:
        flight = client.flight
        try:
            flight.take_news()
        except Refusal:
            self._tally.rejected += 1
            return self._finish(client)
        if client.first_token_s is None:
            assert flight.placement is not None
            client.first_token_s = self._now_s
            self._tally.admitted(flight.placement, flight.sources)
        if not flight.is_unfinished:
            assert flight.placement is not None
            room = flight.placement.worker.capacity.max_model_len - len(flight.job.tokens)
            self._tally.answered(
                client.first_token_s - flight.arrived_s,
                self._now_s - client.first_token_s,
                min(flight.job.sampling.max_tokens, room),
            )
            self._finish(client)

    def _finish(self, client: SimulatedFlight) -> None:
        del self._traced[client.flight.job.tokens]
        if self._setup.serial:
            self._expect_arrival(client.number + 1)

    # Workers.

    def _obey(self, node: Node, router: LinkedRouter, message: LinkMessage) -> None:
        if not isinstance(message, Submit):
            return  # A heartbeat, or the abort of a request that the engine has refused.
        request = node.board.open(router, message.request)
        node.traced[request.id] = self._traced[request.tokens]
        if message.holder is None:
            self._post(node, partial(self._submit, node, request, range(0)))
        else:
            self._pull(node, request, self.nodes[message.holder[0]], message.pull_blocks)

    def _pull(self, node: Node, request: Request, holder: Node, num_blocks: int) -> None:
        size, hashes = self._trace.block_size, request.hashes[:num_blocks]
        tokens, rate = IdTokens(hashes, num_blocks * size, size), self._cost.pull_tokens_per_s
        stop = holder.engine.cached_blocks(ROOT, tokens, hashes)
        if holder.engine.state_blocks:
            stop = holder.engine.resumable_tokens(ROOT, tokens) // size
        if holder.disk:
            stored = holder.disk.planner.lookup(tokens, hashes, len(tokens))
            if stored.num_blocks > stop:
                stop, rate = stored.num_blocks, min(rate, size / holder.disk.block_read_s)
        pulled = range(node.engine.cached_blocks(ROOT, request.tokens, request.hashes), stop)
        seconds = (len(pulled) * size + self._setup.state_tokens) / rate
        node.link_free_s = max(node.link_free_s, self._now_s) + seconds
        done_s = node.link_free_s + self._cost.pull_latency_s
        self._post_at(node, done_s, partial(self._submit, node, request, pulled))
        self._at(done_s, holder.engine.give_up, ROOT, tokens, hashes[:stop], pulled.start)

    def _submit(self, node: Node, request: Request, pulled: range) -> None:
        if pulled.stop:
            take_prefix(node.engine, request.hashes[: pulled.stop], pulled.start, request.id)
        node.engine.submit(request)
        node.received.append(request.id)

    def _post_at(self, node: Node, time_s: float, work: Callable[[], None]) -> None:
        self._at(time_s, self._post, node, work)

    def _post(self, node: Node, work: Callable[[], None]) -> None:
        node.inbox.append(work)
        if node.coast:
            start_s, step_s, num_steps, _ = node.coast
            self._coast(node, node.coast._replace(
                num_steps=min(ceil((self._now_s - start_s) / step_s), num_steps)
            ))  # fmt: skip
        elif not node.is_awake:
            node.is_awake = True
            self._at(self._now_s, self._start_step, node)

    def _start_step(self, node: Node) -> None:
        inbox, node.inbox = node.inbox, []
        for work in inbox:
            work()
        progress = node.engine.step(self._now_s)
        seconds, num_decoded = node.runner.take_work()
        self._tally.decoded(seconds, num_decoded)
        if node.disk and node.disk.planner.readers:  # Time must pass while all wait for the disk.
            seconds = seconds or DISK_LATENCY_S
        received, node.received = node.received, []
        self._at(self._now_s + seconds, self._end_step, node, received, progress)

    def _end_step(self, node: Node, received: list[int], progress: Progress) -> None:
        for output in progress.outputs:
            if output.finish:
                cache_answer(node.engine, node.traced.pop(output.request_id))
        for failure in progress.failures:
            del node.traced[failure.request_id]
        load = self._report(node, progress, received)
        self._publish(node)
        if node.disk:
            node.disk.start_jobs(self._now_s)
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

    def _report(self, node: Node, progress: Progress, received: list[int]) -> Load:
        load = node.engine.load()._replace(
            prefill_tokens_per_s=self._cost.prefill_tokens_per_s,
            pull_tokens_per_s=self._cost.pull_tokens_per_s,
        )
        node.board.report(progress, load, received)
        return load

    def _publish(self, node: Node) -> None:
        events = node.engine.take_events()
        if events.stored or events.evicted:
            self._tally.announced(events)
            node.publisher.add(events)
        while node.publisher.has_news:
            self._at(
                self._now_s + self._cost.index_delay_s, self._follow, node.publisher.next_batch()
            )

    def _follow(self, batch: IndexBatch) -> None:
        for dispatcher in self._dispatchers:
            is_in_step = dispatcher.follower.take_batch(batch)
            assert is_in_step, "no batch is lost in a replay"
