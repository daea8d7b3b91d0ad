"""Encodes a block's tokens as the bytes of a key. Keys with a common prefix sort together."""

from array import array
from collections.abc import Iterator, Sequence

from warmfleet.worker.protocol import hash_blocks


class Codec:
    """Four bytes a token."""

    def pack(self, tokens: Sequence[int], start: int, stop: int) -> bytes:
        """Encode tokens[start:stop], which begins a block and ends within it."""
        return array("I", tokens[start:stop]).tobytes()

    def pack_blocks(self, tokens: Sequence[int], stop: int, size: int) -> Iterator[bytes]:
        """Encode each whole block before `stop`, a stretch at a time: a lookup may end early."""
        stop -= stop % size
        for start in range(0, stop, 32 * size):
            data = array("I", tokens[start : min(start + 32 * size, stop)]).tobytes()
            yield from [data[at : at + 4 * size] for at in range(0, len(data), 4 * size)]

    def unpack(self, key: bytes) -> list[int]:
        return array("I", key).tolist()

    def count(self, key: bytes) -> int:
        return len(key) // 4

    def common(self, key: bytes, other: bytes) -> int:
        """Count the leading tokens that two keys share."""
        size = min(len(key), len(other))
        difference = int.from_bytes(key[:size]) ^ int.from_bytes(other[:size])
        return (8 * size - difference.bit_length()) // 32

    def hash(self, parent: bytes | int, key: bytes) -> int:
        """Hash a whole block that holds generated tokens. A prompt's hashes come with it."""
        return hash_blocks(parent, array("I", key), len(key) // 4)[0]


class RunCodec(Codec):
    """For traces, where a block is one id repeated: it reads only each block's first token."""

    def pack(self, tokens: Sequence[int], start: int, stop: int) -> bytes:
        return (tokens[start] << 32 | stop - start).to_bytes(12) if stop > start else b""

    def pack_blocks(self, tokens: Sequence[int], stop: int, size: int) -> Iterator[bytes]:
        return (self.pack(tokens, at, at + size) for at in range(0, stop - size + 1, size))

    def unpack(self, key: bytes) -> list[int]:
        return [int.from_bytes(key[:8])] * self.count(key)

    def count(self, key: bytes) -> int:
        return int.from_bytes(key[8:])

    def common(self, key: bytes, other: bytes) -> int:
        return self.count(min(key, other)) if key[:8] == other[:8] else 0
