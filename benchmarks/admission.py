"""The admission policies under memory pressure: `python -m benchmarks.admission`.

A real engine serves one backlog of requests on replay's virtual clock. An answer ends at its own
length, which the client either states exactly or covers with a generous `max_tokens`.
"""

from random import Random
from statistics import mean

from warmfleet.cluster.commands.replay.setup import Setup
from warmfleet.cluster.commands.replay.worker import VirtualRunner
from warmfleet.worker.config import SchedulerConfig
from warmfleet.worker.engine import Engine
from warmfleet.worker.protocol import Request, Sampling, hash_blocks

ROOT = b"benchmark"
NUM_REQUESTS = 400
CACHE_TOKENS = 32_768
MAX_OUTPUT_TOKENS = 4096
POLICIES = {
    "reserve": SchedulerConfig(admission="reserve"),
    "optimistic": SchedulerConfig(admission="optimistic"),
    "optimistic, no room to grow": SchedulerConfig(admission="optimistic", growth_tokens=0),
}


def submit_backlog(engine: Engine, exact: bool) -> list[int]:
    """Queue prompts of about 800 tokens, and return their answers' lengths, about 400."""
    random, lengths = Random(0), []
    for number in range(NUM_REQUESTS):
        tokens = random.choices(range(1, 50_000), k=1 + int(random.lognormvariate(6.4, 0.8)))
        lengths.append(min(1 + int(random.lognormvariate(5.6, 0.9)), MAX_OUTPUT_TOKENS))
        sampling = Sampling(lengths[-1] if exact else MAX_OUTPUT_TOKENS)
        hashes = hash_blocks(ROOT, tokens, engine.capacity.block_size)
        engine.submit(Request(number, ROOT, tokens, hashes, sampling))
    return lengths


def measure(config: SchedulerConfig, exact: bool) -> str:
    runner = VirtualRunner(Setup(cache_tokens=CACHE_TOKENS), config.block_size)
    engine = Engine(config, runner)
    left = submit_backlog(engine, exact)
    num_tokens, recomputed, now_s = sum(left), 0, 0.0
    first_s: dict[int, float] = {}
    while engine.busy:
        progress = engine.step(now_s)
        now_s += runner.take_work()[0]
        recomputed += sum(news.num_tokens for news in progress.recomputed)
        for output in progress.outputs:
            first_s.setdefault(output.request_id, now_s)
            left[output.request_id] -= 1
            if not left[output.request_id]:
                engine.abort(output.request_id)
    return (
        f"{num_tokens / now_s:.0f} | {mean(first_s.values()):.0f} s "
        f"| {engine.load().total_preemptions} | {recomputed:,}"
    )


if __name__ == "__main__":
    print("| max_tokens | admission | tokens/s | first token | preemptions | recomputed |")
    for exact in True, False:
        for name, config in POLICIES.items():
            stated = "exact" if exact else f"{MAX_OUTPUT_TOKENS:,}"
            print(f"| {stated} | {name} | {measure(config, exact)} |")
