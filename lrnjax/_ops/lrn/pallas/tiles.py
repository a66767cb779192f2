"""How much of the array one thread block takes on, and so which kernel runs.

In every tile a thread holds one run at a time: `run` adjacent channels of one pixel.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from lrnjax._gpu.tiles import GROUP, LANES, round_up
from lrnjax._ops.lrn.pallas.maths import Formula

# Three thread blocks or more then share a multiprocessor, and some load while others compute.
_PREFERRED_BYTES = 64 * 1024


@dataclasses.dataclass(frozen=True)
class Pixels:
    """Channels last: as many whole pixels as make `runs` runs."""

    run: int
    runs: int


@dataclasses.dataclass(frozen=True)
class Maps:
    """Channels first: every pixel of `LANES // width` runs of channels, `width` pixels a step."""

    run: int
    width: int


@dataclasses.dataclass(frozen=True)
class Strip:
    """Channels first: up to `pixels` adjacent pixels of one run of channels."""

    run: int
    pixels: int


LRNTile: TypeAlias = Pixels | Maps | Strip


class Problem(NamedTuple):
    formula: Formula
    shape: tuple[int, int, int]  # outer, channels (a multiple of GROUP), inner
    dtype: np.dtype[Any]


def candidates(problem: Problem) -> list[LRNTile]:
    """The tiles that suit a problem. The first is the one to use."""
    tiles = list(dict.fromkeys(_fastest_first(problem)))
    return sorted(tiles, key=lambda tile: max(buffer_bytes(tile, problem), _PREFERRED_BYTES))


def buffer_bytes(tile: LRNTile, problem: Problem) -> int:
    """The shared memory that a thread block's data takes, apart from a few margins."""
    formula, (_, channels, inner), dtype = problem
    operands, results = formula.operand_dtypes(dtype), formula.result_dtypes(dtype)
    own = tile.run * sum(t.itemsize for t in (*operands, *results))
    halos = zip(formula.halos, operands, strict=True)
    with_halo = own + sum((halo.before + halo.after) * t.itemsize for halo, t in halos)
    match tile:
        case Pixels(run, runs):
            return own * max(runs, round_up(channels // run, LANES))
        case Maps(_, width):
            return with_halo * inner * (LANES // width)
        case Strip(_, pixels):
            return with_halo * min(pixels, round_up(inner + 2 * GROUP, LANES))


def _fastest_first(problem: Problem) -> Sequence[LRNTile]:
    formula, (outer, channels, inner), dtype = problem
    # A longer run computes less of its halo twice, and a shorter one keeps more threads loading.
    long, short = 2 * GROUP if channels % (2 * GROUP) == 0 else GROUP, GROUP
    if inner == 1:
        run, other = (short, long) if dtype.itemsize == 4 else (long, short)
        return [Pixels(r, runs) for r in (run, other) for runs in (256, 128, 512)]

    def suits(tile: Maps) -> bool:
        runs = LANES // tile.width
        reach = max(halo.before for halo in formula.halos)
        divides = outer * channels % (runs * tile.run) == 0
        small = buffer_bytes(tile, problem) <= 2 * _PREFERRED_BYTES
        return tile.width <= inner and reach <= runs * tile.run and divides and small

    # Those that leave the fewest threads idle come first.
    widths = sorted((128, 64, 32), key=lambda width: round_up(inner, width))
    return [
        *filter(suits, (Maps(long, width) for width in widths)),
        *(Strip(long, pixels) for pixels in ((256,) if dtype.itemsize == 4 else (384, 256))),
        *filter(suits, (Maps(short, width) for width in widths)),
        Strip(short, 256),
        Strip(short, 128),
    ]
