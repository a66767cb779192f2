"""Rows as Markdown, for both commands."""

from __future__ import annotations

import collections
import statistics
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

from benchmarks.cases import FORWARD
from benchmarks.contenders import OURS
from benchmarks.nets import NETS
from benchmarks.rows import Row, pairs, ratios, select

Table = Iterator[list[str]]

COPY = {"contender": "copy", "passes": FORWARD}  # `x * 2`
LABELS = {"xla": "`xla`", "conv": "`conv`", "separate": "separate calls"}


def markdown(table: Iterable[Sequence[str]]) -> str:
    heading, *body = table
    return "".join(f"| {' | '.join(row)} |\n" for row in [heading, ["---"] * len(heading), *body])


def number(value: float | None) -> str:
    return "" if value is None else f"{value:.3g}" if value < 999 else f"{value:.0f}"


def distinct(rows: Iterable[Row], *fields: str) -> list[dict[str, Any]]:
    """Each combination of values that the fields take, in order of appearance."""
    found = dict.fromkeys(tuple(getattr(row, field) for field in fields) for row in rows)
    return [dict(zip(fields, values, strict=True)) for values in found]


def with_range(middle: float, values: Collection[float]) -> str:
    if len(values) == 1:
        return number(middle)
    return f"{number(middle)} ({number(min(values))} to {number(max(values))})"


def means(rows: Sequence[Row]) -> Table:
    """lrnjax beside each contender, as a geometric mean over the cases that both run."""
    names = [where["contender"] for where in distinct(rows, "contender")]
    base = next((name for name in OURS if name in names), names[0])
    columns = distinct(select(rows, contender=base), "passes", "layout", "dtype")
    columns.sort(key=lambda column: column["passes"])
    dtypes = len(distinct(rows, "dtype")) > 1

    def cell(found: Mapping[str, float], column: dict[str, Any]) -> str:
        total = len(select(rows, **column, contender=base))
        part = f" ({len(found)} of {total})" if len(found) < total else ""
        return number(statistics.geometric_mean(found.values())) + part if found else ""

    yield [
        f"{base}: times as fast as",
        *(", ".join(list(c.values())[: 2 + dtypes]) for c in columns),
    ]
    for name in (name for name in names if name not in (base, "copy")):
        gains = [ratios(rows, c | {"contender": name}, {"contender": base}) for c in columns]
        yield [LABELS.get(name, name), *map(cell, gains, columns)]
    if "copy" in names and base != "copy":
        copies = [ratios(rows, column | {"contender": base}, COPY) for column in columns]
        yield [f"*{base}'s time, in copies*", *map(cell, copies, columns)]


def _milliseconds(rows: Sequence[Row]) -> Table:
    """A line for each case and pass. A copy is the same for every pass."""
    names = [where["contender"] for where in distinct(rows, "contender")]
    work = [row for row in rows if row.contender != "copy"] or rows
    fields = ("case", "variant", "batch", "layout", "dtype", "passes")
    shown = [field for field in fields if len(distinct(work, field)) > 1]
    fixed = [_word(field, getattr(work[0], field)) for field in fields if field not in shown]
    yield [", ".join(filter(None, ["ms", *fixed])), *names]
    for where in distinct(work, *fields):
        label = ", ".join(filter(None, (_word(field, where[field]) for field in shown)))
        found = (
            select(rows, **where | (COPY if name == "copy" else {"contender": name}))
            for name in names
        )
        yield [label, *(number(row[0].seconds * 1e3) if row else "" for row in found)]


def _word(field: str, value: Any) -> str:
    return f"batch {value}" if field == "batch" else value


def _spread(rows: Sequence[Row]) -> Table:
    """For a net, where the differences are small: the median and range over the rounds."""

    def cell(values: Sequence[float]) -> str:
        return with_range(statistics.median(values), values)

    yield ["Median (range) over the rounds", "ms", "lrnjax is this many times as fast"]
    gains = {a.key: gain_by_round(a, b) for a, b in pairs(rows, {}, {"contender": "lrnjax"})}
    for row in sorted(rows, key=lambda row: row.passes):
        work = "inference" if row.passes == FORWARD else "training step"
        gain = cell(gains[row.key]) if row.key in gains and row.contender != "lrnjax" else ""
        label = f"batch {row.batch}, {row.dtype}, {work}, {row.contender}"
        yield [label, cell([t * 1e3 for t in row.rounds]), gain]


def gain_by_round(top: Row, bottom: Row) -> list[float]:
    return [a / b for a, b in zip(top.rounds, bottom.rounds, strict=False)]


def _section(rows: Sequence[Row], *, every_case: bool) -> Iterator[str]:
    if rows[0].case in NETS:
        yield markdown(_spread(rows))
        return
    if len(distinct(rows, "case")) < 4 or len(distinct(rows, "contender")) < 2 or every_case:
        yield markdown(_milliseconds(rows))
        return
    across = [row for row in rows if row.variant != "within-channel"]
    for where in distinct(across, "batch"):
        yield f"Batch {where['batch']}, as geometric means over the cases:\n"
        yield markdown(means(select(across, **where)))


def _sections(rows: Sequence[Row], titles: Mapping[str, str], *, every_case: bool) -> Iterator[str]:
    for name, title in titles.items():
        if found := select(rows, section=name):
            yield f"### `{name}`\n\n{title}\n"
            yield from _section(found, every_case=every_case)


def _errors(rows: Sequence[Row]) -> Iterator[str]:
    ours = [row for row in rows if row.contender in OURS and row.error and row.case not in NETS]
    for where in distinct(ours, "dtype"):
        found = [row.error for row in ours if row.dtype == where["dtype"]]
        yield (
            f"lrnjax's largest error in {where['dtype']}, over {len(found)} checks, was "
            f"{max(found):.1e} of the largest value."
        )


def failures(rows: Sequence[Row]) -> str:
    found = collections.defaultdict(list)
    for row in rows:
        if row.failure:
            found[row.section, row.contender, row.failure].append(row)
    return "".join(
        f"FAILED {contender} in {section} ({len(same)}×, first on {same[0].label}): {failure}\n"
        for (section, contender, failure), same in found.items()
    )


def tables(rows: Sequence[Row], titles: Mapping[str, str], *, every_case: bool = False) -> str:
    """A table for each section. One with many cases has their means, unless `every_case`."""
    return "\n".join(_sections(rows, titles, every_case=every_case))


def notes(rows: Sequence[Row]) -> str:
    """The notes on the machine, lrnjax's largest errors, and what failed."""
    lines = [*(row.note for row in rows if row.note), *_errors(rows)]
    return "\n".join(filter(None, ["\n".join(lines) + "\n", failures(rows)]))
