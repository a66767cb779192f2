"""The real layers' rows as Markdown tables and a plot."""

from __future__ import annotations

import collections
import itertools
import statistics
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from benchmarks.peers import PEERS
from benchmarks.real_layers import CONTENDERS

Row = dict[str, Any]
Times = dict[tuple[str, str], dict[str, float]]  # seconds by contender and pass, then by layer

LAYOUTS = {True: "channels last", False: "channels first"}
TITLES = {
    "forward": "forward",
    "backward": "forward + backward",
    "recomputing": "forward + backward, recomputing",
}


def markdown(table: Iterable[Sequence[str]]) -> str:
    heading, *body = table
    return "".join(f"| {' | '.join(row)} |\n" for row in [heading, ["---"] * len(heading), *body])


def _times(rows: Sequence[Row], **where: Any) -> Times:
    times: Times = collections.defaultdict(dict)
    for row in rows:
        if "seconds" in row and all(row[key] == value for key, value in where.items()):
            times[row["contender"], row["pass"]][row["layer"]] = row["seconds"]
    return times


def _ratio(times: Times, name: str, base: str, step: str) -> float | None:
    """The geometric mean, over the layers that both run."""
    ratios = [t / times[base, step][layer] for layer, t in times[name, step].items()]
    return statistics.geometric_mean(ratios) if ratios else None


def _cell(value: float | None) -> str:
    return "" if value is None else f"{value:.3g}" if value < 1000 else f"{value:.0f}"


def _summary(rows: Sequence[Row], **where: Any) -> Iterator[list[str]]:
    by_layout = {last: _times(rows, **where, last=last, within=False) for last in LAYOUTS}
    columns = list(itertools.product(TITLES, LAYOUTS))
    yield ["", *(f"{TITLES[step]}, {LAYOUTS[last].split()[1]}" for step, last in columns)]
    for name, base in [("lrnjax", "floor"), *((name, "lrnjax") for name in CONTENDERS[1:])]:
        cells = [_cell(_ratio(by_layout[last], name, base, step)) for step, last in columns]
        if any(cells):
            yield [f"{name} ÷ {base}", *cells]


def _each_layer(times: Times, step: str) -> Iterator[list[str]]:
    names = [name for name in ("floor", *CONTENDERS) if times[name, step]]
    yield ["ms", *names]
    for layer in times["floor", step]:
        seconds = (times[name, step].get(layer) for name in names)
        yield [layer, *(_cell(t and t * 1e3) for t in seconds)]


def _closest_peer(rows: Sequence[Row], **where: Any) -> str:
    margins = [
        (t / times["lrnjax", step][layer], f"{name}, {layer}, {LAYOUTS[last]}, {TITLES[step]}")
        for last in LAYOUTS
        for times in [_times(rows, **where, last=last)]
        for name, step in itertools.product(PEERS, TITLES)
        for layer, t in times[name, step].items()
    ]
    return "The closest peer takes {:.2f}× as long ({}).\n".format(*min(margins)) if margins else ""


def render(rows: Sequence[Row]) -> str:
    parts = []
    for batch, recycled in dict.fromkeys((row["batch"], row["recycled"]) for row in rows):
        where = {"batch": batch, "recycled": recycled}
        parts.append(f"## Batch {batch}, {'recycled' if recycled else 'fresh'} buffers\n")
        parts.append("Ratios of time: geometric means over the across-channel layers.\n")
        parts += [markdown(_summary(rows, **where)), _closest_peer(rows, **where)]
        for last, step in itertools.product(LAYOUTS, TITLES):
            parts.append(f"### {LAYOUTS[last]}, {TITLES[step]}\n")
            parts.append(markdown(_each_layer(_times(rows, **where, last=last), step)))
    parts.append("## Largest error against float64, over the largest value\n")
    errors = {name: [r.get("error") for r in rows if r["contender"] == name] for name in CONTENDERS}
    largest = [[name, f"{max(filter(None, e)):.1e}"] for name, e in errors.items() if any(e)]
    parts.append(markdown([["", "error"], *largest]))
    parts += [
        f"FAILED: {row['contender']} on {row['layer']}: {row['failure']}\n"
        for row in rows
        if "failure" in row
    ]
    return "\n".join(parts)


def plot(rows: Sequence[Row], batch: int, machine: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3.6), layout="constrained")
    figure.suptitle(f"Real LRN layers, float32, batch {batch}. {machine}", fontsize=10)
    times = {
        last: _times(rows, batch=batch, recycled=True, last=last, within=False) for last in LAYOUTS
    }
    labels = {"xla": 'lrnjax, "xla"', "hand-written": "hand-written JAX"}
    for axes, step in zip(figure.subplots(1, 2), ("forward", "backward"), strict=True):
        ratios = {
            name: {last: r for last in LAYOUTS if (r := _ratio(times[last], name, "floor", step))}
            for name in CONTENDERS
            if name != "conv"  # the definition, not a way to go fast
        }
        names = sorted(filter(ratios.get, ratios), key=lambda name: min(ratios[name].values()))
        for last, shift, colour in [(True, -0.2, "#1f6fb4"), (False, 0.2, "#9ecae1")]:
            found = {i + shift: ratios[n][last] for i, n in enumerate(names) if last in ratios[n]}
            bars = axes.barh(*zip(*found.items(), strict=True), 0.4, color=colour)
            bars.set_label(LAYOUTS[last])
            axes.bar_label(bars, fmt="%.1f", padding=2, fontsize=8)
        axes.set_yticks(range(len(names)), [labels.get(name, name) for name in names])
        axes.set(title=TITLES[step], xlabel="time ÷ a copy of the same bytes (less is better)")
        axes.invert_yaxis()
        axes.margins(x=0.1)
        axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="upper right")
    figure.savefig(path, dpi=110)
