"""One worker's folder of runs, among those of its machine. Every method waits for I/O.

    DIR/warmfleet-CLUSTER/FINGERPRINT-MAKER/NUMBER.kv

A worker holds a lock on its folder, which the kernel drops when it dies, and only the holder of a
lock changes a folder. One with no holder is *free*. Files are numbered as they are written, so a
run's number is higher than that of any run that it follows.
"""

import errno
import fcntl
import os
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from warmfleet.cluster.worker_side.disk.run_file import Damaged, RunFormat
from warmfleet.worker.cache.disk import DiskRun

ABANDONED_S = 300.0  # A free folder is left this long for a worker that is starting.
_FOLDER_NAME = re.compile(r"([0-9a-f]{32})-[\w-]+")
_FILE_NAME = re.compile(r"[0-9]{12}\.kv")

Files = list[tuple[str, DiskRun]]


def cluster_folder(directory: Path, cluster_name: str) -> Path:
    return directory.expanduser() / f"warmfleet-{cluster_name}"


def make_private(base: Path) -> None:
    """Make a cluster's folder if need be, and keep other users out of it."""
    base.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    base.mkdir(mode=0o700, exist_ok=True)
    if base.is_symlink() or base.stat().st_uid != os.getuid():
        raise PermissionError(errno.EPERM, "It is a link, or belongs to another user", str(base))
    base.chmod(0o700)


class Folder:
    """Used from one thread at a time."""

    def __init__(
        self, base: Path, run_format: RunFormat, worker_id: str, workers_on_host: int
    ) -> None:
        self.format = run_format
        self.path: Path | None = None
        self._base, self._workers_on_host = base, workers_on_host
        self._kind = run_format.fingerprint.hex()
        # No other worker makes these, so a folder that vanishes never comes back as another's.
        self._new_paths = (base / f"{self._kind}-{worker_id}-{number}" for number in count())
        self._lock: int | None = None
        self._numbers = count()
        self._free_since_s: dict[Path, float] = {}
        self._foreign: dict[Path, int] = {}  # The sizes of other models' free folders

    @property
    def draft(self) -> Path:
        """Where a file lies until it is whole."""
        return self.file("draft")

    def file(self, name: str) -> Path:
        if (path := self.path) is None:
            raise FileNotFoundError(errno.ENOENT, "The folder has gone", str(self._base))
        return path / name

    def is_in_place(self) -> bool:
        try:
            return self._lock is not None and os.path.samestat(
                os.fstat(self._lock), self.file("").stat()
            )
        except OSError:
            return False

    def claim(self) -> Files:
        """Take a free folder of this kind of worker, or else a new one. Return what is in it."""
        self.close()
        make_private(self._base)
        with self._turn():
            own_kind = self._folders(self._kind)
            for path in [*own_kind, next(self._new_paths)]:
                if path not in own_kind:
                    path.mkdir(mode=0o700)
                if (lock := _try_lock(path)) is not None:
                    break
            others = [it for it in self._folders() if it not in (*own_kind, path)]
            free = [it for it in others if _is_free(it)]
        self.path, self._lock = path, lock
        try:
            files = self._scan(path)
            self._foreign = {other: _size(other) for other in free}
        except OSError:
            self.close()
            raise
        self._numbers = count(max(next(self._numbers), int(files[-1][0][:-3]) + 1 if files else 0))
        return files

    def take_over(self, now_s: float) -> Files:
        """Move in the files of one free folder, if no other worker is likely to come for them."""
        with self._turn():
            folders, since_s = self._folders(self._kind), self._free_since_s
            self._free_since_s = {it: since_s.get(it, now_s) for it in folders if _is_free(it)}
            wait_s = 0 if len(folders) > self._workers_on_host else ABANDONED_S
            due = [it for it, free_s in self._free_since_s.items() if now_s - free_s >= wait_s]
            if not due or (lock := _try_lock(due[0])) is None:
                return []
        files = []
        try:
            for name, run in self._scan(due[0]):
                with suppress(OSError):
                    files.append((self.publish(due[0] / name), run))
            shutil.rmtree(due[0], ignore_errors=True)
        finally:
            os.close(lock)
        return files

    def publish(self, path: Path) -> str:
        """Give a whole file its place. It is not synced: after a power cut its checksums decide."""
        name = f"{next(self._numbers):012}.kv"
        path.rename(self.file(name))
        return name

    def delete(self, names: Sequence[str]) -> None:
        for name in names:
            with suppress(FileNotFoundError):
                self.file(name).unlink()

    def drop_draft(self) -> None:
        self.draft.unlink(missing_ok=True)

    def trim_foreign(self, max_bytes: int) -> None:
        """Other models' files stay, in case those come back, until the room is needed."""
        while self._foreign and sum(self._foreign.values()) > max_bytes:
            self._remove_if_free(self._foreign.popitem()[0])

    def clear(self) -> None:
        """Remove every file here, and every free folder of the cluster, whatever its model."""
        with suppress(FileNotFoundError):
            if self.is_in_place():
                self.delete(os.listdir(self.file("")))
            for path in self._folders():
                self._remove_if_free(path)
        self._foreign = {}

    def close(self) -> None:
        lock, self._lock, self.path = self._lock, None, None
        if lock is not None:
            os.close(lock)

    @contextmanager
    def _turn(self) -> Iterator[None]:
        """Workers look in turn, since a folder is locked for a moment to see whether it is free."""
        lock = os.open(self._base, os.O_RDONLY | os.O_DIRECTORY)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield
        finally:
            os.close(lock)

    def _folders(self, kind: str | None = None) -> list[Path]:
        names = filter(None, map(_FOLDER_NAME.fullmatch, sorted(os.listdir(self._base))))
        return [self._base / name[0] for name in names if kind in (None, name[1])]

    def _scan(self, path: Path) -> Files:
        """Read the headers in a locked folder, and delete whatever is no run."""
        files = []
        for name in sorted(os.listdir(path)):
            try:
                if not _FILE_NAME.fullmatch(name):
                    raise Damaged("it was never finished")
                files.append((name, self.format.read_header(path / name)))
            except OSError:
                with suppress(OSError):
                    (path / name).unlink()
        return files

    def _remove_if_free(self, path: Path) -> None:
        with self._turn():
            lock = _try_lock(path)
        if lock is not None:
            try:
                shutil.rmtree(path)
            finally:
                os.close(lock)


def _try_lock(path: Path) -> int | None:
    try:
        lock = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    except FileNotFoundError:
        return None
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        os.close(lock)
        if isinstance(error, BlockingIOError):
            return None
        raise
    return lock


def _is_free(path: Path) -> bool:
    if (lock := _try_lock(path)) is not None:
        os.close(lock)
    return lock is not None


def _size(path: Path) -> int:
    with suppress(FileNotFoundError):  # Another worker is removing it.
        return sum(file.stat().st_size for file in path.iterdir())
    return 0
