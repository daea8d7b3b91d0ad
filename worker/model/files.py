"""A folder's safetensors files, read a tensor or an expert at a time.

safetensors' own reader either maps a file, whose pages then count as our memory beside the copy
that we keep, or reads a whole tensor for each slice of it. So it only checks the files.
"""

import json
import math
import os
import weakref
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from warmfleet.worker.model.config import read_json

DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E8M0": torch.float8_e8m0fnu,
    "I64": torch.int64,
    "I32": torch.int32,
    "I8": torch.int8,
    "U8": torch.uint8,
}


class WeightFile:
    """One file. It stays open, so a load is not disturbed if the file is replaced."""

    def __init__(self, path: Path) -> None:
        try:
            safe_open(path, "pt", backend="pread")
        except SafetensorError as error:
            raise ValueError(f"{path} is not a whole safetensors file: {error}") from error
        self._path, self._descriptor = path, os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)

    def tensors(self) -> dict[str, "StoredTensor"]:
        length = int(self.read(0, 8).view(torch.int64))
        header = json.loads(self.read(8, length).numpy().tobytes())
        header.pop("__metadata__", None)
        return {
            name: StoredTensor(
                name, it["dtype"], tuple(it["shape"]), self, 8 + length + it["data_offsets"][0]
            )
            for name, it in header.items()
        }

    def read(self, offset: int, size: int) -> Tensor:  # [size], uint8
        data, done = torch.empty(size, dtype=torch.uint8, device="cpu"), 0
        while done < size:  # One call gives at most 2 GiB.
            if not (
                count := os.preadv(self._descriptor, [data.numpy()[done:].data], offset + done)
            ):
                raise ValueError(f"{self._path} was cut short while it was being read")
            done += count
        return data


class StoredTensor(NamedTuple):
    name: str
    dtype: str
    shape: tuple[int, ...]
    file: WeightFile
    offset: int
    parts: Mapping[str, "StoredTensor"] = {}  # A quantised matrix's other tensors, by their role

    def read(self) -> Tensor:
        return next(self.read_each(1)).view(self.shape)

    def read_each(self, count: int) -> Iterator[Tensor]:
        """The flat share of each of `count` experts."""
        dtype = DTYPES[self.dtype]
        size = math.prod(self.shape) // count * dtype.itemsize
        return (self.file.read(self.offset + at * size, size).view(dtype) for at in range(count))

    def damaged(self) -> ValueError:
        return ValueError(f"{self.name} holds NaN or infinity: the weights are damaged")

    def misfit(self, shape: tuple[int, ...]) -> str:
        return f"{self.name} has the shape {list(self.shape)}; config.json implies {list(shape)}"


def open_files(folder: Path) -> dict[str, StoredTensor]:
    # As in transformers, one whole file wins over an index, which an earlier save may have left.
    shards, index = {"model.safetensors"}, folder / "model.safetensors.index.json"
    if index.exists() and not (folder / "model.safetensors").exists():
        shards = set(read_json(index).get("weight_map", {}).values()) or shards
    tensors: dict[str, StoredTensor] = {}
    for shard in sorted(shards):
        if not (folder / shard).is_file():
            raise ValueError(f"{folder} has no {shard}; weights must be in safetensors files")
        tensors |= WeightFile(folder / shard).tensors()
    return tensors
