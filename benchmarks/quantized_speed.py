"""One request's speed with each `--quantization`, beside bfloat16's and llama.cpp's.

`python -m benchmarks.quantized_speed`. All engines are loaded at once and take turns, so that a
ratio compares rates that were measured within seconds of each other. Each engine times its own
steps, which leaves HTTP out.
"""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path
from random import Random
from statistics import median

import aiohttp
import typer

from benchmarks import cpu_engine
from benchmarks.peers.engines import GGUF_TYPES, Setup, llama_server
from benchmarks.servers import HOST, OUT, download, hardware, note, serving
from warmfleet.cluster.local.private_ray import free_port
from warmfleet.worker.build import build_engine
from warmfleet.worker.config import EngineConfig, SchedulerConfig
from warmfleet.worker.engine import Engine
from warmfleet.worker.model.config import ModelConfig

MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
BASELINE = "bfloat16"
PEER_NAMES = {str(ours): f"llama.cpp {theirs}" for ours, theirs in GGUF_TYPES.items()}

# Given a prompt and a number of tokens to draw, it returns tokens a second: the prompt's if that
# number is 1, and else those of the tokens after the first.
Contender = Callable[[list[int], int], Awaitable[float]]
Rates = dict[str, list[float]]  # One for each turn


async def time_engine(engine: Engine, prompt: list[int], max_tokens: int) -> float:
    seconds = [step_s for step_s, _ in cpu_engine.run(engine, [prompt], max_tokens)]
    if max_tokens == 1:
        return len(prompt) / sum(seconds)
    return (max_tokens - 1) / sum(seconds[1 - max_tokens :])


async def time_llama_server(port: int, prompt: list[int], max_tokens: int) -> float:
    body = {"prompt": prompt, "n_predict": max_tokens, "temperature": 0, "ignore_eos": True}
    async with aiohttp.request("POST", f"http://{HOST}:{port}/completion", json=body) as response:
        response.raise_for_status()
        timings = (await response.json())["timings"]
    return float(timings["prompt_per_second" if max_tokens == 1 else "predicted_per_second"])


def load_engines(folder: Path, cache_tokens: int) -> dict[str, Contender]:
    limits = SchedulerConfig(draft_tokens=0)
    config = partial(EngineConfig, folder, cache_tokens=cache_tokens, scheduler=limits)
    configs = {BASELINE: config(), "FP8 KV": config(kv_cache_dtype="fp8")}
    configs |= {name: config(quantization=name) for name in GGUF_TYPES}
    return {name: partial(time_engine, build_engine(it)) for name, it in configs.items()}


async def start_peers(
    folder: Path, cache_tokens: int, stack: AsyncExitStack
) -> dict[str, Contender]:
    """Each format of llama.cpp, in both of its set-ups."""
    peers: dict[str, Contender] = {}
    for quantization in {theirs: ours for ours, theirs in GGUF_TYPES.items()}.values():
        launch = llama_server(Setup(folder, 0, quantization), cache_tokens, num_slots=1)
        for flags in (), launch.decode_flags:
            name, port = " ".join([PEER_NAMES[quantization], *map(str, flags)]), free_port()
            command = [*launch.command, *flags, "--host", HOST, "--port", port]
            await stack.enter_async_context(serving(command, port, OUT / f"{name}.log", launch.env))
            peers[name] = partial(time_llama_server, port)
    return peers


async def take_turns(
    contenders: dict[str, Contender], prompts: list[list[int]], max_tokens: int
) -> Rates:
    rates: Rates = {name: [] for name in contenders}
    for prompt in prompts:
        for name, contender in contenders.items():
            rates[name].append(await contender(prompt, max_tokens))
            note(f"{name}: {rates[name][-1]:.1f}")
    return rates


def markdown(title: str, rates: Rates) -> str:
    """A ratio is the median of those within a turn. The peer's better set-up counts."""

    def ratio(name: str, rival: str) -> str:
        set_ups = [theirs for other, theirs in rates.items() if other.startswith(rival)]
        if not set_ups:
            return ""
        pairs = zip(rates[name], max(set_ups, key=median), strict=True)
        return f"{median(ours / theirs for ours, theirs in pairs):.2f}"

    lines = [f"| {title} | tokens/s | over {BASELINE} | over llama.cpp |", "|---|--:|--:|--:|"]
    for name, own in rates.items():
        spread = f"{median(own):.1f} ({min(own):.1f} to {max(own):.1f})"
        over_peer = ratio(name, PEER_NAMES[name]) if name in PEER_NAMES else ""
        lines.append(f"| {name} | {spread} | {ratio(name, BASELINE)} | {over_peer} |")
    return "\n".join(lines)


def main(
    model: str = MODEL,
    prompt_tokens: int = typer.Option(512, min=1),
    output_tokens: int = typer.Option(17, min=2),
    prefill_turns: int = typer.Option(3, min=1),
    decode_turns: int = typer.Option(9, min=1),
    peer: bool = True,
) -> None:
    folder, rng, cache_tokens = download(model), Random(0), 2 * (prompt_tokens + output_tokens) + 64
    vocabulary = range(ModelConfig.load(folder).vocab_size)
    prompts = [rng.choices(vocabulary, k=prompt_tokens) for _ in range(prefill_turns)]

    async def measure() -> None:
        async with AsyncExitStack() as stack:
            contenders = load_engines(folder, cache_tokens)
            if peer:
                contenders |= await start_peers(folder, cache_tokens, stack)
            prefills = await take_turns(contenders, prompts, 1)
            # The last prompt is still cached, so little of a turn goes to prefill.
            decodes = await take_turns(contenders, prompts[-1:] * decode_turns, output_tokens)
        print(f"{Path(model).name} on {hardware()}\n")
        print(markdown(f"Prefill, {prompt_tokens} tokens", prefills) + "\n")
        print(markdown("Decode after them", decodes))

    asyncio.run(measure())


if __name__ == "__main__":
    typer.run(main)
