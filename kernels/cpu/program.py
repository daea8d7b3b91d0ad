"""Records a model's operations as a list of stages, and gives their values memory.

The model's forward function runs once, here, on placeholders. A placeholder takes over the buffer
of one that no later stage reads, so all layers work in the same few buffers, which stay in cache.
"""

import math
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from warmfleet.kernels.cpu.experts import WORDS_PER_PAIR
from warmfleet.kernels.cpu.packing import Packed, PackedExperts, PackedParts, allocate, pad, padded
from warmfleet.kernels.cpu.products import product_stages
from warmfleet.kernels.cpu.simd.rounding import ROUNDED
from warmfleet.kernels.cpu.simd.tile import TILE_COLUMNS
from warmfleet.kernels.cpu.simd.vectors import LANES
from warmfleet.kernels.cpu.stage import STAGE, Epilogue, Op, Stage
from warmfleet.kernels.interface import SILU, Activation, Attention, Norm, Recurrence, Routing

MAX_HEAD_DIM = 512  # A task keeps a chunk of keys and values on its stack.


@dataclass(frozen=True, eq=False)
class Placeholder:
    """Stands for a value while stages are recorded."""

    width: int
    dtype: torch.dtype
    picked: bool = False  # Whether it has only the wanted rows
    rows_per_token: int = 1

    @property
    def pitch(self) -> int:
        # The spare tile takes stores that run over, and keeps rows out of one cache set.
        return padded(self.width) + TILE_COLUMNS


class CpuRoutes(NamedTuple):
    pairs: Placeholder  # Holds an `experts.SortedPairs`
    top_k: int


