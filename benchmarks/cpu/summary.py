"""A run's main figures, as a few small tables. A section that did not run leaves no line."""

from __future__ import annotations

import dataclasses
import statistics
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

from benchmarks.cases import BOTH, FORWARD, RECOMPUTING
from benchmarks.contenders import BY_HAND
from benchmarks.cpu import sweep
from benchmarks.report import (
    COPY,
    LABELS,
    Table,
    distinct,
    gain_by_round,
    markdown,
    means,
    number,
    with_range,
)
from benchmarks.rows import Row, pairs, select

HEADLINES = {"pool": "Bias, ReLU, LRN and max-pool", "layers": "LRN alone"}
_OURS = {"contender": "lrnjax"}


class Line(NamedTuple):
    """A ratio of times in one section: of the rows with the values in `top`, over their likes
    that have those in `bottom`."""

    section: str
    subject: str
    yardstick: str
    top: dict[str, Any]
    bottom: dict[str, Any]


def _gain(section: str, subject: str, rival: str = "hand-written", **where: Any) -> Line:
    return Line(section, subject, LABELS.get(rival, rival), {"contender": rival} | where, _OURS)


def _cost(section: str, subject: str, yardstick: str, variant: str, /, **bottom: Any) -> Line:
    return Line(section, subject, yardstick, _OURS | {"variant": variant}, bottom)


_WIDE = "`divisive_norm`, 65 to 161 weights"
_BANDED = {"contender": "banded product"}
GAINS = [
    _gain("pool", "The fused LRN-pool on real layers, channels last", "separate", layout="last"),
    _gain("pool", "The fused LRN-pool on real layers, channels first", "separate", layout="first"),
    _gain("layers", "LRN across channels on real layers", variant=""),
    _gain("layers", "LRN within each channel", variant="within-channel"),
    _gain("learning", "LRN and `divisive_norm`, learning their constants or weights"),
    _gain("weights", _WIDE, "banded product"),
    Line("weights", f"{_WIDE}, on `xla`", "banded product", _BANDED, {"contender": "xla"}),
    _gain("weights", "`divisive_norm`, 9×9×31 weights", "dense convolution"),
    *(
        _gain("pooling", f"The fused LRN-pool, {variant}", "xla", variant=variant)
        for variant in ("31×31 pool", "300×300 pool", "one channel")
    ),
    _gain("l2", "`l2_normalize`"),
    _gain("grn", "GRN"),
    _gain("gdn", "GDN"),
    _gain("general-gdn", "GDN with other exponents or a window", "best by hand"),
    _gain("contrast", "`local_contrast_norm`", "best by hand"),
    _gain("corners", "LRN with other dtypes, powers, windows and shapes", "xla"),
]

_LEARNING = "learning alpha, beta and k"
COSTS = [
    *(
        Line(
            "layouts",
            f"{subject}, channels first, beyond the cache",
            "channels last",
            {"variant": variant, "layout": "first"},
            {"layout": "last"},
        )
        for subject, variant in [("The fused LRN-pool", "LRN-pool"), ("LRN", "LRN")]
    ),
    *(
        _cost(
            "variants",
            f"The fused LRN-pool, {v}",
            "float32, 3×3, pooling last",
            v,
            variant="",
            dtype="float32",
        )
        for v in ("bfloat16", "2×2 pooling", "pooling first")
    ),
    _cost("pool-learning", f"The fused LRN-pool, {_LEARNING}", "fixed", _LEARNING, variant="fixed"),
    _cost("learning", f"LRN, {_LEARNING}", "fixed", _LEARNING, variant="fixed, beta 0.6"),
    *(
        _cost("learning", f"`divisive_norm`, {v}", "fixed LRN", v, variant="fixed")
        for v in ("learning 5 weights", "learning 5×5 weights")
    ),
    _cost("power", "LRN, beta 0.6", "beta 0.75", "beta 0.6", variant=""),
    *(
        _cost("windows", f"LRN, {v}", "size 5", v, variant="size 5")
        for v in ("size 65", "size 1025")
    ),
    Line("layers", "LRN above 32 MB", "into recycled buffers", _OURS, {"contender": "recycled"}),
    Line("overhead", "LRN on 128 elements", "`x * 2`", _OURS, COPY),
    Line("overhead", "LRN on 128 elements, eager", "under `jit`", {"contender": "eager"}, _OURS),
]


def first_batch(rows: Sequence[Row], section: str) -> list[Row]:
    found = select(rows, section=section)
    return select(found, batch=found[0].batch) if found and section in HEADLINES else found


def on_common_shapes(rows: Sequence[Row]) -> dict[str, list[Row]]:
    """The rows of each section in `HEADLINES`, on the shapes that every contender ran in both."""
    found = [
        row
        for section in HEADLINES
        for row in first_batch(rows, section)
        if not row.variant and row.contender != "recycled" and row.passes != RECOMPUTING
    ]
    shapes = {row.case for row in found}
    for where in distinct(found, "section", "contender", "layout", "passes"):
        shapes &= {row.case for row in select(found, **where)}
    found = [row for row in found if row.case in shapes]
    return {section: own for section in HEADLINES if (own := select(found, section=section))}


def _best_by_hand(rows: Sequence[Row]) -> list[Row]:
    """For each case, the fastest of its forms by hand, as a contender of its own."""
    slowest_first = sorted(select(rows), key=lambda row: -row.seconds)
    renamed = (
        dataclasses.replace(row, contender="best by hand")
        for row in slowest_first
        if row.contender in BY_HAND
    )
    return list({row.key: row for row in renamed}.values())


