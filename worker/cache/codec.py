"""How the cache spells a block's tokens: as bytes that sort next to those that start alike."""

from array import array
from collections.abc import Sequence

from warmfleet.worker.protocol import hash_blocks


class Codec:
    """Four bytes a token."""

    def pack(self, tokens: Sequence[int], start: int, stop: int) -> bytes:
        """Spell tokens[start:stop], which begins a block and ends within it."""
        return array("I", tokens[start:stop]).tobytes()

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
        return (tokens[start] << 32 | stop - start).to_bytes(12)

    def unpack(self, key: bytes) -> list[int]:
        return [int.from_bytes(key[:8])] * self.count(key)

    def count(self, key: bytes) -> int:
        return int.from_bytes(key[8:])

    def common(self, key: bytes, other: bytes) -> int:
        return self.count(min(key, other)) if key[:8] == other[:8] else 0
