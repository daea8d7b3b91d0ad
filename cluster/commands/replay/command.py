"""`warmfleet replay`."""

import json
import math
import re
from itertools import product
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from warmfleet.cluster.commands.replay.setup import CostModel, Setup
from warmfleet.cluster.commands.replay.trace import MAX_TOKENS, Trace, TraceError, read_trace
from warmfleet.cluster.settings import MAX_DISK_GIB
from warmfleet.worker.config import Admission, Eviction, SchedulerConfig

MAX_WORKERS = 1024
MAX_ROUTERS = 64
MAX_FLEET_BLOCKS = 2**25
MAX_RUNS = 256
MAX_TENANTS = 10_000

_SWEPT = " Several, with commas, make a sweep."
_RULES = "affinity, round-robin or least-loaded; or a peer's: dynamo, llm-d, sglang, ray, lmetric."


def _cost(help_text: str, low: float, high: float) -> Any:
    def check(value: float) -> float:
        if math.isnan(value):
            raise typer.BadParameter("it must be a number")
        return value

    return Option(help=help_text, min=low, max=high, callback=check, rich_help_panel="Cost model")


def replay(
    path: Annotated[Path, typer.Argument(metavar="TRACE", help="A trace in Mooncake's format.")],
    workers: Annotated[str, Option(metavar="N", help="Workers." + _SWEPT)] = "1",
    routers: Annotated[int, Option(min=1, max=MAX_ROUTERS, help="They take turns.")] = 1,
    cache_tokens: Annotated[
        str, Option(metavar="N", help="Each worker's device cache." + _SWEPT)
    ] = str(Setup.cache_tokens),
    host_cache_tokens: Annotated[int, Option(min=0, help="Each worker's host cache.")] = 0,
    state_tokens: Annotated[
        int,
        Option(
            min=0,
            max=MAX_TOKENS,
            help="For a model with recurrent or window layers: one state's size, in tokens of KV.",
        ),
    ] = 0,
    max_model_len: Annotated[int | None, Option(min=1, help="Default: the cache's size.")] = None,
    max_batch_tokens: Annotated[
        int, Option(min=1, help="The most tokens in one step.")
    ] = SchedulerConfig.max_batch_tokens,
    max_running: Annotated[
        int, Option(min=1, help="The most sequences that a worker runs at once.")
    ] = SchedulerConfig.max_running,
    admission: Admission = SchedulerConfig.admission,
    eviction: Eviction = SchedulerConfig.eviction,
    routing: Annotated[str, Option(metavar="RULE", help=_RULES + _SWEPT)] = Setup.routing,
    kv_pull: Annotated[
        bool | None,
        Option("--kv-pull/--no-kv-pull", help="Default: on, but off for a peer's rule."),
    ] = None,
    block_size: Annotated[
        int | None,
        Option(min=1, max=MAX_TOKENS, help="Tokens for each id. Default: the file's, or 512."),
    ] = None,
    serial: Annotated[
        bool, Option("--serial", help="One request at a time, with no outputs: the cache alone.")
    ] = False,
    prefill_tokens_per_s: Annotated[
        float, _cost("One worker's prefill rate.", 1, 1e9)
    ] = CostModel.prefill_tokens_per_s,
    step_s: Annotated[float, _cost("The shortest step.", 1e-6, 60)] = CostModel.step_s,
    sequence_s: Annotated[
        float, _cost("What each decoding sequence adds to a step.", 0, 60)
    ] = CostModel.sequence_s,
    context_token_s: Annotated[
        float, _cost("What each token of its context adds.", 0, 1)
    ] = CostModel.context_token_s,
    pull_tokens_per_s: Annotated[
        float, _cost("The rate of a KV pull.", 1, 1e9)
    ] = CostModel.pull_tokens_per_s,
    index_delay_s: Annotated[
        float, _cost("From a cache event to the routers.", 0, 86_400)
    ] = CostModel.index_delay_s,
    plot: Annotated[Path | None, Option(help="Draw the results in this .png or .svg file.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print an object; a list for a sweep.")] = False,
    tenants: Annotated[
        int, Option(min=1, max=MAX_TENANTS, help="They are dealt the conversations in turn.")
    ] = Setup.tenants,
    fairness: Annotated[
        bool, Option(help="Fair shares for tenants, and short prompts pass long ones.")
    ] = SchedulerConfig.fairness,
    disk_cache_gib: Annotated[
        str, Option(metavar="N", help="Each worker's disk tier; 0 is none." + _SWEPT)
    ] = "0",
    token_bytes: Annotated[
        int, Option(min=1, max=2**30, help="The size of one token's KV, to size the disk by.")
    ] = Setup.token_bytes,
    disk_read_gb_per_s: Annotated[
        float, _cost("The rate at which a worker reads its disk.", 1e-6, 1e6)
    ] = CostModel.disk_read_gb_per_s,
    disk_write_gb_per_s: Annotated[
        float, _cost("The rate at which it writes there.", 1e-6, 1e6)
    ] = CostModel.disk_write_gb_per_s,
) -> None:
    """Predict hit rate and waits: run a trace through the real routing, scheduler and cache."""
    from warmfleet.cluster.commands.replay import sweep
    from warmfleet.router.routing.rules import RULES

    scheduler = SchedulerConfig(
        max_model_len=max_model_len,
        max_batch_tokens=max_batch_tokens,
        max_running=max_running,
        admission=admission,
        eviction=eviction,
        fairness=fairness,
    )
    cost = CostModel(
        prefill_tokens_per_s=prefill_tokens_per_s,
        step_s=step_s,
        sequence_s=sequence_s,
        context_token_s=context_token_s,
        pull_tokens_per_s=pull_tokens_per_s,
        index_delay_s=index_delay_s,
        disk_read_gb_per_s=disk_read_gb_per_s,
        disk_write_gb_per_s=disk_write_gb_per_s,
    )
    setups = [
        Setup(
            workers=num_workers,
            routers=routers,
            cache_tokens=num_tokens,
            host_cache_tokens=host_cache_tokens,
            routing=rule,
            kv_pull=rule in RULES if kv_pull is None else kv_pull,
            serial=serial,
            scheduler=scheduler,
            cost=cost,
            state_tokens=state_tokens,
            tenants=tenants,
            disk_cache_gib=disk_gib,
            token_bytes=token_bytes,
        )
        for rule, num_workers, num_tokens, disk_gib in _grid(
            routing, workers, cache_tokens, disk_cache_gib
        )
    ]
    if plot and (plot.suffix.lower() not in (".png", ".svg") or not plot.parent.is_dir()):
        raise _bad("--plot", "name a .png or .svg file in a folder that exists")
    trace = _read(path, block_size)
    for setup in setups:
        _check_sizes(setup, trace)
    results = sweep.run_all(trace, setups)
    if as_json:
        print(json.dumps(results if len(results) > 1 else results[0], indent=2))
    else:
        sweep.show(results)
    if plot:
        try:
            sweep.draw(results, plot)
        except OSError as error:
            raise _bad("--plot", f"cannot write {plot}: {error.strerror}") from None


