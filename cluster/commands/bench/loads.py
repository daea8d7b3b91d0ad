"""The traffic that a benchmark sends.

Prompts are drawn from short common words, each of which is one token in the usual tokenizers. A
load therefore has the length asked for, with no tokenizer at hand. Sessions are made as they are
sent, so that a long trace is never in memory as text.
"""

from collections.abc import Iterable, Iterator, Sequence
from math import ceil
from random import Random
from typing import NamedTuple

from warmfleet.cluster.commands.replay.trace import Trace

_VOCABULARY = """
    time year people way day man thing woman life child world school state family student group
    country problem hand part place case week company system program question work night point
    home water room mother area money story fact month lot right study book eye job word business
    issue side kind head house service friend father power hour game line end member law car city
    name team minute idea body back parent face level office door health person art war history
    party result change morning reason research girl food moment air teacher force foot boy age
    policy process music market sense nation plan college interest death effect class control care
    field role effort rate heart show leader light voice wife mind price report son view town road
"""
WORDS = [f" {word}" for word in _VOCABULARY.split()]


class Session(NamedTuple):
    """One user's requests. Each is sent when the one before has been answered."""

    prompts: Sequence[str]
    output_tokens: int
    system: str | None = None  # None asks for plain completions; anything else, for a chat.
    start_s: float = 0.0  # The earliest start, from the beginning of the run.


def words(rng: Random, count: int) -> str:
    return "".join(rng.choices(WORDS, k=count))


def completions(
    rng: Random, count: int, prompt_tokens: int, output_tokens: int, prefix_tokens: int = 0
) -> Iterator[Session]:
    """Single prompts, each of which follows one shared prefix with words of its own."""
    prefix = words(rng, prefix_tokens)
    for _ in range(count):
        yield Session([prefix + words(rng, prompt_tokens)], output_tokens)


def chats(
    rng: Random, count: int, prompt_tokens: int, output_tokens: int, prefix_tokens: int, turns: int
) -> Iterator[Session]:
    """Chats under one system prompt. Each turn resends the server's own earlier answers."""
    system = words(rng, prefix_tokens)
    for _ in range(count):
        yield Session([words(rng, prompt_tokens) for _ in range(turns)], output_tokens, system)


def traced(rng: Random, trace: Trace, speed: float = 1, shrink: int = 1) -> Iterator[Session]:
    """A trace's requests. Equal ids become equal text, so prompts share what the trace's did."""
    salt = rng.random()
    for request in trace.requests:
        blocks = []
        for index, id_ in enumerate(request.ids):
            size = min(trace.block_size, request.num_prompt_tokens - index * trace.block_size)
            blocks.append(words(Random(f"{salt} {id_}"), ceil(size / shrink)))
        output_tokens = max(1, ceil(request.num_output_tokens / shrink))
        yield Session(["".join(blocks)], output_tokens, start_s=request.time_s / speed)


def at_rate(rng: Random, sessions: Iterable[Session], per_s: float) -> Iterator[Session]:
    """Let sessions arrive as a Poisson process."""
    now_s = 0.0
    for session in sessions:
        yield session._replace(start_s=now_s)
        now_s += rng.expovariate(per_s)
