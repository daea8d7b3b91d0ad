"""The two Serve deployments. Ray places, watches and scales them; tokens bypass it, on links."""

import asyncio
import gc
import logging
import os
import pkgutil
import secrets
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from ipaddress import ip_address
from typing import Any

import ray
from ray import serve
from ray.experimental import internal_kv
from ray.serve._private import constants as serve_constants
from ray.serve._private.direct_ingress_http_util import ASGIDIReceiveProxy
from ray.serve.handle import DeploymentHandle
from ray.serve.request_router import RequestRouter

from warmfleet.cluster import environment, model_files, preflight
from warmfleet.cluster.autoscaling import pressure
from warmfleet.cluster.background import Background
from warmfleet.cluster.link.connection import Credentials
from warmfleet.cluster.link.messages import Address, Process
from warmfleet.cluster.logs import start_log
from warmfleet.cluster.model_files import KnownConfig, ModelFolder
from warmfleet.cluster.router_side.allocator import map_large_buffers
from warmfleet.cluster.router_side.fleet import Fleet
from warmfleet.cluster.settings import Settings
from warmfleet.cluster.store.client import Store
from warmfleet.cluster.store.response_store import ResponseStore
from warmfleet.cluster.worker_side import tailoring
from warmfleet.cluster.worker_side.disk.folder import cluster_folder
from warmfleet.cluster.worker_side.disk.tier import DiskConfig
from warmfleet.cluster.worker_side.worker_server import WorkerServer
from warmfleet.worker.config import EngineConfig
from warmfleet.worker.engine import Engine
from warmfleet.worker.protocol import Sampling

log = logging.getLogger(__name__)

ENGINE_FACTORY = "warmfleet.worker.build:build_engine"
_START_ERROR = b"start_error"  # A key in Ray's own store

# Serve builds `WorkerFinder` itself, so this is how it reaches the router in the same process.
address_listeners: list[Callable[[set[Address]], object]] = []


class WorkerFinder(RequestRouter):
    """Passes on the addresses of the running workers, which Serve pushes to every handle."""

    def update_replicas(self, replicas: list[Any]) -> None:
        # Serve pickles this class by value, along with any global that it names.
        from warmfleet.cluster.deployments import address_listeners

        super().update_replicas(replicas)
        for listener in address_listeners:
            listener({tuple(replica.replica_metadata["address"]) for replica in replicas})

    async def choose_replicas(
        self, candidate_replicas: list[Any], pending_request: Any = None
    ) -> Any:
        return [candidate_replicas]


class Worker:
    """A replica that loads the model and serves links. Serve restarts it if its engine stops."""

    async def __init__(  # type: ignore[misc]
        self,
        settings: Settings,
        engine_factory: str,
        known: KnownConfig | None = None,
        is_checked: bool = False,
    ) -> None:
        try:
            if engine_factory == ENGINE_FACTORY and not is_checked:  # Others may load no weights.
                await asyncio.to_thread(_check_node, settings, known)
            await self._start(settings, engine_factory, known)
        except Exception as error:  # Serve tries again, and meanwhile routers can tell why.
            log.error("A worker could not start: %s", error)
            _share(_START_ERROR, f"A worker could not start: {error}"[:4000].encode())
            raise
        _share(_START_ERROR, b"")

    async def _start(
        self, settings: Settings, engine_factory: str, known: KnownConfig | None
    ) -> None:
        self._folder = folder = await asyncio.to_thread(ModelFolder, settings, weights=True)
        process, credentials, store = _join("w", settings, folder.identity)
        model = model_files.load_config(folder.path, known)
        config = settings.engine_config(folder.path, model, _workers_on_host(settings))
        estimate = None
        if engine_factory == ENGINE_FACTORY:  # Any other may run on another device than it is told.
            config = await asyncio.to_thread(tailoring.suit_to_card, config, settings)
            estimate = partial(tailoring.estimate_rates, config)
        gpus = ",".join(map(str, ray.get_gpu_ids()))
        server = WorkerServer(process, f"cuda:{gpus}" if gpus else "cpu", credentials, store)
        build, disk = partial(_build_engine, engine_factory, config), None
        if settings.disk_cache and settings.disk_cache_gib:
            base = cluster_folder(settings.disk_cache, settings.cluster_name)
            max_bytes = int(settings.disk_cache_gib * 2**30)
            disk = DiskConfig(base, max_bytes, folder.lasting_identity, config.workers_on_host)
        await server.start(build, process.node, estimate, disk)
        self._server, self._drain_timeout_s = server, settings.drain_timeout_s
        gc.freeze()
        log.info("Worker %s is up: %s", process.id, server.capacity)

    async def __call__(self) -> None:
        """A router calls this once, since Serve starts its `WorkerFinder` at the first call."""

    async def record_replica_metadata(self) -> dict[str, Any]:
        return {"address": list(self._server.address)}

    async def record_autoscaling_stats(self) -> dict[str, float]:
        return {"pressure": pressure(self._server.load, self._server.capacity)}

    async def check_health(self) -> None:
        self._server.check_health()
        if not self._server.num_routers:
            with suppress(OSError):  # A worker that started now could do no better.
                await _restart_if_changed(self._folder)

    async def __del__(self) -> None:
        if hasattr(self, "_server"):
            await self._server.drain(self._drain_timeout_s)


