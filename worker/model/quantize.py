"""Quantises a 16-bit matrix as it is loaded, by rounding each weight to the nearest code."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from warmfleet.kernels.quantized import BITS, FP8, FP8_MAX, Code, Quantized, pack
from warmfleet.worker.model.config import Quantization

ROWS_AT_ONCE = 256  # They are widened to float32, and stay in the processor's cache.
# The codes to which int4 tries taking a group's largest weight, counted down from the zero
REACHES = (7.0, 7.5, 8.0, 8.5)


class Recipe(NamedTuple):
    code: Code
    group: int
    scale_type: torch.dtype = torch.bfloat16

    def num_bytes(self, outputs: int, inputs: int) -> int:
        scales = math.ceil(inputs / self.group) * self.scale_type.itemsize
        return outputs * (math.ceil(inputs * BITS[self.code] / 8) + scales)


RECIPES: dict[Quantization, Recipe] = {
    "fp8": Recipe("e4m3", 128),
    "int8": Recipe("uint8", 128),
    "int4": Recipe("uint4", 32),
}


def quantize(weight: Tensor, quantization: Quantization) -> Quantized:
    recipe = RECIPES[quantization]
    size = ROWS_AT_ONCE if weight.is_cpu else 32 * ROWS_AT_ONCE
    return Quantized.join([_quantize_rows(rows, recipe) for rows in weight.split(size)])


def _quantize_rows(rows: Tensor, recipe: Recipe) -> Quantized:
    (code, group, scale_type), inputs = recipe, rows.shape[1]
    groups = F.pad(rows.float(), (0, -inputs % group)).unflatten(1, (-1, group))
    low, high = groups.amin(2, keepdim=True), groups.amax(2, keepdim=True)
    peaks = torch.where(high > -low, high, low)
    if code == "e4m3":
        scales = (peaks.abs() / FP8_MAX).to(scale_type)
        codes = (groups / scales).nan_to_num_(0).clamp_(-FP8_MAX, FP8_MAX).to(FP8).view(torch.uint8)
    else:
        # There is one more code below the zero than above it, so the largest weight goes there.
        zero = 1 << (BITS[code] - 1)
        scales = (_fit_int4(groups, -peaks) if code == "uint4" else -peaks / zero).to(scale_type)
        codes = (groups / scales).nan_to_num_(0).round_().add_(zero).clamp_(0, 2 * zero - 1).byte()
    packed = pack(codes.flatten(1)[:, :inputs], BITS[code])
    return Quantized(code, inputs, group, packed, scales[..., 0])


def _fit_int4(groups: Tensor, spans: Tensor) -> Tensor:
    """Round each group in a few ways, fit a scale to each by least squares, and keep the best."""
    units = (groups / spans).nan_to_num_(0)  # The largest is -1.
    scales = explained = torch.zeros_like(spans)
    for reach in REACHES:
        codes = (units * reach).round_().clamp_(-8, 7)
        product = (units * codes).sum(2, keepdim=True)
        fitted = product / codes.square_().sum(2, keepdim=True).clamp_(min=1)
        # The squared error is the group's sum of squares, less `fitted * product`.
        scales = torch.where(fitted * product > explained, fitted, scales)
        explained = torch.maximum(fitted * product, explained)
    return scales * spans
