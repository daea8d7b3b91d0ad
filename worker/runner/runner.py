"""The `Runner` that does a step's arithmetic on a real model, on a CPU or a GPU.

`launch` only queues work on a GPU: inputs go up and results come down through pinned memory, and a
token that is still being drawn passes from one step to the next on the device. The host waits only
for results: in `collect`, or a little sooner when a penalty or a grammar must see the last step's
token. By then the next forward pass is queued, so the GPU has work.
"""

import logging
from collections import deque
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from warmfleet.kernels.interface import Batch
from warmfleet.worker.model.transformer import Transformer
from warmfleet.worker.protocol import Sampling
from warmfleet.worker.runner.batch import make_batch
from warmfleet.worker.runner.blocks import NO_BLOCKS
from warmfleet.worker.runner.checking import DraftCheck, NextDraw
from warmfleet.worker.runner.footprint import blocks_written
from warmfleet.worker.runner.hidden import HiddenStore
from warmfleet.worker.runner.part import RankPart
from warmfleet.worker.runner.shelves import Ids
from warmfleet.worker.runner.transfer import upload
from warmfleet.worker.sampling.logprobs import PendingScores, score
from warmfleet.worker.sampling.sampler import PendingDraws, Row, Sampler
from warmfleet.worker.step import Copy, Draw, Place, Scoring, Span, StateShape, Step, StepResult

if TYPE_CHECKING:
    from warmfleet.worker.ranks.leader import Followers
    from warmfleet.worker.runner.graphs import StepGraphs

log = logging.getLogger(__name__)

MAX_SCORED_LOGITS = 2**23  # A prompt is scored in chunks of this many logits: 32 MiB.
# Tokens are sampled in slices of this many, so that choices cannot raise a step's peak memory.
MAX_SAMPLED_ROWS = 256
IDLE_WAIT_S = 0.002  # With nothing to launch, a step waits this long for a mask, and does not spin.


class InFlight(NamedTuple):
    draws: Sequence[PendingDraws | DraftCheck]  # Each slice's
    scores: list[list[PendingScores]]  # Each scoring's chunks.
    done: Any  # The device's event.


