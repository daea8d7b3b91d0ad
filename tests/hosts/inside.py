"""The hosts' processes and files, as the lab sees them.

The hosts' process tables lie inside the lab's, so the lab can watch and signal every process
without ssh. It knows each by another pid than the one in /stats.
"""

import os
import re
from contextlib import suppress
from pathlib import Path

import psutil


def hosts():
    return os.environ["FAKE_HOSTS"].split()


def processes():
    """{(host's address, pid on that host): process} for all that lives on the hosts."""
    found = {}
    for process in psutil.process_iter():
        with suppress(OSError, psutil.Error):
            status = Path(f"/proc/{process.pid}/status").read_text()
            pids = re.search(r"NSpid:(.*)", status)[1].split()
            if len(pids) == 2 and process.status() != psutil.STATUS_ZOMBIE:
                routes = Path(f"/proc/{process.pid}/net/fib_trie").read_text().split()
                found[next(it for it in hosts() if it in routes), int(pids[1])] = process
    return found


def root(host):
    """A host's file system."""
    return Path(f"/proc/{processes()[host, 1].pid}/root")


def in_network(host):
    """What goes before a command to run it in a host's network."""
    return ["nsenter", f"--net=/proc/{processes()[host, 1].pid}/ns/net"]


def name(process):
    """The program's name, or Ray's title for a Python process. It is empty once that has ended."""
    with suppress(psutil.Error):
        words = process.cmdline()
        script = next((word for word in words[:3] if word.endswith(".py")), None)
        return Path((script or "".join(words[:1])).split(" ")[0]).name
    return ""
