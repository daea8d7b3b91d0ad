"""`make cluster-test`: the steps of docs/deployment.md, on hosts that have never seen warmfleet.

`fresh` installs the working tree, and checks the fleet. `upgrade` installs the release, upgrades it
to the working tree under load, resizes it and rotates its secrets. Each has hosts of its own.
"""

import os
import re
import sys
from pathlib import Path

import redis

from tests.harness import ROOT, wait_until
from tests.hosts import bare_hosts
from tests.hosts.bare_hosts import ssh
from tests.hosts.lab import run
from tests.hosts.operator_site import Site
from tests.hosts.steady_load import SteadyLoad
from tests.live.traffic import ask, cached, later_turns_hit, run_chats, token_ids

RESTART = ("Drain", "Start Ray", "Deploy")


def fresh(site):
    for host in site.hosts:
        check_bare(host)
        listener = "import socket as s, signal; it = s.create_server(('', 6379)); signal.pause()"
        ssh(host, f'setsid -f python3 -c "{listener}" >/dev/null 2>&1 </dev/null')
    site.clone("main")
    site.write_secrets()
    site.follow("Prepare the terminal", "Start Ray", "Deploy")
    check_answers(site)
    check_hosts(site)
    check_ports(site)
    site.follow("Stop")
    wait_until(lambda: not site.listens(), 60, "the head to stop listening")


def upgrade(site):
    for host in site.hosts:  # The release does not install this itself.
        ssh(host, "sudo apt-get update && sudo apt-get install -y python3-venv")
    site.clone("release")
    site.write_secrets(quoted=True)
    site.start_release()
    old_keys = site.endpoint().stats()["totals"].keys()
    with SteadyLoad(site.endpoint()) as load:
        site.publish()
        site.follow("Upgrade warmfleet", "Prepare the terminal", *RESTART)
    print(f"Upgrade from {bare_hosts.RELEASE}: {load.check()}", flush=True)
    assert old_keys <= site.endpoint().stats()["totals"].keys()
    check_installed(site)
    check_open_files(site)
    check_one_proxy(site)
    check_ports(site)
    resize(site)
    rotate(site)
    site.follow("Stop")


def check_bare(host):
    assert not ssh(host, "command -v warmfleet ray redis-server redis-check-rdb || true")
    assert "No module named" in ssh(host, "python3 -c 'import ensurepip' 2>&1 || true")
    assert ssh(host, "ulimit -n") == "1024\n"


def check_answers(site):
    endpoint = site.endpoint()
    stats = endpoint.stats()
    assert len(stats["routers"]) == len({worker["node"] for worker in stats["workers"]}) == 2
    question = [{"role": "user", "content": "What is the capital of France?"}]
    body = ask(endpoint, "/v1/chat/completions", messages=question, max_tokens=12)
    assert "Paris" in body["choices"][0]["message"]["content"], body
    chats = run_chats(endpoint, num_chats=10, num_turns=3, seed="hosts")
    assert later_turns_hit(chats) and len({chat[0]["worker"] for chat in chats}) == 2
    told = cached(body) + sum(cached(turn) for chat in chats for turn in chat)
    views = [endpoint.stats() for _ in range(8)]
    assert len({stats["router"] for stats in views}) == 2
    assert {(s["totals"]["cached_tokens"], s["ledger_stale"]) for s in views} == {(told, False)}
    print("Two routers and two workers answer, hit and count as one.", flush=True)


def check_hosts(site):
    for host in site.hosts:
        services = "/etc/init.d /lib/systemd/system /etc/systemd/system"
        assert not ssh(host, f"find {services} -iname '*redis*'"), host
    check_installed(site)
    check_open_files(site)


def check_installed(site):
    for host in site.hosts:
        listing = "find cluster compat kernels router worker -name '*.py' | sort | xargs sha256sum"
        installed = ssh(host, f"cd warmfleet-venv/lib/*/site-packages/warmfleet && {listing}")
        wanted = run("sh", "-c", listing, cwd=site.folder)
        missing = set(wanted.splitlines()) - set(installed.splitlines())
        assert not missing, (host, missing)


def check_open_files(site):
    stats = site.endpoint().stats()
    for process in stats["routers"] + stats["workers"]:
        row = ssh(process["node"], f"grep 'open files' /proc/{process['pid']}/limits")
        soft, hard = re.findall(r"\d+", row)
        assert soft == hard != "1024", row


def check_one_proxy(site):
    """An HAProxy from before a restart would share port 8000, and answer for routers long gone."""
    for host in site.hosts:
        assert len(ssh(host, "ss -Hltn sport = 8000").splitlines()) <= 1, host


