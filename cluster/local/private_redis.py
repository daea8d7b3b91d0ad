"""A Redis of our own, for one run on one machine."""

import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from warmfleet.cluster.local.keeper import describe_end
from warmfleet.cluster.settings import SetupError

_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.25, 60


def find_server() -> str | None:
    # The second place is where `scripts/install-redis` puts one.
    path = os.pathsep.join([*os.get_exec_path(), str(Path(sys.prefix, "redis", "bin"))])
    return shutil.which("redis-server", path=path) or shutil.which("valkey-server", path=path)


def start(server: str, folder: Path) -> tuple[subprocess.Popen[bytes], str]:
    """Start it on a socket in `folder`, so that only this user reaches it, and return its URL."""
    socket, log = folder / "redis.sock", folder / "redis.log"
    options = {"port": 0, "unixsocket": socket, "unixsocketperm": 700, "save": "", "dir": folder}
    flags = [str(word) for name, value in options.items() for word in (f"--{name}", value)]
    socket.unlink(missing_ok=True)  # A Redis that was killed has left its socket.
    try:
        with log.open("ab") as output:
            process = subprocess.Popen(
                [server, *flags], stdout=output, stderr=output, start_new_session=True
            )
    except OSError as error:
        raise SetupError(f"Cannot run {server}: {error.strerror}.") from None
    while not socket.exists():
        if process.poll() is not None:
            last_line = log.read_text(errors="replace").strip().rpartition("\n")[2]
            ending = describe_end(process.returncode)
            raise SetupError(f"{server} {ending} at its start. {last_line}".strip())
        time.sleep(0.01)
    return process, f"unix://{socket}"


def keep_running(
    process: subprocess.Popen[bytes], server: str, folder: Path, tell: Callable[[str], object]
) -> NoReturn:
    """Start an empty Redis whenever the last has ended. Routers and workers fill it again.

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
                process = start(server, folder)[0]
                break
            except SetupError as error:
                tell(str(error))
