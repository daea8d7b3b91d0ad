"""A scripted backend whose /stats has the whole shape that the fleet's has."""

import time

from tests.router.scripted import Scripted
from warmfleet.router.backend import Sources
from warmfleet.router.counting.advice import advise
from warmfleet.worker.protocol import Capacity, Load


def worker_stats(id="scripted", **changes):
    return {
        **{"id": id, "pid": 1, "node": "node-a", "device": "cpu", "draining": False},
        **Load(held_blocks=25, cached_blocks=60)._asdict(),
        **Capacity(16, 100, 0, 1600, 8)._asdict(),
        **{"kv_cache_usage": 0.25, "booked": 0, "indexed_blocks": 60, "index_agrees": True},
        "state_blocks": 0,
        **changes,
    }


def cluster_stats(sources, workers, **changes):
    prompt_tokens = sum(sources)
    counters = ["output_tokens", "recomputed_tokens", "preemptions", "failovers", "rejected"]
    totals = {
        **dict.fromkeys(counters, 0),
        "requests": 100,
        "prompt_tokens": prompt_tokens,
        "cached_tokens": sources.cached,
        "expected_tokens": sources.cached,
        "hit_rate": sources.cached / max(prompt_tokens, 1),
        "sources": sources._asdict(),
        "refusals": {},
        **changes,
    }
    stats = {
        **{"model": "small", "block_size": 16, "max_model_len": 1600, "ledger_stale": False},
        "ledger_partial": False,
        "viewer": {"tenant": "default", "role": "operator"},
        **{"time_s": time.time(), "totals": totals, "tenants": {"default": totals}},
        **{"routers": [{"id": "router", "pid": 2, "node": "node-a"}], "workers": workers},
    }
    return {**stats, "advice": advise(stats)}


class Reporting(Scripted):
    """Its totals are those of its jobs, unless a test sets `fixed_stats`."""

    fixed_stats = None

    async def stats(self, tenant):
        sources = Sources(*map(sum, zip(*(stream.sources for stream in self.streams), strict=True)))
        output_tokens = sum(stream.num_counted for stream in self.streams)
        return self.fixed_stats or cluster_stats(
            sources, [worker_stats()], requests=len(self.streams), output_tokens=output_tokens
        )
