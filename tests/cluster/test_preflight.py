"""Both commands refuse a model that does not fit, and ask the hub for none of its weights."""

import json
import os
import re
import subprocess
import sys
import threading
from hashlib import sha1
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from warmfleet.cluster.local.private_ray import free_port

NAME, COMMIT = "some/giant", "0" * 40
GIANT = {"model_type": "llama", "hidden_size": 2**17, "intermediate_size": 2**19}
FILES = {"config.json": json.dumps(GIANT).encode(), "model.safetensors": b"weights"}
REFUSAL = r"Cannot serve some/giant: the model, in float32, needs \d+\.\d\d GiB of memory"


class Hub(BaseHTTPRequestHandler):
    """Serves one model, and notes which of its files are asked for."""

    def do_HEAD(self):
        path = self.path.partition("?")[0]
        if "/resolve/" in path:
            self.server.asked.add(name := path.rpartition("/")[2])
            body = FILES[name]
        elif "/tree/" in path:
            entries = [{"path": name, "size": len(it)} for name, it in FILES.items()]
            body = json.dumps([it | {"type": "file", "oid": COMMIT} for it in entries]).encode()
        else:
            siblings = [{"rfilename": name} for name in FILES]
            body = json.dumps({"id": NAME, "sha": COMMIT, "siblings": siblings}).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", sha1(body).hexdigest())
        self.send_header("X-Repo-Commit", COMMIT)
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


@pytest.fixture
def run(tmp_path):
    """Run Python against the hub. Return its errors, and the files that it asked for."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        hub.asked = set()
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        variables = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HUB_OFFLINE": "0"}
        variables |= {"HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path), "no_proxy": "*"}

        def run(*arguments):
            options = {"env": os.environ | variables, "capture_output": True, "timeout": 120}
            result = subprocess.run([sys.executable, *map(str, arguments)], text=True, **options)
            assert result.returncode == 1
            return result.stderr, hub.asked

        yield run
        hub.shutdown()


def test_warmfleet_serve_refuses_in_one_line(run):
    flags = ["--device", "cpu", "--port", free_port()]
    errors, asked = run("-m", "warmfleet.cluster", "serve", NAME, *flags)
    assert re.match(f"warmfleet: {REFUSAL}", errors.splitlines()[-1])
    assert asked == {"config.json"}


def test_a_worker_under_serve_deploy_refuses_and_tells_the_routers(run):
    script = f"""
import asyncio, sys
from warmfleet.cluster import application, deployments, settings

deployments._node_resources = lambda: {{"CPU": 1}}
deployments._share = lambda key, value: sys.exit(value.decode())
resolved = application.resolve(settings.parse_settings({{"model": {NAME!r}}}), [{{"CPU": 1}}])
worker = object.__new__(deployments.Worker)
asyncio.run(worker.__init__(resolved, application.ENGINE_FACTORY))
"""
    errors, asked = run("-c", script)
    assert re.search(f"^A worker could not start: {REFUSAL}", errors, re.MULTILINE)
    assert asked == {"config.json"}
