"""A folder's safetensors files. Headers are read at once, and a tensor when it is asked for."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open
from torch import Tensor

from warmfleet.worker.model.config import read_json


class StoredTensor(NamedTuple):
    name: str
    dtype: str
    shape: tuple[int, ...]
    file: Any  # An open safetensors file
    parts: Mapping[str, "StoredTensor"] = {}  # A quantised matrix's other tensors, by their role

    def read(self) -> Tensor:
        return self.file.get_tensor(self.name)

    def read_each(self, count: int) -> tuple[Tensor, ...]:
        """The flat share of each of `count` experts."""
        return self.read().view(count, -1).unbind()

    def damaged(self) -> ValueError:
        return ValueError(f"{self.name} holds NaN or infinity: the weights are damaged")

    def misfit(self, shape: tuple[int, ...]) -> str:
        return f"{self.name} has the shape {list(self.shape)}; config.json implies {list(shape)}"


def open_files(folder: Path) -> dict[str, StoredTensor]:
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
        for name in file.keys():  # noqa: SIM118
            header = file.get_slice(name)
            tensors[name] = StoredTensor(name, header.get_dtype(), tuple(header.get_shape()), file)
    return tensors