class ModelRunner:
    """Owns the tensors: the KV pool, the host tier, stored hidden states and sampling state.

    It decides nothing. It does each step's copies, spans and scorings as if in order, and returns
    results in the order of the launches, of which at most two are outstanding.
    """

    def __init__(
        self,
        model: Transformer,
        kv: Tensor,
        block_size: int,
        sampler: Sampler,
        *,
        num_host_blocks: int = 0,
        graphs: "StepGraphs | None" = None,
        overlaps: bool = False,
        followers: "Followers | None" = None,  # They have pools of the same sizes.
    ) -> None:
        self.num_blocks = len(kv)
        self.overlaps = overlaps
        self._layout = layout = model.layout(block_size)
        self.state_shape = StateShape(layout.recurrent_blocks, layout.window, layout.row_blocks)
        self._model = model
        self._kv = kv
        self._block_size = block_size
        self._sampler = sampler
        num_ranks = followers.collectives.rank.count if followers else 1
        own = RankPart(model, kv, block_size, num_host_blocks, graphs, num_ranks)
        self._part = part = followers.lead(own) if followers else own
        self.parcels, self.pack, self.unpack = part.parcels, part.pack, part.unpack
        self.is_copying = own.blocks.is_copying  # The other ranks make the same copies.
        self.num_host_blocks = own.num_host_blocks
        if self.num_host_blocks < num_host_blocks:
            log.warning(
                "The host tier holds %d tokens, not %d, since the system would pin no more "
                "memory. Set --host-cache-tokens to ask for less.",
                self.num_host_blocks * block_size,
                num_host_blocks * block_size,
            )
        self.block_bytes = own.block_bytes  # On each rank
        row_bytes = model.config.hidden_size * model.dtype.itemsize
        self.hidden_store = self._hidden = HiddenStore(block_size, kv.device, row_bytes)
        self._new_event = torch.get_device_module(kv.device).Event
        self._in_flight: deque[InFlight] = deque()
        self._drawn = torch.empty(0)  # The last step's tokens, on the device,
        self._drawn_rows: dict[int, int] = {}  # and each sequence's row in them.
        self._is_idle = True  # Whether nothing was launched since the last `unready`
        self.expect, self.can_draw = sampler.expect, sampler.can_draw
        self.forced = sampler.forced

    def ready(self, sampling: Sampling) -> bool:
        return self._sampler.ready(sampling)

    def unready(self) -> set[int]:
        unready = set(self._sampler.unready(IDLE_WAIT_S if self._is_idle else 0))
        self._is_idle = True
        # No step may build on a void draw, of which the engine learns only when it lands.
        return unready.union(*(part.late for step in self._in_flight for part in step.draws))

    @torch.inference_mode()
    def launch(self, step: Step) -> None:
        assert len(self._in_flight) < 2, "two steps are uncollected"
        spans, size, self._is_idle = step.spans, self._block_size, False
        batch = make_batch(spans, self._layout, size) if spans else None
        if step.copies:
            self._copy(step.copies, blocks_written(batch, size) if batch else NO_BLOCKS)
        draws: Sequence[PendingDraws | DraftCheck] = ()
        if batch and any(span.draft for span in spans):
            draws = [self._check(spans, self._compute(spans, batch, wants_all=True))]
        elif batch:
            draws = self._draw(spans, self._compute(spans, batch))
        scores = [self._score(scoring) for scoring in step.scorings]
        self._in_flight.append(InFlight(draws, scores, self._mark()))

    def collect(self) -> StepResult:
        draws, scores, done = self._in_flight.popleft()
        done.synchronize()
        self._part.check()
        return StepResult(
            [drawn for part in draws for drawn in part.read()],
            [[found for chunk in chunks for found in chunk.read()] for chunks in scores],
        )

    def release(self, sequence_id: int) -> None:
        self._sampler.release(sequence_id)

    def read_blocks(self, places: Sequence[Place]) -> bytes:
        return self._part.read(places)

    @torch.inference_mode()
    def write_blocks(self, block_ids: Sequence[int], data: bytes) -> None:
        self._part.write(block_ids, data)

    def copy_blocks(self, copies: Sequence[Copy], overwritten: Sequence[int]) -> None:
        self._copy(copies, np.array(overwritten, np.intp))

    def _copy(self, copies: Sequence[Copy], overwritten: Ids) -> None:
        self._part.copy(copies, overwritten)
        self._hidden.copy(copies)

    def _compute(self, spans: Sequence[Span], batch: Batch, wants_all: bool = False) -> Tensor:
        """Run the forward pass. Return the last hidden state of each span that draws, or all."""
        tokens = self._input_tokens(spans)
        ends = list(accumulate(span.stop - span.start for span in spans))
        wanted = [end - 1 for span, end in zip(spans, ends, strict=True) if span.draws]
        rows = np.array(wanted, np.int64) if len(wanted) < len(tokens) and not wants_all else None
        if not any(span.keep_hidden for span in spans):
            return self._part.forward(tokens, batch, rows)
        hidden = self._part.forward(tokens, batch, None)
        for span, end in zip(spans, ends, strict=True):
            if span.keep_hidden:
                start = end - (span.stop - span.start)
                self._hidden.write(span.block_ids, span.start, hidden[start:end])
        return hidden if rows is None else hidden[upload(rows, tokens.device)]

    def _input_tokens(self, spans: Sequence[Span]) -> Tensor:
        """The spans' tokens, end to end.

        A token that the step in flight is still sampling is not known on the host. It is uploaded
        as the negative number ~row, and replaced on the device by that step's sample in that row.
        """
        known: list[int] = []
        waiting = False
        for span in spans:
            length, stop = len(span.tokens), span.stop - len(span.draft)
            if span.start < length:
                known.extend(span.tokens[span.start : stop])
            if length < stop:
                known.append(~self._drawn_rows[span.sequence_id])
                waiting = True
            known += span.draft
        tokens = upload(np.array(known, np.int64), self._kv.device)
        if not waiting:
            return tokens
        return torch.where(tokens < 0, self._drawn[(~tokens).clamp(min=0)], tokens)

    def _draw(self, spans: Sequence[Span], hidden: Tensor) -> list[PendingDraws]:
        if not len(hidden):
            return []
        draws = [(span, draw) for span in spans for draw in span.draws]
        sources = np.arange(len(hidden)).repeat([len(span.draws) for span in spans if span.draws])
        slices = [
            self._draw_slice(hidden, sources[at:stop], draws[at:stop])
            for at, stop in pairwise([*range(0, len(draws), MAX_SAMPLED_ROWS), len(draws)])
        ]
        tokens, pending = zip(*slices, strict=True)
        self._drawn = torch.cat(tokens) if len(tokens) > 1 else tokens[0]
        self._drawn_rows = {draw.sequence_id: row for row, (_, draw) in enumerate(draws)}
        return list(pending)

    def _draw_slice(
        self, hidden: Tensor, sources: NDArray[np.intp], draws: Sequence[tuple[Span, Draw]]
    ) -> tuple[Tensor, PendingDraws]:
        """`sources` has each draw's row of `hidden`."""
        logits = self._model.logits(hidden[sources[0] : sources[-1] + 1]).contiguous()
        # Sampling overwrites logits, so each choice of one prompt needs its own copy.
        if len(draws) > len(logits):
            logits = logits[upload(sources - sources[0], logits.device)]
        return self._sampler.draw(logits, [self._row(span, draw) for span, draw in draws])

    def _check(self, spans: Sequence[Span], hidden: Tensor) -> DraftCheck:
        logits = self._model.logits(hidden).contiguous()
        places = accumulate([span.stop - span.start for span in spans], initial=0)
        lanes = [
            NextDraw(place, self._row(span, span.draws[0]), span.draft)
            for span, place in zip(spans, places, strict=False)
        ]
        return DraftCheck(self._sampler, logits, lanes, self._catch_up)

    def _row(self, span: Span, draw: Draw) -> Row:
        """A span's first draw."""
        position = span.stop - len(span.draft)
        if not draw.sampling.needs_history or len(span.tokens) >= position:
            return tuple.__new__(Row, (draw, position, span.tokens, ()))  # Twice as fast as Row()
        draws, _, done = self._in_flight[-1]
        done.synchronize()
        index, row = divmod(self._drawn_rows[span.sequence_id], MAX_SAMPLED_ROWS)
        part = draws[index]
        assert isinstance(part, PendingDraws), "a step with drafts is still in flight"
        return Row(draw, position, span.tokens, [int(part.tokens[row])])

    def _catch_up(self) -> None:
        self._mark().synchronize()

    def _mark(self) -> Any:
        """An event that follows all the work queued so far."""
        event = self._new_event()
        event.record()
        return event

    def _score(self, scoring: Scoring) -> list[PendingScores]:
        chunk_size = max(1, MAX_SCORED_LOGITS // self._model.config.vocab_size)
        chunks = []
        for start in range(scoring.start, scoring.stop, chunk_size):
            stop = min(start + chunk_size, scoring.stop)
            logits = self._model.logits(self._hidden.read(scoring.block_ids, start - 1, stop - 1))
            tokens = upload(np.array(scoring.tokens[start:stop], np.int64), logits.device)
            chunks.append(score(logits.log_softmax(1), tokens, scoring.num_top))
        return chunks