class Program:
    """The `Operations` of the CPU. It owns every table and buffer whose address a stage holds."""

    def __init__(self, dtype: torch.dtype, operand: torch.dtype, fp8_kv: bool) -> None:
        self.attentions: list[Attention] = []
        self.recurrences: list[Recurrence] = []
        self.vocab_size = math.inf
        self._dtype, self._operand, self._fp8_kv = dtype, operand, fp8_kv
        # Each stage, and the placeholders whose addresses are to be added to its fields
        self._stages: list[tuple[Stage, dict[str, Placeholder]]] = []
        self._tables: dict[tuple[int, ...], tuple[tuple[Tensor, ...], Tensor]] = {}
        self._buffers: dict[Placeholder, Tensor] = {}

    def embed(self, table: Packed, scale: float = 1.0) -> Placeholder:
        assert table.form is None, "an embedding table is never quantised"
        self.vocab_size = min(self.vocab_size, table.outputs)
        residual = Placeholder(table.inputs, torch.float32)
        stage = product_stages(table, self._dtype, self._operand).product
        return self._add(stage._replace(op=Op.EMBED, scale=scale), residual, residual)

    def norm(self, residual: Placeholder, norm: Norm) -> Placeholder:
        assert residual.dtype == torch.float32 and residual.width == len(norm.weight)
        weights = self._table(TILE_COLUMNS, norm.weight)
        stage = Stage(Op.NORM, width=residual.width, weights=weights, eps=norm.eps)
        return self._add(stage, residual, self._like(residual, residual.width, self._operand))

    def norm_add(
        self, residual: Placeholder, x: Placeholder, norm: Norm, scale: float = 1.0
    ) -> Placeholder:
        assert residual.dtype == x.dtype == torch.float32 and residual.picked == x.picked
        assert residual.width == x.width == len(norm.weight)
        weights = self._table(TILE_COLUMNS, norm.weight)
        stage = Stage(Op.NORM_ADD, width=x.width, weights=weights, eps=norm.eps, scale=scale)
        return self._add(stage, x, residual)

    def zeros(self, residual: Placeholder) -> Placeholder:
        return self._add(
            Stage(Op.ZEROS), residual, self._like(residual, residual.width, torch.float32)
        )

    def copy(self, residual: Placeholder) -> Placeholder:
        assert residual.dtype == torch.float32
        stage = Stage(Op.COPY, width=residual.width)
        return self._add(stage, residual, self._like(residual, residual.width, self._operand))

    def activate(self, gate: Placeholder, x: Placeholder, activation: Activation) -> Placeholder:
        assert (gate.dtype, x.dtype, gate.picked) == (torch.float32, self._operand, x.picked)
        assert gate.width in (1, x.width)
        stage = Stage(Op.ACTIVATE, width=x.width, gate_width=gate.width, other_pitch=x.pitch)
        result = self._like(x, x.width, x.dtype)
        return self._add(stage._replace(**activation._asdict()), gate, result, other=x)

    def project(self, x: Placeholder, matrix: Packed | PackedParts) -> Placeholder:
        parts = matrix.each if isinstance(matrix, PackedParts) else [matrix]
        result, column = self._like(x, sum(part.outputs for part in parts), torch.float32), 0
        for part in parts:  # In order, because each one's last panel may run into the next.
            stage, source = self._product(x, part)
            self._add(stage._replace(target=column * result.dtype.itemsize), source, result)
            column += part.outputs
        return result

    def project_gate(
        self, x: Placeholder, matrix: Packed, activation: Activation = SILU
    ) -> Placeholder:
        stage, x = self._product(x, matrix)
        stage = stage._replace(epilogue=Epilogue.GATE, **activation._asdict())
        return self._add(stage, x, self._like(x, matrix.outputs, self._operand))

    def project_add(
        self, residual: Placeholder, x: Placeholder, matrix: Packed, scale: float = 1.0
    ) -> Placeholder:
        stage, x = self._product(x, matrix, residual)
        return self._add(stage._replace(epilogue=Epilogue.ADD, scale=scale), x, residual)

    def attention(self, qkv: Placeholder, attention: Attention) -> Placeholder:
        num_heads, num_kv_heads, head_dim = attention.heads
        if head_dim > MAX_HEAD_DIM:
            raise ValueError(f"a head_dim over {MAX_HEAD_DIM} is not supported on a CPU")
        assert not qkv.picked
        assert qkv.width == (num_heads + 2 * num_kv_heads * attention.stores) * head_dim
        self.attentions.append(attention)
        place = Stage(Op.ATTEND, layer=attention.layer, windowed=attention.window > 0)
        if self._fp8_kv:
            key_scale, value_scale = attention.kv_scales
            place = place._replace(key_scale=key_scale, value_scale=value_scale)
        stage = place._replace(
            op=Op.ROTATE_AND_STORE,
            norms_values=attention.norms_values,
            stores=attention.stores,
            scale=attention.scale,
            rotary=self._table(LANES, attention.rotary),
            rotary_dim=2 * attention.rotary.shape[2],
            query_scales=self._table(1, attention.query_scales),
        )
        if attention.head_norms is not None:
            query, key = attention.head_norms
            assert query.eps == key.eps
            weights = self._table(TILE_COLUMNS, query.weight, key.weight)
            stage = stage._replace(weights=weights, eps=key.eps)
        queries = self._add(stage, qkv, Placeholder(num_heads * padded(head_dim), self._operand))
        attended = Placeholder(num_heads * head_dim, self._operand)
        self._add(place, queries, attended)
        merge = place._replace(op=Op.MERGE, sinks=self._table(1, attention.sinks))
        return self._add(merge, queries, attended)

    def recur(self, inputs: Placeholder, recurrence: Recurrence) -> Placeholder:
        heads = recurrence.heads
        assert not inputs.picked and inputs.dtype == torch.float32
        assert inputs.width == heads.channels + heads.values + 2 * heads.num_value_heads
        self.recurrences.append(recurrence)
        units = [pad(unit.T, heads.width) for unit in recurrence.convolution.split(heads.unit_dims)]
        stage = Stage(
            Op.RECUR,
            **heads._asdict(),
            line_width=heads.width,
            first_line=recurrence.layer * heads.squares_per_layer * heads.width,
            convolution=self._table(1, torch.stack(units)),
            decays=self._table(1, recurrence.decay_rates, recurrence.decay_biases),
            weights=self._table(TILE_COLUMNS, recurrence.norm.weight),
            eps=recurrence.norm.eps,
        )
        return self._add(stage, inputs, Placeholder(heads.values, self._operand))

    def pick(self, x: Placeholder) -> Placeholder:
        assert not x.picked and x.rows_per_token == 1
        stage = Stage(Op.PICK, width=x.pitch * x.dtype.itemsize // 4)
        return self._add(stage, x, Placeholder(x.width, x.dtype, picked=True))

    def route(self, x: Placeholder, router: Packed, routing: Routing) -> CpuRoutes:
        assert router.outputs == routing.num_experts
        stage = Stage(
            Op.ROUTE,
            scale=routing.scale,
            bias=self._table(1, routing.bias),
            num_experts=routing.num_experts,
            top_k=routing.top_k,
            softmax=routing.scoring == "softmax",
            normalize=routing.normalize,
            num_groups=routing.num_groups,
            top_groups=routing.top_groups,
            expert_scales=self._table(1, routing.expert_scales),
        )
        chosen = self._like(x, 2 * routing.top_k, torch.int64)
        self._add(stage, self.project(x, router), chosen)
        pairs = self._like(x, WORDS_PER_PAIR * routing.top_k, torch.int64)
        self._add(stage._replace(op=Op.SORT_BY_EXPERT), chosen, pairs)
        return CpuRoutes(pairs, routing.top_k)

    def experts_gate(
        self,
        x: Placeholder,
        routes: CpuRoutes,
        experts: PackedExperts,
        activation: Activation = SILU,
    ) -> Placeholder:
        stage, x = self._grouped(x, experts, routes)
        gated = Placeholder(experts.each[0].outputs, self._operand, x.picked, routes.top_k)
        stage = stage._replace(op=Op.EXPERTS_GATE, epilogue=Epilogue.GATE)
        return self._add(stage._replace(**activation._asdict()), x, gated, routes=routes.pairs)

    def experts_add(
        self,
        residual: Placeholder,
        x: Placeholder,
        routes: CpuRoutes,
        experts: PackedExperts,
        scale: float = 1.0,
    ) -> Placeholder:
        assert x.rows_per_token == routes.top_k
        stage, x = self._grouped(x, experts, routes, residual)
        stage = stage._replace(op=Op.EXPERTS_ADD, epilogue=Epilogue.ADD)
        return self._add(stage._replace(scale=scale), x, residual, routes=routes.pairs)

    def link(self, num_tokens: int, result: Placeholder) -> tuple[NDArray[np.void], Tensor]:
        """Allocate buffers for so many tokens, in place of the last ones.

        Returns the stages, and the buffer in which they leave the result.
        """
        assert self._stages[-1][1]["target"] is result, "the last operation gives the result"
        last_uses = {
            value: i for i, (_, uses) in enumerate(self._stages) for value in uses.values()
        }
        free: defaultdict[tuple[Any, ...], list[Tensor]] = defaultdict(list)
        self._buffers = buffers = {}
        linked = []
        for index, (stage, uses) in enumerate(self._stages):
            kinds = {v: ((num_tokens * v.rows_per_token, v.pitch), v.dtype) for v in uses.values()}
            for value, kind in kinds.items():
                if value not in buffers:
                    buffers[value] = free[kind].pop() if free[kind] else allocate(*kind).zero_()
            addresses: dict[str, Any] = {
                name: getattr(stage, name) + buffers[value].data_ptr()
                for name, value in uses.items()
            }
            linked.append(stage._replace(**addresses))
            for value, kind in kinds.items():
                if last_uses[value] == index:
                    free[kind].append(buffers[value])
        return np.array(linked, STAGE), buffers[result][:, : result.width]

    def _add(
        self, stage: Stage, source: Placeholder, target: Placeholder, **others: Placeholder
    ) -> Placeholder:
        stage = stage._replace(
            picked=target.picked, source_pitch=source.pitch, target_pitch=target.pitch
        )
        self._stages.append((stage, {"source": source, "target": target, **others}))
        return target

    def _like(self, x: Placeholder, width: int, dtype: torch.dtype) -> Placeholder:
        return Placeholder(width, dtype, x.picked)

    def _product(
        self, x: Placeholder, matrix: Packed, residual: Placeholder | None = None
    ) -> tuple[Stage, Placeholder]:
        """A product's stage, and what it is to read: `x`, or a rounded copy that this records."""
        # Compiled code checks no shapes.
        assert (x.width, x.dtype) == (matrix.inputs, self._operand)
        if residual is not None:
            assert (residual.width, residual.dtype) == (matrix.outputs, torch.float32)
            assert residual.picked == x.picked
        stage, rounding, width = product_stages(matrix, self._dtype, self._operand)
        if rounding is None:
            return stage, x
        rounded = replace(x, width=width, dtype=ROUNDED)
        return stage, self._add(rounding._replace(top_k=x.rows_per_token), x, rounded)

    def _grouped(
        self,
        x: Placeholder,
        experts: PackedExperts,
        routes: CpuRoutes,
        residual: Placeholder | None = None,
    ) -> tuple[Stage, Placeholder]:
        stage, source = self._product(x, experts.each[0], residual)
        return stage._replace(weights=experts.table.data_ptr(), top_k=routes.top_k), source

    def _table(self, multiple: int, *tensors: Tensor | None) -> int:
        """The address of the tensors, end to end, in float32 and with their rows padded.

        Layers that share a tensor share its table.
        """
        given = tuple(tensor for tensor in tensors if tensor is not None)
        if not given:
            return 0
        key = (multiple, *map(id, given))
        if key not in self._tables:
            parts = [pad(tensor.float(), multiple).contiguous() for tensor in given]
            self._tables[key] = (given, torch.cat(parts) if len(parts) > 1 else parts[0])
        return self._tables[key][1].data_ptr()
