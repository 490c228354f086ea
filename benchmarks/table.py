"""Renders results.json files as Markdown tables on stdout, and as an SVG chart.

A workload's row always comes whole from one file, so both sides of a ratio ran in one command. Where several files
have it, the last one counts.
"""

import argparse
import math
import statistics
from collections.abc import Iterable, Sequence
from html import escape
from pathlib import Path

from benchmarks.results import EXTRA, NEGLIGIBLE_LOSS, SURVEY, TEN, WAYS, WIDE, Results, Row


def markdown(runs: Sequence[Results]) -> str:
    ten, wide, extra = (_rows(runs, names) for names in (TEN, WIDE, EXTRA + SURVEY))
    machines = dict.fromkeys(", ".join(f"{key}: {value}" for key, value in run.machine.items()) for run in runs)
    parts = [*machines, "```\n" + "\n".join(run.command for run in runs) + "\n```"]
    if ten:
        parts += ["Milliseconds per run, and how many times faster Hotroute is:", _speed(ten, with_mean=True)]
    if wide:
        parts += ["The wide set:", _speed(wide, with_mean=True)]
    if extra:
        parts += ["Other architectures, outside the mean:", _speed(extra, with_mean=False)]
    parts += [
        f"Loss is 1 - cosine against float32. A time counts only if its loss is under {NEGLIGIBLE_LOSS:.0e}, or at "
        "most twice that of the fastest PyTorch way. Brackets hold that way's figures.",
        "Builds and start-up:",
        _costs(ten + wide + extra),
    ]
    failures = [f"- {row.workload}, {stage}: {why}" for row in ten + wide + extra for stage, why in row.errors.items()]
    if failures:
        parts += ["Not measured:", "\n".join(failures)]
    return "\n\n".join(parts) + "\n"


def chart(runs: Sequence[Results]) -> str:
    """A bar for each workload of the two sets: its ratio over the best PyTorch way."""
    bars: list[tuple[str, float | None]] = []
    for rows in filter(None, (_rows(runs, TEN), _rows(runs, WIDE))):
        ratios = [row.ratio(row.best) for row in rows]
        bars += [*zip((row.workload for row in rows), ratios, strict=True), _mean(ratios)]
    left, span, top, pitch = 220, 460, 60, 26
    scale = span / math.ceil(max(1, *(ratio or 0 for _, ratio in bars)))
    bottom = top + pitch * len(bars)
    devices = escape(", ".join(dict.fromkeys(run.machine["device"] for run in runs)))
    shapes = [
        '<rect width="100%" height="100%" fill="#fff"/>',
        '<text x="16" y="24" font-size="15" font-weight="600">Speed-up over the fastest PyTorch way</text>',
        f'<text x="16" y="43" fill="#59636e">{devices}</text>',
    ]
    for position, (name, ratio) in enumerate(bars):
        y, width = top + position * pitch, (ratio or 0) * scale
        colour = "#9a3412" if name not in TEN + WIDE else "#ea7a3b"
        value = f"{ratio:.2f}&#215;" if ratio else "no valid time"
        shapes += [
            f'<text x="{left - 10}" y="{y + 14}" text-anchor="end">{escape(name)}</text>',
            f'<rect x="{left}" y="{y}" width="{width:.1f}" height="18" rx="2" fill="{colour}"/>',
            f'<text x="{left + max(width, scale) + 6:.1f}" y="{y + 14}">{value}</text>',
        ]
    shapes += [
        f'<path d="M{left + scale:.1f} {top - 6}V{bottom}" stroke="#1f2328" stroke-dasharray="3 3"/>',
        f'<text x="{left + scale:.1f}" y="{bottom + 15}" text-anchor="middle" fill="#59636e">PyTorch</text>',
    ]
    size = f'width="{left + span + 70}" height="{bottom + 28}"'
    style = 'font-family="system-ui, sans-serif" font-size="13" fill="#1f2328"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {size} {style}>', *shapes, "</svg>\n"])


def _rows(runs: Sequence[Results], names: Sequence[str]) -> list[Row]:
    latest = {row.workload: row for run in runs for row in run.rows}
    return [latest[name] for name in names if name in latest]


