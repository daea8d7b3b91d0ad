"""`warmfleet serve`: the Serve application on a private Ray, with a private Redis.

Ray reads its switches when it is imported, so this module imports it late.
"""

import json
import logging
import os
import re
import signal
import socket
import threading
import time
import urllib.request
from contextlib import suppress
from ipaddress import ip_address
from pathlib import Path
from typing import NoReturn
from urllib.parse import unquote, urlsplit

import psutil

from warmfleet.cluster import environment, logs, model_files, preflight
from warmfleet.cluster.local import keeper, private_ray, private_redis
from warmfleet.cluster.local.private_redis import DataFolder
from warmfleet.cluster.local.replica_logs import ReplicaLogs
from warmfleet.cluster.settings import Settings, SetupError
from warmfleet.cluster.worker_side.disk.folder import cluster_folder, make_private
from warmfleet.worker.runner.survey import survey_machine

log = logging.getLogger(__name__)

_APP_NAME = "warmfleet"


def serve(
    settings: Settings, engine_factory: str | None = None, num_gpus: int | None = None
) -> None:
    """Serve until a signal comes. Benchmarks and tests may bring their own engine and GPUs."""
    logs.start_log(settings)
    data = _claim_ledger_dir(settings)  # First, since a server that is stopping also has the port.
    host = _check_address(settings.host, settings.port)
    settings = _move_secrets_to_environment(settings)
    settings = _check_disk_cache(settings)
    has_state = bool(data or settings.disk_cache)  # Its replicas are then stopped in good order.
    is_open = environment.load_keyring(settings).is_open
    if is_open and not ip_address(host).is_loopback:
        warning = f"WARNING: listening on {host} with no API key. Anyone who reaches it may use it."
        log.warning("%s Set --api-key.", warning)

    def job(folder: Path, fail: keeper.Fail) -> NoReturn:
        replica_logs = ReplicaLogs(folder / keeper.LOGS, settings.log_format == "json")
        threading.Thread(target=replica_logs.follow, daemon=True).start()
        try:
            private_ray.set_switches(folder, settings.request_timeout_s)
            if has_state:  # Else a router that is told to end first waits 30 s for late requests.
                os.environ["RAY_SERVE_DIRECT_INGRESS_MIN_DRAINING_PERIOD_S"] = "0"
            _start(settings, host, folder, data, engine_factory, num_gpus, fail)
        except SetupError as error:
            fail(str(error))

        def stop(*_: object) -> NoReturn:
            try:
                if has_state:
                    log.info("Saving the %s.", "ledger" if data else "disk cache")
                    _stop_replicas()
                if data:
                    private_redis.close_file(folder)
                replica_logs.forward()
            except Exception:
                log.exception("The stop was not clean.")
            os._exit(0)

        signal.signal(keeper.STOP_SIGNAL, stop)
        _greet(host, settings.port, is_open)
        while True:
            signal.pause()

    if failure := keeper.run(job):
        where = f"\nThe logs are kept in {failure.logs}" if failure.logs else ""
        raise SetupError(failure.message + where)
    log.info("Stopped.")


def _claim_ledger_dir(settings: Settings) -> DataFolder | None:
    if not settings.ledger_dir:
        return None
    if settings.redis:
        raise SetupError("With --redis, the ledger is kept in that Redis. Leave out --ledger-dir.")
    if not private_redis.find_server():
        raise SetupError("--ledger-dir needs redis-server or valkey-server, and PATH has neither.")
    return private_redis.claim(settings.ledger_dir, log.warning)


def _check_disk_cache(settings: Settings) -> Settings:
    """A worker would only log a folder that it cannot use. The private Ray has another HOME."""
    if not settings.disk_cache:
        return settings
    try:
        directory = settings.disk_cache.expanduser().absolute()
        make_private(cluster_folder(directory, settings.cluster_name))
    except (OSError, RuntimeError, ValueError) as error:
        raise SetupError(f"Cannot keep the disk cache in {settings.disk_cache}: {error}") from None
    return settings.model_copy(update={"disk_cache": directory})


def _stop_replicas() -> None:
    """Cut the running replies, and wait for the routers' and the workers' last writes."""
    from ray import serve as ray_serve

    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            if process.name() == "haproxy":
                process.kill()
    ray_serve.delete(_APP_NAME, _blocking=False)
    deadline_s = time.monotonic() + keeper.GRACE_S - 3
    while _APP_NAME in ray_serve.status().applications:
        if time.monotonic() > deadline_s:
            log.warning("A replica has not ended, so its last writes may be lost.")
            break
        time.sleep(0.1)


