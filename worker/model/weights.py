"""Where a model's tensors come from. Each is read when asked for, so none is held twice."""

import math
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from warmfleet.worker.model.config import ModelConfig, read_json

Shape = tuple[int, ...]
# Gives the tensor that a checkpoint has under this name, which must have this shape.
Weights = Callable[[str, Shape], Tensor]

STORED_TYPES = ("F64", "F32", "F16", "BF16")


class StoredTensor(NamedTuple):
    name: str
    file: Any  # An open safetensors file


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
        tensor = stored.file.get_tensor(stored.name)
        # A vector that was saved in float32, such as a router's bias, needs that precision.
        keeps_type = tensor.ndim == 1 and tensor.dtype == torch.float32
        converted = tensor.to(self.device, tensor.dtype if keeps_type else self.dtype)
        if not _is_finite(converted):
            if _is_finite(tensor):
                raise ValueError(f"{stored.name} overflows {self.dtype}: choose another --dtype")
            raise ValueError(f"{stored.name} holds NaN or infinity: the weights are damaged")
        return converted

    def check(self, name: str, shape: Shape) -> None:
        """Raise unless the tensor could be read. This reads only the file's header."""
        if name not in self.tensors:
            raise ValueError(f"the weights in {self.folder} lack {name}")
        name, file = self.tensors[name]
        header = file.get_slice(name)
        if header.get_dtype() not in STORED_TYPES:
            raise ValueError(f"{name} is {header.get_dtype()}: quantised weights are not supported")
        if tuple(header.get_shape()) != shape:
            raise ValueError(
                f"{name} has the shape {header.get_shape()}; config.json implies {list(shape)}"
            )

    def renamed(self, rename: Callable[[str], str]) -> "Checkpoint":
        return replace(self, tensors={rename(name): it for name, it in self.tensors.items()})


def load_weights(folder: Path | str, dtype: torch.dtype, device: torch.device | str) -> Checkpoint:
    return Checkpoint(Path(folder), dtype, device, _open_files(Path(folder)))


def random_weights(config: ModelConfig, dtype: torch.dtype, device: torch.device | str) -> Weights:
    """Weights that keep activations near 1. On one device, a name always gives the same values."""

    def draw(name: str, shape: Shape) -> Tensor:
        generator = torch.Generator(device).manual_seed(zlib.crc32(name.encode()))
        noise = torch.randn(shape, generator=generator, device=device)
        if name.endswith("norm.weight"):
            return (1 + 0.1 * noise).to(dtype)
        return noise.mul_(config.hidden_size**-0.5).to(dtype)

    return draw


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
    return tensors
