"""`warmfleet serve`: the Serve application on a private Ray, with a private Redis.

Ray reads its switches when it is imported, so this module imports it late.
"""

import json
import logging
import os
import shutil
import signal
import socket
import tempfile
import time
import urllib.request
from contextlib import suppress
from ipaddress import ip_address
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

import psutil
from huggingface_hub import constants as hub
from rich.console import Console

from warmfleet.cluster import environment, model_files, private_redis
from warmfleet.cluster.settings import Settings, SetupError

_APP_NAME = "warmfleet"
_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_console = Console(stderr=True, highlight=False, markup=False, soft_wrap=True)


def serve(
    settings: Settings, engine_factory: str | None = None, num_gpus: int | None = None
) -> None:
    """Serve until a signal comes. Benchmarks and tests may bring their own engine and GPUs."""
    host = _check_address(settings.host, settings.port)
    settings = _move_secrets_to_environment(settings)
    is_open = environment.load_keyring(settings).is_open
    if is_open and not ip_address(host).is_loopback:
        warning = f"WARNING: listening on {host} with no API key. Anyone who reaches it may use it."
        _console.print(f"{warning} Set --api-key.", style="bold red")
    folder = Path(tempfile.mkdtemp(prefix="warmfleet-", dir="/tmp"))  # Socket paths must be short.
    for number in _SIGNALS:
        signal.signal(number, signal.default_int_handler)
    try:
        _set_switches(folder)
        _start(settings, host, folder, engine_factory, num_gpus)
        _greet(host, settings.port, is_open)
        while True:
            signal.pause()
    except KeyboardInterrupt:
        _console.print("Stopping.")
    finally:
        for number in _SIGNALS:
            signal.signal(number, signal.SIG_IGN)
        _end_children()
        shutil.rmtree(folder, ignore_errors=True)


def _start(
    settings: Settings, host: str, folder: Path, engine_factory: str | None, num_gpus: int | None
) -> None:
    import ray
    from ray import serve as ray_serve

    from warmfleet.cluster import application

    logging.getLogger("ray.serve").setLevel(logging.ERROR)
    settings = _resolve(settings, num_gpus)
    _console.print(
        f"Serving {settings.model_name} in {settings.dtype} on {settings.device}: "
        f"{settings.workers} worker(s), {settings.routers} router(s)."
    )
    model_files.fetch(settings, weights=True)
    if not settings.redis:
        if server := private_redis.find_server():
            settings = settings.model_copy(update={"redis": private_redis.start(server, folder)[1]})
        else:
            _console.print("No redis-server or valkey-server on PATH: serving without an index.")
    most_workers = settings.max_workers or settings.workers or 1
    (folder / "ray_bootstrap_config.yaml").write_text("{}")  # Else Ray asks cloud metadata hosts.
    os.environ["HOME"] = str(folder)
    _console.print("Starting Ray.")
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
    _console.print("Loading the model. The first start also compiles the kernels.")
    app = application.bind(settings, engine_factory or application.ENGINE_FACTORY)
    ray_serve.run_many(
        [ray_serve.RunTarget(app, _APP_NAME)],
        wait_for_ingress_deployment_creation=False,
        wait_for_applications_running=False,
    )
    while not _is_healthy(host, settings.port):
        for deployment in ray_serve.status().applications[_APP_NAME].deployments.values():
            if "Traceback" in deployment.message or "Error:" in deployment.message:
                raise SetupError(f"Could not start: {_last_error(deployment.message)}")
        time.sleep(0.2)


def _resolve(settings: Settings, num_gpus: int | None) -> Settings:
    from ray._private.accelerators import NvidiaGPUAcceleratorManager as Nvidia

    from warmfleet.cluster import application

    if num_gpus is None:
        visible = Nvidia.get_current_process_visible_accelerator_ids()
        num_gpus = Nvidia.get_current_node_num_accelerators()
        num_gpus = num_gpus if visible is None else min(len(visible), num_gpus)
    cores = min(ray_cores(), psutil.cpu_count(logical=False) or 1)
    settings = application.resolve(settings, [{"CPU": cores, "GPU": num_gpus}])
    wanted = settings.max_workers or settings.workers or 1
    if settings.device == "cuda" and wanted > num_gpus:
        raise SetupError(f"{wanted} worker(s) need a GPU each, and this machine has {num_gpus}.")
    return settings


def ray_cores() -> int:
    """The cores that this process may use, within its container's quota."""
    from ray._private.utils import get_num_cpus

    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(min(int(get_num_cpus(True)), allowed or 1), 1)


def _set_switches(folder: Path) -> None:
    first_port = _free_port()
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
        "RAY_SERVE_HAPROXY_METRICS_PORT": _free_port(),
        "RAY_SERVE_DIRECT_INGRESS_MIN_HTTP_PORT": first_port,
        "RAY_SERVE_DIRECT_INGRESS_MAX_HTTP_PORT": min(first_port + 1000, 65535),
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


def _move_secrets_to_environment(settings: Settings) -> Settings:
    """Ray stores and logs a replica's arguments. Its environment it only inherits."""
    if settings.api_key:
        keys = [environment.read_secret(environment.API_KEYS) or "", *settings.api_key]
        os.environ[environment.API_KEYS] = "\n".join(keys)
    url = settings.redis
    if url and (password := urlsplit(url).password):
        os.environ[environment.REDIS_PASSWORD] = unquote(password)
        url = url.replace(f":{password}@", "@", 1)
    paths = {name: getattr(settings, name) for name in ("api_key_file", "record_trace")}
    paths = {name: path.expanduser().resolve() for name, path in paths.items() if path}
    return settings.model_copy(update={"api_key": [], "redis": url, **paths})


def _check_address(host: str, port: int) -> str:
    try:
        address = socket.gethostbyname(host)
        socket.create_server((address, port)).close()
    except OSError as error:
        reason = (
            "no such host" if isinstance(error, socket.gaierror) else os.strerror(error.errno or 0)
        )
        raise SetupError(
            f"Cannot listen on {host}:{port}: {reason}. See --host and --port."
        ) from None
    return address


def _is_one_outer_address(host: str) -> bool:
    """HAProxy reaches routers at the node's address, so that must be where they listen."""
    return host not in ("127.0.0.1", "0.0.0.0")


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def _url(host: str, port: int) -> str:
    return f"http://{'127.0.0.1' if host == '0.0.0.0' else host}:{port}"


def _is_healthy(host: str, port: int) -> bool:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with suppress(OSError), direct.open(f"{_url(host, port)}/health", timeout=2):
        return True
    return False


def _last_error(message: str) -> str:
    lines = [line.strip() for line in message.splitlines() if "Error: " in line]
    return lines[-1].partition("Error: ")[2] if lines else message


def _greet(host: str, port: int, is_open: bool) -> None:
    url = _url(host, port)
    body = json.dumps({"messages": [{"role": "user", "content": "Hello!"}]})
    key = "" if is_open else ' -H "Authorization: Bearer $KEY"'
    print(f"\nwarmfleet is ready at {url}/v1, with its dashboard at {url}/\n")
    print(f"  curl {url}/v1/chat/completions{key} -H 'Content-Type: application/json' -d '{body}'")
    print(flush=True)


def _end_children() -> None:
    """Nothing here outlives the run, so nothing needs a graceful end."""
    import ray

    children = psutil.Process().children(recursive=True)  # Before any is orphaned.
    ray.shutdown()
    for child in children:
        with suppress(psutil.Error):
            children += [other for other in child.children() if other not in children]
            child.kill()
    psutil.wait_procs(children, timeout=1)
