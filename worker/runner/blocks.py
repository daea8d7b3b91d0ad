"""The KV blocks of both tiers, and the copies between them.

Copies run in order on a stream of their own. That stream and the one that computes wait for each
other only when they touch the same device blocks, so a step's copies run beside the step before.
"""

import weakref
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from warmfleet.worker.step import Copy, Place, Tier


class BlockStore:
    def __init__(self, kv: Tensor, num_host_blocks: int) -> None:
        self._device = torch.get_device_module(kv.device)
        self._stream = self._device.Stream()
        host = torch.empty(num_host_blocks, *kv.shape[1:], dtype=kv.dtype)
        self._pools: dict[Tier, Tensor] = {"device": kv, "host": host}
        self._computing = np.empty(0, np.int32)  # The blocks of the last forward pass.
        self._moving: set[int] = set()  # Blocks in copies that no forward pass has waited for.
        if kv.is_cuda and num_host_blocks:
            self._pin(host)

    def copy(self, copies: Sequence[Copy]) -> None:
        ends = (place for copy in copies for place in (copy.source, copy.target))
        block_ids = [place.block_id for place in ends if place.tier == "device"]
        if np.isin(block_ids, self._computing).any():
            self._stream.wait_stream(self._device.current_stream())
        with self._device.stream(self._stream):
            for source, target, count in merge_copies(copies):
                self._blocks(target, count).copy_(self._blocks(source, count), non_blocking=True)
        self._moving.update(block_ids)

    def use(self, block_ids: NDArray[np.int32]) -> None:
        """Announce a forward pass. Every pass before the last one announced must have ended."""
        if self._moving and np.isin(list(self._moving), block_ids).any():
            self._device.current_stream().wait_stream(self._stream)
            self._moving.clear()
        self._computing = block_ids

    def read(self, places: Sequence[Place]) -> bytes:
        self._device.synchronize()
        blocks = (self._blocks(place).cpu().view(torch.uint8).numpy().data for place in places)
        return b"".join(blocks)

    def write(self, block_ids: Sequence[int], data: bytes) -> None:
        size = self._pools["device"][0].nbytes
        check_size(data, len(block_ids), size)
        self._device.synchronize()
        for index, block_id in enumerate(block_ids):
            block = self._blocks(Place("device", block_id))
            piece = bytearray(memoryview(data)[index * size : (index + 1) * size])
            block.copy_(torch.frombuffer(piece, dtype=block.dtype).view_as(block))

    def _blocks(self, first: Place, count: int = 1) -> Tensor:
        return self._pools[first.tier].narrow(0, first.block_id, count)

    def _pin(self, pool: Tensor) -> None:
        """Pin in place, since `pin_memory` would round the size up to a power of two."""
        runtime = torch.cuda.cudart()
        torch.cuda.check_error(runtime.cudaHostRegister(pool.data_ptr(), pool.nbytes, 0))
        weakref.finalize(self, lambda: runtime.cudaHostUnregister(pool.data_ptr()))


def check_size(data: bytes, num_blocks: int, block_bytes: int) -> None:
    if len(data) != (size := num_blocks * block_bytes):
        raise ValueError(f"{num_blocks} blocks take {size} bytes, not {len(data)}")


def merge_copies(copies: Sequence[Copy]) -> Iterator[tuple[Place, Place, int]]:
    """Turn copies into fewer runs of neighbouring blocks, (source, target, count), to one effect.

    A copy goes in the first wave after those that it depends on, and order is free within a wave.
    """
    waves: defaultdict[int, list[Copy]] = defaultdict(list)
    read: dict[Place, int] = {}
    written: dict[Place, int] = {}
    for copy in copies:
        source, target = copy.source, copy.target
        wave = 1 + max(written.get(source, 0), written.get(target, 0), read.get(target, 0))
        read[source], written[target] = max(wave, read.get(source, 0)), wave
        waves[wave].append(copy)
    for wave in sorted(waves):
        first, *others = sorted(waves[wave])
        count = 1
        for copy in others:
            if _follows(copy.source, first.source, count) and _follows(
                copy.target, first.target, count
            ):
                count += 1
            else:
                yield first.source, first.target, count
                first, count = copy, 1
        yield first.source, first.target, count


def _follows(place: Place, first: Place, count: int) -> bool:
    return place == (first.tier, first.block_id + count)
