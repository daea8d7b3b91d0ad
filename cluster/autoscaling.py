"""How many workers the load calls for. Serve applies the bounds and the delays."""

import math
from collections.abc import Collection
from typing import Any

from warmfleet.worker.protocol import Capacity, Load

_TARGET_QUEUE_S = 2.0  # Of prefill that a new request finds ahead of it.
_TARGET_USAGE = 0.7  # Of a worker's running places, and of its blocks.


def pressure(load: Load, capacity: Capacity) -> float:
    """How many workers this worker's load would fill to their targets."""
    rate = load.prefill_tokens_per_s
    queue = load.queued_tokens / rate / _TARGET_QUEUE_S if rate else 0.0
    places = (load.num_running + load.num_waiting) / capacity.max_running
    wanted_blocks = load.held_blocks + load.queued_tokens / capacity.block_size
    return max(queue, places / _TARGET_USAGE, wanted_blocks / capacity.num_blocks / _TARGET_USAGE)


def wanted_workers(pressures: Collection[float], target: int) -> int:
    """At most double at a time, since a queue that has built up overstates the lasting need."""
    if not pressures:
        return target
    # Workers that are still starting will take their share, so none are added meanwhile. The fleet
    # may still shrink, since one that cannot start is starting for ever.
    most = target if len(pressures) < target else 2 * target
    return min(max(math.ceil(sum(pressures)), 1), most)


def policy(context: Any) -> tuple[int, dict[str, Any]]:
    pressures = (context.aggregated_metrics or {}).get("pressure", {})
    return wanted_workers(pressures.values(), context.target_num_replicas), {}
