"""Say, from the body of /stats, what would help the cluster most."""

from collections.abc import Iterator

from warmfleet.router.counting.stats import Stats, Summary

MIN_REQUESTS = 10  # Fewer say more about chance than about the traffic.
NOTABLE_SHARE = 0.05


def advise(stats: Stats) -> list[str]:
    """Return sentences that each name a finding and its remedy, faults first."""
    return [*_on_fleet(stats), *_on_traffic(stats["totals"])]


def _on_fleet(stats: Stats) -> Iterator[str]:
    workers = [worker for worker in stats["workers"] if not worker["draining"]]
    if not workers:
        yield "No worker is taking requests: look at the server's log."
    if stats["ledger_stale"]:
        yield "Redis is not working, so totals may lag and routing sees less: the log says why."
    waiting = sum(worker["num_waiting"] for worker in workers)
    running = sum(worker["num_running"] for worker in workers)
    if waiting > max(running, MIN_REQUESTS):
        yield f"{waiting:,} requests are waiting behind {running:,} running: add workers."


def _on_traffic(totals: Summary) -> Iterator[str]:
    offered = totals["requests"] + totals["rejected"]
    if offered < MIN_REQUESTS:
        return
    if (share := totals["rejected"] / offered) >= NOTABLE_SHARE:
        yield f"{share:.0%} of requests were turned away: add workers, or raise the limits."
    if not totals["prompt_tokens"]:
        return
    shares = {name: count / totals["prompt_tokens"] for name, count in totals["sources"].items()}
    if shares["evicted"] >= NOTABLE_SHARE:
        yield (
            f"{shares['evicted']:.0%} of prompt tokens had been evicted: "
            "add cache with --cache-tokens or --host-cache-tokens."
        )
    if (share := totals["recomputed_tokens"] / totals["prompt_tokens"]) >= NOTABLE_SHARE:
        yield _on_recomputing(share, totals)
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
    if shares["required"] >= 0.5:
        yield (
            f"{shares['required']:.0%} of prompt tokens could not use the cache: "
            "the prompts are very short, or the requests opt out of it."
        )
    if shares["new"] >= 0.9:
        yield (
            f"{shares['new']:.0%} of prompt tokens were new: if prompts should share a start, "
            "move what changes, such as a timestamp, to their end."
        )


def _on_recomputing(share: float, totals: Summary) -> str:
    finding = f"Work equal to {share:.0%} of prompt tokens was done twice"
    if totals["failovers"] > totals["preemptions"]:
        return f"{finding}, after workers were lost: look at their logs."
    return f"{finding}, after preemptions: raise --cache-tokens or use --admission reserve."
