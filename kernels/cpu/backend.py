"""The CPU back end: a whole pass through the model in one compiled call.

A layer of a small model takes about as long as calling its operations from Python would, so the
model is turned into a list of stages over fixed buffers, and a team of threads runs the list.
"""

import math
from array import array
from typing import NamedTuple

import numba
import numpy as np
import torch
from torch import Tensor

from warmfleet.kernels.cpu.packing import Packed, Packer, allocate, pad
from warmfleet.kernels.cpu.plan import CpuPlan, Ints, make_plan
from warmfleet.kernels.cpu.simd.native import BFLOAT16, FLOAT16, FLOAT32, HAS_BFLOAT16_DOT
from warmfleet.kernels.cpu.simd.tile import TILE_COLUMNS
from warmfleet.kernels.cpu.simd.vectors import LANES
from warmfleet.kernels.cpu.stage import STAGE, Op, Pass, Precision, Stage
from warmfleet.kernels.cpu.team import Team
from warmfleet.kernels.interface import Batch, Heads, Layer, Parameters, Projection

ELEMENTS = {torch.float32: FLOAT32, torch.bfloat16: BFLOAT16, torch.float16: FLOAT16}
MAX_HEAD_DIM = 512  # A task keeps a chunk of keys and values on its stack.


class CpuKernels:
    layout = "strips-paired" if HAS_BFLOAT16_DOT else "strips"

    def __init__(self, num_threads: int | None = None) -> None:
        if num_threads is None:
            num_threads = numba.config.NUMBA_DEFAULT_NUM_THREADS  # The cores that we may use
        if num_threads < 1:
            raise ValueError(f"num_threads must be at least 1, not {num_threads}")
        self._team = Team(num_threads)

    def plan(self, batch: Batch, heads: Heads, block_size: int) -> CpuPlan:
        return make_plan(batch, heads, block_size, self._team.num_threads)

    def fuse(self, parameters: Parameters) -> "CpuModel":
        return CpuModel(parameters, self._team)


class Buffers(NamedTuple):
    """Activations, each [rows, its padded width]."""

    residual: Tensor
    normed: Tensor
    qkv: Tensor
    queries: Tensor
    attended: Tensor
    gated: Tensor
    picked_residual: Tensor
    picked_attended: Tensor


