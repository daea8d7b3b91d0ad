"""One router's decisions: where each prompt goes, what that books, and why its tokens missed."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace

from warmfleet.router.backend import Sources
from warmfleet.router.counting.recent import EARLY_TOKENS
from warmfleet.router.routing.index import Index, RecentHashes, count_leading
from warmfleet.router.routing.rules import (
    NO_ESTIMATE,
    RULES,
    HashedPrompt,
    RateEstimate,
    Rule,
    Seat,
    WorkerView,
)
from warmfleet.worker.protocol import Admitted, Capacity, DiskUse, Load, state_hash

PRESSURE_PROMPTS = 200  # A router judges over this many prompts how short the caches are.


@dataclass(eq=False)
class Placement:
    """One decision, from `Placer.place` until `Placer.finish`."""

    worker_id: str
    reason: str
    expected_tokens: int  # The hit, in whole blocks, a pull included.
    pull_from: str | None
    pull_blocks: int  # The prefix's length at `pull_from`.
    # The rest is the placer's own.
    worker: WorkerView = field(repr=False)
    prompt: HashedPrompt = field(repr=False)
    cache_prompt: bool
    held_blocks: int  # Leading blocks that the chosen worker was thought to hold
    announced_blocks: int  # How many of those it had announced
    elsewhere_blocks: int  # The most that any other worker was thought to hold
    stateless_blocks: int = 0  # The most of which any other had the KV, if the model has states
    new_states: Sequence[int] = ()  # The hashes of the states that the prompt is expected to leave
    notes: dict[str, int] = field(default_factory=dict)  # Further counts to book, set by `admit`
    is_reported: bool = False
    is_computed: bool = False

    @property
    def uncached_tokens(self) -> int:
        return self.prompt.num_tokens - self.expected_tokens


class Placer:
    """Owns one router's view of the workers: the index, their last reports and its own bookings.

    A booking adds a prompt to a worker's load at once, and is taken back when that worker's reports
    include it, so load is never missed or counted twice. The sources that `admit` gives always add
    up to the prompt's length.
    """

    def __init__(
        self, block_size: int, routing: str | Rule = "affinity", kv_pull: bool = True
    ) -> None:
        self.index = Index()
        self._block_size = block_size
        self._rule = RULES[routing]() if isinstance(routing, str) else routing
        self._kv_pull = kv_pull
        self._workers: dict[str, WorkerView] = {}
        self._seat = Seat()
        self._evicted_tokens = self._computed_tokens = 0.0  # Of recent prompts

    def set_routers(self, own_id: str, router_ids: Iterable[str]) -> None:
        """Say who else places prompts on these workers, so that each can make way for the rest."""
        everyone = sorted({own_id, *router_ids})
        self._seat = Seat(everyone.index(own_id), len(everyone))

    def add_worker(
        self,
        worker_id: str,
        capacity: Capacity,
        state_blocks: int = 0,
        estimate: RateEstimate = NO_ESTIMATE,
    ) -> None:
        holdings = self.index.holdings(worker_id)
        holdings.is_linked = True
        self._workers[worker_id] = WorkerView(
            worker_id, capacity, holdings, state_blocks=state_blocks, estimate=estimate
        )

    def remove_worker(self, worker_id: str) -> None:
        """Send it nothing more. What it announced stays until the index drops it."""
        self.forget(worker_id)
        self._workers.pop(worker_id, None)
        holdings = self.index.holdings(worker_id)
        holdings.is_linked = False
        self.index.note_lost(holdings.announced)
        if not holdings.followed:
            self.index.drop(worker_id)

    def report(self, worker_id: str, load: Load) -> None:
        if worker := self._workers.get(worker_id):
            worker.load = load

    def report_disk(self, worker_id: str, disk: DiskUse) -> None:
        if worker := self._workers.get(worker_id):
            worker.disk = disk

    def forget(self, worker_id: str) -> None:
        """Stop expecting hits from the prompts that this router has sent to a worker."""
        if worker_id in self._workers:
            holdings = self.index.holdings(worker_id)
            self.index.note_lost(holdings.expected.newer | holdings.expected.older)
            holdings.expected = RecentHashes()

    def num_booked(self, worker_id: str) -> int:
        return self._workers[worker_id].num_booked if worker_id in self._workers else 0

    def place(
        self,
        hashes: Sequence[int],
        num_tokens: int,
        now_s: float,
        *,
        cache_prompt: bool = True,
        exclude: Collection[str] = (),
        marks: Sequence[int] = (),
    ) -> Placement | None:
        """Choose a worker and book the prompt there. Every placement must be finished, once."""
        workers = self._candidates(num_tokens, exclude, now_s)
        if not workers:
            return None
        hashes = hashes if cache_prompt else ()
        prompt = self._hashed_prompt(hashes, num_tokens, now_s, workers)
        pullable, states = prompt.pullable_blocks, prompt.state_hashes
        worker, reason = self._rule(prompt, workers)
        held = prompt.held_blocks(worker)
        plan = prompt.plan(worker, held)
        source = _pull_source(prompt, workers) if plan.pulls else None
        others = [other for other in self._workers.values() if other is not worker]
        placement = Placement(
            worker_id=worker.id,
            reason=reason,
            expected_tokens=min(plan.num_blocks * self._block_size, num_tokens - 1),
            pull_from=source.id if source else None,
            pull_blocks=pullable if source else 0,
            worker=worker,
            prompt=prompt,
            cache_prompt=cache_prompt,
            held_blocks=held,
            announced_blocks=count_leading(hashes, worker.holdings.has_announced),
            elsewhere_blocks=prompt.longest_held(others),
        )
        if states:
            depths = (mark // self._block_size for mark in marks or [num_tokens - 1])
            placement.new_states = [states[at - 1] for at in depths if held < at <= len(states)]
            placement.stateless_blocks = prompt.longest_kv(others)
        self._book(placement)
        return placement

    def received(self, placement: Placement) -> None:
        """The worker's reports include this request from now on."""
        if not placement.is_reported:
            placement.is_reported = True
            placement.worker.unreported_requests -= 1
            placement.worker.unreported_tokens -= placement.uncached_tokens

    def admit(
        self, placement: Placement, admitted: Admitted, stateless: int = 0, disk: int = 0
    ) -> Sources:
        """Give each token of the prompt its one source. The last two are the worker's figures."""
        self.received(placement)
        prompt, cached = placement.prompt, admitted.cached
        hit = Sources(admitted.device, admitted.host, admitted.peer - disk, disk=disk)
        if not placement.cache_prompt:
            return hit._replace(required=prompt.num_tokens - cached)
        last = max(prompt.num_tokens - 1, cached)
        # What the worker had announced and then did not find, it has evicted since.
        size = self._block_size
        known = max((cached + stateless) // size, placement.announced_blocks)
        known = max(known, placement.elsewhere_blocks, placement.stateless_blocks)
        ends = (
            ("stateless", cached + stateless),
            ("elsewhere", placement.elsewhere_blocks * size),
            ("stateless", placement.stateless_blocks * size),
            ("evicted", count_leading(prompt.hashes, self.index.was_evicted, known) * size),
            ("new", last),
        )
        counts, start = Counter(required=prompt.num_tokens - last), cached
        for source, end in ends:
            counts[source] += (count := max(min(end, last) - start, 0))
            start += count
        sources = hit._replace(**counts)
        placement.notes = self._explain(placement, sources)
        fading, evicted = 1 - 1 / PRESSURE_PROMPTS, sources.evicted
        evicted -= placement.notes.get("lost_tokens", 0)
        self._evicted_tokens = fading * self._evicted_tokens + evicted
        self._computed_tokens = fading * self._computed_tokens + prompt.num_tokens - cached
        return sources

    def first_token(self, placement: Placement) -> None:
        placement.is_computed = True
        placement.worker.holdings.awaited.pop(placement, None)

    def finish(self, placement: Placement) -> None:
        self.received(placement)
        worker = placement.worker
        worker.num_booked -= 1
        if not placement.is_computed:
            worker.holdings.withdraw(placement, placement.announced_blocks)
            worker.holdings.expected.discard(placement.prompt.hashes[placement.held_blocks :])
            worker.holdings.expected.discard(placement.new_states)

    def _explain(self, placement: Placement, sources: Sources) -> dict[str, int]:
        """Count what the advice needs to know of a miss, beyond its sources."""
        notes, size = {}, self._block_size
        seen = sum(sources) - sources.new - sources.required
        if sources.evicted:
            start = seen - sources.evicted
            end = count_leading(placement.prompt.hashes, self.index.was_lost, start // size) * size
            if end > start:
                notes["lost_tokens"] = min(end, seen) - start
        # Without an index an eviction looks new, but this router knows what it has sent before.
        seen = max(seen, placement.held_blocks * size)
        if seen <= EARLY_TOKENS <= sources.new and sources.new >= 2 * seen:
            notes.update(early_prompts=1, early_tokens=sources.new)
        return notes

    def _hashed_prompt(
        self, hashes: Sequence[int], num_tokens: int, now_s: float, workers: list[WorkerView]
    ) -> HashedPrompt:
        states = list(map(state_hash, hashes)) if workers[0].state_blocks else ()
        pressure = self._evicted_tokens / max(self._computed_tokens, 1)
        size = self._block_size
        prompt = HashedPrompt(hashes, num_tokens, size, now_s, 0, self._seat, states, pressure)
        pullable = 0
        for worker in workers if self._kv_pull else ():
            pullable = prompt.count_blocks(worker.holdings.has_announced, pullable)
        if pullable:
            prompt = replace(prompt, pullable_blocks=pullable)
        if pullable and any(worker.holdings.has_disk for worker in workers):
            prompt = replace(
                prompt, source_cost=_source_cost(prompt, _pull_source(prompt, workers))
            )
        return prompt

    def _candidates(
        self, num_tokens: int, exclude: Collection[str], now_s: float
    ) -> list[WorkerView]:
        """Prefer those that the prompt fits. If none does, any of them can word the refusal."""
        for worker in self._workers.values():
            worker.holdings = self.index.holdings(worker.id)  # The index may have dropped it.
            worker.holdings.has_disk = worker.disk.max_bytes > 0
            if now_s < worker.first_prompt_s:
                worker.first_prompt_s = now_s
        workers = [worker for worker in self._workers.values() if worker.id not in exclude]
        return [w for w in workers if num_tokens <= w.capacity.max_model_len] or workers

    def _book(self, placement: Placement) -> None:
        worker = placement.worker
        worker.num_booked += 1
        worker.unreported_requests += 1
        worker.unreported_tokens += placement.uncached_tokens
        if placement.pull_from:
            worker.last_pull_s = placement.prompt.now_s
        worker.holdings.awaited[placement] = placement.prompt.hashes
        room = worker.capacity.num_blocks + worker.capacity.num_host_blocks
        worker.holdings.expect(placement.prompt.hashes, room, placement.new_states)


def _pull_source(prompt: HashedPrompt, workers: list[WorkerView]) -> WorkerView:
    last_block = prompt.last_hash(prompt.pullable_blocks)
    holders = [worker for worker in workers if worker.holdings.has_announced(last_block)]
    return min(holders, key=lambda worker: (_source_cost(prompt, worker), worker.queued_tokens))


def _source_cost(prompt: HashedPrompt, holder: WorkerView) -> float:
    is_in_memory = prompt.last_hash(prompt.pullable_blocks) in holder.holdings.announced
    return 0.0 if is_in_memory else holder.disk_cost
