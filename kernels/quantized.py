"""The one layout in which every quantised format reaches a back end.

A weight is a small code, less a zero, times the scale of its group. A group is a run of inputs in
one row, and a row's last group may be short. `decode` is the specification. A back end reorders
the codes as its product reads them, and keeps them small.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

Code = Literal["uint4", "uint8", "e2m1", "e4m3"]
BITS: dict[Code, int] = {"uint4": 4, "uint8": 8, "e2m1": 4, "e4m3": 8}
FP8, FP8_MAX = torch.float8_e4m3fn, 448.0
SCALE_TYPES = (torch.float32, torch.bfloat16, torch.float16, FP8)
MIN_GROUP = 16  # A group is a multiple of this, or else the whole row.
E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # The highest bit of its code is the sign.


@dataclass(frozen=True, eq=False)
class Quantized:
    """A matrix of [outputs, inputs]."""

    code: Code
    inputs: int
    group: int
    codes: Tensor  # [outputs, bytes], uint8. Of two codes in a byte, the low one comes first.
    scales: Tensor  # [outputs, groups], in one of SCALE_TYPES
    zeros: Tensor | None = None  # [outputs, groups], uint8. None is `default_zero`.
    row_scales: Tensor | None = None  # [outputs], float32: a further factor

    def __post_init__(self) -> None:
        assert self.group % MIN_GROUP == 0 or self.group == self.inputs
        assert self.codes.dtype == torch.uint8 and self.scales.dtype in SCALE_TYPES
        assert self.codes.shape[1] == math.ceil(self.inputs * self.bits / 8)
        assert self.scales.shape == (len(self.codes), math.ceil(self.inputs / self.group))
        assert self.zeros is None or (self.default_zero and self.zeros.shape == self.scales.shape)

    @property
    def bits(self) -> int:
        return BITS[self.code]

    @property
    def default_zero(self) -> int:
        """Only integer codes have a zero."""
        return 1 << (self.bits - 1) if self.code.startswith("uint") else 0

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.codes), self.inputs

    @property
    def nbytes(self) -> int:
        return sum(it.nbytes for it in self._tensors().values())

    @property
    def kind(self) -> tuple[object, ...]:
        """Matrices of one kind can be joined, and multiplied by one kernel."""
        return self.code, self.inputs, self.group, self.scales.dtype, *self._tensors()

    def decode(self) -> Tensor:  # [outputs, inputs], float32
        codes = unpack(self.codes, self.bits)[:, : self.inputs]
        groups = torch.arange(self.inputs, device=codes.device) // self.group
        if self.code == "e2m1":
            values = torch.tensor([*E2M1, *(-it for it in E2M1)], device=codes.device)[codes.int()]
        elif self.code == "e4m3":
            values = codes.view(FP8).float()
        else:
            zeros = self.default_zero if self.zeros is None else self.zeros[:, groups]
            values = codes.float() - zeros
        values *= self.scales.float()[:, groups]
        return values if self.row_scales is None else values.mul_(self.row_scales[:, None])

    def map_rows(self, change: Callable[[Tensor], Tensor]) -> "Quantized":
        """Change every tensor alike: choose or reorder its rows, or move it to a device."""
        return replace(self, **{name: change(it) for name, it in self._tensors().items()})  # type: ignore[arg-type]

    def columns(self, start: int, stop: int) -> "Quantized":
        """Keep inputs [start, stop). If that cuts groups, they become smaller ones that agree."""
        if (start, stop) == (0, self.inputs):
            return self
        is_one_group = start // self.group == (stop - 1) // self.group
        group = stop - start if is_one_group else math.gcd(self.group, start)
        if group % MIN_GROUP and not is_one_group:
            raise ValueError(f"groups of {self.group} weights cannot be cut at input {start}")
        groups = torch.arange(start, stop, group, device=self.codes.device) // self.group
        return replace(
            self,
            inputs=stop - start,
            group=group,
            codes=pack(unpack(self.codes, self.bits)[:, start:stop], self.bits),
            scales=self.scales[:, groups],
            zeros=None if self.zeros is None else self.zeros[:, groups],
        )

    @staticmethod
    def join(parts: Sequence["Quantized"]) -> "Quantized":
        """One below the other."""
        assert len({part.kind for part in parts}) == 1
        names = parts[0]._tensors()
        joined = {name: torch.cat([getattr(part, name) for part in parts]) for name in names}
        return replace(parts[0], **joined)  # type: ignore[arg-type]

    def _tensors(self) -> dict[str, Tensor]:
        return {name: it for name, it in vars(self).items() if isinstance(it, Tensor)}


Weight = Tensor | Quantized


def pack(codes: Tensor, bits: int) -> Tensor:
    """From one code in each byte of the last axis to the form of `Quantized.codes`."""
    if bits == 8:
        return codes.contiguous()
    codes = F.pad(codes, (0, codes.shape[-1] % 2))
    return codes[..., 0::2] | codes[..., 1::2] << 4


def unpack(codes: Tensor, bits: int) -> Tensor:
    return codes if bits == 8 else torch.stack([codes & 15, codes >> 4], -1).flatten(-2)