class CpuModel:
    def __init__(self, parameters: Parameters, team: Team) -> None:
        self._team, self._heads, self._eps = team, parameters.heads, parameters.eps
        if self._heads.head_dim > MAX_HEAD_DIM:
            raise ValueError(f"a head_dim over {MAX_HEAD_DIM} is not supported on a CPU")
        self._vocab_size, self._hidden_size = parameters.embedding.shape
        self._dtype = parameters.embedding.dtype
        self._paired = HAS_BFLOAT16_DOT and self._dtype == torch.bfloat16
        self._operand = torch.bfloat16 if self._paired else torch.float32
        self._precision = Precision(ELEMENTS[self._dtype], ELEMENTS[self._operand])
        self._head_pitch = _padded(self._heads.head_dim)
        self._hidden_pitch = _padded(self._hidden_size)

        packer = Packer(pair=2 if self._paired else 1)
        self._embedding = self._head = packer.pack(Projection(parameters.embedding, None))
        self._layers = [_pack_layer(layer, packer) for layer in parameters.layers]
        if parameters.head is not parameters.embedding:
            self._head = packer.pack(Projection(parameters.head, None))
        self._final_norm = _pack_norm(parameters.final_norm)
        self._rotary = pad(parameters.rotary, LANES).contiguous()
        self._partials = allocate((1,), torch.float32)
        self._reserve(1)

    def new_kv(self, shape: tuple[int, ...]) -> Tensor:
        return allocate(shape, self._dtype)

    def forward(self, tokens: Tensor, kv: Tensor, plan: CpuPlan, rows: Tensor | None) -> Tensor:
        token_ids = array("q", tokens.tolist())
        picks = array("q", range(len(token_ids)) if rows is None else rows.tolist())
        self._check(token_ids, picks, kv, plan)
        if len(token_ids) > self._max_rows:
            self._reserve(1 << (len(token_ids) - 1).bit_length())
        num_partials = len(plan.entry_rows) * self._heads.num_heads * (self._head_pitch + LANES)
        if num_partials > self._partials.numel():
            self._partials = allocate((2 * num_partials,), torch.float32)
        lists = {"tokens": token_ids, "picks": picks, **plan._asdict()}
        step = Pass(
            num_threads=self._team.num_threads,
            num_rows=len(token_ids),
            num_picked=len(picks),
            **self._heads._asdict(),
            head_pitch=self._head_pitch,
            rotary=self._rotary.data_ptr(),
            eps=self._eps,
            kv=kv.data_ptr(),
            block_size=kv.shape[4],
            block_pitch=kv.stride(0),
            strip_size=math.gcd(kv.shape[4], LANES),
            **{name: values.buffer_info()[0] for name, values in lists.items()},
            max_blocks=len(plan.block_ids) // (plan.requests[-1] + 1),
            num_pieces=len(plan.pieces) // 5,
            num_entries=len(plan.entry_rows),
            partials=self._partials.data_ptr(),
        )
        hidden = torch.empty(len(picks), self._hidden_pitch, dtype=self._operand)
        self._stages["target"][-1] = hidden.data_ptr()
        self._team.run(self._stages, step, self._precision)
        return _fit(hidden, self._hidden_size, self._dtype)

    def logits(self, hidden: Tensor) -> Tensor:
        num_rows, width = hidden.shape
        assert width == self._hidden_size
        source = _fit(hidden, self._head.width, self._operand)
        logits = torch.empty(
            num_rows, self._head.panels.shape[0] * TILE_COLUMNS, dtype=torch.float32
        )
        stages = np.array([_stage(Op.PROJECT, source, logits, self._head)], STAGE)
        self._team.run(stages, Pass(self._team.num_threads, num_rows), self._precision)
        return _fit(logits, self._vocab_size, torch.float32)

    def _check(self, tokens: Ints, picks: Ints, kv: Tensor, plan: CpuPlan) -> None:
        """Compiled code checks no bounds."""
        _, num_kv_heads, head_dim = self._heads
        num_blocks, *_, block_size, _ = kv.shape
        if self._paired and block_size % 2:
            raise ValueError("bfloat16 on this processor needs an even block size")
        assert kv.shape == (num_blocks, len(self._layers), 2, num_kv_heads, block_size, head_dim)
        assert kv.dtype == self._dtype and (kv.is_contiguous() or kv[0].is_contiguous())
        assert len(picks) <= len(tokens) == len(plan.positions)
        assert min(tokens) >= 0 and max(tokens) < self._vocab_size, "token out of range"
        assert all(0 <= row < len(tokens) for row in picks), "row out of range"
        assert max(plan.block_ids) < num_blocks, "block out of range"
        assert max(plan.positions) < self._rotary.shape[0], "position out of range"

    def _reserve(self, num_rows: int) -> None:
        def buffer(width: int, dtype: torch.dtype) -> Tensor:
            # The spare tile takes stores that run over, and keeps rows out of one cache set.
            return allocate((num_rows, _padded(width) + TILE_COLUMNS), dtype).zero_()

        num_heads, num_kv_heads, head_dim = self._heads
        self._buffers = Buffers(
            residual=buffer(self._hidden_size, torch.float32),
            normed=buffer(self._hidden_size, self._operand),
            qkv=buffer((num_heads + 2 * num_kv_heads) * head_dim, torch.float32),
            queries=buffer(num_heads * self._head_pitch, self._operand),
            attended=buffer(num_heads * head_dim, self._operand),
            gated=buffer(self._layers[0].down.width, self._operand),
            picked_residual=buffer(self._hidden_size, torch.float32),
            picked_attended=buffer(num_heads * head_dim, self._operand),
        )
        self._max_rows = num_rows
        self._stages = np.array(self._list_stages(self._buffers), STAGE)

    def _list_stages(self, buffers: Buffers) -> list[Stage]:
        def norm(source: Tensor, weight: Tensor) -> Stage:
            stage = _stage(Op.NORM, source, normed)
            return stage._replace(weights=weight.data_ptr(), width=self._hidden_size)

        residual, normed, qkv, queries, attended, gated, *_ = buffers
        stages = [_stage(Op.EMBED, residual, residual, self._embedding)]
        for index, layer in enumerate(self._layers):
            head_norms = 0 if layer.head_norms is None else layer.head_norms.data_ptr()
            stages += [
                norm(residual, layer.attention_norm),
                _stage(Op.PROJECT, normed, qkv, layer.qkv),
                _stage(Op.ROTATE_AND_STORE, qkv, queries)._replace(layer=index, weights=head_norms),
                _stage(Op.ATTEND, queries, attended)._replace(layer=index),
                _stage(Op.MERGE, queries, attended),
            ]
            if layer is self._layers[-1]:  # The pool is complete: only wanted rows go further.
                first_picked = len(stages)
                stages += [
                    _pick(residual, buffers.picked_residual),
                    _pick(attended, buffers.picked_attended),
                ]
                residual, attended = buffers.picked_residual, buffers.picked_attended
            stages += [
                _stage(Op.PROJECT_ADD, attended, residual, layer.output),
                norm(residual, layer.mlp_norm),
                _stage(Op.PROJECT_GATE, normed, gated, layer.gate_up),
                _stage(Op.PROJECT_ADD, gated, residual, layer.down),
            ]
        # Each step points the last stage at a new tensor, which the caller keeps.
        stages.append(norm(residual, self._final_norm)._replace(target_pitch=self._hidden_pitch))
        return [stage._replace(picked=i >= first_picked) for i, stage in enumerate(stages)]


