"""Figures as text, and the plot. A figure that was not measured is NaN, and its cell is empty."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from tabulate import tabulate

from benchmarks.cases import BOTH, FORWARD
from benchmarks.measure import Result

Table = Iterator[list[str]]  # the header, then each row as it is measured

OPERATORS = {"pool": "LRN-pool", "lrn": "LRN", "l2": "L2"}
_LABELS = {"xla": 'lrnjax, "xla"', "pallas": 'lrnjax, "pallas"', "hand-written": "hand-written JAX"}
_BARS = [(True, "channels last", -0.2, "#1f6fb4"), (False, "channels first", 0.2, "#9ecae1")]


def number(value: float) -> str:
    if math.isnan(value):
        return ""
    return f"{value:.{0 if value >= 10 else 1 if value >= 2 else 2}f}"


def mean(values: Sequence[float]) -> float:
    """The geometric mean, which suits ratios."""
    return float(np.exp(np.log(values).mean()))


def mean_and_range(values: Sequence[float]) -> str:
    text = number(mean(values))
    return text and f"{text} ({number(min(values))} to {number(max(values))})"


def markdown(rows: Sequence[Sequence[str]]) -> str:
    header, *body = ([*row, *[""] * (len(rows[0]) - len(row))] for row in rows)
    return tabulate(body, header, "github", disable_numparse=True)


def bars(results: Sequence[Result]) -> dict[str, dict[bool, float]]:
    """Each contender's milliseconds in each layout, with the fastest contender first."""
    times: dict[tuple[str, bool], list[float]] = {}
    for result in results:
        times.setdefault((result.contender, result.case.last), []).append(result.best * 1e3)
    found: dict[str, dict[bool, float]] = {}
    for (name, last), values in times.items():
        if name != "copy" and not math.isnan(mean(values)):
            found.setdefault(name, {})[last] = mean(values)
    return dict(sorted(found.items(), key=lambda item: min(item[1].values())))


def _panel(axes: Any, times: dict[str, dict[bool, float]]) -> None:
    for last, label, shift, colour in _BARS:
        lengths = [by_layout.get(last, math.nan) for by_layout in times.values()]
        drawn = axes.barh(np.arange(len(times)) + shift, lengths, 0.4, color=colour, label=label)
        axes.bar_label(drawn, list(map(number, lengths)), padding=2, fontsize=7)
    axes.set_yticks(range(len(times)), [_LABELS.get(name, name) for name in times])
    axes.invert_yaxis()
    axes.margins(x=0.15)
    axes.spines[["top", "right"]].set_visible(False)


def plot(results: Sequence[Result], machine: str, path: Path) -> None:
    """A panel for each operator and each choice of passes."""
    from matplotlib.figure import Figure

    operators = list(dict.fromkeys(result.case.operator for result in results))
    figure = Figure(figsize=(10, 0.7 + 3 * len(operators)), layout="constrained")
    grid = figure.subplots(len(operators), 2, squeeze=False)
    for line, operator in zip(grid, operators, strict=True):
        for axes, passes in zip(line, (FORWARD, BOTH), strict=True):
            own = [r for r in results if (r.case.operator, r.passes) == (operator, passes)]
            _panel(axes, bars(own))
            axes.set_title(f"{OPERATORS[operator]}, {passes}", fontsize=10)
    grid[0, 0].legend(frameon=False, loc="upper right")
    names = dict.fromkeys(result.case.name for result in results)
    layers = "Geometric means over " * (len(names) > 1) + " and ".join(names)
    title = f"{layers}, float32, batch {results[0].case.shape[0]}\n{machine}"
    figure.suptitle(title, fontsize=10, wrap=True)
    figure.supxlabel("ms for a call in the best round (less is better)", fontsize=10)
    figure.savefig(path, dpi=110)
