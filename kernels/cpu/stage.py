"""The records through which Python tells compiled code what to do.

A pass through the model is a list of stages, built once. A stage is split into tasks that may run
in any order, and starts when the one before has ended. Fields hold sizes and raw addresses.
"""

import math
from enum import IntEnum, auto
from typing import Any, NamedTuple

import numpy as np


class Op(IntEnum):
    EMBED = auto()
    NORM = auto()
    ROTATE_AND_STORE = auto()
    ATTEND = auto()
    MERGE = auto()
    PICK = auto()
    PROJECT = auto()
    ROUTE = auto()
    SORT_BY_EXPERT = auto()
    EXPERTS_GATE = auto()
    EXPERTS_ADD = auto()
    NORM_ADD = auto()
    COPY = auto()
    ZEROS = auto()
    ACTIVATE = auto()
    RECUR = auto()
    ROUND = auto()


class Epilogue(IntEnum):
    """What a product does with its sums."""

    STORE = auto()  # target = scale * sums
    ADD = auto()  # target += scale * sums
    GATE = auto()  # target = the stage's activation of gate and up


class Stage(NamedTuple):
    """An address of 0 means that there is no such thing."""

    op: int
    picked: int = 0  # Whether it works on the wanted rows alone
    source: int = 0
    source_pitch: int = 0  # Elements from one row to the next
    other: int = 0  # A second source
    other_pitch: int = 0
    target: int = 0
    target_pitch: int = 0
    width: int = 0  # Elements in a source row
    scale: float = 1.0
    eps: float = 0.0
    # A matrix's panels, a norm's weight, or for experts an int64 table with a row of (weights,
    # panel_bytes, squeezed, bias) for each
    weights: int = 0
    bias: int = 0
    # Products
    epilogue: int = 0
    num_panels: int = 0
    panel_bytes: int = 0
    squeezed: int = 0
    # Quantised weights
    group_size: int = 0
    routine: int = 0  # The address of the one that multiplies, or that rounds
    restorer: int = 0  # That of the one that restores. Rounded rows need none.
    # Gates, as `interface.Activation` describes them
    slope: float = 1.0
    cubic: float = 0.0
    limit: float = math.inf
    shift: float = 0.0
    is_bare: int = 0
    gate_width: int = 0
    # Attention
    windowed: int = 0  # Whether it takes the second `Pass`
    layer: int = 0
    rotary: int = 0  # float32 [positions, 2, rotary_dim / 2 padded to whole vectors]
    rotary_dim: int = 0
    query_scales: int = 0
    norms_values: int = 0
    stores: int = 0
    sinks: int = 0  # float32 [heads]
    key_scale: float = 1.0  # The pool holds keys and values divided by these.
    value_scale: float = 1.0
    # Recurrence, as `interface.DeltaHeads` describes it
    num_key_heads: int = 0
    num_value_heads: int = 0
    key_dim: int = 0
    value_dim: int = 0
    taps: int = 0
    line_width: int = 0
    first_line: int = 0  # This layer's, in a state
    convolution: int = 0  # float32 [units, taps, line_width]
    decays: int = 0  # float32 [2, value_heads]: the rates, then the biases
    # Experts, as `interface.Routing` describes them
    routes: int = 0  # What SORT_BY_EXPERT wrote
    num_experts: int = 0
    top_k: int = 0
    softmax: int = 0
    normalize: int = 0
    num_groups: int = 0
    top_groups: int = 0
    expert_scales: int = 0


class Pass(NamedTuple):
    """What all stages of one pass share. The window layers' attention has one of its own."""

    num_threads: int
    num_rows: int
    num_picked: int = 0
    tokens: int = 0  # int64
    picks: int = 0  # int64: the wanted rows
    # The pool
    num_heads: int = 0
    num_kv_heads: int = 0
    head_dim: int = 0
    head_pitch: int = 0  # head_dim, padded to whole tiles
    kv: int = 0
    block_size: int = 0
    block_pitch: int = 0
    fp8_kv: int = 0  # Whether its element is e4m3, and not `Precision.stored`
    strip_size: int = 0  # Positions that are stored together; 16 unless the block size forbids it
    window: int = 0
    row_blocks: int = 1
    planes_per_block: int = 0
    # The plan, as `plan.CpuPlan` describes it
    block_ids: int = 0
    max_blocks: int = 0
    requests: int = 0
    positions: int = 0
    pieces: int = 0
    num_pieces: int = 0
    entry_rows: int = 0
    partial_bounds: int = 0
    origins: int = 0
    partials: int = 0  # float32 [partials, heads, head_pitch + 16]
    # Recurrent states, as `plan.StatePlan` describes them
    num_requests: int = 0
    spans: int = 0
    saves: int = 0
    states: int = 0
    state_blocks: int = 0
    block_bytes: int = 0
    lines_per_block: int = 0


class Precision(NamedTuple):
    stored: Any  # The element of weights, keys and values
    operand: Any  # The element of a product's left side
    packed: Any  # One column's part of a step down a panel: a weight, or int32 for a pair


def _record(fields: Any) -> np.dtype[np.void]:
    return np.dtype([(name, kind) for name, kind in fields.__annotations__.items()], align=True)


STAGE, PASS = _record(Stage), _record(Pass)