def _mean(values: Collection[float]) -> str:
    return with_range(statistics.geometric_mean(values), values) if values else ""


def _ratios(rows: Sequence[Row], heading: str, lines: Sequence[Line]) -> Table:
    yield ["", heading, FORWARD, BOTH]
    for line in lines:
        found = pairs(first_batch(rows, line.section), line.top, line.bottom)
        cells = [
            _mean([a.seconds / b.seconds for a, b in found if a.passes == passes])
            for passes in (FORWARD, BOTH)
        ]
        if any(cells):
            yield [line.subject, line.yardstick, *cells]


def _nets(rows: Sequence[Row]) -> Table:
    found = [
        r for name in ("cifar", "alexnet", "convnext", "codec") for r in select(rows, section=name)
    ]
    rivals = [name for name in dict.fromkeys(row.contender for row in found) if name != "lrnjax"]
    yield ["", "lrnjax, ms", *(f"times as fast as {LABELS.get(name, name)}" for name in rivals)]
    for ours in select(found, **_OURS):
        work = "inference" if ours.passes == FORWARD else "training step"
        cells = [f"{ours.case}, batch {ours.batch}, {work}", _median_ms(ours)]
        for name in rivals:
            theirs = select(found, case=ours.case, passes=ours.passes, contender=name)
            cells.append(_median_gain(theirs[0], ours) if theirs else "")
        yield cells


def _median_ms(row: Row) -> str:
    return number(statistics.median(row.rounds) * 1e3)


def _median_gain(slower: Row, faster: Row) -> str:
    gains = gain_by_round(slower, faster)
    return with_range(statistics.median(gains), gains)


def _mesh(rows: Sequence[Row]) -> Table:
    labels = {
        "lrnjax": "Automatic mesh",
        "shard_map": "`shard_map` around each call",
        "xla": "Automatic mesh, on `xla`",
    }
    yield ["", "times as long as `shard_map`", "temporaries on each device, MB"]
    for row, yardstick in pairs(select(rows, section="mesh"), {}, {"contender": "shard_map"}):
        cost = f"1 ({_median_ms(row)} ms)" if row is yardstick else _median_gain(row, yardstick)
        yield [labels[row.contender], cost, number(row.temporaries / 1e6)]


def _memory(rows: Sequence[Row]) -> Table:
    yield ["Forward + backward", "Bytes, as a share of", ""]
    if pools := select(first_batch(rows, "pool"), **_OURS, passes=BOTH):
        shares = [row.temporaries / row.bytes for row in pools]
        yield ["The fused LRN-pool's temporaries", "its input", _mean(shares)]
    gdn = select(rows, section="gdn", passes=BOTH)
    if found := pairs(gdn, _OURS, {"contender": "hand-written"}):
        shares = [ours.kept / theirs.kept for ours, theirs in found]
        yield ["What GDN keeps for its backward pass", "hand-written", _mean(shares)]


def _sweep(rows: Sequence[Row]) -> Iterator[str]:
    timed = list(sweep.outcomes(select(rows, section=sweep.SECTION)))
    if not timed:
        return
    first = {found.ours.case: found for found in sweep.slow_calls(rows)}
    again = sweep.outcomes(select(rows, section=sweep.AGAIN))
    repeated = sorted((v for v in again if v.ratio > sweep.SLOW), key=lambda v: -v.ratio)
    gains = [1 / found.ratio for found in timed]
    yield (
        f"### The sweep\n\nOver {len(timed)} calls, `None` is {_mean(gains)} times as fast as the "
        f"fastest of `xla` and the forms by hand. On {len(first)} it took over {sweep.SLOW} times "
        f"as long, and on {len(repeated)} of those again when timed anew.\n"
    )
    table = [["Call", "Passes", "`None`, ms", "Fastest", "Times as long, in each timing"]]
    for found in repeated:
        ours, rival = found.ours, found.fastest.contender
        label = ", ".join(filter(None, (ours.case, ours.dtype, ours.variant)))
        both = ", ".join(number(v.ratio) for v in (first.get(ours.case), found) if v)
        table.append(
            [label, ours.passes, number(ours.seconds * 1e3), LABELS.get(rival, rival), both]
        )
    if repeated:
        yield markdown(table)


def _tables(rows: Sequence[Row]) -> Iterator[tuple[str, str, Table]]:
    rounds = "Medians over the rounds, with their range. Each ratio is taken within a round."
    cases = "Geometric means over the cases, with their range."
    yield "Whole nets", rounds, _nets(rows)
    yield "The CIFAR net's training step on two devices", rounds, _mesh(rows)
    for section, found in on_common_shapes(rows).items():
        shapes = ", ".join(dict.fromkeys(row.case for row in found))
        yield (
            HEADLINES[section],
            f"Geometric means over {shapes}, at batch {found[0].batch}.",
            means(found),
        )
    yield (
        "Beside other forms",
        cases,
        _ratios([*rows, *_best_by_hand(rows)], "times as fast as", GAINS),
    )
    yield "What a change costs", cases, _ratios(rows, "times as long as", COSTS)
    yield "Memory", f"By the compiler's count. {cases}", _memory(rows)


def summary(rows: Sequence[Row]) -> str:
    tables = [(title, caption, list(table)) for title, caption, table in _tables(rows)]
    parts = [
        f"### {title}\n\n{caption}\n\n{markdown(table)}"
        for title, caption, table in tables
        if len(table) > 1
    ]
    return "\n".join([*parts, *_sweep(rows)])