def _bad(flag: str, message: str) -> typer.BadParameter:
    return typer.BadParameter(message, param_hint=flag)


def _grid(
    routing: str, workers: str, cache_tokens: str, disk_gib: str
) -> list[tuple[str, int, int, float]]:
    from warmfleet.cluster.commands.replay.simulator import ALL_RULES

    rules = list(dict.fromkeys(rule.strip() for rule in routing.split(",")))
    if unknown := [rule for rule in rules if rule not in ALL_RULES]:
        raise _bad("--routing", f"{unknown[0]!r} is not one of {', '.join(ALL_RULES)}")
    counts = _numbers("--workers", workers, MAX_WORKERS)
    sizes = _numbers("--cache-tokens", cache_tokens, 2**40)
    disks = _disk_sizes(disk_gib)
    if len(rules) * len(counts) * len(sizes) * len(disks) > MAX_RUNS:
        raise typer.BadParameter(f"a sweep has at most {MAX_RUNS} runs")
    return list(product(rules, counts, sizes, disks))


def _disk_sizes(text: str) -> list[float]:
    words = [word.strip() for word in text.split(",")]
    # A leading zero gives away thousands separators, as in 1,000.
    is_number = re.compile(r"(0|[1-9][0-9]{0,5})(\.[0-9]{1,9})?").fullmatch
    if not all(is_number(word) and float(word) <= MAX_DISK_GIB for word in words):
        raise _bad(
            "--disk-cache-gib",
            f"expected numbers from 0 to {MAX_DISK_GIB}, with commas only between them, "
            f"not {text[:60]!r}",
        )
    return sorted(set(map(float, words)))


def _numbers(flag: str, text: str, limit: int) -> list[int]:
    words = [word.strip() for word in text.split(",")]
    for word in words:
        # A leading zero gives away thousands separators, as in 512,000.
        if not word.isdecimal() or word[0] == "0" or len(word) > 20 or int(word) > limit:
            raise _bad(
                flag,
                f"expected whole numbers from 1 to {limit}, with commas only between them, "
                f"not {text[:60]!r}",
            )
    return sorted(set(map(int, words)))


def _read(path: Path, block_size: int | None) -> Trace:
    try:
        return read_trace(path, block_size)
    except TraceError as error:
        typer.echo(f"warmfleet: {error}", err=True)
        raise typer.Exit(1) from None


def _check_sizes(setup: Setup, trace: Trace) -> None:
    size = trace.block_size
    if setup.cache_tokens < size:
        raise _bad("--cache-tokens", f"{setup.cache_tokens} is less than one block of {size}")
    least = 2 * (-(-setup.state_tokens // size) + 1) * size
    if setup.state_tokens and setup.cache_tokens < least:
        raise _bad("--cache-tokens", f"a request's state and a saved one need at least {least}")
    if setup.workers * (setup.cache_tokens + setup.host_cache_tokens) > MAX_FLEET_BLOCKS * size:
        raise _bad(
            "--cache-tokens",
            f"the fleet's caches may hold at most {MAX_FLEET_BLOCKS:,} blocks of {size} tokens",
        )
