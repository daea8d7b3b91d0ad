import subprocess
import sys

import pytest

FLOOD = """
import sys, psutil
from warmfleet.cluster.router_side.allocator import map_large_buffers

if sys.argv[1] == "True":
    map_large_buffers()
b"x" * int(9e6)
before = psutil.Process().memory_info().rss
bodies = [b"x" * int(8e6) for _ in range(20)]
del bodies[:-1]
print((psutil.Process().memory_info().rss - before) / 8e6)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it sets glibc's allocator")
@pytest.mark.parametrize(("is_set", "num_resident"), [(False, 20), (True, 1)])
def test_freed_bodies_leave_the_process_while_a_later_one_lives(is_set, num_resident):
    output = subprocess.check_output([sys.executable, "-c", FLOOD, str(is_set)])
    assert float(output) == pytest.approx(num_resident, abs=1)
