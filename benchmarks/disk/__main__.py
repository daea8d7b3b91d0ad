"""The disk tier's figures: python -m benchmarks.disk [restart] [start] [trace] [pace] [kills]"""

import argparse
import asyncio
import tempfile
from array import array
from itertools import count
from pathlib import Path
from random import Random
from time import perf_counter

import psutil

from benchmarks.disk.server import Completion, DiskServer, disk_server, drop_page_cache, token_ids
from benchmarks.servers import MODEL, download, hardware, spread
from benchmarks.traffic import TRACES
from warmfleet.cluster.commands.bench import loads
from warmfleet.cluster.worker_side.disk.run_file import Provenance, RunFormat
from warmfleet.worker.cache.disk import DiskRun
from warmfleet.worker.protocol import hash_blocks

SMALL_TOKENS, LARGE_TOKENS = 8192, 160_000  # Caches: the second never fills.
PROMPT_TOKENS = 4000
NUM_STREAMS = 4


async def restart(model: Path, disk: Path) -> None:
    prompts = [token_ids(seed, PROMPT_TOKENS) for seed in range(5)]
    runs = []
    for _ in range(2):
        async with disk_server(model, SMALL_TOKENS, disk, 2) as server:
            runs.append(
                [(await server.complete(it, 1), await server.complete(it, 32)) for it in prompts]
            )
        drop_page_cache(disk)
    cold, warm = ([first for first, _ in run] for run in runs)
    print(f"Cold: {spread([it.seconds for it in cold], 3)} s")
    print(f"After a stop and a start: {spread([it.seconds for it in warm], 3)} s")
    print(
        f"Sooner by {spread([a.seconds / b.seconds for a, b in zip(cold, warm, strict=True)], 1)}"
    )
    print(f"From the disk: {[(it.disk_tokens, round(it.seconds, 3)) for it in warm]}")
    same = sum(a[1].choice == b[1].choice for a, b in zip(*runs, strict=True))
    print(f"The same 32 tokens and logprobs: {same} of {len(prompts)}")


