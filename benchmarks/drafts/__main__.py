"""Time warmfleet with drafts on and off, in alternating pairs, and then each peer with its own."""

import argparse
import asyncio
import json
from collections.abc import Sequence
from pathlib import Path
from statistics import median

from benchmarks.drafts import tasks
from benchmarks.drafts.tasks import Body
from benchmarks.drafts.timing import Timed, time_alone, time_together
from benchmarks.peers.__main__ import answering
from benchmarks.peers.engines import ENGINES, Launch, Setup, default_cache_gib, warmfleet
from benchmarks.servers import OUT, download, hardware, note, spread
from warmfleet.cluster.commands.bench.client import Client
from warmfleet.worker.config import SchedulerConfig

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
EDIT, CALL, CHAT = "Edit a file", "Quote it in a tool call", "MT-Bench"


def _vllm_flags(num_tokens: int) -> list[str]:
    lookup = {"prompt_lookup_min": 2, "prompt_lookup_max": 8}
    config = {"method": "ngram", "num_speculative_tokens": num_tokens, **lookup}
    calls = ["--enable-auto-tool-choice", "--tool-call-parser", "granite"]
    return ["--speculative-config", json.dumps(config), *calls]


def _llama_flags(match: int, num_tokens: int) -> list[str]:
    sizes = f"--spec-ngram-simple-size-n {match} --spec-ngram-simple-size-m {num_tokens}"
    return f"--spec-type ngram-simple {sizes}".split()


# Each peer's set-ups. The best of all counts, for each workload.
PEER_FLAGS = {"llama.cpp": [_llama_flags(3, 8), _llama_flags(4, 8)], "vllm": [_vllm_flags(8)]}

Loads = dict[str, list[Body]]
# By load, the answers that ended by themselves. One that loops would flatter drafts.
Results = dict[str, list[tuple[Body, Timed]]]


async def measure_ours(setup: Setup, loads: Loads, num_pairs: int, out: Path) -> Results:
    launches = warmfleet(setup, SchedulerConfig.draft_tokens), warmfleet(setup, 0)
    results: Results = {}
    async with (
        answering(launches[0], out / "drafts-on.log") as with_drafts,
        answering(launches[1], out / "drafts-off.log") as without,
    ):
        clients = [with_drafts, without]
        print("| Tokens a second | Drafts on | Off | Ratio within a pair | Pairs | Same text |")
        print("|---|--:|--:|--:|--:|--:|")
        for name, bodies in loads.items():
            pairs = [await _time_pair(clients, body, turn) for turn, body in enumerate(bodies)]
            ended = [(body, it[0], it[1]) for body, it in zip(bodies, pairs, strict=True) if it]
            results[name] = [(body, on) for body, on, _ in ended]
            figures = _compare([(on.tokens_per_s, off.tokens_per_s) for _, on, off in ended])
            num_same = sum(on.text == off.text for _, on, off in ended)
            print(f"| {name}, 1 request | {figures} | {num_same} |", flush=True)
        for name, bodies in loads.items() if num_pairs else ():
            rates: list[list[float]] = [[], []]
            for turn in range(num_pairs):
                for side in (0, 1)[:: (-1) ** turn]:
                    rates[side].append(await time_together(clients[side], bodies))
            figures = _compare(list(zip(*rates, strict=True)))
            print(f"| {name}, {len(bodies)} at once | {figures} | |", flush=True)
    return results


async def _time_pair(clients: list[Client], body: Body, turn: int) -> list[Timed]:
    """With drafts and without, or nothing if the answer does not end."""
    answers = []
    for client in clients[:: (-1) ** turn]:
        answers.append(await time_alone(client, body))
        if not answers[-1].has_ended:
            return []
    return answers[:: (-1) ** turn]


async def measure_peer(launch: Launch, ours: Results, name: str, log: Path) -> None:
    async with answering(launch, log) as client:
        for load in (load for load in (EDIT, CALL) if load in ours):
            try:
                pairs = [(own, await time_alone(client, body)) for body, own in ours[load]]
                figures = _compare(
                    [(a.tokens_per_s, b.tokens_per_s) for a, b in pairs if b.has_ended]
                )
            except RuntimeError as error:
                figures = f"Failed: {error}"
            print(f"| {name} | {load} | {figures} |", flush=True)


def _compare(pairs: Sequence[Sequence[float]]) -> str:
    if not pairs:
        return "No answer ended"
    ours, theirs = map(median, zip(*pairs, strict=True))
    return f"{ours:.1f} | {theirs:.1f} | {spread([a / b for a, b in pairs], 2)} | {len(pairs)}"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.drafts", description=__doc__)
    parser.add_argument("--model", default=MODEL, help="a hub name or a folder")
    parser.add_argument("--peers", nargs="*", choices=PEER_FLAGS, default=list(PEER_FLAGS))
    parser.add_argument("--pairs", type=int, default=5, help="for each load at 16 requests")
    parser.add_argument("--only", default="", help="only the loads whose names contain this")
    arguments = parser.parse_args()
    folder, out = download(arguments.model), OUT / Path(arguments.model).name
    setup = Setup(folder, default_cache_gib(folder))
    loads = {EDIT: tasks.edits(), CALL: tasks.tool_calls(), CHAT: tasks.mt_bench()}
    if not loads[CHAT]:
        note("MT-Bench is left out: name the folder of mt_bench_question.jsonl in WARMFLEET_DATA.")
    loads = {name: bodies for name, bodies in loads.items() if bodies and arguments.only in name}
    peers = {name: ENGINES[name](setup) for name in arguments.peers}  # This installs them.
    print(f"{Path(arguments.model).name} in bfloat16 on {hardware()}\n")
    ours = asyncio.run(measure_ours(setup, loads, arguments.pairs, out))
    if peers:
        print("\n| Peer | Load | warmfleet | The peer | Ratio within a task | Tasks |")
        print("|---|---|--:|--:|--:|--:|")
    for name, launch in peers.items():
        for number, flags in enumerate(PEER_FLAGS[name], 1):
            drafting = launch._replace(command=[*launch.command, *flags])
            log = out / f"drafts-{name}-{number}.log"
            asyncio.run(measure_peer(drafting, ours, f"{name}, set-up {number}", log))


if __name__ == "__main__":
    main()
