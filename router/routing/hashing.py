"""Hashes a prompt's blocks without hashing a conversation's history again on every turn."""

from array import array
from functools import lru_cache

from warmfleet.worker.protocol import hash_blocks

_CHUNK_TOKENS = 1024  # A multiple of every block size.


def hash_prompt(root: bytes, tokens: "array[int]", block_size: int) -> list[int]:
    """Equal to `hash_blocks`. Chunks are chained from the root, so tenants share no memory."""
    hashes: list[int] = []
    whole = len(tokens) - len(tokens) % _CHUNK_TOKENS
    for start in range(0, whole, _CHUNK_TOKENS):
        chunk = tokens[start : start + _CHUNK_TOKENS].tobytes()
        hashes += _hash_chunk(hashes[-1] if hashes else root, chunk, block_size)
    return hashes + hash_blocks(hashes[-1] if hashes else root, tokens[whole:], block_size)


@lru_cache(maxsize=4096)  # Four million tokens, in under 30 MB.
def _hash_chunk(parent: bytes | int, chunk: bytes, block_size: int) -> list[int]:
    return hash_blocks(parent, array("I", chunk), block_size)
