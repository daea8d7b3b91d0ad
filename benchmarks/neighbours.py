"""What costly sampling does to another tenant's stream: `python -m benchmarks.neighbours`.

One engine runs a plain stream beside a heavy caller. That caller's choices take their part of each
step whatever they ask for, so each case is set against the same requests with plain sampling.
"""

from itertools import count, pairwise
from random import Random
from time import perf_counter

import typer
from llguidance import LLMatcher

from benchmarks.servers import MODEL, download
from warmfleet.worker.build import build_engine
from warmfleet.worker.config import EngineConfig, SchedulerConfig
from warmfleet.worker.engine import Engine
from warmfleet.worker.protocol import Choice, Request, Sampling, hash_blocks, root_hash

ROOT = root_hash("benchmark")
PLAIN = Sampling(60, temperature=1.0)
MAX_CASE_S = 15
REGEX = LLMatcher.grammar_from_regex(r"(.|\n)*a(.|\n){200}z")
AMBIGUOUS = 'x: x x x | x x | /[a-z]/ | " "'
SHORT, LONG = [7] * 8, Random(0).sample(range(100, 49_000), 2000)

Call = tuple[list[int], Sampling, int]  # A prompt, its sampling and its number of choices

_request_ids = count()


def large_grammar(seed: int) -> str:
    random = Random(seed)
    return LLMatcher.grammar_from_json_schema({"enum": [str(random.random()) for _ in range(9999)]})


def cases() -> dict[str, list[Call]]:
    def following(grammar: str, n: int = 1) -> Call:
        return SHORT, PLAIN._replace(grammar=grammar), n

    biases = [(token, 1.0) for token in LONG[:1024]]
    return {
        "a costly regex, n=16": [following(REGEX, 16)],
        "an ambiguous grammar, n=16": [following(f"start: x\n{AMBIGUOUS}", 16)],
        "the same after cheap text": [following(f'start: "1 2 3 4 " x\n{AMBIGUOUS}', 16)],
        "100 large grammars": [following(large_grammar(seed)) for seed in range(100)],
        "1,024 biases, n=128": [(SHORT, PLAIN._replace(logit_bias=biases), 128)],
        "a penalty on 2,000 tokens, n=128": [(LONG, PLAIN._replace(repetition_penalty=1.1), 128)],
    }


def submit(engine: Engine, tenant: str, tokens: list[int], sampling: Sampling, n: int) -> int:
    hashes = hash_blocks(ROOT, tokens, engine.capacity.block_size)
    choices = [Choice(number) for number in range(n)]
    request = Request(next(_request_ids), ROOT, tokens, hashes, sampling, choices, tenant=tenant)
    engine.submit(request)
    return request.id


def time_stream(engine: Engine, heavy: list[Call]) -> str:
    """Time a stream for as long as the heavy caller lasts."""
    stream = submit(engine, "light", SHORT, PLAIN._replace(max_tokens=1000), 1)
    for call in heavy:
        submit(engine, "heavy", *call)
    times_s, num_heavy = [perf_counter()], 0
    stop_s = times_s[0] + MAX_CASE_S
    while stream in engine.groups and len(engine.groups) > 1 and times_s[-1] < stop_s:
        for output in engine.step(perf_counter()).outputs:
            if output.request_id == stream:
                times_s.append(perf_counter())
            else:
                num_heavy += 1
    for request_id in list(engine.groups):
        engine.abort(request_id)
    finish(engine)
    gap_s = max(later - earlier for earlier, later in pairwise(times_s))
    speed = (len(times_s) - 1) / (times_s[-1] - times_s[0])
    return f"{speed:6.1f} tokens/s, longest gap {gap_s:5.2f} s, beside {num_heavy:4} heavy tokens"


def finish(engine: Engine) -> None:
    while engine.busy:
        engine.step(perf_counter())


def main(model: str = MODEL, only: str = "") -> None:
    limits = SchedulerConfig(draft_tokens=0)
    engine = build_engine(EngineConfig(download(model), cache_tokens=16_384, scheduler=limits))
    submit(engine, "light", LONG, Sampling(1, grammar='start: "a"'), 1)  # Loads the tokenizer.
    finish(engine)
    for name, calls in cases().items():
        if only in name:
            plain = time_stream(engine, [(tokens, PLAIN, n) for tokens, _, n in calls])
            print(f"{name:34}{time_stream(engine, calls)}\n{'  if plain':34}{plain}", flush=True)


if __name__ == "__main__":
    typer.run(main)
