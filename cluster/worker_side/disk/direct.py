"""Moves blocks between files and memory past the kernel's page cache, where that is possible.

Through the page cache they would take a copy each way, and push out the model's files. Fresh memory
costs a fault for each page, which can take longer than the disk does, so buffers are used again.
"""

import fcntl
import os
import weakref
from collections import deque
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import numpy as np

from warmfleet.worker.step import Bytes

ALIGNMENT = 4096  # Of addresses, offsets and lengths
_BUFFER_BYTES = 16 << 20  # A chunk's
_spare: deque[np.ndarray] = deque(maxlen=8)


def new_buffer(size: int) -> memoryview:
    """Aligned memory, which is kept for another use once nothing refers to it."""
    if not _BUFFER_BYTES // 16 <= size <= _BUFFER_BYTES:
        return _aligned(np.empty(size + ALIGNMENT, np.uint8), size).data
    try:
        memory = _spare.pop()
    except IndexError:
        memory = np.empty(_BUFFER_BYTES + ALIGNMENT, np.uint8)
    weakref.finalize(buffer := _aligned(memory, size), _spare.append, memory)
    return buffer.data


def zeros(size: int) -> memoryview:
    np.asarray(buffer := new_buffer(size)).fill(0)
    return buffer


def open_to_read(path: Path) -> BinaryIO:
    """Reading a header then does not read ahead into the blocks."""
    file = path.open("rb")
    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
    return file


def read_at(file: BinaryIO, offset: int, into: memoryview) -> int:
    """Nothing else may be read from the file afterwards."""
    _bypass_cache(file, offset, into)
    return os.preadv(file.fileno(), [into], offset)


def write_at(file: BinaryIO, offset: int, data: Bytes) -> None:
    """Nothing else may be written to the file afterwards."""
    file.flush()
    _bypass_cache(file, offset, rest := new_buffer(len(data)))
    np.copyto(np.asarray(rest), np.frombuffer(data, np.uint8))  # It lets other threads run.
    while rest:
        count = os.pwrite(file.fileno(), rest, offset)
        rest, offset = rest[count:], offset + count


def _bypass_cache(file: BinaryIO, offset: int, buffer: memoryview) -> None:
    if not (offset | len(buffer) | np.asarray(buffer).ctypes.data) % ALIGNMENT:
        with suppress(OSError):  # Not every file system can.
            fcntl.fcntl(file, fcntl.F_SETFL, os.O_DIRECT)


def _aligned(memory: np.ndarray, size: int) -> np.ndarray:
    start = -memory.ctypes.data % ALIGNMENT
    return memory[start : start + size]