def _padded(width: int) -> int:
    return math.ceil(width / TILE_COLUMNS) * TILE_COLUMNS


def _fit(rows: Tensor, width: int, dtype: torch.dtype) -> Tensor:
    """Cut or pad to a width, and convert. Even an idle torch call is slow after a step."""
    if rows.shape[1] == width and rows.dtype == dtype and rows.is_contiguous():
        return rows
    return pad(rows[:, :width], width).to(dtype).contiguous()


def _pack_layer(layer: Layer[Projection], packer: Packer) -> Layer[Packed]:
    return Layer(
        attention_norm=_pack_norm(layer.attention_norm),
        qkv=packer.pack(layer.qkv),
        head_norms=None if layer.head_norms is None else _pack_norm(layer.head_norms),
        output=packer.pack(layer.output),
        mlp_norm=_pack_norm(layer.mlp_norm),
        gate_up=packer.pack_gated(layer.gate_up),
        down=packer.pack(layer.down),
    )


def _pack_norm(weight: Tensor) -> Tensor:
    return pad(weight.to(torch.float32, copy=True), TILE_COLUMNS)


def _stage(op: Op, source: Tensor, target: Tensor, matrix: Packed | None = None) -> Stage:
    stage = Stage(op, source.data_ptr(), source.stride(0), target.data_ptr(), target.stride(0))
    if matrix is None:
        return stage
    return stage._replace(
        width=matrix.width,
        weights=matrix.panels.data_ptr(),
        bias=0 if matrix.bias is None else matrix.bias.data_ptr(),
        num_panels=matrix.panels.shape[0],
        panel_bytes=matrix.panels.shape[1],
        squeezed=matrix.squeezed,
    )


def _pick(source: Tensor, target: Tensor) -> Stage:
    source, target = source.view(torch.float32), target.view(torch.float32)
    return _stage(Op.PICK, source, target)._replace(width=source.shape[1])
