"""Runs in the place of `warmfleet.worker.ranks`, to give each follower a simulated GPU too."""

import sys
from contextlib import ExitStack

from tests.gpu.device.gpu import SimulatedGpu
from warmfleet.worker.ranks.__main__ import main

_lasting = ExitStack()  # A follower ends only by being killed.


def start_serving(follower):
    """An order for `Followers.ask`."""
    _lasting.enter_context(sys.modules["__main__"].gpu.serving())


if __name__ == "__main__":
    index, *others = map(int, sys.argv[1:])
    with SimulatedGpu(seed=index, index=index, num_devices=index + 1) as gpu:
        main(index, *others)
