"""The `warmfleet bench` command."""

import asyncio
import json
import secrets
import sys
from collections.abc import Callable, Iterable
from contextlib import AsyncExitStack
from dataclasses import dataclass
from enum import StrEnum
from functools import partial
from pathlib import Path
from random import Random
from typing import Annotated, Any

import typer
from typer import Argument, Option

from warmfleet.cluster.commands.bench import loads
from warmfleet.cluster.commands.remote import (
    DEFAULT_URL,
    KEY_VARIABLE,
    Remote,
    RemoteError,
    own_key,
)
from warmfleet.cluster.commands.replay.trace import MAX_TOKENS, TraceError, read_trace

DEFAULT_SESSIONS = 64
DEFAULT_CONCURRENCY = 16
MAX_CONCURRENCY = 1000  # Each is a socket, and a process usually has 1,024 files.


class Workload(StrEnum):
    RANDOM = "random"
    SHARED_PREFIX = "shared-prefix"
    MULTI_TURN = "multi-turn"


@dataclass(frozen=True)
class Experiment:
    sessions: Callable[[], Iterable[loads.Session]]  # Each call gives the same traffic.
    num_requests: int
    concurrency: int
    model: str | None
    ignore_eos: bool
    timeout_s: float


def _tokens(help: str, least: int = 1) -> Any:
    return Option(min=least, max=MAX_TOKENS, help=help)


def _positive(value: float | None) -> float | None:
    if value is not None and not 1e-6 <= value <= 1e9:
        raise typer.BadParameter("must be a number above 0")
    return value


def bench(
    urls: Annotated[
        list[str] | None, Argument(help="One server, or two to compare.", show_default=DEFAULT_URL)
    ] = None,
    load: Annotated[Workload, Option(help="The kind of traffic.")] = Workload.RANDOM,
    trace: Annotated[
        Path | None, Option(help="Play this Mooncake trace in place of --load.")
    ] = None,
    requests: Annotated[
        int | None,
        Option(min=1, help="How many prompts or chats.", show_default="64, or a whole trace"),
    ] = None,
    concurrency: Annotated[
        int | None,
        Option(
            min=1,
            max=MAX_CONCURRENCY,
            help="The most at once.",
            show_default="16, or 1,000 with --rate or --trace",
        ),
    ] = None,
    rate: Annotated[
        float | None, Option(callback=_positive, help="Random arrivals a second.")
    ] = None,
    prompt_tokens: Annotated[int, _tokens("New tokens in each prompt or turn.")] = 128,
    output_tokens: Annotated[int, _tokens("Tokens in each answer.")] = 64,
    prefix_tokens: Annotated[int, _tokens("The shared prefix, or system prompt.", 0)] = 1024,
    turns: Annotated[int, Option(min=1, max=1000, help="Turns in each chat.")] = 4,
    speed: Annotated[float, Option(callback=_positive, help="Play a trace this much faster.")] = 1,
    shrink: Annotated[int, _tokens("Divide a trace's prompts and answers by this.")] = 1,
    block_size: Annotated[int | None, _tokens("Tokens for each id, if a trace is silent.")] = None,
    model: Annotated[str | None, Option(show_default="the first that the server lists")] = None,
    api_key: Annotated[
        list[str] | None,
        Option(help=f"Once for all, or once for each URL. Default: ${KEY_VARIABLE} for the first."),
    ] = None,
    ignore_eos: Annotated[bool, Option(help="Ask for answers of exactly their length.")] = True,
    timeout: Annotated[float, Option(callback=_positive, help="Seconds for one answer.")] = 600,
    seed: Annotated[
        int | None, Option(help="Repeat an earlier run's prompts.", show_default="new ones")
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON in place of a table.")] = False,
) -> None:
    """Measure any OpenAI-compatible server, or two, one after the other, with the same traffic."""
    seed = secrets.randbits(32) if seed is None else seed
    count = requests or DEFAULT_SESSIONS
    try:
        remotes = _remotes(urls or [DEFAULT_URL], api_key or [])
        recorded = read_trace(trace, block_size) if trace else None
        num_requests = count * turns if load is Workload.MULTI_TURN else count
        if recorded:
            recorded = recorded._replace(requests=recorded.requests[:requests])
            num_requests = len(recorded.requests)

        def sessions() -> Iterable[loads.Session]:
            rng = Random(seed)
            if recorded:
                made = loads.traced(rng, recorded, speed, shrink)
            elif load is Workload.MULTI_TURN:
                made = loads.chats(rng, count, prompt_tokens, output_tokens, prefix_tokens, turns)
            else:
                shared = prefix_tokens if load is Workload.SHARED_PREFIX else 0
                made = loads.completions(rng, count, prompt_tokens, output_tokens, shared)
            return loads.at_rate(Random(seed), made, rate) if rate else made

        concurrency = concurrency or (MAX_CONCURRENCY if rate or trace else DEFAULT_CONCURRENCY)
        plan = Experiment(sessions, num_requests, concurrency, model, ignore_eos, timeout)
        results = asyncio.run(_run(plan, remotes))
    except (RemoteError, TraceError) as error:
        typer.echo(f"error: {error}", err=True)
        raise typer.Exit(1) from None
    if as_json:
        print(json.dumps({"seed": seed, "results": results}, indent=2))
    else:
        _show(results)
    if any(result["failures"] == result["requests"] for result in results):
        raise typer.Exit(1)


def _remotes(urls: list[str], keys: list[str]) -> list[Remote]:
    if len(urls) > 2:
        raise typer.BadParameter(f"give one URL or two, not {len(urls)}")
    # A second server is often someone else's, so it gets no key that was not named for it.
    keys = keys or [own_key(None) or "", ""][: len(urls)]
    if len(keys) not in (1, len(urls)):
        raise typer.BadParameter("give --api-key once, or once for each URL")
    return [Remote.parse(url, key) for url, key in zip(urls, keys * 2, strict=False)]


async def _run(plan: Experiment, remotes: list[Remote]) -> list[dict[str, Any]]:
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import MofNCompleteColumn, Progress

    from warmfleet.cluster.commands.bench.client import connect
    from warmfleet.cluster.commands.bench.report import summarize

    results = []
    async with AsyncExitStack() as stack:
        # Reach every server first, so that a wrong second address does not waste a whole run.
        options: dict[str, Any] = {"ignore_eos": plan.ignore_eos, "timeout_s": plan.timeout_s}
        clients = [
            await stack.enter_async_context(connect(remote, plan.model, **options))
            for remote in remotes
        ]
        columns = [*Progress.get_default_columns(), MofNCompleteColumn()]
        bar = Progress(*columns, console=Console(stderr=True), refresh_per_second=2)
        stack.enter_context(bar)
        for client in clients:
            task = bar.add_task(escape(client.url), total=plan.num_requests)
            answers = await client.play(
                plan.sessions(), plan.concurrency, partial(bar.advance, task)
            )
            results.append({"url": client.url, "model": client.model, **summarize(answers)})
    return results


def _show(results: list[dict[str, Any]]) -> None:
    from rich.console import Console

    from warmfleet.cluster.commands.bench.report import tabulate

    Console().print(tabulate(results))
    for result in results:
        for error, count in list(result["errors"].items())[:5]:
            print(f"{count} failed at {result['url']}: {error}", file=sys.stderr)