def check_ports(site):
    """Each socket that listens must be in the docs' table, and each port there must be in use."""
    page = (ROOT / "docs/deployment.md").read_text().split("\n## Ports\n")[1].split("\n## ")[0]
    rows = re.findall(r"^\| (\d+)(?: to (\d+))? \| (\w+)[^|]*\| (\w+)", page, re.MULTILINE)
    unused = set(rows)
    for host in site.hosts:
        for line in ssh(host, "ss -Hltn").splitlines():
            address, _, port = line.split()[3].rpartition(":")
            if port in ("22", "6379"):
                continue
            is_private = "127.0.0.1" in address or address == "[::1]"
            fitting = [
                (first, last, machines, reach)
                for first, last, machines, reach in rows
                if int(first) <= int(port) <= int(last or first)
                and (machines != "Head" or host == site.head)
                and (reach != "Loopback" or is_private)
            ]
            assert fitting, f"the docs do not list {address}:{port} on {host}"
            unused -= set(fitting)
    assert rows and not unused, unused


def resize(site):
    """`max_workers` is set, so these sizes come from the policy that reads `num_replicas`."""
    endpoint, prompts = site.endpoint(), [token_ids(seed, 200) for seed in range(36)]

    def scale(workers):
        site.set_num_replicas(workers)
        site.follow("Deploy")
        wait_until(lambda: len(endpoint.stats()["workers"]) == workers, 600, f"{workers} workers")

    def hit_rate():
        bodies = [ask(endpoint, "/v1/completions", prompt=prompt) for prompt in prompts]
        return sum(map(cached, bodies)) / sum(map(len, prompts))

    scale(3)
    hit_rate()
    with_three = hit_rate()
    scale(2)
    with_two = hit_rate()
    print(f"Hit rate: {with_three:.1%} on three workers, {with_two:.1%} once one has left.")
    assert with_two >= 0.9 * with_three


def rotate(site):
    token_path = Path.home() / ".ray/auth_token"
    old, old_token, old_key = site.secrets(), token_path.read_text().strip(), site.key("tenant=web")
    ask(site.endpoint(old_key), "/v1/completions", prompt="Hello")
    with SteadyLoad(site.endpoint()) as load:
        site.follow("Rotate secrets")
        site.edit_secrets(f"{old_key} tenant=web, ", "")
        site.follow(*RESTART)
    print(f"Rotation: {load.check()}", flush=True)
    new = site.secrets()

    assert site.endpoint(old_key).post("/v1/completions", prompt="Hello").status_code == 401
    ask(site.endpoint(site.key("tenant=web")), "/v1/completions", prompt="Hello")
    assert site.endpoint().stats()["tenants"]["web"]["requests"] == 2

    passwords = [values["WARMFLEET_REDIS_PASSWORD"] for values in (old, new)]
    assert [redis_takes(site, password) for password in passwords] == [False, True]
    tokens = [old_token, token_path.read_text().strip()]
    assert [ray_takes(site, token) for token in tokens] == [False, True]
    assert new["WARMFLEET_SECRET"] != old["WARMFLEET_SECRET"]
    stats = site.endpoint().stats()
    for host in {process["node"] for process in stats["routers"] + stats["workers"]}:
        # Replicas inherit the raylet's environment, and write their titles over their own.
        assert new["WARMFLEET_SECRET"] in ssh(host, "cat /proc/$(pgrep -x raylet)/environ")
    check_one_proxy(site)
    print("The old key, password and token are refused, and the new ones work.", flush=True)


def redis_takes(site, password):
    try:
        return redis.Redis(site.head, 6380, password=password, retry=None).ping()
    except redis.AuthenticationError:
        return False


def ray_takes(site, token):
    """Ray's dashboard listens only on the head's loopback."""
    code = (
        "from http.client import HTTPConnection; it = HTTPConnection('127.0.0.1', 8265);"
        f"it.request('GET', '/api/version', headers={{'Authorization': 'Bearer {token}'}});"
        "print(it.getresponse().status)"
    )
    status = int(ssh(site.head, "python3", input=code))
    assert status in (200, 401, 403), status
    return status == 200


SCENARIOS = {"fresh": fresh, "upgrade": upgrade}


def main():
    names = sys.argv[1:] or list(SCENARIOS)
    if not set(names) <= SCENARIOS.keys():
        sys.exit(f"The scenarios are {' and '.join(SCENARIOS)}.")
    if "FAKE_HOSTS" in os.environ:
        SCENARIOS[names[0]](Site())
        return
    bare_hosts.prepare()
    for name in names:
        print(f"== {name}", flush=True)
        if bare_hosts.run_beside_new_hosts(sys.executable, "-m", "tests.hosts.ray_up", name):
            sys.exit(f"{name} failed.")


if __name__ == "__main__":
    main()
