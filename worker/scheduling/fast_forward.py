"""Lets `warmfleet replay` jump over steps in which nothing is decided. No server uses this."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from warmfleet.worker.engine import Engine


def num_plain_steps(engine: "Engine") -> int:
    """Count the coming steps that only decode: no admission, no new block and no ending."""
    scheduler, size = engine.scheduler, engine.capacity.block_size
    if engine.has_step_in_flight or scheduler.prefilling or scheduler.can_admit:
        return 0
    return min(
        [
            min(seq.max_computed - 1, len(seq.block_ids) * size) - seq.num_launched
            for seq in scheduler.running
        ],
        default=0,
    )


def skip_steps(engine: "Engine", num_steps: int) -> None:
    """Pass over plain steps as if each drew token 0, for a simulation that needs no text."""
    assert not engine.scheduler.config.cache_outputs, "the skipped positions have no KV"
    for seq in engine.scheduler.running:
        seq.tokens.generated += [0] * num_steps
        seq.num_launched = seq.num_computed = seq.num_computed + num_steps
