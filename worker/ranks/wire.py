"""A connection between rank 0 and one follower. It is a socket pair, which has no address."""

import pickle
import socket
from typing import Any

# The bound on every wait for another rank. It is long, since a slow load is no failure, and a rank
# that dies or freezes is noticed by other means.
PATIENCE_S = 1800


def encode(message: object) -> bytes:
    return pickle.dumps(message, pickle.HIGHEST_PROTOCOL)


class RankWire:
    def __init__(self, end: socket.socket, timeout_s: float | None) -> None:
        end.settimeout(timeout_s)
        self._end, self._reader = end, end.makefile("rb")

    def send(self, encoded: bytes | memoryview) -> None:
        self._end.sendall(encoded)

    def receive(self) -> Any:
        return pickle.load(self._reader)

    def receive_into(self, buffer: memoryview) -> None:
        """Receive bytes that were sent as they are."""
        if self._reader.readinto(buffer) < buffer.nbytes:
            raise EOFError("the other rank has closed the wire")

    def close(self) -> None:
        self._reader.close()
        self._end.close()
