import socket
import subprocess
import sys
from itertools import cycle

import pytest

from warmfleet.cluster.local import private_ray
from warmfleet.cluster.settings import SetupError

LOWEST_EPHEMERAL_PORT = 32768  # Linux's default.
SERVE_ON_ONE_PORT = """
import sys
from warmfleet.cluster import settings
from warmfleet.cluster.local import launch, private_ray

values = {"model": sys.argv[1], "device": "cpu", "port": private_ray.free_port()}
private_ray.free_port = lambda: int(sys.argv[2])
launch.serve(settings.parse_settings(values))
"""


def test_free_ports_differ_and_the_kernel_hands_out_none_of_them():
    ports = {private_ray.free_port() for _ in range(500)}
    assert len(ports) == 500 and max(ports) < LOWEST_EPHEMERAL_PORT


def test_a_taken_port_is_passed_over(monkeypatch):
    taken, free = private_ray.free_port(), private_ray.free_port()
    with socket.create_server(("127.0.0.1", taken)):
        monkeypatch.setattr(private_ray, "_shuffled_ports", cycle([taken, free]))
        assert private_ray.free_port() == free
        monkeypatch.setattr(private_ray, "_shuffled_ports", cycle([taken]))
        with pytest.raises(SetupError, match="No port from 20000 to 29999 is free"):
            private_ray.free_port()


def test_a_port_that_ray_cannot_bind_is_named(model_folder):
    port = private_ray.free_port()
    command = [sys.executable, "-c", SERVE_ON_ONE_PORT, model_folder, str(port)]
    with socket.create_server(("127.0.0.1", port)):
        result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert f"Ray did not start: Failed to bind to address '127.0.0.1:{port}'" in result.stderr
