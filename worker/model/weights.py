"""Where a model's tensors come from. Each is read when asked for, so none is held twice."""

import math
import zlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from operator import itemgetter
from pathlib import Path

import torch
from torch import Tensor

from warmfleet.kernels.quantized import Quantized, Weight
from warmfleet.worker.model.config import ModelConfig, read_json
from warmfleet.worker.model.files import StoredTensor, open_files
from warmfleet.worker.model.formats.declarations import (
    find_declaration,
    has_8_bit_kv_scales,
    read_scheme,
)
from warmfleet.worker.model.formats.kv_scales import OF_ATTENTION, read_kv_scale
from warmfleet.worker.model.formats.names import gather_matrices
from warmfleet.worker.model.formats.scheme import Scheme
from warmfleet.worker.model.formats.unpacking import StoredMatrices

Shape = tuple[int, ...]
# Gives the tensor that a checkpoint has under this name, which must have this shape.
Weights = Callable[[str, Shape], Tensor]

STORED_TYPES = ("F64", "F32", "F16", "BF16")  # Of a tensor that is not quantised
ROWS_DECODED_AT_ONCE = 1024  # They pass through float32.


@dataclass(frozen=True)
class Checkpoint:
    """The `Weights` in a folder. Unlike other weights, it can say what it holds.

    A quantised matrix has the name that it would have in 16 bits, and its scales have none.
    """

    folder: Path
    dtype: torch.dtype
    device: torch.device | str
    tensors: Mapping[str, StoredTensor]
    scheme: Scheme | None = None
    kv_tensors: Mapping[str, StoredTensor] = field(default_factory=dict)

    def __call__(self, name: str, shape: Shape) -> Tensor:
        """The whole tensor, decoded if it is quantised."""
        quantized = self._match(name, shape)
        stored = self.tensors[name]
        if quantized is None:
            return self._convert(stored, stored.read())
        dense = torch.empty(quantized.shape, dtype=self.dtype, device=self.device)
        targets = dense.view(-1, *dense.shape[-2:])
        for target, matrix in zip(targets, quantized.read(self.device), strict=True):
            self._decode(stored, matrix, target)
        return dense.mT if quantized.encoding.packing == "mxfp4" else dense

    def matrices(self, name: str, shape: Shape, transposed: bool = False) -> Iterator[Weight]:
        """Yield [outputs, inputs] matrices: one, or one for each expert if `shape` has 3 axes.

        `transposed` says that `shape` is (experts, inputs, outputs), as in gpt-oss.
        """
        if quantized := self._match(name, shape):
            if transposed != (quantized.encoding.packing == "mxfp4"):
                raise ValueError(f"{quantized.codes.name} is in another family's format")
            yield from quantized.read(self.device)
            return
        stored = self.tensors[name]
        for tensor in stored.read_each(math.prod(shape[:-2])):
            weight = self._convert(stored, tensor.view(shape[-2:]))
            yield weight.T if transposed else weight

    def check(self, name: str, shape: Shape) -> None:
        """Raise unless the tensor could be read. This reads only the file's header."""
        self._match(name, shape)

    def quantized_bytes(self, name: str) -> int | None:
        """What `matrices` yields in all, by the headers. None if the tensor is not quantised."""
        stored = self.tensors[name]
        return StoredMatrices.match(stored, self.scheme, name).num_bytes if stored.parts else None

    def kv_scales(self, prefix: str) -> tuple[float, float]:
        """What one layer's keys and values are divided by, for FP8. 1 where it has no scales."""
        keys, values = (read_kv_scale(self.kv_tensors, prefix, letter) for letter in "kv")
        return keys, values

    def renamed(self, rename: Callable[[str], str]) -> "Checkpoint":
        return replace(
            self,
            tensors={rename(name): it for name, it in self.tensors.items()},
            kv_tensors={rename(name): it for name, it in self.kv_tensors.items()},
        )

    def _match(self, name: str, shape: Shape) -> StoredMatrices | None:
        """Check a tensor's headers, and say how it is quantised, if it is."""
        if name not in self.tensors:
            raise ValueError(f"the weights in {self.folder} lack {name}")
        stored = self.tensors[name]
        if stored.parts:
            return StoredMatrices.match(stored, self.scheme, name, shape)
        if stored.dtype not in STORED_TYPES:
            raise ValueError(f"{stored.name} is {stored.dtype}: quantised weights need scales")
        if stored.shape != shape:
            raise ValueError(stored.misfit(shape))
        return None

    def _convert(self, stored: StoredTensor, tensor: Tensor) -> Tensor:
        # A vector that was saved in float32, such as a router's bias, needs that precision.
        keeps_type = tensor.ndim == 1 and tensor.dtype == torch.float32
        converted = tensor.to(self.device, tensor.dtype if keeps_type else self.dtype)
        if not _is_finite(converted):
            if _is_finite(tensor):
                raise ValueError(f"{stored.name} overflows {self.dtype}: choose another --dtype")
            raise stored.damaged()
        return converted

    def _decode(self, stored: StoredTensor, matrix: Quantized, target: Tensor) -> None:
        for start in range(0, len(target), ROWS_DECODED_AT_ONCE):
            rows = slice(start, start + ROWS_DECODED_AT_ONCE)
            target[rows] = self._convert(stored, matrix.map_rows(itemgetter(rows)).decode())


def load_weights(folder: Path | str, dtype: torch.dtype, device: torch.device | str) -> Checkpoint:
    folder = Path(folder)
    tensors = open_files(folder)
    declared = find_declaration(read_json(folder / "config.json"), folder)
    kv_tensors = {name: tensors.pop(name) for name in list(tensors) if OF_ATTENTION.search(name)}
    usable = kv_tensors if has_8_bit_kv_scales(declared) else {}
    return Checkpoint(
        folder, dtype, device, gather_matrices(tensors), read_scheme(declared), usable
    )


def random_weights(config: ModelConfig, dtype: torch.dtype, device: torch.device | str) -> Weights:
    """Weights that keep activations near 1. On one device, a name always gives the same values."""

    def draw(name: str, shape: Shape) -> Tensor:
        generator = torch.Generator(device).manual_seed(zlib.crc32(name.encode()))
        noise = torch.randn(shape, generator=generator, device=device)
        if name.endswith(("norm.weight", "scalar")):
            return (1 + 0.1 * noise).to(dtype)
        return noise.mul_(config.hidden_size**-0.5).to(dtype)

    return draw


def _is_finite(tensor: Tensor) -> bool:
    return all(map(math.isfinite, tensor.aminmax()))  # Unlike `isfinite`, this allocates nothing.
