"""A Redis of our own, for one run on one machine."""

import shutil
import subprocess
import time
from pathlib import Path

from warmfleet.cluster.settings import SetupError


def find_server() -> str | None:
    return shutil.which("redis-server") or shutil.which("valkey-server")


def start(server: str, folder: Path) -> tuple[subprocess.Popen[bytes], str]:
    """Start it on a socket in `folder`, so that only this user reaches it, and return its URL."""
    socket, log = folder / "redis.sock", folder / "redis.log"
    options = {"port": 0, "unixsocket": socket, "unixsocketperm": 700, "save": "", "dir": folder}
    flags = [str(word) for name, value in options.items() for word in (f"--{name}", value)]
    process = subprocess.Popen([server, *flags, "--logfile", str(log)], start_new_session=True)
    while not socket.exists():
        if process.poll() is not None:
            raise SetupError(f"{server} ended at its start, with status {process.returncode}.")
        time.sleep(0.01)
    return process, f"unix://{socket}"
