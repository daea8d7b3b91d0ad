"""A run's figures as a Markdown table and as a chart."""

from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.peers.engines import GGUF_TYPES
from benchmarks.peers.workloads import DECODE_BATCHES, PREFILL_LENGTHS

OURS = "warmfleet"
NAMES = {"vllm": "vLLM", "llama.cpp": "llama.cpp", OURS: OURS}
COLORS = {"vllm": "#64748b", "llama.cpp": "#b6c0cf", OURS: "#ea580c"}
LIMITS = {"products": "matrix products alone", "memory": "reading the weights alone"}


class Row(NamedTuple):
    key: str
    label: str
    style: str = ",.0f"

    @property
    def is_time(self) -> bool:
        return self.label.endswith("(s)")


ROWS = [
    *(Row(f"decode_{batch}", f"Decode, {batch} at once (tokens/s)") for batch in DECODE_BATCHES),
    *(Row(f"prefill_{size}", f"Prefill, {size:,} tokens (tokens/s)") for size in PREFILL_LENGTHS),
    Row("chat_output_tokens_per_s", "Chats, output (tokens/s)"),
    Row("chat_ttft_p50_s", "Chats, median first token (s)", ".2f"),
    Row("chat_ttft_p99_s", "Chats, p99 first token (s)", ".2f"),
    Row("chat_hit_rate", "Chats, hit rate", ".1%"),
    Row("start_s", "Command to first answer (s)", ".1f"),
]


def ratio(engines: dict[str, dict[str, Any]], row: Row) -> str:
    """Our lead over the row's best peer. Above 1 is better, for a time as for a rate."""
    figures = {name: engine[row.key] for name, engine in engines.items() if engine.get(row.key)}
    if (ours := figures.pop(OURS, None)) is None or not figures:
        return ""
    rival = (min if row.is_time else max)(figures, key=figures.__getitem__)
    lead = figures[rival] / ours if row.is_time else ours / figures[rival]
    text = f"{lead:.2f}× {NAMES[rival]}"
    return f"**{text}**" if round(lead, 2) < 1 else text


def markdown(results: dict[str, Any]) -> str:
    engines, limits = results["engines"], results["limits"]
    columns = [*engines.values(), *(limits[name] for name in LIMITS)]
    table = [["", *(NAMES[name] for name in engines), *LIMITS.values(), "lead over the best peer"]]
    table.append(["---", *["--:"] * (len(columns) + 1)])
    for row in ROWS:
        cells = [format(each[row.key], row.style) if row.key in each else "" for each in columns]
        table.append([row.label, *cells, ratio(engines, row)])
    lines = [
        f"{results['model']} in {_weights(results)} on {results['hardware']},"
        f" with {results['cache_gib']} GiB of KV cache."
        f" Memory was read at {limits['memory']['bytes_per_s'] / 1e9:.0f} GB/s.",
        "",
        *(f"| {' | '.join(cells)} |" for cells in table),
    ]
    for name, engine in engines.items():
        lines += [f"\n{NAMES[name]} failed: {error}" for error in engine["errors"]]
    return "\n".join(lines) + "\n"


def _weights(results: dict[str, Any]) -> str:
    if quantization := results.get("quantization"):
        return f"{quantization} (llama.cpp in {GGUF_TYPES[quantization]}, the limits in bfloat16)"
    return "bfloat16"


def draw(results: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(12, 4.6), layout="constrained")
    figure.suptitle(f"{results['model']}, {_weights(results)}, {results['hardware']}")
    marks = {}
    for axes, row in zip(figure.subplots(2, len(ROWS) // 2).flat, ROWS, strict=True):
        found = {
            name: each[row.key] for name, each in results["engines"].items() if row.key in each
        }
        colors = [COLORS[name] for name in found]
        bars = axes.bar([NAMES[name] for name in found], list(found.values()), color=colors)
        axes.bar_label(bars, [format(value, row.style) for value in found.values()], fontsize=9)
        limits = {
            name: results["limits"][name][row.key]
            for name in LIMITS
            if row.key in results["limits"][name]
        }
        for name, dashes in zip(LIMITS, ["--", ":"], strict=True):
            if name in limits and limits[name] <= 2 * min(limits.values()):
                marks[LIMITS[name]] = axes.axhline(limits[name], color="#334155", ls=dashes, lw=1)
        axes.set_title(row.label, fontsize=9)
        axes.tick_params(labelsize=8, length=0)
        axes.set_yticks([])
        axes.margins(y=0.15)
        axes.spines[["top", "right", "left"]].set_visible(False)
    figure.legend(marks.values(), marks.keys(), loc="outside lower center", ncols=2, frameon=False)
    figure.savefig(path, dpi=100)