@serve.ingress()
class Router:
    """A replica that serves HTTP, with a tokenizer and a `Fleet`."""

    async def __init__(  # type: ignore[misc]
        self, settings: Settings, workers: DeploymentHandle, known: KnownConfig | None = None
    ) -> None:
        # Workers import this module too, and have no use for the HTTP layer.
        from warmfleet.router.api.app import build_app
        from warmfleet.router.text.model import ServedModel

        os.environ["RAYON_NUM_THREADS"] = "1"
        map_large_buffers()
        _read_bodies_on_demand()
        self._folder = folder = ModelFolder(settings, weights=False)
        process, credentials, store = _join("r", settings, folder.identity)
        keyring = environment.load_keyring(settings)
        if keyring.is_open and not ip_address(process.node).is_loopback:
            log.warning("WARNING: no API key is set. Anyone who reaches this cluster may use it.")
        config, template = model_files.load_config(folder.path, known), settings.chat_template
        model = ServedModel.load(
            *(folder.path, settings.model_name, template, settings.tool_format, config.vocab_size),
            aliases=settings.model_aliases,
            template_kwargs=settings.default_chat_template_kwargs,
            allow_special_tokens=settings.allow_special_tokens,
        )
        max_model_len = settings.max_model_len or config.max_model_len
        self._fleet = fleet = Fleet(
            process, settings, credentials, store, max_model_len, keyring=keyring
        )
        self._tasks = Background()
        self._tasks.start(environment.follow_keys(settings, keyring))
        vault = None
        if settings.store_responses and store.configured:
            vault = ResponseStore(store, settings.response_ttl_s, settings.response_store_mib << 20)
        self._app = build_app(
            fleet, model, keyring, vault, fleet.accounts, settings.fairness, credentials.secret
        )
        loop = asyncio.get_running_loop()
        address_listeners.append(
            lambda found: loop.call_soon_threadsafe(fleet.set_addresses, found)
        )
        self._workers, self._first_call = workers, workers.remote()
        gc.freeze()  # A full collection of all that is imported would stall every stream.

    def __serve_build_asgi_app__(self) -> Any:
        return self._app

    async def check_health(self) -> None:
        self._fleet.check_health()
        self._tasks.check_health()
        if self._fleet.num_workers:
            self._fleet.start_error = ""
            return
        self._fleet.start_error = (await asyncio.to_thread(_shared, _START_ERROR)).decode()
        # Until a worker can serve the new files, this router stays up and names the cause.
        if self._fleet.is_refused:
            with suppress(OSError):
                await _restart_if_changed(self._folder)

    async def __del__(self) -> None:
        if hasattr(self, "_fleet"):
            await self._fleet.close()


async def _restart_if_changed(folder: ModelFolder) -> None:
    """Replicas that read different files cannot link. One that is left alone must read the new."""
    if await asyncio.to_thread(folder.has_changed):
        message = f"The model in {folder.path} has changed: restarting, to serve the new one."
        log.warning("%s", message)
        raise RuntimeError(message)


def _read_bodies_on_demand() -> None:
    """Serve reads every body from its socket at once, so many uploads would hog the event loop.

    With a bounded queue it waits for the router, unless it feeds that queue from another thread.
    """
    if not serve_constants.RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD:

        def bounded_queue(proxy: Any) -> Any:
            proxy._queue = proxy._queue or asyncio.Queue(1)
            return proxy._queue

        ASGIDIReceiveProxy.queue = property(bounded_queue)  # type: ignore[method-assign,assignment]


def _build_engine(engine_factory: str, config: EngineConfig) -> Engine:
    engine: Engine = pkgutil.resolve_name(engine_factory)(config)
    # The first grammar loads the tokenizer, which holds the GIL. Let that not be a caller's.
    engine.runner.ready(Sampling(1, grammar='start: "a"'))
    return engine


def _check_node(settings: Settings, known: KnownConfig | None) -> None:
    gpus = None
    if settings.device == "cuda":  # Ray shows a worker only its own GPUs, of the machine's.
        num_gpus = int(_node_resources().get("GPU", 0))
        gpus = preflight.check_gpus(settings.gpus_per_worker)._replace(num_gpus=num_gpus)
    preflight.check_model(settings, gpus, known)


def _join(letter: str, settings: Settings, identity: str) -> tuple[Process, Credentials, Store]:
    """Take a new id, and gather what a member of the cluster needs."""
    process = Process(
        f"{letter}-{secrets.token_hex(6)}", os.getpid(), ray.util.get_node_ip_address()
    )
    start_log(settings)
    head_node = str(ray.get_runtime_context().gcs_address).rpartition(":")[0]
    url = settings.redis and settings.redis.replace("{head}", head_node)
    store = Store(url, environment.read_secret(environment.REDIS_PASSWORD), settings.cluster_name)
    return process, Credentials(_cluster_secret(), identity), store


def _cluster_secret() -> bytes:
    """The operator's, or else one that the first replica draws and Ray's own store keeps."""
    if secret := environment.read_secret(environment.CLUSTER_SECRET):
        return secret.encode()
    _share(b"secret", secrets.token_bytes(32), overwrite=False)
    return _shared(b"secret")


def _share(key: bytes, value: bytes, overwrite: bool = True) -> None:
    internal_kv._internal_kv_put(key, value, overwrite, namespace=b"warmfleet")


def _shared(key: bytes) -> bytes:
    return internal_kv._internal_kv_get(key, namespace=b"warmfleet") or b""


def _node_resources() -> dict[str, float]:
    node_id = ray.get_runtime_context().get_node_id()
    return next(node["Resources"] for node in ray.nodes() if node["NodeID"] == node_id)


def _workers_on_host(settings: Settings) -> int:
    resources = _node_resources()
    room = (
        resources["GPU"] // settings.gpus_per_worker
        if settings.device == "cuda"
        else resources["CPU"] // (settings.threads or 1)
    )
    return max(min(int(room), settings.max_workers or settings.workers or 1), 1)
