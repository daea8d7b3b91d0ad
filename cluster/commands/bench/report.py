"""Turn answers into figures, and figures into a table."""

from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from rich.table import Table
from rich.text import Text

from warmfleet.cluster.commands.bench.client import TimedReply

# A figure's key, its label, the factor to its unit, and its format.
ROWS = [
    ("requests", "Requests", 1, ",.0f"),
    ("failures", "Failures", 1, ",.0f"),
    ("duration_s", "Duration (s)", 1, ",.2f"),
    ("requests_per_s", "Requests a second", 1, ",.2f"),
    ("prompt_tokens_per_s", "Prompt tokens a second", 1, ",.1f"),
    ("output_tokens_per_s", "Output tokens a second", 1, ",.1f"),
    ("hit_rate", "Hit rate", 1, ".1%"),
    ("ttft_mean_s", "First token, mean (ms)", 1000, ",.1f"),
    ("ttft_p50_s", "First token, median (ms)", 1000, ",.1f"),
    ("ttft_p99_s", "First token, p99 (ms)", 1000, ",.1f"),
    ("tbt_mean_s", "Between tokens, mean (ms)", 1000, ",.1f"),
    ("tbt_p50_s", "Between tokens, median (ms)", 1000, ",.1f"),
    ("tbt_p99_s", "Between tokens, p99 (ms)", 1000, ",.1f"),
    ("gap_p99_s", "Pause in a stream, p99 (ms)", 1000, ",.1f"),
]


def summarize(answers: Sequence[TimedReply]) -> dict[str, Any]:
    """A failed request adds to the duration and to nothing else. What is unknown is None."""
    good = [answer for answer in answers if answer.error is None]
    duration_s = max(a.ended_s for a in answers) - min(a.sent_s for a in answers)
    prompt_tokens = sum(a.prompt_tokens for a in good)
    output_tokens = sum(a.output_tokens for a in good)
    cached = [a.cached_tokens for a in good if a.cached_tokens is not None]
    # A chunk may carry several tokens, so each answer's span is divided by its counted tokens.
    between_s = [
        (a.chunks_s[-1] - a.chunks_s[0]) / (a.output_tokens - 1)
        for a in good
        if a.output_tokens > 1
    ]
    return {
        "requests": len(answers),
        "failures": len(answers) - len(good),
        "errors": dict(Counter(a.error for a in answers if a.error).most_common()),
        "duration_s": duration_s,
        "prompt_tokens": prompt_tokens,
        "output_tokens": output_tokens,
        "cached_tokens": sum(cached) if cached else None,
        "hit_rate": sum(cached) / prompt_tokens if cached else None,
        "requests_per_s": len(good) / duration_s,
        "prompt_tokens_per_s": prompt_tokens / duration_s,
        "output_tokens_per_s": output_tokens / duration_s,
        **_spread("ttft", [a.chunks_s[0] - a.sent_s for a in good]),
        **_spread("tbt", between_s),
        **_spread("gap", [late - early for a in good for early, late in pairwise(a.chunks_s)]),
    }


def _spread(name: str, times_s: list[float]) -> dict[str, float | None]:
    keys = [f"{name}_mean_s", f"{name}_p50_s", f"{name}_p99_s"]
    if not times_s:
        return dict.fromkeys(keys)
    values = [np.mean(times_s), *np.percentile(times_s, [50, 99])]
    return dict(zip(keys, map(float, values), strict=True))


def tabulate(results: Sequence[dict[str, Any]]) -> Table:
    """One column for each server, and for two, the ratio between them."""
    table = Table("", box=None)
    for result in results:
        table.add_column(Text(result["url"].partition("://")[2]), justify="right", overflow="fold")
    if len(results) == 2:
        table.add_column("first / second", justify="right")
    for key, label, factor, style in ROWS:
        values = [result[key] for result in results]
        cells = ["-" if value is None else format(value * factor, style) for value in values]
        if len(values) == 2:
            cells.append(f"{values[0] / values[1]:.2f}×" if all(values) else "-")
        table.add_row(label, *cells)
    return table
