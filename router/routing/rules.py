"""The rules that choose a worker for a prompt. Costs are in tokens of prefill.

A prompt's *home* is the worker that rendezvous hashing picks for it, on which all routers agree
without talking. A router is *blind* while it has no index from Redis. If the model has states, a
worker *holds* a prefix only as far as it can resume it. It may hold it in memory or on its disk.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from hashlib import blake2b
from itertools import compress, count
from math import inf
from typing import NamedTuple

from warmfleet.router.routing.index import Holdings, count_leading, count_resumable
from warmfleet.worker.protocol import Capacity, DiskUse, Load

RECOMPUTE_WEIGHT = 16.0  # Computing a token also delays those behind, and evicts another.
BUSY_WEIGHT = 10.0  # What that weight gains for each request that waits at the average worker
FETCH_WEIGHT = 5.0  # Of the time for which a prompt waits for a peer or the disk
# The cost of leaving the worker that holds most of a prompt: it also has a partial block and an
# answer that the index does not show.
MOVE_TOKENS = 512
REQUEST_TOKENS = 16  # What each open request adds to a worker's load.
CONTEXT_WEIGHT = 0.002  # And each token that its decode steps must read.
FULL_WEIGHT = 0.1  # The same for each token of a full cache, which prompts must wait for room in
STALL_WEIGHT = 0.1  # A prefill stalls every answer that is streaming beside it.
HOME_SLACK = 0.1  # The extra load at which a prompt leaves its home, as a share of its length.
BLIND_HOME_SLACK = 2.0  # The same without an index, when the home may well hold the prompt.
BLIND_HOME_TOKENS = 1024  # Added to that, for short prompts
CROWD_FACTOR, CROWD_MARGIN = 1.5, 8  # A crowd is more open requests than factor × mean + margin.
CROWD_TOKENS = 4096  # The cost of each request beyond that
UNSEEN_WEIGHT = 8.0  # Scales the guess at what other routers have just sent to a worker.
BURST_PROMPTS = 20  # A router judges over this many prompts how bursty the traffic is.
MIN_PULL_TOKENS = 256  # Fewer are not worth a round trip.
PULL_HEADROOM = 2  # A worker pulls only if the prompt fits beside this many times what is in use.
UNMEASURED_PULL_COST = 0.25  # For a trial, and for a worker that gives no estimate.
PULL_RETRY_S = 30.0  # Rates that forbid pulling are put to a trial this often.
MIN_HEAT_PROMPTS = 100  # A small fleet still judges how common a prefix is over this many.
HOT_PROMPTS = 4  # A prefix that has this many of those is wanted wherever it is.
# A longer common prefix spreads only once it is computed, and so can be pulled. Otherwise a burst
# of prompts on a new text would compute it on every worker.
MAX_TWICE_TOKENS = 2048
MAX_FORKS = 50_000


class RateEstimate(NamedTuple):
    """What a worker expects of itself, from its model and its device. 0 is no estimate."""

    prefill_tokens_per_s: float = 0.0
    pull_tokens_per_s: float = 0.0


NO_ESTIMATE = RateEstimate()


@dataclass(eq=False)
class WorkerView:
    """A worker as one router sees it: its last report, plus what that report cannot include."""

    id: str
    capacity: Capacity
    holdings: Holdings
    load: Load = Load()  # noqa: RUF009
    num_booked: int = 0
    unreported_requests: int = 0
    unreported_tokens: int = 0
    last_pull_s: float = -inf
    state_blocks: int = 0  # The size of a saved state, if the model has them.
    estimate: RateEstimate = NO_ESTIMATE  # Each rate stands until `load` has a measurement of it.
    first_prompt_s: float = inf  # When this router first weighed the worker for a prompt
    disk: DiskUse = DiskUse()  # noqa: RUF009

    @property
    def num_requests(self) -> int:
        return self.load.num_running + self.load.num_waiting + self.unreported_requests

    @property
    def queued_tokens(self) -> int:
        return self.load.queued_tokens + self.unreported_tokens

    @property
    def prefill_tokens_per_s(self) -> float:
        return self.load.prefill_tokens_per_s or self.estimate.prefill_tokens_per_s

    @property
    def disk_cost(self) -> float:
        """The time to read a token from its disk over the time to compute it."""
        prefill, read = self.prefill_tokens_per_s, self.disk.read_tokens_per_s
        return prefill / read if prefill and read else UNMEASURED_PULL_COST

    def pull_cost(self, now_s: float) -> float:
        """The time to pull a token over the time to compute it."""
        prefill = self.prefill_tokens_per_s
        pull = self.load.pull_tokens_per_s or self.estimate.pull_tokens_per_s
        if not (prefill and pull):
            return UNMEASURED_PULL_COST
        cost, judged_s = prefill / pull, self.last_pull_s
        if not self.load.pull_tokens_per_s:  # An estimate holds for as long as a measurement does.
            judged_s = max(judged_s, self.first_prompt_s)
        is_due = cost >= 1 and now_s - judged_s >= PULL_RETRY_S
        return UNMEASURED_PULL_COST if is_due else cost


class Seat(NamedTuple):
    """A router's place among the routers."""

    number: int = 0
    num_routers: int = 1


