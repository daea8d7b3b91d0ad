"""Turns a step's ordered copies into a few groups, each of which one launch can make."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np

from warmfleet.worker.runner.shelves import Ids
from warmfleet.worker.step import Copy, Place, Tier

# What overwrites or reads the blocks of a copy to the host, later in the same step
Need = Literal["a pass", "copies", "nothing"]


class CopyGroup(NamedTuple):
    """Copies that do not depend on each other."""

    source: Tier
    target: Tier
    source_ids: Ids
    target_ids: Ids
    needed_by: Need | None  # None unless they go to the host


def group_copies(copies: Sequence[Copy], overwritten: Ids, max_blocks: int) -> Iterator[CopyGroup]:
    """Made in order, the groups have the effect of the copies.

    `overwritten` are the device blocks that are written right after them.
    """
    reused = set(overwritten.tolist())
    waves = _waves(copies)
    last_wave = {} if len(waves) == 1 else _last_waves(waves)
    for number, wave in enumerate(waves):
        kinds: defaultdict[tuple[Tier, Need | None], list[Copy]] = defaultdict(list)
        for copy in wave:
            source, target = copy.source, copy.target
            need: Need | None = None
            if target.tier == "host":
                is_last = not last_wave or last_wave[source] == last_wave[target] == number
                need = "a pass" if source.block_id in reused else "nothing" if is_last else "copies"
            kinds[source.tier, need].append(copy)
        for (_, need), alike in kinds.items():
            for at in range(0, len(alike), max_blocks):
                yield _group(alike[at : at + max_blocks], need)


def _group(copies: Sequence[Copy], need: Need | None) -> CopyGroup:
    sources = np.array([copy.source.block_id for copy in copies])
    targets = np.array([copy.target.block_id for copy in copies])
    return CopyGroup(copies[0].source.tier, copies[0].target.tier, sources, targets, need)


def _waves(copies: Sequence[Copy]) -> Sequence[Sequence[Copy]]:
    """A copy goes in the first wave after those that it depends on."""
    targets = {copy.target for copy in copies}
    if len(targets) == len(copies) and targets.isdisjoint([copy.source for copy in copies]):
        return [copies]
    waves: defaultdict[int, list[Copy]] = defaultdict(list)
    read: dict[Place, int] = {}
    written: dict[Place, int] = {}
    for copy in copies:
        source, target = copy.source, copy.target
        wave = 1 + max(written.get(source, 0), written.get(target, 0), read.get(target, 0))
        read[source], written[target] = max(wave, read.get(source, 0)), wave
        waves[wave].append(copy)
    return [waves[wave] for wave in sorted(waves)]


def _last_waves(waves: Sequence[Sequence[Copy]]) -> dict[Place, int]:
    return {
        place: number
        for number, wave in enumerate(waves)
        for copy in wave
        for place in (copy.source, copy.target)
    }
