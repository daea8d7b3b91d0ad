"""Where a model's tensors come from. Each is read when asked for, so none is held twice."""

import zlib
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from warmfleet.worker.model.config import ModelConfig, read_json

# Gives the tensor that a checkpoint has under this name, which must have this shape.
Weights = Callable[[str, tuple[int, ...]], Tensor]

STORED_TYPES = ("F64", "F32", "F16", "BF16")


def load_weights(folder: Path | str, dtype: torch.dtype, device: torch.device | str) -> Weights:
    files = _files_by_tensor(Path(folder))

    def read(name: str, shape: tuple[int, ...]) -> Tensor:
        if name not in files:
            raise ValueError(f"the weights in {folder} lack {name}")
        with safe_open(files[name], "pt") as file:
            stored = file.get_slice(name)
            if stored.get_dtype() not in STORED_TYPES:
                raise ValueError(
                    f"{name} is {stored.get_dtype()}: quantised weights are not supported"
                )
            if tuple(stored.get_shape()) != shape:
                raise ValueError(
                    f"{name} has the shape {stored.get_shape()}; config.json implies {list(shape)}"
                )
            return file.get_tensor(name).to(device, dtype)

    return read


def random_weights(config: ModelConfig, dtype: torch.dtype, device: torch.device | str) -> Weights:
    """Weights that keep activations near 1. On one device, a name always gives the same values."""

    def draw(name: str, shape: tuple[int, ...]) -> Tensor:
        generator = torch.Generator(device).manual_seed(zlib.crc32(name.encode()))
        noise = torch.randn(shape, generator=generator, device=device)
        if name.endswith("norm.weight"):
            return (1 + 0.1 * noise).to(dtype)
        return noise.mul_(config.hidden_size**-0.5).to(dtype)

    return draw


def _files_by_tensor(folder: Path) -> dict[str, Path]:
    index = folder / "model.safetensors.index.json"
    shards = set(read_json(index).get("weight_map", {}).values()) if index.exists() else set()
    files: dict[str, Path] = {}
    for shard in shards or ["model.safetensors"]:
        path = folder / shard
        if not path.is_file():
            raise ValueError(f"{folder} has no {shard}; weights must be in safetensors files")
        try:
            with safe_open(path, "pt") as file:
                files |= dict.fromkeys(file.keys(), path)
        except SafetensorError as error:
            raise ValueError(f"{path} is not a whole safetensors file: {error}") from error
    return files
