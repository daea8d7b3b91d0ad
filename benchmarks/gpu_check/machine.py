"""The first check: whether a worker could start here, and how many checks can run side by side."""

import os
from typing import NamedTuple

import torch

from warmfleet.worker.runner.card import check_gpu, measure_card
from warmfleet.worker.runner.memory import GIB, free_host_bytes

MAX_JOBS = 12
# Allowed for each process besides its check: on the GPU for CUDA itself, and on the host
CONTEXT_GIB, HOST_GIB = 0.75, 3.0
SPARE = 0.1  # Of the GPU's memory, for the allocator's rounding


class Bench(NamedTuple):
    gpu: str | None = None
    free_gib: float = 0.0
    num_cores: int = 1
    free_host_gib: float = 0.0

    @property
    def num_jobs(self) -> int:
        """Most of a check's time is Triton's compiler, which takes one core."""
        by_memory = min(self.free_host_gib / HOST_GIB, self.free_gib / 4 / CONTEXT_GIB)
        return max(min(MAX_JOBS, self.num_cores, int(by_memory)), 1)

    def room_gib(self, num_jobs: int) -> float:
        """What the checks that run at once may take together."""
        return (1 - SPARE) * self.free_gib - num_jobs * CONTEXT_GIB


def check_machine() -> Bench | str:
    """Return what a worker would refuse to start with, or else what there is to work with."""
    try:
        check_gpu()
    except ValueError as error:
        return str(error)
    free_gib, num_cores = torch.cuda.mem_get_info()[0] / GIB, len(os.sched_getaffinity(0))
    return Bench(measure_card().name, free_gib, num_cores, free_host_bytes() / GIB)
