"""Decodes MXFP4, the only format in which gpt-oss's experts are published."""

import torch
from torch import Tensor

GROUP = 32  # Weights that share a scale, packed two to a byte with the low nibble first.
_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # Of e2m1, whose highest bit is the sign.


def decode_mxfp4(
    blocks: Tensor,  # [experts, outputs, groups, 16], uint8
    scales: Tensor,  # [experts, outputs, groups], uint8: an exponent, plus 127
) -> Tensor:  # [experts, inputs, outputs], as an unquantised checkpoint has it
    values = torch.tensor([*_MAGNITUDES, *(-it for it in _MAGNITUDES)])
    pairs = torch.cartesian_prod(values, values).flip(1)  # By byte
    weights = torch.empty(*scales.shape, GROUP, dtype=torch.bfloat16)  # It holds all exactly.
    for weight, codes, exponents in zip(weights, blocks, scales, strict=True):
        weight.copy_(pairs[codes.int()].flatten(-2) * torch.exp2(exponents[..., None] - 127.0))
    return weights.flatten(2).transpose(1, 2)
