"""Keeps a router's large buffers out of the C heap, so that freeing one returns its memory."""

import ctypes
import sys

LARGE_BYTES = 1 << 20
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def map_large_buffers() -> None:
    """By default, glibc raises its threshold to the largest buffer yet freed, up to 32 MiB.

    Bodies and the index's tables would then come from the heap, where small objects pin them.
    """
    if sys.platform == "linux":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, LARGE_BYTES)
        mallopt(_M_TRIM_THRESHOLD, 2 * LARGE_BYTES)  # The ratio that glibc keeps by itself.
