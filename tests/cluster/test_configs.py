import json
import os
import re
import runpy
import shutil
import subprocess
from string import Template
from unittest import mock

import pytest
import yaml
from ray.autoscaler._private.util import prepare_config, validate_config
from ray.serve._private import constants as serve_constants
from ray.serve.schema import ServeDeploySchema

from scripts.check_layers import breaches
from tests.harness import ROOT
from warmfleet.cluster.settings import Settings, parse_settings

CONFIGS = ROOT / "configs"
needs_promtool = pytest.mark.skipif(not shutil.which("promtool"), reason="needs promtool")


def load(name):
    return next(yaml.safe_load_all((CONFIGS / name).read_text()))


def panel_queries():
    panels = json.loads((CONFIGS / "grafana.json").read_text())["panels"]
    queries = [target["expr"] for panel in panels for target in panel["targets"]]
    values = {"__rate_interval": "5m", "job": "warmfleet", "model": "a"}
    return [Template(query).substitute(values) for query in queries]


@pytest.mark.parametrize("name", ["ray-ssh.yaml", "ray-aws.yaml"])
def test_cluster_file_fits_rays_schema(name):
    config = prepare_config(load(name))
    validate_config(config)
    with pytest.raises(Exception, match="cluster_nmae"):
        validate_config({**config, "cluster_nmae": ""})


@pytest.mark.parametrize("name", ["serve-cpu.yaml", "serve-gpu.yaml", "rayservice.yaml"])
def test_serve_config_fits_serves_schema_and_ours(name):
    config = load(name)
    if "spec" in config:
        config = yaml.safe_load(config["spec"]["serveConfigV2"])
    (application,) = ServeDeploySchema.model_validate(config).applications
    assert parse_settings(application.args).routers == 2


@pytest.mark.parametrize("name", ["serve-cpu.yaml", "serve-gpu.yaml", "rayservice.yaml"])
def test_haproxys_reload_outwaits_the_longest_request(name):
    config = load(name)
    if "spec" in config:
        head = config["spec"]["rayClusterConfig"]["headGroupSpec"]["template"]["spec"]
        switches = {row["name"]: row["value"] for row in head["containers"][0]["env"]}
    else:
        switches = config["controller_options"]["runtime_env"]["env_vars"]
    # Ray reads these as it is imported, so its own lines are run again, with the file's values.
    with mock.patch.dict(os.environ, switches):
        seen = runpy.run_path(serve_constants.__file__)
    longest_s = Settings.model_json_schema()["properties"]["request_timeout_s"]["maximum"]
    assert seen["RAY_SERVE_HAPROXY_HARD_STOP_AFTER_S"] >= longest_s
    assert seen["RAY_SERVE_PORT_QUARANTINE_S"] == serve_constants.RAY_SERVE_PORT_QUARANTINE_S


@needs_promtool
def test_prometheus_accepts_its_config_and_the_dashboards_queries(tmp_path):
    subprocess.run(["promtool", "check", "config", CONFIGS / "prometheus.yml"], check=True)
    rules = [{"record": f"q{i}", "expr": query} for i, query in enumerate(panel_queries())]
    (tmp_path / "rules.yml").write_text(json.dumps({"groups": [{"name": "g", "rules": rules}]}))
    subprocess.run(["promtool", "check", "rules", tmp_path / "rules.yml"], check=True)


def test_every_query_filters_by_job_and_model():
    alerts = [rule["expr"] for rule in load("alerts.yml")["groups"][0]["rules"]]
    selectors = re.findall(r"(?:vllm|warmfleet):\w+(\{.*?\})?", " ".join(panel_queries() + alerts))
    assert selectors and all("job=" in it and "model_name=" in it for it in selectors)
    variables = json.loads((CONFIGS / "grafana.json").read_text())["templating"]["list"]
    assert [variable["name"] for variable in variables] == ["datasource", "job", "model"]


@needs_promtool
def test_panels_and_alerts_keep_jobs_and_models_apart(tmp_path):
    def series(name, job, model, each_minute, more=""):
        labels = f'job="{job}", model_name="{model}"{more}'
        return {"series": f"warmfleet:{name}_total{{{labels}}}", "values": f"0+{each_minute}x30"}

    inputs = [
        series(name, job, model, each_minute, more)
        for job, model, requests in [("warmfleet", "a", 60), ("warmfleet", "b", 1e6), ("x", "a", 1)]
        for name, each_minute, more in [
            ("requests", requests, ""),
            ("rejected_requests", 60, ""),
            ("refused_requests", 60, ', status="429"'),
            ("refused_requests", 0, ', status="400"'),
        ]
    ]
    rules = {rule["alert"]: rule for rule in load("alerts.yml")["groups"][0]["rules"]}
    (panel,) = (query for query in panel_queries() if "refused" in query)
    expected = {
        f"{panel} > 0": '{status="429"}',
        rules["WarmfleetRejecting"]["expr"]: '{job="warmfleet", model_name="a"}',
        rules["WarmfleetRefusingCallers"][
            "expr"
        ]: '{job="warmfleet", model_name="a", status="429"}',
    }
    checks = [
        {"expr": query, "eval_time": "25m", "exp_samples": [{"labels": labels, "value": 1}]}
        for query, labels in expected.items()
    ]
    test = {"interval": "1m", "input_series": inputs, "promql_expr_test": checks}
    (tmp_path / "test.yml").write_text(json.dumps({"tests": [test]}))
    subprocess.run(["promtool", "test", "rules", tmp_path / "test.yml"], check=True)


async def test_alerts_and_panels_name_only_metrics_that_exist(rig):
    fleet = await rig.start()
    fleet.accounts.count_refusal(None, 401)
    text = (await fleet.metrics()).decode()
    queries = " ".join([*panel_queries(), (CONFIGS / "alerts.yml").read_text()])
    names = set(re.findall(r"(?:vllm|warmfleet):\w+", queries))
    assert names and {name for name in names if f"\n{name}{{" not in text} == set()


@needs_promtool
async def test_promtool_faults_nothing_but_the_colons_of_vllms_names(rig):
    fleet = await rig.start()
    await rig.ask([1, 2, 3])
    check = ["promtool", "check", "metrics"]
    renamed = re.sub(rb"\b(vllm|warmfleet):", rb"\1_", await fleet.metrics())
    result = subprocess.run(check, input=renamed, capture_output=True)
    assert (result.returncode, result.stderr) == (0, b"")


def test_layer_check_finds_a_breach(tmp_path):
    (tmp_path / "router").mkdir()
    code = "from warmfleet.worker import protocol\ndef f():\n  from warmfleet.worker import engine"
    (tmp_path / "router/a.py").write_text(code)
    (breach,) = breaches(tmp_path)
    assert breach == "router/a.py:3: router/ may not import warmfleet.worker.engine"
