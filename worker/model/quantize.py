"""Quantises a 16-bit matrix as it is loaded, by rounding each weight to the nearest code."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from warmfleet.kernels.quantized import BITS, FP8, FP8_MAX, Code, Quantized, pack
from warmfleet.worker.model.config import Quantization

ROWS_AT_ONCE = 256  # They are widened to float32, and stay in the processor's cache.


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
    low, high = groups.aminmax(dim=2, keepdim=True)
    if code == "e4m3":
        scales = (torch.maximum(high, -low) / FP8_MAX).to(scale_type)
        codes = (groups / scales).nan_to_num_(0).clamp_(-FP8_MAX, FP8_MAX).to(FP8).view(torch.uint8)
    else:
        # There is one more code below the zero than above it, and the largest weight gets it.
        zero = 1 << (BITS[code] - 1)
        scales = (torch.where(high > -low, high, low) / -zero).to(scale_type)
        codes = (groups / scales).nan_to_num_(0).round_().add_(zero).clamp_(0, 2 * zero - 1).byte()
    packed = pack(codes.flatten(1)[:, :inputs], BITS[code])
    return Quantized(code, inputs, group, packed, scales[..., 0])
