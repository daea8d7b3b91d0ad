"""Text to tokens, without tokenizing a conversation's history again on every turn.

A tokenizer first cuts its input at added tokens, and then treats each part alone. So a cut just
before such a token changes nothing, and the pieces between cuts can be remembered. The memory is
keyed by the cache's scope, so that its timing tells one tenant nothing about another's prompts.
"""

import re
from bisect import bisect_right
from collections import OrderedDict
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from sys import getsizeof
from threading import Lock

from tokenizers import Tokenizer

from warmfleet.router.text.windows import tokenize_long
from warmfleet.router.threads import stop_if_abandoned

MEMORY_BYTES = 64 * 2**20
ENTRY_BYTES = 256  # What an entry costs beside its text and tokens.
SLICE_CHARS = 2**15
WHOLE_CHARS = 2**18  # A longer text is tokenized in windows.


class TooLong(Exception):
    """A text has far more tokens than the limit; the rest of it was not read."""


@dataclass(frozen=True)
class Encoded:
    tokens: list[int]
    char_starts: list[int]  # Where each piece starts, followed by the end of the last.
    token_starts: list[int]

    def piece_at(self, char_offset: int) -> int:
        return bisect_right(self.char_starts, char_offset) - 1


class Encoder:
    """Safe to use from several threads."""

    def __init__(
        self, tokenizer: Tokenizer, markers: Collection[str], memory_bytes: int = MEMORY_BYTES
    ) -> None:
        """`markers` are the special tokens at which cutting would be useful."""
        self._tokenizer = tokenizer
        cuts = [re.escape(marker) for marker in markers if _is_safe_cut(tokenizer, marker)]
        self._cuts = re.compile("|".join(cuts) or "(?!)")
        # The garbage collector walks a list at each full pass, and a tuple of numbers only once.
        self._pieces: OrderedDict[tuple[Hashable, str], tuple[int, ...]] = OrderedDict()
        self._ids: dict[int, int] = {}  # Pieces share one object for each id.
        self._free_bytes = memory_bytes
        self._lock = Lock()

    def encode(self, text: str, max_tokens: int, add_special_tokens: bool) -> list[int]:
        self._refuse_huge(text, max_tokens)
        is_long = len(text) > WHOLE_CHARS
        tokens = tokenize_long(self._tokenizer, text, add_special_tokens) if is_long else None
        return tokens or self._tokenize(text, add_special_tokens)

    def encode_chat(self, text: str, max_tokens: int, scope: Hashable | None) -> Encoded:
        """Encode what a template made. With no scope, the memory is neither read nor written."""
        char_starts = [0]
        for cut in self._cuts.finditer(text, 1):
            char_starts.append(cut.start())
            if len(char_starts) > 2 * max_tokens:
                raise TooLong
        char_starts.append(len(text))
        tokens: list[int] = []
        token_starts = [0]
        for start, stop in pairwise(char_starts):
            tokens += self._encode_piece(text[start:stop], max_tokens, scope)
            token_starts.append(len(tokens))
            if len(tokens) > 2 * max_tokens:
                raise TooLong
        return Encoded(tokens, char_starts, token_starts)

    def _encode_piece(self, piece: str, max_tokens: int, scope: Hashable | None) -> Sequence[int]:
        if scope is None:
            return self.encode(piece, max_tokens, False)
        key = (scope, piece)
        with self._lock:
            if (tokens := self._pieces.get(key)) is not None:
                self._pieces.move_to_end(key)
                return tokens
        fresh = self.encode(piece, max_tokens, False)
        tokens = tuple(map(self._ids.setdefault, fresh, fresh))
        with self._lock:
            if self._pieces.setdefault(key, tokens) is tokens:
                self._free_bytes -= _size(piece, tokens)
            while self._free_bytes < 0:
                (_, old_piece), old_tokens = self._pieces.popitem(last=False)
                self._free_bytes += _size(old_piece, old_tokens)
        return tokens

    def _refuse_huge(self, text: str, max_tokens: int) -> None:
        """Count a suspiciously long text in slices, so that refusing it costs little.

        Slicing adds a few tokens for each slice, which the factor of two more than covers.
        """
        if len(text) > max(6 * max_tokens, SLICE_CHARS):
            slices = (text[at : at + SLICE_CHARS] for at in range(0, len(text), SLICE_CHARS))
            counts = accumulate(len(self._tokenize(part, False)) for part in slices)
            if any(count > 2 * max_tokens for count in counts):
                raise TooLong

    def _tokenize(self, text: str, add_special_tokens: bool) -> list[int]:
        stop_if_abandoned()
        # Unlike `encode`, this releases the GIL and computes no offsets.
        batch = self._tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return batch[0].ids


def _size(piece: str, tokens: Sequence[int]) -> int:
    return getsizeof(piece) + getsizeof(tokens) + ENTRY_BYTES


def _is_safe_cut(tokenizer: Tokenizer, marker: str) -> bool:
    """Whether every occurrence of `marker` becomes that token, whatever stands before it."""
    added = list(tokenizer.get_added_tokens_decoder().values())
    token = next((token for token in added if token.content == marker), None)
    if token is None or token.normalized or token.lstrip or marker[0].isspace():
        return False
    return not any(
        other.single_word  # Such a token looks at its neighbours, across a cut.
        or marker[0] in other.content[1:]  # It could overlap the marker's start.
        or (other is not token and other.content.startswith(marker))
        for other in added
    )
