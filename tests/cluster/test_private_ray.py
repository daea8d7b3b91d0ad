import os
import re
import shutil
import socket
import subprocess
import sys
from itertools import cycle
from pathlib import Path

import pytest
import ray

from warmfleet.cluster.local import private_ray, private_redis
from warmfleet.cluster.settings import SetupError

LOWEST_EPHEMERAL_PORT = 32768  # Linux's default.
SERVE_WITH_A_TAKEN_PORT = """
import os, sys
from warmfleet.cluster import settings
from warmfleet.cluster.local import launch, private_ray

def set_switches(*arguments, set_all=private_ray.set_switches):
    set_all(*arguments)
    os.environ["RAY_SERVE_FALLBACK_PROXY_HTTP_PORT"] = sys.argv[2]

private_ray.set_switches = set_switches
launch._resolve = lambda values, _: values  # It takes seconds, and the model is never loaded.
values = {"model": sys.argv[1], "device": "cpu", "dtype": "float32"}
launch.serve(settings.parse_settings(values, {"port": private_ray.free_port()}))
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


def test_a_port_that_ray_cannot_bind_is_named_and_the_logs_are_kept(model_folder):
    port = private_ray.free_port()
    command = [sys.executable, "-c", SERVE_WITH_A_TAKEN_PORT, model_folder, str(port)]
    with socket.create_server(("127.0.0.1", port)):
        result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert f"Ray did not start: Failed to bind to address '127.0.0.1:{port}'" in result.stderr
    logs = Path(re.search("The logs are kept in (.+)", result.stderr)[1])
    assert any("Failed to bind" in log.read_text() for log in logs.glob("serve/*.log"))
    shutil.rmtree(logs.parents[1])


def test_ray_knows_every_switch_that_it_is_given(monkeypatch, tmp_path):
    monkeypatch.setattr(os, "environ", {})
    private_ray.set_switches(tmp_path)
    root = Path(ray.__file__).parent
    files = [root / "core/src/ray/raylet/raylet", *root.glob("_[cp]*/**/*.py")]  # _common, _private
    text = b" ".join(path.read_bytes() for path in [*files, *root.glob("serve/_private/*.py")])
    known = {name.decode() for name in re.findall(rb"RAY_\w+", text)}
    assert {name for name in os.environ if name.startswith("RAY_")} - known == set()


def test_a_redis_that_cannot_start_gives_its_reason(tmp_path):
    server = tmp_path / "redis-server"
    server.write_text("#!/bin/sh\necho 'Out of memory' >&2; exit 3\n")
    with pytest.raises(SetupError, match=r"Cannot run .*redis-server: Permission denied"):
        private_redis.start(str(server), tmp_path)
    server.chmod(0o700)
    with pytest.raises(SetupError, match=r"ended with status 3 at its start\. Out of memory"):
        private_redis.start(str(server), tmp_path)
