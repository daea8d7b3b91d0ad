"""Workers on a host of their own, so that whatever else the machine runs does not count.

Each runs in a child of one process. The host's free memory falls by what they really take.
"""

from pathlib import Path

import psutil
import torch

from warmfleet.kernels.reference import ReferenceKernels
from warmfleet.worker import build
from warmfleet.worker.config import EngineConfig
from warmfleet.worker.model.config import ModelConfig

HOST_BYTES = 2**30
SHAPE = ModelConfig(2, 16, 16, 3, 3, 64, 32, 64)
BLOCK_BYTES = 2 * 2 * 3 * 16 * 64 * 4
_engines = []


def tokens_in(num_bytes):
    return int(num_bytes // BLOCK_BYTES) * 16


def free_host_bytes():
    def private(process):
        return process.memory_info().rss - process.memory_info().shared

    parent = psutil.Process().parent()  # Each worker began as a copy of it.
    return HOST_BYTES - sum(private(each) - private(parent) for each in parent.children())


def start_worker(cache_tokens):
    """Return the tokens that its cache holds."""
    torch.set_num_threads(1)
    build.free_host_bytes = free_host_bytes
    config = EngineConfig(Path(), dtype="float32", cache_tokens=cache_tokens, workers_on_host=2)
    _engines.append(build.random_engine(config, SHAPE, ReferenceKernels()))
    return _engines[-1].capacity.num_blocks * 16


def fill_cache():
    _engines[-1].runner._kv.fill_(1)
