"""Public and generated traffic, for judging routing and eviction at any load.

Policies are tuned on `TUNED`. `HELD_OUT` is only for reporting: a kind
that has been used to choose a constant moves to `TUNED`.
"""

import os
from collections.abc import Callable, Iterator
from itertools import count, islice
from math import log
from pathlib import Path
from random import Random
from typing import NamedTuple

from benchmarks.routing_traces import documents_trace
from warmfleet.cluster.commands.replay.references import hit_rate, lru_hits
from warmfleet.cluster.commands.replay.setup import Setup
from warmfleet.cluster.commands.replay.trace import Trace, TraceRequest, read_trace

BLOCK_SIZE = 512
DURATION_S = 1200.0


class Text(NamedTuple):
    ids: list[int]  # Of its whole blocks
    num_tokens: int


EMPTY = Text([], 0)


class Script:
    """Gathers the requests of one trace."""

    def __init__(self, seed: str) -> None:
        self.random, self._ids = Random(seed), count()
        self._requests: list[TraceRequest] = []

    def around(self, median: float, spread: float, most: float = 100_000) -> float:
        return min(self.random.lognormvariate(log(median), spread), most)

    def arrivals(self, per_second: float, from_s: float = -DURATION_S / 4) -> Iterator[float]:
        """A Poisson process. It starts early, so that the trace begins among sessions."""
        while (from_s := from_s + self.random.expovariate(per_second)) < DURATION_S:
            yield from_s

    def extend(self, text: Text, num_tokens: float) -> Text:
        total = text.num_tokens + int(num_tokens) + 1
        return Text(text.ids + list(islice(self._ids, total // BLOCK_SIZE - len(text.ids))), total)

    def ask(self, time_s: float, text: Text, num_new: float, num_output: float) -> Text:
        """Send a text with more tokens after it, and return all that with the answer."""
        ids, num_tokens = prompt = self.extend(text, num_new)
        if 0 <= time_s < DURATION_S and num_tokens < 128_000:
            ids = ids + list(islice(self._ids, bool(num_tokens % BLOCK_SIZE)))
            self._requests.append(TraceRequest(time_s, num_tokens, int(num_output) + 1, ids))
        return self.extend(prompt, num_output)

    def chat(self, time_s: float, text: Text, goes_on: float, pause_s: float, size: float) -> None:
        """Turns of about `size` new tokens. After each, another follows with a fixed chance."""
        while True:
            text = self.ask(time_s, text, self.around(size, 1), self.around(150, 0.7, 1000))
            if self.random.random() > goes_on:
                return
            time_s += 5 + self.around(pause_s, 0.9)

    def trace(self) -> Trace:
        return Trace(BLOCK_SIZE, sorted(self._requests, key=lambda request: request.time_s))


def readers() -> Trace:
    """Long documents that each get a few questions, minutes apart, among short chats."""
    script = Script("readers")
    for start_s in script.arrivals(0.45, -DURATION_S):
        document = script.extend(EMPTY, script.around(19_000, 0.75))
        for _ in range(int(script.around(4, 0.8, 30)) + 1):
            asked_s = start_s + script.random.uniform(0, 900)
            script.ask(asked_s, document, script.around(40, 0.5), script.around(40, 1, 500))
    for start_s in script.arrivals(0.4):
        script.chat(start_s, EMPTY, 0.7, 40, 100)
    return script.trace()


def branching() -> Trace:
    """Agents that call tools, and now and then fork helpers, which start from the same context."""
    script = Script("branching")
    heads = [script.extend(EMPTY, size) for size in (3000, 8000, 14_000)]

    def work(time_s: float, text: Text, num_turns: int, may_fork: bool) -> None:
        for _ in range(num_turns):
            text = script.ask(time_s, text, script.around(1200, 1.1), script.around(80, 0.7, 600))
            time_s += 4 + script.around(25, 1.4)
            if may_fork and script.random.random() < 0.12:
                for _ in range(script.random.randint(2, 5)):
                    work(time_s + script.random.random(), text, script.random.randint(1, 5), False)
                time_s += 90

    for start_s in script.arrivals(0.14, -DURATION_S):
        work(start_s, script.random.choice(heads), int(script.around(9, 0.7, 40)) + 1, True)
    return script.trace()


def bursts() -> Trace:
    """Batch jobs that send many prompts on one text at once, and chats that come in waves."""
    script = Script("bursts")
    head = script.extend(EMPTY, 1000)
    for start_s in script.arrivals(0.06, -DURATION_S):
        text = script.extend(head, script.around(12_000, 0.8))
        for _ in range(script.random.choice([1, 1, 2, 3])):
            for _ in range(int(script.around(7, 0.7, 40)) + 1):
                sent_s = start_s + script.random.uniform(0, 2)
                script.ask(sent_s, text, script.around(700, 0.8), script.around(60, 0.6, 400))
            start_s += script.around(350, 0.6)
    for start_s in script.arrivals(1.1):
        if start_s % 120 < 50:
            script.chat(start_s, script.extend(head, script.around(7000, 1)), 0.65, 150, 300)
    return script.trace()


def news() -> Trace:
    """Questions about articles whose popularity is skewed, and fades with their age."""
    script = Script("news")
    heads = [script.extend(EMPTY, size) for size in (600, 2000)]
    for start_s in script.arrivals(0.6, -DURATION_S):
        article = script.extend(script.random.choice(heads), script.around(11_000, 0.6))
        for _ in range(min(int(script.random.paretovariate(1.05)), 200)):
            script.chat(start_s + script.random.expovariate(1 / 600), article, 0.15, 30, 150)
    return script.trace()


def support() -> Trace:
    """Forty assistants with long instructions, whose users ask once, or else stay for long."""
    script = Script("support")
    heads = [script.extend(EMPTY, script.around(5000, 0.6)) for _ in range(40)]
    weights = [1 / rank for rank in range(1, len(heads) + 1)]
    for start_s in script.arrivals(1.5, -DURATION_S):
        [head] = script.random.choices(heads, weights)
        goes_on = 0.88 if script.random.random() < 0.2 else 0.1
        script.chat(start_s, script.extend(head, script.around(3000, 1.1)), goes_on, 130, 900)
    return script.trace()


def reviews() -> Trace:
    """Jobs on a few large repositories. Each reads a change, asks several things about it at once,
    and may do so again when the change is revised."""
    script = Script("reviews")
    repositories = [script.extend(EMPTY, script.around(9000, 0.7)) for _ in range(60)]
    weights = [rank**-0.7 for rank in range(1, len(repositories) + 1)]
    for time_s in script.arrivals(0.3, -DURATION_S):
        [text] = script.random.choices(repositories, weights)
        for _ in range(script.random.choice([1, 1, 2, 2, 4])):
            text = script.ask(time_s, text, script.around(5000, 0.9), script.around(200, 0.5, 800))
            for _ in range(script.random.choice([0, 2, 3, 12])):
                sent_s = time_s + 15 + script.random.random()
                script.ask(sent_s, text, script.around(400, 0.8), script.around(80, 0.6, 400))
            time_s += 30 + script.around(250, 0.8)
    return script.trace()


DATA = Path(os.environ.get("WARMFLEET_DATA", Path(__file__).parents[2] / "shared" / "data"))
Kinds = dict[str, Callable[[], Trace]]
TUNED: Kinds = {
    "conversation": lambda: read_trace(DATA / "mooncake_conversation_trace.jsonl"),
    "agents": lambda: read_trace(DATA / "coding_agent_trace.jsonl"),
    "documents": documents_trace,
    "readers": readers,
    "branching": branching,
    "bursts": bursts,
}
HELD_OUT: Kinds = {"reviews": reviews, "news": news, "support": support}
TRACES = TUNED | HELD_OUT


def pooled_rate(trace: Trace, setup: Setup) -> float:
    num_blocks = setup.workers * (setup.cache_tokens // trace.block_size)
    return hit_rate(trace, lru_hits(trace, num_blocks))


def at_load(trace: Trace, load: float, setup: Setup) -> Trace:
    """Rescale time, so that what a pooled cache misses takes this share of the fleet's prefill."""
    requests = trace.requests
    missed = sum(it.num_prompt_tokens for it in requests) * (1 - pooled_rate(trace, setup))
    duration_s = missed / (load * setup.workers * setup.cost.prefill_tokens_per_s)
    scale = duration_s / requests[-1].time_s
    return Trace(trace.block_size, [it._replace(time_s=it.time_s * scale) for it in requests])
