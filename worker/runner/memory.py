"""How much memory there is, and how many blocks of each tier to take from it."""

import os
import platform
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil

from warmfleet.worker.config import EngineConfig

GIB = 2**30
# The share of free host memory that all workers' caches take by default. The rest is left to
# activations, stored hidden states, routers, Ray and whatever else the machine runs.
HOST_SHARE = 0.5
HOST_TIER_RATIO = 4  # By default a GPU's host tier is at most this many times its own pool.
MIN_CACHE_TOKENS = 256  # A default smaller than this is an error: no real prompt would fit.

# The files for a control group's limit and usage, and the key of its reclaimable page cache.
CGROUP_V1 = ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file")
CGROUP_V2 = ("memory.max", "memory.current", "inactive_file")

_NOTE = "warmfleet-size-without-pools"


def free_host_bytes(root: Path = Path("/")) -> int:
    """What this process could still take, within the machine and every control group above it."""
    free = [psutil.virtual_memory().available]
    membership = root / "proc/self/cgroup"
    for line in membership.read_text().splitlines() if membership.exists() else []:
        _, controllers, path = line.split(":", 2)
        if controllers in ("", "memory"):
            group = Path(path.lstrip("/"))
            for folder in (group, *group.parents):
                files = CGROUP_V1 if controllers else CGROUP_V2
                free += _room_in_group(root / "sys/fs/cgroup" / controllers / folder, *files)
    return max(0, min(free))


def _room_in_group(folder: Path, limit: str, usage: str, reclaimable: str) -> list[int]:
    try:
        stats = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
        used = int((folder / usage).read_text()) - int(stats.get(reclaimable, 0))
        return [int((folder / limit).read_text()) - used]
    except (OSError, ValueError):  # The group is hidden from a container, or its limit is "max".
        return []


def note_size_without_pools() -> None:
    """Let the workers that start later see how much this one has grown since now."""
    os.pwrite(_note(), _private_bytes(psutil.Process()).to_bytes(8), 0)


def grown_in_siblings() -> int:
    """The bytes by which this host's other workers have grown since they sized their pools.

    A pool takes memory only as it fills, so its size says nothing of this. The workers of one host
    are the children of one process, which under Ray is the raylet.
    """
    parent = psutil.Process().parent()
    return sum(_growth(it) for it in (parent.children() if parent else []) if it.pid != os.getpid())


def _growth(process: psutil.Process) -> int:
    """That of a worker with its other ranks, which are its children. Any other process has none."""
    with suppress(OSError, psutil.Error):  # It has ended, or is another user's.
        if note := _read_note(process.pid):
            own = max(_private_bytes(process) - int.from_bytes(note), 0)
            return own + sum(map(_growth, process.children()))
    return 0


@cache
def _note() -> int:
    """A file with no path. Others read it through /proc, and it is gone when this process is."""
    descriptor, path = tempfile.mkstemp(prefix=_NOTE)  # conda's Python has no `os.memfd_create`.
    os.unlink(path)
    return descriptor


def _read_note(process_id: int) -> bytes | None:
    for link in Path(f"/proc/{process_id}/fd").iterdir():
        with suppress(FileNotFoundError):  # It was closed just now.
            if link.readlink().name.startswith(_NOTE):
                return link.read_bytes()
    return None


def _private_bytes(process: psutil.Process) -> int:
    memory = process.memory_info()
    return memory.rss - memory.shared


def size_pools(
    config: EngineConfig,
    block_bytes: int,
    free_host: int,
    free_gpu: int | None = None,
    grown_in_siblings: int = 0,
) -> tuple[int, int]:
    """Return the numbers of device and host blocks. `free_gpu` is what the cache may take.

    Sizes are those of all the worker's ranks together.

    What the other workers have grown by came out of their own shares, so it is counted back in
    before dividing. A worker then gets the same share beside full ones as beside empty ones.
    """
    block_size = config.scheduler.block_size
    free_host = min((free_host + grown_in_siblings) // config.workers_on_host, free_host)
    share = int(free_host * HOST_SHARE) // block_bytes
    num_host_blocks = (config.host_cache_tokens or 0) // block_size
    if config.cache_tokens is not None:
        num_blocks = config.cache_tokens // block_size
        if num_blocks < 1:
            raise ValueError(f"--cache-tokens must be at least one block of {block_size} tokens")
    else:
        num_blocks = share - num_host_blocks if free_gpu is None else free_gpu // block_bytes
        num_blocks = max(num_blocks, 0)
    least = num_blocks if config.cache_tokens else -(-MIN_CACHE_TOKENS // block_size)
    if free_gpu is None:
        needed = (max(num_blocks, least) + num_host_blocks) * block_bytes
        advice = "lower --cache-tokens, --host-cache-tokens or --workers"
        require("the KV cache", needed, free_host, "memory", advice)
        return max(num_blocks, least), num_host_blocks
    advice = "lower --cache-tokens or --max-batch-tokens, or raise --gpu-memory-utilization"
    require("the KV cache", least * block_bytes, free_gpu, "GPU memory", advice)
    if config.host_cache_tokens is None:
        num_host_blocks = 0 if is_wsl() else min(share, HOST_TIER_RATIO * num_blocks)
    advice = "lower --host-cache-tokens"
    require("the host tier", num_host_blocks * block_bytes, free_host, "memory", advice)
    return num_blocks, num_host_blocks


def is_wsl() -> bool:
    """Windows lets its Linux pin little memory, so a host tier there must be asked for."""
    return "microsoft" in platform.release().lower()


def require(what: str, needed: int, free: int, memory: str, advice: str) -> None:
    if needed > free:
        raise ValueError(
            f"{what} needs {needed / GIB:.2f} GiB of {memory}, and this worker has "
            f"{max(free, 0) / GIB:.2f} GiB free for it: {advice}"
        )
