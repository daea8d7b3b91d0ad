"""Sums and broadcasts over a worker's ranks: by NCCL if each has a GPU, and otherwise by gloo.

The group is not torch's global one, so that one process may lead several. Both libraries listen on
loopback alone, and the ranks find each other through a file.
"""

import os
import tempfile
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from warmfleet.worker.config import EngineConfig
from warmfleet.worker.model.split import Rank
from warmfleet.worker.ranks.wire import PATIENCE_S


def new_meeting_file() -> int:
    """A file with no path, so that a killed worker leaves nothing behind.

    It is never closed: torch opens it again by its number, at times that we do not know.
    """
    descriptor, path = tempfile.mkstemp()
    os.unlink(path)
    return descriptor


class Collectives:
    def __init__(self, config: EngineConfig, index: int) -> None:
        self.rank = Rank(index, config.tensor_parallel_size, self.all_reduce)
        self._device = torch.device("cpu" if config.ranks_share_memory else f"cuda:{index}")
        self._group: Any = None
        self._sum, self._from_first = dist.AllreduceOptions(), dist.BroadcastOptions()
        self._from_first.rootRank = 0
        # NCCL then queues its kernel on the current stream, where a graph can capture it.
        self._sum.asyncOp = self._from_first.asyncOp = False

    def join(self, meeting_file: int) -> None:
        """Return when all ranks have joined."""
        index, count, _ = self.rank
        store = dist.FileStore(f"/proc/self/fd/{meeting_file}")
        store.set_timeout(timedelta(seconds=PATIENCE_S))
        kind, options = _nccl() if self._device.type == "cuda" else _gloo()
        options._timeout = timedelta(seconds=PATIENCE_S)
        self._group = kind(store, index, count, options)
        # NCCL connects and takes its memory at its first use, which must not be in a capture.
        self.all_reduce(torch.zeros(1, device=self._device))

    def all_reduce(self, tensor: Tensor) -> None:
        self._run(self._group.allreduce, self._sum, tensor)

    def broadcast(self, tensor: Tensor) -> None:
        """Overwrite each follower's tensor with rank 0's."""
        self._run(self._group.broadcast, self._from_first, tensor)

    def abort(self) -> None:
        """End the NCCL kernels that wait for a lost rank. Their results mean nothing.

        This returns only once the graphs that captured such kernels have been freed.
        """
        if self._group is not None:
            self._group.abort()

    def _run(self, collective: Callable[..., Any], options: object, tensor: Tensor) -> None:
        staged = tensor.to(self._device)  # A copy only if the ranks share one GPU.
        if (work := collective([staged], options)) is not None:
            work.wait()
        if staged is not tensor:
            tensor.copy_(staged)


def _gloo() -> tuple[Any, Any]:
    gloo: Any = dist.ProcessGroupGloo
    options = gloo._Options()
    options._devices = [gloo.create_device(hostname="127.0.0.1")]
    return gloo, options


def _nccl() -> tuple[Any, Any]:
    os.environ["NCCL_SOCKET_IFNAME"] = "lo"  # For its set-up. Data goes from GPU to GPU.
    return dist.ProcessGroupNCCL, dist.ProcessGroupNCCL.Options()
