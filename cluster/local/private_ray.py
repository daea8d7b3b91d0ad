"""A Ray of our own, for one run on one machine: on loopback, quiet, and with no outbound call.

Ray reads its switches when it is imported, so this module imports it late.
"""

import logging
import os
import random
import signal
import socket
from contextlib import suppress
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import psutil
from huggingface_hub import constants as hub

from warmfleet.cluster.settings import Settings, SetupError

# Above the ports of Ray's workers, and below those that the kernel hands out. One of the kernel's
# could go to any socket, Ray's own among them, in the seconds before its owner binds it.
_PORTS = range(20_000, 30_000)
_shuffled_ports = cycle(random.Random().sample(_PORTS, len(_PORTS)))


def set_switches(folder: Path) -> None:
    first_port = free_port()
    switches: dict[str, Any] = {
        # What must stay where it is when HOME moves.
        "HF_HOME": hub.HF_HOME,
        "XDG_CACHE_HOME": os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"),
        "TRITON_HOME": os.environ.get("TRITON_HOME", Path.home()),
        "PYTHONUSERBASE": os.environ.get("PYTHONUSERBASE", Path.home() / ".local"),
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
        # A busy machine starts slowly, and Serve would give up on its proxy.
        "RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": 60,
        "RAY_SERVE_PROXY_HEALTH_CHECK_TIMEOUT_S": 60,
        # Nobody reads a private Ray's own metrics, and its chatter takes the workers' cores.
        "RAY_enable_metrics_collection": 0,
        "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": 60_000,
        "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": 0.3,
        # Only our own log lines, and no idle processes.
        "RAY_SERVE_LOG_TO_STDERR": 0,
        "RAY_DISABLE_WORKER_LOG_PREFIX": 1,
        "HF_HUB_DISABLE_PROGRESS_BARS": 1,  # For replicas: this process has read it already.
        "PYTHONWARNINGS": "ignore",
        "RAY_DEDUP_LOGS": 0,
        "RAY_prestart_worker_first_driver": 0,
        "RAY_enable_worker_prestart": 0,
    }
    os.environ.update({name: str(value) for name, value in switches.items()})


def start(settings: Settings, host: str, folder: Path) -> None:
    import ray
    from ray import serve as ray_serve

    most_workers = settings.max_workers or settings.workers or 1
    (folder / "ray_bootstrap_config.yaml").write_text("{}")  # Else Ray asks cloud metadata hosts.
    os.environ["HOME"] = str(folder)
    ray.init(
        address="local",
        num_cpus=most_workers * (settings.threads or 1),
        num_gpus=most_workers if settings.device == "cuda" else 0,
        object_store_memory=100 << 20,
        include_dashboard=False,
        logging_level=logging.ERROR,
        _temp_dir=str(folder),
        _node_ip_address=host if _is_one_outer_address(host) else None,
    )
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Ray has put in its own.
    ray_serve.start(
        http_options={"host": host, "port": settings.port},
        logging_config={"log_level": "ERROR"},
    )


def end_children() -> None:
    """Nothing here outlives the run, so nothing needs a graceful end."""
    import ray

    children = psutil.Process().children(recursive=True)  # Before any is orphaned.
    ray.shutdown()
    for child in children:
        with suppress(psutil.Error):
            children += [other for other in child.children() if other not in children]
            child.kill()
    psutil.wait_procs(children, timeout=1)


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
