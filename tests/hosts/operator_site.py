"""An operator's side of three bare hosts: a clone, its edited configs, the secrets and a terminal.

What the docs say in commands is pasted. What they say in prose, such as "put in your addresses", is
done here.
"""

import os
import re
import shutil
import socket
import sys
from contextlib import suppress
from pathlib import Path

import httpx
from huggingface_hub import constants as hub

from tests.harness import ROOT
from tests.hosts import bare_hosts
from tests.hosts.lab import run
from tests.hosts.terminal import Terminal

# Small enough for three hosts on one machine, and quick to shrink.
ARGS = {"cache_tokens": 8192, "threads": 1, "max_workers": 3, "scale_down_delay_s": 10}


class Endpoint:
    def __init__(self, url, key):
        self.url, self.headers = url, {"Authorization": f"Bearer {key}"}

    def post(self, path, **body):
        return httpx.post(self.url + path, json=body, headers=self.headers, timeout=300)

    def stats(self):
        response = httpx.get(f"{self.url}/stats", headers=self.headers, timeout=30)
        return response.raise_for_status().json()


class Site:
    def __init__(self):
        self.hosts = os.environ["FAKE_HOSTS"].split()
        self.head = self.hosts[0]
        desk = Path(os.environ["BARE_HOSTS_DESK"])
        self.folder, self._origin = desk / "warmfleet", desk / "origin"
        self._env_file = Path.home() / ".warmfleet.env"
        run("git", "config", "--global", "user.name", "Operator")
        run("git", "config", "--global", "user.email", "operator@example.com")
        run("git", "init", self._origin)

    def clone(self, version):
        """Clone the "release", or "main", which is the working tree. Then edit its configs."""
        if version == "release":
            archive = Path.home() / "release.tar"
            run("git", "archive", "--output", archive, bare_hosts.RELEASE, cwd=ROOT)
            run("tar", "-xf", archive, "-C", self._origin)
            self._commit()
        else:
            self.publish()
        run("git", "clone", self._origin, self.folder)
        mine = {f"192.0.2.{11 + number}": host for number, host in enumerate(self.hosts)}
        mine |= {"ubuntu": bare_hosts.USER, "~/.ssh/id_ed25519": os.environ["FAKE_HOSTS_KEY"]}
        for example, value in mine.items():
            _replace(self.folder / "configs/ray-ssh.yaml", example, value)
        with (self.folder / "configs/serve-cpu.yaml").open("a") as file:
            file.writelines(f"      {name}: {value}\n" for name, value in ARGS.items())
        self.terminal = Terminal(self.folder, _operators_variables())

    def publish(self):
        """Make the working tree the newest commit of the repository that was cloned."""
        run("git", "rm", "-r", "--ignore-unmatch", ".", cwd=self._origin)
        names = run("git", "ls-files", "-z", "-co", "--exclude-standard", cwd=ROOT).split("\0")
        for name in filter(lambda name: (ROOT / name).is_file(), names):
            (self._origin / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, self._origin / name)
        self._commit()

    def follow(self, *headings):
        for heading in headings:
            self.terminal.follow(heading)

    def write_secrets(self, quoted=False):
        self.follow("Write the secrets")
        text = self._env_file.read_text()
        if quoted:  # As the release's docs had it.
            text = re.sub(r"(WARMFLEET_API_KEYS)=(.*)", r'\1="\2"', text)
        self._env_file.write_text(f"{text}HF_HUB_CACHE={hub.HF_HUB_CACHE}\nHF_HUB_OFFLINE=1\n")

    def start_release(self):
        """It has no `make install`, and no command that waits for the other machines."""
        with self._env_file.open("a") as file:  # Its configs lack these, and the hosts are slow.
            file.write("RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S=60\nRAY_worker_niceness=0\n")
        self.terminal.paste(
            "make .venv/.serve && source .venv/bin/activate && CLUSTER=configs/ray-ssh.yaml && "
            "SERVE=configs/serve-cpu.yaml && ray up -y $CLUSTER"
        )
        waiter = (ROOT / "configs/wait_for_nodes.py").read_text()
        bare_hosts.ssh(self.head, "warmfleet-venv/bin/python", input=waiter)
        self.follow("Deploy")

    def set_num_replicas(self, workers):
        path = self.folder / "configs/serve-cpu.yaml"
        config = path.read_text().partition("    deployments:")[0]
        path.write_text(f"{config}    deployments: [{{name: Worker, num_replicas: {workers}}}]\n")

    def secrets(self):
        return dict(line.split("=", 1) for line in self._env_file.read_text().splitlines())

    def edit_secrets(self, old, new):
        _replace(self._env_file, old, new)

    def key(self, setting):
        return re.search(rf"(\w+) {setting}", self.secrets()["WARMFLEET_API_KEYS"])[1]

    def endpoint(self, key=None):
        return Endpoint(f"http://{self.head}:8000", key or self.key("role=operator"))

    def listens(self):
        with suppress(OSError), socket.create_connection((self.head, 8000), timeout=5):
            return True
        return False

    def _commit(self):
        run("git", "add", "--all", cwd=self._origin)
        run("git", "commit", "--message", "A version", cwd=self._origin)


def _replace(path, old, new):
    text = path.read_text()
    assert old in text, f"{path} has changed"
    path.write_text(text.replace(old, new))


def _operators_variables():
    """This checkout's own venv is off PATH, and pip has the same wheels as the hosts."""
    folders = [it for it in os.environ["PATH"].split(":") if not it.startswith(sys.prefix)]
    return {
        "HOME": os.environ["HOME"],
        "PATH": ":".join(folders),
        "PIP_CONFIG_FILE": str(bare_hosts.IMAGE / "etc/pip.conf"),
        "RAY_USAGE_STATS_ENABLED": "0",
    }
