"""Time warmfleet with drafts on and off, in alternating pairs, and then each peer with its own."""

import argparse
import asyncio
import json
from pathlib import Path
from statistics import median

from benchmarks.drafts import tasks
from benchmarks.drafts.tasks import Body
from benchmarks.drafts.timing import Timed, time_alone, time_together
from benchmarks.peers.__main__ import answering
from benchmarks.peers.engines import ENGINES, Launch, Setup, default_cache_gib, warmfleet
from benchmarks.servers import OUT, download, hardware, note, spread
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
Results = dict[str, list[Timed]]  # By load


async def measure_ours(setup: Setup, loads: Loads, num_pairs: int, out: Path) -> Results:
    launches = warmfleet(setup, SchedulerConfig.draft_tokens), warmfleet(setup, 0)
    results: Results = {}
    async with (
        answering(launches[0], out / "drafts-on.log") as with_drafts,
        answering(launches[1], out / "drafts-off.log") as without,
    ):
        clients = [with_drafts, without]
        print("| Tokens a second | Drafts on | Off | Ratio within a pair | Same text | Ended |")
        print("|---|--:|--:|--:|--:|--:|")
        for name, bodies in loads.items():
            alone: list[list[Timed]] = [[], []]
            for turn, body in enumerate(bodies):
                for side in (0, 1)[:: (-1) ** turn]:
                    alone[side].append(await time_alone(clients[side], body))
            on, off = results[name], _ = alone
            num_same = sum(a.text == b.text for a, b in zip(on, off, strict=True))
            checks = f"{num_same} of {len(on)} | {sum(it.has_ended for it in on)}"
            print(
                f"| {name}, 1 request | {_compare(_rates(on), _rates(off))} | {checks} |",
                flush=True,
            )
        for name, bodies in loads.items() if num_pairs else ():
            rates: list[list[float]] = [[], []]
            for turn in range(num_pairs):
                for side in (0, 1)[:: (-1) ** turn]:
                    rates[side].append(await time_together(clients[side], bodies))
            print(f"| {name}, {len(bodies)} at once | {_compare(*rates)} | | |", flush=True)
    return results


async def measure_peer(launch: Launch, ours: Results, loads: Loads, name: str, log: Path) -> None:
    async with answering(launch, log) as client:
        for load in (load for load in (EDIT, CALL) if load in loads):
            try:
                theirs = [await time_alone(client, body) for body in loads[load]]
            except RuntimeError as error:
                print(f"| {name} | {load} | Failed: {error} |", flush=True)
                continue
            figures = _compare(_rates(ours[load]), _rates(theirs))
            print(
                f"| {name} | {load} | {figures} | {sum(it.has_ended for it in theirs)} |",
                flush=True,
            )


def _rates(answers: list[Timed]) -> list[float]:
    return [answer.tokens_per_s for answer in answers]


def _compare(ours: list[float], theirs: list[float]) -> str:
    ratios = [a / b for a, b in zip(ours, theirs, strict=True)]
    return f"{median(ours):.1f} | {median(theirs):.1f} | {spread(ratios, 2)}"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.drafts", description=__doc__)
    parser.add_argument("--model", default=MODEL, help="a hub name or a folder")
    parser.add_argument("--peers", nargs="*", choices=PEER_FLAGS, default=list(PEER_FLAGS))
    parser.add_argument("--pairs", type=int, default=3, help="for each load at 16 requests")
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
        print("\n| Peer | Load | warmfleet | The peer | Ratio within a task | Ended |")
        print("|---|---|--:|--:|--:|--:|")
    for name, launch in peers.items():
        for number, flags in enumerate(PEER_FLAGS[name], 1):
            drafting = launch._replace(command=[*launch.command, *flags])
            log = out / f"drafts-{name}-{number}.log"
            asyncio.run(measure_peer(drafting, ours, loads, f"{name}, set-up {number}", log))


if __name__ == "__main__":
    main()
