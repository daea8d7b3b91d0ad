"""Refuses a machine or a model that workers could not use, before any weight is downloaded.

Whoever is about to download the weights checks first: `warmfleet serve` for its one machine, and
under `serve deploy` each worker for its own. The judgement is `worker.runner`'s. Most of that
imports torch, which routers do without, so it is imported late.
"""

import json
import logging
import platform
import subprocess
import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING

from warmfleet.cluster import model_files
from warmfleet.cluster.model_files import KnownConfig
from warmfleet.cluster.settings import Settings, SetupError
from warmfleet.worker.model.config import ModelConfig
from warmfleet.worker.runner import needs
from warmfleet.worker.runner.survey import Survey

if TYPE_CHECKING:
    from warmfleet.worker.runner.fit import Room

_MEASURE_GPUS = """
import json
from warmfleet.worker.runner.fit import measure_gpus
try:
    print(json.dumps(measure_gpus({count})))
except ValueError as error:
    print(json.dumps(str(error)))
"""
MEASURE_TIMEOUT_S = 600  # The first import of torch from a cold disk can take minutes.


def check_split(config: ModelConfig, count: int) -> None:
    """Raise ValueError unless so many ranks divide the model. This needs no look at the machine."""
    if count > 1:
        from warmfleet.worker.model.census import Form, take_census
        from warmfleet.worker.model.split import Rank

        take_census(config, None, Form(rank=Rank(0, count)))


def check_gpus(count: int | None) -> "Room":
    """Raise SetupError unless the first `count` GPUs, or all, can be used. Return the least room.

    Asking takes some of each GPU's memory for as long as the process lives, so another one asks.
    """
    command = [sys.executable, "-P", "-c", _MEASURE_GPUS.format(count=count)]
    try:
        result = subprocess.run(command, capture_output=True, timeout=MEASURE_TIMEOUT_S, check=True)
    except subprocess.TimeoutExpired:
        cause = f"got no answer in {MEASURE_TIMEOUT_S} s"
    except subprocess.CalledProcessError as error:
        last_words = error.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        cause = f"failed ({last_words or f'status {error.returncode}'})"
    else:
        answer = json.loads(result.stdout.splitlines()[-1])
        if isinstance(answer, str):
            raise SetupError(answer)
        from warmfleet.worker.runner.fit import Room

        return Room(*answer)
    problem = f"A look at the GPUs {cause}. See that `nvidia-smi` works, and reinstall torch."
    raise SetupError(needs.report(platform.node(), [problem]))


def check_model(
    settings: Settings, gpus: "Room | None", known: KnownConfig | None = None, num_workers: int = 1
) -> None:
    """Raise SetupError unless the model fits these GPUs, or else `num_workers` fit the host."""
    from warmfleet.worker.runner.fit import check_fit, measure_room

    folder = model_files.fetch(settings, weights=False)
    model = model_files.load_config(folder, known)
    room = gpus or measure_room("cpu")._replace(num_workers=num_workers)
    try:
        check_fit(settings.engine_config(folder, model, room.num_workers), model, room)
    except ValueError as error:
        raise SetupError(f"Cannot serve {settings.model}: {error}.") from None


def check_uncounted(surveys: Iterable[Survey]) -> None:
    """Ray counts no GPU on these machines, though they have cards. Refuse if a driver is why."""
    reports = []
    for survey in surveys:
        if survey.withheld or survey.driver_works:
            reason = survey.withheld or "See `ray start --num-gpus`."
            logging.getLogger(__name__).warning("The GPU of %s is unused. %s", survey.host, reason)
        else:
            reports.append(needs.report(survey.host, survey.problems))
    if reports:
        raise SetupError("\n".join(reports[:3]))
