"""Makes a Serve config's `num_replicas` count for workers that also scale on load.

Serve ignores it on a deployment that autoscales, and applies it without calling `build` again. The
autoscaling policy is the only code of ours that runs then, so the policy looks for it.
"""

import logging
from collections.abc import Mapping
from typing import Any

import ray
from ray.serve._private.constants import SERVE_CONTROLLER_NAME, SERVE_LOGGER_NAME, SERVE_NAMESPACE
from ray.serve.schema import ServeApplicationSchema

from warmfleet.cluster import autoscaling


class SizePolicy:
    """Runs in Serve's controller, which makes a new one at each change of the config."""

    def __init__(self) -> None:
        self._configs = ask_for_configs().future()  # The controller cannot wait for itself.
        self._has_warned = False

    def __call__(self, context: Any) -> tuple[int, dict[str, Any]]:
        if not self._configs.done():
            return context.target_num_replicas, context.policy_state
        size = asked_for(self._configs.result().get(context.app_name))
        if size is None:
            return autoscaling.policy(context)
        problem = misfit(size, context.config.min_replicas, context.config.max_replicas)
        if problem and not self._has_warned:
            logging.getLogger(SERVE_LOGGER_NAME).error("%s The nearer bound is used.", problem)
            self._has_warned = True
        return size, context.policy_state


def ask_for_configs() -> "ray.ObjectRef[Mapping[str, ServeApplicationSchema]]":
    """What `serve deploy` was last given, by each application's name."""
    return ray.get_actor(SERVE_CONTROLLER_NAME, SERVE_NAMESPACE).get_app_configs.remote()


def asked_for(config: ServeApplicationSchema | None) -> int | None:
    """The Worker's `num_replicas`, unless the config has also turned its autoscaling off."""
    for deployment in config.deployments if config else []:
        size = deployment.num_replicas
        if deployment.name == "Worker" and deployment.autoscaling_config is not None:
            return size if isinstance(size, int) else None
    return None


def misfit(size: int, least: int, most: int) -> str | None:
    """Serve keeps any policy's answer within the bounds. Say so if that would change `size`."""
    if least <= size <= most:
        return None
    return (
        f"The Worker's num_replicas ({size}) is outside workers ({least}) to max_workers ({most}): "
        "add `autoscaling_config: null` beside it, or change the bounds."
    )
