"""The scripts that prepare a machine, run for real in a folder that stands in for its home."""

import base64
import json
import os
import shutil
import socket
import subprocess
import sys
from contextlib import suppress

import pytest
import redis

from tests.harness import ROOT
from tests.hosts.terminal import read_steps
from tests.worker.stub_machine import CARD, looking_at, write_root
from warmfleet.cluster import environment
from warmfleet.cluster.local.private_ray import free_port
from warmfleet.cluster.local.private_redis import find_server
from warmfleet.cluster.settings import Settings

needs_kubectl = pytest.mark.skipif(not shutil.which("kubectl"), reason="needs kubectl")

VALUES = {
    "W_KEYS": "key-one tenant=web, key-two role=operator",
    "W_PASSWORD": "a$b$$`id`\\n;&it's\"#*",
    "W_SPACED": " both ends ",
    "W_EMPTY": "",
    "W_WORD": "naïve==",
}
CLEAN = "".join(f"{name}={value}\n" for name, value in VALUES.items())
AS_SAVED = {
    "clean": CLEAN.encode(),
    "windows": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "comments": ("# It's mine.\n\n" + CLEAN.replace("\n", '\n  # W_OLD="x"\n \n')).encode(),
    "indented": ("  " + CLEAN.replace("\n", "\n\t")).encode(),
    "unended": CLEAN.removesuffix("\n").encode(),
}


def run(*command, **options):
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)


def read_env(path):
    script = 'set -euo pipefail; source "$0"; read_env "$1"; env -0'
    variables = {"PATH": os.environ["PATH"], "HOME": "/home/me"}
    result = run("bash", "-c", script, ROOT / "configs/read-env.sh", path, env=variables)
    pairs = [entry.split("=", 1) for entry in result.stdout.split("\0") if entry.startswith("W")]
    return dict(pairs), result.stderr


def read_with_kubectl(path):
    options = ["--from-env-file", path, "--dry-run=client", "--validate=false", "--output=json"]
    no_cluster = {"PATH": os.environ["PATH"], "KUBECONFIG": os.devnull}
    with socket.socket() as closed:  # Some builds ask the server for its version in any case.
        closed.bind(("127.0.0.1", 0))
        options += ["--server", f"http://127.0.0.1:{closed.getsockname()[1]}"]
        result = run("kubectl", "create", "secret", "generic", "it", *options, env=no_cluster)
    assert result.returncode == 0, result.stderr
    data = json.loads(result.stdout)["data"]
    return {name: base64.b64decode(value).decode() for name, value in data.items()}


@pytest.mark.parametrize(
    "read",
    [lambda path: read_env(path)[0], pytest.param(read_with_kubectl, marks=needs_kubectl)],
    ids=["node.sh", "kubectl"],
)
@pytest.mark.parametrize("form", AS_SAVED)
def test_env_file_as_people_save_it_gives_the_same_values(tmp_path, read, form):
    (tmp_path / "env").write_bytes(AS_SAVED[form])
    assert read(tmp_path / "env") == VALUES


@needs_kubectl
def test_documented_env_file_reads_the_same_under_kubectl(tmp_path, monkeypatch):
    (block,) = read_steps()["Write the secrets"]
    monkeypatch.setenv("HOME", str(tmp_path))
    assert [run("bash", "-c", block).returncode for _ in range(2)] == [0, 1]
    values, complaint = read_env(tmp_path / ".warmfleet.env")
    assert len(values) == 3 and not complaint
    assert values == read_with_kubectl(tmp_path / ".warmfleet.env")


def test_env_file_written_for_a_shell_is_read_by_one(tmp_path):
    text = "W_A=$HOME/a # Mine.\r\nW_KEYS=\"one tenant=web,\r\ntwo\"\r\nexport W_B='$b'\r\n"
    (tmp_path / "env").write_bytes(text.encode("utf-8-sig"))
    wanted = {"W_A": "/home/me/a", "W_KEYS": "one tenant=web,\ntwo", "W_B": "$b"}
    assert read_env(tmp_path / "env") == (wanted, "")


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"W_A=1\nW_B = hunter2\n", "line 2: it should be NAME=value"),
        (b"hunter2\n", "line 1: it should be NAME=value"),
        ("W_A=hunter2\n".encode("utf-16"), "not UTF-8"),
        (b"W_A=hunter2 # Mine.\n", "line 1: the value is the whole rest of the line"),
        (b"W_A=$HOME/hunter2\n", "unexpanded"),
        (None, "Cannot read"),
    ],
)
def test_doubtful_env_file_names_the_cause_and_no_secret(tmp_path, data, cause):
    if data:
        (tmp_path / "env").write_bytes(data)
    complaint = read_env(tmp_path / "env")[1]
    assert cause in complaint and "hunter2" not in complaint


def test_keys_work_with_the_quotes_that_kubectl_keeps(monkeypatch):
    monkeypatch.setenv(environment.API_KEYS, '"one tenant=web, two role=operator"')
    keyring = environment.load_keyring(Settings())
    assert (keyring.identify(b"one").tenant, keyring.identify(b"two").role) == ("web", "operator")


@pytest.fixture
def home(tmp_path):
    for folder in ("configs", "scripts"):
        shutil.copytree(ROOT / folder, tmp_path / "warmfleet" / folder)
    return tmp_path


