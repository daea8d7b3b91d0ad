"""`num_replicas` beside `max_workers`. `make cluster-test` resizes a real fleet this way."""

from concurrent.futures import Future
from types import SimpleNamespace

import pytest
from ray.serve.config import AutoscalingConfig
from ray.serve.schema import ServeApplicationSchema

from warmfleet.cluster import application, autoscaling, fixed_size
from warmfleet.cluster.settings import SetupError

BY_LOAD = 4
CONTEXT = SimpleNamespace(
    app_name="app",
    target_num_replicas=2,
    policy_state={},
    config=AutoscalingConfig(min_replicas=2, max_replicas=8),
)


def configs(*deployments):
    config = {"name": "app", "import_path": "a:b", "args": {"a": 1}, "deployments": deployments}
    return {"app": ServeApplicationSchema.model_validate(config)}


@pytest.fixture
def answer(monkeypatch):
    """Stands in for Serve's controller."""
    future = Future()
    monkeypatch.setattr(
        fixed_size, "ask_for_configs", lambda: SimpleNamespace(future=lambda: future)
    )
    monkeypatch.setattr(application.ray, "get", lambda _: future.result())
    monkeypatch.setattr(autoscaling, "policy", lambda _: (BY_LOAD, {}))
    return future


@pytest.mark.parametrize(
    ("given", "wanted"),
    [
        (configs({"name": "Router", "num_replicas": 5}, {"name": "Worker", "num_replicas": 3}), 3),
        (configs({"name": "Router", "num_replicas": 5}), BY_LOAD),
        (configs({"name": "Worker", "num_replicas": "auto"}), BY_LOAD),
        (configs({"name": "Worker", "max_ongoing_requests": 9}), BY_LOAD),
        ({}, BY_LOAD),
    ],
)
def test_num_replicas_goes_before_the_load(answer, given, wanted):
    policy = fixed_size.SizePolicy()
    assert policy(CONTEXT)[0] == CONTEXT.target_num_replicas
    answer.set_result(given)
    assert policy(CONTEXT)[0] == wanted


@pytest.mark.parametrize("size", [1, 9])
def test_num_replicas_outside_the_bounds_is_refused_by_name(answer, size):
    answer.set_result(configs({"name": "Worker", "num_replicas": size}))
    with pytest.raises(SetupError, match=rf"num_replicas \({size}\) is outside workers \(2\) to"):
        application._check_fixed_size({"a": 1}, 2, 8)
    application._check_fixed_size({"another": "application"}, 2, 8)


def test_the_remedy_that_the_refusal_names_is_accepted():
    given = configs({"name": "Worker", "num_replicas": 9, "autoscaling_config": None})
    assert fixed_size.asked_for(given["app"]) is None
