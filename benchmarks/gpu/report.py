"""Rows into tables, and how they stand against the targets."""

from __future__ import annotations

import collections
from collections.abc import Iterator, Sequence

from benchmarks.gpu.schedule import Row

_COLUMNS = ("copy", "pallas", "xla", "conv", "jax", "torch", "torch.compile", "cudnn")
_OURS = ("tests", "pallas", "xla", "conv", "training")
_TARGET = 0.85  # of the copy bandwidth


def lrnjax_failed(rows: Sequence[Row]) -> bool:
    """A peer that fails, or a tile in the sweep that does not fit, is only reported."""
    return any("failure" in row and row["contender"] in _OURS for row in rows)


def _ms(row: Row | None, which: str) -> float | None:
    """For "both", forward plus backward in the contender's faster way."""
    ms = row["ms"] if row else {}
    if not ms or which in ms:
        return ms.get(which)
    ways = [("forward", "backward"), ("saving", "cached")]
    return min(ms[a] + ms[b] for a, b in ways if a in ms)


def _bandwidth(row: Row, kernel: str) -> float:
    """Bytes a second, counting each operand and result once."""
    scale = 1 if row["case"].endswith("float32") else 2
    arrays = {"forward": 2, "backward": 3, "saving": 2 + scale, "cached": 3 + scale}[kernel]
    return arrays * row["bytes"] / row["ms"][kernel] * 1e3


def render(rows: Sequence[Row], *, quick: bool = False) -> str:
    timed: dict[str, list[Row]] = collections.defaultdict(list)
    for row in rows:
        if "ms" in row:
            timed[row["contender"]].append(row)
    table: dict[str, dict[str, Row]] = collections.defaultdict(dict)
    for name in _COLUMNS:
        for row in timed[name]:
            table[row["case"]][name] = row

    lines = ["Quick mode: tiny arrays on CPU. These times mean nothing."] if quick else []
    for which, title in (("forward", "forward"), ("both", "forward + backward")):
        lines += ["", f"{title + ', ms':26}" + "".join(f"{name:>14}" for name in _COLUMNS)]
        for case, entries in table.items():
            times = [_ms(entries.get(name), which) for name in _COLUMNS]
            lines.append(f"{case:26}" + "".join(f"{f'{t:.3f}' if t else '-':>14}" for t in times))
    lines += ["", *_sweep(timed["sweep"]), "", *_targets(timed, table), ""]
    lines += [f"tests: {row['summary']}" for row in rows if "summary" in row]
    failures = collections.Counter((r["contender"], r["failure"]) for r in rows if "failure" in r)
    lines += [f"FAILED {name} ({n}x): {failure}" for (name, failure), n in failures.items()]
    return "\n".join(lines) + "\n"


def _sweep(rows: Sequence[Row]) -> Iterator[str]:
    yield "Tiles (run, runs), fastest first, with forward + backward in ms"
    for case in sorted({row["case"] for row in rows}):
        ranked = sorted((_ms(r, "both"), tuple(r["variant"])) for r in rows if r["case"] == case)
        yield f"{case:26}" + "  ".join(f"{tile} {ms:.3f}" for ms, tile in ranked)


def _targets(timed: dict[str, list[Row]], table: dict[str, dict[str, Row]]) -> Iterator[str]:
    if timed["copy"]:
        peak, first = max(_bandwidth(row, "forward") for row in timed["copy"]), timed["copy"][0]
        yield f"{first['device']}, jax {first['jax']}: the best copy moves {peak / 1e9:.0f} GB/s"
        for kernel in ("forward", "saving", "cached", "backward") if timed["pallas"] else ():
            shares = sorted((_bandwidth(r, kernel) / peak, r["case"]) for r in timed["pallas"])
            reached = sum(share >= _TARGET for share, _ in shares)
            yield (
                f"pallas {kernel}: {_TARGET:.0%} of that in {reached} of {len(shares)} cases; "
                f"from {shares[0][0]:.0%} ({shares[0][1]}) to {shares[-1][0]:.0%}"
            )
    for rival in ("xla", "jax", "cudnn"):
        pairs = {case: e for case, e in table.items() if "pallas" in e and rival in e}
        lost = [
            case
            for case, e in pairs.items()
            if any(_ms(e["pallas"], w) >= _ms(e[rival], w) for w in ("forward", "both"))  # type: ignore[operator]
        ]
        but = f"; not in {', '.join(lost)}" if lost else ""
        yield f"pallas beats {rival} in {len(pairs) - len(lost)} of {len(pairs)} cases{but}"
    for row in sorted(timed["training"], key=lambda row: row["case"]):
        name = f"AlexNet step, {row['case'].split()[-1]}, {row['variant']}"
        yield f"{name}: {row['ms']['step']:.2f} ms, loss {row['loss']:.4f}"