@pytest.mark.skipif(not find_server(), reason="needs Redis")
def test_redis_takes_up_a_new_password_and_keeps_its_data(home, monkeypatch):
    port, script = free_port(), home / "warmfleet/configs/node.sh"
    script.write_text(script.read_text().replace("redis_port=6380", f"redis_port={port}"))
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("PATH", f"{os.environ['PATH']}:{os.path.dirname(find_server())}")

    def restart(line):
        """Return a client with the password as a replica would read it."""
        (home / ".warmfleet.env").write_text(line)
        result = run("bash", script, "redis")
        assert result.returncode == 0, result.stderr
        with monkeypatch.context() as patch:
            patch.setenv(*line.split("=", 1))
            password = environment.read_secret(environment.REDIS_PASSWORD)
        return redis.Redis("127.0.0.1", port, password=password, retry=None)

    try:
        first = restart('WARMFLEET_REDIS_PASSWORD=a "b" $c\\d ')
        first.set("kept", "yes")
        (home / "password").write_bytes("sécond\r\n".encode("utf-8-sig"))
        assert restart("WARMFLEET_REDIS_PASSWORD_FILE=~/password").get("kept") == b"yes"
        with pytest.raises(redis.AuthenticationError):
            first.connection_pool.disconnect()
            first.ping()
        with pytest.raises(AssertionError, match="WARMFLEET_REDIS_PASSWORD is missing"):
            restart("WARMFLEET_REDIS_PASSWORD= ")
    finally:
        with suppress(FileNotFoundError):
            os.kill(int((home / "warmfleet-redis/redis.pid").read_text()), 9)


def test_a_stale_pid_file_gets_no_other_process_killed(home, monkeypatch):
    monkeypatch.setenv("HOME", str(home))
    (home / ".warmfleet.env").write_text("WARMFLEET_REDIS_PASSWORD=a")
    (home / "warmfleet-redis").mkdir()
    script = home / "warmfleet/configs/node.sh"
    with (
        socket.create_server(("127.0.0.1", 0)) as taken,
        subprocess.Popen(["sleep", "60"]) as other,
    ):
        port = taken.getsockname()[1]
        script.write_text(script.read_text().replace("redis_port=6380", f"redis_port={port}"))
        (home / "warmfleet-redis/redis.pid").write_text(str(other.pid))
        result = run("bash", script, "redis")
        assert other.poll() is None
        other.kill()
    assert f"Port {port} is taken" in result.stderr


def bare_path(folder, **scripts):
    """A PATH with the few tools that the scripts use, and stand-ins for the machine's own."""
    folder.mkdir()
    for name in ("sh", "dirname", "mkdir", "ln", "uname"):
        (folder / name).symlink_to(shutil.which(name))
    for name, text in scripts.items():
        (folder / name.replace("_", "-")).write_text(f"#!/bin/sh\n{text}\n")
        (folder / name.replace("_", "-")).chmod(0o755)
    return {"PATH": str(folder)}


@pytest.mark.skipif(not shutil.which("redis-check-rdb"), reason="needs Debian's redis-tools")
def test_debians_redis_tools_give_a_server_with_nothing_installed(home):
    variables = bare_path(home / "bin", apt_get="exit 1")
    (home / "bin/redis-check-rdb").symlink_to(shutil.which("redis-check-rdb"))
    assert run(home / "warmfleet/scripts/install-redis", env=variables).returncode == 0
    server = home / "warmfleet/.venv/redis/bin/redis-server"
    assert run(server, "--version").stdout.startswith("Redis server")


@pytest.mark.parametrize(
    ("command", "package"),
    [
        (["install-redis"], "redis-tools"),
        (["make-venv", "venv", "absent", "old", "python"], "python3.{}-venv"),
    ],
)
def test_without_sudo_the_remedy_is_named(home, command, package):
    (home / "ensurepip.py").write_text("raise ImportError")
    python = f'exec {sys.executable} "$@"'
    stand_ins = {"apt_get": "exit 0", "id": "echo 1000", "old": "echo 3.9", "python": python}
    variables = bare_path(home / "bin", **stand_ins)
    result = run(home / "warmfleet/scripts" / command[0], *command[1:], env=variables, cwd=home)
    remedy = f"sudo apt-get install --no-install-recommends {package.format(sys.version_info[1])}\n"
    assert result.returncode == 1 and remedy in result.stderr
    assert not (home / "venv").exists()


@pytest.mark.parametrize("has_card", [True, False])
def test_a_node_with_a_card_gets_a_compiler_and_no_driver_before_any_wheel(home, has_card):
    for folder in ("compat", "worker"):
        (home / "warmfleet" / folder).symlink_to(ROOT / folder)
    # The script looks at a made-up machine, from a Python that has nothing installed.
    root = write_root(home / "root", CARD if has_card else {})
    script = home / "warmfleet/scripts/prepare_gpu.py"
    text = script.read_text().replace(
        "    survey = look()", f"    {looking_at(root)}    survey = look()", 1
    )
    script.write_text(text)
    note = 'echo "${0##*/} $*" >>~/calls'
    (home / "warmfleet-venv").mkdir()
    bare_path(home / "warmfleet-venv/bin", pip=note, python=f'exec {sys.executable} -S "$@"')
    variables = bare_path(home / "bin", apt_get=note, id="echo 0") | {"HOME": str(home)}
    for name in ("bash", "rm", "grep", "sed", "tr", "cmp"):
        (home / "bin" / name).symlink_to(shutil.which(name))
    (home / ".warmfleet.env").write_text("A=1\n")
    result = run("bash", home / "warmfleet/configs/node.sh", "install", env=variables)
    assert result.returncode == 0, result.stderr
    *by_apt, by_pip = (home / "calls").read_text().splitlines()
    assert by_pip.startswith("pip install")
    if has_card:
        assert by_apt[-1].endswith("install -y --no-install-recommends gcc libc6-dev")
        assert "WARNING: Cannot use a GPU" in result.stderr and "--device cpu" in result.stderr
    else:
        assert (by_apt, result.stderr) == ([], "")
