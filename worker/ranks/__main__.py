"""A follower's process. It is tied to its parent before the slow import of torch."""

import ctypes
import os
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable
from select import PIPE_BUF

from warmfleet.worker.ranks.wire import PATIENCE_S, RankWire

_PR_SET_PDEATHSIG = 1  # From <linux/prctl.h>


def main(index: int, parent_id: int, errors_file: int, *wire_files: int) -> None:
    def start(job: Callable[[], None]) -> None:
        threading.Thread(target=_report, args=(job, index, errors_file), daemon=True).start()

    def run() -> None:
        _end_with(parent_id)
        from warmfleet.worker.ranks.follower import follow

        # It may stay idle for any length of time, but not for longer than its parent lives.
        orders, freight = (RankWire(socket.socket(fileno=it), timeout_s=None) for it in wire_files)
        follow(index, orders, freight, start)

    _report(run, index, errors_file)


def _report(job: Callable[[], None], index: int, errors_file: int) -> None:
    """Do a job, and tell rank 0 if it fails."""
    try:
        job()
    except Exception as error:
        traceback.print_exc()
        cause = str(error) if type(error) is ValueError else f"{type(error).__name__}: {error}"
        os.write(errors_file, f"rank {index} failed: {cause}\0".encode(errors="replace")[:PIPE_BUF])
        time.sleep(PATIENCE_S)  # Until it is killed: leaving would fail the others too.


def _end_with(parent_id: int) -> None:
    """Have the kernel kill this process when its parent ends, even if it is stopped or stuck."""
    libc = ctypes.CDLL(None, use_errno=True)
    if libc.prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL), 0, 0, 0):
        raise OSError(ctypes.get_errno(), "Cannot tie a rank to its worker")
    if os.getppid() != parent_id:
        sys.exit()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # A terminal sends Ctrl-C to every rank.


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
