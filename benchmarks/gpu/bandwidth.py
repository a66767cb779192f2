"""How close LRN's and L2's kernels come to the bandwidth of a plain copy."""

from __future__ import annotations

import collections
import statistics
from collections.abc import Iterator, Sequence

from benchmarks.cases import BOTH, FORWARD
from benchmarks.report import COPY
from benchmarks.rows import Row, pairs


def _arrays(row: Row) -> int:
    """What the passes must move, in arrays of the size of x. A cached scale is float32."""
    if row.passes == FORWARD:
        return 2
    if row.section == "layers" and row.passes == BOTH:
        return 7 if row.dtype == "float32" else 9
    return 5


def table(rows: Sequence[Row]) -> Iterator[list[str]]:
    """Each case is compared with the copy of its own array, which moves two arrays."""
    yield ["Share of the copy's bandwidth", "Geometric mean", "Lowest", "Lowest on"]
    for section, operator in [("layers", "LRN"), ("l2", "L2")]:
        groups = collections.defaultdict(dict)
        for kernel, copy in pairs(rows, {"contender": "pallas", "section": section}, COPY):
            share = (_arrays(kernel) / kernel.seconds) / (2 / copy.seconds)
            groups[f"{operator}, {kernel.passes}, channels {kernel.layout}"][kernel.label] = share
        for name, shares in groups.items():
            mean, lowest = statistics.geometric_mean(shares.values()), min(shares, key=shares.get)
            yield [name, f"{mean:.0%}", f"{shares[lowest]:.0%}", lowest]
