"""Texts in which to look up what followed a sequence's last tokens.

A corpus keeps its tokens and one hash table, which leads from an n-gram to the position after its
latest occurrence. The table is lossy: a newer n-gram takes an older one's slot. So a lookup costs
the same in a text of any length, and whoever uses a position compares the tokens before it.
"""

from array import array
from collections import OrderedDict
from collections.abc import Iterator, Sequence

import numpy as np

ORDERS = (1, 2, 4, 8)  # The lengths of the n-grams
CONTEXT = ORDERS[-1]
BREAK = 2**32 - 1  # Ends a text. No token has this id.
MAX_TOKENS = 1 << 17  # A corpus that outgrows this keeps its newer half.
SLOTS_PER_TOKEN = 8
MIN_BULK_TOKENS = 24  # From here on NumPy is faster than a loop.

MAX_ANSWER_TOKENS = 2 * MAX_TOKENS  # In all namespaces together
MAX_NAMESPACES = 1024

_FACTOR, _MASK = 0x9E3779B97F4A7C15, 2**64 - 1


def hash_ends(tokens: Sequence[int]) -> list[int]:
    """Hash the n-grams with which these tokens end, the shortest first."""
    hashes, value = [], 0
    for order, token in enumerate(reversed(tokens[-CONTEXT:]), 1):
        value = (value + token + 1) * _FACTOR & _MASK
        if order in ORDERS:
            hashes.append(value)
    return hashes


class Corpus:
    """New tokens are indexed at the next lookup, so a worker too busy to draft only copies them."""

    _num_indexed: int

    def __init__(self, tokens: Sequence[int] = ()) -> None:
        self._replace(array("I", tokens[-MAX_TOKENS:]))

    def extend(self, tokens: Sequence[int]) -> None:
        self.tokens += array("I", tokens)
        if len(self.tokens) > MAX_TOKENS:
            self._replace(self.tokens[-MAX_TOKENS // 2 :])

    def candidates(self, hashes: Sequence[int]) -> Iterator[int]:
        """Positions that may follow these n-grams, the longest first. None is past the end."""
        if len(self.tokens) * SLOTS_PER_TOKEN > len(self._table):
            self._rebuild()
        else:
            self._index(self._num_indexed)
        self._num_indexed = len(self.tokens)
        return filter(None, [self._table[value >> self._shift] for value in reversed(hashes)])

    def _replace(self, tokens: "array[int]") -> None:
        self.tokens = tokens  # It is otherwise only appended to, so a position in it stays good.
        self._table, self._shift, self._num_indexed = array("i", [0]), 64, 0

    def _rebuild(self) -> None:
        bits = (len(self.tokens) * SLOTS_PER_TOKEN - 1).bit_length()
        self._table, self._shift = array("i", [0]) * (1 << bits), 64 - bits
        self._index(0)

    def _index(self, start: int) -> None:
        """Enter the n-grams that precede each position from `start` on."""
        tokens, stop = self.tokens, len(self.tokens)
        if stop - start < MIN_BULK_TOKENS:
            for position in range(start, stop):
                for value in hash_ends(tokens[max(position - CONTEXT, 0) : position]):
                    self._table[value >> self._shift] = position
            return
        first = max(start - CONTEXT, 0)
        text = np.frombuffer(tokens, np.uint32)[first:].astype(np.uint64) + np.uint64(1)
        table, hashes = np.frombuffer(self._table, np.int32), np.zeros(len(text), np.uint64)
        for order in range(1, CONTEXT + 1):
            hashes = (hashes[1:] + text[:-order]) * np.uint64(_FACTOR)
            if order in ORDERS:
                table[hashes >> np.uint64(self._shift)] = np.arange(first + order, stop)


class PastAnswers:
    """A corpus for each cache namespace. The one that was added to longest ago leaves first."""

    def __init__(self) -> None:
        self._corpora: OrderedDict[bytes, Corpus] = OrderedDict()
        self.num_tokens = 0

    def of(self, root: bytes) -> Corpus | None:
        return self._corpora.get(root)

    def add(self, root: bytes, tokens: Sequence[int]) -> None:
        corpus = self._corpora[root] = self.of(root) or Corpus()
        self._corpora.move_to_end(root)
        self.num_tokens -= len(corpus.tokens)
        corpus.extend([*tokens, BREAK])
        self.num_tokens += len(corpus.tokens)
        while self.num_tokens > MAX_ANSWER_TOKENS or len(self._corpora) > MAX_NAMESPACES:
            self.num_tokens -= len(self._corpora.popitem(last=False)[1].tokens)
