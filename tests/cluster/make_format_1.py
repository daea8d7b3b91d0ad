"""Makes format_1.json: a ledger as two earlier commits wrote it, with their own code.

    python -m tests.cluster.make_format_1

92e73a0 is the release. 14311e4 came after it, and its bodies also have a "number".
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.harness import ROOT, RedisServer

COMMITS = ("92e73a0", "14311e4")
KEYS = ("warmfleet:v1:test:ledger:numbers", "warmfleet:v1:test:ledger:bodies")
# Two routers book some requests. It prints the totals as that commit's code adds them up.
PROGRAM = """
import asyncio, json, os, random, sys
from importlib import import_module
from warmfleet.router.backend import Sources

url, commit = sys.argv[1:]
modules = ("router.ledger", "cluster.store", "cluster.ledger_store")
if commit != "92e73a0":
    modules = ("router.counting.ledger", "cluster.store.client", "cluster.store.ledger_store")
counting, client, storing = (import_module("warmfleet." + name) for name in modules)
assert counting.__file__.startswith(os.getcwd()) and client.FORMAT_VERSION == 1

async def main():
    random.seed(commit)
    for number in range(2):
        ledger = counting.Ledger(f"r-{commit}-{number}")
        stored = storing.LedgerStore(client.Store(url, None, "test"), ledger)
        running = asyncio.create_task(stored.run())
        for tenant in random.choices(["acme", "default", "M\\u00fcller & Co"], k=8):
            sources = Sources(*(random.randrange(100) for _ in Sources._fields))
            ledger.book_prompt(tenant, sources, random.randrange(300))
            ledger.count(tenant, "output_tokens", random.randrange(50))
            ledger.count(tenant, random.choice(["ended_stop", "ended_length", "rejected"]))
            ledger.observe("request_prompt_tokens", sum(sources))
            ledger.observe("e2e_request_latency_seconds", random.expovariate(1))
            await stored.save()
        assert await stored.refresh()
        running.cancel()
    totals = counting.add_up(ledger.records().values())
    tenants = {name: counting.summarize(counts) for name, counts in totals.tenants.items()}
    histograms = {name: cells for name, cells in totals.histograms.items() if any(cells)}
    print(json.dumps({"tenants": tenants, "histograms": histograms}))

asyncio.run(main())
"""


def run(commit, server):
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.check_output(
            ["git", "archive", commit, "--prefix=warmfleet/"], cwd=ROOT
        )
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        # Without the site's hooks, `warmfleet` is that folder and not the installed package.
        path = [folder, *(entry for entry in sys.path if entry.endswith("site-packages"))]
        command = [sys.executable, "-S", "-c", f"import sys; sys.path[:1] = {path}\n{PROGRAM}"]
        shown = json.loads(subprocess.check_output([*command, server.url, commit], cwd=folder))
    dump = {key: server.client.hgetall(key) for key in KEYS}
    keys = {key: {k.decode(): v.decode() for k, v in dump[key].items()} for key in KEYS}
    server.client.flushall()
    return {"keys": keys, **shown}


if __name__ == "__main__":
    with RedisServer() as redis:
        lines = [f'"{commit}": {json.dumps(run(commit, redis))}' for commit in COMMITS]
    Path(__file__).with_name("format_1.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
