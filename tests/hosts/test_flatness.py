"""The soak's checks can fail. The soak itself takes too long to show that."""

import mmap
import sys

import psutil
import pytest

from tests.hosts.flatness import LOG_BYTES, MIB, judge
from tests.hosts.footprint import take_peak_memory

PREFIX = "warmfleet:v2:{default}:"


def healthy_sample(number):
    """One of 40 rounds, with a restarted router in every fourth, and swings that are no growth."""
    routers = [f"r-{start}" for start in range(2 + number // 4)]
    swinging = {"memory": (200 + number % 5 * 8) * MIB, "descriptors": 50 + number % 3}
    names = ("router", "worker", "gcs_server")
    keys = {"ledger:records": number % 4 * 64, "events": 2000 + number, "blocks:w-0": 1024}
    return {
        "requests": 2500 * number,
        "started": [*routers, "w-0"],
        "worker_blocks": [1024],
        "processes": {name: {"name": name, "threads": 9, **swinging} for name in names},
        "logs": {f"{name}{backup}.err": LOG_BYTES for name in routers for backup in ("", ".1")},
        "keys": {PREFIX + name: length for name, length in keys.items()},
        "redis_clients": 9,
        "redis_memory": 3 * MIB + number % 4 * 32768,
    }


def leak(*path, each_round):
    def plant(sample, number):
        for step in path[:-1]:
            sample = sample[step]
        sample[path[-1]] = sample.get(path[-1], 0) + int(each_round * number)

    return plant


def litter(field, name, value, each_round=1):
    def plant(sample, number):
        sample[field] |= {f"{name}{i}": value for i in range(each_round * number)}

    return plant


LEAKS = {
    "router (router): memory": leak("processes", "router", "memory", each_round=100 * 2500),
    "gcs_server (gcs_server): memory": leak("processes", "gcs_server", "memory", each_round=MIB),
    "worker (worker): descriptors": leak("processes", "worker", "descriptors", each_round=0.25),
    "worker (worker): threads": leak("processes", "worker", "threads", each_round=0.25),
    "gcs_server (gcs_server): threads": leak("processes", "gcs_server", "threads", each_round=0.5),
    "processes": lambda sample, number: litter("processes", "stray", {})(sample, number - 1),
    "log unrotated.log": leak("logs", "unrotated.log", each_round=3 * 2500),
    "logs, not counting backups": litter("logs", "log", 1, each_round=4),
    "Redis: memory": leak("redis_memory", each_round=25 * 2500),
    "Redis: connections": leak("redis_clients", each_round=0.25),
    "Redis: keys": litter("keys", PREFIX + "blocks:w-", 1),
    "Redis: length of events": leak("keys", PREFIX + "events", each_round=10),
    "Redis: length of ledger:records": leak("keys", PREFIX + "ledger:records", each_round=50),
    "Redis: length of unknown": leak("keys", PREFIX + "unknown", each_round=0.1),
}


def grown(plant):
    samples = [healthy_sample(number) for number in range(1, 41)]
    for number, sample in enumerate(samples, start=1):
        plant(sample, number)
    return [row.name for row in judge(samples) if not row.is_flat]


def test_swings_and_what_restarts_leave_behind_are_flat():
    assert grown(lambda *_: None) == []


@pytest.mark.parametrize("name", LEAKS)
def test_a_planted_leak_is_named(name):
    assert grown(LEAKS[name]) == [name]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_peak_between_two_samples_is_seen_once():
    process = psutil.Process()
    take_peak_memory(process)
    with mmap.mmap(-1, 64 * MIB, flags=mmap.MAP_PRIVATE) as memory:
        memory[:: mmap.PAGESIZE] = bytes(len(memory) // mmap.PAGESIZE)
    with_peak, after = take_peak_memory(process), take_peak_memory(process)
    assert with_peak - after == pytest.approx(64 * MIB, rel=0.25)
