"""Where a model's tensors come from. Each is read when asked for, so none is held twice."""

import math
import zlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from warmfleet.kernels.quantized import Quantized, Weight
from warmfleet.worker.model.config import ModelConfig, read_json
from warmfleet.worker.model.mxfp4 import GROUP, decode_mxfp4

Shape = tuple[int, ...]
# Gives the tensor that a checkpoint has under this name, which must have this shape.
Weights = Callable[[str, Shape], Tensor]

STORED_TYPES = ("F64", "F32", "F16", "BF16")


class StoredTensor(NamedTuple):
    name: str
    file: Any  # An open safetensors file
    scales: "StoredTensor | None" = None  # If it is in MXFP4

    def read(self) -> Tensor:
        tensor = self.file.get_tensor(self.name)
        return decode_mxfp4(tensor, self.scales.read()) if self.scales else tensor


@dataclass(frozen=True)
class Checkpoint:
    """The `Weights` in a folder. Unlike other weights, it can say what it holds."""

    folder: Path
    dtype: torch.dtype
    device: torch.device | str
    tensors: Mapping[str, StoredTensor]

    def __call__(self, name: str, shape: Shape) -> Tensor:
        self.check(name, shape)
        stored = self.tensors[name]
        tensor = stored.read()
        # A vector that was saved in float32, such as a router's bias, needs that precision.
        keeps_type = tensor.ndim == 1 and tensor.dtype == torch.float32
        converted = tensor.to(self.device, tensor.dtype if keeps_type else self.dtype)
        if not _is_finite(converted):
            if _is_finite(tensor):
                raise ValueError(f"{stored.name} overflows {self.dtype}: choose another --dtype")
            raise ValueError(f"{stored.name} holds NaN or infinity: the weights are damaged")
        return converted

    def matrices(self, name: str, shape: Shape, transposed: bool = False) -> Iterator[Weight]:
        """Yield [outputs, inputs] matrices: one, or one for each expert if `shape` has 3 axes."""
        self.check(name, shape)
        stored = self.tensors[name]
        if stored.scales:
            blocks, scales = stored.file.get_tensor(stored.name), stored.scales.read()
            for codes, exponents in zip(blocks, scales, strict=True):
                powers = torch.exp2(exponents - 127.0).bfloat16()
                matrix = Quantized("e2m1", shape[1], GROUP, codes.flatten(1), powers)
                yield matrix.map_rows(lambda it: it.to(self.device))
            return
        for weight in self(name, shape).view(-1, *shape[-2:]):
            yield weight.T if transposed else weight

    def quantized_bytes(self, name: str) -> int | None:
        scales = self.tensors[name].scales
        return scales and 18 * math.prod(scales.file.get_slice(scales.name).get_shape())

    def kv_scales(self, prefix: str) -> tuple[float, float]:
        return 1.0, 1.0

    def check(self, name: str, shape: Shape) -> None:
        """Raise unless the tensor could be read. This reads only the file's header."""
        if name not in self.tensors:
            raise ValueError(f"the weights in {self.folder} lack {name}")
        stored = self.tensors[name]
        if not stored.scales:
            return _check_header(stored, STORED_TYPES, shape)
        groups = (*shape[:-2], shape[-1], shape[-2] / GROUP)
        _check_header(stored, ("U8",), (*groups, GROUP // 2))
        _check_header(stored.scales, ("U8",), groups)

    def renamed(self, rename: Callable[[str], str]) -> "Checkpoint":
        return replace(self, tensors={rename(name): it for name, it in self.tensors.items()})


def load_weights(folder: Path | str, dtype: torch.dtype, device: torch.device | str) -> Checkpoint:
    return Checkpoint(Path(folder), dtype, device, _open_files(Path(folder)))


def random_weights(config: ModelConfig, dtype: torch.dtype, device: torch.device | str) -> Weights:
    """Weights that keep activations near 1. On one device, a name always gives the same values."""

    def draw(name: str, shape: Shape) -> Tensor:
        generator = torch.Generator(device).manual_seed(zlib.crc32(name.encode()))
        noise = torch.randn(shape, generator=generator, device=device)
        if name.endswith(("norm.weight", "scalar")):
            return (1 + 0.1 * noise).to(dtype)
        return noise.mul_(config.hidden_size**-0.5).to(dtype)

    return draw


def _check_header(stored: StoredTensor, types: tuple[str, ...], shape: tuple[float, ...]) -> None:
    name, header = stored.name, stored.file.get_slice(stored.name)
    if header.get_dtype() not in types:
        raise ValueError(f"{name} is {header.get_dtype()}: quantised weights are not supported")
    if tuple(header.get_shape()) != shape:
        implied = ", ".join(f"{size:.10g}" for size in shape)
        raise ValueError(
            f"{name} has the shape {header.get_shape()}; config.json implies [{implied}]"
        )


def _is_finite(tensor: Tensor) -> bool:
    return all(map(math.isfinite, tensor.aminmax()))  # Unlike `isfinite`, this allocates nothing.


def _open_files(folder: Path) -> dict[str, StoredTensor]:
    """Open each file once, since opening parses a header that may list thousands of tensors."""
    # As in transformers, one whole file wins over an index, which an earlier save may have left.
    shards, index = {"model.safetensors"}, folder / "model.safetensors.index.json"
    if index.exists() and not (folder / "model.safetensors").exists():
        shards = set(read_json(index).get("weight_map", {}).values()) or shards
    tensors: dict[str, StoredTensor] = {}
    for shard in sorted(shards):
        path = folder / shard
        if not path.is_file():
            raise ValueError(f"{folder} has no {shard}; weights must be in safetensors files")
        try:
            # Pages of a mapped file would count as our memory, beside the copy that we keep.
            file = safe_open(path, "pt", backend="pread")
        except SafetensorError as error:
            raise ValueError(f"{path} is not a whole safetensors file: {error}") from error
        tensors |= {name: StoredTensor(name, file) for name in file.keys()}  # noqa: SIM118
    for name in [it.removesuffix("_blocks") for it in tensors if it.endswith("proj_blocks")]:
        if scales := tensors.pop(f"{name}_scales", None):
            tensors[name] = tensors.pop(f"{name}_blocks")._replace(scales=scales)
    return tensors
