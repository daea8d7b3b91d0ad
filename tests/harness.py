"""Starts real servers for tests."""

import json
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import httpx
import psutil
import redis
from prometheus_client.parser import text_string_to_metric_families

from tests.conftest import MODEL, download_model
from warmfleet.cluster.local.private_ray import free_port
from warmfleet.cluster.local.private_redis import find_server

ROOT = Path(__file__).parents[1]


def wait_until(condition, timeout_s=30, what=None):
    deadline_s = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline_s, f"timed out waiting for {what or condition}"
        time.sleep(0.05)
    return result


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def read_each(processes, read):
    """{process: read(process)}, less any that ends first. Ray starts and ends some all the time."""
    values = {}
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            values[process] = read(process)
    return values


def read_metrics(text):
    """{name: value} for series with only the model's label, {(name, label): value} for others."""
    values = {}
    for family in text_string_to_metric_families(text):
        for sample in family.samples:
            labels = [value for name, value in sample.labels.items() if name != "model_name"]
            values[(sample.name, *labels) if labels else sample.name] = sample.value
    return values


class Server:
    """`warmfleet serve` as a child process: `with Server(workers=2, dtype="float32") as server`.

    `engine_factory` and `num_gpus` go to `launch.serve`; all else is a setting.
    """

    start_timeout_s = 500

    def __init__(self, *, engine_factory=None, num_gpus=None, command=None, **settings):
        if settings.get("model") == MODEL:  # The very files that its replies are held to.
            settings.setdefault("revision", download_model().name)
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self._folder = tempfile.TemporaryDirectory()
        self.log_path = Path(self._folder.name) / "log"
        config = Path(self._folder.name) / "config.yaml"
        config.write_text(json.dumps({"port": self.port, **settings}, default=str))
        command = command or [sys.executable, "-m", "warmfleet.cluster"]
        self._command = [*command, "serve", "--config", str(config)]
        if engine_factory or num_gpus:
            code = (
                "import pathlib; from warmfleet.cluster import settings as s;"
                "from warmfleet.cluster.local import launch;"
                f"values = s.read_config_file(pathlib.Path({str(config)!r}));"
                f"launch.serve(s.parse_settings(values), {engine_factory!r}, {num_gpus!r})"
            )
            self._command = [sys.executable, "-c", code]

    def __enter__(self):
        with self.log_path.open("w") as log:
            self.process = subprocess.Popen(self._command, cwd=ROOT, stdout=log, stderr=log)
        try:
            wait_until(
                lambda: "is ready" in self.log or self.process.poll() is not None,
                self.start_timeout_s,
            )
            assert self.process.poll() is None, "the server ended"
        except BaseException:
            print(self.log)
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.process.terminate()
        self.process.wait(60)
        self._folder.cleanup()

    @property
    def log(self):
        return self.log_path.read_text()

    @property
    def run_folder(self):
        """Where it keeps its sockets and Ray's logs, which its keeper's command line names."""
        [keeper] = psutil.Process(self.process.pid).children()
        return Path(keeper.cmdline()[-2])

    def family(self, *names):
        """The live processes that it has started, or those of them with one of these names."""
        below = filter(is_alive, psutil.Process(self.process.pid).children(recursive=True))
        named = read_each(below, psutil.Process.name)
        return [process for process, name in named.items() if not names or name in names]

    def post(self, path, headers=None, **body):
        return httpx.post(self.url + path, json=body, headers=headers, timeout=300)

    def stats(self, headers=None):
        return httpx.get(f"{self.url}/stats", headers=headers, timeout=30).raise_for_status().json()

    def metrics(self, headers=None):
        response = httpx.get(f"{self.url}/metrics", headers=headers, timeout=30)
        return read_metrics(response.raise_for_status().text)

    def router_urls(self):
        """Each router's own port, behind the proxy."""
        urls = []
        for router in self.stats()["routers"]:
            for connection in psutil.Process(router["pid"]).net_connections():
                if connection.status == "LISTEN" and connection.laddr.ip == "127.0.0.1":
                    url = f"http://127.0.0.1:{connection.laddr.port}"
                    try:
                        urls += [url] if httpx.get(f"{url}/health").is_success else []
                    except httpx.TransportError:  # One of Ray's gRPC ports.
                        continue
        return urls


class RedisServer:
    """A real Redis on loopback, which a test may kill, freeze and empty."""

    def __init__(self):
        self.port = free_port()
        self.url = f"redis://127.0.0.1:{self.port}"
        self.client = redis.Redis("127.0.0.1", self.port, retry=None)
        self._folder = tempfile.TemporaryDirectory()

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()
        self._folder.cleanup()

    def start(self):
        options = ["--bind", "127.0.0.1", "--port", str(self.port), "--dir", self._folder.name]
        command = [find_server(), *options, "--appendonly", "yes", "--save", ""]
        self.process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
        wait_until(self._answers)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def _answers(self):
        try:
            return self.client.ping()
        except redis.RedisError:
            return False
