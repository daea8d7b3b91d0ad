"""Draws at every position of a step that has drafts, just as steps without them would.

Noise depends only on the position, so most sequences draw at all their positions at once. Penalties
and grammars must see each token before the next draw. Such sequences go on in rounds, one position
at a time, for as long as their drafts hold. Nothing is ever fed a rejected token, or rolled back.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from warmfleet.worker.runner.transfer import upload
from warmfleet.worker.sampling.sampler import Row, Sampler
from warmfleet.worker.step import LATE, Drawn


class NextDraw(NamedTuple):
    """A sequence's next draw."""

    place: int  # In the step's logits
    row: Row
    draft: Sequence[int]  # The guesses for this draw and the later ones

    def next(self) -> "NextDraw":
        """The draw after this one, if this one gives the token that was guessed."""
        draw, position, tokens, newest = self.row
        row = Row(draw, position + 1, tokens, [*newest, self.draft[0]])
        return NextDraw(self.place + 1, row, self.draft[1:])


class DraftCheck:
    """Stands for a step's `PendingDraws`. The first round is queued at once."""

    def __init__(
        self, sampler: Sampler, logits: Tensor, lanes: Sequence[NextDraw], wait: Callable[[], None]
    ) -> None:
        """`wait` returns once the device has done all that is queued."""
        self._sampler, self._logits, self._wait = sampler, logits, wait
        first = []
        for lane in lanes:
            first.append(lane)
            while first[-1].draft and not lane.row.draw.sampling.needs_history:
                first.append(first[-1].next())
        self._begin(first)
        self.late = self._pending.late

    @torch.inference_mode()
    def read(self) -> list[Drawn]:
        """A draw for each position. Those that were never made are void."""
        results = [Drawn(0, error=LATE)] * len(self._logits)
        while True:
            following = []
            for lane, drawn in zip(self._lanes, self._pending.read(), strict=True):
                results[lane.place] = drawn
                holds = drawn.error is None and lane.draft and drawn.token == lane.draft[0]
                if holds and lane.row.draw.sampling.needs_history:
                    following.append(lane.next())
            if not following:
                return results
            self._begin(following)
            self._wait()

    def _begin(self, lanes: Sequence[NextDraw]) -> None:
        logits = self._logits
        if len(lanes) < len(logits):
            logits = logits[upload(np.array([lane.place for lane in lanes]), logits.device)]
        _, self._pending = self._sampler.draw(logits, [lane.row for lane in lanes])
        self._lanes = lanes
