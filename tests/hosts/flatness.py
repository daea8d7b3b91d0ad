"""What "flat" means in the soak, as limits on the samples of `footprint.py`.

The first quarter of the requests warms the cluster up. The second quarter is the baseline, and the
last is held to it, so half of the requests lie between the two.

- Memory swings as bounded tables turn over, so its peaks are compared.
- A count of descriptors, threads, processes or keys is briefly higher after a fault. It has grown
  if it never again comes down to the baseline's highest.
- A router logs a line for each request, so logs are flat only by rotation. The soak lowers Ray's
  cap until it is reached many times over. No file may pass it, and only a restart may add files.
- Each of Redis's keys must be one of docs/redis.md, and within the length that is promised there.
"""

import re
from typing import NamedTuple

KIB, MIB = 1 << 10, 1 << 20
LOG_BYTES = 256 * KIB
SMALL_LOGS = {"RAY_ROTATION_MAX_BYTES": LOG_BYTES, "RAY_ROTATION_BACKUP_COUNT": 1}

MEMORY_SLACK = 4 * MIB
REDIS_SLACK = MIB  # The stream keeps a number of batches, whose size follows the load.
RAY_THREAD_SLACK = 2  # Ray's own processes have pools that start a thread on demand, and keep it.
STREAM_LENGTH = 2100  # Redis trims by nodes of a hundred entries.
LEDGER_RECORDS = 5 * 256  # Of two routers, and of three that ended too lately to have been folded.

# What each restarted replica may leave behind.
RAY_BYTES_A_RESTART = 256 * KIB  # Ray's records of a dead actor, in each of its own processes.
LOGS_A_RESTART = 8
DESCRIPTORS_A_RESTART = {"log_monitor.py": 2}  # It follows each replica's stdout and stderr.


class Row(NamedTuple):
    name: str
    baseline: int
    value: int
    limit: int

    @property
    def is_flat(self):
        return self.value <= self.limit


def judge(samples):
    """Return a row for each thing that is held flat."""
    total = samples[-1]["requests"]
    early = [it for it in samples if total / 4 < it["requests"] <= total / 2]
    late = [it for it in samples if 3 * total / 4 < it["requests"]]
    restarts = len(late[-1]["started"]) - len(early[0]["started"])

    def peaks(name, read, slack):
        baseline = max(map(read, early))
        return Row(name, baseline, max(map(read, late)), baseline + slack)

    def counts(name, read, slack=0):
        baseline = max(map(read, early))
        return Row(name, baseline, min(map(read, late)), baseline + slack)

    rows = []
    for key, name in _long_lived(samples).items():

        def of_process(field, key=key):
            return lambda sample: sample["processes"][key][field]

        is_rays = name not in ("router", "worker")
        slack = MEMORY_SLACK + is_rays * RAY_BYTES_A_RESTART * restarts
        rows.append(peaks(f"{name} ({key}): memory", of_process("memory"), slack))
        slack = DESCRIPTORS_A_RESTART.get(name, 0) * restarts
        rows.append(counts(f"{name} ({key}): descriptors", of_process("descriptors"), slack))
        slack = is_rays * RAY_THREAD_SLACK
        rows.append(counts(f"{name} ({key}): threads", of_process("threads"), slack))
    return [
        *rows,
        counts("processes", lambda sample: len(sample["processes"])),
        peaks("logs, not counting backups", _count_logs, LOGS_A_RESTART * restarts),
        *_log_sizes(early[-1]["logs"], late[-1]["logs"]),
        peaks("Redis: memory", lambda sample: sample["redis_memory"], REDIS_SLACK),
        counts("Redis: connections", lambda sample: sample["redis_clients"]),
        counts("Redis: keys", lambda sample: len(sample["keys"])),
        *_key_lengths(early, late),
    ]


def table(rows):
    lines = [f"{'':70}{'baseline':>14}{'at the end':>14}{'limit':>14}"]
    for row in rows:
        figures = "".join(f"{figure:14,}" for figure in row[1:])
        lines.append(f"{row.name[-70:]:70}{figures}{'' if row.is_flat else '  GROWN'}")
    return "\n".join(lines)


def _long_lived(samples):
    """The name of each process that is in every sample."""
    names = {key: process["name"] for key, process in samples[0]["processes"].items()}
    kept = {key: it for key, it in names.items() if all(key in s["processes"] for s in samples)}
    assert {"router", "worker"} <= set(kept.values()), "no router or no worker lived throughout"
    return kept


def _count_logs(sample):
    return len({re.sub(r"\.1(?=\.|$)", "", name) for name in sample["logs"]})


def _log_sizes(early, late):
    """A row for the largest file, and one for each other that is too large."""
    names = sorted(late, key=late.get, reverse=True)
    rows = [Row(f"log {name}", early.get(name, 0), late[name], LOG_BYTES) for name in names]
    return [rows[0], *(row for row in rows[1:] if not row.is_flat)]


def _key_lengths(early, late):
    def longest(samples):
        lengths = {}
        for sample in samples:
            for key, length in sample["keys"].items():
                kind = re.sub(r"w-\w+$", "ID", key.split(":", 3)[-1])
                lengths[kind] = max(length, lengths.get(kind, 0))
        return lengths

    limits = {
        "ledger:records": LEDGER_RECORDS,
        "events": STREAM_LENGTH,
        "workers": len(late[-1]["worker_blocks"]),
        "head:ID": 3,
        "blocks:ID": max(late[-1]["worker_blocks"]),
    }
    before = longest(early)
    return [
        Row(f"Redis: length of {kind}", before.get(kind, 0), length, limits.get(kind, 0))
        for kind, length in sorted(longest(late).items())
    ]
