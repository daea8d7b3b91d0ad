"""The real HAProxy, on the config that Serve writes from our switches, with a fast clock."""

import asyncio
import os
import re
import resource
import runpy
import socket
import subprocess
import time
from contextlib import suppress
from unittest import mock

import pytest
import yaml
from aiohttp import web
from aiohttp.test_utils import RawTestServer
from ray.serve._private import constants, haproxy
from ray.serve.config import HTTPOptions

from tests.harness import ROOT
from warmfleet.cluster import deployments
from warmfleet.cluster.local.private_ray import CONNECTION_SWITCHES, free_port
from warmfleet.router.api.limits import MAX_UPLOAD_S

# The config's timeouts, and the milliseconds that stand for them here
FASTER = {"http-request 10s": 600, "http-keep-alive 90s": 800, "client 150s": 1000}
GET = b"GET /%s HTTP/1.1\r\nHost: x\r\n\r\n"
POST = b"POST /%s HTTP/1.1\r\nHost: x\r\nContent-Length: 8\r\n\r\n"


@pytest.mark.parametrize("name", ["serve-cpu.yaml", "serve-gpu.yaml", "rayservice.yaml"])
def test_every_shipped_config_has_the_switches_of_warmfleet_serve(name):
    config = next(yaml.safe_load_all((ROOT / "configs" / name).read_text()))
    if cluster := config.get("spec", {}).get("rayClusterConfig"):
        groups = [cluster["headGroupSpec"], *cluster["workerGroupSpecs"]]
        rows = [group["template"]["spec"]["containers"][0]["env"] for group in groups]
        found = [{row["name"]: row["value"] for row in env} for env in rows]
    else:
        found = [config["controller_options"]["runtime_env"]["env_vars"]]
    assert all(CONNECTION_SWITCHES.items() <= switches.items() for switches in found)


def write_config(folder, port, backend_port):
    with mock.patch.dict(os.environ, CONNECTION_SWITCHES):  # Ray reads them as it is imported.
        seen = runpy.run_path(constants.__file__)
    config = haproxy.HAProxyConfig(
        **{
            name: seen[f"RAY_SERVE_HAPROXY_{name.upper()}"]
            for name in ("maxconn", "timeout_client_s", "balance_algorithm")
        },
        http_options=HTTPOptions(port=port),
        socket_path=f"{folder}/admin.sock",
        exporter_socket_path=f"{folder}/exporter.sock",
        metrics_auth_required=True,
        metrics_enabled=False,
        enable_hap_optimization=False,
        log_target="/dev/null",
    )
    assert config.timeout_client_s > MAX_UPLOAD_S  # So a stalled upload gets the router's 408.
    servers = [haproxy.ServerConfig("router", "127.0.0.1", backend_port)]
    backends = {"app": haproxy.BackendConfig("app", "/", servers=servers)}
    path = folder / "haproxy.cfg"
    haproxy.HAProxyApi(config, backends, str(path))._generate_config_file_internal()
    text = path.read_text()
    for timeout, milliseconds in FASTER.items():
        assert f"timeout {timeout}" in text
        text = text.replace(timeout, f"{timeout.split()[0]} {milliseconds}ms")
    path.write_text(text)
    return path


async def answer(request):
    response = web.StreamResponse(headers={"Content-Length": "4"})
    if request.path == "/upload":
        await request.read()
    await asyncio.sleep(1.5 * (request.path == "/wait"))
    await response.prepare(request)
    await asyncio.sleep(1.5 * (request.path == "/stream"))
    await response.write_eof(b"done")
    return response


@pytest.fixture
async def proxy(tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("ha"), free_port()
    async with RawTestServer(answer) as server:
        command = [
            haproxy.get_haproxy_binary(),
            "-db",
            "-f",
            write_config(folder, port, server.port),
        ]
        # A login's soft limit, which HAProxy must raise by itself
        with subprocess.Popen(["prlimit", "--nofile=1024:", *command]) as process:
            try:
                while not (info := ask_admin(folder / "admin.sock")):
                    assert process.poll() is None
                    time.sleep(0.02)
                yield port, info
            finally:
                process.kill()


def ask_admin(path):
    with suppress(OSError), socket.socket(socket.AF_UNIX) as admin:
        admin.connect(str(path))
        admin.sendall(b"show info\n")
        return admin.makefile().read()


async def talk(port, *parts):
    """Send a part every 0.2 s, and return all that came back once the proxy has hung up."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    reading = asyncio.create_task(reader.read())
    for part in parts:
        if not reading.done():
            writer.write(part)
            await asyncio.sleep(0.2)
    try:
        return await asyncio.wait_for(reading, 20)
    finally:
        writer.close()


async def test_silent_connections_are_dropped_and_slow_exchanges_are_not(proxy):
    port, info = proxy
    num_files = min(resource.getrlimit(resource.RLIMIT_NOFILE)[1], 65536)
    assert int(re.search(r"Maxconn: (\d+)", info)[1]) == pytest.approx(num_files / 2.5, rel=0.02)
    unfinished = [[], [GET[:5]], [GET[:5], *[b"a"] * 20, GET[7:]]]
    answered = [
        [GET % b"idle"],
        [POST % b"unread", b"half"],
        [POST % b"upload", *[b"a"] * 8],
        [GET % b"wait"],
        [GET % b"stream"],
    ]
    replies = await asyncio.gather(*(talk(port, *parts) for parts in unfinished + answered))
    assert [reply[9:12] for reply in replies] == [b"408"] * 3 + [b"200"] * 5
    assert all(reply.endswith(b"done") for reply in replies[3:])


async def test_serve_reads_a_body_no_further_than_the_router_has_asked(monkeypatch):
    proxy_class, num_read = deployments.ASGIDIReceiveProxy, 0
    monkeypatch.setattr(proxy_class, "queue", proxy_class.queue)  # So that it is put back.
    name = "RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD"
    monkeypatch.setattr(deployments.serve_constants, name, False)
    deployments._read_bodies_on_demand()

    async def receive():
        nonlocal num_read
        num_read += 1
        return {"type": "http.request" if num_read < 100 else "http.disconnect"}

    proxy = proxy_class({"type": "http"}, receive, asyncio.get_running_loop())
    fetching = proxy.fetch_until_disconnect_task()
    await asyncio.sleep(0.01)
    assert num_read == 2
    assert [(await proxy())["type"] for _ in range(100)][-1] == "http.disconnect"
    await fetching
