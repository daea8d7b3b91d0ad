"""Hit rates of one pooled cache that serves a trace's prompts in order, counted in tokens."""

from collections import OrderedDict
from heapq import heappop, heappush
from itertools import takewhile

from warmfleet.cluster.commands.replay.trace import Trace, TraceRequest


def lru_hits(trace: Trace, num_blocks: int) -> list[int]:
    """The leading blocks that each request finds, if the least recently used go first."""
    cache: OrderedDict[int, None] = OrderedDict()
    hits = []
    for request in trace.requests:
        hits.append(len(list(takewhile(cache.__contains__, request.ids))))
        for block in reversed([*request.ids, *request.output_ids]):  # The tail goes first.
            cache[block] = None
            cache.move_to_end(block)
        while len(cache) > num_blocks:
            cache.popitem(last=False)
    return hits


def optimal_hits(trace: Trace, num_blocks: int) -> list[int]:
    """The same under Belady's policy, which evicts the block whose next use is furthest off."""
    cache: dict[int, int] = {}  # Each block's next use.
    furthest: list[tuple[int, int, int]] = []  # Has stale entries too.
    hits = []
    for request, next_uses in zip(trace.requests, _next_uses(trace), strict=True):
        hits.append(len(list(takewhile(cache.__contains__, request.ids))))
        for depth, block in enumerate([*request.ids, *request.output_ids]):
            cache[block] = next_uses[depth]
            heappush(furthest, (-next_uses[depth], -depth, block))
        while len(cache) > num_blocks:
            next_use, _, block = heappop(furthest)
            if cache.get(block) == -next_use:
                del cache[block]
    return hits


def _next_uses(trace: Trace) -> list[list[int]]:
    never = len(trace.requests)
    upcoming: dict[int, int] = {}
    uses = []
    for number, request in reversed(list(enumerate(trace.requests))):
        uses.append([upcoming.get(block, never) for block in [*request.ids, *request.output_ids]])
        upcoming.update(dict.fromkeys(request.ids, number))
    return uses[::-1]


def hit_rate(trace: Trace, hits: list[int]) -> float:
    def cached(request: TraceRequest, num_blocks: int) -> int:
        return min(num_blocks * trace.block_size, request.num_prompt_tokens - 1)

    total = sum(request.num_prompt_tokens for request in trace.requests)
    return sum(map(cached, trace.requests, hits)) / total
