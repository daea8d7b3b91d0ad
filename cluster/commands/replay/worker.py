"""A real engine whose runner computes nothing, and only says how long each step would take."""

import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from warmfleet.cluster.commands.replay.setup import CostModel, Setup
from warmfleet.cluster.commands.replay.trace import TraceRequest
from warmfleet.worker.cache.codec import RunCodec
from warmfleet.worker.engine import Engine
from warmfleet.worker.protocol import Request, Sampling
from warmfleet.worker.step import Drawn, Place, StateShape, Step, StepResult

ROOT = b"trace"


class IdTokens(Sequence[int]):
    """A prompt in which every token of a block is that block's id."""

    def __init__(self, ids: Sequence[int], num_tokens: int, block_size: int) -> None:
        self._ids, self._num_tokens, self._block_size = ids, num_tokens, block_size

    def __len__(self) -> int:
        return self._num_tokens

    def __getitem__(self, position: Any) -> Any:
        return self._ids[position // self._block_size]


class VirtualRunner:
    overlaps = False

    def __init__(self, setup: Setup, block_size: int) -> None:
        self.num_blocks = setup.cache_tokens // block_size
        self.num_host_blocks = setup.host_cache_tokens // block_size
        self.state_shape = StateShape(-(-setup.state_tokens // block_size))
        self._cost: CostModel = setup.cost
        self._block_size = block_size
        self._num_draws = 0
        self._seconds = 0.0
        self._num_decoded = 0

    def take_work(self) -> tuple[float, int]:
        """How long the steps since the last call took, and how many tokens they decoded."""
        work = self._seconds, self._num_decoded
        self._seconds, self._num_decoded = 0.0, 0
        return work

    def launch(self, step: Step) -> None:
        prefill_tokens = num_decoding = context_tokens = self._num_draws = 0
        for span in step.spans:
            self._num_draws += len(span.draws)
            if span.stop - span.start == 1:
                num_decoding += 1
                context_tokens += span.stop
            else:
                prefill_tokens += span.stop - span.start
        if step.spans:
            self._seconds += self._cost.seconds(prefill_tokens, num_decoding, context_tokens)
        restored = sum(copy.source.tier == "host" for copy in step.copies)
        self._seconds += restored * self._block_size / self._cost.host_tokens_per_s
        self._num_decoded += num_decoding

    def collect(self) -> StepResult:
        return StepResult([Drawn(0)] * self._num_draws, [])

    def ready(self, sampling: Sampling) -> bool:
        return True

    def release(self, sequence_id: int) -> None:
        """There is no sampling state."""

    def read_blocks(self, places: Sequence[Place]) -> bytes:
        return b""

    def write_blocks(self, block_ids: Sequence[int], data: bytes) -> None:
        """There is no KV."""


def build_engine(setup: Setup, runner: VirtualRunner, block_size: int) -> Engine:
    config = replace(
        setup.scheduler, block_size=block_size, max_waiting=sys.maxsize, cache_outputs=False
    )
    return Engine(config, runner, codec=RunCodec())


def engine_request(request_id: int, traced: TraceRequest, block_size: int) -> Request:
    tokens = IdTokens(traced.ids, traced.num_prompt_tokens, block_size)
    hashes = traced.ids[: traced.num_prompt_tokens // block_size]
    # Ids tell only that whole blocks are equal, so a state serves only at the end of one.
    marks = [mark - mark % block_size for mark in traced.marks or [traced.num_prompt_tokens]]
    sampling = Sampling(traced.num_output_tokens)
    return Request(request_id, ROOT, tokens, hashes, sampling, marks=marks)


def take_prefix(engine: Engine, ids: Sequence[int], first: int, request_id: int | None) -> None:
    """Give the cache these whole blocks from `first` on, and the state after them, if any."""
    size = engine.capacity.block_size
    tokens = IdTokens(ids, len(ids) * size, size)
    if len(ids) > first:
        engine.import_blocks(ROOT, tokens, ids, first, len(ids) - first, b"", request_id)
    if engine.state_blocks and not engine.import_state(ROOT, tokens, ids, b"", request_id):
        engine.drop_stateless(ROOT, tokens, first)


def cache_answer(engine: Engine, traced: TraceRequest) -> None:
    """Give the cache the blocks that a recorded answer filled."""
    size = engine.capacity.block_size
    ids = [*traced.ids, *traced.output_ids]
    del ids[(traced.num_prompt_tokens + traced.num_output_tokens) // size :]
    first = traced.num_prompt_tokens // size
    if traced.has_answer and len(ids) > first:
        take_prefix(engine, ids, first, None)
        if disk := engine.scheduler.disk:
            tokens = IdTokens(ids, len(ids) * size, size)
            disk.offer(ROOT, tokens, engine.cache.path(ROOT, tokens, len(tokens)))
