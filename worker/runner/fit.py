"""Refuses a model that does not fit, and finds the flags with which it would.

It goes by the config alone, so it can run before any weight is downloaded.
"""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import product
from typing import Any, NamedTuple, get_args

import torch

from warmfleet.worker.config import Dtype, EngineConfig
from warmfleet.worker.model.census import Form, take_census, usable_splits
from warmfleet.worker.model.config import RECURRENT, ModelConfig, Quantization
from warmfleet.worker.model.families import find_family
from warmfleet.worker.model.split import Rank
from warmfleet.worker.runner import needs
from warmfleet.worker.runner.card import check_gpu
from warmfleet.worker.runner.memory import GIB, free_host_bytes, require

# Flags are advised only if the weights then leave the rest of the memory to steps and the cache.
ADVISED_SHARE = 0.85
_OWN_GPU_BYTES = 1.5 * GIB  # The driver and an idle process take less than this of a GPU.


class Room(NamedTuple):
    """The memory of a host, or of one GPU."""

    free: int
    gpu_total: int = 0
    num_gpus: int = 0  # In the machine
    num_workers: int = 1  # That have yet to load the model into it


class _Flags(NamedTuple):
    """Those that bear on whether the weights fit."""

    dtype: Dtype
    quantization: Quantization | None
    tensor_parallel_size: int
    gpu_memory_utilization: float
    workers: int


def measure_room(device: str) -> Room:
    """Of the host or the current GPU. Raise ValueError if a worker could not use that GPU."""
    if device == "cpu":
        return Room(free_host_bytes())
    check_gpu()
    torch.cuda.empty_cache()
    return Room(*torch.cuda.mem_get_info(), torch.cuda.device_count())


def measure_gpus(count: int | None) -> Room:
    """The least room on the first `count` GPUs, or on all. This takes some memory on each."""
    check_gpu(range(torch.cuda.device_count())[:count])
    num_gpus = torch.cuda.device_count()
    return min(Room(*torch.cuda.mem_get_info(index), num_gpus) for index in range(num_gpus)[:count])


def check_fit(config: EngineConfig, shape: ModelConfig, room: Room) -> None:
    """Raise ValueError unless the model can be loaded as `config` has it."""
    if config.dtype == "float16" and not find_family(shape.model_type).fits_float16:
        raise ValueError(f"{shape.model_type} overflows float16: choose --dtype bfloat16")
    if config.deterministic and (obstacle := _obstacle_to_determinism(config, shape)):
        raise ValueError(f"--deterministic cannot hold {obstacle}")
    fit = _Fit(config, shape, room)
    given = fit.given
    needed, free = fit.needed(given), fit.free(given)
    if needed <= free:
        return
    what = f"the model, in {given.quantization or getattr(shape.scheme, 'name', given.dtype)},"
    if fit.is_spread(given):
        what = f"each of {given.tensor_parallel_size} parts of {what}"
    remedies = ", or with ".join(map(fit.describe, fit.remedies()))
    advice = f"it would fit with {remedies}" if remedies else "choose a smaller model"
    if config.device == "cuda":
        if room.gpu_total - room.free > _OWN_GPU_BYTES:
            advice += f". {needs.held_by_others(room.free, room.gpu_total)}"
        advice += f". {needs.ON_THE_CPU.removesuffix('.')}"
    require(what, needed, free, "memory" if config.device == "cpu" else "GPU memory", advice)


def _obstacle_to_determinism(config: EngineConfig, shape: ModelConfig) -> str | None:
    if config.device != "cpu":
        return "on a GPU, whose library products sum by the batch's shape: use --device cpu"
    if config.tensor_parallel_size > 1:
        return "with --tensor-parallel-size, whose products on a CPU are PyTorch's"
    if RECURRENT in shape.layer_types:
        return f"yet for recurrent layers, which {shape.model_type} has"
    if shape.window and config.scheduler.block_size % 16:
        return "for window layers unless --block-size is a multiple of 16"
    return None


class _Fit:
    def __init__(self, config: EngineConfig, shape: ModelConfig, room: Room) -> None:
        self._config, self._shape, self._room = config, shape, room
        *shared, _ = _Flags._fields
        self.given = _Flags._make([*(getattr(config, name) for name in shared), room.num_workers])

    def is_spread(self, flags: _Flags) -> bool:
        """Whether the model lies in several memories."""
        return flags.tensor_parallel_size > 1 and not self._config.ranks_share_memory

    def needed(self, flags: _Flags) -> int:
        """The most that one worker's weights take of one memory."""
        count = flags.tensor_parallel_size

        def weigh(index: int) -> int:
            form = Form(flags.quantization, rank=Rank(index, count))
            return take_census(self._shape, None, form).num_bytes(getattr(torch, flags.dtype))

        # Only the first rank has the unembedding. Of the others, the last has the widest cuts.
        first, other = weigh(0), weigh(count - 1) if count > 1 else 0
        return max(first, other) if self.is_spread(flags) else first + other * (count - 1)

    def free(self, flags: _Flags) -> int:
        spared = int(self._room.gpu_total * (1 - flags.gpu_memory_utilization))
        return (self._room.free - spared) // flags.workers

    def remedies(self) -> Iterator[_Flags]:
        """Each set of flags that fits, unless one that is milder in every flag fits too."""
        found: list[tuple[int, ...]] = []
        for choice in product(*map(enumerate, self._ladders())):
            rungs, values = zip(*choice, strict=True)
            if any(all(map(int.__le__, milder, rungs)) for milder in found):
                continue
            flags = _Flags._make(values)
            with suppress(ValueError):  # The model does not take these flags together.
                if self.needed(flags) <= ADVISED_SHARE * self.free(flags):
                    found.append(rungs)
                    yield flags

    def describe(self, flags: _Flags) -> str:
        changes = [
            f"--{name.replace('_', '-')} {value}"
            for name, value, given in zip(flags._fields, flags, self.given, strict=True)
            if value != given
        ]
        each = " on each GPU" if self.is_spread(flags) else ""
        return f"{' '.join(changes)} ({self.needed(flags) / GIB:.2f} GiB{each})"

    def _ladders(self) -> list[list[Any]]:
        """Each flag's values, from the given one to the most drastic."""
        given, splits = self.given, [1]
        if not self._config.ranks_share_memory:
            larger = range(given.tensor_parallel_size + 1, self._room.num_gpus + 1)
            splits = [count for count in usable_splits(self._shape) if count in larger]
        others: tuple[Iterable[Any], ...] = (
            ["bfloat16"] if given.dtype == "float32" else [],
            [] if self._shape.scheme else get_args(Quantization),
            splits,
            [max(given.gpu_memory_utilization, EngineConfig.gpu_memory_utilization)],
            range(given.workers - 1, 0, -1),
        )
        return [list(dict.fromkeys([it, *rest])) for it, rest in zip(given, others, strict=True)]