def _start(
    settings: Settings,
    host: str,
    folder: Path,
    data: DataFolder | None,
    engine_factory: str | None,
    num_gpus: int | None,
    fail: keeper.Fail,
) -> None:
    gpus = None
    if not engine_factory and _wants_gpus(settings):  # Any other engine may need no real GPU.
        workers = settings.max_workers or settings.workers
        gpus = preflight.check_gpus(workers and workers * settings.tensor_parallel_size)

    from ray import serve as ray_serve

    from warmfleet.cluster import application

    logging.getLogger("ray.serve").setLevel(logging.ERROR)
    if num_gpus is None:
        num_gpus = private_ray.count_gpus() if engine_factory else gpus.num_gpus if gpus else 0
    settings = _resolve(settings, num_gpus)
    if not engine_factory:
        preflight.check_model(settings, gpus, num_workers=settings.workers or 1)
    log.info("%s", _describe(settings))
    model_files.fetch(settings, weights=True)
    if not settings.redis:
        settings = settings.model_copy(update={"redis": _start_redis(folder, data)})
    log.info("Starting Ray.")
    try:
        private_ray.start(settings, host, folder, fail)
    except Exception as error:  # Ray's timeouts are of no particular class.
        raise SetupError(f"Ray did not start: {_last_error(str(error))}") from None
    log.info("Loading the model. The first start also compiles the kernels.")
    app = application.bind(settings, engine_factory or application.ENGINE_FACTORY, is_checked=True)
    ray_serve.run_many(
        [ray_serve.RunTarget(app, _APP_NAME)],
        wait_for_ingress_deployment_creation=False,
        wait_for_applications_running=False,
    )
    while True:
        status = ray_serve.status().applications[_APP_NAME]
        # Each earlier ask would be a refusal in the log.
        if status.status == "RUNNING" and _is_healthy(host, settings.port):
            return
        for deployment in status.deployments.values():
            if "Traceback" in deployment.message or "Error:" in deployment.message:
                raise SetupError(f"Could not start: {_last_error(deployment.message)}")
        time.sleep(0.5)


def _wants_gpus(settings: Settings) -> bool:
    """`auto` wants any card that is meant for it, so that a broken one is not passed over."""
    if settings.device != "auto":
        return settings.device == "cuda"
    survey = survey_machine()
    if survey and survey.withheld:
        log.warning("This machine's GPU is left unused. %s", survey.withheld)
    return survey is not None and not survey.withheld


def _start_redis(folder: Path, data: DataFolder | None) -> str | None:
    if not (server := private_redis.find_server()):
        log.warning("No redis-server or valkey-server on PATH: serving without an index.")
        return None
    process, url = private_redis.start(server, folder, data)
    arguments = (process, server, folder, log.warning, data)
    threading.Thread(target=private_redis.keep_running, args=arguments, daemon=True).start()
    return url


def _resolve(settings: Settings, num_gpus: int) -> Settings:
    from warmfleet.cluster import application

    cores = private_ray.count_cores()
    settings = application.resolve(settings, [{"CPU": cores, "GPU": num_gpus}])
    wanted = settings.max_workers or settings.workers or 1
    if wanted * settings.gpus_per_worker > num_gpus:
        each = f"{settings.gpus_per_worker} GPUs" if settings.gpus_per_worker > 1 else "a GPU"
        raise SetupError(f"{wanted} worker(s) need {each} each, and this machine has {num_gpus}.")
    return settings


def _describe(settings: Settings) -> str:
    form = [f"{settings.quantization} weights"] if settings.quantization else []
    form += ["an FP8 cache"] if settings.kv_cache_dtype == "fp8" else []
    extras = f", with {' and '.join(form)}," if form else ""
    split = settings.tensor_parallel_size
    ranks = f" of {split} ranks" if split > 1 else ""
    return (
        f"Serving {settings.model_name} in {settings.dtype}{extras} on {settings.device}: "
        f"{settings.workers} worker(s){ranks}, {settings.routers} router(s)."
    )


def _move_secrets_to_environment(settings: Settings) -> Settings:
    """Ray stores and logs a replica's arguments. Its environment it only inherits."""
    paths = {name: getattr(settings, name) for name in ("api_key_file", "record_trace")}
    key_file = f"{environment.API_KEYS}_FILE"
    if not (paths["api_key_file"] or os.environ.get(environment.API_KEYS, "").strip()):
        # Routers follow this file as it changes, so its keys must not be copied below.
        paths["api_key_file"] = os.environ.pop(key_file, None)
    if settings.api_key:
        keys = [environment.read_secret(environment.API_KEYS) or "", *settings.api_key]
        os.environ[environment.API_KEYS] = "\n".join(keys)
    url = settings.redis
    if url and (password := urlsplit(url).password):
        os.environ[environment.REDIS_PASSWORD] = unquote(password)
        url = url.replace(f":{password}@", "@", 1)
    # A link is not resolved, since an operator may later point it at a new file.
    paths = {name: Path(path).expanduser().absolute() for name, path in paths.items() if path}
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


def _url(host: str, port: int) -> str:
    return f"http://{'127.0.0.1' if host == '0.0.0.0' else host}:{port}"


def _is_healthy(host: str, port: int) -> bool:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with suppress(OSError), direct.open(f"{_url(host, port)}/health", timeout=60):
        return True
    return False


def _last_error(message: str) -> str:
    """The text of a traceback's last exception, with the list of problems that it may go on to."""
    errors = re.findall(r"Error: (.*(?:(?:\n- .*)+\n.*)?)", message)
    return errors[-1].strip() if errors else message


def _greet(host: str, port: int, is_open: bool) -> None:
    url = _url(host, port)
    body = json.dumps({"messages": [{"role": "user", "content": "Hello!"}]})
    key = "" if is_open else ' -H "Authorization: Bearer $KEY"'
    print(f"\nwarmfleet is ready at {url}/v1, with its dashboard at {url}/\n")
    print(f"  curl {url}/v1/chat/completions{key} -H 'Content-Type: application/json' -d '{body}'")
    print(flush=True)
