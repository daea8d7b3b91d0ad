"""Other routers' rules, with their default constants, for comparison in replay.

They see the fleet as our rule does: the same index, load reports and bookings. Equal scores take
turns, so that none is hurt by always choosing the first worker.
"""

from collections import Counter, defaultdict
from collections.abc import Callable

from warmfleet.router.routing.index import count_leading
from warmfleet.router.routing.rules import HashedPrompt, RoundRobin, Rule, WorkerView


class Peer:
    def __init__(self) -> None:
        self._take_turns = RoundRobin()

    def lowest(
        self, prompt: HashedPrompt, workers: list[WorkerView], score: Callable[[WorkerView], float]
    ) -> tuple[WorkerView, str]:
        scores = {worker: score(worker) for worker in workers}
        least = min(scores.values())
        return self._take_turns(prompt, [w for w in workers if scores[w] == least])[0], "score"


def matched_tokens(prompt: HashedPrompt, worker: WorkerView) -> int:
    return prompt.held_blocks(worker) * prompt.block_size


def prefill_tokens(prompt: HashedPrompt, worker: WorkerView) -> float:
    """The queue and this prompt's uncached part, less what a pull saves where pulls are on."""
    held = prompt.held_blocks(worker)
    saved = prompt.pulled_tokens(worker, held) * (1 - worker.pull_cost(prompt.now_s))
    return worker.queued_tokens + prompt.num_tokens - held * prompt.block_size - saved


class Dynamo(Peer):
    """The fewest blocks to prefill, plus the blocks of the requests that run there."""

    def __call__(self, prompt: HashedPrompt, workers: list[WorkerView]) -> tuple[WorkerView, str]:
        def blocks(worker: WorkerView) -> float:
            tokens = prefill_tokens(prompt, worker) + worker.unreported_tokens
            return tokens / prompt.block_size + worker.load.held_blocks

        return self.lowest(prompt, workers, blocks)


class LlmD(Peer):
    """The highest 2 × matched share + free memory + shortness of the queue, each from 0 to 1."""

    def __call__(self, prompt: HashedPrompt, workers: list[WorkerView]) -> tuple[WorkerView, str]:
        waiting = {worker: worker.num_requests - worker.load.num_running for worker in workers}
        fewest, most = min(waiting.values()), max(waiting.values())

        def score(worker: WorkerView) -> float:
            matched = prompt.held_blocks(worker) / max(len(prompt.hashes), 1)
            free = 1 - worker.load.held_blocks / worker.capacity.num_blocks
            short = (most - waiting[worker]) / (most - fewest) if most > fewest else 1
            return -(2 * matched + free + short)

        return self.lowest(prompt, workers, score)


class SGLang(Peer):
    """The best match if it passes 30% and the loads are in balance; else the lowest load."""

    def __call__(self, prompt: HashedPrompt, workers: list[WorkerView]) -> tuple[WorkerView, str]:
        loads = [worker.num_requests for worker in workers]
        is_balanced = max(loads) - min(loads) <= 64 or max(loads) <= 1.5 * min(loads)
        best = max(matched_tokens(prompt, worker) for worker in workers)
        if is_balanced and best > 0.3 * prompt.num_tokens:
            workers = [worker for worker in workers if matched_tokens(prompt, worker) == best]
        return self.lowest(prompt, workers, lambda worker: worker.num_requests)


class RayPrefix(Peer):
    """The best match among all it has sent, if over 10%; else whoever was sent the least text."""

    def __init__(self) -> None:
        super().__init__()
        self._sent: defaultdict[str, set[int]] = defaultdict(set)
        self._sent_tokens: Counter[str] = Counter()

    def __call__(self, prompt: HashedPrompt, workers: list[WorkerView]) -> tuple[WorkerView, str]:
        matches = {w: count_leading(prompt.hashes, self._sent[w.id].__contains__) for w in workers}
        best = max(matches.values())
        if best * prompt.block_size > 0.1 * prompt.num_tokens:
            holders = [worker for worker in workers if matches[worker] == best]
            chosen, reason = self.lowest(prompt, holders, lambda worker: worker.num_requests)
        else:
            chosen, reason = self.lowest(prompt, workers, lambda w: self._sent_tokens[w.id])
        self._sent[chosen.id].update(prompt.hashes)
        self._sent_tokens[chosen.id] += prompt.num_tokens - matches[chosen] * prompt.block_size
        return chosen, reason


class LMetric(Peer):
    """The lowest product of tokens to prefill and batch size."""

    def __call__(self, prompt: HashedPrompt, workers: list[WorkerView]) -> tuple[WorkerView, str]:
        return self.lowest(
            prompt, workers, lambda w: prefill_tokens(prompt, w) * (w.num_requests + 1)
        )


PEER_RULES: dict[str, Callable[[], Rule]] = {
    "dynamo": Dynamo,
    "llm-d": LlmD,
    "sglang": SGLang,
    "ray": RayPrefix,
    "lmetric": LMetric,
}
