"""What a worker works out from its own device: the size of its steps, and its likely rates.

Routers import the deployments too, and do without torch, so that is imported late.
"""

from dataclasses import replace
from typing import TYPE_CHECKING, cast

from warmfleet.cluster.settings import Settings
from warmfleet.router.routing.rules import RateEstimate
from warmfleet.worker.config import EngineConfig
from warmfleet.worker.engine import Engine

if TYPE_CHECKING:
    from warmfleet.worker.runner.runner import ModelRunner

# A network of 10 Gbit/s. On one machine, the copies on a pull's way allow about as much.
PULL_BYTES_PER_S = 1e9


def suit_to_card(config: EngineConfig, settings: Settings) -> EngineConfig:
    if config.device == "cpu" or settings.max_batch_tokens:
        return config
    from warmfleet.worker.runner.card import measure_card, step_tokens

    # Each running request takes a token of every step.
    num_tokens = max(step_tokens(measure_card()), settings.max_running)
    return replace(config, scheduler=replace(config.scheduler, max_batch_tokens=num_tokens))


def estimate_rates(config: EngineConfig, engine: Engine) -> RateEstimate:
    """`engine` is what `build_engine` made of `config`."""
    from warmfleet.worker.runner.speed import estimate_prefill

    assert config.model
    block_bytes = cast("ModelRunner", engine.runner).block_bytes * config.tensor_parallel_size
    token_bytes = block_bytes / config.scheduler.block_size
    return RateEstimate(estimate_prefill(config, config.model), PULL_BYTES_PER_S / token_bytes)