class Plan(NamedTuple):
    num_blocks: int  # The hit
    wait: float = 0.0  # For the blocks that are not in memory
    pulls: bool = False


@dataclass(frozen=True)
class HashedPrompt:
    hashes: Sequence[int]  # Empty if it may not use the cache.
    num_tokens: int
    block_size: int
    now_s: float
    pullable_blocks: int  # The longest prefix that some worker could send.
    seat: Seat
    state_hashes: Sequence[int] = ()  # For each block, if the model has states.
    pressure: float = 0.0  # The share of recently computed prompt tokens that had been evicted
    source_cost: float = 0.0  # The `disk_cost` of whoever would send it, if it is not in memory

    def held_blocks(self, worker: WorkerView, known: int = 0) -> int:
        return self.count_blocks(worker.holdings.holds, known)

    def count_blocks(self, holds: Callable[[int], bool], known: int = 0) -> int:
        """Count the leading blocks that can be resumed, taking the first `known` for granted."""
        held = count_leading(self.hashes, holds, known)
        return count_resumable(self.state_hashes, holds, held, known) if self.state_hashes else held

    def last_hash(self, num_blocks: int) -> int:
        """What a worker that can resume so many blocks has announced."""
        return (self.state_hashes or self.hashes)[num_blocks - 1]

    def ends_at(self, worker: WorkerView, num_blocks: int, known: int) -> bool:
        """Whether `held_blocks(worker, known)` is `num_blocks`, if two lookups can tell."""
        if self.state_hashes:
            return False
        holds, hashes = worker.holdings.holds, self.hashes
        reaches = num_blocks == known or holds(hashes[num_blocks - 1])
        return reaches and not (num_blocks < len(hashes) and holds(hashes[num_blocks]))

    def longest_held(self, workers: Iterable[WorkerView]) -> int:
        longest = 0
        for worker in workers:
            longest = self.held_blocks(worker, longest)
        return longest

    def longest_kv(self, workers: Iterable[WorkerView]) -> int:
        """The most leading blocks of which some worker has the KV, with a state or without."""
        longest = 0
        for worker in workers:
            longest = count_leading(self.hashes, worker.holdings.holds, longest)
        return longest

    def longest_computed(self, workers: Iterable[WorkerView]) -> int:
        """The same, without what is only expected."""
        longest = 0
        for worker in workers:
            longest = count_leading(self.hashes, worker.holdings.has_announced, longest)
        return longest

    def pull_saving(self, worker: WorkerView, num_tokens: int) -> float:
        """The prefill that pulling so many tokens spares, less its cost. A state goes with them."""
        moved = num_tokens + worker.state_blocks * self.block_size
        return num_tokens - moved * max(worker.pull_cost(self.now_s), self.source_cost)

    def pulled_tokens(self, worker: WorkerView, held_blocks: int) -> int:
        """How many tokens this worker would pull: none, unless that beats computing them."""
        num_tokens = (self.pullable_blocks - held_blocks) * self.block_size
        if num_tokens < MIN_PULL_TOKENS or self.pull_saving(worker, num_tokens) <= 0:
            return 0
        # Nothing holds pulled blocks until admission, so a worker short of memory would lose them.
        in_use = worker.load.held_blocks * self.block_size + worker.queued_tokens
        room = worker.capacity.num_blocks * self.block_size - PULL_HEADROOM * in_use
        states = 2 * worker.state_blocks * self.block_size
        return num_tokens if self.num_tokens + states <= room else 0

    def plan(self, worker: WorkerView, held_blocks: int, known: int = 0) -> Plan:
        """The quickest way for a worker to come by this prompt: its disk, a pull, or neither."""
        size, in_memory = self.block_size, held_blocks
        best = Plan(held_blocks)
        if worker.holdings.has_disk:
            in_memory = min(self.count_blocks(worker.holdings.in_memory, known), held_blocks)
            read = (held_blocks - in_memory) * size
            read_cost = (read + worker.state_blocks * size) * worker.disk_cost
            best = Plan(held_blocks, read_cost) if read_cost < read else Plan(in_memory)
        if self.pullable_blocks > held_blocks and (pulled := self.pulled_tokens(worker, in_memory)):
            pull = Plan(self.pullable_blocks, pulled - self.pull_saving(worker, pulled), True)
            return min(best, pull, key=lambda plan: plan.wait - plan.num_blocks * size)
        return best


