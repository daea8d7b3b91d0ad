"""The blocks that several waiting prompts lack, and that will be computed only once."""

from collections import Counter
from collections.abc import Sequence

from warmfleet.worker.scheduling.sequence import Seq


class Repeats:
    """Keeps a burst of prompts on one new text from looking like as many texts."""

    def __init__(self, block_size: int) -> None:
        self._size = block_size
        self._lacking: dict[Seq, Sequence[int]] = {}
        self._counts: Counter[int] = Counter()  # By hash
        self._begun: set[int] = set()  # Those that an admitted prompt has taken on
        self._total = 0

    @property
    def num_tokens(self) -> int:
        return (self._total - len(self._counts) + len(self._begun)) * self._size

    def put(self, seq: Seq, num_tokens: int) -> None:
        """Note that a sequence has its last `num_tokens` to compute. It shares all but the last."""
        self.remove(seq)
        request, length = seq.group.request, len(seq.tokens)
        if request.cache_prompt and not seq.group.lacks_scores:
            first = -((num_tokens - length) // self._size)
            hashes = self._lacking[seq] = request.hashes[first : (length - 1) // self._size]
            self._counts.update(hashes)
            self._total += len(hashes)

    def begin(self, seq: Seq) -> None:
        self._begun.update(self._lacking.get(seq, ()))

    def remove(self, seq: Seq) -> None:
        counts, hashes = self._counts, self._lacking.pop(seq, ())
        self._total -= len(hashes)
        for block in hashes:
            if (count := counts.pop(block)) > 1:
                counts[block] = count - 1
            else:
                self._begun.discard(block)
