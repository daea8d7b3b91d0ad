"""Copies what replicas print, from the files that Ray keeps it in, to this process's stderr.

Ray can do that too, but it cuts or drops a line that holds one of its markers, as a request's id
may, and it loses a file's last lines when the file rotates and when the run ends.
"""

import logging
import os
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

log = logging.getLogger(__name__)

_FILES = ("worker-*", "raylet.err", "gcs_server.err")  # The first includes rotated ones.
_RAYS_NOTES = (":job_id:", ":actor_name:", ":task_name:")
_EVERY_S = 0.1


class ReplicaLogs:
    def __init__(self, folder: Path, as_json: bool) -> None:
        self._folder = folder
        self._as_json = as_json
        self._offsets: dict[int, int] = {}  # By inode, which a file keeps when it rotates.
        self._lock = threading.Lock()

    def follow(self) -> NoReturn:
        while True:
            self.forward()
            time.sleep(_EVERY_S)

    def forward(self) -> None:
        """Copy every whole line that is new. If a file is being renamed, the next call does."""
        with self._lock, suppress(OSError):
            found = [(path.stat(), path) for name in _FILES for path in self._folder.glob(name)]
            for status, path in sorted(found, key=lambda pair: pair[0].st_mtime_ns):
                if status.st_size != self._offsets.get(status.st_ino, 0):
                    self._forward_file(path)

    def _forward_file(self, path: Path) -> None:
        with path.open("rb") as file:
            status = os.fstat(file.fileno())
            offset = self._offsets.get(status.st_ino, 0)
            file.seek(offset if offset <= status.st_size else 0)  # A new file has an old inode.
            self._offsets[status.st_ino] = file.tell()
            while file.tell() < status.st_size and (line := file.readline()).endswith(b"\n"):
                self._offsets[status.st_ino] += len(line)
                self._show(line.decode(errors="replace"))

    def _show(self, line: str) -> None:
        if line.startswith(_RAYS_NOTES):
            return
        if self._as_json and not line.startswith('{"time":'):  # As when a library prints
            log.warning("%s", line.rstrip())
        else:
            sys.stderr.write(line)
