"""Both commands refuse a model or a machine that will not do, before the hub gives any weights."""

import json
import os
import re
import subprocess
import sys
import threading
from contextlib import nullcontext
from hashlib import sha1
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.worker.stub_machine import (
    CARD,
    LOADED,
    MODULE,
    build_libcuda,
    looking_at,
    needs_gcc,
    write_root,
)
from warmfleet.cluster import deployments, preflight
from warmfleet.cluster.local import launch
from warmfleet.cluster.local.private_ray import free_port
from warmfleet.cluster.settings import Settings, SetupError
from warmfleet.worker.runner import machine
from warmfleet.worker.runner.survey import survey_machine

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


@pytest.fixture
def old_machine(tmp_path, monkeypatch):
    """Its driver and its card are too old, and it has no compiler. Return its files."""
    monkeypatch.setenv("LD_LIBRARY_PATH", str(build_libcuda(tmp_path).parent))
    monkeypatch.setenv("STUB_DRIVER", "0 11080 75")
    monkeypatch.setenv("CC", "absent")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return write_root(tmp_path / "root", LOADED)


ALL_AT_ONCE = r"(?s)Cannot use a GPU on .*up to 11\.8.*7\.5.*'absent'.*\nTo serve .*--device cpu"


@needs_gcc
def test_auto_names_all_that_is_wrong_with_a_gpu_and_downloads_nothing(run, old_machine):
    script = looking_at(old_machine) + "from warmfleet.cluster import cli; cli.main()"
    errors, asked = run("-c", script, "serve", NAME, "--port", free_port())
    assert re.search(ALL_AT_ONCE, errors) and "Traceback" not in errors
    assert asked == set()


@needs_gcc
async def test_a_worker_tells_the_routers_what_its_node_lacks(old_machine, monkeypatch):
    shared = []
    monkeypatch.setattr(deployments, "_node_resources", lambda: {"GPU": 1})
    monkeypatch.setattr(deployments, "_share", lambda key, value: shared.append(value.decode()))
    settings = Settings(model="absent", device="cuda", dtype="bfloat16")
    with pytest.raises(SetupError):
        await object.__new__(deployments.Worker).__init__(settings, deployments.ENGINE_FACTORY)
    assert re.search(ALL_AT_ONCE, *shared)


@pytest.mark.parametrize(
    ("files", "visible", "is_meant", "note"),
    [
        ({}, None, False, ""),
        (CARD, None, True, ""),
        (LOADED, "", False, "hides every GPU"),
        (CARD | MODULE, None, False, "--gpus all"),
    ],
    ids=["no card", "no driver", "hidden", "container"],
)
def test_a_card_is_never_passed_over_in_silence(
    files, visible, is_meant, note, tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr(machine.measure_hardware, "__defaults__", (write_root(tmp_path, files),))
    monkeypatch.setattr(machine, "LIBCUDA", "libabsent.so")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert launch._wants_gpus(Settings()) == is_meant
    with pytest.raises(SetupError, match="no driver") if is_meant else nullcontext():
        preflight.check_uncounted(filter(None, [survey_machine()]))
    assert len(caplog.messages) == 2 * bool(note) and all(note in it for it in caplog.messages)


def test_a_list_of_problems_is_taken_whole_from_a_workers_traceback():
    listed = "Cannot use a GPU on a:\n- One (OSError: no).\n- Two.\nTo serve on the CPU, do so."
    assert launch._last_error(f"RuntimeError: Traceback\n  x\nValueError: {listed}\nMore") == listed
