"""Takes a pull's chunks between the event loop and the engine, through the runner's parcels.

The engine's thread only queues a copy to or from a parcel. Other threads wait for the device and
move the bytes. All pulls share the same few parcels, and none keeps one while it waits for a peer.
"""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar, cast

from warmfleet.cluster.link.messages import Blocks
from warmfleet.cluster.worker_side.engine_thread import EngineThread
from warmfleet.worker.engine import Engine
from warmfleet.worker.step import Bytes, Parcel

T = TypeVar("T")

_MAX_ANSWER_BYTES = 256 << 20  # No link carries more in one frame.

Export = Callable[[range, Parcel | None, Engine], Blocks]
Import = Callable[[range, bytes | Parcel, Engine], bool]  # Says whether the blocks are now here.


class Staging:
    """With a runner that has no parcels, the engine's thread moves the bytes itself."""

    def __init__(self, engine: EngineThread) -> None:
        self._engine = engine
        self.max_blocks = engine.parcels[0].max_blocks if engine.parcels else None
        self._free: asyncio.Queue[Parcel] = asyncio.LifoQueue()  # The last used is the warmest.
        for parcel in engine.parcels:
            self._free.put_nowait(parcel)

    async def read(self, wanted: range, export: Export) -> Blocks:
        """Return as many of these blocks as are here, from the first on."""
        if self.max_blocks is None:
            return await self._engine.call(partial(export, wanted, None))
        pieces: list[Bytes] = []
        count, position = 0, 0
        for at in wanted[:: self.max_blocks]:
            part = range(at, min(at + self.max_blocks, wanted.stop))
            parcel = await self._free.get()
            packed = await self._finish(parcel, self._engine.ask(partial(export, part, parcel)))
            if packed.count:
                pieces.append(await self._finish(parcel, _aside(parcel.take, packed.count)))
            self._free.put_nowait(parcel)
            if count and packed.position != position:
                return Blocks(0, b"")  # The state was evicted between two of its parts.
            count, position = count + packed.count, packed.position
            if packed.count < len(part) or count * parcel.block_bytes > _MAX_ANSWER_BYTES:
                break
        data = pieces[0] if len(pieces) == 1 else b"".join(pieces)
        return Blocks(count, cast(bytes, data), position)  # A view is encoded as bytes are.

    async def write(self, first: int, blocks: Blocks, store: Import) -> list[asyncio.Future[bool]]:
        """Return once the engine has been given these blocks, which it takes between its steps."""
        offered = range(first, first + blocks.count)
        if self.max_blocks is None:
            return [_heard(self._engine.ask(partial(store, offered, blocks.data)))]
        results, data = [], memoryview(blocks.data)
        for at in range(0, blocks.count, self.max_blocks):
            part = offered[at : at + self.max_blocks]
            parcel = await self._free.get()
            # The last part gets all that is left, so that a wrong size is noticed.
            stop = (at + len(part)) * parcel.block_bytes if part.stop < offered.stop else None
            piece = data[at * parcel.block_bytes : stop]
            await self._finish(parcel, _aside(parcel.fill, len(part), piece))
            results.append(self._engine.ask(partial(store, part, parcel)))
            self._free_after(parcel, results[-1])
        return results

    async def _finish(self, parcel: Parcel, work: asyncio.Future[T]) -> T:
        """Wait for work on a parcel. Its thread goes on, even if the pull is cancelled."""
        try:
            return await asyncio.shield(work)
        except BaseException:
            self._free_after(parcel, work)
            raise

    def _free_after(self, parcel: Parcel, work: asyncio.Future[Any]) -> None:
        _heard(work).add_done_callback(lambda _: self._free.put_nowait(parcel))


def _aside(work: Callable[..., T], *arguments: object) -> asyncio.Future[T]:
    return asyncio.get_running_loop().run_in_executor(None, work, *arguments)


def _heard(work: asyncio.Future[T]) -> asyncio.Future[T]:
    """A pull ends at its first error. asyncio would log the later ones as lost."""
    work.add_done_callback(lambda _: work.cancelled() or work.exception())
    return work
