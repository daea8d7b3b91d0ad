"""The CPU back end: a whole pass through the model in one compiled call.

A layer of a small model takes about as long as calling its operations from Python would, so the
model is recorded once as a list of stages (`program`), and a team of threads runs the list.
"""

import math
from array import array
from collections.abc import Iterable, Sequence
from itertools import repeat
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from warmfleet.kernels.cpu.packing import (
    Packed,
    PackedExperts,
    PackedParts,
    Packer,
    allocate,
    pad,
    padded,
)
from warmfleet.kernels.cpu.plan import PIECE_FIELDS, CpuPlan, Ints, StatePlan, make_plan
from warmfleet.kernels.cpu.products import product_stages
from warmfleet.kernels.cpu.program import Program
from warmfleet.kernels.cpu.simd.native import BFLOAT16, FLOAT16, FLOAT32, HAS_BFLOAT16_DOT, INT32
from warmfleet.kernels.cpu.simd.rounding import ROUNDED
from warmfleet.kernels.cpu.simd.vectors import LANES
from warmfleet.kernels.cpu.stage import STAGE, Pass, Precision, Stage
from warmfleet.kernels.cpu.team import Team
from warmfleet.kernels.interface import Attention, Batch, Definition, Heads, MatrixRole, Projection
from warmfleet.kernels.layout import lines_per_block, planes_per_block
from warmfleet.kernels.quantized import FP8, Weight

ELEMENTS = {torch.float32: FLOAT32, torch.bfloat16: BFLOAT16, torch.float16: FLOAT16}


class CpuKernels:
    layout = "strips-paired" if HAS_BFLOAT16_DOT else "strips"

    def __init__(
        self,
        num_threads: int | None = None,
        bfloat16_dot: bool = HAS_BFLOAT16_DOT,
        deterministic: bool = False,  # Only weights whose codes are read as floats need this.
    ) -> None:
        """`bfloat16_dot` gives a bfloat16 model bfloat16 activations, for the dot instruction.

        A processor that lacks the instruction emulates it, which is good only for tests.
        """
        if num_threads is None:
            num_threads = numba.config.NUMBA_DEFAULT_NUM_THREADS  # The cores that we may use
        if num_threads < 1:
            raise ValueError(f"num_threads must be at least 1, not {num_threads}")
        self.layout = "strips-paired" if bfloat16_dot else "strips"
        self._team, self._bfloat16_dot = Team(num_threads), bfloat16_dot
        self._packers = {pair: Packer(pair) for pair in (1, 2)}
        self._deterministic = deterministic

    def matrix(self, projection: Projection, role: MatrixRole) -> Packed:
        weight = projection.weight
        is_paired = isinstance(weight, Tensor) and weight.dtype == torch.bfloat16
        packer = self._packers[2 if is_paired else 1]
        packed = packer.pack_gated(projection) if role == "gated" else packer.pack(projection)
        return packed._replace(deterministic=self._deterministic)

    def experts(
        self, weights: Iterable[Weight], count: int, role: MatrixRole, biases: Tensor | None = None
    ) -> PackedExperts:
        each = map(Projection, weights, repeat(None) if biases is None else biases)
        return PackedExperts.of([self.matrix(projection, role) for projection in each])

    def joined(self, parts: Sequence[Packed]) -> PackedParts:
        return PackedParts(parts)

    def build(self, definition: Definition) -> "CpuModel":
        return CpuModel(definition, self._team, self._operand(definition.dtype))

    def plan(self, batch: Batch, heads: Heads, block_size: int) -> CpuPlan:
        return make_plan(batch, heads, block_size, self._team.num_threads)

    def _operand(self, dtype: torch.dtype) -> torch.dtype:
        """The type of the activations that weights of `dtype` multiply."""
        return dtype if self._bfloat16_dot and dtype == torch.bfloat16 else torch.float32


