"""The reports that a run leaves, and its exit status."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks import report
from benchmarks.gpu import bandwidth, sections
from benchmarks.rows import Row

_PEERS = ("hand-written", *sections.ON_TORCH)


def _checked(found: Sequence[Row]) -> Iterator[Row]:
    for name, text in [("values", "on sliced operands"), ("sanitized", "under the sanitizers")]:
        if own := [row for row in found if row.section == name]:
            passed = sum(row.error is not None for row in own)
            yield Row(name, note=f"The kernels' values {text}: {passed} of {len(own)} are right.")


def write_report(found: Sequence[Row], out: Path) -> str:
    """Returns the summary, with the errors and failures last, where a terminal shows them."""
    titles = {name: section.__doc__ for name, section in sections.SECTIONS.items()}
    notes = report.notes([*found, *_checked(found)])
    heading, *shares = bandwidth.table(found)
    if shares:
        notes = f"{report.markdown([heading, *shares])}\n{notes}"
    tables, everything = (report.tables(found, titles, every_case=v) for v in (False, True))
    (out / "summary.md").write_text(f"{notes}\n{tables}", encoding="utf-8")
    (out / "report.md").write_text(f"{notes}\n{everything}", encoding="utf-8")
    return f"{tables}\n{notes}"


def lrnjax_failed(found: Sequence[Row]) -> bool:
    """A peer that fails, or a tile in the sweep that does not fit, is only reported."""
    return any(r.failure and r.contender not in _PEERS and r.section != "sweep" for r in found)
