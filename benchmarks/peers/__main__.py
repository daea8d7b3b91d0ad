"""Measure vLLM, llama.cpp and warmfleet in turn, and write a table, JSON and a chart."""

import argparse
import asyncio
import json
import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Any

from benchmarks.peers import report, workloads
from benchmarks.peers.engines import ENGINES, GGUF_TYPES, Launch, Setup, default_cache_gib
from benchmarks.peers.limits import measure_limits
from benchmarks.peers.workloads import DECODE_BATCHES, PREFILL_LENGTHS, Figures, decode, prefill
from benchmarks.servers import HOST, MODEL, OUT, download, hardware, note, serving
from warmfleet.cluster.commands.bench.client import Client, connect
from warmfleet.cluster.commands.bench.loads import Session
from warmfleet.cluster.commands.remote import Remote, RemoteError
from warmfleet.cluster.local.private_ray import free_port

Step = Callable[[Client], Awaitable[Figures]]


@asynccontextmanager
async def answering(launch: Launch, log: Path) -> AsyncIterator[Client]:
    """Start an engine, and enter once it has given its first answer."""
    port = free_port()
    command = [*launch.command, "--host", HOST, "--port", port]
    async with (
        serving(command, port, log, launch.env),
        connect(Remote(f"http://{HOST}:{port}")) as client,
    ):
        await workloads.play(client, [Session(["What is a cache for?"], 1, system="")])
        yield client


async def fill_compile_caches(launch: Launch, log: Path) -> None:
    if launch.warmed and launch.warmed.exists():
        return
    note("  starting it once, untimed, to fill its caches")
    async with answering(launch, log) as client:
        await workloads.warm_up(client)
    if launch.warmed:
        launch.warmed.touch()


async def take_steps(launch: Launch, steps: list[Step], log: Path) -> dict[str, Any]:
    """A step that fails is reported as that, and the others still run."""
    figures: dict[str, Any] = {"errors": []}
    start_s = perf_counter()
    async with answering(launch, log) as client:
        figures["start_s"] = perf_counter() - start_s
        for step in [workloads.warm_up, *steps]:
            try:
                for key, value in (await step(client)).items():
                    figures[key] = value
                    note(f"  {key}: {value:,.2f}")
            except RuntimeError as error:
                figures["errors"].append(str(error))
    return figures


async def measure(launch: Launch, repeats: int, log: Path, chats: bool = True) -> dict[str, Any]:
    decodes: list[Step] = [partial(decode, batch=n, repeats=repeats) for n in DECODE_BATCHES]
    prefills: list[Step] = [partial(prefill, length=n, repeats=repeats) for n in PREFILL_LENGTHS]
    figures: dict[str, Any] = {"version": launch.version, "errors": []}
    try:
        await fill_compile_caches(launch, log)
        figures |= await take_steps(launch, [*decodes, *prefills, *[workloads.chat] * chats], log)
        if launch.decode_flags:
            note(f"  again, with {' '.join(map(str, launch.decode_flags))}")
            other = launch._replace(command=[*launch.command, *launch.decode_flags])
            second = await take_steps(other, decodes, log.with_suffix(".second.log"))
            figures["errors"] += second["errors"]
            for key in (key for key in second if key.startswith("decode_")):
                figures[key] = max(second[key], figures.get(key, 0))
    except (RuntimeError, RemoteError) as error:
        figures["errors"].append(str(error))
    return figures


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.peers", description=__doc__)
    parser.add_argument("--model", default=MODEL, help="a hub name or a folder")
    parser.add_argument("--engines", nargs="+", choices=ENGINES, help="by default, all that fit")
    parser.add_argument(
        "--quantization", choices=GGUF_TYPES, help="ours, against llama.cpp's Q8_0 or Q4_0"
    )
    parser.add_argument("--repeats", type=int, default=3, help="a rate is the median of this many")
    parser.add_argument("--cache-gib", type=int, help="each engine's KV cache; by default, enough")
    parser.add_argument("--out", type=Path, default=OUT, help="the folder for results and logs")
    parser.add_argument("--no-chats", action="store_true", help="leave out the longest workload")
    parser.add_argument("--prepare", action="store_true", help="only install and fill caches")
    arguments = parser.parse_args()
    if arguments.repeats < 1 or (arguments.cache_gib is not None and arguments.cache_gib < 1):
        parser.error("--repeats and --cache-gib must be at least 1")
    if not arguments.engines:
        arguments.engines = [it for it in ENGINES if it != "vllm" or not arguments.quantization]
    return arguments


def main() -> None:
    arguments = parse_arguments()
    folder = download(arguments.model)
    setup = Setup(folder, arguments.cache_gib or default_cache_gib(folder), arguments.quantization)
    try:
        launches = {name: ENGINES[name](setup) for name in arguments.engines}
    except RuntimeError as error:
        sys.exit(str(error))
    model = Path(arguments.model).name
    out = arguments.out / (f"{model}-{setup.quantization}" if setup.quantization else model)
    if arguments.prepare:
        for name, launch in launches.items():
            asyncio.run(fill_compile_caches(launch, out / f"{name}.log"))
        return
    out.mkdir(parents=True, exist_ok=True)
    results: dict[str, Any] = {"model": model, "hardware": hardware(), "cache_gib": setup.cache_gib}
    results |= {"repeats": arguments.repeats, "limits": measure_limits(setup.folder)}
    results["quantization"] = setup.quantization
    engines = results.setdefault("engines", {})
    for name, launch in launches.items():
        note(name)
        engines[name] = asyncio.run(
            measure(launch, arguments.repeats, out / f"{name}.log", not arguments.no_chats)
        )
        (out / "peers.json").write_text(json.dumps(results, indent=2) + "\n")
    print(table := report.markdown(results))
    (out / "peers.md").write_text(table)
    report.draw(results, out / "peers.png")
    note(f"The table, JSON, chart and logs are in {out}")
    sys.exit(any(engine["errors"] for engine in engines.values()))


if __name__ == "__main__":
    main()
