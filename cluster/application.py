"""The Serve application, for `serve deploy` and for `warmfleet serve` alike."""

import logging
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import ray
from ray import serve
from ray.serve.config import AutoscalingConfig, AutoscalingPolicy

from warmfleet.cluster import environment, fixed_size, model_files, preflight
from warmfleet.cluster.deployments import ENGINE_FACTORY, Router, Worker, WorkerFinder
from warmfleet.cluster.settings import CPU_MODEL, GPU_MODEL, Settings, SetupError, parse_settings
from warmfleet.worker.runner.survey import Survey, survey_machine

_SURVEY_TIMEOUT_S = 60
# Each node's "CPU" and "GPU", as Ray counts them.
Nodes = Sequence[Mapping[str, float]]


def build(args: dict[str, Any]) -> serve.Application:
    """The `import_path` of a Serve config."""
    settings = parse_settings(args)
    if settings.api_key or urlsplit(settings.redis or "").password:
        raise SetupError(
            "Ray shows a Serve config to anyone who may ask, so it takes no secret. Set "
            f"{environment.API_KEYS} and {environment.REDIS_PASSWORD} on the nodes instead."
        )
    if settings.ledger_dir:
        raise SetupError(
            "ledger_dir is for `warmfleet serve`, which runs a Redis of its own. "
            "A cluster keeps its ledger in the Redis that `redis` names."
        )
    if not settings.redis:
        logging.getLogger(__name__).warning("No `redis` is set: routers will share no index.")
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    if settings.device != "cpu" and not any(node.get("GPU") for node in nodes):
        preflight.check_uncounted(_survey_nodes())
    settings = resolve(settings, nodes)
    if _scales(settings):
        _check_fixed_size(args, settings.workers or 1, settings.max_workers or 1)
    return bind(settings)


def resolve(settings: Settings, nodes: Nodes) -> Settings:
    """Fill in what depends on the hardware and the model, so that all replicas agree on it."""
    gpus, split = [int(node.get("GPU", 0)) for node in nodes], settings.tensor_parallel_size
    device = settings.device if settings.device != "auto" else "cuda" if any(gpus) else "cpu"
    if device == "cuda" and 0 < (most := max(gpus, default=0)) < split:
        raise SetupError(
            f"--tensor-parallel-size {split} needs as many GPUs in one machine, "
            f"and the most that one has is {most}."
        )
    room = sum(count // split for count in gpus) if device == "cuda" else 0
    workers = settings.workers or room or 1
    workers = min(workers, settings.max_workers or workers)
    cores = [int(node["CPU"]) for node in nodes if node.get("CPU")] or [1]
    workers_a_node = math.ceil((settings.max_workers or workers) / len(cores))
    model = settings.model or (GPU_MODEL if device == "cuda" else CPU_MODEL)
    settings = settings.model_copy(update={"model": model})
    folder = model_files.fetch(settings, weights=False)
    config = model_files.load_config(folder)
    if (settings.max_model_len or 0) > config.max_model_len:
        raise SetupError(f"max_model_len is above the model's own limit of {config.max_model_len}.")
    try:
        config.limited_to(settings.max_model_len)
        preflight.check_split(config, split)
    except ValueError as error:
        raise SetupError(f"Cannot serve {model}: {error}.") from None
    is_folder, template = model_files.is_folder(model), settings.chat_template
    saved = config.scheme.name if config.scheme else None
    filled = {
        "model": str(folder) if is_folder else model,
        "revision": None if is_folder else folder.name,
        "served_model_name": settings.model_name,
        "chat_template": template and _read_template(template),
        "device": device,
        "dtype": model_files.choose_dtype(folder, device, bool(saved or settings.quantization))
        if settings.dtype == "auto"
        else settings.dtype,
        "quantization": model_files.choose_quantization(saved, settings.quantization),
        "workers": workers,
        "threads": settings.threads or max(min(cores) // workers_a_node, 1),
    }
    return settings.model_copy(update=filled)


def bind(
    settings: Settings, engine_factory: str = ENGINE_FACTORY, *, is_checked: bool = False
) -> serve.Application:
    """Describe the deployments. `engine_factory` names a function from EngineConfig to Engine.

    `is_checked` says that the caller has taken the workers' machine through `preflight`.
    """
    num_gpus = settings.gpus_per_worker
    common: dict[str, Any] = {
        "health_check_period_s": 2,
        "health_check_timeout_s": 10,
        "graceful_shutdown_wait_loop_s": 0.1,
        "logging_config": {"enable_access_log": False},
    }
    worker = serve.deployment(
        Worker,
        **common,
        **_scale(settings),
        ray_actor_options={"num_cpus": 0 if num_gpus else settings.threads, "num_gpus": num_gpus},
        graceful_shutdown_timeout_s=settings.drain_timeout_s + 30,  # The rest is for its cache.
        request_router_config={"request_router_class": WorkerFinder},
    )
    router = serve.deployment(
        Router,
        **common,
        num_replicas=settings.routers,
        ray_actor_options={"num_cpus": 0},
        max_ongoing_requests=1_000_000,  # The router bounds its own queues, and answers 429.
        max_surge_percent=100,
        graceful_shutdown_timeout_s=settings.request_timeout_s,
    )
    known = model_files.know_config(model_files.fetch(settings, weights=False))
    return router.bind(settings, worker.bind(settings, engine_factory, known, is_checked), known)


def _survey_nodes() -> list[Survey]:
    """Those of the nodes that have a card. One that dies or hangs meanwhile is left out."""
    task = ray.remote(num_cpus=0, max_retries=0, max_calls=1)(survey_machine)
    asked = [
        task.options(label_selector={"ray.io/node-id": node["NodeID"]}).remote()
        for node in ray.nodes()
        if node["Alive"]
    ]
    answered, silent = ray.wait(asked, num_returns=len(asked), timeout=_SURVEY_TIMEOUT_S)
    for answer in silent:
        ray.cancel(answer, force=True)
    surveys = []
    for answer in answered:
        with suppress(ray.exceptions.RayError):
            surveys.append(ray.get(answer))
    return [survey for survey in surveys if survey]


def _check_fixed_size(args: dict[str, Any], least: int, most: int) -> None:
    with suppress(ValueError):  # `serve run` builds the application before it starts Serve.
        for config in ray.get(fixed_size.ask_for_configs()).values():
            size = fixed_size.asked_for(config) if config.args == args else None
            if size is not None and (problem := fixed_size.misfit(size, least, most)):
                raise SetupError(problem)


def _scales(settings: Settings) -> bool:
    return settings.max_workers not in (None, settings.workers)


def _scale(settings: Settings) -> dict[str, Any]:
    if not _scales(settings):
        return {"num_replicas": settings.workers}
    config = AutoscalingConfig(
        min_replicas=settings.workers or 1,
        max_replicas=settings.max_workers or 1,
        metrics_interval_s=1,
        look_back_period_s=10,
        upscale_delay_s=10,
        downscale_delay_s=settings.scale_down_delay_s,
        policy=AutoscalingPolicy(policy_function="warmfleet.cluster.fixed_size:SizePolicy"),
    )
    return {"autoscaling_config": config}


def _read_template(template: str) -> str:
    """Routers may run on other machines, so they get the text."""
    if "{%" in template or "{{" in template:
        return template
    try:
        return Path(template).expanduser().read_text("utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise SetupError(f"Cannot read the chat template: {error}") from None
