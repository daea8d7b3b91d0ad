"""The waiting prompts in dictionary order, to find where they part from one that is being computed.

In that order, the further a prompt lies from a given one, the less of its start it shares. So those
that part at one position form a run, which a binary search passes over however long it is.
"""

from bisect import bisect_left, insort
from collections.abc import Iterator
from itertools import islice

from warmfleet.worker.cache.codec import Codec
from warmfleet.worker.scheduling.marks import MAX_MARKS
from warmfleet.worker.scheduling.sequence import Seq, SeqGroup


class PromptOrder:
    def __init__(self, codec: Codec, block_size: int) -> None:
        self._codec, self._block_size = codec, block_size
        self._seqs: list[Seq] = []

    def __iter__(self) -> Iterator[Seq]:
        return iter(self._seqs)

    def add(self, seq: Seq) -> None:
        if seq.group.packed_prompt is None:
            prompt, size, codec = seq.tokens.prompt, self._block_size, self._codec
            stop = len(prompt)
            tail = codec.pack(prompt, stop - stop % size, stop)
            seq.group.packed_prompt = b"".join([*codec.pack_blocks(prompt, stop, size), tail])
        insort(self._seqs, seq, key=_by_prompt)

    def remove(self, seq: Seq) -> None:
        del self._seqs[self._place(seq)]

    def num_shared(self, ours: SeqGroup, theirs: SeqGroup) -> int:
        """Count the tokens that two prompts start with, if they share a cache."""
        if ours.root != theirs.root:
            return 0
        first, second, codec = ours.request.tokens, theirs.request.tokens, self._codec
        start = ours.blocks_in_common(theirs) * self._block_size
        stop = min(start + self._block_size, len(first), len(second))
        return start + codec.common(codec.pack(first, start, stop), codec.pack(second, start, stop))

    def parting_from(self, seq: Seq, start: int) -> Iterator[Seq]:
        """Give both ends of each run that shares more than `start` tokens with this prompt.

        One end may be a prompt that stops at the fork, and so hits a token less than the rest.
        Only the deepest runs are given: on each side, as many as a request can have marks.
        """
        place = self._place(seq)
        for side in range(place - 1, -1, -1), range(place, len(self._seqs)):
            for run in islice(self._runs(seq.group, side, start), MAX_MARKS):
                yield from (self._seqs[at] for at in {run[0], run[-1]})

    def _runs(self, group: SeqGroup, places: range, start: int) -> Iterator[range]:
        """Split places that lead away from a prompt by how much they share with it."""

        def shared(place: int) -> int:
            return self.num_shared(group, self._seqs[place].group)

        while places and (most := shared(places[0])) > start:
            length = bisect_left(places, 1 - most, 1, key=lambda place: -shared(place))
            yield places[:length]
            places = places[length:]

    def _place(self, seq: Seq) -> int:
        return bisect_left(self._seqs, _by_prompt(seq), key=_by_prompt)


def _by_prompt(seq: Seq) -> tuple[bytes, bytes, int]:
    group = seq.group
    assert group.packed_prompt is not None, "every sequence waits before it runs"
    return group.root, group.packed_prompt, seq.id
