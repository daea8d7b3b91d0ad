"""Chooses how a matrix is multiplied, and writes the stages that do it."""

import math
from typing import NamedTuple

import torch

from warmfleet.kernels.cpu.packing import Packed
from warmfleet.kernels.cpu.simd.codes import RUN
from warmfleet.kernels.cpu.simd.decoders import product_routine, restoring_routine
from warmfleet.kernels.cpu.simd.rounding import (
    MAX_ROUNDED_GROUP,
    ROUNDED,
    rounded_width,
    rounding_routine,
)
from warmfleet.kernels.cpu.stage import Epilogue, Op, Stage


class ProductStages(NamedTuple):
    """They lack only their sources and targets."""

    product: Stage
    rounding: Stage | None = None  # If there is one, the product reads what it writes.
    rounded_width: int = 0


def product_stages(matrix: Packed, dtype: torch.dtype, operand: torch.dtype) -> ProductStages:
    """For a model of `dtype`, whose activations are `operand`."""
    form, group_size = matrix.form, matrix.group_size
    stage = Stage(
        Op.PROJECT,
        epilogue=Epilogue.STORE,
        width=matrix.width,
        weights=matrix.panels.data_ptr(),
        bias=matrix.bias_address,
        num_panels=matrix.panels.shape[0],
        panel_bytes=matrix.panels.shape[1],
        squeezed=matrix.squeezed,
        group_size=group_size,
    )
    if form is None:
        return ProductStages(stage)
    if dtype == torch.float32 or not form.has_whole_numbers or group_size > MAX_ROUNDED_GROUP:
        routine = 0 if matrix.deterministic else product_routine(form, operand)
        restorer = restoring_routine(form, operand)
        return ProductStages(stage._replace(routine=routine, restorer=restorer))
    width, rounder = (
        math.ceil(matrix.inputs / RUN) * RUN,
        rounding_routine(operand, form.line_depths),
    )
    return ProductStages(
        stage._replace(width=width, routine=product_routine(form, ROUNDED)),
        Stage(Op.ROUND, width=matrix.inputs, group_size=group_size, routine=rounder, top_k=1),
        rounded_width(width, group_size),
    )
