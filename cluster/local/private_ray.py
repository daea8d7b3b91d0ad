"""A Ray of our own, for one run on one machine: on loopback, quiet, and with no outbound call.

Ray reads its switches when it is imported, so this module imports it late.
"""

import logging
import math
import os
import random
import signal
import socket
import subprocess
import threading
from collections.abc import Callable
from contextlib import suppress
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import psutil
from huggingface_hub import constants as hub

from warmfleet.cluster.local import keeper
from warmfleet.cluster.settings import Settings, SetupError

log = logging.getLogger(__name__)

# Above the ports of Ray's workers, and below those that the kernel hands out. One of the kernel's
# could go to any socket, Ray's own among them, in the seconds before its owner binds it.
_PORTS = range(20_000, 30_000)
_shuffled_ports = cycle(random.Random().sample(_PORTS, len(_PORTS)))
# Ray takes a process that is slow to start or to answer for a dead one. On one machine we see a
# death at once, so every such limit is set to this, which a busy machine does not reach.
PATIENCE_S = 1800
_REQUEST_TIMEOUT_S = Settings.model_fields["request_timeout_s"].default
# The Serve configs in configs/ have these too. Serve has no switch for the time that a request's
# head may take, so more lines of HAProxy's config follow the one that ends its `defaults`.
CONNECTION_SWITCHES = {
    "RAY_SERVE_HAPROXY_MAXCONN": "0",  # As many as the hard limit on open files has room for
    "RAY_SERVE_HAPROXY_TIMEOUT_CLIENT_S": "150",
    "RAY_SERVE_HAPROXY_BALANCE_ALGORITHM": (
        "leastconn\ntimeout http-request 10s\nglobal\nfd-hard-limit 65536\n"
    ),
}

end_children = keeper.end_children


def set_switches(folder: Path, request_timeout_s: float = _REQUEST_TIMEOUT_S) -> None:
    first_port = free_port()
    switches: dict[str, Any] = {
        # What must stay where it is when HOME moves.
        "HF_HOME": hub.HF_HOME,
        "XDG_CACHE_HOME": os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"),
        "TRITON_HOME": os.environ.get("TRITON_HOME", Path.home()),
        "PYTHONUSERBASE": os.environ.get("PYTHONUSERBASE", Path.home() / ".local"),
        "TMPDIR": folder,  # So that no library's files outlive the run.
        # No outbound call, and loopback only.
        "RAY_USAGE_STATS_ENABLED": 0,
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": 0,
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": os.urandom(32).hex(),
        # Serve's fast path, with its files and ports apart from any other Ray's.
        "RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": 0,
        "RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP": 0,
        "RAY_SERVE_FREEZE_GC_ON_STARTUP": 1,
        "RAY_SERVE_ENABLE_HA_PROXY": 1,
        "RAY_SERVE_HAPROXY_NBTHREAD": 1,
        "RAY_SERVE_HAPROXY_METRICS_ENABLED": 0,
        "RAY_SERVE_HAPROXY_CONFIG_FILE_LOC": folder / "haproxy.cfg",
        "RAY_SERVE_HAPROXY_SERVER_STATE_BASE": folder,
        "RAY_SERVE_HAPROXY_SERVER_STATE_FILE": folder / "haproxy.state",
        "RAY_SERVE_HAPROXY_SOCKET_PATH": folder / "haproxy.sock",
        "RAY_SERVE_HAPROXY_EXPORTER_SOCKET_PATH": folder / "exporter.sock",
        "RAY_SERVE_HAPROXY_METRICS_SOCKET_PATH": folder / "metrics.sock",
        "RAY_SERVE_HAPROXY_LOG_TARGET": folder / "no-log.sock",
        "RAY_SERVE_HAPROXY_METRICS_PORT": free_port(),
        # Serve lets processes share a port, so two clusters on one would swap requests.
        "RAY_SERVE_FALLBACK_PROXY_HTTP_PORT": free_port(),
        "RAY_SERVE_DIRECT_INGRESS_MIN_HTTP_PORT": first_port,
        "RAY_SERVE_DIRECT_INGRESS_MAX_HTTP_PORT": first_port + 1000,
        **CONNECTION_SWITCHES,
        # A change of routers starts a new HAProxy, and the old one cuts its replies after this
        # long. It may still take a request on a connection that has been idle for 90 s.
        "RAY_SERVE_HAPROXY_HARD_STOP_AFTER_S": math.ceil(request_timeout_s) + 120,
        # Else a router's port is held for as long, and routers that keep failing use up the range.
        "RAY_SERVE_PORT_QUARANTINE_S": 150,
        # At Ray's default of 15, a replica gets a 29th of the time that a busy neighbour does.
        "RAY_worker_niceness": 0,
        # The limits that a busy machine would run into. `_trim_ray` deals with the fixed ones.
        "RAY_gcs_server_port_wait_time_s": PATIENCE_S,
        "RAY_gcs_rpc_server_connect_timeout_s": PATIENCE_S,
        "RAY_gcs_rpc_server_reconnect_timeout_s": PATIENCE_S,
        "RAY_gcs_server_request_timeout_seconds": PATIENCE_S,
        "RAY_py_gcs_connect_timeout_s": PATIENCE_S,
        "RAY_raylet_start_wait_time_s": PATIENCE_S,
        "RAY_raylet_client_num_connect_attempts": PATIENCE_S,  # One a second
        "RAY_agent_register_timeout_ms": PATIENCE_S * 1000,
        "RAY_worker_register_timeout_seconds": PATIENCE_S,
        "RAY_health_check_timeout_ms": PATIENCE_S * 1000,
        "RAY_SERVE_HAPROXY_STARTUP_TIMEOUT_S": PATIENCE_S,
        "RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": PATIENCE_S,
        "RAY_SERVE_PROXY_HEALTH_CHECK_TIMEOUT_S": PATIENCE_S,
        # Nobody reads a private Ray's own metrics, and its chatter takes the workers' cores.
        "RAY_enable_metrics_collection": 0,
        "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": 60_000,
        "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": 0.3,
        # Only our own log lines, and no idle processes.
        "RAY_SERVE_LOG_TO_STDERR": 0,
        "HF_HUB_DISABLE_PROGRESS_BARS": 1,  # For replicas: this process has read it already.
        "PYTHONWARNINGS": "ignore",
        "RAY_ROTATION_MAX_BYTES": 64 << 20,  # Unless this is set, a replica's log grows for ever.
        "RAY_prestart_worker_first_driver": 0,
        "RAY_enable_worker_prestart": 0,
    }
    os.environ.update({name: str(value) for name, value in switches.items()})