class CpuModel:
    """Owns the recorded stages and their buffers, and checks every index before they run."""

    def __init__(self, definition: Definition, team: Team, operand: torch.dtype) -> None:
        self._definition = definition  # Keeps alive the weights, whose addresses stages hold.
        self._team, self._dtype, self._operand = team, definition.dtype, operand
        self._kv_dtype = FP8 if definition.fp8_kv else definition.dtype
        packed = INT32 if self._dtype == torch.bfloat16 else ELEMENTS[self._dtype]
        self._precision = Precision(ELEMENTS[self._dtype], ELEMENTS[operand], packed)
        self._program = program = Program(self._dtype, operand, definition.fp8_kv)
        self._result = definition.forward(program)
        assert self._result.picked
        # The last layer of each kind, which reaches furthest into a block or a state
        attentions = sorted(program.attentions, key=lambda each: each.layer)
        self._full = next((each for each in reversed(attentions) if not each.window), None)
        self._window = next((each for each in reversed(attentions) if each.window), None)
        self._recurrence = max(program.recurrences, key=lambda each: each.layer, default=None)
        assert len({(each.window, each.heads) for each in attentions}) == (
            bool(self._full) + bool(self._window)
        ), "the layers of one kind share a plan"
        assert len({each.heads for each in program.recurrences}) <= 1
        self._num_positions = min(
            (len(each.rotary) for each in program.attentions), default=math.inf
        )
        self._unembed = product_stages(definition.unembedding, self._dtype, operand)
        self._partials = allocate((1,), torch.float32)
        self._max_rows = 0

    def new_kv(self, shape: tuple[int, ...]) -> Tensor:
        return allocate(shape, self._kv_dtype)

    def forward(self, tokens: Tensor, kv: Tensor, plan: CpuPlan, rows: Tensor | None) -> Tensor:
        token_ids = array("q", tokens.tolist())
        picks = array("q", range(len(token_ids)) if rows is None else rows.tolist())
        self._check(token_ids, picks, kv, plan)
        if len(token_ids) > self._max_rows:
            self._max_rows = 1 << (len(token_ids) - 1).bit_length()
            self._stages, self._output = self._program.link(self._max_rows, self._result)
        self._make_room_for_partials(plan)
        step = Pass(
            num_threads=self._team.num_threads,
            num_rows=len(token_ids),
            num_picked=len(picks),
            **_addresses({"tokens": token_ids, "picks": picks}),
            kv=kv.data_ptr(),
            block_size=kv.shape[4],
            block_pitch=kv.stride(0),
            fp8_kv=self._definition.fp8_kv,
            strip_size=math.gcd(kv.shape[4], LANES),
            partials=self._partials.data_ptr(),
        )
        windowed = self._window and self._for_window(step, self._window, kv, plan.window)
        if self._full:
            step = _for_attention(step, self._full.heads, plan)
        if self._recurrence:
            step = self._for_recurrence(step, kv, plan.recurrent)
        self._team.run(self._stages, step, self._precision, windowed)
        return self._output[: len(picks)].to(self._dtype, copy=True)

    def logits(self, hidden: Tensor) -> Tensor:
        (num_rows, width), matrix = hidden.shape, self._definition.unembedding
        assert width == matrix.inputs
        source, stages = _fit(hidden, padded(width), self._operand), []
        product, rounding, rounded_width = self._unembed
        rounded = source
        if rounding is not None:
            rounded = torch.empty(num_rows, rounded_width, dtype=ROUNDED)
            stages.append(_between(rounding, source, rounded))
        logits = torch.empty(num_rows, padded(matrix.outputs), dtype=torch.float32)
        stages.append(
            _between(product._replace(scale=self._definition.logit_scale), rounded, logits)
        )
        step = Pass(self._team.num_threads, num_rows)
        self._team.run(np.array(stages, STAGE), step, self._precision)
        return _fit(logits, matrix.outputs, torch.float32)

    def _make_room_for_partials(self, plan: CpuPlan) -> None:
        for attention, own in (self._full, plan), (self._window, plan.window):
            if attention and own:
                num_heads, _, head_dim = attention.heads
                size = own.partial_bounds[-1] * num_heads * (padded(head_dim) + LANES)
                if size > self._partials.numel():
                    self._partials = allocate((2 * size,), torch.float32)

    def _for_window(self, step: Pass, last: Attention, kv: Tensor, plan: CpuPlan | None) -> Pass:
        assert plan is not None and max(plan.block_ids) < len(kv), "block out of range"
        per_block = planes_per_block(kv, last.heads)
        row_blocks = math.ceil((last.layer + 1) * last.heads.num_kv_heads / per_block)
        step = _for_attention(step, last.heads, plan)
        assert (max(plan.positions) // step.block_size + 1) * row_blocks <= step.max_blocks
        return step._replace(window=last.window, row_blocks=row_blocks, planes_per_block=per_block)

    def _for_recurrence(self, step: Pass, kv: Tensor, plan: StatePlan | None) -> Pass:
        assert self._recurrence and plan and max(plan.states) < len(kv), "block out of range"
        (layer, heads, *_), num_requests = self._recurrence, len(plan.spans) // 5
        per_block, size = (
            lines_per_block(kv, heads),
            len(plan.states) // (num_requests + len(plan.saves)),
        )
        assert (layer + 1) * heads.squares_per_layer * heads.width <= size * per_block
        return step._replace(
            **_addresses(plan._asdict()),
            num_requests=num_requests,
            state_blocks=size,
            block_bytes=kv.stride(0) * kv.itemsize,
            lines_per_block=per_block,
        )

    def _check(self, tokens: Ints, picks: Ints, kv: Tensor, plan: CpuPlan) -> None:
        """Compiled code checks no bounds."""
        num_blocks, num_layers, _, _, block_size, _ = kv.shape
        if self._operand == torch.bfloat16 and block_size % 2:
            raise ValueError("bfloat16 on this processor needs an even block size")
        if self._full:
            _, num_kv_heads, head_dim = self._full.heads
            assert kv.shape == (num_blocks, num_layers, 2, num_kv_heads, block_size, head_dim)
            assert num_layers > self._full.layer
        assert kv.dtype == self._kv_dtype and (kv.is_contiguous() or kv[0].is_contiguous())
        assert len(picks) <= len(tokens) == len(plan.positions)
        assert min(tokens) >= 0 and max(tokens) < self._program.vocab_size, "token out of range"
        assert all(0 <= row < len(tokens) for row in picks), "row out of range"
        assert max(plan.block_ids) < num_blocks, "block out of range"
        assert max(plan.positions) < self._num_positions, "position out of range"


def _for_attention(step: Pass, heads: Heads, plan: CpuPlan) -> Pass:
    return step._replace(
        **heads._asdict(),
        **_addresses(plan._asdict()),
        head_pitch=padded(heads.head_dim),
        max_blocks=len(plan.block_ids) // len(plan.origins),
        num_pieces=len(plan.pieces) // PIECE_FIELDS,
    )


def _between(stage: Stage, source: Tensor, target: Tensor) -> Stage:
    return stage._replace(
        source=source.data_ptr(),
        source_pitch=source.shape[1],
        target=target.data_ptr(),
        target_pitch=target.shape[1],
    )


def _addresses(fields: dict[str, Any]) -> dict[str, int]:
    return {name: it.buffer_info()[0] for name, it in fields.items() if isinstance(it, array)}


def _fit(rows: Tensor, width: int, dtype: torch.dtype) -> Tensor:
    """Cut or pad to a width, and convert. It avoids torch calls, which run cold after a step."""
    if rows.shape[1] == width and rows.dtype == dtype and rows.is_contiguous():
        return rows
    return pad(rows[:, :width], width).to(dtype).contiguous()
