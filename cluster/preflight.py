"""Refuses a model that its workers could not load, before any weight is downloaded.

The judgement is `worker.runner.fit`'s. It imports torch, which routers do without, so it is
imported late.
"""

import subprocess
import sys
from typing import TYPE_CHECKING

from warmfleet.cluster import model_files
from warmfleet.cluster.model_files import KnownConfig
from warmfleet.cluster.settings import Settings, SetupError
from warmfleet.worker.model.config import ModelConfig

if TYPE_CHECKING:
    from warmfleet.worker.runner.fit import Room

_MEASURE_GPU = "import torch; print(*torch.cuda.mem_get_info())"
_MEASURE_TIMEOUT_S = 120


def check_split(config: ModelConfig, count: int) -> None:
    """Raise ValueError unless so many ranks divide the model. This needs no look at the machine."""
    if count > 1:
        from warmfleet.worker.model.census import Form, take_census
        from warmfleet.worker.model.split import Rank

        take_census(config, None, Form(rank=Rank(0, count)))


def check_in_worker(settings: Settings, known: KnownConfig | None, num_gpus: int) -> None:
    """Ray shows a worker only its own GPUs, so `num_gpus` says how many its machine has."""
    from warmfleet.worker.runner.fit import measure_room

    _check(settings, known, measure_room(settings.device)._replace(num_gpus=num_gpus))


def check_on_one_machine(settings: Settings, num_gpus: int) -> None:
    """For `warmfleet serve`, which downloads the weights before it starts any worker."""
    from warmfleet.worker.runner.fit import Room, measure_room

    if settings.device == "cpu":
        _check(settings, None, measure_room("cpu")._replace(num_workers=settings.workers or 1))
    elif sizes := _measure_gpu():
        free, total = sizes
        _check(settings, None, Room(free, total, num_gpus))


def _check(settings: Settings, known: KnownConfig | None, room: "Room") -> None:
    from warmfleet.worker.runner.fit import check_fit

    folder = model_files.fetch(settings, weights=False)
    model = model_files.load_config(folder, known)
    try:
        check_fit(settings.engine_config(folder, model, room.num_workers), model, room)
    except ValueError as error:
        raise SetupError(f"Cannot serve {settings.model}: {error}.") from None


def _measure_gpu() -> list[int]:
    """Asking takes some of the GPU's memory for as long as the process lives, so another one asks.

    If it cannot, neither can a worker, which will say why.
    """
    command = [sys.executable, "-P", "-c", _MEASURE_GPU]
    try:
        result = subprocess.run(
            command, capture_output=True, timeout=_MEASURE_TIMEOUT_S, check=True
        )
        return [int(word) for word in result.stdout.split()[-2:]]
    except (subprocess.SubprocessError, ValueError):
        return []