def start(
    settings: Settings, host: str, folder: Path, on_death: Callable[[str], object] = print
) -> None:
    """Start Ray and Serve. If Ray dies, now or later, a thread tells `on_death` how."""
    import ray
    from ray import serve as ray_serve

    most_workers = settings.max_workers or settings.workers or 1
    (folder / "ray_bootstrap_config.yaml").write_text("{}")  # Else Ray asks cloud metadata hosts.
    os.environ["HOME"] = str(folder)
    _trim_ray(on_death)
    ray.init(
        address="local",
        num_cpus=most_workers * (settings.threads or 1),
        num_gpus=most_workers * settings.gpus_per_worker,
        object_store_memory=100 << 20,
        include_dashboard=False,
        logging_level=logging.ERROR,
        log_to_driver=False,  # `ReplicaLogs` does it.
        _temp_dir=str(folder),
        _plasma_directory=str(folder),  # In /dev/shm, a kill at the wrong moment leaves its file.
        _node_ip_address=host if _is_one_outer_address(host) else None,
    )
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # Ray has put in its own.
    ray_serve.start(
        http_options={"host": host, "port": settings.port},
        logging_config={"log_level": "ERROR"},
    )


def _trim_ray(on_death: Callable[[str], object]) -> None:
    """Change what Ray has no switch for. This rests on its internals, so its version is pinned.

    The raylet aborts unless each of its two agents, which are large Python programs, names its
    ports within 15 s. So the one that we need is given its port, and the dashboard's is left out.
    So are the dashboard and the autoscaler, which run even when there is nothing for them to do.
    """
    from ray._private import node, parameter, services, worker
    from ray.serve._private import api, client

    make_parameters, start_process = parameter.RayParams, services.start_ray_process
    ours = {"no_monitor": True, "include_log_monitor": False, "runtime_env_agent_port": free_port()}
    raylet_flags = [  # Of two like flags, the last counts.
        "--dashboard_agent_command=sh -c 'exec sleep infinity'",  # It insists on some program.
        "--dashboard_agent_listen_port=-1",  # Ray's mark for a service that is not in use
        "--metrics_agent_port=-1",
        "--metrics_export_port=-1",
    ]

    def watch(name: str, process: subprocess.Popen[bytes]) -> None:
        on_death(f"Ray has died: its {name} {keeper.describe_end(process.wait())}. See {name}.out.")

    def start_and_watch(command: list[str], name: str, **options: Any) -> Any:
        started = start_process(command + raylet_flags * (name == "raylet"), name, **options)
        if name in ("gcs_server", "raylet"):  # Ray restarts the others, or does without them.
            threading.Thread(target=watch, args=(name, started.process), daemon=True).start()
        return started

    def report(news: dict[str, Any], **_: Any) -> None:  # Such as that a replica has died
        log.warning("Ray: %s", " ".join(news["lines"]))

    for owner, name, value in (
        (worker, "print_to_stdstream", report),
        (parameter, "RayParams", lambda **theirs: make_parameters(**theirs | ours)),
        (services, "start_ray_process", start_and_watch),
        (node.Node, "start_api_server", lambda *_, **__: None),
        (api, "HTTP_PROXY_TIMEOUT", PATIENCE_S),
        (client, "HTTP_PROXY_TIMEOUT", PATIENCE_S),
    ):
        assert hasattr(owner, name), f"this version of Ray has no {name}"
        setattr(owner, name, value)


def count_cores() -> int:
    """The physical cores that this process may use, within its container's quota."""
    from ray._private.utils import get_num_cpus

    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(min(int(get_num_cpus(True)), allowed or 1, psutil.cpu_count(logical=False) or 1), 1)


def _is_one_outer_address(host: str) -> bool:
    """HAProxy reaches routers at the node's address, so that must be where they listen."""
    return host not in ("127.0.0.1", "0.0.0.0")


def free_port() -> int:
    for port in islice(_shuffled_ports, len(_PORTS)):
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise SetupError(f"No port from {_PORTS[0]} to {_PORTS[-1]} is free on 127.0.0.1.")


def count_gpus() -> int:
    from ray._private.accelerators import NvidiaGPUAcceleratorManager as Nvidia

    visible = Nvidia.get_current_process_visible_accelerator_ids()
    present = Nvidia.get_current_node_num_accelerators()
    return present if visible is None else min(len(visible), present)