# Returns the chosen worker, and the reason in a word.
Rule = Callable[[HashedPrompt, list[WorkerView]], tuple[WorkerView, str]]


@dataclass(slots=True)
class Fork:
    """A block after which prompts have gone different ways."""

    branches: int = 1
    heat: float = 1.0  # Counts the prompts that pass through it, and fades with those that don't.
    last_prompt: int = 0


class CommonPrefixes:
    """Learns the prefixes, such as system prompts, that every worker will need.

    A prefix is common when more prompts branch from it than there are workers, and it carries more
    than half a worker's share of recent prompts. Without the second condition, every document
    would in time be copied everywhere.
    """

    def __init__(self) -> None:
        self._forks: OrderedDict[int, Fork] = OrderedDict()
        self._num_prompts = 0
        self.hot_blocks = 0  # Of the last prompt that was observed

    def observe(self, hashes: Sequence[int], known_blocks: int, num_workers: int) -> int:
        """Record a prompt that starts with `known_blocks` cached blocks. Count the common ones."""
        self._num_prompts += 1
        if 0 < known_blocks < len(hashes):
            self._branch(hashes[known_blocks - 1])
        fading = 1 - 1 / max(2 * num_workers**2, MIN_HEAT_PROMPTS)
        common = self.hot_blocks = 0
        # The last block is never common, so that there is always a key to hash.
        depths = range(min(known_blocks, len(hashes) - 1))
        for at in compress(depths, map(self._forks.__contains__, hashes)):
            fork = self._forks[hashes[at]]
            fork.heat = fork.heat * fading ** (self._num_prompts - fork.last_prompt) + 1
            fork.last_prompt = self._num_prompts
            if fork.heat >= HOT_PROMPTS:
                self.hot_blocks = at + 1
            if min(fork.branches, fork.heat) > num_workers:
                common = at + 1
        return common

    def _branch(self, block: int) -> None:
        self._forks.setdefault(block, Fork(last_prompt=self._num_prompts)).branches += 1
        self._forks.move_to_end(block)
        if len(self._forks) > MAX_FORKS:
            self._forks.popitem(last=False)


class Affinity:
    """Go where the queue plus the weighted work is least; among near equals, go by the hash.

    A common prefix will be needed everywhere, so every worker counts as holding it. That is how a
    hot prefix spreads, and why an idle fleet does not fill one worker's cache alone.
    """

    def __init__(self) -> None:
        self._common_prefixes = CommonPrefixes()
        self._unreported_tokens = 0.0  # A moving mean, over this router's decisions.

    def __call__(self, prompt: HashedPrompt, workers: list[WorkerView]) -> tuple[WorkerView, str]:
        longest = prompt.longest_held(workers)
        forks_at = prompt.longest_kv(workers) if prompt.state_hashes else longest
        common = self._common_prefixes.observe(prompt.hashes, forks_at, len(workers))
        is_blind = not all(worker.holdings.followed for worker in workers)
        if common * prompt.block_size > MAX_TWICE_TOKENS and not is_blind:
            computed = min(common, prompt.longest_computed(workers))
            common = (
                computed if (common - computed) * prompt.block_size > MAX_TWICE_TOKENS else common
            )
        costs = _costs(prompt, workers, common, longest, self._common_prefixes.hot_blocks)
        is_held = longest > common
        if prompt.seat.num_routers > 1 and not is_blind:  # Blind routers agree by the hash.
            unseen = self._unseen_tokens(prompt, workers)
            for worker in _dealt_to_others(prompt, list(costs)):
                if not is_held or not worker.holdings.holds(prompt.last_hash(longest)):
                    costs[worker] += unseen
        bound = min(costs.values()) + (0 if is_held else _home_slack(prompt, common, is_blind))
        key = prompt.hashes[common] if prompt.hashes else prompt.num_tokens
        chosen = _rendezvous(key, [worker for worker, cost in costs.items() if cost <= bound])
        if is_held:
            return chosen, "prefix" if prompt.held_blocks(chosen, common) == longest else "load"
        return chosen, "hash" if chosen is _rendezvous(key, workers) else "load"

    def _unseen_tokens(self, prompt: HashedPrompt, workers: list[WorkerView]) -> float:
        """Guess what other routers have sent to each of their workers since the last reports.

        They probably have as much on the way as this one usually has, which is nothing in quiet
        traffic. Charging it keeps routers from all rushing to the same emptiest worker.
        """
        unreported = sum([worker.unreported_tokens for worker in workers])
        self._unreported_tokens += (unreported - self._unreported_tokens) / BURST_PROMPTS
        share = min(1, prompt.seat.num_routers / len(workers))
        return UNSEEN_WEIGHT * share * self._unreported_tokens


