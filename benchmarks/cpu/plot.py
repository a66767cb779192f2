"""The fused LRN-pool and LRN alone beside their rivals, with every bar on the same shapes."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks.cases import BOTH, FORWARD
from benchmarks.cpu.summary import HEADLINES, on_common_shapes
from benchmarks.report import number
from benchmarks.rows import Row, select

_LABELS = {"xla": 'lrnjax, "xla"', "hand-written": "hand-written JAX", "separate": "separate calls"}
_BARS = [("last", -0.2, "#1f6fb4"), ("first", 0.2, "#9ecae1")]


def bars(rows: Sequence[Row]) -> dict[str, dict[str, float]]:
    """Each contender's milliseconds in each layout, with the fastest contender first."""
    found: dict[str, dict[str, float]] = {}
    for row in rows:
        if row.contender not in ("copy", "conv"):
            same = select(rows, contender=row.contender, layout=row.layout)
            mean = statistics.geometric_mean(other.seconds * 1e3 for other in same)
            found.setdefault(row.contender, {})[row.layout] = mean
    return dict(sorted(found.items(), key=lambda item: min(item[1].values())))


def _panel(axes: Any, rows: Sequence[Row]) -> None:
    times = bars(rows)
    names = list(times)
    for layout, shift, colour in _BARS:
        if shown := [name for name in names if layout in times[name]]:
            places = [names.index(name) + shift for name in shown]
            lengths = [times[name][layout] for name in shown]
            drawn = axes.barh(places, lengths, 0.4, color=colour, label=f"channels {layout}")
            axes.bar_label(drawn, list(map(number, lengths)), padding=2, fontsize=7)
    axes.set_yticks(range(len(names)), [_LABELS.get(name, name) for name in names])
    axes.invert_yaxis()
    axes.margins(x=0.15)
    axes.spines[["top", "right"]].set_visible(False)


def plot(rows: Sequence[Row], path: Path) -> None:
    """Draws nothing if there is neither section."""
    sections = on_common_shapes(rows)
    if not sections:
        return
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 0.5 + 3 * len(sections)), layout="constrained")
    grid = figure.subplots(len(sections), 2, squeeze=False)
    for line, (name, found) in zip(grid, sections.items(), strict=True):
        for axes, passes in zip(line, (FORWARD, BOTH), strict=True):
            _panel(axes, select(found, passes=passes))
            axes.set_title(f"{HEADLINES[name]}: {passes}", fontsize=10)
    for axes in grid[-1]:
        axes.set_xlabel("ms for a call (less is better)")
    grid[0, 1].legend(frameon=False, loc="upper right")
    shapes = ", ".join(dict.fromkeys(row.case for row in found))
    machine = next((row.note for row in rows if row.section == "machine"), "")
    title = f"Geometric means over {shapes}; float32, batch {found[0].batch}\n{machine}"
    figure.suptitle(title, fontsize=10, wrap=True)
    figure.savefig(path, dpi=110)
