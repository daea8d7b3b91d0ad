"""A Redis of our own, on one machine. Its data lasts for the run, or is kept in a folder."""

import fcntl
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, NoReturn

import redis

from warmfleet.cluster.local.keeper import GRACE_S, describe_end
from warmfleet.cluster.settings import SetupError

_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.25, 60


class DataFolder(NamedTuple):
    path: Path
    lock: int  # A descriptor. The folder is taken for as long as any process has a copy of it.


def claim(ledger_dir: Path, tell: Callable[[str], object]) -> DataFolder:
    """Take a folder for Redis's files. Two servers that wrote to one would spoil them."""
    path = ledger_dir.expanduser().absolute() / "redis"
    try:
        path.mkdir(0o700, parents=True, exist_ok=True)
        if path.stat().st_uid != os.geteuid():
            raise SetupError(f"Cannot keep the ledger in {path}: it belongs to another user.")
        path.chmod(0o700)
        lock = os.open(path / "lock", os.O_RDWR | os.O_CREAT, 0o600)
        if not _lock(lock, wait_s=0):
            tell(f"Another server uses {ledger_dir}. Waiting, in case it is stopping.")
            if not _lock(lock, wait_s=GRACE_S + 2):
                os.close(lock)
                raise SetupError(
                    f"Another `warmfleet serve`, or its Redis, keeps its ledger in {ledger_dir}. "
                    "Stop it, or give this one another --ledger-dir."
                )
    except OSError as error:
        raise SetupError(f"Cannot keep the ledger in {ledger_dir}: {error.strerror}.") from None
    return DataFolder(path, lock)


def _lock(descriptor: int, wait_s: float) -> bool:
    deadline_s = time.monotonic() + wait_s
    while True:
        with suppress(BlockingIOError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        if time.monotonic() >= deadline_s:
            return False
        time.sleep(0.05)


def find_server() -> str | None:
    # The second place is where `scripts/install-redis` puts one.
    path = os.pathsep.join([*os.get_exec_path(), str(Path(sys.prefix, "redis", "bin"))])
    return shutil.which("redis-server", path=path) or shutil.which("valkey-server", path=path)


def start(
    server: str, folder: Path, data: DataFolder | None = None
) -> tuple[subprocess.Popen[bytes], str]:
    """Start it on a socket in `folder`, so that only this user reaches it, and return its URL."""
    socket, log = folder / "redis.sock", folder / "redis.log"
    options = {"port": 0, "unixsocket": socket, "unixsocketperm": 700, "save": "", "dir": folder}
    if data:
        options |= {"dir": data.path, "appendonly": "yes"}
    flags = [str(word) for name, value in options.items() for word in (f"--{name}", value)]
    socket.unlink(missing_ok=True)  # A Redis that was killed has left its socket.
    try:
        with log.open("ab") as output:
            process = subprocess.Popen(
                [server, *flags],
                stdout=output,
                stderr=output,
                start_new_session=True,
                pass_fds=[data.lock] if data else [],
            )
    except OSError as error:
        raise SetupError(f"Cannot run {server}: {error.strerror}.") from None
    while not _has_loaded(folder):
        if process.poll() is not None:
            last_line = log.read_text(errors="replace").strip().rpartition("\n")[2]
            ending = describe_end(process.returncode)
            raise SetupError(f"{server} {ending} at its start. {last_line}".strip())
        time.sleep(0.01)
    return process, f"unix://{socket}"


def close_file(folder: Path) -> None:
    """Have Redis flush its append-only file to the disk and close it, so that it may be killed."""
    with _connect(folder) as client:
        client.config_set("appendonly", "no")


def _has_loaded(folder: Path) -> bool:
    with suppress(redis.ConnectionError), _connect(folder) as client:
        client.dbsize()  # It refuses this while it reads its file.
        return True
    return False


def _connect(folder: Path) -> redis.Redis:
    return redis.Redis.from_url(f"unix://{folder / 'redis.sock'}", socket_timeout=None)


def keep_running(
    process: subprocess.Popen[bytes],
    server: str,
    folder: Path,
    tell: Callable[[str], object],
    data: DataFolder | None = None,
) -> NoReturn:
    """Start a Redis whenever the last has ended. Routers and workers write back what it lacks.

    Requests are served without it, so this never gives up. It slows down while Redis keeps failing.
    """
    pause_s = _FIRST_PAUSE_S
    while True:
        started_s = time.monotonic()
        tell(f"Redis {describe_end(process.wait())}. Starting it again.")
        if time.monotonic() - started_s > _LONGEST_PAUSE_S:
            pause_s = _FIRST_PAUSE_S
        while True:
            time.sleep(pause_s)
            pause_s = min(2 * pause_s, _LONGEST_PAUSE_S)
            try:
                process = start(server, folder, data)[0]
                break
            except SetupError as error:
                tell(str(error))
