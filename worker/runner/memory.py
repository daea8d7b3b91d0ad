"""How much memory there is, and how many blocks of each tier to take from it."""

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


def size_pools(
    config: EngineConfig, block_bytes: int, free_host: int, free_gpu: int | None = None
) -> tuple[int, int]:
    """Return the numbers of device and host blocks. `free_gpu` is what the cache may take."""
    block_size = config.scheduler.block_size
    free_host //= config.workers_on_host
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
        num_host_blocks = min(share, HOST_TIER_RATIO * num_blocks)
    advice = "lower --host-cache-tokens"
    require("the host tier", num_host_blocks * block_bytes, free_host, "memory", advice)
    return num_blocks, num_host_blocks


def require(what: str, needed: int, free: int, memory: str, advice: str) -> None:
    if needed > free:
        raise ValueError(
            f"{what} needs {needed / GIB:.2f} GiB of {memory}, and this worker has "
            f"{max(free, 0) / GIB:.2f} GiB free for it: {advice}"
        )
