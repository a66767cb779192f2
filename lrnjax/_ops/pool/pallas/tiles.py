"""How the fused LRN-pool's kernels divide an image among threads. It imports no Pallas.

A kernel works through a grid of positions: pooling windows going forward, and strides of the
input going backward. A thread block takes a strip of that grid, and one row of it at each step. A
thread takes one column of the strip, and one run of adjacent channels.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from lrnjax._gpu.tiles import LANES, round_up
from lrnjax._ops.pool.op import Pool

ALIGNMENT = 16  # elements that make a multiple of 16 bytes in every dtype, a winner's included
_RUNS = (8, 12, 16, 20, 4)  # best first
MAX_CHANNELS = LANES * max(_RUNS)  # a thread block holds at least one whole pixel
_BLOCKS = 2048  # thread blocks: enough for a few rounds on every multiprocessor
_FEWEST_STEPS = 4  # fewer would spend too much on the rows that two thread blocks share


class PoolTile(NamedTuple):
    run: int  # channels for each thread
    steps: int  # rows of positions for each thread block
    stages: int  # steps whose operands are in shared memory, or on their way


class Span(NamedTuple):
    """In each of these `strips`, a row has `skip` pixels of padding, then `pixels` real ones."""

    strips: range
    skip: int
    pixels: int


@dataclasses.dataclass(frozen=True)
class Reach:
    """Along an axis of `length`, position `p` reaches `size` indices from `p * stride - before`."""

    length: int
    size: int = 1
    stride: int = 1
    before: int = 0

    @property
    def fresh(self) -> int:
        """New indices per step."""
        return min(self.size, self.stride)

    @property
    def overlaps(self) -> int:
        """How many earlier positions reach some of the same indices."""
        return (self.size - 1) // self.stride

    def start(self, position: Any) -> Any:
        return position * self.stride - self.before


@dataclasses.dataclass(frozen=True)
class Image:
    """An operand or a result. A thread reads `halo` channels on either side of its run."""

    dtype: np.dtype[Any]
    rows: Reach
    columns: Reach
    halo: int = 0


@dataclasses.dataclass(frozen=True)
class Plan:
    """One kernel's arrays, and how it tiles them."""

    operands: tuple[Image, ...]
    results: tuple[Image, ...]
    batch: int
    grid: tuple[int, int]
    channels: int
    tile: PoolTile

    @property
    def runs(self) -> int:
        """The number of runs in a pixel."""
        return self.channels // self.tile.run

    @property
    def width(self) -> int:
        """The number of positions across a strip."""
        return LANES // self.runs

    @property
    def strips(self) -> int:
        return -(-self.grid[1] // self.width)

    @property
    def bands(self) -> int:
        """The number of thread blocks that share one strip of one image."""
        return -(-self.grid[0] // self.tile.steps)

    @property
    def blocks(self) -> int:
        return self.batch * self.bands * self.strips

    @property
    def buffer_bytes(self) -> int:
        sizes = [self.buffer_size(v, self.tile.stages) * v.dtype.itemsize for v in self.operands]
        return sum(sizes) + sum(self.buffer_size(v, 1) * v.dtype.itemsize for v in self.results)

    def size(self, image: Image) -> int:
        return self.batch * image.rows.length * image.columns.length * self.channels

    def margin(self, image: Image) -> int:
        """The elements before a row in shared memory, for the first thread's halo to read."""
        return round_up(round_up(image.halo, self.tile.run), ALIGNMENT)

    def row_size(self, image: Image) -> int:
        """A row's elements in shared memory, with room to round its fetch up to 128 bytes."""
        pixels = self.width * image.columns.stride + image.columns.size - 1
        return pixels * self.channels + 2 * self.margin(image) + 128 // image.dtype.itemsize

    def buffer_size(self, image: Image, stages: int) -> int:
        return stages * image.rows.fresh * self.row_size(image)

    def spans(self, image: Image) -> list[Span]:
        """A copy's size is static, and only the strips at the ends differ from the others."""
        columns = image.columns

        def clipped(strip: int) -> tuple[int, int]:
            start = columns.start(strip * self.width)
            last = min((strip + 1) * self.width, self.grid[1]) - 1
            end = min(columns.start(last) + columns.size, columns.length)
            return max(-start, 0), max(end - max(start, 0), 0)

        groups = ((key, list(v)) for key, v in itertools.groupby(range(self.strips), clipped))
        return [Span(range(strips[0], strips[-1] + 1), *key) for key, strips in groups]


def padded_channels(channels: int) -> int:
    """The next count that a power of two of threads can share in equal runs."""
    counts = (run << shift for run in _RUNS for shift in range(LANES.bit_length()))
    return min(n for n in counts if n >= channels and n % ALIGNMENT == 0)


def runs_for(channels: int) -> list[int]:
    """The runs into which `padded_channels` can be split, best first."""
    return [run for run in _RUNS if channels % run == 0 and LANES % (channels // run) == 0]


def forward_plan(op: Pool, x: Any, *, save: bool, tile: PoolTile | None = None) -> Plan:
    rows, columns = (Reach(x.shape[w.axis], w.size, w.stride, w.before) for w in op.windows)
    types = op.result_types(x)[: None if save else 1]
    height, width = types[0].shape[-3:-1]
    results = [Image(v.dtype, Reach(height), Reach(width)) for v in types]
    source = Image(x.dtype, rows, columns, op.lrn.taps - 1)
    return _plan([source], results, x, (height, width), tile)


def backward_plan(op: Pool, x: Any, *, tile: PoolTile | None = None) -> Plan:
    """The operands are the cotangent, the winners, and what was normalized: `x` or `pooled`."""
    strides, windows = [], []
    for w in op.windows:
        overlaps = (w.size - 1) // w.stride
        strides.append(Reach(x.shape[w.axis], w.stride, w.stride, w.before))
        windows.append(Reach(w.output_length(x.shape[w.axis]), overlaps + 1, 1, overlaps))
    halo = op.lrn.taps - 1
    operands = [Image(v.dtype, windows[0], windows[1], halo) for v in op.result_types(x)]
    if not op.pool_first:
        operands.append(Image(x.dtype, strides[0], strides[1], halo))
    height, width = (-(-(v.length + v.before) // v.stride) for v in strides)
    return _plan(operands, [Image(x.dtype, strides[0], strides[1])], x, (height, width), tile)


def _plan(
    operands: Sequence[Image],
    results: Sequence[Image],
    x: Any,
    grid: tuple[int, int],
    tile: PoolTile | None,
) -> Plan:
    batch, channels = int(np.prod(x.shape[:-3])), padded_channels(x.shape[-1])
    whole = PoolTile(run=runs_for(channels)[0], steps=grid[0], stages=2)
    plan = Plan(tuple(operands), tuple(results), batch, grid, channels, whole)
    return dataclasses.replace(plan, tile=tile or candidates(plan)[0])


def candidates(whole: Plan) -> list[PoolTile]:
    """The tiles to try, given the plan for whole strips. The first is the one to use."""
    height = whole.grid[0]
    bands = max(min(-(-_BLOCKS // whole.blocks), height // _FEWEST_STEPS), 1)
    usual = whole.tile._replace(steps=-(-height // bands))
    others = [usual._replace(run=run) for run in runs_for(whole.channels)[1:]]
    return [usual, usual._replace(stages=1), usual._replace(stages=3), whole.tile, *others]
