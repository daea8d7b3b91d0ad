"""Three hosts made of namespaces, brought up with the files in configs/.

They share this machine's files, and so its warmfleet. bare_hosts.py makes hosts that have none.
"""

import os
import secrets
import shlex
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import httpx
import yaml
from huggingface_hub import constants as hub

from tests.conftest import download_model
from tests.harness import ROOT, wait_until


def enter_lab(module):
    """Run `module` again beside three new hosts, unless this is that run. Needs root."""
    if "FAKE_HOSTS" not in os.environ:
        download_model()
        os.environ.update(
            PATH=f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            HF_HOME=hub.HF_HOME,
            RAY_USAGE_STATS_ENABLED="0",
        )
        rig = ROOT / "tests/hosts/fake-hosts"
        again = [sys.executable, "-m", module, *sys.argv[1:]]
        os.execv(rig, [rig, "--share", hub.HF_HOME, "3", "--", *again])


def run(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, f"{command}:\n{result.stdout[-4000:]}{result.stderr[-4000:]}"
    return result.stdout


class Lab:
    def __init__(self, env=None, **args):
        """`env` goes into each host's env file, and `args` into the Serve config."""
        self.head, *self._others = os.environ["FAKE_HOSTS"].split()
        self.url = f"http://{self.head}:8000"
        self._args = {"cache_tokens": 8192, "threads": 1, **args}
        self.redis_password = secrets.token_hex(8)
        self._env = {"HF_HOME": hub.HF_HOME, "HF_HUB_OFFLINE": 1, **(env or {})}
        self._cluster_file = Path.home() / "cluster.yaml"

    def __enter__(self):
        values = {"WARMFLEET_REDIS_PASSWORD": self.redis_password, **self._env}
        lines = [f"{name}={value}\n" for name, value in values.items()]
        (Path.home() / ".warmfleet.env").write_text("".join(lines))
        config = yaml.safe_load((ROOT / "configs/ray-ssh.yaml").read_text())
        config["provider"].update(head_ip=self.head, worker_ips=self._others)
        config["auth"] = {"ssh_user": "root", "ssh_private_key": os.environ["FAKE_HOSTS_KEY"]}
        self._cluster_file.write_text(yaml.safe_dump(config))
        self._step("ray up", run, "ray", "up", "-y", self._cluster_file)
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        command = ["ray", "dashboard", self._cluster_file]
        self._tunnel = subprocess.Popen(command, stdin=subprocess.PIPE, **quiet)
        self._step("all hosts joined", wait_until, self._all_joined, 600)
        self._step("serve deploy", self.deploy)
        self._step("/health is green", self._wait_for_health)
        return self

    def __exit__(self, *_):
        self._tunnel.terminate()
        self._step("ray down", run, "ray", "down", "-y", self._cluster_file)

    def deploy(self, num_workers=None, **args):
        self._args.update(args)
        config = yaml.safe_load((ROOT / "configs/serve-cpu.yaml").read_text())
        (application,) = config["applications"]
        application["args"].update(self._args)
        if num_workers:
            application["deployments"] = [{"name": "Worker", "num_replicas": num_workers}]
        path = Path.home() / "serve.yaml"
        path.write_text(yaml.safe_dump(config))
        run("serve", "deploy", path)

    def ssh(self, host, command):
        options = ["-i", os.environ["FAKE_HOSTS_KEY"], "-o", "StrictHostKeyChecking=no"]
        return run("ssh", *options, f"root@{host}", command)

    def signal(self, process, name):
        self.ssh(process["node"], f"kill -{name} {process['pid']}")

    def wait_for_exit(self, process):
        self.ssh(process["node"], f"timeout 60 tail --pid={process['pid']} -s 0.05 -f /dev/null")

    def signal_redis(self, name):
        self.ssh(self.head, f"kill -{name} $(cat ~/warmfleet-redis/redis.pid)")

    def kill_redis(self):
        self.signal_redis("KILL")

    def start_redis(self):
        self.ssh(self.head, "bash ~/warmfleet/configs/node.sh redis")

    def empty_redis(self):
        command = f"REDISCLI_AUTH={shlex.quote(self.redis_password)} redis-cli -p 6380 flushall"
        assert self.ssh(self.head, command).strip() == "OK"

    def cut_off(self, host, seconds):
        cable = f"veth{self._others.index(host) + 2}"
        run("ip", "link", "set", cable, "nomaster")
        time.sleep(seconds)
        run("ip", "link", "set", cable, "master", "br0")

    def _all_joined(self):
        token = (Path.home() / ".ray/auth_token").read_text().strip()
        headers = {"Authorization": f"Bearer {token}"}
        with suppress(httpx.HTTPError):
            response = httpx.get("http://127.0.0.1:8265/api/v0/nodes", headers=headers)
            nodes = response.raise_for_status().json()["data"]["result"]["result"]
            if sum(node["state"] == "ALIVE" for node in nodes) == 3:
                return True
        time.sleep(1)

    def _wait_for_health(self):
        def is_healthy():
            time.sleep(0.5)
            with suppress(httpx.HTTPError):
                return httpx.get(f"{self.url}/health").is_success

        try:
            wait_until(is_healthy, 400)
        except AssertionError:
            print(run("serve", "status"))
            raise

    def _step(self, name, function, *arguments):
        started_s = time.monotonic()
        function(*arguments)
        print(f"{name}: {time.monotonic() - started_s:.0f} s", flush=True)


class Prometheus:
    """A real Prometheus with the config from configs/, pointed at the lab."""

    def __init__(self, lab, key):
        config = yaml.safe_load((ROOT / "configs/prometheus.yml").read_text())
        config["rule_files"] = [str(ROOT / "configs" / name) for name in config["rule_files"]]
        config["global"]["scrape_interval"] = "1s"
        config["scrape_configs"][0]["static_configs"] = [{"targets": [f"{lab.head}:8000"]}]
        config["scrape_configs"][0]["authorization"] = {"credentials": key}
        self._path = Path.home() / "prometheus.yml"
        self._path.write_text(yaml.safe_dump(config))

    def __enter__(self):
        flags = [f"--config.file={self._path}", "--web.listen-address=127.0.0.1:9090"]
        command = ["prometheus", *flags, f"--storage.tsdb.path={Path.home()}/prometheus"]
        self._process = subprocess.Popen(command, stderr=subprocess.DEVNULL)
        return self

    def __exit__(self, *_):
        self._process.terminate()

    def query(self, expression):
        response = httpx.get("http://127.0.0.1:9090/api/v1/query", params={"query": expression})
        return [float(row["value"][1]) for row in response.json()["data"]["result"]]
