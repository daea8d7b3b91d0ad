"""Words a key's limits for its client, in OpenAI's headers."""

from math import ceil, floor

from warmfleet.router.backend import Refusal
from warmfleet.router.counting.quotas import Limits, Obstacle, Use


def rate_limit_headers(limits: Limits, use: Use) -> dict[str, str]:
    headers: dict[str, str] = {}
    for unit, most, used in (
        ("requests", limits.requests_per_minute, use.requests),
        ("tokens", limits.tokens_per_minute, use.tokens),
    ):
        if most:
            headers |= _headers(unit, most, max(floor(most - used), 0), 60 * used / most)
    return headers


def rate_limit_refusal(limits: Limits, use: Use, obstacle: Obstacle) -> Refusal:
    name, wait_s = obstacle
    most, headers = getattr(limits, name), rate_limit_headers(limits, use)
    if name == "max_running":  # OpenAI has no such limit, and so no headers of its own for it.
        headers = _headers("requests", most, 0, wait_s) | headers
    return Refusal(
        429,
        f"This key has reached its limit of {name}={most}. Try again in {ceil(wait_s)} s.",
        code="rate_limit_exceeded",
        retry_after_s=ceil(wait_s),
        headers=headers,
    )


def _headers(unit: str, most: int, remaining: int, reset_s: float) -> dict[str, str]:
    minutes, milliseconds = divmod(ceil(1000 * reset_s), 60_000)
    return {
        f"x-ratelimit-limit-{unit}": str(most),
        f"x-ratelimit-remaining-{unit}": str(remaining),
        f"x-ratelimit-reset-{unit}": f"{minutes}m" * (minutes > 0) + f"{milliseconds / 1000:g}s",
    }
