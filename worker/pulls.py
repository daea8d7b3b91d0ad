"""Moves a pull's bytes in and out of an engine's blocks. `cache.exchange` chooses the blocks.

A runner with parcels queues these moves among its steps. For any other, the steps in flight land
first, and the engine waits for each move.
"""

from collections.abc import Sequence, Sized
from typing import TYPE_CHECKING, cast

from warmfleet.worker.cache.exchange import Fill
from warmfleet.worker.step import Parcel, ParcelRunner, Place

if TYPE_CHECKING:
    from warmfleet.worker.engine import Engine


def make_copies(engine: "Engine", overwritten: Sequence[int] = ()) -> None:
    """Make the listed copies now, since a peer's read or write does not wait for a step."""
    if engine.pool.copies and engine.parcels:
        cast(ParcelRunner, engine.runner).copy_blocks(engine.pool.take_copies(), overwritten)
    elif engine.pool.copies:
        engine.settle(with_copies=True)


def read(engine: "Engine", places: Sequence[Place], into: Parcel | None) -> tuple[int, bytes]:
    """Return the number of blocks, and their bytes unless those go into a parcel."""
    if places and into:
        cast(ParcelRunner, engine.runner).pack(places, into)
    return len(places), engine.runner.read_blocks(places) if places and not into else b""


def writer(engine: "Engine", data: bytes | Parcel, offered: range | None = None) -> Fill:
    """`data` has the offered blocks, of which any may be taken. With no offer, all are taken."""
    if offered is not None and (offered.start < 0 or not offered):
        raise ValueError(f"there are no blocks from {offered.start} to {offered.stop}")
    if offered and isinstance(data, Sized) and len(data) % len(offered):
        raise ValueError(f"{len(data)} bytes are not {len(offered)} blocks")
    if not engine.parcels:
        engine.settle()

    def fill(block_ids: Sequence[int], start: int) -> None:
        make_copies(engine, block_ids)
        skipped = start - offered.start if offered else 0
        if not isinstance(data, Sized):
            return cast(ParcelRunner, engine.runner).unpack(block_ids, data, skipped)
        stride = len(data) // len(offered or [0])
        stop = (skipped + len(block_ids)) * stride if offered else None
        engine.runner.write_blocks(block_ids, data[skipped * stride : stop])

    return fill