def _costs(
    prompt: HashedPrompt, workers: list[WorkerView], common: int, longest: int, hot: int
) -> dict[WorkerView, float]:
    """A second copy of a prefix evicts others, and costs as much of them as would be wanted again.

    A pull usually leaves no second copy, since the holder gives its own up. It keeps a hot prefix,
    though, and on a busy fleet it often has requests for any other.
    """
    costs, held, size = {}, common, prompt.block_size
    busy = BUSY_WEIGHT * sum([worker.load.num_waiting for worker in workers]) / len(workers)
    weight = RECOMPUTE_WEIGHT + busy
    crowd = CROWD_FACTOR * sum([it.num_requests for it in workers]) / len(workers) + CROWD_MARGIN
    for worker in workers:
        # Most workers hold as much as the one before, which two lookups confirm. Only the others
        # need a search.
        if longest > common and not prompt.ends_at(worker, held, common):
            held = prompt.held_blocks(worker, common)
        plan, num_requests = prompt.plan(worker, held, common), worker.num_requests
        costs[worker] = (
            _load_cost(worker, size)
            + CROWD_TOKENS * max(num_requests - crowd, 0)
            + (weight + STALL_WEIGHT * num_requests) * (prompt.num_tokens - plan.num_blocks * size)
            + FETCH_WEIGHT * plan.wait
            + (MOVE_TOKENS if held < longest else 0)
        )
        if prompt.pressure:
            lacks_common = held == common > 0 and not worker.holdings.holds(prompt.last_hash(held))
            hot_copy = max(hot - (prompt.held_blocks(worker) if lacks_common else held), 0)
            copied = weight * hot_copy + busy * max(longest - held, 0)
            costs[worker] += prompt.pressure * copied * size
    return costs


def _load_cost(worker: WorkerView, block_size: int) -> float:
    load = worker.load
    fullness = load.held_blocks / worker.capacity.num_blocks
    return (
        worker.queued_tokens
        + REQUEST_TOKENS * worker.num_requests
        + CONTEXT_WEIGHT * load.context_tokens
        + FULL_WEIGHT * fullness**2 * load.held_blocks * block_size
    )


def _dealt_to_others(prompt: HashedPrompt, workers: list[WorkerView]) -> list[WorkerView]:
    """The workers that other routers should prefer.

    All routers rank the workers alike, emptiest first, and take them in turn as if dealing cards.
    """
    own, num_routers = prompt.seat
    hands = min(num_routers, len(workers))
    ranked = sorted(workers, key=lambda w: (w.load.queued_tokens, w.load.context_tokens, w.id))
    return [worker for rank, worker in enumerate(ranked) if rank % hands != own % hands]


def _home_slack(prompt: HashedPrompt, common: int, is_blind: bool) -> float:
    if not prompt.hashes:
        return 0
    own_tokens = prompt.num_tokens - common * prompt.block_size
    if is_blind:
        return BLIND_HOME_SLACK * own_tokens + BLIND_HOME_TOKENS
    return HOME_SLACK * own_tokens


def _rendezvous(key: int, workers: list[WorkerView]) -> WorkerView:
    """Rendezvous hashing: all routers agree, and a new or lost worker moves only its own keys."""
    return max(workers, key=lambda w: blake2b(f"{key} {w.id}".encode(), digest_size=8).digest())


class RoundRobin:
    def __init__(self) -> None:
        self._turns = count()

    def __call__(self, prompt: HashedPrompt, workers: list[WorkerView]) -> tuple[WorkerView, str]:
        return workers[next(self._turns) % len(workers)], "turn"


class LeastLoaded:
    """The fewest queued tokens, then the fewest requests; equals take turns."""

    def __init__(self) -> None:
        self._take_turns = RoundRobin()

    def __call__(self, prompt: HashedPrompt, workers: list[WorkerView]) -> tuple[WorkerView, str]:
        least = min((worker.queued_tokens, worker.num_requests) for worker in workers)
        equals = [w for w in workers if (w.queued_tokens, w.num_requests) == least]
        return self._take_turns(prompt, equals)[0], "load"


RULES: dict[str, Callable[[], Rule]] = {
    "affinity": Affinity,
    "round-robin": RoundRobin,
    "least-loaded": LeastLoaded,
}
