"""With this folder on PYTHONPATH, warmfleet's wall clock is ahead by the seconds in a file.

Ray keeps the true time, since it would take a jump for a timeout.
"""

import os
import sys
import time

_true_time, _path = time.time, os.environ["CLOCK_SHIFT_FILE"]


def _shifted_time():
    if not sys._getframe(1).f_globals.get("__name__", "").startswith("warmfleet."):
        return _true_time()
    with open(_path) as file:
        return _true_time() + float(file.read())


time.time = _shifted_time
