"""Say, from the body of /stats and from recent traffic, what would help the cluster most."""

from collections import Counter
from collections.abc import Iterator
from math import ceil
from typing import cast

from warmfleet.router.backend import Sources
from warmfleet.router.counting.recent import EARLY_TOKENS, NAMES
from warmfleet.router.counting.stats import Stats, WorkerStats

MIN_REQUESTS = 10  # Fewer say more about chance than about the traffic.
NOTABLE_SHARE = 0.05
EARLY_SHARE = 0.6  # A healthy chat's first turn may be early too: half of all, with two turns.
DISK_LEAD = 2  # A disk is worth having if it is this many times as fast as computing.
FULL_SHARE = 0.9
_ON_LOST_WORKERS = "A lost one is replaced where there is room, and the log says why it went."


def advise(stats: Stats, recent: Counter[str] | None = None) -> list[str]:
    """Return sentences that each name a finding and its remedy, faults first.

    `recent` is how much the ledger's counts have grown lately. Without it, the totals are judged.
    """
    if recent is None:
        totals = cast(dict[str, int], {**stats["totals"], **stats["totals"]["sources"]})
        recent = Counter({name: totals.get(name, 0) for name in NAMES})
    return [*_on_fleet(stats), *_on_traffic(recent, stats["workers"])]


def _on_fleet(stats: Stats) -> Iterator[str]:
    workers = [worker for worker in stats["workers"] if not worker["draining"]]
    match stats.get("state", "serving" if workers else "down"):
        case "starting":
            yield "The fleet is starting: requests wait until a worker has loaded the model."
        case "down":
            yield f"No worker is taking requests. {stats.get('trouble') or _ON_LOST_WORKERS}"
        case "short":
            yield f"Fewer workers are taking requests than were asked for. {_ON_LOST_WORKERS}"
    if stats["ledger_stale"]:
        yield "Redis is not working, so totals may lag and routing sees less: the log says why."
    waiting = sum(worker["num_waiting"] for worker in workers)
    running = sum(worker["num_running"] for worker in workers)
    if waiting > max(running, MIN_REQUESTS):
        yield f"{waiting:,} requests are waiting behind {running:,} running: add workers."


def _on_traffic(counts: Counter[str], workers: list[WorkerStats]) -> Iterator[str]:
    offered = counts["requests"] + counts["rejected"]
    if offered < MIN_REQUESTS:
        return
    if (share := counts["rejected"] / offered) >= NOTABLE_SHARE:
        yield f"{share:.0%} of requests were turned away: add workers, or raise the limits."
    if prompt_tokens := sum(counts[source] for source in Sources._fields):
        shares = {name: counts[name] / prompt_tokens for name in NAMES}
        yield from _on_waste(shares, counts, workers)
        yield from _on_prompts(shares, counts)


def _on_waste(
    shares: dict[str, float], counts: Counter[str], workers: list[WorkerStats]
) -> Iterator[str]:
    """Work that the fleet had done before. `shares` are counts over the prompt tokens."""
    has_disk = any(worker.get("max_disk_bytes") for worker in workers)
    if shares["lost_tokens"] >= NOTABLE_SHARE:
        remedy = "" if has_disk else " With --disk-cache, a cache outlives its worker."
        yield (
            f"{shares['lost_tokens']:.0%} of prompt tokens had been lost with a worker or in a "
            "reset of the cache: it fills again by itself, and a larger one would not help."
            + remedy
        )
    if (share := shares["evicted"] - shares["lost_tokens"]) >= NOTABLE_SHARE:
        yield f"{share:.0%} of prompt tokens had been evicted: {_on_evictions(workers, has_disk)}"
    if shares["recomputed_tokens"] >= NOTABLE_SHARE:
        yield _on_recomputing(shares["recomputed_tokens"], counts)
    if shares["elsewhere"] >= NOTABLE_SHARE:
        yield (
            f"{shares['elsewhere']:.0%} of prompt tokens were cached on another worker: "
            "keep --routing affinity, and add workers if the holders are busy."
        )
    if shares["stateless"] >= NOTABLE_SHARE:
        yield (
            f"{shares['stateless']:.0%} of prompt tokens were cached, but had no saved state to "
            "resume from: end shared text with a message or a cache breakpoint, send replies back "
            "unchanged, or add cache with --cache-tokens or --host-cache-tokens."
        )


def _on_evictions(workers: list[WorkerStats], has_disk: bool) -> str:
    """A disk helps if it gives KV faster than a worker computes it."""
    more_memory = "add cache with --cache-tokens or --host-cache-tokens"
    if not has_disk:
        rates = (
            w["prefill_tokens_per_s"] * w.get("block_bytes", 0) / w["block_size"] for w in workers
        )
        mb_per_s = ceil(DISK_LEAD * max(rates, default=0) / 1e6)
        speed = f" that reads {mb_per_s:,} MB/s or more for each worker" if mb_per_s else ""
        return f"{more_memory}, or with --disk-cache on a disk{speed}."
    if any(0 < w.get("disk_tokens_per_s", 0) <= w["prefill_tokens_per_s"] for w in workers):
        return f"the disk is slower than computing, so use a faster one, or {more_memory}."
    if any(w.get("disk_bytes", 0) >= FULL_SHARE * w.get("max_disk_bytes", 0) for w in workers):
        return "the disk cache is full, so raise --disk-cache-gib. `warmfleet replay` says how far."
    return f"the disk cache has room, so see the log for its faults, or {more_memory}."


def _on_prompts(shares: dict[str, float], counts: Counter[str]) -> Iterator[str]:
    """Misses that only the callers can prevent."""
    if shares["required"] >= 0.5:
        yield (
            f"{shares['required']:.0%} of prompt tokens could not use the cache: "
            "the prompts are very short, or the requests opt out of it."
        )
    remedy = (
        "if prompts should share a start, move what changes, such as a timestamp, to their end."
    )
    early = counts["early_prompts"] / max(counts["requests"], 1)
    if max(early, shares["early_tokens"]) >= EARLY_SHARE:
        yield (
            f"{early:.0%} of prompts left the cache within their first {EARLY_TOKENS} tokens, "
            f"which cost {shares['early_tokens']:.0%} of prompt tokens: {remedy}"
        )
    elif shares["new"] >= 0.9:
        yield f"{shares['new']:.0%} of prompt tokens were new: {remedy}"


def _on_recomputing(share: float, counts: Counter[str]) -> str:
    finding = f"Work equal to {share:.0%} of prompt tokens was done twice"
    if counts["failovers"] > counts["preemptions"]:
        return f"{finding}, after workers were lost: look at their logs."
    return f"{finding}, after preemptions: raise --cache-tokens or use --admission reserve."