def _mean(ratios: Sequence[float | None]) -> tuple[str, float | None]:
    """The geometric mean, under a label that admits it when any of the ten is missing."""
    counted = [ratio for ratio in ratios if ratio]
    label = "geometric mean" + ("" if len(counted) == len(TEN) else f" of {len(counted)} of the ten")
    return label, statistics.geometric_mean(counted) if counted else None


def _speed(rows: Sequence[Row], with_mean: bool) -> str:
    ways = [way for way in WAYS if any(way in row.peers for row in rows)]
    over_best = [row.ratio(row.best) for row in rows]
    over_graph = [row.ratio(row.peers.get("graph")) for row in rows]
    lines = []
    for row, best, graph in zip(rows, over_best, over_graph, strict=True):
        times = [_cell(timing and timing.ms, ".3f") for timing in [*map(row.peers.get, ways), row.ours]]
        loss = launches = "-"
        share = _cell(row.floor_ms and row.ours and row.floor_ms / row.ours.ms, ".0%")
        if row.ours:
            loss = f"{_cell(row.ours.loss, '.1e')} ({_cell(row.best and row.best.loss, '.1e')})"
            loss += "" if row.accurate else " **fails**"
            launches = f"{row.ours.launches} ({_cell(row.best and row.best.launches, 'd')})"
        lines.append([row.workload, *times, _cell(best, ".2f"), _cell(graph, ".2f"), share, loss, launches])
    if with_mean:
        (label, best), (_, graph) = _mean(over_best), _mean(over_graph)
        lines.append(
            [f"**{label}**", *[""] * (len(ways) + 1), f"**{_cell(best, '.2f')}**", _cell(graph, ".2f"), *[""] * 3]
        )
    return _table(["Workload", *ways, "Hotroute", "Over the best", "Over graph", "Floor", "Loss", "Launches"], lines)


def _costs(rows: Sequence[Row]) -> str:
    columns = {
        "Cold build, s": [_cell(row.cold_build_s, ".1f") for row in rows],
        "Build with a shared cache, s": [_cell(row.shared_cache_build_s, ".1f") for row in rows],
        "torch.compile's main process, CPU s": [_cell(_compile_cpu_s(row), ".1f") for row in rows],
        "Warm build, s": [_cell(row.warm_build_s, ".1f") for row in rows],
        "Build's peak memory, GB": [_cell(row.build_peak_bytes, ".2f", 1e9) for row in rows],
        "Weights, GB": [_cell(row.weight_bytes, ".2f", 1e9) for row in rows],
        "Activation memory, MB": [_cell(row.arena_bytes, ".1f", 1e6) for row in rows],
        "Peak of live tensors, MB": [_cell(row.live_bytes, ".1f", 1e6) for row in rows],
        "Host time per enqueue, µs": [_cell(row.enqueue_us, ".1f") for row in rows],
        "Load to first result, s": [_cell(row.first_result_s, ".2f") for row in rows],
    }
    filled = {title: cells for title, cells in columns.items() if set(cells) != {"-"}}
    return _table(["Workload", *filled], zip([row.workload for row in rows], *filled.values(), strict=True))


def _compile_cpu_s(row: Row) -> float | None:
    """PyTorch's builds share the cores, so their wall time overstates what one takes alone. This leaves out waits."""
    return timing.build_cpu_s if (timing := row.peers.get("compile")) else None


def _cell(value: float | None, form: str, unit: float | None = None) -> str:
    return "-" if value is None else format(value / unit if unit else value, form)


def _table(titles: Sequence[str], lines: Iterable[Sequence[str]]) -> str:
    rule = ["---", *["---:"] * (len(titles) - 1)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [titles, rule, *lines])


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.table", description=__doc__)
    parser.add_argument("results", nargs="+", type=Path, metavar="JSON")
    parser.add_argument("--svg", type=Path, help="also write the chart here")
    options = parser.parse_args()
    runs = [Results.read(path) for path in options.results]
    print(markdown(runs), end="")
    if options.svg:
        options.svg.write_text(chart(runs), encoding="utf-8")


if __name__ == "__main__":
    main()
