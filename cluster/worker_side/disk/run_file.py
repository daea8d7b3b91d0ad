"""The file of one run: a header, and then the blocks as a peer would be sent them.

    first, after, num_blocks, position, tail    the `DiskRun`, as five little-endian 64-bit words
    hashes                                      8 bytes for each KV block
    seals                                       16 bytes for each block
    checksum                                    CRC-32 of the fingerprint and all the above
    blocks                                      from the next page on, if a block is whole pages

A block's *seal* is a SHA-256 digest, cut short, of the fingerprint, the root, every token that the
block depends on, and the CRC-32 of its bytes. So one comparison finds damage, a write that never
reached the disk, and a hash that two prompts share. The tokens themselves are not stored.
"""

import os
import struct
from array import array
from collections.abc import Sequence
from hashlib import sha256
from pathlib import Path
from typing import BinaryIO, NamedTuple
from zlib import crc32

from warmfleet.cluster.worker_side.disk import direct
from warmfleet.worker.cache.disk import DiskRun
from warmfleet.worker.step import Bytes

FORMAT_VERSION = 1
_FIELDS = struct.Struct("<5Q")
_SEAL_BYTES = 16


class Damaged(OSError):
    """A file does not hold what it should."""


class Provenance(NamedTuple):
    """The prompt that a run's blocks are of."""

    root: bytes
    tokens: "array[int]"


class RunFormat(NamedTuple):
    """Reads and writes one kind of worker's files. Every method that takes a path waits for I/O."""

    fingerprint: bytes  # Of all that the blocks' meaning depends on
    block_size: int
    block_bytes: int

    def append(self, path: Path, run: DiskRun, of: Provenance, at: int, data: Bytes) -> None:
        """Write the run's blocks from `at` on. The first call makes the file."""
        flags = os.O_WRONLY | (0 if at else os.O_CREAT | os.O_TRUNC)
        with open(os.open(path, flags, 0o600), "wb") as file:
            file.seek(_seals_offset(run) + at * _SEAL_BYTES)
            file.write(self._seals(run, of, at, data))
            direct.write_at(file, self._offset(run, at), data)

    def finish(self, path: Path, run: DiskRun) -> None:
        """Write the rest of the header, once every block is there."""
        with path.open("r+b") as file:
            file.write(_FIELDS.pack(run.first, run.after, run.num_blocks, run.position, run.tail))
            file.write(array("Q", run.hashes))
            file.seek(0)
            file.write(self._checksum(file.read(_header_bytes(run) - 4)))

    def read_header(self, path: Path) -> DiskRun:
        with direct.open_to_read(path) as file:
            head = _read(file, _FIELDS.size)
            first, after, num_blocks, position, tail = _FIELDS.unpack(head)
            run = DiskRun(first, after, num_blocks, (), position, tail)
            if os.fstat(file.fileno()).st_size != self._offset(run, num_blocks):
                raise Damaged("it has the wrong size")
            head += _read(file, _header_bytes(run) - 4 - len(head))
            if _read(file, 4) != self._checksum(head):
                raise Damaged("its header fails its checksum")
        hashes = head[_FIELDS.size : _seals_offset(run)]
        return run if position else run._replace(hashes=array("Q", hashes))

    def read(self, path: Path, run: DiskRun, of: Provenance, at: int, into: memoryview) -> None:
        """Fill a buffer with the run's blocks from `at` on."""
        with direct.open_to_read(path) as file:
            file.seek(_seals_offset(run) + at * _SEAL_BYTES)
            seals = _read(file, len(into) // self.block_bytes * _SEAL_BYTES)
            size = direct.read_at(file, self._offset(run, at), into)
            if size < len(into) or seals != self._seals(run, of, at, into):
                raise Damaged("its blocks fail their checksums")

    def _offset(self, run: DiskRun, index: int) -> int:
        page = 1 if self.block_bytes % direct.ALIGNMENT else direct.ALIGNMENT
        return -(-_header_bytes(run) // page) * page + index * self.block_bytes

    def _seals(self, run: DiskRun, of: Provenance, at: int, data: Bytes) -> bytes:
        tokens, blocks, size = memoryview(of.tokens), memoryview(data), self.block_size
        context = sha256(self.fingerprint + sha256(of.root).digest())
        context.update(tokens[: run.position or (run.first + at) * size])
        seals = []
        for index, start in enumerate(range(0, len(blocks), self.block_bytes), run.first + at):
            if not run.position:
                context.update(tokens[index * size : (index + 1) * size])
            seal, checksum = context.copy(), crc32(blocks[start : start + self.block_bytes])
            seal.update(struct.pack("<3Q", run.position, index, checksum))
            seals.append(seal.digest()[:_SEAL_BYTES])
        return b"".join(seals)

    def _checksum(self, header: bytes) -> bytes:
        return crc32(self.fingerprint + header).to_bytes(4, "little")


def fingerprint(names: Sequence[object]) -> bytes:
    return sha256(repr([FORMAT_VERSION, *names]).encode()).digest()[:16]


def _seals_offset(run: DiskRun) -> int:
    return _FIELDS.size + (0 if run.position else 8 * run.num_blocks)


def _header_bytes(run: DiskRun) -> int:
    return _seals_offset(run) + _SEAL_BYTES * run.num_blocks + 4


def _read(file: BinaryIO, size: int) -> bytes:
    if len(data := file.read(size)) < size:
        raise Damaged("it is cut short")
    return data
