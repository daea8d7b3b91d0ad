"""What a pull costs, between two processes on loopback: `python -m benchmarks.pulls`.

The engines have random weights and blocks of Llama-3.1-8B's size. They compute nothing, so the
processor time of each engine's thread is all the pull's, and would be taken from its steps.
"""

import asyncio
import multiprocessing
import time
from contextlib import closing, suppress
from multiprocessing.connection import Connection
from pathlib import Path
from statistics import median

import torch
import typer

from warmfleet.cluster.link.connection import LINK_ERRORS, Credentials, Link
from warmfleet.cluster.link.messages import OPENING, Address, Pull
from warmfleet.cluster.worker_side.engine_thread import EngineThread
from warmfleet.cluster.worker_side.transfer import Prefix, Transfers
from warmfleet.kernels.reference import ReferenceKernels
from warmfleet.worker.build import random_engine
from warmfleet.worker.config import EngineConfig
from warmfleet.worker.engine import Engine
from warmfleet.worker.model.config import ModelConfig
from warmfleet.worker.protocol import hash_blocks, root_hash

CREDENTIALS = Credentials(b"benchmark", "pulls")
SHAPE = ModelConfig(32, 16, 16, 8, 8, 128, 64, 131072)
BLOCK_SIZE, BLOCK_BYTES = 16, 2 << 20


class Peer:
    """An engine on its thread, which serves pulls and makes them."""

    async def start(self, engine: Engine) -> None:
        self.thread = EngineThread(lambda *_: None, lambda: None)
        await self.thread.start(lambda: engine)
        sizes = engine.capacity, engine.layout, CREDENTIALS, engine.state_blocks
        self.transfers = Transfers(self.thread, *sizes)
        self._server = await asyncio.start_server(self._serve, "127.0.0.1", 0)
        self.address: Address = self._server.sockets[0].getsockname()

    def close(self) -> None:
        self._server.close()
        self.thread.stop()

    async def engine_seconds(self) -> float:
        return await self.thread.call(lambda _: time.thread_time())

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(Link(reader, writer)) as link, suppress(*LINK_ERRORS):
            await link.shake_hands(CREDENTIALS, b"worker", b"caller")
            if isinstance(pull := await link.receive(OPENING), Pull):
                await self.transfers.serve_pull(link, pull)


async def _start(num_tokens: int) -> tuple[Peer, Prefix]:
    """Start an engine that has the prefix, and so has touched all its memory."""
    torch.set_num_threads(1)
    root, tokens = root_hash("benchmark"), [0] * num_tokens
    prefix = Prefix(root, tokens, hash_blocks(root, tokens, BLOCK_SIZE))
    engine = random_engine(EngineConfig(Path(), cache_tokens=num_tokens), SHAPE, ReferenceKernels())
    for block in range(len(prefix.hashes)):
        engine.import_blocks(*prefix, block, 1, bytes(BLOCK_BYTES), None)
    await (peer := Peer()).start(engine)
    return peer, prefix


def _hold(num_tokens: int, pipe: Connection) -> None:
    async def serve() -> None:
        holder, _ = await _start(num_tokens)
        pipe.send(holder.address)
        while await asyncio.to_thread(pipe.recv):
            pipe.send(await holder.engine_seconds())

    asyncio.run(serve())


async def _take(num_tokens: int, rounds: int, pipe: Connection) -> None:
    taker, prefix = await _start(num_tokens)
    address, found = pipe.recv(), []

    async def clocks() -> tuple[float, float, float]:
        pipe.send(True)
        return time.perf_counter(), pipe.recv(), await taker.engine_seconds()

    for _ in range(rounds):
        await taker.thread.call(Engine.reset_cache)
        before = await clocks()
        await taker.transfers.pull(address, prefix, 0, timeout_s=60)
        found.append([end - start for start, end in zip(before, await clocks(), strict=True)])
        assert await taker.thread.call(lambda it: it.cached_blocks(*prefix)) == len(prefix.hashes)
    print(f"{len(prefix.hashes) * BLOCK_BYTES >> 20} MiB, median of {rounds}")
    names = "The pull", "The holder's engine thread", "The taker's engine thread"
    for name, seconds in zip(names, zip(*found, strict=True), strict=True):
        print(f"{name:28}{1000 * median(seconds):6.0f} ms")


def main(num_tokens: int = 4096, rounds: int = 7) -> None:
    context = multiprocessing.get_context("spawn")
    near, far = context.Pipe()
    holder = context.Process(target=_hold, args=(num_tokens, far), daemon=True)
    holder.start()
    far.close()
    asyncio.run(_take(num_tokens, rounds, near))
    near.send(False)
    holder.join()


if __name__ == "__main__":
    typer.run(main)
