"""Turns a quantised matrix, as its format stores it, into the inner layout.

The config says which encodings a checkpoint uses, since shapes cannot tell two groups of 96 from
one of 128 and a short one. The headers say which of them a matrix has, since publishers' lists of
modules are often incomplete, or in the names of another library.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from warmfleet.kernels.quantized import Quantized, pack
from warmfleet.worker.model.files import StoredTensor
from warmfleet.worker.model.formats.scheme import Encoding, Scheme, Shape

FLOAT_BYTES = {"F32": 4, "BF16": 2, "F16": 2, "F8_E4M3": 1}
EXPONENTS = ("U8", "F8_E8M0")  # Scales that are powers of two, which bfloat16 holds exactly
AWQ_ORDER = (0, 4, 1, 5, 2, 6, 3, 7)  # The nibble of a word that each of its 8 outputs takes

Headers = dict[str, Shape]  # The shape that a tensor must have, for each type that it may have


class StoredMatrices(NamedTuple):
    """One quantised matrix, or one for each expert, whose headers agree with an encoding."""

    codes: StoredTensor
    encoding: Encoding
    shape: Shape  # [outputs, inputs], perhaps after a number of experts
    # A gate and an up projection that were quantised apart and then fused are two pieces, one
    # below the other in every tensor.
    num_pieces: int
    keeps_zeros: bool

    @classmethod
    def match(
        cls, codes: StoredTensor, scheme: Scheme | None, name: str, shape: Shape | None = None
    ) -> "StoredMatrices":
        """With no `shape`, any padding after a row's last code counts as inputs."""
        if scheme is None:
            raise ValueError(f"{codes.name} is quantised, but config.json does not say how")
        # If any module has zeros, all keep those they have, so that they stay of one kind.
        keeps_zeros = "zeros" in codes.parts and any(it.has_zeros for it in scheme.encodings)
        pieces = (2, 1) if ".experts.gate_up_proj.weight" in codes.name else (1, 2)
        problems = []
        for encoding in filter(None, (scheme.encoding_of(name), *scheme.encodings)):
            whole = shape or _stored_shape(codes, encoding)
            if encoding.packing == "mxfp4":  # In 16 bits, gpt-oss has its inputs first.
                whole = (*whole[:-2], *reversed(whole[-2:]))
            for num_pieces in pieces if len(whole) == 3 else (1,):
                has_zeros = keeps_zeros and encoding.code.startswith("uint")
                matrices = cls(codes, encoding, whole, num_pieces, has_zeros)
                if not (problem := matrices._problem()):
                    return matrices
                problems.append(problem)
        raise ValueError(problems[0])

    @property
    def num_bytes(self) -> int:
        scale_bytes = FLOAT_BYTES.get(self.codes.parts["scales"].dtype, 2)
        encoding = self.encoding._replace(scale_bytes=scale_bytes, has_zeros=self.keeps_zeros)
        return encoding.num_bytes(self.shape)

    def read(self, device: torch.device | str) -> Iterator[Quantized]:
        count, tensors = math.prod(self.shape[:-2]), self._tensors()
        shapes = [headers[stored.dtype] for stored, headers in tensors.values()]
        for shares in zip(
            *(stored.read_each(count) for stored, _ in tensors.values()), strict=True
        ):
            stacks = [
                share.to(device).reshape(self.num_pieces, *shape)
                for share, shape in zip(shares, shapes, strict=True)
            ]
            pieces = [
                self._unpack(dict(zip(tensors, piece, strict=True)))
                for piece in zip(*stacks, strict=True)
            ]
            yield Quantized.join(pieces) if len(pieces) > 1 else pieces[0]

    @property
    def _piece_shape(self) -> tuple[int, int]:
        outputs, inputs = self.shape[-2:]
        return outputs // self.num_pieces, inputs

    def _tensors(self) -> dict[str, tuple[StoredTensor, Headers]]:
        expected = _headers(self.encoding, *self._piece_shape)
        stored = {"codes": self.codes, **self.codes.parts}
        return {role: (tensor, expected.get(role, {})) for role, tensor in stored.items()}

    def _problem(self) -> str | None:
        encoding, name, parts = self.encoding, self.codes.name, self.codes.parts
        if len(self.shape) < 2 or self.shape[-2] % self.num_pieces:
            return f"{name} is quantised, and config.json implies the shape {list(self.shape)}"
        if encoding.has_zeros and "zeros" not in parts:
            return f"{name} has no zero points, though config.json says that it is asymmetric"
        if encoding.has_global_scale and not parts.keys() & {"factor", "divisor"}:
            return f"{name} has no global scale, which NVFP4 needs"
        for stored, headers in self._tensors().values():
            if stored.dtype not in headers:
                implied = " or ".join(headers) or "that there is no such tensor"
                return f"{stored.name} is {stored.dtype}; config.json implies {implied}"
            rows, *rest = headers[stored.dtype]
            shape = (*self.shape[:-2], self.num_pieces * rows, *rest)
            # Publishers write one scale as [], [1] or [1, 1], and some give blocks four axes.
            if [size for size in stored.shape if size != 1] != [it for it in shape if it != 1]:
                return stored.misfit(shape)
        return None

    def _unpack(self, tensors: dict[str, Tensor]) -> Quantized:
        encoding, (outputs, inputs) = self.encoding, self._piece_shape
        height, group = encoding.sides(outputs, inputs)
        if "order" in tensors:
            order = tensors["order"]
            if (order != torch.arange(inputs, device=order.device) // group).any():
                name = self.codes.parts["order"].name
                raise ValueError(f"{name} reorders the inputs (desc_act), which is not supported")

        def by_row(grid: Tensor) -> Tensor:
            rows = torch.arange(outputs, device=grid.device) // height
            return grid[rows] if height > 1 else grid[:outputs].contiguous()

        stored = tensors["codes"]
        if stored.dtype == torch.int8 and int(_unsigned(stored, encoding).max()) >> encoding.bits:
            raise ValueError(f"{self.codes.name} has codes that do not fit in {encoding.bits} bits")
        codes = _codes(stored, encoding, inputs)
        if encoding.code == "e4m3" and (codes & 127).max() == 127:  # Its only NaN
            raise self.codes.damaged()
        scales = _scales(tensors["scales"], encoding)
        self._check_finite("scales", scales)
        zeros = self._zeros(tensors, len(scales))
        row_scales = None
        for role in tensors.keys() & {"factor", "divisor"}:
            self._check_finite(role, scale := tensors[role].float())
            self._check_finite(role, scale := scale if role == "factor" else 1 / scale)
            row_scales = scale.repeat(outputs)
        zeros = None if zeros is None else by_row(zeros)
        return Quantized(encoding.code, inputs, group, codes, by_row(scales), zeros, row_scales)

    def _zeros(self, tensors: dict[str, Tensor], num_rows: int) -> Tensor | None:
        if "zeros" not in tensors:
            return None
        stored, encoding = tensors["zeros"], self.encoding
        if stored.is_floating_point():
            zeros, default = stored.float(), 0
        else:
            zeros, default = _integer_zeros(stored, encoding)[:num_rows], 1 << (encoding.bits - 1)
        if self.keeps_zeros:
            return zeros
        if (zeros != default).any():
            name = self.codes.parts["zeros"].name
            raise ValueError(f"{name} has zero points, though config.json says it is symmetric")
        return None

    def _check_finite(self, role: str, tensor: Tensor) -> None:
        if not tensor.float().isfinite().all():
            raise self.codes.parts[role].damaged()


def _headers(encoding: Encoding, outputs: int, inputs: int) -> dict[str, Headers]:
    """What each tensor of one matrix may be, by role."""
    height, group = encoding.sides(outputs, inputs)
    rows, groups = grid = math.ceil(outputs / height), math.ceil(inputs / group)

    def words(num_codes: int) -> int:
        return math.ceil(num_codes * encoding.bits / 32)

    zeros: Headers
    if encoding.packing in ("awq", "gptq", "gptq_v2"):  # Inputs come first in all their tensors.
        is_awq = encoding.packing == "awq"
        codes: Headers = {"I32": (inputs, words(outputs)) if is_awq else (words(inputs), outputs)}
        zeros, grid = {"I32": (groups, words(outputs))}, (groups, outputs)
    elif encoding.code == "e2m1":
        in_blocks = (groups, group // 2) if encoding.packing == "mxfp4" else None
        codes = {"U8": (outputs, *(in_blocks or [math.ceil(inputs / 2)]))}
        zeros = dict.fromkeys(FLOAT_BYTES, grid)
    elif encoding.code == "e4m3":
        codes, zeros = {"F8_E4M3": (outputs, inputs)}, dict.fromkeys(FLOAT_BYTES, grid)
    else:
        codes = {"I32": (outputs, words(inputs)), "I8": (outputs, inputs)}
        zeros = {"I32": (words(rows), groups), "I8": grid}
    scale_types = [*FLOAT_BYTES, *(() if encoding.has_global_scale else EXPONENTS)]
    global_scale: Headers = dict.fromkeys(FLOAT_BYTES if encoding.has_global_scale else (), (1,))
    return {
        "codes": codes,
        "scales": dict.fromkeys(scale_types, grid),
        "zeros": zeros,
        "order": dict.fromkeys(["I32", "I64"], (inputs,)),
        "factor": global_scale,
        "divisor": global_scale,
    }


def _stored_shape(codes: StoredTensor, encoding: Encoding) -> Shape:
    per_item = {"I32": 32, "U8": 8}.get(codes.dtype, encoding.bits) // encoding.bits
    match encoding.packing, codes.shape:
        case "mxfp4", (count, outputs, groups, size):
            return count, groups * size * per_item, outputs
        case "awq", (inputs, words):
            return words * per_item, inputs
        case "gptq" | "gptq_v2", (words, outputs):
            return outputs, words * per_item
    return *codes.shape[:-1], math.prod(codes.shape[-1:]) * per_item


def _codes(stored: Tensor, encoding: Encoding, inputs: int) -> Tensor:
    if encoding.packing == "awq":
        return pack(_spread_rows(stored.T.contiguous(), encoding), encoding.bits)
    if stored.dtype == torch.int8:
        return pack(_unsigned(stored, encoding), encoding.bits)
    rows = stored.T if encoding.packing.startswith("gptq") else stored.flatten(1)
    # Words are little-endian, so their bytes hold the codes in our order.
    padded = rows.flatten().view(torch.uint8).view(len(rows), -1)
    return padded[:, : math.ceil(inputs * encoding.bits / 8)].contiguous()


def _scales(stored: Tensor, encoding: Encoding) -> Tensor:
    if stored.dtype in (torch.uint8, torch.float8_e8m0fnu):
        return stored.view(torch.float8_e8m0fnu).bfloat16()
    return stored if encoding.packing in ("rows", "mxfp4") else stored.T


def _integer_zeros(stored: Tensor, encoding: Encoding) -> Tensor:
    if stored.dtype == torch.int8:
        return _unsigned(stored, encoding)
    zeros = _spread_rows(stored if encoding.packing == "rows" else stored.T, encoding)
    return zeros + 1 if encoding.packing == "gptq" else zeros  # Its first version stores one less.


def _unsigned(signed: Tensor, encoding: Encoding) -> Tensor:
    return signed.view(torch.uint8) + (1 << (encoding.bits - 1))


def _spread_rows(words: Tensor, encoding: Encoding) -> Tensor:
    """From int32 words that each hold codes of several rows, to a byte for each code."""
    bits = encoding.bits
    order = AWQ_ORDER if encoding.packing == "awq" else range(32 // bits)
    fields = [(words >> bits * place).byte() & (1 << bits) - 1 for place in order]
    return torch.stack(fields, 1).flatten(0, 1)