async def start(model: Path, disk: Path, gib: int = 20) -> None:
    """The files are of the shortest runs, so there are as many as there can be."""
    async with disk_server(model, SMALL_TOKENS, disk, gib + 1) as server:
        worker = await server.worker()
    [folder], size = disk.glob("*/*"), worker["block_size"]
    run_format = RunFormat(bytes.fromhex(folder.name[:32]), size, worker["block_bytes"])
    data = Random(0).randbytes(4 * run_format.block_bytes)
    num_files = -(-(gib << 30) // len(data))
    for number in range(num_files):
        first, of = (
            number % 64 * 4,
            Provenance(b"", array("I", token_ids(number // 64, 256 * size))),
        )
        hashes, path = [0, *hash_blocks(*of, size)], folder / f"{number:012}.kv"
        run = DiskRun(first, hashes[first], 4, hashes[first + 1 : first + 5])
        run_format.append(path, run, of, 0, data)
        run_format.finish(path, run)
    delays, waits = [], []
    for _ in range(3):
        drop_page_cache(disk)
        async with disk_server(model, SMALL_TOKENS) as plain:
            pass
        async with disk_server(model, SMALL_TOKENS, disk, gib + 1) as server:
            ready_s = perf_counter()
            while (await server.worker())["indexed_blocks"] < 4 * num_files:
                await asyncio.sleep(0.05)
            waits.append(perf_counter() - ready_s)
        delays.append(server.start_s - plain.start_s)
    print(f"{gib} GiB in {num_files:,} files: the start is {spread(delays, 1)} s longer")
    print(f"The router knows of them all {spread(waits, 1)} s after that")


async def trace(model: Path, disk: Path) -> None:
    """The coding agents at 1/64 of their size, four requests at a time."""
    gib = 0.0
    for cache_tokens in (LARGE_TOKENS, SMALL_TOKENS):
        async with disk_server(model, cache_tokens, disk if gib else None, gib) as server:
            sessions = loads.traced(Random(0), TRACES["agents"](), speed=1e6, shrink=64)
            started_s, replies = perf_counter(), await server.client.play(sessions, 4)
            assert not any(reply.error for reply in replies)
            totals, worker = (await server.remote.get("/stats"))["totals"], await server.worker()
        print(
            f"{cache_tokens:,} tokens and {gib:.2f} GiB: {totals['hit_rate']:.1%} in "
            f"{perf_counter() - started_s:.0f} s, {totals['sources']}"
        )
        gib = 10 * SMALL_TOKENS / worker["block_size"] * worker["block_bytes"] / 2**30


async def pace(model: Path, disk: Path, num_pairs: int = 11) -> None:
    """Streams beside prompts that are written, and then read. With no disk, those hit in memory."""

    async def tokens_per_s(server: DiskServer, prompts: list[list[int]]) -> float:
        async def disturb() -> None:
            for prompt in prompts:
                await asyncio.sleep(1)
                disk_tokens.append((await server.complete(prompt, 1)).disk_tokens)

        streams = loads.completions(Random(0), NUM_STREAMS, 16, 400)
        replies, _ = await asyncio.gather(server.client.play(streams, NUM_STREAMS), disturb())
        return sum(it.output_tokens / (it.ended_s - it.sent_s) for it in replies)

    async with (
        disk_server(model, LARGE_TOKENS) as plain,
        disk_server(model, SMALL_TOKENS, disk, 8) as tiered,
    ):
        for name in ("written", "read"):
            ratios, disk_tokens = [], list[int]()
            for pair in range(num_pairs):
                drop_page_cache(disk)
                prompts = [token_ids((pair, it), 2000) for it in range(3)]
                order = [plain, tiered][:: -1 if pair % 2 else 1]
                rates = {it.remote.url: await tokens_per_s(it, prompts) for it in order}
                ratios.append(rates[tiered.remote.url] / rates[plain.remote.url])
            print(f"Beside prompts that are {name}: {spread(ratios, 3)} of the pace with no disk")
            print(f"Tokens from the disk: {sum(disk_tokens):,}")


async def kills(model: Path, disk: Path, num_kills: int = 100) -> None:
    """Kill the worker while it writes a file. Ask its successor that prompt and the one before."""
    random, num_done, num_wrong, disk_tokens = Random(0), 0, 0, 0
    async with disk_server(model, SMALL_TOKENS, disk, 0.125) as server:
        for seed in count():
            prompts = token_ids(seed, 400), token_ids(seed - 1, 400)
            worker = psutil.Process((await server.worker())["pid"])
            cold = asyncio.create_task(server.complete(prompts[0], 8))
            if not await _kill_in_a_write(worker, disk, cold, random):
                continue
            answers = [await cold, await server.complete(prompts[1], 8)]
            for prompt, answer in zip(prompts, answers, strict=True):
                right = await server.complete(prompt, 8, cache_prompt=False)
                num_wrong += answer.choice != right.choice
                disk_tokens += answer.disk_tokens
            num_done += 1
            print(f"{num_done} kills: {num_wrong} wrong, {disk_tokens:,} tokens from the disk")
            if num_done == num_kills:
                return


async def _kill_in_a_write(
    worker: psutil.Process, disk: Path, request: asyncio.Task[Completion], random: Random
) -> bool:
    """The worker is frozen first, to see that its file is still unfinished."""
    [folder] = disk.glob("*/*")
    while not request.done():
        await asyncio.sleep(0.0005)
        if (folder / "draft").exists() and random.random() < 0.5:
            worker.suspend()
            while worker.status() != psutil.STATUS_STOPPED:
                await asyncio.sleep(0.001)
            if (folder / "draft").exists():
                worker.kill()
                return True
            worker.resume()
    return False


def main() -> None:
    parts = {part.__name__: part for part in (restart, start, trace, pace, kills)}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.disk", description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}; the default is all")
    parser.add_argument("--model", default=MODEL, help="a hub name or a folder")
    parser.add_argument("--folder", help="on the disk to measure; `start` needs 21 GiB there")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(parts):
        parser.error(f"there is no part named {unknown.pop()!r}")
    print(f"{options.model} on {hardware()}")
    for name in options.parts or parts:
        with tempfile.TemporaryDirectory(dir=options.folder) as disk:
            asyncio.run(parts[name](download(options.model), Path(disk)))


if __name__ == "__main__":
    main()
