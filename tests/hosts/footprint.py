"""Measures what a cluster on the lab's hosts takes up. `flatness.py` judges the samples."""

import re
import shutil
from contextlib import suppress
from pathlib import Path

import psutil

from tests.hosts import inside

_LENGTH = {b"hash": "HLEN", b"set": "SCARD", b"zset": "ZCARD", b"stream": "XLEN", b"list": "LLEN"}


def sample(redis, stats, num_requests, started):
    """Measure an idle cluster. `started` has the id of every replica that there has been."""
    roles = {
        (it["node"], it["pid"]): kind[:-1] for kind in ("workers", "routers") for it in stats[kind]
    }
    processes = {}
    for (host, pid), process in inside.processes().items():
        with suppress(OSError, psutil.Error):
            processes[f"{host} {pid}"] = {
                "name": roles.get((host, pid)) or inside.name(process),
                "memory": take_peak_memory(process),
                "descriptors": process.num_fds(),
                "threads": process.num_threads(),
            }
    keys = {}
    for key in redis.scan_iter():
        keys[key.decode()] = redis.execute_command(_LENGTH.get(redis.type(key), "STRLEN"), key)
    logs = {}
    for name, path in _logs():
        with suppress(FileNotFoundError):  # It is being rotated.
            logs[name] = path.stat().st_size
    memory = redis.info("memory")
    return {
        "requests": num_requests,
        "time_s": stats["time_s"],
        "worker_blocks": [worker["num_blocks"] for worker in stats["workers"]],
        "started": sorted(started),
        "processes": processes,
        "logs": logs,
        "keys": keys,
        "redis_clients": redis.info("clients")["connected_clients"],
        "redis_memory": memory["used_memory"] - memory["mem_not_counted_for_evict"],
    }


def take_peak_memory(process):
    """The most that was resident since the last call, less mapped files. The kernel keeps it."""
    folder = Path(f"/proc/{process.pid}")
    peak_kib = re.search(r"VmHWM:\s*(\d+)", (folder / "status").read_text())
    if not peak_kib:
        raise psutil.ZombieProcess(process.pid)
    (folder / "clear_refs").write_text("5")
    return 1024 * int(peak_kib[1]) - process.memory_info().shared


def save_logs(folder):
    """The hosts' files go with the lab."""
    for name, path in _logs():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        with suppress(FileNotFoundError):
            shutil.copy(path, folder / name)


def _logs():
    for host in inside.hosts():
        root = inside.root(host)
        for folder in root.glob("tmp/ray/session_2*/logs"):
            for path in filter(Path.is_file, folder.rglob("*")):
                yield f"{host}/{path.relative_to(folder)}", path
        for path in (root / Path.home().relative_to("/")).glob("warmfleet-redis/*.log"):
            yield f"{host}/{path.name}", path
