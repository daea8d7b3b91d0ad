"""Traces that the routing benchmark makes for itself."""

from itertools import count, islice
from random import Random

from warmfleet.cluster.commands.replay.trace import Trace, TraceRequest


def documents_trace(num_requests: int = 2500, per_second: float = 6.0) -> Trace:
    """Single questions about 600 documents of Zipf popularity, behind four system prompts."""
    random, ids, block_size = Random(0), count(), 256
    heads = [list(islice(ids, random.randint(2, 12))) for _ in range(4)]
    documents = [
        random.choice(heads) + list(islice(ids, random.randint(8, 96))) for _ in range(600)
    ]
    weights = [1 / rank for rank in range(1, len(documents) + 1)]
    requests, time_s = [], 0.0
    for document in random.choices(documents, weights, k=num_requests):
        question = random.randint(20, 800)
        blocks = document + list(islice(ids, -(-question // block_size)))
        num_tokens = len(document) * block_size + question
        requests.append(TraceRequest(time_s, num_tokens, random.randint(20, 400), blocks))
        time_s += random.expovariate(per_second)
    return Trace(block_size, requests)


def overlaid(trace: Trace, copies: int, duration_s: float) -> Trace:
    """The traffic of `copies` times as many users: stretches of the trace, played side by side.

    The copies share no block but the first, which stands for the service's system prompt.
    """
    num_ids = 1 + max(max(request.ids) for request in trace.requests)
    spacing_s = (trace.requests[-1].time_s - duration_s) / copies
    requests = [
        request._replace(
            time_s=request.time_s - copy * spacing_s,
            ids=request.ids[:1] + [block + copy * num_ids for block in request.ids[1:]],
        )
        for copy in range(copies)
        for request in trace.requests
        if 0 <= request.time_s - copy * spacing_s < duration_s
    ]
    return Trace(trace.block_size, sorted(requests, key=lambda request: request.time_s))
